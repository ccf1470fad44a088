"""Pair the rows of two tables by their ids, and find the rows whose bits have changed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, Rows, read_chosen
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div
from embzarr.parallel import map_ahead
from embzarr.rows.id_map import IdMapItems, StoredIdMap
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import NO_ROW, RowIds, as_array

IDS_PER_PASS = 2**19
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_SLAB_BYTES = 4 * 2**20
_NONE = np.empty(0, np.int64)

TakeRows = Callable[[NDArray], object]


class Matches(NamedTuple):
    """Some of the ids that both sides have, in the order of A's rows."""

    a: IdMapItems
    b: IdMapItems


def match_ids(a: RowIds, b: RowIds, only_in_a: TakeRows, only_in_b: TakeRows) -> Iterator[Matches]:
    """A bounded share of the ids at a time. The rows of those that one side lacks go to its function."""
    if isinstance(a, StoredIdMap) and isinstance(b, StoredIdMap):
        yield from _match_items(a, b, only_in_a, only_in_b)
        return
    shared = 0
    for ids, rows, partners in _partners(a, b):
        only_in_a(rows[partners == NO_ROW])
        ids, rows, partners = (each[partners != NO_ROW] for each in (ids, rows, partners))
        shared += len(ids)
        yield Matches(IdMapItems(ids, rows, rows), IdMapItems(ids, partners, partners))
    if shared < b.count():
        for _, rows, partners in _partners(b, a):
            only_in_b(rows[partners == NO_ROW])


def _partners(ours: RowIds, theirs: RowIds) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Our ids, their rows, and the other side's rows for them. An id that has stayed needs no lookup."""
    for ids, span in ours.in_row_order(IDS_PER_PASS):
        rows, partners = as_array(span), np.full(len(ids), NO_ROW)
        if ours.can_pair_with(theirs):
            if isinstance(theirs, StoredIds):
                inside = np.flatnonzero(rows < theirs.rows)
                stayed = inside[np.ma.filled(theirs.take(rows[inside]) == ids[inside], False)]
                partners[stayed] = rows[stayed]
            moved = partners == NO_ROW
            partners[moved] = theirs.rows_of(ids[moved], NO_ROW)
        yield ids, rows, partners


def _match_items(
    a: StoredIdMap, b: StoredIdMap, only_in_a: TakeRows, only_in_b: TakeRows
) -> Iterator[Matches]:
    passes = ceil_div(max(a.rows, b.rows), IDS_PER_PASS)
    for share in range(passes):
        ours, theirs = _share_of_ids(a, share, passes), _share_of_ids(b, share, passes)
        _, in_a, in_b = np.intersect1d(ours.raw_ids, theirs.raw_ids, return_indices=True)
        only_in_a(np.delete(ours.rows, in_a))
        only_in_b(np.delete(theirs.rows, in_b))
        order = np.argsort(ours.rows[in_a])  # so that at least one table is read from top to bottom
        yield Matches(
            *(IdMapItems(*np.stack(side)[:, at[order]]) for side, at in ((ours, in_a), (theirs, in_b)))
        )


def _share_of_ids(id_map: StoredIdMap, share: int, passes: int) -> IdMapItems:
    parts = [np.empty((3, 0), np.int64)]
    for block in id_map.in_item_order():
        chosen = (block.raw_ids.view(np.uint64) * _SCRAMBLE >> np.uint64(32)) % passes == share
        parts.append(np.stack([column[chosen] for column in block]))
    return IdMapItems(*np.hstack(parts))


class RowChanges(NamedTuple):
    rows: NDArray
    """Of the newer table, in order."""
    evicted: NDArray
    """The ids, or the row numbers, that only the older table has."""


def changes_by_row(new: ArraySource, old: ArraySource) -> RowChanges:
    shared = min(new.shape[0], old.shape[0])
    ours, theirs = new.lineage(), old.lineage()
    suspects: Rows = range(shared)
    if ours and theirs and ours.whole == theirs.whole:
        suspects = np.union1d(ours.patched(0, shared), theirs.patched(0, shared))
    rows = np.concatenate([_differing(new, old, suspects, suspects), np.arange(shared, new.shape[0])])
    return RowChanges(rows, np.arange(shared, old.shape[0]))


def changes_by_id(new: ArraySource, old: ArraySource, ours: RowIds, theirs: RowIds | None) -> RowChanges:
    """An id that has only moved to another row has not changed."""
    if not theirs:
        return RowChanges(
            np.concatenate([_NONE, *(as_array(r) for _, r in ours.in_row_order(IDS_PER_PASS))]), _NONE
        )
    in_place = changes_by_row(new, old).rows
    if (
        isinstance(ours, StoredIds)
        and isinstance(theirs, StoredIds)
        and ours.record.has_same_ids(theirs.record)
    ):
        return RowChanges(in_place[~np.ma.getmaskarray(ours.take(in_place))], np.asarray(ours.take(_NONE)))
    changed, gone = [_NONE], [_NONE]
    for a, b in match_ids(ours, theirs, changed.append, gone.append):
        stayed = a.rows == b.rows
        changed.append(_among(a.rows[stayed], in_place))
        changed.append(_differing(new, old, a.rows[~stayed], b.rows[~stayed]))
    evicted = theirs.take(np.sort(np.concatenate(gone)))
    return RowChanges(np.sort(np.concatenate(changed)), np.asarray(evicted))


def _among(rows: NDArray, ascending: NDArray) -> NDArray:
    found: NDArray = rows[ascending.searchsorted(rows, "right") > ascending.searchsorted(rows)]
    return found


def _differing(new: ArraySource, old: ArraySource, rows: Rows, old_rows: Rows) -> NDArray:
    """Those of `rows` whose bits are not those of their partners in `old_rows`."""
    if (new.shape[1:], new.dtype) != (old.shape[1:], old.dtype):
        return np.asarray(rows, np.int64)
    height = max(1, _SLAB_BYTES // max(8, new.width * new.itemsize))
    parts = (slice(start, start + height) for start in range(0, len(rows), height))
    return np.concatenate([_NONE, *map_ahead(partial(_differing_in, new, old, rows, old_rows), parts)])


def _differing_in(new: ArraySource, old: ArraySource, rows: Rows, old_rows: Rows, part: slice) -> NDArray:
    chosen = rows[part]
    ours, theirs = (
        read_chosen(source, each).view(f"u{new.itemsize}").reshape(len(chosen), new.width)
        for source, each in ((new, chosen), (old, old_rows[part]))
    )
    places = np.flatnonzero((ours != theirs).any(axis=1))
    found: NDArray = chosen.start + places if isinstance(chosen, range) else chosen[places]
    return found
