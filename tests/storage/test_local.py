"""The commit protocol on a file system."""

import errno
import multiprocessing
import os
import signal
from unittest import mock

import numpy as np
import pytest
import zarr

import embzarr
from embzarr import InvalidCheckpointError, StorageError
from embzarr.storage import file_systems, syscalls

TABLES = {"t": np.ones((5, 4), np.float32)}


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_nothing_is_ever_overwritten(tmp_path):
    embzarr.write(tmp_path / "checkpoint", TABLES, step=1)
    zarr.open_group(tmp_path / "bare root")
    (tmp_path / "file").write_text("mine")
    for name in (before := names(tmp_path)):
        with pytest.raises(StorageError, match="already exists"):
            embzarr.write(tmp_path / name, TABLES, step=2)
    assert names(tmp_path) == before
    assert embzarr.open(tmp_path / "checkpoint").step == 1


def test_destinations_that_work(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("elsewhere")
    for name in ("empty", "link", "a/b/c/", "n" * 255):
        embzarr.write(f"{tmp_path}/{name}", TABLES)
        assert embzarr.verify(tmp_path / name).ok


def test_of_two_saves_to_one_path_the_first_to_commit_wins(path):
    with pytest.raises(StorageError, match="already exists"), embzarr.Writer(path, step=1) as slow:
        slow.add_table("t", TABLES["t"])
        embzarr.write(path, TABLES, step=2)
    assert embzarr.open(path).step == 2 and embzarr.verify(path).ok
    assert names(path.parent) == [path.name]


def die_before_the_rename(path):
    with embzarr.Writer(path):
        os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_complete_draft_does_not_open_and_only_its_own_retry_removes_it(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=die_before_the_rename, args=[tmp_path / "a.b"])
    child.start()
    child.join()
    (draft,) = tmp_path.iterdir()
    assert (draft / "zarr.json").exists()
    with pytest.raises(InvalidCheckpointError, match="unfinished save"):
        embzarr.open(draft)
    embzarr.write(tmp_path / "a", TABLES)
    assert draft.exists()
    embzarr.write(tmp_path / "a.b", TABLES)
    assert names(tmp_path) == ["a", "a.b"]


def test_everything_is_synced_before_the_rename_and_the_parent_after(path):
    events, fsync, rename = [], os.fsync, os.rename
    with (
        mock.patch("os.fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd))),
        mock.patch("os.rename", lambda *paths: (events.append("rename"), rename(*paths))),
    ):
        embzarr.write(path, TABLES | {"large": np.ones((2**14, 128), np.float32)})
    commit = len(events) - 1 - events[::-1].index("rename")
    assert set(events[:commit]) - {"rename"} == {entry.stat().st_ino for entry in [path, *path.rglob("*")]}
    assert events[commit + 1 :] == [path.parent.stat().st_ino]


def test_short_reads_and_writes_are_continued(path):
    values, writev, preadv = np.arange(40_000, dtype=np.float32).reshape(-1, 8), os.writev, os.preadv
    with (
        mock.patch.object(syscalls.os, "writev", lambda fd, parts: writev(fd, [parts[0][:5000]])),
        mock.patch.object(syscalls.os, "preadv", lambda fd, parts, at: preadv(fd, [parts[0][:5000]], at)),
    ):
        embzarr.write(path, {"t": values})
        np.testing.assert_array_equal(embzarr.open(path).tables["t"].weight, values)


@pytest.mark.parametrize(
    ("mount", "url"), [("bucket {} fuse.gcsfuse", "gs://"), ("mountpoint-s3 {} fuse", "s3://")]
)
def test_a_mounted_bucket_is_refused_with_the_url_to_use(tmp_path, monkeypatch, mount, url):
    (tmp_path / "mounts").write_text("/dev/a / ext4\n" + mount.format(rf"{tmp_path}/my\040bucket"))
    monkeypatch.setattr(file_systems, "MOUNT_TABLE", tmp_path / "mounts")
    with pytest.raises(embzarr.UnsupportedError, match=url):
        embzarr.write(tmp_path / "my bucket/run/step-1", TABLES)
    embzarr.write(tmp_path / "my bucket 2", TABLES)
    assert names(tmp_path) == ["mounts", "my bucket 2"]


def test_a_folder_that_cannot_be_renamed_is_refused_before_any_data(path):
    with (
        mock.patch("os.rename", side_effect=OSError(errno.ENOSYS, "Function not implemented")),
        pytest.raises(embzarr.UnsupportedError, match="cannot rename a folder"),
    ):
        embzarr.Writer(path).__enter__()
    assert names(path.parent) == []


def test_many_small_files_are_synced_together_and_an_error_stops_the_commit(tmp_path):
    if not file_systems.can_sync_whole(str(tmp_path)):
        pytest.skip("this file system is synced file by file")
    tables = {f"t{i}": TABLES["t"] for i in range(100)}
    with (
        mock.patch.object(syscalls, "sync_file_system", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(StorageError, match="Input/output error"),
    ):
        embzarr.write(tmp_path / "c", tables)
    assert names(tmp_path) == []
    embzarr.write(tmp_path / "c", tables)
    assert embzarr.verify(tmp_path / "c").ok


def test_a_file_url_is_its_path(tmp_path):
    embzarr.write((tmp_path / "a b").as_uri(), TABLES, step=3)
    assert embzarr.open(tmp_path / "a b").step == 3
