"""`ArraySource`, anything that boxes or rows are read from, and the sources that convert another one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape
from embzarr.format.optimizer import block_mean
from embzarr.parallel import run_tasks

TASK_BYTES = 16 * 2**20


class ArraySource(ABC):
    """Values come in the stored type of `dtype`. Several threads may read at once."""

    shape: Shape
    """A scalar has the shape (1,), as it has in a file."""
    dtype: str

    @property
    def itemsize(self) -> int:
        return dtypes.stored(self.dtype).itemsize

    @property
    def whole(self) -> Box:
        return Box.whole(self.shape)

    @abstractmethod
    def read(self, box: Box) -> NDArray:
        """Read on the calling thread. The result may be the source's own memory, so do not change it."""

    def read_into(self, box: Box, out: NDArray) -> None:
        out[...] = self.read(box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        """Read rows in any order. `span` bounds the other axes."""
        span = span or self.whole
        out = np.empty((len(rows), *span.sizes[1:]), dtypes.stored(self.dtype))
        for place, row in enumerate(rows.tolist()):
            self.read_into(span.with_rows(row, row + 1), out[place : place + 1])
        return out

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        """Cut a box into runs of rows that are cheap to read one by one."""
        if box.volume:
            yield from box.slabs(max(1, max_bytes // (self.itemsize * math.prod(box.sizes[1:]))))


def read_in_parallel(source: ArraySource, box: Box, threads: int) -> NDArray:
    out = np.empty(box.sizes, dtypes.stored(source.dtype))
    slabs = source.slabs(box, TASK_BYTES)
    run_tasks((partial(source.read_into, slab, out[slab.within(box)]) for slab in slabs), threads)
    return out


def read_rows(source: ArraySource, start: int, stop: int) -> NDArray:
    """Whole rows, in the type that NumPy reads return."""
    return dtypes.to_readable(source.read(source.whole.with_rows(start, stop)), source.dtype)


class InMemory(ArraySource):
    def __init__(self, values: NDArray, dtype: str) -> None:
        """`values` are in the stored type of `dtype`."""
        self._values = np.atleast_1d(values)
        self.shape, self.dtype = self._values.shape, dtype

    def read(self, box: Box) -> NDArray:
        return self._values[box.within(self.whole)]


class Dequantized(ArraySource):
    def __init__(self, parts: Sequence[ArraySource], shape: Shape, bits: int) -> None:
        """`parts` are the codes, the scale and the bias."""
        self.shape, self.dtype = shape, "float32"
        self.parts, self.bits = parts, bits

    def read(self, box: Box) -> NDArray:
        return self._decode([read_rows(part, *box.rows) for part in self.parts], box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._decode([part.take(rows) for part in self.parts], span or self.whole)

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self.parts[0].slabs(box, max_bytes // self.itemsize)

    def _decode(self, parts: Sequence[NDArray], span: Box) -> NDArray:
        codes, scale, bias = parts
        return quantized.dequantize(codes, scale, bias, self.bits, span.ends[1])[:, span.offsets[1] :]


class Regrouped(ArraySource):
    """A row-wise second moment under other column bounds."""

    def __init__(self, saved: ArraySource, saved_bounds: Shape, bounds: Shape) -> None:
        self.shape, self.dtype = (saved.shape[0], len(bounds) - 1), "float64"
        self._saved, self._saved_bounds, self._bounds = saved, saved_bounds, bounds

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


class Moved(ArraySource):
    """Chosen rows of another source, placed one after another from the row `start`. It has none above."""

    def __init__(self, saved: ArraySource, rows: NDArray, start: int) -> None:
        self.shape, self.dtype = (start + len(rows), *saved.shape[1:]), saved.dtype
        self._saved, self._rows, self._start = saved, rows, start

    def read(self, box: Box) -> NDArray:
        start, stop = box.rows
        return self._saved.take(self._rows[start - self._start : stop - self._start], box)

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return super().slabs(box.overlap(self.whole.with_rows(self._start, self.shape[0])), max_bytes)
