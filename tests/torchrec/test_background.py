import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import embzarr
from embzarr import StorageError, UsageError
from embzarr.torch.live import host_copy
from embzarr.torchrec import async_save, release_memory
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks
from tests.support.stages import at

TABLES = [Table("a"), Table("b", "column_wise"), Table("c", "data_parallel")]


def test_the_checkpoint_is_the_state_at_the_call_while_training_goes_on(tmp_path):
    @on_ranks(2)
    def _():
        job = Job(TABLES, "adagrad", head=True).train(range(2)).save(tmp_path / "sync")
        metadata, gate = {"seen": [2]}, threading.Event()
        with at("writing_files", gate.wait):
            pending = async_save(tmp_path / "async", job.model, job.optimizer, metadata=metadata)
            metadata["seen"].append(3)
            job.optimizer.param_groups[0]["lr"] = 0.2
            job.train(range(2, 4))
            with pytest.raises(TimeoutError):
                pending.result(0.01)
            gate.set()
            job.train(range(4, 12))  # training's collectives run beside the save's
            pending.result()
        assert pending.done()

    from embzarr.analysis.diff import diff

    result = diff(tmp_path / "sync", tmp_path / "async")
    assert (result.differences, result.entries) == ([], 5)
    assert embzarr.open(tmp_path / "async").metadata == {"seen": [2]}


def test_later_calls_wait_and_the_memory_is_reused(tmp_path):
    @on_ranks(2)
    def _():
        job, addresses, expected = Job(TABLES, "adagrad"), set(), []
        release_memory()
        for step in range(4):
            expected.append(job.train([step]).weights())
            async_save(tmp_path / str(step), job.model, job.optimizer)
            addresses.add(host_copy._kept[torch.device("cpu")].data_ptr())
        for step in reversed(range(4)):
            job.load(tmp_path / str(step))
            assert_same(job.weights(), expected[step])
        assert len(addresses) == 1
        release_memory()
        assert not host_copy.kept_bytes()


def test_a_failure_surfaces_on_every_rank(tmp_path):
    embzarr.write(tmp_path / "taken", {"t": np.ones((1, 1))})

    @on_ranks(2)
    def _():
        job = Job(TABLES[:1])
        with pytest.raises(UsageError, match="is a set"):
            async_save(tmp_path / "x", job.model, metadata={"a": {1} if dist.get_rank() else 1})
        with pytest.raises(StorageError, match="already exists"):
            async_save(tmp_path / "taken", job.model).result()
        job.save(tmp_path / "once heard, it is not raised again")

        pending = async_save(tmp_path / "taken", job.model)
        if dist.get_rank() == 0:
            with pytest.raises(StorageError):
                pending.result()
        with pytest.raises(StorageError, match="previous background save failed.*already exists"):
            job.save(tmp_path / "x")
        assert embzarr.verify(tmp_path / "x").ok
        job.save(tmp_path / "y")


def test_exit_waits_for_the_save_and_reports_its_failure(path):
    program = f"""
import time, torch
from embzarr.stages import watching
from embzarr.torchrec import async_save
slow = watching(lambda stage: stage == "save_agreed" and time.sleep(0.5))
slow.__enter__()
async_save({str(path)!r}, torch.nn.Linear(2, 2))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert embzarr.verify(path).ok
    again = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert again.returncode == 1 and "already exists" in again.stderr


def test_a_memory_limit_and_larger_files_change_no_value(tmp_path):
    tables = [Table(each, each, rows=30_026) for each in ("row_wise", "column_wise", "data_parallel")]

    @on_ranks(2)
    def _():
        job = Job(tables, "adagrad", head=True).train([0]).save(tmp_path / "base")
        for step, limits in enumerate([(0, 0), (2**21, 2**21), (None, 0)]):
            job.train([step]).save(tmp_path / f"sync-{step}")
            options = {"max_memory": limits[dist.get_rank()], "min_file_bytes": 2**20 * step}
            options["base"] = None if step else tmp_path / "base"
            with at("chunks_written", lambda: time.sleep(0.002)):
                pending = async_save(tmp_path / str(step), job.model, job.optimizer, **options)
                job.train([9])
                pending.result()
        with pytest.raises(UsageError, match="same min_file_bytes"):
            job.save(tmp_path / "x", min_file_bytes=dist.get_rank())

    for step in range(3):
        assert not embzarr.diff(tmp_path / f"sync-{step}", tmp_path / str(step)).differences
    files = [len(list(tmp_path.glob(f"{name}/tables/row_wise/weight/c.*"))) for name in ("base", "1", "2")]
    assert files[0] > 2 and files[1:] == [2, 1]
