"""Cut a rewritten entry down to what differs from a base, so that a delta stays a delta."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, ChosenRows, InMemory
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.delta import PATCH_ROWS, Delta, Splice
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry
from embzarr.format.row_space import IdMap
from embzarr.rows.comparison import changes_by_row
from embzarr.rows.id_index import IndexedIds
from embzarr.rows.splicing import Runs, pays, splice_ids, splice_items

Sources = Mapping[str, ArraySource]


class Version(NamedTuple):
    """An entry as a full checkpoint would have it."""

    entry: Entry
    sources: Sources
    has_own_ids: bool = False
    """It is a rewrite's, which has left the arrays of its ids or its id map as they were."""


def cut_down(new: Version, base: Version, original: StoredEntry) -> tuple[Entry, dict[str, ArraySource]]:
    """`original` is what `new` was made from."""
    entry, height = new.entry, sum(new.entry.shape[:1])
    patched = [path for path in entry.row_arrays if _can_patch(path, entry, base.entry)]
    changed = {path: _differing_rows(new.sources[path], base.sources[path]) for path in patched}
    rows = reduce(np.union1d, changed.values(), np.empty(0, np.int64))
    inherited = [path for path in patched if not len(changed[path])]
    patched = [path for path in patched if path not in inherited]
    row_bytes = sum(new.sources[path].width * new.sources[path].itemsize for path in patched)
    if len(rows) * (row_bytes + 8) >= height * row_bytes:
        patched = []
    delta = Delta(tuple(inherited), tuple(patched), len(rows) if patched else 0)
    if patched and base.entry.shape[0] < height:
        delta = delta._replace(base_rows=base.entry.shape[0])
    sources = dict(new.sources) | {PATCH_ROWS: InMemory(rows, "int64")}
    sources |= {delta.patch_path(path): ChosenRows(new.sources[path], rows) for path in patched}

    others = [path for path in entry.arrays if path not in entry.row_arrays]
    if new.has_own_ids and base.has_own_ids:
        delta = _with_ids_as_they_were(delta, original, sources)
        others = [path for path in others if not entry.row_space.owns(path)]
    same = [path for path in others if _is_same(path, new, base)]
    delta = delta._replace(inherited=(*delta.inherited, *same))
    if any(entry.row_space.owns(path) for path in others if path not in same):
        delta = _with_splices(delta, _splices(new, base), entry, sources)
    entry = replace(entry, delta=delta if delta.arrays else None)
    return entry, {path: sources[path] for path in entry.arrays}


def _can_patch(path: str, entry: Entry, base: Entry) -> bool:
    if path not in base.row_arrays or entry.bits != base.bits or base.shape[0] > entry.shape[0]:
        return False
    ours, theirs = entry.arrays[path], base.arrays[path]
    return (ours.shape[1:], ours.dtype) == (theirs.shape[1:], theirs.dtype)


def _differing_rows(new: ArraySource, old: ArraySource) -> NDArray:
    """Where both come from one array, all rows that either patches, which takes no reading of values."""
    ours, theirs, height = new.lineage(), old.lineage(), new.shape[0]
    if ours and theirs and ours.whole == theirs.whole:
        return np.union1d(ours.patched(0, height), theirs.patched(0, old.shape[0]))
    return changes_by_row(new, old).rows


def _is_same(path: str, new: Version, base: Version) -> bool:
    ours, theirs = new.entry.arrays[path], base.entry.arrays.get(path)
    if not theirs or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if new.entry.ids and new.entry.row_space.owns(path):
        return new.entry.ids == base.entry.ids
    return not len(_differing_rows(new.sources[path], base.sources[path]))


def _with_ids_as_they_were(delta: Delta, original: StoredEntry, sources: dict[str, ArraySource]) -> Delta:
    if not (old := original.own.delta):
        return delta
    for path in (path for splice in old.spliced for path in old.splice_paths(splice)):
        sources |= {path: original.reader(path)} if path in original.own.arrays else {}
    inherited = filter(original.entry.row_space.owns, old.inherited)
    return delta._replace(inherited=(*delta.inherited, *inherited), spliced=old.spliced)


def _splices(new: Version, base: Version) -> dict[str, Runs]:
    ours, theirs = new.entry.row_space, base.entry.row_space
    if new.entry.ids and base.entry.ids:
        return splice_ids(IndexedIds(new.entry.ids, _ids_of(new)), IndexedIds(base.entry.ids, _ids_of(base)))
    if not isinstance(ours, IdMap) or ours.layout != theirs.layout:
        return {}
    return splice_items(_ids_of(new), _ids_of(base))


def _ids_of(version: Version) -> dict[str, NDArray]:
    sources = version.sources.items()
    return {path: each.read(each.whole) for path, each in sources if version.entry.row_space.owns(path)}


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
