import io
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import embzarr
from embzarr.array.chunk_file import FileReader
from embzarr.cli.rows import FORMATS
from tests.support.damage import flip_bit
from tests.support.tables import SLOT_VALUES, write_quantized, write_slots

VALUES = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)


@pytest.fixture
def saved(path):
    with embzarr.Writer(path) as writer:
        state = {"sum": VALUES[:, 0] ** 2, "odd": np.ones((2, 2))}
        writer.add_table("user", VALUES, optimizer=embzarr.OptimizerState("rowwise_adagrad", state))
        writer.add_table("item", VALUES[:5])
    return path


@pytest.fixture
def rows(cli):
    def run(*arguments):
        status, out, err = cli("rows", *arguments, "--format", "json")
        assert (status, err) == (0, "")
        document = json.loads(out, parse_constant=pytest.fail)
        return document["ids"], document["rows"]

    return run


def test_ids_and_ranges_keep_their_order_and_repeats(rows, saved, monkeypatch):
    monkeypatch.setattr("embzarr.cli.rows._BATCH_BYTES", 100)
    ids = [17, 5, 17, *range(495, 505), 998, 999, 0, 1, 3, 4]
    assert rows(saved, "user", 17, 5, 17, "495:505", "998:", ":2", "3,4") == (ids, VALUES[ids].tolist())
    assert rows(saved, "user", "--slot", "sum", 9) == ([9], [[float(VALUES[9, 0] ** 2)]])


def test_files_and_standard_input(rows, saved, tmp_path, monkeypatch):
    (tmp_path / "ids.csv").write_text("id\n7\n2:4\n")
    assert rows(saved, "user", 1, "--ids-file", tmp_path / "ids.csv")[0] == [1, 7, 2, 3]
    for arguments in [], ["-"], ["--ids-file", "-"]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("8\n6\n".encode("utf-16"))))
        assert rows(saved, "user", *arguments) == ([8, 6], VALUES[[8, 6]].tolist())


