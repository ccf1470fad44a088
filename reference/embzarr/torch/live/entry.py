"""A model's state on one rank, as views of its live memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from embzarr.array.source import ArraySource, Regrouped
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.entries import Entry
from embzarr.format.geometry import Box, Shape
from embzarr.format.optimizer import SLOT_AXES, SLOT_TYPES, OptimizerRecord, is_by_row
from embzarr.torch.live.hooks import HookedModule
from embzarr.torch.live.optimizer import LiveOptimizer
from embzarr.torch.live.shards import LocalShard
from embzarr.torch.live.staging import ReadRequest, Request

Shards = dict[str, list[LocalShard]]
SHARD_VALUES = "by_shard"
"""In a fused optimizer's `values`: for each box, those of its own kernel. Saved only where they differ."""


class OptimizerTraits(NamedTuple):
    """What rank 0 needs to know of an optimizer on any rank, beside its record."""

    decay_modes: tuple[str, ...] = ()
    """The kinds of weight decay that it can be set to."""
    settings: frozenset[str] | None = None
    """The hyperparameters that a user chooses, as opposed to counters. None if all are."""
    kinds: tuple[str, ...] = ()
    """Those that it may be saved as. A subclass of a known optimizer need not keep that one's state."""


class OptimizerAdapter(ABC):
    """Whatever optimizes one entry on this rank: a torch optimizer or a fused kernel."""

    groups: list[Hashable]
    """The kernels or parameter groups, whose members share their hyperparameters."""
    param_groups: list[dict[str, Any]]
    """Those in which a scheduler would set the entry's lr."""
    traits: OptimizerTraits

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

    def shard_state(self) -> dict[str, Any]:
        """What it keeps for this rank's shards alone."""
        return {}

    def set_shard_state(self, values: Mapping[str, Any]) -> None:
        """Called after `install_state`, if this rank has the shards that it had."""
        return


class RowChange(NamedTuple):
    """How the rows of a saved array differ from the live one's."""

    saved_rows: int
    rows: int
    table: str | None
    """The key of the table whose ids move them. None if they keep their numbers."""


@dataclass
class ReadPlan:
    """What one rank will do to load, all of it worked out before the model is touched."""

    before_reading: list[Callable[[], object]] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    by_id: dict[int, str] = field(default_factory=dict)
    """By its place in `requests`, the table whose ids will say which rows a request moves."""
    cleared: set[int] = field(default_factory=set)
    """The places of the requests whose memory is cleared first, and so must be read whole."""
    after_reading: list[Callable[[], object]] = field(default_factory=list)
    """These run after a failed read too."""
    evictions: dict[tuple[str, int], int] = field(default_factory=dict)
    """How many ids found no room, by table and shard."""
    objects: list[Callable[[], object]] = field(default_factory=list)
    """Calls of the job's own `load_state_dict` and the like, in order, once the model is filled."""
    keeps_rows: bool = False
    """Where the load is free to choose, an id stays in the row that it has, which then need not be read."""

    def add(self, request: Request, change: RowChange | None = None) -> None:
        if change and change.table:
            self.by_id[len(self.requests)] = change.table
        self.requests.append(request)

    def read(
        self, source: ArraySource, shards: Iterable[LocalShard], change: RowChange | None = None
    ) -> None:
        for shard in shards:
            self.add(ReadRequest(source, shard), change)


