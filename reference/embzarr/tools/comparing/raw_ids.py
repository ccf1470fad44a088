"""Pair up the raw ids of two managed-collision tables, a bounded share of the ids at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div

_IDS_PER_PASS = 2**19
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Matches(NamedTuple):
    by_row: NDArray
    """Columns: raw id, its row in the first table, its row in the second."""
    by_entry: NDArray
    """The same, with entries of the id map in place of rows."""
    unmatched: tuple[NDArray, NDArray]


def match_ids(*sides: StoredEntry) -> Iterator[Matches]:
    passes = ceil_div(max(side.entry.shape[0] for side in sides), _IDS_PER_PASS)
    for share in range(passes):
        a, b = (_share_of(side, share, passes) for side in sides)
        ids, in_a, in_b = np.intersect1d(a[0], b[0], return_indices=True)
        order = np.argsort(a[2][in_a])  # so that at least one table is read from top to bottom
        ids, in_a, in_b = ids[order], in_a[order], in_b[order]
        yield Matches(
            np.column_stack([ids, a[2][in_a], b[2][in_b]]),
            np.column_stack([ids, a[1][in_a], b[1][in_b]]),
            (np.setdiff1d(a[0], ids), np.setdiff1d(b[0], ids)),
        )


def _share_of(stored: StoredEntry, share: int, passes: int) -> NDArray:
    id_map = stored.id_map()
    assert id_map
    parts = [np.empty((3, 0), np.int64)]
    for block in id_map.in_item_order():
        chosen = (block.raw_ids.view(np.uint64) * _SCRAMBLE >> np.uint64(32)) % passes == share
        parts.append(np.stack([block.raw_ids[chosen], block.items[chosen], block.rows[chosen]]))
    return np.hstack(parts)
