"""Cut a snapshot down to what differs from a base. It is then written as any other snapshot is."""

import itertools
import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from embzarr.array.reader import ArrayReader
from embzarr.checkpoint.bases import open_as_base
from embzarr.checkpoint.tree import FILES_OF_AN_ENTRY, StoredEntry, Tree
from embzarr.format import dtypes
from embzarr.format.delta import PATCH_ROWS, Base, Delta
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS, TABLES, Entry
from embzarr.format.geometry import Box
from embzarr.format.run import NotFinite
from embzarr.rows.splicing import Runs
from embzarr.storage.base import Store
from embzarr.torch.live.entry import LiveEntry, Shards
from embzarr.torch.live.shards import LocalShard, PickedRows
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.saving import finite
from embzarr.torch.saving.base_memory import keep, recall
from embzarr.torch.saving.fingerprints import Span, Unit, patchable, units_of
from embzarr.torch.saving.plan import GlobalPlan, LocalPlan, merge_plans
from embzarr.torch.saving.snapshot import Snapshot
from embzarr.torch.saving.splices import (
    ShardName,
    SplicePlaces,
    Splicer,
    SpliceSize,
    placed_splices,
    splices_of,
)

_ROW_NUMBER_BYTES = 8
_SMALL_ENTRY_BYTES, _MANY_SMALL_ENTRIES = 2**18, 16
"""Where requests are dear, a patch of each of many small entries would cost more than their bytes do."""


class Changes(NamedTuple):
    """How a snapshot differs from a base, as one rank knows it."""

    base: Base
    tree: Tree
    readers: list[ArrayReader]
    """This rank's share of the base's arrays that the delta needs."""
    plan: GlobalPlan
    """Of the snapshot as a full save would write it."""
    deltas: dict[str, Delta]
    """By key. Other entries are copied in full."""
    rows: dict[tuple[str, Span], tuple[int, NDArray]]
    """For each of this rank's runs of rows: its first place in the patch, and its changed rows."""
    splices: dict[str, Shards]
    """By key, this rank's parts of the runs and literals."""
    not_finite: NotFinite | None
    """The base's."""

    @property
    def bytes(self) -> int:
        return sum(replace(each, delta=self.deltas.get(each.key)).decoded_bytes for each in self.plan.entries)

    def check_base(self) -> None:
        """The base may have been deleted or replaced since the delta was begun."""
        if self.readers:
            Tree(self.tree.store, is_base=True).check_is(self.base)
        self.tree.check_sizes(self.readers)


class OpenBase(NamedTuple):
    tree: Tree
    plan: GlobalPlan
    not_finite: NotFinite | None


def open_base(base: Store, is_manager: bool, everyone: list[LocalPlan]) -> OpenBase:
    """On rank 0."""
    plan, tree = merge_plans(everyone), open_as_base(base, is_manager)
    record = tree.run()
    _ = tree.by_key  # read once, and sent to all
    return OpenBase(tree, plan, record.not_finite)


class Comparison:
    """One rank's part in finding how a snapshot differs from a base."""

    def __init__(self, collective: Collective, snapshot: Snapshot, base: OpenBase) -> None:
        self._collective, self._snapshot, self._base = collective, snapshot, base
        base.tree.store.await_commit()
        self.share = _fetch(base.tree, base.plan.entries[collective.rank :: collective.size])
        """The base's entries whose manifests this rank has read."""
        self._stored: dict[str, StoredEntry] = {}
        self._changed_rows: dict[tuple[str, Span], NDArray] = {}
        self._splices: dict[ShardName, Runs] = {}

    def compare(self, shares: Sequence[bytes]) -> "_Report":
        tree, plan, module = self._base.tree, self._base.plan, self._snapshot.module
        self._stored = stored = {each.entry.key: each for data in shares for each in pickle.loads(data)}
        indexes = {entry.key: index for index, entry in enumerate(plan.entries)}
        # A rank that holds none of a table may not know of its optimizer or its ids.
        ours = [replace(each, entry=plan.entries[indexes[each.entry.key]]) for each in self._snapshot.entries]
        ours = [each for each in ours if each.entry.key in stored]
        units = [unit for each in ours for unit in units_of(each)]
        memory = recall(self._collective, module, tree, stored)
        differs = memory.compare(units, stored, tree.store)
        self._changed_rows = {(unit.key, unit.rows): differs[unit.name] for unit in units if unit.by_row}
        report = _report(units, differs, {key for key in stored if _shares_rows(plan, indexes[key])})
        for each in ours:
            self._splices |= splices_of(each, stored[each.entry.key], report.changed, memory.ids)
        keep(module, tree.store, memory)
        report.unsure.update(unit.key for unit in units if not memory.units[unit.name].weights_differed)
        return report._replace(splices={name: SpliceSize.of(runs) for name, runs in self._splices.items()})

    def decide(self, reports: list["_Report"]) -> list[tuple[dict[str, Delta], "_Placed", SplicePlaces]]:
        """On rank 0."""
        return _decide(self._base.plan, self._stored, reports, self._base.tree.store.is_networked)

    def changes(
        self, path: str, deltas: dict[str, Delta], placed: "_Placed", places: SplicePlaces
    ) -> Changes:
        """`path` leads from the delta to the base."""
        tree, plan, not_finite = self._base
        rows = {}
        for (key, span), (first, united) in placed.items():
            if united is None:
                changed = self._changed_rows[key, span]
            else:
                changed = np.unpackbits(united, count=span[1] - span[0])
            rows[key, span] = first, span[0] + np.flatnonzero(changed)
        needed = ((each, deltas[each.entry.key]) for each in self.share if each.entry.key in deltas)
        readers = [each.reader(array) for each, delta in needed for array in delta.of_base]
        named = Base(path, tree.root.save_id, tree.root_sha256)
        splices = placed_splices(self._splices, places, deltas)
        return Changes(named, tree, readers, plan, deltas, rows, splices, not_finite)


