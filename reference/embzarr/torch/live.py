"""A model's state on one rank, as views of its live memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from embzarr.array.source import ArraySource, Regrouped
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.entries import Entry
from embzarr.format.geometry import Box, Shape
from embzarr.format.optimizer import OptimizerRecord
from embzarr.messages import Note
from embzarr.torch.hooks import HookedModule
from embzarr.torch.shards import LocalShard
from embzarr.torch.staging import ReadRequest, Request

Shards = dict[str, list[LocalShard]]


class OptimizerAdapter(ABC):
    """Whatever optimizes one entry on this rank: a torch optimizer or a fused kernel."""

    groups: list[Hashable]
    """The kernels or parameter groups, whose members share their hyperparameters."""
    param_groups: list[dict[str, Any]]
    """Those in which a scheduler would set the entry's lr."""
    decay_modes: tuple[str, ...]
    """The kinds of weight decay that it can be set to."""

    @abstractmethod
    def capture(self) -> tuple[OptimizerRecord, Shards]:
        """The record, and this rank's shards of each slot."""

    @abstractmethod
    def allocate_state(self, saved: Entry) -> Shards:
        """The memory that the saved slots will fill. Changes nothing yet."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def install_state(self, saved: OptimizerRecord | None, step: int | None) -> None:
        """Make the memory from `allocate_state`, now filled, the live state."""

    @abstractmethod
    def set_hyperparameters(self, values: Mapping[str, Any]) -> None: ...

    def unsynced_slots(self, record: OptimizerRecord) -> list[str]:
        """The slots that nothing keeps equal between replicas."""
        return []


@dataclass
class ReadPlan:
    """What one rank will do to load, all of it worked out before the model is touched."""

    requests: list[Request] = field(default_factory=list)
    after_reading: list[Callable[[], object]] = field(default_factory=list)
    """These run after a failed read too."""
    evictions: dict[tuple[str, int], int] = field(default_factory=dict)
    """How many ids found no room, by table and shard."""
    warnings: list[Callable[[], list[Note]]] = field(default_factory=list)
    """Called once the requests have run."""
    objects: list[Callable[[], object]] = field(default_factory=list)
    """Calls of the job's own `load_state_dict` and the like, in order, once the model is filled."""


@dataclass
class LiveEntry:
    entry: Entry
    arrays: Shards
    """This rank's shards of each array, by its path in the entry."""
    parameter: torch.Tensor | None = None
    """What a torch optimizer would hold. None for a buffer."""
    column_bounds: Shape = ()
    stacked: bool = False
    """The parameter is this rank's shards, one below the other."""
    optimizer: OptimizerAdapter | None = None
    decay_modes: tuple[str, ...] = ()
    """Those of `optimizer`, which does not travel to other ranks."""
    is_buffer: bool = False
    """A buffer may differ between ranks, and the lowest rank's is saved."""
    unsynced: tuple[str, ...] = ()
    """Arrays that nothing keeps equal between replicas. The first replica's are saved, with a warning."""
    is_serving: bool = False
    """It takes values of any floating type, and cannot be saved."""

    @property
    def shards(self) -> list[LocalShard]:
        return self.arrays.get(self.entry.value_path, [])

    def block_shard(self, weight: LocalShard, values: torch.Tensor) -> LocalShard:
        """Place a weight shard's per-row state in the [rows, blocks] array."""
        block = self.column_bounds.index(weight.box.offsets[1])
        height = weight.box.sizes[0]
        return LocalShard(Box((weight.box.offsets[0], block), (height, 1)), values.view(height, 1))

    def captured(self) -> "LiveEntry":
        """As it is now, with its optimizer's record and slots, and no other tie to the model."""
        entry, arrays, unsynced, decay_modes = self.entry, self.arrays, self.unsynced, self.decay_modes
        if self.optimizer:
            record, slots = self.optimizer.capture()
            entry, decay_modes = replace(entry, optimizer=record), self.optimizer.decay_modes
            arrays = arrays | {record.slot_path(name): shards for name, shards in slots.items()}
            unsynced += tuple(map(record.slot_path, self.optimizer.unsynced_slots(record)))
        return LiveEntry(
            entry,
            arrays,
            column_bounds=self.column_bounds,
            stacked=self.stacked,
            decay_modes=decay_modes,
            is_buffer=self.is_buffer,
            unsynced=unsynced,
            is_serving=self.is_serving,
        )

    def plan_reads(self, stored: StoredEntry, with_state: bool, plan: ReadPlan) -> None:
        for source, shards, _ in self.sources(stored, with_state):
            plan.requests += [ReadRequest(source, shard) for shard in shards]

    def sources(
        self, stored: StoredEntry, with_state: bool
    ) -> Iterator[tuple[ArraySource, list[LocalShard], bool]]:
        """The values and each slot: where from, where to, and whether it is kept per row."""
        yield stored.values(), self.shards, True
        saved = stored.entry
        if with_state and self.optimizer and saved.optimizer:
            memory = self.optimizer.allocate_state(saved)
            for name, slot in saved.optimizer.slots.items():
                source: ArraySource = stored.slot(name)
                if slot.column_bounds and slot.column_bounds != self.column_bounds:
                    source = Regrouped(source, slot.column_bounds, self.column_bounds)
                yield source, memory[name], slot.shape[:1] == saved.shape[:1]

    def untrained_parameters(self) -> list[torch.Tensor]:
        """Parameters that an optimizer may list, but that are saved as part of this entry."""
        return []


@dataclass
class LiveModel:
    entries: dict[str, LiveEntry] = field(default_factory=dict)
    extra_state: dict[str, nn.Module] = field(default_factory=dict)
    """The modules that have `get_extra_state`, by key."""
    hooked: list[HookedModule] = field(default_factory=list)
    """The outermost modules that customise their `state_dict` or its loading."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The parameters and buffers themselves, by key."""
    skipped: list[str] = field(default_factory=list)
    """The keys and modules that `skip=` left out."""
    optimizers: list[Any] = field(default_factory=list)
    """Every optimizer within the argument."""
    before_load: list[Callable[[], object]] = field(default_factory=list)
    """Checks that may refuse a load."""
    after_load: list[Callable[[], object]] = field(default_factory=list)
