"""`stats`: did training go wrong? Statistics of a checkpoint's values, from one pass in bounded memory."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Executor
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np

from embzarr.analysis.stats_report import (
    DenseStats,
    EntryStats,
    Histogram,
    NonFinite,
    Norms,
    RowNorm,
    RowSet,
    StatsReport,
    TableStats,
    Unexamined,
)
from embzarr.array.source import ArraySource, column_blocks
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, TABLES, TableEntry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.optimizer import KINDS, OptimizerRecord
from embzarr.format.root import Listing
from embzarr.parallel import Meter, Progress, map_ahead
from embzarr.rows.space import RowIds
from embzarr.storage import Location, open_store
from embzarr.storage.output import replacing
from embzarr.workers import Workers

SLAB_BYTES = 4 * 2**20
LISTED_ROWS = 100
BANDS = 48
BINS_PER_OCTAVE = 256
"""A percentile is the middle of its bin, and so within 0.14% of the true value."""
PERCENTILES = (1, 25, 50, 75, 99)
HISTOGRAM_BARS = 48
LARGEST_ROWS = 5
_HUGE = float(np.finfo(np.float64).max)
_BYTES_PER_ROW = 32
"""Norms and row numbers, which outweigh the values of a narrow array."""
_SURVIVING_DECAY = 1e-25
"""Times a squared gradient of 1e-12, this is still a normal float32."""
_NOTHING = np.empty(0)
_SPARSE_ADAM = "SparseAdam"


def stats(
    path: Location,
    *,
    html: Location | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> StatsReport:
    """With `html`, also write a page there. Damage is an error; an unsupported entry is only left out."""
    tree = open_with_hints(open_store(path))
    if html is None:
        return _report(tree, Workers(executor, progress))
    from embzarr.analysis.stats_page import render  # Jinja2 is slow to import

    # The file is opened first, so that a wrong path wastes no long scan.
    with replacing(os.fspath(html), tree.store.location) as file:
        report = _report(tree, Workers(executor, progress))
        file.writelines(part.encode() for part in render(report, tree))
    return report


def _report(tree: Tree, workers: Workers) -> StatsReport:
    run, tables, dense = tree.run(), tree.index(TABLES), tree.index(DENSE)
    opened, unsupported, total = {}, {}, 0
    for listing in tables + dense:
        try:
            stored = tree.entry(listing)
            sources = [stored.values(), *_slots(stored).values(), *stored.columns().values()]
            total += sum(source.whole.volume * source.itemsize for source in sources)
            opened[listing] = stored
        except UnsupportedError as error:
            unsupported[listing] = error.message
    workers.meter.total = total

    def examine(listing: Listing) -> EntryStats:
        if listing in unsupported:
            return Unexamined(listing.key, listing.name, listing.shape, listing.dtype, unsupported[listing])
        # Let each entry go once it is scanned: the chunk indexes add up to 0.1% of the checkpoint.
        stored = opened.pop(listing)
        return _table(stored, workers) if isinstance(stored.entry, TableEntry) else _dense(stored, workers)

    return StatsReport(
        tree.store.location, run.step, run.metadata, list(map(examine, tables)), list(map(examine, dense))
    )


def _slots(stored: StoredEntry) -> dict[str, ArraySource]:
    record = stored.entry.optimizer
    return {name: stored.slot(name) for name in record.slots} if record else {}


def _dense(stored: StoredEntry, workers: Workers) -> DenseStats:
    entry, values = stored.entry, _scan(stored.values(), workers)
    slots = {name: _scan(source, workers) for name, source in _slots(stored).items()}
    return DenseStats(entry.key, entry.short_name, entry.shape, entry.dtype, values, slots)


def _table(stored: StoredEntry, workers: Workers) -> TableStats:
    entry, record, row_ids = stored.entry, stored.entry.optimizer, stored.row_ids()
    norms, untouched = _NormCounter(), _UntouchedCounter(entry.shape[0])
    unknown = why_untouched_is_unknown(record, entry.shape[0])
    telling = squared_gradients(record) if record and not unknown else None
    values = _scan(stored.values(), workers, row_ids, norms=norms)
    slots = {
        name: _scan(source, workers, row_ids, untouched=untouched if name == telling else None)
        for name, source in _slots(stored).items()
    }
    columns = {name: _scan(source, workers, row_ids) for name, source in stored.columns().items()}
    if record and telling and _start_is_unknown(record) and untouched.may_have_another_start:
        unknown = "the accumulators may not have started at zero"
    idle, spread = None if unknown else untouched.result(), norms.result()
    scans = (values, *slots.values(), *columns.values())
    named = [row for found in scans for row in found.non_finite_rows.first]
    if idle:
        named += idle.first
    if spread:
        named += [top.row for top in spread.largest]
    return TableStats(
        key=entry.key,
        name=entry.short_name,
        shape=entry.shape,
        dtype=entry.dtype,
        bits=entry.bits,
        row_space=entry.row_space.name,
        optimizer=record.kind if record else None,
        values=values,
        slots=slots,
        columns=columns,
        norms=spread,
        untouched_rows=idle,
        untouched_unknown=unknown,
        occupied=row_ids.count() if row_ids and (entry.row_space.has_slots or row_ids.spare_rows) else None,
        ids=_ids_of(named, row_ids) if row_ids else {},
    )


def _ids_of(rows: list[int], row_ids: RowIds) -> dict[int, int | str]:
    rows = sorted({row for row in rows if row < row_ids.rows})
    ids = row_ids.take(np.array(rows, np.int64)).tolist()
    return {row: raw_id for row, raw_id in zip(rows, ids, strict=True) if raw_id is not None}


def _start_is_unknown(record: OptimizerRecord) -> bool:
    """Fused kernels start from zero. Other Adagrads start from a value that a save need not record."""
    is_recorded = record.hyperparameters.get("initial_accumulator_value") is not None
    return squared_gradients(record) == "sum" and not record.fused and not is_recorded


def squared_gradients(record: OptimizerRecord) -> str | None:
    """The slot that adds up squared gradients, and so is zero in the rows that never had one."""
    if record.kind == _SPARSE_ADAM:
        return "exp_avg_sq" if "exp_avg_sq" in record.slots else None
    slots = KINDS[record.kind].slots if record.kind in KINDS else ()
    return next((name for name in ("sum", "exp_avg_sq") if name in slots), None)


def why_untouched_is_unknown(record: OptimizerRecord | None, rows: int) -> str | None:
    if not record or not record.slots:
        return "no optimizer state was saved"
    slot, settings = squared_gradients(record), record.hyperparameters
    if not slot or record.slots[slot].shape[:1] != (rows,):
        return f"{record.kind} keeps no known sum of squared gradients"
    if record.slots[slot].dtype == "float16":
        return "float16 state rounds small gradients to zero"
    if settings.get("initial_accumulator_value"):
        return "the accumulators did not start at zero"
    if record.fused or record.kind == _SPARSE_ADAM:  # these update only the rows in a batch
        return None
    if settings.get("weight_decay") and settings.get("weight_decay_mode") not in ("none", "decoupled"):
        return "weight decay may have given every row a gradient"
    beta2, step = settings.get("beta2"), record.step
    if slot == "exp_avg_sq" and beta2 is not None and step and min(abs(beta2), 1) ** step < _SURVIVING_DECAY:
        return "the state of rows touched long ago may have decayed to zero"
    return None


class _Slab(NamedTuple):
    box: Box
    nan: int
    inf: int
    non_finite_rows: NDArray
    norms: NDArray
    least: NDArray
    """Of each row's values, as is `greatest`."""
    greatest: NDArray


