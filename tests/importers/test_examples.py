"""Checkpoints that other tools wrote, against values gathered from the live models."""

import json
from pathlib import Path

import numpy as np
import pytest

import embzarr
from tests.importers.common import assert_refused

EXAMPLES = Path(__file__).with_name("examples")
FURTHER = Path(__file__).parents[3] / "shared" / "checkpoints"
"""Beside the repository, and not in a fresh clone."""
LOSSY = "dcp_adam_dp_rw"
FOLDERS = {
    file.name.removesuffix(".info.json"): folder
    for folder in (FURTHER, EXAMPLES)
    for file in folder.glob("*.info.json")
}


def assert_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", sorted(FOLDERS.keys() - {LOSSY}))
def test_imports_bit_for_bit(name, cli, path):
    info = json.loads((FOLDERS[name] / f"{name}.info.json").read_text())
    result = cli(
        "import", FOLDERS[name] / name, path, "--optimizer", info["optimizer"], "--lr", 0.05, "--step", 3
    )
    assert result.status == 0 and "warning" not in result.err, result
    assert embzarr.verify(path).ok
    checkpoint = embzarr.open(path)
    for key, expected in np.load(FOLDERS[name] / f"{name}.expected.npz").items():
        owner, part = key.split("/")
        if owner == "dense":
            assert_bits(checkpoint.dense[part].value[...], expected)
            assert checkpoint.dense[part].optimizer.kind == "adam"
            continue
        table = checkpoint.tables[owner]
        if part == "weight":
            assert_bits(table.weight[:], expected)
        elif part == "step":
            assert table.optimizer.step == expected
        else:
            first = "exp_avg" if info["optimizer"] == "adam" else "sum"
            by_row = expected.reshape(-1, table.shape[0]).T if expected.ndim == 1 else expected
            assert_bits(table.optimizer.state[first if part == "momentum1" else part][:], by_row)
    assert len(checkpoint.tables) == len(info["tables"])
    for table_name, described in info["tables"].items():
        table = checkpoint.tables[table_name]
        optimizer, sharding = table.optimizer, table.sharding
        assert (optimizer.kind, optimizer.hyperparameters["lr"], optimizer.step) == (
            info["optimizer"],
            0.05,
            3,
        )
        assert (sharding.type, sharding.world_size) == (described["sharding"], info["world_size"])
        boxes = {(*shard.offsets, *shard.sizes) for shard in sharding.shards}
        assert boxes == set(map(tuple, described["shards_row_col_rows_cols"]))


def test_the_lossy_example_says_what_is_lost_and_gives_its_weights(cli, path):
    result = cli("import", EXAMPLES / LOSSY, path)
    lost = ("'exp_avg' lacks rows 0 to 499", "'exp_avg_sq' lacks rows 0 to 499")
    assert_refused(result, path, 1, "user", *lost, "--weights-only")
    assert cli("import", EXAMPLES / LOSSY, path, "--weights-only").status == 0
    table = embzarr.open(path).tables["user"]
    assert table.optimizer is None
    assert_bits(table.weight[:], np.load(EXAMPLES / f"{LOSSY}.expected.npz")["user/weight"])


def test_merged_groups_give_each_parameter_only_its_own_values(cli, path):
    result = cli("import", EXAMPLES / "dcp_adagrad_param_groups", path, "--lr", 0.3)
    assert "lr=0.3 was ignored, as the source records 0.05" in result.err
    checkpoint = embzarr.open(path)
    shop, country = (checkpoint.tables[name].optimizer.hyperparameters for name in ("shop", "country"))
    assert (shop["lr"], shop["eps"], country["eps"]) == (0.05, None, 1e-8)
    assert "beta1" not in country
    assert checkpoint.dense["head.bias"].optimizer.hyperparameters["lr"] == 0.005
