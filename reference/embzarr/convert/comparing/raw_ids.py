"""Pair up the raw ids of two managed-collision tables, a bounded share of the ids at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.checkpoint.raw_ids import RawIds
from embzarr.format.boxes import ceil_div
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TableEntry

_IDS_PER_PASS = 2**19
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Matches(NamedTuple):
    by_row: NDArray
    """Columns: raw id, its row in the first table, its row in the second."""
    by_entry: NDArray
    """The same, with entries of the id map in place of rows."""
    unmatched: tuple[NDArray, NDArray]


def match_ids(*sides: tuple[TableEntry, Mapping[str, ArrayReader]]) -> Iterator[Matches]:
    passes = ceil_div(max(table.shape[0] for table, _ in sides), _IDS_PER_PASS)
    for share in range(passes):
        a, b = (_share_of(table, readers, share, passes) for table, readers in sides)
        ids, in_a, in_b = np.intersect1d(a[0], b[0], return_indices=True)
        order = np.argsort(a[2][in_a])  # so that at least one table is read from top to bottom
        ids, in_a, in_b = ids[order], in_a[order], in_b[order]
        yield Matches(
            np.column_stack([ids, a[2][in_a], b[2][in_b]]),
            np.column_stack([ids, a[1][in_a], b[1][in_b]]),
            (np.setdiff1d(a[0], ids), np.setdiff1d(b[0], ids)),
        )


def _share_of(table: TableEntry, readers: Mapping[str, ArrayReader], share: int, passes: int) -> NDArray:
    assert table.id_map
    parts = [np.empty((3, 0), np.int64)]
    for block in RawIds(table.id_map, readers.__getitem__).in_entry_order():
        chosen = (block.raw_ids.view(np.uint64) * _SCRAMBLE >> np.uint64(32)) % passes == share
        parts.append(np.stack([block.raw_ids[chosen], block.entries[chosen], block.rows[chosen]]))
    return np.hstack(parts)
