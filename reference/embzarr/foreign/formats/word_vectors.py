"""Word vectors: word2vec's text and binary files, GloVe's text, and the tables that pandas writes as text.

A row is a word and its numbers. word2vec's header is a line with the number of rows and their width.
"""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO, NamedTuple, cast

import numpy as np

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import Format, LazyLeaves, SourceContents, SourceFiles, stem
from embzarr.foreign.files import ByteRange, Files, FileView, Unpacked, parsing
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.rules import MAX_ID_BYTES
from embzarr.messages import Note, listed
from embzarr.rows.id_files import may_be_marked
from embzarr.rows.id_index import in_batches

_GZIP_MAGIC = b"\x1f\x8b"
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_BLOCK_BYTES = 2**20
_MAX_LINE = 2**22
_SAMPLE_LINES = 8
_FLOAT = dtypes.stored("float32")
_HEADER = re.compile(r"[ \t]*([0-9]{1,15})[ \t]+([0-9]{1,6})[ \t]*\r?\n?")
_NOT_IN_NUMBERS = re.compile(r"[^-+.0-9einfatyEINFATY \t\n]")
_NOT_IN_TEXT = re.compile("[\x00-\x08\x0e-\x19\ufffd]")
_NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.I | re.A
)
_INTEGER = re.compile(r"[-+]?[0-9]+")
_BLANKS = " "
"""Stands for spaces and tabs, as opposed to the separator of a CSV file."""
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"[ \t]')
_ID_NAME = re.compile(
    r"(?i:#?(.*[_ .-])?(id|index|idx|key|name|word|token|term|item|user|label|vocab)s?)"
    r"|.*[a-z]I[Dd]|Unnamed: 0|"
)
_SURELY_NUMBERED = 8
"""No trained vector counts this far."""


class _Cells(NamedTuple):
    cells: list[str]
    has_whole_word: bool
    """Where only spaces part the cells, a word may fill several."""

    @property
    def numbers(self) -> int:
        """How many cells are meant as values. Faulty ones count too, so that an error can name them."""
        cells = [cell.replace(",", ".") for cell in self.cells]
        anywhere = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells[1:])
        return anywhere if self.has_whole_word and anywhere > 1 else _count_numbers(cells)

    @property
    def width(self) -> int:
        return len(self.cells) - 1 if self.has_whole_word else self.numbers


class _Dialect(NamedTuple):
    separator: str = _BLANKS
    quotes: bool | None = False
    """Whether quotes around a word are no part of it. If None, only those that the word needed are not."""

    def split(self, line: str) -> _Cells:
        if self.separator != _BLANKS:
            (cells,) = csv.reader([line.rstrip(f" \t\n{self.separator}")], delimiter=self.separator)
            word, *values = cells or [""]
            is_padded = bool(values) and values[0].startswith(" ")  # else a token may begin with a space
            return _Cells([word.strip(" ") if is_padded else word, *(v.strip(' \t"') for v in values)], True)
        line = line.strip(" \t\n")
        if (quoted := _QUOTED.match(line)) and self._unquotes(quoted[1]):
            word, rest = quoted[1].replace('""', '"'), line[quoted.end() :]
        elif "\t" in line:
            word, _, rest = line.partition("\t")
            word = word.rstrip(" ")
        else:
            return _Cells(_between_spaces(line), False)
        rest = rest.replace('"', "") if self.quotes else rest
        values = [cell.strip(" ") for cell in rest.split("\t")] if "\t" in rest else _between_spaces(rest)
        return _Cells([word, *values], True)

    def _unquotes(self, word: str) -> bool:
        return bool(re.search('[ \t]|[^"]""|""[^"]', word)) if self.quotes is None else self.quotes


def _between_spaces(text: str) -> list[str]:
    """`str.split` would also part words at no-break spaces and the like, which vocabularies do hold."""
    return list(filter(None, text.split(" ")))


