"""Single files that torch wrote, and that reading them needs no torch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import embzarr
from tests.importers.common import USER, assert_other_lengths_refused, assert_refused
from tests.importers.sources import TOOLS, save_with

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def safetensors(tmp_path):
    tensors = {
        "wte.weight": torch.tensor(VALUES).bfloat16(),
        "wpe.weight": torch.ones(2, 2),
        "b": torch.ones(2),
    }
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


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


def test_safetensors_of_the_wrong_length(safetensors, cli, path):
    assert_other_lengths_refused(safetensors, cli, path)


def test_a_torch_save_file_is_refused_by_name(cli, tmp_path, path):
    torch.save({}, tmp_path / "model.pt")
    assert_refused(cli("import", tmp_path / "model.pt", path), path, 3, "torch.save")


def test_needs_neither_torch_nor_any_extra(tmp_path):
    np.save(npy := tmp_path / "items.npy", VALUES)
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
