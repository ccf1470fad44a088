"""Arrays that several ranks hold and nothing keeps equal: buffers, and the state of 2D replicas.

An entry has the first replica's values. Where the others differ, theirs are in the state node, one below another.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource, RunOfRows
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.entries import StateEntry
from embzarr.format.geometry import Box
from embzarr.format.state import REPLICAS, TENSOR
from embzarr.format.tagged import Tagged
from embzarr.parallel import map_in_order
from embzarr.torch.collective import Collective
from embzarr.torch.live import LiveEntry
from embzarr.torch.shards import LocalShard
from embzarr.torch.staging import Staging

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


def keep_replicas(collective: Collective, entries: list[LiveEntry]) -> tuple[list[LiveEntry], dict[str, Any]]:
    """Collective. Returns the entries with those of the replicas that differ, and the value that names them."""
    if collective.size == 1:
        return entries, {}
    shards = {
        (live.entry.key, path, shard.box): shard
        for live in entries
        for path in live.unsynced
        for shard in live.arrays.get(path, ())
        if shard.box.volume
    }
    replicas = collective.gather_scatter(list(shards), number_replicas)
    shared, staging = [place for place, replica in replicas.items() if replica.holders > 1], Staging()
    checksums = map_in_order(lambda place: staging.checksum(shards[place], place[2]), shared)
    differing = collective.gather_broadcast(dict(zip(shared, checksums, strict=True)), _differing)

    by_key = {live.entry.key: live for live in entries}
    value: dict[str, Any] = {}
    for (key, path), count in differing.items():
        name = f"state:{REPLICAS}/{sum(map(len, value.values()))}"
        value.setdefault(key, {})[path] = {"replicas": count, "others": Tagged(TENSOR, {"key": name})}
        if live := by_key.get(key):
            by_key[key] = replace(live, entry=replace(live.entry, has_extended_state=True))
        if live and (spec := live.entry.arrays.get(path)):
            height, *others = spec.stored_shape
            held = [
                (replicas[key, path, each.box].number, each) for each in live.arrays[path] if each.box.volume
            ]
            moved = [_below(shard, (number - 1) * height) for number, shard in held if number]
            entry = StateEntry(key=name, shape=((count - 1) * height, *others), dtype=spec.dtype)
            by_key[name] = LiveEntry(entry, {"value": moved})
    return list(by_key.values()), value


def _below(shard: LocalShard, rows: int) -> LocalShard:
    start, stop = shard.box.rows
    return LocalShard(shard.box.with_rows(rows + start, rows + stop), shard.tensor)


def _differing(everyone: Sequence[Mapping[Place, int]]) -> dict[tuple[str, str], int]:
    """By key and path, the number of replicas of each array whose replicas are not all the same."""
    found: dict[Place, list[int]] = {}
    for checksums in everyone:
        for place, checksum in checksums.items():
            found.setdefault(place, []).append(checksum)
    return {place[:2]: len(checksums) for place, checksums in found.items() if len(set(checksums)) > 1}


def own_replicas(
    collective: Collective,
    state: StoredState,
    places: Mapping[str, Sequence[Box]],
    stored: dict[str, StoredEntry],
) -> tuple[dict[str, StoredEntry], dict[str, int]]:
    """Collective. Each rank's view of the entries whose replicas differed, and those that have no such view.

    `places` has the boxes that this rank holds of each entry's values, and `stored` is by the same keys. The
    second result has the number of replicas that were saved.
    """
    saved = state.manifest.values.get(REPLICAS, {})
    keys = [key for key, each in stored.items() if each.entry.key in saved]
    if not keys:
        return {}, {}
    held = [(key, "", box) for key in keys for box in places.get(key, ()) if box.volume]
    replicas, counts = collective.gather_scatter(held, _with_counts)
    views, lacking = {}, {}
    for key in keys:
        arrays = {
            path: each
            for path, each in saved[stored[key].entry.key].items()
            if path in stored[key].entry.arrays
        }
        then = {each["replicas"] for each in arrays.values()}
        numbers = {replica.number for place, replica in replicas.items() if place[0] == key}
        if then and then != counts.get(key):
            lacking[key] = max(then)
        elif number := max(numbers, default=0):
            sources = {path: _source(state, each, number) for path, each in arrays.items()}
            views[key] = stored[key].with_arrays(sources)
    return views, lacking


def _with_counts(everyone: list[list[Place]]) -> list[tuple[dict[Place, Replica], dict[str, set[int]]]]:
    numbered = number_replicas(everyone)
    counts: dict[str, set[int]] = {}
    for place, replica in (item for replicas in numbered for item in replicas.items()):
        counts.setdefault(place[0], set()).add(replica.holders)
    return [(replicas, counts) for replicas in numbered]


def _source(state: StoredState, saved: Mapping[str, Any], number: int) -> ArraySource:
    others = state.entry(saved["others"].body["key"]).values()
    height = others.shape[0] // (saved["replicas"] - 1)
    return RunOfRows(others, (number - 1) * height, height)
