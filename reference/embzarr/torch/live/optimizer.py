"""The state and groups of torch optimizers, through their own `state_dict` where they customise it."""

import inspect
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from embzarr.errors import CheckpointError
from embzarr.format.state import Path
from embzarr.torch.live.tensors import part_at

_METHODS = ("state_dict", "load_state_dict", "__setstate__")
_AFTER_STATE_DICT = "_optimizer_state_dict_post_hooks"
_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    _AFTER_STATE_DICT,
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)
_PACKED = ("state", "param_groups")
_SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
_USUAL_SETTINGS = frozenset(
    ("lr", "eps", "betas", "beta1", "beta2", "momentum", "weight_decay", "weight_decay_mode")
).union(_SET_BY_SCHEDULERS)


def is_optimizer(value: Any) -> bool:
    """Some wrappers only act like one."""
    if isinstance(value, torch.optim.Optimizer):
        return True
    methods = (
        getattr(type(value), name, None) for name in ("step", "zero_grad", "state_dict", "load_state_dict")
    )
    return not isinstance(value, torch.nn.Module) and all(map(callable, methods))


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """A wrapper may leave them to the optimizer within."""
    return getattr(optimizer, "param_groups", [])


def is_builtin(value: Any) -> bool:
    """Whether a class or a function is torch's or TorchRec's own, whose ways the engine knows."""
    return (getattr(value, "__module__", None) or "").partition(".")[0] in ("torch", "torchrec")


def customises_state_dict(optimizer: Any) -> bool:
    methods = [getattr(optimizer, name) for name in _METHODS if hasattr(optimizer, name)]
    return not all(map(is_builtin, methods)) or any(vars(optimizer).get(name) for name in _HOOKS)


