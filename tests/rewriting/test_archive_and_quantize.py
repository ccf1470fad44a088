import json
import subprocess
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import embzarr
from embzarr.array import codecs
from embzarr.array.source import InMemory
from embzarr.checkpoint import tasks
from embzarr.checkpoint.builder import Builder
from embzarr.conformance.cases import job_state
from embzarr.format import quantized, root
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.entries import StateEntry
from embzarr.format.state import JobState
from embzarr.format.tagged import Tagged
from tests.support.damage import edit_manifest, flip_bit, manifest
from tests.support.reads import bytes_read
from tests.support.tables import add


def contents(folder, pattern="*"):
    return {
        str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob(pattern) if file.is_file()
    }


@pytest.fixture
def source(path):
    values = np.tile(np.arange(64, dtype=np.float32), (500, 1))
    with embzarr.Writer(path, step=4, metadata={1: (2,)}) as writer:
        writer.add_table(
            "t", values, optimizer=embzarr.OptimizerState("adagrad", {"sum": values}, {"lr": 0.5})
        )
        writer.add_dense("scalar", 2.5)
    return path


@pytest.mark.parametrize("compression", ["zstd", "blosc", "none"])
def test_an_archive_stands_alone(cli, source, tmp_path, compression):
    before, archive = contents(source), tmp_path / "archive"
    assert cli("archive", source, archive, "--compression", compression).status == 0
    assert contents(source) == before
    subprocess.run(["sha256sum", "--check", "--strict", "--quiet", "SHA256SUMS"], cwd=archive, check=True)
    listed = {line.split()[1] for line in (archive / "SHA256SUMS").read_text().splitlines()}
    assert listed == set(contents(archive)) - {"SHA256SUMS"} >= {"SPEC.md", "schema/1.0/table.json"}
    assert cli("diff", source, archive).out == "same: 2 entries compared\n"
    smaller = len(contents(archive)["tables/t/weight/c.0.0"]) < len(before["tables/t/weight/c.0.0"]) / 10
    assert smaller == (compression != "none")


def test_weights_only(cli, source, tmp_path):
    assert cli("archive", source, tmp_path / "small", "--weights-only").status == 0
    assert embzarr.open(tmp_path / "small").tables["t"].optimizer is None
    assert not list((tmp_path / "small").rglob("optimizer")) and embzarr.verify(tmp_path / "small").ok
    assert "the optimizer is adagrad in A and absent in B" in cli("diff", source, tmp_path / "small").out
    assert cli("diff", source, tmp_path / "small", "--weights-only").status == 0


@pytest.mark.parametrize("file", ["optimizer/sum/c.0.0", "optimizer/sum/zarr.json", "optimizer/zarr.json"])
def test_weights_are_salvaged_where_only_optimizer_state_is_damaged(cli, source, tmp_path, file):
    flip_bit(source / "tables/t" / file, 9)
    status, _, err = cli("archive", source, tmp_path / "archive")
    assert status == 1 and f"tables/t/{file}" in err and list(tmp_path.iterdir()) == [source]
    assert cli("archive", source, tmp_path / "archive", "--weights-only").status == 0
    assert cli("diff", source, tmp_path / "archive", "--weights-only").status == 0
    flip_bit(source / "tables/t/weight/c.0.0", 9)
    status, _, err = cli("archive", source, tmp_path / "other", "--weights-only")
    assert status == 1 and "tables/t/weight/c.0.0" in err and not (tmp_path / "other").exists()


def test_weights_are_salvaged_where_only_the_jobs_state_is_damaged(cli, path, tmp_path):
    next(job_state.valid_contents()).write(path)
    flip_bit(path / "state/n-0/value/c.0.0", 0)
    assert embzarr.archive(path, tmp_path / "a", weights_only=True).ok
    flip_bit(path / "state/zarr.json", 9)
    for command in ["archive", "--weights-only"], ["quantize", "--bits", 8]:
        status, _, err = cli(*command, path, tmp_path / "b")
        assert status == 1 and "state/zarr.json" in err and "archive with discard_state=True" in err
    assert cli("archive", path, tmp_path / "b", "--discard-state").status == 0
    assert embzarr.diff(path, tmp_path / "b", table="user", weights_only=True).same
    assert embzarr.open(tmp_path / "b").tables["user"].optimizer is None