def _scan(
    source: ArraySource,
    workers: Workers,
    row_ids: RowIds | None = None,
    norms: "_NormCounter | None" = None,
    untouched: "_UntouchedCounter | None" = None,
) -> NonFinite:
    """Find the NaNs and infinities, and in the same pass fill the counters that are given."""
    held_per_row = source.width * dtypes.readable(source.dtype).itemsize + _BYTES_PER_ROW
    slab_bytes = SLAB_BYTES * source.width * source.itemsize // held_per_row
    total = _Counters(_NonFiniteCounter(source.shape[0]), norms, untouched)
    count = partial(_count, source, row_ids, bool(norms), bool(untouched))
    workers.share(count, source.slabs(source.whole, slab_bytes), slab_bytes, total.merge)
    return NonFinite(total.non_finite.nan, total.non_finite.inf, total.non_finite.result())


class _Counters(NamedTuple):
    non_finite: "_NonFiniteCounter"
    norms: "_NormCounter | None"
    untouched: "_UntouchedCounter | None"

    def merge(self, later: "_Counters") -> None:
        self.non_finite.merge(later.non_finite)
        if self.norms and later.norms:
            self.norms.merge(later.norms)
        if self.untouched and later.untouched:
            self.untouched.merge(later.untouched)


def _count(
    source: ArraySource,
    row_ids: RowIds | None,
    has_norms: bool,
    has_untouched: bool,
    slabs: Iterable[Box],
    meter: Meter,
) -> _Counters:
    non_finite = _NonFiniteCounter(source.shape[0])
    norms = _NormCounter() if has_norms else None
    untouched = _UntouchedCounter(source.shape[0]) if has_untouched else None

    def examine(slab: Box) -> _Slab:
        parts = (examine_block(block) for block in column_blocks(slab))
        return reduce(_joined, parts)

    def examine_block(box: Box) -> _Slab:
        values = dtypes.to_readable(source.read(box), source.dtype).reshape(box.sizes[0], -1)
        lengths = _row_norms(values) if norms else _NOTHING
        finite = np.isfinite(lengths) if norms else np.isfinite(values).all(axis=1)
        suspects = values[~finite]
        nan, inf = int(np.isnan(suspects).sum()), int(np.isinf(suspects).sum())
        ends = _ends_of_rows(values) if untouched else (_NOTHING, _NOTHING)
        return _Slab(box, nan, inf, np.flatnonzero(~finite), lengths, *ends)

    for slab in map_ahead(examine, slabs):
        first = slab.box.offsets[0]
        non_finite.nan += slab.nan
        non_finite.inf += slab.inf
        non_finite.add(first + slab.non_finite_rows)
        empty = row_ids.empty_rows(*slab.box.rows) if row_ids and (norms or untouched) else None
        if norms:  # both counters pass over a NaN
            norms.add(first, slab.norms if empty is None else np.where(empty, np.nan, slab.norms))
        if untouched:
            untouched.add_rows(
                first, slab.least if empty is None else np.where(empty, np.nan, slab.least), slab.greatest
            )
        meter.advance(slab.box.sizes[0] * source.width * source.itemsize)
    return _Counters(non_finite, norms, untouched)


