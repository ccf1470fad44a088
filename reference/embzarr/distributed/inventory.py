"""Merge what each rank holds into one description of the whole model."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embzarr.distributed.pieces import LocalEntry
from embzarr.distributed.planner import Layout
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.optimizer import OptimizerRecord, same_value
from embzarr.format.sharding import Sharding
from embzarr.format.tiling import run_starts


class Holdings(NamedTuple):
    """What one rank reports."""

    entries: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""
    boxes: dict[int, NDArray]
    """By number of axes, a row per piece: its array's place among this rank's arrays, offsets, sizes."""


class Inventory(NamedTuple):
    entries: list[Entry]
    arrays: list[tuple[int, str]]
    """Each array's entry, and its path in that entry."""
    layouts: list[Layout]

    def completed(self, index: int, layout: Layout, world_size: int) -> Entry:
        """The entry with its shards filled in, in TorchRec's order: by column, then by row."""
        entry = self.entries[index]
        if not isinstance(entry, TableEntry):
            return entry
        order = np.lexsort((layout.ranks, *layout.offsets.T))
        shards = layout.offsets[order], layout.sizes[order], layout.ranks[order]
        return replace(entry, sharding=Sharding(entry.sharding.type, world_size, *shards))


def holdings_of(local: Sequence[LocalEntry]) -> Holdings:
    rows: dict[int, list[tuple[int, ...]]] = {}
    arrays = (item.pieces.get(path, ()) for item in local for path in item.entry.arrays)
    for place, pieces in enumerate(arrays):
        for piece in pieces:
            rows.setdefault(len(piece.box.sizes), []).append((place, *piece.box.offsets, *piece.box.sizes))
    described = pickle.dumps([(item.entry, item.copies_may_differ) for item in local])
    return Holdings(described, {axes: np.array(boxes, np.int64) for axes, boxes in rows.items()})


def merge(everyone: Sequence[Holdings]) -> Inventory:
    views = {data: pickle.loads(data) for data in dict.fromkeys(holdings.entries for holdings in everyone)}
    merged: dict[str, Entry] = {}
    lowest_only = set()
    for view in views.values():
        for entry, copies_may_differ in view:
            merged[entry.key] = _merge_entries(merged[entry.key], entry) if entry.key in merged else entry
            if copies_may_differ:
                lowest_only.add(entry.key)
    entries = list(merged.values())
    arrays = [(i, path) for i, entry in enumerate(entries) for path in entry.arrays]
    numbers = {(entries[i].key, path): number for number, (i, path) in enumerate(arrays)}
    narrow = np.min_scalar_type(len(arrays))  # NumPy sorts up to 16 bits by radix
    renumber = {
        data: np.array([numbers[entry.key, path] for entry, _ in view for path in entry.arrays], narrow)
        for data, view in views.items()
    }
    shards: dict[int, NDArray] = {}
    for axes in {axes for holdings in everyone for axes in holdings.boxes}:
        held = [(rank, h.entries, h.boxes[axes]) for rank, h in enumerate(everyone) if axes in h.boxes]
        array_of = np.concatenate([renumber[data][boxes[:, 0]] for _, data, boxes in held])
        order = np.argsort(array_of, kind="stable")
        table = np.concatenate([boxes for *_, boxes in held]).take(order, axis=0)
        table[:, 0] = np.repeat([rank for rank, *_ in held], [len(boxes) for *_, boxes in held])[order]
        starts = run_starts(array_of := array_of[order])
        shards |= zip(array_of[starts].tolist(), np.split(table, starts[1:]), strict=True)

    layouts = []
    for number, (i, path) in enumerate(arrays):
        spec = entries[i].arrays[path]
        axes = len(spec.stored_shape)
        rows = shards.get(number, np.empty((0, 1 + 2 * axes), np.int64))
        if entries[i].key in lowest_only:
            rows = rows[np.unique(rows[:, 1:], axis=0, return_index=True)[1]]
        itemsize = dtypes.stored(spec.dtype).itemsize
        layouts.append(
            Layout(spec.stored_shape, itemsize, rows[:, 1 : 1 + axes], rows[:, 1 + axes :], rows[:, 0])
        )
    return Inventory(entries, arrays, layouts)


def _merge_entries(a: Entry, b: Entry) -> Entry:
    if (a.section, a.shape, a.dtype) != (b.section, b.shape, b.dtype):
        raise _disagreement(a, "shape or type", f"{a.shape} {a.dtype}", f"{b.shape} {b.dtype}")
    if a.optimizer is None or b.optimizer is None:
        return a if a.optimizer else b
    return (
        a
        if a.optimizer == b.optimizer
        else replace(a, optimizer=merge_optimizers(a, a.optimizer, b.optimizer))
    )


def merge_optimizers(entry: Entry, a: OptimizerRecord, b: OptimizerRecord) -> OptimizerRecord:
    if (a.kind, a.slots) != (b.kind, b.slots):
        raise _disagreement(entry, "optimizer", f"{a.kind} {list(a.slots)}", f"{b.kind} {list(b.slots)}")
    for name in {**a.hyperparameters, **b.hyperparameters}:
        if not same_value(ours := a.hyperparameters.get(name), theirs := b.hyperparameters.get(name)):
            raise _disagreement(entry, name, ours, theirs)
    if a.step != b.step and a.uses_step:
        raise _disagreement(entry, "optimizer step", a.step, b.step)
    if a.values != b.values and not a.fused:
        raise _disagreement(entry, "optimizer state", a.values, b.values)
    # A fused kernel's own values are running maxima over its rows.
    values = {name: max(value, b.values[name]) for name, value in a.values.items()} if a.fused else a.values
    return replace(a, step=max((s for s in (a.step, b.step) if s is not None), default=None), values=values)


def _disagreement(entry: Entry, what: str, ours: object, theirs: object) -> UsageError:
    return UsageError(f"the ranks disagree on its {what}: {ours} and {theirs}", table=entry.key)
