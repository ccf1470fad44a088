"""Names, ids and paths come from files, and reach a terminal only as text."""

import csv
import io
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import embzarr
from tests.support.damage import edit_manifest, flip_bit, manifest

NAME = "é\x1b[2J\x07\x08\x7f\x9b\u202e"


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    """Two checkpoints and a damaged one, with the name wherever a checkpoint can hold text."""
    (folder := tmp_path / NAME).mkdir()
    monkeypatch.chdir(folder)
    for number, path in enumerate([f"a{NAME}", "b", "damaged"]):
        values = np.float32([[1, number], [2, 3], [np.nan, 0]])
        optimizer = embzarr.OptimizerState(NAME, {NAME: values}, {"lr": f"{NAME}{number}", NAME: number})
        with embzarr.Writer(path, metadata={NAME: NAME}) as writer:
            writer.add_table(NAME, values[:2], ids=[NAME, f"{NAME}\n"], features=[NAME])
            writer.add_table(f"{NAME}2", values[:2].repeat(2, 0)[:3], optimizer=optimizer)
            writer.add_dense(f"{NAME}3", values[1:], optimizer=optimizer)
    edit_manifest(folder / "b", "", lambda d: manifest(d)["children"].update({NAME: "0" * 64}))
    flip_bit(next((folder / "damaged").glob("tables/*/weight/c.0.0")), 0)
    (folder / f"{NAME}.txt").write_text(f"# {NAME}\n{NAME}\n", "utf-8")


def is_text(shown):
    return shown.replace("\n", "").isprintable()


COMMANDS = [
    "info {a}",
    "info absent{n}",
    "verify {a} b damaged",
    "verify {a} --finite",
    "diff {a} b",
    "stats {a}",
    "ls .",
    "rows {a} {n} {n} --id-kind raw",
    "rows {a} {n} {n} --id-kind raw --format csv",
    "rows {a} {n} --ids-file {n}.txt --id-kind raw",
    "rows {a} {n} absent{n} --id-kind raw",
    "nearest {a} {n} {n}",
    "export {a} {n}2 {n}.npy --slot {n}",
    "archive {a} copy{n}",
    "quantize {a} copy{n} --bits 8",
    "info {a} {n}",
]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_commands(cli, monkeypatch, command, as_json):
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    _, out, err = cli(*command.format(a=f"a{NAME}", n=NAME).split(" "), *["--json"] * as_json)
    assert is_text(out) and is_text(err.replace("\r", ""))  # a progress bar returns to its start
    assert "[2J" in out + err or as_json


def test_csv_is_exact_everywhere_but_on_a_terminal(cli):
    arguments = ["rows", "b", NAME, NAME, f"{NAME}\n", "--id-kind", "raw", "--format"]
    assert [row[0] for row in csv.reader(io.StringIO(cli(*arguments, "csv").out))] == [
        "id",
        NAME,
        f"{NAME}\n",
    ]
    assert json.loads(cli(*arguments, "json").out)["ids"] == [NAME, f"{NAME}\n"]
    terminal, other_end = pty.openpty()
    subprocess.run([sys.executable, "-m", "embzarr", *arguments, "csv"], stdout=other_end, check=True)
    lines = os.read(terminal, 4096).decode().split("\r\n")
    for descriptor in terminal, other_end:
        os.close(descriptor)
    assert lines[0] == "id,0,1" and lines[2].endswith(r'\u202e\n",2.0,3.0') and is_text("".join(lines))


def test_objects_and_reports():
    checkpoint = embzarr.open(a := f"a{NAME}")
    table, other, dense = *checkpoint.tables.values(), *checkpoint.dense.values()
    changes, statistics = embzarr.diff(a, "b"), embzarr.stats(a)
    values = [checkpoint, checkpoint.tables, table, table.ids, table.weight, table.nearest(ids=NAME), other]
    values += [other.optimizer, other.optimizer.state, other.optimizer.state[NAME], dense, dense.value]
    values += [changes, *changes.differences, changes.tables[NAME], statistics, *statistics.tables]
    values += [embzarr.verify("b"), embzarr.verify("damaged"), embzarr.quantize(a, "small", bits=8)]
    values += [embzarr.export(a, f"{NAME}2", f"{NAME}.npy", slot=NAME)]
    for value in values:
        assert "[2J" in str(value) and is_text(str(value)) and is_text(repr(value)), type(value)