def _ends_of_rows(values: NDArray) -> tuple[NDArray, NDArray]:
    """Each row's least and greatest value. Column by column is far quicker for short rows."""
    columns = np.ascontiguousarray(values.T) if values.shape[1] <= 64 else values.T
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return columns.min(axis=0), columns.max(axis=0)


def _joined(left: _Slab, right: _Slab) -> _Slab:
    """Two blocks of the same, very wide, rows."""
    with np.errstate(all="ignore"):
        both_finite = np.isfinite(left.norms) & np.isfinite(right.norms)
        norms = np.where(both_finite, np.hypot(left.norms, right.norms).clip(max=_HUGE), np.nan)
    rows = np.union1d(left.non_finite_rows, right.non_finite_rows)
    ends = np.minimum(left.least, right.least), np.maximum(left.greatest, right.greatest)
    return _Slab(left.box, left.nan + right.nan, left.inf + right.inf, rows, norms, *ends)


def _row_norms(values: NDArray) -> NDArray:
    """Euclidean, in float64. Not finite exactly for the rows that hold a NaN or an infinity."""
    with np.errstate(all="ignore"):
        norms: NDArray = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
        if values.dtype == np.float64:  # only its squares can leave float64's range
            extreme = np.flatnonzero(np.isinf(norms) | (norms < 1e-150))
            extreme = extreme[np.isfinite(values[extreme]).all(axis=1)]
            norms[extreme] = np.hypot.reduce(values[extreme], axis=1, initial=0).clip(max=_HUGE)
    return norms


