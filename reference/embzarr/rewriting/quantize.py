"""`quantize`: a rewrite that turns each table's rows into codes, and measures what that loses."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.source import (
    MOST_IN_WHOLE_ROW,
    SUSPECT_BYTES,
    ArraySource,
    ChosenRows,
    Lineage,
    ReusedMemory,
    Rows,
    check_whole_rows,
    read_chosen,
    whole_row_slabs,
)
from embzarr.checkpoint.bases import open_as_base
from embzarr.checkpoint.builder import Builder, Encoding
from embzarr.checkpoint.tasks import JointSource
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.display import as_html
from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, TableEntry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.grid import Grid
from embzarr.messages import Note
from embzarr.parallel import BUSY_THREADS, Meter, Progress
from embzarr.rewriting.engine import Change, Contents, NewBase, Rewrite, entries_of
from embzarr.rewriting.job_state import weights_of
from embzarr.rewriting.runs import Source, apply
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store
from embzarr.workers import WORKER_TASK_BYTES, Workers

_SLAB_VALUES = 2**20
_THREADS = min(BUSY_THREADS, 8)  # one thread writes what they all make


@dataclass(frozen=True)
class TableLoss:
    key: str
    bytes_before: int
    bytes_after: int
    max_error: float
    relative_error: float
    """The norm of the error over the norm of the values."""


@dataclass(frozen=True)
class QuantizeReport:
    tables: list[TableLoss]
    notes: list[Note]

    def _repr_html_(self) -> str:
        header = ["table", "bytes before", "bytes after", "largest error", "relative error"]
        rows = (
            [
                t.key,
                f"{t.bytes_before:,}",
                f"{t.bytes_after:,}",
                f"{t.max_error:.3g}",
                f"{t.relative_error:.2%}",
            ]
            for t in self.tables
        )
        return as_html("Quantized", (note.text for note in self.notes), header, rows)


def quantize(
    source: Location,
    destination: Location,
    *,
    bits: int,
    base: Location | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Copy a checkpoint or a run with its tables quantized to 8, 4 or 2 `bits`, and without optimizer state.

    With `base`, an earlier result of this function, only what differs from that is written, and the report
    is of those rows. If it was made from the base of `source`, only they are read. For a run, the report is
    of the first checkpoint that is written: the latest, or its base.
    """
    if bits not in (8, 4, 2):
        raise UsageError(f"bits= must be 8, 4 or 2, not {bits!r:.80}")
    rewrite = _Quantize(Workers(executor, progress), int(bits), base)
    notes = apply(rewrite, Source.at(source), destination).notes
    return QuantizeReport(rewrite.tables, notes)


