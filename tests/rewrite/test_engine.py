"""Tasks and their results give the same checkpoint wherever, whenever and however often they run."""

import multiprocessing
import operator
import pickle
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import embzarr
from embzarr.array.source import InMemory
from embzarr.format import quantized
from embzarr.parallel import Meter
from embzarr.rewrite.engine import Original, Rewriter, unchanged
from embzarr.rewrite.quantize import Quantizer
from embzarr.storage import syscalls
from embzarr.storage.local import _LocalInputFile

VALUES = np.random.default_rng(0).standard_normal((5003, 24), np.float32)


@pytest.fixture
def source(path, monkeypatch):
    monkeypatch.setattr("embzarr.format.grid.CHUNK_BYTES", 2**10)
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**15)
    with embzarr.Writer(path, step=4) as writer:
        state = embzarr.OptimizerState("adagrad", {"sum": VALUES**2})
        writer.add_table("t", VALUES, optimizer=state, ids=[f"id {row}" for row in range(len(VALUES))])
        writer.add_table("empty", VALUES[:0])
        writer.add_dense("scalar", 2.5)
    return path


def to_4_bits(entry, sources):
    if "weight" not in sources:
        return entry, sources
    quantizer = Quantizer(sources["weight"], 4, entry.key)
    return replace(entry, bits=4, optimizer=None), sources | dict.fromkeys(quantized.PARTS, quantizer)


def rewritten(source, destination, rewrite, **options):
    with Rewriter(Original(source), destination, rewrite, **options) as rewriter:
        rewriter.run(Meter(None), threads=1)
        rewriter.draft.commit(rewriter.finish())
    return rewriter


def entry_files(folder):
    """All but the root and the run, which hold the save's id and time."""
    files = [file for name in ("tables", "dense") for file in (folder / name).rglob("*") if file.is_file()]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    ("rewrite", "options"), [(unchanged, {"compression": "zstd", "read_back": True}), (to_4_bits, {})]
)
def test_tasks_run_twice_in_other_processes_and_in_any_order(source, tmp_path, pool, rewrite, options):
    in_order = rewritten(source, tmp_path / "in order", rewrite, **options)
    with Rewriter(Original(source), tmp_path / "shuffled", rewrite, **options) as rewriter:
        tasks = list(rewriter.tasks())
        random.Random(0).shuffle(tasks)
        twice = [task for task in tasks for _ in range(2)]  # side by side, so that they may overlap
        results = list(pool.map(operator.call, twice))
        random.Random(1).shuffle(results)
        for result in results:
            rewriter.add(result)
        rewriter.draft.commit(rewriter.finish())
    assert len(tasks) > 5 and max(len(pickle.dumps(result)) for result in results) < 1000
    assert entry_files(tmp_path / "shuffled") == entry_files(tmp_path / "in order")
    assert rewriter.summaries == in_order.summaries and embzarr.verify(tmp_path / "shuffled").ok


def test_pickled_tasks_write_to_an_object_store(source, tmp_path, bucket):
    rewritten(source, tmp_path / "local", to_4_bits)
    with Rewriter(Original(source), f"{bucket.url}/c", to_4_bits) as rewriter:
        for task in [*rewriter.tasks()][::-1] * 2:
            rewriter.add(pickle.loads(pickle.dumps(task))())
        rewriter.draft.commit(rewriter.finish())
    assert all(bucket.get(f"c/{name}") == data for name, data in entry_files(tmp_path / "local").items())
    assert embzarr.verify(f"{bucket.url}/c").ok


def test_a_pickled_task_makes_its_own_file_durable(source, tmp_path):
    with Rewriter(Original(source), tmp_path / "c", unchanged) as rewriter:
        task = pickle.loads(pickle.dumps(next(rewriter.tasks())))
        with mock.patch.object(syscalls, "sync_file", wraps=syscalls.sync_file) as sync:
            task()
    assert sync.call_args.args[0].endswith("/tables/t/weight/c.0.0")


def test_a_second_run_that_fails_leaves_the_file_of_the_first(source, tmp_path):
    with Rewriter(Original(source), tmp_path / "c", unchanged) as rewriter:
        for task in rewriter.tasks():
            rewriter.add(task())
            with pytest.raises(ZeroDivisionError):
                task(Meter(lambda *_: 1 / 0))
        rewriter.draft.commit(rewriter.finish())
    assert embzarr.verify(tmp_path / "c").ok and embzarr.diff(source, tmp_path / "c").same


@pytest.mark.parametrize("fault", ["a result is lost", "tasks are left", "results disagree"])
def test_nothing_is_committed_unless_every_file_is_accounted_for(source, tmp_path, fault):
    with (
        pytest.raises(embzarr.CheckpointError, match="different files|are missing"),
        Rewriter(Original(source), tmp_path / "c", unchanged) as rewriter,
    ):
        if fault != "tasks are left":
            first, *others = rewriter.tasks()
            for task in others:
                rewriter.add(task())
        if fault == "results disagree":
            rewriter.add(first())
            rewriter.add(replace(first, source=InMemory(-VALUES, "float32"))())
        rewriter.draft.commit(rewriter.finish())
    assert list(tmp_path.iterdir()) == [source]


def test_a_rewrite_changes_and_drops_entries(source, tmp_path):
    def rewrite(entry, sources):
        return (entry, sources | {"weight": InMemory(-VALUES, "float32")}) if entry.key == "t" else None

    rewritten(source, tmp_path / "c", rewrite)
    copy = embzarr.open(tmp_path / "c")
    assert (list(copy.tables), list(copy.dense), copy.step) == (["t"], [], 4)
    np.testing.assert_array_equal(copy.tables["t"].weight, -VALUES)
    assert embzarr.verify(tmp_path / "c").ok


@pytest.mark.parametrize("bits", [8, 2])
@pytest.mark.parametrize("shape", [(40_001, 1), (20_011, 3), (5003, 24), (301, 700), (37, 5000)])
def test_a_table_of_many_files_is_quantized_as_a_whole_one_is(source, tmp_path, monkeypatch, shape, bits):
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**13)
    monkeypatch.setattr("embzarr.format.grid._WIDEST_CHUNK_BYTES", 2**10)  # files side by side, too
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    embzarr.write(tmp_path / "a", {"t": values})
    (loss,) = embzarr.quantize(tmp_path / "a", tmp_path / "b", bits=bits).tables
    expected = quantized.dequantize(*quantized.quantize(values, bits), bits, shape[1])
    np.testing.assert_array_equal(embzarr.open(tmp_path / "b").tables["t"].weight, expected)
    assert loss.max_error == abs(expected - values).max() and embzarr.verify(tmp_path / "b").files > 3
    assert loss.relative_error == pytest.approx(
        np.linalg.norm(expected - values) / np.linalg.norm(values), 1e-4
    )


def test_an_archive_reads_its_source_twice_and_its_copy_once(path, tmp_path):
    embzarr.write(path, {"t": VALUES})
    counts = []

    def counting(file, offset, buffer, read_into=_LocalInputFile.read_into):
        counts.append(len(buffer))
        read_into(file, offset, buffer)

    with mock.patch.object(_LocalInputFile, "read_into", counting):
        embzarr.archive(path, tmp_path / "c", compression=None)
    assert sum(counts) == pytest.approx(3 * VALUES.nbytes, 0.05)
