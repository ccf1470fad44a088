"""The implementations that were written from the specification alone agree with the kit and the package."""

import importlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from fastcrc import crc32

import embzarr
from embzarr.conformance.cases import writer_cases
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks

IMPLEMENTATIONS = Path(__file__).parents[2] / "conformance" / "implementations"
READER = IMPLEMENTATIONS / "zarrita_reader"
WRITER = [sys.executable, "-m", "tensorstore_writer.adapter"]

ZSTD = {"name": "zstd", "configuration": {"level": 3}}
BLOSC = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}}
LAYOUTS = {
    "default": {},
    "rows cut into chunks": {"chunk_bytes": 12, "file_bytes": 1024},
    "zstd": {"chunk_bytes": 256, "file_bytes": 1024, "compressor": ZSTD},
    "blosc": {"chunk_bytes": 1024, "file_bytes": 2048, "compressor": BLOSC},
}


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.syspath_prepend(IMPLEMENTATIONS)
    monkeypatch.setenv("PYTHONPATH", str(IMPLEMENTATIONS), prepend=os.pathsep)
    return importlib.import_module("tensorstore_writer")


@pytest.fixture
def reader():
    if not (shutil.which("node") and (READER / "node_modules").is_dir()):
        give_up = pytest.fail if "CI" in os.environ else pytest.skip
        give_up("needs Node 20 or later, and `npm ci` in conformance/implementations/zarrita_reader")
    return ["node", str(READER / "adapter.js")]


def run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ask(adapter, op, path, **request):
    return json.loads(run(*adapter, stdin=json.dumps({"op": op, "path": str(path), **request})))


def described(array):
    return {"dtype": array.dtype.name, "shape": list(array.shape), "hex": array.tobytes().hex()}


def sample_tables():
    """Random bits, so NaNs with payloads too, and rows of zeros, which a Zarr writer tends to leave out."""
    tables = {}
    for dtype in map(np.dtype, ["float32", "float16", ml_dtypes.bfloat16, "int64"]):
        values = np.random.default_rng(0).integers(256, size=(150, 7 * dtype.itemsize), dtype="uint8")
        values[40:120] = 0
        tables[dtype.name] = values.view(dtype)
    return tables


def assert_reads_back(reader, path, tables):
    reply = ask(reader, "read", path)
    assert reply["status"] == "ok", reply
    found = {table["name"]: table for table in reply["checkpoint"]["tables"]}
    assert found.keys() == tables.keys()
    for name, values in tables.items():
        assert found[name]["values"] == described(values)
    rows = [149, 0, 77, 0]
    reply = ask(reader, "rows", path, key=found["float16"]["key"], rows=rows)
    assert reply["values"] == described(tables["float16"][rows])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_writer_passes_the_kit(writer, layout):
    adapter = [*WRITER, "--layout", json.dumps(LAYOUTS[layout])]
    # The large table would take millions of chunks in the other layouts.
    chosen = [f"--case={case.name}" for case in writer_cases() if layout == "default" or not case.large_shape]
    assert_passes_every_case(
        "writer",
        *chosen,
        "--",
        *adapter,
        lacks={"state", "ids", "spare_rows", "follows", "columns", "uint64_ids", "deltas"},
    )


def test_the_reader_passes_the_kit_as_a_validator(reader):
    assert_passes_every_case(
        "reader",
        "--validator",
        "--",
        *reader,
        lacks={"state", "columns", "uint64_ids", "extended_delta", "archive"},
    )


def assert_passes_every_case(role, *arguments, lacks):
    report = json.loads(run(sys.executable, "-m", "embzarr", "conformance", role, "--json", *arguments))
    assert report["passed"] > 0
    skipped = [case["message"] for case in report["cases"] if case["verdict"] == "skipped"]
    needed = {feature for message in skipped for feature in message.removeprefix("needs ").split(", ")}
    assert (report["failed"], needed) == (0, lacks)


