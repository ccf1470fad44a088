"""`erase`: a rewrite that takes some ids, and all that belongs to them, out of every checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embzarr.analysis.selection import WantedIds
from embzarr.array.spool import Spool
from embzarr.checkpoint.pairing import catalog_of
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import STATE, STATE_PREFIX, TABLES, Entry
from embzarr.format.names import is_copy_of_key
from embzarr.format.optimizer import is_by_row
from embzarr.format.ranges import RowRanges
from embzarr.format.row_space import IdMap, IdsRecord
from embzarr.format.state import OPTIMIZERS, PER_RANK, REPLICAS, RNG, SCHEDULERS, SHARDS, arrays_in
from embzarr.messages import Note, listed
from embzarr.parallel import Progress
from embzarr.rewriting.engine import Change, Contents, Rewrite, entries_of
from embzarr.rewriting.job_state import drop_members, edit_records
from embzarr.rewriting.runs import RewriteReport, Source, apply
from embzarr.rows.id_index import BuiltIds
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import NO_ROW, RowIds, RowNumbers
from embzarr.rows.vacating import without_items, without_rows
from embzarr.storage import Location, open_store
from embzarr.workers import Workers

_HOLD_NO_IDS = (RNG, SCHEDULERS, SHARDS, REPLICAS, OPTIMIZERS)
"""Parts of the job's state that hold nothing of an id, or that are dealt with one by one."""
_NOT_JUDGED = "not judged, and copied as it is: "


@dataclass(frozen=True, repr=False)
class EraseReport(RewriteReport):
    unjudged: list[str]
    """The keys and names of what was copied as it is, although it may hold something of the ids."""
    absent: list[int | str]
    """The ids that no checkpoint had."""


