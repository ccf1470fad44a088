"""An array of one axis that is put together from runs: of a base's array plus a constant, or of literals."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, Damaged
from embzarr.errors import InvalidCheckpointError
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.ranges import RowRanges
from embzarr.format.rules import Rule

_BLOCK = 2**11
_CACHED_BLOCKS = 256
_SPARE_ELEMENTS = 2**14
"""Runs are read together if no more than this lies between them, beyond their own length."""


class SpliceRuns:
    """The stored runs. They are read in blocks, so a lookup need not read them all.

    In memory each has its first place, its end, its first place in its source, and its addend.
    """

    def __init__(self, reader: ArrayReader, length: int, base_length: int, literals: int) -> None:
        self.reader, self.length, self._limits = reader, length, (base_length, literals)
        self._numbers = range(ceil_div(reader.shape[0], _BLOCK))
        self._blocks: dict[int, NDArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reader, self.length, *self._limits)

    def holding(self, places: NDArray) -> NDArray:
        """The run of each of some places, which rise."""
        found, done = [np.empty((0, 4), np.int64)], 0
        while done < len(places):
            block = self._block(self._block_of(int(places[done])))
            after = int(places.searchsorted(block[-1, 1]))
            found.append(block[block[:, 1].searchsorted(places[done:after], "right")])
            done = after
        return np.concatenate(found)

    def between(self, start: int, stop: int) -> Iterator[NDArray]:
        """A block at a time, the runs that hold these places, cut down to them."""
        while start < stop:
            block = self._block(self._block_of(start))
            runs = block[(block[:, 1] > start) & (block[:, 0] < stop)]
            runs[0, 2] += (start - runs[0, 0]) * (1 if runs[0, 2] >= 0 else -1)
            runs[0, 0], runs[-1, 1] = start, min(stop, runs[-1, 1])
            start = int(runs[-1, 1])
            yield runs

    def reachable(self, first: int = 0, after: int | None = None) -> Iterator[NDArray]:
        """The blocks that a search finds without meeting damage. It halves as `_block_of` does."""
        after = len(self._numbers) if after is None else after
        middle = (first + 1 + after) // 2 if first + 1 < after else first
        try:
            block = self._block(middle)
        except InvalidCheckpointError:
            return
        if middle == first:
            yield block
        else:
            yield from self.reachable(first, middle)
            yield from self.reachable(middle, after)

    def check(self) -> None:
        for number in self._numbers:
            self._block(number)

    def _block_of(self, place: int) -> int:
        """It starts no later than the place, and the next block after it, however wrong the others are."""
        return bisect_right(self._numbers, place, lo=1, key=lambda number: self._block(number)[0, 0]) - 1

    def _block(self, number: int) -> NDArray:
        if (block := self._blocks.get(number)) is not None:
            return block
        reader, before = self.reader, min(number, 1)  # the run before says where the first one starts
        stop = min(reader.shape[0], (number + 1) * _BLOCK)
        stored = reader.read(reader.whole.with_rows(number * _BLOCK - before, stop))
        bounds = stored[:, 0] if before else np.append(0, stored[:, 0])
        is_short = stop == reader.shape[0] and bounds[-1] != self.length
        if is_short or bounds[0] < 0 or bounds[-1] > self.length or (bounds[1:] <= bounds[:-1]).any():
            raise reader.fault(Rule.SPLICE_RUNS, f"the ends of runs must ascend strictly to {self.length:,}")
        sources, (base_length, literals) = stored[before:, 1], self._limits
        room = np.where(sources < 0, literals - ~sources, base_length - sources)
        if (np.diff(bounds) > room).any():
            raise reader.fault(Rule.SPLICE_RUNS, "a run reaches past the end of its source")
        if len(self._blocks) >= _CACHED_BLOCKS:
            self._blocks = {}  # swapped rather than locked, as a lock could be held across a fork
        block = self._blocks[number] = np.column_stack([bounds[:-1], stored[before:]])
        return block


class Spliced(ArraySource):
    def __init__(
        self, dtype: str, base: ArraySource | None, runs: SpliceRuns, literals: ArraySource | None
    ) -> None:
        """With no `base`, runs add their addends to zeros."""
        self.shape, self.dtype = (runs.length,), dtype
        self._base, self._runs, self._literals = base, runs, literals
        self._word = np.dtype(f"<u{self.itemsize}")

    def lost(self, damaged: Damaged) -> RowRanges:
        in_base, in_literals = (
            each.lost(damaged) if each else RowRanges() for each in (self._base, self._literals)
        )
        found, reached = [], []
        for block in self._runs.reachable():
            reached.append((block[0, 0], block[-1, 1]))
            is_literal = block[:, 2] < 0
            for lost, runs in ((in_base, block[~is_literal]), (in_literals, block[is_literal])):
                firsts = np.where(runs[:, 2] < 0, ~runs[:, 2], runs[:, 2])
                spans = np.column_stack([runs[:, 0], firsts, firsts + runs[:, 1] - runs[:, 0]])
                for start, first, after in spans[lost.touches(*spans.T[1:])].tolist():
                    found.append(RowRanges(lost.within(first, after).pairs + start - first))
        if damaged(self._runs.reader):
            found.append(RowRanges([self.whole.rows]) - RowRanges(reached))
        return RowRanges.union(found)

    def read(self, box: Box) -> NDArray:
        out = self.empty(box.sizes)
        words, top = out.view(self._word), box.offsets[0]
        for runs in self._runs.between(*box.rows):
            is_literal = runs[:, 2] < 0
            runs[is_literal, 2] = ~runs[is_literal, 2]
            runs[:, :2] -= top
            self._fill(words, runs[is_literal], self._literals)
            self._fill(words, runs[~is_literal], self._base)
        return out

    def _fill(self, words: NDArray, runs: NDArray, source: ArraySource | None) -> None:
        if not len(runs):
            return
        lengths = runs[:, 1] - runs[:, 0]
        low, high = int(runs[:, 2].min()), int((runs[:, 2] + lengths).max())
        if source and len(runs) > 1 and high - low > 2 * lengths.sum() + _SPARE_ELEMENTS:
            for half in np.array_split(runs[np.argsort(runs[:, 2])], 2):
                self._fill(words, half, source)
            return
        held = source.read(Box((low,), (high - low,))).view(self._word) if source else None
        for (start, stop, first, _), addend in zip(runs.tolist(), runs[:, 3].astype(self._word), strict=True):
            taken = 0 if held is None else held[first - low : first - low + stop - start]
            np.add(taken, addend, out=words[start:stop])

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        order = np.argsort(rows, kind="stable")
        starts, _, sources, addends = self._runs.holding(rows[order]).T
        is_literal = sources < 0
        places = np.where(is_literal, ~sources, sources) + rows[order] - starts
        words = addends.astype(self._word)
        for source, chosen in ((self._literals, is_literal), (self._base, ~is_literal)):
            if source and chosen.any():
                words[chosen] += source.take(places[chosen]).view(self._word)
        out = self.empty((len(rows),))
        out.view(self._word)[order] = words
        return out