def _count_numbers(cells: Sequence[str]) -> int:
    """How many end the row. The first cell is the word, even if it is a number."""
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in reversed(cells[1:])]
    return [*numbers, False].index(False)


class _Rows:
    """The words read so far, each with its place in the file."""

    def __init__(self, unit: str) -> None:
        self.places: dict[str, int] = {}
        self.unit, self.width = unit, 0
        self.count: int | None = None
        """What the header says."""
        self.has_phrases = False
        self.notes: list[str] = []

    def take_header(self, header: re.Match[str]) -> None:
        self.count, self.width = int(header[1]), int(header[2])
        if not self.width:
            raise InvalidCheckpointError("its header gives rows of no values")

    def add(self, word: str, place: int) -> None:
        if len(self.places) == self.count:
            raise self.fault(place, f"is past the {self.count:,} rows that the header gives")
        if not word.isascii() and re.search("[\udc80-\udcff]", word):
            raise self.fault(place, f"has the word {word.encode(errors='surrogateescape')!r:.80}, not UTF-8")
        if (first := self.places.setdefault(word, place)) != place:
            raise self.fault(place, f"repeats the word {word!r:.80} of {self.unit} {first:,}; remove one")

    def fault(self, place: int, text: str) -> InvalidCheckpointError:
        return InvalidCheckpointError(f"{self.unit} {place:,} {text}")

    def check_count(self) -> None:
        if self.count is not None and len(self.places) < self.count:
            message = f"it has {len(self.places):,} whole rows, and its header gives {self.count:,}"
            raise InvalidCheckpointError(f"the file is cut off: {message}")


def _recognises(files: Files, name: str, head: bytes) -> bool:
    """These files have no signature, so their first lines must look like rows."""
    head = _open(files, name).read(_BLOCK_BYTES)
    if head.startswith(_FASTTEXT_MAGIC):
        raise UnsupportedError("this is a fastText model; import the .vec file that goes with it")
    return _dialect_of(_first_lines(head)) is not None


def _read(source: SourceFiles) -> SourceContents:
    files, (file,) = source.files, source.names
    if source.ids is not None:
        raise UsageError("the words of this file are its ids; leave out ids=", file=file)
    with parsing(file):
        head = _open(files, file).read(_BLOCK_BYTES)
        lines, stream = _first_lines(head), _open(files, file)
        header, dialect = _HEADER.fullmatch(lines[0]), _dialect_of(lines) or _Dialect()
        if header and _is_binary(head, lines[1:], int(header[2])):
            tool, rows = "word2vec binary", _Rows("row")
            vectors = _read_binary(stream, rows)
        else:
            tool, rows = "word2vec text", _Rows("line")
            if not header:
                tool = "GloVe text" if dialect.separator == _BLANKS else "CSV"
            text = io.TextIOWrapper(stream, json.detect_encoding(head), "surrogateescape")
            vectors = _read_text(text, dialect, rows)
        values = Unpacked(source.temporary, _parsed(file, vectors))
        data = ByteRange(values, file, 0, len(values.unpack()))
        rows.check_count()
    name, words, notes = stem(file), list(rows.places), [Note(file, note) for note in rows.notes]
    array = ForeignArray.contiguous((len(words), rows.width), "float32", data)
    leaves: LazyLeaves = {(name,): lambda: {0: array}}
    return SourceContents(
        tool, files, file, leaves, table_name=name, ids=lambda: in_batches(words), notes=notes
    )


FORMAT = Format(_read, _recognises, (".bin", ".txt", ".vec", ".csv", ".tsv", ".gz"))


def _parsed(file: str, vectors: Iterator[bytes]) -> Iterator[bytes]:
    """gzip's errors are OSErrors, which would be taken for a failure to write the temporary file."""
    with parsing(file):
        yield from vectors


def _open(files: Files, file: str) -> IO[bytes]:
    stream = io.BufferedReader(FileView(files, file), _BLOCK_BYTES)
    return cast(IO[bytes], gzip.open(stream)) if stream.peek(2).startswith(_GZIP_MAGIC) else stream