def erase(
    source: Location,
    destination: Location,
    table: str,
    ids: Any = None,
    *,
    ids_file: Location | Sequence[Location] = (),
    id_kind: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> EraseReport:
    """Copy a checkpoint or a run without some ids of a table.

    Their rows lose their ids, and get zeros for values and optimizer state, in the table and in all that
    follows it. `ids` and `ids_file` are as for `export`, but ids are raw unless `id_kind` says otherwise.
    """
    add_ids = partial(WantedIds.add_given, ids=ids, ids_file=ids_file)
    return erase_wanted(source, destination, table, add_ids, id_kind, Workers(executor, progress))


def erase_wanted(
    source: Location,
    destination: Location,
    table: str,
    add_ids: Callable[[WantedIds], None],
    id_kind: str | None,
    workers: Workers,
) -> EraseReport:
    rewrite = _Erase(workers, table, add_ids, id_kind, open_store(destination).scratch_folder)
    report = apply(rewrite, Source.at(source), destination)
    unjudged = [note.key for note in report.notes if note.text.startswith(_NOT_JUDGED)]
    return EraseReport(**vars(report), unjudged=list(dict.fromkeys(unjudged)), absent=rewrite.absent)


class _InAny(RowIds):
    """A table's ids in all the checkpoints together, for reading a file of ids."""

    def __init__(self, versions: Sequence[RowIds]) -> None:
        self._versions = [each for each in versions if each.has_kind] or versions
        first = self._versions[0]
        self.key, self.rows, self.dtype, self.has_kind = first.key, first.rows, first.dtype, first.has_kind

    def read(self, start: int, stop: int) -> NDArray:
        return self._versions[0].read(start, stop)

    def take(self, rows: NDArray) -> NDArray:
        return self._versions[0].take(rows)

    def _find(self, ids: NDArray) -> NDArray:
        return np.asarray(np.max([each.rows_of(ids, NO_ROW) for each in self._versions], axis=0))


class _Found(NamedTuple):
    """In one checkpoint."""

    rows: NDArray
    items: NDArray
    """Of an id map."""
    ids: NDArray


class _Erase(Rewrite):
    def __init__(
        self,
        workers: Workers,
        table: str,
        add_ids: Callable[[WantedIds], None],
        id_kind: str | None,
        folder: str,
    ) -> None:
        super().__init__(workers)
        self._name, self._add_ids, self._id_kind = table, add_ids, id_kind
        self._built: dict[tuple[IdsRecord, bytes], BuiltIds] = {}
        self._folder = folder
        self.absent: list[int | str] = []

    def prepare(self, trees: Sequence[Tree]) -> None:
        listings = {each.key: each for tree in reversed(trees) for each in tree.index(TABLES)}
        self._key = catalog_of("table", listings.values(), str)[self._name]
        versions = [self._leader(tree) for tree in trees]
        tables = sorted(filter(None, versions), key=lambda each: not each.entry.row_space.has_ids)
        entry = tables[0].entry
        kind = self._id_kind or ("raw" if entry.row_space.has_ids else "row")
        self._is_by_row, self._key = kind == "row" or not entry.row_space.has_ids, entry.key
        all_ids = [ids for each in tables if (ids := each.row_ids())]
        tallest = max(
            (each.entry for each in tables), key=lambda each: (each.row_space.has_ids, each.shape[0])
        )
        wanted = WantedIds(tallest, _InAny(all_ids) if all_ids else None, kind)
        self._add_ids(wanted)
        self._ids = wanted.distinct()
        self.notes += wanted.notes
        count = "1 id" if len(self._ids) == 1 else f"{len(self._ids):,} ids"
        self.operation = f"erase {count} from {self._key!r}"
        self.options = repr(self._ids.tolist()), self._is_by_row

        found = [self._find(each) for each in tables]
        self._once_held = np.unique(np.concatenate([each.rows for each in found]))
        seen = {raw_id for each in found for raw_id in each.ids.tolist()}
        self.absent = [each for each in self._ids.tolist() if each not in seen]
        if not seen and not entry.row_space.has_slots:  # a map's history may hold ids that it never admitted
            raise UsageError(f"no checkpoint has any of the ids {listed(self.absent)}", table=self._key)
        if self.absent:
            self.notes.append(Note(self._key, f"no checkpoint has a row for {listed(self.absent)}"))

    def _leader(self, tree: Tree) -> StoredEntry | None:
        """Tables that share a vocabulary lose an id together, whichever of them is named."""
        if not (listing := tree.by_key.get((TABLES, self._key))):
            return None
        stored = tree.entry(listing)
        return tree.entry(tree.by_key[TABLES, stored.entry.follows]) if stored.entry.follows else stored

    def _find(self, table: StoredEntry) -> _Found:
        ids, id_map, none = table.row_ids(), table.id_map(), np.empty(0, np.int64)
        if id_map:
            blocks = [
                (b, np.isin(b.rows if self._is_by_row else b.raw_ids, self._as_int64))
                for b in id_map.in_item_order()
            ]
            raw_ids, items, rows = (
                np.concatenate([none, *(b[i][hit] for b, hit in blocks)]) for i in range(3)
            )
            if not self._is_by_row:
                return _Found(rows, items, raw_ids.view(self._ids.dtype))
            inside = self._ids[self._ids < id_map.rows]
            return _Found(inside, items, inside)
        if not ids and not self._is_by_row:
            self.notes.append(
                Note(f"{self._key} in {table.tree.store.location}", _NOT_JUDGED + "it has no ids")
            )
            return _Found(none, none, none)
        known = ids if ids and not self._is_by_row else RowNumbers(table.entry.shape[0], self._key)
        rows = known.rows_of(self._ids, NO_ROW)
        return _Found(rows[rows != NO_ROW], none, self._ids[rows != NO_ROW])

    @property
    def _as_int64(self) -> NDArray:
        return self._ids.view(np.int64)

    def contents(self, tree: Tree) -> Contents:
        contents = Contents.of(tree)
        if not (table := self._leader(tree)):
            self._note_state(contents, set())
            return contents
        found, height = self._find(table), table.entry.shape[0]
        # A row that is spare here may hold the vector of an id that had it earlier, or that gets it later.
        ids, others = table.row_ids(), self._once_held[self._once_held < height]
        spare = others[np.ma.getmaskarray(ids.take(others))] if ids else others[:0]
        rows = RowRanges.of_rows(np.append(found.rows, spare))
        candidates = [each for each in contents.listings if each.shape[:1] == (height,)]
        entries = {each.entry.key: each.entry for each in entries_of(tree, candidates)}
        erased = _belonging_to(table.entry, entries, contents)
        zeroed = dict.fromkeys(erased, rows) | self._replicas(contents, entries, erased, rows)
        contents.change = partial(self._change, table, found, zeroed)
        if table.id_map() and not self._is_by_row:
            edit_records(contents, tree, SHARDS, partial(_forget, table.entry.key, self._as_int64))
        self._note_entries(tree, table.entry, entries, erased)
        self._note_state(contents, erased)
        return contents

    def _change(
        self, table: StoredEntry, found: _Found, zeroed: Mapping[str, RowRanges], stored: StoredEntry
    ) -> Change:
        entry = stored.entry
        if not (rows := zeroed.get(entry.key)):
            return Change(entry)
        change = Change(entry, zeroed=dict.fromkeys(entry.row_arrays, rows))
        if isinstance(entry.row_space, IdMap) and len(found.items):
            return change._replace(new=without_items(entry.row_space, stored.id_arrays(), found.items)[0])
        if not entry.ids or not len(found.rows):
            return change
        ids = table.ids()
        assert ids
        built = self._ids_without(ids, found.rows)
        return change._replace(entry=replace(entry, row_space=built.record), new=built.sources)

    def _ids_without(self, ids: StoredIds, rows: NDArray) -> BuiltIds:
        """The last two results are kept, as a delta and its base are asked for in turn."""
        name = ids.record, rows.tobytes()
        built = self._built.pop(name, None)
        self._built = dict(list(self._built.items())[-1:])
        self._built[name] = built or without_rows(ids, RowRanges.of_rows(rows), Spool(self._folder))
        return self._built[name]

    def _replicas(
        self, contents: Contents, entries: Mapping[str, Entry], erased: set[str], rows: RowRanges
    ) -> dict[str, RowRanges]:
        """The other replicas of an array lie one below the other."""
        found = {}
        for key, arrays in contents.state.values.get(REPLICAS, {}).items():
            if key not in erased:
                continue
            if any(map(entries[key].row_space.owns, arrays)):
                drop_members(contents, REPLICAS, [key])
                self.notes.append(
                    Note(key, "its replicas had other id maps, and now all have the first one's")
                )
            for path, saved in arrays.items():
                if path in entries[key].row_arrays:
                    starts = entries[key].shape[0] * np.arange(saved["replicas"] - 1)
                    found[saved["others"].body["key"]] = RowRanges(starts[:, None, None] + rows.pairs)
        return found

    def _note_entries(self, tree: Tree, table: Entry, entries: Mapping[str, Entry], erased: set[str]) -> None:
        for key, entry in entries.items():
            if key not in erased and entry.section != STATE:
                self._unjudged(key, f"it has as many rows as {table.key!r}, but does not follow it")
            if key in erased and entry.optimizer:
                for name, slot in entry.optimizer.slots.items():
                    if not is_by_row(slot.shape, entry.shape):
                        self._unjudged(f"{key}: {name}", "this optimizer state mixes all the rows")
        if self._is_by_row:
            return
        for other in entries_of(tree, [each for each in tree.index(TABLES) if each.key not in entries]):
            ids = other.ids()
            if not ids or ids.are_strings != (self._ids.dtype == object):
                continue
            if (ids.rows_of(self._ids, NO_ROW) != NO_ROW).any():
                why = f"it has some of the same ids, but does not follow {table.key!r}"
                self._unjudged(other.entry.key, why)

    def _note_state(self, contents: Contents, erased: set[str]) -> None:
        state, why = contents.state, "only its owner knows what it holds"
        for name in state.names:
            if name not in _HOLD_NO_IDS:
                has_copies = erased.intersection(state.keys_of(name))
                self._unjudged(name, f"but for its copies of the table, {why}" if has_copies else why)
        for name, part in state.values.get(OPTIMIZERS, {}).items():
            keys = {key for each in part.values() for key in each} if name == PER_RANK else set(part["keys"])
            if keys & erased and (
                name == PER_RANK or any(a.body.get("key") not in erased for a in arrays_in(part))
            ):
                self._unjudged(f"{OPTIMIZERS}: {name}", "this optimizer state is not kept row by row")
        for name, value in {"metadata": contents.run.metadata, **contents.run.extra_state}.items():
            if value:
                self._unjudged(name, why)

    def _unjudged(self, name: str, why: str) -> None:
        self.notes.append(Note(name, _NOT_JUDGED + why))


def _belonging_to(table: Entry, entries: Mapping[str, Entry], contents: Contents) -> set[str]:
    """The keys of the table, of what follows it, and of the job's copies and optimizer state of those."""
    own = [each for each in entries.values() if table.key in (each.key, each.follows)]
    copies = {
        key
        for key, entry in entries.items()
        for each in own
        if entry.section == STATE
        and entry.shape == each.shape
        and any(
            is_copy_of_key(key.removeprefix(STATE_PREFIX).replace("/", "."), n)
            for n in (each.key, *each.aliases)
        )
    }
    parts = contents.state.values.get(OPTIMIZERS, {})
    of_optimizers = {
        key
        for each in own
        for array in arrays_in(parts.get(f"parameter:{each.key}"))
        if (key := array.body.get("key")) in entries and is_by_row(entries[key].shape, each.shape)
    }
    return {each.key for each in own} | copies | of_optimizers


def _forget(key: str, ids: NDArray, shards: Any) -> bool:
    """Take the ids out of those that a rank has seen since its last eviction round."""
    history = shards.get(key, {}).get("history")
    if not history:
        return False
    kept = ~np.isin(history["ids"].values, ids)
    if kept.all():
        return False
    for held in (history["ids"], *history["metadata"].values()):
        held.values = held.values[kept]
    return True
