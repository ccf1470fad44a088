"""uint64 ids and columns in the reader, the writer and every tool; and ids that do not fit in memory."""

import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zarr
from hypothesis import given
from hypothesis import strategies as st

import embzarr
from embzarr import UsageError
from embzarr.array import spool
from embzarr.rows import id_index

HASHES = [2**64 - 1, 7, 2**63, 2**63 - 1, 2**63 + 2**53 + 1]
WEIGHT = np.arange(15, dtype=np.float32).reshape(5, 3) + 1
COLUMNS = {"count": np.array([5, 4, 3, 2, 2**62]), "seen": np.linspace(0, 1, 5), "weight": np.arange(5) > 2}


def written(path, ids=HASHES, columns=COLUMNS, weight=WEIGHT):
    embzarr.write(path, {"t": weight}, ids={"t": ids}, columns={"t": columns})
    return embzarr.open(path).tables["t"]


@pytest.mark.parametrize(
    "form", [list, lambda ids: np.array(ids, np.uint64), lambda ids: pa.array(ids, pa.uint64())]
)
def test_uint64_ids_are_found_by_value(path, form):
    table = written(path, form(HASHES))
    assert table.ids.dtype == np.uint64 and table.ids.tolist() == HASHES and embzarr.verify(path).ok
    assert table.rows_of(HASHES[::-1]).tolist() == [4, 3, 2, 1, 0]
    assert table.rows_of([-1, 7, -(2**63)], missing=-1).tolist() == [-1, 1, -1]
    assert table.nearest(ids=2**63, k=1).ids.tolist() == [2**63 - 1]
    assert zarr.open_array(path / "tables/t/ids/values", mode="r")[:].tolist() == HASHES


def test_signed_ids_are_not_found_by_their_bits(path):
    table = written(path, [-1, None, 3])
    assert table.rows_of([2**64 - 1, 3], missing=-1).tolist() == [-1, 2] and 2**64 - 1 not in table.ids


@pytest.mark.parametrize(
    ("ids", "words"), [([-1, 2**63], "no 64-bit type"), ([2**64], "does not fit 64 bits")]
)
def test_ids_that_no_type_holds_are_refused(path, monkeypatch, ids, words):
    for batch in (1, 9):
        monkeypatch.setattr(id_index, "_BATCH_IDS", batch)
        with pytest.raises(UsageError, match=words):
            written(path, ids)


def test_every_tool_keeps_ids_and_columns(tmp_path, path, cli):
    table = written(path)
    assert all(np.array_equal(table.columns[name], values) for name, values in COLUMNS.items())
    assert zarr.open_array(path / "tables/t/columns/count", mode="r")[:].tolist() == COLUMNS["count"].tolist()
    assert table.to_xarray()["count"].values.tolist() == COLUMNS["count"].tolist()
    assert (
        pa.table(table).column("id").to_pylist() == HASHES
        and "columns/weight" in pa.table(table).column_names
    )
    assert "count (int64)" in cli("info", path).out and cli("stats", path).status == 0

    (tmp_path / "ids.txt").write_text(f"id\n{2**63}\n")
    asked = "t", 7, 2**64 - 1, "--ids-file", tmp_path / "ids.txt", "--id-kind", "raw"
    shown = json.loads(cli("rows", path, *asked, "--json").out)
    assert shown["ids"] == [7, str(2**64 - 1), str(2**63)] and shown["columns"]["count"] == [4, 5, 3]
    assert (
        cli("rows", path, *asked, "--format", "csv").out.splitlines()[2]
        == f"{2**64 - 1},1.0,2.0,3.0,5,0.0,False"
    )

    embzarr.export(path, "t", tmp_path / "t.safetensors", [7], id_kind="raw")
    tensors = safetensors.numpy.load_file(tmp_path / "t.safetensors")
    assert tensors["id"].dtype == np.uint64 and tensors["count"].tolist() == [4]
    assert len(embzarr.export(path, "t", tmp_path / "t.npy", id_kind="row").notes) == 3
    embzarr.export(path, "t", tmp_path / "t.parquet", id_kind="raw")
    embzarr.import_checkpoint(tmp_path / "t.parquet", tmp_path / "imported")
    embzarr.archive(path, tmp_path / "archived")
    embzarr.write(tmp_path / "copied", {"t": table})
    assert all(embzarr.diff(path, tmp_path / name).same for name in ("imported", "archived", "copied"))
    embzarr.quantize(path, tmp_path / "small", bits=8)
    assert list(embzarr.open(tmp_path / "small").tables["t"].columns) == list(COLUMNS)
    assert "columns were left out" in str(embzarr.convert(path, tmp_path / "c", to="safetensors").notes)


