"""`erase` and `rewrite`."""

import json
from unittest import mock

import numpy as np
import pytest

import embzarr
from embzarr.array.writer import FileEncoder
from tests.support.histories import ROWS, assert_same, files_of, small_files, write_run
from tests.support.reads import size_of
from tests.support.tables import FREE, SLOT_VALUES, write_quantized, write_slots


def traces_of(run, person):
    """The id, and its vectors in each checkpoint that has it."""
    found = {person.encode() if isinstance(person, str) else np.int64(person).tobytes()}
    for checkpoint in map(embzarr.open, sorted(run.glob("step-*"))):
        user = checkpoint.tables["user.weight"]
        if (row := int(user.rows_of(person, missing=-1))) >= 0:
            arrays = user, user.optimizer.state["sum"], checkpoint.state["ema"]["user.weight"]
            found |= {each[row].tobytes() for each in arrays}
    return found


@pytest.mark.parametrize("strings", [True, False])
@pytest.mark.parametrize("row", [3, 8, 1405])  # there throughout; replaced by another id; spare at first
def test_nothing_of_an_id_is_left_in_any_byte(tmp_path, monkeypatch, strings, row):
    small_files(monkeypatch)
    write_run(run := tmp_path / "run", strings=strings, changed=500)
    person = embzarr.open(run / "step-1").tables["user.weight"].ids[row]
    before, traces = files_of(run), traces_of(run, person)
    assert all(any(trace in data for data in before.values()) for trace in traces if len(trace) > 16)
    report = embzarr.erase(run, new := tmp_path / "new", "user.weight", [person])
    assert report.unjudged == ["ema", "position", "loader"] and files_of(run) == before
    assert size_of(new) < 1.3 * size_of(run)
    for step in range(4):
        old, result = (embzarr.open(each / f"step-{step}") for each in (run, new))
        assert embzarr.verify(result.path).ok and result.source.operation == "erase 1 id from 'user.weight'"
        ours, theirs = result.tables["user.weight"], old.tables["user.weight"]
        is_gone = theirs.ids[row] in (person, None)
        assert ours.ids.tolist() == [None if each == person else each for each in theirs.ids]
        for read in (
            lambda c: c.tables["user.weight"][:],
            lambda c: c.tables["user.weight"].optimizer.state["sum"][:],
            lambda c: c.tables["user.weight"].columns["count"][:],
            lambda c: c.dense["bias"][:],
            lambda c: c.state["ema"]["user.weight"],
        ):
            expected = read(old)
            if is_gone:
                expected[row] = 0
            else:  # the row's next owner has not trained it yet
                traces -= {expected[row].tobytes()}
            assert np.array_equal(read(result), expected)
        assert result.state["position"] == {"at": step} and len(result.rank_state["loader"]) == 2
    assert not any(trace in data for data in files_of(new).values() for trace in traces)


def test_untouched_files_are_not_encoded_again(run, tmp_path):
    with mock.patch.object(FileEncoder, "finish", autospec=True, side_effect=FileEncoder.finish) as encoded:
        embzarr.erase(run / "step-0", tmp_path / "new", "other", [5])
    old, new = files_of(run / "step-0"), files_of(tmp_path / "new")
    assert [name for name in old if "/c." in name and old[name] != new[name]] == ["tables/other/weight/c.0.0"]
    assert encoded.call_count == 1 and not embzarr.open(tmp_path / "new").tables["other"][5].any()