def _as_text(head: bytes) -> str:
    """For a first look at a file, which may be binary."""
    return head.decode(json.detect_encoding(head), "replace")


def _first_lines(head: bytes) -> list[str]:
    text = _as_text(head)
    if len(head) == _BLOCK_BYTES:  # it may end inside a number
        text = text.rstrip("eE+-.")
    lines = (line for line in re.split("[\r\n]+", text) if line.strip(" \t"))
    return list(islice(lines, _SAMPLE_LINES))


def _is_binary(head: bytes, after_header: list[str], width: int) -> bool:
    """Both forms have the same header. Text whose first row is faulty must not be taken for floats."""
    if after_header and _count_numbers(_Dialect().split(after_header[0]).cells) >= width:
        return False
    return bool(_NOT_IN_TEXT.search(_as_text(head)))


def _lines(text: IO[str], dialect: _Dialect) -> Iterator[tuple[int, str]]:
    """With their numbers, and without those that hold nothing."""
    for number, line in enumerate(iter(partial(text.readline, _MAX_LINE), ""), 1):
        if len(line) == _MAX_LINE:
            raise UnsupportedError(f"line {number:,} is longer than {_MAX_LINE:,} characters")
        if not line.strip(f" \t\n{dialect.separator}"):
            continue
        if not line.endswith("\n"):  # what is left of a number is still a number
            raise InvalidCheckpointError(
                f"line {number:,} has no line break at its end, so the file may be cut off; "
                "if it is whole, add one, as `echo >> FILE` does"
            )
        yield number, line


def _read_text(text: IO[str], dialect: _Dialect, rows: _Rows) -> Iterator[bytes]:
    lines = _lines(text, dialect)
    start, columns = list(islice(lines, 2)), None
    if start and (header := _HEADER.fullmatch(start[0][1])):
        rows.take_header(header)
        del start[0]
    elif start and (columns := _column_names(start, dialect, rows)):
        dialect = dialect._replace(quotes=True)
        del start[0]
    only_integers = True
    for number, line in chain(start, lines):
        try:
            row = dialect.split(line)
        except csv.Error as error:
            raise rows.fault(number, f"is not CSV: {error}") from None
        cells = row.cells
        if cells == columns:
            raise rows.fault(number, "repeats the names of the columns; remove it")
        rows.width = rows.width or _first_width(row, line, rows, number)
        word = _word(line, cells, not row.has_whole_word and not columns, rows, number)
        if columns and line.startswith('"') and may_be_marked(word):
            remedy = "which may be a spreadsheet's mark or a part of the id; use Parquet for such ids"
            raise rows.fault(number, f"starts with an apostrophe, {remedy}")
        yield _numbers(cells[-rows.width :], rows, number)
        rows.add(word, number)
        only_integers = only_integers and all(map(_INTEGER.fullmatch, cells))
    if rows.count is None:
        _check_words(rows, only_integers and not columns)


def _column_names(start: list[tuple[int, str]], dialect: _Dialect, rows: _Rows) -> list[str] | None:
    """The cells of the first line, if they are no row."""
    (number, first), (_, second) = start[0], start[-1]
    table = dialect._replace(quotes=True)
    names, row = table.split(first).cells, table.split(second)
    if dialect.separator == _BLANKS and "\t" not in first:
        names = [name.strip('"') for name in names]
    if not _are_column_names(names, row, number):
        return None
    if len(start) == 1:
        raise rows.fault(number, "names the columns, and no row follows it")
    rows.width = row.width
    rows.notes.append(f"line {number:,} names the columns, and is no row")
    return names


def _first_width(row: _Cells, line: str, rows: _Rows, number: int) -> int:
    if not row.numbers:
        raise rows.fault(number, f"({line.strip()!r:.80}) is no vector and no header of the rows; remove it")
    _, space, last = row.cells[0].rpartition(" ")
    if "\t" in line and '"' not in line and space and "." in last and _NUMBER.fullmatch(last):
        message = f"has {last} before its first tab; put a tab before it, or the whole word in quotes"
        raise rows.fault(number, message)
    return row.width


