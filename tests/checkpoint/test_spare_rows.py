"""Rows that have no id, as the writer takes them and the reader shows them."""

import numpy as np
import pandas
import polars
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.rows import id_index, space
from tests.support.damage import edit_manifest, flip_bit, manifest
from tests.support.tables import write_slots

LARGE = 2**62 + 1  # a float64 would round it
INTEGERS, STRINGS = st.sampled_from([*range(-3, 12), 2**63 - 1]), st.text("a\0é", max_size=2)


def vocabularies(each_id):
    """Lists of distinct ids, with None anywhere among them."""
    return st.lists(
        st.none() | each_id, max_size=16, unique_by=lambda each: object() if each is None else each
    )


def written(path, ids, rows):
    embzarr.write(path, {"t": np.arange(rows, dtype="f4")[:, None]}, ids={"t": ids})
    return embzarr.open(path).tables["t"]


@settings(max_examples=40)
@given(st.data(), st.sampled_from([INTEGERS, STRINGS]), st.integers(0, 5))
def test_a_table_agrees_with_a_list(tmp_path_factory, tiny_files, monkeypatch, data, each_id, trailing):
    monkeypatch.setattr(id_index, "_LEAST_STRIDE", 1)
    monkeypatch.setattr(id_index, "_BATCH_IDS", 4)
    monkeypatch.setattr(space, "SLAB_ITEMS", 3)
    monkeypatch.setattr(space, "_LEAST_READ", 1)
    monkeypatch.setattr("embzarr.checkpoint.batches.BATCH_BYTES", 40)
    ids = data.draw(vocabularies(each_id))
    by_row, folder = ids + [None] * trailing, tmp_path_factory.mktemp("spare")
    used = [row for row, each in enumerate(by_row) if each is not None]
    table = written(folder / "a", ids, len(by_row))
    assert embzarr.verify(folder / "a").ok

    assert list(table.ids) == np.asarray(table.ids).tolist() == by_row
    assert [table.ids[row] for row in range(len(by_row))] == by_row
    part = data.draw(st.slices(len(by_row)))
    assert table.ids[part].tolist() == by_row[part]
    wanted = data.draw(st.lists(each_id))
    assert table.rows_of(wanted, missing=-1).tolist() == [ids.index(i) if i in ids else -1 for i in wanted]
    assert pyarrow.table(table).to_pydict() == {"id": [ids[r] for r in used], "weight": [[r] for r in used]}
    for queries in [[-1.0]], [[-1.0]] * 5:
        found = table.nearest(queries, k=4, metric="euclidean")
        assert (found.rows[0].tolist(), found.ids[0].tolist()) == (used[:4], [ids[row] for row in used[:4]])

    stored = table.__embzarr_entry__().ids()
    assert stored.in_memory().tolist() == by_row[: used[-1] + 1 if used else 0]
    with embzarr.Writer(folder / "b") as writer:
        writer.add_table("whole", table)
        writer.add_table("own", table.weight, ids=table.ids)
        writer.add_table("listed", table.weight, ids=list(table.ids[:]))
        writer.stream_table("streamed", table.shape, ids=np.asarray(table.ids)).append(table[:])
    copies = embzarr.open(folder / "b").tables.values()
    assert {copy.__embzarr_entry__().entry.ids for copy in copies} == {stored.record}
    assert embzarr.verify(folder / "b").ok


@pytest.mark.parametrize("ids", [[None, LARGE, 0, None, -1, None], [None, "b", "", None, "nan", None]])
def test_a_null_of_any_library_is_a_spare_row(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(id_index, "_BATCH_IDS", 4)
    are_strings = isinstance(ids[1], str)
    nullable = pandas.Series(ids, index=range(9, 3, -1), dtype="string" if are_strings else "Int64")
    forms = [tuple(ids), np.array(ids, object), pandas.Series(ids, dtype=object)]
    forms += [np.ma.MaskedArray([ids[1] if i is None else i for i in ids], [i is None for i in ids])]
    forms += [nullable, nullable.array, pandas.Index(nullable), nullable.astype("category")]
    forms += [nullable.convert_dtypes(dtype_backend="pyarrow"), polars.Series(ids)]
    forms += [
        pyarrow.array(ids),
        pyarrow.chunked_array([ids[:2], ids[2:]]),
        pyarrow.array(ids).dictionary_encode(),
    ]
    if are_strings:
        forms += [np.array(ids, np.dtypes.StringDType(na_object=None)), pandas.Series(ids)]
        forms += [polars.Series(ids, dtype=polars.Categorical)]
    for place, form in enumerate(forms):
        assert list(written(tmp_path / str(place), form, 7).ids) == [*ids, None], form


def test_a_tensor_may_be_short(path):
    torch = pytest.importorskip("torch")
    assert list(written(path, torch.tensor([LARGE, 0]), 3).ids) == [LARGE, 0, None]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (pandas.Series([LARGE, None]), "integers or strings, not"),
        (pyarrow.array([1.0, None]), "integers or strings, not"),
        (np.array([1, np.nan]), "NaN"),
        (pandas.DataFrame({"id": [1, 2]}), "one axis"),
        (np.ma.masked_all((2, 1), int), "one axis"),
        ([1, None, 1], "rows 0 and 2"),
        ([1, None, "1"], "some of each"),
    ],
)
def test_bad_ids_among_nulls_are_refused(path, ids, message):
    with pytest.raises(embzarr.UsageError, match=message):
        written(path, ids, 3)


