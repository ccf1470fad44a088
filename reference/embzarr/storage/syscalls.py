"""Scattered reads, gathered writes and syncing, with fallbacks for systems that lack the calls."""

import ctypes
import errno
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import repeat
from typing import Any

from embzarr.storage.base import Buffer

VECTORED = hasattr(os, "preadv") and hasattr(os, "writev")
BINARY = getattr(os, "O_BINARY", 0)
_IOV_MAX = 1024
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)
_SYNC_FILE_RANGE_WRITE = 2
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def read(fd: int, offset: int, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if VECTORED:
            more = os.pread(fd, length - len(data), offset + len(data))
        else:
            os.lseek(fd, offset + len(data), os.SEEK_SET)
            more = os.read(fd, length - len(data))
        if not more:
            raise EOFError
        data += more
    return data


def read_each(fd: int, offsets: list[int], buffers: list[memoryview]) -> None:
    """Cached bytes are read at once. If any are not cached, all are requested together, then read."""
    if len(offsets) > 2 and VECTORED and _NO_WAIT:
        with suppress(OSError):
            counts = map(os.preadv, repeat(fd), zip(buffers, strict=True), offsets, repeat(_NO_WAIT))
            if sum(counts) == sum(map(len, buffers)):
                return
        for offset, buffer in zip(offsets, buffers, strict=True):
            os.posix_fadvise(fd, offset, len(buffer), os.POSIX_FADV_WILLNEED)
    for offset, buffer in zip(offsets, buffers, strict=True):
        read_into(fd, offset, buffer)


def read_into(fd: int, offset: int, buffer: memoryview) -> None:
    if not VECTORED:
        buffer[:] = read(fd, offset, len(buffer))
        return
    while buffer:
        if not (count := os.preadv(fd, [buffer], offset)):
            raise EOFError
        offset, buffer = offset + count, buffer[count:]


def read_further_ahead(fd: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)


def drop_cache(path: str) -> None:
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_fully(fd: int, buffers: Sequence[Buffer]) -> int:
    total = remaining = sum(map(len, buffers))
    while remaining:
        count = os.writev(fd, buffers[:_IOV_MAX]) if VECTORED else os.write(fd, b"".join(buffers))
        remaining -= count
        if remaining:
            buffers = _skip(buffers, count)
    return total


def _skip(buffers: Sequence[Any], count: int) -> list[Any]:
    first = 0
    while count >= len(buffers[first]):
        count -= len(buffers[first])
        first += 1
    return [memoryview(buffers[first])[count:], *buffers[first + 1 :]]


@cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def start_writeback(fd: int, offset: int, length: int) -> None:
    """A hint: the disk works while we produce more, and the final fsync has little left to do."""
    if call := getattr(_libc(), "sync_file_range", None):
        call(fd, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def sync_file_system(fd: int) -> None:
    if _libc().syncfs(fd):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def lock_folder(fd: int, wait: bool = True) -> None:
    """Until the descriptor is closed, as it is when the process dies."""
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "folders cannot be locked")
    import fcntl

    fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_locked(folder: str) -> bool | None:
    """None if it cannot be told."""
    try:
        fd = os.open(folder, os.O_RDONLY)
        try:
            lock_folder(fd, wait=False)
        finally:
            os.close(fd)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def sync_file(path: str) -> None:
    fd = os.open(path, os.O_WRONLY | BINARY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_folder(path: str) -> None:
    if sys.platform == "win32":
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such call
            raise
    finally:
        os.close(fd)


def exchange(a: str, b: str) -> bool:
    """Swap two names in one step. False where the system or the file system cannot, as NFS cannot."""
    if not (call := getattr(_libc(), "renameat2", None)):
        return False
    if not call(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE):
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code))
