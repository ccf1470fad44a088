"""`.npy` sources, and the command itself."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.importers import import_checkpoint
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
    "flags",
    [
        "--lr 0.1",
        "--optimizer sgd --lr nan",
        "--optimizer x",
        "--step -1",
        "--weights-only --optimizer sgd",
        "--skip x",
        "--compression x",
    ],
)
def test_wrong_usage(flags, npy, cli, path):
    assert_refused(cli("import", npy, path, *flags.split()), path, 2)


def test_wrong_sources_and_a_taken_destination(npy, cli, tmp_path, path):
    assert_refused(cli("import", tmp_path / "absent", path), path, 1, "does not exist")
    assert [cli("import", npy, path).status for _ in range(2)] == [0, 1]
    assert cli("import", path, tmp_path / "again").status == 2


def test_progress_shows_only_on_a_terminal(npy, cli, tmp_path, monkeypatch):
    assert "importing" not in cli("import", npy, tmp_path / "piped").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "importing" in cli("import", npy, tmp_path / "watched").err
