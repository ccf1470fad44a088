"""Word vectors: word2vec's text and binary files, GloVe's text, and the tables that pandas writes as text.

A row is a word and its numbers. word2vec's header is a line with the number of rows and their width.
"""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, cast

import numpy as np

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.foreign.contents import Contents, ForeignArray, stem
from embzarr.foreign.files import ByteRange, Files, FileView, parsing
from embzarr.foreign.formats.vector_lines import (
    BLANKS,
    INTEGER,
    NUMBER,
    Cells,
    Dialect,
    count_numbers,
    dialect_of,
    names_columns,
)
from embzarr.foreign.temporary import Scratch, ScratchFile
from embzarr.format import dtypes
from embzarr.format.rules import MAX_ID_BYTES
from embzarr.messages import Note

_GZIP_MAGIC = b"\x1f\x8b"
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_BLOCK_BYTES = 2**20
_MAX_LINE = 2**22
_SAMPLE_LINES = 8
_FLOAT = dtypes.stored("float32")
_HEADER = re.compile(r"[ \t]*([0-9]{1,15})[ \t]+([0-9]{1,6})[ \t]*\r?\n?")
_NOT_IN_NUMBERS = re.compile(r"[^-+.0-9einfatyEINFATY \t\n]")
_NOT_IN_TEXT = re.compile("[\x00-\x08\x0e-\x19\ufffd]")

_Write = Callable[[bytes], object]


class _Rows:
    """The words read so far, each with its place in the file."""

    def __init__(self, unit: str) -> None:
        self.places: dict[str, int] = {}
        self.unit, self.width = unit, 0
        self.count: int | None = None
        """What the header says."""
        self.has_phrases = False
        self.notes: list[str] = []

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


def read(files: Files, file: str, scratch: Scratch) -> Contents | None:
    """None if the file does not begin as word vectors do."""
    with parsing(file):
        head = _open(files, file).read(_BLOCK_BYTES)
        if head.startswith(_FASTTEXT_MAGIC):
            raise UnsupportedError("this is a fastText model; import the .vec file that goes with it")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UnsupportedError("this is UTF-16 text; save it as UTF-8")
        lines = _first_lines(head)
        header = _HEADER.fullmatch(lines[0]) if lines else None
        if not (dialect := Dialect() if header else dialect_of(lines)):
            return None
        is_binary = bool(header and _is_binary(head, lines[1:], int(header[2])))
        rows = _Rows("row" if is_binary else "line")
        read_rows = _read_binary if is_binary else partial(_read_text, dialect)
        values = ScratchFile(scratch, partial(read_rows, _open(files, file), rows))
        data = ByteRange(values, file, 0, values.open().size)
        rows.check_count()
    words, name = list(rows.places), stem(file)
    array = ForeignArray.contiguous((len(words), rows.width), "float32", data)
    text_format = "word2vec text" if header else "GloVe text" if dialect.separator == BLANKS else "CSV"
    return Contents(
        "word2vec binary" if is_binary else text_format,
        files,
        file,
        {(name,): lambda: {0: array}},
        table_name=name,
        ids=lambda: words,
        notes=[Note(file, text) for text in rows.notes],
    )


def _open(files: Files, file: str) -> IO[bytes]:
    stream = io.BufferedReader(FileView(files, file), _BLOCK_BYTES)
    return cast(IO[bytes], gzip.open(stream)) if stream.peek(2).startswith(_GZIP_MAGIC) else stream


def _first_lines(head: bytes) -> list[str]:
    text = head.decode("utf-8-sig", "replace")
    if len(head) == _BLOCK_BYTES:  # it may end inside a number
        text = text.rstrip("eE+-.")
    lines = (line for line in re.split("[\r\n]+", text) if line.strip(" \t"))
    return list(islice(lines, _SAMPLE_LINES))


def _is_binary(head: bytes, after_header: list[str], width: int) -> bool:
    """Both forms have the same header. Text whose first row is faulty must not be taken for floats."""
    if after_header and count_numbers(Dialect().split(after_header[0]).cells) >= width:
        return False
    return bool(_NOT_IN_TEXT.search(head.decode("utf-8-sig", "replace")))


def _lines(stream: IO[bytes], dialect: Dialect) -> Iterator[tuple[int, str]]:
    """With their numbers, and without those that hold nothing."""
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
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


def _read_text(dialect: Dialect, stream: IO[bytes], rows: _Rows, write: _Write) -> None:
    lines = _lines(stream, dialect)
    start, columns = list(islice(lines, 2)), None
    if start and (header := _HEADER.fullmatch(start[0][1])):
        _take_header(header, rows)
        del start[0]
    elif start and (columns := _column_names(start, dialect, rows)):
        dialect = dialect._replace(quotes=True)
        del start[0]
    only_integers = True
    for number, line in chain(start, lines):
        try:
            cells, has_whole_word = row = dialect.split(line)
        except csv.Error as error:
            raise rows.fault(number, f"is not CSV: {error}") from None
        if cells == columns:
            raise rows.fault(number, "repeats the names of the columns; remove it")
        rows.width = rows.width or _first_width(row, line, rows, number)
        word = _word(line, cells, not has_whole_word and not columns, rows, number)
        write(_numbers(cells[-rows.width :], rows, number))
        rows.add(word, number)
        only_integers = only_integers and all(map(INTEGER.fullmatch, cells))
    if rows.count is None:
        _check_words(rows, only_integers and not columns)