@pytest.mark.parametrize("ids", [[], [None, None], pyarrow.nulls(2), np.array([], str)])
def test_a_table_with_only_spare_rows_has_no_kind_of_id_yet(path, ids):
    table = written(path, ids, 2)
    assert (
        table.rows_of(["a", ""], missing=-1).tolist()
        == table.rows_of([0, 1], missing=-1).tolist()
        == [-1, -1]
    )
    assert "a" not in table.ids and 0 not in table.ids
    with pytest.raises(IndexError, match="no row for the raw id 'a'"):
        table.rows_of("a")
    assert "every row is spare" in repr(table) and "none in 2 rows" in repr(table.ids)


def test_numpy_is_never_given_a_filler_for_an_id(tmp_path):
    slots = embzarr.open(write_slots(tmp_path / "slots")).tables["t"]
    for table in slots, written(tmp_path / "a", [5, None, 0], 4), written(tmp_path / "b", [None, "None"], 2):
        assert None in np.asarray(table.ids).tolist() and np.asarray(table.ids).tolist() == list(table.ids)
        for dtype in np.int64, np.float64:
            with pytest.raises(embzarr.UsageError, match="some rows have no id"):
                np.asarray(table.ids, dtype)
        with pytest.raises(embzarr.UsageError, match="null"):
            table.rows_of(table.ids)
        assert (
            table.rows_of(table.ids[:].compressed()).tolist() == np.flatnonzero(~table.ids[:].mask).tolist()
        )


def test_reprs_count_the_ids(path):
    table = written(path, ["first", None, "third"], 4)
    assert "string ids in 2 rows" in repr(table) and "2 strings in 4 rows" in repr(table.ids)
    assert "<td>1</td><td></td>" in table._repr_html_() and "<td>2</td><td>third</td>" in table._repr_html_()


def test_damage_to_the_mask_is_an_error(path):
    table = written(path, [4, None, 6], 4)
    flip_bit(path / "tables/t/ids/present/c.0", 1)
    assert [problem.rule for problem in embzarr.verify(path).problems] == ["chunk-crc"]
    for read in table.ids.tolist, lambda: table.rows_of(4), lambda: table.nearest([1.0]):
        with pytest.raises(embzarr.InvalidCheckpointError, match="chunk-crc"):
            read()


@pytest.mark.parametrize(
    ("ids", "array", "values"),
    [
        ([4, None, 6], "present", [True, True, True]),
        ([4, None, 6], "present", [True, True, False]),
        ([4, None, 6], "masked_values", [4, 5, 6]),
        (["a", None, "bc"], "masked_offsets", [0, 1, 2, 3]),
    ],
)
def test_verify_finds_arrays_that_disagree_on_spare_rows(path, ids, array, values):
    good = id_index.index_ids(ids, "t")
    wrong = id_index.IndexedIds(good.record, {**good.arrays, f"ids/{array}": np.array(values)})
    written(path, id_index.BuiltIds(wrong.record, wrong.sources), 4)
    assert [problem.rule for problem in embzarr.verify(path).problems] == ["ids-spare"]


def test_more_ids_than_rows_in_a_manifest_are_refused(path):
    written(path, [4, 5], 3)
    edit_manifest(path, "tables/t", lambda d: manifest(d)["ids"].update(length=4))
    assert [problem.rule for problem in embzarr.verify(path).problems] == ["ids-spare"]
