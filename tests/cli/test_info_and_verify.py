import json

import numpy as np
import pytest

import embzarr
from embzarr.conformance.cases import job_state
from embzarr.conformance.cases.case import valid
from tests.support.damage import edit_manifest, flip_bit, manifest


@pytest.fixture
def saved(path):
    values = np.ones((1000, 8), np.float32)
    with embzarr.Writer(path, step=7, metadata={"best": float("inf")}) as writer:
        writer.add_table(
            "user", values, optimizer=embzarr.OptimizerState("adagrad", {"sum": values}, {"lr": 0.25}, 6)
        )
        writer.add_table("red\x1b[31m", values.astype(np.float16))
        writer.add_dense("bias", values[0])
    return path


def test_info(cli, saved):
    status, out, _ = cli("info", saved)
    assert status == 0 and "step 7" in out and "\x1b" not in out
    assert ["user", "1,000", "8", "float32", "62.6", "KiB", "unsharded", "adagrad", "0.25", "6"] in [
        line.split() for line in out.splitlines()
    ]
    summary = json.loads(cli("info", saved, "--json").out)
    assert summary["metadata"] == {"best": {"$float": "inf"}}
    assert summary["bytes"] == sum(file.stat().st_size for file in saved.rglob("c.*"))
    assert [table["dtype"] for table in summary["tables"]] == ["float32", "float16"]


def test_verify(cli, saved):
    assert cli("verify", saved).status == 0
    flip_bit(saved / "tables/user/weight/c.0.0", 20_000)
    assert cli("verify", saved, "--quick").status == 0
    status, out, _ = cli("verify", saved)
    assert status == 1
    assert (
        "tables/user/weight/c.0.0 of 'user' (rows 500 to 999): chunk 1 does not match its CRC [chunk-crc]"
        in out
    )
    (problem,) = json.loads(cli("verify", saved, "--json").out)["problems"]
    assert (problem["rule"], problem["rows"]) == ("chunk-crc", [500, 1000])


@pytest.mark.parametrize(("tag", "fails"), [("$tensor", True), ("$array", True), ("$number", False)])
@pytest.mark.parametrize("of_a_rank", [False, True])
def test_finite_covers_arrays_that_have_no_entry(cli, path, tag, fails, of_a_rank):
    value = {"mean": {tag: {"dtype": "float32", "shape": [], "hex": np.float32("inf").tobytes().hex()}}}
    text = json.dumps(value).encode()
    record = len(text).to_bytes(8, "little") + text
    content = job_state.with_state(record) if of_a_rank else job_state.with_state(loader=value)
    valid("state-arrays", "not-finite", content, version="1.1").write(path)
    problems = [str(each) for each in embzarr.verify(path, finite=True).problems if each.table == "loader"]
    expected = f"'loader': its state['mean']{' on rank 1' * of_a_rank} has a NaN or an infinity"
    assert cli("verify", path).status == 0 and problems == [expected] * fails


def test_verify_gives_each_fault_of_a_manifest_its_json_path(cli, saved):
    edit_manifest(saved, "tables/user", lambda d: manifest(d).update(dtype="real", name=3))
    problems = json.loads(cli("verify", saved, "--json").out)["problems"]
    assert {p["json_path"] for p in problems} == {"$.attributes.embzarr.dtype", "$.attributes.embzarr.name"}


@pytest.mark.parametrize("command", ["info", "verify"])
def test_exit_statuses(cli, saved, command):
    assert cli(command).status == 2
    status, out, err = cli(command, saved / "absent")
    assert status == 1 and "does not exist" in out + err
    edit_manifest(saved, "tables/user", lambda d: manifest(d).update(required_features=["delta"]))
    status, out, _ = cli(command, saved)
    assert status == 3 and "delta" in out
