"""`make gpu`: the public API on two processes, with real CUDA tensors. It needs torch alone.

The same jobs run on CPU everywhere, so that they are known to work before a GPU is at hand.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import embzarr
from embzarr.torch import async_save, load, save
from tests.support.ranks import Ranks, on_ranks

GPUS = torch.cuda.device_count()
needs_cuda = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")
ROWS, DIM = 200_000, 64


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def sharded(device, axis, fill=1):
    """This rank's half of a table. With one GPU both ranks use it."""
    if device == "cuda":
        torch.cuda.set_device(dist.get_rank() % GPUS)
    whole = torch.arange(ROWS * DIM, dtype=torch.float32).reshape(ROWS, DIM) * fill
    half = whole.chunk(2, axis)[dist.get_rank()].contiguous().to(device)
    model = nn.ModuleDict({"user": nn.Embedding(1, DIM)})
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    model.user.weight = nn.Parameter(DTensor.from_local(half, mesh, [Shard(axis)], run_check=False))
    return model


def local(model):
    return model.user.weight.to_local().detach()


@pytest.mark.parametrize(("saved_axis", "axis"), [(0, 1), (1, 0)])
def test_shards_move_to_another_layout(path, device, saved_axis, axis):
    @on_ranks(2)
    def _():
        save(path, sharded(device, saved_axis))
        load(path, model := sharded(device, axis, fill=0))
        assert torch.equal(local(model), local(sharded(device, axis)))

    assert embzarr.open(path).tables["user"].weight[ROWS - 1, DIM - 1] == ROWS * DIM - 1


def test_a_background_save_holds_the_values_at_the_call(path, device):
    @on_ranks(2)
    def _():
        pending = async_save(path, model := sharded(device, 0))
        local(model).zero_()
        pending.result()
        load(path, model)
        assert torch.equal(local(model), local(sharded(device, 0)))


@needs_cuda
def test_copies_wait_for_queued_work_and_take_no_shard_of_device_memory(path):
    @on_ranks(2)
    def _():
        model = sharded("cuda", 0, fill=0)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            local(model).add_(1)
        save(path, model)
        assert torch.cuda.max_memory_allocated() - before < local(model).nbytes / 4

    assert (embzarr.open(path).tables["user"].weight[:] == 1).all()


@needs_cuda
def test_a_process_group_that_is_nccl_only(path):
    @on_ranks(2)
    def _():
        torch.cuda.set_device(dist.get_rank() % GPUS)
        torch.manual_seed(0)
        save(path, nn.Embedding(9, 4).cuda(), process_group=dist.new_group(backend="nccl"))

    assert embzarr.open(path).tables["weight"].sharding.world_size == 2


@needs_two_gpus
def test_no_rank_opens_a_context_on_another_ranks_gpu(tmp_path):
    def job():
        model = sharded("cuda", 0)
        save(tmp_path / "a", model)
        async_save(tmp_path / "b", model).result()
        load(tmp_path / "a", model)
        return [index for index in range(GPUS) if torch._C._cuda_hasPrimaryContext(index)]

    with Ranks(2) as ranks:
        assert ranks.run(job) == [[0], [1]]
