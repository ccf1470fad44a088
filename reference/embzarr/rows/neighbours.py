"""The rows nearest to some vectors, exactly, from one pass over a table.

Products in float32 rule out nearly every row, with a margin for their rounding. The rest are scored
in float64.
"""

import copy
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, Dequantized, ReusedMemory, read_rows, whole_row_slabs
from embzarr.display import as_html
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div
from embzarr.parallel import BUSY_THREADS, Meter, run_tasks
from embzarr.rows.space import NO_ROW, RowIds
from embzarr.workers import Workers

METRICS = ("cosine", "dot", "euclidean")
SLAB_BYTES = 32 * 2**20
_FEW_QUERIES = 4
_LONG_ROW = 64
"""Below this width, a call of BLAS for each row costs more than squaring them all first."""
_MOST_PRODUCTS = 2**21
_CODES_AT_A_TIME = 2**19
_SAFE_SQUARES = 1e-30, 1e30
"""Between these squared norms, float32 neither overflows nor loses digits to underflow."""


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The nearest first. Each array is [k] for one query, and [queries, k] for several."""

    rows: NDArray
    ids: NDArray
    """The row numbers, if the table has no ids."""
    scores: NDArray
    """Cosines, dot products or distances, in float64."""
    metric: str

    def _repr_html_(self) -> str:
        header = ["id", "row", self.metric]
        if self.rows.ndim == 2:
            header.insert(0, "query")
        rows = (
            [*at[:-1], self.ids[at], self.rows[at], f"{self.scores[at]:.4g}"]
            for at in np.ndindex(self.rows.shape)
        )
        return as_html("Nearest rows", header=header, rows=rows)


def as_vectors(given: Any, width: int, key: str) -> NDArray | None:
    """As float64. None for strings, which can only be ids."""
    try:
        array = np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given)
        if array.size and all(isinstance(each, str) for each in array.flat):
            return None
        vectors = array.astype(np.float64, casting="unsafe" if array.dtype.kind in "OV" else "same_kind")
    except (TypeError, ValueError) as error:
        raise UsageError(f"the query is not an array of numbers: {error}", table=key) from None
    if vectors.shape[-1:] != (width,) or vectors.ndim > 2:
        hint = "; to search from rows of the table, pass ids= or rows=" if array.dtype.kind in "iu" else ""
        raise UsageError(
            f"vectors must be [{width}] or [queries, {width}], not {array.shape}{hint}", table=key
        )
    return vectors


def search(
    source: ArraySource,
    ids: RowIds,
    queries: NDArray,
    own_rows: NDArray | None,
    k: int,
    metric: str,
    workers: Workers,
) -> Neighbours:
    """`queries` are float64, with the table's width as their last axis.

    `own_rows` has the row that each query came from, which is left out of its neighbours.
    """
    if metric not in METRICS:
        raise UsageError(f"metric must be one of {', '.join(map(repr, METRICS))}, not {metric!r:.80}")
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 1:
        raise UsageError(f"k must be a whole number of at least 1, not {k!r:.80}")
    flat = queries.reshape(-1, source.width)
    if not np.isfinite(flat).all():
        raise UsageError("a query holds a NaN or an infinity", table=ids.key)
    if metric == "cosine" and not flat.any(axis=1).all():
        raise UsageError("a query is all zeros, which has no cosine with anything", table=ids.key)
    own = np.full(len(flat), NO_ROW) if own_rows is None else own_rows.reshape(-1)
    best = _Best(flat, own, min(int(k), ids.rows), metric)

    most = SLAB_BYTES * source.width // (source.width + 8) // (1 if len(flat) <= _FEW_QUERIES else 8)
    slabs = (slab.rows for slab in whole_row_slabs(source, most)) if len(flat) else ()
    workers.share(partial(_best_in, source, ids, best), slabs, most, best.add)
    rows, merits = best.result()
    shape = (*queries.shape[:-1], rows.shape[1])
    found = np.asarray(ids.take(rows.reshape(-1)))
    scores = np.sqrt(0 - merits) if metric == "euclidean" else merits  # `-merits` could give -0.0
    return Neighbours(rows.reshape(shape), found.reshape(shape), scores.reshape(shape), metric)


def _best_in(
    source: ArraySource, ids: RowIds, so_far: "_Best", slabs: Iterable[tuple[int, int]], meter: Meter
) -> "_Found":
    best = so_far.branch()

    def examine(start: int, stop: int, empty: NDArray | None) -> None:
        best.consider(source, start, stop, empty)
        meter.advance((stop - start) * source.width * source.itemsize)

    run_tasks((partial(examine, *slab, ids.empty_rows(*slab)) for slab in slabs), BUSY_THREADS)
    return best.found()


class _Products:
    """Takes rows' products where they were read, as a copy of the rows would cost as much again."""

    def __init__(self, queries: NDArray) -> None:
        self._queries, self._ones = queries, np.ones(queries.shape[1], np.float32)
        self._results, self._rows = ReusedMemory(), ReusedMemory()

    def of(self, source: ArraySource, start: int, stop: int) -> tuple[NDArray, NDArray]:
        """Each row's products with the queries and with itself. They last until this thread's next call."""
        results, done = self._results.array((len(self._queries) + 1, stop - start)), 0
        if isinstance(source, Dequantized) and source.bits == 8:
            return self._of_codes(source, start, stop, results)
        for runs in source.scan(start, stop):
            rows = slice(done, done + runs.shape[0] * runs.shape[1])
            done = rows.stop
            self._multiply(runs, source.dtype, results[:, rows].reshape(-1, *runs.shape[:2]))
        return results[:-1], results[-1]

    def _of_codes(
        self, source: Dequantized, start: int, stop: int, results: NDArray
    ) -> tuple[NDArray, NDArray]:
        """A row is scale * codes + bias, so its products follow from those of its centred codes."""
        codes, *per_row = source.parts
        sums, done = np.empty(stop - start, np.float32), 0
        for runs in codes.scan(start, stop):
            for part in np.array_split(runs, min(len(runs), ceil_div(runs.size, _CODES_AT_A_TIME))):
                rows = slice(done, done + part.shape[0] * part.shape[1])
                done = rows.stop
                work = self._rows.array((rows.stop - rows.start, source.width))
                np.copyto(work.reshape(part.shape), (part ^ np.uint8(128)).view(np.int8))
                np.matmul(work, self._ones, out=sums[rows])
                self._multiply(work, "float32", results[:, rows])
        scale, bias = (read_rows(each, start, stop).astype(np.float32) for each in per_row)
        middle = bias + 128 * scale
        results[:-1] *= scale
        results[:-1] += self._queries.sum(axis=1)[:, None] * middle
        apart = scale * scale * results[-1] + source.width * middle * middle
        squares = apart + 2 * scale * middle * sums
        squares[~(2 * squares > apart)] = np.nan  # too much has cancelled, so the row is scored exactly
        return results[:-1], squares

    def _multiply(self, runs: NDArray, dtype: str, out: NDArray) -> None:
        work = self._rows.array(runs.shape)
        rough = dtypes.to_float32(runs, dtype, work)
        for place, query in enumerate(self._queries):
            np.matmul(rough, query, out=out[place])
        if len(self._ones) >= _LONG_ROW:
            np.vecdot(rough, rough, out=out[-1])
        else:
            np.matmul(np.square(rough, out=work), self._ones, out=out[-1])


