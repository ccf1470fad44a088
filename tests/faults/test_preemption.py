"""Signals that a job handles: preemption, Ctrl-C, and handlers that save."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import embzarr
from embzarr import CheckpointError, UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.ranks import Ranks, run
from tests.support.runs import counter, names
from tests.support.stages import at


@pytest.mark.parametrize(("world", "signalled", "in_step"), [(1, 0, False), (3, 0, True), (3, 2, False)])
def test_a_signal_to_one_rank_makes_all_save_at_one_step(tmp_path, world, signalled, in_step):
    def job():
        rank, model, stops = dist.get_rank(), counter(), []
        with CheckpointManager(tmp_path, model, every=10**9, signals=[signal.SIGTERM]) as manager:
            for step in range(1, 100_000):
                dist.barrier() if in_step else time.sleep(0.001 * (1 + rank))
                model.value.fill_(step)
                if rank == signalled and step in (5, *(stop + 5 for stop in stops)):
                    signal.raise_signal(signal.SIGTERM)
                assert manager.preempted == bool(stops)
                is_due = manager.due(step)
                assert manager.save(step) == is_due
                if is_due:
                    assert (
                        manager.preempted
                        and embzarr.open(tmp_path / f"step-{step}").dense["value"][()] == step
                    )
                    stops.append(step)
                if len(stops) == 2:
                    break
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        return stops

    stops = run(world, job)
    assert stops == [stops[0]] * world and len(stops[0]) == 2
    assert names(tmp_path) == {f"step-{step}" for step in stops[0]}
    assert stops[0][0] in (5, 6) or not in_step


def test_steps_with_no_signal_wait_for_no_rank_and_nor_does_a_late_signal(tmp_path):
    def job():
        manager = CheckpointManager(tmp_path, counter(), every=1000, signals=[signal.SIGTERM], timeout=20)
        if dist.get_rank() == 1:
            dist.barrier()  # rank 0 has taken all its steps
            signal.raise_signal(signal.SIGTERM)
        with manager:
            assert not any(manager.due(step) or manager.save(step) for step in range(1, 100))
        if dist.get_rank() == 0:
            dist.barrier()

    run(2, job)


@pytest.mark.parametrize("stage", ["save_started", "writing_files", "manifests_written"])
def test_a_handler_that_saves_runs_once_the_save_that_it_interrupted_has_committed(tmp_path, stage):
    def job():
        def save_and_exit(*_):
            try:
                save(tmp_path / "last", counter())
            finally:
                raise SystemExit

        previous, pending = signal.signal(signal.SIGTERM, save_and_exit), [signal.SIGTERM]
        with at(stage, lambda: pending and signal.raise_signal(pending.pop())), pytest.raises(SystemExit):
            save(tmp_path / "outer", counter())
        assert signal.signal(signal.SIGTERM, previous) is save_and_exit

    run(2, job)
    assert embzarr.verify(tmp_path / "outer").ok and embzarr.verify(tmp_path / "last").ok


def test_ctrl_c_ends_a_call_that_waits_for_a_rank(tmp_path):
    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        save(tmp_path / "first", counter())
        if dist.get_rank() == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                save(tmp_path / "second", counter())
        dist.barrier()  # rank 1 comes only after the Ctrl-C has acted
        if dist.get_rank() == 1:
            with pytest.raises(CheckpointError, match="lost contact"):
                save(tmp_path / "second", counter())

    with Ranks(2) as ranks:
        ranks.start(job)
        assert ranks.results(timeout=60) == [None, None]


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    def job():
        save(tmp_path / "a", model := counter())
        manager = CheckpointManager(tmp_path / "run", model)
        for name, other in [("load", lambda: load(tmp_path / "a", model)), ("restore", manager.restore)]:
            with pytest.raises(UsageError, match=rf"rank 0 called save\(\) and rank 1 called {name}\(\)"):
                other() if dist.get_rank() else save(tmp_path / "b", model)
        save(tmp_path / "b", model)

    run(2, job)