def test_the_command_takes_ids_that_only_some_checkpoints_have(cli, run, tmp_path):
    (tmp_path / "ids.csv").write_bytes(b"\xef\xbb\xbfuser_id\r\nperson-00007\r\nperson-10002\r\n")
    status, out, _ = cli(
        "erase", run, tmp_path / "new", "user.weight", "nobody", "--ids-file", tmp_path / "ids.csv", "--json"
    )
    assert status == 0 and json.loads(out)["absent"] == ["nobody"]
    assert not any(
        b"person-00007" in data or b"person-10002" in data for data in files_of(tmp_path / "new").values()
    )
    status, _, err = cli("erase", run, tmp_path / "none", "user.weight", "nobody")
    assert status == 2 and "no checkpoint has any" in err and not (tmp_path / "none").exists()
    assert "no ids were given" in cli("erase", run, tmp_path / "none", "user.weight").err
    assert cli("erase", run, tmp_path / "rows", "user.weight", "0:2", "--id-kind", "row").status == 0
    assert embzarr.open(tmp_path / "rows/step-3").tables["user.weight"].ids[:3].tolist() == [
        None,
        None,
        "person-00002",
    ]


def test_what_may_belong_to_the_id_is_named(path, tmp_path):
    with embzarr.Writer(path, metadata={"worst": "b"}) as writer:
        shampoo = embzarr.OptimizerState("shampoo", {"left": np.ones((3, 3))})
        writer.add_table("user", np.ones((3, 2)), ids=list("abc"), optimizer=shampoo)
        writer.add_table("head", np.ones((3, 2)), ids=list("abc"), follows="user")
        writer.add_table("buyers", np.ones((2, 2)), ids=list("bx"))
        writer.add_table("items", np.ones((2, 2)), ids=list("yz"))
        writer.add_dense("bias", np.ones(3))
    report = embzarr.erase(path, tmp_path / "new", "head", "b")
    assert sorted(report.unjudged) == ["bias", "buyers", "metadata", "user: left"]
    tables = embzarr.open(tmp_path / "new").tables
    assert tables["user"].ids.tolist() == tables["head"].ids.tolist() == ["a", None, "c"]
    assert embzarr.verify(tmp_path / "new").ok


def test_a_sorted_id_map_loses_the_item(path, tmp_path):
    before = embzarr.open(write_slots(path)).tables["t"].ids.tolist()
    embzarr.erase(path, tmp_path / "new", "t", [-7, 0])
    table, kept = (
        embzarr.open(tmp_path / "new").tables["t"],
        np.array([each not in (-7, 0) for each in before]),
    )
    assert table.ids.tolist() == [each if each not in (-7, 0) else None for each in before]
    assert np.array_equal(table.weight, SLOT_VALUES * kept[:, None]) and embzarr.verify(tmp_path / "new").ok


def test_a_hashed_id_map_still_leads_to_the_ids_behind_an_erased_one(path, tmp_path):
    write_slots(path, [10, 11, 12, FREE, 20, FREE, FREE, 23], None, parameters={"buckets": 2})
    embzarr.erase(path, tmp_path / "new", "t", [10, 12, 23])
    assert embzarr.open(tmp_path / "new").tables["t"].ids.tolist() == [
        -(2**63),
        11,
        None,
        None,
        20,
        None,
        None,
        7 - 2**63,
    ]


def test_an_erased_archive_is_an_archive_and_a_quantized_row_is_zeros(path, tmp_path):
    values = write_quantized(path, 4)
    embzarr.archive(path, tmp_path / "archive")
    embzarr.erase(tmp_path / "archive", tmp_path / "new", "t", [2])
    values[2] = 0
    assert np.array_equal(embzarr.open(tmp_path / "new").tables["t"].weight, values)
    assert embzarr.verify(tmp_path / "new").ok and (tmp_path / "new/SHA256SUMS").exists()


