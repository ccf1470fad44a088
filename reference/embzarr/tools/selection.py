"""`select`: the rows that ids name, for `rows` and `export`. Every id is checked before a value is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.checkpoint import reader
from embzarr.checkpoint.id_map import StoredIdMap
from embzarr.checkpoint.indexing import check_row
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry
from embzarr.messages import Note, unknown_name
from embzarr.parallel import map_ahead
from embzarr.storage import Location
from embzarr.tools.ids import Ids, read_ids

BATCH_BYTES = 2 * 2**20
ID_COLUMNS = {"row": "row", "raw": "id", "hashed": "hashed_id"}
"""For each kind of id, the name of its column where the rows are slots."""

_Part = tuple[range | NDArray, range | NDArray]
"""Ids and their rows."""


class Batch(NamedTuple):
    ids: NDArray
    values: NDArray
    """One row per id, in the stored type."""


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows of a table's weight or of one optimizer slot, read a batch at a time."""

    table: StoredEntry
    name: str
    """The slot's name, or "weight"."""
    source: ArraySource
    id_name: str
    parts: list[_Part] | StoredIdMap
    """An id map stands for every id in it."""
    is_whole: bool
    """Whether it is every row in order, and so needs no ids beside it."""
    notes: list[Note]

    @property
    def width(self) -> int:
        return self.source.shape[1] if len(self.source.shape) == 2 else 1

    @cached_property
    def count(self) -> int:
        if isinstance(self.parts, StoredIdMap):
            return self.parts.count()
        return sum(len(ids) for ids, _ in self.parts)

    def ids(self) -> Iterator[NDArray]:
        return (_as_array(ids) for ids, _ in self._cut(BATCH_BYTES))

    def batches(self, max_bytes: int | None = None) -> Iterator[Batch]:
        return map_ahead(self._read, self._cut(max_bytes or BATCH_BYTES))

    def readable(self, batch: Batch) -> NDArray:
        return dtypes.to_readable(batch.values, self.source.dtype)

    def _cut(self, max_bytes: int) -> Iterator[_Part]:
        height = max(1, max_bytes // (8 + self.width * dtypes.readable(self.source.dtype).itemsize))
        if isinstance(self.parts, StoredIdMap):
            yield from self.parts.in_row_order(height)
            return
        for ids, rows in self.parts:
            for start in range(0, len(ids), height):
                yield ids[start : start + height], rows[start : start + height]

    def _read(self, part: _Part) -> Batch:
        ids, rows = part
        if isinstance(rows, range):
            values = self.source.read(self.source.whole.with_rows(rows.start, rows.stop))
        else:
            values = self.source.take(rows)
        stored = np.ascontiguousarray(values, dtypes.stored(self.source.dtype))
        return Batch(_as_array(ids), stored.reshape(len(ids), self.width))


def select(
    path: Location,
    table: str,
    ids: Sequence[str] = (),
    *,
    ids_file: Sequence[str] = (),
    slot: str | None = None,
    id_kind: str | None = None,
) -> Selection:
    """`ids` are written as on the command line. With no ids and no files, all that the table has."""
    stored = reader.open(path).tables[table].__embzarr_entry__()
    entry = stored.entry
    _check_id_kind(entry, id_kind)  # before standard input is waited for
    source = stored.values() if slot is None else _slot(stored, slot)
    id_map = None if id_kind == "row" else stored.id_map()
    wanted, notes = read_ids(ids, ids_file, limit=2**63 if id_map else entry.shape[0])
    parts: list[_Part] | StoredIdMap
    if not id_map:
        checked = [_checked_rows(part, entry) for part in wanted or [slice(None)]]
        parts = [(rows, rows) for rows in checked]
    elif wanted:
        raw_ids = _spelled_out(wanted, entry)
        parts = [(raw_ids, id_map.rows_of(raw_ids))]
    else:
        parts = id_map
    name = "weight" if slot is None else slot
    id_name = ID_COLUMNS[id_kind] if entry.id_map and id_kind else "id"
    return Selection(stored, name, source, id_name, parts, is_whole=not wanted and not id_map, notes=notes)


def _check_id_kind(entry: Entry, kind: str | None) -> None:
    """Small integers are valid both as raw ids and as slots, so which is meant is never guessed."""
    if entry.id_map and entry.id_map.hashes_input:
        fitting, ids = "hashed", "ids after the model's own hash function (the table has hashes_input)"
    else:
        fitting, ids = "raw", "the ids that the model is fed"
    if entry.id_map and kind not in ("row", fitting):
        choice = f"pass --id-kind {fitting} for {ids}, or --id-kind row for slot numbers"
        raise UsageError(f"the rows are slots that an id map assigns; {choice}", table=entry.key)
    if kind not in (None, "row", fitting):
        raise UsageError("the table has no id map: an id is its row; drop --id-kind", table=entry.key)


def _slot(stored: StoredEntry, name: str) -> ArraySource:
    entry = stored.entry
    if not entry.optimizer:
        raise UsageError(f"no slot {name!r}: no optimizer state was saved", table=entry.key)
    if name not in entry.optimizer.slots:
        raise unknown_name("slot", name, entry.optimizer.slots)
    shape = entry.optimizer.slots[name].shape
    if shape[:1] != entry.shape[:1] or len(shape) > 2:
        message = f"slot {name!r} has the shape {shape}, which is not one row per row of the table"
        raise UsageError(message, table=entry.key)
    return stored.slot(name)


def _checked_rows(part: NDArray | slice, entry: Entry) -> range | NDArray:
    rows = entry.shape[0]
    if not isinstance(part, slice):
        if (outside := (part < 0) | (part >= rows)).any():
            check_row(int(part[outside.argmax()]), rows, entry.key)
        return part
    span = range(part.start or 0, rows if part.stop is None else part.stop)
    if not 0 <= span.start <= span.stop <= rows:
        text = ":".join("" if end is None else str(end) for end in (part.start, part.stop))
        raise OutOfRangeError(f"the range {text} is out of range: there are {rows} rows", table=entry.key)
    return span


def _spelled_out(ids: Ids, entry: Entry) -> NDArray:
    arrays = []
    for part in ids:
        if not isinstance(part, slice):
            arrays.append(part)
        elif part.start is None or part.stop is None or part.stop - part.start > entry.shape[0]:
            message = "a range of raw ids needs both its ends, and no more ids than the table has rows"
            raise UsageError(message, table=entry.key)
        else:
            arrays.append(_as_array(range(part.start, part.stop)))
    return np.concatenate(arrays)


def _as_array(ids: range | NDArray) -> NDArray:
    return ids.start + np.arange(len(ids), dtype=np.int64) if isinstance(ids, range) else ids
