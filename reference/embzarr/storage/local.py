"""Checkpoints on a file system. A save fills a hidden sibling folder, syncs it, then renames it."""

import errno
import hashlib
import os
import re
import shutil
import socket
import stat
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from embzarr.errors import StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.root import NODES
from embzarr.format.rules import Rule
from embzarr.messages import byte_size
from embzarr.parallel import run_tasks
from embzarr.stages import Stage, reached
from embzarr.storage import file_systems, syscalls
from embzarr.storage.base import (
    DEFAULT_TIMEOUT,
    DELETING,
    NETWORK_THREADS,
    Buffer,
    Draft,
    FileInfo,
    InputFile,
    OutputFile,
    Remains,
    Store,
    never,
    writing,
)

_DRAFT_NAME = re.compile(r"\.(.*)\.[0-9a-f]{32}\.embzarr-(draft|trash)", re.DOTALL)
_MEASURING_SECONDS = 3
_WRITEBACK_BYTES = 4 * 2**20
_SYNC_THREADS = 16
_MANY_FILES = 256
"""From here one sync of the whole file system beats one per file, though it flushes others' data too."""


def is_draft(path: str) -> bool:
    return bool(_DRAFT_NAME.fullmatch(os.path.basename(path)))


class DraftFolder(NamedTuple):
    path: str
    destination: str
    """The name that it would have taken."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def save_id(self) -> str:
        return self.name.split(".")[-2]

    @property
    def is_trash(self) -> bool:
        """It has that name while it is being made or removed."""
        return self.path.endswith("-trash")

    def is_dead(self, quiet_seconds: float) -> bool:
        """A live save holds a lock on its draft. Other hosts' locks may not show, so there we go by age."""
        is_locked = syscalls.is_locked(self.path)
        if is_locked:
            return False
        if not quiet_seconds:
            return True
        if is_locked is not None and not file_systems.is_networked(self.path):
            return True
        with suppress(OSError):
            times = [os.stat(self.path).st_mtime, *(file.modified for _, file in files_below(self.path))]
            return time.time() - max(times) > quiet_seconds
        return False

    def remove(self, quietly: bool = True) -> None:
        trash = self.path.rpartition("-")[0] + "-trash"
        with suppress(OSError if quietly else FileNotFoundError):
            os.rename(self.path, trash)  # a writer that is still alive now fails instead of racing us
            shutil.rmtree(trash, ignore_errors=quietly)


def drafts_in(parent: str) -> list[DraftFolder]:
    try:
        matches = map(_DRAFT_NAME.fullmatch, sorted(os.listdir(parent)))
    except OSError:
        return []
    found = (DraftFolder(os.path.join(parent, match[0]), match[1]) for match in matches if match)
    return [draft for draft in found if not os.path.islink(draft.path)]


def files_below(folder: str, prefix: str = "") -> Iterator[tuple[str, FileInfo]]:
    """It follows no link, and lists each as a file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from files_below(entry.path, f"{prefix}{entry.name}/")
                continue
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                yield prefix + entry.name, FileInfo(status.st_size, status.st_mtime)


def _what_holds_the_space(error: OSError, own_draft: str) -> str:
    """A clause for the message of a full disk, and nothing for any other error."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return ""
    parent, own = os.path.split(own_draft)
    sizes: dict[str, int] = {}
    deadline = time.monotonic() + _MEASURING_SECONDS
    with suppress(OSError):
        for path, file in files_below(parent):
            name = path.partition("/")[0]
            sizes[name] = sizes.get(name, 0) + file.size
            if time.monotonic() > deadline:
                break
    written = sizes.pop(own, 0)
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:6]
    holders = ", ".join(f"{name} ({byte_size(sizes[name])})" for name in largest) or "nothing else"
    advice = "; `embzarr clean` removes unfinished saves" if any(map(is_draft, sizes)) else ""
    return f" after {byte_size(written)}; {parent} holds {holders}{advice}"


