"""Find the torch optimizer that trains each parameter."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from embzarr import stack
from embzarr.errors import UnsupportedError, UsageError
from embzarr.format.entries import OPTIMIZER_PREFIX, Entry
from embzarr.format.optimizer import KINDS
from embzarr.torch.adapters.torch_optimizer import TorchAdapter, other_kind
from embzarr.torch.live.classes import instances_of
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.job import Job
from embzarr.torch.live.optimizer import (
    LiveOptimizer,
    OwnStateDict,
    customises_state_dict,
    groups_of,
    is_builtin,
    is_optimizer,
    made_up_parameters,
)
from embzarr.torch.live.shards import local_shards, shape_of
from embzarr.torch.live.tensors import memory_in

_KIND_OF = ((torch.optim.SGD, "sgd"), (torch.optim.Adagrad, "adagrad"), (torch.optim.Adam, "adam"))
# Their state is not in `state`, or not all of it.
_OPAQUE = ("ZeroRedundancyOptimizer", "SemisyncOptimizer")


def in_backward_optimizers(parameter: torch.Tensor | None) -> list[Any]:
    return list(getattr(parameter, "_in_backward_optimizers", ()))


class OptimizerWalk:
    """Knows torch's own optimizers. A library's adapter overrides the methods before `attach_to`."""

    def __init__(self, argument: Any) -> None:
        self._combined: list[Any] = []
        self._optimizers: list[Any] = []
        """Every optimizer within the argument, each after those that it wraps."""
        self._wrappers: dict[int, list[Any]] = {}
        """By an optimizer's id, itself and those around it, the outermost first."""
        self._flatten(argument, [])
        self.group_ids = {id(group) for each in self._optimizers for group in groups_of(each)}

    def parts(self, optimizer: Any) -> list[Any] | None:
        """The members of something that only combines optimizers."""
        return list(optimizer) if isinstance(optimizer, list | tuple) else None

    def is_fused(self, optimizer: Any) -> bool:
        """Whether its state is in the model's kernels."""
        return False

    def known_kind(self, optimizer: Any) -> str | None:
        return next((kind for cls, kind in _KIND_OF if isinstance(optimizer, cls)), None)

    def named_parameters(self, optimizer: Any) -> Iterator[tuple[str, Any]]:
        return iter(())

    def attach_to(self, model: LiveModel, skipped: Collection[int]) -> None:
        """`skipped` has the ids of parameters that have no entry."""
        model.optimizers = self._optimizers + self._combined
        model.has_fused_optimizer = any(map(self.is_fused, self._optimizers))
        entries = {id(live.parameter): live for live in model.entries.values() if live.parameter is not None}
        # An optimizer that runs in the backward pass clears the gradient, so a later one never steps.
        for live in entries.values():
            if live.optimizer:
                continue
            for optimizer in in_backward_optimizers(live.parameter):
                if hasattr(optimizer, "param_groups") and not self.is_fused(optimizer):
                    self._flatten(optimizer, [], first=True)
        holders = [each for each in self._optimizers if not self._only_forwards(each)]
        members = [LiveOptimizer.of(each, self._wrappers[id(each)]) for each in holders]
        trainers = self._trainers(members, entries)
        self._open_state_dicts(members, [member for member, _ in trainers.values()])
        untrained = {id(p) for live in model.entries.values() for p in live.untrained_parameters()}
        for member in members:
            _check_parameters(member, {*entries, *untrained, *skipped})
        for identity, (member, group) in trainers.items():
            self._attach(entries[identity], member, group)
        self._add_own_state(model, set(entries))
        model.torch_optimizers = members
        known = model.parameter_keys()
        for member in members:
            if any(id(each) not in known for each in made_up_parameters(member.optimizer)):
                raise UsageError(
                    f"a wrapper such as WarmupOptimizer keeps its state in this {member.name}; "
                    "pass the outermost optimizer, so that the state is saved and restored"
                )

    def _flatten(self, optimizer: Any, wrappers: list[Any], first: bool = False) -> None:
        if (
            optimizer is None
            or id(optimizer) in self._wrappers
            or any(optimizer is each for each in wrappers)
        ):
            return
        if (parts := self.parts(optimizer)) is not None:
            if hasattr(optimizer, "param_groups"):
                self._combined.append(optimizer)
            for part in parts:
                self._flatten(part, wrappers)
            return
        if not is_optimizer(optimizer):
            raise UsageError(
                f"optimizer must be a torch or TorchRec optimizer, not {type(optimizer).__name__}"
            )
        if opaque := [name for name in stack.class_names(optimizer) if name in _OPAQUE]:
            raise UnsupportedError(f"{opaque[0]} keeps its state where embzarr cannot reach it")
        for inner in _wrapped(optimizer):
            self._flatten(inner, [*wrappers, optimizer])
        self._wrappers[id(optimizer)] = [*wrappers, optimizer]
        self._optimizers.insert(0 if first else len(self._optimizers), optimizer)

    def _only_forwards(self, optimizer: Any) -> bool:
        is_plain_wrapper = is_builtin(type(optimizer)) and bool(_wrapped(optimizer))
        return self.is_fused(optimizer) or (is_plain_wrapper and not customises_state_dict(optimizer))

    def _trainers(
        self, members: Sequence[LiveOptimizer], entries: Mapping[int, LiveEntry]
    ) -> dict[int, tuple[LiveOptimizer, int]]:
        """By a parameter's id: the innermost optimizer that has it, and the number of its group there."""
        trainers: dict[int, tuple[LiveOptimizer, int]] = {}
        for member in members:
            for number, group in enumerate(member.groups):
                for live in (entries.get(id(parameter)) for parameter in group["params"]):
                    if not live or live.optimizer:
                        continue
                    first, _ = trainers.setdefault(id(live.parameter), (member, number))
                    is_apart = (
                        self._wrappers[id(first.optimizer)][0] is not self._wrappers[id(member.optimizer)][0]
                    )
                    if is_apart and first.optimizer not in in_backward_optimizers(live.parameter):
                        message = "two optimizers train it, and an entry has one; pass the other in state="
                        raise UnsupportedError(message, table=live.entry.key)
        return trainers

    def _open_state_dicts(self, members: Sequence[LiveOptimizer], trainers: Sequence[LiveOptimizer]) -> None:
        """That of the outermost optimizer that customises it answers for all within."""
        for root in reversed(members):
            if not root.own_dict and customises_state_dict(root.optimizer):
                within = [each for each in members if root.optimizer in self._wrappers[id(each.optimizer)]]
                own_dict = OwnStateDict(root, [each for each in within if each in trainers])
                for each in within:
                    each.own_dict = own_dict

    def _attach(self, live: LiveEntry, member: LiveOptimizer, group: int) -> None:
        if not live.shards and live.stacked:
            return  # a rank with no shard has only a placeholder
        if live.stacked and len({shard.box.sizes[1] for shard in live.shards}) > 1:
            message = "TorchRec cannot train shards of unequal widths on one rank's dense kernel"
            raise UnsupportedError(message, table=live.entry.key)
        kind = self.known_kind(member.optimizer)
        if not kind or (KINDS[kind].per_block and len(live.entry.shape) != 2):
            kind = other_kind(member)
        live.optimizer = TorchAdapter(live, kind, member, group)

    def _add_own_state(self, model: LiveModel, known: set[int]) -> None:
        """A wrapper such as WarmupOptimizer keeps its state under an empty, made-up parameter."""
        for optimizer in self._optimizers:
            for name, parameter in self.named_parameters(optimizer):
                if (
                    type(parameter) is torch.nn.Parameter
                    and not parameter.numel()
                    and id(parameter) not in known
                ):
                    known.add(id(parameter))
                    key = f"{OPTIMIZER_PREFIX}{name}"
                    while key in model.entries:
                        key += "+"
                    entry = Entry(key=key, shape=(0,), dtype="float32")
                    live = LiveEntry(entry, {"value": local_shards(parameter, key)}, parameter)
                    live.optimizer = TorchAdapter(live, "wrapper", LiveOptimizer.of(optimizer), None)
                    model.entries[key] = live