def test_rewrite_changes_and_drops_tables_in_a_whole_run(run, tmp_path):
    embzarr.rewrite(run, tmp_path / "narrow", tables={"user.weight": lambda rows: rows[:, :3], "other": None})
    embzarr.rewrite(
        run, tmp_path / "halved", tables={"user.weight": lambda rows: (rows / 2).astype("float16")}
    )
    for step in range(4):
        old, narrow, halved = (
            embzarr.open(each / f"step-{step}") for each in (run, tmp_path / "narrow", tmp_path / "halved")
        )
        user = old.tables["user.weight"]
        assert embzarr.verify(narrow.path).ok and bool(narrow.base) == bool(step)
        assert list(narrow.tables) == ["user.weight"] and not narrow.tables["user.weight"].optimizer.state
        assert np.array_equal(narrow.tables["user.weight"][:], user[:, :3])
        assert narrow.tables["user.weight"].ids.tolist() == user.ids.tolist()
        assert np.array_equal(halved.tables["user.weight"][:], (user[:] / 2).astype("float16"))
        found = embzarr.diff(old.path, halved.path).differences
        assert {each.message.split()[0] for each in found} == {"the", "weight"} and len(found) == 2
    assert size_of(tmp_path / "narrow/step-1") < size_of(run / "step-1")


def test_what_followed_a_dropped_table_stays(run, tmp_path):
    embzarr.rewrite(run, tmp_path / "new", tables={"user.weight": None})
    assert embzarr.verify(tmp_path / "new/step-2").ok
    assert embzarr.open(tmp_path / "new/step-2").dense["bias"].shape == (ROWS,)
    embzarr.rewrite(run, tmp_path / "same", tables={})
    assert_same(run / "step-2", tmp_path / "same/step-2")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"othre": None}, "the nearest: 'other'"),
        ({"other": 3}, "function of its rows"),
        ({"other": lambda rows: rows[:1]}, "a row for each"),
        ({"other": lambda rows: rows[:, : len(rows)]}, "same width"),
    ],
)
def test_a_wrong_rewrite_leaves_nothing(run, tmp_path, tables, message):
    with pytest.raises(embzarr.UsageError, match=message):
        embzarr.rewrite(run / "step-0", tmp_path / "new", tables=tables)
    assert list(tmp_path.iterdir()) == [run]


def test_bfloat16_stays_and_is_rounded_to_the_nearest(path, tmp_path):
    import ml_dtypes

    values = np.random.default_rng(0).standard_normal((500, 8)).astype(ml_dtypes.bfloat16)
    values[0, :3] = np.nan, np.inf, -0.0
    embzarr.write(path, {"t": values})
    embzarr.rewrite(path, tmp_path / "new", tables={"t": lambda rows: rows * np.float32(1.37)})
    table, expected = embzarr.open(tmp_path / "new").tables["t"], values.astype(np.float32) * np.float32(1.37)
    assert table.dtype == "bfloat16"
    np.testing.assert_array_equal(table[:], expected.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_function_may_return_a_tensor_of_bfloat16(path, tmp_path, dtype):
    torch = pytest.importorskip("torch")
    values = torch.arange(8.0).reshape(4, 2)
    embzarr.write(path, {"t": values.to(getattr(torch, dtype))})
    embzarr.rewrite(path, tmp_path / "new", tables={"t": lambda rows: torch.tensor(rows).bfloat16() / 2})
    table = embzarr.open(tmp_path / "new").tables["t"]
    assert table.dtype == "bfloat16" and table[:].tolist() == (values / 2).tolist()


def test_a_function_s_mask_is_not_dropped(path, tmp_path):
    embzarr.write(path, {"t": np.arange(8.0).reshape(4, 2)})
    with pytest.raises(embzarr.UsageError, match="cannot hold a mask"):
        embzarr.rewrite(path, tmp_path / "new", tables={"t": lambda rows: np.ma.masked_greater(rows, 5)})


def test_rewrite_says_that_a_changed_table_loses_its_other_replicas(path, tmp_path):
    replicas = {"t": {"weight": {"replicas": 2, "others": np.full((4, 2), 3.0)}}}
    with embzarr.Writer(path, state={":replicas": replicas}) as writer:
        writer.add_table("t", np.ones((4, 2)))
    report = embzarr.rewrite(path, tmp_path / "new", tables={"t": lambda rows: rows * 2})
    assert embzarr.open(tmp_path / "new").state[":replicas"] == {}
    assert report.notes == [("t", "its replicas differed, and now all have what was made of the first")]
