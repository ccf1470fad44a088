"""The tensors, arrays and bytes within a `state_dict`, to and from their stored elements."""

from typing import Any

import numpy as np
import torch

from embzarr.errors import UnsupportedError
from embzarr.format import dtypes, state
from embzarr.format.dtypes import NDArray
from embzarr.format.state import TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.torch.shards import is_distributed, numpy_view, shard_at, torch_dtype

ARRAY_TYPES = (torch.Tensor, np.ndarray, bytes)


def elements(value: Any, where: str) -> tuple[str, NDArray, str]:
    """As `state.numpy_values`, for a tensor too."""
    if not isinstance(value, torch.Tensor):
        return state.numpy_values(value, where)
    if is_distributed(value):
        raise UnsupportedError(f"{where} is a sharded tensor, which only the model and state= can hold")
    dtype = dtypes.logical_name(value.dtype, where)
    plain = shard_at((0,) * value.dim(), value, where).tensor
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
    accelerator = (
        torch.accelerator.current_accelerator(check_available=True) if "device" in array.body else None
    )
    return value.to(accelerator) if accelerator and accelerator.type == array.body["device"] else value


def part_at(value: Any, path: Path) -> Any:
    """None if there is no such part."""
    for step in path:
        if isinstance(value, list | tuple):
            value = value[step] if isinstance(step, int) and step < len(value) else None
        else:
            value = value.get(step) if hasattr(value, "get") else None
    return value