def _wrapped(optimizer: Any) -> list[Any]:
    """The optimizers among its attributes. Wrappers have no convention for the name."""
    found: list[Any] = []
    for name, value in vars(optimizer).items():
        if isinstance(value, dict | list | tuple) and name not in ("state", "params", "param_groups"):
            items = value.values() if isinstance(value, dict) else value
            found += filter(is_optimizer, items)
        elif is_optimizer(value):
            found.append(value)
    return found


def _check_parameters(member: LiveOptimizer, known: Collection[int]) -> None:
    """Values outside the model come back only if a state dict has them, as one has its master weights."""
    if foreign := [each for each in member.parameters if id(each) not in known]:
        saved = memory_in(member.own_dict.value) if member.own_dict else set()
        wrapped_here = member.own_dict is not None and member.own_dict.root is not member
        if not wrapped_here and not memory_in(foreign) <= saved:
            raise UsageError(
                f"the optimizer trains a parameter of shape {shape_of(foreign[0])} that is not "
                "in the model; pass a module that holds it, and build the optimizer after sharding"
            )


def optimizers_left_out(job: Job, model: LiveModel, entries: Sequence[LiveEntry]) -> dict[str, Any]:
    """By key, for those of the entries that no given optimizer trains: one that the program has for it.

    One that also has a parameter of a given optimizer is left from an earlier phase, and does not count.
    A call with no optimizer is about weights, but a manager still answers for TorchRec's tables.
    """
    if job.optimizer is None:
        entries = [each for each in entries if each.stacked and job.manager_made_at]
    elif isinstance(job.optimizer, list | tuple) and not job.optimizer:
        entries = []
    keys = {id(each.parameter): each.entry.key for each in entries if each.wants_optimizer}
    trained = {
        id(each.parameter) for each in model.entries.values() if isinstance(each.optimizer, TorchAdapter)
    }
    found = _holders(keys, trained) if keys else {}
    if found:
        found.clear()
        gc.collect()  # so that one that the program has let go of does not count
        found = _holders(keys, trained)
    objects = [*job.state.values(), *job.rank_state.values()]
    return {key: each for key, each in found.items() if not any(each is other for other in objects)}


def _holders(keys: Mapping[int, str], trained: Collection[int]) -> dict[str, Any]:
    """Nothing leads from a parameter to its optimizer, so only the collector can tell."""
    found: dict[str, Any] = {}
    for optimizer in instances_of(torch.optim.Optimizer):
        groups = vars(optimizer).get("param_groups", ())
        held = {id(parameter) for group in groups for parameter in group["params"]}
        if held.isdisjoint(trained):
            found |= {keys[each]: optimizer for each in held if each in keys}
    return found
