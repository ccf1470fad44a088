"""A folder that a checkpoint replaces keeps its permissions, from the first byte on."""

import errno
import os
import stat
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import embzarr
from embzarr.storage import syscalls

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's permissions")

TABLES = {"t": np.ones((5, 8), np.float32)}
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


def save(path):
    torch = pytest.importorskip("torch")
    from embzarr.torch import save

    save(path, torch.nn.Embedding(5, 8))


WRITES = {
    "write": lambda path: embzarr.write(path, TABLES),
    "save": save,
    "archive": lambda path: embzarr.archive("source", path),
    "quantize": lambda path: embzarr.quantize("source", path, bits=8),
    "import": lambda path: embzarr.import_checkpoint("words.txt", path),
    "convert": lambda path: embzarr.convert("source", path, to="safetensors"),
}


@pytest.fixture(params=WRITES)
def write(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    embzarr.write("source", TABLES)
    Path("words.txt").write_text("the 0.5 0.25\n")
    os.makedirs("parent/new")
    yield lambda: WRITES[request.param]("parent/new")
    os.umask(umask)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("mode", [0o700, 0o2750, 0o775])
def test_the_mode_is_kept_while_the_files_are_written_and_after(write, mode, monkeypatch):
    os.chmod("parent/new", mode)
    seen, sync_file = set(), syscalls.sync_file

    def looking(path):
        seen.update(map(mode_of, Path("parent").glob(".*")))
        sync_file(path)

    monkeypatch.setattr(syscalls, "sync_file", looking)
    write()
    assert seen == {mode} == {mode_of("parent/new")}
    assert os.listdir("parent") == ["new"] and os.listdir("parent/new")


def test_a_new_folder_follows_the_umask(write):
    os.rmdir("parent/new")
    write()
    assert mode_of("parent/new") == 0o755


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can give a folder away")
@pytest.mark.parametrize("may_chown", [True, False])
def test_the_group_and_owner_are_kept_or_the_new_group_gains_nothing(write, may_chown, monkeypatch):
    os.chown("parent/new", 4321, 1234)
    os.chmod("parent/new", 0o2770)

    def refuse(*_):
        raise PermissionError

    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    write()
    if may_chown:
        assert (os.stat("parent/new").st_uid, mode_of("parent/new")) == (4321, 0o2770)
        assert {each.stat().st_gid for each in Path("parent").rglob("*")} == {1234}
    else:
        assert mode_of("parent/new") == 0o700


def set_acl(folder, name, user):
    """Lets one more user in. The entries are the owner, that user, the group, the mask and all others."""
    entries = [(1, 7, -1), (2, 5, user), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    try:
        os.setxattr(folder, name, b"\2\0\0\0" + b"".join(struct.pack("<HHi", *each) for each in entries))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip("the file system has no ACLs")


@pytest.mark.parametrize("names", [[], [ACCESS, DEFAULT]])
def test_its_own_acls_are_kept_and_its_parents_are_not_taken_on(write, names):
    def acls():
        return {name: os.getxattr("parent/new", name) for name in os.listxattr("parent/new") if "acl" in name}

    set_acl("parent", DEFAULT, 1111)
    for name in names:
        set_acl("parent/new", name, 2222)
    before = acls()
    write()
    assert acls() == before and len(before) == len(names)
