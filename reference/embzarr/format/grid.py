"""The two-level grid of an array, and its choice: files (Zarr's shards) that hold chunks.

Every grid chosen here makes a file one column of chunks, so a file is written from top to bottom.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import floordiv, le, mul, sub
from typing import NamedTuple

from embzarr.format.geometry import Box, Shape, ceil_div
from embzarr.format.rules import MAX_FILES_PER_ARRAY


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
    def chunks_per_file(self) -> Shape:
        """The shape of a file's index, which has room for chunks past the array's end too."""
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


CHUNK_BYTES = 16 * 2**10
FILE_BYTES = 64 * 2**20
SHARED_FILE_BYTES = 16 * 2**20
"""The most that a file fed by several ranks holds, which bounds what its owner buffers."""
SMALL_SHARD_BYTES = 2**18
"""Shards below this size share files."""
MOST_MIN_FILE_BYTES = 2**28
_WIDEST_CHUNK_BYTES = 2**20


class Cuts(NamedTuple):
    """How shards cut one axis."""

    parts: int = 1
    step: int = 0
    """The greatest common divisor of the offsets at which shards start."""


def choose_grid(shape: Shape, itemsize: int, cuts: Sequence[Cuts] | None = None) -> Grid:
    if 0 in shape:
        ones = (1,) * len(shape)
        return Grid(shape, ones, ones)
    row_cuts, *other_cuts = cuts or [Cuts()] * len(shape)
    widths = _widths(shape[1:], itemsize, other_cuts)
    rows, row_bytes = shape[0], itemsize * math.prod(widths)
    block_bytes = row_bytes * rows // row_cuts.parts
    if any(axis.step % width for width, axis in zip(widths, other_cuts, strict=True)):
        heights = _even_heights(rows, row_bytes, SHARED_FILE_BYTES)
    elif row_cuts.parts == 1:
        heights = _even_heights(rows, row_bytes, FILE_BYTES)
    elif block_bytes < SMALL_SHARD_BYTES:
        heights = _even_heights(rows, row_bytes, SHARED_FILE_BYTES // 4)
    elif aligned := _aligned_heights(row_cuts.step, row_bytes, block_bytes):
        heights = aligned
    else:
        # About a quarter of a file moves at each boundary, so an eighth of a block keeps that near 3%.
        file_bytes = min(max(block_bytes // 8, SMALL_SHARD_BYTES), SHARED_FILE_BYTES)
        heights = _even_heights(rows, row_bytes, file_bytes)
    grid = Grid(shape, (heights[0], *widths), (heights[1], *widths))
    growth = ceil_div(grid.file_count, MAX_FILES_PER_ARRAY // 2)
    return grid if growth == 1 else Grid(shape, (heights[0] * growth, *widths), grid.chunk_shape)


def with_larger_files(grid: Grid, itemsize: int, row_step: int, min_file_bytes: int) -> Grid:
    """Join files down the rows until they reach the size. Shards start at multiples of `row_step`."""
    (height, *widths), chunk_height = grid.file_shape, grid.chunk_shape[0]
    joined = ceil_div(min_file_bytes, itemsize * math.prod(grid.file_shape))
    if joined <= 1 or height >= grid.shape[0]:
        return grid
    if row_step % height == 0:  # go on following the shards, if that at most doubles the size
        joined = next((n for n in range(joined, 2 * joined) if row_step // height % n == 0), joined)
    height = min(height * joined, ceil_div(grid.shape[0], chunk_height) * chunk_height)
    return grid._replace(file_shape=(height, *widths))


def _widths(lengths: Shape, itemsize: int, cuts: Sequence[Cuts]) -> Shape:
    widths = []
    budget = _WIDEST_CHUNK_BYTES // itemsize
    for length, axis_cuts in zip(reversed(lengths), reversed(cuts), strict=True):
        width = math.gcd(length, axis_cuts.step)
        if length // width > 4 * axis_cuts.parts:
            width = length  # following these cuts would leave slivers
        width = ceil_div(width, ceil_div(width, budget))
        budget = max(1, budget // width)
        widths.append(width)
    return tuple(reversed(widths))


def _even_heights(rows: int, row_bytes: int, file_bytes: int) -> tuple[int, int]:
    """File and chunk heights near the targets that leave little padding."""
    chunks = ceil_div(rows, max(1, CHUNK_BYTES // row_bytes))
    chunk_height = ceil_div(rows, chunks)
    files = ceil_div(chunks, max(1, file_bytes // (chunk_height * row_bytes)))
    return ceil_div(chunks, files) * chunk_height, chunk_height


@lru_cache(maxsize=1024)
def _aligned_heights(block: int, row_bytes: int, block_bytes: int) -> tuple[int, int] | None:
    """File and chunk heights that divide `block`, if it has useful divisors."""
    small = [d for d in range(1, math.isqrt(block) + 1) if not block % d]
    divisors = sorted({*small, *(block // d for d in small)})
    chunks = [d for d in divisors if CHUNK_BYTES // 8 <= d * row_bytes <= max(8 * CHUNK_BYTES, row_bytes)]
    files = [d for d in divisors if min(block_bytes, FILE_BYTES) // 8 <= d * row_bytes <= 2 * FILE_BYTES]

    def distance(heights: tuple[int, int]) -> float:
        file_bytes, chunk_bytes = heights[0] * row_bytes, heights[1] * row_bytes
        return abs(math.log(file_bytes / FILE_BYTES)) + 2 * abs(math.log(chunk_bytes / CHUNK_BYTES))

    return min(((f, c) for f in files for c in chunks if f % c == 0), key=distance, default=None)


def part_height(rows: int, parts: int, row_bytes: int) -> int:
    """The least height that covers the rows in that many parts, and that files and chunks can divide."""
    least = max(1, ceil_div(rows, parts))
    if least * row_bytes <= 8 * CHUNK_BYTES or parts == 1:
        return least
    return next(
        each for each in itertools.count(least) if _aligned_heights(each, row_bytes, each * row_bytes)
    )


def part_grid(
    shape: Shape, itemsize: int, height: int, row_bytes: int, chunk_bytes: int | None = None
) -> Grid:
    """For an array of a table that is written in parts. `row_bytes` is what their `height` was chosen for."""
    if height >= shape[0] or 0 in shape:
        return plain_grid(shape, itemsize, chunk_bytes)
    widths = _widths(shape[1:], itemsize, [Cuts()] * (len(shape) - 1))
    own = itemsize * math.prod(widths)
    file, chunk = (
        _aligned_heights(height, own, height * own)
        or _aligned_heights(height, row_bytes, height * row_bytes)
        or (height, height)
    )
    if chunk_bytes:
        chunk = next(each for each in range(max(1, chunk_bytes // own), 0, -1) if not file % each)
    return Grid(shape, (file, *widths), (chunk, *widths))


def plain_grid(shape: Shape, itemsize: int, chunk_bytes: int | None = None) -> Grid:
    """For an array that follows no shards. `chunk_bytes` takes the place of `CHUNK_BYTES`."""
    grid = choose_grid(shape, itemsize)
    if chunk_bytes is None or 0 in shape:
        return grid
    widths = grid.chunk_shape[1:]
    most_rows = max(1, chunk_bytes // (itemsize * math.prod(widths)))
    height = ceil_div(shape[0], ceil_div(shape[0], most_rows))
    return Grid(shape, (ceil_div(grid.file_shape[0], height) * height, *widths), (height, *widths))
