"""What each rank has of its own outside `rank_state=`: buffers, and metrics that are not persistent."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn

import embzarr
from embzarr import CheckpointWarning
from embzarr.torch import async_save, load, save
from tests.support.ranks import on_ranks, run


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def normalised(batches):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4))
    model.register_buffer("same", torch.arange(3))
    for _ in range(batches):
        model(torch.arange(4) + rank())
    return model


def test_each_rank_gets_its_own_buffers_back(tmp_path):
    @on_ranks(3)
    def expected():
        model, ema = normalised(1 + rank()), normalised(2)
        save(tmp_path / "base", model, state={"ema": ema})
        model[1].running_var += rank() == 2
        async_save(tmp_path / "delta", model, state={"ema": ema}, base=tmp_path / "base").result()
        report = load(tmp_path / "delta", other := normalised(0), state={"ema": (average := normalised(0))})
        torch.testing.assert_close(
            [other.state_dict(), average.state_dict()], [model.state_dict(), ema.state_dict()], rtol=0, atol=0
        )
        assert not report.converted and not report.skipped
        return model.state_dict()

    assert "same" not in embzarr.open(tmp_path / "delta").state[":replicas"]

    def resume():
        report = load(tmp_path / "delta", model := normalised(0))
        assert "its 3 replicas differed" in dict(report.converted)["1.running_mean"]
        return model.state_dict()

    for found in (*run(2, resume), resume()):
        torch.testing.assert_close(found, expected[0], rtol=0, atol=0)


def test_buffers_that_are_the_same_everywhere_are_stored_once(path):
    run(2, lambda: save(path, normalised(0)))
    assert not (path / "state").exists()


def metrics():
    classes = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    return torchmetrics.MetricCollection(
        {
            "precision": torchmetrics.Precision(**classes),
            "recall": torchmetrics.Recall(**classes),
            "all": torchmetrics.CatMetric(),
        }
    )


def feed(collection, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + rank())
        found, wanted = torch.randint(3, (2, 20), generator=generator)
        collection.update(preds=found, target=wanted, value=found.float())
    return {
        name: value.sort().values if value.dim() else value for name, value in collection.compute().items()
    }


@pytest.mark.parametrize("place", ["model", "state", "rank_state"])
def test_a_metric_comes_back_though_it_is_not_persistent(path, place):
    def job():
        model, collection = nn.ModuleDict({"user": nn.Embedding(3, 2)}), metrics()
        if place == "model":
            model["metrics"] = collection
        return collection, model, {} if place == "model" else {place: {"metrics": collection}}

    def start():
        (first, model, objects), (second, other, fresh) = job(), job()
        at_save = feed(first, range(3))
        save(path, model, **objects)
        feed(second, [7])  # whose result it has cached
        report = load(path, other, **fresh)
        assert ("metrics" in report.loaded) == (place != "model") and not report.initialised
        torch.testing.assert_close(feed(second, []), at_save)
        torch.testing.assert_close(feed(second, [3, 4]), feed(first, [3, 4]))
        return at_save

    def resume():
        collection, model, objects = job()
        load(path, model, **objects)
        return feed(collection, [])

    expected = run(2, start)[0]
    for found in (*run(3, resume), resume()) if place != "rank_state" else ():
        torch.testing.assert_close(found, expected)
    assert load(path, nn.ModuleDict({"user": nn.Embedding(3, 2)})).loaded == ["user.weight"]


def test_a_metric_that_cannot_be_shared_out_anew_is_left_with_a_warning(path):
    def start():
        (metric := torchmetrics.PearsonCorrCoef()).update(torch.rand(5), torch.rand(5))
        save(path, normalised(0), state={"pearson": metric})

    run(2, start)
    with pytest.warns(CheckpointWarning, match="'pearson'.*world size has changed from 2 to 1"):
        assert (
            "pearson"
            not in load(path, normalised(0), state={"pearson": torchmetrics.PearsonCorrCoef()}).loaded
        )


def test_an_object_with_no_state_is_not_reported_as_loaded(path):
    objects = {"scaler": torch.amp.GradScaler("cpu", enabled=False), "nothing": nn.Identity()}
    save(path, normalised(0), state=objects)
    report = load(path, normalised(0), state=objects)
    assert dict(report.initialised) == dict.fromkeys(objects, "its saved state is empty")
    assert not objects.keys() & set(report.loaded)
