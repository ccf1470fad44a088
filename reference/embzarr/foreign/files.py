"""A source's bytes: its files, checked ranges of them, ZIP archives, and what must first be unpacked.

Every failure names its file.
"""

import csv
import gzip
import io
import os
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from fastcrc import crc32

from embzarr.array.spool import Spool
from embzarr.checkpoint.work import new_save_id
from embzarr.errors import CheckpointError, InvalidCheckpointError, StorageError, UnsupportedError, locate
from embzarr.format.geometry import Shape
from embzarr.format.rules import MAX_SAFE_INTEGER
from embzarr.storage import Location, open_store
from embzarr.storage.base import InputFile, Store
from embzarr.storage.local import LocalStore
from embzarr.storage.zipped import LOCAL_HEADER
from embzarr.workers import StaysHere

ZIP_MAGIC = b"PK\x03\x04"
_MAX_INDEX_BYTES = 2**30
_MAX_AXES = 31
_GAP_BYTES = 2**22
_END_BYTES = 2**12
_POLYNOMIAL = 0xEDB88320
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    csv.Error,
    gzip.BadGzipFile,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def damaged(file: str, message: str) -> InvalidCheckpointError:
    return InvalidCheckpointError(message, file=file)


@contextmanager
def located(**place: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        locate(error, **place)
        raise


@contextmanager
def parsing(file: str) -> Iterator[None]:
    """Parsers index into whatever the file held, and a structure that they did not expect is damage."""
    try:
        with located(file=file):
            yield
    except CheckpointError:
        raise
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise damaged(file, f"the file is damaged or cut off: {cause[:200]}") from None


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_SAFE_INTEGER:
        raise ValueError("a size or offset is not a whole number in range")
    return value


def counts(values: Any) -> Shape:
    if not isinstance(values, list | tuple) or len(values) > _MAX_AXES:
        raise ValueError("a shape is not a short list")
    return tuple(map(count, values))


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    value.encode()  # fails on a lone surrogate
    return value


def inner_path(value: Any) -> str:
    """A path from an index, which must not lead out of the source."""
    path = text(value)
    parts = path.replace("\\", "/").split("/")
    if "\0" in path or parts[0].endswith(":") or any(part in ("", ".", "..") for part in parts):
        raise InvalidCheckpointError(f"it points to {path[:200]!r}, which is not a path inside the source")
    return path


class _MissingFileError(InvalidCheckpointError):
    pass


class Files:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes: dict[str, int] = {}
        self.without_crcs: set[str] = set()
        """The files read so far whose format has checksums, but whose writer left them out."""

    @contextmanager
    def open(self, path: str) -> Iterator[InputFile]:
        try:
            with self._store.open(path) as source:
                yield source
        except _ABSENT:
            raise _MissingFileError("the file is missing", file=path) from None
        except EOFError:
            raise damaged(path, "the file is cut off") from None
        except OSError as error:
            raise StorageError(f"cannot read: {error}", file=path) from error

    def has(self, path: str) -> bool:
        try:
            self.size(path)
        except _MissingFileError:
            return False
        return True

    def size(self, path: str) -> int:
        if path not in self._sizes:
            with self.open(path) as source:
                self._sizes[path] = source.size
        return self._sizes[path]

    def require(self, path: str, end: int, exactly: bool = False) -> None:
        size = self.size(path)
        if size < end or (exactly and size > end):
            fault = "is cut off" if size < end else "is too long"
            raise damaged(path, f"the file {fault}: it has {size:,} bytes, and its data ends at {end:,}")

    def read(self, path: str, offset: int, length: int) -> bytes:
        self.require(path, offset + length)
        if length > _MAX_INDEX_BYTES:
            raise UnsupportedError(f"an index may have at most {_MAX_INDEX_BYTES:,} bytes", file=path)
        with self.open(path) as source:
            return source.read(offset, length)

    def read_all(self, path: str) -> bytes:
        return self.read(path, 0, self.size(path))

    @cached_property
    def listing(self) -> tuple[list[str], list[str]]:
        """The files and the folders directly inside, but for hidden ones. A web server lists nothing."""
        store = self._store
        if store.why_no_checkpoint() or store.location.startswith(("http://", "https://")):
            return [], []
        names = sorted((name for name in store.children() if name and name[0] != "."), key=_by_number)
        files = {name: None for name in names if self.has(name)}
        return list(files), [name for name in names if name not in files]

    def below(self, depth: int) -> list[str]:
        """The files inside, and in the folders inside, down to this depth."""
        files, folders = self.listing
        paths = list(files)
        if depth:
            for name in folders:
                paths += [f"{name}/{path}" for path in Files(self._store.child(name)).below(depth - 1)]
        return paths

    def ending_in(self, *suffixes: str) -> list[str]:
        return [name for name in self.listing[0] if name.endswith(suffixes)]


def _by_number(name: str) -> str:
    """So that part-2 comes before part-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


class FileView(io.RawIOBase):
    """A range of a file, for libraries that read from a file object.

    Both ends are fetched once, as such libraries make many small reads there and each could be a request.
    """

    def __init__(self, files: Files, file: str, start: int = 0, length: int | None = None) -> None:
        self.length = files.size(file) if length is None else length
        self._files, self._file, self._start, self._position = files, file, start, 0
        size = min(self.length, _END_BYTES)
        self._ends = {at: files.read(file, start + at, size) for at in {0, self.length - size}}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.length}
        position = origins[whence] + offset
        if position < 0:
            raise ValueError("it points before its own start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, max(0, self.length - self._position)
        size = left if size is None or size < 0 else min(size, left)
        self._position += size
        for offset, data in self._ends.items():
            if offset <= start and start + size <= offset + len(data):
                return data[start - offset : start - offset + size]
        return self._files.read(self._file, self._start + start, size) if size else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(eq=False)
class ByteRange:
    """The bytes of one stored tensor. Their CRC-32 is gathered from reads that come in any order."""

    files: "Files | Unpacked"
    file: str
    start: int
    length: int
    crc: int | None = None
    big_endian: bool = False
    _runs: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The start and CRC of each run of bytes read so far, by its end."""

    def read(self, source: "InputFile | Unpacked", offset: int, length: int) -> bytes:
        data = source.read(self.start + offset, length)
        if self.crc is not None:
            # Each dict operation is atomic. A run that a race overwrites is only read again by `check`.
            start, so_far = self._runs.pop(offset, (offset, 0))
            self._runs[offset + length] = start, crc32.iso_hdlc(data, so_far)
        return data

    def check(self) -> None:
        """Call this once the reads are done. It reads whatever they left out."""
        if self.crc is None:
            return
        runs = sorted((start, end, crc) for end, (start, crc) in self._runs.items())
        self._runs.clear()
        position = total = 0
        for start, end, crc in [*runs, (self.length, self.length, 0)]:
            if start < position:
                continue
            for offset in range(position, start, _GAP_BYTES):
                with self.files.open(self.file) as source:
                    gap = source.read(self.start + offset, min(_GAP_BYTES, start - offset))
                total = crc32.iso_hdlc(gap, total)
            position, total = end, _joined_crc(total, crc, end - start)
        if total != self.crc:
            last = self.start + self.length - 1
            raise damaged(self.file, f"the file is damaged: bytes {self.start:,} to {last:,} fail their CRC")
        self.crc = None  # many tensors may share these bytes


def _joined_crc(first: int, second: int, second_length: int) -> int:
    """The CRC of two runs end to end: first * x**(bits in the second) + second, as polynomials."""
    power = 1 << 23  # x**8, as bit 31 stands for x**0
    while first and second_length:
        if second_length & 1:
            first = _product(first, power)
        power, second_length = _product(power, power), second_length >> 1
    return first ^ second


def _product(a: int, b: int) -> int:
    result = 0
    for bit in range(31, -1, -1):
        if (a >> bit) & 1:
            result ^= b
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return result


class ZipArchive:
    """Its uncompressed members are read in place. Its methods raise what `parsing` takes for damage."""

    def __init__(self, files: Files, file: str, start: int = 0, length: int | None = None) -> None:
        self.files, self.file, self._start = files, file, start
        self._view = FileView(files, file, start, length)
        self.zip = zipfile.ZipFile(self._view)
        self.members = self.zip.infolist()
        if len({member.filename for member in self.members}) < len(self.members):
            raise ValueError("its ZIP has a name twice")
        # After torch's `set_crc32_options(False)` every CRC is 0. A 0 among real ones is still checked.
        self.has_crcs = any(member.CRC for member in self.members)

    def range_of(self, member: zipfile.ZipInfo, big_endian: bool = False) -> ByteRange:
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its ZIP has a compressed member, which torch.save never writes")
        self._view.seek(member.header_offset)
        magic, name_length, extra_length = LOCAL_HEADER.unpack(self._view.read(LOCAL_HEADER.size))
        offset = self._view.tell() + name_length + extra_length
        if magic != ZIP_MAGIC or offset + member.file_size > self._view.length:
            raise ValueError("a member's bytes are not where its ZIP says")
        crc = member.CRC if self.has_crcs else None
        return ByteRange(self.files, self.file, self._start + offset, member.file_size, crc, big_endian)

    def read(self, member: zipfile.ZipInfo) -> bytes:
        data = self.range_of(member)
        if self.has_crcs:
            return self.zip.read(member)
        self._view.seek(data.start - self._start)
        return self._view.read(data.length)


class TemporaryStore:
    """For all that a source holds compressed or as text, and that cannot be read in place."""

    def __init__(self, destination: Location) -> None:
        self._destination = open_store(destination)
        self.lock = threading.Lock()
        """Hold this to append."""

    @cached_property
    def spool(self) -> Spool:
        if isinstance(self._destination, LocalStore) and os.path.lexists(self._destination.location):
            draft = self._destination.draft(new_save_id())  # refuse a taken one now, not after a long read
            draft.begin()
            draft.abort()
        return Spool(self._destination.scratch_folder)

    def append(self, blocks: Iterable[bytes]) -> range:
        """Returns where the bytes are."""
        start = self.spool.size
        for block in blocks:
            self.spool.append(np.frombuffer(block, np.uint8))
        return range(start, self.spool.size)


class Unpacked:
    """Blocks of bytes that are put into the temporary file when they are first needed."""

    def __init__(self, store: TemporaryStore, blocks: Iterator[bytes]) -> None:
        self._store, self._blocks = store, blocks
        self._place: range | None = None
        self._failure: BaseException | None = None

    def for_worker(self) -> NoReturn:
        raise StaysHere

    def unpack(self) -> range:
        """Returns where the bytes are."""
        with self._store.lock:
            if self._failure:  # the blocks cannot be read again, so every thread gets this error
                raise self._failure
            try:
                if self._place is None:
                    self._place = self._store.append(self._blocks)
            except BaseException as failure:
                self._failure = failure
                raise
            return self._place

    def open(self, _: str) -> AbstractContextManager[Self]:
        return nullcontext(self)

    def read(self, offset: int, length: int) -> bytes:
        place = self.unpack()
        if offset + length > len(place):
            raise EOFError
        return self._store.spool.read(place.start + offset, (length,), "uint8").tobytes()
