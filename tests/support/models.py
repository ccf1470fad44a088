"""Small real TorchRec models under hand-made plans.

Initial weights, batches and the loss depend on neither the plan nor the world size, so runs can be compared.
"""

import contextlib
import warnings
import zlib
from dataclasses import dataclass
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torchrec.distributed import types
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.optim import optimizers as placeholders
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import embzarr
from embzarr.torchrec import load, save

_COUNTER_UPDATE = "split_embedding_backward_codegen_rowwise_adagrad_with_counter_unweighted_pt2_wrapper"
trains_a_counter = pytest.mark.skipif(
    not hasattr(torch.ops.fbgemm, _COUNTER_UPDATE),
    reason="this FBGEMM cannot train counter-based Adagrad on CPU",
)

SHARDINGS = [
    "data_parallel",
    "table_wise",
    "row_wise",
    "column_wise",
    "table_row_wise",
    "table_column_wise",
    "grid_shard",
]
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "adam": torch.optim.Adam,
    "lamb": placeholders.LAMB,
    "partial_rowwise_adam": placeholders.PartialRowWiseAdam,
    "partial_rowwise_lamb": placeholders.PartialRowWiseLAMB,
}
BATCH = 12


@dataclass
class Table:
    name: str
    sharding: str = "row_wise"
    rows: int = 13
    dim: int = 16
    ranks: list | None = None
    lengths: list | None = None
    """Uneven heights or widths."""
    dtype: str = "FP32"
    kernel: str = "fused"


