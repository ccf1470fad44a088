"""Where a read's columns lie in an array's files and chunks. Here every shape leaves out the row axis."""

from functools import lru_cache
from operator import mul
from typing import NamedTuple

from embzarr.format.boxes import Box, Shape, ceil_div
from embzarr.format.grid import Grid, cells_touching, flat_index


class Column(NamedTuple):
    """One of a file's columns of chunks, and the part of it that is wanted."""

    number: int
    in_chunk: tuple[slice, ...]
    in_target: tuple[slice, ...]


class Columns(NamedTuple):
    files_across: int
    by_file: dict[int, list[Column]]
    """By the file's place in its row of files."""


def columns_of(grid: Grid, box: Box) -> Columns:
    return _columns(grid.shape[1:], grid.file_shape[1:], grid.chunk_shape[1:], box.offsets[1:], box.sizes[1:])


@lru_cache(maxsize=64)  # a model's many tables have few widths
def _columns(shape: Shape, file_shape: Shape, chunk_shape: Shape, offsets: Shape, sizes: Shape) -> Columns:
    grid, wanted = Grid(shape, file_shape, chunk_shape), Box(offsets, sizes)
    by_file: dict[int, list[Column]] = {}
    for file in grid.files_touching(wanted):
        file_box = grid.file_box(file)
        counts, shared = tuple(map(ceil_div, file_box.sizes, chunk_shape)), wanted.overlap(file_box)
        for cell in cells_touching(shared.offsets, shared.ends, chunk_shape):
            chunk = Box(tuple(map(mul, cell, chunk_shape)), chunk_shape)
            position = tuple(c % slots for c, slots in zip(cell, grid.slots_per_axis, strict=True))
            part = chunk.overlap(wanted)
            column = Column(flat_index(position, counts), part.within(chunk), part.within(wanted))
            by_file.setdefault(file, []).append(column)
    return Columns(grid.file_count, by_file)