def test_copies_of_the_weights_keep_the_models_state_and_nothing_for_training(path, tmp_path):
    names = [":model", ":state_dict", ":optimizers", ":replicas", ":shards", "ema"]
    state = JobState(values={name: {"held": Tagged("$tensor", {"key": f"state:{name}"})} for name in names})
    with Builder(path, root.RunRecord.checked(None, None), state=state) as builder:
        add(builder, "t", np.ones((2, 4), np.float32), has_extended_state=True)
        for name in names:
            entry = StateEntry(key=f"state:{name}", shape=(2,), dtype="int64")
            builder.write(entry, {"value": InMemory(np.array([1, len(name)]), "int64")})
    embzarr.archive(path, tmp_path / "whole")
    embzarr.archive(path, tmp_path / "weights", weights_only=True)
    embzarr.quantize(path, tmp_path / "small", bits=8)
    embzarr.archive(path, tmp_path / "bare", discard_state=True)
    for copy, kept in {"whole": names, "weights": names[:2], "small": names[:2], "bare": []}.items():
        found = embzarr.open(tmp_path / copy).state
        assert {name: found[name]["held"][1] for name in found} == {name: len(name) for name in kept}
        files = contents(tmp_path / copy, "zarr.json")
        assert any(b"extended_state" in data for data in files.values()) == (copy == "whole")
        assert embzarr.verify(tmp_path / copy).ok


def test_a_compressor_that_changes_values_is_caught(cli, source, tmp_path):
    compress = codecs.compress
    with mock.patch.object(codecs, "compress", lambda codec, chunk: compress(codec, bytes(len(chunk)))):
        status, _, err = cli("archive", source, tmp_path / "archive")
    assert status == 1 and "does not read back" in err
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("command", [["archive"], ["quantize", "--bits", "8"]])
def test_refusals(cli, source, tmp_path, command):
    assert "must lie outside" in cli(*command, source, source / "inside").err
    embzarr.write(tmp_path / "taken", {})
    assert "already exists" in cli(*command, source, tmp_path / "taken").err


@pytest.mark.parametrize("command", [["archive"], ["quantize", "--bits", "8"]])
@pytest.mark.parametrize(("known", "status"), [(4, 3), (5, 0), (6, 0), (10, 0)])
def test_only_a_newer_minor_version_is_refused(cli, source, tmp_path, monkeypatch, command, known, status):
    for node in ("run", ""):
        edit_manifest(source, node, lambda d: manifest(d).update(version="1.5"))
    monkeypatch.setattr(root, "MINOR", known)
    result = cli(*command, source, tmp_path / "copy")
    assert result.status == status
    assert ("rewrite-minor" in result.err) == bool(status)
    assert embzarr.verify(tmp_path / "copy").ok == (not status)


def test_quantize_refuses_a_checkpoint_with_no_table(cli, path, tmp_path):
    with embzarr.Writer(path) as writer:
        writer.add_dense("user.weight", np.ones((4, 2), np.float32))
    status, _, err = cli("quantize", path, tmp_path / "copy", "--bits", 8)
    assert status == 2 and "has no table to quantize" in err and list(tmp_path.iterdir()) == [path]


def test_quantize_refuses_a_row_that_is_too_wide_to_hold(path, tmp_path):
    embzarr.write(path, {"t": np.zeros((1, 2**22 + 1), np.float16)})
    with pytest.raises(embzarr.UsageError, match="for quantizing, a row may have 4,194,304 values at most"):
        embzarr.quantize(path, tmp_path / "copy", bits=8)


def test_every_writer_takes_none_for_no_compression(path, tmp_path):
    tables = {"t": np.ones((300, 8), np.float32)}
    embzarr.write(path, tables)
    embzarr.write(tmp_path / "written", tables, compression="none")
    embzarr.archive(path, tmp_path / "archived", compression="none")
    assert (
        contents(path, "c.*")
        == contents(tmp_path / "written", "c.*")
        == contents(tmp_path / "archived", "c.*")
    )


@pytest.mark.parametrize("compression", ["zstd", "none"])
@pytest.mark.parametrize("place", [0, 100, -30, -1])
def test_a_copy_that_the_disk_damages_is_not_committed(cli, source, tmp_path, compression, place):
    def write_badly(draft, plan, file, *rest, write=tasks.write_file):
        record = write(draft, plan, file, *rest)
        if plan.path.endswith("weight"):
            flip_bit(next(tmp_path.glob(".*draft")) / plan.file_path(file), place % record.size)
        return record

    with mock.patch.object(tasks, "write_file", write_badly):
        status, _, err = cli("archive", source, tmp_path / "archive", "--compression", compression)
    assert status == 1 and "tables/t/weight/c.0.0" in err and list(tmp_path.iterdir()) == [source]


def test_a_manifest_other_than_the_one_read_back_with_is_checked_in_full(cli, source, tmp_path):
    def misreport(manifest, to_bytes=ArrayManifest.to_bytes):
        return to_bytes(replace(manifest, files=[file._replace(sha256="0" * 64) for file in manifest.files]))

    with mock.patch.object(ArrayManifest, "to_bytes", misreport):
        status, _, err = cli("archive", source, tmp_path / "archive")
    assert status == 1 and "file-sha256" in err and list(tmp_path.iterdir()) == [source]


