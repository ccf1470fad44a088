"""What optimizers keep beyond the canonical records: its capture, and how a load places it.

It is saved in parts: one for each parameter that has such state, and one for each optimizer that has any of
its own. A part that every rank holds alike is shared, and can follow a new plan. Any other is kept per rank.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from embzarr.array.source import InMemory
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX
from embzarr.format.geometry import Shape
from embzarr.format.optimizer import is_by_row, is_free_of_rows
from embzarr.format.state import OPTIMIZERS, PER_RANK, TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.torch.collective import Collective
from embzarr.torch.live import LiveEntry, LiveModel, ReadPlan, RowChange
from embzarr.torch.live_optimizer import LiveOptimizer, groups_of, is_builtin
from embzarr.torch.plain_data import TYPE, Decoder, Encoder, SavedTensor, tensors_in
from embzarr.torch.resume import Misfit, RestorePlan
from embzarr.torch.shards import local_shards
from embzarr.torch.tensors import has_leaves, memory_in, on_host, tensors_within
from embzarr.torch.torch_adapter import TorchAdapter, is_copy_of, other_group_values

Part = dict[str, Any]
"""As SPEC.md describes it."""


class CapturedPart(NamedTuple):
    shared: Part | None
    """None if it means something only on this rank."""
    own: Callable[[], Part]
    keys: list[str]


class _Optimizers:
    """One rank's torch optimizers, with the keys of their parameters."""

    def __init__(self, live: LiveModel) -> None:
        self.live = live
        self.keys = {id(e.parameter): key for key, e in live.entries.items() if e.parameter is not None}
        self.adapters = {
            key: each.optimizer
            for key, each in live.entries.items()
            if isinstance(each.optimizer, TorchAdapter) and not key.startswith(OPTIMIZER_PREFIX)
        }
        self._recorded_groups = {id(g) for each in self.adapters.values() for g in each.param_groups}
        self.trainers = {each.member for each in self.adapters.values()}

    def layout(self, member: LiveOptimizer) -> list[list[str | None]]:
        """The key at each position of each group."""
        return [[self.keys.get(id(each)) for each in group["params"]] for group in member.groups]

    def keys_of(self, member: LiveOptimizer) -> list[str]:
        """One that trains copies of the weights has no key, and then stands for the whole model."""
        keys = [key for group in self.layout(member) for key in group if key]
        return keys or ([] if member.own_dict is None else list(self.keys.values()))

    def is_trainer(self, member: LiveOptimizer, key: str) -> bool:
        return key in self.adapters and self.adapters[key].member is member

    def own_values(self, member: LiveOptimizer) -> dict[str, Any]:
        """The members of an optimizer's part that hold anything."""
        states = dict(member.states.items()) if self._has_own_states(member) else {}
        loose = {place: value for place, value in states.items() if not isinstance(place, torch.Tensor)}
        by_key = {self.keys[id(place)]: value for place, value in states.items() if id(place) in self.keys}
        is_root = member.own_dict is not None and member.own_dict.root is member
        values = {
            "state": loose,
            "by_key": {
                key: value
                for key, value in by_key.items()
                if not self.is_trainer(member, key) and not key.startswith(OPTIMIZER_PREFIX)
            },
            "group_values": [self._group_values(member, number) for number in range(len(member.groups))],
            "state_dict": member.own_dict.rest() if member.own_dict and is_root else None,
        }
        return {name: value for name, value in values.items() if value is not None and has_leaves(value)}

    def _has_own_states(self, member: LiveOptimizer) -> bool:
        """A wrapper may only show another's, or may have put its own in a state dict."""
        if member in self.trainers:
            return True
        held = getattr(member.optimizer, "state", None)
        if any(getattr(each.optimizer, "state", None) is held for each in self.trainers):
            return False
        return not member.own_dict or memory_in(member.own_dict.value).isdisjoint(
            memory_in(list(member.states.values()))
        )

    def _group_values(self, member: LiveOptimizer, number: int) -> dict[str, Any]:
        group, live_group = member.groups[number], member.optimizer.param_groups[number]
        if id(live_group) in self._recorded_groups:
            return other_group_values(member, group) if member in self.trainers else {}
        if member in self.trainers or member.own_dict or not any(self.layout(member)[number]):
            return {}
        if all(key not in self.adapters for key in self.layout(member)[number]):
            return {}  # those of a fused kernel, or of parameters that another optimizer steps first
        return {name: value for name, value in group.items() if name != "params" and not callable(value)}

    def shards(self, keys: Sequence[str]) -> dict[str, list[Any]]:
        return {key: self.live.entries[key].boxes for key in keys}


def layouts_of(live: LiveModel) -> list[Sequence[Sequence[str | None]]]:
    """For each optimizer that updates parameters itself, the key at each position of each group."""
    optimizers = _Optimizers(live)
    return [optimizers.layout(each) for each in live.torch_optimizers if each in optimizers.trainers]