def test_no_line_of_an_id_file_is_dropped_silently(cli, saved, tmp_path):
    (tmp_path / "mixed").write_text("u5\nu6\n17\n")
    (tmp_path / "titled").write_text("Best users\n17\n")
    for command in ["rows", saved, "user"], ["export", saved, "user", tmp_path / "a.npy"]:
        status, out, err = cli(*command, "--ids-file", tmp_path / "mixed")
        assert (status, out) == (2, "") and "mixed: line 1: 'u5' is not an id" in err
        status, _, err = cli(*command, "--ids-file", tmp_path / "titled")
        assert status == 0 and "titled: line 1 was skipped as a heading: 'Best users'" in err


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_floats_read_back_exactly_in_every_format(cli, rows, path, dtype, monkeypatch):
    monkeypatch.setattr("embzarr.cli.rows._BATCH_BYTES", 2000)
    values = np.frombuffer(np.random.default_rng(1).bytes(16_000), dtype).reshape(-1, 4).copy()
    values[0] = [np.nan, np.inf, -np.inf, -0.0]
    embzarr.write(path, {"t": values})
    own_type = np.float32 if dtype is ml_dtypes.bfloat16 else dtype
    with np.errstate(invalid="ignore"):
        exact = values.astype(np.float64)
    listed = rows(path, "t", ":")[1]
    assert json.dumps(listed[0]) == '["NaN", "Infinity", "-Infinity", -0.0]'
    assert_array_equal(np.array(listed, np.float64), exact)
    csv = cli("rows", path, "t", ":", "--format", "csv").out.splitlines()
    assert csv[0] == "id,0,1,2,3"
    assert_array_equal(np.loadtxt(csv[1:], delimiter=","), np.c_[np.arange(len(exact)), exact])
    table = cli("rows", path, "t", ":").out.splitlines()
    assert_array_equal(np.loadtxt(table[1:])[:, 1:].astype(own_type), exact)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["user", 5, 1000], "id 1000 is out of range: there are 1000 rows"),
        (["user", -1], "id -1 is out of range"),
        (["user", "990:1001"], "the range 990:1001 is out of range"),
        (["user", "five"], "'five' is not an id"),
        (["user", ""], "'' is not an id"),
        (["usr", 5], "the nearest: 'user'"),
        (["user", 5, "--slot", "sun"], "the nearest: 'sum'"),
        (["user", 1, "--slot", "odd"], "not one row per row"),
        (["item", 1, "--slot", "sum"], "no optimizer state"),
        (["item", 1, "--id-kind", "hashed"], "has no id map"),
        (["user", "--ids-file", "absent.txt"], "cannot read ids from absent.txt"),
    ],
)
def test_mistakes_print_no_rows(cli, saved, arguments, message):
    status, out, err = cli("rows", saved, *arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize("form", FORMATS)
def test_only_the_chunks_asked_for_are_read_and_those_are_checked(cli, saved, form):
    flip_bit(saved / "tables/user/weight/c.0.0", 20_000)
    assert cli("rows", saved, "user", 499, "--format", form).status == 0
    status, out, err = cli("rows", saved, "user", 499, 500, "--format", form)
    assert (status, out) == (1, "") and "chunk-crc" in err


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_quantized_tables(rows, path, bits):
    values = write_quantized(path, bits)
    assert rows(path, "t", 39, "2:4")[1] == values[[39, 2, 3]].tolist()


def test_a_table_of_slots_never_guesses_what_ids_mean(cli, rows, path):
    write_slots(path, optimizer=embzarr.OptimizerState("adagrad", {"sum": -SLOT_VALUES}))
    for arguments in [], ["--id-kind", "hashed"]:
        status, out, err = cli("rows", path, "t", 0, *arguments)
        assert (status, out) == (2, "") and "--id-kind raw" in err and "--id-kind row" in err
    assert rows(path, "t", 0, 1, "--id-kind", "row") == ([0, 1], SLOT_VALUES[:2].tolist())
    assert rows(path, "t", "0:2", -7, 2**53 + 1, -(2**63), "--id-kind", "raw") == (
        [0, 1, -7, str(2**53 + 1), str(-(2**63))],
        SLOT_VALUES[[6, 2, 0, 4, 1]].tolist(),
    )
    assert rows(path, "t", 1, "--id-kind", "raw", "--slot", "sum")[1] == [[-4, -5]]
    assert cli("rows", path, "t", 0, "--id-kind", "row").out.startswith("row ")
    assert "no row for the raw id 3" in cli("rows", path, "t", 3, "--id-kind", "raw").err
    assert "needs both its ends" in cli("rows", path, "t", ":", "--id-kind", "raw").err


def test_raw_ids_are_refused_where_the_map_holds_their_hashes(cli, rows, path):
    write_slots(path, hashes_input=True)
    status, _, err = cli("rows", path, "t", 1, "--id-kind", "raw")
    assert status == 2 and "hashes_input" in err
    assert rows(path, "t", 1, "--id-kind", "hashed")[1] == [[4, 5]]


def test_reading_commands_load_no_heavy_library(saved, tmp_path):
    program = f"""
import sys
from embzarr.cli import main
assert main(["rows", {str(saved)!r}, "user", "5"]) == main(["stats", {str(saved)!r}]) == 0
for name in "a.npy", "a.safetensors":
    assert main(["export", {str(saved)!r}, "user", name]) == 0
assert not {{"torch", "pyarrow", "pandas", "dask", "xarray", "safetensors", "zarr"}} & set(sys.modules)
assert not {{"jinja2", "tqdm", "embzarr.conformance", "embzarr.foreign.importing"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, capture_output=True)


@pytest.mark.parametrize("command", [["rows", "--format", "csv"], ["export", "a.npy"]])
def test_scattered_rows_read_each_chunk_once(cli, path, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("embzarr.checkpoint.batches.BATCH_BYTES", 2**12)
    embzarr.write(path, {"t": np.ones((20_000, 4), np.float32)})
    ids, chunks, read = np.random.default_rng(0).integers(0, 20_000, 3000), [], FileReader.read
    monkeypatch.setattr(FileReader, "read", lambda *call: chunks.extend(call[1]) or read(*call))
    assert cli(command[0], path, "t", *command[1:], *ids[:1500], "5:9", *ids[1500:]).status == 0
    assert sorted(chunks) == list(range(20))
