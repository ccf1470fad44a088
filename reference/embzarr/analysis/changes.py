"""`export --since`: the rows of a table whose bits differ between two checkpoints."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, Rows, read_chosen
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.dtypes import NDArray
from embzarr.parallel import map_ahead
from embzarr.rows.space import NO_ROW, RowIds, slabs

_SLAB_BYTES = 4 * 2**20
_NONE = np.empty(0, np.int64)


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


def changes_by_id(new: ArraySource, old: ArraySource, tables: tuple[StoredEntry, StoredEntry]) -> RowChanges:
    """An id that has only moved to another row has not changed."""
    ours, theirs = (table.row_ids() for table in tables)
    assert ours
    if not theirs or not ours.can_pair_with(theirs):
        gone = _with_ids(np.arange(theirs.rows), theirs)[1] if theirs else _NONE
        return RowChanges(_with_ids(np.arange(ours.rows), ours)[0], gone)
    rows = changes_by_row(new, old).rows
    records = [table.entry.ids for table in tables]
    is_same = records[0] and records[1] and records[0].sha256 == records[1].sha256
    moved = _NONE if is_same else np.concatenate([_NONE, *_rows_with_other_ids(ours, theirs)])
    arrived, ids = _with_ids(moved[moved < ours.rows], ours)
    before = theirs.rows_of(ids, NO_ROW)
    known = before != NO_ROW
    stayed = _with_ids(np.setdiff1d(rows, moved, assume_unique=True), ours)[0]
    parts = [stayed, arrived[~known], _differing(new, old, arrived[known], before[known])]
    left = _with_ids(moved[moved < theirs.rows], theirs)[1]
    return RowChanges(np.sort(np.concatenate(parts)), left[ours.rows_of(left, NO_ROW) == NO_ROW])


def _with_ids(rows: NDArray, row_ids: RowIds) -> tuple[NDArray, NDArray]:
    """Those that have an id, and their ids."""
    ids = row_ids.take(rows)
    used = ~np.ma.getmaskarray(ids)
    return rows[used], np.asarray(ids)[used]


def _rows_with_other_ids(ours: RowIds, theirs: RowIds) -> Iterator[NDArray]:
    shared = min(ours.rows, theirs.rows)
    for start, stop in slabs(0, shared):
        a, b = ours.read(start, stop), theirs.read(start, stop)
        gained_or_lost = np.ma.getmaskarray(a) != np.ma.getmaskarray(b)
        yield start + np.flatnonzero(gained_or_lost | np.ma.filled(a != b, False))
    yield np.arange(shared, max(ours.rows, theirs.rows))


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
