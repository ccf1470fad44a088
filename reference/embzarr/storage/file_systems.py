"""What a local file system allows: its kind, its cached lookups, renaming, and permissions."""

import errno
import os
import platform
import re
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from embzarr.errors import UnsupportedError

MOUNT_TABLE = "/proc/self/mounts"
_NETWORKED = ("nfs", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "cifs", "smb", "fuse", "9p", "virtiofs")
_CACHED_MISS_SECONDS = 70
"""Past NFS's default `acdirmax` of 60."""
_GRACE_SECONDS = 2
_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


class Mount(NamedTuple):
    point: str
    source: str
    kind: str


def mount_of(path: str) -> Mount:
    deepest = Mount("", "", "")
    with suppress(OSError), open(MOUNT_TABLE, errors="surrogateescape") as table:
        for source, escaped, kind, *_ in map(str.split, table):
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped).rstrip("/") + "/"
            if f"{path}/".startswith(point) and len(point) >= len(deepest.point):
                deepest = Mount(point, source, kind)
    return deepest


def is_networked(path: str) -> bool:
    return mount_of(path).kind.startswith(_NETWORKED)


def refresh(path: str) -> None:
    """NFS trusts a failed lookup until the folder above it is opened again, or for up to a minute."""
    if not os.path.exists(path):
        for folder in reversed(Path(path).absolute().parents):
            with suppress(OSError), os.scandir(folder) as entries:
                next(entries, None)


def appears(path: str, exists: Callable[[str], bool]) -> bool:
    """Whether something that another host has made shows here, once any cached miss has run out."""
    start = time.monotonic()
    while not exists(path):
        waited = time.monotonic() - start
        if waited > (_CACHED_MISS_SECONDS if is_networked(path) else _GRACE_SECONDS):
            return False
        time.sleep(min(1, waited / 4))
        refresh(path)
    return True


def can_sync_whole(path: str) -> bool:
    """Whether syncfs makes every file durable here, and reports write errors, as it does from Linux 5.8."""
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return release >= (5, 8) and mount_of(path).kind in ("ext4", "xfs", "btrfs")


_URL_OF_DRIVER = {
    "s3fs": "s3://",
    "mountpoint-s3": "s3://",
    "goofys": "s3://",
    "geesefs": "s3://",
    "gcsfuse": "gs://",
    "blobfuse": "az://",
    "blobfuse2": "az://",
    "rclone": "s3://, gs:// or az://",
}


def refuse_mounted_bucket(path: str) -> None:
    """These drivers rename a folder by copying file after file, so the root could appear first."""
    deepest, source, kind = mount_of(path)
    driver = source if kind == "fuse" else kind.removeprefix("fuse.")
    if driver in _URL_OF_DRIVER:
        raise UnsupportedError(
            f"{deepest} is a bucket mounted by {driver}, which cannot rename a folder in one step; "
            f"save to its {_URL_OF_DRIVER[driver]} URL"
        )


def rename_new_folder(trial: str, path: str) -> None:
    """Shows, before anything is written, whether a commit can work here."""
    try:
        os.rename(trial, path)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM, errno.EINVAL):
            raise
        raise UnsupportedError(
            f"{os.path.dirname(path)} cannot rename a folder ({error.strerror}), as a commit must; "
            "if it is a mounted bucket, save to its s3://, gs:// or az:// URL"
        ) from error


def make_folder_like(folder: str, replaced: str) -> None:
    """With the permissions of `replaced`, and at no moment more open. Without it, the umask decides."""
    os.mkdir(folder, 0o700 if os.path.isdir(replaced) else 0o777)
    copy_access(replaced, folder)


def copy_access(replaced: str, new: str) -> None:
    """Give `new` the mode, group, ACLs and owner of `replaced`, as far as this user can set them here."""
    if (
        sys.platform == "win32"
        or not os.path.exists(replaced)
        or os.path.isdir(replaced) != os.path.isdir(new)
    ):
        return
    wanted = os.stat(replaced)
    mode = (stat.S_IMODE(wanted.st_mode) | stat.S_IRWXU) if os.path.isdir(new) else wanted.st_mode & 0o777
    with suppress(OSError):
        os.chown(new, -1, wanted.st_gid)
    if os.stat(new).st_gid != wanted.st_gid:
        # Neither group may gain by the change, so both get only what the group and all others had.
        common = mode & (mode >> 3) & stat.S_IRWXO
        mode = (mode & stat.S_IRWXU) | (common << 3) | common
    if sys.platform == "linux":
        for name in _ACLS:
            with suppress(OSError):
                os.removexattr(new, name)  # what it inherited from its parent
            with suppress(OSError):
                os.setxattr(new, name, os.getxattr(replaced, name))
    with suppress(OSError):
        os.chmod(new, mode)
    with suppress(OSError):  # only root can, whose save would otherwise lock the owner out
        os.chown(new, wanted.st_uid, -1)
