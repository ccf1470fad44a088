"""Tensors that stay in their files until read: another tool's, and those on their way to one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.errors import InvalidCheckpointError
from embzarr.foreign.files import ByteRange, Unpacked
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, tiles
from embzarr.storage.base import InputFile

_SMALL_READ_BYTES = 2**14
_COMPARED_ELEMENTS = 2**19


class StoredBox(NamedTuple):
    """A box of a tensor, and where its elements are."""

    box: Box
    rank: int
    data: ByteRange
    strides: Shape
    first: int = 0
    """Where the box begins in `data`. Like the strides, it counts elements."""

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last, for a box that has any."""
        return 1 + sum((n - 1) * step for n, step in zip(self.box.sizes, self.strides, strict=True))

    def part(self, box: Box) -> Self:
        steps = zip(box.offsets, self.box.offsets, self.strides, strict=True)
        return self._replace(box=box, first=self.first + sum((a - b) * step for a, b, step in steps))

    def placed_at(self, box: Box, strides: Shape | None = None) -> Self:
        """The same elements as a box of another array."""
        return self._replace(box=box, strides=strides or self.strides)


class ForeignArray(ArraySource):
    """A tensor in another tool's files. Nothing that was read can be trusted until `check` has passed."""

    def __init__(self, shape: Shape, dtype: str, parts: Sequence[StoredBox], sharded: bool = False) -> None:
        """`sharded` is for a tensor known to have been so, as opposed to one that every rank could hold."""
        self.tensor_shape, self.shape, self.dtype = shape, shape or (1,), dtype
        self.size, self.sharded = math.prod(shape), sharded
        self.parts = parts
        self.filled = [part for part in parts if part.box.volume]

    @classmethod
    def contiguous(
        cls, shape: Shape, dtype: str, data: ByteRange, rank: int = 0, order: str = "C", first: int = 0
    ) -> Self:
        """The tensor fills `data` from its element `first`."""
        if data.length != (first + math.prod(shape)) * dtypes.stored(dtype).itemsize:
            raise ValueError(f"{data.length:,} bytes cannot be a {dtype} tensor of shape {shape}")
        faster = [shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape))]
        return cls(
            shape, dtype, [StoredBox(Box.whole(shape), rank, data, tuple(map(math.prod, faster)), first)]
        )

    @classmethod
    def tiled(cls, shape: Shape, dtype: str, parts: Sequence[StoredBox], sharded: bool = False) -> Self:
        """Refuses parts that do not hold every element exactly once."""
        if not _is_tiling(shape, [part.box for part in parts]):
            raise InvalidCheckpointError(f"its pieces overlap or leave a gap in the shape {shape}")
        return cls(shape, dtype, parts, sharded)

    def read(self, box: Box) -> NDArray:
        wanted = box if self.tensor_shape else Box((), ())
        values = np.empty(wanted.sizes, dtypes.stored(self.dtype))
        for stored in self._touching(wanted):
            part = stored.part(stored.box.overlap(wanted))
            if part.box.volume:
                with part.data.files.open(part.data.file) as file:
                    _fill(values, wanted, part, file)
        return values.reshape(box.sizes)

    def check(self) -> None:
        for data in dict.fromkeys(part.data for part in self.parts):
            data.check()

    def checked_values(self) -> NDArray:
        values = self.read(self.whole).reshape(self.tensor_shape)
        self.check()
        return values

    def tolist(self) -> Any:
        return dtypes.to_readable(self.checked_values(), self.dtype).tolist()

    def column(self, number: int) -> "ForeignArray":
        """Of a matrix, as a vector."""
        rows, parts = self.shape[0], []
        for stored in self.filled:
            box = stored.box.overlap(Box((0, number), (rows, 1)))
            if box.volume:
                in_vector = Box(box.offsets[:1], box.sizes[:1])
                parts.append(stored.part(box).placed_at(in_vector, stored.strides[:1]))
        return ForeignArray((rows,), self.dtype, parts)

    def same_bytes(self, other: "ForeignArray") -> bool:
        if (self.tensor_shape, self.dtype) != (other.tensor_shape, other.dtype):
            return False
        boxes = _small_boxes(self.whole, _COMPARED_ELEMENTS)
        return all(self.read(box).tobytes() == other.read(box).tobytes() for box in boxes)

    @cached_property
    def _row_ranges(self) -> NDArray:
        return np.array([part.box.rows for part in self.filled], np.int64)

    def _touching(self, box: Box) -> list[StoredBox]:
        if len(self.filled) < 2:
            return self.filled
        start, stop = box.rows
        overlaps = (self._row_ranges[:, 0] < stop) & (self._row_ranges[:, 1] > start)
        return [self.filled[index] for index in np.flatnonzero(overlaps)]