def capture_parts(live: LiveModel, skips: Callable[[str], bool]) -> dict[str, CapturedPart]:
    """By name."""
    optimizers, parts = _Optimizers(live), {}
    first_places: dict[int, tuple[str, str]] = {}
    for key, adapter in optimizers.adapters.items():
        state, other = adapter.member.states.get(live.entries[key].parameter, {}), adapter.other_state()
        same_as = _same_as(key, state, first_places)
        if not skips(key) and (same_as or not isinstance(other, dict) or other):
            where = f"the {adapter.member.name} optimizer's state of {key!r}"
            values = {"state": other} | ({"same_as": same_as} if same_as else {})
            parts[f"parameter:{key}"] = _captured(optimizers, {}, values, [key], partial(_always, key), where)
    for member in live.torch_optimizers:
        keys = [key for key in optimizers.keys_of(member) if not skips(key)]
        if keys and (values := optimizers.own_values(member)):
            name = f"optimizer:{member.name}:{keys[0]}"
            while name in parts:
                name += "+"
            head = {"class": member.name, "groups": optimizers.layout(member)}
            owner = partial(_owner, _owners(optimizers), [live.entries[key] for key in keys])
            parts[name] = _captured(optimizers, head, values, keys, owner, f"the {member.name} optimizer")
    return parts


