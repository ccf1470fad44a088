"""Column shards that need parts of the same chunks read them once."""

import contextlib
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from embzarr import CheckpointError, InvalidCheckpointError
from tests.support.damage import flip_bit
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks

ROWS = 3001


@contextlib.contextmanager
def on_a_network():
    """With slabs so small that a table takes several turns."""
    with (
        mock.patch("embzarr.storage.file_systems.is_networked", lambda _: True),
        mock.patch("embzarr.torch.loading.shared_reads.SLAB_BYTES", 1),
    ):
        yield


def job_under(shardings, seed=0, rows=ROWS, dtype="FP32"):
    tables = [Table(f"t{n}", each, rows, dtype=dtype) for n, each in enumerate(shardings)]
    return Job(tables, "adagrad", seed=seed)


def contents(job):
    return job.weights() | {f"state of {t.name}": job.state(t.name) for t in job.tables}


def test_every_kind_of_load_gives_the_saved_values(tmp_path):
    columns = ["column_wise", "grid_shard", "table_column_wise"]
    ids = {f"t{n}": np.arange(ROWS) for n in range(3)}

    @on_ranks(2)
    def saved():
        job = job_under(["row_wise", "table_wise", "row_wise"]).train([0]).save(tmp_path / "0", ids=ids)
        first = contents(job)
        return first, contents(job.train([1]).save(tmp_path / "1", base=tmp_path / "0", ids=ids))

    base, delta = saved[0]

    @on_ranks(4)
    def _():
        for place in (on_a_network, contextlib.nullcontext):
            job, half, taller = (
                job_under(columns, 1, **options) for options in ({}, {"dtype": "FP16"}, {"rows": ROWS + 500})
            )
            with place():
                job.load_quietly(tmp_path / "1")
                assert_same(contents(job), delta)
                job.load_quietly(tmp_path / "0", since=tmp_path / "1")
                assert_same(contents(job), base)
                job.load_quietly(tmp_path / "1", ids=ids | {"t0": ids["t0"][::-1]})
                assert_same(contents(job), {k: v[::-1] if "t0" in k else v for k, v in delta.items()})
                job.load_quietly(tmp_path / "0")
                assert_same(contents(job), base)
                half.load_quietly(tmp_path / "1", cast=True)
                assert_same(half.weights(), {k: delta[k].astype(np.float16) for k in ids})
                taller.load_quietly(tmp_path / "1", grow=True)
                assert_same({k: v[:ROWS] for k, v in contents(taller).items()}, delta)


def test_a_rank_that_fails_leaves_no_other_waiting(tmp_path):
    @on_ranks(2)
    def _():
        expected = contents(job_under(["row_wise"]).save(tmp_path / "good").save(tmp_path / "bad"))
        job = job_under(["column_wise"], 1)
        if not dist.get_rank():
            flip_bit(tmp_path / "bad/tables/t0/weight/c.0.0", 20_000)
        dist.barrier()
        with on_a_network():
            with pytest.raises(InvalidCheckpointError, match=r"does not match its CRC.*on rank 1"):
                job.load(tmp_path / "bad", timeout=20)
            Job([Table("t0", "row_wise", ROWS)], "sgd").save(tmp_path / "sgd")
            failure = OSError("no reset") if dist.get_rank() else None
            with (
                mock.patch("embzarr.torch.adapters.torchrec.fused.FusedAdapter.reset", side_effect=failure),
                pytest.raises(CheckpointError, match="no reset"),
            ):
                job.load_quietly(tmp_path / "sgd", reset_optimizer=True, timeout=20)
            job.load(tmp_path / "good", timeout=20)
        assert_same(contents(job), expected)


def test_a_store_sends_each_chunk_once(bucket):
    environment, url = bucket.environment, f"{bucket.url}/c"

    @on_ranks(2)
    def _():
        os.environ.update(environment)
        job_under(["row_wise"], rows=40_000).save(url)

    bucket.log.clear()

    @on_ranks(4)
    def _():
        os.environ.update(environment)
        job_under(["column_wise"], rows=40_000).load(url)

    fetched = sum(size for request, size in bucket.log if re.search("weight/c", request.path))
    assert 1 <= fetched / (40_000 * 16 * 4) < 1.1