def rng(*seed):
    return torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def cuts(length, parts, lengths=None, unit=1):
    block = -(-length // parts // unit) * unit
    lengths = lengths or [min(block, max(0, length - block * i)) for i in range(parts)]
    return list(zip(accumulate([0, *lengths[:-1]]), lengths, strict=True))


def shard_plan(table, world):
    if table.sharding == "data_parallel":
        return types.ParameterSharding("data_parallel", "dense", ranks=list(range(world)))
    host = get_local_size(world)
    ranks = (
        table.ranks
        or {
            "table_wise": [world - 1],
            "row_wise": list(range(world)),
            "column_wise": [(world - 1 - 2 * i) % world for i in range(4)],
            "table_row_wise": list(range(world - host, world)),
            "table_column_wise": [0, host - 1],
            "grid_shard": list(range(world)) * (2 if host == world else 1),
        }[table.sharding]
    )
    row_parts = {"row_wise": len(ranks), "table_row_wise": len(ranks), "grid_shard": host}.get(
        table.sharding, 1
    )
    heights = cuts(table.rows, row_parts, table.lengths if row_parts > 1 else None)
    widths = cuts(table.dim, len(ranks) // row_parts, table.lengths if row_parts == 1 else None)
    boxes = [([top, left], [height, width]) for left, width in widths for top, height in heights]
    shards = [types.ShardMetadata(*box, f"rank:{rank}/cpu") for box, rank in zip(boxes, ranks, strict=True)]
    return types.ParameterSharding(table.sharding, table.kernel, ranks, types.EnumerableShardingSpec(shards))


@contextlib.contextmanager
def gpu_only_optimizers():
    """Let FBGEMM build Adam and LAMB in host memory: real layouts, but they cannot train."""
    kernel = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    construct = kernel.__init__

    def as_if_on_gpu(self, embedding_specs, **options):
        where = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
        construct(
            self,
            [(*spec[:2], *where) for spec in embedding_specs],
            **options | {"device": torch.device("cpu")},
        )

    with mock.patch.object(kernel, "__init__", as_if_on_gpu):
        yield


def local_shards(value):
    """Through TorchRec's public state_dict, so as not to rely on the code under test."""
    if hasattr(value, "local_shards"):
        return [(shard.metadata.shard_offsets, shard.tensor.detach()) for shard in value.local_shards()]
    if hasattr(value, "to_local"):
        wrapper = value.to_local()
        if not hasattr(wrapper, "local_offsets"):
            _, offsets = compute_local_shape_and_global_offset(
                value.shape, value.device_mesh, value.placements
            )
            return [(offsets, wrapper.detach())]
        return list(zip(wrapper.local_offsets(), [s.detach() for s in wrapper.local_shards()], strict=False))
    return [((0,) * value.dim(), value.detach())]


def region(offsets, tensor):
    return tuple(slice(start, start + size) for start, size in zip(offsets, tensor.shape, strict=True))


def assemble(pieces, group=True):
    """Collective: the whole array, as float64, from every rank's (offsets, tensor) pairs."""
    everyone = [[(offsets, tensor.double().numpy()) for offsets, tensor in pieces]]
    if group and dist.is_initialized():
        mine, everyone = everyone[0], [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
    found = [piece for pieces in everyone for piece in pieces]
    shape = np.max([np.add(offsets, values.shape) for offsets, values in found], axis=0).astype(int)
    whole = np.full(shape, np.nan)
    for offsets, values in found:
        whole[region(offsets, values)] = values
    return whole


class Net(nn.Module):
    def __init__(self, tables, sequence, head, device):
        super().__init__()
        config, collection = (
            (torchrec.EmbeddingConfig, torchrec.EmbeddingCollection)
            if sequence
            else (torchrec.EmbeddingBagConfig, torchrec.EmbeddingBagCollection)
        )
        configs = [
            config(t.rows, t.dim, t.name, torchrec.DataType[t.dtype], feature_names=[f"f_{t.name}"])
            for t in tables
        ]
        self.sparse = collection(tables=configs, device=torch.device(device))
        self.head = nn.Linear(16, 16) if head else None
        self.sequence = sequence

    def forward(self, batch):
        found = self.sparse(batch)
        rows = {key: found[key].values() if self.sequence else found[key] for key in batch.keys()}  # noqa: SIM118
        return {key: self.head(values) if self.head else values for key, values in rows.items()}


class Job:
    """A model with its optimizers. `sharded=False` makes a plain module."""

    def __init__(
        self,
        tables,
        kind="sgd",
        *,
        sequence=False,
        head=False,
        dtensor=False,
        sharded=True,
        seed=0,
        fused_params=None,
        dense_kind=None,
        dense_options=None,
        **options,
    ):
        self.tables, self.sequence, self.sharded = tables, sequence, sharded
        options = {"lr": 0.1} | ({} if kind == "sgd" else {"eps": 1e-3}) | options
        torch.manual_seed(seed)
        self.net = self.model = Net(tables, sequence, head, "meta" if sharded else "cpu")
        if sharded:
            fused = placeholders.Adam if kind == "adam" else OPTIMIZERS[kind]  # it takes FBGEMM's names
            _apply_optimizer_in_backward(fused, self.net.sparse.parameters(), dict(options))
            env = types.ShardingEnv.from_process_group(dist.group.WORLD)
            env.output_dtensor = dtensor
            plan = types.EmbeddingModuleShardingPlan({t.name: shard_plan(t, env.world_size) for t in tables})
            sharder = EmbeddingCollectionSharder if sequence else EmbeddingBagCollectionSharder
            with gpu_only_optimizers() if "adam" in kind or "lamb" in kind else contextlib.nullcontext():
                self.model = DistributedModelParallel(
                    self.net,
                    env,
                    torch.device("cpu"),
                    types.ShardingPlan({"sparse": plan}),
                    [sharder(fused_params=dict(fused_params or {}))],
                )
        named = self.model.named_parameters()
        dense = {key: p for key, p in named if p.numel() and not hasattr(p, "_in_backward_optimizers")}
        options = options if dense_options is None else dense_options
        make = OPTIMIZERS[dense_kind or kind]
        self.dense = KeyedOptimizerWrapper(dense, lambda p: make(p, **options)) if dense else None
        parts = [self.model.fused_optimizer] if sharded else []
        self.optimizer = CombinedOptimizer(parts + [self.dense] * bool(dense))
        state = self.model.state_dict()
        for table in tables:
            initial = torch.rand(table.rows, table.dim, generator=rng(table.name, seed)) - 0.5
            for offsets, shard in local_shards(state[self.key(table.name)]):
                shard.copy_(initial[region(offsets, shard)])

    def key(self, name):
        return f"sparse.{'embeddings' if self.sequence else 'embedding_bags'}.{name}.weight"

    def loss(self, step):
        rank, world = place() if self.sharded else (0, 1)
        mine = slice(rank * BATCH // world, (rank + 1) * BATCH // world)
        ids = [torch.randint(t.rows, (BATCH,), generator=rng("ids", t.name, step))[mine] for t in self.tables]
        ids = torch.cat(ids)
        features = [f"f_{t.name}" for t in self.tables]
        found = self.model(torchrec.KeyedJaggedTensor(features, ids, lengths=torch.ones_like(ids)))
        targets = [torch.randn(BATCH, t.dim, generator=rng("y", t.name, step))[mine] for t in self.tables]
        return sum((found[f] - y).square().sum() / len(y) for f, y in zip(features, targets, strict=True))

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.loss(step).backward()
            self.optimizer.step()
        return self

    def values(self):
        """Collective: every table and dense value by key."""
        return {key: assemble(local_shards(v), self.sharded) for key, v in self.model.state_dict().items()}

    def weights(self):
        values = self.values()
        return {table.name: values[self.key(table.name)] for table in self.tables}

    def state_pieces(self, name):
        """This rank's state under TorchRec's names. Per-row state is placed by its shard's offsets."""
        state = self.optimizer.state_dict()["state"].get(self.key(name), {})
        weights = local_shards(self.model.state_dict()[self.key(name)])
        table = next(table for table in self.tables if table.name == name)
        spec = shard_plan(table, place()[1]).sharding_spec if self.sharded else None
        lefts = sorted({shard.shard_offsets[1] for shard in spec.shards}) if spec else [0]
        pieces = {}
        for slot, value in state.items():
            if slot.rpartition(".")[2] in ("step", "iter"):
                continue
            parts = [part for _, part in local_shards(value)]
            parts = parts[0].split(len(weights[0][1])) if table.kernel == "dense" else parts
            for ((top, left), weight), part in zip(weights, parts, strict=True):
                per_row = part.shape != weight.shape
                piece = ((top, lefts.index(left)), part.view(-1, 1)) if per_row else ((top, left), part)
                pieces.setdefault(slot.rpartition(".")[2], []).append(piece)
        return pieces

    def state(self, name, slot=0):
        """Collective: a whole slot, by its position, as the fused and dense names differ."""
        pieces = list(self.state_pieces(name).values())
        return assemble(pieces[slot] if pieces else [], self.sharded)

    def randomize_state(self):
        for table in self.tables:
            for slot, pieces in self.state_pieces(table.name).items():
                values = torch.rand(table.rows, table.dim, generator=rng(table.name, slot))
                for offsets, piece in pieces:
                    piece.copy_(values[region(offsets, piece)])
        return self

    def kernels(self):
        return [optimizer._emb_module for _, optimizer in self.net.sparse.fused_optimizer.optimizers]

    def save(self, path, **options):
        save(path, self.model, self.optimizer, **options)
        return self

    def load(self, path, **options):
        return load(path, self.model, self.optimizer, **options)

    def load_quietly(self, path, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", embzarr.CheckpointWarning)
            return self.load(path, **options)


def assert_same(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(
            actual[key], expected[key], rtol=0, atol=tolerance, equal_nan=False, err_msg=key
        )
