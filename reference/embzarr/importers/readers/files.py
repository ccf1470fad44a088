"""The files of a source. Every failure names its file."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embzarr.errors import CheckpointError, InvalidCheckpointError, StorageError, UnsupportedError
from embzarr.format.geometry import Shape
from embzarr.format.rules import MAX_SAFE_INTEGER
from embzarr.storage.base import InputFile, Store

MAX_INDEX_BYTES = 2**30
_MAX_AXES = 31
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
)


def damaged(file: str, message: str) -> InvalidCheckpointError:
    return InvalidCheckpointError(message, file=file)


@contextmanager
def parsing(file: str) -> Iterator[None]:
    """Parsers index into whatever the file held, and a structure that they did not expect is damage."""
    try:
        yield
    except CheckpointError as error:
        error.locate(file=file)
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


class Files:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes: dict[str, int] = {}

    @contextmanager
    def open(self, path: str) -> Iterator[InputFile]:
        try:
            with self._store.open(path) as source:
                yield source
        except _ABSENT:
            raise _Missing("the file is missing", file=path) from None
        except EOFError:
            raise damaged(path, "the file is cut off") from None
        except OSError as error:
            raise StorageError(f"cannot read: {error}", file=path) from error

    def has(self, path: str) -> bool:
        try:
            self.size(path)
        except _Missing:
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
        if length > MAX_INDEX_BYTES:
            raise UnsupportedError(f"an index may have at most {MAX_INDEX_BYTES:,} bytes", file=path)
        with self.open(path) as source:
            return source.read(offset, length)


class _Missing(InvalidCheckpointError):
    pass
