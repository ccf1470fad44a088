"""The long commands on a Dask cluster give what they give in one process, and go on after a kill."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import embzarr
from embzarr import workers
from tests.support.cluster import cluster
from tests.support.damage import flip_bit
from tests.support.histories import assert_same, files_of, small_files
from tests.support.reads import bytes_read

VALUES = np.random.default_rng(0).standard_normal((40_000, 64), np.float32)


@pytest.fixture(scope="module")
def client():
    with cluster() as each:
        yield each


@pytest.fixture
def large(path, monkeypatch):
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**20)
    monkeypatch.setattr(workers, "WORKER_TASK_BYTES", 2**20)
    with embzarr.Writer(path) as writer:
        writer.add_table("t", VALUES, optimizer=embzarr.OptimizerState("adagrad", {"sum": VALUES**2}))
    return path


def chunk_files(folder):
    return {name: data for name, data in files_of(folder).items() if "/c." in name or ".parquet" in name}


WRITING = {
    "copy": embzarr.copy,
    "archive": embzarr.archive,
    "repair": embzarr.repair,
    "quantize": lambda *places, **how: embzarr.quantize(*places, bits=4, **how),
    "erase": lambda *places, **how: embzarr.erase(*places, "t", [5, 30_000], **how),
    "rewrite": lambda *places, **how: embzarr.rewrite(*places, tables={"t": lambda rows: rows / 2}, **how),
    "export": lambda source, out, **how: embzarr.export(source, "t", out, **how),
    "import": lambda source, out, **how: embzarr.import_checkpoint(source.with_suffix(".npy"), out, **how),
}


class Watched(Executor):
    """Counts what passes between the client and the workers."""

    def __init__(self, inner, repeats=1):
        self.inner, self.repeats, self.bytes, self.futures, self.most = inner, repeats, 0, [], 0

    def submit(self, function, *arguments):
        self.bytes += len(pickle.dumps(arguments))
        self.futures += [self.inner.submit(function, *arguments) for _ in range(self.repeats)]
        self.most = max(self.most, sum(not each.done() for each in self.futures))
        return self.futures[-1]

    @property
    def moved(self):
        return self.bytes + sum(len(pickle.dumps(each.result())) for each in self.futures)


@pytest.mark.parametrize("command", WRITING)
def test_workers_write_the_same_and_the_client_moves_little(client, large, tmp_path, monkeypatch, command):
    monkeypatch.setattr("embzarr.analysis.parquet_folder.FILE_BYTES", 2**21)
    np.save(large.with_suffix(".npy"), VALUES)
    here = WRITING[command](large, tmp_path / "here")
    executor, progress = Watched(client.get_executor()), []
    with bytes_read() as read:
        there = WRITING[command](
            large, tmp_path / "there", executor=executor, progress=lambda *at: progress.append(at)
        )
    assert chunk_files(tmp_path / "there") == chunk_files(tmp_path / "here")
    assert getattr(here, "tables", None) == getattr(there, "tables", None)
    assert len(executor.futures) > 1 and read.total + executor.moved < 0.05 * VALUES.nbytes
    assert progress[-1][0] == progress[-1][1] > 0


def test_workers_find_the_same(client, large, tmp_path):
    embzarr.rewrite(
        large, other := tmp_path / "other", tables={"t": lambda rows: np.where(rows > 3, np.nan, rows)}
    )
    flip_bit(shutil.copytree(large, damaged := tmp_path / "damaged") / "tables/t/weight/c.3.0", 20_000)
    for look in (
        lambda **how: str(embzarr.verify(damaged, **how)),
        lambda **how: str(embzarr.verify(other, finite=True, **how)),
        lambda **how: embzarr.stats(other, **how).to_json(),
        lambda **how: embzarr.diff(large, other, **how).to_json(),
        lambda **how: embzarr.open(large).tables["t"].nearest(VALUES[:3], **how).scores.tolist(),
        lambda **how: embzarr.open(large).tables["t"].nearest(rows=range(9), **how).rows.tolist(),
        lambda **how: embzarr.export(other, "t", tmp_path / "a.parquet", since=large, **how),
    ):
        executor = Watched(client.get_executor())
        with bytes_read() as read:
            found = look(executor=executor)
        assert found == look() and executor.futures and read.total + executor.moved < 0.05 * VALUES.nbytes


def test_a_run_with_ids_on_the_command_line(cli, client, run, tmp_path):
    dask = "--dask", client.scheduler.address
    for command, *rest in (
        ["copy"],
        ["archive"],
        ["repair"],
        ["erase", "user.weight", "person-00003"],
        ["quantize", "--bits=8"],
    ):
        here, there = tmp_path / f"{command} here", tmp_path / f"{command} there"
        assert cli(command, run, here, *rest).status == cli(command, run, there, *rest, *dask).status == 0
        assert_same(here / "step-3", there / "step-3")
    for command in (
        ["verify", run],
        ["stats", run / "step-3"],
        ["diff", run / "step-1", run / "step-3", "--all-rows"],
    ):
        assert cli(*command, *dask) == cli(*command)


def test_what_can_only_be_read_in_order_stays_here_and_says_so(client, tmp_path):
    (tmp_path / "words.txt").write_text("2 2\na 1 2\nb 3 4\n")
    report = embzarr.import_checkpoint(tmp_path / "words.txt", tmp_path / "c", executor=client.get_executor())
    assert "can only be read in order" in dict(report.notes)["executor"]
    assert embzarr.open(tmp_path / "c").tables["words"][:].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("command", ["copy", "archive", "quantize"])
def test_tasks_may_run_twice_at_once_and_few_are_in_flight(large, tmp_path, monkeypatch, command):
    monkeypatch.setattr(workers, "MOST_IN_FLIGHT", 3)
    WRITING[command](large, tmp_path / "once")
    with ThreadPoolExecutor(2) as pool:
        WRITING[command](large, tmp_path / "twice", executor=(executor := Watched(pool, repeats=2)))
    assert chunk_files(tmp_path / "twice") == chunk_files(tmp_path / "once") and executor.most <= 8


@pytest.mark.parametrize("store", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_worker_may_die(large, tmp_path, request, store, bucket):
    destination = tmp_path / "new" if store == "folder" else f"{bucket.url}/new"
    with cluster() as client:
        victims = list(client.run(os.getpid).values())[:1]
        embzarr.archive(
            large,
            destination,
            executor=client.get_executor(),
            progress=lambda *_: victims and os.kill(victims.pop(), signal.SIGKILL),
        )
        assert not victims and embzarr.verify(destination, executor=client.get_executor()).ok
    assert_same(large, destination)


@pytest.mark.parametrize("hidden", ["source", "destination"])
def test_a_worker_that_cannot_see_the_path_says_so(large, tmp_path, hidden):
    class Elsewhere(Executor):
        def submit(self, function, payload, token):
            name = b"step-1" if hidden == "source" else b"target"
            return pool.submit(function, payload.replace(name, b"absent"), token)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(embzarr.StorageError, match="same file system"):
            embzarr.copy(large, tmp_path / "target", executor=Elsewhere())
        if hidden == "source":
            with pytest.raises(embzarr.StorageError, match="does not see"):
                embzarr.verify(large, executor=Elsewhere())
    assert not (tmp_path / "target").exists()


def test_a_long_list_of_files_is_not_sent_with_each_task(path, tmp_path, monkeypatch):
    small_files(monkeypatch)
    embzarr.write(path, {"t": VALUES[:10_000]})
    with ThreadPoolExecutor(1) as pool:
        embzarr.repair(path, tmp_path / "new", executor=(executor := Watched(pool)))
    assert executor.bytes / len(executor.futures) < (path / "tables/t/weight/zarr.json").stat().st_size / 8
    assert files_of(tmp_path / "new") == files_of(path)


def stop_halfway(done, total):
    if total and done > total / 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("command", WRITING)
def test_finished_files_are_kept_and_others_are_not(large, tmp_path, monkeypatch, command):
    monkeypatch.setattr("embzarr.analysis.parquet_folder.FILE_BYTES", 2**21)
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**18 if command == "quantize" else 2**20)
    np.save(large.with_suffix(".npy"), VALUES)
    WRITING[command](large, tmp_path / "whole")

    def stop(done, total):
        if sum(1 for _ in tmp_path.glob(".new.*/**/*.*[0t]")) > 3:
            stop_halfway(done, total)

    with pytest.raises(KeyboardInterrupt):
        WRITING[command](large, tmp_path / "new", progress=stop)
    (draft,) = tmp_path.glob(".new.*")
    expected = chunk_files(tmp_path / "whole")
    rotten, *finished = (name for name, data in sorted(chunk_files(draft).items()) if data == expected[name])
    flip_bit(draft / rotten, 99)
    for name in finished:
        os.utime(draft / name, (0, 0))
    with pytest.raises(embzarr.StorageError, match="another source or with other options"):
        embzarr.archive(large, tmp_path / "new", compression="blosc")
    WRITING[command](large, tmp_path / "new")
    assert chunk_files(tmp_path / "new") == expected and not list(tmp_path.rglob(".*"))
    assert sum(not (tmp_path / "new" / name).stat().st_mtime for name in finished) >= max(
        1, len(finished) - 4
    )


def test_files_that_another_function_made_are_not_kept(large, tmp_path):
    def scaled(factor, **how):
        embzarr.rewrite(large, tmp_path / "new", tables={"t": lambda rows: rows * np.float32(factor)}, **how)

    with pytest.raises(KeyboardInterrupt):
        scaled(2, progress=stop_halfway)
    scaled(3)
    assert np.array_equal(embzarr.open(tmp_path / "new").tables["t"][:], VALUES * 3)


def test_work_goes_on_after_a_real_kill_on_a_store(large, tmp_path, bucket):
    program = """
import os, sys, embzarr, embzarr.format.grid
embzarr.format.grid.FILE_BYTES = 2**20
embzarr.archive(*sys.argv[1:], progress=lambda done, total: done > 0.9 * total and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", program, large, f"{bucket.url}/new"]).returncode == -9
    before, bucket.log[:] = {name for name in bucket.names() if "/c." in name}, []
    embzarr.archive(large, f"{bucket.url}/new")
    written = [each.path for each, _ in bucket.log if each.method == "PUT" and "/c." in each.path]
    assert before and not any(path.endswith(name) for path in written for name in before)
    assert_same(large, f"{bucket.url}/new")
    assert b"save_id" not in bucket.get("new/.embzarr-claims/work/zarr.json")


def die(rows):
    if threading.current_thread() is threading.main_thread() and len(rows) > 1:
        os._exit(1)
    return rows


def test_a_broken_pool_leaves_the_work_to_be_taken_up(large, tmp_path):
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        pytest.raises(embzarr.StorageError, match="run the command again"),
    ):
        embzarr.rewrite(large, tmp_path / "new", tables={"t": die}, executor=pool)
    embzarr.rewrite(large, tmp_path / "new", tables={"t": die})
    assert_same(large, tmp_path / "new")
