"""Sets of rows, kept as ranges so that a whole file's rows take no more room than one."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from embzarr.format.dtypes import NDArray


class RowRanges:
    def __init__(self, pairs: Any = ()) -> None:
        """Each pair has a first row and the row after a last. They may overlap, and come in any order."""
        pairs = np.asarray(pairs, np.int64).reshape(-1, 2)
        pairs = pairs[pairs[:, 0] < pairs[:, 1]]
        starts, stops = np.sort(pairs[:, 0]), np.sort(pairs[:, 1])
        is_apart = starts[1:] > stops[:-1]
        self._starts = np.append(starts[:1], starts[1:][is_apart])
        self._stops = np.append(stops[:-1][is_apart], stops[-1:])

    @classmethod
    def of_rows(cls, rows: NDArray) -> "RowRanges":
        return cls(np.column_stack([rows, rows + 1]))

    @classmethod
    def union(cls, parts: Iterable["RowRanges"]) -> "RowRanges":
        return cls(np.concatenate([cls().pairs, *(each.pairs for each in parts)]))

    @property
    def pairs(self) -> NDArray:
        return np.column_stack([self._starts, self._stops])

    @property
    def count(self) -> int:
        return int((self._stops - self._starts).sum())

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._starts.tolist(), self._stops.tolist(), strict=True)

    def __bool__(self) -> bool:
        return bool(len(self._starts))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowRanges) and np.array_equal(self.pairs, other.pairs)

    def __or__(self, other: "RowRanges") -> "RowRanges":
        return RowRanges.union([self, other])

    def __sub__(self, other: "RowRanges") -> "RowRanges":
        cuts = np.union1d(self.pairs, other.pairs)
        pieces = np.column_stack([cuts[:-1], cuts[1:]])
        return RowRanges(pieces[self.contains(cuts[:-1]) & ~other.contains(cuts[:-1])])

    def within(self, start: int, stop: int) -> "RowRanges":
        chosen = slice(self._stops.searchsorted(start, "right"), self._starts.searchsorted(stop))
        return RowRanges(np.column_stack([self._starts[chosen], self._stops[chosen]]).clip(start, stop))

    def contains(self, rows: NDArray) -> NDArray:
        return self._starts.searchsorted(rows, "right") > self._stops.searchsorted(rows, "right")

    def touches(self, starts: NDArray, stops: NDArray) -> NDArray:
        """For each of some ranges, whether it has any of the rows."""
        overlaps = self._starts.searchsorted(stops) > self._stops.searchsorted(starts, "right")
        return np.asarray(overlaps & (starts < stops))

    def rows(self) -> NDArray:
        lengths = self._stops - self._starts
        return np.asarray(np.repeat(self._stops - lengths.cumsum(), lengths) + np.arange(lengths.sum()))

    def __repr__(self) -> str:
        return f"RowRanges({list(self)})"

    def __str__(self) -> str:
        shown = [f"{a:,}" if b - a == 1 else f"{a:,} to {b - 1:,}" for a, b in self.pairs[:8].tolist()]
        return "; ".join(shown) + ("; and more" if len(self._starts) > 8 else "")
