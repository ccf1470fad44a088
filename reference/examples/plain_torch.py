"""A plain PyTorch model, with no TorchRec: train on 2 ranks with FSDP2, and resume on 3 with DDP."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from launch import torchrun
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import embzarr
from embzarr.torch import load, save

USERS, ITEMS, BATCH = 1000, 300, 600
STEPS, SAVE_AT = 40, 20


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(USERS, 16), nn.Embedding(ITEMS, 16)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = (self.user(users) * self.item(items)).sum(dim=1)
        return scores


def job(path: str, wrapper: str) -> None:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(world)
    model: nn.Module = Recommender()
    if wrapper == "fsdp2":
        sharded = fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
        sharded.set_force_sum_reduction_for_comms(True)  # else torch 2.8's gloo does not average
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    first_step = load(path, model, optimizer).step if os.path.exists(path) else None
    for step in range(first_step or 0, STEPS):
        if step == SAVE_AT and first_step is None:
            save(path, model, optimizer, step=step)
        ids = torch.randint(USERS * ITEMS, (BATCH,), generator=torch.Generator().manual_seed(step))
        users, items = ids[rank::world] // ITEMS, ids[rank::world] % ITEMS
        loss = nn.functional.mse_loss(model(users, items), (users % 5 == items % 5).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.all_reduce(total := loss.detach())
    if rank == 0:
        print(f"loss={total.item() / world} ")
    dist.destroy_process_group()


def last_loss(ranks: int, path: str, wrapper: str) -> float:
    printed = torchrun(ranks, "plain_torch.py", path, wrapper)  # some versions of gloo print too
    return float(printed.partition("loss=")[2].split()[0])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/step-{SAVE_AT}"
        unbroken = last_loss(2, path, "fsdp2")
        resumed = last_loss(3, path, "ddp")
        print(embzarr.open(path).tables["user"])
    print(f"Loss at step {STEPS}: {unbroken:.6f} on 2 ranks, and {resumed:.6f} resumed on 3.")
    if not abs(unbroken - resumed) <= 1e-4 * unbroken:
        sys.exit("The resumed run did not follow the unbroken one.")


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        job(*sys.argv[1:])
    else:
        main()
