"""The commands for the person on call. They need no torch, so the runs are built by hand."""

import glob
import json
import subprocess
import sys
import time

import numpy as np
import pytest

import embzarr
from embzarr.checkpoint.builder import Builder
from embzarr.format.root import RunRecord
from tests.support.damage import flip_bit
from tests.support.tables import add

VALUES = np.ones((4, 2), np.float32)
DRAFT = f".step-9.{'0' * 32}.embzarr-draft"
CHUNKS = "tables/t/weight/c.0.0"


def saved(folder, name, step, values=VALUES, **fields):
    with Builder(f"{folder}/{name}", RunRecord(step, managed_as=name, **fields)) as builder:
        add(builder, "t", values)


@pytest.fixture
def folder(tmp_path):
    for name, step in [("step-1", 1), ("step-2", 2), ("step-3", 3)]:
        saved(tmp_path, name, step)
    saved(tmp_path, "step-2.1", 2, abandoned=(("step-2", "step-3"),))
    saved(tmp_path, "step-0", 0)
    (tmp_path / "step-1/zarr.json").rename(tmp_path / "step-1/.embzarr-deleting")
    (tmp_path / DRAFT).mkdir()
    (tmp_path / DRAFT / "data").write_bytes(bytes(100))
    return tmp_path


def states(result):
    return {row["name"]: row["state"] for row in json.loads(result.out)["checkpoints"]}


def test_ls(folder, cli):
    expected = {"step-0": "whole", "step-1": "unfinished", "step-2": "abandoned", "step-3": "abandoned"}
    assert states(cli("ls", folder, "--json")) == expected | {"step-2.1": "whole", DRAFT: "unfinished"}
    assert "restore() would take step-2.1." in cli("ls", folder).out
    flip_bit(folder / "step-2.1" / CHUNKS, 0)
    assert states(cli("ls", folder, "--json"))["step-2.1"] == "whole"
    status, out, _ = cli("ls", folder, "--verify")
    assert status == 1 and "would fail on step-2.1; with fallback=True it would take step-0" in out
    (folder / "step-2.1" / CHUNKS).unlink()
    assert states(cli("ls", folder, "--json"))["step-2.1"] == "damaged"


def test_ls_of_what_is_not_a_run(folder, cli):
    assert "does not exist" in cli("ls", folder / "none").err
    assert "name the folder above it" in cli("ls", folder / "step-2").err


def test_clean_removes_only_what_is_dead(folder, cli):
    (folder / "step-2" / CHUNKS).unlink()
    (folder / "step-1/notes.txt").write_text("mine")
    with embzarr.Writer(folder / "step-10"):
        before = sorted(folder.rglob("*"))
        assert DRAFT in cli("clean", folder, "--dry-run").out and sorted(folder.rglob("*")) == before
        status, out, _ = cli("clean", folder)
    assert status == 0 and "may still be running" in out and "Removed 2" in out
    assert {path.name for path in folder.iterdir()} == {f"step-{n}" for n in (0, 1, 2, 3, "2.1", 10)}
    assert [path.name for path in (folder / "step-1").iterdir()] == ["notes.txt"]
    assert "nothing to remove" in cli("clean", folder).out


@pytest.mark.stores
def test_ls_clean_and_verify_on_a_store(bucket, cli):
    for step in (1, 3):
        embzarr.Writer(f"{bucket.url}/step-{step}").__enter__()
    saved(bucket.url, "step-2", 2)
    assert states(cli("ls", bucket.url, "--json")) == {
        "step-1": "unfinished",
        "step-2": "whole",
        "step-3": "unfinished",
    }
    assert cli("verify", bucket.url).status == 0
    assert "Nothing was removed" in cli("clean", bucket.url).out
    time.sleep(1.1)
    assert "once a later one has committed" in cli("clean", bucket.url, "--timeout", 0).out
    assert states(cli("ls", bucket.url, "--json")) == {"step-2": "whole", "step-3": "unfinished"}


