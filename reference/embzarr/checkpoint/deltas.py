"""Cut an entry down to what differs from a base: for a writer, and so that a rewritten delta stays one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from embzarr.array.patched import NOT_PATCHED
from embzarr.array.source import ArraySource, ChosenRows, InMemory, Zeroed
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import InvalidCheckpointError
from embzarr.format.delta import PATCH_ROWS, Delta, Splice
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.ranges import RowRanges
from embzarr.format.row_space import IdMap
from embzarr.rows.comparison import changes_by_row, have_one_origin, suspect_rows
from embzarr.rows.id_index import IndexedIds
from embzarr.rows.splicing import Runs, pays, splice_ids, splice_items


class Version(NamedTuple):
    """An entry as a full checkpoint would have it."""

    entry: Entry
    sources: Mapping[str, ArraySource]
    zeroed: Mapping[str, RowRanges] = {}
    """For each array that a rewrite has left as it was but for zeros in some rows, those rows."""

    def is_unchanged(self, paths: Iterable[str]) -> bool:
        """Whether a rewrite has left all these arrays just as they were."""
        return all(path in self.zeroed and not self.zeroed[path] for path in paths)

    @property
    def id_paths(self) -> list[str]:
        return [path for path in self.entry.arrays if self.entry.row_space.owns(path)]


def version_in(base: Tree | None, entry: Entry) -> Version | None:
    """The base's entry with this key, if it has one that this release can read."""
    if not base:
        return None
    listing = base.by_key.get((entry.section, entry.key))
    if not listing or listing.unknown_features:
        return None
    theirs = base.entry(listing)
    return Version(theirs.entry, theirs.arrays())


def cut_down(
    new: Version, base: Version, original: StoredEntry | None = None
) -> tuple[Entry, dict[str, ArraySource]]:
    """The entry as a delta has it, and the source of each array that it stores.

    `original` is the delta that `new` was made from, if one rewrite has made `base` from its base.
    """
    entry, sources = new.entry, dict(new.sources)  # each step below adds the sources of what it stores
    delta = _rows_as_they_were(new, base, original, sources) if original else None
    if delta is None:
        delta = _rows_compared(new, base, sources)
    others = [path for path in entry.arrays if path not in entry.row_arrays]
    if original and new.is_unchanged(new.id_paths) and base.is_unchanged(base.id_paths):
        delta = _with_ids_as_they_were(delta, new, original, sources)
        others = [path for path in others if path not in new.id_paths]
    same = [path for path in others if _is_same(path, new, base)]
    delta = delta._replace(inherited=(*delta.inherited, *same))
    if any(entry.row_space.owns(path) for path in others if path not in same):
        delta = _with_splices(delta, _splices(new, base), entry, sources)
    entry = replace(entry, delta=delta if delta.arrays else None)
    return entry, {path: sources[path] for path in entry.arrays}


def _rows_as_they_were(
    new: Version, base: Version, original: StoredEntry, sources: dict[str, ArraySource]
) -> Delta | None:
    """The stored patch serves if it holds every row that has zeros on one side alone."""
    old, paths = original.own.delta or Delta(), new.entry.row_arrays
    inherited = tuple(path for path in old.inherited if path in paths)
    patched = tuple(path for path in old.patched if path in paths)
    if not new.zeroed.keys() >= set(paths) or not base.zeroed.keys() >= {*inherited, *patched}:
        return None
    if any(new.zeroed[path] != base.zeroed[path] for path in inherited):
        return None
    if not patched:
        return Delta(inherited)
    is_sure = old.weights_differ and new.is_unchanged(patched) and base.is_unchanged(patched)
    delta, stored = Delta(inherited, patched, old.rows, old.base_rows, weights_differ=is_sure), {}
    for path in patched:
        ours, theirs = new.zeroed[path], base.zeroed[path]
        on_one_side = (ours - theirs) | (theirs - ours)
        try:
            if (original.patch_rows().places(on_one_side.rows()) == NOT_PATCHED).any():
                return None
            places = original.patch_rows().places(ours.rows())
        except InvalidCheckpointError:  # a salvage has met lost row numbers
            return None
        values = original.reader(old.patch_path(path))
        zeroed = RowRanges.of_rows(places[places != NOT_PATCHED])
        stored[delta.patch_path(path)] = Zeroed(values, zeroed) if zeroed else values
    sources.update(stored | {PATCH_ROWS: original.reader(PATCH_ROWS)})
    return delta


