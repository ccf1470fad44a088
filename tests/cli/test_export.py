import errno
import os
import struct
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import embzarr
from tests.support.damage import flip_bit
from tests.support.tables import SLOT_VALUES, write_quantized, write_slots

VALUES = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
each_format = pytest.mark.parametrize("suffix", [".npy", ".parquet", ".safetensors"])


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("embzarr.checkpoint.batches.BATCH_BYTES", 2000)
    monkeypatch.setattr("embzarr.analysis.export.ROW_GROUP_BYTES", 5000)


@pytest.fixture
def saved(path):
    state = {"sum": VALUES[:, 0] ** 2, "id": -VALUES}
    with embzarr.Writer(path) as writer:
        writer.add_table("t", VALUES, optimizer=embzarr.OptimizerState("rowwise_adagrad", state))
    return path


@pytest.fixture
def export(cli, path, tmp_path):
    """Runs the command, and reads the file with the format's own library."""

    def run(suffix, *arguments):
        out = tmp_path / f"out{suffix}"
        status, _, err = cli("export", path, "t", out, *arguments)
        assert (status, err) == (0, "")
        if suffix == ".npy":
            return {None: np.load(out)}
        if suffix == ".safetensors":
            return safetensors.numpy.load_file(out)
        table = pyarrow.parquet.read_table(out)
        ids, lists = (column.combine_chunks() for column in table.columns)
        values = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(ids), lists.type.list_size)
        return dict(zip(table.column_names, [ids.to_numpy(), values], strict=True))

    return run


def values_in(arrays, name="weight"):
    return arrays[None if None in arrays else name]


@each_format
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "uint64", "bool"])
def test_every_bit_of_a_table_arrives(export, path, suffix, dtype):
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    values = np.frombuffer(np.random.default_rng(2).bytes(301 * 7 * kind.itemsize), kind).reshape(301, 7)
    values = VALUES > 0 if dtype == "bool" else values
    embzarr.write(path, {"t": values})
    if dtype == "bfloat16" and suffix != ".safetensors":
        values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    arrays = export(suffix)
    found = values_in(arrays)
    assert (found.dtype, found.shape, found.tobytes()) == (values.dtype, values.shape, values.tobytes())
    assert ("id" in arrays) == (suffix == ".parquet")


@each_format
def test_chosen_rows_and_slots(export, saved, suffix):
    ids = [999, 5, 5, *range(100, 700), 0]
    arrays = export(suffix, 999, 5, 5, "100:700", 0)
    assert_array_equal(values_in(arrays), VALUES[ids], strict=True)
    assert suffix == ".npy" or arrays["id"].tolist() == ids
    assert_array_equal(values_in(export(suffix, "--slot", "sum"), "sum"), VALUES[:, :1] ** 2, strict=True)
    assert_array_equal(values_in(export(suffix, "--slot", "id", 3), "optimizer/id"), -VALUES[[3]])


@each_format
def test_quantized_tables(export, path, suffix):
    values = write_quantized(path, 4, rows=200)
    assert_array_equal(values_in(export(suffix)), values, strict=True)


@each_format
def test_a_table_with_no_rows(export, path, suffix):
    embzarr.write(path, {"t": VALUES[:0]})
    assert_array_equal(values_in(export(suffix)), VALUES[:0], strict=True)


@each_format
def test_tables_of_slots(cli, export, path, tmp_path, suffix):
    write_slots(path)
    assert cli("export", path, "t", tmp_path / f"a{suffix}").status == 2
    assert_array_equal(values_in(export(suffix, "--id-kind", "raw", 0, -7)), SLOT_VALUES[[6, 0]])
    by_row = export(suffix, "--id-kind", "row")
    assert_array_equal(values_in(by_row), SLOT_VALUES)
    assert "id" not in by_row
    if suffix == ".npy":
        assert "no place for" in cli("export", path, "t", tmp_path / "a.npy", "--id-kind", "raw").err
    else:
        in_use = export(suffix, "--id-kind", "raw")
        assert in_use["id"].tolist() == [-7, -(2**63), 1, 2**53 + 1, 0]
        assert_array_equal(in_use["weight"], SLOT_VALUES[[0, 1, 2, 4, 6]])