def test_verify_takes_several_checkpoints_or_a_run(folder, cli):
    flip_bit(folder / "step-3" / CHUNKS, 0)
    status, out, _ = cli("verify", folder, "--quick")
    assert status == 0 and out.count("(quick") == 4
    status, out, _ = cli("verify", folder / "step-2", folder / "step-3", "--json")
    assert (status, [each["ok"] for each in json.loads(out)["checkpoints"]]) == (1, [True, False])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_verify_finite(path, cli, value):
    values = np.zeros((5, 2), np.float16)
    values[3, 1] = value
    embzarr.write(path, {"good": VALUES, "bad": values})
    status, out, _ = cli("verify", path, "--finite")
    assert status == 1 and "'bad': its weight has a NaN or an infinity, first in row 3" in out
    assert cli("verify", path).status == 0 and cli("verify", path, "--finite", "--quick").status == 2


@pytest.mark.parametrize(
    ("words", "status", "kind"),
    [
        ("info none", 1, "invalid"),
        ("stats ftp://a/b", 3, "unsupported"),
        ("diff none none", 1, "invalid"),
        ("ls", 2, "usage"),
    ],
)
def test_errors_are_json_too(cli, words, status, kind):
    result = cli(*words.split(), "--json")
    assert (result.status, json.loads(result.out)["error"]["kind"]) == (status, kind)


def command(*words):
    return [sys.executable, "-m", "embzarr", *map(str, words)]


def test_output_to_a_full_disk(path):
    embzarr.write(path, {"t": np.ones((2000, 2))})
    with open("/dev/full", "w") as full:
        for words in (["rows", path, "t", ":"], ["info", path, "--json"]):
            result = subprocess.run(command(*words), stdout=full, stderr=subprocess.PIPE, text=True)
            assert (result.returncode, result.stderr) == (
                1,
                "embzarr: cannot write the output: No space left on device\n",
            )


@pytest.mark.slow
@pytest.mark.parametrize("words", ["export c t out.npy", "archive c out"])
def test_sigterm_leaves_no_partial_file(tmp_path, words):
    embzarr.write(tmp_path / "c", {"t": np.broadcast_to(np.float32(1), (2_000_000, 32))})
    process = subprocess.Popen(command(*words.split()), cwd=tmp_path)
    while not glob.glob(f"{tmp_path}/.*") and process.poll() is None:
        time.sleep(0.002)
    process.terminate()
    assert process.wait() == 143
    # An archive that has begun keeps its hidden draft, from which it can go on.
    assert [path.name for path in tmp_path.glob("[!.]*" if "archive" in words else "*")] == ["c"]


def test_verify_does_not_take_a_checkpoint_that_has_lost_its_root_for_a_run(folder, cli):
    (folder / "step-2/zarr.json").unlink()
    status, out, _ = cli("verify", folder / "step-2", "--json")
    assert (status, [each["rule"] for each in json.loads(out)["problems"]]) == (1, ["root-committed"])


def test_import_convert_and_rows_print_json(tmp_path, path, cli):
    np.save(tmp_path / "t.npy", VALUES)
    assert json.loads(cli("import", tmp_path / "t.npy", path, "--json").out)["keys"] == ["t"]
    assert (
        json.loads(cli("convert", path, tmp_path / "o", "--to", "safetensors", "--json").out)["bytes"] == 32
    )
    assert json.loads(cli("rows", path, "t", 1, "--json").out) == {"ids": [1], "rows": [[1, 1]]}


def test_ls_does_not_say_that_none_is_older_if_the_older_are_damaged(folder, cli):
    for name in ("step-0", "step-2.1"):
        (folder / name / CHUNKS).unlink()
    assert "would fail on step-2.1; fallback=True would find no whole one before it" in cli("ls", folder).out


def test_archive_says_what_it_left_out_with_json_too(tmp_path, cli):
    saved(tmp_path / "run", "step-1", 1)
    (tmp_path / "run/notes.txt").write_text("mine")
    status, out, err = cli("archive", tmp_path / "run", tmp_path / "archive", "--json")
    assert status == 0 and json.loads(out)["ok"] and "notes.txt: left out" in err
