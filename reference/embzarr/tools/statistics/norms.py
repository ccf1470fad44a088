"""The distribution of row norms, in a size that does not grow with the table."""

from collections import Counter

import numpy as np

from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div

BINS_PER_OCTAVE = 256
"""A percentile is the middle of its bin, and so within 0.14% of the true value."""
PERCENTILES = (1, 25, 50, 75, 99)
HISTOGRAM_BARS = 48
LARGEST_ROWS = 5
_HUGE = float(np.finfo(np.float64).max)


def row_norms(values: NDArray) -> NDArray:
    """Euclidean, in float64. Not finite exactly for the rows that hold a NaN or an infinity."""
    with np.errstate(all="ignore"):
        norms: NDArray = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
        if values.dtype == np.float64:  # only its squares can leave float64's range
            extreme = np.flatnonzero(np.isinf(norms) | (norms < 1e-150))
            extreme = extreme[np.isfinite(values[extreme]).all(axis=1)]
            norms[extreme] = np.hypot.reduce(values[extreme], axis=1, initial=0).clip(max=_HUGE)
    return norms


class Norms:
    """Of the finite rows seen so far."""

    def __init__(self) -> None:
        self._count = self._zeros = 0
        self._mean, self._least = 0.0, _HUGE
        self._bins: Counter[int] = Counter()
        self._largest: list[tuple[float, int]] = []

    def add(self, first_row: int, norms: NDArray) -> None:
        rows = np.flatnonzero(np.isfinite(norms))
        if not len(rows):
            return
        norms = norms[rows]
        peak = float(norms.max())
        mean = float((norms / peak).mean()) * peak if peak else 0.0  # a plain sum could overflow
        self._count += len(norms)
        self._mean += (mean - self._mean) * (len(norms) / self._count)
        self._least = min(self._least, float(norms.min()))

        positive = norms[norms > 0]
        self._zeros += len(norms) - len(positive)
        bins, counts = np.unique(np.floor(np.log2(positive) * BINS_PER_OCTAVE), return_counts=True)
        self._bins.update(dict(zip(bins.astype(int).tolist(), counts.tolist(), strict=True)))

        place = max(0, len(norms) - LARGEST_ROWS)
        cutoff = np.partition(norms, place)[place]
        top = np.concatenate([np.flatnonzero(norms > cutoff), np.flatnonzero(norms == cutoff)[:LARGEST_ROWS]])
        candidates = [
            *self._largest,
            *zip(norms[top].tolist(), (first_row + rows[top]).tolist(), strict=True),
        ]
        self._largest = sorted(candidates, key=lambda pair: (-pair[0], pair[1]))[:LARGEST_ROWS]

    def to_json(self) -> Json | None:
        if not self._count:
            return None
        return {
            "rows": self._count,
            "zero_rows": self._zeros,
            "min": self._least,
            "mean": self._mean,
            "max": self._largest[0][0],
            "percentiles": self._percentiles(),
            "largest": [{"row": row, "norm": norm} for norm, row in self._largest],
            "histogram": self._histogram(),
        }

    def _percentiles(self) -> dict[str, float]:
        bins = sorted(self._bins)
        reached = np.cumsum([self._zeros, *(self._bins[b] for b in bins)])
        places = np.searchsorted(reached, [ceil_div(self._count * p, 100) for p in PERCENTILES]).tolist()
        middles = (_edge(bins[place - 1] + 0.5) if place else 0.0 for place in places)
        most = self._largest[0][0]
        return {str(p): min(max(m, self._least), most) for p, m in zip(PERCENTILES, middles, strict=True)}

    def _histogram(self) -> Json:
        """Of the norms above zero, in bars of one width on a logarithmic axis."""
        if not self._bins:
            return {"edges": [], "counts": []}
        first, span = min(self._bins), max(self._bins) - min(self._bins) + 1
        width = ceil_div(span, HISTOGRAM_BARS)
        counts = [0] * ceil_div(span, width)
        for number, count in self._bins.items():
            counts[(number - first) // width] += count
        return {"edges": [_edge(first + bar * width) for bar in range(len(counts) + 1)], "counts": counts}


def _edge(number: float) -> float:
    exponent = number / BINS_PER_OCTAVE
    return _HUGE if exponent >= 1024 else float(2**exponent)
