"""Ids and ranges in the order given, held compactly."""

from array import array

import numpy as np

from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.tools.selection.id_text import IdRange, IdTextError, check_grouping, parse_id, split_cells


class IdList:
    def __init__(self, id_limit: int) -> None:
        """No valid id reaches `id_limit`, which settles whether `100,200` could be one id."""
        self.id_limit = id_limit
        self.notes: list[str] = []
        """What the user should know about how the ids were read."""
        self._count = 0
        self._parts: list[IdRange | array[int]] = []

    def add(self, item: int | IdRange) -> None:
        self._count += 1
        if isinstance(item, IdRange):
            self._parts.append(item)
        else:
            self._open_run().append(item)

    def add_array(self, ids: NDArray) -> None:
        self._count += len(ids)
        self._open_run().frombytes(ids.astype(np.int64, copy=False).tobytes())

    def add_line(self, line: str) -> None:
        check_grouping(line, self.id_limit)
        for cell in split_cells(line):
            if cell:
                self.add(parse_id(cell))

    def add_argument(self, text: str) -> None:
        before = len(self)
        try:
            self.add_line(text)
        except IdTextError as error:
            raise UsageError(str(error)) from None
        if len(self) == before:
            raise UsageError(f"{text!r} is not an id")

    def _open_run(self) -> "array[int]":
        if self._parts and isinstance(last := self._parts[-1], array):
            return last
        run = array("q")
        self._parts.append(run)
        return run

    def __len__(self) -> int:
        """A range counts as one."""
        return self._count

    def parts(self) -> list[IdRange | NDArray]:
        return [np.frombuffer(part, np.int64) if isinstance(part, array) else part for part in self._parts]