@dataclass
class LiveEntry:
    entry: Entry
    arrays: Shards
    """This rank's shards of each array, by its path in the entry."""
    parameter: torch.Tensor | None = None
    """What a torch optimizer would hold. None for a buffer."""
    owner: tuple[nn.Module, str] | None = None
    """The module that has it, and its name there."""
    column_bounds: Shape = ()
    stacked: bool = False
    """The parameter is this rank's shards, one below the other."""
    optimizer: OptimizerAdapter | None = None
    traits: OptimizerTraits = field(default_factory=OptimizerTraits)
    """Those of `optimizer`, which does not travel to other ranks."""
    is_buffer: bool = False
    unsynced: tuple[str, ...] = ()
    """Arrays that nothing keeps equal between replicas, so that each replica's may have to be saved."""
    is_serving: bool = False
    """It takes values of any floating type, and cannot be saved."""

    @property
    def shards(self) -> list[LocalShard]:
        return self.arrays.get(self.entry.value_path, [])

    @property
    def boxes(self) -> list[list[int]]:
        """The offsets and then the sizes of each of this rank's shards."""
        return [[*each.box.offsets, *each.box.sizes] for each in self.shards]

    @property
    def wants_optimizer(self) -> bool:
        """Whether it takes gradients on this rank, and no given optimizer has it."""
        is_trainable = self.parameter is not None and self.parameter.requires_grad
        return is_trainable and bool(self.shards) and not self.optimizer

    def block_shard(self, weight: LocalShard, values: torch.Tensor) -> LocalShard:
        """Place a weight shard's per-row state in the [rows, blocks] array."""
        block = self.column_bounds.index(weight.box.offsets[1])
        height = weight.box.sizes[0]
        return LocalShard(Box((weight.box.offsets[0], block), (height, 1)), values.view(height, 1))

    def captured(self) -> "LiveEntry":
        """As it is now, with its optimizer's record and slots, and no other tie to the model."""
        entry, arrays, unsynced, traits = self.entry, self.arrays, self.unsynced, self.traits
        if self.optimizer:
            record, slots = self.optimizer.capture()
            is_extended = not record.values.keys().isdisjoint((SLOT_TYPES, SLOT_AXES))
            entry = replace(entry, optimizer=record, has_extended_state=is_extended)
            traits = self.optimizer.traits
            arrays = arrays | {record.slot_path(name): shards for name, shards in slots.items()}
            unsynced += tuple(map(record.slot_path, self.optimizer.unsynced_slots(record)))
        return LiveEntry(
            entry,
            arrays,
            column_bounds=self.column_bounds,
            stacked=self.stacked,
            traits=traits,
            is_buffer=self.is_buffer,
            unsynced=unsynced,
            is_serving=self.is_serving,
        )

    def plan_reads(
        self, stored: StoredEntry, with_state: bool, change: RowChange | None, plan: ReadPlan
    ) -> None:
        self.read_values(stored.values(), change, plan)
        for source, shards, by_row in self.slots(stored, with_state):
            plan.read(source, shards, change if by_row else None)

    def read_values(self, source: ArraySource, change: RowChange | None, plan: ReadPlan) -> None:
        plan.read(source, self.shards, change)

    def slots(
        self, stored: StoredEntry, with_state: bool
    ) -> Iterator[tuple[ArraySource, list[LocalShard], bool]]:
        """For each: where from, where to, and whether it is kept per row."""
        saved = stored.entry
        if with_state and self.optimizer and saved.optimizer:
            memory = self.optimizer.allocate_state(saved)
            for name, slot in saved.optimizer.slots.items():
                source: ArraySource = stored.slot(name)
                if slot.column_bounds and slot.column_bounds != self.column_bounds:
                    source = Regrouped(source, slot.column_bounds, self.column_bounds)
                yield source, memory[name], bool(slot.column_bounds) or is_by_row(slot.shape, saved.shape)

    def shard_state(self) -> dict[str, Any]:
        """What it keeps for this rank's shards, outside any array."""
        values = self.optimizer.shard_state() if self.optimizer else {}
        return {"optimizer": values} if values else {}

    def plan_shard_state(
        self,
        stored: StoredEntry,
        own: Mapping[str, Any] | None,
        everyone: Iterable[Mapping[str, Any]],
        plan: ReadPlan,
    ) -> None:
        """`own` is what this rank saved, if it has the same shards. `everyone` reads what each rank saved."""
        if own and self.optimizer and "optimizer" in own:
            plan.objects.append(partial(self.optimizer.set_shard_state, own["optimizer"]))

    def untrained_parameters(self) -> list[torch.Tensor]:
        """Parameters that an optimizer may list, but that are saved as part of this entry."""
        return []


@dataclass
class LiveModel:
    module: nn.Module
    """With no wrappers."""
    entries: dict[str, LiveEntry] = field(default_factory=dict)
    extra_state: dict[str, nn.Module] = field(default_factory=dict)
    """The modules that have `get_extra_state`, by key."""
    hooked: list[HookedModule] = field(default_factory=list)
    """The outermost modules that customise their `state_dict` or its loading."""
    metrics: dict[str, nn.Module] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The parameters and buffers themselves, by key."""
    skipped: list[str] = field(default_factory=list)
    """The keys and modules that `skip=` left out."""
    optimizers: list[Any] = field(default_factory=list)
    """Every optimizer within the argument."""
    torch_optimizers: list[LiveOptimizer] = field(default_factory=list)
    """Those that may hold state of their own, each after those that it wraps."""
    has_fused_optimizer: bool = False
    before_load: list[Callable[[], object]] = field(default_factory=list)
    """Checks that may refuse a load."""
    after_load: list[Callable[[], object]] = field(default_factory=list)

    def parameter_keys(self) -> dict[int, str]:
        """By the id of each parameter, the key of its entry."""
        return {id(each.parameter): key for key, each in self.entries.items() if each.parameter is not None}

    @property
    def other_keys(self) -> list[str]:
        """Those that are no entry's, and the modules that may have more."""
        hooked = [each.prefix.rstrip(".") for each in self.hooked if each.prefix]
        return [*self.extra_state, *self.skipped, *self.metrics, *hooked]
