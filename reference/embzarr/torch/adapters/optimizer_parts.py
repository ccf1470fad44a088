"""Capture what optimizers keep beyond the canonical records.

It is saved in parts: one for each parameter that has such state, and one for each optimizer that has any of
its own. A part that every rank holds alike is shared, and can follow a new plan. Any other is kept per rank.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from embzarr.format.entries import OPTIMIZER_PREFIX
from embzarr.torch.adapters.torch_optimizer import TorchAdapter, other_group_values
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.optimizer import LiveOptimizer
from embzarr.torch.live.plain_data import Encoder, tensors_in
from embzarr.torch.live.tensors import has_leaves, memory_in, tensors_within

Part = dict[str, Any]
"""As SPEC.md describes it."""


class CapturedPart(NamedTuple):
    shared: Part | None
    """None if it means something only on this rank."""
    own: Callable[[], Part]
    keys: list[str]


class KeyedOptimizers:
    """One rank's torch optimizers, with the keys of their parameters."""

    def __init__(self, live: LiveModel) -> None:
        self.live = live
        self.keys = live.parameter_keys()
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
        if not keys and member.own_dict:
            return list(self.keys.values())
        return keys

    def is_trainer(self, member: LiveOptimizer, key: str) -> bool:
        return key in self.adapters and self.adapters[key].member is member

    def own_values(self, member: LiveOptimizer) -> dict[str, Any]:
        """The members of an optimizer's part that hold anything."""
        states = dict(member.states.items()) if self._has_own_states(member) else {}
        loose = {place: value for place, value in states.items() if not isinstance(place, torch.Tensor)}
        by_key = {self.keys[id(place)]: value for place, value in states.items() if id(place) in self.keys}
        values = {
            "state": loose,
            "by_key": {
                key: value
                for key, value in by_key.items()
                if not self.is_trainer(member, key) and not key.startswith(OPTIMIZER_PREFIX)
            },
            "group_values": [self._group_values(member, number) for number in range(len(member.groups))],
            "is_flat": True if _is_flat(member) else None,
            "state_dict": member.own_dict.rest() if member.own_dict and member.is_root else None,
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


def _is_flat(member: LiveOptimizer) -> bool:
    """Whether it keeps the values of all its parameters in one vector, as L-BFGS does under the first."""
    sizes = [each.numel() for each in member.parameters]
    total = (sum(sizes),)
    is_long = total[0] > max(sizes, default=0)
    return is_long and any(each.shape == total for each in tensors_within(list(member.states.values())))


def layouts_of(live: LiveModel) -> list[Sequence[Sequence[str | None]]]:
    """For each optimizer that updates parameters itself, the key at each position of each group."""
    optimizers = KeyedOptimizers(live)
    return [optimizers.layout(each) for each in live.torch_optimizers if each in optimizers.trainers]


def capture_parts(live: LiveModel, skips: Callable[[str], bool]) -> dict[str, CapturedPart]:
    """By name."""
    optimizers, parts = KeyedOptimizers(live), {}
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


def _owners(optimizers: KeyedOptimizers) -> dict[int, str]:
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
    optimizers: KeyedOptimizers,
    head: Part,
    values: Part,
    keys: list[str],
    owner: Callable[[torch.Tensor], str | None],
    where: str,
) -> CapturedPart:
    def encoded(encoder: Encoder) -> Part:
        return head | {"keys": keys} | {name: encoder.data(value) for name, value in values.items()}

    def own() -> Part:
        part = encoded(Encoder(optimizers.keys, owner, where, as_local=True))
        return part | {"shards": optimizers.shards(keys)}

    encoder = Encoder(optimizers.keys, owner, where)
    shared = encoded(encoder)
    is_cut = any(is_cut_up(optimizers.live.entries[key]) for key in keys)
    is_local = encoder.is_local or (is_cut and any(map(has_elements, tensors_in(shared))))
    return CapturedPart(None if is_local else shared, own, keys)


def is_cut_up(live: LiveEntry) -> bool:
    """Whether the optimizer takes this rank's shards for a parameter of their own."""
    return live.stacked and getattr(live.parameter, "shape", None) != live.entry.shape


def has_elements(node: Mapping[str, Any]) -> bool:
    return any(length > 1 for length in node["shape"])