def _fetch(tree: Tree, entries: Sequence[Entry]) -> list[StoredEntry]:
    """The base's entries that these can take arrays from, with the sizes of their files checked."""
    listings = [tree.by_key.get((entry.section, entry.key)) for entry in entries]
    pairs = [
        (entry, each)
        for entry, each in zip(entries, listings, strict=True)
        if each and not each.unknown_features
    ]
    tree = tree.listed(FILES_OF_AN_ENTRY * len(pairs))
    found = tree.entries([listing for _, listing in pairs], tree.store.threads_for_small_io)
    alike = [each for (entry, _), each in zip(pairs, found, strict=True) if _is_alike(entry, each.own)]
    tree.check_sizes(tree.open_all(alike))
    return [each.without_shards() for each in alike]


def _is_alike(entry: Entry, base: Entry) -> bool:
    """Whether the base's arrays can be of use."""
    if entry.shape != base.shape:
        has_grown = bool(entry.shape and base.shape) and 0 < base.shape[0] < entry.shape[0]
        rows = patchable(entry) if has_grown else []
        if not rows or not set(rows) <= set(base.row_arrays):
            return False
    return not base.delta and _layout(entry) == _layout(base)


def _layout(entry: Entry) -> object:
    arrays = {
        path: (spec.shape[1:] if path in entry.row_arrays else spec.shape, spec.dtype)
        for path, spec in entry.arrays.items()
        if not path.startswith(("ids/", COLUMNS))
    }
    record = entry.optimizer
    optimizer = None
    if record:
        optimizer = record.kind, {name: (s.column_bounds, s.folder) for name, s in record.slots.items()}
    return arrays, len(entry.shape), optimizer, entry.row_space.layout


def _shares_rows(plan: GlobalPlan, index: int) -> bool:
    """Whether any row lies on several ranks, or in runs that are cut differently."""
    entry = plan.entries[index]
    paths = patchable(entry)
    numbers = [
        number for number, path in zip(plan.numbers(index), entry.arrays, strict=True) if path in paths
    ]
    if not numbers or index in plan.first_replica_only:
        return True
    tables = [plan.arrays[number].shards for number in numbers]
    runs = np.concatenate([np.stack([t.offsets[:, 0], t.sizes[:, 0], t.ranks], axis=1) for t in tables])
    return int(np.unique(runs, axis=0)[:, 1].sum()) != entry.shape[0]


class _Report(NamedTuple):
    """What one rank has found."""

    runs: dict[tuple[str, Span], int | NDArray]
    """How many rows of a run have changed; or which, as bits, where other ranks hold parts of those rows."""
    changed: set[tuple[str, str]]
    """The other arrays that differ, by key and path."""
    splices: dict[ShardName, SpliceSize]
    unsure: set[str]
    """The keys with a changed row whose weights may be the same."""


_Placed = dict[tuple[str, Span], tuple[int, NDArray | None]]
"""For each run of rows: its first place in the patch; and if ranks share it, its changed rows as bits."""


def _report(units: Sequence[Unit], differs: Mapping[tuple[Any, ...], NDArray], shared: set[str]) -> _Report:
    report = _Report({}, set(), {}, set())
    for unit in units:
        mask = differs[unit.name]
        if unit.by_row and unit.key in shared:
            report.runs[unit.key, unit.rows] = np.packbits(mask)
        elif unit.by_row:
            report.runs[unit.key, unit.rows] = int(np.count_nonzero(mask))
        elif mask.any():
            report.changed.add((unit.key, unit.parts[0].path))
    return report


