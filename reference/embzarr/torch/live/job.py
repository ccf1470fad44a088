"""All that a call saves or loads, as the user passed it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from embzarr.errors import UsageError
from embzarr.format.names import matches
from embzarr.format.state import OWN_PREFIX, RNG
from embzarr.format.tagged import check_text
from embzarr.messages import listed
from embzarr.torch.live.devices import Generators, devices_of, synchronize
from embzarr.torch.live.ids import Ids, indexed

OBJECT_ARGUMENTS = ("scheduler", "state", "rank_state", "rng", "skip", "ids")


@dataclass(frozen=True)
class Job:
    model: nn.Module
    optimizer: Any = None
    schedulers: tuple[Any, ...] = ()
    state: Mapping[str, Any] = field(default_factory=dict)
    rank_state: Mapping[str, Any] = field(default_factory=dict)
    skip: tuple[str, ...] = ()
    ids: Ids = field(default_factory=dict)
    manager_ids: Ids = field(default_factory=dict)
    """Those that a manager was made with. They give way to what the model has learnt since."""
    manager_made_at: int = 0
    """0 if no manager makes the call."""
    models: Mapping[str, nn.Module] = field(default_factory=dict)
    """If there are several, or one whose keys have a prefix: each by that prefix. `model` is the first."""
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Those that no module holds, by the keys of their entries."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of a public call."""
        if not isinstance(model := arguments["model"], nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        return cls(model, arguments["optimizer"]).with_objects(arguments)

    def with_objects(self, arguments: Mapping[str, Any]) -> Self:
        """With those of `OBJECT_ARGUMENTS` that are given in place of its own."""
        present = {
            "scheduler": self.schedulers,
            "state": self.state,
            "rank_state": {name: each for name, each in self.rank_state.items() if name != RNG},
            "rng": RNG in self.rank_state,
            "skip": self.skip,
            "ids": self.ids,
        }
        given = {name: arguments.get(name, present[name]) for name in OBJECT_ARGUMENTS}
        shared = _named_objects("state", given["state"])
        own = _named_objects("rank_state", given["rank_state"])
        rng = given["rng"]
        if both := [name for name in shared if name in own]:
            raise UsageError(f"state and rank_state both have {listed(both)}")
        if not isinstance(rng, bool):
            raise UsageError(f"rng must be True or False, not {rng!r}")
        if rng:
            own[RNG] = Generators(self.model)
        return replace(
            self,
            schedulers=_schedulers(given["scheduler"]),
            state=shared,
            rank_state=own,
            skip=patterns(given["skip"]),
            ids=indexed(given["ids"]),
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """What every rank must agree on."""
        return {
            "number of schedulers": len(self.schedulers),
            "state": sorted(self.state),
            "rng": RNG in self.rank_state,
            "rank_state": sorted(self.rank_state),
            "skip": sorted(self.skip),
        }

    def wait_for_devices(self) -> None:
        """Until all that is queued on them, on any stream, has ended."""
        synchronize(
            *devices_of([self.model, *self.models.values(), *self.state.values(), *self.rank_state.values()])
        )

    def skips(self, key: str) -> bool:
        return any(matches(key, pattern) for pattern in self.skip)

    def check_skip(self, keys: Iterable[str]) -> None:
        known = list(dict.fromkeys(keys)) if self.skip else []
        for pattern in self.skip:
            if not any(matches(key, pattern) for key in known):
                raise UsageError(f"skip pattern {pattern!r} matches none of the keys {listed(known)}")


def patterns(skip: Any) -> tuple[str, ...]:
    if isinstance(skip, str):
        return (skip,)
    if skip is not None and not isinstance(skip, Iterable):
        raise UsageError(f"skip must be a list of patterns, not {skip!r}")
    return tuple(check_text(pattern, "a pattern in skip") for pattern in skip or ())


def _named_objects(argument: str, objects: Any) -> dict[str, Any]:
    if objects is not None and not isinstance(objects, Mapping):
        raise UsageError(f"{argument} must be a dict from names to objects, not {type(objects).__name__}")
    for name, value in (objects or {}).items():
        if not check_text(name, f"a name in {argument}") or name.startswith(OWN_PREFIX):
            raise UsageError(f"a name in {argument} must not be empty or start with {OWN_PREFIX!r}: {name!r}")
        if not is_stateful(value):
            raise UsageError(
                f"{argument}[{name!r}] is a {type(value).__name__}, which lacks state_dict() or "
                "load_state_dict(); pass the object itself, and put plain values in metadata"
            )
    return dict(objects or {})


def _schedulers(argument: Any) -> tuple[Any, ...]:
    if argument is None:
        return ()
    schedulers = tuple(argument) if isinstance(argument, list | tuple) else (argument,)
    for scheduler in schedulers:
        if not is_scheduler(scheduler):
            raise UsageError(
                f"scheduler must have an optimizer, state_dict() and load_state_dict(), or be a list of such "
                f"objects, and a {type(scheduler).__name__} does not"
            )
    return schedulers


def is_scheduler(value: Any) -> bool:
    return is_stateful(value) and hasattr(getattr(value, "optimizer", None), "param_groups")


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