class _LocalOutputFile(OutputFile):
    def __init__(self, fd: int, explaining: Callable[[], AbstractContextManager[None]]) -> None:
        self._fd, self._explaining = fd, explaining
        self.written = self._handed_over = 0

    def write(self, buffers: list[Buffer]) -> None:
        with self._explaining():
            self.written += syscalls.write_fully(self._fd, buffers)
        if self.written - self._handed_over >= _WRITEBACK_BYTES:
            self.start_writeback()
        reached(Stage.CHUNKS_WRITTEN)

    def start_writeback(self) -> None:
        syscalls.start_writeback(self._fd, self._handed_over, self.written - self._handed_over)
        self._handed_over = self.written


def _name_in_draft(destination: str) -> str:
    name = os.path.basename(destination)
    return hashlib.sha256(os.fsencode(name)).hexdigest() if len(os.fsencode(name)) > 128 else name


class LocalDraft(Draft):
    def __init__(self, destination: str, save_id: str) -> None:
        self._destination, self._save_id = destination, save_id
        self._parent, self._name = os.path.dirname(destination), _name_in_draft(destination)
        self._folder = os.path.join(self._parent, f".{self._name}.{save_id}.embzarr-draft")
        self._folders = {""}
        self._unsynced_files: list[str] = []
        self._new_ancestors: list[str] = []
        self._file_system: int | None = None
        self._unlock: Callable[[], object] = lambda: None
        self._create_flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | syscalls.BINARY
        self._is_copy = False

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_create_flags": self._create_flags, "_is_copy": True}
        return LocalDraft, (self._destination, self._save_id), state

    def allow_repeated_files(self) -> None:
        """Nothing is truncated first, so a second writer that dies halfway leaves the file whole."""
        self._create_flags &= ~os.O_EXCL

    def begin(self) -> None:
        with self._writing():
            self._refuse_if_taken()
            if os.path.ismount(self._destination) or is_draft(self._destination):
                raise StorageError(
                    f"cannot commit by renaming onto {self._destination}; use a folder inside it"
                )
            ancestor = self._parent
            while not os.path.exists(ancestor):
                ancestor = os.path.dirname(ancestor)
                self._new_ancestors.append(ancestor)
            file_systems.refuse_mounted_bucket(self._destination)
            os.makedirs(self._parent, exist_ok=True)
            for draft in drafts_in(self._parent):
                is_retried = draft.destination == self._name and not draft.is_trash
                if is_retried and draft.is_dead(DEFAULT_TIMEOUT):
                    draft.remove()
            trial = self._folder.removesuffix("draft") + "trash"
            try:
                file_systems.make_folder_like(trial, self._destination)
                self._lock(trial)
                file_systems.rename_new_folder(trial, self._folder)
                self._watch_file_system()
            except BaseException:
                shutil.rmtree(trial, ignore_errors=True)
                self.abort()
                raise

    def take_up(self) -> None:
        with self._writing():
            self._refuse_if_taken()
            self._lock(self._folder)
            self._watch_file_system()

    def keep(self, path: str) -> None:
        self._make_folder(path.rpartition("/")[0])
        self._unsynced_files.append(f"{self._folder}/{path}")
        if self._is_copy:
            self.flush()

    def remove_mark(self) -> None:
        with suppress(OSError):
            os.unlink(f"{self._destination}/{self.mark_path}")

    def suspend(self) -> None:
        self._unlock()

    def _lock(self, folder: str) -> None:
        """Tells others that this save is alive, where the file system has such locks."""
        with suppress(OSError):
            fd = os.open(folder, os.O_RDONLY)
            self._unlock = weakref.finalize(self, os.close, fd)
            syscalls.lock_folder(fd)

    def join(self) -> None:
        if not file_systems.appears(self._folder, os.path.isdir):
            raise StorageError(
                f"the draft in {self._parent} is not visible here, on "
                f"{socket.gethostname()}; either the save has "
                "ended, or not every rank or worker sees the same file system at this path"
            )
        with self._writing():
            self._watch_file_system()

    def _watch_file_system(self) -> None:
        """syncfs reports the write errors since its descriptor was opened, so that must come first."""
        if self._file_system is None and file_systems.can_sync_whole(self._folder):
            self._file_system = os.open(self._folder, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file_system)

    @contextmanager
    def create(self, path: str) -> Iterator[OutputFile]:
        full_path = f"{self._folder}/{path}"
        with self._writing(path):
            self._make_folder(path.rpartition("/")[0])
            fd = os.open(full_path, self._create_flags, 0o666)
        try:
            sink = _LocalOutputFile(fd, partial(self._writing, path))
            yield sink
        except BaseException:
            with suppress(OSError):
                os.close(fd)
            raise
        with self._writing(path):
            try:
                if not self._create_flags & os.O_EXCL and os.fstat(fd).st_size > sink.written:
                    os.ftruncate(fd, sink.written)
                if sink.written >= _WRITEBACK_BYTES:
                    os.fsync(fd)
                else:
                    # Synced together later, many small files share a few journal commits.
                    if sink.written >= _WRITEBACK_BYTES // 64:
                        sink.start_writeback()
                    self._unsynced_files.append(full_path)
            finally:
                os.close(fd)
        if self._is_copy:  # the process that commits does not know of this file
            self.flush()

    def flush(self) -> None:
        files, self._unsynced_files = self._unsynced_files, []
        folders, self._folders = self._folders, {""}
        with self._writing():
            if len(files) >= _MANY_FILES and self._file_system is not None:
                syscalls.sync_file_system(self._file_system)
                return
            tasks = [partial(syscalls.sync_file, path) for path in files]
            tasks += [partial(syscalls.sync_folder, f"{self._folder}/{path}") for path in folders]
            run_tasks(tasks, _SYNC_THREADS)

    def readable(self) -> Store:
        return LocalStore(self._folder)

    def commit(self, root: bytes, name: str = MANIFEST_NAME) -> None:
        self.put(name, root)
        self.flush()
        with self._writing():
            self._take_name()
        with writing(self._destination):
            for folder in [self._parent, *self._new_ancestors]:
                syscalls.sync_folder(folder)
        self._unlock()
        for draft in drafts_in(self._parent):
            if draft.destination == self._name:  # it can no longer commit
                draft.remove()

    def _take_name(self) -> None:
        os.rename(self._folder, self._destination)  # fails unless the destination is absent or empty

    def abort(self) -> None:
        if os.path.isdir(self._folder):
            DraftFolder(self._folder, self._name).remove()
        shutil.rmtree(self._folder, ignore_errors=True)  # a full disk may refuse even a new name
        self._unlock()

    @contextmanager
    def _writing(self, path: str | None = None) -> Iterator[None]:
        with writing(self._destination, path):
            try:
                yield
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                    self._refuse_if_taken()  # another job committed first, and cleared our folder away
                error.strerror = f"{error.strerror or error}{_what_holds_the_space(error, self._folder)}"
                raise

    def _make_folder(self, path: str) -> None:
        # Never recreates the draft's own folder: if that was removed, so were files that we wrote.
        if path not in self._folders:
            self._make_folder(path.rpartition("/")[0])
            with suppress(FileExistsError):
                os.mkdir(f"{self._folder}/{path}")
            self._folders.add(path)

    def _refuse_if_taken(self) -> None:
        path = self._destination
        if os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path)):
            message = f"{path} already exists, and embzarr never overwrites; save to a new path or remove it"
            raise StorageError(message, rule=Rule.COMMIT_IMMUTABLE) from None


# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READ_FLAGS = os.O_RDONLY | syscalls.BINARY | getattr(os, "O_NONBLOCK", 0)


class _LocalInputFile(InputFile, AbstractContextManager[InputFile]):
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
        path = os.path.expanduser(path)
        file_systems.refresh(path)
        self.location = os.path.realpath(path)

    @cached_property
    def threads_for_small_io(self) -> int:
        return NETWORK_THREADS if file_systems.is_networked(self.location) else 1

    def open(self, path: str) -> _LocalInputFile:
        return _LocalInputFile(f"{self.location}/{path}")

    def size(self, path: str) -> int:
        return _size_of_regular_file(os.stat(f"{self.location}/{path}"))

    @property
    def scratch_folder(self) -> str:
        """On its own disk, as the system's temporary folder may be in memory."""
        return next(str(folder) for folder in Path(self.location).parents if folder.is_dir())

    def why_no_checkpoint(self) -> str | None:
        if os.path.isdir(self.location):
            return "is an unfinished save" if is_draft(self.location) else None
        if os.path.exists(self.location):
            return "is a file, and a checkpoint is a folder"
        return "does not exist"

    def await_commit(self) -> None:
        file_systems.appears(f"{self.location}/{MANIFEST_NAME}", os.path.exists)

    def draft(self, save_id: str, discard_incomplete: bool = False) -> LocalDraft:
        return LocalDraft(self.location, save_id)

    def unfinished(self) -> list[str]:
        drafts, name = drafts_in(os.path.dirname(self.location)), _name_in_draft(self.location)
        ours = (each for each in drafts if each.destination == name and not each.is_trash)
        return [each.save_id for each in ours if each.is_dead(quiet_seconds=0)]

    def child(self, name: str) -> "LocalStore":
        return LocalStore(os.path.join(self.location, name))

    def children(self) -> list[str]:
        file_systems.refresh(self.location)
        try:
            return os.listdir(self.location)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StorageError(f"cannot list {self.location}: {error.strerror}") from error

    def files(self) -> dict[str, FileInfo]:
        try:
            return dict(files_below(self.location))
        except OSError as error:
            raise StorageError(f"cannot list {error.filename}: {error.strerror}") from error

    def remains(self, files: Mapping[str, FileInfo]) -> Remains:
        if DELETING in files:
            return Remains.PARTLY_DELETED
        # Saves appear here whole, so a folder that has a run but no root has been damaged.
        return Remains.LOST_ROOT if f"run/{MANIFEST_NAME}" in files else Remains.CUT_SHORT

    def delete(self, paths: Sequence[str], is_spared: Callable[[], bool] = never) -> bool:
        root, mark = f"{self.location}/{MANIFEST_NAME}", f"{self.location}/{DELETING}"
        with writing(self.location):
            with suppress(FileNotFoundError):
                os.rename(root, mark)  # needs no space on a full disk
                syscalls.sync_folder(self.location)
            if is_spared():
                with suppress(FileNotFoundError):
                    os.rename(mark, root)
                    syscalls.sync_folder(self.location)
                return False
            reached(Stage.ROOT_DELETED)
            for path in self.files().keys() & paths:  # the listing holds nothing that is behind a link
                with suppress(FileNotFoundError):
                    os.unlink(f"{self.location}/{path}")
            for node in (*NODES, "schema"):
                _remove_empty_folders(f"{self.location}/{node}")
            with suppress(FileNotFoundError):
                os.unlink(mark)
        with suppress(OSError):  # it holds a file of the user's
            os.rmdir(self.location)
        return True

    def drop_cache(self, path: str) -> None:
        syscalls.drop_cache(f"{self.location}/{path}")

    def has(self, path: str) -> bool:
        file_systems.refresh(f"{self.location}/{path}")
        return super().has(path)

    def put(self, name: str, data: bytes) -> None:
        with writing(self.location, name):
            os.makedirs(self.location, exist_ok=True)
            Path(self.location, name).write_bytes(data)
            syscalls.sync_file(f"{self.location}/{name}")
            syscalls.sync_folder(self.location)

    def remove(self, name: str) -> None:
        with writing(self.location, name):
            Path(self.location, name).unlink(missing_ok=True)


def _remove_empty_folders(top: str) -> None:
    if os.path.islink(top):
        return
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
