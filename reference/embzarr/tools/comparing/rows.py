"""Count the rows in which two arrays differ, a slab at a time."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from embzarr.array.source import ArraySource, read_rows
from embzarr.array.writer import BATCH_BYTES
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.parallel import Meter, Task, run_tasks

SHOWN_ROWS = 10


@dataclass
class RowTally:
    tolerance: float = 0.0
    """Relative."""
    count: int = 0
    first: list[int] = field(default_factory=list)
    largest: float = 0.0
    """Infinite where only one side is finite."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, labels: NDArray, a: NDArray, b: NDArray) -> None:
        unequal = (a != b).reshape(len(a), -1)
        rows = np.flatnonzero(unequal.any(axis=1))
        if not len(rows):
            return
        a, b, unequal = (values.reshape(len(values), -1)[rows] for values in (a, b, unequal))
        a, b = a.astype(np.float64), b.astype(np.float64)
        unequal &= ~(np.isnan(a) & np.isnan(b))
        with np.errstate(all="ignore"):
            gap = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
            if self.tolerance:
                unequal &= ~np.isclose(a, b, rtol=self.tolerance, atol=0)
        found = np.sort(labels[rows[unequal.any(axis=1)]])
        with self._lock:
            self.count += len(found)
            self.first = sorted([*self.first, *found[:SHOWN_ROWS].tolist()])[:SHOWN_ROWS]
            self.largest = max(self.largest, float(gap.max(initial=0, where=unequal)))


def compare_by_row(a: ArraySource, b: ArraySource, tally: RowTally, meter: Meter) -> None:
    def compare(slab: Box) -> None:
        tally.add(np.arange(*slab.rows), read_rows(a, *slab.rows), read_rows(b, *slab.rows))
        meter.advance(slab.volume * dtypes.stored(a.dtype).itemsize)

    run_tasks(partial(compare, slab) for slab in a.slabs(Box.whole(a.shape), BATCH_BYTES))


def compare_matched(a: ArraySource, b: ArraySource, matches: NDArray, tally: RowTally) -> None:
    """`matches` has the columns label, row in `a` and row in `b`."""

    def compare(part: NDArray) -> None:
        ours, theirs = (dtypes.to_readable(view.take(part[:, i]), view.dtype) for i, view in ((1, a), (2, b)))
        tally.add(part[:, 0], ours, theirs)

    def tasks() -> Iterator[Task]:
        height = max(1, BATCH_BYTES // (8 * max(1, int(np.prod(a.shape[1:])))))
        return (partial(compare, matches[start : start + height]) for start in range(0, len(matches), height))

    run_tasks(tasks())
