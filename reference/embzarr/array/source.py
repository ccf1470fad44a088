"""`ArraySource`, anything that boxes or rows are read from, and the sources that convert another one."""

import copy
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from embzarr.errors import UsageError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, ceil_div
from embzarr.format.optimizer import block_mean
from embzarr.format.ranges import RowRanges
from embzarr.parallel import SMALL_BYTES, THREADS, run_tasks
from embzarr.workers import StaysHere

TASK_BYTES = 16 * 2**20
WIDE_ROW = 2**20
"""A row of more values than this is read in pieces."""
SUSPECT_BYTES = 2**36
"""Probe an array that claims more before making plans of a size that follows from it."""
MOST_IN_WHOLE_ROW = 2**22
_MOST_IN_BLOCK = 2**24
_SCAN_BYTES = 2 * 2**20
_DECODED_VALUES = 2**20


class TooLargeError(UsageError, MemoryError):
    """What was asked for does not fit in memory."""


Rows = range | NDArray


Damaged = Callable[["ArraySource"], RowRanges]
"""The rows of a stored array that cannot be read."""


class Lineage(NamedTuple):
    """Where values come from. Sources with the same `whole` differ only in rows that either patches."""

    whole: Hashable
    patched: Callable[[int, int], NDArray] = lambda start, stop: np.empty(0, np.int64)
    """The patched rows of a run."""


