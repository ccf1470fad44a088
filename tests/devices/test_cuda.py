"""`make gpu`: the jobs of the simulated device on real CUDA tensors, and what only a GPU can show."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import embzarr
from embzarr.torch import async_save, load, release_memory, save
from embzarr.torch.live import host_copy
from tests.devices import jobs
from tests.support.ranks import Ranks, on_ranks, run

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")


@pytest.mark.parametrize("job", jobs.ON_ONE_RANK, ids=lambda job: job.__name__)
def test_on_one_rank(tmp_path, job):
    run(1, job, "cuda", tmp_path)


def test_on_two_ranks(tmp_path):
    run(2, jobs.shards_move_to_another_layout, "cuda", tmp_path)


def test_a_long_run_reserves_no_more_memory_and_its_host_copy_is_pinned(tmp_path):
    @on_ranks(1)
    def _():
        save(tmp_path / "base", *(job := jobs.build("cuda")))
        jobs.train(*job, slice(10))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        for step in range(40):
            async_save(tmp_path / f"{step}", *job, base=tmp_path / "base").result()
        assert torch.cuda.max_memory_reserved() - before < 2**28
        assert host_copy._kept[job[0].user.weight.device].is_pinned()
        release_memory()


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
        model = jobs.sharded("cuda", 0)
        save(tmp_path / "a", model, rng=True)
        async_save(tmp_path / "b", model).result()
        load(tmp_path / "a", model, rng=True)
        return [index for index in range(GPUS) if torch._C._cuda_hasPrimaryContext(index)]

    with Ranks(2) as ranks:
        assert ranks.run(job) == [[0], [1]]
