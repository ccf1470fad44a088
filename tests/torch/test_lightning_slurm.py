"""Lightning's requeue, in SLURM's environment. `scontrol` is a script that notes each call."""

import os
import signal
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import embzarr
from tests.support.ranks import DIED, Ranks
from tests.support.stages import at
from tests.torch.test_lightning import BATCHES, EPOCHS, Ratings, fitted, loader, on, pl, trainer_for, values

pytestmark = pytest.mark.slow
__all__ = ["on"]


@contextmanager
def slurm(folder):
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NODEID": "0", "SLURM_JOB_ID": "7"}
    variables |= {"SLURM_NTASKS": world, "SLURM_NTASKS_PER_NODE": world, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables, PATH=f"{folder.parent}:{os.environ['PATH']}"):
        yield {"default_root_dir": folder, "plugins": [pl.plugins.environments.SLURMEnvironment()]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def fit(folder, moments=(), **options):
    """Each moment is a hook and a step, at which the rank of that place in the list gets the signal."""
    torch.manual_seed(0)
    model, pending = Ratings(), list(moments[dist.get_rank() :][:1])

    def signal_once(*_):
        if pending and model.global_step == pending[0][1]:
            pending.clear()
            signal.raise_signal(signal.SIGUSR1)

    for hook, _ in pending:
        setattr(model, hook, signal_once)
    # A step takes far longer than this in a real job, so that the ranks agree soon after the signal.
    pace = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: time.sleep(0.1))
    with slurm(folder) as settings:
        trainer = trainer_for(pace, **settings, **options)
        trainer.fit(model, loader(), loader())
    trainer.save_checkpoint(folder / "end")
    return model.seen


@pytest.mark.parametrize(
    ("moments", "accumulate"),
    [
        ([("on_train_batch_end", 3), ("on_before_optimizer_step", 2)], 1),
        ([("on_after_backward", 1)], 2),
        ([("on_validation_batch_start", BATCHES), ("on_train_batch_start", BATCHES)], 1),
    ],
    ids=["either side of a step", "one rank while it accumulates", "one rank in validation"],
)
def test_the_signal_saves_and_requeues_wherever_the_ranks_are(on, folder, moments, accumulate):
    on(2, lambda: fit(folder, moments, accumulate_grad_batches=accumulate))
    assert set((folder.parent / "calls").read_text().splitlines()) == {"requeue 7"}
    for path in folder.glob("hpc_ckpt_*"):
        saved = embzarr.open(path)
        batches = saved.rank_state["lightning"][0]["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]
        assert batches["processed"] == saved.step * accumulate, "it was saved between two steps"
        assert moments[0][1] <= saved.step < EPOCHS * BATCHES // accumulate and embzarr.verify(path).ok
    assert (folder / "hpc_ckpt_1.ckpt").is_dir()


def requeue_save(folder, number, is_killed=False):
    torch.manual_seed(0)
    with slurm(folder) as settings:
        trainer = fitted(max_epochs=number, **settings)
    with at("committing", lambda: is_killed and os._exit(1)):
        trainer.save_checkpoint(folder / f"hpc_ckpt_{number}.ckpt")


@pytest.mark.parametrize("has_earlier", [False, True])
@pytest.mark.parametrize("is_old_draft", [False, True])
def test_a_killed_save_does_not_block_the_restart(on, folder, has_earlier, is_old_draft):
    number = 1 + has_earlier
    if has_earlier:
        on(1, requeue_save, folder, 1)
    with Ranks(1) as doomed:
        doomed.start(requeue_save, folder, number, True)
        assert doomed.results() == [DIED]
    (draft,) = folder.glob(".*")
    if is_old_draft:  # as release 0.2 named it
        draft.rename(folder / f".hpc_ckpt_{number}.ckpt.{'12ab' * 8}.embzarr-draft")
    seen = on(1, fit, folder)[0]
    assert seen[0][:3] == (has_earlier, 0, has_earlier * BATCHES)
    on(1, fit, folder.parent / "unbroken")
    torch.testing.assert_close(values(folder / "end"), values(folder.parent / "unbroken/end"), rtol=0, atol=0)


def test_a_killed_save_on_a_store_gives_way_to_the_one_before(on, bucket):
    environment, url = bucket.environment, bucket.url

    def save_twice():
        os.environ.update(environment)
        fitted().save_checkpoint(f"{url}/hpc_ckpt_1.ckpt")
        trainer = fitted(max_epochs=2)
        with at("committing", lambda: os._exit(1)):
            trainer.save_checkpoint(f"{url}/hpc_ckpt_2.ckpt")

    def resume():
        model = Ratings()
        with mock.patch.dict(os.environ, environment):
            trainer_for().fit(model, loader(), ckpt_path=f"{url}/hpc_ckpt_2.ckpt")
        return model.seen[0][:3]

    with Ranks(1) as doomed:
        doomed.start(save_twice)
        assert doomed.results() == [DIED]
    assert on(1, resume) == [(1, 0, BATCHES)]
