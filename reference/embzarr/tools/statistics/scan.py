"""One pass over one array."""

import math
from typing import NamedTuple

import numpy as np

from embzarr.checkpoint.indexing import Array
from embzarr.format import dtypes
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Meter, map_ahead
from embzarr.tools.statistics.norms import Norms, row_norms

SLAB_BYTES = 4 * 2**20
LISTED_ROWS = 100
BANDS = 48
_BYTES_PER_ROW = 32
"""Norms and row numbers, which outweigh the values of a narrow array."""


class RowSet:
    """Rows met in rising order: how many, the first few, and how they spread over equal bands of rows."""

    def __init__(self, length: int) -> None:
        self._band_rows = max(1, ceil_div(length, BANDS))
        self._bands = np.zeros(ceil_div(length, self._band_rows), np.int64)
        self._first: list[int] = []

    def add(self, rows: NDArray) -> None:
        self._first += rows[: LISTED_ROWS - len(self._first)].tolist()
        self._bands += np.bincount(rows // self._band_rows, minlength=len(self._bands))

    def to_json(self) -> Json:
        spread = {"band_rows": self._band_rows, "bands": self._bands.tolist()}
        return {"count": int(self._bands.sum()), "first": self._first, **spread}


class _Slab(NamedTuple):
    box: Box
    nan: int
    infinite: int
    non_finite_rows: NDArray
    zero_rows: NDArray | None
    norms: NDArray | None


class Scan:
    """Always finds NaNs and infinities; on request, also the norms or the rows that are all zero."""

    def __init__(self, array: Array, *, norms: bool = False, zero_rows: bool = False) -> None:
        self._array, self._wants_norms, self._wants_zero_rows = array, norms, zero_rows
        self._source = array.__embzarr_source__()
        self._width = math.prod(array.shape[1:])
        length = array.shape[0] if array.shape else 1
        self._nan = self._infinite = 0
        self._non_finite_rows, self.zero_rows, self.norms = RowSet(length), RowSet(length), Norms()

    def run(self, meter: Meter) -> None:
        row_bytes = self._width * self._array.dtype.itemsize
        slabs = self._source.slabs(
            self._source.whole,
            SLAB_BYTES * self._width * self._source.itemsize // (row_bytes + _BYTES_PER_ROW),
        )
        for slab in map_ahead(self._examine, slabs):
            first = slab.box.offsets[0]
            self._nan += slab.nan
            self._infinite += slab.infinite
            self._non_finite_rows.add(first + slab.non_finite_rows)
            if slab.zero_rows is not None:
                self.zero_rows.add(first + slab.zero_rows)
            if slab.norms is not None:
                self.norms.add(first, slab.norms)
            meter.advance(slab.box.sizes[0] * row_bytes)

    def _examine(self, box: Box) -> _Slab:
        stored = self._source.read(box)
        values = dtypes.to_readable(stored, self._source.dtype).reshape(box.sizes[0], self._width)
        norms = row_norms(values) if self._wants_norms else None
        finite = np.isfinite(values).all(axis=1) if norms is None else np.isfinite(norms)
        suspects = values[~finite]
        nan, infinite = (int(np.count_nonzero(test(suspects))) for test in (np.isnan, np.isinf))
        with np.errstate(invalid="ignore"):  # a signalling NaN
            zero_rows = np.flatnonzero((values == 0).all(axis=1)) if self._wants_zero_rows else None
        return _Slab(box, nan, infinite, np.flatnonzero(~finite), zero_rows, norms)

    def to_json(self) -> Json:
        return {"nan": self._nan, "inf": self._infinite, "non_finite_rows": self._non_finite_rows.to_json()}