_Found = tuple[NDArray, NDArray, NDArray]
"""Queries, rows and merits."""
_NONE_FOUND = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)


class _Best:
    """The k rows of highest *merit* so far, for each query: the score, or minus the squared distance."""

    def __init__(self, queries: NDArray, own_rows: NDArray, k: int, metric: str) -> None:
        self._own_rows, self._k, self._metric = own_rows, k, metric
        if metric == "cosine":
            queries = queries / np.abs(queries).max(axis=1, keepdims=True)
            queries /= np.linalg.norm(queries, axis=1, keepdims=True)
        self._queries, self._lengths = queries, np.linalg.norm(queries, axis=1)
        with np.errstate(over="ignore"):
            self._rough = queries.astype(np.float32)
        self._products = _Products(self._rough)
        self._floors = np.full(len(queries), -np.inf)
        """A merit that k rows are known to reach."""
        self._found, self._unsorted, self._lock = [_NONE_FOUND], 0, threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: each for name, each in vars(self).items() if name not in ("_found", "_unsorted", "_lock")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _floors=state["_floors"].copy())
        self._found, self._unsorted, self._lock = [_NONE_FOUND], 0, threading.Lock()

    def branch(self) -> "_Best":
        """A copy that has found nothing yet, but knows what a row must reach. Pickling gives the same."""
        return copy.copy(self)

    def consider(self, source: ArraySource, start: int, stop: int, empty: NDArray | None) -> None:
        with np.errstate(all="ignore"):
            if len(self._queries) <= _FEW_QUERIES:
                products, squares = self._products.of(source, start, stop)

                def fetch(rows: NDArray) -> NDArray:
                    return dtypes.to_readable(source.take(start + rows), source.dtype)

                self._offer(0, self._screen(0, products, squares, empty), start, fetch)
                return
            values = read_rows(source, start, stop)
            rough = values.astype(np.float32, copy=False)
            squares = np.einsum("ij,ij->i", rough, rough)
            step = max(1, _MOST_PRODUCTS // len(values))
            for first in range(0, len(self._queries), step):
                possible = self._screen(first, self._rough[first : first + step] @ rough.T, squares, empty)
                self._offer(first, possible, start, values.__getitem__)

    def _offer(self, first: int, possible: NDArray, start: int, fetch: Callable[[NDArray], NDArray]) -> None:
        queries, rows = np.divmod(np.flatnonzero(possible), possible.shape[1])
        most = max(1, _MOST_PRODUCTS // self._queries.shape[1])
        for at in range(0, len(rows), most):
            part = slice(at, at + most)
            self._score(first + queries[part], start + rows[part], fetch(rows[part]))

    def _screen(self, first: int, merits: NDArray, squares: NDArray, empty: NDArray | None) -> NDArray:
        """From the products of some queries with some rows, a mask of those that may be among the best."""
        part, width = slice(first, first + len(merits)), self._queries.shape[1]
        lengths, (low, high) = self._lengths[part], _SAFE_SQUARES
        unsafe = np.empty(0, np.int64)
        largest = squares.max()
        if not low < squares.min() <= largest < high:
            unsafe, squares = np.flatnonzero(~((squares > low) & (squares < high))), squares.copy()
            squares[unsafe] = low
            largest = squares.max()
        longest = float(np.sqrt(largest))
        if self._metric == "cosine":
            merits /= np.sqrt(squares)
            scale = np.ones(len(merits))
        elif self._metric == "dot":
            scale = longest * lengths
        else:
            merits *= 2
            merits -= squares
            merits -= np.square(lengths, dtype=np.float32)[:, None]
            scale = np.square(longest + lengths)
        margins = scale * (width + 8) * 2.0**-22 + 1e-37 * width * (1 + longest)
        merits[:, unsafe] = -np.inf
        if empty is not None:
            merits[:, empty] = -np.inf
        floors = self._floors[part] - margins
        place = len(squares) - self._k - 1  # one more than k, as a query's own row may be among them
        if place > 0 and np.isneginf(floors).any():
            floors = np.maximum(floors, np.partition(merits, place, axis=1)[:, place] - 2 * margins)
        possible: NDArray = merits >= floors.astype(np.float32)[:, None]
        possible[:, unsafe] = True
        possible[np.square(lengths) > high] = True
        if empty is not None:
            possible[:, empty] = False
        return possible

    def _score(self, queries: NDArray, rows: NDArray, values: NDArray) -> None:
        vectors, targets = values.astype(np.float64), self._queries[queries]
        if self._metric == "euclidean":
            merits = -np.square(vectors - targets).sum(axis=1)
        else:
            merits = (vectors * targets).sum(axis=1)
        if self._metric == "cosine":
            lengths = np.linalg.norm(vectors, axis=1)
            merits = (merits / np.where(lengths == 0, 1, lengths)).clip(-1, 1)
        kept = np.isfinite(merits) & (merits >= self._floors[queries]) & (rows != self._own_rows[queries])
        self.add((queries[kept], rows[kept], merits[kept]))

    def add(self, found: _Found) -> None:
        with self._lock:
            self._found.append(found)
            self._unsorted += len(found[0])
            if self._unsorted >= self._k * len(self._queries):
                self._keep_best()

    def found(self) -> _Found:
        self._keep_best()
        return self._found[0]

    def _keep_best(self) -> None:
        queries, rows, merits = map(np.concatenate, zip(*self._found, strict=True))
        order = np.lexsort([rows, -merits, queries])
        places = np.arange(len(order)) - queries[order].searchsorted(queries[order])
        last, order = order[places == self._k - 1], order[places < self._k]
        self._floors[queries[last]] = merits[last]
        self._found, self._unsorted = [(queries[order], rows[order], merits[order])], 0

    def result(self) -> tuple[NDArray, NDArray]:
        """As many for each query as all of them have."""
        queries, rows, merits = self.found()
        count = int(np.bincount(queries, minlength=len(self._queries)).min(initial=self._k))
        places = queries.searchsorted(np.arange(len(self._queries)))[:, None] + np.arange(count)
        return rows[places], merits[places]
