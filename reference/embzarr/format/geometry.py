"""Boxes, the axis-aligned parts of an array; which ranks hold them; and whether they tile it."""

import itertools
import math
from collections.abc import Iterator
from operator import add, sub
from typing import NamedTuple, Self

import numpy as np

from embzarr.format.dtypes import NDArray

Shape = tuple[int, ...]


def ceil_div(length: int, step: int) -> int:
    return -(-length // step)


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        return cls((0,) * len(shape), shape)

    @property
    def ends(self) -> Shape:
        return tuple(map(add, self.offsets, self.sizes))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    @property
    def rows(self) -> tuple[int, int]:
        return self.offsets[0], self.offsets[0] + self.sizes[0]

    def with_rows(self, start: int, stop: int) -> "Box":
        return Box((start, *self.offsets[1:]), (stop - start, *self.sizes[1:]))

    def overlap(self, other: "Box") -> "Box":
        """The common part, whose volume is 0 if there is none."""
        offsets = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, map(add, *self), map(add, *other))
        return Box(offsets, tuple(map(sub, map(max, ends, offsets), offsets)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in an array that holds `outer`."""
        starts = tuple(map(sub, self.offsets, outer.offsets))
        return tuple(map(slice, starts, map(add, starts, self.sizes)))

    def slabs(self, height: int, origin: int = 0) -> Iterator["Box"]:
        """Cut at every row that is a multiple of `height` past `origin`."""
        start, stop = self.rows
        while start < stop:
            end = min(stop, start + height - (start - origin) % height)
            yield self.with_rows(start, end)
            start = end


class ShardTable(NamedTuple):
    """Who holds what of one array, with a row for each shard. Equal boxes on several ranks are replicas."""

    offsets: NDArray
    sizes: NDArray
    ranks: NDArray


def tiles(shape: Shape, offsets: NDArray, sizes: NDArray) -> bool:
    """Whether the distinct boxes cover every element of `shape` exactly once."""
    if len(shape) == 2 and len(offsets) and any(_are_stripes(shape, offsets, sizes, axis) for axis in (0, 1)):
        return True
    if len(offsets) <= 6:
        return _tiles_few(shape, offsets.tolist(), sizes.tolist())
    # A box is a signed sum of the orthants at its corners. In a tiling all corners cancel but the array's.
    boxes = np.hstack([offsets, offsets + sizes])[(sizes > 0).all(axis=1)]
    boxes = boxes[np.lexsort(boxes.T)]
    boxes = np.vstack([boxes[run_starts(boxes)], [*(0 for _ in shape), *shape]])
    corners, signs = boxes[:, : len(shape)], np.append(np.ones(len(boxes) - 1, np.int64), -1)
    ends = boxes[:, len(shape) :]
    for axis, length in enumerate(shape):
        inner = ends[:, axis] != length  # an orthant that starts at the array's end holds nothing
        far = corners[inner]
        far[:, axis] = ends[inner, axis]
        corners, ends = np.vstack([corners, far]), np.vstack([ends, ends[inner]])
        signs = np.append(signs, -signs[inner])
    order = np.lexsort(corners.T)
    return 0 in shape or not np.add.reduceat(signs[order], run_starts(corners[order])).any()


def _are_stripes(shape: Shape, offsets: NDArray, sizes: NDArray, axis: int) -> bool:
    """Whole rows or whole columns, in order: nearly every real layout."""
    lengths = sizes[:, axis].tolist()
    bounds = [0, *itertools.accumulate(lengths)]
    are_whole = set(sizes[:, 1 - axis].tolist()) == {shape[1 - axis]}
    return are_whole and bounds == [*offsets[:, axis].tolist(), shape[axis]]


def run_starts(rows: NDArray) -> NDArray:
    """Where each run of equal rows begins."""
    differs = (rows[1:] != rows[:-1]).any(axis=1) if rows.ndim == 2 else rows[1:] != rows[:-1]
    return np.flatnonzero(np.concatenate([[len(rows) > 0], differs]))


def _tiles_few(shape: Shape, offsets: list[list[int]], sizes: list[list[int]]) -> bool:
    """The plain definition, which beats NumPy's overhead for a handful of boxes."""
    boxes = list({Box(tuple(o), tuple(s)) for o, s in zip(offsets, sizes, strict=True)})
    whole = Box.whole(shape)
    return sum(box.volume for box in boxes) == whole.volume and not any(
        a.overlap(b).volume for a, b in itertools.combinations(boxes, 2)
    )