def test_the_writer_loads_nothing_of_the_package(writer, path):
    script = f"""
import sys, numpy, tensorstore_writer.adapter, tensorstore_writer as writer
writer.write_checkpoint({str(path)!r}, [writer.Table("t", "t", numpy.ones((2, 2)))])
print(*sys.modules)
"""
    packages = {module.partition(".")[0] for module in run(sys.executable, "-c", script).split()}
    assert "tensorstore" in packages
    assert "embzarr" not in packages


def test_the_reader_imports_only_its_own_files_and_libraries():
    source = "".join(file.read_text() for file in [READER / "adapter.js", *READER.glob("src/*.js")])
    imported = re.findall(r'\b(?:from |import ?\(?)"([^"]+)"', source)
    outside = {name.partition("/")[0] for name in imported if not name.startswith("./")}
    libraries = json.loads((READER / "package.json").read_text())["dependencies"].keys()
    assert libraries == {"ajv", "crc-32", "zarrita"}
    assert outside == {*libraries, "node:buffer", "node:crypto", "node:fs", "node:path", "node:readline"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_reader_reads_the_tensorstore_writer(reader, writer, path, layout):
    tables = sample_tables()
    content = [writer.Table(f"{name}.weight", name, values) for name, values in tables.items()]
    writer.write_checkpoint(path, content, layout=writer.Layout(**LAYOUTS[layout]))
    assert_reads_back(reader, path, tables)


def test_the_reader_joins_rows_that_are_cut_across_files(reader, writer, path):
    values = sample_tables()["float16"]
    writer.write_checkpoint(path, [writer.Table("t", "float16", values)], layout=writer.Layout(4, 12))
    assert (path / "tables/float16/weight/c.149.1").exists()
    assert_reads_back(reader, path, {"float16": values})


def test_the_reader_reads_the_reference_writer(reader, path):
    tables = sample_tables()
    embzarr.write(path, tables)
    assert_reads_back(reader, path, tables)


@pytest.mark.parametrize("ids", [[7, 0], [None, 7, None, 0], ["a", ""], [None, "a", None, ""]], ids=repr)
def test_the_reader_finds_the_reference_writers_ids_among_spare_rows(reader, path, ids):
    embzarr.write(path, {"t": np.ones((6, 2), "float32")}, ids={"t": ids})
    assert ask(reader, "read", path)["status"] == "ok"
    rows = {str(each): row for row, each in enumerate(ids) if each is not None} | {"8": -1}
    assert ask(reader, "find", path, key="t", ids=list(rows))["rows"] == list(rows.values())


def test_the_reader_reads_a_sharded_torchrec_save(reader, path):
    @on_ranks(2)
    def results():
        job = Job([Table("a", "column_wise")], "rowwise_adagrad").train(range(2)).save(path, step=2)
        return job.weights()["a"], job.state("a")

    weights, state = (array.astype("float32") for array in results[0])
    [table] = ask(reader, "read", path)["checkpoint"]["tables"]
    assert table["values"] == described(weights)
    assert table["optimizer"]["slots"] == {"sum": described(state) | {"column_bounds": [0, 4, 8, 12, 16]}}


def test_the_reader_refuses_bad_blosc_data_under_good_checksums(reader, writer, path, monkeypatch):
    finish = writer.arrays.add_crc_table

    def garble_then_finish(shard, **grids):
        index = shard[-20:]  # of the only chunk
        payload = shard[:20].ljust(len(shard) - len(index) - 4, b"\xff")  # keeps the header and block offset
        return finish(payload + struct.pack("<I", crc32.iscsi(payload)) + index, **grids)

    monkeypatch.setattr(writer.arrays, "add_crc_table", garble_then_finish)
    table = writer.Table("t", "t", np.ones((64, 8), "float32"))
    writer.write_checkpoint(path, [table], layout=writer.Layout(compressor=BLOSC))
    reply = ask(reader, "read", path)
    assert reply["status"] == "invalid"
    assert re.match(r"\[chunk-size\].*Blosc block is damaged", reply["message"])


def test_the_writer_refuses_content_that_breaks_a_rule(writer, path):
    ones = np.ones((4, 2), "float32")
    top = writer.Shard((0, 0), (3, 2), 0)
    ids = np.zeros(4, "int64")
    faults = {
        "key-unique": {"aliases": ["t"]},
        "sharding-bounds": {"sharding": writer.Sharding("row_wise", 1, [writer.Shard((2, 0), (3, 2), 0)])},
        "sharding-cover": {"sharding": writer.Sharding("row_wise", 1, [top])},
        "optimizer-slots": {"optimizer": writer.Optimizer("adam", slots={"exp_avg": writer.Slot(ones)})},
        "optimizer-shape": {"optimizer": writer.Optimizer("adagrad", slots={"sum": writer.Slot(ones.T)})},
        "optimizer-bounds": {"optimizer": writer.Optimizer("x", slots={"sum": writer.Slot(ones, [0, 2, 1])})},
        "id-map-order": {"id_map": writer.IdMap("sorted", [0, 4], -1, {"raw_ids": np.array([1, 2, 2, 3])})},
        "id-map-rows": {"id_map": writer.IdMap("sorted", [0, 4], -1, {"raw_ids": ids, "rows": ids})},
        "json-tagged": {"optimizer": writer.Optimizer("sgd", values={"seen": {1, 2}})},
        "json-syntax": {"pooling": "\ud800"},
    }
    for rule, fields in faults.items():
        with pytest.raises(writer.RuleError, match=rule):
            writer.write_checkpoint(path, [writer.Table("t", "t", ones, **fields)])
        assert not list(path.parent.iterdir())


def test_the_later_of_two_racing_saves_leaves_nothing(writer, path):
    with (
        pytest.raises(writer.RuleError, match="commit-exclusive"),
        writer.draft.Draft(path, "0" * 32) as slow,
    ):
        slow.put("zarr.json", b"{}")
        writer.write_checkpoint(path)
    assert list(path.parent.iterdir()) == [path]
    assert json.loads(run(sys.executable, "-m", "embzarr", "verify", path, "--json"))["ok"]


@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_a_sharded_torchrec_model_loads_what_the_tensorstore_writer_made(writer, path, kind):
    tables = [Table("a", "row_wise"), Table("b", "column_wise"), Table("c", "data_parallel")]
    random = np.random.default_rng(0)
    width, bounds = (16, None) if kind == "adagrad" else (1, [0, 16])
    weights = {table.name: random.random((13, 16), "float32") for table in tables}
    sums = {table.name: random.random((13, width), "float32") for table in tables}
    content = [
        writer.Table(
            f"sparse.embedding_bags.{name}.weight",
            name,
            weights[name],
            writer.Optimizer(kind, 7, {"lr": 0.25, "eps": 1e-3}, {"sum": writer.Slot(sums[name], bounds)}),
        )
        for name in weights
    ]
    writer.write_checkpoint(path, content, step=40, layout=writer.Layout(chunk_bytes=128, file_bytes=384))

    @on_ranks(2)
    def results():
        job = Job(tables, kind, lr=0.5)
        report = job.load(path)
        assert report.step == 40
        assert {group["lr"] for group in job.optimizer.param_groups} == {0.25}
        assert {kernel.get_learning_rate() for kernel in job.kernels()} == {0.25}
        # Fused Adagrad counts no steps, so the optimizer's step shows only on the replicated table.
        assert [int(state["step"]) for state in job.dense.state.values()] == [7]
        return job.weights(), {name: job.state(name) for name in sums}

    # Each of b's four column shards gets a copy of the row's one value.
    expected = sums if kind == "adagrad" else sums | {"b": sums["b"].repeat(4, axis=1)}
    for loaded_weights, loaded_sums in results:
        assert_same(loaded_weights, weights)
        assert_same(loaded_sums, expected)
