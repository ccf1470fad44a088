"""Deltas and ids under every sharding: always the same bits as a full save and a full load."""

import contextlib
import itertools
import random
import warnings
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
import torch
import torch.distributed as dist

import embzarr
from embzarr import UsageError
from embzarr.array.reader import ArrayReader
from embzarr.torchrec import CheckpointManager, load, save
from tests.support.models import SHARDINGS, Job, Table, assert_same, local_shards
from tests.support.ranks import on_ranks, run
from tests.torchrec import test_managed_collision as managed
from tests.torchrec import test_serving as serving

ROWS = 401


def assert_same_bits(a, b):
    ours, theirs = embzarr.open(a), embzarr.open(b)
    assert embzarr.verify(a).ok and not embzarr.diff(a, b).differences
    for key, table in ours.tables.items():
        assert table.weight[:].tobytes() == theirs.tables[key].weight[:].tobytes(), key
        assert table.sharding.shards == theirs.tables[key].sharding.shards


@contextlib.contextmanager
def only_chosen_rows_read(base):
    """No run of rows may be read from the weights or state of a base's tables."""
    read_into = ArrayReader.read_into

    def refusing(reader, box, out):
        is_values = reader.path.startswith("tables/") and "/id_map/" not in reader.path
        assert not (is_values and reader.store.location == str(base)), reader.path
        read_into(reader, box, out)

    with mock.patch.object(ArrayReader, "read_into", refusing):
        yield


def job_under(shardings, kind, rows=ROWS, seed=0):
    return Job(
        [Table(f"t{n}", each, rows) for n, each in enumerate(shardings)],
        kind,
        head=kind != "rowwise_adagrad",
        seed=seed,
    )


@pytest.mark.parametrize(("kind", "seed"), [("adagrad", 0), ("rowwise_adagrad", 1)])
def test_any_sequence_of_changes_saves_restarts_and_plans(tmp_path, kind, seed):
    def life(seed):
        chance = random.Random(seed)
        job = job_under(chance.sample(SHARDINGS, len(SHARDINGS)), kind)
        options = {"incremental": True, "keep_last": None, "background": chance.random() < 0.5}
        with CheckpointManager(tmp_path / "run", job.model, job.optimizer, **options) as manager:
            with warnings.catch_warnings(action="ignore"):
                first = manager.restore().step + 1
            for step in range(first, first + 3):
                job.train(range(step, step + chance.randrange(2)))
                row, column = chance.randrange(ROWS), chance.randrange(16)
                for (top, left), shard in local_shards(
                    job.model.state_dict()[job.key(f"t{chance.randrange(7)}")]
                ):
                    if 0 <= row - top < shard.shape[0] and 0 <= column - left < shard.shape[1]:
                        shard[row - top, column - left] *= -1
                manager.save(step)
                job.save(tmp_path / f"full-{step}", step=step)

    for number, world in enumerate([4, 3, 2]):
        run(world, life, 10 * seed + number)
    for step in range(1, 10):
        assert_same_bits(tmp_path / f"run/step-{step}", tmp_path / f"full-{step}")
    assert len(list(tmp_path.glob("run/*/tables/*/patch"))) > 20


def test_since_updates_weights_and_state_under_another_plan(tmp_path):
    @on_ranks(2)
    def _():
        job = job_under(SHARDINGS, "rowwise_adagrad").train([0]).save(tmp_path / "0")
        for step in (1, 2):
            job.train([step]).save(tmp_path / str(step), base=tmp_path / "0")

    @on_ranks(4)
    def _():
        updated, whole = (job_under(SHARDINGS[::-1], "rowwise_adagrad", seed=seed) for seed in (1, 2))
        updated.load_quietly(tmp_path / "1")
        for old, new in itertools.pairwise("1202"):
            with only_chosen_rows_read(tmp_path / "0"):
                updated.load_quietly(tmp_path / new, since=tmp_path / old)
            whole.load_quietly(tmp_path / new)
            assert_same(updated.values(), whole.values())
            assert all(np.array_equal(updated.state(t.name), whole.state(t.name)) for t in whole.tables)


def test_replicas_that_differ_and_ranks_that_disagree_on_the_base_are_refused(tmp_path):
    @on_ranks(2)
    def _():
        job = job_under(["data_parallel"], "sgd").save(tmp_path / "base")
        with pytest.raises(UsageError, match="must pass the same base"):
            job.save(tmp_path / "delta", base=tmp_path / "base" if dist.get_rank() else None)
        job.model.state_dict()[job.key("t0")][7] += dist.get_rank()
        with pytest.raises(UsageError, match="different copies of its weight"):
            job.save(tmp_path / "delta", base=tmp_path / "base")


