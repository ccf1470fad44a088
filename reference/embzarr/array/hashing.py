"""Hash a file in passing, as its chunks are read, so that its SHA-256 seldom takes a second read."""

import hashlib
import threading
from collections.abc import Callable

from embzarr.storage.base import Buffer, InputFile

_PIECE_BYTES = 8 * 2**20


class InOrder:
    """Hands on each byte of a file once, from the top, out of reads that come in any order."""

    def __init__(self, use: Callable[[Buffer], object]) -> None:
        self._use, self._done = use, 0
        self._tail = 0, b""
        """The index is read first, and needed last."""
        self._lock = threading.Lock()

    def watching(self, source: InputFile) -> InputFile:
        return _Watched(source, self)

    def offer(self, offset: int, data: Buffer) -> None:
        with self._lock:
            if offset <= self._done < offset + len(data):
                self._use(memoryview(data)[self._done - offset :])
                self._done = offset + len(data)
            elif isinstance(data, bytes):
                self._tail = offset, data

    def finish(self, source: InputFile) -> None:
        """Read whatever did not come in its turn."""
        while (start := self._done) < source.size:
            self.offer(*self._tail)
            if self._done == start:
                self.offer(start, source.read(start, min(_PIECE_BYTES, source.size - start)))


class FileHash(InOrder):
    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        super().__init__(self._digest.update)

    def result(self, source: InputFile) -> str:
        self.finish(source)
        return self._digest.hexdigest()


class _Watched(InputFile):
    def __init__(self, source: InputFile, watcher: InOrder) -> None:
        self._source, self._watcher = source, watcher

    @property
    def size(self) -> int:
        return self._source.size

    def expect_long_read(self) -> None:
        self._source.expect_long_read()

    def read(self, offset: int, length: int) -> bytes:
        data = self._source.read(offset, length)
        self._watcher.offer(offset, data)
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._source.read_into(offset, buffer)
        self._watcher.offer(offset, buffer)

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        self._source.read_each(offsets, buffers)
