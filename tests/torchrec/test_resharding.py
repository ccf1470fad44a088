"""Every sharding type into every other."""

import itertools
import warnings

import numpy as np
import pytest
import tensorstore
import zarr

import embzarr
from tests.support.models import SHARDINGS, Job, Table, assert_same
from tests.support.ranks import on_ranks, run

pytestmark = pytest.mark.stack

PAIRS = list(itertools.product(SHARDINGS, SHARDINGS))
KINDS = ["sgd", "adagrad", "rowwise_adagrad"]


def tables(side):
    """A table for each of the 49 pairs, all in one model."""
    return [Table(f"{pair[0]}-to-{pair[1]}", pair[side]) for pair in PAIRS]


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    kind, path = request.param, tmp_path_factory.mktemp("saved") / "step-3"

    @on_ranks(4)
    def results():
        job = Job(tables(0), kind).train(range(3)).save(path, step=3)
        state = {} if kind == "sgd" else {table.name: job.state(table.name) for table in job.tables}
        return job.weights(), state, job.train(range(3, 6)).weights()

    return kind, path, *results[0]


@pytest.mark.parametrize("world", [4, 3])
def test_training_resumes_under_every_other_sharding(saved, world):
    kind, path, at_save, state, uninterrupted = saved

    @on_ranks(world)
    def results():
        job = Job(tables(1), kind, seed=1, lr=0.7).train(range(10, 15))
        report = job.load_quietly(path)
        loaded_state = {name: job.state(name) for name in state}
        return report, job.weights(), loaded_state, job.train(range(3, 6)).weights()

    report, loaded, loaded_state, resumed = results[0]
    assert report.step == 3
    assert_same(loaded, at_save)
    regrouped = {name for name in state if loaded_state[name].shape != state[name].shape}
    assert {note.key.split(".")[2] for note in report.converted if "row means" in note.text} == regrouped
    assert bool(regrouped) == (kind == "rowwise_adagrad")
    for name in at_save:
        if name in regrouped:
            np.testing.assert_allclose(loaded_state[name].mean(axis=1), state[name].mean(axis=1), rtol=1e-6)
        else:
            np.testing.assert_array_equal(loaded_state.get(name), state.get(name))
            np.testing.assert_allclose(resumed[name], uninterrupted[name], rtol=0, atol=1e-5, err_msg=name)
            assert np.abs(resumed[name] - at_save[name]).max() > 1e-3


def test_stock_readers_read_every_table(saved):
    _, path, at_save, state, _ = saved
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(zarr.open_group(path, mode="r").members(max_depth=None)) > 2 * len(PAIRS)
        for folder, expected in [("weight", at_save), ("optimizer/sum", state)]:
            for name, values in expected.items():
                array = path / "tables" / name / folder
                np.testing.assert_array_equal(zarr.open_array(array, mode="r")[:], values)
                spec = {"driver": "zarr3", "kvstore": f"file://{array}/"}
                np.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), values)
    assert embzarr.verify(path).ok


def test_the_record_is_the_same_under_every_sharding(saved):
    kind, path, *_ = saved
    records = [table.optimizer for table in embzarr.open(path).tables.values()]
    assert {record.kind for record in records} == {kind}
    assert all(record.hyperparameters == records[0].hyperparameters for record in records)
    assert records[0].hyperparameters["lr"] == 0.1
    assert {tuple(record.state) for record in records} == {() if kind == "sgd" else ("sum",)}
    if kind == "rowwise_adagrad":
        assert {record.step for record in records} == {3}


def test_the_sharding_is_recorded(saved):
    found = embzarr.open(saved[1]).tables
    assert {table.name: table.sharding.type for table in found.values()} == {
        t.name: t.sharding for t in tables(0)
    }
    grid = found["grid_shard-to-row_wise"].sharding
    assert grid.world_size == 4
    assert [(shard.offsets, shard.sizes, shard.rank) for shard in grid.shards] == [
        ((0, 0), (7, 8), 0),
        ((7, 0), (6, 8), 1),
        ((0, 8), (7, 8), 2),
        ((7, 8), (6, 8), 3),
    ]
    assert [shard.rank for shard in found["column_wise-to-row_wise"].sharding.shards] == [3, 1, 3, 1]
    assert [shard.rank for shard in found["data_parallel-to-row_wise"].sharding.shards] == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_to_and_from_a_plain_module_and_one_rank(tmp_path, kind):
    head = kind != "rowwise_adagrad"  # which cannot train a bias
    whole_rows = ["data_parallel", "table_wise", "row_wise", "table_row_wise"]
    mixed = [Table(sharding, sharding) for sharding in (SHARDINGS if head else whole_rows)]
    uninterrupted = Job(mixed, kind, head=head, sharded=False, lr=0.01)
    uninterrupted.train(range(2)).save(tmp_path / "0")

    def resume(start):
        job = Job(mixed, kind, head=head, seed=start + 1, lr=0.01)
        job.load(tmp_path / str(start))
        job.train([2 + start]).save(tmp_path / str(start + 1))

    run(4, resume, 0)
    run(1, resume, 1)
    plain = Job(mixed, kind, head=head, sharded=False, seed=9, lr=0.01)
    plain.load(tmp_path / "2")
    assert_same(plain.train([4]).values(), uninterrupted.train(range(2, 5)).values(), 1e-5)


