"""Turn a table's rows into codes on all cores, and measure what that loses."""

import math
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction

import numpy as np

from embzarr.array.source import (
    BUSY_THREADS,
    ArraySource,
    ReusedMemory,
    column_blocks,
    whole_row_slabs,
)
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Meter

_SLAB_VALUES = 2**20
_MOST_THREADS = 8  # one thread writes what they all make

Parts = tuple[NDArray, NDArray, NDArray]
"""Codes, scale and bias."""


class Encoder:
    """Quantizes a table's rows on any thread, and sums up what is lost."""

    def __init__(self, source: ArraySource, bits: int, key: str, meter: Meter) -> None:
        self.source, self.bits, self.key, self.meter = source, bits, key, meter
        self.largest_error = 0.0
        self._squared_error = self._squared_values = Fraction()  # exact, so the threads' order has no effect
        self._stored, self._values, self._work = ReusedMemory(), ReusedMemory(), ReusedMemory()
        self._lock = threading.Lock()

    def read(self, box: Box) -> NDArray:
        """As float32. The values last until this thread's next read."""
        stored = self._stored.read(self.source, box)
        with np.errstate(over="ignore"):
            return dtypes.to_float32(stored, self.source.dtype, self._values.array(box.sizes))

    def encoded(self) -> Generator[Parts, None, None]:
        """Slab by slab, in order. Other threads make the next ones while the caller writes."""
        threads = min(BUSY_THREADS, _MOST_THREADS)
        with ThreadPoolExecutor(threads, "embzarr-io") as pool:
            pending: deque[Future[Parts]] = deque()
            for slab in whole_row_slabs(self.source, _SLAB_VALUES * self.source.itemsize):
                pending.append(pool.submit(self._encode, slab))
                if len(pending) > 4 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _encode(self, slab: Box) -> Parts:
        values = self.read(slab)
        parts = quantized.quantize(values, self.bits, self._work.array(values.shape))
        _check_kept(quantized.lost_rows(*parts[1:]), slab.offsets[0], self.key)
        self.measure(values, *parts)
        self.meter.advance(slab.volume * self.source.itemsize)
        return parts

    def measure(self, values: NDArray, codes: NDArray, scale: NDArray, bias: NDArray) -> None:
        work = self._work.array(values.shape)
        error = quantized.dequantize(codes, scale, bias, self.bits, values.shape[1], work)
        error -= values
        largest, squares = max(error.max(), -error.min()), (_sum_of_squares(error), _sum_of_squares(values))
        with self._lock:
            self.largest_error = max(self.largest_error, float(largest))
            self._squared_error += squares[0]
            self._squared_values += squares[1]

    @property
    def relative_error(self) -> float:
        return math.sqrt(self._squared_error / self._squared_values) if self._squared_values else 0.0


def _sum_of_squares(values: NDArray) -> Fraction:
    """In float32 over short runs only, which keeps the digits."""
    flat = values.reshape(-1)
    runs, rest = flat[: flat.size // 1024 * 1024].reshape(-1, 1024), flat[flat.size // 1024 * 1024 :]
    return Fraction(float(np.vecdot(runs, runs).sum(dtype=np.float64)) + float(rest @ rest))


class WideCodes(ArraySource):
    """The codes of rows too wide to hold. A first pass finds the range of each row."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._per_byte, values = encoder, 8 // encoder.bits, encoder.source
        self.shape, self.dtype = (values.shape[0], ceil_div(values.width, self._per_byte)), "uint8"
        ranges = []
        for row in range(values.shape[0]):
            blocks = map(encoder.read, column_blocks(values.whole.with_rows(row, row + 1)))
            ends = np.array([(block.min(), block.max()) for block in blocks])
            ranges.append([ends.min(), ends.max()] * 2)
            encoder.meter.advance(values.width * values.itemsize - self.width)
        self._ranges = np.array(ranges, np.float32).reshape(-1, 4)
        _, self.scale, self.bias = quantized.quantize(self._ranges, encoder.bits)
        _check_kept(quantized.lost_rows(self.scale, self.bias), 0, encoder.key)

    def read(self, box: Box) -> NDArray:
        columns = Box(
            (box.offsets[0], box.offsets[1] * self._per_byte), (box.sizes[0], box.sizes[1] * self._per_byte)
        )
        values = self._encoder.read(columns.overlap(self._encoder.source.whole))
        # With the ends of its row in front, which fill whole bytes, a block gets that row's scale and bias.
        codes, scale, bias = quantized.quantize(
            np.hstack([self._ranges[slice(*box.rows)], values]), self._encoder.bits
        )
        codes = codes[:, 4 // self._per_byte :]
        self._encoder.measure(values, codes, scale, bias)
        return codes


def _check_kept(lost: NDArray, start: int, key: str) -> None:
    if lost.any():
        row = start + int(lost.argmax())
        held = "NaN, an infinity, or values too large for the encoding's float16 scale and bias"
        raise UnsupportedError(f"a row holds {held}", table=key, rows=(row, row + 1))
