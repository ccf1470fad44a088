"""Parquet files that pyarrow and `embzarr export` wrote."""

import numpy as np
import pytest

import embzarr
from embzarr import import_checkpoint
from tests.importers.common import USER, assert_refused

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

VALUES = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
WORDS = [f"wörd {i}" for i in range(50)]


@pytest.fixture
def written(tmp_path):
    def written(columns, name="items.parquet", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=16, **options)
        return tmp_path / name

    return written


@pytest.mark.parametrize(
    ("ids", "vector", "dtype"),
    [
        (pa.array(WORDS), pa.list_(pa.float32()), "float32"),
        (pa.array(WORDS).dictionary_encode(), pa.list_(pa.float32(), 3), "float32"),
        (pa.array(WORDS, pa.large_string()), pa.large_list(pa.float64()), "float64"),
        (pa.array(range(-25, 25), pa.int32()), pa.list_(pa.float16()), "float16"),
        (pa.array(range(2**62, 2**62 + 50), pa.uint64()), pa.list_(pa.float32()), "float32"),
    ],
)
def test_types_of_ids_and_vectors(ids, vector, dtype, written, path):
    values = VALUES.astype(dtype)
    source = written({"score": VALUES[:, 0], "embedding": pa.array(list(values), vector), "item": ids})
    import_checkpoint(source, path)
    table = embzarr.open(path).tables["items"]
    np.testing.assert_array_equal(table.columns["score"], VALUES[:, 0])
    assert (table.dtype, table.ids[:].tolist()) == (dtype, ids.to_pylist())
    np.testing.assert_array_equal(table.weight, values)


def test_our_own_export(cli, tmp_path):
    embzarr.write(tmp_path / "a", {USER: VALUES})
    for name, rows in {"all": [], "some": [7, 2]}.items():
        assert cli("export", tmp_path / "a", "user", tmp_path / f"{name}.parquet", *rows).status == 0
        import_checkpoint(tmp_path / f"{name}.parquet", tmp_path / name)
    assert cli("diff", tmp_path / "a", tmp_path / "all").status == 0
    some = embzarr.open(tmp_path / "some").tables[USER]
    np.testing.assert_array_equal(some.weight[some.rows_of([2, 7])], VALUES[[2, 7]])


@pytest.mark.parametrize("ids", [WORDS, list(range(50, 0, -1))], ids=["strings", "integers"])
def test_our_own_export_of_a_table_with_ids(ids, cli, tmp_path, path):
    embzarr.write(tmp_path / "a", {USER: VALUES}, ids={"user": ids})
    assert cli("export", tmp_path / "a", "user", tmp_path / "a.parquet", "--id-kind", "raw").status == 0
    import_checkpoint(tmp_path / "a.parquet", path)
    table = embzarr.open(path).tables[USER]
    assert (table.ids[:].tolist(), table.weight[:].tolist()) == (ids, VALUES.tolist())


def test_several_candidates_must_be_named(written, cli, path):
    source = written({"sku": range(50), "title": WORDS, "text": list(VALUES[:, :2]), "image": list(VALUES)})
    assert_refused(cli("import", source, path), path, 2, "--ids", "'sku', 'title'")
    assert_refused(cli("import", source, path, "--ids", "skew"), path, 2, "'sku'")
    assert_refused(cli("import", source, path, "--ids", "title"), path, 2, "--table image", "--table text")
    import_checkpoint(source, path, ids="title", tables=["text", "image"])
    for table in embzarr.open(path).tables.values():
        np.testing.assert_array_equal(table.weight[table.rows_of([WORDS[9]])], VALUES[9:10, : table.shape[1]])
    assert_refused(
        cli("import", written({"id": WORDS, "x": VALUES[:, 0]}), bad := path.with_name("b")),
        bad,
        2,
        "no column",
    )


def test_a_folder_of_parts(written, cli, tmp_path, path):
    for number, rows in {10: slice(30, 50), 2: slice(0, 30)}.items():
        written({"id": WORDS[rows], "v": list(VALUES[rows])}, f"users/part-{number}.parquet")
    import_checkpoint(tmp_path / "users", tmp_path / "joined")
    table = embzarr.open(tmp_path / "joined").tables["users"]
    assert (table.ids[:].tolist(), table.weight[:].tolist()) == (WORDS, VALUES.tolist())
    written({"id": [1], "v": list(VALUES[:1])}, "users/part-3.parquet")
    assert_refused(cli("import", tmp_path / "users", path), path, 1, "part-3.parquet", "columns differ")


@pytest.mark.parametrize(
    ("column", "value", "fault"),
    [
        ("id", None, "row 40 has no id"),
        ("id", WORDS[3], "repeated, in rows 3 and 40"),
        ("v", None, "row 40 has no vector"),
        ("v", [1.0, 2.0], "row 40 does not have 3 values"),
        ("v", [1.0, None, 2.0], "row 40 has a null"),
    ],
)
def test_a_faulty_row_is_named(column, value, fault, written, cli, path):
    columns = {"id": list(WORDS), "v": VALUES.tolist()}
    columns[column][40] = value
    assert_refused(cli("import", written(columns), path), path, 1, "items.parquet", fault)


def test_a_file_that_is_cut_off_or_fails_its_checksum(written, cli, path):
    source = written({"v": list(VALUES)}, write_page_checksum=True, compression="none")
    data = source.read_bytes()
    for changed in [
        *(data[:n] for n in range(0, len(data), 199)),
        data.replace(VALUES[20].tobytes(), bytes(12)),
    ]:
        source.write_bytes(changed)
        assert_refused(cli("import", source, path), path, 1, "items.parquet")


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        ({"start": 100, "stop": 103, "name": "item"}, [100, 101, 102]),
        ({"start": 9, "stop": 0, "step": -3}, [9, 6, 3]),
        ({"stop": 3, "name": "id"}, [0, 1, 2]),
        ({"stop": 3}, None),
    ],
)
def test_an_index_that_pandas_keeps_only_in_metadata(index, ids, tmp_path, path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"vector": [[0.5], [1.5], [2.5]]}, pandas.RangeIndex(**index))
    frame.to_parquet(tmp_path / "items.parquet")
    embzarr.import_checkpoint(tmp_path / "items.parquet", path)
    found = embzarr.open(path).tables["items"].ids
    assert (None if found is None else found.tolist()) == ids
