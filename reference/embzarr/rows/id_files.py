"""Files of ids as people save them. A file is read whole or refused, and nothing ambiguous is guessed."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.row_space import INT64, UINT64
from embzarr.messages import EXACT_IN_FLOAT64, Note
from embzarr.rows.given_ids import as_ids
from embzarr.rows.space import NO_ROW, RowIds
from embzarr.storage.urls import is_url

Ids = list[NDArray | slice]
"""Runs of ids, and ranges, in the order given."""
_Opener = Callable[[], BinaryIO]

_HEAD_BYTES, _BATCH_IDS = 2**12, 2**16
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n']")
"""CSV for a spreadsheet has an apostrophe before a cell that starts like this."""
_INTEGER = r"[+-]?\d{1,100}"
_WRITTEN_AS_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?|[0-9.]+[eE]\+[0-9]+")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.'_\s])\d{3}(\1\d{3})*")
_COMMENT = re.compile(r"^[ \t]*#+([ \t].*)?$", re.MULTILINE)  # but not a spreadsheet's #N/A
_NOT_A_NAME = re.compile(r"(?i):|nan|<?n/?a>?|null|none|true|false|[+-]?inf(inity)?|#n/a|#\S+[!?]")
_ID_NAME = re.compile(r"(?i:([^\W\d]+[ _-])?ids?)|[a-z]+I[dD]s?")
_FROM_A_SPREADSHEET = re.compile(rf"#N/A|#[A-Z/0]+[!?]|{_THOUSANDS.pattern}")
_TWO_MEANINGS = "could mean two things; save the ids as a JSON list"


class _Line(NamedTuple):
    number: int
    text: str
    separator: str
    cells: list[str]
    values: list[str]
    """The cells that are not empty."""

    def refused(self, cause: str) -> UsageError:
        return UsageError(f"line {self.number}: {self.text.strip()[:40]!r} {cause}")


def may_be_marked(cell: str) -> bool:
    """Whether its first character may be the apostrophe that keeps a spreadsheet from running a formula."""
    return cell.startswith("'") and bool(FORMULA.match(cell, 1))


def _local(path: str) -> str:
    if is_url(path) or "\0" in path:
        raise UsageError("a file of ids must have a local path")
    return os.path.expanduser(path)


def _unreadable(path: str, error: OSError) -> UsageError:
    return UsageError(f"cannot read ids from {path}: {error.strerror or error}")


def contents_of(path: str) -> bytes:
    try:
        with open(_local(path), "rb") as file:
            return file.read()
    except OSError as error:
        raise _unreadable(path, error) from None


def _opener(path: str) -> _Opener:
    """A pipe can be read only once, so it is kept in memory."""
    if os.path.isfile(_local(path)):
        return lambda: open(_local(path), "rb")
    return partial(io.BytesIO, contents_of(path))


class IdFileReader:
    """Reads one file of a table's ids. `notes` then points out what else the file held."""

    def __init__(self, name: str, table: str, limit: int, strings: RowIds | None) -> None:
        """No integer id of the table reaches `limit`. `strings` are its ids, if those are strings."""
        self._name, self._table, self._limit, self._strings = name, table, limit, strings
        self._own_header = re.compile(rf"(?i){re.escape(table)}[ _-]?ids?")
        self.notes: list[Note] = []

    def read(self, data: bytes) -> Ids:
        opener = partial(io.BytesIO, data)
        try:
            if data.startswith(np.lib.format.MAGIC_PREFIX):
                ids: Ids = [*_from_npy(opener, are_strings=bool(self._strings))]
            elif self._strings:
                ids = [np.fromiter(self._read_strings("".join(_text(opener)), self._strings), object)]
            else:
                ids = self._read_integers("".join(_text(opener)))
            if not any(isinstance(part, slice) or len(part) for part in ids):
                raise UsageError("it holds no ids")
        except UsageError as error:
            raise UsageError(f"{self._name}: {error}") from None
        return ids

    def read_one_per_row(self, rows: int) -> Iterator[NDArray]:
        """A table's own ids, a batch at a time, from the file that has the reader's name.

        They are integers if every one is written as an integer is, and else strings.
        """
        opener = _opener(self._name)
        try:
            with opener() as file:
                head = file.read(_HEAD_BYTES)
            if head.startswith(np.lib.format.MAGIC_PREFIX):
                yield from _from_npy(opener, are_strings=None)
                return
            cells, are_strings = self._cells_of_rows(opener, head, rows)
            while batch := list(islice(cells, _BATCH_IDS)):
                if are_strings:
                    yield np.array([cell for _, cell in batch], object)
                else:
                    [integers] = _integers(batch, "line")  # none is a range, so they are one run
                    yield np.asarray(integers)
        except UsageError as error:
            raise UsageError(f"{self._name}: {error}") from None
        except OSError as error:
            raise _unreadable(self._name, error) from None

    def _cells_of_rows(
        self, opener: _Opener, head: bytes, rows: int
    ) -> tuple[Iterator[tuple[int, str]], bool]:
        """Each with its line's number, and whether they are strings."""
        start = head.decode(json.detect_encoding(head), "ignore")
        if re.match(r'\s*[\[{]\s*("|-?\d+\s*[,\]])', start):
            are_strings = not re.search(r"\[\s*-?\d", start.partition(",")[0])
            items = enumerate(_from_json("".join(_text(opener)), are_strings), 1)
            return items if are_strings else _only_integers(items), are_strings
        lines = self._lines_of_rows(partial(_text, opener), rows)

        def others() -> Iterator[_Line]:
            return (line for line in lines() if not _WRITTEN_AS_INTEGER.fullmatch(line.values[0]))

        if not (first := next(others(), None)):
            return ((line.number, line.values[0]) for line in lines()), False
        if all(_FROM_A_SPREADSHEET.fullmatch(line.text) for line in others()):
            raise first.refused(
                "would turn integer ids into strings; mend it, or save the ids as a JSON list"
            )
        return ((line.number, line.text) for line in lines()), True

    def _lines_of_rows(self, text: Callable[[], Iterable[str]], rows: int) -> Callable[[], Iterator[_Line]]:
        """Each has one value, and as its `text` the string id that it stands for.

        The number of rows shows whether a heading, a comment or a lone comma is an id.
        """
        count = with_separators = marks = 0
        for line in _lines(text(), default_separator=","):
            if line.values:
                count += 1
                with_separators += len(line.cells) > 1
            elif _lone_mark(line):
                marks += 1
        # A spreadsheet pads all its rows alike. A separator on only a few lines is a part of their ids.
        pads_rows = 2 * with_separators >= count
        with_marks = count + marks == rows and not pads_rows
        if with_marks:
            count += marks

        def filled(with_comments: bool) -> Iterator[_Line]:
            for line in _lines(text(), default_separator=","):
                if line.values:
                    if with_comments or not _COMMENT.fullmatch(line.text):
                        yield line
                elif with_marks and (mark := _lone_mark(line)):
                    yield line._replace(values=[mark])

        with_comments = count <= rows
        if not with_comments:
            for header in islice(filled(with_comments=True), 2):
                if name := self._id_column(header):
                    return lambda: (
                        _as_one_id(cell, is_csv=True) for cell in self._column(name, header, text())
                    )
            count = sum(1 for _ in filled(with_comments=False))
        top, surplus = list(islice(filled(with_comments), 2)), count - rows
        has_headings = surplus in (1, 2) and _ID_NAME.fullmatch(top[surplus - 1].values[0])
        headings = top[:surplus] if has_headings else []
        for line in headings:
            self._note(line, "was skipped as a heading")
        if top and not surplus and _starts_like_a_header(top):
            raise top[0].refused(
                "looks like a header, and then the ids are one too few; if it is an id, use JSON"
            )

        def body() -> Iterator[_Line]:
            return islice(filled(with_comments), len(headings), None)

        if (first := next(body(), None)) and all(len(line.values) > 1 for line in body()):
            raise self._several_columns(first)
        return lambda: (_as_one_id(line, is_csv=pads_rows) for line in body())

    def _read_integers(self, text: str) -> Ids:
        uncommented = _COMMENT.sub("", text)
        if uncommented.lstrip().startswith(("[", "{")):
            return _integers(enumerate(_from_json(uncommented, are_strings=False), 1), "item")
        lines = (line for line in _lines(uncommented, default_separator=" ") if line.values)
        top = list(islice(lines, 4))  # a title, a header, and enough to tell a list from a column
        headings = self._headings(top)
        header = headings[-1] if headings else None
        body = top[len(headings) :]
        for line in headings:
            is_plain = _ID_NAME.fullmatch(line.values[0]) or line.values in (["row"], ["rows"])
            if not is_plain and not self._id_column(line):
                self._note(line, "was skipped as a heading")
        if header and not body:
            raise header.refused("is not an id, and no ids follow it")
        if header and (name := self._id_column(header)):
            cells = self._column(name, header, io.StringIO(text))
            return _integers(((line.number, line.text) for line in cells), "line")
        is_list = len(body) == 1 and len(body[0].values) > 1
        if is_list:
            first = header.number - 1 if header else 0
            _refuse_a_record(body[0], text.split("\n")[first : body[0].number - 1])
        if header and len(header.values) > 1 and header.separator != " ":
            raise self._several_columns(header)
        if is_list:
            return parse_list(body[0].text, self._limit, body[0].number)
        return _integers(self._only_column(header, chain(body, lines)), "line")

    def _headings(self, top: list[_Line]) -> list[_Line]:
        """At most a title and a header. A line that may be another kind of id, such as `u5`, is neither."""
        texts = [" ".join(line.values) for line in top]
        is_words = [not re.search(r"\d", text) and not _NOT_A_NAME.fullmatch(text) for text in texts]
        if not top or self._id_column(top[0]):
            return top[:1]
        if len(top) > 1 and (is_words[1] or self._id_column(top[1])):
            is_phrase = texts[0][0].isalpha() and " " in texts[0]
            # Two bare words are more likely names, unless the second says that ids follow.
            if is_phrase or (is_words[0] and re.search(r"(?i)(?<![a-z])(id|row)s?\b", texts[1])):
                return top[:2]
        return top[:1] if is_words[0] or re.fullmatch(r"[^\W\d]+ .* [^\W\d]+", texts[0]) else []

    def _only_column(self, header: _Line | None, lines: Iterable[_Line]) -> Iterator[tuple[int, str]]:
        column = header.cells.index(header.values[0]) if header and "" in header.cells else None
        for line in lines:
            if len(line.values) > 1:
                raise self._several_columns(line)
            place = line.cells.index(line.values[0])
            if column not in (None, place):
                raise line.refused("is in another column than the lines above it")
            column = place
            yield line.number, line.values[0]

    def _read_strings(self, text: str, table: RowIds) -> Iterator[str]:
        """Any line could be an id, so the table says which are."""
        if re.match(r'\s*[\[{]\s*(["\]}]|$)', text):  # a vocabulary may well start with [PAD]
            yield from _from_json(text, are_strings=True)
            return
        lines = _with_ids(list(_lines(text, default_separator=",")), table)
        # Only a spreadsheet that pads its rows writes an empty one as ",,". Elsewhere that is punctuation.
        pads_rows = any(line.values and "" in line.cells and id_ != line.text for line, id_ in lines)
        at_top = True
        for line, id_ in lines:
            word = line.values[0] if at_top and len(line.values) == 1 else ""
            is_plain_header = word.lower() in ("id", "ids") or self._own_header.fullmatch(word)
            if id_ is not None and is_plain_header:
                raise line.refused(_TWO_MEANINGS)
            if id_ is not None:
                yield id_
            elif not line.text.strip() or (pads_rows and len(line.cells) > 1 and not line.values):
                continue
            elif _COMMENT.fullmatch(line.text):
                self._note(line, "was skipped as a comment")
                continue
            elif at_top and (name := self._id_column(line)):
                if table.rows_of(np.array([name], object), NO_ROW) != NO_ROW:
                    raise line.refused(_TWO_MEANINGS)
                for cell, found in _with_ids(list(self._column(name, line, io.StringIO(text))), table):
                    if found is None:
                        raise cell.refused("is not among the table's ids")
                    yield found
                return
            elif len(line.values) > 1:
                raise self._several_columns(line, "is not an id, and has")
            elif not is_plain_header:
                if not re.fullmatch(r"(?i)\w+_ids?", word):  # "Fake ID" may be an id that the table lacks
                    advice = "; if it is a header, make it 'id'" if at_top else ""
                    raise line.refused(f"is not among the table's ids{advice}")
                self._note(line, "was skipped as a heading")
            at_top = False

    def _id_column(self, header: _Line) -> str | None:
        """Of several columns, the one named for this table's ids, or else the only one that may hold ids."""
        follows_index = len(header.cells) == 2 and not header.cells[0]  # as pandas writes one column
        if header.separator == " " or not (len(header.values) > 1 or follows_index):
            return None
        if own := list(filter(self._own_header.fullmatch, header.values)):
            return own[0] if len(own) == 1 else None
        may_hold_ids = re.compile(rf"(?i).*ids?|rows?|{re.escape(self._table)}")
        names = list(filter(may_hold_ids.fullmatch, header.values))
        return names[0] if len(names) == 1 and _ID_NAME.fullmatch(names[0]) else None

    def _column(self, name: str, header: _Line, text: Iterable[str]) -> Iterator[_Line]:
        """Each cell of that column as a line. A record may start with `#`, so none is a comment."""
        self._note(header, f"is a header, and only its column {name!r} was read")
        column, width = header.cells.index(name), len(header.cells)
        below = islice(text, header.number, None)
        records = csv.reader(below, delimiter=header.separator, strict=True)
        try:
            for cells in filter(lambda cells: "".join(cells).strip(), records):
                if len(cells) != width:
                    raise csv.Error(f"it has {len(cells)} columns, and the header has {width}")
                if not (value := cells[column].strip()) or "\n" in cells[column]:
                    raise csv.Error(f"its {name!r} is empty, or has a line break")
                yield _Line(header.number + records.line_num, cells[column], "", [value], [value])
        except csv.Error as error:
            raise UsageError(f"line {header.number + records.line_num}: {error}") from None

    def _several_columns(self, line: _Line, verb: str = "has") -> UsageError:
        return line.refused(
            f"{verb} {len(line.values)} columns, and any of them could hold the ids; keep just one, with no "
            f"separators inside its ids, or name it {self._table + '_id'!r} in a CSV header"
        )

    def _note(self, line: _Line, what: str) -> None:
        note = Note(self._name, f"line {line.number} {what}: {line.text.strip()[:60]!r}")
        if note not in self.notes[-1:]:  # a long file is read more than once
            self.notes.append(note)


