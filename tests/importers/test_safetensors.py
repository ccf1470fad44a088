"""safetensors, and that no reader needs torch."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import embzarr
from embzarr import import_checkpoint
from tests.importers.common import USER, assert_other_lengths_refused, assert_refused
from tests.importers.sources import TOOLS, save_with

INDEX = "model.safetensors.index.json"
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
    assert "--as-table wte.weight" in cli("import", safetensors.parent, path.with_name("whole")).err
    assert_refused(cli("import", safetensors, path, "--table", "wte.weigth"), path, 2, "wte.weight")
    assert_refused(cli("import", safetensors, path, "--table", "b"), path, 2, "[rows, dim]")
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


@pytest.fixture
def parts(tmp_path):
    """As Hugging Face's libraries lay out a large model."""
    (folder := tmp_path / "parts").mkdir()
    tensors = {USER: torch.tensor(VALUES), "head.bias": torch.ones(2), "head.weight": torch.ones(2, 2)}
    places = {key: f"model-{number:05}-of-00003.safetensors" for number, key in enumerate(tensors, 1)}
    for key, name in places.items():
        save_file({key: tensors[key]}, folder / name, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 72}, "weight_map": places}))
    return folder


def test_sharded_safetensors_by_the_index_the_folder_or_the_parts(parts, tmp_path):
    import_checkpoint(parts, tmp_path / "0")
    import_checkpoint(parts / INDEX, tmp_path / "1")
    import_checkpoint(list(parts.glob("*.safetensors")), tmp_path / "2")
    (parts / INDEX).unlink()
    import_checkpoint(parts, tmp_path / "3")
    for checkpoint in (embzarr.open(tmp_path / str(i)) for i in range(4)):
        np.testing.assert_array_equal(checkpoint.tables["user"].weight, VALUES)
        assert set(checkpoint.dense) == {"head.bias", "head.weight"}


def test_parts_that_are_missing_or_disagree_with_their_index(parts, cli, path):
    last = parts / "model-00003-of-00003.safetensors"
    for keys, fault in [(["other"], "lacks 'head.weight'"), (["head.weight", "head.bias"], "not put there")]:
        save_file({key: torch.ones(1) for key in keys}, last)
        assert_refused(cli("import", parts, path), path, 1, last.name, fault)
    last.unlink()
    assert_refused(cli("import", parts, path), path, 1, last.name, "missing")
    (parts / INDEX).write_text(json.dumps({"weight_map": {USER: "../model.safetensors"}}))
    assert_refused(cli("import", parts, path), path, 1, "not a path inside")
    (parts / INDEX).write_text('{"weight_map": {')
    assert_refused(cli("import", parts, path), path, 1, INDEX)
    (parts / INDEX).unlink()
    assert_refused(cli("import", parts, path), path, 1, last.name, "missing")
    save_file({"x": torch.ones(1)}, parts / "adapter.safetensors")
    assert_refused(cli("import", parts, path), path, 2, "no index", "adapter.safetensors")


def test_needs_neither_torch_nor_any_extra(tmp_path):
    np.save(npy := tmp_path / "items.npy", VALUES)
    state = {"m": {USER: torch.ones(2, 2)}, "run": {"pair": (1, 2)}}
    save_file(state["m"], tmp_path / "m.safetensors")
    sources = [npy, tmp_path / "m.safetensors", *(save_with(tool, state, tmp_path / tool) for tool in TOOLS)]
    torch.save(state, tmp_path / "m.pt")
    np.savez_compressed(tmp_path / "m.npz", VALUES)
    (tmp_path / "m.txt").write_text("the 0.5 1\n")
    sources += [tmp_path / name for name in ("m.pt", "m.npz", "m.txt")]
    program = """
import sys
sys.modules |= dict.fromkeys("torch torchsnapshot safetensors yaml zarr ml_dtypes pyarrow obstore".split())
from embzarr.cli import main
sys.exit(max(main(["import", source, source + ".out"]) for source in sys.argv[1:]))
"""
    subprocess.run([sys.executable, "-c", program, *sources], check=True, capture_output=True)
    assert all(embzarr.verify(f"{source}.out").ok for source in sources)


def test_a_file_that_the_index_does_not_name_is_reported(tmp_path, path):
    embzarr.write(tmp_path / "saved", {"t": np.ones((2, 3), np.float32)})
    embzarr.convert(tmp_path / "saved", tmp_path / "model", to="safetensors")
    embzarr.convert(tmp_path / "saved", tmp_path / "model/adapter.safetensors", to="safetensors")
    notes = embzarr.import_checkpoint(tmp_path / "model", path).notes
    assert [note.key for note in notes if note.text.startswith("left out")] == ["adapter.safetensors"]
