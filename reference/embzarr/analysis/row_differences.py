"""Find the rows in which two arrays differ, row by row or with the rows paired by their ids."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, ReusedMemory, column_blocks
from embzarr.array.writer import BATCH_BYTES
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Meter, run_tasks
from embzarr.rows.id_map import IdMapItems, StoredIdMap
from embzarr.rows.space import NO_ROW, RowIds, as_array

SHOWN_ROWS = 10
_SCAN_BYTES = 32 * 2**20
IDS_PER_PASS = 2**19
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class MovedRow(NamedTuple):
    row: int
    id: int | str | None
    """None if the row has none."""
    distance: float
    """Euclidean, between the row in A and in B. Infinite where only one side is finite."""


@dataclass(frozen=True, eq=False)
class DifferingRows:
    count: int
    rows: NDArray
    """Rising: the first ten, or with `all_rows` every one. They are A's, unless only B has them."""
    ids: NDArray | None = None
    """Of those rows, if the table has ids."""
    largest: float | None = None
    """The widest gap in a value: infinite if only one is finite, and None if a side lacks the rows."""
    moved_most: list[MovedRow] = field(default_factory=list)


class Detail(NamedTuple):
    """How much to keep of the rows that differ."""

    all_rows: bool
    top: int


class Tally:
    """Counts the rows that differ, from several threads."""

    def __init__(self, detail: Detail) -> None:
        self.count, self._detail = 0, detail
        self._largest: float | None = None
        self._rows = [np.empty(0, np.int64)]
        self._moved, self._distances = np.empty(0, np.int64), np.empty(0)
        self._lock = threading.Lock()

    def add(self, rows: NDArray, distances: NDArray | None = None, largest: float = 0.0) -> None:
        with self._lock:
            self.count += len(rows)
            self._rows.append(rows)
            if not self._detail.all_rows:
                self._rows = [np.sort(np.concatenate(self._rows))[:SHOWN_ROWS]]
            if distances is None:
                return
            self._largest = max(self._largest or 0.0, largest)
            if len(self._moved) == self._detail.top:
                far = distances >= self._distances.min(initial=np.inf)
                rows, distances = rows[far], distances[far]
            rows, distances = np.append(self._moved, rows), np.append(self._distances, distances)
            order = np.lexsort([rows, -distances])[: self._detail.top]
            self._moved, self._distances = rows[order], distances[order]

    def result(self, row_ids: RowIds | None) -> DifferingRows:
        rows = np.sort(np.concatenate(self._rows))
        ids = row_ids.take(np.append(rows, self._moved)) if row_ids else None
        moved_ids = [None] * len(self._moved) if ids is None else ids[len(rows) :].tolist()
        moved = list(map(MovedRow, self._moved.tolist(), moved_ids, self._distances.tolist()))
        return DifferingRows(
            self.count, rows, None if ids is None else ids[: len(rows)], self._largest, moved
        )