def stacked(arrays: list[ForeignArray]) -> ForeignArray:
    """One below another. A scalar is one row."""
    (height, *others), parts = arrays[0].shape, []
    for number, array in enumerate(arrays):
        for part in array.filled:
            box = part.box if array.tensor_shape else Box.whole((1,))
            start, stop = (row + number * height for row in box.rows)
            parts.append(part.placed_at(box.with_rows(start, stop), part.strides or (0,)))
    return ForeignArray((len(arrays) * height, *others), arrays[0].dtype, parts)


def _is_tiling(shape: Shape, boxes: list[Box]) -> bool:
    if not all(len(box.offsets) == len(box.sizes) == len(shape) for box in boxes):
        return False
    whole, filled = Box.whole(shape), [box for box in boxes if box.volume]
    if any(box.overlap(whole) != box for box in filled) or sum(box.volume for box in filled) != whole.volume:
        return False
    return len(filled) < 2 or tiles(shape, *np.array(filled, np.int64).swapaxes(0, 1))


def _fill(values: NDArray, box: Box, part: StoredBox, file: InputFile | Unpacked) -> None:
    sizes, itemsize, extent = part.box.sizes, values.itemsize, part.extent
    if extent > 2 * part.box.volume and extent * itemsize > _SMALL_READ_BYTES:
        # Most of the extent is not wanted, as in a few rows of a column-major array.
        long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
        for half in _halves(part.box, max(long_axes, key=lambda axis: part.strides[axis])):
            _fill(values, box, part.part(half), file)
        return
    data = part.data.read(file, part.first * itemsize, extent * itemsize)
    dtype = values.dtype.newbyteorder(">") if part.data.big_endian else values.dtype
    strides = [step * itemsize for step in part.strides]
    values[part.box.within(box)] = np.ndarray(sizes, dtype, data, strides=strides)


def _halves(box: Box, axis: int) -> tuple[Box, Box]:
    def with_axis(numbers: Shape, number: int) -> Shape:
        return (*numbers[:axis], number, *numbers[axis + 1 :])

    start, size, half = box.offsets[axis], box.sizes[axis], box.sizes[axis] // 2
    second = Box(with_axis(box.offsets, start + half), with_axis(box.sizes, size - half))
    return Box(box.offsets, with_axis(box.sizes, half)), second


def _small_boxes(box: Box, most_elements: int) -> Iterator[Box]:
    """They follow each other in C order."""
    if box.volume <= most_elements:
        yield box
        return
    for half in _halves(box, next(axis for axis, size in enumerate(box.sizes) if size > 1)):
        yield from _small_boxes(half, most_elements)


@dataclass(frozen=True)
class LazyTensor:
    """A checkpoint's array as a value of a state dict."""

    source: ArraySource
    shape: Shape
    """Unlike its source's, this is empty for a scalar."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.source.itemsize

    def boxes(self, max_bytes: int) -> Iterator[Box]:
        """Boxes of the source that follow each other in C order."""
        for slab in self.source.slabs(self.source.whole, max_bytes):
            yield from _small_boxes(slab, max_bytes // self.source.itemsize)
