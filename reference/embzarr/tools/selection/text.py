"""Rows as a table, CSV or JSON, a piece at a time. Only numbers are printed, never a name from the files."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np

from embzarr.format.dtypes import NDArray
from embzarr.tools.selection.id_text import EXACT_IN_FLOAT64
from embzarr.tools.selection.rows import Selection

_BATCH_BYTES = 2**18


def _blocks(selection: Selection) -> Iterator[tuple[list[int], NDArray]]:
    """Reads the first block at once, so that a short selection prints either everything or nothing."""
    blocks = ((batch.ids.tolist(), selection.readable(batch)) for batch in selection.batches(_BATCH_BYTES))
    return chain(list(islice(blocks, 1)), blocks)


def _header(selection: Selection) -> list[str]:
    return [selection.id_name, *map(str, range(selection.width))]


def as_table(selection: Selection) -> Iterator[str]:
    """With the fewest digits that give the value back in the array's own type."""
    header = [_header(selection)]
    widths = [0] * len(header[0])
    for ids, values in _blocks(selection):
        lines = header + [[str(id_), *map(str, row)] for id_, row in zip(ids, values, strict=True)]
        widths = list(map(max, widths, (max(map(len, column)) for column in zip(*lines, strict=True))))
        yield "".join("  ".join(map(str.rjust, line, widths)) + "\n" for line in lines)
        header = []


def as_csv(selection: Selection) -> Iterator[str]:
    """With the digits of a float64, which is what most programs parse a number into."""
    blocks = _blocks(selection)
    yield ",".join(_header(selection)) + "\n"
    for ids, values in blocks:
        rows = zip(ids, values.tolist(), strict=True)
        yield "".join(",".join(map(repr, [id_, *row])) + "\n" for id_, row in rows)


def as_json(selection: Selection) -> Iterator[str]:
    blocks = _blocks(selection)
    yield '{"ids": ['
    yield from _json_items(selection.ids())
    yield '], "rows": ['
    yield from _json_items(values for _, values in blocks)
    yield "]}\n"


def _json_items(arrays: Iterator[NDArray]) -> Iterator[str]:
    separator = ""
    for array in arrays:
        if array.dtype.kind in "iu":
            unsafe = (array >= EXACT_IN_FLOAT64) | (array <= -EXACT_IN_FLOAT64)
        else:
            unsafe = ~np.isfinite(array)
        if unsafe.any():
            array = array.astype(object)
            array[unsafe] = [_as_string(number) for number in array[unsafe]]
        yield separator + json.dumps(array.tolist(), allow_nan=False)[1:-1]
        separator = ", "


def _as_string(number: float) -> str:
    """For what JSON cannot hold, or JavaScript and jq would round."""
    if math.isfinite(number):
        return str(number)
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


FORMATS: dict[str, Callable[[Selection], Iterator[str]]] = {"table": as_table, "csv": as_csv, "json": as_json}
