"""The public `Array` and `Ids`: NumPy's indexing, and Dask's view, over what is stored."""

import hashlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import SUSPECT_BYTES, TASK_BYTES, ArraySource, read_in_parallel
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import OutOfRangeError, UsageError, printable
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape
from embzarr.format.state import held_as
from embzarr.format.tagged import Tagged
from embzarr.messages import import_extra
from embzarr.rows.given_ids import as_ids
from embzarr.rows.space import NO_ROW, RowIds, slabs

DASK_CHUNK_BYTES = 128 * 2**20
"""A file that decodes to more than this makes several Dask chunks."""


class Array:
    """A stored array. Indexing reads and checks just the chunks that it needs.

    It follows NumPy, except that a negative row id is an error and bfloat16 comes back as float32.
    """

    def __init__(self, source: ArraySource, readers: list[ArrayReader], label: str, shape: Shape) -> None:
        """`readers` are the stored arrays that the values come from, the largest first."""
        self.shape = shape
        """The length of each axis."""
        self.dtype = dtypes.readable(source.dtype)
        """The NumPy type that reads return."""
        self._source, self._readers, self._label = source, readers, label
        self._key, self._threads = (readers[0].key, readers[0].store.threads) if readers else (label, 1)

    def __embzarr_source__(self) -> ArraySource:
        return self._source

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that all the values would take once they are read."""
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
        label = printable(self._label, keep="")
        return f"<embzarr.Array {label} of {self._key!r}: {self.shape} {self._source.dtype}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise UsageError("a stored array cannot be viewed without reading it")
        return np.asarray(self[...], dtype)

    def to_dask(self) -> Any:
        """A lazy Dask array, cut along the stored files. Its tasks check what they read."""
        if self.nbytes > SUSPECT_BYTES:
            self._source.probe()
        dask = import_extra("dask.array", "dask", "a lazy view")
        name, meta = f"embzarr-{self.__dask_tokenize__()}", np.empty((0,) * self.ndim, self.dtype)
        return dask.from_array(self, chunks=self._dask_chunks(), name=name, meta=meta)

    def __dask_tokenize__(self) -> str:
        """The same in every process, and different for other values saved at the same path.

        It covers the location, so that a cached result from a sound copy never stands in for a damaged one.
        """
        digest = hashlib.sha256(ascii(f"{self._label} {self.shape}").encode())
        if not self._readers:  # a manifest holds the values
            digest.update(self[...].tobytes())
        for reader in self._readers:
            files = [file.digest for file in reader.manifest.files]
            digest.update(
                ascii((reader.store.location, reader.path, reader.spec, reader.grid, files)).encode()
            )
        return digest.hexdigest()[:32]

    def _dask_chunks(self) -> tuple[Shape | int, ...]:
        """Blocks that each lie in one file."""
        if not self.shape or not self.size or not self._readers:
            return tuple((length,) for length in self.shape)
        grid, widths = self._readers[0].grid, self.shape[1:]
        if self._source.reads_in_place:
            widths = tuple(map(min, grid.file_shape[1:], widths))
        files_across = math.prod(self.shape[1:]) // math.prod(widths)
        slabs = grid.slabs(self._source.whole, DASK_CHUNK_BYTES * files_across // self.dtype.itemsize)
        return (tuple(slab.sizes[0] for slab in slabs), *widths)

    def __getitem__(self, index: Any) -> Any:
        block, remaining = self._select(list(index) if isinstance(index, tuple) else [index])
        try:
            return dtypes.to_readable(block, self._source.dtype)[tuple(remaining)]
        except IndexError as error:
            raise OutOfRangeError(str(error), table=self._key) from None

    def _select(self, index: list[Any]) -> tuple[NDArray, list[Any]]:
        """Read the least block that holds the selection, and say how to index that block."""
        if not self.shape:
            return self._source.read(Box.whole((1,))).reshape(()), index
        index = [_as_index(item, len(self), self._key) for item in index]
        whole = Box.whole(self.shape)
        offsets, sizes = list(whole.offsets), list(whole.sizes)
        rows = None
        for place, axis in self._axes(index):
            item = index[place]
            if isinstance(item, slice):
                picked = range(*item.indices(self.shape[axis]))
                if axis == 0 and abs(picked.step) > 1:
                    self._source.empty((len(picked), 2))  # before as many row numbers are made
                    rows = np.arange(picked.start, picked.stop, picked.step)
                    index[place] = slice(None)
                else:
                    offsets[axis] = min(picked[0], picked[-1]) if picked else 0
                    sizes[axis] = abs(picked[-1] - picked[0]) + 1 if picked else 0
                    index[place] = slice(None, None, picked.step)
            elif axis == 0 and not (_is_mask(item) and item.ndim > 1):
                ids = rows_named(item, len(self), self._key)
                rows = ids.reshape(-1)
                if ids.ndim == len(index) == 1:
                    index[place] = slice(None)  # the block is the result already
                else:
                    index[place] = np.arange(ids.size).reshape(ids.shape) if ids.ndim else 0
        box = Box(tuple(offsets), tuple(sizes))
        if rows is None:
            return read_in_parallel(self._source, box, self._threads), index
        return self._source.take(rows, box), index

    def _axes(self, index: list[Any]) -> Iterator[tuple[int, int]]:
        """The place in the index and the first axis of each item that selects."""
        widths = list(map(_axes_taken, index))
        if sum(widths) > self.ndim or sum(item is Ellipsis for item in index) > 1:
            raise OutOfRangeError(f"too many indices for the shape {self.shape}", table=self._key)
        axis = 0
        for place, width in enumerate(widths):
            if width:
                yield place, axis
            axis += self.ndim - sum(widths) if index[place] is Ellipsis else width


class SavedTensor(Array):
    """A tensor in the job's state, which remembers how it was held so that a `Writer` can say the same."""

    def __init__(
        self,
        source: ArraySource,
        readers: list[ArrayReader],
        shape: Shape,
        array: Tagged,
        follows: str | None = None,
    ) -> None:
        super().__init__(source, readers, "value", shape)
        self.fields, self.follows = held_as(array), follows


