"""Checkpoints that real TorchRec models wrote on several ranks."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch.distributed.checkpoint.state_dict import get_state_dict
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import embzarr
from embzarr import import_checkpoint
from embzarr.format.entries import TableEntry, parse_entry
from embzarr.format.optimizer import same_value
from tests.importers.common import USER, assert_refused
from tests.importers.sources import TOOLS, save_job, save_with
from tests.support.models import SHARDINGS, Job, Table, assert_same, shard_plan
from tests.support.ranks import on_ranks

EVERY_SHARDING = [Table(sharding, sharding) for sharding in SHARDINGS]
VARIANTS = [(tool, groups) for tool in TOOLS for groups in (False, True)]


def arrays_and_records(path):
    checkpoint, arrays = embzarr.open(path), {}
    for key, entry in {**checkpoint.tables, **checkpoint.dense}.items():
        arrays[key] = (entry.weight if key in checkpoint.tables else entry.value)[...]
        arrays |= {
            (key, name): slot[...]
            for name, slot in (entry.optimizer.state if entry.optimizer else {}).items()
        }
    files = [file for section in ("tables", "dense") for file in path.glob(f"{section}/*/zarr.json")]
    manifests = [(file.read_bytes(), file.parts[-3]) for file in files]
    return arrays, {entry.key: entry.optimizer for entry, _ in (parse_entry(*each) for each in manifests)}


def assert_like_live_save(imported, live):
    """The same keys, bits and records, but that an import may leave a value null."""
    (arrays, records), (live_arrays, live_records) = arrays_and_records(imported), arrays_and_records(live)
    assert_same(arrays, live_arrays)
    for key, expected in live_records.items():
        record = records[key]
        assert (record.kind, record.slots) == (expected.kind, expected.slots)
        assert record.fused == expected.fused or (record.fused is None and not record.slots)
        assert record.step in (None, expected.step) or expected.step is None
        for name, value in record.hyperparameters.items():
            assert value is None or same_value(value, expected.hyperparameters[name]), (key, name)
    return records, live_records


@pytest.mark.parametrize("kind", ["sgd", "adagrad", "rowwise_adagrad"])
def test_resumes_under_another_plan_and_world_size(kind, tmp_path):
    head = kind != "rowwise_adagrad"  # which cannot train a bias

    @on_ranks(4)
    def original():
        job = Job(EVERY_SHARDING, kind, head=head).train(range(2)).save(tmp_path / "live")
        for tool, groups in VARIANTS:
            save_job(tool, job, tmp_path / f"{tool}-{groups}", groups, shard_bytes=100 if groups else None)
        return job.train(range(2, 4)).values()

    for tool, groups in VARIANTS:
        path = tmp_path / f"imported-{tool}-{groups}"
        report = import_checkpoint(tmp_path / f"{tool}-{groups}", path, optimizer=kind, lr=0.1, step=2)
        if kind == "sgd" and (tool, groups) != ("snapshot", True):
            assert_same(arrays_and_records(path)[0], arrays_and_records(tmp_path / "live")[0])
            continue  # a stateless optimizer of dense parameters leaves no trace but its groups
        records, live = assert_like_live_save(path, tmp_path / "live")
        if (tool, groups) == ("snapshot", True):
            assert not report.warnings
            assert all(records[key] == live[key] for key in live if not live[key].fused and kind != "sgd")
        types = {e.name: e.sharding.type for e in report.entries if isinstance(e, TableEntry)}
        assert types == {name: name for name in SHARDINGS} | {"table_column_wise": "column_wise"}

    # Row-wise state is exact only under the same column cuts.
    plan = {"column_wise": [0, 1, 1, 0], "table_column_wise": [1, 0], "grid_shard": [0, 1]}
    moved = {"data_parallel": "row_wise", "row_wise": "data_parallel", "table_wise": "row_wise"}
    tables = [
        Table(name, "column_wise", ranks=plan[name])
        if name in plan
        else Table(name, moved.get(name, "table_wise"))
        for name in SHARDINGS
    ]

    @on_ranks(2)
    def resumed():
        results = []
        for tool, groups in VARIANTS:
            job = Job(tables, kind, head=head, seed=1)
            assert job.load_quietly(tmp_path / f"imported-{tool}-{groups}").step == 2
            results.append(job.train(range(2, 4)).values())
        return results

    for values in resumed[0]:
        assert_same(values, original[0], 1e-5)


@pytest.mark.parametrize("kind", ["adam", "lamb", "partial_rowwise_adam"])
def test_fused_moments_need_the_optimizer_named(kind, cli, tmp_path):
    tables = [
        Table("rows", rows=12),
        Table("columns", "column_wise", ranks=[1, 0], lengths=[4, 12], dtype="FP16"),
    ]

    @on_ranks(2)
    def _():
        job = Job(tables, kind, dtensor=kind == "lamb").randomize_state().save(tmp_path / "live")
        for tool in TOOLS[: 1 if kind == "lamb" else 2]:
            save_job(tool, job, tmp_path / tool, groups=True, shard_bytes=64)

    for tool in TOOLS[: 1 if kind == "lamb" else 2]:
        path = tmp_path / f"from-{tool}"
        assert_refused(cli("import", tmp_path / tool, path), path, 2, f"--optimizer {kind}")
        assert_refused(cli("import", tmp_path / tool, path, "--optimizer", "sgd"), path, 2, "not that of sgd")
        assert cli("import", tmp_path / tool, path, "--optimizer", kind).status == 0
        assert_like_live_save(path, tmp_path / "live")


@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_rank_local_state_is_placed_or_reported_lost(kind, sharding, cli, tmp_path, path):
    tables = [Table("user", sharding, 12, kernel="dense", ranks=[1, 0, 0, 1] if sharding[0] == "c" else None)]

    @on_ranks(2)
    def _():
        job = Job(tables, kind).train(range(2)).save(tmp_path / "live")
        save_job("dcp", job, tmp_path / "dcp")
        save_job("snapshot", job, tmp_path / "replicated", replicated=["**"])
        save_job("snapshot", job, tmp_path / "snapshot", shard_bytes=100)

    lost = "'sum' lacks rows 0 to 11 of columns" if sharding == "column_wise" else "'sum' lacks rows"
    assert_refused(cli("import", tmp_path / "dcp", path), path, 1, lost, "--weights-only")
    assert_refused(cli("import", tmp_path / "replicated", path), path, 1, "all ranks but one")
    import_checkpoint(tmp_path / "snapshot", path)
    assert_like_live_save(path, tmp_path / "live")


def test_an_lr_from_another_ranks_group_is_never_used(tmp_path):
    tables = [
        Table("a", "table_wise", ranks=[0]),
        Table("b", "table_wise", ranks=[1]),
        Table("c", "data_parallel"),
    ]
    rates = {"a": 0.25, "b": 0.5, "c": 0.125}

    @on_ranks(2)
    def _():
        job = Job(tables, "adagrad")
        for group, name in zip(job.optimizer.param_groups, ("ab"[dist.get_rank()], "c"), strict=True):
            group["lr"] = rates[name]
        for tool in TOOLS:
            save_job(tool, job, tmp_path / tool, groups=True)

    for tool in TOOLS:
        report = import_checkpoint(tmp_path / tool, tmp_path / f"from-{tool}")
        found = {entry.name: entry.optimizer.hyperparameters["lr"] for entry in report.entries}
        assert all(lr in (None, rates[table]) for table, lr in found.items()), found
        assert (found == rates) == (tool == "snapshot")
        assert any("no lr was recorded" in note.text for note in report.notes) == (tool == "dcp")


def test_replicated_groups_of_a_snapshot(tmp_path, path):
    @on_ranks(2)
    def _():
        job = Job([Table("user"), Table("copy", "data_parallel")], "adagrad", head=True, dense_kind="adam")
        job.train([0]).save(tmp_path / "live")
        save_job("snapshot", job, tmp_path / "snapshot", groups=True, replicated=["**"])

    import_checkpoint(tmp_path / "snapshot", path)
    records, live = assert_like_live_save(path, tmp_path / "live")
    assert records.pop(USER).hyperparameters["lr"] == live.pop(USER).hyperparameters["lr"]
    assert records == live


def test_counter_state_and_warm_up_survive(tmp_path):
    @on_ranks(2)
    def _():
        counter = fbgemm.CounterBasedRegularizationDefinition(fbgemm.CounterWeightDecayMode.ADAGRADW, 10)
        options = {
            "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
            "counter_based_regularization": counter,
        }
        job = Job(
            [Table("user", rows=12), Table("copy", "data_parallel")], "rowwise_adagrad", fused_params=options
        )
        warmed = WarmupOptimizer(job.dense, [WarmupStage(WarmupPolicy.LINEAR, 9, 0.1)], lr=0.1)
        job.optimizer = CombinedOptimizer([job.model.fused_optimizer, warmed])
        save_job("dcp", job.train(range(3)).save(tmp_path / "live"), tmp_path / "dcp")

    import_checkpoint(tmp_path / "dcp", tmp_path / "imported")
    records, _ = assert_like_live_save(tmp_path / "imported", tmp_path / "live")
    user = records[USER]
    assert (user.step, set(user.slots)) == (3, {"sum", "prev_iter", "row_counter"})
    assert records["optimizer:__warmup"].kind == "wrapper"


def test_ranks_that_are_not_replicas(cli, tmp_path, path):
    @on_ranks(2)
    def _():
        own = torch.full((3, 2), float(dist.get_rank()))
        table, state = "embeddings.t.weight", {"loader": {"position": 5 + dist.get_rank()}}
        save_with("snapshot", state | {"model": {table: own}}, tmp_path / "table")
        save_with("snapshot", state | {"model": {table: own * 0, "mean": own}}, tmp_path / "buffer")

    assert_refused(cli("import", tmp_path / "table", path), path, 1, "rank 1's copy differs", "batched/")
    assert "note: 'mean': the ranks saved different values" in cli("import", tmp_path / "buffer", path).err
    assert not embzarr.open(path).dense["mean"].value[:].any()
    assert embzarr.open(path).state[":replicas"]["mean"]["value"]["others"][:].all()
    assert embzarr.open(path).metadata == {"loader": {"position": {"by_rank": {0: 5, 1: 6}}}}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_plain_model_saved_with_get_state_dict(tool, optimizer, tmp_path, path):
    def plain_job(**options):
        job = Job([Table("user")], head=True, sharded=False)
        job.optimizer = optimizer(job.model.parameters(), **options)
        return job

    job = plain_job(lr=0.02, weight_decay=0.1).train(range(2)).save(tmp_path / "live")
    model, optim = get_state_dict(job.model, job.optimizer)
    run = {"rng": torch.get_rng_state(), "epoch": 4}
    import_checkpoint(save_with(tool, {"app": {"m": model, "o": optim}, "run": run}, tmp_path / tool), path)
    records, live = assert_like_live_save(path, tmp_path / "live")
    assert records == live
    resumed = plain_job()
    assert np.array_equal(resumed.load(path).metadata["run"]["rng"], run["rng"])
    assert_same(resumed.train([2]).values(), job.train([2]).values())


def test_a_grid_planned_from_the_bottom_up_is_refused(cli, tmp_path, path):
    @on_ranks(4)
    def _():
        plan = shard_plan(table := Table("user", "grid_shard", 12), 4)
        plan.sharding_spec.shards.reverse()
        plan.ranks.reverse()
        with mock.patch("tests.support.models.shard_plan", return_value=plan):
            save_job("dcp", Job([table], "rowwise_adagrad"), tmp_path / "dcp")

    assert_refused(cli("import", tmp_path / "dcp", path), path, 3, "not in the order of its rows")
