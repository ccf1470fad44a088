"""A small TorchRec recommender that saves and resumes with embzarr. `demo.py` runs it under torchrun."""

import argparse
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter

from embzarr.torchrec import load, save

DIM = 32
BATCH = 1_200  # over all ranks


class Data(NamedTuple):
    users: torch.Tensor
    items: torch.Tensor
    scores: torch.Tensor

    @property
    def table_rows(self) -> tuple[int, int]:
        return int(self.users.max()) + 1, int(self.items.max()) + 1


def read_data(folder: Path) -> Data:
    with np.load(folder / "ratings.npz") as file:
        users, items, scores = (torch.from_numpy(file[name]) for name in Data._fields)
    return Data(users, items, scores - scores.mean())


def item_ids(folder: Path) -> Any:
    with np.load(folder / "ratings.npz") as file:
        return file["ids"]


class Recommender(nn.Module):
    def __init__(self, users: int, items: int, device: str = "meta") -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(rows, DIM, name, feature_names=[name])
            for name, rows in (("user", users), ("item", items))
        ]
        self.ebc = torchrec.EmbeddingBagCollection(tables, device=torch.device(device))
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([users, items])
        found = self.ebc(torchrec.KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids)))
        user, item = found["user"], found["item"]
        scores: torch.Tensor = self.head(torch.cat([user, item, user * item], dim=1))
        return scores.squeeze(1)


def build(users: int, items: int, shardings: list[str]) -> tuple[Any, torch.optim.Optimizer]:
    model = Recommender(users, items)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.ebc.parameters(), {"lr": 0.02, "eps": 1e-4})
    choices = {
        "row_wise": sharding_plan.row_wise(),
        "table_wise": sharding_plan.table_wise(rank=1),
        "column_wise": sharding_plan.column_wise(ranks=[dist.get_world_size() - 1, 0]),
    }
    per_table = {name: choices[sharding] for name, sharding in zip(("user", "item"), shardings, strict=True)}
    plan = sharding_plan.construct_module_sharding_plan(model.ebc, per_table, device_type="cpu")
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan({"ebc": plan}))
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    return sharded, torch.optim.Adam(dense.values(), lr=0.01)


def train_step(
    model: Any, optimizer: torch.optim.Optimizer, data: Data, step: int, size: int = BATCH
) -> float:
    """Returns the loss over all ranks. The batch depends on the step alone, and not on the world size."""
    rank, world = dist.get_rank(), dist.get_world_size()
    everyones = torch.randint(len(data.scores), (size,), generator=torch.Generator().manual_seed(step))
    batch = everyones[rank::world]
    loss = nn.functional.mse_loss(model(data.users[batch], data.items[batch]), data.scores[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    dist.all_reduce(total := loss.detach())
    return total.item() / world


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds ratings.npz; gets the checkpoint and the losses")
    parser.add_argument("--shardings", nargs=2, required=True, help="of the user and the item table")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-at", type=int)
    parser.add_argument("--resume", type=Path)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(os.getpid() if options.resume else rank)
    data = read_data(options.folder)
    model, optimizer = build(*data.table_rows, options.shardings)

    first_step = 0
    if options.resume:
        first_step = load(options.resume, model, optimizer).step or 0
    losses = {}
    for step in range(first_step, options.steps):
        if step == options.save_at:
            ids = {"item": item_ids(options.folder)}
            save(options.folder / f"step-{step}", model, optimizer, step=step, ids=ids)
        losses[step] = train_step(model, optimizer, data, step)
    if rank == 0:
        (options.folder / f"losses-{world}.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
