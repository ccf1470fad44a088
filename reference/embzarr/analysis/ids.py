"""Ids as people type and save them. A file is read whole or refused, and nothing ambiguous is guessed."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, NamedTuple, Self, cast

import numpy as np

from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.row_space import INT64
from embzarr.messages import Note
from embzarr.storage import Location

EXACT_IN_FLOAT64 = 2**53
NPY = b"\x93NUMPY"

Ids = list[NDArray | slice]
"""Runs of int64 ids, and ranges, in the order given."""

_INTEGER = re.compile(r"[+-]?\d{1,100}")
_RANGE = re.compile(rf"({_INTEGER.pattern})?:({_INTEGER.pattern})?")
_DECIMAL = re.compile(r"[+-]?\d{1,100}(\.\d{0,100})?([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'_\s])\d{3}(\1\d{3})*")
COMMENT = re.compile(r"^[ \t]*#+([ \t].*)?$", re.MULTILINE)  # but not a spreadsheet's #N/A
_MISSING_VALUE = re.compile(r"(?i)nan|<?n/?a>?|null|none|true|false|[+-]?inf(inity)?|#n/a|#\S+[!?]")
_NUMBERS_AMONG_WORDS = re.compile(r"[^\W\d]+ .* [^\W\d]+")
_ENDS_IN_ID = re.compile(r"(?i)(?<![a-z])(id|row)s?$")
_NAMES_IDS = re.compile(r"(?i)([^\W\d]+[ _-])?ids?|rows?")


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    @property
    def values(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def refused(self, cause: str) -> UsageError:
        return UsageError(f"line {self.number}: {self.text.strip()[:40]!r} {cause}")


def is_url(path: str) -> bool:
    """Even one that has lost a slash to pathlib. No message may quote it, as it may hold a password."""
    return "://" in path or (":/" in path and not os.path.isdir(os.path.dirname(path)))


class IdFile(NamedTuple):
    name: str
    data: bytes

    @classmethod
    def read(cls, location: Location) -> Self:
        path = os.fsdecode(location)
        if is_url(path) or "\0" in path:
            raise UsageError("a file of ids must have a local path")
        try:
            with open(os.path.expanduser(path), "rb") as file:
                return cls(path, file.read())
        except OSError as error:
            raise UsageError(f"cannot read ids from {path}: {error.strerror or error}") from None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None

    def skipped(self, number: int, line: str, what: str) -> Note:
        return Note(self.name, f"line {number} was skipped as a {what}: {line.strip()[:60]!r}")


def read_integers(file: IdFile, limit: int) -> tuple[Ids, list[Note]]:
    """The ids, and a note for each line that was taken for a heading.

    No valid id reaches `limit`, which settles whether `100,200` could be one id.
    """
    with file.named_in_errors():
        ids, headings = _parse_file(file.data, limit)
        if not ids:
            raise UsageError("it holds no ids")
    unusual = (line for line in headings if not _NAMES_IDS.fullmatch(" ".join(line.values)))
    return ids, [file.skipped(line.number, line.text, "heading") for line in unusual]


def as_text(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        advice = "save the ids as UTF-8 text, CSV, JSON or .npy"
        raise UsageError(f"line {number}: not valid {error.encoding} text; {advice}") from None


def _parse_file(data: bytes, limit: int) -> tuple[Ids, list[_Line]]:
    """The ids, and the headings above them."""
    if data.startswith(NPY):
        values = _parse_npy(data)
        return [values] if len(values) else [], []
    commented = as_text(data)
    text = COMMENT.sub("", commented)
    if text.lstrip().startswith(("[", "{")):
        return _packed(_parse_json(text)), []
    lines = _lines(text)
    top = list(itertools.islice(lines, 4))  # a title, a header, and enough to tell a row from a column
    headings = _headings(top)
    body = top[len(headings) :]
    header = headings[-1] if headings else None
    if header and not body:
        raise header.refused("is not an id, and no ids follow it")
    if len(body) == 1 and len(body[0].values) > 1:
        _check_not_a_record(body[0], header, commented)
        return _parse_row(body[0], limit), headings
    return _packed(_parse_column(itertools.chain(body, lines), header)), headings


def _packed(items: Iterable[int | slice]) -> Ids:
    ids: Ids = []
    for kind, run in itertools.groupby(items, type):
        if kind is int:
            ids.append(np.fromiter(run, np.int64))
        else:
            ids += cast(Iterator[slice], run)
    return ids


def _lines(text: str) -> Iterator[_Line]:
    """Those that hold anything."""
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            cells = _cells(line)
        except UsageError as error:
            raise UsageError(f"line {number}: {error}") from None
        if any(cells):
            yield _Line(number, line, cells)


def _headings(top: list[_Line]) -> list[_Line]:
    """At most a title and a header. A line that may be an id of another kind, such as `u5`, is neither."""

    def is_header(line: _Line) -> bool:
        is_missing = line.values == [":"] or _MISSING_VALUE.fullmatch(line.values[0])
        return not is_missing and not re.search(r"\d", line.text)

    def is_title(line: _Line) -> bool:
        has_words = line.values[0][0].isalpha() and " " in " ".join(line.values)
        # Two bare words in a row are more likely names, unless the second says that ids follow.
        return has_words or (is_header(line) and bool(_ENDS_IN_ID.search(top[1].values[-1])))

    if len(top) > 1 and is_title(top[0]) and is_header(top[1]):
        return top[:2]
    if top and (is_header(top[0]) or _NUMBERS_AMONG_WORDS.fullmatch(" ".join(top[0].values))):
        return top[:1]
    return []


def _check_not_a_record(line: _Line, header: _Line | None, text: str) -> None:
    """A single line is a list of ids, unless what stands above it shows a row of several columns."""
    if header and len(header.values) > 1 and _separator(header.text) in (_separator(line.text), *";\t,"):
        raise _several_columns(line)
    # NumPy's savetxt writes its header as a comment, and with any separator.
    for above in text.split("\n", line.number)[header.number - 1 if header else 0 : line.number - 1]:
        names = above.strip().lstrip("#").split(_separator(above).strip() or None)
        if sum(bool(name.strip()) for name in names) == len(line.values):
            cause = f"has {len(line.values)} columns, which {above.strip()[:40]!r} may name"
            raise line.refused(f"{cause}; put each id on a line of its own")


def _parse_row(line: _Line, limit: int) -> Ids:
    try:
        return parse_list(line.text, limit)
    except UsageError as error:
        raise UsageError(f"line {line.number}: {error}") from None


def _parse_column(lines: Iterable[_Line], header: _Line | None) -> Iterator[int | slice]:
    column = None
    if header and _separator(header.text) != " ":
        if len(header.values) > 1:
            raise _several_columns(header)
        column = header.cells.index(header.values[0])
    for line in lines:
        if len(line.cells) - line.cells.count("") > 1:
            raise _several_columns(line)
        if column is None:
            column = line.cells.index(line.values[0])
        if column >= len(line.cells) or not line.cells[column]:
            raise line.refused("is in another column than the lines above it")
        try:
            yield _parse_id(line.cells[column])
        except UsageError as error:
            raise UsageError(f"line {line.number}: {error}") from None


def _several_columns(line: _Line) -> UsageError:
    return line.refused(
        f"has {len(line.values)} columns, and any of them could hold the ids; keep just one column, "
        "with no separators inside its numbers, and put '# ' before any line that is a remark"
    )


def id_in_json(raw_id: int | str | None) -> int | str | None:
    """An integer that JavaScript and jq would round becomes a string."""
    return str(raw_id) if isinstance(raw_id, int) and abs(raw_id) >= EXACT_IN_FLOAT64 else raw_id


def json_ids(text: str, numbers: Callable[[str], object]) -> list[Any]:
    try:
        # Members stay pairs, to show a repeated key.
        document = json.loads(text, parse_int=numbers, parse_float=numbers, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UsageError("the JSON is nested too deeply for a list of ids") from None
    if isinstance(document, tuple):  # as `rows --format json` prints it
        found = [value for key, value in document if key == "ids"]
        document = found[0] if len(found) == 1 else None
    if not isinstance(document, list):
        raise UsageError('expected a JSON list of ids, or an object with just one under "ids"')
    return document


def _parse_json(text: str) -> Iterator[int | slice]:
    for number, item in enumerate(json_ids(text, numbers=str), 1):  # as text, to follow the usual rules
        try:
            if isinstance(item, list | tuple):
                raise UsageError("it has columns or fields; save a flat list of ids")
            yield _parse_id(item.strip() if isinstance(item, str) else json.dumps(item))
        except UsageError as error:
            raise UsageError(f"item {number}: {error}") from None


def load_npy(data: bytes) -> NDArray:
    file = io.BytesIO(data)
    try:
        values: NDArray = np.load(file, allow_pickle=False)
    except Exception as error:  # NumPy's header parser lets several kinds through
        raise UsageError(f"cannot read it as .npy: {error}") from None
    if file.read(1):
        raise UsageError("more follows the first array; save all the ids as one")
    if sum(length > 1 for length in values.shape) > 1:
        raise UsageError(f"the array has the shape {values.shape}; save just one column of ids")
    return values.ravel()


def _parse_npy(data: bytes) -> NDArray:
    values = load_npy(data)
    if values.dtype.kind == "f":
        exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
        wrong, cause = ~exact | (values != np.floor(values)), "is not whole, or may have been rounded"
    elif values.dtype.kind in "iu":
        wrong, cause = values > 2**63 - 1, "does not fit a signed 64-bit integer"
    else:
        raise UsageError(f"the array holds {values.dtype} values; save the ids as integers")
    if wrong.any():
        raise UsageError(f"item {wrong.argmax() + 1}: the {values.dtype} {values[wrong.argmax()]} {cause}")
    return values.astype(np.int64, copy=False)


def _separator(line: str) -> str:
    """One kind only, so that `5,0;17,0` is never four ids."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in ";\t," if mark in unquoted), " ")


