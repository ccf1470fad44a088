"""Arrays that several ranks hold and nothing keeps equal: buffers, and the state of 2D replicas.

An entry has the first replica's values. Where the others differ, the state node has theirs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource, RowSlice
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.entries import STATE, StateEntry
from embzarr.format.geometry import Box
from embzarr.format.state import REPLICAS, TENSOR
from embzarr.format.tagged import Tagged
from embzarr.messages import Note
from embzarr.parallel import map_in_order
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.shards import LocalShard
from embzarr.torch.live.staging import Staging
from embzarr.torch.report import LoadReport

Place = tuple[str, str, Box]
"""A key, the path of an array, and a box of it."""


class Replica(NamedTuple):
    """Among the ranks that hold a box, in their order."""

    number: int
    holders: int


def number_replicas(everyone: Sequence[Sequence[Place]]) -> list[dict[Place, Replica]]:
    counts = Counter(place for places in everyone for place in places)
    seen: Counter[Place] = Counter()
    numbered = []
    for places in everyone:
        numbered.append({place: Replica(seen[place], counts[place]) for place in places})
        seen.update(places)
    return numbered


class ReplicaCapture:
    """One rank's part in a save. One round numbers the replicas, and a second finds those that differ."""

    def __init__(self, entries: Sequence[LiveEntry]) -> None:
        self._entries = entries
        self._shards = {
            (live.entry.key, path, shard.box): shard
            for live in entries
            for path in live.unsynced
            for shard in live.arrays.get(path, ())
            if shard.box.volume
        }
        self.places = list(self._shards)
        self._replicas: Mapping[Place, Replica] = {}

    def checksums(self, replicas: Mapping[Place, Replica]) -> dict[Place, int]:
        self._replicas, staging = replicas, Staging()
        shared = [place for place, replica in replicas.items() if replica.holders > 1]
        checksums = map_in_order(lambda place: staging.checksum(self._shards[place], place[2]), shared)
        return dict(zip(shared, checksums, strict=True))

    def keep(self, differing: Mapping[tuple[str, str], int]) -> tuple[list[LiveEntry], dict[str, Any]]:
        """Adds entries for the replicas that differ, and returns the value that names them too."""
        by_key = {live.entry.key: live for live in self._entries}
        value: dict[str, Any] = {}
        for (key, path), count in differing.items():
            name = f"state:{REPLICAS}/{sum(map(len, value.values()))}"
            value.setdefault(key, {})[path] = {"replicas": count, "others": Tagged(TENSOR, {"key": name})}
            if live := by_key.get(key):
                by_key[key] = replace(live, entry=replace(live.entry, has_extended_state=True))
            if live and (spec := live.entry.arrays.get(path)):
                height, *others = spec.stored_shape
                shards = [each for each in live.arrays[path] if each.box.volume]
                held = [(self._replicas[key, path, each.box].number, each) for each in shards]
                moved = [_below(shard, (number - 1) * height) for number, shard in held if number]
                entry = StateEntry(key=name, shape=((count - 1) * height, *others), dtype=spec.dtype)
                by_key[name] = LiveEntry(entry, {"value": moved})
        return list(by_key.values()), value


def _below(shard: LocalShard, rows: int) -> LocalShard:
    start, stop = shard.box.rows
    return LocalShard(shard.box.with_rows(rows + start, rows + stop), shard.tensor)


def differing_replicas(everyone: Sequence[Mapping[Place, int]]) -> dict[tuple[str, str], int]:
    """By key and path, the number of replicas of each array whose replicas are not all the same."""
    found: dict[Place, list[int]] = {}
    for checksums in everyone:
        for place, checksum in checksums.items():
            found.setdefault(place, []).append(checksum)
    return {place[:2]: len(checksums) for place, checksums in found.items() if len(set(checksums)) > 1}


Numbered = tuple[dict[Place, Replica], dict[str, set[int]]]
"""This rank's replicas, and by key how many ranks hold each box."""


class SavedReplicas:
    """One rank's part in a load. If any entry's replicas `differed`, a round numbers the live ones."""

    def __init__(self, live: LiveModel, stored: Mapping[str, StoredEntry], state: StoredState) -> None:
        self._live, self._state, self._saved = live, state, state.manifest.values.get(REPLICAS, {})
        self._of_state = {
            key: state.opened[key] for key in state.listings if key in state.opened and key not in stored
        }
        entries = {**stored, **self._of_state}
        self.differed = {key: each for key, each in entries.items() if each.entry.key in self._saved}
        self.places: list[Place] = [
            (key, "", box)
            for key, each in self.differed.items()
            for box in _boxes(live, key, each)
            if box.volume
        ]

    def own_views(self, numbered: Numbered, weights_only: bool, report: LoadReport) -> dict[str, StoredEntry]:
        """By live key, this rank's view of those entries. The state's become such views where they are."""
        (replicas, counts), entries, views = numbered, self._live.entries, {}
        numbers = {key: replica.number for (key, _, _), replica in replicas.items()}
        for key, each in self.differed.items():
            arrays = {
                path: array
                for path, array in self._saved[each.entry.key].items()
                if path in each.entry.arrays
            }
            then = {array["replicas"] for array in arrays.values()}
            if then and then != counts.get(key):
                note = Note(
                    key, f"its {max(then)} replicas differed, and now all have the first one's values"
                )
                report.converted.append(note)
                if not weights_only and key in entries and not entries[key].is_buffer:
                    report.warnings.append(note)
            elif number := numbers.get(key):
                views[key] = each.with_arrays(
                    {path: _source(self._state, array, number) for path, array in arrays.items()}
                )
        self._state.opened |= {key: view for key, view in views.items() if key in self._of_state}
        return {key: view for key, view in views.items() if key not in self._of_state}


def _boxes(live: LiveModel, key: str, stored: StoredEntry) -> list[Box]:
    """Those that this rank holds, as a replica that can go on from its own saved values."""
    saved = stored.entry
    if saved.section == STATE and key not in live.entries:
        return [Box.whole(saved.arrays[saved.value_path].stored_shape)]
    if key not in live.entries:
        return []
    is_rerouted = live.entries[key].entry.row_space.needs_rerouting(saved.row_space)
    return [] if is_rerouted else [shard.box for shard in live.entries[key].shards]


def number_and_count(everyone: list[list[Place]]) -> list[Numbered]:
    numbered = number_replicas(everyone)
    counts: dict[str, set[int]] = {}
    for place, replica in (item for replicas in numbered for item in replicas.items()):
        counts.setdefault(place[0], set()).add(replica.holders)
    return [(replicas, counts) for replicas in numbered]


def _source(state: StoredState, saved: Mapping[str, Any], number: int) -> ArraySource:
    others = state.entry(saved["others"].body["key"]).values()
    height = others.shape[0] // (saved["replicas"] - 1)
    return RowSlice(others, (number - 1) * height, height)
