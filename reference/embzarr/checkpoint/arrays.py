"""Lazy arrays with NumPy's indexing."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from embzarr.array.reader import TASK_BYTES, ArrayReader
from embzarr.checkpoint import lazy
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format import dtypes
from embzarr.format.boxes import Box, Shape
from embzarr.format.dtypes import NDArray
from embzarr.format.quantized import dequantize


class Array(ABC):
    """A stored array. Indexing reads and checks just the chunks that it needs.

    It follows NumPy, except that a negative row id is an error and bfloat16 comes back as float32.
    """

    def __init__(self, readers: list[ArrayReader], label: str, shape: Shape, logical_dtype: str) -> None:
        """`readers` are the stored arrays that the values come from, the largest first."""
        self.shape = shape
        self.dtype = dtypes.readable(logical_dtype)
        self._readers, self._key = readers, readers[0].key
        self._label, self._logical_dtype = label, logical_dtype

    @abstractmethod
    def _read(self, box: Box) -> NDArray:
        """Values in their stored type."""

    @abstractmethod
    def _take(self, rows: NDArray, span: Box) -> NDArray: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        height = max(1, TASK_BYTES * len(self) // max(1, self.nbytes))
        for start in range(0, len(self), height):
            yield from self[start : start + height]

    def __repr__(self) -> str:
        return f"<embzarr.Array {self._label} of {self._key!r}: {self.shape} {self._logical_dtype}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise UsageError("a stored array cannot be viewed without reading it")
        return np.asarray(self[...], dtype)

    def to_dask(self) -> Any:
        """A lazy Dask array, cut along the stored files. Its tasks check what they read."""
        return lazy.dask_array(self, self._cuts(lazy.CHUNK_BYTES), self.__dask_tokenize__())

    def __dask_tokenize__(self) -> str:
        return lazy.token(self._readers, f"{self._label} {self.shape}")

    def _slabs(self, max_bytes: int) -> Iterator[Box]:
        """Runs of whole rows that split no chunk and span no two rows of files."""
        return self._readers[0].grid.slabs(Box.whole(self.shape or (1,)), max_bytes // self.dtype.itemsize)

    def _file_widths(self) -> Shape:
        return self.shape[1:]

    def _cuts(self, max_bytes: int) -> tuple[Shape | int, ...]:
        """Dask's description of blocks that each lie in one file."""
        if not self.shape or not self.size:
            return tuple((length,) for length in self.shape)
        widths = tuple(map(min, self._file_widths(), self.shape[1:]))
        files_across = math.prod(self.shape[1:]) // math.prod(widths)
        return (tuple(slab.sizes[0] for slab in self._slabs(max_bytes * files_across)), *widths)

    def __getitem__(self, index: Any) -> Any:
        block, remaining = self._select(list(index) if isinstance(index, tuple) else [index])
        try:
            return dtypes.to_readable(block, self._logical_dtype)[tuple(remaining)]
        except IndexError as error:
            raise OutOfRangeError(str(error), table=self._key) from None

    def _select(self, index: list[Any]) -> tuple[NDArray, list[Any]]:
        """Read the least block that holds the selection, and say how to index that block."""
        if not self.shape:
            return self._read(Box.whole((1,))).reshape(()), index
        index = [self._as_index(item) for item in index]
        whole = Box.whole(self.shape)
        offsets, sizes = list(whole.offsets), list(whole.sizes)
        rows = None
        for place, axis in self._axes(index):
            item = index[place]
            if isinstance(item, slice):
                picked = range(*item.indices(self.shape[axis]))
                if axis == 0 and abs(picked.step) > 1:
                    rows = np.arange(picked.start, picked.stop, picked.step)
                    index[place] = slice(None)
                else:
                    offsets[axis] = min(picked[0], picked[-1]) if picked else 0
                    sizes[axis] = abs(picked[-1] - picked[0]) + 1 if picked else 0
                    index[place] = slice(None, None, picked.step)
            elif axis == 0 and not (_is_mask(item) and item.ndim > 1):
                ids = self._ids(item)
                rows = ids.reshape(-1)
                if ids.ndim == len(index) == 1:
                    index[place] = slice(None)  # the block is the result already
                else:
                    index[place] = np.arange(ids.size).reshape(ids.shape) if ids.ndim else 0
        box = Box(tuple(offsets), tuple(sizes))
        return (self._read(box) if rows is None else self._take(rows, box)), index

    def _as_index(self, item: Any) -> Any:
        try:
            if isinstance(item, slice):
                item.indices(0)
            if item is None or item is Ellipsis or isinstance(item, slice):
                return item
            array = np.asarray(item)
            if array.dtype.kind in "iu" or (array.dtype == bool and array.ndim):
                return array
            if not array.size:
                return array.astype(np.int64)
            if array.dtype == object or isinstance(item, list):  # integers too large for one NumPy type
                exact = [operator.index(i) for i in np.asarray(item, object).flat]
                return np.array([self._in_range(i) for i in exact], np.int64).reshape(array.shape)
        except OutOfRangeError:
            raise
        except (TypeError, ValueError):
            pass
        message = f"cannot index with {str(item)[:80]}: use integers, slices, lists of ids or masks"
        raise OutOfRangeError(message, table=self._key)

    def _axes(self, index: list[Any]) -> Iterator[tuple[int, int]]:
        """The place in the index and the first axis of each item that selects."""
        widths = [
            0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1 for item in index
        ]
        if sum(widths) > self.ndim or sum(item is Ellipsis for item in index) > 1:
            raise OutOfRangeError(f"too many indices for the shape {self.shape}", table=self._key)
        axis = 0
        for place, width in enumerate(widths):
            if width:
                yield place, axis
            axis += self.ndim - sum(widths) if index[place] is Ellipsis else width

    def _ids(self, item: NDArray) -> NDArray:
        if item.dtype == bool:
            if len(item) != len(self):
                message = f"the mask has {len(item)} values, but there are {len(self)} rows"
                raise OutOfRangeError(message, table=self._key)
            return np.flatnonzero(item)
        if item.size:
            self._in_range(int(item.min()))
            self._in_range(int(item.max()))
        return item.astype(np.int64)

    def _in_range(self, row: int) -> int:
        if not 0 <= row < len(self):
            raise OutOfRangeError(f"id {row} is out of range: there are {len(self)} rows", table=self._key)
        return row