def _check_words(rows: _Rows, only_integers: bool) -> None:
    """With no header to give the width, the first number of each line may be a value."""
    if not all(map(_NUMBER.fullmatch, rows.places)):
        return
    if only_integers or not all(map(_INTEGER.fullmatch, rows.places)):
        raise UnsupportedError(
            "its lines begin with numbers, not words; save a bare matrix as .npy, or, if those are ids, part "
            f"the numbers with spaces and put the line '{len(rows.places)} {rows.width}' above them"
        )
    rows.notes.append("the whole number that begins each line became its id, as a string")


def _word(line: str, cells: list[str], may_span: bool, rows: _Rows, number: int) -> str:
    """A word may span cells, unless its last part could be one number too many."""
    parts = len(cells) - rows.width
    if parts == 1 and cells[0]:
        return cells[0]
    if parts == 1:
        raise rows.fault(number, "has no word before its numbers")
    if parts < 1 or _NUMBER.fullmatch(cells[parts - 1]) or _count_numbers(cells) < rows.width:
        source = "the first row has" if rows.count is None else "the header gives"
        found = f"has {_count_numbers(cells):,} numbers at its end, and {source} {rows.width:,}"
        raise rows.fault(number, f"({cells[0]!r:.80}) {found}: the line is damaged, or the file is cut off")
    # A row's number before a word is rather a column, such as the index that pandas writes.
    if not may_span or (rows.count is None and not rows.places and _INTEGER.fullmatch(cells[0])):
        raise rows.fault(number, f"has {cells[1]!r:.80} after its word; keep only the words and the vectors")
    match = re.match(rf"[ \t]*((?:[^ ]+ +){{{parts - 1}}}[^ ]+)", line)
    assert match
    if not rows.has_phrases:
        rows.has_phrases = True
        rows.notes.append(f"it has words with spaces in them, such as {match[1]!r:.80} in line {number:,}")
    return match[1]


def _numbers(fields: list[str], rows: _Rows, number: int) -> bytes:
    try:
        if _NOT_IN_NUMBERS.search("".join(fields)):  # Python takes more for numbers, such as 1_0
            raise ValueError
        with np.errstate(over="raise"):
            return np.array(fields, np.float64).astype(_FLOAT).tobytes()
    except ValueError:
        wrong = next(field for field in fields if not _NUMBER.fullmatch(field))
        raise rows.fault(number, f"has {wrong!r:.80} where a number such as -0.25 belongs") from None
    except FloatingPointError:
        raise rows.fault(number, "has a number that is too large for float32") from None


def _read_binary(stream: IO[bytes], rows: _Rows) -> Iterator[bytes]:
    """Each word ends in a space, and its floats may be followed by a line break."""
    if not (header := _HEADER.fullmatch(stream.readline(_BLOCK_BYTES).decode("ascii", "replace"))):
        raise ValueError("it has bytes that are not text, but does not begin as a binary file does")
    rows.take_header(header)
    size, held = rows.width * _FLOAT.itemsize, b""
    while block := stream.read(_BLOCK_BYTES):
        held, start = held + block, 0
        while (space := held.find(b" ", start)) >= 0 and space + size < len(held):
            word, row = held[start:space].removeprefix(b"\n"), len(rows.places) + 1
            if b"\n" in word or b"\0" in word:
                raise rows.fault(row, f"has no word, but {word!r:.80}: the file or its header is damaged")
            rows.add(word.decode(errors="surrogateescape"), row)
            start = space + 1 + size
            yield held[space + 1 : start]
        held = held[start:]
        if len(held) > MAX_ID_BYTES + size + 2:
            raise rows.fault(len(rows.places) + 1, f"has a word of more than {MAX_ID_BYTES:,} bytes")
    rows.check_count()
    if held.strip(b"\n"):
        raise InvalidCheckpointError(f"the file is too long: {len(held):,} bytes follow its last row")


