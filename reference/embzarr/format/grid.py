"""The two-level grid of an array: files (Zarr's shards) that hold chunks (Zarr's inner chunks)."""

import itertools
import math
from collections.abc import Iterator
from operator import floordiv, le, mul, sub
from typing import NamedTuple

from embzarr.format.boxes import Box, Shape, ceil_div


def flat_index(position: Shape, counts: Shape) -> int:
    index = 0
    for coordinate, count in zip(position, counts, strict=True):
        index = index * count + coordinate
    return index


def cells_touching(offsets: Shape, ends: Shape, cell: Shape) -> Iterator[Shape]:
    """Positions, in C order, of the cells of a regular grid that a box meets."""
    return itertools.product(*map(range, map(floordiv, offsets, cell), map(ceil_div, ends, cell)))


class Grid(NamedTuple):
    shape: Shape
    file_shape: Shape
    chunk_shape: Shape

    @property
    def files_per_axis(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.file_shape))

    @property
    def file_count(self) -> int:
        return math.prod(self.files_per_axis)

    @property
    def slots_per_axis(self) -> Shape:
        """The shape of a file's index, which has slots for chunks past the array's end too."""
        return tuple(map(ceil_div, self.file_shape, self.chunk_shape))

    def file_position(self, file: int) -> Shape:
        position = []
        for count in reversed(self.files_per_axis):
            file, coordinate = divmod(file, count)
            position.append(coordinate)
        return tuple(reversed(position))

    def file_box(self, file: int) -> Box:
        """The part of the array that a file holds."""
        if not file:
            return Box((0,) * len(self.shape), tuple(map(min, self.file_shape, self.shape)))
        offsets = tuple(map(mul, self.file_position(file), self.file_shape))
        return Box(offsets, tuple(map(min, self.file_shape, map(sub, self.shape, offsets))))

    def files_touching(self, box: Box) -> list[int]:
        if not box.volume:
            return []
        if all(map(le, self.shape, self.file_shape)):
            return [0]
        counts = self.files_per_axis
        return [
            flat_index(position, counts)
            for position in cells_touching(box.offsets, box.ends, self.file_shape)
        ]

    def slabs(self, box: Box, max_elements: int) -> Iterator[Box]:
        """Cut a box into runs of rows that split no chunk and span no two rows of files."""
        if not box.volume:
            return
        if box.volume <= max_elements and self.shape[0] <= self.file_shape[0]:
            yield box
            return
        chunk_height, file_height = self.chunk_shape[0], self.file_shape[0]
        chunks = max(1, max_elements // (chunk_height * math.prod(box.sizes[1:])))
        for part in box.slabs(file_height):
            yield from part.slabs(
                chunks * chunk_height, origin=part.offsets[0] // chunk_height * chunk_height
            )
