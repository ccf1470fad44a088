"""Read the id map of a table whose rows are slots, a slab at a time."""

import operator
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.errors import InvalidCheckpointError, OutOfRangeError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import INT64, RAW_IDS, ROWS, SORTED, IdMap
from embzarr.format.geometry import Box
from embzarr.format.rules import Rule

SLAB_ITEMS = 2**17
WINDOW_ROWS = 2**22
"""How many rows' ids are gathered in one pass over their shard's items."""
MARKED_ROWS = 2**26
"""How many rows are ticked off, at one bit each, in one pass over their shard's items."""


class IdMapItems(NamedTuple):
    raw_ids: NDArray
    items: NDArray
    rows: NDArray


def as_ids(ids: Any, key: str) -> NDArray:
    """As int64, refusing whatever that conversion would round or wrap."""
    try:
        array = np.asarray(ids)
        if array.dtype.kind == "i":
            return array.astype(np.int64, copy=False)
        if array.dtype.kind == "b" and array.size:
            raise TypeError
        exact = [operator.index(i) for i in np.asarray(ids, object).flat]
    except (TypeError, ValueError):
        raise UsageError(f"ids must be integers, not {str(ids)[:80]}", table=key) from None
    if too_large := [i for i in exact if i not in INT64]:
        raise OutOfRangeError(f"id {too_large[0]} does not fit a signed 64-bit integer", table=key)
    return np.array(exact, np.int64).reshape(array.shape)


class StoredIdMap:
    def __init__(self, id_map: IdMap, open_array: Callable[[str], ArrayReader]) -> None:
        self._free_id, self._bounds = id_map.free_id, id_map.shard_bounds
        self._sorted = id_map.scheme == SORTED
        self._ids = open_array(f"id_map/{RAW_IDS}")
        self._rows = open_array(f"id_map/{ROWS}") if ROWS in id_map.arrays else None

    def rows_of(self, ids: NDArray) -> NDArray:
        """Scans every shard, which works whatever the scheme's routing."""
        if not ids.size:
            return ids
        wanted, inverse = np.unique(ids, return_inverse=True)
        rows, items = np.empty(len(wanted), np.int64), np.zeros(len(wanted), np.int32)
        for shard in pairwise(self._bounds):
            for slab in _slabs(*shard):
                held = self._ids.read(slab)
                places = np.searchsorted(wanted, held).clip(max=len(wanted) - 1)
                if (hits := (wanted[places] == held) & (held != self._free_id)).any():
                    rows[places[hits]] = self._rows_in(slab, shard)[hits]
                    np.add.at(items, places[hits], 1)
        if len(absent := wanted[items == 0]):
            message = f"no row for {_named(absent)}: never admitted to the id map, or evicted"
            raise OutOfRangeError(message, table=self._ids.key)
        if len(repeated := wanted[items > 1]):
            message = f"more than one row for {_named(repeated)}; read those by row number"
            raise UsageError(message, table=self._ids.key)
        found: NDArray = rows[inverse].reshape(ids.shape)
        return found

    def count(self) -> int:
        """The number of rows that hold an id."""
        slabs = _slabs(0, self._bounds[-1])
        return sum(int(np.count_nonzero(self._ids.read(slab) != self._free_id)) for slab in slabs)

    def in_row_order(self, most: int) -> Iterator[tuple[NDArray, NDArray]]:
        """The ids in use and their rows, up to `most` at a time."""
        for first, last in pairwise(self._bounds):
            for start in range(first, last, WINDOW_ROWS):
                ids = self._ids_of(start, min(last, start + WINDOW_ROWS), (first, last))
                for at in range(0, len(ids), most):
                    if len(used := at + np.flatnonzero(ids[at : at + most] != self._free_id)):
                        yield ids[used], start + used
                del ids  # or two windows would be held at once

    def in_item_order(self) -> Iterator[IdMapItems]:
        for shard in pairwise(self._bounds):
            for slab, ids in self._checked_ids(shard):
                used = np.flatnonzero(ids != self._free_id)
                yield IdMapItems(ids[used], slab.offsets[0] + used, self._rows_in(slab, shard)[used])

    def check_order(self, only: tuple[int, int] | None = None) -> None:
        for shard in [only] if only else pairwise(self._bounds) if self._sorted else ():
            for _ in self._checked_ids(shard):
                pass

    def check_rows(self, only: tuple[int, int] | None = None) -> None:
        """A shard has as many items as rows, so if each row is named, none is named twice."""
        for first, last in [only] if only else pairwise(self._bounds) if self._rows else ():
            for start in range(first, last, MARKED_ROWS):
                count = min(last - start, MARKED_ROWS)
                named = np.zeros(-(-count // 8), np.uint8)
                for slab in _slabs(first, last):
                    places = self._rows_in(slab, (first, last)) - start
                    places = places[(places >= 0) & (places < count)]
                    np.bitwise_or.at(named, places >> 3, (1 << (places & 7)).astype(np.uint8))
                if np.bitwise_count(named, out=named).sum() != count:
                    raise self._misnamed((first, last))

    def _checked_ids(self, shard: tuple[int, int]) -> Iterator[tuple[Box, NDArray]]:
        previous = np.empty(0, np.int64)
        for slab in _slabs(*shard):
            ids = self._ids.read(slab)
            if self._sorted:
                run = np.concatenate([previous, ids])
                before, after, previous = run[:-1], run[1:], ids[-1:]
                if (wrong := (after < before) | ((after == before) & (after != self._free_id))).any():
                    raise InvalidCheckpointError(
                        f"the raw id {after[wrong.argmax()]} is repeated or out of order in its shard",
                        rule=Rule.ID_MAP_ORDER,
                        file=self._ids.path,
                        table=self._ids.key,
                        rows=shard,
                    )
            yield slab, ids

    def _ids_of(self, start: int, stop: int, shard: tuple[int, int]) -> NDArray:
        if not self._rows:
            return self._ids.read(Box((start,), (stop - start,)))
        ids, named = np.empty(stop - start, np.int64), np.zeros(stop - start, bool)
        for slab in _slabs(*shard):
            rows = self._rows_in(slab, shard)
            if (inside := (start <= rows) & (rows < stop)).any():
                places = rows[inside] - start
                ids[places], named[places] = self._ids.read(slab)[inside], True
        if not named.all():
            raise self._misnamed(shard)
        return ids

    def _rows_in(self, slab: Box, shard: tuple[int, int]) -> NDArray:
        rows = self._rows.read(slab) if self._rows else np.arange(*slab.rows)
        if rows.min() < shard[0] or rows.max() >= shard[1]:
            raise self._misnamed(shard)
        return rows

    def _misnamed(self, shard: tuple[int, int]) -> InvalidCheckpointError:
        message = "the id map must name each row of this shard once"
        assert self._rows
        return InvalidCheckpointError(
            message, rule=Rule.ID_MAP_ROWS, file=self._rows.path, table=self._ids.key, rows=shard
        )


def _slabs(start: int, stop: int) -> Iterator[Box]:
    return Box((start,), (stop - start,)).slabs(SLAB_ITEMS)


def _named(ids: NDArray, most: int = 8) -> str:
    more = f" and {len(ids) - most:,} more" if len(ids) > most else ""
    return f"the raw id{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:most].tolist()))}{more}"
