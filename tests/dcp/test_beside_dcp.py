"""The scripts that people have, run under DCP, under embzarr, and saved by DCP but loaded by embzarr."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import embzarr
import embzarr.dcp
from tests.support.ranks import on_ranks, run

pytestmark = pytest.mark.stack
WAYS = {"dcp": ("dcp", "dcp"), "embzarr": ("embzarr", "embzarr"), "switching": ("dcp", "embzarr")}


def api(name):
    return torch_dcp if name == "dcp" else embzarr.dcp


class App:
    """As in PyTorch's tutorials."""

    def __init__(self, model, optimizer, flat=False):
        self.model, self.optimizer = model, optimizer
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, options=self.options, **parts)


def build(seed, wrapper):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(37, 8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    if dist.is_initialized() and wrapper == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])


def train(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        (loss := model(torch.arange(step, step + 20)).square().mean()).backward()
        optimizer.step(), scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("wrapper", "flat"), [("fsdp", False), ("fsdp", True), ("ddp", False)])
def test_the_tutorials_app_state_resumes_on_another_world_size(tmp_path, wrapper, flat):
    def state_of(job, step):
        return {"app": App(*job[:2], flat), "schedule": job[2], "step": step}

    @on_ranks(2)
    def unbroken():
        for name in ("dcp", "embzarr"):
            job, future, group = build(0, wrapper), None, dist.new_group(backend="gloo")
            for step in range(3):  # always to one path, and each save waits for the one before
                train(*job, [step])
                future and future.result()
                future = api(name).async_save(
                    state_of(job, step + 1), checkpoint_id=tmp_path / name, process_group=group
                )
            losses = train(*job, range(3, 6))
            future.result()
        return losses

    def resume():
        losses = {}
        for way, (saver, loader) in WAYS.items():
            api(loader).load(state := state_of(job := build(1, wrapper), 0), checkpoint_id=tmp_path / saver)
            losses[way] = train(*job, range(state["step"], 6))
        return losses

    for losses in (run(3, resume)[0], resume()):
        assert (
            losses["embzarr"] == losses["switching"] == losses["dcp"] == pytest.approx(unbroken[0], rel=1e-4)
        )
    assert embzarr.verify(tmp_path / "embzarr").ok and embzarr.open(tmp_path / "embzarr").step == 3


@pytest.mark.parametrize("saver", ["dcp", "embzarr"])
@pytest.mark.parametrize("saved_raw", [False, True])
def test_a_new_optimizer_gets_the_state_that_it_has_no_place_for_yet(path, saver, saved_raw):
    """DCP itself would leave it empty, without a word."""

    def state_of(job, raw=False):
        return dict(
            zip(
                ["model", "optim", "schedule"],
                [each.state_dict() if raw else each for each in job],
                strict=True,
            )
        )

    @on_ranks(2)
    def unbroken():
        train(*(job := build(0, "fsdp")), range(3))
        api(saver).save(state_of(job, saved_raw), checkpoint_id=path)
        return train(*job, range(3, 6))

    def resume():
        embzarr.dcp.load(state_of(job := build(1, "fsdp")), checkpoint_id=path)
        return train(*job, range(3, 6))

    assert [run(3, resume)[0], resume()] == [pytest.approx(unbroken[0], rel=1e-4)] * 2


WHOLE = torch.arange(11 * 7.0).reshape(11, 7)


def laid_out(layout, fill):
    whole = WHOLE * fill
    if layout == "plain":
        return whole
    if isinstance(layout, int):
        ranks = [f"rank:{rank}/cpu" for rank in (3, 0, 2)]
        tensor = sharded_tensor.zeros(ChunkShardingSpec(layout, ranks), whole.shape)
        for shard in tensor.local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(whole[top : top + height, left : left + width])
        return tensor
    return distribute_tensor(whole, MESHES[len(layout)], layout, src_data_rank=None)


MESHES = {}


def held(tensor):
    if isinstance(tensor, DTensor):
        return [tensor.to_local().tolist()]
    return (
        [each.tensor.tolist() for each in tensor.local_shards()]
        if hasattr(tensor, "local_shards")
        else tensor.tolist()
    )


def test_every_layout_reshards_into_every_other(tmp_path):
    @on_ranks(4)
    def _():
        from tests.dcp.test_beside_dcp import MESHES

        MESHES.update({1: init_device_mesh("cpu", (4,)), 2: init_device_mesh("cpu", (2, 2))})
        on_a_line = [[Shard(0)], [Shard(1)], [Replicate()]]
        on_a_grid = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)]]
        pairs = dict(enumerate(itertools.product(["plain", 0, 1, *on_a_line, *on_a_grid], repeat=2)))
        for name in ("dcp", "embzarr"):
            api(name).save(
                {"of": {f"{n}": laid_out(a, 1) for n, (a, _) in pairs.items()}}, checkpoint_id=tmp_path / name
            )
        for saver, loader in WAYS.values():
            state = {f"{n}": laid_out(b, 0) for n, (_, b) in pairs.items()}
            api(loader).load({"of": state}, checkpoint_id=tmp_path / saver)
            assert list(map(held, state.values())) == [held(laid_out(b, 1)) for _, b in pairs.values()]


def test_ranks_may_have_different_keys_and_a_load_takes_any_part(tmp_path):
    def stage(number, fill):
        return {
            "layer": {f"{number}.weight": torch.full((3, 3), fill + number)},
            f"seen_{number}": [fill, number],
        }

    @on_ranks(2)
    def _():
        for name in ("dcp", "embzarr"):
            api(name).save(stage(dist.get_rank(), 5.0), checkpoint_id=tmp_path / name)

    @on_ranks(3)
    def _():
        for saver, loader in WAYS.values():
            api(loader).load(
                state := stage(number := (dist.get_rank() + 1) % 2, 0.0), checkpoint_id=tmp_path / saver
            )
            torch.testing.assert_close(state, stage(number, 5.0))


@pytest.mark.parametrize(("world", "mesh"), [(2, (1, 2)), (4, (2, 2))])
def test_fsdp2_over_a_table_that_tensor_parallelism_has_cut(tmp_path, world, mesh):
    @on_ranks(world)
    def _():
        grid = init_device_mesh("cpu", mesh, mesh_dim_names=("dp", "tp"))

        def model_of(seed, rows):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Embedding(rows, 4))
            whole = model[0].weight.detach().clone()
            parallelize_module(model, grid["tp"], {"0": RowwiseParallel(input_layouts=Replicate())})
            return fully_shard(model, mesh=grid["dp"]), whole

        for rows in (24, 22):
            (model, whole), (fresh, _) = model_of(0, rows), model_of(1, rows)
            embzarr.dcp.save({"model": model}, checkpoint_id=tmp_path / f"{rows}")
            assert embzarr.open(tmp_path / f"{rows}").tables["0"][:].tolist() == whole.tolist()
            embzarr.dcp.load({"model": fresh}, checkpoint_id=tmp_path / f"{rows}")
            assert held(fresh[0].weight) == held(model[0].weight)