LAYOUTS = {
    "uneven rows": Table("t", "row_wise", lengths=[1, 6, 1, 5]),
    "empty shard": Table("t", "row_wise", lengths=[5, 4, 4, 0]),
    "unequal widths": Table("t", "column_wise", ranks=[2, 0], lengths=[4, 12]),
    "unequal widths on one rank": Table("t", "column_wise", ranks=[1, 1], lengths=[4, 12]),
    "one owner": Table("t", "table_wise", ranks=[2]),
    "grid": Table("t", "grid_shard"),
    "replicas": Table("t", "data_parallel"),
}


@pytest.mark.parametrize("dtensor", [False, True])
@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_awkward_layouts_keep_every_value(tmp_path, kind, dtensor):
    @on_ranks(4)
    def _():
        for (name, source), target in zip(
            LAYOUTS.items(), [*[*LAYOUTS.values()][1:], Table("t")], strict=True
        ):
            job = Job([source], kind, dtensor=dtensor).randomize_state().save(tmp_path / name)
            saved = embzarr.open(tmp_path / name).tables["t"]
            np.testing.assert_array_equal(saved.weight[:], job.weights()["t"])
            np.testing.assert_array_equal(saved.optimizer.state["sum"][:], job.state("t"))
            for table in (source, target):
                other = Job([table], kind, dtensor=not dtensor, seed=1)
                other.load(tmp_path / name)
                assert_same(other.weights(), job.weights())
                if table is source or kind == "adagrad":
                    np.testing.assert_array_equal(other.state("t"), job.state("t"))


def test_row_wise_state_is_averaged_by_overlap(path):
    @on_ranks(2)
    def _():
        source = Table("t", "column_wise", ranks=[0, 1], lengths=[4, 12])
        saved = Job([source], "rowwise_adagrad").randomize_state().save(path).state("t")
        job = Job([Table("t", "column_wise", ranks=[1, 0])], "rowwise_adagrad")
        report = job.load(path)
        expected = np.stack([(saved[:, 0] + saved[:, 1]) / 2, saved[:, 1]], axis=1)
        np.testing.assert_array_equal(job.state("t"), expected.astype(np.float32))
        assert "from column bounds [0, 4, 16] to [0, 8, 16]" in str(report)


@pytest.mark.parametrize("dtype", ["FP16", "BF16"])
def test_half_precision_tables(path, dtype):
    def mixed(shardings):
        return [Table(name, sharding, dtype=dtype) for name, sharding in zip("abc", shardings, strict=True)]

    @on_ranks(4)
    def saved():
        job = Job(mixed(["row_wise", "column_wise", "table_wise"]), "adagrad").randomize_state().save(path)
        return job.weights(), job.state("b")

    @on_ranks(3)
    def loaded():
        job = Job(mixed(["column_wise", "row_wise", "row_wise"]), "adagrad", seed=1)
        job.load(path)
        return job.weights(), job.state("b")

    assert_same(loaded[0][0], saved[0][0])
    np.testing.assert_array_equal(loaded[0][1], saved[0][1])
    table = embzarr.open(path).tables["a"]
    assert table.dtype == {"FP16": "float16", "BF16": "bfloat16"}[dtype]
    assert table.optimizer.state["sum"].dtype == np.float32
    np.testing.assert_array_equal(table.weight[:], saved[0][0]["a"])


@pytest.mark.parametrize("dtensor", [False, True])
def test_embedding_collections_resume(path, dtensor):
    # On CPU, TorchRec trains an EmbeddingCollection correctly only with at most one data-parallel table.
    pairs = list(itertools.product(["table_wise", "row_wise", "column_wise"], repeat=2))
    pairs += [("data_parallel", "row_wise"), ("column_wise", "data_parallel")]

    def job(side, **options):
        return Job(
            [Table("-".join(p), p[side]) for p in pairs], "adagrad", sequence=True, dtensor=dtensor, **options
        )

    @on_ranks(2)
    def uninterrupted():
        return job(0).train(range(2)).save(path).train(range(2, 4)).weights()

    @on_ranks(3)
    def resumed():
        target = job(1, seed=1)
        target.load(path)
        return target.train(range(2, 4)).weights()

    assert_same(resumed[0], uninterrupted[0], 1e-5)


@pytest.mark.parametrize("rows", [40_009, 40_960, 262_147])
def test_tables_that_span_several_files(path, rows):
    """Prime row counts make files straddle ranks."""

    def tables(first, second):
        return [
            Table("a", first, rows, 32),
            Table("b", second, rows, 32),
            Table("c", "data_parallel", 9_001, 32),
        ]

    @on_ranks(4)
    def _():
        job = Job(tables("row_wise", "grid_shard"), "rowwise_adagrad").randomize_state().save(path)
        target = Job(tables("column_wise", "grid_shard"), "rowwise_adagrad", seed=1)
        target.load(path)
        assert_same(target.weights(), job.weights())
        np.testing.assert_array_equal(target.state("b"), job.state("b"))
        np.testing.assert_array_equal(target.state("a"), np.tile(job.state("a"), 4))

    assert embzarr.verify(path).ok
