"""Checkpoints that format 1.1 was released with. If one fails here, the code is wrong, never the files."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import embzarr
from embzarr.torchrec import CheckpointManager, load
from tests.conformance import frozen_models
from tests.conformance.test_frozen import assert_unchanged
from tests.support.damage import manifest
from tests.support.models import place
from tests.support.ranks import on_ranks

FROZEN = Path(__file__).parents[2] / "conformance/frozen/1.1"
FACTS = json.loads((FROZEN / "expected.json").read_bytes())
SUMS_SHA256 = "150f7e74cbe1f33bf48a0b5ae84da87665a03c1664b9fe01f695c9a26fb32f4a"


def expected(name):
    with np.load(FROZEN / "expected.npz") as arrays:
        return {key.removeprefix(f"{name}:"): arrays[key] for key in arrays if key.startswith(f"{name}:")}


def test_no_file_was_changed_added_or_removed():
    assert_unchanged(FROZEN, SUMS_SHA256)


@pytest.mark.parametrize("name", FACTS)
def test_it_opens_whole(name):
    report, checkpoint = embzarr.verify(FROZEN / name), embzarr.open(FROZEN / name)
    assert (report.problems, report.unchecked) == ([], ())
    assert (checkpoint.version, checkpoint.step) == ("1.1", FACTS[name]["step"])
    entries, arrays = {**checkpoint.tables, **checkpoint.dense}, expected(name)
    if (ids := arrays.pop("lookup/ids", None)) is not None:
        (table,) = checkpoint.tables.values()
        np.testing.assert_array_equal(table[table.rows_of(ids)], arrays.pop("lookup/values"))
    for path, values in arrays.items():
        key, *_, part = path.split("/")
        found = entries[key] if part == "values" else entries[key].optimizer.state[part]
        np.testing.assert_array_equal(found[...], values)
    for key, ids in FACTS[name]["ids"].items():
        assert entries[key].ids[:].tolist() == ids
        assert entries[key].rows_of(ids).tolist() == list(range(len(ids)))


def assert_holds(job, name):
    arrays = expected(name)
    for key, values in job.values().items():
        np.testing.assert_array_equal(values, arrays[f"{key}/values"])
    np.testing.assert_array_equal(job.state("rows"), arrays[f"{job.key('rows')}/optimizer/sum"])


@pytest.mark.parametrize("name", ["job/full", "job/delta", "job/archive"])
def test_the_whole_job_resumes_under_another_plan(name):
    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    @on_ranks(2)
    def _():
        rank, job = place()[0], frozen_models.job_1_1(seed=5, sharding="table_wise")
        objects = frozen_models.job_objects(job, {}, {})
        job.load_quietly(FROZEN / name, rng=name == "job/full", **objects)
        assert_holds(job, name)
        assert objects["scheduler"].last_epoch == 3
        np.testing.assert_allclose(objects["scheduler"].get_last_lr(), 0.05)
        shared, wanted = objects["state"]["ema"].state, frozen_models.shared_state()
        assert repr(shared) == repr(wanted)
        assert torch.equal(shared["large"], wanted["large"])
        assert repr(objects["rank_state"]["loader"].state) == repr(frozen_models.own_state(rank))
        drawn = draw()
        frozen_models.seed_generators(rank)
        assert (drawn == draw()) == (name == "job/full")


@pytest.mark.parametrize("name", ["plain/full", "plain/delta"])
def test_extra_state_loads(name):
    load(FROZEN / name, model := frozen_models.Counting(seen=[0]))
    assert model.seen.tolist() == [4, 2]
    np.testing.assert_array_equal(model.weight.detach(), expected(name)["weight/values"])


def test_a_manager_carries_on_with_the_run(tmp_path):
    shutil.copytree(FROZEN / "run", run := tmp_path / "run")

    @on_ranks(2)
    def _():
        job = frozen_models.job_1_1(seed=5)
        with CheckpointManager(run, job.model, job.optimizer, incremental=True, keep_last=None) as manager:
            assert manager.restore().step == 4
            assert_holds(job, "run/step-4")
            manager.save(5)  # a base, as the run has had no spare
            manager.save(6)

    found = [(each.state, each.base) for each in embzarr.Run(run).checkpoints]
    assert found[2:] == [("abandoned", "step-1"), ("whole", "step-1"), ("whole", None), ("whole", "step-5")]


def test_together_they_cover_what_the_version_adds():
    def manifests(pattern):
        return [manifest(json.loads(file.read_bytes())) for file in FROZEN.glob(f"*/*/{pattern}/zarr.json")]

    in_run = {"created", "writer", "source", "base", "spent", "managed_base_as", "resumed_from", "abandoned"}
    assert in_run <= {field for run in manifests("run") for field in run}
    assert {run["writer"] for run in manifests("run")} == {"embzarr 0.2.0"}
    tables = manifests("tables/*")
    assert {table.get("ids", {}).get("type") for table in tables} == {None, "int64", "utf8"}
    deltas = [
        entry["delta"] for entry in tables + manifests("dense/*") + manifests("state/*") if "delta" in entry
    ]
    patched, inherited = (
        {path for delta in deltas for path in delta[way]} for way in ("patched", "inherited")
    )
    assert patched >= {"weight", "value", "optimizer/sum"}
    assert inherited >= {"ids/bytes", "id_map/raw_ids", "value"}
    states = json.dumps(manifests("state"))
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
