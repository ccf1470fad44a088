"""Ranks that are killed or stopped in the middle of a save."""

import contextlib
import itertools
import os
import signal

import pytest
import torch.distributed as dist

from embzarr import CheckpointError
from embzarr.torchrec import CheckpointManager
from tests.faults.jobs import assert_holds, job_at, opens, reach, weights_at
from tests.support.models import assert_same
from tests.support.ranks import DIED, Ranks, run
from tests.support.stages import at

BEFORE_THE_COMMIT = ["draft_begun", "chunks_written", "manifests_written"]
STAGES = [*BEFORE_THE_COMMIT, "committed", "root_deleted"]


def manager_of(job, folder, **options):
    return CheckpointManager(folder, job.model, job.optimizer, keep_last=1, **options)


def kill_and_restart(folder, environment, stage, victims, background):
    def doomed(pids):
        reach(environment)
        with manager_of(job_at(1), folder) as manager:
            manager.save(1)
        (manager := manager_of(job := job_at(0), folder, background=background)).restore()
        job.model.load_state_dict(job_at(2).model.state_dict())
        dist.barrier()
        pids = pids if dist.get_rank() == 0 else []
        try:
            with (
                at(stage, lambda: [os.kill(pids.pop(), signal.SIGKILL) for _ in list(pids)]),
                manager,
            ):
                manager.save(2)
        except CheckpointError as error:
            assert "lost contact" in str(error)
            return "failed"
        return "saved"

    with Ranks(2) as ranks:
        ranks.start(doomed, [ranks.processes[rank].pid for rank in victims])
        outcomes = ranks.results(timeout=60)  # far below the save's timeout, so no rank waited for that
        for rank in victims:
            ranks.processes[rank].join(30)
            assert ranks.processes[rank].exitcode == -signal.SIGKILL

    committed = opens(f"{folder}/step-2")
    assert committed or "saved" not in outcomes
    if stage not in BEFORE_THE_COMMIT:
        assert committed
    elif (stage, victims) != ("manifests_written", [1]):  # rank 1 may have finished its part by then
        assert not committed
    assert committed or opens(f"{folder}/step-1")
    for step in (1, 2):
        if opens(f"{folder}/step-{step}"):
            assert_holds(f"{folder}/step-{step}", step)

    def restart():
        reach(environment)
        with manager_of(job := job_at(0), folder) as manager:
            step = manager.restore().step
            assert_same(job.weights(), weights_at(step))
            manager.save(step + 1)
        return step, manager.restore().step

    assert run(3, restart) == [(2, 3) if committed else (1, 2)] * 3


def each_stage_with(*ways):
    """The stages take the ways in turn: who is killed, and whether the save is in the background."""
    cases = [(stage, *way) for stage, way in zip(STAGES, itertools.cycle(ways))]
    return pytest.mark.parametrize(("stage", "victims", "background"), cases, ids=str)


@each_stage_with(([0], False), ([1], True), ([0, 1], True))
def test_a_kill_on_a_file_system(tmp_path, stage, victims, background):
    kill_and_restart(str(tmp_path), {}, stage, victims, background)
    assert not list(tmp_path.glob(".*")), "the killed save's draft is cleared away"


@each_stage_with(([1], False), ([0], True), ([0, 1], False), ([1], True))
def test_a_kill_on_an_object_store(bucket, stage, victims, background):
    kill_and_restart(bucket.url, bucket.environment, stage, victims, background)


@pytest.mark.parametrize("next_call", ["save", "restore"])
def test_the_call_after_a_background_save_does_not_wait_for_a_rank_that_died_in_it(tmp_path, next_call):
    def job():
        manager = manager_of(job_at(1), tmp_path)
        with at("chunks_written", lambda: dist.get_rank() == 1 and os.kill(os.getpid(), signal.SIGKILL)):
            manager.save(1)
            with pytest.raises(CheckpointError, match="previous background save failed.*lost contact"):
                manager.save(2) if next_call == "save" else manager.restore()

    with Ranks(2) as ranks:
        ranks.start(job)
        assert ranks.results(timeout=60) == [None, DIED]


@pytest.mark.parametrize(
    ("stage", "sleeper"), [("draft_begun", 0), ("chunks_written", 2), ("manifests_written", 1)]
)
def test_a_stopped_rank_is_waited_for_only_until_the_timeout(tmp_path, stage, sleeper):
    def job(pids):
        model, rank, stops = job_at(1), dist.get_rank(), [signal.SIGSTOP]
        dist.barrier()
        model.save(tmp_path / "earlier", timeout=3)

        def stop_once():
            with contextlib.suppress(IndexError):
                os.kill(os.getpid(), stops.pop())

        awake = dist.new_group([each for each in range(3) if each != sleeper])
        with (
            at(stage, lambda: rank == sleeper and stop_once()),
            pytest.raises(CheckpointError, match="timeout=3 seconds"),
        ):
            model.save(tmp_path / "later", timeout=3)
        if rank != sleeper:
            dist.barrier(awake)  # both have given up while the third is still stopped
            os.kill(pids[sleeper], signal.SIGCONT)
        dist.barrier()
        assert not opens(tmp_path / "later")
        dist.barrier()
        model.save(tmp_path / "later", timeout=3)

    with Ranks(3) as ranks:
        ranks.start(job, [process.pid for process in ranks.processes])
        assert DIED not in ranks.results(timeout=60)
    assert_holds(tmp_path / "earlier", 1)
    assert_holds(tmp_path / "later", 1)
