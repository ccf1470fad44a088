import pickle

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.format.row_space import string_keys
from embzarr.rows import id_index, space
from embzarr.rows import ids as stored_ids
from tests.support.damage import flip_bit
from tests.support.tables import write_slots

NAMES = ["007", "7", "", " 7", "a\0", "a", "\ufeffa", "é", "e\u0301", "=1+1", "🎬"]


def written(path, ids, **options):
    embzarr.write(path, {"t": np.arange(len(ids), dtype="f4")[:, None]}, ids={"t": ids}, **options)
    return embzarr.open(path).tables["t"]


@pytest.mark.parametrize("ids", [NAMES, [7, -(2**63), 2**63 - 1, 0, 2**53 + 1], [""], []])
def test_ids_are_kept_exactly(path, ids):
    table = pickle.loads(pickle.dumps(written(path, ids, compression="zstd")))
    assert list(table.ids) == table.ids[:].tolist() == ids and len(table.ids) == len(ids)
    assert [table.ids[row] for row in range(len(ids))] == ids
    assert table.ids[::-2].tolist() == ids[::-2]
    assert table[table.rows_of(ids[::-1]), 0].tolist() == list(range(len(ids)))[::-1]
    assert embzarr.verify(path).ok


@settings(max_examples=40)
@given(st.data(), st.sampled_from([st.text(max_size=3), st.integers(-9, 30)]), st.booleans())
def test_lookups_agree_with_a_dict(tmp_path_factory, tiny_files, monkeypatch, data, each_id, weak_keys):
    monkeypatch.setattr(id_index, "_LEAST_STRIDE", 1)
    monkeypatch.setattr(id_index, "_BATCH_IDS", 4)
    monkeypatch.setattr(space, "SLAB_ITEMS", 3)
    monkeypatch.setattr(stored_ids, "_GAP_BYTES", 1)
    for module in (id_index, stored_ids):
        keys = (lambda encoded: string_keys(encoded) % 3) if weak_keys else string_keys
        monkeypatch.setattr(module, "string_keys", keys)
    ids = data.draw(st.lists(each_id, min_size=1, max_size=25, unique=True))
    wanted = data.draw(st.lists(each_id | st.sampled_from(ids)))
    rows = data.draw(st.lists(st.integers(0, len(ids) - 1)))
    table = written(path := tmp_path_factory.mktemp("ids") / "c", ids)
    assert table.rows_of(wanted, missing=-1).tolist() == [ids.index(i) if i in ids else -1 for i in wanted]
    assert table.ids[rows].tolist() == [ids[row] for row in rows]
    assert embzarr.verify(path).ok


def test_ids_come_from_any_library(tmp_path):
    arrow, polars = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    for number, ids in enumerate((["b", "007", "a"], [5, 2**62 + 1, 3])):
        forms = [tuple(ids), np.array(ids), arrow.array(ids), arrow.chunked_array([ids[:1], ids[1:]])]
        forms += [polars.Series(ids), arrow.array(ids).dictionary_encode()]
        for place, form in enumerate(forms):
            table = written(tmp_path / f"{number}-{place}", form)
            assert list(table.ids) == ids and table.rows_of(form).tolist() == [0, 1, 2]
    with pytest.raises(embzarr.UsageError, match="null"):
        table.rows_of(arrow.array([1, None]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", "b", "a"], "'a' is repeated, in rows 0 and 2"),
        (np.array([4, 5, 5]), "5 is repeated, in rows 1 and 2"),
        ([1, 2, 3, 4], "4 ids for 3 rows"),
        ([1, "2", 3], "not some of each"),
        ([1.0, 2.0, 3.0], "not 1.0"),
        ([1, True, 3], "not True"),
        ([b"a", b"b", b"c"], "not b'a'"),
        ([1, float("nan"), 3], "NaN"),
        (["a", "\ud800", "c"], "not valid Unicode"),
        (["a", "b" * 70_000, "c"], "row 1 is longer"),
        ([1, 2, 2**64], "does not fit"),
        (np.zeros((3, 1), int), "one axis"),
        ("abc", "not a str"),
        ({"a", "b", "c"}, "not a set"),
        ({"a": 2, "b": 1, "c": 0}, "not a dict"),
        (iter("abc"), "list or array"),
    ],
)
def test_bad_ids_are_refused_before_anything_is_written(tmp_path, ids, message):
    with pytest.raises(embzarr.UsageError, match=message):
        embzarr.write(tmp_path / "new/c", {"a": np.ones((1, 1)), "t": np.ones((3, 1))}, ids={"t": ids})
    assert not list(tmp_path.iterdir())


