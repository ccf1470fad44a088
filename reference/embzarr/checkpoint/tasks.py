"""The tasks that write chunk files. Each has files of its own, and may run anywhere, even twice at once."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.chunk_file import record_of_file
from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.patched import Patched
from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, ReusedMemory
from embzarr.array.writer import Appender, ArrayPlan, write_file
from embzarr.errors import InvalidCheckpointError, StorageError
from embzarr.format.array_manifest import FileRecord
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.grid import Grid
from embzarr.parallel import Meter
from embzarr.storage.base import Draft, OutputFile

ChunkFiles = dict[tuple[str, int], FileRecord]
"""By the array's path and the file's number."""


def files_of(appenders: Iterable[Appender]) -> ChunkFiles:
    return {(each.plan.path, file): record for each in appenders for file, record in each.records.items()}


class Written(NamedTuple):
    files: ChunkFiles
    summary: Any = None
    """What a `JointSource` found."""


class Target(NamedTuple):
    """Where tasks write, and how."""

    draft: Draft
    is_resumed: bool = False
    """A file may be there already."""
    is_hashed: bool = False
    """Each file gets a SHA-256. One that is encoded is read back for that, and compared with its source."""

    def read_back(self, plan: ArrayPlan, file: int, record: FileRecord) -> tuple[FileRecord, int]:
        """One pass checks a file, hashes it, and gives the CRC of its values."""
        manifest = plan.manifest([record] * plan.grid.file_count)  # only this file is read
        box, memory, crc, rows_done = plan.grid.file_box(file), ReusedMemory(), 0, 0

        def add(chunks: NDArray) -> None:
            nonlocal crc, rows_done
            padded = memory.array(chunks.shape, chunks.dtype)
            padded[...] = chunks
            rows = padded.reshape(-1, *chunks.shape[2:])
            values = rows[(slice(box.sizes[0] - rows_done), *map(slice, box.sizes[1:]))]
            crc, rows_done = _crc(values, crc), rows_done + len(values)

        reader = ArrayReader(self.draft.readable(), plan.path, manifest)
        return record._replace(sha256=reader.read_file(file, hashing=self.is_hashed, use=add)), crc

    def finished(self, plan: ArrayPlan, file: int) -> tuple[FileRecord, int] | None:
        """As `read_back`, for a whole file that an earlier attempt has left."""
        if not self.is_resumed:
            return None
        try:
            with self.draft.readable().open(plan.file_path(file)) as source:
                record = record_of_file(source, plan.grid, file)
            return self.read_back(plan, file, record)
        except (InvalidCheckpointError, FileNotFoundError, EOFError):
            return None


def _crc(values: NDArray, so_far: int) -> int:
    return int(crc32c(byte_view(np.ascontiguousarray(values)), so_far))


@dataclass(frozen=True)
class CopyTask:
    """Copies the bytes of a stored file, and checks them on the way."""

    target: Target
    path: str
    """Of the new array."""
    file: int
    source: ArrayReader

    def __call__(self, meter: Meter) -> Written:
        draft, source, file = self.target.draft, self.source, self.file
        copy = ArrayReader(draft.readable(), self.path, source.manifest)

        def fill(sink: OutputFile) -> str | None:
            return source.read_file(file, hashing=self.target.is_hashed, copy=lambda data: sink.write([data]))

        def kept_or_copied() -> str | None:
            if self.target.is_resumed:
                with suppress(InvalidCheckpointError):
                    sha256 = copy.read_file(file, hashing=self.target.is_hashed, copy=len)
                    draft.keep(copy.file_path(file))
                    return sha256
            return draft.write(copy.file_path(file), fill)

        sha256 = kept_or_copied()
        meter.advance(source.grid.file_box(file).volume * source.itemsize)
        return Written({(self.path, file): source.manifest.files[file]._replace(sha256=sha256)})


@dataclass(frozen=True)
class EncodeTask:
    """Writes one chunk file from any source."""

    target: Target
    plan: ArrayPlan
    file: int
    source: ArraySource

    def __call__(self, meter: Meter) -> Written:
        return Written({(self.plan.path, self.file): self._kept(meter) or self._written(meter)})

    def _kept(self, meter: Meter) -> FileRecord | None:
        if not (found := self.target.finished(self.plan, self.file)):
            return None
        record, crc = found
        box = self.plan.grid.file_box(self.file)
        # The work's identity pins a checkpoint's values. Any other source may have changed since.
        if not isinstance(self.source, ArrayReader | Patched):
            source = _Checksummed(self.source)
            for batch in self.plan.batches(box):
                source.read(batch)
            if source.crc != crc:
                return None
        meter.advance(box.volume * self.plan.itemsize)
        self.target.draft.keep(self.plan.file_path(self.file))
        return record

    def _written(self, meter: Meter) -> FileRecord:
        target, plan, file = self.target, self.plan, self.file
        if not target.is_hashed:
            return write_file(target.draft, plan, file, self.source, meter)
        source = _Checksummed(self.source)
        record, crc = target.read_back(plan, file, write_file(target.draft, plan, file, source, meter))
        if crc != source.crc:
            target.draft.write(plan.file_path(file), lambda _: None)  # or a later attempt would keep it
            message = "the copy does not read back as the source did"
            raise StorageError(message, file=plan.file_path(file), rows=plan.grid.file_box(file).rows)
        return record


class _Checksummed(ArraySource):
    """Keeps the checksum of all the values that are read. Each read reuses the memory of the one before."""

    def __init__(self, source: ArraySource) -> None:
        self.shape, self.dtype = source.shape, source.dtype
        self._source, self._memory = source, ReusedMemory()
        self.crc, self._next_row = 0, 0

    def read(self, box: Box) -> NDArray:
        if box.offsets[0] < self._next_row:  # the file is being written again
            self.crc = 0
        values, self._next_row = self._memory.read(self._source, box), box.ends[0]
        self.crc = _crc(values, self.crc)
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

    target: Target
    plans: Mapping[str, ArrayPlan]
    rows: tuple[int, int]
    source: JointSource

    def __call__(self, meter: Meter) -> Written:
        return self._kept(meter) or self._written(meter)

    def _files(self, plan: ArrayPlan) -> list[int]:
        return plan.grid.files_touching(Box.whole(plan.grid.shape).with_rows(*self.rows))

    def _kept(self, meter: Meter) -> Written | None:
        """The values are made again, as their summary is in no file."""
        found = {}
        for plan in self.plans.values():
            first, *others = self._files(plan)
            if others or not (each := self.target.finished(plan, first)):
                return None
            found[plan.path, first] = each
        crcs: dict[str, int] = defaultdict(int)

        def add(name: str, rows: NDArray) -> None:
            crcs[self.plans[name].path] = _crc(rows, crcs[self.plans[name].path])

        summary = self.source.make(*self.rows, add, meter)
        if any(crcs[path] != crc for (path, _), (_, crc) in found.items()):
            return None
        for plan in self.plans.values():
            self.target.draft.keep(plan.file_path(self._files(plan)[0]))
        return Written({place: record for place, (record, _) in found.items()}, summary)

    def _written(self, meter: Meter) -> Written:
        with ExitStack() as open_files:
            appenders = {
                name: open_files.enter_context(closing(Appender(self.target.draft, plan, self.rows[0])))
                for name, plan in self.plans.items()
            }
            summary = self.source.make(*self.rows, lambda name, rows: appenders[name].append(rows), meter)
        return Written(files_of(appenders.values()), summary)