def _decide(
    plan: GlobalPlan, stored: Mapping[str, StoredEntry], reports: list[_Report], is_networked: bool
) -> list[tuple[dict[str, Delta], _Placed, SplicePlaces]]:
    """For each rank: what becomes of every entry, and where its own rows and runs go."""
    changed = set().union(*(report.changed for report in reports))
    runs: dict[str, list[tuple[Span, int, int | NDArray]]] = {}
    for rank, report in enumerate(reports):
        for (key, span), found in report.runs.items():
            runs.setdefault(key, []).append((span, rank, found))
    unsure = {key for report in reports for key in report.unsure}
    unsure.update(plan.entries[index].key for index in plan.first_replica_only)
    small = {
        each.key for each in plan.entries if each.key in runs and each.decoded_bytes <= _SMALL_ENTRY_BYTES
    }
    whole = small if is_networked and len(small) >= _MANY_SMALL_ENTRIES else set()
    deltas: dict[str, Delta] = {}
    splicer = Splicer([report.splices for report in reports])
    placed: list[_Placed] = [{} for _ in reports]
    for entry in plan.entries:
        if entry.key not in stored:
            continue
        held = sorted(runs.get(entry.key, []), key=lambda run: run[:2])
        count, places = _unite(entry.height, held)
        differing = {path for path in entry.arrays if (entry.key, path) in changed}
        delta = _delta_for(entry, stored[entry.key].entry, count, differing)
        if entry.key in whole:
            delta = Delta(delta.inherited)
        is_sure = (
            bool(delta.patched) and entry.section == TABLES and not entry.bits and entry.key not in unsure
        )
        delta = splicer.added_to(delta._replace(weights_differ=is_sure), entry)
        if delta.arrays:
            deltas[entry.key] = delta
        if delta.patched:
            for (span, rank, _), place in zip(held, places, strict=True):
                placed[rank][entry.key, span] = place
    return [(deltas, *each) for each in zip(placed, splicer.places, strict=True)]


def _unite(
    height: int, runs: Sequence[tuple[Span, int, int | NDArray]]
) -> tuple[int, list[tuple[int, NDArray | None]]]:
    """How many rows have changed on any rank; and for each run, how many lie above it, and which in it."""
    counts = [found for _, _, found in runs if isinstance(found, int)]
    if len(counts) == len(runs):
        *firsts, total = itertools.accumulate(counts, initial=0)
        return total, [(first, None) for first in firsts]
    mask = np.zeros(height, bool)
    for (start, stop), _, bits in runs:
        mask[start:stop] |= np.unpackbits(np.asarray(bits), count=stop - start).view(bool)
    rows = np.flatnonzero(mask)
    places = {
        span: (int(rows.searchsorted(span[0])), np.packbits(mask[slice(*span)]))
        for span in {run[0] for run in runs}
    }
    return len(rows), [places[span] for span, _, _ in runs]


def _delta_for(entry: Entry, base: Entry, rows: int, changed: set[str]) -> Delta:
    per_row = patchable(entry)
    specs = [entry.arrays[path] for path in per_row]
    row_bytes = sum(math.prod(spec.shape[1:]) * dtypes.stored(spec.dtype).itemsize for spec in specs)
    if rows:
        changed = changed.union(per_row)
    if entry.ids != base.ids:
        changed = changed.union(path for path in entry.arrays if path.startswith("ids/"))
    inherited = tuple(path for path in entry.arrays if path not in changed)
    if rows and rows * (row_bytes + _ROW_NUMBER_BYTES) < entry.shape[0] * row_bytes:
        return Delta(inherited, tuple(per_row), rows, None if base.shape == entry.shape else base.shape[0])
    return Delta(inherited)


def cut_down(snapshot: Snapshot, changes: Changes) -> Snapshot:
    """With patches in place of whole arrays. Their rows are picked from the model only as they are read."""
    merged = {
        entry.key: replace(entry, delta=changes.deltas.get(entry.key)) for entry in changes.plan.entries
    }
    entries = [_with_patches(live, merged[live.entry.key], changes) for live in snapshot.entries]
    not_finite = finite.beyond_patches(snapshot.entries, changes.not_finite)
    snapshot.watch.lap("compare")
    return snapshot._replace(
        entries=entries, record=replace(snapshot.record, base=changes.base, not_finite=not_finite)
    )


def _with_patches(live: LiveEntry, entry: Entry, changes: Changes) -> LiveEntry:
    arrays, unsynced = live.arrays | changes.splices.get(entry.key, {}), live.unsynced
    patches = {path: entry.delta.patch_path(path) for path in entry.delta.patched} if entry.delta else {}
    for path, patch in patches.items():
        arrays[patch] = []
        for shard in live.arrays.get(path, ()):
            if not shard.box.volume:
                continue
            first, rows = changes.rows[entry.key, shard.box.rows]
            if not len(rows):
                continue
            box = shard.box.with_rows(first, first + len(rows))
            arrays[patch].append(PickedRows(box, shard.tensor, origin=shard, rows=rows))
            if path == entry.value_path and not any(box.offsets[1:]):
                numbers = LocalShard(Box((first,), (len(rows),)), torch.from_numpy(rows), is_copy=True)
                arrays.setdefault(PATCH_ROWS, []).append(numbers)
        if path in live.unsynced:
            unsynced += (patch,)
    arrays = {path: shards for path, shards in arrays.items() if path in entry.arrays}
    return replace(live, entry=entry, arrays=arrays, unsynced=unsynced)
