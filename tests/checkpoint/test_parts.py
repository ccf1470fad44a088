"""A table that many processes write, and a `Writer` that is given what the reader returns."""

import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from tests.support.histories import assert_same, write_run
from tests.support.reads import size_of
from tests.support.tables import write_quantized, write_slots

VALUES = np.random.default_rng(0).standard_normal((10_007, 16), np.float32)
ROWWISE = embzarr.OptimizerState("rowwise_adagrad", hyperparameters={"lr": 0.1}, fused=True)


def write_part(part):
    ids, values = [f"id {row}" for row in part.rows], VALUES[part.rows]
    return part.write(values, ids=ids, columns={"count": np.array(part.rows)}, sum=values[:, 0] ** 2)


def test_processes_write_one_table(path, bucket):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for place in (path, f"{bucket.url}/c"):
            with embzarr.Writer(place, compression="zstd") as writer:
                parts = writer.split_table("t", VALUES.shape, "float32", parts=5, optimizer=ROWWISE)
                writer.collect(pool.map(write_part, parts[::-1]))
                writer.add_dense("bias", VALUES[0])
            table = embzarr.open(place).tables["t"]
            assert embzarr.verify(place).ok and np.array_equal(table[:], VALUES) and table.optimizer.fused
            assert np.array_equal(table.optimizer.state["sum"][:, 0], VALUES[:, 0] ** 2)
            assert table.rows_of("id 9000") == table.columns["count"][9000] == 9000
            with pytest.raises(embzarr.StorageError, match="ended"):
                parts[0].write(-VALUES[parts[0].rows])


@settings(max_examples=30)
@given(
    st.sampled_from([0, 1, 7, 1009, 10_007]),
    st.integers(0, 16),
    st.integers(1, 40),
    st.sampled_from([None, 1024]),
)
def test_the_parts_cover_any_table(tmp_path_factory, rows, width, count, chunk_bytes):
    path, values = tmp_path_factory.mktemp("parts") / "c", VALUES[:rows, :width]
    with embzarr.Writer(path, chunk_bytes=chunk_bytes) as writer:
        parts = writer.split_table("t", values.shape, parts=count, ids=np.arange(rows) * 3)
        assert [row for part in parts for row in part.rows] == list(range(rows)) and len(parts) == count
        writer.collect(pickle.loads(pickle.dumps(part)).write(values[part.rows]) for part in parts)
    assert np.array_equal(embzarr.open(path).tables["t"][:], values) and embzarr.verify(path).ok


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "parts were not collected: 1"),
        ("repeated", "part 0 was collected twice"),
        ("of another writer", "part 0 is stale"),
        ("written again", "receipt of part 1 is stale"),
        ("short", "but was given 3 rows"),
        ("other slots", "differ in their slots"),
        ("the same ids", "is repeated"),
    ],
)
def test_a_wrong_part_commits_nothing(path, tmp_path, fault, message):
    def begin(writer):
        return writer.split_table("t", VALUES.shape, parts=3, optimizer=ROWWISE)

    with embzarr.Writer(tmp_path / "other") as writer:
        writer.collect(old := list(map(write_part, begin(writer))))
    with pytest.raises(embzarr.UsageError, match=message), embzarr.Writer(path) as writer:
        receipts, part = list(map(write_part, parts := begin(writer))), parts[1]
        values, count = VALUES[part.rows], {"count": np.array(part.rows)}
        receipts[1:2] = {
            "missing": lambda: [],
            "repeated": lambda: receipts[:2],
            "of another writer": lambda: old[:1],
            "written again": lambda: [part.write(-values), receipts[1]][1:],
            "short": lambda: [part.write(VALUES[:3])],
            "other slots": lambda: [part.write(values)],
            "the same ids": lambda: [
                part.write(values, ids=receipts[0].ids, columns=count, sum=values[:, 0])
            ],
        }[fault]()
        writer.collect(receipts)
    assert [each.name for each in tmp_path.iterdir()] == ["other"]