class _Quantize(Rewrite):
    encoding = Encoding()

    def __init__(self, workers: Workers, bits: int, base: Location | None) -> None:
        super().__init__(workers)
        self.operation, self._bits = f"quantize to {bits} bits", bits
        self.base = None if base is None else NewBase(open_as_base(open_store(base)))
        self.tables: list[TableLoss] = []

    def prepare(self, trees: Sequence[Tree]) -> None:
        for tree in trees:
            if not tree.index(TABLES):
                raise UsageError(f"{tree.store.location} has no table to quantize")
            for stored in entries_of(tree, tree.index(TABLES)):
                _check_table(stored)
        if not self.base:
            return
        base = self.base.tree
        if any(stored.entry.bits != self._bits for stored in entries_of(base, base.index(TABLES))):
            message = f"base= must be a checkpoint that was quantized to {self._bits} bits"
            raise UsageError(f"{message}, and {base.store.location} is not")
        source, its_base = base.run().source, trees[0].run().base
        self.base = NewBase(base, is_alike=bool(source and its_base and source.save_id == its_base.save_id))

    def contents(self, tree: Tree) -> Contents:
        contents = weights_of(tree)
        return replace(contents, change=partial(self._change, contents.change))

    def _change(self, plain: Callable[[StoredEntry], Change], stored: StoredEntry) -> Change:
        entry = plain(stored).entry
        if not isinstance(entry, TableEntry):
            return Change(entry)
        quantizer = Quantizer(stored.values(), self._bits, entry.key)
        return Change(
            replace(entry, dtype="float32", bits=self._bits), dict.fromkeys(quantized.PARTS, quantizer)
        )

    def makes_archive(self, tree: Tree) -> bool:
        return False

    def threads(self, *stores: Store) -> int:
        return 1  # a quantizer keeps the cores busy by itself

    def check(self, tree: Tree, written: Tree, builder: Builder) -> None:
        if not self.tables:
            self.tables = [
                self._loss(each, written, builder) for each in entries_of(tree, tree.index(TABLES))
            ]

    def _loss(self, stored: StoredEntry, written: Tree, builder: Builder) -> TableLoss:
        entry = stored.without_optimizer().entry
        new = written.entry(written.by_key[TABLES, entry.key])
        losses, delta = builder.summaries.get(entry.key, []), new.own.delta
        if not losses and not (delta and set(quantized.PARTS) <= set(delta.inherited)):
            values = stored.values()
            if delta and delta.patched:
                values = ChosenRows(values, new.patch_rows().between(0, entry.shape[0])[1])
            slabs = Box.whole(values.shape[:1]).slabs(
                max(1, WORKER_TASK_BYTES // (values.width * values.itemsize))
            )
            tasks = (
                partial(_loss_of, values.only(*each.rows), self._bits, entry.key, each.rows) for each in slabs
            )
            losses = Workers(self.workers.executor).results(tasks, threads=1)
        loss = _Loss.total(losses)
        return TableLoss(entry.key, entry.decoded_bytes, new.own.decoded_bytes, loss.largest, loss.relative)


def _loss_of(values: ArraySource, bits: int, key: str, rows: tuple[int, int], meter: Meter) -> "_Loss":
    return Quantizer(values, bits, key).make(*rows, lambda *_: None, meter)


def _check_table(stored: StoredEntry) -> None:
    entry = stored.entry
    if entry.bits:
        raise UsageError(f"it is already {entry.bits}-bit; quantize the original", table=entry.key)
    if entry.dtype not in dtypes.FLOATS or not entry.shape[1]:
        raise UnsupportedError(f"cannot quantize rows of {entry.shape[1]} {entry.dtype}", table=entry.key)
    if entry.shape[1] > MOST_IN_WHOLE_ROW:
        check_whole_rows(stored.values(), "quantizing", entry.key)
    if entry.decoded_bytes > SUSPECT_BYTES:
        stored.values().probe()


class _Loss(NamedTuple):
    """What some rows lost. The sums are exact, so the order in which they are added has no effect."""

    largest: float
    squared_error: Fraction
    squared_values: Fraction

    @classmethod
    def total(cls, losses: Iterable["_Loss"]) -> "_Loss":
        largest, errors, values = zip(cls(0.0, Fraction(), Fraction()), *losses, strict=True)
        return cls(max(largest), sum(errors, Fraction()), sum(values, Fraction()))

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_values) if self.squared_values else 0.0


_Encoded = tuple[tuple[NDArray, NDArray, NDArray], _Loss]
"""The codes, scale and bias of a slab, and its loss."""