@each_format
@pytest.mark.parametrize("failure", ["damage", "full disk", "interrupt"])
def test_a_failure_leaves_the_folder_as_it_was(cli, saved, tmp_path, monkeypatch, suffix, failure):
    def fail(_):
        raise KeyboardInterrupt if failure == "interrupt" else OSError(errno.ENOSPC, "No space left")

    if failure == "damage":
        flip_bit(saved / "tables/t/weight/c.0.0", 20_000)
    else:
        monkeypatch.setattr(os, "fsync", fail)
    old = tmp_path / f"old{suffix}"
    old.write_text("precious")
    for out in old, tmp_path / f"new{suffix}":
        assert cli("export", saved, "t", out).status == (130 if failure == "interrupt" else 1)
    assert set(tmp_path.iterdir()) == {saved, old} and old.read_text() == "precious"


def test_a_replaced_file_keeps_its_links_and_its_mode(cli, saved, tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    assert cli("export", saved, "t", tmp_path / "link.npy").status == 0
    assert_array_equal(np.load(tmp_path / "real.npy"), VALUES)
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


@pytest.fixture(params=["export {} t {}", "stats {} --html {}"])
def replace(request, cli, saved, tmp_path):
    """Replaces the file `out.npy`, which only its owner and its group can read."""

    def run():
        assert cli(*request.param.format(saved, run.file).split()).status == 0
        assert run.file.stat().st_size
        return run.file.stat()

    run.file, umask = tmp_path / "out.npy", os.umask(0)
    run.file.touch(0o640)
    yield run
    os.umask(umask)


def test_the_unfinished_file_is_private_from_the_start(replace, monkeypatch):
    modes, real_mkdir = [], os.mkdir

    def mkdir(folder, *arguments):
        real_mkdir(folder, *arguments)
        modes.append(os.stat(folder).st_mode & 0o777)

    def sync_file(file):
        modes.append(os.stat(os.path.dirname(file)).st_mode & 0o777)

    monkeypatch.setattr(os, "mkdir", mkdir)
    monkeypatch.setattr("embzarr.storage.syscalls.sync_file", sync_file)
    assert replace().st_mode & 0o777 == 0o640
    replace.file.unlink()
    assert replace().st_mode & 0o777 == 0o666 and modes == [0o700] * 4


@pytest.mark.parametrize(
    "command", ["export {} t {}", "stats {} --html {}", "convert {} {} --to safetensors"]
)
def test_missing_parents_are_made(command, cli, saved, tmp_path):
    out = tmp_path / "new/parents/a.safetensors"
    assert cli(*command.format(saved, out).split()).status == 0
    assert list(out.parent.iterdir()) == [out] and out.stat().st_size


def test_no_other_group_can_read_a_replaced_file(replace, monkeypatch):
    groups = [4321] if os.geteuid() == 0 else [each for each in os.getgroups() if each != os.getegid()]
    if not groups:
        pytest.skip("needs a second group")
    os.chown(replace.file, -1, groups[0])
    found = replace()
    assert (found.st_gid, found.st_mode & 0o777) == (groups[0], 0o640)
    monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    assert replace().st_mode & 0o777 == 0o600


def test_a_replaced_file_keeps_its_acl_and_gains_none_from_its_folder(replace, tmp_path):
    def acl(reader):
        """For the owner, one user, the group, the mask and all others."""
        entries = [(1, 6, -1), (2, 4, reader), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)

    try:
        os.setxattr(tmp_path, "system.posix_acl_default", acl(1234))
    except (AttributeError, OSError):
        pytest.skip("needs POSIX ACLs")
    replace()
    assert "system.posix_acl_access" not in os.listxattr(replace.file)
    os.setxattr(replace.file, "system.posix_acl_access", acl(4321))
    replace()
    assert os.getxattr(replace.file, "system.posix_acl_access") == acl(4321)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.csv"], "end it in one of .npy, .parquet, .safetensors"),
        (["s3:/bucket/a.npy"], "has lost a slash"),
        (["folder.npy"], "not a plain file"),
        (["step-1/a.npy"], "inside the checkpoint"),
        (["s3://bucket/a.npy"], "a local file"),
        (["a.npy", "--ids-file", os.devnull], "holds no ids"),
        (["a.npy", 1000], "id 1000 is out of range"),
    ],
)
def test_mistakes(cli, saved, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.npy").mkdir()
    before = set(tmp_path.rglob("*"))
    status, _, err = cli("export", saved, "t", *arguments)
    assert status == 2 and message in err and set(tmp_path.rglob("*")) == before


def test_parquet_without_pyarrow_says_what_to_install(cli, saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    status, _, err = cli("export", saved, "t", tmp_path / "a.parquet")
    assert status == 3 and "pip install 'embzarr[parquet]'" in err
    assert list(tmp_path.iterdir()) == [saved]


def test_progress_shows_on_a_terminal(cli, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "exporting" in cli("export", saved, "t", tmp_path / "a.npy").err
