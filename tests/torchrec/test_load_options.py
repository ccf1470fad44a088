"""A load is strict, each refusal names its remedy, and each remedy works."""

import numpy as np
import pytest

import embzarr
from embzarr import CheckpointError, MismatchError
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks

A, B = Table("a"), Table("b", "table_wise")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("options") / "step-2"

    @on_ranks(2)
    def results():
        job = Job([A, B], "adagrad", head=True).train(range(2)).save(path, step=2, metadata={"epoch": 1})
        return job.weights(), job.state("a"), job.values()["head.bias"]

    return path, *results[0]


def target(tables=(A, B), kind="adagrad", head=True):
    return Job(list(tables), kind, head=head, seed=1, lr=0.5)


REFUSALS = {
    "a missing table": ({"tables": [A, B, Table("c")]}, r"checkpoint has no .*c\.weight.*tables="),
    "an extra table": ({"tables": [A]}, r"model has no .*b\.weight.*strict=False"),
    "a removed layer": ({"head": False}, r"model has no 'head.weight', 'head.bias'.*strict=False"),
    "more rows": ({"tables": [A, Table("b", rows=20)]}, r"\(20, 16\).*\(13, 16\).*grow=True"),
    "fewer rows": ({"tables": [A, Table("b", rows=10)]}, r"\(10, 16\).*\(13, 16\).*tables="),
    "another width": ({"tables": [A, Table("b", dim=8)]}, r"\(13, 8\).*\(13, 16\)"),
    "another type": ({"tables": [A, Table("b", dtype="FP16")]}, r"float16.*float32.*cast=True"),
    "another optimizer": ({"kind": "sgd"}, r"with sgd .* with adagrad.*reset_optimizer=True"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_mismatch_is_refused_before_the_model_is_touched(saved, case):
    @on_ranks(2)
    def _():
        job = target(**REFUSALS[case][0])
        before = job.values()
        with pytest.raises(MismatchError, match=REFUSALS[case][1]):
            job.load(saved[0])
        assert_same(job.values(), before)
        assert {group["lr"] for group in job.optimizer.param_groups} == {0.5}


def test_wrong_arguments(saved, tmp_path):
    @on_ranks(2)
    def _():
        job = target()
        for path, options, message in [
            (tmp_path / "absent", {}, "absent does not exist"),
            (tmp_path, {}, "not a committed embzarr checkpoint"),
            (7, {}, "must be a str"),
            (saved[0], {"tables": ["aa"]}, "no table 'aa' in the model; the nearest: 'a'"),
            (saved[0], {"rename": {"z": "a"}}, "no entry 'z' in the checkpoint"),
            (saved[0], {"rename": ["a"]}, "rename must be a dict"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                job.load(path, **options)


def test_a_subset_of_tables(saved):
    path, weights, _, _ = saved

    @on_ranks(2)
    def _():
        job = target([A, Table("b", "table_wise", rows=5), Table("c", "table_wise")])
        before = job.values()
        report = job.load(path, tables=["a"], dense=False)
        assert_same(job.values(), before | {job.key("a"): weights["a"]})
        assert report.loaded == [job.key("a")]
        assert {note.key for note in report.initialised} == set(before) - {job.key("a")}
        assert {note.key for note in report.skipped} == {job.key("b"), "head.weight", "head.bias"}


def test_a_partial_load_takes_whatever_matches(saved):
    path, weights, _, _ = saved

    @on_ranks(2)
    def _():
        job = target([A, Table("c", "table_wise")], head=False)
        before = job.weights()
        report = job.load(path, strict=False)
        assert_same(job.weights(), before | {"a": weights["a"]})
        assert str(report).splitlines()[0] == f"Loaded 1 entries from {path} at step 2."
        assert f"Left as initialised:\n  '{job.key('c')}': not in the checkpoint" in str(report)
        assert report.metadata == {"epoch": 1}


def test_renaming(saved):
    path, weights, state, _ = saved

    @on_ranks(2)
    def _():
        job = target()
        report = job.load(path, rename={"a": "b", "b": job.key("a")})
        assert_same(job.weights(), {"a": weights["b"], "b": weights["a"]})
        np.testing.assert_array_equal(job.state("b"), state)
        assert len(report.converted) == 2


def test_weights_only_and_reset(saved):
    path, weights, _, bias = saved

    @on_ranks(2)
    def _():
        job = target().train([5])
        state = job.state("a")
        job.load(path, weights_only=True)
        assert_same(job.weights(), weights)
        np.testing.assert_array_equal(job.values()["head.bias"], bias)
        np.testing.assert_array_equal(job.state("a"), state)
        assert job.kernels()[0].get_learning_rate() == 0.5

        job = Job([A, B], "rowwise_adagrad", head=True, dense_kind="adam").train([5])
        report = job.load(path, reset_optimizer=True)
        assert_same(job.weights(), weights)
        assert not job.state("a").any() and not job.dense.state
        assert {int(kernel.iter) for kernel in job.kernels()} == {0}
        assert len(report.initialised) == 4


def test_a_cast(saved):
    path, weights, _, _ = saved

    @on_ranks(2)
    def _():
        job = target([Table("a", "column_wise", dtype="FP16"), B])
        assert "cast from float32 to float16" in str(job.load(path, cast=True))
        assert_same(job.weights(), weights | {"a": weights["a"].astype(np.float16)})


@pytest.mark.parametrize(("kind", "sharding"), [("adagrad", "row_wise"), ("adam", "data_parallel")])
def test_growing_a_table(path, kind, sharding):
    @on_ranks(2)
    def _():
        source = Job([Table("a", sharding)], kind).train(range(2)).save(path)
        job = Job([Table("a", sharding, rows=40)], kind, seed=1).train(range(3))
        expected = job.weights()["a"]
        expected[:13] = source.weights()["a"]
        assert "rows 13 to 39 are new" in str(job.load(path, grow=True))
        assert_same(job.weights(), {"a": expected})
        np.testing.assert_array_equal(job.state("a"), np.vstack([source.state("a"), np.zeros((27, 16))]))


def test_pretrained_vectors_are_found_by_short_name(path):
    vectors = np.random.default_rng(0).random((13, 16), np.float32)
    embzarr.write(path, {"a": vectors})

    @on_ranks(2)
    def _():
        job = Job([A])
        job.load(path)
        assert_same(job.weights(), {"a": vectors})
