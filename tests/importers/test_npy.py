"""`.npy` and `.npz` sources, and the command itself."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr import import_checkpoint
from tests.importers.common import USER, assert_other_lengths_refused, assert_refused

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "items.npy", VALUES)
    return tmp_path / "items.npy"


@settings(max_examples=30)
@given(
    st.sampled_from([(0, 3), (1, 1), (7, 5), (3, 9000), (150_001, 6)]),
    st.sampled_from(["<f2", ">f2", "<f4", ">f4", ">f8", "u1", ">i4"]),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_npy_keeps_every_bit_in_any_order(shape, dtype, order, version):
    noise = np.random.default_rng(0).bytes(shape[0] * shape[1] * np.dtype(dtype).itemsize)
    values, calls = np.frombuffer(noise, dtype).reshape(shape, order=order), [(0, 0)]
    with tempfile.TemporaryDirectory() as folder:
        with open(source := Path(folder, "t"), "wb") as file:
            np.lib.format.write_array(file, values, version)
        import_checkpoint(source, Path(folder, "out"), progress=lambda *call: calls.append(call))
        found = embzarr.open(Path(folder, "out")).tables["t"].weight[:]
    assert (found.shape, found.dtype.name) == (shape, values.dtype.name)
    assert found.tobytes() == (values.byteswap() if dtype[0] == ">" else values).tobytes()
    assert calls[-1] == (values.nbytes, values.nbytes)


def test_npy_with_a_name_an_optimizer_and_compression(npy, cli, path):
    flags = ("--name", USER, "--optimizer", "adagrad", "--lr", 0.5, "--compression", "zstd")
    assert "start afresh" in cli("import", npy, path, *flags).err
    table = embzarr.open(path).tables["user"]
    assert (table.key, table.optimizer.hyperparameters["lr"], table.optimizer.step) == (USER, 0.5, None)
    assert "zstd" in (path / "tables/user/weight/zarr.json").read_text()
    np.testing.assert_array_equal(table.weight[:], VALUES)


def test_a_file_of_the_wrong_length(npy, cli, path):
    assert_other_lengths_refused(npy, cli, path)


@pytest.mark.parametrize(
    ("values", "status", "named"),
    [(np.ones(3), 2, "(3,)"), (np.array([[None]]), 3, "object"), (np.ones((2, 2), complex), 3, "complex128")],
)
def test_arrays_that_are_not_tables(values, status, named, npy, cli, path):
    np.save(npy, values)
    assert_refused(cli("import", npy, path), path, status, named)


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ({"lr": 0.1}, "--lr 0.1"),
        ({"lr": -1}, "--lr -1"),
        ({"lr": np.nan, "optimizer": "sgd"}, "--lr nan --optimizer sgd"),
        ({"optimizer": "x"}, "--optimizer x"),
        ({"step": -1}, "--step -1"),
        ({"weights_only": True, "optimizer": "sgd"}, "--weights-only --optimizer sgd"),
        ({"skip": ["x"]}, "--skip x"),
        ({"name": ""}, "--name="),
    ],
)
def test_wrong_usage_names_the_argument_and_the_command_adds_its_flag(arguments, flags, npy, cli, path):
    with pytest.raises(embzarr.UsageError, match=f"{next(iter(arguments))}=") as caught:
        import_checkpoint(npy, path, **arguments)
    assert "--" not in caught.value.message
    assert_refused(cli("import", npy, path, *flags.split()), path, 2, flags.split()[0].rstrip("="))


def test_an_unknown_compression(npy, cli, path):
    assert_refused(cli("import", npy, path, "--compression", "x"), path, 2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f8", "F"), ("<f2", "F")])
def test_npz(save, dtype, order, cli, tmp_path, path):
    values = np.random.default_rng(0).normal(size=(3000, 7)).astype(dtype, order=order)
    words = np.array([f"wörd {i}" for i in range(3000)])
    others = {"small": VALUES, "words": words, "numbers": -np.arange(3000), "objects": np.array([None])}
    save(source := tmp_path / "a.npz", vectors=values, **others)
    assert_refused(cli("import", source, path), path, 3, "--skip objects")
    for ids in ("words", "numbers"):
        import_checkpoint(source, tmp_path / ids, tables=["vectors"], ids=ids)
        table = embzarr.open(tmp_path / ids).tables["vectors"]
        np.testing.assert_array_equal(table.weight, values)
        assert table.ids[:].tolist() == others[ids].tolist()
    flags = ("--table", "small", "--ids")
    assert_refused(cli("import", source, path, *flags, "words"), path, 1, "a.npz", "3,000 ids for 3 rows")
    assert_refused(cli("import", source, path, *flags, "vectors"), path, 2, "one axis")
    assert_refused(cli("import", source, path, *flags, "word"), path, 2, "'words'")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_that_is_cut_off_or_changed(save, cli, tmp_path, path):
    values = np.random.default_rng(0).normal(size=(9000, 3))
    save(source := tmp_path / "items.npz", values)
    data = source.read_bytes()
    flipped = data[:-900] + bytes([data[-900] ^ 1]) + data[-899:]
    for changed in (b"", data[:3], data[:-1], data[: len(data) // 2], flipped):
        source.write_bytes(changed)
        assert_refused(cli("import", source, path), path, 1, "items.npz")
    source.write_bytes(data)
    import_checkpoint(source, path)
    np.testing.assert_array_equal(embzarr.open(path).tables["items"].weight, values)


def test_an_npz_of_a_state_dict(tmp_path, path):
    np.savez_compressed(tmp_path / "a.npz", **{USER: VALUES, "bias": VALUES[1], "count": 7})
    import_checkpoint(tmp_path / "a.npz", path)
    checkpoint = embzarr.open(path)
    np.testing.assert_array_equal(checkpoint.tables["user"].weight, VALUES)
    assert (checkpoint.dense["bias"][:].tolist(), checkpoint.dense["count"][...]) == ([4, 5, 6, 7], 7)


def test_wrong_sources_and_a_taken_destination(npy, cli, tmp_path, path):
    assert_refused(cli("import", tmp_path / "absent", path), path, 1, "does not exist")
    assert [cli("import", npy, path).status for _ in range(2)] == [0, 1]
    assert cli("import", path, tmp_path / "again").status == 2


def test_progress_shows_only_on_a_terminal(npy, cli, tmp_path, monkeypatch):
    assert "importing" not in cli("import", npy, tmp_path / "piped").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "importing" in cli("import", npy, tmp_path / "watched").err