def _text(opener: _Opener) -> Iterator[str]:
    """Its lines, each ended by a newline alone."""
    with opener() as file:
        encoding, number = json.detect_encoding(file.read(4)), 1
        file.seek(0)
        try:
            with io.TextIOWrapper(file, encoding) as lines:
                for line in lines:
                    yield line
                    number += 1
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start)
            advice = "save the ids as UTF-8 text, CSV, JSON or .npy"
            raise UsageError(f"line {number}: not valid {error.encoding} text; {advice}") from None


def _lines(text: str | Iterable[str], default_separator: str) -> Iterator[_Line]:
    """Each has one kind of separator, so that `5,0;17,0` is never four ids."""
    for number, ended in enumerate(io.StringIO(text) if isinstance(text, str) else text, 1):
        line = ended.removesuffix("\n")
        separator, cells = default_separator, [line]
        if not line.isalnum():
            unquoted = re.sub(r'"[^"]*"', "", line)
            separator = next((mark for mark in ";\t," if mark in unquoted), separator)
            with suppress(csv.Error):  # then it is one cell, which a string id may well be
                [cells] = csv.reader(
                    [line.strip(" ")], delimiter=separator, skipinitialspace=True, strict=True
                )
            cells = [cell if '"' in line and cell.strip() else cell.strip() for cell in cells]
        yield _Line(number, line, separator, cells, list(filter(None, cells)))


