"""Modules that customise their `state_dict`: the values that they make up, and the hooks that a load runs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from embzarr import stack
from embzarr.errors import CheckpointError, MismatchError
from embzarr.messages import listed
from embzarr.torch.shards import is_distributed

# Their hooks only read older layouts, or do what the engine does itself.
_TORCHS_OWN = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch.distributed.")
_MERGES: dict[str, Callable[[list[Any]], Any]] = {
    "dim_zero_sum": lambda values: torch.stack(values).sum(0, dtype=values[0].dtype),
    "dim_zero_max": lambda values: torch.stack(values).amax(0),
    "dim_zero_min": lambda values: torch.stack(values).amin(0),
}
# TorchRec's names for the same reductions.
_MERGES |= {"_state_reduction_sum": _MERGES["dim_zero_sum"], "_max_reduction": _MERGES["dim_zero_max"]}


def customises_saving(module: nn.Module) -> bool:
    return _customises(module, ("state_dict", "_save_to_state_dict"), ("_state_dict_hooks",))


def reads_saved_values(module: nn.Module) -> bool:
    """Whether the module may take keys and shapes other than its own."""
    return _customises(module, ("load_state_dict", "_load_from_state_dict"), ("_load_state_dict_pre_hooks",))


def is_hooked(module: nn.Module) -> bool:
    later = ("_load_state_dict_post_hooks",)
    return customises_saving(module) or reads_saved_values(module) or _customises(module, (), later)


def _customises(module: nn.Module, methods: Sequence[str], hooks: Sequence[str]) -> bool:
    cls = type(module)
    functions = [getattr(cls, name) for name in methods if getattr(cls, name) is not getattr(nn.Module, name)]
    functions += [getattr(hook, "hook", hook) for name in hooks for hook in getattr(module, name).values()]
    return any(not (getattr(each, "__module__", None) or "").startswith(_TORCHS_OWN) for each in functions)


class MetricState(NamedTuple):
    """State of a torchmetrics metric, of which each rank holds a share that its `compute` reduces."""

    metric: Any
    name: str
    reduce: Callable[[list[Any]], Any] | None
    """None if the shares cannot be merged exactly."""

    def own(self, value: Any) -> Any:
        """Between `sync` and `unsync`, `value` is the total."""
        return self.metric._cache[self.name] if self.metric._is_synced else value

    def merged(self, shares: list[Any]) -> Any:
        assert self.reduce
        if shares:
            return self.reduce(shares)
        default = self.metric._defaults[self.name]
        return [] if isinstance(default, list) else default.to(self.metric.device, copy=True)


@dataclass
class HookedModule:
    """Keys here start with `prefix`."""

    prefix: str
    module: nn.Module
    is_special: Callable[[nn.Module], bool]
    """Tells the modules whose state an adapter handles."""

    @property
    def reads_saved_values(self) -> bool:
        return any(reads_saved_values(each) and not self.is_special(each) for _, each in self._submodules())

    def made_up(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """The values that are no parameter or buffer."""
        memory = {_memory(tensor) for _, each in self._submodules() for tensor in _own_tensors(each)} - {None}
        known = {
            path + name for path, each in self._submodules() for name in each._parameters | each._buffers
        }
        special = tuple(path for path, each in self._submodules() if self.is_special(each))
        return {
            self.prefix + name: value
            for name, value in state_dict.items()
            if not (name.startswith(special) or is_distributed(value) or _memory(value) in memory)
            and not (name in known and isinstance(value, torch.Tensor) and _memory(value) is None)
        }

    def metric_states(self) -> dict[str, MetricState]:
        states = {}
        metric: Any
        for path, metric in self._submodules():
            if "Metric" in stack.class_names(metric, "torchmetrics"):
                merges = {name: _merge(metric, name) for name in metric._defaults if metric._persistent[name]}
                is_exact = all(merges.values())  # a count means nothing without the mean that it goes with
                for name, merge in merges.items():
                    states[self.prefix + path + name] = MetricState(metric, name, merge if is_exact else None)
        return states

    def load(self, values: Mapping[str, Any], left_out: Collection[str] = ()) -> tuple[list[str], list[str]]:
        """Load the module's present state, but for these keys. Returns the missing and unexpected keys."""
        state_dict = self.module.state_dict()
        for key in left_out:
            state_dict.pop(key.removeprefix(self.prefix), None)
        state_dict.update({key.removeprefix(self.prefix): value for key, value in values.items()})
        try:
            if type(self.module).load_state_dict is nn.Module.load_state_dict:
                result = self.module.load_state_dict(state_dict, strict=False)
            else:
                result = self.module.load_state_dict(state_dict)
        except Exception as error:
            message = (
                f"{type(self.module).__name__}.load_state_dict() failed: {type(error).__name__}: {error}"
            )
            raise CheckpointError(message, table=self.prefix.rstrip(".") or None) from error
        missing = [self.prefix + name for name in getattr(result, "missing_keys", ())]
        unexpected = [self.prefix + name for name in getattr(result, "unexpected_keys", ())]
        return [key for key in missing if key in left_out], [key for key in unexpected if key in values]

    def try_out(
        self, values: Mapping[str, Any], left_out: Collection[str], at_risk: Sequence[torch.Tensor]
    ) -> tuple[list[str], list[str]]:
        """As `load`, and then undo it. Only the module can tell which other keys it takes."""
        tensors = [(each, dict(each._parameters), dict(each._buffers)) for _, each in self._submodules()]
        copies = [tensor.detach().clone() for tensor in at_risk]
        try:
            return self.load(values, left_out)
        except CheckpointError as error:
            keys = listed(list(dict.fromkeys([*values, *left_out])))
            raise MismatchError(
                f"the model and the checkpoint differ in {keys}, and {error.message}"
            ) from error
        finally:
            for tensor, copy in zip(at_risk, copies, strict=True):
                if tensor.shape == copy.shape:
                    tensor.detach().copy_(copy)
                else:
                    tensor.data = copy
            for each, parameters, buffers in tensors:
                each._parameters.update(parameters)
                each._buffers.update(buffers)

    def _submodules(self) -> Iterator[tuple[str, nn.Module]]:
        for path, each in self.module.named_modules(remove_duplicate=False):
            yield (f"{path}." if path else ""), each


def _own_tensors(module: nn.Module) -> list[Any]:
    buffers = [
        value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set
    ]
    return [*module._parameters.values(), *buffers]


def _memory(value: Any) -> int | None:
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain and value.numel() else None


def _merge(metric: Any, name: str) -> Callable[[list[Any]], Any] | None:
    if isinstance(metric._defaults[name], list):
        return _joined
    if name == "has_valid_update" and stack.is_torchrec(metric, "RecMetricComputation"):
        return _MERGES["dim_zero_max"]  # flags, which a lambda reduces with `any`
    return _MERGES.get(getattr(metric._reductions[name], "__name__", ""))


def _joined(shares: list[Any]) -> list[Any]:
    return [item for share in shares for item in share]
