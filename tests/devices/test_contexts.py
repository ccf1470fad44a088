"""Which of several GPUs are touched. The simulated device is a single one, so CPU tensors pose as GPU 5's."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import torch

import embzarr.torch
from embzarr.torch.live import devices
from embzarr.torch.live.shards import LocalShard
from tests.devices.jobs import holding

GPU = torch.device("cuda", 5)


class Cuda:
    """As in torch's source: a thread starts on GPU 0, and setting a device or a stream opens a context."""

    def __init__(self):
        self.contexts, self._thread = set(), threading.local()

    @property
    def current(self):
        return getattr(self._thread, "index", 0)

    def touch(self, index=None):
        self._thread.index = self.current if index is None else index
        self.contexts.add(self.current)

    @contextlib.contextmanager
    def device(self, device):
        before = self.current
        self.touch(device.index)
        yield
        self._thread.index = before  # the one way back that opens no context

    def Stream(self, device):
        return SimpleNamespace(index=device.index, synchronize=lambda: None)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current
        self.touch(stream.index)
        yield
        self.touch(before)

    def synchronize(self, device):
        self.contexts.add(device.index)

    def cudart(self):
        return SimpleNamespace(
            cudaHostRegister=lambda *_: self.touch() or 0, cudaHostUnregister=lambda _: self.touch()
        )

    def get_rng_state(self, device):
        self.contexts.add(device.index)
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device):
        self.contexts.add(device.index)


def test_only_the_tensors_own_gpu_gets_a_context(tmp_path):
    cuda, model, empty = Cuda(), holding(t=torch.ones(300_000, 64)), torch.empty

    def pinning_empty(*shape, pin_memory=False, **options):
        if pin_memory:
            cuda.touch()
        return empty(*shape, **options)

    with (
        mock.patch.object(LocalShard, "device", GPU),
        mock.patch.object(devices, "devices_of", lambda _: [GPU]),
        mock.patch("torch.get_device_module", lambda _: cuda),
        mock.patch("torch.empty", pinning_empty),
    ):
        embzarr.torch.save(tmp_path / "a", model, rng=True)
        embzarr.torch.async_save(tmp_path / "b", model).result()
        embzarr.torch.save(tmp_path / "c", model, base=tmp_path / "a")
        embzarr.torch.load(tmp_path / "a", model, rng=True)
        embzarr.torch.release_memory()
    assert (cuda.contexts, cuda.current) == ({5}, 0)
