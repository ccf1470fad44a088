"""Stored arrays as they are, or converted slab by slab while they are read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.format import dtypes, quantized
from embzarr.format.boxes import Box, Shape
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.optimizer import block_mean


class View:
    """An array as it is stored. Views read on the calling thread, but for `take`."""

    def __init__(self, reader: ArrayReader) -> None:
        self.reader = reader
        self.shape, self.dtype = reader.grid.shape, reader.spec.dtype

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self.reader.grid.slabs(box, max_bytes // dtypes.stored(self.dtype).itemsize)

    def read_into(self, box: Box, out: NDArray) -> None:
        """Fill `out` with values in the stored type of `dtype`."""
        self.reader.read_into(box, out)

    def take(self, rows: NDArray) -> NDArray:
        """Whole rows in any order, in the stored type."""
        return self.reader.take(rows, Box.whole(self.shape))

    def read(self, box: Box) -> NDArray:
        out = np.empty(box.sizes, dtypes.stored(self.dtype))
        self.read_into(box, out)
        return out

    def lend(self, box: Box) -> AbstractContextManager[NDArray]:
        return nullcontext(self.read(box))

    def rows(self, start: int, stop: int) -> NDArray:
        """Whole rows, in the type that NumPy reads return."""
        return dtypes.to_readable(self.read(Box.whole(self.shape).with_rows(start, stop)), self.dtype)


def values_of(entry: Entry, readers: Mapping[str, ArrayReader]) -> View:
    if isinstance(entry, TableEntry) and entry.bits:
        return DequantizedView([View(readers[name]) for name in quantized.PARTS], entry.shape, entry.bits)
    return View(readers[entry.value_path])


class DequantizedView(View):
    def __init__(self, parts: Sequence[View], shape: Shape, bits: int) -> None:
        super().__init__(parts[0].reader)
        self.shape, self.dtype = shape, "float32"
        self.parts, self.bits = parts, bits

    def read_into(self, box: Box, out: NDArray) -> None:
        out[...] = self._decode([part.rows(*box.rows) for part in self.parts])[
            :, box.offsets[1] : box.ends[1]
        ]

    def take(self, rows: NDArray) -> NDArray:
        return self._decode([part.take(rows) for part in self.parts])

    def _decode(self, parts: Sequence[NDArray]) -> NDArray:
        codes, scale, bias = parts
        return quantized.dequantize(codes, scale, bias, self.bits, self.shape[1])


class RegroupedView(View):
    """A row-wise second moment under other column bounds."""

    def __init__(self, saved: View, saved_bounds: Shape, bounds: Shape) -> None:
        super().__init__(saved.reader)
        self.shape, self.dtype = (saved.shape[0], len(bounds) - 1), "float64"
        self._saved, self._saved_bounds, self._bounds = saved, saved_bounds, bounds

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return super().slabs(box, max_bytes // self._saved.shape[1])

    def read_into(self, box: Box, out: NDArray) -> None:
        out[...] = self._regroup(self._saved.rows(*box.rows), range(box.offsets[1], box.ends[1]))

    def take(self, rows: NDArray) -> NDArray:
        return self._regroup(
            dtypes.to_readable(self._saved.take(rows), self._saved.dtype), range(self.shape[1])
        )

    def _regroup(self, saved: NDArray, blocks: range) -> NDArray:
        return np.stack(
            [block_mean(saved, self._saved_bounds, *self._bounds[b : b + 2]) for b in blocks], axis=1
        )


class MovedView(View):
    """Chosen rows of another view, placed one after another from the row `start`."""

    def __init__(self, saved: View, rows: NDArray, start: int) -> None:
        super().__init__(saved.reader)
        self.shape, self.dtype = (start + len(rows), *saved.shape[1:]), saved.dtype
        self._saved, self._rows, self._start = saved, rows, start

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return super().slabs(
            box.overlap(Box.whole(self.shape).with_rows(self._start, self.shape[0])), max_bytes
        )

    def read_into(self, box: Box, out: NDArray) -> None:
        start, stop = box.rows
        values = self._saved.take(self._rows[start - self._start : stop - self._start])
        out[...] = values[(slice(None), *box.within(Box.whole(self.shape))[1:])]
