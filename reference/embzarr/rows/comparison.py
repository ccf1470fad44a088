"""Pair the rows of two tables by their ids, and find the rows whose bits have changed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.patched import Patched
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


class Matches(NamedTuple):
    """A bounded share of the ids. Those that both sides have are in the order of A's rows."""

    a: IdMapItems
    b: IdMapItems
    only_in_a: NDArray
    """Their rows."""
    only_in_b: NDArray


def matchings(a: RowIds, b: RowIds) -> list[Callable[[], Matches]]:
    """Each finds one share, and can do so on any machine."""
    rows = max(a.rows, b.rows)
    if isinstance(a, StoredIdMap) and isinstance(b, StoredIdMap):
        passes = ceil_div(rows, IDS_PER_PASS)
        return [partial(_match_items, a, b, share, passes) for share in range(passes)]
    return [partial(_match_rows, a, b, start) for start in range(0, rows, IDS_PER_PASS)]


def _match_rows(a: RowIds, b: RowIds, start: int) -> Matches:
    """The ids that either side has in a run of rows. An id that has stayed in its row needs no lookup."""
    (ours, rows), (theirs, their_rows) = _ids_from(a, start), _ids_from(b, start)
    partners, is_found = np.full(len(rows), NO_ROW), np.zeros(len(their_rows), bool)
    if a.can_pair_with(b):
        _, in_a, in_b = np.intersect1d(rows, their_rows, assume_unique=True, return_indices=True)
        stayed = ours[in_a] == theirs[in_b] if len(in_a) else np.zeros(0, bool)
        partners[in_a[stayed]] = rows[in_a[stayed]]
        is_found[in_b[stayed]] = True
        moved = partners == NO_ROW
        partners[moved] = b.rows_of(ours[moved], NO_ROW)
        is_found |= np.isin(their_rows, partners[moved])
        is_found[~is_found] = a.rows_of(theirs[~is_found], NO_ROW) != NO_ROW
    both = partners != NO_ROW
    ids, kept, partners = ours[both], rows[both], partners[both]
    return Matches(
        IdMapItems(ids, kept, kept), IdMapItems(ids, partners, partners), rows[~both], their_rows[~is_found]
    )


def _ids_from(ids: RowIds, start: int) -> tuple[NDArray, NDArray]:
    found = ids.read(min(start, ids.rows), min(start + IDS_PER_PASS, ids.rows))
    used = np.flatnonzero(~np.ma.getmaskarray(found))
    return np.asarray(found)[used], start + used


def _match_items(a: StoredIdMap, b: StoredIdMap, share: int, passes: int) -> Matches:
    ours, theirs = _share_of_ids(a, share, passes), _share_of_ids(b, share, passes)
    _, in_a, in_b = np.intersect1d(ours.raw_ids, theirs.raw_ids, return_indices=True)
    order = np.argsort(ours.rows[in_a])  # so that at least one table is read from top to bottom
    return Matches(
        IdMapItems(*np.stack(ours)[:, in_a[order]]),
        IdMapItems(*np.stack(theirs)[:, in_b[order]]),
        np.delete(ours.rows, in_a),
        np.delete(theirs.rows, in_b),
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


def have_one_origin(a: ArraySource, b: ArraySource) -> bool:
    """Whether they are patches of one array, or that array itself."""
    ours, theirs = a.lineage(), b.lineage()
    return bool(ours and theirs and ours.whole == theirs.whole)


def suspect_rows(a: ArraySource, b: ArraySource, start: int, stop: int) -> NDArray:
    """For arrays of one origin, the only rows in which they can differ."""
    return np.union1d(*(each.patched(start, stop) for each in filter(None, (a.lineage(), b.lineage()))))


def changes_by_row(new: ArraySource, old: ArraySource) -> RowChanges:
    shared = min(new.shape[0], old.shape[0])
    suspects: Rows = range(shared)
    sure = _NONE
    if have_one_origin(new, old):
        ours, theirs = (suspect_rows(each, each, 0, shared) for each in (new, old))
        for source, own, others in ((new, ours, theirs), (old, theirs, ours)):
            if isinstance(source, Patched) and source.differs:
                sure = np.union1d(sure, np.setdiff1d(own, others, assume_unique=True))
        suspects = np.setdiff1d(np.union1d(ours, theirs), sure, assume_unique=True)
    found = np.sort(np.append(sure, _differing(new, old, suspects, suspects)))
    rows = np.append(found, np.arange(shared, new.shape[0]))
    return RowChanges(rows, np.arange(shared, old.shape[0]))


def changes_by_id(new: ArraySource, old: ArraySource, ours: RowIds, theirs: RowIds | None) -> RowChanges:
    """An id that has only moved to another row has not changed."""
    if not theirs:
        with_ids = (as_array(rows) for _, rows in ours.in_row_order(IDS_PER_PASS))
        return RowChanges(np.concatenate([_NONE, *with_ids]), _NONE)
    in_place = changes_by_row(new, old).rows
    if (
        isinstance(ours, StoredIds)
        and isinstance(theirs, StoredIds)
        and ours.record.has_same_ids(theirs.record)
    ):
        return RowChanges(ours.with_ids(in_place), np.asarray(ours.take(_NONE)))
    changed, gone = [_NONE], [_NONE]
    for match in matchings(ours, theirs):
        a, b, only_ours, only_theirs = match()
        changed.append(only_ours)
        gone.append(only_theirs)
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
