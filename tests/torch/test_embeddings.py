"""Plain PyTorch embeddings as tables."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import embzarr
from embzarr import CheckpointWarning
from embzarr.torch import CheckpointManager, load, save
from tests.support.ranks import run

pytestmark = pytest.mark.stack


class Net(nn.Module):
    def __init__(self, seed=0, sparse=False, users=11):
        super().__init__()
        torch.manual_seed(seed)
        self.user = nn.Embedding(users, 6, sparse=sparse)
        self.towers = nn.ModuleDict({"tags": nn.EmbeddingBag(7, 6, mode="mean", sparse=sparse)})

    def forward(self, step):
        ids = torch.randint(7, (4, 3), generator=torch.Generator().manual_seed(step))
        return (self.user(ids[:, 0]) * self.towers.tags(ids) - 1).square().mean()


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        (loss := model(step)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def fully_sharded(model):
    fully_shard(model, mesh=mesh()).set_force_sum_reduction_for_comms(
        True
    )  # else torch 2.8's gloo does not average
    return model


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp2": fully_sharded,
    "dtensor": lambda model: parallelize_module(
        model, mesh(), {"user": ColwiseParallel(output_layouts=Replicate())}
    ),
}
SPARSE = {
    "SparseAdam": lambda parameters: torch.optim.SparseAdam(list(parameters), lr=0.1),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


def test_every_embedding_is_a_table_named_after_its_module(path, cli):
    save(path, model := Net())
    checkpoint = embzarr.open(path)
    assert [table.name for table in checkpoint.tables.values()] == ["user", "towers.tags"]
    assert not checkpoint.dense
    np.testing.assert_array_equal(checkpoint.tables["user"].weight[:], model.user.weight.detach())
    for command in (["rows", path, "user", 3], ["stats", path], ["quantize", path, f"{path}-8", "--bits=8"]):
        assert cli(*command).status == 0
    assert embzarr.open(f"{path}-8").tables["towers.tags"].encoding == "rowwise_quantized"


@pytest.mark.parametrize(("before", "after"), [("ddp", "fsdp2"), ("fsdp2", "dtensor"), ("dtensor", "ddp")])
def test_training_resumes_under_another_wrapper_and_world_size(path, before, after):
    def build(wrapper, seed):
        model = WRAPPERS[wrapper](Net(seed))
        return model, torch.optim.Adam(model.parameters(), lr=0.1 + seed, foreach=False)

    def start():
        train(*(job := build(before, 0)), range(3))
        save(path, *job)
        return train(*job, range(3, 6))

    def resume():
        load(path, *(job := build(after, 1)))
        return train(*job, range(3, 6))

    expected = run(2, start)[0]
    assert run(3, resume) == [pytest.approx(expected, abs=1e-6)] * 3
    assert list(embzarr.open(path).tables) == ["user.weight", "towers.tags.weight"]


@pytest.mark.skipif(
    torch.__version__ < "2.9", reason="its gloo corrupts memory when it reduces sparse gradients"
)
@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_gradients_resume_under_ddp_and_in_one_process(path, kind):
    def build(seed):
        model = Net(seed, sparse=True)
        model = WRAPPERS["ddp"](model) if dist.is_initialized() else model
        return model, SPARSE[kind](model.parameters())

    def start():
        train(*(job := build(0)), range(3))
        save(path, *job)
        return train(*job, range(3, 6))

    def resume():
        load(path, *(job := build(1)))
        return train(*job, range(3, 6))

    expected = run(2, start)[0]
    assert [*run(2, resume), resume()] == [pytest.approx(expected, abs=1e-6)] * 3


def test_a_table_grows_and_its_new_rows_get_fresh_state(path):
    source, target = Net(sparse=True), Net(1, sparse=True, users=15)
    train(source, optimizer := SPARSE["SparseAdam"](source.parameters()), range(2))
    save(path, source, optimizer)
    new_rows = target.user.weight[11:].clone()
    load(path, target, grown := SPARSE["SparseAdam"](target.parameters()), grow=True)
    assert torch.equal(target.user.weight, torch.cat([source.user.weight, new_rows]))
    moments = optimizer.state[source.user.weight]["exp_avg"]
    assert torch.equal(grown.state[target.user.weight]["exp_avg"], torch.cat([moments, torch.zeros(4, 6)]))
    assert np.isfinite(train(target, grown, [2]))


def test_a_warm_start_from_vectors(path):
    embzarr.write(path, {"user": np.full((11, 6), 3, np.float32)})
    load(path, model := Net(), tables=["user"], dense=False)
    assert (model.user.weight == 3).all()


def test_warnings_point_at_the_callers_line(tmp_path):
    model = Net()
    with CheckpointManager(tmp_path, model) as manager:
        manager.save(1)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.warns(CheckpointWarning) as said:
        load(tmp_path / "step-1", model, optimizer)
        CheckpointManager(tmp_path, model, optimizer).restore()
    assert [warning.filename for warning in said] == [__file__] * 2


@pytest.mark.slow
def test_the_example_resumes_on_another_world_size_with_no_torchrec(tmp_path):
    for name in ("torchrec", "fbgemm_gpu"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    root = Path(__file__).parents[2] / "reference"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{root}"}
    output = subprocess.check_output(
        [sys.executable, root / "examples/plain_torch.py"], env=environment, text=True
    )
    assert "resumed on 3" in output
