"""`embzarr.Run`, `pin` and `unpin`. They need no torch, so the runs are built by hand."""

import json

import numpy as np
import pytest

import embzarr
from embzarr import UsageError
from embzarr.checkpoint.builder import Builder
from embzarr.format.root import RunRecord
from embzarr.format.run import NotFinite, Retention, RunId
from tests.support.tables import add


def saved(folder, name, step, has_nan=False):
    not_finite = NotFinite({"t": "nan"} if has_nan else {}, {})
    fields = {"run_id": RunId("1" * 32), "retention": Retention(keep_last=1), "not_finite": not_finite}
    with Builder(f"{folder}/{name}", RunRecord(step, managed_as=name, **fields)) as builder:
        add(builder, "t", np.full((4, 2), np.nan if has_nan else step, np.float32))


def pins(run):
    return {each.name: each.pin_reason for each in run.checkpoints if each.pinned}


def check_a_run(folder):
    run = embzarr.Run(folder)
    assert (run.checkpoints, run.latest(), list(run)) == ([], None, [])
    for name, step in [("step-1", 1), ("step-2", 2), ("step-1.1", 1)]:
        saved(folder, name, step)
    assert [(each.name, each.step, each.state, each.base, each.pinned) for each in run.checkpoints] == [
        ("step-1", 1, "whole", None, False),
        ("step-2", 2, "whole", None, False),
        ("step-1.1", 1, "whole", None, False),
    ]
    assert run.latest().path == run[1].path == run[np.int64(1)].path == f"{run.path}/step-1.1"
    assert run["step-1"].path == f"{run.path}/step-1" and run[2].tables["t"][0].tolist() == [2, 2]
    assert list(run) == [1, 2] and 3 not in run
    assert (run.pin(1), run.pin("step-1"), run.pin(1)) == ("step-1.1", "step-1", "step-1.1")
    assert pins(run) == dict.fromkeys(["step-1", "step-1.1"], "a user pinned it")
    assert (run.unpin(1), run.unpin(1), pins(run)) == (["step-1", "step-1.1"], [], {})
    for call in (run.pin, run.unpin, run.__getitem__):
        with pytest.raises(KeyError, match=r"no checkpoint of step 7; the latest is step-1\.1"):
            call(7)
        with pytest.raises(UsageError, match="must be an integer, or a name"):
            call(2.0)


def test_a_run_in_a_folder(tmp_path):
    check_a_run(tmp_path / "run")


@pytest.mark.stores
def test_a_run_on_a_store(bucket):
    check_a_run(bucket.url)


def test_the_commands(tmp_path, cli):
    for step in (1, 2, 3):
        saved(tmp_path, f"step-{step}", step, has_nan=step == 3)
    assert cli("pin", tmp_path, 1).out == "Pinned step-1.\n"
    out = cli("ls", tmp_path).out
    assert out.count("whole, pinned") == 2 and "step-1 is pinned, as a user pinned it" in out
    assert "step-2 is pinned, as it is the last with finite parameters" in out
    assert json.loads(cli("unpin", tmp_path, "step-2/", "--json").out)["unpinned"] == ["step-2"]
    assert cli("unpin", tmp_path, 2).out == "It was not pinned.\n"
    rows = json.loads(cli("ls", tmp_path, "--json").out)["checkpoints"]
    assert [row["pinned"] for row in rows] == [True, False, False]
    assert cli("verify", tmp_path).status == 0 and "nothing to remove" in cli("clean", tmp_path).out
    for words, message in [
        ((tmp_path, 9), "no checkpoint of step 9"),
        ((tmp_path, "../x"), "no checkpoint named '../x'"),
        ((tmp_path / "step-1", 1), "itself a checkpoint"),
        ((tmp_path / "none", 1), "does not exist"),
    ]:
        result = cli("pin", *words)
        assert result.status and message in result.err


def test_a_pin_outlives_its_checkpoint_until_it_is_removed(tmp_path):
    saved(tmp_path, "step-1", 1)
    (run := embzarr.Run(tmp_path)).pin(1)
    (tmp_path / "step-1").rename(tmp_path.parent / "moved")
    assert run.unpin(1) == ["step-1"] and not list(tmp_path.iterdir())