def _column_names(start: list[tuple[int, str]], dialect: Dialect, rows: _Rows) -> list[str] | None:
    """The cells of the first line, if they are no row."""
    (number, first), (_, second) = start[0], start[-1]
    table = dialect._replace(quotes=True)
    names, row = table.split(first).cells, table.split(second)
    if dialect.separator == BLANKS and "\t" not in first:
        names = [name.strip('"') for name in names]
    if not names_columns(names, row, number):
        return None
    if len(start) == 1:
        raise rows.fault(number, "names the columns, and no row follows it")
    rows.width = row.width
    rows.notes.append(f"line {number:,} names the columns, and is no row")
    return names


def _first_width(row: Cells, line: str, rows: _Rows, number: int) -> int:
    if not row.numbers:
        raise rows.fault(number, f"({line.strip()!r:.80}) is no vector and no header of the rows; remove it")
    _, space, last = row.cells[0].rpartition(" ")
    if "\t" in line and '"' not in line and space and "." in last and NUMBER.fullmatch(last):
        message = f"has {last} before its first tab; put a tab before it, or the whole word in quotes"
        raise rows.fault(number, message)
    return row.width


def _check_words(rows: _Rows, only_integers: bool) -> None:
    """With no header to give the width, the first number of each line may be a value."""
    if not all(map(NUMBER.fullmatch, rows.places)):
        return
    if only_integers or not all(map(INTEGER.fullmatch, rows.places)):
        raise UnsupportedError(
            "its lines begin with numbers, not words; save a bare matrix as .npy, or, if those are ids, part "
            f"the numbers with spaces and put the line '{len(rows.places)} {rows.width}' above them"
        )
    rows.notes.append("the whole number that begins each line became its id, as a string")


def _take_header(header: re.Match[str], rows: _Rows) -> None:
    rows.count, rows.width = int(header[1]), int(header[2])
    if not rows.width:
        raise InvalidCheckpointError("its header gives rows of no values")


def _word(line: str, cells: list[str], may_span: bool, rows: _Rows, number: int) -> str:
    """A word may span cells, unless its last part could be one number too many."""
    parts = len(cells) - rows.width
    if parts == 1 and cells[0]:
        return cells[0]
    if parts == 1:
        raise rows.fault(number, "has no word before its numbers")
    if parts < 1 or NUMBER.fullmatch(cells[parts - 1]) or count_numbers(cells) < rows.width:
        source = "the first row has" if rows.count is None else "the header gives"
        found = f"has {count_numbers(cells):,} numbers at its end, and {source} {rows.width:,}"
        raise rows.fault(number, f"({cells[0]!r:.80}) {found}: the line is damaged, or the file is cut off")
    # A row's number before a word is rather a column, such as the index that pandas writes.
    if not may_span or (rows.count is None and not rows.places and INTEGER.fullmatch(cells[0])):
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
        wrong = next(field for field in fields if not NUMBER.fullmatch(field))
        raise rows.fault(number, f"has {wrong!r:.80} where a number such as -0.25 belongs") from None
    except FloatingPointError:
        raise rows.fault(number, "has a number that is too large for float32") from None


def _read_binary(stream: IO[bytes], rows: _Rows, write: _Write) -> None:
    """Each word ends in a space, and its floats may be followed by a line break."""
    if not (header := _HEADER.fullmatch(stream.readline(_BLOCK_BYTES).decode("ascii", "replace"))):
        raise ValueError("it has bytes that are not text, but does not begin as a binary file does")
    _take_header(header, rows)
    size, held = rows.width * _FLOAT.itemsize, b""
    while block := stream.read(_BLOCK_BYTES):
        held, start = held + block, 0
        while (space := held.find(b" ", start)) >= 0 and space + size < len(held):
            word, row = held[start:space].removeprefix(b"\n"), len(rows.places) + 1
            if b"\n" in word or b"\0" in word:
                raise rows.fault(row, f"has no word, but {word!r:.80}: the file or its header is damaged")
            rows.add(word.decode(errors="surrogateescape"), row)
            start = space + 1 + size
            write(held[space + 1 : start])
        held = held[start:]
        if len(held) > MAX_ID_BYTES + size + 2:
            raise rows.fault(len(rows.places) + 1, f"has a word of more than {MAX_ID_BYTES:,} bytes")
    rows.check_count()
    if held.strip(b"\n"):
        raise InvalidCheckpointError(f"the file is too long: {len(held):,} bytes follow its last row")
