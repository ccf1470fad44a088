"""Modules that customise their `state_dict`: the values that they make up, and the hooks that a load runs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from embzarr.errors import CheckpointError, MismatchError
from embzarr.messages import listed
from embzarr.torch.live import metrics
from embzarr.torch.live.metrics import MetricState
from embzarr.torch.live.shards import is_distributed
from embzarr.torch.live.tensors import memory_of

# Their hooks only read older layouts, or do what the engine does itself.
_TORCHS_OWN = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch.distributed.")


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
        memory = {memory_of(tensor) for _, each in self._submodules() for tensor in _own_tensors(each)}
        memory.discard(None)
        known = {
            path + name for path, each in self._submodules() for name in each._parameters | each._buffers
        }
        special = self._special_paths()
        return {
            self.prefix + name: value
            for name, value in state_dict.items()
            if not (name.startswith(special) or is_distributed(value) or memory_of(value) in memory)
            and not (name in known and isinstance(value, torch.Tensor) and memory_of(value) is None)
        }

    def metric_states(self) -> dict[str, MetricState]:
        return {
            self.prefix + path + name: state
            for path, module in self._submodules()
            if metrics.is_metric(module)
            for name, state in metrics.states_of(module, persistent=True).items()
        }

    def own_keys(self, state_dict: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The keys at which its state dict differs from `tensors`, which are the model's, by key.

        A key has None if the state dict leaves that tensor out, a view if it shows a tensor under another
        key or shape, and the value itself if that shares a tensor's memory in a way that no view describes.
        """
        special = tuple(self.prefix + path for path in self._special_paths())
        ours = {k: t for k, t in tensors.items() if k.startswith(self.prefix) and not k.startswith(special)}
        by_path = {
            path + name: t
            for path, each in self._submodules()
            for name, t in (each._parameters | each._buffers).items()
        }
        by_memory: dict[int | None, list[str]] = {}
        for key, tensor in ours.items():
            by_memory.setdefault(_local_memory(tensor), []).append(key)
        own: dict[str, Any] = {
            key: None for key, tensor in ours.items() if _local_memory(tensor) and not is_distributed(tensor)
        }
        for name, value in state_dict.items():
            key = self.prefix + name
            holders = by_memory.get(_local_memory(value), []) if _local_memory(value) else []
            views = {each: view for each in holders if (view := _view_of(ours[each], value)) is not None}
            plain = [
                each for each in views if not views[each] and (each == key or by_path.get(name) is ours[each])
            ]
            for each in plain:
                own.pop(each, None)
            if views and not plain:
                own[key] = next({"of": each} | view for each, view in views.items())
            elif holders and not views:
                own[key] = {"value": value}
        return own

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

    def _special_paths(self) -> tuple[str, ...]:
        return tuple(path for path, each in self._submodules() if self.is_special(each))

    def _submodules(self) -> Iterator[tuple[str, nn.Module]]:
        for path, each in self.module.named_modules(remove_duplicate=False):
            yield (f"{path}." if path else ""), each


def _own_tensors(module: nn.Module) -> list[Any]:
    buffers = [
        value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set
    ]
    return [*module._parameters.values(), *buffers]


def _local_memory(value: Any) -> int | None:
    return memory_of(getattr(value, "_local_tensor", value))


def _view_of(whole: torch.Tensor, part: torch.Tensor) -> dict[str, Any] | None:
    """In elements of `whole`, in C order. Empty if the two are the same, and None if it cannot be said."""
    if is_distributed(whole) or is_distributed(part):
        return {} if part.shape == whole.shape else None
    offset = int(part.storage_offset() - whole.storage_offset())
    if (part.dtype, part.shape, part.stride(), offset) == (whole.dtype, whole.shape, whole.stride(), 0):
        return {}
    last = offset + sum(
        (length - 1) * stride for length, stride in zip(part.shape, part.stride(), strict=True)
    )
    if part.dtype != whole.dtype or not whole.is_contiguous() or offset < 0 or last >= whole.numel():
        return None
    return {"shape": list(part.shape), "strides": list(part.stride()), "offset": offset}