def _same_as(key: str, state: Any, first_places: dict[int, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """The tensors that are the very ones of an earlier place, as a counter that all parameters share is."""
    items = state.items() if isinstance(state, dict) else ()
    places = {n: first_places.setdefault(id(v), (key, n)) for n, v in items if isinstance(v, torch.Tensor)}
    return {name: place for name, place in places.items() if place != (key, name)}


def _always(key: str, tensor: torch.Tensor) -> str:
    return key


def _owners(optimizers: _Optimizers) -> dict[int, str]:
    """By a tensor's id, the parameter under which any optimizer keeps it."""
    return {
        id(tensor): optimizers.keys[id(place)]
        for member in optimizers.live.torch_optimizers
        for place, state in member.states.items()
        if id(place) in optimizers.keys
        for tensor in tensors_within(state)
    }


def _owner(owners: Mapping[int, str], entries: Sequence[LiveEntry], tensor: torch.Tensor) -> str | None:
    if id(tensor) in owners:
        return owners[id(tensor)]
    alike = [each.entry.key for each in entries if getattr(each.parameter, "shape", None) == tensor.shape]
    return alike[0] if len(alike) == 1 else None


def _captured(
    optimizers: _Optimizers,
    head: Part,
    values: Part,
    keys: list[str],
    owner: Callable[[torch.Tensor], str | None],
    where: str,
) -> CapturedPart:
    def encoded(encoder: Encoder) -> Part:
        return head | {"keys": keys} | {name: encoder.data(value) for name, value in values.items()}

    def own() -> Part:
        return encoded(Encoder(optimizers.keys, owner, where, as_local=True)) | {
            "shards": optimizers.shards(keys)
        }

    shared = encoded(encoder := Encoder(optimizers.keys, owner, where))
    is_cut = any(_is_cut(optimizers.live.entries[key]) for key in keys)
    is_local = encoder.is_local or (is_cut and any(map(_has_elements, tensors_in(shared))))
    return CapturedPart(None if is_local else shared, own, keys)


def _is_cut(live: LiveEntry) -> bool:
    """Whether the optimizer takes this rank's shards for a parameter of their own."""
    return live.stacked and getattr(live.parameter, "shape", None) != live.entry.shape


def _has_elements(node: Mapping[str, Any]) -> bool:
    return any(length > 1 for length in node["shape"])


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
        self._optimizers = _Optimizers(self.live)

    def _restored(self, saved_keys: Sequence[str]) -> list[str]:
        keys = (self.live_keys.get(key) for key in saved_keys)
        return [key for key in keys if key and key in self.restores and self.restores[key].restore]

    def _is_wanted(self, saved_keys: Sequence[str]) -> bool:
        """Master weights train parameters that have no record."""
        keys = {self.live_keys.get(key) for key in saved_keys} - self.restores.keys()
        stand_ins = (
            each for each in self.live.torch_optimizers if each.own_dict and each.own_dict.root is each
        )
        return bool(self._restored(saved_keys)) or any(
            keys & set(self._optimizers.keys_of(e)) for e in stand_ins
        )

    def _member_for(self, name: str) -> LiveOptimizer | None:
        keys = {self.live_keys.get(key) for key in self.saved.keys[name]}
        alike = [
            each
            for each in self.live.torch_optimizers
            if each.name == name.split(":")[1] and keys & set(self._optimizers.keys_of(each))
        ]
        number = len(name) - len(name.rstrip("+"))
        return alike[number] if number < len(alike) else None

    def misfits(self) -> Iterator[Misfit]:
        """What cannot be placed on this rank."""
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
            claimed |= {member} if member else set()
            if fault:
                reset = [key for key in keys if member and self._optimizers.is_trainer(member, key)]
                yield Misfit(name.split(":")[1], f"this optimizer's own state {fault}", tuple(reset), name)
        for member in (each for each in self.live.torch_optimizers if each not in claimed):
            own = self._optimizers.own_values(member).keys() - {"group_values"}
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
        then = [[key and self.live_keys.get(key, "") for key in group] for group in part["groups"]]
        now = self._optimizers.layout(member)
        if then != now and any(_is_by_position(part.get(each)) for each in ("state", "state_dict")):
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
        for node in filter(_has_elements, tensors_in(part)):
            for key in keys if not node["of"] else [self.live_keys.get(node["of"])]:
                if key not in self.live.entries:
                    continue
                if name not in self.saved.per_rank and _is_cut(self.live.entries[key]):
                    return "cannot be cut to fit this plan's shards"
                if key in self.changes and not self._can_follow(name, node, key):
                    return f"does not say which of its values belong to which rows of {key!r}"
        return None

    def _can_follow(self, name: str, node: Mapping[str, Any], key: str) -> bool:
        shape = (self.changes[key].saved_rows, *self.live.entries[key].entry.shape[1:])
        if name in self.saved.per_rank or node[TYPE] != "tensor" or not node["of"]:
            return False
        return is_by_row(tuple(node["shape"]), shape) or is_free_of_rows(tuple(node["shape"]), shape)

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

        def change_for(node: Mapping[str, Any]) -> RowChange | None:
            live = entries.get(node["of"])
            if not live or not (change := self.changes.get(live.entry.key)):
                return None
            return (
                change
                if is_by_row(tuple(node["shape"]), (change.saved_rows, *live.entry.shape[1:]))
                else None
            )

        def shape_for(node: Mapping[str, Any]) -> Shape:
            change = change_for(node)
            return (change.rows, *node["shape"][1:]) if change else tuple(node["shape"])

        def fill(node: Mapping[str, Any], tensor: torch.Tensor, is_live: bool) -> None:
            change = change_for(node)
            if change and is_live and not is_copy_of(tensor, parameters[node["of"]]):
                plan.before_reading.append(tensor.zero_)
            plan.read(node["value"].source, local_shards(tensor, member.name), change)

        parameters = {key: each.parameter for key, each in entries.items() if each.parameter is not None}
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
                if (other := self.live_keys.get(first_key)) in self._optimizers.adapters and other:
                    held = self._optimizers.adapters[other].member.states.get(
                        self.live.entries[other].parameter, {}
                    )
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
        for key in (
            key
            for key in keys
            if not (self.restores[key].has_trained and self._optimizers.is_trainer(member, key))
        ):
            parameter = self.live.entries[key].parameter
            assert parameter is not None
            state = held.get(parameter, {})
            names = (
                [name for name in state if is_copy_of(state[name], parameter)]
                if isinstance(state, dict)
                else []
            )
            self._copies += [(member.optimizer, parameter, name) for name in names]
        has_stepped = any(isinstance(place, torch.Tensor) for place in member.states)
        if keys and has_stepped and not any(self.restores[key].has_trained for key in keys):
            self._steps.append(partial(_forget_if_empty, member))

    def apply(self) -> None:
        """Once the records are in place."""
        for step in self._steps:
            step()
        loaded = set(self.live_keys.values())
        for member in self.live.torch_optimizers:
            is_root = member.own_dict is not None and member.own_dict.root is member
            if member.own_dict and is_root and loaded.intersection(self._optimizers.keys_of(member)):
                self._load_own_dict(member)
        for optimizer, parameter, name in self._copies:
            if name in optimizer.state.get(parameter, {}):
                optimizer.state[parameter][name].copy_(parameter)

    def _load_own_dict(self, root: LiveOptimizer) -> None:
        assert root.own_dict
        members = [each for each in self.live.torch_optimizers if each.own_dict is root.own_dict]
        settings = [
            (group, {name: value for name, value in group.items() if member.is_setting(name)})
            for member in (members if self.keeps_settings else [])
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
            "shape" not in data or _has_elements(data)
        )
    if isinstance(data, dict):
        return any(not isinstance(name, str) or _is_by_position(item) for name, item in data.items())
    return isinstance(data, list | tuple) and has_leaves(data)


def _names(part: Part | None) -> str:
    state = part["state"] if part else None
    return (
        f"{', '.join(map(repr, state))} " if isinstance(state, dict) and TYPE not in state and state else ""
    )
