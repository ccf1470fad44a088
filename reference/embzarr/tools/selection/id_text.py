"""One id or range, or a line of them, as text. Whatever could mean two things is refused."""

import re
from decimal import Decimal
from typing import NamedTuple

from embzarr.checkpoint.id_map import INT64

EXACT_IN_FLOAT64 = 2**53

_INTEGER = re.compile(r"[+-]?\d{1,100}")
_RANGE = re.compile(rf"({_INTEGER.pattern})?:({_INTEGER.pattern})?")
_DECIMAL = re.compile(r"[+-]?\d{1,100}(\.\d{0,100})?([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'_\s])\d{3}(\1\d{3})*")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_QUOTED = re.compile(rf"=?[{_QUOTES}]\s*(.*?)\s*[{_QUOTES}]|'(.*)")  # with Excel's ="5" and '5
_PADDING = " \t\xa0\u202f\u200b\ufeff\x1a"


class IdRange(NamedTuple):
    """From `start` up to, but without, `stop`. None stands for the table's end."""

    start: int | None
    stop: int | None


class IdTextError(ValueError):
    """Says what is wrong. The caller adds where."""


def bare(cell: str) -> str:
    """Without padding and quotes."""
    cell = cell.strip(_PADDING).replace("\u2212", "-")
    quoted = _QUOTED.fullmatch(cell)
    return (quoted[1] or quoted[2] or "") if quoted else cell


def parse_id(text: str) -> int | IdRange:
    if _INTEGER.fullmatch(text):
        return _fitting(int(text))
    if ends := _RANGE.fullmatch(text):
        start, stop = (None if end is None else _fitting(int(end)) for end in ends.groups())
        if start is not None and stop is not None and stop <= start:
            raise IdTextError(f"the range {text} is empty: it stops before its second number")
        return IdRange(start, stop)
    if _GROUPED.fullmatch(text):
        raise IdTextError(f"{text!r} is ambiguous; write an id with no thousands separator or decimals")
    if _DECIMAL.fullmatch(text):
        return _whole(text)
    if dashed := re.fullmatch(r"(\d{1,19})(?:-|\.\.)(\d{1,19})", text):
        example = f"{dashed[1]}:{int(dashed[2]) + 1}"
        raise IdTextError(f"{text!r} is not an id; a range leaves out its end and is written {example}")
    raise IdTextError(f"{text[:40]!r} is not an id")


def _whole(text: str) -> int:
    number = Decimal(text)
    if int(number.as_tuple().exponent) > 0:
        raise IdTextError(f"{text} may have lost digits to scientific notation; save ids as whole numbers")
    if number != int(number):
        raise IdTextError(f"{text} is not a whole number")
    if abs(int(number)) >= EXACT_IN_FLOAT64:
        raise IdTextError(f"{text} may have been rounded as a float; save ids as whole numbers")
    return int(number)


def _fitting(number: int) -> int:
    if number not in INT64:
        raise IdTextError(f"id {number} does not fit a signed 64-bit integer")
    return number


def split_cells(line: str) -> list[str]:
    """Cut at one kind of separator only, so that `5,0;17,0` is never four ids. Keeps empty cells."""
    line = line.strip("\r\n ")
    for separator in ";\t|,":
        if len(cells := _split(line, re.escape(separator))) > 1:
            return cells
    return _split(line, " +")


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return [bare(cell) for cell in re.split(separator, line)]
    cuts = [match for match in re.finditer(f'"[^"]*"|({separator})', line) if match[1]]
    starts, stops = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(line)]
    return [bare(line[start:stop]) for start, stop in zip(starts, stops, strict=True)]


def check_grouping(line: str, id_limit: int) -> None:
    """Refuse `1,234` as a list wherever it could as well be one id below `id_limit`."""
    for piece in line.strip(_PADDING + "\r\n,;").split(", "):
        if (grouped := _GROUPED.fullmatch(piece)) and grouped[1] in ", " and len(piece) < 30:
            first, *rest = groups = piece.split(grouped[1])
            padded = len(first) < 3 and any(group.startswith("0") for group in rest)
            if padded or int("".join(groups)) < id_limit:
                ways = f"write {''.join(groups)} for one, or '{', '.join(groups)}' for several"
                raise IdTextError(f"{piece!r} may be one id or several; {ways}")
