"""`quantize`: a rewrite that turns each table's rows into codes, and measures what that loses."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from embzarr.array.source import (
    MOST_IN_WHOLE_ROW,
    SUSPECT_BYTES,
    ArraySource,
    ReusedMemory,
    check_whole_rows,
    whole_row_slabs,
)
from embzarr.checkpoint.tree import StoredEntry
from embzarr.display import as_html
from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Entry, TableEntry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.grid import Grid
from embzarr.messages import Note
from embzarr.parallel import BUSY_THREADS, Meter, Progress
from embzarr.rewrite.engine import NewSources, Original, Rewriter
from embzarr.rewrite.tasks import JointSource
from embzarr.storage import Location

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
    source: Location, destination: Location, *, bits: int, progress: Progress | None = None
) -> QuantizeReport:
    """Copy with the tables quantized to 8, 4 or 2 `bits` for serving, and without optimizer state."""
    if bits not in (8, 4, 2):
        raise UsageError(f"bits= must be 8, 4 or 2, not {bits!r:.80}")
    original = Original(source, weights_only=True)
    if not any(listing.section == TABLES for listing in original.listings):
        raise UsageError(f"{original.tree.store.location} has no table to quantize")
    meter = Meter(progress, sum(map(_checked_bytes, original.entries())))
    sizes: dict[str, tuple[int, int]] = {}

    def rewrite(entry: Entry, sources: Mapping[str, ArraySource]) -> tuple[Entry, NewSources]:
        if not isinstance(entry, TableEntry):
            return entry, sources
        new_entry = replace(entry, dtype="float32", bits=int(bits))
        sizes[entry.key] = entry.decoded_bytes, new_entry.decoded_bytes
        quantizer = Quantizer(sources[entry.value_path], int(bits), entry.key)
        return new_entry, {**sources, **dict.fromkeys(quantized.PARTS, quantizer)}

    with Rewriter(original, destination, rewrite) as rewriter:
        rewriter.run(meter, threads=1)  # a quantizer keeps the cores busy by itself
        rewriter.draft.commit(rewriter.finish())
    losses = {key: _Loss.total(rewriter.summaries.get(key, {}).values()) for key in sizes}
    tables = [TableLoss(key, *sizes[key], loss.largest, loss.relative) for key, loss in losses.items()]
    return QuantizeReport(tables, [])


def _checked_bytes(stored: StoredEntry) -> int:
    """The size of an entry. One that cannot be quantized is refused here, before any work."""
    entry = stored.entry
    if entry.bits:
        raise UsageError(f"it is already {entry.bits}-bit; quantize the original", table=entry.key)
    if isinstance(entry, TableEntry):
        if entry.dtype not in dtypes.FLOATS or not entry.shape[1]:
            raise UnsupportedError(f"cannot quantize rows of {entry.shape[1]} {entry.dtype}", table=entry.key)
        if entry.shape[1] > MOST_IN_WHOLE_ROW:
            check_whole_rows(stored.values(), "quantizing", entry.key)
    if entry.decoded_bytes > SUSPECT_BYTES:
        stored.values().probe()
    return entry.decoded_bytes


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
        if (lost := quantized.lost_rows(scale, bias)).any():
            row = slab.offsets[0] + int(lost.argmax())
            held = "NaN, an infinity, or values too large for the encoding's float16 scale and bias"
            raise UnsupportedError(f"a row holds {held}", table=self.key, rows=(row, row + 1))
        error = quantized.dequantize(codes, scale, bias, self.bits, slab.sizes[1], work.array(slab.sizes))
        error -= values
        largest = float(max(error.max(), -error.min()))
        return (codes, scale, bias), _Loss(largest, _sum_of_squares(error), _sum_of_squares(values))


def _sum_of_squares(values: NDArray) -> Fraction:
    """In float32 over short runs only, which keeps the digits."""
    flat = values.reshape(-1)
    runs, rest = flat[: flat.size // 1024 * 1024].reshape(-1, 1024), flat[flat.size // 1024 * 1024 :]
    return Fraction(float(np.vecdot(runs, runs).sum(dtype=np.float64)) + float(rest @ rest))