def _starts_like_a_header(top: list[_Line]) -> bool:
    """A list of features may well begin with two names that end in `_id`."""
    first, *others = (line.values[0].lower() for line in top)
    has_company = any(each in ("id", "ids") or each.endswith("_id") for each in others)
    return first in ("id", "ids") or (first.endswith("_id") and not has_company)


def _lone_mark(line: _Line) -> str:
    """The id that a line with no values may be, such as a vocabulary's comma. Empty if there is none."""
    return "" if '"' in line.text else line.text.strip(" \t")


def _as_one_id(line: _Line, is_csv: bool) -> _Line:
    """Quotes and the padding of CSV are no part of an id. Anything else between the outer spaces is."""
    whole = line.text.strip(" \t")
    if len(line.values) > 1:
        return line._replace(text=whole, values=[whole])
    if not is_csv and not whole.startswith('"'):
        return line if whole == line.text else line._replace(text=whole)  # most need no copy
    if may_be_marked(line.values[0]):
        raise line.refused(f"starts with an apostrophe that {_TWO_MEANINGS}")
    return line._replace(text=line.values[0])


def _only_integers(items: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """JSON may hold a large integer as a string, but "007" is not the id 7, and "2:5" is no range here."""
    for place, item in items:
        if not _WRITTEN_AS_INTEGER.fullmatch(item):
            problem = f"{item[:40]!r} is not written as an integer, and the first id is one"
            raise UsageError(f"item {place}: {problem}; make the ids all integers or all strings")
        yield place, item


def _refuse_a_record(line: _Line, above: list[str]) -> None:
    """One line is a list of ids, unless as many names stand above it. NumPy writes those as a comment."""
    for text in above:
        if any(len(names.values) == len(line.values) for names in _lines(text.strip().lstrip("#"), " ")):
            cause = f"has {len(line.values)} columns, which {text.strip()[:40]!r} may name"
            raise line.refused(f"{cause}; put each id on a line of its own")


def _with_ids(lines: list[_Line], table: RowIds) -> list[tuple[_Line, str | None]]:
    """Each line with the string id that it is, as it stands or as a cell of CSV."""

    def readings(line: _Line) -> tuple[str, ...]:
        if len(line.values) != 1:
            return (line.text, "") if line.text.strip(" ,;\t") == '""' else (line.text,)
        cell = line.values[0]
        return line.text, cell[1:] if may_be_marked(cell) else cell

    asked = np.array(list({text for line in lines for text in readings(line)}), object)
    known = set(asked[table.rows_of(asked, NO_ROW) != NO_ROW])
    result = []
    for line in lines:
        ids = known.intersection(readings(line))
        if len(ids) > 1 or (ids and not line.text.strip()):
            raise line.refused(_TWO_MEANINGS)
        result.append((line, ids.pop() if ids else None))
    return result


def _from_json(text: str, are_strings: bool) -> Iterator[str]:
    number = float if are_strings else str  # as text, a number follows the same rules as on a line
    try:
        # Members stay pairs, to show a repeated key.
        items = json.loads(text, parse_int=number, parse_float=number, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UsageError("the JSON is nested too deeply for a list of ids") from None
    if isinstance(items, tuple):  # as the command `rows` prints it
        found = [value for key, value in items if key == "ids"]
        items = found[0] if len(found) == 1 else None
    if not isinstance(items, list):
        raise UsageError('expected a JSON list of ids, or an object with just one under "ids"')
    for place, item in enumerate(items, 1):
        if isinstance(item, list | tuple):
            raise UsageError(f"item {place}: it has columns or fields; save a flat list of ids")
        if are_strings and not isinstance(item, str):
            raise UsageError(f"item {place}: the table's ids are strings, not {json.dumps(item)}")
        yield item if isinstance(item, str) else json.dumps(item)


def _from_npy(opener: _Opener, are_strings: bool | None) -> Iterator[NDArray]:
    with opener() as file:
        try:
            is_first = np.lib.format.read_magic(file)[0] == 1
            parse = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, _, dtype = parse(file)
        except Exception as error:  # NumPy's header parser lets several kinds through
            raise UsageError(f"cannot read it as .npy: {error}") from None
        if sum(length > 1 for length in shape) > 1:
            raise UsageError(f"the array has the shape {shape}; save just one column of ids")
        are_strings = dtype.kind == "U" if are_strings is None else are_strings
        if dtype.hasobject or not dtype.itemsize:
            raise UsageError("cannot read it as .npy: it needs a pickle; save the ids as integers or strings")
        if dtype.kind not in ("U" if are_strings else "iuf"):
            kind = "strings" if are_strings else "integers"
            raise UsageError(f"the array holds {dtype} values, but the table's ids are {kind}")
        start, count = file.tell(), math.prod(shape)
        if (surplus := file.seek(0, os.SEEK_END) - start - count * dtype.itemsize) < 0:
            raise UsageError("cannot read it as .npy: it is cut off")
        if surplus:
            raise UsageError("more follows the first array; save all the ids as one")
        file.seek(start)
        for first in range(0, count, _BATCH_IDS):
            values = np.frombuffer(file.read(min(_BATCH_IDS, count - first) * dtype.itemsize), dtype)
            yield as_ids(_whole_numbers(values, first) if dtype.kind == "f" else values, "")


def _whole_numbers(values: NDArray, first: int) -> NDArray:
    is_exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
    if (wrong := ~is_exact | (values != np.floor(values))).any():
        number = f"item {first + wrong.argmax() + 1}: the {values.dtype} {values[wrong.argmax()]}"
        raise UsageError(f"{number} is not whole, or may have been rounded")
    return values.astype(np.int64)


def parse_list(text: str, limit: int, line: int | None = None) -> Ids:
    """Integers and ranges on one line. Refuses `1,234` wherever it could as well be one id below `limit`."""
    for piece in text.strip().strip(",;").split(", "):
        if (found := _THOUSANDS.fullmatch(piece)) and found[1] in ", " and len(piece) < 30:
            first, *rest = groups = piece.split(found[1])
            is_padded = len(first) < 3 and any(group.startswith("0") for group in rest)
            if is_padded or int("".join(groups)) < limit:
                ways = f"write {''.join(groups)} for one, or '{', '.join(groups)}' for several"
                raise _at("line", line, f"{piece!r} may be one id or several; {ways}")
    return _integers(((line, value) for each in _lines(text, " ") for value in each.values), "line")


def _at(unit: str, number: int | None, cause: object) -> UsageError:
    return UsageError(f"{unit} {number}: {cause}" if number else str(cause))


def _integers(numbered: Iterable[tuple[int | None, str]], unit: str) -> Ids:
    def parsed() -> Iterator[Any]:
        for number, text in numbered:
            try:
                yield _id_or_range(text.strip().strip("'"))
            except UsageError as error:
                raise _at(unit, number, error) from None

    ids: Ids = []
    for kind, run in groupby(parsed(), type):
        if kind is int:
            ids.append(as_ids(list(run), ""))
        else:
            ids += run
    return ids


def _id_or_range(text: str) -> int | slice:
    if len(text) < 19 and text.isdecimal():  # nearly every id, and it always fits
        return int(text)
    if ends := re.fullmatch(rf"({_INTEGER})?:({_INTEGER})?", text):
        start, stop = (None if end is None else _integer(end) for end in ends.groups())
        if start is not None and stop is not None and stop <= start:
            raise UsageError(f"the range {text} is empty: it stops before its second number")
        return slice(start, stop)
    if dashed := re.fullmatch(r"(\d{1,19})(?:-|\.\.)(\d{1,19})", text):
        example = f"{dashed[1]}:{int(dashed[2]) + 1}"
        raise UsageError(f"{text!r} is not an id; a range leaves out its end and is written {example}")
    return _integer(text)


def _integer(text: str) -> int:
    if _THOUSANDS.fullmatch(text):
        raise UsageError(f"{text!r} is ambiguous; write an id with no thousands separator or decimals")
    if not (parts := re.fullmatch(rf"{_INTEGER}(\.\d{{0,100}})?([eE][+-]?\d{{1,3}})?", text)):
        raise UsageError(f"{text[:40]!r} is not " + ("valid CSV" if '"' in text else "an id"))
    number = Decimal(text)
    if int(number.as_tuple().exponent) > 0:
        raise UsageError(f"{text} may have lost digits to scientific notation; save ids as whole numbers")
    if number != (whole := int(number)):
        raise UsageError(f"{text} is not a whole number")
    if any(parts.groups()) and abs(whole) >= EXACT_IN_FLOAT64:
        raise UsageError(f"{text} may have been rounded as a float; save ids as whole numbers")
    if whole not in INT64 and whole not in UINT64:
        raise UsageError(f"id {whole} does not fit 64 bits")
    return whole
