"""`diff` and `archive` on checkpoints of sharded TorchRec models."""

import pytest
import torchrec  # noqa: F401

import embzarr
from tests.rewriting.test_archive_and_quantize import contents
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks, run

ROWS = 40_009


@pytest.mark.parametrize("kind", ["sgd", "adagrad", "rowwise_adagrad"])
def test_one_model_under_two_plans_is_the_same(cli, tmp_path, kind):
    def first():
        Job([Table("a", "column_wise"), Table("b", "data_parallel")], kind).train(range(3)).save(
            tmp_path / "a"
        )

    def second():
        job = Job([Table("a", "data_parallel"), Table("b", "grid_shard")], kind, seed=1)
        job.load(tmp_path / "a")
        job.save(tmp_path / "b")

    run(2, first)
    run(3, second)
    status, out, _ = cli("diff", tmp_path / "a", tmp_path / "b")
    assert status == 0, out
    assert out.count("comparing row means") == (2 if kind == "rowwise_adagrad" else 0)


def test_any_plan_gives_the_same_chunk_files_and_the_archive_loads(cli, tmp_path):
    def save(name, sharding):
        job = (
            Job([Table("t", sharding, ROWS, 32)], "adagrad", head=True)
            .randomize_state()
            .save(tmp_path / name)
        )
        return job.values()

    expected = run(2, save, "a", "row_wise")[0]
    run(4, save, "b", "grid_shard")
    assert contents(tmp_path / "a", "c.*").keys() != contents(tmp_path / "b", "c.*").keys()
    for name in "ab":
        assert cli("archive", tmp_path / name, tmp_path / f"{name}-archive").status == 0
    assert contents(tmp_path / "a-archive", "c.*") == contents(tmp_path / "b-archive", "c.*") != {}
    assert embzarr.open(tmp_path / "b-archive").tables["t"].sharding.type == "grid_shard"

    @on_ranks(3)
    def _():
        job = Job([Table("t", "column_wise", ROWS, 32)], "adagrad", head=True, seed=1)
        job.load(tmp_path / "b-archive")
        assert_same(job.values(), expected)
