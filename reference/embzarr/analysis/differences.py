"""The rows in which two arrays differ, and the report of `diff` on them as text, JSON and HTML."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, ReusedMemory, column_blocks
from embzarr.array.writer import BATCH_BYTES
from embzarr.display import as_html
from embzarr.errors import printable
from embzarr.format import dtypes, tagged
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, TABLES
from embzarr.format.geometry import Box
from embzarr.messages import Note, grouped, id_in_json, listed
from embzarr.parallel import Meter, run_tasks
from embzarr.rows.comparison import have_one_origin, suspect_rows
from embzarr.rows.space import RowIds
from embzarr.workers import Workers

SHOWN_ROWS = 10
_SCAN_BYTES = 32 * 2**20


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

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def empty(self) -> "Tally":
        return Tally(self._detail)

    def merge(self, other: "Tally") -> None:
        rows = np.concatenate(other._rows)
        self.add(rows)
        self.count += other.count - len(rows)
        if other._largest is not None:
            self._add_moved(other._moved, other._distances, other._largest)

    def add(self, rows: NDArray, distances: NDArray | None = None, largest: float = 0.0) -> None:
        with self._lock:
            self.count += len(rows)
            self._rows.append(rows)
            if not self._detail.all_rows:
                self._rows = [np.sort(np.concatenate(self._rows))[:SHOWN_ROWS]]
            if distances is not None:
                self._add_moved(rows, distances, largest)

    def _add_moved(self, rows: NDArray, distances: NDArray, largest: float) -> None:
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
        self,
        label: str,
        a: ArraySource,
        b: ArraySource,
        tally: Tally,
        tolerance: float = 0.0,
        shares_base: bool = False,
    ) -> None:
        """`tolerance` is relative.

        With `shares_base`, what both read from the very same files is not read.
        """
        self.is_of_one_array = shares_base and have_one_origin(a, b)
        self.label, self.a, self.b, self.tally, self._tolerance = label, a, b, tally, tolerance

    def empty(self) -> "ArrayPair":
        """The same arrays, for one task, whose tally is then merged."""
        return ArrayPair(
            self.label, self.a, self.b, self.tally.empty(), self._tolerance, self.is_of_one_array
        )

    def compare_by_row(self, workers: Workers) -> None:
        size = _SCAN_BYTES if _scan_alike(self.a, self.b) or self.is_of_one_array else BATCH_BYTES
        compare = partial(_compared_in, self.empty())
        workers.share(compare, self.a.slabs(self.a.whole, size), size, self.tally.merge)

    def compare_slabs(self, slabs: Iterable[Box], meter: Meter) -> None:
        if self.is_of_one_array:
            for slab in slabs:
                rows = suspect_rows(self.a, self.b, *slab.rows)
                self.compare_matched(rows, rows, rows, Meter(None))
                meter.advance(slab.volume * self.a.itemsize)
            return
        if _scan_alike(self.a, self.b):
            run_tasks(partial(self._compare_scans, *slab.rows, meter) for slab in slabs)
            return
        ours, theirs = ReusedMemory(), ReusedMemory()

        def read(box: Box) -> tuple[NDArray, NDArray]:
            return ours.read(self.a, box), theirs.read(self.b, box)

        def compare(slab: Box) -> None:
            self._compare(np.arange(*slab.rows), slab, read)
            meter.advance(slab.volume * self.a.itemsize)

        run_tasks(partial(compare, slab) for slab in slabs)

    def _compare_scans(self, start: int, stop: int, meter: Meter) -> None:
        """Equal chunks are compared where they were read, and never copied."""
        for a, b in zip(self.a.scan(start, stop), self.b.scan(start, stop), strict=True):
            end = start + a.shape[0] * a.shape[1]
            if not _same_bytes(a, b):
                self._compare_values(np.arange(start, end), [(a, b)])
            meter.advance(a.nbytes)
            start = end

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


def _compared_in(pair: ArrayPair, slabs: Iterable[Box], meter: Meter) -> Tally:
    own = pair.empty()
    own.compare_slabs(slabs, meter)
    return own.tally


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


_MOST_DENSE = 2
"""The text sums up the dense entries if more than this many differ."""


@dataclass(frozen=True)
class Difference:
    key: str
    message: str
    rows: DifferingRows | None = None
    section: str | None = None
    """Either "tables" or "dense", or None for the rest of the job."""
    by_id: bool = False
    """Whether rows were paired by their ids."""

    def lines(self) -> Iterator[str]:
        text, rows = f"{self.key}: {self.message}", self.rows
        if not rows:
            yield text
            return
        ids = [None] * len(rows.rows) if rows.ids is None else rows.ids.tolist()
        more = ", ..." if rows.count > len(ids) else ""
        labels = ", ".join(map(self._label, rows.rows.tolist(), ids))
        yield f"{text} ({labels}{more}){_by_up_to(rows.largest)}"
        if (
            self.section == TABLES
            and self.message.startswith("weight")
            and rows.count > 1
            and rows.moved_most
        ):
            moved = (f"{self._label(each.row, each.id)} by {each.distance:.3g}" for each in rows.moved_most)
            yield f"  moved most: {', '.join(moved)}"

    def _label(self, row: int, raw_id: int | str | None) -> str:
        if raw_id is None:
            return f"empty row {row}" if self.rows and self.rows.ids is not None else str(row)
        return repr(raw_id) if self.by_id or isinstance(raw_id, str) else f"id {raw_id}"

    def to_json(self) -> Json:
        document: Json = {"key": self.key, "message": self.message}
        if not (rows := self.rows):
            return document
        ids = None if rows.ids is None else rows.ids.tolist()
        first = (ids if self.by_id and ids else rows.rows.tolist())[:SHOWN_ROWS]
        largest = math.inf if rows.largest is None else rows.largest
        document |= tagged.encode({"count": rows.count, "first": first, "largest": largest}, "rows")
        return document | {
            "rows": rows.rows.tolist(),
            "ids": None if ids is None else list(map(id_in_json, ids)),
            "moved_most": [
                {"row": row, "id": id_in_json(raw_id), "distance": tagged.encode(distance, "distance")}
                for row, raw_id, distance in rows.moved_most
            ],
        }


def _by_up_to(largest: float | None) -> str:
    if largest is None:
        return ""
    return f", by up to {largest:.3g}" if math.isfinite(largest) else ", not all finitely"


@dataclass(frozen=True, repr=False)
class DiffReport:
    differences: list[Difference]
    """Those of the tables first."""
    notes: list[Note]
    entries: int
    """How many pairs of entries were compared."""
    tables: Mapping[str, DifferingRows]
    """The rows whose weights differ, for each table whose weights could be compared; by key or short name."""

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def _verdict(self) -> str:
        return f"{'same' if self.same else 'different'}: {self.entries} entries compared"

    def lines(self) -> Iterator[str]:
        dense = [each for each in self.differences if each.section == DENSE]
        keys = list(dict.fromkeys(each.key for each in dense))
        for difference in self.differences:
            if difference.section != DENSE or len(keys) <= _MOST_DENSE:
                yield from difference.lines()
            elif difference is dense[0]:
                gaps = [each.rows.largest for each in dense if each.rows and each.rows.largest is not None]
                extent = _by_up_to(max(gaps, default=None))
                yield f"{len(keys):,} dense entries differ{extent}: {listed(keys, 3)}"
                yield from (f"  {line}" for line in _grouped(dense))
        yield from (f"note: {note.key}: {note.text}" for note in self.notes)
        yield self._verdict

    def __repr__(self) -> str:
        return "\n".join(printable(line, keep="") for line in self.lines())

    def _repr_html_(self) -> str:
        moved = ((key, *each) for key, rows in self.tables.items() for each in rows.moved_most)
        cells = ([key, row, raw_id, f"{distance:.4g}"] for key, row, raw_id, distance in moved)
        lines = [line for line in self.lines() if not line.startswith("  moved most")][:-1]
        return as_html(self._verdict, lines, ["moved most in", "row", "id", "distance"], cells)

    def to_json(self) -> Json:
        return {
            "same": self.same,
            "differences": [difference.to_json() for difference in self.differences],
            "notes": [{"key": note.key, "message": note.text} for note in self.notes],
        }


def _grouped(differences: list[Difference]) -> list[str]:
    """What differs other than values, such as a learning rate, which is mostly the same for every layer."""
    return grouped((Note(each.key, each.message) for each in differences if not each.rows), most=3)
