"""Read from a file system."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import PurePosixPath

from embzarr.errors import StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.storage import file_systems, syscalls
from embzarr.storage.base import NETWORK_THREADS, Source, Store, writing
from embzarr.storage.local_draft import LocalDraft, is_draft, remove_drafts

# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READ_FLAGS = os.O_RDONLY | syscalls.BINARY | getattr(os, "O_NONBLOCK", 0)


class _LocalSource(Source, AbstractContextManager[Source]):
    def __init__(self, path: str) -> None:
        self._fd = os.open(path, _READ_FLAGS)
        try:
            self._size = _size_of_regular_file(os.fstat(self._fd))
        except OSError:
            os.close(self._fd)
            raise

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    @property
    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        syscalls.read_into(self._fd, offset, buffer)

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        syscalls.read_each(self._fd, offsets, buffers)

    def expect_long_read(self) -> None:
        syscalls.read_further_ahead(self._fd)

    def scatter(self, offset: int, buffers: list[memoryview]) -> int:
        return os.preadv(self._fd, buffers, offset) if syscalls.VECTORED else 0

    def read(self, offset: int, length: int) -> bytes:
        return syscalls.read(self._fd, offset, length)


def _size_of_regular_file(status: os.stat_result) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError
    return status.st_size


class LocalStore(Store):
    def __init__(self, path: str) -> None:
        # Resolved once, so that a `latest` link that moves later does not change what is open.
        self.location = os.path.realpath(os.path.expanduser(path))

    @cached_property
    def threads_for_small_io(self) -> int:
        return NETWORK_THREADS if file_systems.is_networked(self.location) else 1

    def open(self, path: str) -> _LocalSource:
        return _LocalSource(f"{self.location}/{path}")

    def size(self, path: str) -> int:
        return _size_of_regular_file(os.stat(f"{self.location}/{path}"))

    def why_no_checkpoint(self) -> str | None:
        if not os.path.isdir(self.location):
            return (
                "is a file, and a checkpoint is a folder"
                if os.path.exists(self.location)
                else "does not exist"
            )
        return "is an unfinished save" if is_draft(self.location) else None

    def draft(self, save_id: str, discard_incomplete: bool = False) -> LocalDraft:
        return LocalDraft(self.location, save_id, LocalStore)

    def child(self, name: str) -> "LocalStore":
        return LocalStore(os.path.join(self.location, name))

    def children(self) -> list[str]:
        try:
            return [entry.name for entry in os.scandir(self.location) if entry.is_dir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StorageError(f"cannot list {self.location}: {error.strerror}") from error

    def is_unfinished(self) -> bool:
        # Saves appear here whole, so a folder that has a run but no root has been damaged.
        return not os.path.exists(f"{self.location}/run/{MANIFEST_NAME}")

    def delete(self, paths: Sequence[str]) -> None:
        with writing(self.location):
            os.unlink(f"{self.location}/{MANIFEST_NAME}")
            syscalls.sync_folder(self.location)
            for path in paths:
                with suppress(FileNotFoundError):
                    os.unlink(f"{self.location}/{path}")
        folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds a file of the user's
                os.rmdir(os.path.normpath(f"{self.location}/{folder}"))

    def remove_drafts(self, is_ours: Callable[[str], object]) -> None:
        remove_drafts(self.location, is_ours)
