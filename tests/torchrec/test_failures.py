"""An error on one rank is raised on all, none hangs, and nothing half-saved opens."""

import errno
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch.distributed as dist

import embzarr
from embzarr import CheckpointError, InvalidCheckpointError, StorageError, UsageError
from embzarr.storage import syscalls
from embzarr.torch.live.staging import Staging
from tests.support.damage import flip_bit
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import DIED, Ranks, on_ranks
from tests.support.stages import at

pytestmark = pytest.mark.stack

TABLES = [Table("a"), Table("b", "column_wise"), Table("c", rows=100_003)]


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_arguments_that_differ_between_ranks_are_refused(tmp_path):
    @on_ranks(3)
    def _():
        job, odd = Job(TABLES[:1]), dist.get_rank() == 2
        for name, options, message in [
            (f"x{odd}", {}, "same path, but rank 0 passed .*xFalse' and rank 2 passed .*xTrue"),
            ("x", {"step": 1 + odd}, "same step"),
            ("x", {"metadata": {"position": odd}}, "same metadata.*rank_state="),
            ("x", {"metadata": {"bad": {1} if odd else 1}}, r"metadata\['bad'\] is a set.*on rank 2"),
            ("x", {"step": -1}, "step must be"),
            ("x", {"compression": "zip"}, "compression= must be"),
        ]:
            with pytest.raises(UsageError, match=message):
                job.save(tmp_path / name, **options)
        job.save(tmp_path / "x", metadata={"a": 1, "b": 2} if odd else {"b": 2, "a": 1})
        with pytest.raises(UsageError, match="same cast"):
            job.load(tmp_path / "x", cast=odd)
        with pytest.raises(StorageError, match="already exists"):
            job.save(tmp_path / "x")

    assert names(tmp_path) == ["x"]


@pytest.mark.parametrize("failing_rank", [0, 1])
@pytest.mark.parametrize("victim", [(syscalls, "write_fully"), (syscalls, "sync_folder"), (Staging, "read")])
def test_a_failure_on_one_rank_is_raised_on_all_and_a_retry_works(path, victim, failing_rank):
    @on_ranks(3)
    def _():
        job = Job(TABLES, "adagrad")
        fault = mock.patch.object(*victim, side_effect=OSError(errno.ENOSPC, "No space left on device"))
        if dist.get_rank() == failing_rank:
            fault.start()
        with pytest.raises(CheckpointError, match="No space left"):
            job.save(path)
        fault.stop()
        dist.barrier()
        assert names(path.parent) == []
        dist.barrier()
        job.save(path)

    assert embzarr.verify(path).ok


def test_ranks_that_do_not_share_the_path_fail_before_data_is_written(path):
    @on_ranks(2)
    def _():
        job = Job(TABLES[:1])
        with (
            mock.patch("os.path.isdir", lambda _: dist.get_rank() == 0),
            mock.patch.object(syscalls, "write_fully", side_effect=AssertionError),
            pytest.raises(StorageError, match=r"same file system.*on rank 1"),
        ):
            job.save(path)

    assert names(path.parent) == []


@pytest.mark.parametrize(
    ("stage", "victim"), [("planning", 1), ("writing_files", 2), ("writing_manifests", 1), ("committing", 0)]
)
def test_a_killed_rank_leaves_nothing_that_opens(tmp_path, stage, victim):
    def job():
        model = Job(TABLES, "adagrad").save(tmp_path / "earlier")
        with (
            at(stage, lambda: dist.get_rank() == victim and os.kill(os.getpid(), signal.SIGKILL)),
            pytest.raises(CheckpointError, match="lost contact with another rank"),
        ):
            model.save(tmp_path / "later")  # with the default timeout, so only a closed connection ends it

    with Ranks(3) as ranks:
        assert ranks.run(job) == [DIED if rank == victim else None for rank in range(3)]
    assert embzarr.verify(tmp_path / "earlier").ok
    for name in {*names(tmp_path), "later"} - {"earlier"}:
        with pytest.raises(InvalidCheckpointError):
            embzarr.open(tmp_path / name)

    @on_ranks(2)
    def _():
        Job(TABLES).save(tmp_path / "later")

    assert names(tmp_path) == ["earlier", "later"]


def test_a_rank_that_never_calls_is_waited_for_only_until_the_timeout(tmp_path):
    @on_ranks(2)
    def _():
        job = Job(TABLES[:1]).save(tmp_path / "first", timeout=3)
        if dist.get_rank() == 0:
            with pytest.raises(CheckpointError, match="timeout=3 seconds"):
                job.save(tmp_path / "second", timeout=3)
        dist.barrier()
        time.sleep(0.1)
        if dist.get_rank() == 1:
            with pytest.raises(CheckpointError, match="lost contact"):
                job.save(tmp_path / "second", timeout=3)
        job.save(tmp_path / "second", timeout=3)

    assert names(tmp_path) == ["first", "second"]


def test_damage_is_raised_on_every_rank(path):
    @on_ranks(2)
    def _():
        Job(TABLES, "adagrad").save(path)

    file = sorted((path / "tables/c/optimizer/sum").glob("c.*"))[-1]
    name, whole = str(file.relative_to(path)), file.read_bytes()
    file.write_bytes(whole[:-1])

    @on_ranks(2)
    def _():
        job = Job(TABLES, "adagrad", seed=1)
        before = job.weights()
        with pytest.raises(InvalidCheckpointError, match="file-size") as caught:
            job.load(path)
        assert caught.value.file == name
        assert_same(job.weights(), before)

    file.write_bytes(whole)
    flip_bit(file, len(whole) // 2)

    @on_ranks(2)
    def _():
        with pytest.raises(
            InvalidCheckpointError, match=r"partly overwritten.*on rank 1.*chunk-crc"
        ) as caught:
            Job(TABLES, "adagrad").load(path)
        assert caught.value.file == name


@pytest.mark.parametrize(
    ("module", "failure"), [("torch", "ImportError('absent')"), ("fbgemm_gpu", "OSError('undefined symbol')")]
)
def test_a_broken_stack_says_what_to_install(tmp_path, module, failure):
    (tmp_path / f"{module}.py").write_text(f"raise {failure}")
    result = subprocess.run(
        [sys.executable, "-c", "import embzarr.torchrec"], cwd=tmp_path, capture_output=True
    )
    assert f"importing {module} failed" in result.stderr.decode()
    assert "pip install 'embzarr[torchrec-cpu]'" in result.stderr.decode()