def test_an_id_is_never_guessed_at(tmp_path):
    strings, numbers = written(tmp_path / "a", ["1", "0"]), written(tmp_path / "b", [1, 0])
    assert strings[0] == numbers[0] == 0 and strings.rows_of("0") == numbers.rows_of(0) == 1
    assert "1" in strings.ids and "01" not in strings.ids
    for table, ids, message in (strings, [0], "must be strings"), (numbers, ["0"], "must be integers"):
        with pytest.raises(embzarr.UsageError, match=message):
            table.rows_of(ids, missing=-1)
    with pytest.raises(IndexError, match="no row for the raw id '00'"):
        strings.rows_of(["0", "00"])


def test_a_table_with_no_ids_has_its_row_numbers(path):
    embzarr.write(path, {"t": np.ones((2, 1))})
    table = embzarr.open(path).tables["t"]
    assert table.ids is None and table.rows_of([1, 2, -5], missing=-1).tolist() == [1, -1, -1]
    with pytest.raises(embzarr.UsageError, match="saved with no ids"):
        table.rows_of(["a"])


def test_a_writer_takes_ids_by_name_or_with_each_table(path):
    with embzarr.Writer(path, ids={"a": ["x", "y"], "b": [8, 9]}) as writer:
        writer.add_table("m.embedding_bags.a.weight", np.ones((2, 1)))
        writer.stream_table("b", (2, 1), "float64").append(np.ones((2, 1)))
        writer.add_table("c", np.ones((1, 1)), ids=["z"])
        writer.stream_table("d", (0, 1), ids=[])
    tables = embzarr.open(path).tables
    assert [list(table.ids) for table in tables.values()] == [["x", "y"], [8, 9], ["z"], []]
    assert embzarr.verify(path).ok


def test_ids_that_fit_no_table_or_two_commit_nothing(path):
    with (
        pytest.raises(embzarr.UsageError, match="'usr', but no table"),
        embzarr.Writer(path, ids={"usr": [1]}) as w,
    ):
        w.add_table("user", np.ones((1, 1)))
    with pytest.raises(embzarr.UsageError, match="more than one table is named 'a'"):
        tables = {f"{tower}.embedding_bags.a.weight": np.ones((1, 1)) for tower in "xy"}
        embzarr.write(path, tables, ids={"a": [1]})
    assert not path.exists()


def test_a_table_that_is_written_again_keeps_its_ids(tmp_path):
    slots = embzarr.open(write_slots(tmp_path / "slots")).tables["t"]
    named = written(tmp_path / "a", NAMES)
    embzarr.write(tmp_path / "b", {"named": named, "slots": slots, "bare": named.weight})
    tables = embzarr.open(tmp_path / "b").tables
    assert (list(tables["named"].ids), tables["bare"].ids) == (NAMES, None)
    assert list(tables["slots"].ids) == list(slots.ids) == [-7, -(2**63), 1, None, 2**53 + 1, None, 0, None]
    assert embzarr.verify(tmp_path / "b").ok


def test_indexed_ids_are_a_copy_that_can_be_written_beside_a_table(path):
    given = np.array([5, 3])
    ids = id_index.index_ids(given, "t")
    given[:] = 0
    assert ids.record == id_index.index_ids([5, 3], "t").record != id_index.index_ids([3, 5], "t").record
    embzarr.write(path, {"t": np.ones((2, 1))}, ids={"t": id_index.BuiltIds(ids.record, ids.sources)})
    assert embzarr.verify(path).ok and list(embzarr.open(path).tables["t"].ids) == [5, 3]
    assert zarr.open_array(path / "tables/t/ids/values", mode="r")[:].tolist() == [5, 3]


@pytest.mark.parametrize("array", ["bytes", "offsets", "keys", "rows", "fences"])
def test_damage_to_any_array_is_an_error(path, array):
    table = written(path, NAMES)
    flip_bit(path / f"tables/t/ids/{array}/c.0", 0)
    assert [problem.rule for problem in embzarr.verify(path).problems] == ["chunk-crc"]
    with pytest.raises(embzarr.InvalidCheckpointError, match="chunk-crc"):
        table.rows_of(["7"], missing=-1)
    assert table[1] == 1


def test_the_key_of_a_string_is_the_specs():
    assert string_keys([b"123456789"]).tolist() == [-7395533204333446662]
