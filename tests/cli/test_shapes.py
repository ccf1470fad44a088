"""Rows too wide to hold, and shapes that no file backs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import embzarr
from tests.support.damage import edit_manifest, manifest

VALUES = np.random.default_rng(0).normal(size=(3, 101)).astype(np.float32)


def test_wide_rows_give_the_same_results_in_pieces(cli, tmp_path, monkeypatch):
    other = VALUES.copy()
    other[0, [3, 99]] += 1
    other[2, 50] = np.nan
    for name, values in ("a", VALUES), ("b", other):
        with embzarr.Writer(tmp_path / name) as writer:
            state = embzarr.OptimizerState("adagrad", {"sum": values * np.float32([[1], [0], [1]])})
            writer.add_table("t", values, optimizer=state, ids=list("xyz"))
            writer.add_dense("d", values.reshape(1, 3, 101))

    def results(name):
        assert cli("quantize", tmp_path / "a", tmp_path / name, "--bits", 2).status == 0
        assert cli("export", tmp_path / name, "t", tmp_path / "a.npy", "--id-kind", "row").status == 0
        printed = [
            cli("rows", tmp_path / "b", "t", "z", "x", "--id-kind", "raw", "--format", form).out.split()
            for form in ("table", "csv", "json")
        ]
        commands = ["stats", tmp_path / "b"], ["diff", tmp_path / "a", tmp_path / "b"]
        reports = [
            json.loads(cli(*each, "--json").out, parse_float=lambda x: f"{float(x):.6g}") for each in commands
        ]
        return printed, reports, np.load(tmp_path / "a.npy").tolist()

    whole = results("whole")
    monkeypatch.setattr("embzarr.array.source.WIDE_ROW", 7)
    assert results("pieces") == whole


def declare(path, shape, chunk):
    embzarr.write(path, {"t": np.ones((4, 2), "float32")})

    def in_array(document):
        document["shape"] = document["chunk_grid"]["configuration"]["chunk_shape"] = shape
        document["codecs"][0]["configuration"]["chunk_shape"] = chunk

    def in_table(document):
        manifest(document)["shape"], manifest(document)["sharding"]["sizes"] = shape, [shape]

    edit_manifest(path, "tables/t/weight", in_array)
    edit_manifest(path, "tables/t", in_table)
    edit_manifest(path, "tables", lambda document: manifest(document)["entries"][0].update(shape=shape))


PROGRAM = """
import resource, pyarrow.parquet, embzarr
from embzarr.cli import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for c in "wide", "tall", "both":
    rows = [f"rows {c} t : --format {form}" for form in ("table", "csv", "json")]
    exports = [f"export {c} t o.{suffix}" for suffix in ("npy", "parquet", "safetensors")]
    others = f"stats {c}", f"diff {c} {c}", f"archive {c} o", f"quantize {c} o --bits 8", f"nearest {c} t 0"
    for command in *rows, *exports, *others, f"verify {c}":
        assert main(command.split()) == 1, command
    t = embzarr.open(c).tables["t"]
    reads = lambda: t[0], lambda: t[:], lambda: t[::2], lambda: next(iter(t))
    for read in *reads, lambda: embzarr.write("o", {"t": t}):
        try:
            read()
        except embzarr.InvalidCheckpointError:
            continue
        raise AssertionError(c)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_a_shape_that_no_file_backs_is_refused_in_little_memory(tmp_path):
    declare(tmp_path / "wide", [1, 2**44], [1, 2**24])
    declare(tmp_path / "tall", [2**43, 2], [2**23, 2])
    declare(tmp_path / "both", [2**22, 2**22], [2**12, 2**12])
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
