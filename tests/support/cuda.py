"""A stand-in for `torch.cuda` that records its calls, with CPU tensors posing as those of one GPU.

It keeps the rules of torch's source that matter here: each thread starts on device 0, setting a stream sets
its device, and setting a device opens a context on it unless that is `torch.cuda.device` putting one back.
"""

import contextlib
import threading
import weakref
from unittest import mock

import torch

from embzarr.torch.live.shards import LocalShard


class Stream:
    def __init__(self, cuda, index):
        self.cuda, self.index, self.queued = cuda, index, 0

    def synchronize(self):
        self.queued = 0


class RecordingCuda:
    def __init__(self):
        self.contexts, self.streams, self.calls = set(), [], []
        self.pinned_bytes = self.most_pinned_bytes = 0
        self._thread, self._lock = threading.local(), threading.RLock()

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, index):
        self._thread.device = index
        self.contexts.add(index)

    @contextlib.contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device.index)
        try:
            yield
        finally:
            self._thread.device = before

    def Stream(self, device):
        self.streams.append(stream := Stream(self, device.index))
        return stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_device()
        self.set_device(stream.index)
        self.calls.append("copy")
        stream.queued += 1
        try:
            yield
        finally:
            self.set_device(before)

    def synchronize(self, device):
        with self.device(device):
            self.calls.append("synchronize")

    def count_pinned(self, size):
        with self._lock:
            self.pinned_bytes += size
            self.most_pinned_bytes = max(self.most_pinned_bytes, self.pinned_bytes)


@contextlib.contextmanager
def tensors_on_gpu(index):
    cuda, empty, get_device_module = RecordingCuda(), torch.empty, torch.get_device_module

    def pinning_empty(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        if pin_memory:
            cuda.contexts.add(cuda.current_device())
            cuda.count_pinned(tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), cuda.count_pinned, -tensor.nbytes)
        return tensor

    with (
        mock.patch.object(LocalShard, "device", torch.device("cuda", index)),
        mock.patch("torch.get_device_module", lambda d: cuda if d.type == "cuda" else get_device_module(d)),
        mock.patch("torch.empty", pinning_empty),
    ):
        yield cuda
