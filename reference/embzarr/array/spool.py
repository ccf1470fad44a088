"""Arrays that are made a block at a time and may not fit in memory, and the sorting of such."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NoReturn

import numpy as np

from embzarr.array.codecs import byte_view
from embzarr.array.source import ArraySource
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape
from embzarr.storage.base import writing
from embzarr.workers import StaysHere

_MEMORY_BYTES = 2**24
_SORTED_PAIRS = 2**22
_MERGED_PAIRS = 2**21

Pairs = tuple[NDArray, NDArray]
"""Keys and values, both int64."""


class Spool:
    """Bytes in memory while they are few, and then in a file with no name, which no kill leaves behind."""

    def __init__(self, folder: str | None) -> None:
        """With no folder they stay in memory."""
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES if folder else 0, dir=folder)  # noqa: SIM115
        self._where, self._lock = f"a temporary file in {folder}", threading.Lock()
        self.folder, self.size = folder, 0
        weakref.finalize(self, _discard, self._file)

    def for_worker(self) -> NoReturn:
        raise StaysHere

    def append(self, values: NDArray) -> int:
        """Returns their offset."""
        with self._lock, writing(self._where):
            offset = self._file.seek(self.size)
            if values.size:
                self.size += self._file.write(byte_view(np.ascontiguousarray(values)))
                self._file.flush()
            return offset

    def copy(self, source: ArraySource) -> "Spooled":
        """Nothing else may be appended meanwhile."""
        offset = self.size
        for slab in source.slabs(source.whole, _MEMORY_BYTES // 4):
            self.append(source.read(slab))
        return Spooled(self, source.shape, source.dtype, offset)

    def read(self, offset: int, shape: Shape, dtype: str) -> NDArray:
        values = np.empty(shape, dtypes.stored(dtype))
        if values.size:
            with self._lock:
                self._file.seek(offset)
                self._file.readinto(byte_view(values))
        return values


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing would try again to write what a full disk refused
        file.close()


class Spooled(ArraySource):
    """An array that lies in a spool, from an offset."""

    def __init__(self, spool: Spool, shape: Shape, dtype: str, offset: int = 0) -> None:
        self.shape, self.dtype, self._spool, self._offset = shape, dtype, spool, offset

    def read(self, box: Box) -> NDArray:
        offset = self._offset + box.offsets[0] * self.width * self.itemsize
        rows = self._spool.read(offset, (box.sizes[0], *self.shape[1:]), self.dtype)
        return rows[:, *box.within(self.whole)[1:]]


class PairSorter:
    """Sorts pairs by key and then by value, in a bounded memory."""

    def __init__(self, folder: str | None) -> None:
        self._spool = Spool(folder)
        self._waiting: list[Pairs] = []
        self._count = 0
        self._runs: list[_Run] = []

    def add(self, keys: NDArray, values: NDArray) -> None:
        self._waiting.append((keys, values))
        self._count += len(keys)
        if self._count >= _SORTED_PAIRS:
            self._end_run()

    def add_sorted(self, keys: NDArray, values: NDArray) -> None:
        if len(keys):
            self._runs.append(_Run(self._spool, keys, values))

    def _end_run(self) -> None:
        waiting, self._waiting, self._count = self._waiting, [], 0
        if waiting:
            self.add_sorted(*_sorted(waiting, is_in_runs=False))

    def blocks(self) -> Iterator[Pairs]:
        self._end_run()
        runs, length = self._runs, max(1, _MERGED_PAIRS // max(1, len(self._runs)))
        while runs := [run for run in runs if run.fill(length)]:
            # Whatever is still to be read comes after the last pair that its run has in memory.
            last = min((int(run.keys[-1]), int(run.values[-1])) for run in runs)
            yield _sorted([run.take_up_to(*last) for run in runs], is_in_runs=True)


class _Run:
    def __init__(self, spool: Spool, keys: NDArray, values: NDArray) -> None:
        self._sources = [Spooled(spool, each.shape, "int64", spool.append(each)) for each in (keys, values)]
        self.keys = self.values = np.empty(0, np.int64)
        self._done = 0

    def fill(self, length: int) -> bool:
        """Have up to this many pairs in memory. False once none is left."""
        count = min(length - len(self.keys), self._sources[0].shape[0] - self._done)
        keys, values = (each.read(Box((self._done,), (count,))) for each in self._sources)
        self.keys, self.values = np.append(self.keys, keys), np.append(self.values, values)
        self._done += count
        return bool(len(self.keys))

    def take_up_to(self, key: int, value: int) -> Pairs:
        first, after = self.keys.searchsorted(key), self.keys.searchsorted(key, "right")
        count = first + self.values[first:after].searchsorted(value, "right")
        taken = self.keys[:count], self.values[:count]
        self.keys, self.values = self.keys[count:], self.values[count:]
        return taken


def _sorted(parts: list[Pairs], is_in_runs: bool) -> Pairs:
    if is_in_runs and len(parts) == 1:
        return parts[0]
    keys, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(keys, kind="stable" if is_in_runs else None)  # the stable sort merges runs
    keys, values = keys[order], values[order]
    if (keys[1:] == keys[:-1]).any():
        values = values[np.lexsort([values, keys])]
    return keys, values
