"""Disks that are really full, and folders that are really read-only."""

import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import embzarr
from embzarr import StorageError
from tests.faults.jobs import assert_holds, save_next
from tests.support.ranks import Ranks, run


@pytest.fixture
def small_disk(tmp_path):
    """Room for one checkpoint, and not for two."""
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fail_to_save(folder, message):
    for background in (False, True):
        with pytest.raises(StorageError, match=message):
            save_next(folder, 2, background=background)


def assert_only(folder, step):
    assert os.listdir(folder) == [f"step-{step}"]
    assert_holds(folder / f"step-{step}", step)


@pytest.mark.parametrize(("fault", "message"), [("size=8m", "No space left"), ("ro", "Read-only")])
def test_a_full_or_read_only_disk(small_disk, fault, message):
    run(2, save_next, small_disk, 1)
    subprocess.run(["mount", "-o", f"remount,{fault}", small_disk], check=True)
    run(2, fail_to_save, small_disk, message)
    assert_only(small_disk, 1)
    subprocess.run(["mount", "-o", "remount,rw,size=16m", small_disk], check=True)
    run(2, save_next, small_disk, 2)
    assert_only(small_disk, 2)


def test_a_limit_on_the_size_of_files(tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        fail_to_save(tmp_path, "File too large")

    run(2, save_next, tmp_path, 1)
    with Ranks(2) as ranks:
        assert ranks.run(limited) == [None, None]
    assert_only(tmp_path, 1)
    run(2, save_next, tmp_path, 2)
    assert_only(tmp_path, 2)


@pytest.fixture
def folder():
    """Unlike pytest's folders, any user can read it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_a_folder_without_write_permission(folder):
    def job():
        save_next(folder, 1)
        dist.barrier()
        if (user := os.geteuid()) == 0:
            os.seteuid(65534)  # root ignores permission bits
        elif dist.get_rank() == 0:
            folder.chmod(0o555)
        fail_to_save(folder, "Permission denied")
        os.seteuid(user)

    with Ranks(2) as ranks:
        assert ranks.run(job) == [None, None]
    folder.chmod(0o700)
    assert_only(folder, 1)
    run(2, save_next, folder, 2)
    assert_only(folder, 2)


def test_a_dead_draft_is_cleared_before_writing_and_a_live_one_is_named(small_disk):
    def fill(folder):
        folder.mkdir()
        (folder / "data").write_bytes(bytes(5 * 2**20))

    values = {"t": np.ones((2**20, 1), np.float32)}
    fill(small_disk / f".c.{'0' * 32}.embzarr-draft")
    embzarr.write(small_disk / "c", values)
    shutil.rmtree(small_disk / "c")
    with embzarr.Writer(small_disk / "c"):
        (draft,) = small_disk.iterdir()
        fill(draft / "tables")
        with pytest.raises(StorageError, match=rf"No space left.*{draft.name} \(5\.0 MiB\).*embzarr clean"):
            embzarr.write(small_disk / "c", values)
