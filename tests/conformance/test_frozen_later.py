"""Checkpoints of formats 1.1 and 1.2. If one fails here, the code is wrong, never the files."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import embzarr
import embzarr.dcp
from conformance.frozen import make_run_0_2
from embzarr.torchrec import CheckpointManager, load
from tests.conformance import frozen_models
from tests.conformance.test_frozen_1_0 import assert_unchanged
from tests.support.damage import manifest
from tests.support.models import place
from tests.support.ranks import on_ranks

FROZEN = Path(__file__).parents[2] / "conformance/frozen"
SUMS_SHA256 = {
    "1.1": "150f7e74cbe1f33bf48a0b5ae84da87665a03c1664b9fe01f695c9a26fb32f4a",
    "run-0.2": "7f572a07dbb07eb26e58ce879bb1cdfc0c1a8307dda36fcc35c9d12fd191bfe0",
    "1.2": "2c54c236a52acd8c17095065d35a950c0e812cc701c2705d3d74d7c72f6dfd37",
}
FACTS = {
    f"{folder}/{name}": facts
    for folder in SUMS_SHA256
    for name, facts in json.loads((FROZEN / folder / "expected.json").read_bytes()).items()
}


def expected(name):
    folder, inside = name.split("/", 1)
    with np.load(FROZEN / folder / "expected.npz") as arrays:
        return {key.removeprefix(f"{inside}:"): arrays[key] for key in arrays if key.startswith(f"{inside}:")}


def manifests(pattern):
    return [manifest(json.loads(file.read_bytes())) for file in FROZEN.glob(f"{pattern}/zarr.json")]


@pytest.mark.parametrize("folder", SUMS_SHA256)
def test_no_file_was_changed_added_or_removed(folder):
    assert_unchanged(FROZEN / folder, SUMS_SHA256[folder])


@pytest.mark.parametrize("name", FACTS)
def test_it_opens_whole(name):
    report, checkpoint = embzarr.verify(FROZEN / name), embzarr.open(FROZEN / name)
    assert (report.problems, report.unchecked) == ([], ())
    assert checkpoint.version == ("1.2" if name.startswith("1.2") else "1.1")
    assert checkpoint.step == FACTS[name]["step"]
    entries, arrays = {**checkpoint.tables, **checkpoint.dense}, expected(name)
    if (ids := arrays.pop("lookup/ids", None)) is not None:
        (table,) = checkpoint.tables.values()
        np.testing.assert_array_equal(table[table.rows_of(ids)], arrays.pop("lookup/values"))
    for path, values in arrays.items():
        match path.split("/"):
            case key, "optimizer", slot:
                found = entries[key].optimizer.state[slot]
            case key, "columns", column:
                found = entries[key].columns[column]
            case key, _:
                found = entries[key]
        np.testing.assert_array_equal(found[...], values)
    for key, ids in FACTS[name]["ids"].items():
        assert entries[key].ids[:].tolist() == ids + [None] * (len(entries[key]) - len(ids))
        rows = [row for row, each in enumerate(ids) if each is not None]
        assert entries[key].rows_of([ids[row] for row in rows]).tolist() == rows


def assert_holds(job, name):
    arrays = expected(name)
    for key, values in job.values().items():
        np.testing.assert_array_equal(values, arrays[f"{key}/values"])
    np.testing.assert_array_equal(job.state("rows"), arrays[f"{job.key('rows')}/optimizer/sum"])


@pytest.mark.parametrize("name", [name for name in FACTS if "/job/" in name])
def test_the_whole_job_resumes_under_another_plan(name):
    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    @on_ranks(2)
    def _():
        rank, job = place()[0], frozen_models.job_1_1(seed=5, sharding="table_wise")
        objects = frozen_models.job_objects(job, {}, {})
        job.load_quietly(FROZEN / name, rng=name.endswith("full"), **objects)
        assert_holds(job, name)
        assert objects["scheduler"].last_epoch == 3
        np.testing.assert_allclose(objects["scheduler"].get_last_lr(), 0.05)
        shared, wanted = objects["state"]["ema"].state, frozen_models.shared_state()
        assert repr(shared) == repr(wanted)
        assert torch.equal(shared["large"], wanted["large"])
        assert repr(objects["rank_state"]["loader"].state) == repr(frozen_models.own_state(rank))
        drawn = draw()
        frozen_models.seed_generators(rank)
        assert (drawn == draw()) == name.endswith("full")


@pytest.mark.parametrize("name", ["1.1/plain/full", "1.1/plain/delta"])
def test_extra_state_loads(name):
    load(FROZEN / name, model := frozen_models.Counting(seen=[0]))
    assert model.seen.tolist() == [4, 2]
    np.testing.assert_array_equal(model.weight.detach(), expected(name)["weight/values"])


def test_a_manager_carries_on_with_the_run(tmp_path):
    shutil.copytree(FROZEN / "1.1/run", run := tmp_path / "run")

    @on_ranks(2)
    def _():
        job = frozen_models.job_1_1(seed=5)
        with CheckpointManager(run, job.model, job.optimizer, incremental=True, keep_last=None) as manager:
            assert manager.restore().step == 4
            assert_holds(job, "1.1/run/step-4")
            manager.save(5)  # a base, as the run has had no spare
            manager.save(6)

    found = [(each.state, each.base) for each in embzarr.Run(run).checkpoints]
    assert found[2:] == [("abandoned", "step-1"), ("whole", "step-1"), ("whole", None), ("whole", "step-5")]


def test_a_manager_carries_on_with_the_run_of_release_0_2(tmp_path):
    shutil.copytree(FROZEN / "run-0.2/run", run := tmp_path / "run")
    model, optimizer, scheduler = make_run_0_2.job(seed=5)
    with CheckpointManager(run, model, optimizer, scheduler=scheduler, **make_run_0_2.RULES) as manager:
        assert (manager.restore().step, scheduler.get_last_lr()) == (9, [0.125])
        assert manager.ids["user"] == make_run_0_2.IDS
        for step in (10, 11, 12):
            manager.save(step, {"loss": step})
    steps = {each.step for each in embzarr.Run(run).checkpoints}
    assert steps >= {3, 5, 10, 11, 12} and not steps & {8, 9}
    assert all(embzarr.verify(path).ok for path in run.glob("step-*"))
    table, arrays = embzarr.Run(run).latest().tables["user"], expected("run-0.2/run/step-9.1")
    np.testing.assert_array_equal(table[:], arrays["user.weight/values"])
    np.testing.assert_array_equal(table.optimizer.state["sum"][:], arrays["user.weight/optimizer/sum"])


def test_a_manager_takes_over_the_vocabulary_the_rules_and_the_pin(tmp_path):
    shutil.copytree(FROZEN / "1.2/run", run := tmp_path / "run")
    model, optimizer = frozen_models.scorer(1010, seed=5)
    with CheckpointManager(run, model, optimizer) as manager:
        assert manager.restore().step == 4 and manager.ids["item"] == frozen_models.item_ids(904)
        for step in range(5, 10):
            manager.save(step, {"loss": 1})
    np.testing.assert_array_equal(model.bias.detach(), expected("1.2/run/step-4")["bias/values"])
    assert [each.step for each in embzarr.Run(run).checkpoints] == [2, 3, 4, 6, 7, 8, 9]


def test_each_rank_gets_its_own_state():
    @on_ranks(2)
    def _():
        rank = place()[0]
        model, optimizer = frozen_models.normalised(rank, steps=0)
        load(FROZEN / "1.2/state/replicas", model, optimizer)
        assert model[1].running_mean.tolist() == [2 + 2 * rank] * 4
        state = optimizer.state[model[0].weight]
        assert (state["n_iter"], len(state["old_dirs"])) == (2, 1)
        state = {"step": 0, "loader": {"position": 0, "order": torch.zeros(3).long()}, "names": ["", ""]}
        embzarr.dcp.load(state, checkpoint_id=FROZEN / "1.2/state/dict")
        assert repr(state) == repr(frozen_models.nested_dict(rank))


def test_together_they_cover_what_1_2_adds():
    runs, entries = manifests("1.2/*/*/run"), manifests("1.2/*/*/tables/*") + manifests("1.2/*/*/dense/*")
    assert {field for run in runs for field in run} >= {"run_id", "lost", "retention", "not_finite"}
    features = {"spare_rows", "uint64_ids", "extended_delta", "follows", "extended_state"}
    assert {feature for entry in entries for feature in entry["required_features"]} >= features
    in_deltas = {field for entry in entries for field in entry.get("delta", ())}
    assert in_deltas >= {"base_rows", "spliced", "weights_differ"}
    states = json.dumps(manifests("1.2/*/*/state"))
    assert all(f'"{name}"' in states for name in (":optimizers", ":replicas", ":shards", ":dict"))
    assert [(each.key, each.part) for each in embzarr.open(FROZEN / "1.2/ids/salvaged").lost] == [
        ("numbers", "values")
    ]


def test_together_they_cover_what_1_1_adds():
    in_run = {"created", "writer", "source", "base", "spent", "managed_base_as", "resumed_from", "abandoned"}
    assert in_run <= {field for run in manifests("1.1/*/*/run") for field in run}
    assert {run["writer"] for run in manifests("1.1/*/*/run")} == {"embzarr 0.2.0"}
    tables = manifests("1.1/*/*/tables/*")
    assert {table.get("ids", {}).get("type") for table in tables} == {None, "int64", "utf8"}
    deltas = [
        entry["delta"]
        for entry in tables + manifests("1.1/*/*/dense/*") + manifests("1.1/*/*/state/*")
        if "delta" in entry
    ]
    patched, inherited = (
        {path for delta in deltas for path in delta[way]} for way in ("patched", "inherited")
    )
    assert patched >= {"weight", "value", "optimizer/sum"}
    assert inherited >= {"ids/bytes", "id_map/raw_ids", "value"}
    states = json.dumps(manifests("1.1/*/*/state"))
    for word in (
        "$ordered",
        "$tensor",
        "$array",
        "$bytes",
        "$number",
        "hex",
        "offsets",
        ":rng",
        ":schedulers",
        ":model",
    ):
        assert f'"{word}"' in states
