"""A base's array, with some of its rows replaced by those of a patch."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, Damaged, InPlaceSource, Lineage, Zeroed
from embzarr.errors import CheckpointError, InvalidCheckpointError, with_rows
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.ranges import RowRanges
from embzarr.format.rules import Rule

_BLOCK = 2**15
_CACHED_BLOCKS = 32
_SLAB_BYTES = 2**21
NOT_PATCHED = -1


class _Gap(NamedTuple):
    """A damaged part of a patch's row numbers."""

    error: CheckpointError
    places: tuple[int, int]
    rows: tuple[int, int]
    """Those between its neighbours, of which it is unknown whether they are patched."""


class PatchRows:
    """The ascending row numbers of a patch. They are read in blocks, so a lookup need not read them all."""

    def __init__(self, reader: ArrayReader, height: int, base_rows: int | None) -> None:
        """`height` is the number of rows of the whole array."""
        self.reader, self.height, self.count = reader, height, reader.shape[0]
        self._base_rows = height if base_rows is None else base_rows
        self._numbers = range(ceil_div(self.count, _BLOCK))
        self._blocks: dict[int, NDArray] = {}
        self._firsts: dict[int, int] = {}
        self._gaps: list[_Gap] = []
        """Looked for only once a read has met damage."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reader, self.height, self._base_rows)

    def between(self, start: int, stop: int) -> tuple[int, NDArray]:
        """The place in the patch of the first patched row of a run, and all its patched rows."""
        found = self._between(start, stop)
        self._refuse(lambda unknown: unknown.within(start, stop))
        return found

    def _between(self, start: int, stop: int) -> tuple[int, NDArray]:
        numbers = range(self._block_of(start), self._block_of(stop - 1) + 1) if start < stop else range(0)
        rows = np.concatenate([np.empty(0, np.int64), *map(self._block, numbers)])
        first, after = rows.searchsorted([start, stop])
        return numbers.start * _BLOCK + int(first), rows[first:after].copy()

    def places(self, rows: NDArray) -> NDArray:
        """The place of each row in the patch, or `NOT_PATCHED`."""
        order = np.argsort(rows, kind="stable")
        rising, places, done = rows[order], np.full(len(rows), NOT_PATCHED), 0
        while done < len(rows):
            number = self._block_of(int(rising[done]))
            block = self._block(number)
            after = len(rows)
            if number + 1 in self._numbers:
                after = int(rising.searchsorted(self._first(number + 1)))
            within = block.searchsorted(rising[done:after]).clip(max=len(block) - 1)
            found = block[within] == rising[done:after]
            places[order[done:after][found]] = number * _BLOCK + within[found]
            done = after
        self._refuse(lambda unknown: unknown.contains(rows).any())
        return places

    def rows_at(self, start: int, stop: int) -> NDArray:
        """The rows at a run of places."""
        numbers = range(start // _BLOCK, ceil_div(stop, _BLOCK))
        return np.concatenate(list(map(self._block, numbers)))[start % _BLOCK :][: stop - start]

    def patched_in(self, rows: RowRanges) -> RowRanges:
        return RowRanges.union(RowRanges.of_rows(self._between(*each)[1]) for each in rows)

    def unknown(self, places: RowRanges) -> RowRanges:
        """The rows that damage at these places leaves in doubt."""
        for start, _ in places:
            self._block(start // _BLOCK)
        return RowRanges([gap.rows for gap in self._gaps if places.within(*gap.places)])

    def _refuse(self, needs: Callable[[RowRanges], object]) -> None:
        for gap in self._gaps:
            if needs(RowRanges([gap.rows])):
                raise with_rows(gap.error, gap.rows)

    def check(self) -> None:
        for number in self._numbers:
            self._block(number)

    def _block_of(self, row: int) -> int:
        return max(0, bisect_right(self._numbers, row, key=self._first) - 1)

    def _first(self, number: int) -> int:
        if number not in self._firsts:
            self._block(number)
        return self._firsts[number]

    def _block(self, number: int) -> NDArray:
        if (block := self._blocks.get(number)) is not None:
            return block
        # With the last row of the block before, so that the order is checked across blocks too.
        before, stop = min(number, 1), min(self.count, (number + 1) * _BLOCK)
        rows = self._read(number * _BLOCK - before, stop)
        last = self.height - self.count + np.arange(stop - len(rows), stop)  # the most that each can be
        if rows[0] < 0 or (rows > last).any() or (rows[1:] <= rows[:-1]).any():
            message = f"the rows of a patch must ascend strictly, from 0 up to {self.height:,}"
            raise self.reader.fault(Rule.PATCH_ROWS, message)
        if (rows != last)[last >= self._base_rows].any():
            raise self.reader.fault(
                Rule.PATCH_ROWS, f"a patch must have all rows from {self._base_rows:,} on"
            )
        if len(self._blocks) >= _CACHED_BLOCKS:
            self._blocks = {}  # swapped rather than locked, as a lock could be held across a fork
        self._blocks[number], self._firsts[number] = rows[before:], int(rows[before])
        return rows[before:]

    def _read(self, start: int, stop: int) -> NDArray:
        """Damaged numbers are replaced by stand-ins that keep the order, so the others can be found."""
        try:
            return self.reader.read(self.reader.whole.with_rows(start, stop))
        except InvalidCheckpointError:
            self._gaps = self._gaps or self._find_gaps()
            if not self._gaps:
                raise
        places = np.arange(start, stop)
        rows = Zeroed(self.reader, RowRanges([gap.places for gap in self._gaps])).take(places)
        for gap in self._gaps:
            inside = RowRanges([gap.places]).contains(places)
            rows[inside] = gap.rows[1] - (gap.places[1] - places[inside])
        return rows

    def _find_gaps(self) -> list[_Gap]:
        faults = [each for file in range(self.reader.grid.file_count) for each in self.reader.faults(file)]
        gaps = []
        for start, stop in RowRanges([each.rows for each in faults]):
            first = int(self.reader.take(np.array([start - 1]))[0]) + 1 if start else 0
            after = int(self.reader.take(np.array([stop]))[0]) if stop < self.count else self.height
            error = next(each.error for each in faults if each.rows[0] == start)
            gaps.append(_Gap(error, (start, stop), (first, after)))
        return gaps


class Patched(InPlaceSource):
    def __init__(
        self, base: ArraySource, rows: PatchRows, values: ArrayReader, differs: bool = False
    ) -> None:
        """`differs` says that no row of the patch is as the base has it."""
        self.differs = differs
        self.shape, self.dtype = (rows.height, *base.shape[1:]), base.dtype
        self._base, self._rows, self._values = base, rows, values

    def lineage(self) -> Lineage | None:
        base = self._base.lineage()
        if not base:
            return None
        return Lineage(base.whole, lambda start, stop: self._rows.between(start, stop)[1])

    def lost(self, damaged: Damaged) -> RowRanges:
        in_base = self._base.lost(damaged)
        in_patch = (RowRanges.of_rows(self._rows.rows_at(*places)) for places in damaged(self._values))
        unknown = self._rows.unknown(damaged(self._rows.reader))
        return RowRanges.union([in_base - self._rows.patched_in(in_base), *in_patch, unknown])

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        yield from self._base.slabs(self._of_base(box), max_bytes)
        yield from super().slabs(box.with_rows(self._of_base(box).rows[1], box.rows[1]), max_bytes)

    def _of_base(self, box: Box) -> Box:
        start, stop = box.rows
        return box.with_rows(start, max(start, min(stop, self._base.shape[0])))

    def read_into(self, box: Box, out: NDArray) -> None:
        try:
            self._read_into(box, out)
        except InvalidCheckpointError as error:
            if error.rule == Rule.FILE_SHA256:
                raise
            out[...] = self.take(np.arange(*box.rows), box)  # the patch may hide the damage

    def _read_into(self, box: Box, out: NDArray) -> None:
        if (of_base := self._of_base(box)).volume:
            self._base.read_into(of_base, out[: of_base.sizes[0]])
        first, rows = self._rows.between(*box.rows)
        for slab in self._values.slabs(box.with_rows(first, first + len(rows)), _SLAB_BYTES):
            start, stop = slab.rows
            out[rows[start - first : stop - first] - box.offsets[0]] = self._values.read(slab)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        places = self._rows.places(rows)
        in_patch = places != NOT_PATCHED
        if not in_patch.any():
            return self._base.take(rows, span)
        out = self.empty((len(rows), *(span or self.whole).sizes[1:]))
        out[in_patch] = self._values.take(places[in_patch], span)
        out[~in_patch] = self._base.take(rows[~in_patch], span)
        return out
