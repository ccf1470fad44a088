"""Text that holds one column of ids, or one line of them, perhaps under a title and a header."""

import re
from collections.abc import Iterable, Iterator

from embzarr.tools.selection.id_list import IdList
from embzarr.tools.selection.id_text import IdTextError, parse_id, split_cells

_MISSING_VALUE = re.compile(r"(?i)nan|<?n/?a>?|null|none|true|false|[+-]?inf(inity)?|#n/a|#\S+[!?]")
_STARTS_WITH_DIGIT = re.compile(r"[\W_]*\d")


def read_lines(lines: Iterable[str], ids: IdList, source: str) -> None:
    reader = _Reader(lines)
    try:
        reader.read_into(ids, source)
    except IdTextError as error:
        raise IdTextError(f"line {reader.number}: {error}") from None


class _Reader:
    def __init__(self, lines: Iterable[str]) -> None:
        self.number = 0
        """The line to blame for an error."""
        self._lines = self._with_content(lines)

    def _with_content(self, lines: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
        for self.number, line in enumerate(lines, 1):
            if (plain := line.strip(" \n")).isdecimal():
                yield line, [plain]
            elif any(cells := split_cells(line)):
                yield line, cells

    def read_into(self, ids: IdList, source: str) -> None:
        header = ""
        for line, cells in self._lines:
            if not _is_heading(line, cells):
                break
            header = line.strip()
            if any(map(str.isdigit, line)):
                ids.notes.append(f"{source}: line {self.number} was skipped as a heading: {header[:60]!r}")
        else:
            if header:
                raise IdTextError(f"{header[:40]!r} is not an id, and no ids follow it")
            return
        if len(values := [cell for cell in cells if cell]) > 1:
            self._read_row(line, len(values), header, ids)
        else:
            self._read_column(cells.index(values[0]), values[0], ids)

    def _read_row(self, line: str, count: int, header: str, ids: IdList) -> None:
        first = self.number
        more = next(self._lines, None)
        self.number = first
        names = [name for name in split_cells(header) if name]
        spaced_title = not re.search(r"[,;|\t]", header) and re.search(r"[,;|\t]", line)
        if more or (len(names) > 1 and not spaced_title):
            raise _several_columns(line, count)
        ids.add_line(line)

    def _read_column(self, column: int, first: str, ids: IdList) -> None:
        ids.add(parse_id(first))
        for line, cells in self._lines:
            if (count := len(cells) - cells.count("")) > 1:
                raise _several_columns(line, count)
            if column >= len(cells) or not cells[column]:
                raise IdTextError(f"{line.strip()[:40]!r} is in another column than the ids above it")
            ids.add(parse_id(cells[column]))


def _is_heading(line: str, cells: list[str]) -> bool:
    """A line that starts like a number is never skipped, so a mistyped first id is an error."""
    values = [cell for cell in cells if cell]
    return not (_STARTS_WITH_DIGIT.match(line) or values == [":"] or _MISSING_VALUE.fullmatch(values[0]))


def _several_columns(line: str, count: int) -> IdTextError:
    return IdTextError(
        f"{line.strip()[:40]!r} has {count} columns, and any of them could hold the ids; "
        "keep just one column, with no separators inside its numbers"
    )
