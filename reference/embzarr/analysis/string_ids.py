"""Files of string ids. Any line could be one, so the table says what is an id, and no line is guessed at."""

import csv
import json
import re

import numpy as np

from embzarr.analysis.ids import COMMENT, NPY, IdFile, as_text, json_ids, load_npy
from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.messages import Note
from embzarr.rows.space import NO_ROW, RowIds

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n']")
_JSON = re.compile(r'\s*[\[{]\s*(["\]}]|$)')  # a vocabulary may well start with [PAD]
_COLUMN_NAME = re.compile(r"(?i)\w+_ids?")
"""Not "Fake ID" or "Death Row", which may be ids that the table lacks."""

_Skipped = tuple[int, str, str]
"""A line's number, its text, and what it was taken for."""


def as_csv_cell(text: str) -> str:
    """Quoted, and after an apostrophe if a spreadsheet would take it for a formula or drop an apostrophe."""
    marked = f"'{text}" if _FORMULA.match(text) else text
    return '"' + marked.replace('"', '""') + '"'


def read_strings(file: IdFile, table: RowIds, name: str) -> tuple[NDArray, list[Note]]:
    """The ids, and a note for each skipped line that could have been one. `name` is the table's."""
    skipped: list[_Skipped] = []
    with file.named_in_errors():
        if file.data.startswith(NPY):
            ids = _parse_npy(file.data)
        elif _JSON.match(text := as_text(file.data)):
            ids = _parse_json(text)
        else:
            ids, skipped = _parse_lines(text, table, name)
        if not ids:
            raise UsageError("it holds no ids")
    return np.array(ids, object), [file.skipped(*each) for each in skipped]


def _parse_npy(data: bytes) -> list[str]:
    values = load_npy(data)
    if values.dtype.kind != "U":
        raise UsageError(f"the array holds {values.dtype} values, but the table's ids are strings")
    return list(values.tolist())


def _parse_json(text: str) -> list[str]:
    items = json_ids(text, numbers=float)
    for number, item in enumerate(items, 1):
        if not isinstance(item, str):
            raise UsageError(f"item {number}: the table's ids are strings, not {json.dumps(item)[:40]}")
    return items


def _parse_lines(text: str, table: RowIds, name: str) -> tuple[list[str], list[_Skipped]]:
    lines = text.removesuffix("\n").split("\n")
    cells = list(map(_cells, lines))
    listed = np.array(list(set(lines).union(*cells)), object)
    known = set(listed[table.rows_of(listed, NO_ROW) != NO_ROW])
    plain_header = re.compile(rf"(?i)({re.escape(name)}[ _-]?)?ids?")
    # Only a spreadsheet that pads its rows writes an empty one as ",,". Elsewhere that is punctuation.
    pads_rows = any(line not in known and line.strip(",;") not in ("", line) for line in lines)
    ids: list[str] = []
    skipped: list[_Skipped] = []
    at_top = True
    for number, (line, values) in enumerate(zip(lines, cells, strict=True), 1):
        meanings = known.intersection([line, *values] if len(values) == 1 else [line])
        shown = f"line {number}: {line[:40]!r}"
        first = values[0] if at_top and len(values) == 1 else ""
        if len(meanings) > 1 or (meanings and (not line.strip() or plain_header.fullmatch(first))):
            raise UsageError(f"{shown} could mean two things; save the ids as a JSON list")
        if meanings:
            ids += meanings
        elif not line.strip() or (pads_rows and not values):
            continue
        elif COMMENT.fullmatch(line):
            skipped.append((number, line, "comment"))
            continue
        elif len(values) > 1:
            raise UsageError(f"{shown} is not an id, and has {len(values)} columns; keep one id on each line")
        elif not plain_header.fullmatch(first):
            if not _COLUMN_NAME.fullmatch(first):
                advice = "; if it is a header, make it 'id'" if at_top else ""
                raise UsageError(f"{shown} is not among the table's ids{advice}")
            skipped.append((number, line, "heading"))
        at_top = False
    return ids, skipped


def _cells(line: str) -> list[str]:
    """What a line holds if it is CSV, without padding, empty cells and the marks of `as_csv_cell`."""
    if line.isalnum():
        return [line]
    if line.strip(" ,;\t") == '""':
        return [""]
    unquoted = re.sub(r'"[^"]*"', "", line)
    separator = next((mark for mark in ";\t" if mark in unquoted), ",")
    try:
        cells = next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return [line]
    cells = [cell if '"' in line else cell.strip() for cell in cells]
    return [cell[1:] if cell[0] == "'" and _FORMULA.match(cell, 1) else cell for cell in cells if cell]
