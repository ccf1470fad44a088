"""What a reader returns: the leaves of a nested state dict, whose tensors stay in their files until read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.errors import CheckpointError, InvalidCheckpointError, UnsupportedError
from embzarr.foreign.files import ByteRange, Files
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, tiles
from embzarr.messages import Note
from embzarr.storage.base import InputFile

ANY_RANK = -1
"""Stands for the writer of something that the source does not attribute to a rank."""
MAX_PATH_PARTS = 40
_SMALL_READ_BYTES = 2**14
_COMPARED_ELEMENTS = 2**19

KeyPath = tuple[str | int, ...]
"""The keys that lead to a leaf."""
Copies = dict[int, Any]
"""A leaf's ForeignArray or plain value, by the rank that wrote it. A sharded tensor is one copy."""
Leaves = dict[KeyPath, Copies]
LazyLeaves = dict[KeyPath, Callable[[], Copies]]
Ids = NDArray | list[str]


class Position(int):
    """A place in a list, as opposed to an integer key of a dict."""


@dataclass(frozen=True)
class Contents:
    tool: str
    files: Files
    index_file: str
    leaves: Mapping[KeyPath, Callable[[], Copies]]
    """Lazy, so that what the user leaves out need not be readable."""
    world_size: int = 1
    cuts_shards: bool = False
    """Whether the tool may store one shard as several boxes."""
    has_rank_copies: bool = False
    """Whether each rank stored its own copy of a leaf, as opposed to one rank for all."""
    rank_files: Mapping[int, str] = field(default_factory=dict)
    """Where each rank wrote a file by itself, so that only their values say if they are of one save."""
    folders: Sequence[str] = ()
    """Likewise, folders that were saved one by one. The name of one starts each path."""
    missing_ranks: str | None = None
    """Says which ranks' files are not among those."""
    table_name: str | None = None
    """For a format that holds a single table, under no name or one that says nothing about it."""
    ids: Callable[[], Ids | None] | None = None
    """The real id of each row, where the format has a place for them."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[Note] = ()
    warnings: Sequence[Note] = ()

    def load(self, path: KeyPath) -> Copies:
        try:
            return self.leaves[path]()
        except CheckpointError as error:
            if isinstance(error, UnsupportedError):
                error.message += "; --skip with this name leaves it out"
            error.table = dotted(path)
            raise


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def stem(file: str) -> str:
    """The name for a table that has only its file's."""
    name = file.rpartition("/")[2].removesuffix(".gz")
    return name.rpartition(".")[0] or name


def nest(leaves: Mapping[KeyPath, Any]) -> Any:
    """Put leaves back into dicts and lists."""
    if () in leaves:
        return leaves[()]
    children: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = value
    if children and all(isinstance(key, Position) and key < len(children) for key in children):
        return [nest(children[place]) for place in range(len(children))]
    return {int(key) if isinstance(key, int) else key: nest(child) for key, child in children.items()}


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

    def tolist(self) -> Any:
        values = self.read(self.whole).reshape(self.tensor_shape)
        self.check()
        return dtypes.to_readable(values, self.dtype).tolist()

    def same_bytes(self, other: "ForeignArray") -> bool:
        if (self.tensor_shape, self.dtype) != (other.tensor_shape, other.dtype):
            return False
        return all(self.read(box).tobytes() == other.read(box).tobytes() for box in _small_boxes(self.whole))

    @cached_property
    def _row_ranges(self) -> NDArray:
        return np.array([part.box.rows for part in self.filled], np.int64)

    def _touching(self, box: Box) -> list[StoredBox]:
        if len(self.filled) < 2:
            return self.filled
        start, stop = box.rows
        overlaps = (self._row_ranges[:, 0] < stop) & (self._row_ranges[:, 1] > start)
        return [self.filled[index] for index in np.flatnonzero(overlaps)]


def _is_tiling(shape: Shape, boxes: list[Box]) -> bool:
    if not all(len(box.offsets) == len(box.sizes) == len(shape) for box in boxes):
        return False
    whole, filled = Box.whole(shape), [box for box in boxes if box.volume]
    if any(box.overlap(whole) != box for box in filled) or sum(box.volume for box in filled) != whole.volume:
        return False
    return len(filled) < 2 or tiles(shape, *np.array(filled, np.int64).swapaxes(0, 1))


def _fill(values: NDArray, box: Box, part: StoredBox, file: InputFile) -> None:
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


def _small_boxes(box: Box) -> Iterator[Box]:
    if box.volume <= _COMPARED_ELEMENTS:
        yield box
        return
    for half in _halves(box, next(axis for axis, size in enumerate(box.sizes) if size > 1)):
        yield from _small_boxes(half)
