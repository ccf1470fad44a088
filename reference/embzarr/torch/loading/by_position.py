"""Optimizer state that an import kept under the positions by which `torch.save` keys it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import MismatchError
from embzarr.format.entries import OPTIMIZER_PREFIX
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord, Slot, from_torch_group
from embzarr.format.root import Listing
from embzarr.messages import Note
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.loading.optimizers import RestorePlan
from embzarr.torch.report import LoadReport

Layout = Sequence[Sequence[str | None]]
"""The key at each position of each of an optimizer's groups."""


class Position(NamedTuple):
    listing: Listing | None
    """The entry that has its state, if it had any."""
    group: Mapping[str, Any]
    kind: str
    """That of the live optimizer, as a state dict does not say."""


class _Saved(NamedTuple):
    name: str
    groups: list[dict[str, Any]]
    is_stateless: bool


def match_positions(
    metadata: Any,
    listings: Sequence[Listing],
    layouts: Sequence[Layout],
    entries: Mapping[str, LiveEntry],
    may_reset: bool,
) -> dict[str, Position]:
    """By live key. Optimizers pair up in their order, among those whose groups have the same sizes."""
    by_key = {listing.key: listing for listing in listings}
    unpaired, positions = list(layouts), {}
    for name, groups, is_stateless in _optimizers_in(metadata):
        sizes = [len(group["params"]) for group in groups]
        layout = next((each for each in unpaired if list(map(len, each)) == sizes), None)
        prefix = f"{OPTIMIZER_PREFIX}{name}.state." if name else f"{OPTIMIZER_PREFIX}state."
        has_state = any(key.startswith(prefix) for key in by_key)
        if layout is None or not (has_state or is_stateless):
            if unpaired and has_state and not may_reset:
                raise MismatchError(
                    f"the imported optimizer {name!r} keeps its state by position, in groups of {sizes} "
                    f"parameters, and the live one has {list(map(len, unpaired[0]))}; build it as it was "
                    "built then, or pass reset_optimizer=True to start it afresh"
                )
            continue
        unpaired.remove(layout)
        for group, keys in zip(groups, layout, strict=True):
            for position, key in zip(group["params"], keys, strict=True):
                if key and (live := entries[key].entry.optimizer):
                    positions[key] = Position(by_key.get(f"{prefix}{position}"), group, live.kind)
    return positions


def _optimizers_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[_Saved]:
    """An import leaves each optimizer's groups in the metadata, at the place where it found them."""
    groups = value.get("param_groups") if isinstance(value, Mapping) else None
    if isinstance(groups, list) and all(_has_positions(group) for group in groups):
        yield _Saved(".".join(path), groups, value.get("state") == {})
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            yield from _optimizers_in(item, (*path, str(name)))


def _has_positions(group: Any) -> bool:
    positions = group.get("params") if isinstance(group, dict) else None
    return isinstance(positions, list) and all(type(each) is int for each in positions)


def with_state_at(stored: StoredEntry, state: StoredEntry | None, position: Position) -> StoredEntry:
    """The entry as it would be had the import known whose state this is."""
    kind, shape = position.kind, stored.entry.shape
    found = state.entry.optimizer if state and state.entry.optimizer else OptimizerRecord("")
    slots = {name: Slot(slot.shape, slot.dtype) for name, slot in found.slots.items()}
    for name in KINDS.get(kind, OTHER_KIND).per_block:
        if name in slots and slots[name].shape == (shape[0], 1):
            slots[name] = slots[name]._replace(column_bounds=(0, shape[1]))
    record = OptimizerRecord(
        kind, from_torch_group(kind, position.group), found.step, slots, found.values, False
    )
    # An unknown optimizer's arrays may have any shape, but one should have the parameter's lengths.
    shapes = [each.shape for each in slots.values() if each.shape]
    is_related = not shapes or any({*each} <= {1, *shape} or each == (math.prod(shape),) for each in shapes)
    if next(record.check(shape), None) or not is_related:
        # No live optimizer is of this kind, so the load refuses it in these words.
        held = ", ".join(f"{name} of {slot.shape}" for name, slot in slots.items())
        record = replace(record, kind=f"an optimizer that has {held} at its position")
    arrays = {record.slot_path(name): state.slot(name) for name in slots} if state else {}
    return stored.with_entry(replace(stored.entry, optimizer=record)).with_arrays(arrays)


def report_matches(
    positions: Mapping[str, Position], restores: Mapping[str, RestorePlan], report: LoadReport
) -> None:
    used = {
        each.listing.key: key for key, each in positions.items() if each.listing and restores[key].restore
    }
    report.skipped = [note for note in report.skipped if note.key not in used]
    report.converted += [
        Note(key, "its imported optimizer state was matched by position") for key in used.values()
    ]
