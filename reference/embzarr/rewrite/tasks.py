"""The tasks of a rewrite. Each writes files of its own, pickles, and may run twice, even at the same time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, ReusedMemory
from embzarr.array.writer import Appender, ArrayPlan, write_file
from embzarr.errors import StorageError
from embzarr.format.array_manifest import FileRecord
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.grid import Grid
from embzarr.parallel import Meter
from embzarr.storage.base import Draft

_NO_METER = Meter(None)


class TaskResult(NamedTuple):
    """Results merge by the union of their mappings, so neither their order nor a repeat has any effect."""

    key: str
    """Of the entry."""
    files: Mapping[tuple[str, int], FileRecord]
    """By the array's path and the file's number."""
    summaries: Mapping[int, Any]
    """What a `JointSource` found, by the first row that it was asked for."""


@dataclass(frozen=True)
class CopyTask:
    """Writes one chunk file from a source."""

    draft: Draft
    key: str
    plan: ArrayPlan
    file: int
    source: ArraySource
    read_back: bool

    def __call__(self, meter: Meter = _NO_METER) -> TaskResult:
        if self.read_back:
            record = self._write_and_read_back(meter)
        else:
            record = write_file(self.draft, self.plan, self.file, self.source, meter)
        return TaskResult(self.key, {(self.plan.path, self.file): record}, {})

    def _write_and_read_back(self, meter: Meter) -> FileRecord:
        """One pass over the new file checks it, compares it with the source and hashes it."""
        plan, memory = self.plan, ReusedMemory()
        source = _Checksummed(self.source, memory)
        record = write_file(self.draft, plan, self.file, source, meter)
        manifest = plan.manifest([record] * plan.grid.file_count)  # only this file is read
        reader = ArrayReader(self.draft.readable(), plan.path, manifest, key="", root="")
        box, crc, rows_done = plan.grid.file_box(self.file), 0, 0

        def add(chunks: NDArray) -> None:
            nonlocal crc, rows_done
            padded = memory.array(chunks.shape, chunks.dtype)
            padded[...] = chunks
            rows = padded.reshape(-1, *chunks.shape[2:])
            values = rows[(slice(box.sizes[0] - rows_done), *map(slice, box.sizes[1:]))]
            crc = crc32c(byte_view(np.ascontiguousarray(values)), crc)
            rows_done += len(values)
            meter.advance(values.nbytes)

        sha256 = reader.read_file(self.file, hashing=True, use=add)
        if crc != source.crc:
            message = "the copy does not read back as the source did"
            raise StorageError(message, file=plan.file_path(self.file), rows=box.rows)
        return record._replace(sha256=sha256)


class _Checksummed(ArraySource):
    """Keeps the checksum, from before compression, of all that is read. Each read ends the one before."""

    def __init__(self, source: ArraySource, memory: ReusedMemory) -> None:
        self.shape, self.dtype, self._source, self._memory = source.shape, source.dtype, source, memory
        self.crc, self._next_row = 0, 0

    def read(self, box: Box) -> NDArray:
        if box.offsets[0] < self._next_row:  # the file is being written again
            self.crc = 0
        values, self._next_row = self._memory.read(self._source, box), box.ends[0]
        self.crc = crc32c(byte_view(np.ascontiguousarray(values)), self.crc)
        return values


class JointSource(ABC):
    """The source of several arrays with the same rows, which one pass makes together."""

    @abstractmethod
    def grids(self, usual: Mapping[str, Grid]) -> dict[str, Grid]:
        """A grid for each of its arrays, such that their files start at the same rows."""

    @abstractmethod
    def alone(self, name: str) -> ArraySource:
        """One of its arrays, for a delta, which reads only some rows of it."""

    @abstractmethod
    def make(self, start: int, stop: int, append: Callable[[str, NDArray], None], meter: Meter) -> Any:
        """Append these rows of each array, in order, and return a small summary of them."""


@dataclass(frozen=True)
class JointTask:
    """Writes the files that hold one range of rows, for all the arrays of a `JointSource`."""

    draft: Draft
    key: str
    plans: Mapping[str, ArrayPlan]
    rows: tuple[int, int]
    source: JointSource

    @classmethod
    def split(
        cls, draft: Draft, key: str, plans: Mapping[str, ArrayPlan], source: JointSource
    ) -> Iterator["JointTask"]:
        grid = next(iter(plans.values())).grid
        for slab in Box.whole(grid.shape).slabs(grid.file_shape[0]):
            yield cls(draft, key, plans, slab.rows, source)

    def __call__(self, meter: Meter = _NO_METER) -> TaskResult:
        start, stop = self.rows
        with ExitStack() as open_files:
            appenders = {
                name: open_files.enter_context(closing(Appender(self.draft, plan, start)))
                for name, plan in self.plans.items()
            }
            summary = self.source.make(start, stop, lambda name, rows: appenders[name].append(rows), meter)
        files = {
            (appender.plan.path, file): record
            for appender in appenders.values()
            for file, record in appender.records.items()
        }
        return TaskResult(self.key, files, {start: summary})


FileTask = CopyTask | JointTask
