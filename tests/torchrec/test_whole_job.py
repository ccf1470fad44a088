"""The example job is killed and comes back, on the same ranks and on others."""

import runpy
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import embzarr
from embzarr.analysis.diff import diff
from tests.support import ranks

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "reference/examples/whole_job.py"
BATCH, FURTHER = 32, 30


def job_in(folder, sharding="row_wise"):
    return runpy.run_path(str(SCRIPT))["Job"](str(folder), sharding)


def train(folder, steps):
    job_in(folder).run(steps)


def latest(folder):
    return max((int(path.name.removeprefix("step-")) for path in folder.glob("step-*")), default=0)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The folder of a job that was killed in its second epoch or later, wherever it happened to be."""
    folder = tmp_path_factory.mktemp("killed")
    with ranks.Ranks(2) as victims:
        victims.start(train, folder, 10**9)
        deadline = time.monotonic() + 200
        while latest(folder) < 20:
            assert time.monotonic() < deadline, victims.results(timeout=1)
            time.sleep(0.01)
    assert [process.exitcode for process in victims.processes] == [-signal.SIGKILL] * 2
    return folder


@pytest.fixture
def folder(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "run")


@pytest.mark.slow
def test_on_the_same_ranks_it_equals_the_unbroken_run(folder, tmp_path):
    start = latest(folder)
    steps = start + FURTHER

    def resume():
        job, batches = job_in(folder), []
        job.accuracy.update = lambda *values, update=job.accuracy.update: batches.append(update(*values))
        job.run(steps)
        return len(batches), job.accuracy._update_count

    assert ranks.run(2, resume) == [(FURTHER, steps)] * 2
    # The unbroken run is the script itself, as a user starts it.
    torchrun = runpy.run_path(str(SCRIPT.with_name("launch.py")))["torchrun"]
    assert "accuracy so far" in torchrun(2, SCRIPT.name, tmp_path / "whole", "--steps", steps)

    resumed, unbroken = folder / f"step-{steps}", tmp_path / f"whole/step-{steps}"
    report = diff(resumed, unbroken)
    assert (report.differences, report.notes) == ([], [])
    # `diff` would have seen a difference in each part of the job.
    earlier = diff(folder / f"step-{steps - 10}", unbroken)
    keys = " ".join(each.key for each in earlier.differences)
    for part in ("embedding_bags.user", "over_arch", ":schedulers", "ema", "accuracy", "loader", ":rng"):
        assert part in keys


@pytest.mark.slow
@pytest.mark.parametrize(("world", "sharding"), [(3, "table_wise"), (2, "table_wise"), (1, "row_wise")])
def test_schedule_average_and_metric_carry_over_to_another_plan(folder, world, sharding):
    start = latest(folder)
    saved = embzarr.open(folder / f"step-{start}")
    ema = {key: value[:] for key, value in saved.state["ema"].items()}
    counts = {name: sum(rank[name].item() for rank in saved.rank_state["accuracy"]) for name in ("tp", "tn")}
    epoch = saved.rank_state["loader"][0]["epoch"]
    assert not np.array_equal(saved.tables["user"].weight[:], ema[saved.tables["user"].key])

    def resume():
        job = job_in(folder, sharding)
        if world == 2:
            job.run(start)
        else:
            with pytest.warns(embzarr.CheckpointWarning, match=f"world size has changed from 2 to {world}"):
                job.run(start)
        assert job.loader.epoch == epoch
        assert job.accuracy.compute() == pytest.approx(sum(counts.values()) / (start * 2 * BATCH))
        compared = set()
        for key, value in job.ema.state_dict().items():
            for shard in value.local_shards() if hasattr(value, "local_shards") else ():
                first = shard.metadata.shard_offsets[0]
                assert np.array_equal(shard.tensor, ema[key][first : first + len(shard.tensor)])
                compared.add(key)
            if type(value) is torch.Tensor:
                assert np.array_equal(value, ema[key])
                compared.add(key)
        with job.manager:
            for step in range(start, start + 10):
                job.train_step()
                job.manager.save(step + 1)
        return compared

    assert set.union(*ranks.run(world, resume)) == set(ema)
    later = embzarr.open(folder / f"step-{start + 10}")
    factor = 0.1 + 0.9 * min(start + 10, 200) / 200
    for entries, rate in ((later.tables, 0.05), (later.dense, 0.01)):
        for entry in entries.values():
            assert entry.optimizer.hyperparameters["lr"] == pytest.approx(rate * factor)
    assert later.tables["user"].sharding.type == sharding
