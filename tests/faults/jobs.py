"""A sharded job whose weights say which save they came from."""

import os

import numpy as np
import torch

import embzarr
from embzarr import InvalidCheckpointError
from embzarr.torchrec import CheckpointManager
from tests.support.models import Job, Table, rng

TABLES = [Table("a", rows=40_003), Table("b", "column_wise")]


def job_at(seed):
    return Job(TABLES, "adagrad", seed=seed)


def save_next(folder, step, **options):
    """Go on with the run in the folder, and save the weights of that step."""
    job = job_at(0)
    with CheckpointManager(folder, job.model, job.optimizer, keep_last=1, **options) as manager:
        manager.restore()
        job.model.load_state_dict(job_at(step).model.state_dict())
        manager.save(step)


def weights_at(seed):
    return {t.name: (torch.rand(t.rows, t.dim, generator=rng(t.name, seed)) - 0.5).numpy() for t in TABLES}


def assert_holds(path, seed):
    assert embzarr.verify(path).ok
    for name, expected in weights_at(seed).items():
        np.testing.assert_array_equal(embzarr.open(path).tables[name].weight[:], expected)


def opens(path):
    try:
        embzarr.open(path)
    except InvalidCheckpointError as error:
        assert error.rule == "root-committed"
        return False
    return True


def reach(environment, patience=10):
    """Point this rank at a test's server, and give up on a failing request after a moment."""
    if environment:
        from embzarr.storage import retries

        os.environ.update(environment)
        retries.PATIENCE, retries.FIRST_PAUSE, retries.LONGEST_PAUSE = patience, 0.005, 0.05
