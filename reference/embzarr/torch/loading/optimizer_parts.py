"""Place the saved parts of optimizers' state in the live ones, or say which of them have no place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from embzarr.array.source import InMemory
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Shape
from embzarr.format.optimizer import is_by_row, is_free_of_rows
from embzarr.format.state import OPTIMIZERS, PER_RANK, TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.messages import Note
from embzarr.torch.adapters.optimizer_parts import KeyedOptimizers, Part, has_elements, is_cut_up
from embzarr.torch.adapters.optimizers import optimizers_left_out
from embzarr.torch.adapters.torch_optimizer import is_copy_of
from embzarr.torch.live.entry import LiveModel, ReadPlan, RowChange
from embzarr.torch.live.job import Job
from embzarr.torch.live.optimizer import LiveOptimizer, groups_of, is_builtin
from embzarr.torch.live.plain_data import TYPE, Decoder, SavedTensor, tensors_in
from embzarr.torch.live.shards import local_shards
from embzarr.torch.live.tensors import has_leaves, on_host
from embzarr.torch.loading.optimizers import Misfit, RestorePlan
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.report import LoadReport


@dataclass
class SavedParts:
    values: Mapping[str, Part]
    """The shared ones, and this rank's own if the world size is the same."""
    per_rank: Mapping[str, Sequence[str]]
    """The keys of each part that was saved per rank."""
    is_same_world: bool

    @property
    def keys(self) -> dict[str, Sequence[str]]:
        return {name: part["keys"] for name, part in self.values.items()} | dict(self.per_rank)


