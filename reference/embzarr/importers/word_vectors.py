"""Word vectors: word2vec's text and binary files, and GloVe's text, which lacks word2vec's header.

A row is a word and its numbers. The header is a line with the number of rows and their width.
"""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, cast

import numpy as np

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.format import dtypes
from embzarr.format.rules import MAX_ID_BYTES
from embzarr.importers.contents import Contents, ForeignArray, stem
from embzarr.importers.files import ByteRange, Files, FileView, parsing
from embzarr.importers.scratch import Scratch, ScratchFile
from embzarr.messages import Note

_GZIP_MAGIC = b"\x1f\x8b"
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_BLOCK_BYTES = 2**20
_MAX_LINE = 2**22
_FLOAT = dtypes.stored("float32")
_HEADER = re.compile(r"[ \t]*([0-9]{1,15})[ \t]+([0-9]{1,6})[ \t]*\r?\n?")
_NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.I | re.A
)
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
        self.warnings: list[str] = []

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
        lines = re.split("[\r\n]+", head.decode("utf-8-sig", "replace").lstrip(" \t\r\n"), maxsplit=2)
        header = _HEADER.fullmatch(lines[0])
        if not header and not _count_numbers(_fields(lines[0])[: -1 if len(head) == _BLOCK_BYTES else None]):
            return None
        is_binary = bool(header and _is_binary(lines[1:], int(header[2])))
        rows = _Rows("row" if is_binary else "line")
        values = ScratchFile(
            scratch, partial(_read_binary if is_binary else _read_text, _open(files, file), rows)
        )
        data = ByteRange(values, file, 0, values.open().size)
        rows.check_count()
    words, name = list(rows.places), stem(file)
    array = ForeignArray.contiguous((len(words), rows.width), "float32", data)
    return Contents(
        "word2vec binary" if is_binary else "word2vec text" if header else "GloVe text",
        files,
        file,
        {(name,): lambda: {0: array}},
        table_name=name,
        ids=lambda: words,
        warnings=[Note(file, text) for text in rows.warnings],
    )


def _open(files: Files, file: str) -> IO[bytes]:
    stream = io.BufferedReader(FileView(files, file), _BLOCK_BYTES)
    return cast(IO[bytes], gzip.open(stream)) if stream.peek(2).startswith(_GZIP_MAGIC) else stream


def _is_binary(after_header: list[str], width: int) -> bool:
    """Both forms have the same header. Text whose first row is faulty must not be taken for floats."""
    if after_header and _count_numbers(_fields(after_header[0])) >= width:
        return False
    return bool(_NOT_IN_TEXT.search("".join(after_header)))


def _fields(line: str) -> list[str]:
    """`str.split` would also part words at no-break spaces and the like, which vocabularies do hold."""
    return list(filter(None, line.rstrip("\n").replace("\t", " ").split(" ")))


def _count_numbers(fields: list[str]) -> int:
    """How many end the row. The first field is the word, even if it is a number."""
    numbers = [bool(_NUMBER.fullmatch(field)) for field in reversed(fields[1:])]
    return [*numbers, False].index(False)


def _lines(stream: IO[bytes], rows: _Rows) -> Iterator[tuple[int, str]]:
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    for number, line in enumerate(iter(partial(text.readline, _MAX_LINE), ""), 1):
        if len(line) == _MAX_LINE:
            raise UnsupportedError(f"line {number:,} is longer than {_MAX_LINE:,} characters")
        if line.strip(" \t\n"):
            if not line.endswith(("\n", " ")):
                rows.warnings.append("its last line has no line break; check that the file was not cut off")
            yield number, line


def _read_text(stream: IO[bytes], rows: _Rows, write: _Write) -> None:
    for index, (number, line) in enumerate(_lines(stream, rows)):
        fields = _fields(line)
        if not index and (header := _HEADER.fullmatch(line)):
            _take_header(header, rows)
            continue
        rows.width = rows.width or _count_numbers(fields)
        word = _word(line, fields, rows, number)
        write(_numbers(fields[-rows.width :], rows, number))
        rows.add(word, number)
    if rows.count is None and all(_NUMBER.fullmatch(word) for word in rows.places):
        if not all(word.lstrip("-").isdigit() for word in rows.places):
            raise UnsupportedError("its lines begin with numbers, not words; save a bare matrix as .npy")
        rows.warnings.append("it has no header and holds only numbers; the first of each line became its id")


def _take_header(header: re.Match[str], rows: _Rows) -> None:
    rows.count, rows.width = int(header[1]), int(header[2])
    if not rows.width:
        raise InvalidCheckpointError("its header gives rows of no values")


def _word(line: str, fields: list[str], rows: _Rows, number: int) -> str:
    """A word may have spaces in it, unless its last part could be one number too many."""
    parts = len(fields) - rows.width
    if parts == 1:
        return fields[0]
    if parts < 1 or _NUMBER.fullmatch(fields[parts - 1]) or _count_numbers(fields) < rows.width:
        source = "the first row has" if rows.count is None else "the header gives"
        found = f"has {_count_numbers(fields):,} numbers at its end, and {source} {rows.width:,}"
        raise rows.fault(number, f"({fields[0]!r:.80}) {found}: the line is damaged, or the file is cut off")
    match = re.match(rf"[ \t]*((?:[^ \t]+[ \t]+){{{parts - 1}}}[^ \t]+)", line)
    assert match
    if not rows.has_phrases:
        rows.has_phrases = True
        rows.warnings.append(f"it has words with spaces in them, such as {match[1]!r:.80} in line {number:,}")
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
