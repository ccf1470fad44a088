"""Modules that customise their `state_dict`, or what loading it does."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import embzarr
from embzarr import CheckpointWarning, MismatchError
from embzarr.torch import load, save
from tests.support.ranks import on_ranks, run
from tests.support.state import assert_identical

pytestmark = pytest.mark.stack

torchmetrics = pytest.importorskip("torchmetrics")


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.refreshed = nn.Embedding(5, 4), []
        self.register_load_state_dict_post_hook(lambda module, _: module.refresh())

    def refresh(self):
        self.refreshed.append(self.items.weight.detach().clone())


class Overriding(nn.Linear):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.refreshed = [self.weight.detach().clone()]


@pytest.mark.parametrize("options", [{}, {"dense": False}, {"weights_only": True}])
def test_a_hook_runs_once_and_sees_the_loaded_values(path, options):
    save(path, source := nn.Sequential(Retriever()))
    load(path, target := nn.Sequential(Retriever()), **options)
    assert_identical(target[0].refreshed, [source[0].items.weight.detach()])


def test_an_overridden_load_state_dict_runs(path):
    save(path, source := Overriding(2, 2))
    load(path, target := Overriding(2, 2))
    assert_identical(target.refreshed, [source.weight.detach()])


class Migrating(nn.Module):
    def __init__(self):
        super().__init__()
        self.new, self.other = nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_load_state_dict_pre_hook(self.migrate)

    @staticmethod
    def migrate(module, state_dict, prefix, *_):
        for key in [key for key in state_dict if key.startswith(f"{prefix}old.")]:
            state_dict[key.replace("old.", "new.")] = state_dict.pop(key)


def test_a_hook_may_move_old_keys(path):
    save(path, source := nn.Sequential(nn.ModuleDict({"old": nn.Linear(2, 2), "other": nn.Linear(2, 2)})))
    load(path, target := nn.Sequential(Migrating()))
    assert_identical(list(target.state_dict().values()), list(source.state_dict().values()))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"old": nn.Linear(2, 2), "odd": nn.Linear(1, 1)}, r"the model has no 'odd\.weight'"),
        ({}, r"the checkpoint has no 'new\.weight'"),
        ({"old": nn.Linear(3, 2)}, "size mismatch"),
    ],
)
def test_keys_that_a_hook_does_not_take_are_refused_and_the_model_is_untouched(path, modules, message):
    save(path, nn.ModuleDict(modules | {"other": nn.Linear(2, 2)}))
    target = Migrating()
    before = [each.detach().clone() for each in target.parameters()]
    with pytest.raises(MismatchError, match=message):
        load(path, target)
    assert_identical([each.detach() for each in target.parameters()], before)


def test_buffers_and_lazy_parameters_take_their_size_on_load(path):
    def build():
        return nn.ModuleDict({"observer": PerChannelMinMaxObserver(), "lazy": nn.LazyLinear(3)})

    source = build()
    source.observer(source.lazy(torch.randn(6, 4)))
    save(path, source)
    load(path, target := build())
    assert_identical(target.state_dict(), source.state_dict())
    assert target.observer.min_val.shape == (6,)


class Noting(nn.Module):
    def __init__(self, notes=None):
        super().__init__()
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


@pytest.mark.parametrize("notes", [torch.arange(9), b"\0packed", {"at": 1, "seen": [torch.ones(2).half()]}])
def test_extra_state_may_hold_tensors_and_bytes(path, notes):
    save(path, nn.ModuleDict({"a": Noting(notes)}))
    load(path, target := nn.ModuleDict({"b": Noting()}), rename={"a.": "b."})
    assert_identical(target.b.notes, notes)
    assert list(embzarr.open(path).extra_state) == ["a._extra_state"]
    with pytest.raises(MismatchError, match=r"the model has no 'a\._extra_state'"):
        load(path, nn.Module())


@pytest.mark.parametrize("make", [int, torch.tensor])
def test_extra_state_that_differs_between_ranks_is_kept_per_rank(path, make):
    @on_ranks(2)
    def _():
        save(path, Noting(make(100 + dist.get_rank())))
        load(path, target := Noting())
        assert target.notes == 100 + dist.get_rank()

    with pytest.warns(CheckpointWarning, match="every rank got rank 0's"):
        report = load(path, target := Noting())
    assert target.notes == embzarr.open(path).extra_state["_extra_state"] == 100
    assert [each["_extra_state"] for each in report.rank_state[":model"]] == [100, 101]


def metrics():
    collection = torchmetrics.MetricCollection(
        {"mean": torchmetrics.MeanMetric(), "max": torchmetrics.MaxMetric(), "all": torchmetrics.CatMetric()},
        compute_groups=False,
    )
    collection.persistent(True)
    return collection


@pytest.mark.parametrize("synced", [False, True])
@pytest.mark.parametrize("where", ["model", "state"])
def test_each_ranks_share_of_a_metric_counts_once_on_any_world_size(path, where, synced):
    def call(function, collection):
        if where == "model":
            return function(path, nn.ModuleDict({"metrics": collection}))
        return function(path, nn.Module(), state={"metrics": collection})

    def resume():
        call(load, collection := metrics())
        collection.update(torch.tensor([0.0]))
        found = collection.compute()
        return found["mean"].item(), found["max"].item(), sorted(found["all"].tolist())

    @on_ranks(2)
    def _():
        (collection := metrics()).update(torch.tensor([[1.0, 2.0], [3.0, 6.0]][dist.get_rank()]))
        for metric in collection.values() if synced else ():
            metric.sync()
        call(save, collection)

    for world, found in [(1, resume()), (2, run(2, resume)[0]), (3, run(3, resume)[0])]:
        assert found == (pytest.approx(12 / (4 + world)), 6, [0] * world + [1, 2, 3, 6])


@pytest.mark.parametrize("where", ["model", "state"])
@pytest.mark.parametrize("saved_on", [1, 2])
def test_a_metric_that_cannot_be_merged_is_left_alone_whole(path, where, saved_on):
    def build():
        metric = torchmetrics.PearsonCorrCoef()
        metric.persistent(True)
        if where == "model":
            return metric, nn.ModuleDict({"metric": metric}), {}
        return metric, nn.Module(), {"metric": metric}

    def start():
        metric, model, state = build()
        metric.update(*torch.rand(2, 12, generator=torch.Generator().manual_seed(dist.get_rank())))
        save(path, model, state=state)
        return metric.state_dict()

    def resume():
        metric, model, state = build()
        if dist.get_world_size() == saved_on:
            load(path, model, state=state)
        else:
            with pytest.warns(CheckpointWarning, match="left as it is"):
                load(path, model, state=state)
        return metric.state_dict()

    saved = run(saved_on, start)
    torch.testing.assert_close(run(saved_on, resume), saved, rtol=0, atol=0)
    # Its count was the same on every rank, and is still no value that they share.
    assert not any(value.any() for state in run(3, resume) for value in state.values())