def _as_index(item: Any, rows: int, key: str) -> Any:
    try:
        if isinstance(item, slice):
            item.indices(0)  # raises unless it is a slice of integers
        if item is None or item is Ellipsis or isinstance(item, slice):
            return item
        array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
        if array.dtype.kind in "iu" or (array.dtype == bool and array.ndim):
            return array
        if not array.size:
            return array.astype(np.int64)
        if array.dtype == object or isinstance(item, list):  # integers too large for one NumPy type
            exact = [operator.index(i) for i in np.asarray(item, object).flat]
            return np.array([check_row(i, rows, key) for i in exact], np.int64).reshape(array.shape)
    except OutOfRangeError:
        raise
    except (TypeError, ValueError):
        pass
    message = f"cannot index with {str(item)[:80]}: use integers, slices, lists of ids or masks"
    raise OutOfRangeError(message, table=key)


def rows_named(index: NDArray, rows: int, key: str) -> NDArray:
    """The row numbers in an array of ids or a mask, all checked against the number of rows."""
    if index.dtype == bool:
        if len(index) != rows:
            raise OutOfRangeError(f"the mask has {len(index)} values, but there are {rows} rows", table=key)
        return np.flatnonzero(index)
    if index.size:
        check_row(int(index.min()), rows, key)
        check_row(int(index.max()), rows, key)
    return index.astype(np.int64)


def check_row(row: int, rows: int, key: str) -> int:
    if not 0 <= row < rows:
        raise OutOfRangeError(f"id {row} is out of range: there are {rows} rows", table=key)
    return row


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if _is_mask(item) else 1


def _is_mask(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


class Ids:
    """The id of each row of a table. Indexing takes what `weight` takes for rows, and reads only those.

    Arrays of ids are int64, uint64, or objects that are `str`. Where a table has spare rows or an id map they
    are masked arrays, with the spare rows or empty slots masked.
    """

    def __init__(self, ids: RowIds, table: StoredEntry) -> None:
        self._ids, self._table = ids, table
        self.shape = (ids.rows,)
        self.dtype = ids.dtype

    def __embzarr_entry__(self) -> StoredEntry:
        return self._table

    def __len__(self) -> int:
        return self._ids.rows

    def __getitem__(self, index: Any) -> Any:
        index = slice(None) if index is Ellipsis else _as_index(index, len(self), self._ids.key)
        if isinstance(index, slice):
            picked = range(*index.indices(len(self)))
            if picked.step == 1:
                return self._ids.read(picked.start, picked.start + len(picked))
            index = np.arange(picked.start, picked.stop, picked.step)
        if index is None:
            raise OutOfRangeError("cannot index ids with None", table=self._ids.key)
        rows = rows_named(index, len(self), self._ids.key)
        ids = self._ids.take(rows.reshape(-1))
        return ids.reshape(rows.shape) if rows.ndim else ids.tolist()[0]

    def __iter__(self) -> Iterator[Any]:
        for span in slabs(0, len(self)):
            yield from self._ids.read(*span).tolist()

    def __contains__(self, raw_id: Any) -> bool:
        return bool((self._ids.rows_of(as_ids([raw_id], self._ids.key), NO_ROW) != NO_ROW).all())

    def tolist(self) -> list[Any]:
        """A spare row or an empty slot gives None."""
        return list(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """NumPy drops a mask here, so a row with no id becomes None, in an array of objects."""
        if copy is False:
            raise UsageError("stored ids cannot be viewed without reading them")
        if not np.ma.is_masked(ids := self[:]):
            return np.asarray(ids, dtype)
        if dtype is not None and np.dtype(dtype) != object:
            message = f"some rows have no id, which {np.dtype(dtype)} cannot show; ids[:] is a masked array"
            raise UsageError(message, table=self._ids.key)
        objects = ids.data.astype(object)
        objects[ids.mask] = None
        return np.asarray(objects)

    def __repr__(self) -> str:
        kind = "strings" if self._ids.are_strings else self.dtype.name
        spare = self._ids.spare_rows
        held = f"{len(self) - spare:,} {kind}" if self._ids.has_kind else "none"
        rows = f" in {len(self):,} rows" if spare else ""
        return f"<embzarr.Ids of {self._ids.key!r}: {held}{rows}>"
