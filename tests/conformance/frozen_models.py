"""Models of the shapes that the frozen TorchRec checkpoints were saved from."""

import random
from collections import OrderedDict
from functools import partial
from unittest import mock

import numpy as np
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    WeightDecayMode,
)
from torch import nn
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from tests.support.models import SHARDINGS, Job, Table
from tests.torchrec import test_managed_collision as collision
from tests.torchrec.test_modules import Assorted

_COUNTER = {
    "weight_decay_mode": WeightDecayMode.COUNTER,
    "counter_based_regularization": CounterBasedRegularizationDefinition(counter_halflife=4),
}
# Each table is named for the sharding type that it was saved under.
JOBS = {
    "shardings": (SHARDINGS, "rowwise_adagrad", {}),
    "sgd-float16": (["row_wise"], "sgd", {"sequence": True}),
    "warmup": (["column_wise"], "adagrad", {"head": True}),
    "counter": (["row_wise"], "rowwise_adagrad", {"fused_params": _COUNTER, "weight_decay": 0.125}),
    "adam": (["row_wise"], "adam", {}),
    "lamb": (["table_wise"], "lamb", {}),
    "partial-rowwise-adam": (["column_wise"], "partial_rowwise_adam", {}),
    "partial-rowwise-lamb": (["row_wise"], "partial_rowwise_lamb", {}),
}


def job(name, sharding=None, **options):
    names, kind, own = JOBS[name]
    dtype = "FP16" if name == "sgd-float16" else "FP32"
    built = Job([Table(n, sharding or n, dtype=dtype) for n in names], kind, **own | options)
    if name == "warmup":
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=8, value=0.1)]
        built.optimizer = WarmupOptimizer(built.optimizer, stages, lr=0.2)
    return built


def modules(seed):
    """Dense state of every kind, and a bfloat16 table that is tied to a layer."""
    model = nn.ModuleDict({"assorted": Assorted(seed), "out": nn.Linear(8, 4)})
    model["bags"] = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(4, 8, "t", feature_names=["f"])]
    )
    model["out"].weight = model["bags"].bfloat16().embedding_bags["t"].weight
    optimizers = [
        torch.optim.SGD(model["assorted"].convolution.parameters(), lr=0.1, momentum=0.9),
        torch.optim.RMSprop([model["assorted"].scale], lr=0.1),
    ]
    return model, optimizers


def hashed_map():
    counting = partial(collision.HashZchManagedCollisionModule, track_id_freq=True)
    with mock.patch.object(collision, "HashZchManagedCollisionModule", counting):
        return collision.build(rows=48, buckets=12)


ROW_IDS = [f"user-{row * 7 % 101}" for row in range(101)]


def job_1_1(seed, sharding=None):
    tables = [
        Table("rows", sharding or "row_wise", 101, 16),
        Table("columns", sharding or "column_wise", 101, 16),
    ]
    return Job(tables, "rowwise_adagrad", head=True, dense_kind="adam", seed=seed)


class Counting(nn.Linear):
    def __init__(self, seen=(4, 2)):
        super().__init__(256, 1024, bias=False)  # large enough for a delta to patch
        nn.init.zeros_(self.weight)
        self.seen = torch.tensor(seen)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def shared_state():
    """Every tag, and arrays both small enough for the manifest and large enough for an entry."""
    return OrderedDict(
        large=torch.arange(3000.0).bfloat16(),
        small=torch.tensor([1, -2]),
        array=np.arange(6, dtype="int16").reshape(2, 3),
        blob=b"\0\xff",
        number=np.float32(0.1),
        other={(1, 2): float("inf"), "seed": 2**64},
    )


def own_state(rank):
    return {"position": 10 + rank, "order": np.arange(5) + rank}


def job_objects(job, shared, own):
    scheduler = torch.optim.lr_scheduler.StepLR(job.optimizer, 2, 0.5)
    return {"scheduler": scheduler, "state": {"ema": Holder(shared)}, "rank_state": {"loader": Holder(own)}}


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def item_ids(count):
    return [f"item-{row * 7 % 1009}" for row in range(count)]


def scorer(rows, seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"item": nn.Embedding(rows, 4)})
    model.bias = nn.Parameter(torch.rand(rows))
    return model, torch.optim.Adagrad(model.parameters())


def normalised(rank, steps):
    """Its buffers differ between ranks, and its optimizer has state that belongs to no one parameter."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def loss():
        optimizer.zero_grad()
        (value := (model[0].weight - 1).square().square().sum()).backward()
        return value

    for _ in range(steps):
        optimizer.step(loss)
        model[1].running_mean += 1 + rank
    return model, optimizer


def nested_dict(rank):
    return {"step": 7, "loader": {"position": 10 + rank, "order": torch.arange(3)}, "names": ["a", "b"]}
