"""The rows that a list of ids names. Every id is checked before the first value is read."""

from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from embzarr.checkpoint.indexing import Array, check_row
from embzarr.checkpoint.reader import Table
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.parallel import map_ahead
from embzarr.tools.selection.id_list import IdList
from embzarr.tools.selection.id_text import IdRange

BATCH_BYTES = 2 * 2**20


class IdKind(StrEnum):
    ROW = "row"
    RAW = "raw"
    HASHED = "hashed"


class Batch(NamedTuple):
    ids: NDArray
    values: NDArray
    """One row per id, in the stored type."""


def id_limit(table: Table, kind: IdKind | None) -> int:
    return table.shape[0] if kind == IdKind.ROW or table.row_space == "index" else 2**63


def check_id_kind(table: Table, kind: IdKind | None) -> None:
    """Small integers are valid both as raw ids and as slots, so which is meant is never guessed."""
    id_map = table.__embzarr_entry__().entry.id_map
    if id_map and id_map.hashes_input:
        fitting, ids = IdKind.HASHED, "ids after the model's own hash function (the table has hashes_input)"
    else:
        fitting, ids = IdKind.RAW, "the ids that the model is fed"
    if table.row_space == "slot" and kind not in (IdKind.ROW, fitting):
        choice = f"pass --id-kind {fitting} for {ids}, or --id-kind row for slot numbers"
        raise UsageError(f"the rows are slots that an id map assigns; {choice}", table=table.key)
    if table.row_space == "index" and kind == IdKind.HASHED:
        raise UsageError("the table has no id map: an id is its row; drop --id-kind", table=table.key)


class Selection:
    """Rows of a table's weight or of one optimizer slot. With no ids, all that there are."""

    def __init__(
        self, table: Table, ids: IdList | None = None, slot: str | None = None, kind: IdKind | None = None
    ) -> None:
        check_id_kind(table, kind)
        self.table = table
        self.name = "weight" if slot is None else slot
        self._array = table.weight if slot is None else _slot(table, slot)
        self._source = self._array.__embzarr_source__()
        self.dtype = self._source.dtype
        self.width = self._array.shape[1] if self._array.ndim == 2 else 1
        self._id_map = None if kind == IdKind.ROW else table.__embzarr_entry__().id_map()
        self.id_name = "id"
        if table.row_space == "slot" and kind != IdKind.RAW:
            self.id_name = "row" if kind == IdKind.ROW else "hashed_id"
        self.ids_given = ids is not None
        self.ids_from_map = bool(self._id_map) and ids is None
        self._parts: list[tuple[range | NDArray, range | NDArray]] = []
        """Pairs of ids and their rows."""
        if self._id_map is None:
            rows = [self._checked(part) for part in (ids.parts() if ids is not None else [IdRange(0, None)])]
            self._parts = [(part, part) for part in rows]
        elif ids is not None and ids.parts():
            raw = self._spelled_out(ids.parts())
            self._parts = [(raw, self._id_map.rows_of(raw))]

    @cached_property
    def count(self) -> int:
        if self._id_map and self.ids_from_map:
            return self._id_map.count()
        return sum(len(ids) for ids, _ in self._parts)

    def ids(self) -> Iterator[NDArray]:
        return (_as_array(ids) for ids, _ in self._pieces(BATCH_BYTES))

    def batches(self, max_bytes: int | None = None) -> Iterator[Batch]:
        return map_ahead(self._read, self._pieces(max_bytes or BATCH_BYTES))

    def readable(self, batch: Batch) -> NDArray:
        return dtypes.to_readable(batch.values, self.dtype)

    def _pieces(self, max_bytes: int) -> Iterator[tuple[range | NDArray, range | NDArray]]:
        height = max(1, max_bytes // (8 + self.width * self._array.dtype.itemsize))
        if self._id_map and self.ids_from_map:
            yield from self._id_map.in_row_order(height)
        for ids, rows in self._parts:
            for start in range(0, len(ids), height):
                yield ids[start : start + height], rows[start : start + height]

    def _read(self, piece: tuple[range | NDArray, range | NDArray]) -> Batch:
        ids, rows = piece
        whole = Box.whole(self._array.shape)
        if isinstance(rows, range):
            values = self._source.read(whole.with_rows(rows.start, rows.stop))
        else:
            values = self._source.take(rows, whole)
        stored = np.ascontiguousarray(values, dtypes.stored(self.dtype))
        return Batch(_as_array(ids), stored.reshape(len(ids), self.width))

    def _checked(self, part: IdRange | NDArray) -> range | NDArray:
        rows = len(self._array)
        if not isinstance(part, IdRange):
            if (outside := (part < 0) | (part >= rows)).any():
                check_row(int(part[outside.argmax()]), rows, self.table.key)
            return part
        span = range(part.start or 0, rows if part.stop is None else part.stop)
        if not 0 <= span.start <= span.stop <= rows:
            text = ":".join("" if end is None else str(end) for end in part)
            message = f"the range {text} is out of range: there are {rows} rows"
            raise OutOfRangeError(message, table=self.table.key)
        return span

    def _spelled_out(self, parts: list[IdRange | NDArray]) -> NDArray:
        arrays = []
        for part in parts:
            if not isinstance(part, IdRange):
                arrays.append(part)
            elif part.start is None or part.stop is None or part.stop - part.start > len(self._array):
                message = "a range of raw ids needs both its ends, and no more ids than the table has rows"
                raise UsageError(message, table=self.table.key)
            else:
                arrays.append(_as_array(range(part.start, part.stop)))
        return np.concatenate(arrays)


def _as_array(ids: range | NDArray) -> NDArray:
    return ids.start + np.arange(len(ids), dtype=np.int64) if isinstance(ids, range) else ids


def _slot(table: Table, name: str) -> Array:
    if not table.optimizer:
        raise UsageError(f"no slot {name!r}: no optimizer state was saved", table=table.key)
    slot = table.optimizer.state[name]
    if slot.shape[:1] != table.shape[:1] or slot.ndim > 2:
        message = f"slot {name!r} has the shape {slot.shape}, which is not one row per row of the table"
        raise UsageError(message, table=table.key)
    return slot
