import tracemalloc

import duckdb
import ml_dtypes
import numpy as np
import polars
import pyarrow
import pytest

import embzarr
from tests.support.damage import flip_bit
from tests.support.tables import SLOT_VALUES, write_slots

VALUES = np.arange(60, dtype=np.float32).reshape(20, 3)
READERS = {
    "pyarrow": lambda table: pyarrow.table(table).to_pydict(),
    "polars": lambda table: polars.DataFrame(table).to_dict(as_series=False),
    "duckdb": lambda users: duckdb.sql("select id, weight from users").to_arrow_table().to_pydict(),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@each_reader
@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        (None, np.float32),
        ([f"é{i:03}" for i in range(20)], np.float16),
        (range(40, 20, -1), ml_dtypes.bfloat16),
    ],
)
def test_a_table_is_queried_directly_and_again(path, monkeypatch, read, ids, dtype):
    monkeypatch.setattr("embzarr.checkpoint.batches.BATCH_BYTES", 70)
    embzarr.write(path, {"t": VALUES.astype(dtype)}, ids=ids and {"t": ids})
    table = embzarr.open(path).tables["t"]
    assert read(table) == read(table) == {"id": list(ids or range(20)), "weight": VALUES.tolist()}


@each_reader
def test_only_slots_that_hold_an_id_are_rows(path, read):
    found = read(embzarr.open(write_slots(path)).tables["t"])
    assert found == {"id": [-7, -(2**63), 1, 2**53 + 1, 0], "weight": SLOT_VALUES[[0, 1, 2, 4, 6]].tolist()}


@each_reader
def test_damage_ends_a_query_with_an_error(path, read):
    embzarr.write(path, {"t": np.ones((2**16, 64), np.float32)})
    flip_bit(path / "tables/t/weight/c.0.0", 15 * 2**20)
    with pytest.raises(BaseException, match="chunk-crc"):
        read(embzarr.open(path).tables["t"])


def test_a_stream_holds_little_of_the_table(path, monkeypatch):
    monkeypatch.setattr("embzarr.checkpoint.batches.BATCH_BYTES", 2**16)
    embzarr.write(path, {"t": (values := np.ones((2**15, 64), np.float32))})
    stream = pyarrow.RecordBatchReader.from_stream(embzarr.open(path).tables["t"])
    tracemalloc.start()
    rows = sum(map(len, stream))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == len(values) and peak < values.nbytes / 4