def test_an_archive_depends_on_its_own_chunk_size_alone(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**15)
    random = np.random.default_rng(0)
    tables = {f"t{rows}": random.random((rows, 10), np.float32) for rows in (2003, 0, 1, 700, 30)}
    embzarr.write(tmp_path / "usual", tables)
    embzarr.write(tmp_path / "fine", tables, chunk_bytes=1024)
    with embzarr.Writer(tmp_path / "streamed", chunk_bytes=1024) as writer:
        for key, values in tables.items():
            writer.stream_table(key, values.shape).append(values)
    assert cli("archive", tmp_path / "fine", tmp_path / "a", "--compression", "none").status == 0
    assert (
        cli("archive", tmp_path / "usual", tmp_path / "b", "--compression=none", "--chunk-bytes=1024").status
        == 0
    )
    files = {name: contents(tmp_path / name, "c.*") for name in ("usual", "fine", "streamed", "a", "b")}
    assert files["usual"] == files["a"] != files["fine"] == files["streamed"] == files["b"]
    array = json.loads((tmp_path / "b/tables/t2003/weight/zarr.json").read_text())
    assert array["codecs"][0]["configuration"]["chunk_shape"] == [25, 10]
    assert embzarr.diff(tmp_path / "a", tmp_path / "b").same and embzarr.verify(tmp_path / "b").ok
    assert list(embzarr.open(tmp_path / "b").tables) == list(tables)


@pytest.mark.parametrize("size", [0, 1023, 2**16 + 1, 4096.0, "4096", True])
def test_a_wrong_chunk_size_is_refused(path, size):
    with pytest.raises(embzarr.UsageError, match="from 1,024 to 65,536"):
        embzarr.write(path, {}, chunk_bytes=size)


def test_json(cli, source, tmp_path):
    printed = json.loads(cli("archive", source, tmp_path / "a", "--json").out)
    report = embzarr.verify(tmp_path / "a")
    assert printed == {"ok": True, "path": str(tmp_path / "a"), "files": 3, "bytes": report.bytes}
    printed = json.loads(cli("quantize", source, tmp_path / "q", "--bits", 4, "--json").out)
    before, after = (embzarr.open(each).tables["t"].weight[:] for each in (source, tmp_path / "q"))
    table = {
        "key": "t",
        "bytes_before": 128_000,
        "bytes_after": 18_000,
        "max_error": abs(after - before).max(),
    }
    table["relative_error"] = pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before), rel=1e-4)
    assert printed == {"ok": True, "path": str(tmp_path / "q"), "tables": [table], "notes": []}


def test_slabs_are_quantized_in_order_and_the_first_bad_row_is_named(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((3000, 8), np.float32)
    embzarr.write(tmp_path / "good", {"t": values}, chunk_bytes=1024)
    whole = embzarr.quantize(tmp_path / "good", tmp_path / "whole", bits=4)
    monkeypatch.setattr("embzarr.rewriting.quantize._SLAB_VALUES", 100)
    in_slabs = embzarr.quantize(tmp_path / "good", tmp_path / "slabs", bits=4)
    assert contents(tmp_path / "whole", "c.*") == contents(tmp_path / "slabs", "c.*")
    assert in_slabs.tables[0].relative_error == pytest.approx(whole.tables[0].relative_error, rel=1e-5)
    values[[1500, 1540], 3] = np.nan
    embzarr.write(tmp_path / "bad", {"t": values}, chunk_bytes=1024)
    with pytest.raises(embzarr.UnsupportedError) as raised:
        embzarr.quantize(tmp_path / "bad", tmp_path / "never", bits=4)
    assert raised.value.rows == (1500, 1501) and not (tmp_path / "never").exists()


@pytest.mark.parametrize("bits", [8, 2])
@pytest.mark.parametrize("shape", [(40_001, 1), (20_011, 3), (5003, 24), (301, 700), (37, 5000)])
def test_a_table_of_many_files_is_quantized_as_a_whole_one_is(tmp_path, monkeypatch, shape, bits):
    monkeypatch.setattr("embzarr.format.grid.CHUNK_BYTES", 2**10)
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**13)
    monkeypatch.setattr("embzarr.format.grid._WIDEST_CHUNK_BYTES", 2**10)  # files side by side, too
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    embzarr.write(tmp_path / "a", {"t": values})
    (loss,) = embzarr.quantize(tmp_path / "a", tmp_path / "b", bits=bits).tables
    expected = quantized.dequantize(*quantized.quantize(values, bits), bits, shape[1])
    np.testing.assert_array_equal(embzarr.open(tmp_path / "b").tables["t"].weight, expected)
    assert loss.max_error == abs(expected - values).max() and embzarr.verify(tmp_path / "b").files > 3
    assert loss.relative_error == pytest.approx(
        np.linalg.norm(expected - values) / np.linalg.norm(values), 1e-4
    )


def test_an_archive_reads_its_source_once_and_its_copy_once(path, tmp_path):
    embzarr.write(path, {"t": (values := np.ones((5003, 24), np.float32))})
    with bytes_read() as read:
        embzarr.archive(path, tmp_path / "c", compression=None)
    assert read.total == pytest.approx(2 * values.nbytes, 0.05)
