"""Merge what each rank holds into one description of the whole model."""

import pickle
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, Sharding, TableEntry
from embzarr.format.geometry import ShardTable, run_starts, tiles
from embzarr.format.optimizer import OptimizerRecord, same_value
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.saving.planner import ShardedArray, packed

SHARD_VALUES = "by_shard"
"""In a fused optimizer's `values`: for each box, those of its own kernel. Saved only where they differ."""


class LocalPlan(NamedTuple):
    """What one rank reports."""

    entries: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""
    boxes: dict[int, NDArray]
    """By number of axes, a row per shard: its array's place among this rank's arrays, offsets, sizes."""


class GlobalPlan(NamedTuple):
    entries: list[Entry]
    names: list[tuple[int, str]]
    """Each array's entry, and its path in that entry."""
    arrays: list[ShardedArray]
    thinned: set[int]
    """The entries with replicas that nothing keeps equal, of which `arrays` lists only the first."""

    def numbers(self, index: int) -> range:
        """Those of an entry's arrays, the values first."""
        first = bisect_left(self.names, (index,))
        return range(first, first + len(self.entries[index].arrays))

    def check_cover(self, index: int) -> None:
        entry = self.entries[index]
        for number, path in zip(self.numbers(index), entry.arrays, strict=True):
            offsets, sizes, _ = self.arrays[number].shards
            if not tiles(self.arrays[number].shape, offsets, sizes):
                message = f"the ranks of this process group do not hold all of its {path} exactly once"
                raise UsageError(message, table=entry.key)

    def completed(self, index: int, world_size: int) -> Entry:
        """An entry as its manifest will have it."""
        self.check_cover(index)
        entry = self.entries[index]
        if entry.optimizer and entry.optimizer.fused and SHARD_VALUES in entry.optimizer.values:
            values = dict(entry.optimizer.values)
            if all(own == values for own in values.pop(SHARD_VALUES).values()):
                entry = replace(entry, optimizer=replace(entry.optimizer, values=values))
        if not isinstance(entry, TableEntry):
            return entry
        shards = self.arrays[self.numbers(index)[0]].shards
        order = np.lexsort((shards.ranks, *shards.offsets.T))  # TorchRec's order: by column, then by row
        table = ShardTable(*(column[order] for column in shards))
        return replace(entry, sharding=Sharding(entry.sharding.type, world_size, table))


def local_plan(entries: Sequence[LiveEntry]) -> LocalPlan:
    rows: dict[int, list[tuple[int, ...]]] = {}
    arrays = (live.arrays.get(path, ()) for live in entries for path in live.entry.arrays)
    for place, shards in enumerate(arrays):
        for shard in shards:
            rows.setdefault(len(shard.box.sizes), []).append((place, *shard.box.offsets, *shard.box.sizes))
    described = pickle.dumps([(live.entry, live.unsynced) for live in entries])
    return LocalPlan(described, {axes: np.array(boxes, np.int64) for axes, boxes in rows.items()})


def merge_plans(everyone: Sequence[LocalPlan]) -> GlobalPlan:
    views = {data: pickle.loads(data) for data in dict.fromkeys(plan.entries for plan in everyone)}
    merged: dict[str, Entry] = {}
    unsynced: set[tuple[str, str]] = set()
    for view in views.values():
        for entry, unsynced_paths in view:
            merged[entry.key] = _merge_entries(merged[entry.key], entry) if entry.key in merged else entry
            unsynced.update((entry.key, path) for path in unsynced_paths)
    entries = list(merged.values())
    names = [(index, path) for index, entry in enumerate(entries) for path in entry.arrays]
    numbers = {(entries[index].key, path): number for number, (index, path) in enumerate(names)}
    narrow = np.min_scalar_type(len(names))  # NumPy sorts up to 16 bits by radix
    renumber = {
        data: np.array([numbers[entry.key, path] for entry, *_ in view for path in entry.arrays], narrow)
        for data, view in views.items()
    }
    shards = _shards_by_array(everyone, renumber)

    plan = GlobalPlan(entries, names, [], set())
    for (key, path), number in numbers.items():
        spec = merged[key].arrays[path]
        axes = len(spec.stored_shape)
        rows = shards.get(number, np.empty((0, 1 + 2 * axes), np.int64))
        if (key, path) in unsynced:
            lowest_ranks = np.sort(np.unique(rows[:, 1:], axis=0, return_index=True)[1])
            if len(lowest_ranks) < len(rows):
                plan.thinned.add(names[number][0])
            rows = rows[lowest_ranks]
        plan.arrays.append(ShardedArray(spec.stored_shape, dtypes.stored(spec.dtype).itemsize, packed(rows)))
    return plan