class _RowCounter:
    """Takes rows in rising order."""

    def __init__(self, length: int) -> None:
        self._band_rows = max(1, ceil_div(length, BANDS))
        self._bands = np.zeros(ceil_div(length, self._band_rows), np.int64)
        self._first: list[int] = []

    def add(self, rows: NDArray) -> None:
        self._first += rows[: LISTED_ROWS - len(self._first)].tolist()
        self._bands += np.bincount(rows // self._band_rows, minlength=len(self._bands))

    def merge(self, later: Self) -> None:
        self._first = (self._first + later._first)[:LISTED_ROWS]
        self._bands += later._bands

    def result(self) -> RowSet:
        return RowSet(int(self._bands.sum()), self._first, self._band_rows, self._bands.tolist())


class _NonFiniteCounter(_RowCounter):
    nan = inf = 0

    def merge(self, later: Self) -> None:
        super().merge(later)
        self.nan, self.inf = self.nan + later.nan, self.inf + later.inf


class _UntouchedCounter(_RowCounter):
    """Counts the rows of an accumulator that are all zero."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self._least = self._least_in_even_row = math.inf

    def add_rows(self, first_row: int, least: NDArray, greatest: NDArray) -> None:
        even = least == greatest
        self.add(first_row + np.flatnonzero(even & (least == 0)))
        self._least = min(self._least, float(np.fmin.reduce(least, initial=np.inf, dtype=np.float64)))
        self._least_in_even_row = min(self._least_in_even_row, float(least[even].min(initial=np.inf)))

    def merge(self, later: Self) -> None:
        super().merge(later)
        self._least = min(self._least, later._least)
        self._least_in_even_row = min(self._least_in_even_row, later._least_in_even_row)

    @property
    def may_have_another_start(self) -> bool:
        """An accumulator only grows, so an untouched row would hold the array's least value throughout."""
        return 0 < self._least == self._least_in_even_row < math.inf


class _NormCounter:
    """The distribution of the finite norms, in a size that does not grow with the table."""

    def __init__(self) -> None:
        self._count = self._zeros = 0
        self._sum, self._least = Fraction(), _HUGE  # exact, so that it is the same however the work is shared
        self._bins: Counter[int] = Counter()
        self._largest: list[RowNorm] = []

    def add(self, first_row: int, norms: NDArray) -> None:
        rows = np.flatnonzero(np.isfinite(norms))
        if not len(rows):
            return
        norms = norms[rows]
        peak = float(norms.max())
        mean = float((norms / peak).mean()) * peak if peak else 0.0  # a plain sum could overflow
        self._count += len(norms)
        self._sum += Fraction(mean) * len(norms)
        self._least = min(self._least, float(norms.min()))

        positive = norms[norms > 0]
        self._zeros += len(norms) - len(positive)
        bins, counts = np.unique(np.floor(np.log2(positive) * BINS_PER_OCTAVE), return_counts=True)
        self._bins.update(dict(zip(bins.astype(int).tolist(), counts.tolist(), strict=True)))

        place = max(0, len(norms) - LARGEST_ROWS)
        cutoff = np.partition(norms, place)[place]
        top = np.concatenate([np.flatnonzero(norms > cutoff), np.flatnonzero(norms == cutoff)[:LARGEST_ROWS]])
        self._add_largest([RowNorm(first_row + int(rows[i]), float(norms[i])) for i in top])

    def _add_largest(self, others: list[RowNorm]) -> None:
        self._largest = sorted(self._largest + others, key=lambda each: (-each.norm, each.row))[:LARGEST_ROWS]

    def merge(self, later: Self) -> None:
        self._count, self._zeros = self._count + later._count, self._zeros + later._zeros
        self._sum, self._least = self._sum + later._sum, min(self._least, later._least)
        self._bins.update(later._bins)
        self._add_largest(later._largest)

    def result(self) -> Norms | None:
        if not self._count:
            return None
        return Norms(
            rows=self._count,
            zero_rows=self._zeros,
            min=self._least,
            mean=float(self._sum / self._count),
            max=self._largest[0].norm,
            percentiles=self._percentiles(),
            largest=self._largest,
            histogram=self._histogram(),
        )

    def _percentiles(self) -> dict[int, float]:
        bins = sorted(self._bins)
        reached = np.cumsum([self._zeros, *(self._bins[number] for number in bins)])
        found = {}
        for percent in PERCENTILES:
            place = int(np.searchsorted(reached, ceil_div(self._count * percent, 100)))
            middle = _edge(bins[place - 1] + 0.5) if place else 0.0
            found[percent] = min(max(middle, self._least), self._largest[0].norm)
        return found

    def _histogram(self) -> Histogram:
        if not self._bins:
            return Histogram([], [])
        first, span = min(self._bins), max(self._bins) - min(self._bins) + 1
        width = ceil_div(span, HISTOGRAM_BARS)
        counts = [0] * ceil_div(span, width)
        for number, count in self._bins.items():
            counts[(number - first) // width] += count
        return Histogram([_edge(first + bar * width) for bar in range(len(counts) + 1)], counts)


def _edge(number: float) -> float:
    exponent = number / BINS_PER_OCTAVE
    return _HUGE if exponent >= 1024 else float(2**exponent)