def _is_mask(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


class PlainArray(Array):
    def __init__(self, reader: ArrayReader, label: str) -> None:
        super().__init__([reader], label, reader.spec.shape, reader.spec.dtype)
        self._reader = reader

    def _file_widths(self) -> Shape:
        return self._reader.grid.file_shape[1:]

    def _read(self, box: Box) -> NDArray:
        return self._reader.read(box)

    def _take(self, rows: NDArray, span: Box) -> NDArray:
        return self._reader.take(rows, span)


class DequantizedArray(Array):
    def __init__(self, readers: list[ArrayReader], shape: Shape, bits: int) -> None:
        """`readers` are those of the codes, the scale and the bias."""
        super().__init__(readers, f"weight ({bits}-bit)", shape, "float32")
        self._bits = bits

    def _read(self, box: Box) -> NDArray:
        return self._decode(
            [r.read(Box.whole(r.grid.shape).with_rows(*box.rows)) for r in self._readers], box
        )

    def _take(self, rows: NDArray, span: Box) -> NDArray:
        return self._decode([r.take(rows, Box.whole(r.grid.shape)) for r in self._readers], span)

    def _decode(self, parts: list[NDArray], span: Box) -> NDArray:
        codes, scale, bias = parts
        return dequantize(codes, scale, bias, self._bits, span.ends[1])[:, span.offsets[1] :]