def _shards_by_array(everyone: Sequence[LocalPlan], renumber: dict[bytes, NDArray]) -> dict[int, NDArray]:
    """A row per shard, in the order of the ranks: its rank, offsets and sizes."""
    shards: dict[int, NDArray] = {}
    for axes in {axes for plan in everyone for axes in plan.boxes}:
        held = [(rank, p.entries, p.boxes[axes]) for rank, p in enumerate(everyone) if axes in p.boxes]
        array_of = np.concatenate([renumber[data][boxes[:, 0]] for _, data, boxes in held])
        order = np.argsort(array_of, kind="stable")
        table = np.concatenate([boxes for *_, boxes in held]).take(order, axis=0)
        table[:, 0] = np.repeat([rank for rank, *_ in held], [len(boxes) for *_, boxes in held])[order]
        array_of = array_of[order]
        starts = run_starts(array_of)
        shards |= zip(array_of[starts].tolist(), np.split(table, starts[1:]), strict=True)
    return shards


def _merge_entries(a: Entry, b: Entry) -> Entry:
    if (a.section, a.shape, a.dtype) != (b.section, b.shape, b.dtype):
        raise _disagreement(a, "shape or type", f"{a.shape} {a.dtype}", f"{b.shape} {b.dtype}")
    if a.has_extended_state != b.has_extended_state:
        a, b = replace(a, has_extended_state=True), replace(b, has_extended_state=True)
    if a.optimizer is None or b.optimizer is None:
        # Only rank 0 has ids.
        return a if a.optimizer or not b.optimizer else replace(b, row_space=a.row_space)
    if a.optimizer == b.optimizer:
        return a
    return replace(a, optimizer=_merge_optimizers(a, a.optimizer, b.optimizer))


def _merge_optimizers(entry: Entry, a: OptimizerRecord, b: OptimizerRecord) -> OptimizerRecord:
    if (a.kind, a.slots) != (b.kind, b.slots):
        raise _disagreement(entry, "optimizer", f"{a.kind} {list(a.slots)}", f"{b.kind} {list(b.slots)}")
    for name in {**a.hyperparameters, **b.hyperparameters}:
        if not same_value(ours := a.hyperparameters.get(name), theirs := b.hyperparameters.get(name)):
            raise _disagreement(entry, name, ours, theirs)
    if a.step != b.step and a.uses_step:
        raise _disagreement(entry, "optimizer step", a.step, b.step)
    if a.values != b.values and not a.fused:
        raise _disagreement(entry, "optimizer state", a.values, b.values)
    values = dict(a.values)
    for name, value in b.values.items() if a.fused else ():
        # A fused kernel's own values are running maxima over its rows.
        values[name] = value | values[name] if name == SHARD_VALUES else max(value, values[name])
    return replace(a, step=max((s for s in (a.step, b.step) if s is not None), default=None), values=values)


def _disagreement(entry: Entry, what: str, ours: object, theirs: object) -> UsageError:
    return UsageError(f"the ranks disagree on its {what}: {ours} and {theirs}", table=entry.key)
