"""Files of string ids. Any line could be one, so the table says what is an id, and no line is guessed at."""

import csv
import json
import re
from collections.abc import Iterable

import numpy as np

from embzarr.checkpoint.stored_ids import NO_ROW, RowIds
from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.tools.ids import COMMENT, NAMES_IDS, NPY, STANDARD_INPUT, as_text, id_file, json_ids, load_npy

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n']")


def as_csv_cell(text: str) -> str:
    """Quoted, and after an apostrophe if a spreadsheet would take it for a formula or drop an apostrophe."""
    marked = f"'{text}" if _FORMULA.match(text) else text
    return '"' + marked.replace('"', '""') + '"'


def read_strings(arguments: Iterable[str], files: Iterable[str], table: RowIds) -> NDArray:
    """Each argument is one id, just as it is."""
    ids: list[str] = []
    for text in arguments:
        ids += _read_file(text, table) if text == STANDARD_INPUT else [text]
    for path in files:
        ids += _read_file(path, table)
    return np.array(ids, object)


def _read_file(path: str, table: RowIds) -> list[str]:
    with id_file(path) as data:
        ids = _parse_npy(data) if data.startswith(NPY) else _parse_text(as_text(data), table)
        if not ids:
            raise UsageError("it holds no ids")
        return ids


def _parse_npy(data: bytes) -> list[str]:
    values = load_npy(data)
    if values.dtype.kind != "U":
        raise UsageError(f"the array holds {values.dtype} values, but the table's ids are strings")
    return list(values.tolist())


def _parse_text(text: str, table: RowIds) -> list[str]:
    if not re.match(r'\s*[\[{]\s*(["\]}]|$)', text):  # a vocabulary may well start with [PAD]
        return _parse_lines(text, table)
    items = json_ids(text, numbers=float)
    for number, item in enumerate(items, 1):
        if not isinstance(item, str):
            raise UsageError(f"item {number}: the table's ids are strings, not {json.dumps(item)[:40]}")
    return items


def _parse_lines(text: str, table: RowIds) -> list[str]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    cells = [_cells(line) for _, line in lines]
    spellings = {line for _, line in lines}.union(*cells)
    listed = np.array(list(spellings), object)
    known = set(listed[table.rows_of(listed, NO_ROW) != NO_ROW])
    ids: list[str] = []
    at_top = True
    for (number, line), values in zip(lines, cells, strict=True):
        meanings = known.intersection([line, *values] if len(values) == 1 else [line])
        shown = f"line {number}: {line[:40]!r}"
        is_header = at_top and len(values) == 1 and bool(NAMES_IDS.search(values[0]))
        if len(meanings) > 1 or (is_header and meanings and values[0].lower() in ("id", "ids")):
            raise UsageError(f"{shown} could mean two things; save the ids as a JSON list")
        if not meanings and (COMMENT.fullmatch(line) or not values):
            continue
        if not meanings and len(values) > 1:
            raise UsageError(f"{shown} is not an id, and has {len(values)} columns; keep one id on each line")
        if not meanings and not is_header:
            raise UsageError(f"{shown} is not among the table's ids; a header has to end in 'id'")
        ids += meanings
        at_top = False
    return ids


def _cells(line: str) -> list[str]:
    """What a line holds if it is CSV, without padding, empty cells and the marks of `as_csv_cell`."""
    if line.isalnum():
        return [line]
    unquoted = re.sub(r'"[^"]*"', "", line)
    separator = next((mark for mark in ";\t" if mark in unquoted), ",")
    try:
        cells = next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return [line]
    cells = [cell if '"' in line else cell.strip() for cell in cells]
    return [cell[1:] if cell[0] == "'" and _FORMULA.match(cell, 1) else cell for cell in cells if cell]
