"""A checkpoint in one ZIP file, whose members are not compressed and so are read in place."""

import errno
import io
import os
import secrets
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from embzarr.errors import InvalidCheckpointError, StorageError, UnsupportedError
from embzarr.format.rules import Rule
from embzarr.storage import syscalls
from embzarr.storage.base import Draft, FileInfo, InputFile, OutputFile, ReadOnlyStore, Store
from embzarr.storage.local import LocalDraft, LocalStore, files_below

LOCAL_HEADER = struct.Struct("<4s22xHH")
"""Its signature, and the lengths of the name and the extra field that follow it."""
_COPY_BYTES = 2**21


class _AsFile(io.RawIOBase):
    """For `zipfile`, which reads only the directory through it."""

    def __init__(self, source: InputFile) -> None:
        self._source, self._position = source, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, "before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._source.size - self._position)
        data = self._source.read(self._position, left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data


class _Member(InputFile):
    def __init__(self, whole: InputFile, start: int, size: int) -> None:
        self._whole, self._start, self._size = whole, start, size

    @property
    def size(self) -> int:
        return self._size

    def _placed(self, offset: int, length: int) -> int:
        if offset + length > self._size:
            raise EOFError
        return self._start + offset

    def read(self, offset: int, length: int) -> bytes:
        return self._whole.read(self._placed(offset, length), length)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._whole.read_into(self._placed(offset, len(buffer)), buffer)

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        self._whole.read_each(list(map(self._placed, offsets, map(len, buffers))), buffers)


class ZipStore(ReadOnlyStore):
    def __init__(self, folder: Store, name: str) -> None:
        self._folder, self._name, self._token = folder, name, secrets.token_hex(8)
        self.location, self.threads = folder.child(name).location, folder.threads
        self._members: dict[str, zipfile.ZipInfo] | None = None
        self._starts: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self._folder), self._folder.location, self._name, self._token)

    @property
    def threads_for_small_io(self) -> int:
        return self._folder.threads_for_small_io

    @property
    def scratch_folder(self) -> str:
        return self._folder.child(self._name).scratch_folder

    def _directory(self) -> dict[str, zipfile.ZipInfo]:
        if self._members is None:
            try:
                with self._folder.open(self._name) as source, zipfile.ZipFile(_AsFile(source)) as file:
                    self._members = {each.filename: each for each in file.infolist() if not each.is_dir()}
            except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
                message = f"{self.location} is not a ZIP file, or its directory is damaged: {error}"
                raise InvalidCheckpointError(message, rule=Rule.ROOT_COMMITTED) from None
        return self._members

    def _member(self, path: str) -> zipfile.ZipInfo:
        if not (member := self._directory().get(path)):
            raise FileNotFoundError(path)
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError(f"{self.location} has compressed members, so unzip it first", file=path)
        return member

    @contextmanager
    def open(self, path: str) -> Iterator[InputFile]:
        member = self._member(path)
        with self._folder.open(self._name) as whole:
            if path not in self._starts:
                _, *lengths = LOCAL_HEADER.unpack(whole.read(max(0, member.header_offset), LOCAL_HEADER.size))
                self._starts[path] = member.header_offset + LOCAL_HEADER.size + sum(lengths)
            yield _Member(whole, max(0, self._starts[path]), member.file_size)

    def size(self, path: str) -> int:
        return self._member(path).file_size

    def draft(self, save_id: str, discard_incomplete: bool = False) -> Draft:
        if isinstance(self._folder, LocalStore):
            return _PackedDraft(self.location, save_id)
        return _UploadedDraft(self._folder, self._name, save_id)

    def unfinished(self) -> list[str]:
        return LocalStore(self.location).unfinished() if isinstance(self._folder, LocalStore) else []

    def child(self, name: str) -> Store:
        return self._folder.child(self._name).child(name)

    def files(self) -> dict[str, FileInfo]:
        return {path: FileInfo(member.file_size, 0.0) for path, member in self._directory().items()}


@lru_cache(maxsize=4)
def _unpickled(kind: Callable[[str], Store], folder: str, name: str, token: str) -> ZipStore:
    """All the tasks of one command share the directory. `token` keeps a later command from using it."""
    return ZipStore(kind(folder), name)


class _PackedDraft(LocalDraft):
    """Its files are written as for a folder, so in parallel, and are packed at the commit."""

    def _take_name(self) -> None:
        packed = self._packed()
        syscalls.sync_file(packed)
        try:
            os.link(packed, self._destination)  # unlike a rename, it never replaces a file
        except OSError:  # the name is taken, or the file system has no links
            self._refuse_if_taken()
            os.rename(packed, self._destination)

    def _packed(self) -> str:
        paths = sorted(path for path, _ in files_below(self._folder) if not path.startswith("."))
        packed = f"{self._folder}/.zip"
        with zipfile.ZipFile(packed, "w") as file:
            for path in paths:
                member = zipfile.ZipInfo.from_file(f"{self._folder}/{path}", path, strict_timestamps=False)
                with open(f"{self._folder}/{path}", "rb") as source, file.open(member, "w") as sink:
                    shutil.copyfileobj(source, sink, _COPY_BYTES)
        return packed


class _UploadedDraft(_PackedDraft):
    def __init__(self, folder: Store, name: str, save_id: str) -> None:
        super().__init__(os.path.join(tempfile.gettempdir(), f"embzarr-{save_id}"), save_id)
        self._store, self._object = folder, name

    def _refuse_if_taken(self) -> None:
        if self._store.has(self._object):
            message = f"{self._store.location}/{self._object} already exists, and embzarr never overwrites"
            raise StorageError(message, rule=Rule.COMMIT_IMMUTABLE)

    def begin(self) -> None:
        super().begin()
        os.chmod(self._folder, 0o700)  # others share the temporary folder

    def _take_name(self) -> None:
        def fill(sink: OutputFile) -> None:
            with open(packed, "rb") as source:
                while piece := source.read(_COPY_BYTES):
                    sink.write([piece])

        packed = self._packed()
        self._refuse_if_taken()
        self._store.draft(self._save_id).write(self._object, fill)

    def suspend(self) -> None:
        self.abort()
