"""Find, inside the user's optimizers, the one that trains each parameter."""

from collections.abc import Iterator
from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format.entries import OPTIMIZER_PREFIX, Entry
from embzarr.torchrec import internals
from embzarr.torchrec.live import LiveEntry, LiveModel
from embzarr.torchrec.tensors import pieces_of
from embzarr.torchrec.torch_trainer import TorchTrainer, kind_of

# Their state is not in `state`, or not all of it.
_OPAQUE = ("ZeroRedundancyOptimizer", "SemisyncOptimizer")


def flatten(optimizer: Any) -> Iterator[Any]:
    """Every optimizer within the argument, each after those that it wraps."""
    if isinstance(optimizer, list | tuple):
        for inner in optimizer:
            yield from flatten(inner)
    elif isinstance(optimizer, CombinedOptimizer):
        yield from flatten([inner for _, inner in optimizer.optimizers])
    elif isinstance(optimizer, torch.optim.Optimizer):
        if opaque := [cls.__name__ for cls in type(optimizer).__mro__ if cls.__name__ in _OPAQUE]:
            raise UnsupportedError(f"{opaque[0]} keeps its state where embzarr cannot reach it")
        yield from flatten(_inner(optimizer))
        yield optimizer
    elif optimizer is not None:
        raise UsageError(f"optimizer must be a torch or TorchRec optimizer, not {type(optimizer).__name__}")


def _inner(optimizer: Any) -> Any:
    by_convention = getattr(optimizer, "optimizer", None)
    wrapped = internals.wrapped_optimizer(optimizer)
    return wrapped or (by_convention if isinstance(by_convention, torch.optim.Optimizer) else None)


def attach_trainers(model: LiveModel, optimizers: list[Any]) -> None:
    by_parameter = {id(live.parameter): live for live in model.entries.values() if live.parameter is not None}
    # An optimizer that runs in the backward pass clears the gradient, so a later one never steps.
    for live in by_parameter.values():
        assert live.parameter is not None
        for optimizer in [] if live.trainer else internals.in_backward_optimizers(live.parameter):
            if hasattr(optimizer, "param_groups") and not isinstance(optimizer, FusedOptimizer):
                _attach(live, optimizer, optimizer.param_groups[0])
    seen: dict[int, Any] = {}
    never_trained = {id(p) for live in model.entries.values() if live.id_map for p in live.id_map.parameters}
    for optimizer in optimizers:
        if _inner(optimizer) or isinstance(optimizer, FusedOptimizer):
            continue
        for group in optimizer.param_groups:
            for parameter in [p for p in group["params"] if id(p) not in never_trained]:
                if id(parameter) not in by_parameter:
                    raise UsageError(
                        f"the optimizer trains a parameter of shape {tuple(parameter.shape)} that is not "
                        "in the model; pass a module that holds it, and build the optimizer after sharding"
                    )
                live = by_parameter[id(parameter)]
                if seen.setdefault(id(parameter), optimizer) is not optimizer:
                    raise UnsupportedError(
                        "two optimizers train it, and a checkpoint has one", table=live.entry.key
                    )
                if not live.trainer:
                    _attach(live, optimizer, group)
    _add_optimizers_own_state(model, optimizers, set(by_parameter))


def _attach(live: LiveEntry, optimizer: Any, group: dict[str, Any]) -> None:
    if not live.pieces and live.stacked:
        return  # a rank with no shard has only a placeholder
    if live.stacked and len({piece.box.sizes[1] for piece in live.pieces}) > 1:
        message = "TorchRec cannot train shards of unequal widths on one rank's dense kernel"
        raise UnsupportedError(message, table=live.entry.key)
    live.trainer = TorchTrainer(live, kind_of(optimizer, len(live.entry.shape)), group, optimizer.state)


def _add_optimizers_own_state(model: LiveModel, optimizers: list[Any], known: set[int]) -> None:
    """A wrapper such as WarmupOptimizer keeps its state under an empty, made-up parameter."""
    for optimizer in optimizers:
        if not isinstance(optimizer, KeyedOptimizer):
            continue
        for name, parameter in optimizer.params.items():
            if type(parameter) is torch.nn.Parameter and not parameter.numel() and id(parameter) not in known:
                known.add(id(parameter))
                key = f"{OPTIMIZER_PREFIX}{name}"
                while key in model.entries:
                    key += "+"
                entry = Entry(key=key, shape=(0,), dtype="float32")
                live = model.entries[key] = LiveEntry(entry, pieces_of(parameter, key), parameter)
                live.trainer = TorchTrainer(live, "wrapper", {}, optimizer.state)