def saved_parts(state: StoredState | None, collective: Collective) -> SavedParts:
    """Their tensors are left unread."""
    if not state or OPTIMIZERS not in state.manifest.values:
        return SavedParts({}, {}, True)

    def held(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
        if array.tag != TENSOR:
            return on_host(array, values, dtype, path)
        return SavedTensor(InMemory(values, dtype), "device" in array.body)

    def unread(array: Tagged, stored: StoredEntry, _: Path) -> SavedTensor | None:
        return SavedTensor(stored.values(), "device" in array.body) if array.tag == TENSOR else None

    values = state.value(OPTIMIZERS, held, unread)
    per_rank, is_same_world = values.pop(PER_RANK), state.manifest.world_size == collective.size
    if per_rank and is_same_world:
        values |= state.rank_value(OPTIMIZERS, collective.rank, held)
    return SavedParts(values, per_rank, is_same_world)


@dataclass
class OptimizerPlanner:
    """Places the saved parts in one rank's optimizers. Nothing changes before `apply`."""

    live: LiveModel
    saved: SavedParts
    live_keys: Mapping[str, str]
    """By saved key, for the entries that are loaded."""
    restores: Mapping[str, RestorePlan]
    changes: Mapping[str, RowChange]
    keeps_settings: bool
    _steps: list[Callable[[], object]] = field(default_factory=list)
    _rests: dict[LiveOptimizer, Any] = field(default_factory=dict)
    _copies: list[tuple[Any, torch.Tensor, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._optimizers = KeyedOptimizers(self.live)

    def _restored(self, saved_keys: Sequence[str]) -> list[str]:
        keys = (self.live_keys.get(key) for key in saved_keys)
        return [key for key in keys if key and key in self.restores and self.restores[key].restore]

    def _is_wanted(self, saved_keys: Sequence[str]) -> bool:
        """Whether to load a part. One that holds master weights is for parameters that have no record."""
        keys = {self.live_keys.get(key) for key in saved_keys} - self.restores.keys()
        roots = (each for each in self.live.torch_optimizers if each.is_root)
        return bool(self._restored(saved_keys)) or any(keys & set(self._optimizers.keys_of(e)) for e in roots)

    def _member_for(self, name: str) -> LiveOptimizer | None:
        """A part is named `optimizer:CLASS:KEY`, with a "+" for each earlier one of that name."""
        keys = {self.live_keys.get(key) for key in self.saved.keys[name]}
        alike = [
            each
            for each in self.live.torch_optimizers
            if each.name == name.split(":")[1] and keys & set(self._optimizers.keys_of(each))
        ]
        number = len(name) - len(name.rstrip("+"))
        return alike[number] if number < len(alike) else None

    def misfits(self, stored: Mapping[str, StoredEntry]) -> Iterator[Misfit]:
        """What cannot be placed on this rank."""
        for key, adapter in self._optimizers.adapters.items():
            if key in stored and self.restores[key].restore and (fault := adapter.misfit(stored[key].entry)):
                yield Misfit(key, fault, (key,))
        claimed: set[LiveOptimizer] = set()
        for name, saved_keys in self.saved.keys.items():
            if not self._is_wanted(saved_keys):
                continue
            keys, part = self._restored(saved_keys), self.saved.values.get(name)
            if name.startswith("parameter:"):
                if keys and (fault := self._parameter_fault(name, part, keys[0])):
                    yield Misfit(keys[0], f"its optimizer's state {_names(part)}{fault}", (keys[0],), name)
                continue
            member = self._member_for(name)
            fault = self._optimizer_fault(name, part, member)
            ours = {*self._optimizers.keys_of(member)} if member else {*keys}
            if member in claimed or any(key in self.live.entries and key not in ours for key in keys):
                fault = "was for other parameters than the optimizer has now"
            if member:
                claimed.add(member)
            if fault:
                reset = [key for key in keys if member and self._optimizers.is_trainer(member, key)]
                yield Misfit(name.split(":")[1], f"this optimizer's own state {fault}", tuple(reset), name)
        for member in (each for each in self.live.torch_optimizers if each not in claimed):
            own = self._optimizers.own_values(member).keys() - {"group_values", "is_flat"}
            plans = [self.restores[key] for key in self._optimizers.keys_of(member) if key in self.restores]
            if own and any(plan.restore and plan.has_trained for plan in plans):
                yield Misfit(
                    member.name, "this optimizer has state of its own, and the checkpoint has none for it"
                )

    def _rank_fault(self, name: str, part: Part | None) -> str | None:
        if name not in self.saved.per_rank:
            return None
        now = {key: self.live_keys.get(key) for key in self.saved.per_rank[name]}
        held = {key: self.live.entries[ours].boxes for key, ours in now.items() if ours in self.live.entries}
        if self.saved.is_same_world and (
            not part or all(held[key] == part["shards"].get(key, []) for key in held)
        ):
            return None
        return "was saved for each rank's own shard, and has no place under another plan or world size"

    def _parameter_fault(self, name: str, part: Part | None, key: str) -> str | None:
        live = self.live.entries.get(key)
        if fault := self._rank_fault(name, part):
            return fault
        if not part or not live or not live.optimizer:
            return None
        if key not in self._optimizers.adapters:
            return "has no place in a fused kernel"
        return self._tensor_fault(name, part, [key])

    def _optimizer_fault(self, name: str, part: Part | None, member: LiveOptimizer | None) -> str | None:
        if fault := self._rank_fault(name, part):
            return fault
        keys = [self.live_keys[key] for key in self.saved.keys[name] if key in self.live_keys]
        if not part or not any(key in self.live.entries and self.live.entries[key].shards for key in keys):
            return None
        if not member:
            return "has no place, as no such optimizer was passed"
        then = [[self.live_keys.get(key, "") if key else None for key in group] for group in part["groups"]]
        now = self._optimizers.layout(member)
        if "is_flat" in part and any(key in self.changes for key in keys):
            return "has all its parameters in one vector, and the rows of some have changed"
        is_by_position = "is_flat" in part or any(
            _is_by_position(part.get(n)) for n in ("state", "state_dict")
        )
        if then != now and is_by_position:
            return "is kept by position, and the parameters that are loaded, or their groups, have changed"
        if any(len(self._groups_for(part, group)) > 1 for group in now):
            return "was kept for groups that have now been joined"
        if "state_dict" in part and not (member.own_dict and member.own_dict.fits(part["state_dict"])):
            return "came from a state_dict() or a hook that this optimizer does not have"
        return self._tensor_fault(name, part, keys)

    def _groups_for(self, part: Part, keys: Sequence[str | None]) -> list[Any]:
        """The saved values of the groups that a live group has parameters of."""
        pairs = zip(part["groups"], part.get("group_values", ()), strict=False)
        return [
            values
            for group, values in pairs
            if values and {self.live_keys.get(k, "") for k in group} & {*keys}
        ]

    def _tensor_fault(self, name: str, part: Part, keys: Sequence[str]) -> str | None:
        for node in filter(has_elements, tensors_in(part)):
            owners = [self.live_keys.get(node["of"])] if node["of"] else keys
            for key in owners:
                if key not in self.live.entries:
                    continue
                if name not in self.saved.per_rank and is_cut_up(self.live.entries[key]):
                    return "cannot be cut to fit this plan's shards"
                if key in self.changes and not self._can_follow(name, node, key):
                    return f"does not say which of its values belong to which rows of {key!r}"
        return None

    def _can_follow(self, name: str, node: Mapping[str, Any], key: str) -> bool:
        if name in self.saved.per_rank or node[TYPE] != "tensor" or not node["of"]:
            return False
        shape, whole = tuple(node["shape"]), self._saved_shape(key)
        return is_by_row(shape, whole) or is_free_of_rows(shape, whole)

    def _saved_shape(self, key: str) -> Shape:
        """Of an entry whose rows change."""
        return (self.changes[key].saved_rows, *self.live.entries[key].entry.shape[1:])

    def plan(self, plan: ReadPlan, dropped: Sequence[str]) -> None:
        """`dropped` has the names of the parts that some rank could not place."""
        loaded = set()
        for name, part in self.saved.values.items():
            if name in dropped or not self._is_wanted(part["keys"]):
                continue
            if name.startswith("parameter:"):
                if (key := self.live_keys[part["keys"][0]]) in self._optimizers.adapters:
                    self._plan_parameter(plan, part, key)
            elif member := self._member_for(name):
                loaded.add(member)
                self._plan_optimizer(plan, part, member)
        for member in self.live.torch_optimizers:
            if member not in loaded and not is_builtin(type(member.optimizer)):
                self._plan_fresh_start(member)

    def _decoder(self, plan: ReadPlan, member: LiveOptimizer) -> Decoder:
        ours = set(self._optimizers.keys_of(member))
        entries = {saved: self.live.entries[key] for saved, key in self.live_keys.items() if key in ours}
        parameters = {key: each.parameter for key, each in entries.items() if each.parameter is not None}

        def change_for(node: Mapping[str, Any]) -> RowChange | None:
            if node["of"] not in entries:
                return None
            key = self.live_keys[node["of"]]
            if key in self.changes and is_by_row(tuple(node["shape"]), self._saved_shape(key)):
                return self.changes[key]
            return None

        def shape_for(node: Mapping[str, Any]) -> Shape:
            change = change_for(node)
            return (change.rows, *node["shape"][1:]) if change else tuple(node["shape"])

        def fill(node: Mapping[str, Any], tensor: torch.Tensor, is_live: bool) -> None:
            change = change_for(node)
            if change and is_live and not is_copy_of(tensor, parameters[node["of"]]):
                plan.before_reading.append(tensor.zero_)
            first = len(plan.requests)
            plan.read(node["value"].source, local_shards(tensor, member.name), change)
            if change:
                plan.cleared.update(range(first, len(plan.requests)))

        return Decoder(parameters, shape_for, fill, self._steps)

    def _plan_parameter(self, plan: ReadPlan, part: Part, key: str) -> None:
        adapter, parameter = self._optimizers.adapters[key], self.live.entries[key].parameter
        value = self._decoder(plan, adapter.member).value(part["state"], adapter.other_state())

        def install() -> None:
            states = adapter.member.states
            if not isinstance(value, dict):
                states[parameter] = value
                return
            states.setdefault(parameter, {}).update(value)
            for name, (first_key, first_name) in part.get("same_as", {}).items():
                other = self.live_keys.get(first_key)
                if other in self._optimizers.adapters:
                    theirs = self._optimizers.adapters[other].member.states
                    held = theirs.get(self.live.entries[other].parameter, {})
                    states[parameter][name] = held.get(first_name, states[parameter][name])

        self._steps.append(install)

    def _plan_optimizer(self, plan: ReadPlan, part: Part, member: LiveOptimizer) -> None:
        decoder, live = self._decoder(plan, member), self._optimizers.own_values(member)
        states = decoder.value(part.get("state", {}), live.get("state"))
        for saved_key, data in part.get("by_key", {}).items():
            if (parameter := decoder.parameters.get(saved_key)) is not None:
                states[parameter] = decoder.value(data, member.states.get(parameter))
        self._steps += [partial(_forget_loose_state, member), partial(member.states.update, states)]
        for group, keys in zip(member.groups, self._optimizers.layout(member), strict=True):
            for data in self._groups_for(part, keys):
                kept = [name for name in data if self.keeps_settings and member.is_setting(name)]
                values = decoder.value({name: data[name] for name in data if name not in kept}, group)
                self._steps.append(partial(group.update, values))
        if "state_dict" in part:
            self._rests[member] = decoder.value(part["state_dict"], live.get("state_dict"))

    def _plan_fresh_start(self, member: LiveOptimizer) -> None:
        """Copies of the weights that were made before the load would pull the loaded ones back."""
        keys = [key for key in self._optimizers.keys_of(member) if key in self.restores]
        held = getattr(member.optimizer, "state", {})
        restored = {
            key for key in keys if self.restores[key].has_trained and self._optimizers.is_trainer(member, key)
        }
        parameters = [self.live.entries[key].parameter for key in keys if key not in restored]
        states = [
            (each, held[each]) for each in parameters if each is not None and isinstance(held.get(each), dict)
        ]
        # Where the weights are zeros, only another parameter shows whether state of that name is a copy.
        names = {name for each, state in states for name in state if is_copy_of(state[name], each)}
        self._copies += [
            (member.optimizer, each, name) for each, state in states for name in names & state.keys()
        ]
        has_stepped = any(isinstance(place, torch.Tensor) for place in member.states)
        if keys and has_stepped and not any(self.restores[key].has_trained for key in keys):
            self._steps.append(partial(_forget_if_empty, member))

    def apply(self) -> None:
        """Once the records are in place."""
        for step in self._steps:
            step()
        loaded = set(self.live_keys.values())
        for member in self.live.torch_optimizers:
            if member.is_root and loaded.intersection(self._optimizers.keys_of(member)):
                self._load_own_dict(member)
        for optimizer, parameter, name in self._copies:
            if name in optimizer.state.get(parameter, {}):
                optimizer.state[parameter][name].copy_(parameter)

    def _load_own_dict(self, root: LiveOptimizer) -> None:
        assert root.own_dict
        members = [each for each in self.live.torch_optimizers if each.own_dict is root.own_dict]
        settings = [
            (group, {name: value for name, value in group.items() if member.is_setting(name)})
            for member in members
            if self.keeps_settings
            for group in groups_of(member.optimizer)
        ]
        everyone = [*self.live.optimizers, *(each.optimizer for each in members)]
        root.own_dict.load(self._rests.get(root, root.own_dict.rest()), everyone)
        for group, values in settings:
            group.update(values)
        for adapter in self._optimizers.adapters.values():
            if adapter.member in members:
                adapter.undo_casts()


def _forget_loose_state(member: LiveOptimizer) -> None:
    """That which is kept under no parameter."""
    for place in [place for place in member.states if not isinstance(place, torch.Tensor)]:
        del member.states[place]


def _forget_if_empty(member: LiveOptimizer) -> None:
    """An optimizer that is back before its first step has counted nothing."""
    if not any(state for place, state in member.states.items() if isinstance(place, torch.Tensor)):
        _forget_loose_state(member)


def _is_by_position(data: Any) -> bool:
    """Whether it may depend on the order of the parameters, as anything but named numbers may."""
    if isinstance(data, dict) and TYPE in data:
        return data[TYPE] not in ("dtype", "device", "enum", "generator") and (
            "shape" not in data or has_elements(data)
        )
    if isinstance(data, dict):
        return any(not isinstance(name, str) or _is_by_position(item) for name, item in data.items())
    return isinstance(data, list | tuple) and has_leaves(data)


def _names(part: Part | None) -> str:
    state = part["state"] if part else None
    if not isinstance(state, dict) or not state or TYPE in state:
        return ""
    return ", ".join(map(repr, state)) + " "


def unpassed(
    job: Job, live: LiveModel, stored: Mapping[str, StoredEntry], report: LoadReport
) -> Iterator[Misfit]:
    """The entries whose saved state would be lost only because their optimizer was not passed."""
    records = {
        key: record
        for key, each in live.entries.items()
        if each.wants_optimizer and key in stored and (record := stored[key].entry.optimizer) and record.slots
    }
    left_out = optimizers_left_out(job, live, [live.entries[key] for key in records])
    for key, record in records.items():
        is_torchrec_table = live.entries[key].stacked
        if key in left_out or (record.fused and is_torchrec_table and live.has_fused_optimizer):
            yield Misfit(key, "its saved state has no optimizer to go to. Pass the one that trains it too")
        elif is_torchrec_table and job.optimizer is None:
            advice = "pass the optimizer that trains it, or weights_only=True"
            report.warnings.append(Note(key, f"its saved {record.kind} state was not loaded; {advice}"))