def test_a_managed_collision_table(tmp_path):
    @on_ranks(2)
    def expected():
        model = managed.train(managed.build(), range(2))
        save(tmp_path / "base", model)
        load(tmp_path / "base", follower := managed.build())
        managed.train(model, [2], torch.arange(5) + 3000 + 10 * dist.get_rank())
        save(tmp_path / "delta", model, base=tmp_path / "base")
        save(tmp_path / "full", model)
        with only_chosen_rows_read(tmp_path / "base"):
            load(tmp_path / "delta", follower, since=tmp_path / "base")
        save(tmp_path / "followed", follower)
        return managed.embeddings(model)

    @on_ranks(3)
    def found():
        load(tmp_path / "delta", model := managed.build())
        return managed.embeddings(model)

    assert list(tmp_path.glob("delta/tables/*/patch"))
    assert_same_bits(tmp_path / "delta", tmp_path / "full")
    assert_same_bits(tmp_path / "followed", tmp_path / "full")
    known = embzarr.open(tmp_path / "delta").tables["t"].rows_of(managed.IDS, missing=-1) >= 0
    np.testing.assert_array_equal(found[0][known], expected[0][known])
    embzarr.export(tmp_path / "delta", "t", tmp_path / "o.parquet", since=tmp_path / "base")
    assert set(pyarrow.parquet.read_table(tmp_path / "o.parquet")["id"].to_pylist()) == {
        start + n for start in (3000, 3010) for n in range(5)
    }


@pytest.mark.parametrize(
    ("plan", "bits"), [(None, 8), ("row_wise", 2), ("column_wise", 4), ("table_wise", 16)]
)
def test_a_serving_model_is_updated_and_moved_by_id(tmp_path, plan, bits):
    ids = {"a": np.arange(serving.ROWS)}
    save(tmp_path / "0", model := serving.Net(False), ids=ids)
    for step in (1, 2):
        for weight in model.parameters():
            weight.data[[step, 299 - step]] += 1
        save(tmp_path / str(step), model, base=tmp_path / "0", ids=ids)

    @on_ranks(1)
    def _():
        updated, whole = (serving.serving_model(False, bits, plan) for _ in range(2))
        load(tmp_path / "2", updated)
        with only_chosen_rows_read(tmp_path / "0"):
            load(tmp_path / "1", updated, since=tmp_path / "2")
        load(tmp_path / "1", whole)
        expected = serving.served(whole)
        np.testing.assert_array_equal(serving.served(updated), expected)
        load(tmp_path / "1", updated, ids={"a": ids["a"][::-1], "b": None})
        np.testing.assert_array_equal(serving.served(updated)[0], np.asarray(expected[0])[::-1])


@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_a_warm_start_under_a_new_vocabulary_and_plan(path, kind):
    old, new = np.arange(ROWS) * 3, np.random.default_rng(0).permutation(600)[:333]
    kept = new % 3 == 0

    def ids(values):
        return {f"t{n}": values for n in range(len(SHARDINGS))} if dist.get_rank() == 0 else None

    @on_ranks(2)
    def saved():
        job = job_under(SHARDINGS, kind).train(range(20)).save(path, ids=ids(old))
        with pytest.raises(UsageError, match="rank 1 passed other ids"):
            job.save(path.with_name("other"), ids={"t0": old + dist.get_rank()})
        return job.weights(), {t.name: job.state(t.name) for t in job.tables}

    @on_ranks(4)
    def _():
        job = job_under(SHARDINGS[::-1], kind, rows=333, seed=1).train([0])
        before = job.weights()
        report = job.load_quietly(path, ids=ids(new))
        assert report.ids[job.key("t0")] == (kept.sum(), 333 - kept.sum(), ROWS - kept.sum())
        for name, weight in job.weights().items():
            np.testing.assert_array_equal(weight[kept], saved[0][0][name][new[kept] // 3])
            np.testing.assert_array_equal(weight[~kept], before[name][~kept])
            state = job.state(name).mean(axis=1)
            np.testing.assert_allclose(state[kept], saved[0][1][name].mean(axis=1)[new[kept] // 3], rtol=1e-6)
            assert not state[~kept].any()
