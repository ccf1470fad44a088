"""Cut a line of text into a word and its numbers, and tell the names of columns from a vector."""

import csv
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from embzarr.errors import InvalidCheckpointError
from embzarr.messages import listed

NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.I | re.A
)
INTEGER = re.compile(r"[-+]?[0-9]+")
BLANKS = " "
"""Stands for spaces and tabs, as opposed to the separator of a CSV file."""

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"[ \t]')
_ID_NAME = re.compile(
    r"(?i:#?(.*[_ .-])?(id|index|idx|key|name|word|token|term|item|user|label|vocab)s?)"
    r"|.*[a-z]I[Dd]|Unnamed: 0|"
)
_SURELY_NUMBERED = 8
"""No trained vector counts this far."""


class Cells(NamedTuple):
    cells: list[str]
    has_whole_word: bool
    """Where only spaces part the cells, a word may fill several."""

    @property
    def numbers(self) -> int:
        """How many cells are meant as values. Faulty ones count too, so that an error can name them."""
        cells = [cell.replace(",", ".") for cell in self.cells]
        anywhere = sum(bool(NUMBER.fullmatch(cell)) for cell in cells[1:])
        return anywhere if self.has_whole_word and anywhere > 1 else count_numbers(cells)

    @property
    def width(self) -> int:
        return len(self.cells) - 1 if self.has_whole_word else self.numbers


class Dialect(NamedTuple):
    separator: str = BLANKS
    quotes: bool | None = False
    """Whether quotes around a word are no part of it. If None, only those that the word needed are not."""

    def split(self, line: str) -> Cells:
        if self.separator != BLANKS:
            (cells,) = csv.reader([line.rstrip(f" \t\n{self.separator}")], delimiter=self.separator)
            word, *values = cells or [""]
            is_padded = bool(values) and values[0].startswith(" ")  # else a token may begin with a space
            return Cells([word.strip(" ") if is_padded else word, *(v.strip(' \t"') for v in values)], True)
        line = line.strip(" \t\n")
        if (quoted := _QUOTED.match(line)) and self._unquotes(quoted[1]):
            word, rest = quoted[1].replace('""', '"'), line[quoted.end() :]
        elif "\t" in line:
            word, _, rest = line.partition("\t")
            word = word.rstrip(" ")
        else:
            return Cells(_between_spaces(line), False)
        rest = rest.replace('"', "") if self.quotes else rest
        values = [cell.strip(" ") for cell in rest.split("\t")] if "\t" in rest else _between_spaces(rest)
        return Cells([word, *values], True)

    def _unquotes(self, word: str) -> bool:
        return bool(re.search('[ \t]|[^"]""|""[^"]', word)) if self.quotes is None else self.quotes


def _between_spaces(text: str) -> list[str]:
    """`str.split` would also part words at no-break spaces and the like, which vocabularies do hold."""
    return list(filter(None, text.split(" ")))


def count_numbers(cells: Sequence[str]) -> int:
    """How many end the row. The first cell is the word, even if it is a number."""
    numbers = [bool(NUMBER.fullmatch(cell)) for cell in reversed(cells[1:])]
    return [*numbers, False].index(False)


def dialect_of(lines: Sequence[str]) -> Dialect | None:
    """That which finds the most numbers in a file's first lines, if any finds some."""

    def numbers_found(dialect: Dialect) -> int:
        try:
            rows = list(map(dialect.split, lines))
        except csv.Error:
            return 0
        return sum(row.numbers for row in rows)

    all_quoted = len(lines) > 1 and all(_QUOTED.match(line) for line in lines)
    best = max([Dialect(BLANKS, all_quoted or None), Dialect(";"), Dialect(",")], key=numbers_found)
    return best if numbers_found(best) else None


def names_columns(first: list[str], row: Cells, number: int) -> bool:
    """Whether the cells of the first line, whose `number` is given, are a header for the row below them."""
    width = row.width
    if not width or len(first) not in (width, width + 1):
        return False
    # pandas gives an index no name unless it has one, and R never does.
    id_name, names = first[0] if len(first) > width else "", first[-width:]
    if all(map(NUMBER.fullmatch, names)):
        return _numbers_columns(id_name, names, row.cells[-width:], number)
    if not all(re.search(r"[^\W\d]", name) or INTEGER.fullmatch(name) for name in names):
        return False
    patterns = {re.sub("^[A-Za-z]$|[0-9]+", "0", name) for name in names}
    has_no_ids = width > 1 and patterns == {re.sub("[0-9]+", "0", id_name)}
    if has_no_ids or len(patterns) > 1 or len(set(names)) < width or any(map(_ID_NAME.fullmatch, names)):
        raise InvalidCheckpointError(
            f"line {number:,} is no vector, and {listed(first):.200} do not name an id and then its "
            "dimensions; keep only those columns, and remove the line"
        )
    return True


def _numbers_columns(id_name: str, names: list[str], values: list[str], number: int) -> bool:
    """pandas numbers its columns, so its header looks like a word and a vector."""
    numbers, width = list(map(float, names)), len(names)
    are_whole = all(map(INTEGER.fullmatch, names))
    counts = numbers in (list(range(width)), list(range(1, width + 1)))
    rises = are_whole and numbers[0] >= 0 and all(a < b for a, b in pairwise(numbers))
    stands_out = are_whole and not all(map(INTEGER.fullmatch, values))
    is_named = bool(_ID_NAME.fullmatch(id_name)) or (are_whole and (id_name, numbers[0]) == ("0", 1))
    if counts and are_whole and not id_name:
        return True
    if counts and stands_out and width > 1 and (is_named or width >= _SURELY_NUMBERED):
        return True
    could_be_pandas = counts and are_whole and width > 1 and not numbers[0]
    if (counts and is_named) or could_be_pandas or (rises and stands_out and width > 2):
        raise InvalidCheckpointError(
            f"line {number:,} could be the vector of {id_name!r:.80}, or the numbers of the columns; "
            "remove it if it is a header, or else put a line above it with the number of rows and their width"
        )
    return False