def _dialect_of(lines: Sequence[str]) -> _Dialect | None:
    """That which finds the most numbers in a file's first lines, if any finds some."""
    if lines and _HEADER.fullmatch(lines[0]):
        return _Dialect()

    def numbers_found(dialect: _Dialect) -> int:
        try:
            rows = list(map(dialect.split, lines))
        except csv.Error:
            return 0
        return sum(row.numbers for row in rows)

    all_quoted = len(lines) > 1 and all(_QUOTED.match(line) for line in lines)
    best = max([_Dialect(_BLANKS, all_quoted or None), _Dialect(";"), _Dialect(",")], key=numbers_found)
    return best if numbers_found(best) else None


def _are_column_names(first: list[str], row: _Cells, number: int) -> bool:
    """Whether the cells of the first line, whose `number` is given, are a header for the row below them."""
    width = row.width
    if not width or len(first) not in (width, width + 1):
        return False
    # pandas gives an index no name unless it has one, and R never does.
    id_name, names = first[0].strip(" ") if len(first) > width else "", first[-width:]
    if all(map(_NUMBER.fullmatch, names)):
        return _are_column_numbers(id_name, names, row.cells[-width:], number)
    if not all(re.search(r"[^\W\d]", name) or _INTEGER.fullmatch(name) for name in names):
        return False
    patterns = {re.sub("^[A-Za-z]$|[0-9]+", "0", name) for name in names}
    has_no_ids = width > 1 and patterns == {re.sub("[0-9]+", "0", id_name)}
    if has_no_ids or len(patterns) > 1 or len(set(names)) < width or any(map(_ID_NAME.fullmatch, names)):
        raise InvalidCheckpointError(
            f"line {number:,} is no vector, and {listed(first):.200} do not name an id and then its "
            "dimensions; keep only those columns, and remove the line"
        )
    _check_order(names, number)
    return True


def _check_order(names: list[str], number: int) -> None:
    """Sorted as text, `d10` comes before `d2`, and then either order could be that of the dimensions."""
    numbered = [(list(map(int, re.findall("[0-9]{1,18}", name))), name) for name in names]
    for (place, name), (next_place, next_name) in pairwise(numbered):
        if next_place < place:
            raise InvalidCheckpointError(
                f"line {number:,} has the column {next_name!r:.80} after {name!r:.80}; put the columns in "
                "the order of their numbers, or remove the line to take them as they stand"
            )


def _are_column_numbers(id_name: str, names: list[str], values: list[str], number: int) -> bool:
    """pandas numbers its columns, so its header looks like a word and a vector."""
    numbers, width = list(map(float, names)), len(names)
    are_whole = all(map(_INTEGER.fullmatch, names))
    countings = list(range(width)), list(range(1, width + 1))
    counts, is_shuffled = numbers in countings, sorted(numbers) in countings
    rises = are_whole and numbers[0] >= 0 and all(a < b for a, b in pairwise(numbers))
    differs_from_values = are_whole and not all(map(_INTEGER.fullmatch, values))
    is_named = bool(_ID_NAME.fullmatch(id_name)) or (are_whole and (id_name, numbers[0]) == ("0", 1))
    if counts and are_whole and not id_name:
        return True
    if counts and differs_from_values and width > 1 and (is_named or width >= _SURELY_NUMBERED):
        return True
    could_be_pandas = counts and are_whole and width > 1 and not numbers[0]
    could_be_rearranged = (rises or is_shuffled) and differs_from_values and width > 2
    if (counts and is_named) or could_be_pandas or could_be_rearranged:
        raise InvalidCheckpointError(
            f"line {number:,} could be the vector of {id_name!r:.80}, or the numbers of the columns; "
            "remove it if it is a header, or else put a line above it with the number of rows and their width"
        )
    return False