class ArraySource(ABC):
    """Values come in the stored type of `dtype`. Several threads may read at once."""

    shape: Shape
    """A scalar has the shape (1,), as it has in a file."""
    dtype: str
    reads_in_place = False
    """`read_into` needs next to no memory of its own."""
    scans_in_place = False
    """A scan from the top of a chunk shows the chunks where they were read."""

    is_read_in_order = False
    """It is cheap only if one thread reads it from the top."""

    def lineage(self) -> Lineage | None:
        return None

    def lost(self, damaged: Damaged) -> RowRanges:
        """The rows that cannot be read, given those of the stored arrays that they come from."""
        return RowRanges()

    def only(self, start: int, stop: int) -> "ArraySource":
        """The same for these rows, and cheaper to send to a worker if it holds much for others."""
        return self

    @property
    def itemsize(self) -> int:
        return dtypes.stored(self.dtype).itemsize

    @property
    def whole(self) -> Box:
        return Box.whole(self.shape)

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape[1:])

    def probe(self) -> None:
        """Read one value. A manifest can claim any shape, so do this before blaming a size."""
        self.read(Box.whole(tuple(min(1, length) for length in self.shape)))

    def empty(self, shape: Shape) -> NDArray:
        """Memory for some of the values."""
        try:
            return np.empty(shape, dtypes.stored(self.dtype))
        except (MemoryError, ValueError):
            self.probe()
            raise TooLargeError(
                f"{shape} {self.dtype} values do not fit in memory; read them in parts"
            ) from None

    @abstractmethod
    def read(self, box: Box) -> NDArray:
        """Read on the calling thread. The result may be the source's own memory, so do not change it."""

    def read_into(self, box: Box, out: NDArray) -> None:
        out[...] = self.read(box)

    def scan(self, start: int, stop: int) -> Iterator[NDArray]:
        """Whole rows in order, as [runs, rows of a run, ...], in memory that is then reused."""
        for slab in self.slabs(self.whole.with_rows(start, stop), _SCAN_BYTES):
            yield self.read(slab)[None]

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        """Read rows in any order. `span` bounds the other axes."""
        span = span or self.whole
        out = self.empty((len(rows), *span.sizes[1:]))
        for place, row in enumerate(rows.tolist()):
            self.read_into(span.with_rows(row, row + 1), out[place : place + 1])
        return out

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        """Cut a box into runs of rows that are cheap to read one by one."""
        if box.volume:
            yield from box.slabs(max(1, max_bytes // (self.itemsize * math.prod(box.sizes[1:]))))


class InPlaceSource(ArraySource):
    """One that reads straight into the memory that it is given."""

    reads_in_place = True

    def read(self, box: Box) -> NDArray:
        out = self.empty(box.sizes)
        self.read_into(box, out)
        return out

    @abstractmethod
    def read_into(self, box: Box, out: NDArray) -> None: ...


def read_in_parallel(source: ArraySource, box: Box, threads: int) -> NDArray:
    out = source.empty(box.sizes)
    slabs = source.slabs(box, TASK_BYTES)
    run_tasks((partial(source.read_into, slab, out[slab.within(box)]) for slab in slabs), threads)
    return out


def read_rows(source: ArraySource, start: int, stop: int) -> NDArray:
    """Whole rows, in the type that NumPy reads return."""
    return dtypes.to_readable(source.read(source.whole.with_rows(start, stop)), source.dtype)


def read_chosen(source: ArraySource, rows: Rows) -> NDArray:
    if isinstance(rows, range):
        return source.read(source.whole.with_rows(rows.start, rows.stop))
    return source.take(rows)


def column_blocks(slab: Box) -> Iterator[Box]:
    """Cut a run of rows across, in C order, into blocks of a bounded size. Nearly always that is one."""
    if not slab.volume:
        return
    most = max(1, min(WIDE_ROW, _MOST_IN_BLOCK // slab.sizes[0]))
    if math.prod(slab.sizes[1:]) <= most:
        yield slab
        return
    axis = next(axis for axis in range(1, len(slab.sizes)) if slab.sizes[axis] > 1)
    step = max(1, most // math.prod(slab.sizes[axis + 1 :]))
    for start in range(slab.offsets[axis], slab.ends[axis], step):
        offsets, sizes = list(slab.offsets), list(slab.sizes)
        offsets[axis], sizes[axis] = start, min(step, slab.ends[axis] - start)
        yield from column_blocks(Box(tuple(offsets), tuple(sizes)))


def check_whole_rows(source: ArraySource, purpose: str, key: str) -> None:
    """For the few uses that cannot take a row in pieces."""
    if source.width > MOST_IN_WHOLE_ROW:
        source.probe()
        message = f"for {purpose}, a row may have {MOST_IN_WHOLE_ROW:,} values at most, not {source.width:,}"
        raise UsageError(message, table=key)


def whole_row_slabs(source: ArraySource, max_bytes: int, rows: Box | None = None) -> Iterator[Box]:
    """Like `slabs`, but of a bounded size even where the chunks are very tall."""
    for slab in source.slabs(rows or source.whole, max_bytes):
        yield from slab.slabs(max(1, _MOST_IN_BLOCK // source.width), origin=slab.offsets[0])


class ReusedMemory(threading.local):
    """Memory that each thread uses over and over. Touching fresh memory costs more than reading into it."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReusedMemory, ()

    def array(self, shape: Shape, dtype: DTypeLike = np.float32) -> NDArray:
        """It takes the place of the last one that this thread was given."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._memory):
            self._memory = np.empty(size, np.uint8)
        return self._memory[:size].view(dtype).reshape(shape)

    def read(self, source: ArraySource, box: Box) -> NDArray:
        """For boxes of a bounded size."""
        if not source.reads_in_place:
            return source.read(box)
        out = self.array(box.sizes, dtypes.stored(source.dtype))
        if not source.scans_in_place or box.sizes[1:] != source.shape[1:]:
            source.read_into(box, out)
            return out
        done = 0  # a scan holds the interpreter for less of its time, which matters where all cores work
        for runs in source.scan(*box.rows):
            end = done + runs.shape[0] * runs.shape[1]
            out[done:end].reshape(runs.shape)[...] = runs
            done = end
        return out


class InMemory(ArraySource):
    def __init__(self, values: NDArray, dtype: str) -> None:
        """`values` are in the stored type of `dtype`."""
        self._values = np.atleast_1d(values)
        self.shape, self.dtype = self._values.shape, dtype

    def for_worker(self) -> tuple[Any, ...]:
        if self._values.nbytes > SMALL_BYTES:
            raise StaysHere
        return InMemory, (self._values, self.dtype)

    def read(self, box: Box) -> NDArray:
        return self._values[box.within(self.whole)]

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        values: NDArray = self._values[rows][:, *(span or self.whole).within(self.whole)[1:]]
        return values


class Dequantized(ArraySource):
    def __init__(self, parts: Sequence[ArraySource], shape: Shape, bits: int) -> None:
        """`parts` are the codes, the scale and the bias."""
        self.shape, self.dtype = shape, "float32"
        self.parts, self.bits = parts, bits

    def lineage(self) -> Lineage | None:
        parts = [lineage for part in self.parts if (lineage := part.lineage())]
        if len(parts) < len(self.parts):
            return None
        return Lineage(
            tuple(part.whole for part in parts),
            lambda start, stop: reduce(np.union1d, (part.patched(start, stop) for part in parts)),
        )

    def read(self, box: Box) -> NDArray:
        codes, *per_row = self.parts
        return self._decode(
            [codes.read(self._in_codes(box)), *(read_rows(each, *box.rows) for each in per_row)], box
        )

    def scan(self, start: int, stop: int) -> Iterator[NDArray]:
        codes, *per_row = self.parts
        widened = [read_rows(each, start, stop).astype(np.float32) for each in per_row]
        scratch, done = ReusedMemory(), 0
        for runs in codes.scan(start, stop):
            step = max(1, _DECODED_VALUES // (runs.shape[1] * self.width))
            for part in np.split(runs, range(step, len(runs), step)):
                rows = slice(done, done + part.shape[0] * part.shape[1])
                done = rows.stop
                scale, bias = (each[rows].reshape(part.shape[:2]) for each in widened)
                out = scratch.array((*part.shape[:2], self.width))
                yield quantized.dequantize(part, scale, bias, self.bits, self.width, out)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        codes, *per_row = self.parts
        span = span or self.whole
        return self._decode(
            [codes.take(rows, self._in_codes(span)), *(each.take(rows) for each in per_row)], span
        )

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self.parts[0].slabs(box, max_bytes // self.itemsize)

    def _in_codes(self, box: Box) -> Box:
        first = box.offsets[1] * self.bits // 8
        return Box((box.offsets[0], first), (box.sizes[0], ceil_div(box.ends[1] * self.bits, 8) - first))

    def _decode(self, parts: Sequence[NDArray], span: Box) -> NDArray:
        codes, scale, bias = parts
        skipped = span.offsets[1] % (8 // self.bits)
        return quantized.dequantize(codes, scale, bias, self.bits, skipped + span.sizes[1])[:, skipped:]


class Regrouped(ArraySource):
    """A row-wise second moment under other column bounds."""

    def __init__(self, saved: ArraySource, saved_bounds: Shape, bounds: Shape) -> None:
        self.shape, self.dtype = (saved.shape[0], len(bounds) - 1), "float64"
        self._saved, self._saved_bounds, self._bounds = saved, saved_bounds, bounds

    def lineage(self) -> Lineage | None:
        saved = self._saved.lineage()
        return saved._replace(whole=(saved.whole, self._saved_bounds, self._bounds)) if saved else None

    def read(self, box: Box) -> NDArray:
        return self._regroup(read_rows(self._saved, *box.rows), box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._regroup(
            dtypes.to_readable(self._saved.take(rows), self._saved.dtype), span or self.whole
        )

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        saved_bytes = max_bytes * self._saved.itemsize // self.itemsize
        return self._saved.slabs(box, saved_bytes // self._saved.shape[1])

    def _regroup(self, saved: NDArray, span: Box) -> NDArray:
        out = np.empty((len(saved), span.sizes[1]), np.float64)
        for column, block in enumerate(range(span.offsets[1], span.ends[1])):
            out[:, column] = block_mean(saved, self._saved_bounds, *self._bounds[block : block + 2])
        return out


class RowSlice(ArraySource):
    """`height` rows of another source, from the row `start`."""

    def __init__(self, whole: ArraySource, start: int, height: int) -> None:
        self.shape, self.dtype = (height, *whole.shape[1:]), whole.dtype
        self._whole, self._start = whole, start

    def read(self, box: Box) -> NDArray:
        return self._whole.read(box.with_rows(*(self._start + row for row in box.rows)))

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._whole.take(self._start + rows, span)


class ChosenRows(ArraySource):
    """Chosen rows of another source, one after another."""

    def __init__(self, whole: ArraySource, rows: NDArray) -> None:
        self.shape, self.dtype = (len(rows), *whole.shape[1:]), whole.dtype
        self._whole, self._rows, self._first = whole, rows, 0

    def only(self, start: int, stop: int) -> "ChosenRows":
        part = copy.copy(self)
        part._rows, part._first = self._rows[start:stop], start
        return part

    def read(self, box: Box) -> NDArray:
        start, stop = box.rows
        return self._whole.take(self._rows[start - self._first : stop - self._first], box)


class Zeros(ArraySource):
    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype

    def read(self, box: Box) -> NDArray:
        return np.zeros(box.sizes, dtypes.stored(self.dtype))


class Zeroed(ArraySource):
    """Another source with zeros in some rows. Those are never read, so they may be damaged."""

    def __init__(self, source: ArraySource, rows: RowRanges) -> None:
        self.shape, self.dtype, self.source, self.rows = source.shape, source.dtype, source, rows

    def only(self, start: int, stop: int) -> "Zeroed":
        return Zeroed(self.source.only(start, stop), self.rows.within(start, stop))

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self.source.slabs(box, max_bytes)

    def read(self, box: Box) -> NDArray:
        return self.take(np.arange(*box.rows), box) if self.rows.within(*box.rows) else self.source.read(box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        out = np.zeros((len(rows), *(span or self.whole).sizes[1:]), dtypes.stored(self.dtype))
        kept = ~self.rows.contains(rows)
        out[kept] = self.source.take(rows[kept], span)
        return out


class Retained(ArraySource):
    """Another source, which is read whole when it is first needed, and never again."""

    def __init__(self, source: ArraySource) -> None:
        self.shape, self.dtype, self._source = source.shape, source.dtype, source
        self._values: InMemory | None = None
        self._lock = threading.Lock()

    def lineage(self) -> Lineage | None:
        return self._source.lineage()

    def read(self, box: Box) -> NDArray:
        return self._held().read(box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._held().take(rows, span)

    def _held(self) -> InMemory:
        with self._lock:
            if not self._values:
                values = read_in_parallel(self._source, self.whole, THREADS)
                self._values = InMemory(values, self.dtype)
            return self._values
