"""TorchRec jobs through the drop-in, as live objects and as state dicts."""

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.tensor_pool import TensorPoolSharder
from torchrec.distributed.types import ObjectPoolShardingPlan, ObjectPoolShardingType, ShardingEnv
from torchrec.modules.tensor_pool import TensorPool

import embzarr
from embzarr import MismatchError, dcp
from tests.dcp.test_beside_dcp import WAYS, api
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks, run

pytestmark = pytest.mark.stack


class Trainer:
    """One Stateful around both state dicts, as GiGL has."""

    def __init__(self, job):
        self.parts = {"model": job.model, "optimizer": job.optimizer}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def job_under(shardings, kind="adagrad", seed=0, **table):
    tables = [Table(f"t{n}", sharding, **table) for n, sharding in enumerate(shardings)]
    return Job(tables, kind, head=True, seed=seed, dense_kind="adam" if kind == "adam" else "adagrad")


@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_state_dicts_resume_under_another_plan_as_with_dcp(tmp_path, kind):
    @on_ranks(2)
    def unbroken():
        job = job_under(["row_wise", "table_wise", "column_wise"], kind).train(range(2))
        for name in ("dcp", "embzarr"):
            api(name).save({"app": Trainer(job)}, checkpoint_id=tmp_path / name)
        return job.train([2]).values()

    @on_ranks(3)
    def _():
        for saver, loader in WAYS.values():
            job = job_under(["table_wise", "row_wise", "column_wise"], kind, seed=1).train([7])
            api(loader).load({"app": Trainer(job)}, checkpoint_id=tmp_path / saver)
            assert_same(job.train([2]).values(), unbroken[0], 1e-5)

    saved = embzarr.open(tmp_path / "embzarr")
    assert [table.name for table in saved.tables.values()] == ["t0", "t1", "t2"]
    assert set(saved.dense) == {"head.weight", "head.bias"}


def test_live_objects_take_row_wise_state_into_column_shards(path):
    @on_ranks(2)
    def saved():
        job = job_under(["row_wise"], "rowwise_adagrad").train(range(2))
        dcp.save({"model": job.model, "optim": job.optimizer, "step": 2}, checkpoint_id=path)
        return job.weights()

    @on_ranks(2)
    def _():
        ours, engines, raw = (job_under(["column_wise"], "rowwise_adagrad", seed=1) for _ in range(3))
        dcp.load(state := {"model": ours.model, "optim": ours.optimizer, "step": 0}, checkpoint_id=path)
        engines.load_quietly(path)
        assert state["step"] == 2 and ours.state("t0").any()
        assert_same(ours.train([2]).values(), engines.train([2]).values())
        dcp.load({"model": raw.model.state_dict()}, checkpoint_id=path)
        assert_same(raw.weights(), saved[0])
        with pytest.raises(MismatchError, match="'optim'.*saved as a live object"):
            dcp.load({"optim": raw.optimizer.state_dict()}, checkpoint_id=path)


@pytest.mark.parametrize("saver", ["dcp", "embzarr"])
def test_state_that_dcp_would_misread_is_refused_before_anything_changes(tmp_path, saver):
    @on_ranks(2)
    def _():
        columns, rows = {"ranks": [0, 1], "lengths": [8, 8]}, {"rows": 16, "kernel": "dense"}
        for name, kind, before, after, message in [
            (
                "cuts",
                "rowwise_adagrad",
                ("column_wise", columns),
                ("column_wise", columns | {"lengths": [4, 12]}),
                "cut otherwise",
            ),
            ("blocks", "rowwise_adagrad", ("row_wise", {}), ("column_wise", columns), "cut otherwise"),
            (
                "offsets",
                "adam",
                ("row_wise", rows),
                ("column_wise", rows | columns),
                "only one|no offsets",
            ),
        ]:
            old, new = (
                job_under([sharding], kind, **table).train([n])
                for n, (sharding, table) in enumerate([before, after])
            )
            api(saver).save({"app": Trainer(old)}, checkpoint_id=tmp_path / name)
            untouched = new.values()
            with pytest.raises(
                MismatchError, match=f"({message}).*Pass the model and the optimizer themselves"
            ):
                dcp.load({"app": Trainer(new)}, checkpoint_id=tmp_path / name)
            assert_same(new.values(), untouched)


def test_each_ranks_own_part_of_a_dense_kernels_state_comes_back(path):
    """DCP keeps only one of them."""

    @on_ranks(2)
    def _():
        old, new = (
            job_under(["row_wise"], "adam", seed, rows=16, kernel="dense").train([seed]) for seed in (0, 1)
        )
        dcp.save({"app": Trainer(old)}, checkpoint_id=path)
        dcp.load({"app": Trainer(new)}, checkpoint_id=path)
        assert_same(new.train([2]).values(), old.train([2]).values())


def test_a_sharded_tensor_pool_serves_its_rows_on_another_world_size(path):
    rows = torch.arange(44.0).view(11, 4)

    def build():
        plan, env = (
            ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE),
            ShardingEnv.from_process_group(dist.group.WORLD),
        )
        pool = TensorPool(11, 4, torch.float32, torch.device("meta"))
        return torch.nn.ModuleDict({"cache": TensorPoolSharder().shard(pool, plan, env, torch.device("cpu"))})

    def fill():
        ids = torch.arange(dist.get_rank(), 11, 2)
        (model := build()).cache.update(ids, rows[ids])
        embzarr.torch.save(path, model)

    def serve():
        embzarr.torch.load(path, model := build())
        return model.cache.lookup(torch.arange(11)).wait().tolist()

    run(2, fill)
    assert run(3, serve) == [rows.tolist()] * 3
    assert [each[:].tolist() for each in embzarr.open(path).dense.values()] == [rows.tolist()]
