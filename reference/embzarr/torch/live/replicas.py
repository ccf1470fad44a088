"""Arrays that several ranks hold and nothing keeps equal: buffers, and the state of 2D replicas.

An entry has the first replica's values. Where the others differ, the state node has theirs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource, RowRange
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
from embzarr.torch.ranks.collective import Collective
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


def keep_replicas(collective: Collective, entries: list[LiveEntry]) -> tuple[list[LiveEntry], dict[str, Any]]:
    """Collective. Adds entries for the replicas that differ, and returns the value that names them."""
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
    live: LiveModel,
    stored: Mapping[str, StoredEntry],
    state: StoredState,
    weights_only: bool,
    report: LoadReport,
) -> dict[str, StoredEntry]:
    """Collective. By live key, this rank's view of the entries whose replicas differed.

    The entries of `state` become such views where they are.
    """
    saved = state.manifest.values.get(REPLICAS, {})
    of_state = {key: state.opened[key] for key in state.listings if key in state.opened}
    differed = {key: each for key, each in {**stored, **of_state}.items() if each.entry.key in saved}
    if not differed:
        return {}
    places = [
        (key, "", box) for key, each in differed.items() for box in _boxes(live, key, each) if box.volume
    ]
    replicas, counts = collective.gather_scatter(places, _with_counts)
    numbers = {key: replica.number for (key, _, _), replica in replicas.items()}
    views = {}
    for key, each in differed.items():
        arrays = {path: array for path, array in saved[each.entry.key].items() if path in each.entry.arrays}
        then = {array["replicas"] for array in arrays.values()}
        if then and then != counts.get(key):
            note = Note(key, f"its {max(then)} replicas differed, and now all have the first one's values")
            report.converted.append(note)
            if not weights_only and key in live.entries and not live.entries[key].is_buffer:
                report.warnings.append(note)
        elif number := numbers.get(key):
            views[key] = each.with_arrays(
                {path: _source(state, array, number) for path, array in arrays.items()}
            )
    state.opened |= {key: view for key, view in views.items() if key in of_state}
    return {key: view for key, view in views.items() if key not in of_state}


def _boxes(live: LiveModel, key: str, stored: StoredEntry) -> list[Box]:
    """Those that this rank holds, as a replica that can go on from its own saved values."""
    saved = stored.entry
    if saved.section == STATE:
        return [Box.whole(saved.arrays[saved.value_path].stored_shape)]
    if key not in live.entries:
        return []
    is_rerouted = live.entries[key].entry.row_space.needs_rerouting(saved.row_space)
    return [] if is_rerouted else [shard.box for shard in live.entries[key].shards]


def _with_counts(everyone: list[list[Place]]) -> list[tuple[dict[Place, Replica], dict[str, set[int]]]]:
    numbered = number_replicas(everyone)
    counts: dict[str, set[int]] = {}
    for place, replica in (item for replicas in numbered for item in replicas.items()):
        counts.setdefault(place[0], set()).add(replica.holders)
    return [(replicas, counts) for replicas in numbered]


def _source(state: StoredState, saved: Mapping[str, Any], number: int) -> ArraySource:
    others = state.entry(saved["others"].body["key"]).values()
    height = others.shape[0] // (saved["replicas"] - 1)
    return RowRange(others, (number - 1) * height, height)
