import subprocess
from unittest import mock

import numpy as np
import pytest

import embzarr
from embzarr.array import codecs
from embzarr.conformance.cases import job_state
from embzarr.format import root
from tests.support.damage import edit_manifest, flip_bit, manifest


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


def test_weights_are_salvaged_where_only_the_jobs_state_is_damaged(path, tmp_path):
    next(job_state.valid_contents()).write(path)
    flip_bit(path / "state/n-0/value/c.0.0", 0)
    assert embzarr.archive(path, tmp_path / "a", weights_only=True).ok
    flip_bit(path / "state/zarr.json", 9)
    with pytest.warns(embzarr.CheckpointWarning, match="the job's state is damaged"):
        assert embzarr.archive(path, tmp_path / "b", weights_only=True).ok
    assert embzarr.diff(path, tmp_path / "b", table="user", weights_only=True).same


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


def test_quantize_says_when_there_is_no_table(cli, source, tmp_path):
    with embzarr.Writer(tmp_path / "dense") as writer:
        writer.add_dense("user.weight", np.ones((4, 2), np.float32))
    status, _, err = cli("quantize", tmp_path / "dense", tmp_path / "copy", "--bits", 8)
    assert status == 0 and "it has no table" in err and "embzarr.torch saves it as a table" in err
    assert cli("diff", tmp_path / "dense", tmp_path / "copy").status == 0
    assert cli("quantize", source, tmp_path / "small", "--bits", 8).err == ""
