"""A user's dict, taken apart into live objects and leaves. As in DCP, a leaf's name is its dotted path."""

import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from embzarr.errors import UsageError
from embzarr.foreign.contents import KeyPath, ListIndex, dotted
from embzarr.foreign.importing.sections import MODEL_NAMES
from embzarr.format.names import short_name
from embzarr.format.rules import MAX_JSON_DEPTH
from embzarr.torch.live.devices import devices_of, synchronize
from embzarr.torch.live.job import Job, is_scheduler, is_stateful
from embzarr.torch.live.optimizer import is_optimizer
from embzarr.torch.live.tensors import tensors_within

STATE, GROUPS = "state", "param_groups"


@dataclass(frozen=True)
class Place:
    """Where a value is in the dict, or in the state dict of one of its objects."""

    path: KeyPath
    holder: Any
    key: Any

    @property
    def name(self) -> str:
        return dotted(self.path)

    @property
    def value(self) -> Any:
        return self.holder[self.key]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, torch.Tensor)

    def put(self, value: Any) -> None:
        was_stream = isinstance(self.value, io.BytesIO) and isinstance(value, bytes)
        self.holder[self.key] = io.BytesIO(value) if was_stream else value


def objects_in(value: Any, path: KeyPath = ()) -> dict[str, Any]:
    """By name, the Stateful objects that are in the dict itself, at any depth."""
    if is_stateful(value):
        return {dotted(path): value}
    children = _children(value) if len(path) < MAX_JSON_DEPTH else None
    found = (objects_in(value[key], (*path, key)) for key in children or ())
    return {name: each for below in found for name, each in below.items()}


def _children(value: Any) -> list[Any] | None:
    """None for a leaf. As in DCP, a list of plain values is one."""
    if isinstance(value, Mapping):
        return list(value) or None
    if isinstance(value, list) and any(map(_is_structure, value)):
        return list(map(ListIndex, range(len(value))))
    return None


def _is_structure(item: Any) -> bool:
    is_nested = isinstance(item, list) and any(isinstance(each, Mapping) for each in item)
    return isinstance(item, Mapping) or is_stateful(item) or is_nested or _has_tensor(item)


def _has_tensor(item: Any) -> bool:
    return not isinstance(item, tuple) and next(tensors_within(item), None) is not None


class FlatDict:
    """The engine is given the `live` objects as they are. Every other object is asked for its state dict."""

    def __init__(self, state_dict: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        self.modules = {name: each for name, each in live.items() if isinstance(each, nn.Module)}
        self.schedulers = {name: each for name, each in live.items() if is_scheduler(each)}
        self.optimizers = {
            name: each for name, each in live.items() if name not in {*self.modules, *self.schedulers}
        }
        self.leaves: dict[str, Place] = {}
        self.containers: dict[str, Place] = {}
        self.objects: list[tuple[Any, Place]] = []
        """Each with its state dict, the innermost first."""
        self._live = live
        self._devices = devices_of(objects_in(state_dict).values())
        self.wait_for_devices()
        self._add(Place((), [state_dict], 0))

    def wait_for_devices(self) -> None:
        synchronize(*self._devices)

    def _add(self, place: Place) -> None:
        value = place.value
        if len(place.path) > MAX_JSON_DEPTH:
            raise UsageError(
                "the dict is nested too deeply, or contains itself", table=dotted(place.path[:4])
            )
        if is_stateful(value):
            if self._live.get(place.name) is not value:
                own = Place(place.path, [value.state_dict()], 0)
                self._add(own)
                self.objects.append((value, own))
        elif (children := _children(value)) is not None:
            self.containers[place.name] = place
            for key in children:
                self._add(Place((*place.path, key), value, key))
        elif place.path and self.leaves.setdefault(place.name, place) is not place:
            raise UsageError("two values in the dict have this dotted name; rename one", table=place.name)

    def place(self, name: str) -> Place:
        return self.leaves.get(name) or self.containers[name]

    def places(self, wanted: Callable[[Place], bool]) -> dict[str, Place]:
        return {name: place for name, place in self.leaves.items() if wanted(place)}


def trainable_parts(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The modules, the optimizers of their parameters, and the schedulers of those optimizers."""
    live = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
    optimizers = {
        name: each for name, each in objects.items() if is_optimizer(each) and not is_scheduler(each)
    }
    modules, groups = list(live.values()), set()
    for name, optimizer in optimizers.items():
        if modules and _trains_only(optimizer, modules):
            live[name] = optimizer
            groups |= set(map(id, optimizer.param_groups))
    for name, each in objects.items():
        if is_scheduler(each) and groups and groups.issuperset(map(id, each.optimizer.param_groups)):
            live[name] = each
    return live


def _trains_only(optimizer: Any, modules: list[nn.Module]) -> bool:
    if isinstance(getattr(optimizer, "params", None), Mapping):  # TorchRec's, whose tables are no parameters
        return True
    known = {id(parameter) for module in modules for parameter in module.parameters()}
    return all(id(each) in known for group in optimizer.param_groups for each in group["params"])


def is_table(key: Any, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and isinstance(key, str) and short_name(key) != key


def has_table(state_dict: Mapping[Any, Any]) -> bool:
    return any(is_table(key, value) for key, value in state_dict.items())


def looks_like_a_model(place: Place) -> bool:
    found = place.value
    if not isinstance(found, Mapping) or not any(isinstance(each, torch.Tensor) for each in found.values()):
        return False
    if not all(isinstance(key, str) and key and ":" not in key for key in found):
        return False
    is_named = place.path[-1] in MODEL_NAMES if place.path else any("." in key for key in found)
    return is_named or hasattr(found, "_metadata") or has_table(found)


def main_model_first(names: Iterable[str]) -> list[str]:
    """Those with a usual name for a model, such as `model`, before the others."""
    return sorted(names, key=lambda name: name.rpartition(".")[2] not in MODEL_NAMES)


def job_of(
    flat: FlatDict, prefixes: Mapping[str, str], loose: Mapping[str, torch.Tensor], **objects: Any
) -> Job:
    by_prefix = {prefixes[name]: module for name, module in flat.modules.items()}
    models = {prefix: by_prefix[prefix] for prefix in sorted(by_prefix)}
    return Job(
        next(iter(models.values()), nn.Module()),
        list(flat.optimizers.values()) or None,
        tuple(flat.schedulers.values()),
        models=models,
        tensors=loose,
        **objects,
    )