@dataclass(frozen=True)
class Quantizer(JointSource):
    """Makes a table's codes, scale and bias."""

    values: ArraySource
    bits: int
    key: str

    def grids(self, usual: Mapping[str, Grid]) -> dict[str, Grid]:
        codes, per_row = usual["codes"], usual["scale"]
        if codes.files_per_axis[0] > 1 or per_row.file_count > 1:
            # Chunks of the scale near their usual height, that each end where a chunk of codes does.
            (height, *widths), step = codes.file_shape, codes.chunk_shape[0]
            chunks = ceil_div(height, per_row.chunk_shape[0])
            chunk_height = ceil_div(height, chunks * step) * step
            height = ceil_div(height, chunk_height) * chunk_height
            codes = codes._replace(file_shape=(height, *widths))
            per_row = Grid(per_row.shape, (height,), (chunk_height,))
        return {"codes": codes, "scale": per_row, "bias": per_row}

    def alone(self, name: str) -> ArraySource:
        return _Part(self, name)

    def make(self, start: int, stop: int, append: Callable[[str, NDArray], None], meter: Meter) -> _Loss:
        """Other threads encode the next slabs while this one writes."""
        memory = ReusedMemory(), ReusedMemory(), ReusedMemory()
        pending: deque[Future[_Encoded]] = deque()
        losses = []

        def write_oldest() -> None:
            parts, loss = pending.popleft().result()
            for name, part in zip(quantized.PARTS, parts, strict=True):
                append(name, part)
            losses.append(loss)
            meter.advance(len(parts[0]) * self.values.width * self.values.itemsize)

        rows = self.values.whole.with_rows(start, stop)
        with ThreadPoolExecutor(_THREADS, "embzarr-io") as pool:
            for slab in whole_row_slabs(self.values, _SLAB_VALUES * self.values.itemsize, rows):
                pending.append(pool.submit(self._encode, slab, *memory))
                if len(pending) > 4 * _THREADS:
                    write_oldest()
            while pending:
                write_oldest()
        return _Loss.total(losses)

    def _encode(self, slab: Box, stored: ReusedMemory, widened: ReusedMemory, work: ReusedMemory) -> _Encoded:
        values = stored.read(self.values, slab)
        with np.errstate(over="ignore"):
            values = dtypes.to_float32(values, self.values.dtype, widened.array(slab.sizes))
        codes, scale, bias = quantized.quantize(values, self.bits, work.array(slab.sizes))
        _refuse_lost(scale, bias, range(*slab.rows), self.key)
        error = quantized.dequantize(codes, scale, bias, self.bits, slab.sizes[1], work.array(slab.sizes))
        error -= values
        largest = float(max(error.max(), -error.min()))
        return (codes, scale, bias), _Loss(largest, _sum_of_squares(error), _sum_of_squares(values))


class _Part(ArraySource):
    """The codes, the scale or the bias."""

    def __init__(self, quantizer: Quantizer, name: str) -> None:
        self._quantizer, self._name = quantizer, name
        rows, columns = quantizer.values.shape
        is_codes = name == quantized.PARTS[0]
        self.shape = (rows, ceil_div(columns * quantizer.bits, 8)) if is_codes else (rows,)
        self.dtype = "uint8" if is_codes else "float16"

    def lineage(self) -> Lineage | None:
        lineage = self._quantizer.values.lineage()
        return lineage._replace(whole=(lineage.whole, self._quantizer.bits, self._name)) if lineage else None

    def read(self, box: Box) -> NDArray:
        return self._of_rows(range(*box.rows), box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._of_rows(rows, span or self.whole)

    def _of_rows(self, rows: Rows, span: Box) -> NDArray:
        values, bits, key = self._quantizer.values, self._quantizer.bits, self._quantizer.key
        out, height = self.empty((len(rows), *self.shape[1:])), max(1, _SLAB_VALUES // values.width)
        for start in range(0, len(rows), height):
            some = rows[start : start + height]
            with np.errstate(over="ignore"):
                parts = quantized.quantize(dtypes.to_readable(read_chosen(values, some), values.dtype), bits)
            _refuse_lost(*parts[1:], some, key)
            out[start : start + height] = parts[quantized.PARTS.index(self._name)]
        return out[:, *span.within(self.whole)[1:]]


def _refuse_lost(scale: NDArray, bias: NDArray, rows: Rows, key: str) -> None:
    if (lost := quantized.lost_rows(scale, bias)).any():
        row = int(rows[int(lost.argmax())])
        held = "NaN, an infinity, or values too large for the encoding's float16 scale and bias"
        raise UnsupportedError(f"a row holds {held}", table=key, rows=(row, row + 1))


def _sum_of_squares(values: NDArray) -> Fraction:
    """In float32 over short runs only, which keeps the digits."""
    flat = values.reshape(-1)
    end = flat.size // 1024 * 1024
    runs, rest = flat[:end].reshape(-1, 1024), flat[end:]
    return Fraction(float(np.vecdot(runs, runs).sum(dtype=np.float64)) + float(rest @ rest))