def _rows_compared(new: Version, base: Version, sources: dict[str, ArraySource]) -> Delta:
    entry, height = new.entry, new.entry.height
    patched = [path for path in entry.row_arrays if _can_patch(path, entry, base.entry)]
    changed = {path: _differing_rows(new.sources[path], base.sources[path]) for path in patched}
    rows = reduce(np.union1d, changed.values(), np.empty(0, np.int64))
    inherited = [path for path in patched if not len(changed[path])]
    patched = [path for path in patched if path not in inherited]
    row_bytes = sum(new.sources[path].width * new.sources[path].itemsize for path in patched)
    if len(rows) * (row_bytes + 8) >= height * row_bytes:  # a patch, with its row numbers, is no smaller
        patched = []
    delta = Delta(tuple(inherited), tuple(patched), len(rows) if patched else 0)
    weight = TableEntry.value_path
    if weight in patched and not have_one_origin(new.sources[weight], base.sources[weight]):
        delta = delta._replace(weights_differ=len(changed[weight]) == len(rows))
    if patched and base.entry.shape[0] < height:
        delta = delta._replace(base_rows=base.entry.shape[0])
    sources[PATCH_ROWS] = InMemory(rows, "int64")
    sources.update({delta.patch_path(path): ChosenRows(new.sources[path], rows) for path in patched})
    return delta


def _can_patch(path: str, entry: Entry, base: Entry) -> bool:
    if path not in base.row_arrays or entry.bits != base.bits or base.shape[0] > entry.shape[0]:
        return False
    ours, theirs = entry.arrays[path], base.arrays[path]
    return (ours.shape[1:], ours.dtype) == (theirs.shape[1:], theirs.dtype)


def _differing_rows(new: ArraySource, old: ArraySource) -> NDArray:
    """Where both come from one array, all rows that either patches, which takes no reading of values."""
    if have_one_origin(new, old):
        return suspect_rows(new, old, 0, new.shape[0])
    return changes_by_row(new, old).rows


def _is_same(path: str, new: Version, base: Version) -> bool:
    ours, theirs = new.entry.arrays[path], base.entry.arrays.get(path)
    if not theirs or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if new.entry.ids and new.entry.row_space.owns(path):
        return new.entry.ids == base.entry.ids
    return not len(_differing_rows(new.sources[path], base.sources[path]))


def _with_ids_as_they_were(
    delta: Delta, new: Version, original: StoredEntry, sources: dict[str, ArraySource]
) -> Delta:
    if not (old := original.own.delta):
        return delta
    for splice in old.spliced:
        for path in old.splice_paths(splice):
            if path in original.own.arrays:
                sources[path] = original.reader(path)
    inherited = (path for path in old.inherited if path in new.id_paths)
    return delta._replace(inherited=(*delta.inherited, *inherited), spliced=old.spliced)


def _splices(new: Version, base: Version) -> dict[str, Runs]:
    ours, theirs = new.entry.row_space, base.entry.row_space
    if new.entry.ids and base.entry.ids:
        return splice_ids(IndexedIds(new.entry.ids, _ids_of(new)), IndexedIds(base.entry.ids, _ids_of(base)))
    if not isinstance(ours, IdMap) or ours.layout != theirs.layout:
        return {}
    return splice_items(_ids_of(new), _ids_of(base))


def _ids_of(version: Version) -> dict[str, NDArray]:
    return {path: version.sources[path].read(version.sources[path].whole) for path in version.id_paths}


def _with_splices(
    delta: Delta, found: Mapping[str, Runs], entry: Entry, sources: dict[str, ArraySource]
) -> Delta:
    for path, runs in found.items():
        if path not in delta.arrays and pays(runs.bytes, sources[path].shape[0] * sources[path].itemsize):
            splice = Splice(path, runs.of, len(runs.runs), len(runs.literals))
            delta = delta._replace(spliced=(*delta.spliced, splice))
            stored = InMemory(runs.runs, "int64"), InMemory(runs.literals, entry.arrays[path].dtype)
            sources.update(zip(delta.splice_paths(splice), stored, strict=True))
    return delta
