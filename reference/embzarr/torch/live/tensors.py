"""The tensors, arrays and bytes within a `state_dict`, to and from their stored elements."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embzarr.errors import UnsupportedError
from embzarr.format import dtypes, state
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Shape
from embzarr.format.rules import MAX_JSON_DEPTH
from embzarr.format.state import TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.torch.live.devices import current_accelerator, synchronize
from embzarr.torch.live.shards import is_distributed, numpy_view, shard_at, torch_dtype

ARRAY_TYPES = (torch.Tensor, np.ndarray, bytes)


def elements(value: Any, where: str) -> tuple[str, NDArray, str]:
    """As `state.numpy_values`, for a tensor too."""
    if not isinstance(value, torch.Tensor):
        return state.numpy_values(value, where)
    if is_distributed(value):
        raise UnsupportedError(f"{where} is a sharded tensor, which only the model and state= can hold")
    dtype = dtypes.logical_name(value.dtype, where)
    plain = shard_at((0,) * value.dim(), value, where).tensor
    synchronize(plain.device)
    return TENSOR, numpy_view(plain.cpu()).reshape(value.shape), dtype


def device_field(value: Any) -> dict[str, str]:
    on_device = isinstance(value, torch.Tensor) and not is_distributed(value) and value.device.type != "cpu"
    return {"device": value.device.type} if on_device else {}


def as_tensor(values: NDArray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(values).view(torch_dtype(dtype))


def on_host(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
    return as_tensor(values, dtype) if array.tag == TENSOR else state.from_numpy(array.tag, values, dtype)


def restored(live: Any, array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
    """A tensor goes where the one at its place in `live` is, or else to the kind of device that it was on."""
    value = on_host(array, values, dtype, path)
    if array.tag != TENSOR:
        return value
    if isinstance(present := part_at(live, path), torch.Tensor) and not is_distributed(present):
        return value.to(present.device)
    accelerator = current_accelerator() if "device" in array.body else None
    return value.to(accelerator) if accelerator and accelerator.type == array.body["device"] else value


def axis_order(tensor: torch.Tensor | None) -> list[int] | None:
    """The axes from the outermost in memory, unless that is C order. A product's rounding depends on it."""
    if tensor is None or is_distributed(tensor) or tensor.layout != torch.strided or tensor.is_contiguous():
        return None
    strides = tensor.stride()
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


def empty_in_order(
    shape: Shape, order: Sequence[int] | None, dtype: torch.dtype, device: Any
) -> torch.Tensor:
    return torch.empty_permuted(shape, list(order or range(len(shape))), dtype=dtype, device=device)


def tensors_within(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | deque) and depth < MAX_JSON_DEPTH:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_within(item, depth + 1)


def memory_in(value: Any) -> set[int]:
    """Where the tensors within a value are, so that two values can be seen to share some."""
    return {memory_of(tensor) or id(tensor) for tensor in tensors_within(value)}


def memory_of(value: Any) -> int | None:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain and value.numel() else None


def has_leaves(value: Any) -> bool:
    """Whether it is or holds anything but empty containers."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(has_leaves, value.values() if isinstance(value, Mapping) else value))
    return True


def with_keys_of(live: Any, saved: Any) -> Any:
    """Undo what other tools do to dicts: DCP turns integer keys into text, and leaves out empty dicts."""
    if type(live) is list and type(saved) is list and len(live) == len(saved):
        return list(map(with_keys_of, live, saved))
    if not (isinstance(live, Mapping) and type(saved) is dict):
        return saved
    has_numbers = bool(live) and all(type(key) is int for key in live)
    keys = {
        key: int(key) if has_numbers and isinstance(key, str) and key.isdecimal() else key for key in saved
    }
    empty: dict[Any, Any] = {key: {} for key, item in live.items() if isinstance(item, Mapping) and not item}
    values = empty | {own: with_keys_of(live.get(own), saved[key]) for key, own in keys.items()}
    return Counter(values) if isinstance(live, Counter) else values


def part_at(value: Any, path: Path) -> Any:
    """None if there is no such part."""
    for step in path:
        if isinstance(value, list | tuple):
            value = value[step] if isinstance(step, int) and step < len(value) else None
        else:
            value = value.get(step) if hasattr(value, "get") else None
    return value
