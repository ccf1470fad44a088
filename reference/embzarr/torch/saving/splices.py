"""The splices of a delta. Each rank makes those of the ids and id maps it holds, and rank 0 places them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from embzarr.checkpoint.tree import StoredEntry
from embzarr.format import dtypes
from embzarr.format.delta import Delta, Splice
from embzarr.format.entries import Entry
from embzarr.format.geometry import Box
from embzarr.format.row_space import RAW_IDS, IdMap, IdsRecord
from embzarr.rows.id_index import IndexedIds
from embzarr.rows.splicing import Runs, pays, splice_ids, splice_items, unchanged
from embzarr.torch.live.entry import LiveEntry, Shards
from embzarr.torch.live.labels import Label
from embzarr.torch.live.shards import LocalShard
from embzarr.torch.live.staging import Staging

ShardName = tuple[str, str, int]
"""An entry's key, an array's path, and the first element of a shard of it."""
SplicePlaces = dict[ShardName, tuple[int, int]]
"""The first run and the first literal of each shard that a rank writes."""


class SpliceSize(NamedTuple):
    of_base: str | None
    elements: int
    runs: int
    literals: int
    bytes: int

    @classmethod
    def of(cls, runs: Runs) -> "SpliceSize":
        return cls(runs.of, int(runs.runs[-1, 0]), len(runs.runs), len(runs.literals), runs.bytes)


class BaseIds:
    """A base's ids, kept so that each delta need not read them, and the last splices made of them."""

    def __init__(self, labels: Iterable[Label] = ()) -> None:
        self._ids = {label.ids.record: label.ids for label in labels if label.ids is not None}
        self._last: dict[IdsRecord, tuple[IdsRecord, dict[str, Runs]]] = {}

    def splices(self, new: IndexedIds, base: StoredEntry) -> dict[str, Runs]:
        if not (stored := base.ids()) or stored.record == new.record:
            return {}
        record = stored.record
        if record not in self._ids:
            self._ids[record] = stored.in_memory()
        if record not in self._last or self._last[record][0] != new.record:
            self._last[record] = new.record, splice_ids(new, self._ids[record])
        return self._last[record][1]


def splices_of(
    live: LiveEntry, base: StoredEntry, changed: Container[tuple[str, str]], base_ids: BaseIds
) -> dict[ShardName, Runs]:
    """`changed` has the keys and paths of the id maps' arrays in which this rank's shard differs."""
    entry, key = live.entry, live.entry.key
    shards = {path: each[0] for path, each in live.arrays.items() if entry.row_space.owns(path) and each}
    if entry.ids and shards:
        ids = IndexedIds(entry.ids, {path: shard.host for path, shard in shards.items()})
        return {(key, path, 0): runs for path, runs in base_ids.splices(ids, base).items()}
    if not isinstance(entry.row_space, IdMap) or not shards:
        return {}
    box, types = shards[f"id_map/{RAW_IDS}"].box, {path: entry.arrays[path].dtype for path in shards}
    found = {path: unchanged(path, box.volume, dtypes.stored(types[path])) for path in shards}
    if paths := [path for path in shards if (key, path) in changed]:
        staging = Staging()
        new = {path: staging.read(shards[path], types[path], box) for path in paths}
        old = {path: base.array(path).read(box) for path in paths}
        found |= splice_items(new, old)
    return {(key, path, box.offsets[0]): runs for path, runs in found.items()}


class Splicer:
    """On rank 0."""

    def __init__(self, everyone: Sequence[Mapping[ShardName, SpliceSize]]) -> None:
        self.places: list[SplicePlaces] = [{} for _ in everyone]
        self._shards: dict[tuple[str, str], dict[int, tuple[int, SpliceSize]]] = defaultdict(dict)
        for rank, sizes in enumerate(everyone):
            for (key, path, first), size in sizes.items():
                self._shards[key, path].setdefault(first, (rank, size))  # the first replica's is saved

    def added_to(self, delta: Delta, entry: Entry) -> Delta:
        """With a splice for each array that would otherwise be stored whole, if that is worth it."""
        for path, spec in entry.arrays.items():
            if path in delta.arrays:
                continue
            shards = sorted(self._shards.get((entry.key, path), {}).items())
            sizes = [size for _, (_, size) in shards]
            if not sizes or sum(size.elements for size in sizes) != spec.shape[0]:
                continue
            whole_bytes = spec.shape[0] * dtypes.stored(spec.dtype).itemsize
            if not pays(sum(size.bytes for size in sizes), whole_bytes):
                continue
            runs = literals = 0
            for first, (rank, size) in shards:
                self.places[rank][entry.key, path, first] = runs, literals
                runs, literals = runs + size.runs, literals + size.literals
            delta = delta._replace(spliced=(*delta.spliced, Splice(path, sizes[0].of_base, runs, literals)))
        return delta


def placed_splices(
    splices: Mapping[ShardName, Runs], places: SplicePlaces, deltas: Mapping[str, Delta]
) -> dict[str, Shards]:
    """By key, this rank's shards of the runs and literals."""
    shards: dict[str, Shards] = defaultdict(dict)
    for (key, path, first), (first_run, first_literal) in places.items():
        own, splice = splices[key, path, first], deltas[key].splice_of(path)
        assert splice
        parts = (own.placed_at(first, first_literal), (first_run, 0)), (own.literals, (first_literal,))
        for stored_at, (values, offsets) in zip(deltas[key].splice_paths(splice), parts, strict=True):
            if len(values):
                box = Box(offsets, values.shape)
                shards[key][stored_at] = [LocalShard(box, torch.from_numpy(values), is_copy=True)]
    return shards
