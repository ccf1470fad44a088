"""Which of an entry's rows damage has taken, given the faults of the stored arrays that it is made from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from embzarr.array.reader import ArrayReader, Fault
from embzarr.array.source import ArraySource, Zeroed, Zeros
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import CheckpointError, InvalidCheckpointError, with_rows
from embzarr.format.entries import COLUMNS
from embzarr.format.ranges import RowRanges
from embzarr.format.run import LostRows
from embzarr.rows.space import slabs

_MOST_PROBLEMS = 2**16
"""For one file. Past it, the last problem spans all the other rows."""
NO_ROWS = (0, 0)

Faults = Mapping[ArrayReader, Sequence[Sequence[Fault]]]
"""For each damaged array, those of each damaged file."""


class EntryDamage:
    def __init__(self, stored: StoredEntry, faults: Faults) -> None:
        self.stored, self._faults = stored, faults
        self._sources: dict[str, ArraySource] = {}
        self.unopened: dict[str, CheckpointError] = {}
        """The arrays that a manifest's damage has taken whole."""
        for path in stored.entry.arrays:
            try:
                self._sources[path] = stored.array(path)
            except InvalidCheckpointError as error:
                self.unopened[path] = error

    @cached_property
    def elements(self) -> dict[str, RowRanges]:
        """By the path of each array that has lost any, the places on its own first axis."""
        damaged = {
            reader: RowRanges([f.rows for file in files for f in file])
            for reader, files in self._faults.items()
        }
        whole = {
            path: RowRanges([(0, self.stored.entry.arrays[path].stored_shape[0])]) for path in self.unopened
        }
        return whole | self._lost(damaged)

    def _lost(self, damaged: Mapping[ArrayReader, RowRanges]) -> dict[str, RowRanges]:
        of_reader: Mapping[ArraySource, RowRanges] = defaultdict(RowRanges, damaged.items())
        found = {path: source.lost(of_reader.__getitem__) for path, source in self._sources.items()}
        return {path: elements for path, elements in found.items() if elements}

    @cached_property
    def readable(self) -> StoredEntry:
        """With zeros in place of all that is lost."""
        specs = self.stored.entry.arrays
        return self.stored.with_arrays(
            {
                path: Zeros(specs[path].stored_shape, specs[path].dtype)
                if path in self.unopened
                else Zeroed(self._sources[path], elements)
                for path, elements in self.elements.items()
            }
        )

    def _rows(self, path: str, elements: RowRanges) -> RowRanges:
        entry = self.stored.entry
        if not entry.row_space.owns(path):
            if path in entry.row_arrays:
                return elements
            return RowRanges([(0, max(1, entry.height))])
        ids = self.readable.row_ids()
        assert ids
        return ids.rows_at(path, elements)

    def part_of(self, path: str) -> str:
        if self.stored.entry.row_space.owns(path):
            return "ids"
        if path.startswith("optimizer/"):
            return "optimizer"
        return "columns" if path.startswith(COLUMNS) else "values"

    @cached_property
    def lost(self) -> list[LostRows]:
        by_part: dict[str, RowRanges] = defaultdict(RowRanges)
        for path, elements in self.elements.items():
            by_part[self.part_of(path)] |= self._rows(path, elements)
        return [LostRows(self.stored.entry.key, part, rows) for part, rows in by_part.items() if rows]

    def rows_of(self, part: str) -> RowRanges:
        return next((each.rows for each in self.lost if each.part == part), RowRanges())

    def ids_of(self, rows: RowRanges) -> list[int | str | None] | None:
        """None for a row that has no id or has lost it, and in place of the list if the table has no ids."""
        if not (ids := self.readable.row_ids()):
            return None
        found, without, numbers = [], self.rows_of("ids"), rows.rows()
        for some in (numbers[start:stop] for start, stop in slabs(0, len(numbers))):
            known, of_some = ~without.contains(some), np.full(len(some), None)
            with suppress(InvalidCheckpointError):  # ids that break a rule are a problem of their own
                of_some[known] = ids.take(some[known]).tolist()
            found += of_some.tolist()
        return found

    def span_of(self, problem: CheckpointError) -> tuple[int, int] | None:
        """The rows that go with a manifest, if the problem is that one's."""
        paths = [path for path, error in self.unopened.items() if str(error) == str(problem)]
        if not paths:
            return None
        runs = list(RowRanges.union(self._rows(path, self.elements[path]) for path in paths))
        return (runs[0][0], runs[-1][1]) if runs else NO_ROWS

    def problems(self) -> Iterator[CheckpointError]:
        """One for each run of rows that a file's damage has taken. If it has taken none, one with no rows."""
        for reader, files in self._faults.items():
            for faults in files:
                lost = self._lost({reader: RowRanges([fault.rows for fault in faults])})
                runs = list(RowRanges.union(map(self._rows, lost, lost.values())))
                if len(runs) > _MOST_PROBLEMS:
                    runs = [*runs[:_MOST_PROBLEMS], (runs[_MOST_PROBLEMS][0], runs[-1][1])]
                starts = np.array([fault.rows[0] for fault in faults])
                for rows in runs or [NO_ROWS]:
                    nearest = 0
                    if faults[0].error.rows:  # else the array's places are not the entry's rows
                        nearest = max(0, int(starts.searchsorted(rows[0], "right")) - 1)
                    yield with_rows(faults[nearest].error, rows)
