"""Train a DLRM that can be killed at any moment, and goes on when it is started again.

torchrun --nproc-per-node=2 whole_job.py run --sharding row_wise
"""

import argparse
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchmetrics
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from embzarr.torchrec import CheckpointManager

ROWS = {"user": 200, "item": 100}
EXAMPLES, BATCH = 1_000, 32


class Loader:
    """This rank's share of some made-up clicks, in a new order in each epoch."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.dense = torch.randn(EXAMPLES, 4, generator=generator)
        self.ids = torch.stack([torch.randint(n, (EXAMPLES,), generator=generator) for n in ROWS.values()])
        self.clicks = (self.dense[:, 0] + self.ids[1] % 2 > 0.5).float()
        self.epoch = 0
        self.unseen = torch.empty(0, dtype=torch.int64)

    def next_batch(self) -> tuple[torch.Tensor, Any, torch.Tensor]:
        if len(self.unseen) < BATCH:
            share = torch.arange(dist.get_rank(), EXAMPLES, dist.get_world_size())
            self.epoch, self.unseen = self.epoch + 1, share[torch.randperm(len(share))]
        batch, self.unseen = self.unseen[:BATCH], self.unseen[BATCH:]
        ids = self.ids[:, batch].flatten()
        sparse = torchrec.KeyedJaggedTensor(list(ROWS), ids, lengths=torch.ones_like(ids))
        return self.dense[batch], sparse, self.clicks[batch]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "unseen": self.unseen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.unseen = state["epoch"], state["unseen"]


def sharded_dlrm(sharding: str) -> Any:
    configs = [torchrec.EmbeddingBagConfig(n, 16, name, feature_names=[name]) for name, n in ROWS.items()]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.05, "eps": 1e-4})
    dlrm = DLRM(tables, dense_in_features=4, dense_arch_layer_sizes=[16], over_arch_layer_sizes=[32, 1])
    dlrm.over_arch = nn.Sequential(nn.Dropout(0.1), dlrm.over_arch)
    per_table = {
        name: sharding_plan.row_wise() if sharding == "row_wise" else sharding_plan.table_wise(rank=0)
        for name in ROWS
    }
    plan = sharding_plan.construct_module_sharding_plan(tables, per_table, device_type="cpu")
    plans = ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
    return DistributedModelParallel(dlrm, device=torch.device("cpu"), plan=plans)


def local_tensors(model: nn.Module) -> list[torch.Tensor]:
    tensors = []
    for value in model.state_dict().values():
        is_sharded = isinstance(value, ShardedTensor)
        tensors += [shard.tensor for shard in value.local_shards()] if is_sharded else [value]
    return tensors


class Job:
    def __init__(self, folder: str, sharding: str) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(dist.get_rank())
        self.model, self.ema = sharded_dlrm(sharding), sharded_dlrm(sharding)
        self.update_ema(weight=1.0)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.01))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, adam])
        self.warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, start_factor=0.1, total_iters=200)
        self.accuracy = torchmetrics.Accuracy("binary")
        self.accuracy.persistent(True)  # or else its state_dict() is empty
        self.loader = Loader()
        self.manager = CheckpointManager(
            folder,
            self.model,
            self.optimizer,
            scheduler=self.warm_up,
            state={"ema": self.ema, "accuracy": self.accuracy},
            rank_state={"loader": self.loader},
            rng=True,  # for the dropout and the shuffling
            every=10,
        )

    @torch.no_grad()
    def update_ema(self, weight: float) -> None:
        for average, value in zip(local_tensors(self.ema), local_tensors(self.model), strict=True):
            average.lerp_(value, weight)

    def train_step(self) -> None:
        dense, sparse, clicks = self.loader.next_batch()
        self.optimizer.zero_grad()
        logits = self.model(dense, sparse).squeeze(1)
        nn.functional.binary_cross_entropy_with_logits(logits, clicks).backward()
        self.optimizer.step()
        self.warm_up.step()
        self.update_ema(weight=0.05)
        self.accuracy.update(logits.detach().sigmoid(), clicks)

    def run(self, steps: int) -> None:
        with self.manager:
            report = self.manager.restore()
            if report.path and "loader" not in report.loaded:
                # The world size has changed, and with it each rank's share. Go on with a new epoch.
                self.loader.epoch = max(saved["epoch"] for saved in report.rank_state["loader"])
            for step in range(report.step or 0, steps):
                self.train_step()
                self.manager.save(step + 1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--sharding", choices=["row_wise", "table_wise"], default="row_wise")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    job = Job(options.folder, options.sharding)
    job.run(options.steps)
    accuracy = job.accuracy.compute()
    if dist.get_rank() == 0:
        print(f"Epoch {job.loader.epoch}, accuracy so far {accuracy:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
