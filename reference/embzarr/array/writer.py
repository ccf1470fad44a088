"""Write chunk files: the chunks, the table of their CRCs, then Zarr's index."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from embzarr.array import codecs
from embzarr.array.chunk_file import packed_index
from embzarr.array.codecs import CRC_BYTES
from embzarr.array.source import ArraySource
from embzarr.format import dtypes
from embzarr.format.array_manifest import ArrayManifest, FileRecord, file_name
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import ArraySpec
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.grid import Grid
from embzarr.parallel import Meter
from embzarr.storage.base import Buffer, Draft, OutputFile

BATCH_BYTES = 2 * 2**20
"""Small enough that the bytes are still in cache between their CRC and the system call."""


@dataclass(frozen=True)
class ArrayPlan:
    """An array that is about to be written. The files that are encoded must be single columns of chunks."""

    path: str
    spec: ArraySpec
    grid: Grid
    compression: str | None = None
    like: ArrayManifest | None = None
    """Set where files are copied from a stored array, whose layout then holds. Its files are left out."""

    @classmethod
    def of_copy(cls, path: str, original: ArrayManifest) -> "ArrayPlan":
        return cls(path, original.spec, original.grid, like=replace(original, files=()))

    @property
    def itemsize(self) -> int:
        return dtypes.stored(self.spec.dtype).itemsize

    @property
    def compressor(self) -> Json | None:
        return self.like.compressor if self.like else codecs.compressor_for(self.compression, self.itemsize)

    def file_path(self, file: int) -> str:
        return f"{self.path}/{file_name(self.grid, file, self.like.separator if self.like else '.')}"

    def batches(self, box: Box) -> Iterable[Box]:
        return self.grid.slabs(box, BATCH_BYTES // self.itemsize)

    def manifest(self, files: Sequence[FileRecord]) -> ArrayManifest:
        if self.like:
            return replace(self.like, files=files)
        return ArrayManifest(self.spec, self.grid, files, self.compressor)


def write_file(
    draft: Draft, plan: ArrayPlan, file: int, source: ArraySource, meter: Meter | None = None
) -> FileRecord:
    counted: set[Box] = set()  # `fill` starts anew if an upload fails

    def fill(sink: OutputFile) -> FileRecord:
        encoder = FileEncoder(sink, plan)
        for batch in plan.batches(plan.grid.file_box(file)):
            values = source.read(batch)
            encoder.append(values)
            if meter and batch not in counted:
                counted.add(batch)
                meter.advance(values.nbytes)
        return encoder.finish()

    return draft.write(plan.file_path(file), fill)


class FileEncoder:
    def __init__(self, sink: OutputFile, plan: ArrayPlan) -> None:
        self._sink = sink
        self._grid = plan.grid
        self._compressor = plan.compressor
        self._chunk_bytes = math.prod(plan.grid.chunk_shape) * plan.itemsize
        self._crcs: list[NDArray] = []
        self._lengths: list[int] = []

    def append(self, rows: NDArray) -> None:
        """Add the next rows: whole chunks, but for the array's last rows."""
        height, *widths = self._grid.chunk_shape
        whole = len(rows) // height * height if list(rows.shape[1:]) == widths else 0
        if whole:
            self._write_chunks(np.ascontiguousarray(rows[:whole]))
        if len(edge := rows[whole:]):
            padded = np.zeros((ceil_div(len(edge), height) * height, *widths), rows.dtype)
            padded[tuple(map(slice, edge.shape))] = edge
            self._write_chunks(padded)

    def _write_chunks(self, values: NDArray) -> None:
        views = codecs.split(codecs.byte_view(values), self._chunk_bytes)
        chunks: list[Buffer] = [
            codecs.compress(self._compressor, v) if self._compressor else v for v in views
        ]
        crcs = codecs.crcs_of(chunks)
        buffers: list[Buffer] = [b""] * (2 * len(chunks))
        buffers[::2] = chunks
        buffers[1::2] = codecs.split(codecs.byte_view(crcs), CRC_BYTES)  # each CRC follows its chunk
        self._sink.write(buffers)
        self._crcs.append(crcs)
        self._lengths += map(len, chunks)

    def finish(self) -> FileRecord:
        crcs, lengths = np.concatenate(self._crcs), np.array(self._lengths) + CRC_BYTES
        tail = crcs.tobytes() + packed_index(lengths, self._grid.chunks_per_file[0])[0]
        self._sink.write([tail])
        return FileRecord(sum(self._lengths) + CRC_BYTES * len(crcs) + len(tail), codecs.file_digest(crcs))


class Appender:
    """Writes an array whose rows arrive in order, in blocks of any height."""

    def __init__(self, draft: Draft, plan: ArrayPlan, start: int = 0) -> None:
        """The row `start` must be the first of a file."""
        self.plan = plan
        self._draft = draft
        self._open_files = ExitStack()
        self._encoders: dict[int, FileEncoder] = {}
        self.records: dict[int, FileRecord] = {}
        """Of the files that are finished."""
        self._written = start
        self._held: NDArray | None = None

    def append(self, rows: NDArray) -> None:
        height = self.plan.grid.chunk_shape[0]
        if self._held is not None:
            needed = height - len(self._held)
            first, rows = np.concatenate([self._held, rows[:needed]]), rows[needed:]
            self._held = None
            self.append(first)
        is_last = self._written + len(rows) == self.plan.grid.shape[0]
        ready = len(rows) if is_last else len(rows) // height * height
        if ready:
            self._write(rows[:ready])
        if ready < len(rows):
            self._held = rows[ready:].copy()

    def _write(self, rows: NDArray) -> None:
        grid = self.plan.grid
        box = Box.whole(grid.shape).with_rows(self._written, self._written + len(rows))
        for batch in self.plan.batches(box):
            for file in grid.files_touching(batch):
                if file not in self._encoders:
                    sink = self._open_files.enter_context(self._draft.create(self.plan.file_path(file)))
                    self._encoders[file] = FileEncoder(sink, self.plan)
                self._encoders[file].append(rows[batch.overlap(grid.file_box(file)).within(box)])
            if batch.ends[0] % grid.file_shape[0] == 0 or batch.ends[0] == grid.shape[0]:
                with self._open_files:
                    self.records |= {file: encoder.finish() for file, encoder in self._encoders.items()}
                self._encoders = {}
        self._written += len(rows)

    def close(self) -> None:
        self._open_files.close()