class ArrayPair:
    """One array of each side, and the rows in which they have been found to differ."""

    def __init__(
        self, label: str, a: ArraySource, b: ArraySource, tally: Tally, tolerance: float = 0.0
    ) -> None:
        """`tolerance` is relative."""
        self.label, self.a, self.b, self.tally, self._tolerance = label, a, b, tally, tolerance

    def compare_by_row(self, meter: Meter) -> None:
        if _scan_alike(self.a, self.b):
            slabs = self.a.slabs(self.a.whole, _SCAN_BYTES)
            run_tasks(partial(self._compare_scans, *slab.rows, meter) for slab in slabs)
            return
        ours, theirs = ReusedMemory(), ReusedMemory()

        def read(box: Box) -> tuple[NDArray, NDArray]:
            return ours.read(self.a, box), theirs.read(self.b, box)

        def compare(slab: Box) -> None:
            self._compare(np.arange(*slab.rows), slab, read)
            meter.advance(slab.volume * self.a.itemsize)

        run_tasks(partial(compare, slab) for slab in self.a.slabs(self.a.whole, BATCH_BYTES))

    def _compare_scans(self, start: int, stop: int, meter: Meter) -> None:
        """Equal chunks are compared where they were read, and never copied."""
        for a, b in zip(self.a.scan(start, stop), self.b.scan(start, stop), strict=True):
            span = self.a.whole.with_rows(start, start := start + a.shape[0] * a.shape[1])
            if not _same_bytes(a, b):
                self._compare_values(np.arange(*span.rows), [(a, b)])
            meter.advance(a.nbytes)

    def compare_matched(self, rows: NDArray, in_a: NDArray, in_b: NDArray, meter: Meter) -> None:
        """`in_a` and `in_b` are places in the arrays, and `rows` what to count them as."""

        def compare(part: slice) -> None:
            span = self.a.whole.with_rows(0, len(rows[part]))
            self._compare(
                rows[part], span, lambda box: (self.a.take(in_a[part], box), self.b.take(in_b[part], box))
            )
            meter.advance(span.volume * self.a.itemsize)

        # B's rows are scattered, so the more are fetched at once the fewer chunks are read twice.
        height = max(1, 4 * BATCH_BYTES // (8 + self.a.itemsize * self.a.width))
        run_tasks(partial(compare, slice(start, start + height)) for start in range(0, len(rows), height))

    def _compare(self, rows: NDArray, span: Box, read: Callable[[Box], tuple[NDArray, NDArray]]) -> None:
        blocks, same_type = map(read, column_blocks(span)), self.a.dtype == self.b.dtype
        self._compare_values(rows, (pair for pair in blocks if not (same_type and _same_bytes(*pair))))

    def _compare_values(self, rows: NDArray, blocks: Iterable[tuple[NDArray, NDArray]]) -> None:
        """Each pair of blocks has some columns of all these rows."""
        differs, distances, largest = np.zeros(len(rows), bool), np.zeros(len(rows)), 0.0
        for a, b in blocks:
            a = dtypes.to_readable(a, self.a.dtype).reshape(len(rows), -1)
            b = dtypes.to_readable(b, self.b.dtype).reshape(len(rows), -1)
            unequal = a != b
            places = np.flatnonzero(unequal.any(axis=1))
            if not len(places):
                continue
            with np.errstate(all="ignore"):
                a, b, unequal = a[places].astype(np.float64), b[places].astype(np.float64), unequal[places]
                unequal &= ~(np.isnan(a) & np.isnan(b))
                if self._tolerance:
                    unequal &= ~np.isclose(a, b, rtol=self._tolerance, atol=0)
                gaps = np.abs(np.subtract(a, b, out=a), out=a)
                gaps[np.isnan(gaps)] = np.inf
                gaps[~unequal] = 0
                distances[places] = np.hypot(distances[places], np.sqrt(np.einsum("ij,ij->i", gaps, gaps)))
            differs[places] |= unequal.any(axis=1)
            largest = max(largest, float(gaps.max()))
        if differs.any():
            self.tally.add(rows[differs], distances[differs], largest)


def _scan_alike(a: ArraySource, b: ArraySource) -> bool:
    """Whether scans of the two show the same rows at each step, in memory of a bounded size."""
    if not (isinstance(a, ArrayReader) and isinstance(b, ArrayReader)):
        return False
    return (
        (a.grid, a.dtype) == (b.grid, b.dtype) and a.scans_in_place and a.manifest.chunk_bytes <= BATCH_BYTES
    )


def _same_bytes(a: NDArray, b: NDArray) -> bool:
    """Compared as integers, which is faster than by value, above all for 16-bit floats."""
    word = f"u{a.itemsize}"
    return np.array_equal(a.view(word), b.view(word))


class Matches(NamedTuple):
    """Some of the ids that both sides have, in the order of A's rows."""

    a: IdMapItems
    b: IdMapItems


def match_ids(a: RowIds, b: RowIds, only_in_a: Tally, only_in_b: Tally) -> Iterator[Matches]:
    """A bounded share of the ids at a time. The rows of those that one side lacks go to its tally."""
    if isinstance(a, StoredIdMap) and isinstance(b, StoredIdMap):
        yield from _match_items(a, b, only_in_a, only_in_b)
        return
    shared = 0
    for ids, span in a.in_row_order(IDS_PER_PASS):
        rows, partners = as_array(span), b.rows_of(ids, NO_ROW)
        only_in_a.add(rows[partners == NO_ROW])
        ids, rows, partners = (each[partners != NO_ROW] for each in (ids, rows, partners))
        shared += len(ids)
        yield Matches(IdMapItems(ids, rows, rows), IdMapItems(ids, partners, partners))
    for ids, span in b.in_row_order(IDS_PER_PASS) if shared < b.count() else ():
        only_in_b.add(as_array(span)[a.rows_of(ids, NO_ROW) == NO_ROW])


def _match_items(a: StoredIdMap, b: StoredIdMap, only_in_a: Tally, only_in_b: Tally) -> Iterator[Matches]:
    passes = ceil_div(max(a.rows, b.rows), IDS_PER_PASS)
    for share in range(passes):
        ours, theirs = _share_of_ids(a, share, passes), _share_of_ids(b, share, passes)
        _, in_a, in_b = np.intersect1d(ours.raw_ids, theirs.raw_ids, return_indices=True)
        only_in_a.add(np.delete(ours.rows, in_a))
        only_in_b.add(np.delete(theirs.rows, in_b))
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
