"""The tools on tables with spare rows, against a dict from each id to its value."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from tests.checkpoint.test_spare_rows import INTEGERS, STRINGS, vocabularies

IDS = [None, 7, 0, None, 5]
VALUES = np.float32([[100], [1], [2], [100], [3], [0], [100]])


@pytest.fixture(params=[int, "u{}".format], ids=["integers", "strings"])
def spell(request):
    return request.param


@pytest.fixture
def saved(path, spell):
    state = embzarr.OptimizerState("adagrad", {"sum": np.float32(VALUES == 1)})
    with embzarr.Writer(path) as writer:
        writer.add_table("t", VALUES, ids=[None if i is None else spell(i) for i in IDS], optimizer=state)
    return path


def exported(*arguments, **options):
    report = embzarr.export(*arguments, **options)
    columns = pyarrow.parquet.read_table(report.path).to_pydict()
    return [(each, row[0]) for each, row in zip(*columns.values(), strict=True)], report


@settings(max_examples=40)
@given(st.data(), st.sampled_from([INTEGERS, STRINGS]))
def test_changes_and_differences_are_those_of_the_ids(tmp_path_factory, monkeypatch, data, each_id):
    monkeypatch.setattr("embzarr.rows.comparison.IDS_PER_PASS", 3)
    monkeypatch.setattr("embzarr.rows.space.SLAB_ITEMS", 3)
    folder, held = tmp_path_factory.mktemp("spare"), []
    first = data.draw(vocabularies(each_id))
    second = data.draw(st.just(first) | st.permutations(first) | vocabularies(each_id))
    for name, ids in ("old", first), ("new", second):
        rows = len(ids) + data.draw(st.integers(0, 2))
        values = data.draw(st.lists(st.sampled_from([0.0, 1.0]), min_size=rows, max_size=rows))
        embzarr.write(folder / name, {"t": np.array(values).reshape(-1, 1)}, ids={"t": ids})
        held.append({each: value for each, value in zip(ids, values, strict=False) if each is not None})
    old, new = held
    lost, gained = [each for each in old if each not in new], [each for each in new if each not in old]

    assert exported(folder / "new", "t", folder / "all.parquet", id_kind="raw")[0] == list(new.items())
    changed, report = exported(folder / "new", "t", folder / "some.parquet", since=folder / "old")
    assert changed == [(each, value) for each, value in new.items() if old.get(each) != value]
    assert report.evicted == lost

    report = embzarr.diff(folder / "old", folder / "new", all_rows=True)
    differing = [each for each in report.tables["t"].ids.tolist() if each is not None]
    assert differing == [each for each in old if new.get(each, old[each]) != old[each]]
    only_in = {d.message[-1]: d.rows.ids.tolist() for d in report.differences if "only in" in d.message}
    assert (only_in.get("A", []), only_in.get("B", [])) == (lost, gained)
    assert "the type of the ids" not in str(report)


def test_ids_of_another_kind_are_all_lost(tmp_path):
    for name, ids in {"old": [1, None, 2], "new": [None, "1"]}.items():
        embzarr.write(tmp_path / name, {"t": VALUES}, ids={"t": ids})
    changed, report = exported(tmp_path / "new", "t", tmp_path / "a.parquet", since=tmp_path / "old")
    assert (changed, report.evicted) == ([("1", 1)], [1, 2])


def test_exports_leave_spare_rows_out_unless_rows_go_by_number(saved, spell, tmp_path):
    assert embzarr.export(saved, "t", tmp_path / "a.safetensors", id_kind="raw").shape == (3, 1)
    found = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert found["weight"].tolist() == [[1], [2], [3]]
    assert found["id"].tolist() == [7, 0, 5] if spell is int else found["id_bytes"].tobytes() == b"u7u0u5"
    with pytest.raises(embzarr.UsageError, match=r"\.parquet or \.safetensors"):
        embzarr.export(saved, "t", tmp_path / "a.npy", id_kind="raw")
    assert not (tmp_path / "a.npy").exists()
    embzarr.export(saved, "t", tmp_path / "a.npy", id_kind="row")
    assert np.load(tmp_path / "a.npy").tolist() == VALUES.tolist()


def test_the_commands_find_no_spare_row(cli, saved, spell):
    out = cli("rows", saved, "t", spell(0), "--id-kind", "raw", "--json").out
    assert json.loads(out) == {"ids": [spell(0)], "rows": [[2]]}
    out = cli("nearest", saved, "t", spell(0), "--id-kind", "raw", "--metric", "dot", "--json").out
    assert json.loads(out)["queries"][0]["ids"] == [spell(5), spell(7)]


def test_info_counts_ids_and_spare_rows(cli, saved):
    out = cli("info", saved).out
    assert "t: 3 ids and 4 spare rows" in out and "7 ids" not in out
    assert json.loads(cli("info", saved, "--json").out)["tables"][0]["spare_rows"] == 4


def test_stats_are_of_the_rows_that_have_ids(cli, saved, spell, tmp_path):
    (table,) = embzarr.stats(saved, html=tmp_path / "page").tables
    assert (table.occupied, table.norms.rows, table.norms.min, table.norms.max) == (3, 3, 1, 3)
    assert table.untouched_rows.first == [2, 4] and table.ids == {1: spell(7), 2: spell(0), 4: spell(5)}
    for text in cli("stats", saved).out, (tmp_path / "page").read_text("utf-8"):
        assert "3 of 7 rows hold an id" in text and "slot" not in text


@pytest.mark.parametrize("ids", [IDS, ["a", None, ""], ["a"], []])
def test_copies_keep_spare_rows(path, tmp_path, ids):
    embzarr.write(path, {"t": VALUES}, ids={"t": ids})
    assert embzarr.archive(path, tmp_path / "a").ok and embzarr.diff(path, tmp_path / "a").same
    embzarr.quantize(path, tmp_path / "q", bits=8)
    for copy in tmp_path / "a", tmp_path / "q":
        assert list(embzarr.open(copy).tables["t"].ids) == ids + [None] * (7 - len(ids))
        assert embzarr.verify(copy).ok and embzarr.stats(copy).tables[0].occupied == len({*ids} - {None})


def test_deltas_of_a_model_with_spare_rows(tmp_path, spell):
    torch = pytest.importorskip("torch")
    from embzarr.torch import save

    model = torch.nn.ModuleDict({"t": torch.nn.Embedding.from_pretrained(torch.zeros(5000, 8))})
    ids = [spell(7), None, spell(0)]
    save(tmp_path / "base", model, ids={"t": ids})
    model["t"].weight[[1, 2, 4000]] = 1
    save(tmp_path / "same", model, ids={"t": ids}, base=tmp_path / "base")
    save(tmp_path / "more", model, ids={"t": [None, None, spell(0), spell(9)]}, base=tmp_path / "base")
    for name, changed, lost in ("same", [(0, 1)], []), ("more", [(0, 1), (9, 0)], [7]):
        delta = tmp_path / name
        assert embzarr.open(delta).tables["t"].__embzarr_entry__().own.delta.patched
        found, report = exported(delta, "t", tmp_path / "a.parquet", since=tmp_path / "base")
        assert (found, report.evicted) == ([(spell(i), value) for i, value in changed], [*map(spell, lost)])
        assert embzarr.verify(delta).ok and embzarr.stats(delta).tables[0].occupied == 2
        assert embzarr.archive(delta, tmp_path / f"{name}-whole").ok
        whole = embzarr.open(tmp_path / f"{name}-whole").tables["t"]
        assert pyarrow.table(whole).to_pydict() == pyarrow.table(embzarr.open(delta).tables["t"]).to_pydict()
        assert whole[whole.rows_of(spell(0)), 0] == 1