def test_columns_are_compared_by_id(tmp_path):
    written(tmp_path / "a")
    columns = {name: values[::-1].copy() for name, values in COLUMNS.items()}
    columns["count"][0] += 1
    written(tmp_path / "b", HASHES[::-1], columns, WEIGHT[::-1])
    (difference,) = embzarr.diff(tmp_path / "a", tmp_path / "b").differences
    assert "column 'count'" in difference.message and difference.rows.ids.tolist() == HASHES[-1:]
    embzarr.export(tmp_path / "b", "t", tmp_path / "new.parquet", since=tmp_path / "a")
    assert pq.read_table(tmp_path / "new.parquet").column("id").to_pylist() == HASHES[-1:]
    written(tmp_path / "signed", np.array(HASHES, np.uint64).view(np.int64))
    assert not embzarr.diff(tmp_path / "a", tmp_path / "signed").same


def test_a_column_that_is_not_finite_is_reported(path, cli):
    written(path, columns={"seen": np.array([0, 1, np.nan, 3, 4])})
    assert (
        "column 'seen'" in str(embzarr.verify(path, finite=True)) and "column seen" in cli("stats", path).out
    )


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"a b": np.ones(5)}, "name"),
        ({"a": np.ones(4)}, "each of the 5 rows"),
        ({"a": [1] * 5, "A": [1] * 5}, "twice"),
    ],
)
def test_wrong_columns_are_refused(path, columns, words):
    with pytest.raises(UsageError, match=words):
        written(path, columns=columns)
    assert not path.exists()


def test_a_streamed_table_takes_columns(path):
    with embzarr.Writer(path) as writer:
        writer.stream_table("t", (5, 3), columns={"count": range(5)}).append(WEIGHT)
    assert embzarr.open(path).tables["t"].columns["count"][:].tolist() == [0, 1, 2, 3, 4]


@given(st.lists(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 5)), max_size=9), max_size=9))
def test_pairs_are_sorted_through_a_file(tmp_path, monkeypatch, batches):
    for name, value in {"_SORTED_PAIRS": 5, "_MERGED_PAIRS": 6, "_MEMORY_BYTES": 16}.items():
        monkeypatch.setattr(spool, name, value)
    sorter = spool.PairSorter(str(tmp_path))
    for batch in batches:
        sorter.add(*np.array(batch, np.int64).reshape(-1, 2).T)
    found = [
        pair for keys, values in sorter.blocks() for pair in zip(keys.tolist(), values.tolist(), strict=True)
    ]
    assert found == sorted(pair for batch in batches for pair in batch) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["npy", "parquet"])
def test_the_memory_of_an_import_does_not_grow_with_its_ids(tmp_path, monkeypatch, source):
    for name, value in {"_SORTED_PAIRS": 2**16, "_MERGED_PAIRS": 2**16, "_MEMORY_BYTES": 2**18}.items():
        monkeypatch.setattr(spool, name, value)
    ids = np.arange(1, 3 * 10**6 + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    np.save(tmp_path / "ids.npy", ids)
    np.save(tmp_path / "t.npy", values := np.ones((len(ids), 1), np.float16))
    pq.write_table(
        pa.table({"id": ids, "v": pa.FixedSizeListArray.from_arrays(values[:, 0], 1)}), tmp_path / "t.parquet"
    )
    tracemalloc.start()
    options = {"ids_file": tmp_path / "ids.npy"} if source == "npy" else {}
    embzarr.import_checkpoint(tmp_path / f"t.{source}", tmp_path / "new", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.nbytes, "the ids and their index are three times that"
    assert embzarr.verify(tmp_path / "new").ok
    assert embzarr.open(tmp_path / "new").tables["t"].rows_of(ids[::99_999]).tolist() == [
        *range(0, len(ids), 99_999)
    ]
