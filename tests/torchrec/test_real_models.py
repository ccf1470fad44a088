"""TorchRec's own models, planner and wrappers."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed import TrainPipelineSparseDist, types
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import embzarr
from embzarr import UnsupportedError, UsageError
from embzarr.torchrec import load, save
from tests.support.models import (
    Job,
    Net,
    Table,
    assemble,
    assert_same,
    local_shards,
    place,
    rng,
    shard_plan,
    trains_a_counter,
)
from tests.support.ranks import on_ranks, run

CPU = torch.device("cpu")
SIZES = {"a": 50, "b": 3000, "c": 7, "d": 900}


def collection():
    tables = [
        torchrec.EmbeddingBagConfig(rows, 16, name, feature_names=[name]) for name, rows in SIZES.items()
    ]
    ebc = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, ebc.parameters(), {"lr": 0.05, "eps": 1e-3})
    return ebc


def with_optimizer(model):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    wrapper = KeyedOptimizerWrapper(
        dense, lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, eps=1e-3)
    )
    return model, CombinedOptimizer([model.fused_optimizer, wrapper])


def batch(step):
    rank, world = place()
    mine = slice(rank * 12 // world, (rank + 1) * 12 // world)
    ids = torch.cat(
        [
            torch.randint(rows, (12, 2), generator=rng(name, step))[mine].flatten()
            for name, rows in SIZES.items()
        ]
    )
    features = torchrec.KeyedJaggedTensor(list(SIZES), ids, lengths=torch.full((len(ids) // 2,), 2))
    return Batch(
        torch.randn(12, 5, generator=rng(step))[mine],
        features,
        torch.randint(2, (12,), generator=rng(step))[mine],
    )


def mean_over_ranks(losses):
    dist.all_reduce(total := torch.stack(losses).detach())
    return total.numpy() / dist.get_world_size()


def test_dlrm_with_its_planner_and_pipeline_resumes_with_the_same_loss(path):
    def build():
        world = dist.get_world_size()
        torch.manual_seed(world)
        model = DLRMTrain(DLRM(collection(), 5, [8, 16], [8, 1], CPU))
        planner = EmbeddingShardingPlanner(Topology(world, "cpu", local_world_size=world), batch_size=4)
        plan = planner.collective_plan(model, None, dist.group.WORLD)
        return with_optimizer(DistributedModelParallel(model, device=CPU, plan=plan))

    def start():
        model, optimizer = build()
        pipeline, batches = TrainPipelineSparseDist(model, optimizer, CPU), map(batch, range(8))
        losses = []
        for step in range(8):
            if step == 4:
                save(path, model, optimizer, step=step)  # with later batches already in flight
            losses.append(pipeline.progress(batches)[0])
        return mean_over_ranks(losses[4:])

    def resume():
        model, optimizer = build()
        first = load(path, model, optimizer).step
        pipeline, batches = TrainPipelineSparseDist(model, optimizer, CPU), map(batch, range(first, 8))
        return mean_over_ranks([pipeline.progress(batches)[0] for _ in range(first, 8)])

    np.testing.assert_allclose(run(2, start)[0], run(3, resume)[0], rtol=0, atol=1e-5)


class Pooled(nn.Sequential):
    def forward(self, features):
        return self[0](features).values()


def test_feature_processors_resume(path):
    def build(sharding):
        ebc = collection()
        ebc._is_weighted = True
        model = Pooled(
            FeatureProcessedEmbeddingBagCollection(
                ebc, PositionWeightedModuleCollection(dict.fromkeys(SIZES, 2))
            )
        )
        plan = {name: shard_plan(Table(name, sharding, rows), place()[1]) for name, rows in SIZES.items()}
        plan = types.ShardingPlan({"0": types.EmbeddingModuleShardingPlan(plan)})
        return with_optimizer(DistributedModelParallel(model, device=CPU, plan=plan))

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            (model(batch(step).sparse_features) - 1).square().sum(dim=1).mean().backward()
            optimizer.step()
        return {key: assemble(local_shards(value)) for key, value in model.state_dict().items()}

    def start():
        at_save = train(*(job := build("table_wise")), range(2))
        save(path, *job)
        return at_save, train(*job, range(2, 4))

    def resume():
        load(path, *(job := build("table_wise")))
        return train(*job, []), train(*job, range(2, 4))

    before, after = run(2, start)[0], run(3, resume)[0]
    assert (before[0]["0._feature_processors.position_weights.a"] != 1).all()
    assert_same(after[0], before[0])
    assert_same(after[1], before[1], 1e-5)


def two_dimensional(seed, optimizer=torch.optim.Adagrad, **options):
    """Ranks 0 and 2 hold one replica, and ranks 1 and 3 the other."""
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))
    takes_replicas = "replica_pg" in inspect.signature(types.ShardingEnv2D).parameters
    replicas = [mesh.get_group("replicate")] if takes_replicas else []
    env = types.ShardingEnv2D(mesh.get_group("shard"), *replicas, dist.group.WORLD, mesh, 2)
    ranks = [dist.get_rank() % 2, dist.get_rank() % 2 + 2]
    job = Job([Table("a", "row_wise"), Table("b", "column_wise")], "adagrad", sharded=False)
    torch.manual_seed(seed + dist.get_rank() // 2)
    net = Net(job.tables, False, False, "meta")
    _apply_optimizer_in_backward(optimizer, net.parameters(), {"lr": 0.1, "eps": 1e-3} | options)
    plan = {t.name: shard_plan(Table(t.name, t.sharding, ranks=ranks), 2) for t in job.tables}
    job.model = DistributedModelParallel(
        net, env, CPU, types.ShardingPlan({"sparse": types.EmbeddingModuleShardingPlan(plan)})
    )
    job.net, job.optimizer, job.sharded = net, job.model.fused_optimizer, True
    return job, mesh.get_group("replicate")


def sync(job, replicas):
    """What DMPCollection.sync() does, which needs a GPU."""
    for kernel in job.kernels():
        for tensor in (kernel.weights_host.detach(), kernel.momentum1_host.detach()):
            dist.all_reduce(tensor, group=replicas)
            tensor /= 2


@trains_a_counter
def test_each_replica_gets_back_the_state_that_sync_leaves_unequal(tmp_path):
    counter = fbgemm.CounterBasedRegularizationDefinition(counter_halflife=4)
    options = {"weight_decay_mode": fbgemm.WeightDecayMode.COUNTER, "counter_based_regularization": counter}

    def counters(job):
        return [
            [k.prev_iter_host.tolist(), k.row_counter_host.tolist(), float(k.max_counter)]
            for k in job.kernels()
        ]

    @on_ranks(4)
    def tables():
        (job, replicas), (target, _) = (
            two_dimensional(s, RowWiseAdagrad, weight_decay=0.1, **options) for s in (0, 9)
        )
        sync(job.train(range(3)), replicas)
        for kernel in job.kernels():
            kernel.prev_iter_host.detach().fill_(7 + dist.get_rank() % 2)
            kernel.max_counter.fill_(dist.get_rank() + 1)
        job.save(tmp_path / "base")
        job.kernels()[0].row_counter_host.detach()[0] += dist.get_rank()
        job.save(tmp_path / "delta", base=tmp_path / "base")
        target.load(tmp_path / "delta")
        assert counters(target) == counters(job)
        return job.tables

    assert embzarr.verify(tmp_path / "delta").ok
    assert (embzarr.open(tmp_path / "delta").tables["a"].optimizer.state["prev_iter"][:] == 7).all()

    @on_ranks(2)
    def _():
        job = Job(
            [Table(t.name, rows=t.rows, dim=t.dim) for t in tables[0][:1]],
            "rowwise_adagrad",
            weight_decay=0.1,
            **options,
        )
        with pytest.warns(embzarr.CheckpointWarning, match="2 replicas differed.*have the first one's"):
            job.load(tmp_path / "delta", strict=False)
        assert (job.kernels()[0].prev_iter_host == 7).all()


def test_two_dimensional_parallelism(tmp_path):
    @on_ranks(4)
    def _():
        job, replicas = two_dimensional(0)
        job.train(range(2))
        with pytest.raises(UsageError, match=r"hold different copies.*model\.sync\(\)"):
            job.save(tmp_path / "drifted")
        sync(job, replicas)
        job.save(tmp_path / "synced")

        saved = embzarr.open(tmp_path / "synced").tables
        assert [shard.rank for shard in saved["a"].sharding.shards] == [0, 1, 2, 3]
        target, _ = two_dimensional(10)
        target.load(tmp_path / "synced")
        for ours, theirs in zip(target.kernels(), job.kernels(), strict=True):
            assert torch.equal(ours.weights_host, theirs.weights_host)
            assert torch.equal(ours.momentum1_host, theirs.momentum1_host) and ours.momentum1_host.any()
        flat = Job([Table("a", "table_wise"), Table("b", "row_wise")], "adagrad")
        flat.load(tmp_path / "synced")
        assert_same(flat.weights(), job.weights())


def test_caches_are_flushed_before_a_save_and_purged_after_a_load(path):
    """On CPU a UVM cache is plain memory, so a stand-in cache shows the order of the calls."""

    @on_ranks(2)
    def _():
        job = Job([Table("t", kernel="fused_uvm_caching")])
        (kernel,) = job.kernels()
        cache = [7.0]
        kernel.flush = lambda: cache and kernel.weights_host.detach().fill_(cache[0])
        kernel.reset_cache_states = cache.clear
        job.save(path)
        assert (embzarr.open(path).tables["t"].weight[:] == 7).all()
        cache[0] = 9.0
        job.load(path)
        assert (job.weights()["t"] == 7).all()


def test_a_cache_is_flushed_only_between_two_waits_for_the_device(path):
    @on_ranks(2)
    def _():
        job, calls = Job([Table("t", kernel="fused_uvm_caching")]), []
        job.kernels()[0].flush = lambda: calls.append("flush")
        with mock.patch(
            "embzarr.torch.adapters.torchrec.fused.synchronize", lambda device: calls.append("wait")
        ):
            job.save(path)
        assert calls == ["wait", "flush", "wait"]


def test_a_load_is_refused_while_a_prefetched_batch_is_in_flight(path):
    @on_ranks(2)
    def _():
        Job([Table("t")]).save(path)
        job = Job([Table("t")], seed=1)
        before = job.weights()
        if dist.get_rank():
            job.kernels()[0].lxu_cache_locations_list.append(torch.zeros(1))  # as a CUDA prefetch does
        with pytest.raises(UsageError, match="prefetched batch is in flight"):
            job.load(path)
        assert_same(job.weights(), before)


def test_stashed_optimizer_state_is_refused(path, monkeypatch):
    manager = pytest.importorskip("torchrec.distributed.memory_stashing").MemoryStashingManager
    monkeypatch.setattr(manager, "_optimizer_state_restore_callbacks", [print])
    with pytest.raises(UsageError, match=r"restore_optimizer_state\(\)"):
        save(path, nn.Linear(2, 2))
    assert callable(manager.restore_optimizer_state)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("key_value", "SSD"),
        ("ssd_virtual_table", "virtual"),
        ("dram_virtual_table", "virtual"),
        ("customized_kernel", "plug-in"),
    ],
)
def test_kernels_that_need_a_gpu_are_refused_by_their_plan(path, kernel, message):
    @on_ranks(2)
    def _():
        job = Job([Table("t")])
        job.net.sparse.module_sharding_plan["t"].compute_kernel = kernel
        with pytest.raises(UnsupportedError, match=rf"embedding_bags\.t\.weight.*{message}"):
            job.save(path)


def test_itep_is_refused(path):
    from torchrec.modules.itep_modules import GenericITEPModule

    module = GenericITEPModule.__new__(GenericITEPModule)  # its constructor needs a CUDA-only operator
    nn.Module.__init__(module)
    with pytest.raises(UnsupportedError, match=r"'pruning'.*ITEP"):
        save(path, nn.ModuleDict({"pruning": module}))
