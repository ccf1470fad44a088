"""`.npy` and safetensors sources, and the command itself."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import embzarr
from embzarr.importers import import_checkpoint
from tests.importers.sources import TOOLS, USER, assert_refused, save_with

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "items.npy", VALUES)
    return tmp_path / "items.npy"


@pytest.fixture
def safetensors(tmp_path):
    tensors = {
        "wte.weight": torch.tensor(VALUES).bfloat16(),
        "wpe.weight": torch.ones(2, 2),
        "b": torch.ones(2),
    }
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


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


def test_safetensors_tables_are_chosen_by_name(safetensors, cli, path):
    assert_refused(cli("import", safetensors, path), path, 2, "--table", "wte.weight")
    assert_refused(cli("import", safetensors, path, "--table", "wte.weigth"), path, 2, "wte.weight")
    assert_refused(cli("import", safetensors, path, "--table", "b"), path, 2, "[rows, dim]")
    assert_refused(cli("import", safetensors.parent, path), path, 2, "name the .safetensors file")
    result = cli("import", safetensors, path, "--table", "wte.weight", "--name", "tokens")
    assert "'wpe.weight'" in result.err and "left out" in result.err
    checkpoint = embzarr.open(path)
    assert (list(checkpoint.tables), checkpoint.metadata) == (["tokens"], {"format": "pt"})
    assert str(checkpoint.tables["tokens"].dtype) == "bfloat16"
    np.testing.assert_array_equal(checkpoint.tables["tokens"].weight[:], VALUES)


def test_a_shard_in_safetensors_is_not_taken_for_a_table(cli, tmp_path, path):
    save_file({USER: torch.ones(2, 2)}, tmp_path / "shard.safetensors", {"DCP_SHARDING_INFO": "{}"})
    assert_refused(cli("import", tmp_path / "shard.safetensors", path), path, 3, "consolidate")


def test_files_of_the_wrong_length(npy, safetensors, cli, path):
    for file in (npy, safetensors):
        data = file.read_bytes()
        for changed in [*(data[:length] for length in range(0, len(data), 7)), data[:-1], data + b"\0"]:
            file.write_bytes(changed)
            assert_refused(cli("import", file, path), path, 1, file.name)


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
    torch.save({}, tmp_path / "model.pt")
    assert_refused(cli("import", tmp_path / "model.pt", path), path, 3, "torch.save")
    assert [cli("import", npy, path).status for _ in range(2)] == [0, 1]
    assert cli("import", path, tmp_path / "again").status == 2


def test_needs_neither_torch_nor_any_extra(npy, tmp_path):
    state = {"m": {USER: torch.ones(2, 2)}, "run": {"pair": (1, 2)}}
    save_file(state["m"], tmp_path / "m.safetensors")
    sources = [npy, tmp_path / "m.safetensors", *(save_with(tool, state, tmp_path / tool) for tool in TOOLS)]
    program = """
import sys
sys.modules |= dict.fromkeys("torch torchsnapshot safetensors yaml zarr ml_dtypes pyarrow obstore".split())
from embzarr.cli import main
sys.exit(max(main(["import", source, source + ".out"]) for source in sys.argv[1:]))
"""
    subprocess.run([sys.executable, "-c", program, *sources], check=True, capture_output=True)
    assert all(embzarr.verify(f"{source}.out").ok for source in sources)


def test_progress_shows_only_on_a_terminal(npy, cli, tmp_path, monkeypatch):
    assert "importing" not in cli("import", npy, tmp_path / "piped").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "importing" in cli("import", npy, tmp_path / "watched").err
