"""Schedulers, EMA copies, metrics and hooks around sharded tables."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import DefaultMetricsConfig, DefaultTaskInfo
from torchrec.metrics.ne import NEMetric
from torchrec.metrics.segmented_ne import SegmentedNEMetric
from torchrec.metrics.tower_qps import TowerQPSMetric
from torchrec.optim.keyed import KeyedOptimizerWrapper

import embzarr
from embzarr import MismatchError
from embzarr.torchrec import load, save
from tests.support.models import Job, Table, assert_same, place, rng
from tests.support.ranks import on_ranks, run
from tests.torch.test_schedulers import SCHEDULES

pytestmark = pytest.mark.stack


def scheduled(shardings, name, seed=0, head_lr=0.01):
    tables = [Table("a", shardings[0]), Table("b", shardings[1])]
    job = Job(tables, "adagrad", head=True, seed=seed, dense_options={"lr": head_lr, "eps": 1e-3})
    job.scheduler = SCHEDULES[name](job.optimizer)
    return job


def train(job, steps):
    for step in steps:
        job.train([step]).scheduler.step()
    return job.values()


@pytest.mark.parametrize("name", ["lambda", "sequential", "own list by group", "own lists that are not"])
def test_a_schedule_follows_the_tables_to_a_plan_with_other_groups(path, name):
    def start():
        train(job := scheduled(["row_wise", "table_wise"], name), range(3))
        job.save(path, scheduler=job.scheduler)
        return train(job, range(3, 7))

    def resume():
        job = scheduled(["table_wise", "table_wise"], name, seed=1)  # so two ranks have only the dense group
        job.load(path, scheduler=job.scheduler)
        return train(job, range(3, 7))

    expected = run(2, start)[0]
    assert_same(run(3, resume)[0], expected, 1e-5)


def test_a_table_that_joins_a_group_with_another_rate_is_refused_on_every_rank(path):
    @on_ranks(2)
    def _():
        job = scheduled(["row_wise", "table_wise"], "step")
        job.save(path, scheduler=job.scheduler)
        job = scheduled(["data_parallel", "table_wise"], "step")
        with pytest.raises(MismatchError, match="now share a parameter group"):
            job.load(path, scheduler=job.scheduler)


def test_a_sharded_copy_of_the_model_moves_to_another_plan(path):
    def tables(*shardings):
        return [Table(name, sharding) for name, sharding in zip("ab", shardings, strict=True)]

    def start():
        ema = Job(tables("row_wise", "data_parallel"), head=True, seed=5)
        Job(tables("row_wise", "row_wise")).save(path, state={"ema": ema.model})
        return ema.values()

    def resume(dtensor):
        ema = Job(tables("data_parallel", "column_wise"), head=True, seed=6, dtensor=dtensor)
        Job(tables("row_wise", "row_wise")).load(path, state={"ema": ema.model})
        return ema.values()

    expected = run(2, start)[0]
    for dtensor in (False, True):
        assert_same(run(3, resume, dtensor)[2], expected)
    assert_same({key: value[...] for key, value in embzarr.open(path).state["ema"].items()}, expected)


def test_a_fresh_keyed_optimizer_takes_its_saved_state(path):
    def build():
        model = nn.Linear(2, 2)
        return model, KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.Adam)

    model, optimizer = build()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save(path, model, state={"second": optimizer})
    model, fresh = build()
    load(path, model, state={"second": fresh})
    torch.testing.assert_close(fresh.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("where", ["model", "state"])
def test_recmetrics_go_on_from_their_totals_on_another_world_size(path, where):
    def build():
        rank, world = place()
        arguments = DefaultMetricsConfig, 4, world, rank, {}, torch.device("cpu"), dist.group.WORLD
        metrics = generate_metric_module(RecMetricModule, *arguments)
        if where == "model":
            return metrics, nn.ModuleDict({"metrics": metrics}), {}
        return metrics, nn.Module(), {"metrics": metrics}

    def update(metrics, step):
        rank, world = place()
        labels, scores = torch.rand(2, 12, generator=rng(step))[:, rank::world]
        metrics.update({"label": labels.round(), "prediction": scores, "weight": torch.ones_like(scores)})

    def lifetime(metrics):
        update(metrics, 1)
        return [float(value) for name, value in metrics.compute().items() if "lifetime_ne" in name]

    def start():
        metrics, model, state = build()
        update(metrics, 0)
        save(path, model, state=state)
        return lifetime(metrics)

    def resume():
        metrics, model, state = build()
        load(path, model, state=state)
        return lifetime(metrics)

    (expected,) = run(2, start)[0]
    assert run(2, resume)[0] == [expected]
    assert run(3, resume)[0] == [pytest.approx(expected)]


def test_torchrecs_own_reductions_are_merged_too(path):
    def build():
        rank, world = place()
        arguments = world, rank, 4, [DefaultTaskInfo]
        return nn.ModuleDict(
            {
                "ne": NEMetric(*arguments, should_validate_update=True),
                "segments": SegmentedNEMetric(*arguments, num_groups=1),
                "qps": TowerQPSMetric(*arguments),
            }
        )

    def start():
        metrics = build()
        metrics.load_state_dict({key: torch.ones_like(value) for key, value in metrics.state_dict().items()})
        save(path, metrics)

    def resume():
        load(path, metrics := build())
        return metrics.state_dict()

    run(2, start)
    (merged,) = run(1, resume)
    maxima = [key for key in merged if key.endswith(("has_valid_update", "time_lapse"))]
    assert len(maxima) == 2
    assert {key: value.item() for key, value in merged.items()} == {
        k: 1 if k in maxima else 2 for k in merged
    }


def test_a_hook_above_sharded_tables_runs_and_a_table_can_be_skipped(tmp_path):
    @on_ranks(2)
    def _():
        tables = [Table("a"), Table("b", "table_wise"), Table("c", "data_parallel")]
        source = Job(tables, "adagrad", head=True).train([0]).save(tmp_path / "c", skip=["*.b"])
        target, seen = Job(tables, "adagrad", head=True, seed=1), []
        target.net.register_load_state_dict_post_hook(lambda *_: seen.append(target.net.head.bias.clone()))
        expected = source.values() | {target.key("b"): target.weights()["b"]}
        target.load(tmp_path / "c", skip=["*.b"])
        assert_same(target.values(), expected)
        assert len(seen) == 1 and torch.equal(seen[0], source.net.head.bias)
