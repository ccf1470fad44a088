"""`RowIds`: the ids of given rows and the rows of given ids, in any row space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, Rows
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.ranges import RowRanges
from embzarr.format.rules import Rule
from embzarr.parallel import map_ahead

SLAB_ITEMS = 2**17
NO_ROW = -1
_LEAST_READ = 2**15

Span = tuple[int, int]
RuleCheck = tuple[Callable[[], None], tuple[Rule, ...]]
"""A check, and the rules that it is for. It may also meet damage to a file, which breaks other rules."""


class IdSources(NamedTuple):
    """The arrays of a table's `RowSpace`, wherever they are."""

    key: str
    array: Callable[[str], ArraySource]
    """By its path below the table's folder."""
    file: Callable[[str], str] = str
    """What an error calls it."""
    is_networked: bool = False


class RowIds(ABC):
    """Reads the arrays of a `RowSpace`. There is a subclass for each kind.

    Ids are int64, uint64 or `str` objects. They are masked where a row is spare, or an empty slot.
    """

    key: str
    rows: int
    dtype: np.dtype[Any] = np.dtype(np.int64)
    has_kind = True
    """False where every row is spare, as the ids to come may yet be strings or integers."""
    spare_rows = 0
    why_absent = "it is not among the table's ids"

    @property
    def are_strings(self) -> bool:
        return self.dtype.kind == "O"

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray:
        """The ids of a run of rows."""

    @abstractmethod
    def take(self, rows: NDArray) -> NDArray:
        """The ids of rows in any order."""

    @abstractmethod
    def _find(self, ids: NDArray) -> NDArray:
        """The row of each id, or `NO_ROW`. They have one axis and the right type, and may repeat."""

    def count(self) -> int:
        """The number of rows that have an id."""
        return self.rows

    def empty_rows(self, start: int, stop: int) -> NDArray | None:
        """A mask of the rows of a run that have no id, if a row can lack one."""
        return None

    def rows_at(self, path: str, elements: RowRanges) -> RowRanges:
        """The rows whose ids cannot be read without these elements of one of the arrays."""
        return RowRanges()

    def checks(self) -> list[RuleCheck]:
        """Between them they check every rule that the arrays must keep."""
        return []

    def in_row_order(self, most: int) -> Iterator[tuple[NDArray, Rows]]:
        """Every id and its row, from up to `most` rows at a time."""
        step = most * max(1, _LEAST_READ // most)
        for first in range(0, self.rows, step):
            read = self.read(first, min(self.rows, first + step))
            for at in range(0, len(read), most):
                ids, start = read[at : at + most], first + at
                if not np.ma.is_masked(ids):
                    yield np.asarray(ids), range(start, start + len(ids))
                elif len(used := np.flatnonzero(~np.ma.getmaskarray(ids))):
                    yield np.asarray(ids)[used], start + used

    def can_pair_with(self, other: "RowIds") -> bool:
        """Whether the ids of each can be looked up in the other."""
        return self.are_strings == other.are_strings or not (self.has_kind and other.has_kind)

    def checked(self, ids: NDArray) -> NDArray:
        """Refuse a number for a string, and a string for a number."""
        if ids.size and self.has_kind and (ids.dtype == object) != self.are_strings:
            kind = "strings" if self.are_strings else "integers"
            message = f"ids must be {kind}, as the table's are, not {ids.flat[:1].tolist()[0]!r:.80}"
            raise UsageError(message, table=self.key)
        return ids

    def rows_of(self, ids: NDArray, missing: int | None = None) -> NDArray:
        """`ids` come from `as_ids`. One that has no row gives `missing`, or if that is None an error."""
        if not ids.size:
            return np.empty(ids.shape, np.int64)
        flat = self.checked(ids).reshape(-1)
        rows = np.full(len(flat), NO_ROW)
        if self.has_kind and flat.dtype == self.dtype:
            rows = self._find(flat)
        elif self.has_kind:  # one side is int64 and the other uint64, so only ids that fit both can match
            fits = flat.view(np.int64) >= 0
            if fits.any():
                rows[fits] = self._find(flat[fits].view(self.dtype))
        if (absent := rows == NO_ROW).any():
            if missing is None:
                raise OutOfRangeError(f"no row for {named(flat[absent])}: {self.why_absent}", table=self.key)
            rows[absent] = missing
        return rows.reshape(ids.shape)


class RowNumbers(RowIds):
    """Where a table has no ids, an id is its row."""

    def __init__(self, rows: int, key: str) -> None:
        self.rows, self.key = rows, key

    def read(self, start: int, stop: int) -> NDArray:
        return np.arange(start, stop)

    def take(self, rows: NDArray) -> NDArray:
        return rows

    def _find(self, ids: NDArray) -> NDArray:
        return np.where((ids >= 0) & (ids < self.rows), ids, NO_ROW)


def as_array(rows: Rows) -> NDArray:
    return rows.start + np.arange(len(rows), dtype=np.int64) if isinstance(rows, range) else rows


def named(ids: NDArray, most: int = 8) -> str:
    distinct = sorted(set(ids.tolist()))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    noun = "ids" if len(distinct) > 1 else "id"
    return f"the raw {noun} {', '.join(f'{i!r:.80}' for i in distinct[:most])}{more}"


def slabs(start: int, stop: int) -> Iterator[Span]:
    return (slab.rows for slab in Box((start,), (stop - start,)).slabs(SLAB_ITEMS))


def read_span(source: ArraySource, start: int, stop: int) -> NDArray:
    return source.read(Box((start,), (stop - start,)))


def places_of(
    wanted: NDArray, ascending: ArraySource, spans: Iterable[Span], check: Callable[[NDArray, Span], None]
) -> tuple[NDArray, NDArray]:
    """Every place in the spans that holds one of `wanted`, which rise strictly; and which one it holds."""

    def search(span: Span) -> tuple[NDArray, NDArray]:
        held = read_span(ascending, *span)
        check(held, span)
        low, high = wanted.searchsorted(held[0]), wanted.searchsorted(held[-1], "right")
        starts = held.searchsorted(wanted[low:high])
        counts = held.searchsorted(wanted[low:high], "right") - starts
        places = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return span[0] + places, np.repeat(np.arange(low, high), counts)

    none = np.empty(0, np.int64)
    found = [(none, none), *map_ahead(search, (each for s in spans for each in slabs(*s)))]
    places, which = map(np.concatenate, zip(*found, strict=True))
    return places, which
