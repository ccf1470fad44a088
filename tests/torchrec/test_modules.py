"""Keys, dense state, and models that must be refused."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import embzarr
import embzarr.torch
from embzarr import MismatchError, UnsupportedError, UsageError
from embzarr.torchrec import load, save
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks, run

pytestmark = pytest.mark.stack


class Assorted(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(3)
        self.norm(torch.randn(5 + seed, 3))
        self.scale = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.brain = nn.Parameter(torch.randn(3, 5).bfloat16().t())
        self.empty = nn.Parameter(torch.zeros(4, 0))
        self.register_buffer("mask", torch.rand(9) > 0.5)
        self.register_buffer("ids", torch.randint(2**62, (2, 1, 2)))
        self.register_buffer("cache", torch.randn(2), persistent=False)
        self.notes = {seed: (1.5, float("inf"))}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_dense_state_of_every_kind_loads_in_place(path):
    source, target = Assorted(0), Assorted(1)
    held = dict(target.named_parameters())
    save(path, source)
    load(path, target)
    for key, value in source.state_dict().items():
        assert (
            target.notes == value if key == "_extra_state" else torch.equal(target.state_dict()[key], value)
        )
    assert all(torch.equal(held[key], value) for key, value in source.named_parameters())
    assert not torch.equal(target.cache, source.cache)
    dense = embzarr.open(path).dense
    assert set(dense) == set(source.state_dict()) - {"_extra_state"}
    assert (dense["scale"].shape, dense["scale"][...]) == ((), source.scale.item())


def test_state_that_json_cannot_hold_is_refused_by_key(path):
    model = nn.ModuleDict({"inner": Assorted(0)})
    model["inner"].notes = {"when": object()}
    with pytest.raises(UsageError, match=r"inner\._extra_state.*when.* is a object"):
        save(path, model)
    assert not list(path.parent.iterdir())


def test_tied_keys_are_aliases(tmp_path):
    def build(tied):
        tables = [torchrec.EmbeddingBagConfig(4, 8, "t", feature_names=["f"])]
        model = nn.ModuleDict({"out": nn.Linear(8, 4), "ebc": torchrec.EmbeddingBagCollection(tables)})
        if tied:
            model["out"].weight = model["ebc"].embedding_bags["t"].weight
        return model

    save(tmp_path / "tied", source := build(True))
    checkpoint = embzarr.open(tmp_path / "tied")
    assert (checkpoint.tables["t"].aliases, list(checkpoint.dense)) == (("out.weight",), ["out.bias"])
    for target in (build(True), build(False)):
        load(tmp_path / "tied", target)
        assert torch.equal(target["out"].weight, source["out"].weight)
        assert torch.equal(target["ebc"].embedding_bags["t"].weight, source["out"].weight)
    save(tmp_path / "apart", build(False))
    with pytest.raises(MismatchError, match="saved with separate values"):
        load(tmp_path / "apart", build(True))


def test_wrappers_never_show_in_a_key(path):
    @on_ranks(2)
    def _():
        def layers(seed):
            torch.manual_seed(seed)
            return nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

        a, b, c = layers(0)
        job, other = Job([Table("t")], head=True), Job([Table("t", "column_wise")], seed=1)
        wrapped = {
            "a": torch.compile(a),
            "b": checkpoint_wrapper(b),
            "c": nn.parallel.DistributedDataParallel(c),
        }
        save(path, torch.compile(nn.ModuleDict(wrapped | {"module": job.model, "other": other.model})))

        checkpoint = embzarr.open(path)
        assert list(checkpoint.tables) == [f"module.{job.key('t')}", f"other.{job.key('t')}"]
        prefixes = ("a", "b", "c", "module.head")
        assert list(checkpoint.dense) == [f"{p}.{name}" for p in prefixes for name in ("weight", "bias")]
        with pytest.raises(KeyError, match="more than one table is named 't'"):
            checkpoint.tables["t"]

        bare = dict(zip("abc", layers(1), strict=True))
        first, second = Job([Table("t", "table_wise")], head=True, seed=2), Job([Table("t")], seed=3)
        load(path, nn.ModuleDict(bare | {"module": first.model, "other": second.model}))
        assert_same(first.values(), job.values())
        assert_same(second.values(), other.values())
        assert all(
            torch.equal(bare[name].bias, layer.bias) for name, layer in zip("abc", (a, b, c), strict=True)
        )


def test_buffers_come_from_rank_0_and_parameters_must_agree(tmp_path):
    @on_ranks(3)
    def _():
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(dist.get_rank() + 5)
        save(tmp_path / "fine", model)
        assert embzarr.open(tmp_path / "fine").dense["running_mean"][:].tolist() == [5, 5]
        model.bias.data[1] = dist.get_rank() == 2
        with pytest.raises(UsageError, match=r"'bias'.*ranks 0 and 2 hold different copies"):
            save(tmp_path / "drifted", model)

    assert [entry.name for entry in tmp_path.iterdir()] == ["fine"]


def test_fsdp2_resumes_on_another_world_size(path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1))
        if dist.is_initialized():
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
            model.set_force_sum_reduction_for_comms(True)  # else torch 2.8's gloo does not average
        return model, torch.optim.Adam(model.parameters(), lr=0.1 + seed)

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            model(torch.full((2, 5), step + 1.0)).square().sum().backward()
            optimizer.step()
        return model(torch.ones(5)).item()

    def start():
        train(*(job := build(0)), range(2))
        save(path, *job)
        return train(*job, range(2, 4))

    def resume():
        load(path, *(job := build(1)))
        return train(*job, range(2, 4))

    expected = run(2, start)[0]
    assert [*run(3, resume), resume()] == pytest.approx([expected] * 4, abs=1e-5)


def test_dtensors_are_saved_as_boxes(path):
    values = torch.arange(210.0).view(5, 6, 7)

    @on_ranks(4)
    def _():
        mesh = init_device_mesh("cpu", (2, 2))

        def model(tensor, *placements):
            return nn.ParameterDict({"p": nn.Parameter(distribute_tensor(tensor, mesh, placements))})

        save(path, model(values, Replicate(), Shard(2)))
        load(path, target := model(torch.zeros_like(values), Shard(1), Shard(0)))
        assert torch.equal(target["p"].full_tensor(), values)

    np.testing.assert_array_equal(embzarr.open(path).dense["p"], values)


def test_a_subgroup_saves_by_itself(tmp_path):
    @on_ranks(4)
    def _():
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        side = dist.get_rank() % 2
        torch.manual_seed(side)
        save(tmp_path / str(side), source := nn.Linear(3, 3), process_group=groups[side])
        load(tmp_path / str(side), target := nn.Linear(3, 3), process_group=groups[side])
        assert torch.equal(target.weight, source.weight)


class PlugIn(nn.Module):
    def state_dict(self, *args, **kwargs):
        return {"weight": torch.zeros(1, 1)}


def sparse_buffer():
    module = nn.Module()
    module.register_buffer("edges", torch.eye(2).to_sparse())
    return module


def virtual_table():
    config = torchrec.EmbeddingConfig(4, 8, "t", feature_names=["f"], use_virtual_table=True)
    return torchrec.EmbeddingCollection([config])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (PlugIn, UnsupportedError, r"inner\.weight.*PlugIn.state_dict\(\) makes up"),
        (sparse_buffer, UnsupportedError, r"inner\.edges.*sparse"),
        (virtual_table, UnsupportedError, r"embeddings\.t\.weight.*virtual"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), UnsupportedError, "no complex64 type"),
        (lambda: nn.Linear(2, 2, device="meta"), UsageError, r"inner\.weight.*meta device"),
        (lambda: nn.LazyLinear(2), UsageError, "lazy module"),
    ],
)
def test_refusals_name_the_cause(path, build, error, message):
    with pytest.raises(error, match=message):
        save(path, nn.ModuleDict({"inner": build()}))
    assert not list(path.parent.iterdir())


def test_an_optimizer_for_another_model_is_refused(path):
    with pytest.raises(UsageError, match=r"shape \(3, 2\) that is not in the model"):
        save(path, nn.Linear(2, 2), torch.optim.Adam(nn.Linear(2, 3).parameters()))
    with pytest.raises(UsageError, match="not int"):
        save(path, nn.Linear(2, 2), 100)


@pytest.mark.parametrize("options", [{}, {"dense": False}, {"tables": ["user"]}, {"grow": True}])
def test_an_embedding_that_was_saved_as_a_dense_entry_loads_into_its_table(tmp_path, options):
    """Releases before format 1.2 saved it so through `embzarr.torchrec`."""
    source = nn.ModuleDict({"user": nn.Linear(4, 5, bias=False)})
    source.user.weight.sum().backward()
    (optimizer := torch.optim.Adam(source.parameters())).step()
    save(tmp_path / "old", source, optimizer)
    assert list(embzarr.open(tmp_path / "old").dense) == ["user.weight"]

    target = nn.ModuleDict({"user": nn.Embedding(5, 4)})
    load(tmp_path / "old", target, resumed := torch.optim.Adam(target.parameters()), **options)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    save(tmp_path / "new", target, resumed, base=tmp_path / "old")
    assert embzarr.open(tmp_path / "new").tables["user"][:].tolist() == source.user.weight.tolist()


def test_embzarr_torch_takes_torchrec_models(path):
    @on_ranks(2)
    def _():
        job = Job([Table("t")], "adagrad", head=True).train([0])
        embzarr.torch.save(path, job.model, job.optimizer)
        target = Job([Table("t", "column_wise")], "adagrad", head=True, seed=1)
        embzarr.torch.load(path, target.model, target.optimizer)
        assert_same(target.train([1]).values(), job.train([1]).values(), 1e-6)