def _cells(line: str) -> list[str]:
    """Without padding and quotes. Empty cells stay."""
    line = line.strip(" \r\n")
    if line.isdecimal():
        return [line]
    try:
        cells = next(csv.reader([line], delimiter=_separator(line), skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise UsageError(f"{line[:40]!r} is not valid CSV: {error}") from None
    return [cell.strip().strip("'") for cell in cells]


def parse_list(line: str, limit: int) -> Ids:
    """Refuses `1,234` wherever it could as well be one id below `limit`."""
    for piece in line.strip().strip(",;").split(", "):
        if (grouped := _GROUPED.fullmatch(piece)) and grouped[1] in ", " and len(piece) < 30:
            first, *rest = groups = piece.split(grouped[1])
            padded = len(first) < 3 and any(group.startswith("0") for group in rest)
            if padded or int("".join(groups)) < limit:
                ways = f"write {''.join(groups)} for one, or '{', '.join(groups)}' for several"
                raise UsageError(f"{piece!r} may be one id or several; {ways}")
    return _packed(_parse_id(cell) for cell in _cells(line) if cell)


def _parse_id(text: str) -> int | slice:
    if len(text) < 19 and text.isdecimal():  # nearly every id, and it always fits
        return int(text)
    if _INTEGER.fullmatch(text):
        return _fitting(int(text))
    if ends := _RANGE.fullmatch(text):
        start, stop = (None if end is None else _fitting(int(end)) for end in ends.groups())
        if start is not None and stop is not None and stop <= start:
            raise UsageError(f"the range {text} is empty: it stops before its second number")
        return slice(start, stop)
    if _GROUPED.fullmatch(text):
        raise UsageError(f"{text!r} is ambiguous; write an id with no thousands separator or decimals")
    if _DECIMAL.fullmatch(text):
        return _whole(text)
    if dashed := re.fullmatch(r"(\d{1,19})(?:-|\.\.)(\d{1,19})", text):
        example = f"{dashed[1]}:{int(dashed[2]) + 1}"
        raise UsageError(f"{text!r} is not an id; a range leaves out its end and is written {example}")
    raise UsageError(f"{text[:40]!r} is not an id")


def _whole(text: str) -> int:
    number = Decimal(text)
    if int(number.as_tuple().exponent) > 0:
        raise UsageError(f"{text} may have lost digits to scientific notation; save ids as whole numbers")
    if number != int(number):
        raise UsageError(f"{text} is not a whole number")
    if abs(int(number)) >= EXACT_IN_FLOAT64:
        raise UsageError(f"{text} may have been rounded as a float; save ids as whole numbers")
    return int(number)


def _fitting(number: int) -> int:
    if number not in INT64:
        raise UsageError(f"id {number} does not fit a signed 64-bit integer")
    return number
