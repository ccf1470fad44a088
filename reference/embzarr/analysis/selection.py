"""The rows that ids name, for `rows` and `export`. Every id is checked before a value is read."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, Rows
from embzarr.checkpoint import reader
from embzarr.checkpoint.batches import IdsAndRows, Selection
from embzarr.checkpoint.indexing import check_row
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry
from embzarr.messages import Note, unknown_name
from embzarr.rows.comparison import RowChanges, changes_by_id, changes_by_row
from embzarr.rows.given_ids import as_ids, joined
from embzarr.rows.id_files import IdFileReader, Ids, contents_of
from embzarr.rows.space import RowIds, RowNumbers, as_array
from embzarr.storage import Location

ID_COLUMNS = {"row": "row", "raw": "id", "hashed": "hashed_id"}
"""For each kind of id, the name of its column where rows have ids."""
_SHORT_RANGE = 1024


class WantedIds:
    """Gathers the ids that a user gives for a table, in order."""

    def __init__(self, entry: Entry, row_ids: RowIds | None, id_kind: str | None) -> None:
        _check_id_kind(entry, id_kind)
        self._entry = entry
        row_ids = self._row_ids = None if id_kind == "row" else row_ids
        self._wanted: Ids = []
        self.notes: list[Note] = []
        self.takes_strings = bool(row_ids and (row_ids.are_strings or not row_ids.has_kind))
        self.limit = 2**64 if row_ids else entry.shape[0]
        """No valid integer id reaches it."""

    def add(self, ids: Any) -> None:
        """A list, an array, or a slice of integers. Each value is one id, just as it is."""
        entry = self._entry
        known = self._row_ids or RowNumbers(entry.shape[0], entry.key)
        if isinstance(ids, slice) and ids.step in (None, 1) and not known.are_strings:
            if not all(isinstance(end, int | np.integer | None) for end in (ids.start, ids.stop)):
                raise UsageError(f"a slice of ids must be of integers, not {ids!r:.80}", table=entry.key)
            self._wanted.append(ids)
        else:
            self._wanted.append(known.checked(as_ids(ids, entry.key).reshape(-1)))

    def add_file(self, location: Location) -> None:
        path = os.fsdecode(location)
        self.add_contents(path, contents_of(path))

    def add_given(self, ids: Any, ids_file: Location | Sequence[Location]) -> None:
        """The arguments of `export` and `erase`."""
        if ids is not None:
            self.add(ids)
        for file in [ids_file] if isinstance(ids_file, str | os.PathLike) else ids_file:
            self.add_file(file)

    def add_contents(self, name: str, data: bytes) -> None:
        """The bytes of a file of ids, which messages call `name`."""
        strings = self._row_ids if self.takes_strings else None
        file = IdFileReader(name, self._entry.short_name, self.limit, strings)
        self._wanted += file.read(data)
        self.notes += file.notes

    def distinct(self) -> NDArray:
        if self._row_ids:
            ids = _spelled_out(self._wanted, self._entry)
        else:
            ids = joined(
                [as_array(_checked_rows(part, self._entry)) for part in self._wanted], self._entry.key
            )
        if not len(ids):
            raise UsageError("no ids were given", table=self._entry.key)
        return np.unique(ids)


class Selector(WantedIds):
    """Gathers the ids of the rows to read, and makes a `Selection` of them."""

    def __init__(self, path: Location, table: str, slot: str | None, id_kind: str | None) -> None:
        stored = self._stored = reader.open(path).tables[table].__embzarr_entry__()
        super().__init__(stored.entry, stored.row_ids() if id_kind != "row" else None, id_kind)
        self._source, self._slot, self._id_kind = _source(stored, slot), slot, id_kind

    def selection(self) -> Selection:
        """If nothing was added, all that the table has."""
        entry, row_ids, wanted = self._stored.entry, self._row_ids, self._wanted
        parts: list[IdsAndRows] | RowIds
        if not row_ids:
            checked = [_checked_rows(part, entry) for part in wanted or [slice(None)]]
            parts = [(rows, rows) for rows in _joined(checked)]
        elif not wanted:
            parts = row_ids
        else:
            raw_ids = _spelled_out(wanted, entry)
            parts = [(raw_ids, row_ids.rows_of(raw_ids))]
        name, id_name = "weight" if self._slot is None else self._slot, _id_name(entry, self._id_kind)
        is_whole = not wanted and not row_ids
        return Selection(
            self._stored, name, self._source, id_name, parts, _id_type(row_ids), is_whole, self.notes
        )


def select_changes(
    path: Location, table: str, since: Location, slot: str | None, id_kind: str | None
) -> tuple[Selection, NDArray]:
    """The rows that differ from those of an older checkpoint, and the ids that only that one has."""
    tables, older = reader.open(path).tables, reader.open(since)
    new = tables[table].__embzarr_entry__()
    entry = new.entry
    try:
        old = older.tables[entry.key if entry.key in older.tables else table].__embzarr_entry__()
        sources = _source(new, slot), _source(old, slot)
    except UsageError as error:
        error.message += f" (comparing with {older.path})"
        raise
    if id_kind is None and entry.row_space.has_ids:  # no ids are given, so there is nothing to mistake
        id_kind = "hashed" if entry.row_space.hashes_input else "raw"
    _check_id_kind(entry, id_kind)
    row_ids = None if id_kind == "row" else new.row_ids()
    if not row_ids and id_kind != "row" and old.row_ids():
        message = 'only the older table has ids; to pair rows by number, pass id_kind="row"'
        raise UsageError(message, table=entry.key)

    def changes(ours: ArraySource, theirs: ArraySource) -> RowChanges:
        if row_ids:
            return changes_by_id(ours, theirs, row_ids, old.row_ids())
        return changes_by_row(ours, theirs)

    rows, evicted = changes(*sources)
    columns = new.columns() if slot is None else {}  # they are written beside the weights
    if columns.keys() - old.entry.columns.keys():  # every row has a new value
        rows = np.arange(entry.shape[0])
        if row_ids:
            rows = rows[~np.ma.getmaskarray(row_ids.read(0, row_ids.rows))]
    else:
        for name, column in columns.items():
            rows = np.union1d(rows, changes(column, old.columns()[name]).rows)
    parts: list[IdsAndRows] = [(np.asarray(row_ids.take(rows)) if row_ids else rows, rows)]
    id_name, id_type = _id_name(entry, id_kind), _id_type(row_ids)
    return Selection(new, slot or "weight", sources[0], id_name, parts, id_type, False, []), evicted


def _id_type(ids: RowIds | None) -> np.dtype[Any]:
    return ids.dtype if ids else np.dtype(np.int64)


def _id_name(entry: Entry, kind: str | None) -> str:
    return ID_COLUMNS[kind] if entry.row_space.has_ids and kind else "id"


def _check_id_kind(entry: Entry, kind: str | None) -> None:
    """Small integers are valid both as raw ids and as rows, so which is meant is never guessed."""
    if kind not in (None, *ID_COLUMNS):
        raise UsageError(f"id_kind= must be one of {', '.join(map(repr, ID_COLUMNS))}, not {kind!r:.80}")
    if entry.row_space.hashes_input:
        fitting, ids = "hashed", "ids after the model's own hash function (the table has hashes_input)"
    else:
        fitting, ids = "raw", "the ids that the model is fed"
    if entry.row_space.has_slots and kind not in ("row", fitting):
        choice = f'pass id_kind="{fitting}" for {ids}, or id_kind="row" for slot numbers'
        raise UsageError(f"the rows are slots that an id map assigns; {choice}", table=entry.key)
    if entry.ids and kind not in ("row", fitting):
        choice = 'pass id_kind="raw" for those, or id_kind="row" for row numbers'
        raise UsageError(f"the table has ids of its own; {choice}", table=entry.key)
    if kind not in (None, "row", fitting):
        message = "the table has no id map: an id is its row; leave out id_kind="
        raise UsageError(message, table=entry.key)


def _source(stored: StoredEntry, name: str | None) -> ArraySource:
    """The slot of that name, or else the weights."""
    entry = stored.entry
    if name is None:
        return stored.values()
    if not entry.optimizer:
        raise UsageError(f"no slot {name!r}: no optimizer state was saved", table=entry.key)
    if name not in entry.optimizer.slots:
        raise unknown_name("slot", name, entry.optimizer.slots)
    shape = entry.optimizer.slots[name].shape
    if shape[:1] != entry.shape[:1] or len(shape) > 2:
        message = f"slot {name!r} has the shape {shape}, which is not one row per row of the table"
        raise UsageError(message, table=entry.key)
    return stored.slot(name)


def _checked_rows(part: NDArray | slice, entry: Entry) -> Rows:
    rows = entry.shape[0]
    if not isinstance(part, slice):
        if (outside := (part < 0) | (part >= rows)).any():
            check_row(int(part[outside.argmax()]), rows, entry.key)
        return part.astype(np.int64, copy=False)
    span = range(part.start or 0, rows if part.stop is None else part.stop)
    if not 0 <= span.start <= span.stop <= rows:
        text = ":".join("" if end is None else str(end) for end in (part.start, part.stop))
        raise OutOfRangeError(f"the range {text} is out of range: there are {rows} rows", table=entry.key)
    return span


def _joined(parts: list[Rows]) -> Iterator[Rows]:
    """Short ranges are fetched together with the single rows around them."""
    for is_long, run in groupby(parts, lambda part: isinstance(part, range) and len(part) > _SHORT_RANGE):
        alike = list(run)
        yield from alike if is_long else [np.concatenate(list(map(as_array, alike)))]


def _spelled_out(ids: Ids, entry: Entry) -> NDArray:
    arrays = []
    for part in ids:
        if not isinstance(part, slice):
            arrays.append(part)
        elif part.start is None or part.stop is None or part.stop - part.start > entry.shape[0]:
            message = "a range of raw ids needs both its ends, and no more ids than the table has rows"
            raise UsageError(message, table=entry.key)
        else:
            arrays.append(as_ids(range(part.start, part.stop), entry.key))
    return joined(arrays, entry.key)
