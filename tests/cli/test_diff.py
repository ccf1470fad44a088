import json

import numpy as np
import pytest

import embzarr
from tests.support.damage import flip_bit

VALUES = np.random.default_rng(0).random((30_000, 32), np.float32)
VALUES[7, 7] = np.nan


def write(path, weight=VALUES, state=VALUES, key="t", kind="adagrad", step=3, run_step=1, **hyperparameters):
    optimizer = embzarr.OptimizerState(kind, {"sum": state}, {"lr": 0.1} | hyperparameters, step)
    with embzarr.Writer(path, step=run_step) as writer:
        writer.add_table(key, weight, optimizer=optimizer)
    return path


def changed(rows, by):
    values = VALUES.copy()
    values[rows, 1] += by
    return values


@pytest.mark.parametrize(
    "other",
    [
        {"lr": float(np.float32(0.1))},
        {"lr": None},
        {"step": None},
        {"eps": 3},
        {"run_step": 2},
        {"key": "m.embeddings.t.weight"},
    ],
    ids=str,
)
def test_what_is_no_difference(cli, tmp_path, other):
    assert cli("diff", write(tmp_path / "a"), write(tmp_path / "b", **other)).status == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"weight": changed([29_999, 5], 0.5)},
            "t: weight differs in 2 of 30,000 rows (5, 29999), by up to 0.5",
        ),
        ({"weight": changed([4], np.nan)}, "1 of 30,000 rows (4), not all finitely"),
        (
            {"state": changed(slice(None), 2)},
            "slot 'sum' differs in 30,000 of 30,000 rows (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ...)",
        ),
        ({"weight": VALUES.astype(np.float64)}, "the type is float32 in A and float64 in B"),
        ({"weight": VALUES[1:], "state": VALUES[1:]}, "the shape is (30000, 32) in A and (29999, 32) in B"),
        ({"lr": 0.2}, "lr is 0.1 in A and 0.2 in B"),
        ({"step": 4}, "step is 3 in A and 4 in B"),
        ({"kind": "other"}, "the optimizer is adagrad in A and other in B"),
        ({"key": "u"}, "t: only in A\nu: only in B"),
    ],
)
def test_differences(cli, tmp_path, other, message):
    status, out, _ = cli("diff", write(tmp_path / "a"), write(tmp_path / "b", **other))
    assert status == 1 and message in out


def test_large_integers_that_float64_cannot_tell_apart(cli, tmp_path):
    for name, value in (("a", 2**62), ("b", 2**62 + 1)):
        embzarr.write(tmp_path / name, {"t": np.array([[value]])})
    assert cli("diff", tmp_path / "a", tmp_path / "b").status == 1


def test_row_means_that_differ(cli, tmp_path):
    for name, state, bounds in (("a", [[1, 5]], [0, 1, 4]), ("b", [[4]], None), ("c", [[3]], None)):
        optimizer = embzarr.OptimizerState(
            "rowwise_adagrad", {"sum": np.float32(state)}, column_bounds=bounds
        )
        with embzarr.Writer(tmp_path / name) as writer:
            writer.add_table("t", np.ones((1, 4)), optimizer=optimizer)
    assert cli("diff", tmp_path / "a", tmp_path / "b").status == 0
    (difference,) = json.loads(cli("diff", tmp_path / "a", tmp_path / "c", "--json").out)["differences"]
    assert (difference["first"], difference["largest"]) == ([0], 1)


def test_damage_names_its_checkpoint(cli, tmp_path):
    flip_bit(write(tmp_path / "b") / "tables/t/weight/c.0.0", 5)
    status, _, err = cli("diff", write(tmp_path / "a"), tmp_path / "b")
    assert status == 1 and f"(in {tmp_path / 'b'})" in err


def test_python_gets_every_row_and_those_that_moved_most(tmp_path):
    rows = np.arange(20, 30_000, 7)
    a, b = write(tmp_path / "a"), write(tmp_path / "b", changed(rows, rows % 1000 + 1))
    found = embzarr.diff(a, b, all_rows=True, top=3).tables["t"]
    distances = np.abs(embzarr.open(b).tables["t"][:, 1].astype(float) - VALUES[:, 1])
    assert found.rows.tolist() == rows.tolist() and found.count == len(rows) and found.ids is None
    assert found.moved_most == [
        (row, None, distances[row]) for row in np.argsort(-distances, stable=True)[:3]
    ]
    assert embzarr.diff(a, b).tables["t"].rows.tolist() == rows[:10].tolist()
    assert embzarr.diff(a, a).same and embzarr.diff(a, a).tables["t"].count == 0


def test_tables_come_first_and_dense_layers_are_summed_up(cli, tmp_path):
    for name, value in ("a", 1.0), ("b", 3.0):
        with embzarr.Writer(tmp_path / name) as writer:
            for layer in range(9):
                writer.add_dense(f"layer{layer}", value)
            writer.add_table("same", [[0]])
            writer.add_table(f"only {name}", [[0]])
    assert cli("diff", tmp_path / "a", tmp_path / "b").out.splitlines() == [
        "only a: only in A",
        "only b: only in B",
        "9 dense entries differ, by up to 2: 'layer0', 'layer1', 'layer2' and 6 more",
        "different: 10 entries compared",
    ]
    assert cli("diff", tmp_path / "a", tmp_path / "b", "--table", "same").status == 0
    assert cli("diff", tmp_path / "a", tmp_path / "b", "--table", "only b").status == 1
    assert "the nearest: 'same'" in cli("diff", tmp_path / "a", tmp_path / "b", "--table", "sane").err


@pytest.mark.parametrize("chunk_bytes", [1024, 2048])
def test_equal_bytes_are_passed_over_but_still_checked(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr("embzarr.array.reader.BATCH_BYTES", 4096)
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**14)
    monkeypatch.setattr("embzarr.analysis.differences._SCAN_BYTES", 10_000)
    values = np.zeros((2003, 7), np.float32)
    embzarr.write(tmp_path / "a", {"t": values}, chunk_bytes=1024)
    values[[0, 700, 1999, 2002], 6], values[900] = 1, -0.0
    embzarr.write(tmp_path / "b", {"t": values}, chunk_bytes=chunk_bytes)
    assert embzarr.diff(tmp_path / "a", tmp_path / "b").tables["t"].rows.tolist() == [0, 700, 1999, 2002]
    flip_bit(tmp_path / "a/tables/t/weight/c.1.0", 5000)
    with pytest.raises(embzarr.InvalidCheckpointError, match="CRC"):
        embzarr.diff(tmp_path / "a", tmp_path / "a")