@cache
def _settings_of(classes: tuple[type, ...]) -> frozenset[str] | None:
    if all(map(is_builtin, classes)):
        return None
    bases = [base for cls in classes for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    return _USUAL_SETTINGS.union(*(inspect.signature(vars(base)["__init__"]).parameters for base in bases))


@dataclass(eq=False)
class LiveOptimizer:
    """One optimizer on this rank."""

    optimizer: Any
    states: MutableMapping[Any, Any]
    """By parameter, or by whatever else the optimizer keys state with."""
    groups: list[dict[str, Any]]
    """These two are the optimizer's own, or else a view of its state dict that `own_dict` will load."""
    settings: frozenset[str] | None
    """The items of a group that a user chooses, as opposed to counters. None if all are."""
    own_dict: "OwnStateDict | None" = None
    """Of this optimizer, or of one that wraps it."""

    @classmethod
    def of(cls, optimizer: Any, wrappers: Sequence[Any] = ()) -> "LiveOptimizer":
        """A wrapper may count in the groups of the optimizer within."""
        states = getattr(optimizer, "state", None)
        settings = _settings_of(tuple(map(type, (*wrappers, optimizer))))
        return cls(
            optimizer, states if isinstance(states, MutableMapping) else {}, groups_of(optimizer), settings
        )

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    @property
    def is_root(self) -> bool:
        """Whether it has a `state_dict` of its own making, which covers any optimizers that it wraps."""
        return self.own_dict is not None and self.own_dict.root is self

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def is_setting(self, name: str) -> bool:
        return self.settings is None or name in self.settings


class OwnStateDict:
    """What an optimizer's own `state_dict()` gives, in which each optimizer has its place in torch's form."""

    def __init__(self, root: LiveOptimizer, trainers: Sequence[LiveOptimizer]) -> None:
        """`trainers` are those within `root`, itself included, that update parameters themselves."""
        self.root, self._optimizers = root, [each.optimizer for each in trainers]
        with self._without_wrappers_state():
            self.value, makers = _state_dict_and_makers(root.optimizer, trainers)
        self._places: dict[Path, LiveOptimizer] = {}
        packs = dict(_packs(self.value))
        for trainer in trainers:
            fitting = [path for path, pack in packs.items() if _sizes(pack) == _sizes(trainer)]
            made = [path for path in fitting if makers.get(id(packs[path]["param_groups"])) is trainer]
            is_only = len(fitting) == 1 and [_sizes(each) for each in trainers].count(_sizes(trainer)) == 1
            # One that has no place here is saved from its live state, and its state dict as it stands.
            if made or is_only:
                path = (made or fitting)[0]
                self._places[path] = trainer
                _view(trainer, packs[path])

    @contextmanager
    def _without_wrappers_state(self) -> Iterator[None]:
        """TorchRec's wrappers keep theirs in the optimizer within, under a parameter that it lacks."""
        hidden = []
        for optimizer in self._optimizers:
            states = LiveOptimizer.of(optimizer).states
            hidden += [(optimizer, place, states.pop(place)) for place in made_up_parameters(optimizer)]
        try:
            yield
        finally:
            for optimizer, place, state in hidden:
                optimizer.state[place] = state

    def rest(self) -> Any:
        """All but the state and groups that have their place."""
        rest = self.value
        for path in self._places:
            kept = {name: item for name, item in part_at(rest, path).items() if name not in _PACKED}
            rest = _with_part(rest, path, kept)
        return rest

    def fits(self, rest: Any) -> bool:
        return all(isinstance(part_at(rest, path), Mapping) for path in self._places)

    def load(self, rest: Any, others: Sequence[Any]) -> None:
        """`others` are all optimizers that may share a dict or list with the one that loads."""
        for path, trainer in self._places.items():
            rest = _with_part(
                rest, path, {**part_at(rest, path), **_packed(trainer, part_at(self.value, path))}
            )
        before = [(each, dict(vars(each))) for each in others]
        with self._without_wrappers_state():
            try:
                self.root.optimizer.load_state_dict(rest)
            except Exception as error:
                message = f"{self.root.name}.load_state_dict() failed: {type(error).__name__}: {error}"
                raise CheckpointError(message) from error
            for optimizer, attributes in before:
                _keep_containers(optimizer, attributes, others)


def made_up_parameters(optimizer: Any) -> list[torch.Tensor]:
    """The empty ones that it has state for and does not train."""
    member = LiveOptimizer.of(optimizer)
    empty = [place for place in member.states if isinstance(place, torch.Tensor) and not place.numel()]
    return [place for place in empty if not any(place is each for each in member.parameters)]


def _state_dict_and_makers(
    optimizer: Any, trainers: Sequence[LiveOptimizer]
) -> tuple[Any, dict[int, LiveOptimizer]]:
    """And by the id of each list of groups that torch has packed for it, whose they are."""
    packed: list[tuple[Any, Any]] = []

    def note(maker: Any, pack: Mapping[str, Any]) -> None:
        packed.append((maker, pack["param_groups"]))

    with ExitStack() as hooks:
        for each in trainers:
            if _AFTER_STATE_DICT in vars(each.optimizer):
                hooks.enter_context(each.optimizer.register_state_dict_post_hook(note, prepend=True))
        try:
            value = optimizer.state_dict()
        except Exception as error:
            message = f"{type(optimizer).__name__}.state_dict() failed: {type(error).__name__}: {error}"
            raise CheckpointError(message) from error
    return value, {
        id(groups): each for maker, groups in packed for each in trainers if each.optimizer is maker
    }


def _packs(value: Any, path: Path = ()) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """Each part that has the form of torch's own state dict."""
    if isinstance(value, Mapping):
        groups = value.get("param_groups")
        if (
            isinstance(value.get("state"), Mapping)
            and isinstance(groups, list)
            and all(map(_is_packed, groups))
        ):
            yield path, value
        for name, item in value.items():
            if name not in _PACKED or "param_groups" not in value:
                yield from _packs(item, (*path, name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _packs(item, (*path, index))


def _is_packed(group: Any) -> bool:
    positions = group.get("params") if isinstance(group, Mapping) else None
    return isinstance(positions, list) and all(type(each) is int for each in positions)


def _sizes(holder: Mapping[str, Any] | LiveOptimizer) -> list[int]:
    groups = holder.groups if isinstance(holder, LiveOptimizer) else holder["param_groups"]
    return [len(group["params"]) for group in groups]


def _positions(pack: Mapping[str, Any]) -> list[int]:
    return [position for group in pack["param_groups"] for position in group["params"]]


def _view(trainer: LiveOptimizer, pack: Mapping[str, Any]) -> None:
    parameters = dict(zip(_positions(pack), trainer.parameters, strict=True))
    trainer.states = {
        parameters.get(place, place): dict(state) if place in parameters and type(state) is dict else state
        for place, state in pack["state"].items()
    }
    pairs = zip(pack["param_groups"], trainer.groups, strict=True)
    trainer.groups = [{**packed, "params": live["params"]} for packed, live in pairs]


def _packed(trainer: LiveOptimizer, pack: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `_view`."""
    positions = dict(zip(map(id, trainer.parameters), _positions(pack), strict=True))
    pairs = zip(trainer.groups, pack["param_groups"], strict=True)
    return {
        "state": {positions.get(id(place), place): state for place, state in trainer.states.items()},
        "param_groups": [{**group, "params": packed["params"]} for group, packed in pairs],
    }


def _with_part(value: Any, path: Path, part: Any) -> Any:
    if not path:
        return part
    copy: Any = dict(value) if isinstance(value, Mapping) else list(value)
    copy[path[0]] = _with_part(value[path[0]], path[1:], part)
    return tuple(copy) if isinstance(value, tuple) else copy


def _keep_containers(optimizer: Any, before: Mapping[str, Any], others: Sequence[Any]) -> None:
    """torch's load makes new ones, which would cut off a wrapper that holds the old."""
    for name in _PACKED:
        old, new = before.get(name), vars(optimizer).get(name)
        if old is None or new is None or old is new:
            continue
        if name == "state":
            pairs = [(old, new)]
        elif len(old) == len(new):
            pairs = list(zip(old, new, strict=True))
        else:
            continue
        for target, source in pairs:
            if target is not source:
                target.clear()
                target.update(source)
        for each in others:
            if vars(each).get(name) is new:
                setattr(each, name, old)
