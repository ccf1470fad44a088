"""What a module keeps beside the model's entries comes back exactly, or the load says why not."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from embzarr import MismatchError
from embzarr.torch import load, save
from tests.support.ranks import on_ranks
from tests.support.runs import counter


def average(dtype, mesh=None):
    module, values = nn.Module(), torch.linspace(0, 1, 8).to(dtype)
    module.register_buffer("mean", distribute_tensor(values, mesh, [Shard(0)]) if mesh else values)
    return module


def rounds_only_when_asked(path, is_sharded):
    mesh = init_device_mesh("cpu", (2,)) if is_sharded else None
    save(path, counter(), state={"ema": average(torch.float32, mesh)})
    for dtype, options in [("bfloat16", {"cast": True}), ("float64", {})]:
        ema = average(getattr(torch, dtype), mesh)
        ema.mean.zero_()
        if options:
            with pytest.raises(MismatchError, match=r"ema\.mean.*bfloat16.*float32.*cast=True"):
                load(path, counter(), state={"ema": ema})
        report = load(path, counter(), state={"ema": ema}, **options)
        assert report.converted == [("ema.mean", f"cast from float32 to {dtype}")]
        loaded = ema.mean.full_tensor() if mesh else ema.mean
        assert torch.equal(loaded, torch.linspace(0, 1, 8).to(loaded.dtype))


def test_a_module_in_state_is_rounded_only_when_asked(path):
    rounds_only_when_asked(path, is_sharded=False)


def test_a_sharded_module_in_state_is_rounded_only_when_asked(path):
    @on_ranks(2)
    def _():
        rounds_only_when_asked(path, is_sharded=True)


def test_a_load_that_is_not_strict_reports_the_keys_that_it_left_out(path):
    saved = nn.ModuleDict({"both": average(torch.float32), "old": average(torch.float32)})
    saved.both.mean.fill_(3)
    save(path, counter(), state={"ema": saved})
    ema = nn.ModuleDict({"both": average(torch.float32), "new": average(torch.float32)})
    report = load(path, counter(), state={"ema": ema}, strict=False)
    assert torch.equal(ema.both.mean, saved.both.mean)
    assert report.initialised == [("ema.new.mean", "not in the checkpoint")]
    assert report.skipped == [("ema.old.mean", "not in the object")]


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def _save_to_state_dict(self, destination, prefix, _):
        destination[f"{prefix}scale_extra_state"] = torch.tensor(self.scale)

    def _load_from_state_dict(self, state_dict, prefix, *_):
        self.scale = int(state_dict.get(f"{prefix}scale_extra_state", self.scale))


def test_a_key_that_only_ends_like_extra_state_is_saved(path):
    save(path, nn.Sequential(Scaled(7)))
    load(path, model := nn.Sequential(Scaled(0)))
    assert model[0].scale == 7


def test_a_load_hook_does_not_let_a_module_be_rounded(path):
    save(path, counter(), state={"ema": average(torch.float32)})
    ema = average(torch.bfloat16)
    ema.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(MismatchError, match="cast=True"):
        load(path, counter(), state={"ema": ema})


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def get_extra_state(self):
        return {"seen": 4}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_the_report_says_what_became_of_extra_state(path):
    save(path, Counting())
    assert "_extra_state" in load(path, Counting()).loaded
    for options in ({"dense": False}, {"skip": ["_extra_state"]}):
        report = load(path, Counting(), **options)
        assert "_extra_state" not in report.loaded and ("_extra_state", "not asked for") in report.skipped
