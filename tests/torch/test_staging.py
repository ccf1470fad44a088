"""The route that a GPU's tensors take, against a stand-in that records the CUDA calls."""

import numpy as np
import pytest
import torch

import embzarr
from embzarr.parallel import THREADS
from embzarr.torch import async_save, load, save
from embzarr.torch.live.staging import SLAB_BYTES
from tests.support.cuda import tensors_on_gpu


def holding(tensor):
    module = torch.nn.Module()
    module.register_buffer("t", tensor)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool])
def test_a_round_trip_through_bounded_pinned_memory(path, dtype):
    source = (torch.randn(200_003, 64) * 3).round().to(dtype)
    target = torch.zeros(200_003, 80, dtype=dtype)[:, 8:72]
    with tensors_on_gpu(0) as cuda:
        save(path, holding(source))
        load(path, holding(target))
    assert torch.equal(target, source)
    np.testing.assert_array_equal(embzarr.open(path).dense["t"][:], source.double())
    assert 0 < cuda.most_pinned_bytes <= THREADS * SLAB_BYTES


def test_a_background_save_holds_the_values_at_the_call(path):
    source = torch.ones(50_000, 64)
    with tensors_on_gpu(0):
        pending = async_save(path, holding(source))
        source.zero_()
        pending.result()
    assert (embzarr.open(path).dense["t"][:] == 1).all()


@pytest.mark.parametrize("call", ["save", "async_save", "load"])
def test_only_the_tensors_own_gpu_gets_a_context_and_every_copy_is_in_order(tmp_path, call):
    model = holding(torch.ones(300_000, 64))
    save(tmp_path / "load", model)
    with tensors_on_gpu(5) as cuda:
        if pending := getattr(embzarr.torch, call)(tmp_path / call, model):
            getattr(pending, "result", lambda: None)()
        assert cuda.current_device() == 0, "the caller's device is put back"
    assert cuda.contexts == {5}
    assert cuda.calls[:2] == ["synchronize", "copy"], "copies come after all that training has queued"
    assert cuda.streams and not any(stream.queued for stream in cuda.streams)