def test_each_block_of_a_dask_array_is_computed_once_on_the_workers(path, tmp_path):
    import os

    import dask.array

    from tests.support.cluster import cluster

    def made(block, log=tmp_path / "log"):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return block * 2

    lazy = dask.array.from_array(VALUES, chunks=(3000, 8)).map_blocks(made, meta=VALUES[:0])
    with cluster() as client, client.as_current(), embzarr.Writer(path) as writer:
        state = embzarr.OptimizerState("rowwise_adagrad", {"sum": lazy[:, 0] ** 2})
        writer.add_table("t", lazy, optimizer=state, ids=range(len(VALUES)))
    table, pids = embzarr.open(path).tables["t"], (tmp_path / "log").read_text().split()
    assert len(pids) == 8 and str(os.getpid()) not in pids and embzarr.verify(path).ok
    assert np.array_equal(table[:], VALUES * 2) and np.array_equal(
        table.optimizer.state["sum"][:, 0], table[:, 0] ** 2
    )


@pytest.mark.parametrize("chunks", [(5000, 16), (777, 5), (10_007, 1)])
def test_each_chunk_of_a_zarr_array_is_read_once(path, monkeypatch, chunks):
    import zarr

    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**16)
    reads = []

    class Counting(zarr.storage.MemoryStore):
        async def get(self, key, *rest, **options):
            reads.append(key)
            return await super().get(key, *rest, **options)

    source = zarr.create_array(Counting(), data=VALUES, chunks=chunks)
    reads.clear()
    embzarr.write(path, {"t": source})
    assert len(reads) == len(set(reads)) == source.nchunks
    assert np.array_equal(embzarr.open(path).tables["t"][:], VALUES)


def written_again(old, path, **options):
    state = {"state": old.state, "rank_state": old.rank_state, "extra_state": old.extra_state}
    with embzarr.Writer(path, step=old.step, metadata=old.metadata, **state, **options) as writer:
        for key, each in old.tables.items():
            fields = {
                name: getattr(each, name)
                for name in ("features", "aliases", "follows", "pooling", "sharding")
            }
            writer.add_table(key, each, optimizer=each.optimizer, **fields)
        for key, each in old.dense.items():
            writer.add_dense(key, each, optimizer=each.optimizer, aliases=each.aliases, follows=each.follows)
    return embzarr.open(path)


@pytest.mark.parametrize("kind", ["id map", "quantized", "delta"])
def test_a_writer_takes_what_the_reader_returns(path, tmp_path, kind):
    {
        "id map": write_slots,
        "quantized": lambda at: write_quantized(at, 4),
        "delta": lambda _: write_run(tmp_path),
    }[kind](path)
    new = written_again(old := embzarr.open(path), tmp_path / "new")
    assert_same(path, new.path)
    assert [each.encoding for each in new.tables.values()] == [each.encoding for each in old.tables.values()]
    if kind == "delta":
        written_again(old, tmp_path / "delta", base=old.base)
        assert_same(path, tmp_path / "delta")
        assert size_of(tmp_path / "delta") < 1.1 * size_of(path)


def test_bfloat16_rows_are_appended_as_they_were_read(path, tmp_path):
    import ml_dtypes

    embzarr.write(path, {"t": VALUES.astype(ml_dtypes.bfloat16)})
    table = embzarr.open(path).tables["t"]
    with embzarr.Writer(tmp_path / "new") as writer:
        stream = writer.stream_table("t", table.shape, table.dtype)
        with (
            pytest.raises(embzarr.UsageError, match="would be rounded"),
            embzarr.Writer(tmp_path / "no") as other,
        ):
            other.stream_table("t", table.shape, table.dtype).append(VALUES)
        stream.append(table[:25]), stream.append(table[25:])
    assert_same(path, tmp_path / "new")


def test_a_follower_needs_its_table(path):
    with pytest.raises(embzarr.UsageError, match="ids-follows"), embzarr.Writer(path) as writer:
        writer.add_dense("bias", VALUES[:, 0], follows="user")
    assert not path.exists()
