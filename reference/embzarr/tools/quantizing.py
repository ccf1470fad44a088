"""Rewrite a checkpoint's tables in the rowwise_quantized encoding, for serving."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from embzarr.array.source import ArraySource, read_rows
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.builder import Builder
from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TableEntry
from embzarr.format.geometry import Box
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location
from embzarr.tools.rewriting import Source, decoded_bytes


@dataclass
class TableLoss:
    key: str
    bytes_before: int
    bytes_after: int
    max_error: float = 0.0
    squared_error: float = 0.0
    squared_values: float = 0.0

    @property
    def relative_error(self) -> float:
        """The norm of the error over the norm of the values."""
        return math.sqrt(self.squared_error / self.squared_values) if self.squared_values else 0.0


def quantize(
    source: Location, destination: Location, bits: int, progress: Progress | None = None
) -> list[TableLoss]:
    """Dense values and id maps are copied. Optimizer state is left out."""
    original = Source(source, destination, with_optimizer=False)
    for node in original.nodes():
        if isinstance(table := node.entry, TableEntry):
            if table.bits:
                raise UsageError(f"it is already {table.bits}-bit; quantize the original", table=table.key)
            if table.dtype not in dtypes.FLOATS or not table.shape[1]:
                raise UnsupportedError(
                    f"cannot quantize rows of {table.shape[1]} {table.dtype}", table=table.key
                )
    meter = Meter(progress, decoded_bytes(node.entry for node in original.nodes()))
    losses = []
    with Builder(destination, original.run, expected=original.names, meter=meter) as builder:
        for node in original.nodes():
            views = node.arrays()
            if isinstance(node.entry, TableEntry):
                losses.append(_write_table(builder, node.entry, views, bits, meter))
            else:
                builder.write(node.entry, views)
    return losses


def _write_table(
    builder: Builder, table: TableEntry, views: Mapping[str, ArraySource], bits: int, meter: Meter
) -> TableLoss:
    entry = replace(table, dtype="float32", bits=bits)
    loss = TableLoss(table.key, decoded_bytes([table]), decoded_bytes([entry]))
    with builder.appending(entry, builder.reserve(entry)) as append:
        for name, view in views.items():
            for start, values in _blocks(view, meter):
                if name == "weight":
                    for part, block in zip(
                        quantized.PARTS, _quantize(values, start, bits, loss), strict=True
                    ):
                        append(part, block)
                else:
                    append(name, values)
    return loss


def _blocks(view: ArraySource, meter: Meter) -> Iterator[tuple[int, NDArray]]:
    for slab in view.slabs(Box.whole(view.shape), BATCH_BYTES // 2):
        yield slab.offsets[0], read_rows(view, *slab.rows)
        meter.advance(slab.volume * dtypes.stored(view.dtype).itemsize)


def _quantize(values: NDArray, start: int, bits: int, loss: TableLoss) -> tuple[NDArray, NDArray, NDArray]:
    codes, scale, bias = quantized.quantize(values, bits)
    error = quantized.dequantize(codes, scale, bias, bits, values.shape[1])
    with np.errstate(invalid="ignore"):
        error -= values
    if (lost := quantized.lost_rows(scale, bias)).any():
        row = start + int(lost.argmax())
        message = (
            "a row holds NaN, an infinity, or values too large for the encoding's float16 scale and bias"
        )
        raise UnsupportedError(message, table=loss.key, rows=(row, row + 1))
    loss.max_error = max(loss.max_error, float(np.abs(error).max()))
    loss.squared_error += float(np.einsum("ij,ij->i", error, error).sum(dtype=np.float64))
    loss.squared_values += float(np.square(values, dtype=np.float32).sum(dtype=np.float64))
    return codes, scale, bias
