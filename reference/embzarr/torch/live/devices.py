"""An accelerator's waits, streams, pinned memory and generators, through `torch.get_device_module`."""

import random
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from queue import LifoQueue
from typing import Any

import numpy as np
import torch
from torch import nn

from embzarr.errors import CheckpointError
from embzarr.parallel import THREADS

_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every GPU, and not only the current one."""
_idle_streams: dict[tuple[Any, torch.device], LifoQueue[Any]] = {}
"""CUDA's allocator keeps memory for each stream, so a few are made once and then reused."""
_lock = threading.Lock()
_ON_THE_HOST: dict[str, Any] = {
    "python": random.setstate,
    "numpy": np.random.set_state,
    "torch": torch.set_rng_state,
}


def current_accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def devices_of(modules: Iterable[Any]) -> list[torch.device]:
    """The accelerators that hold their tensors. With none, the current one, if the program has started it."""
    accelerator = current_accelerator()
    if not accelerator:
        return []
    found = set()
    pending = [each for each in modules if isinstance(each, nn.Module)]
    while pending:
        module = pending.pop()
        tensors = (*module._parameters.values(), *module._buffers.values())
        found |= {each.device for each in tensors if each is not None}
        pending += [child for child in module._modules.values() if child is not None]
    if devices := sorted((each for each in found if each.type not in ("cpu", "meta")), key=str):
        return devices
    backend = torch.get_device_module(accelerator)
    return [accelerator] if hasattr(backend, "is_initialized") and backend.is_initialized() else []


def has_streams(device: torch.device) -> bool:
    """Apple's GPU has none, so copies to and from it block."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


def synchronize(*devices: torch.device) -> None:
    """Wait for all that is queued on them, on any stream."""
    for device in devices:
        if has_streams(device):
            torch.get_device_module(device).synchronize(device)
        elif device.type != "cpu":
            torch.get_device_module(device).synchronize()


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """What the block queues has ended when it is left. On a device with no streams, threads take turns."""
    backend = torch.get_device_module(device)
    # A new thread's current device is GPU 0, and leaving a stream from there opens a context on it.
    with _current(device):
        idle = _idle_streams_of(device)
        stream = idle.get()
        try:
            with nullcontext() if stream is None else backend.stream(stream):
                yield
        finally:
            idle.put(stream)
            (backend if stream is None else stream).synchronize()


def _idle_streams_of(device: torch.device) -> LifoQueue[Any]:
    """A device with no streams has a single None, for which threads then queue."""
    backend = torch.get_device_module(device)
    with _lock:
        if (backend, device) not in _idle_streams:
            streams = [backend.Stream(device) for _ in range(THREADS)] if has_streams(device) else [None]
            _idle_streams[backend, device] = LifoQueue()
            for stream in streams:
                _idle_streams[backend, device].put(stream)
        return _idle_streams[backend, device]


def _current(device: torch.device) -> Any:
    return torch.get_device_module(device).device(device) if has_streams(device) else nullcontext()


def host_buffer(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """For one copy to or from the device. torch keeps pinned memory that is freed, and hands it out again."""
    with _current(device):
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=has_streams(device))


def pinned_bytes(device: torch.device, size: int) -> torch.Tensor:
    """Memory to keep. CUDA's own allocator would round it up to a power of two, and never give it back."""
    if not hasattr(backend := torch.get_device_module(device), "cudart"):
        return host_buffer(device, (size,), torch.uint8)
    memory, runtime = torch.empty(size, dtype=torch.uint8, device="cpu"), backend.cudart()
    with _current(device):
        if error := int(runtime.cudaHostRegister(memory.data_ptr(), size, _PORTABLE)):
            message = f"cannot pin {size:,} bytes for a background save (CUDA error {error})"
            raise CheckpointError(f"{message}; pass a lower max_memory=")

    def unpin(storage: torch.UntypedStorage) -> None:
        with _current(device):
            runtime.cudaHostUnregister(storage.data_ptr())

    weakref.finalize(memory, unpin, memory.untyped_storage()).atexit = False
    return memory


class Generators:
    """The random generators that `rng=True` covers. A device's has the name of its type, such as `cuda`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        for name, device in self._devices().items():
            state[name] = torch.get_device_module(device).get_rng_state(device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, restore in _ON_THE_HOST.items():
            if name in state:
                restore(state[name])
        for name, device in self._devices(state).items():
            if name in state:
                backend = torch.get_device_module(device)
                # Asking starts CUDA, which would otherwise replay an earlier `manual_seed` over this state.
                backend.get_rng_state(device)
                backend.set_rng_state(state[name], device)

    def unmatched(self, state: dict[str, Any]) -> list[str]:
        """The generators that only one of the job and the saved state has."""
        return sorted(state.keys() ^ {*_ON_THE_HOST, *self._devices(state)})

    def _devices(self, saved: Container[str] = ()) -> dict[str, torch.device]:
        """Further ones are numbered by their order, since a restart may give a rank other GPUs."""
        devices = devices_of([self._model])
        accelerator = current_accelerator()
        if not devices and accelerator and accelerator.type in saved:
            devices = [accelerator]
        return {f"{each.type}:{place}" if place else each.type: each for place, each in enumerate(devices)}
