"""Read the id map of a table whose rows are slots, a slab at a time."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.ranges import RowRanges
from embzarr.format.row_space import HASHED, RAW_IDS_PATH, ROWS, ROWS_PATH, SORTED, IdMap
from embzarr.format.rules import Rule
from embzarr.rows.space import NO_ROW, IdSources, RowIds, RuleCheck, Span, named, places_of, read_span

SLAB_ITEMS = 2**17
WINDOW_ROWS = 2**22
"""How many rows' ids are gathered in one pass over their shard's items."""
MARKED_ROWS = 2**26
"""How many rows are ticked off, at one bit each, in one pass over their shard's items."""
_LEAF_ITEMS = 2**13


class IdMapItems(NamedTuple):
    raw_ids: NDArray
    items: NDArray
    rows: NDArray


class _Buckets(NamedTuple):
    """Where a model looks for an id in a hashed map."""

    size: int
    number: int
    input_hash_size: int

    @classmethod
    def of(cls, id_map: IdMap) -> "_Buckets | None":
        """None if the map does not say."""
        number, hash_size = map(id_map.parameters.get, ("buckets", "input_hash_size"))
        rows = id_map.shard_bounds[-1]
        if (
            id_map.scheme != HASHED
            or id_map.hashes_input
            or type(number) is not int
            or type(hash_size) is not int
        ):
            return None
        is_usable = number > 1 and not rows % number and 0 <= hash_size <= 2**63
        return cls(rows // number, number, hash_size) if is_usable else None

    def route(self, ids: NDArray) -> NDArray:
        """An id that is past `input_hash_size` has no bucket, and gets a number that is none."""
        if self.input_hash_size:
            return ids // ceil_div(self.input_hash_size, self.number)
        return ids % self.number


class StoredIdMap(RowIds):
    why_absent = "never admitted to the id map, or evicted"

    def __init__(self, id_map: IdMap, sources: IdSources) -> None:
        self.record, self._file = id_map, sources.file
        self._free_id, self._bounds = id_map.free_id, id_map.shard_bounds
        self._sorted, self._buckets = id_map.scheme == SORTED, _Buckets.of(id_map)
        self._ids = sources.array(RAW_IDS_PATH)
        self._rows = sources.array(ROWS_PATH) if ROWS in id_map.arrays else None
        self.key, self.rows = sources.key, self._bounds[-1]
        self._window: tuple[int, NDArray] = (0, np.empty(0, np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_window": (0, np.empty(0, np.int64))}

    def read(self, start: int, stop: int) -> NDArray:
        if not self._rows:
            return self._masked(read_span(self._ids, start, stop))
        ids, row = self._ids.empty((stop - start,)), start
        while row < stop:
            part = self._ids_from(row)[: stop - row]
            ids[row - start : row - start + len(part)] = part
            row += len(part)
        return self._masked(ids)

    def _ids_from(self, row: int) -> NDArray:
        """Items are not in the order of the rows, so keep what a pass over them found for the next call."""
        first, ids = self._window
        if not first <= row < first + len(ids):
            place = bisect_right(self._bounds, row)
            shard = self._bounds[place - 1], self._bounds[place]
            first = row - (row - shard[0]) % WINDOW_ROWS
            ids = self._ids_of(first, min(shard[1], first + WINDOW_ROWS), shard)
            self._window = first, ids
        return ids[row - first :]

    def take(self, rows: NDArray) -> NDArray:
        if not self._rows:
            return self._masked(self._ids.take(rows))
        wanted, inverse = np.unique(rows, return_inverse=True)
        items = np.full(len(wanted), NO_ROW)
        for shard in pairwise(self._bounds):
            first, after = wanted.searchsorted(shard)
            if first == after:
                continue
            for slab in _slabs(*shard):
                hits, places = _matches(self._rows_in(slab, shard), wanted)
                items[places] = slab.offsets[0] + hits
            if (items[first:after] == NO_ROW).any():
                raise self._misnamed(shard)
        return self._masked(self._ids.take(items)[inverse])

    def _masked(self, ids: NDArray) -> NDArray:
        return np.ma.MaskedArray(ids, ids == self._free_id, fill_value=self._free_id)

    def _find(self, ids: NDArray) -> NDArray:
        wanted, inverse = np.unique(ids, return_inverse=True)
        rows, usable = np.full(len(wanted), NO_ROW), np.flatnonzero(wanted != self._free_id)
        if len(usable):
            sought = wanted[usable]
            if self._sorted:
                items, which = self._search(sought)
            else:
                items, which = self._probe(sought) or self._scan(sought)
            if len(repeated := sought[np.bincount(which, minlength=len(sought)) > 1]):
                message = f"more than one row for {named(repeated)}; read those by row number"
                raise UsageError(message, table=self.key)
            rows[usable[which]] = self._rows_of_items(items)
        return rows[inverse]

    def _scan(self, wanted: NDArray) -> tuple[NDArray, NDArray]:
        """The items that hold any of `wanted`, and which one each holds."""
        found = [np.empty((2, 0), np.int64)]
        for slab in _slabs(0, self.rows):
            hits, which = _matches(self._ids.read(slab), wanted)
            found.append(np.stack([slab.offsets[0] + hits, which]))
        items, which = np.hstack(found)
        return items, which

    def _probe(self, wanted: NDArray) -> tuple[NDArray, NDArray] | None:
        """As `_scan`, from the ids' own buckets. None if that saves little, or leaves any doubt.

        No rule makes a writer route its ids, so only a scan can tell that one is absent.
        """
        if not (buckets := self._buckets):
            return None
        needed = np.unique(buckets.route(wanted)).tolist()
        is_cheap = 2 * len(needed) * max(buckets.size, SLAB_ITEMS) <= self.rows
        if not is_cheap or needed[0] < 0 or needed[-1] >= buckets.number:
            return None
        found = []
        for bucket in needed:
            for slab in _slabs(bucket * buckets.size, (bucket + 1) * buckets.size):
                held = self._ids.read(slab)
                if (buckets.route(held[held != self._free_id]) != bucket).any():
                    return None
                hits, which = _matches(held, wanted)
                found.append(np.stack([slab.offsets[0] + hits, which]))
        items, which = np.hstack(found)
        return (items, which) if len(np.unique(which)) == len(wanted) else None

    def _search(self, wanted: NDArray) -> tuple[NDArray, NDArray]:
        """As `_scan`, by bisecting every shard, which needs no knowledge of the routing."""
        # A part is a span of the items, and the run of `wanted` that it may hold.
        parts = [(start, stop, 0, len(wanted)) for start, stop in pairwise(self._bounds)]
        spans = []
        while parts:
            halved = []
            for start, stop, first, after in parts:
                # Halving is worth it until there is an id for every few chunks.
                if stop - start > _LEAF_ITEMS * (after - first):
                    halved.append((start, stop, first, after))
                else:
                    spans.append((start, stop))
            middles = [(start + stop) // 2 for start, stop, _, _ in halved]
            cuts = wanted.searchsorted(self._ids.take(np.array(middles, np.int64))).tolist()
            parts = []
            for (start, stop, first, after), middle, cut in zip(halved, middles, cuts, strict=True):
                if first < cut:
                    parts.append((start, middle, first, cut))
                if cut < after:
                    parts.append((middle, stop, cut, after))
        return places_of(wanted, self._ids, spans, self._check_ascending)

    def _rows_of_items(self, items: NDArray) -> NDArray:
        if not self._rows:
            return items
        rows, bounds = self._rows.take(items), np.array(self._bounds)
        shards = bounds.searchsorted(items, "right")
        if len(wrong := shards[bounds.searchsorted(rows, "right") != shards]):
            raise self._misnamed((self._bounds[wrong[0] - 1], self._bounds[wrong[0]]))
        return rows

    def count(self) -> int:
        slabs = _slabs(0, self.rows)
        return sum(int(np.count_nonzero(self._ids.read(slab) != self._free_id)) for slab in slabs)

    def empty_rows(self, start: int, stop: int) -> NDArray:
        return np.ma.getmaskarray(self.read(start, stop))

    def in_item_order(self) -> Iterator[IdMapItems]:
        for shard in pairwise(self._bounds):
            for slab, ids in self._checked_ids(shard):
                used = np.flatnonzero(ids != self._free_id)
                yield IdMapItems(ids[used], slab.offsets[0] + used, self._rows_in(slab, shard)[used])

    def rows_at(self, path: str, elements: RowRanges) -> RowRanges:
        if path == ROWS_PATH:  # a row's item is found by a pass over its shard
            return RowRanges([shard for shard in pairwise(self._bounds) if elements.within(*shard)])
        if path != RAW_IDS_PATH:
            return RowRanges()
        if not self._rows:
            return elements
        return RowRanges.union(self._rows_at(elements.within(*each), each) for each in pairwise(self._bounds))

    def _rows_at(self, items: RowRanges, shard: Span) -> RowRanges:
        """The whole shard, if the items' rows are lost or wrong too."""
        found = []
        for slab in (slab for run in items for slab in _slabs(*run)):
            try:
                rows = np.unique(self._rows_in(slab, shard))
            except InvalidCheckpointError:
                return RowRanges([shard])
            if len(rows) < slab.volume:
                return RowRanges([shard])
            found.append(RowRanges.of_rows(rows))
        return RowRanges.union(found)

    def checks(self) -> list[RuleCheck]:
        return [(self.check_order, (Rule.ID_MAP_ORDER,)), (self.check_rows, (Rule.ID_MAP_ROWS,))]

    def check_order(self, only: Span | None = None) -> None:
        """Of one shard, or of all."""
        if not only and not self._sorted:
            return
        for shard in self._shards(only):
            for _ in self._checked_ids(shard):
                pass

    def check_rows(self, only: Span | None = None) -> None:
        """A shard has as many items as rows, so if each row is named, none is named twice."""
        if not only and not self._rows:
            return
        for first, last in self._shards(only):
            for start in range(first, last, MARKED_ROWS):
                count = min(last - start, MARKED_ROWS)
                marks = np.zeros(ceil_div(count, 8), np.uint8)
                for slab in _slabs(first, last):
                    places = self._rows_in(slab, (first, last)) - start
                    places = places[(places >= 0) & (places < count)]
                    np.bitwise_or.at(marks, places >> 3, (1 << (places & 7)).astype(np.uint8))
                if np.bitwise_count(marks, out=marks).sum() != count:
                    raise self._misnamed((first, last))

    def _shards(self, only: Span | None) -> list[Span]:
        return [only] if only else list(pairwise(self._bounds))

    def _checked_ids(self, shard: Span) -> Iterator[tuple[Box, NDArray]]:
        previous = np.empty(0, np.int64)
        for slab in _slabs(*shard):
            ids = self._ids.read(slab)
            if self._sorted:
                self._check_ascending(np.concatenate([previous, ids]), shard)
            previous = ids[-1:]
            yield slab, ids

    def _check_ascending(self, ids: NDArray, items: Span) -> None:
        before, after = ids[:-1], ids[1:]
        if (wrong := (after < before) | ((after == before) & (after != self._free_id))).any():
            message = f"the raw id {after[wrong.argmax()]} is repeated or out of order in its shard"
            raise InvalidCheckpointError(
                message,
                rule=Rule.ID_MAP_ORDER,
                file=self._file(RAW_IDS_PATH),
                table=self.key,
                rows=items,
            )

    def _ids_of(self, start: int, stop: int, shard: Span) -> NDArray:
        ids, is_named = np.empty(stop - start, np.int64), np.zeros(stop - start, bool)
        for slab in _slabs(*shard):
            rows = self._rows_in(slab, shard)
            if (inside := (start <= rows) & (rows < stop)).any():
                places = rows[inside] - start
                ids[places] = self._ids.read(slab)[inside]
                is_named[places] = True
        if not is_named.all():
            raise self._misnamed(shard)
        return ids

    def _rows_in(self, slab: Box, shard: Span) -> NDArray:
        rows = self._rows.read(slab) if self._rows else np.arange(*slab.rows)
        if rows.min() < shard[0] or rows.max() >= shard[1]:
            raise self._misnamed(shard)
        return rows

    def _misnamed(self, shard: Span) -> InvalidCheckpointError:
        message = "the id map must name each row of this shard once"
        return InvalidCheckpointError(
            message, rule=Rule.ID_MAP_ROWS, file=self._file(ROWS_PATH), table=self.key, rows=shard
        )


def _slabs(start: int, stop: int) -> Iterator[Box]:
    return Box((start,), (stop - start,)).slabs(SLAB_ITEMS)


def _matches(held: NDArray, wanted: NDArray) -> tuple[NDArray, NDArray]:
    """The places in `held` of any of `wanted`, which rise strictly; and their places in that."""
    places = wanted.searchsorted(held).clip(max=len(wanted) - 1)
    hits = np.flatnonzero(wanted[places] == held)
    return hits, places[hits]
