"""A tensor that lies in pieces in a source's files, and can be read a box at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from embzarr.errors import InvalidCheckpointError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, tiles
from embzarr.importers.readers.payloads import Payload
from embzarr.storage.base import InputFile

ANY_RANK = -1
"""Stands for the writer of something that the source does not attribute to a rank."""
_SMALL_READ_BYTES = 2**14
_COMPARED_ELEMENTS = 2**19


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(sizes: Shape, strides: Shape) -> int:
    """The number of elements from the first to the last."""
    return 0 if 0 in sizes else 1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))


class Piece(NamedTuple):
    box: Box
    rank: int
    payload: Payload
    strides: Shape
    first: int = 0
    """Where the box begins in the payload. Like the strides, it counts elements."""

    def part(self, box: Box) -> "Piece":
        steps = zip(box.offsets, self.box.offsets, self.strides, strict=True)
        return self._replace(box=box, first=self.first + sum((a - b) * step for a, b, step in steps))


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: str
    pieces: Sequence[Piece]
    sharded: bool = False
    """Whether it is known to have been a sharded tensor, as opposed to one that every rank could hold."""

    @classmethod
    def contiguous(cls, shape: Shape, dtype: str, payload: Payload, rank: int = 0) -> Self:
        if payload.length != math.prod(shape) * dtypes.stored(dtype).itemsize:
            raise ValueError(f"{payload.length:,} bytes cannot be a {dtype} tensor of shape {shape}")
        return cls(shape, dtype, [Piece(Box.whole(shape), rank, payload, c_strides(shape))])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def filled(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.box.volume]

    def covered(self) -> Self:
        """Itself, if its pieces hold every element exactly once."""
        boxes = [piece.box for piece in self.filled]
        inside = all(
            len(piece.box.offsets) == len(piece.box.sizes) == len(self.shape) for piece in self.pieces
        ) and all(end <= n for box in boxes for end, n in zip(box.ends, self.shape, strict=True))
        if not (inside and sum(box.volume for box in boxes) == self.size) or (
            len(boxes) > 1 and not tiles(self.shape, *np.array(boxes, np.int64).swapaxes(0, 1))
        ):
            raise InvalidCheckpointError(f"its pieces overlap or leave a gap in the shape {self.shape}")
        return self

    def read(self, box: Box) -> NDArray:
        """The box in its stored type."""
        values = np.empty(box.sizes, dtypes.stored(self.dtype))
        for piece in self._touching(box):
            part = piece.part(piece.box.overlap(box))
            if part.box.volume:
                with part.payload.files.open(part.payload.file) as source:
                    _fill(values, box, part, source)
        return values

    def check(self) -> None:
        """Nothing that was read can be trusted until this has passed."""
        for payload in dict.fromkeys(piece.payload for piece in self.pieces):
            payload.check()

    def tolist(self) -> Any:
        values = self.read(Box.whole(self.shape))
        self.check()
        return dtypes.to_readable(values, self.dtype).tolist()

    def same_bytes(self, other: "Tensor") -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(
            self.read(box).tobytes() == other.read(box).tobytes()
            for box in _small_boxes(Box.whole(self.shape))
        )

    @cached_property
    def _row_ranges(self) -> NDArray:
        return np.array([piece.box.rows for piece in self.filled], np.int64)

    def _touching(self, box: Box) -> list[Piece]:
        if len(self.filled) < 2:
            return self.filled
        (start, stop), ranges = box.rows, self._row_ranges
        return [self.filled[i] for i in np.flatnonzero((ranges[:, 0] < stop) & (ranges[:, 1] > start))]


def _fill(values: NDArray, box: Box, part: Piece, source: InputFile) -> None:
    sizes, itemsize = part.box.sizes, values.itemsize
    span = extent(sizes, part.strides)
    if span > 2 * part.box.volume and span * itemsize > _SMALL_READ_BYTES:
        # Most of the span is not wanted, as in a few rows of a column-major array.
        axis = max(range(len(sizes)), key=lambda axis: part.strides[axis] * (sizes[axis] > 1))
        for half in _halves(part.box, axis):
            _fill(values, box, part.part(half), source)
        return
    data = part.payload.read(source, part.first * itemsize, span * itemsize)
    dtype = values.dtype.newbyteorder(">") if part.payload.big_endian else values.dtype
    strides = [step * itemsize for step in part.strides]
    values[part.box.within(box)] = np.ndarray(sizes, dtype, data, strides=strides)


def _halves(box: Box, axis: int) -> tuple[Box, Box]:
    def changed(numbers: Shape, by: int) -> Shape:
        return (*numbers[:axis], numbers[axis] + by, *numbers[axis + 1 :])

    half = box.sizes[axis] // 2
    return (
        Box(box.offsets, changed(box.sizes, half - box.sizes[axis])),
        Box(changed(box.offsets, half), changed(box.sizes, -half)),
    )


def _small_boxes(box: Box) -> Iterator[Box]:
    if box.volume <= _COMPARED_ELEMENTS:
        yield box
        return
    for half in _halves(box, next(axis for axis, size in enumerate(box.sizes) if size > 1)):
        yield from _small_boxes(half)
