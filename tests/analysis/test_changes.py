import json

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy

import embzarr


@pytest.mark.parametrize("spell", [int, "u{}".format], ids=["integers", "strings"])
def test_rows_are_paired_by_id_and_evicted_ids_are_told(tmp_path, cli, spell):
    old = {1: 1.0, 2: 0.0, 3: np.nan, 4: 4.0, 5: 5.0, 8: 8.0}
    new = {1: 1.0, 2: -0.0, 4: 4.0, 3: np.nan, 6: 5.0, 5: 5.5, 7: 7.0}
    for name, rows in {"old": old, "new": new}.items():
        embzarr.write(
            tmp_path / name, {"t": np.array([*rows.values()])[:, None]}, ids={"t": [*map(spell, rows)]}
        )
    out = tmp_path / "changes.parquet"
    result = cli("export", tmp_path / "new", "t", out, "--since", tmp_path / "old", "--json")
    assert json.loads(result.out)["evicted"] == [spell(8)]
    expected = {"id": [*map(spell, [2, 6, 5, 7])], "weight": [[-0.0], [5.0], [5.5], [7.0]]}
    assert pyarrow.parquet.read_table(out).to_pydict() == expected
    embzarr.export(tmp_path / "new", "t", out, since=tmp_path / "old", id_kind="row")
    assert pyarrow.parquet.read_table(out)["row"].to_pylist() == [1, 2, 3, 5, 6]


@pytest.mark.parametrize(("ids", "kind"), [(None, None), (["a", "b"], None), (["a", "b"], "row")])
def test_changed_rows_are_never_written_without_what_identifies_them(tmp_path, cli, ids, kind):
    for name, last in ("old", 0.0), ("new", 1.0):
        embzarr.write(tmp_path / name, {"t": np.array([[0], [last]])}, ids=ids and {"t": ids})
    new, options = tmp_path / "new", {"since": tmp_path / "old", "id_kind": kind}
    with pytest.raises(embzarr.UsageError, match=r"export to \.parquet or \.safetensors"):
        embzarr.export(new, "t", tmp_path / "a.NPY", **options)
    assert cli("export", new, "t", tmp_path / "a.npy", "--since", tmp_path / "old").status == 2
    assert {each.name for each in tmp_path.iterdir()} == {"old", "new"}
    embzarr.export(new, "t", tmp_path / "a.safetensors", **options)
    found = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert found[kind or ("id_bytes" if ids else "id")].tolist() == [ord("b") if ids and not kind else 1]


def test_row_numbers_do_not_stand_in_for_the_ids_of_the_older_table(tmp_path):
    embzarr.write(old := tmp_path / "old", {"t": np.zeros((2, 1))}, ids={"t": [1, 0]})
    embzarr.write(new := tmp_path / "new", {"t": np.array([[0], [1.0]])})
    with pytest.raises(embzarr.UsageError, match="only the older table has ids"):
        embzarr.export(new, "t", tmp_path / "a.parquet", since=old)
    assert embzarr.export(new, "t", tmp_path / "a.parquet", since=old, id_kind="row").shape == (1, 1)


def test_no_change_gives_a_file_with_no_rows_and_ids_are_refused(tmp_path, cli):
    embzarr.write(path := tmp_path / "c", {"t": np.ones((3, 2))})
    embzarr.export(path, "t", out := tmp_path / "o.parquet", since=path)
    assert pyarrow.parquet.read_table(out).num_rows == 0
    assert "give no ids" in cli("export", path, "t", out, 1, "--since", path).err


@pytest.mark.parametrize("ids", [None, ["a", None, "c"]])
def test_a_new_column_changes_every_row(tmp_path, ids):
    tables, options = {"t": np.ones((3, 2))}, {"ids": ids and {"t": ids}}
    embzarr.write(tmp_path / "old", tables, **options)
    embzarr.write(tmp_path / "new", tables, columns={"t": {"count": [5, 6, 7]}}, **options)
    embzarr.export(tmp_path / "new", "t", out := tmp_path / "o.parquet", since=tmp_path / "old")
    assert pyarrow.parquet.read_table(out)["count"].to_pylist() == ([5, 7] if ids else [5, 6, 7])


@pytest.mark.parametrize("other", [np.array(2**30, np.int32), np.array([2], np.float32)])
def test_small_arrays_of_state_with_the_same_bytes_may_differ(tmp_path, other):
    for name, value in ("a", np.array(2, np.float32)), ("b", other):
        with embzarr.Writer(tmp_path / name, state={"scaler": {"scale": value}}) as writer:
            writer.add_table("t", np.ones((3, 2)))
    found = embzarr.diff(tmp_path / "a", tmp_path / "b").differences
    assert [(each.key, each.message) for each in found] == [("scaler", "the state differs")]
