"""torchrun --nproc-per-node=2 first_run.py row_wise 100"""

import sys

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan

from embzarr.torchrec import CheckpointManager


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = torchrec.EmbeddingBagConfig(10_000, 16, "user", feature_names=["user"])
        self.tables = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
        self.head = torch.nn.Linear(16, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        batch = torchrec.KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids))
        scores: torch.Tensor = self.head(self.tables(batch).values())
        return scores[:, 0]


sharding, last_step = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")

# The table trains with fused Adagrad, and the dense layer with Adam.
net = Net()
_apply_optimizer_in_backward(torch.optim.Adagrad, net.tables.parameters(), {"lr": 0.1})
how = sharding_plan.row_wise() if sharding == "row_wise" else sharding_plan.column_wise(ranks=[0, 1])
plan = sharding_plan.construct_module_sharding_plan(net.tables, {"user": how}, device_type="cpu")
model = DistributedModelParallel(net, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}))
optimizer = torch.optim.Adam(net.head.parameters(), lr=0.01)

with CheckpointManager("job", model, optimizer, every=50) as manager:
    report = manager.restore()
    if dist.get_rank() == 0:
        print(report)
    for step in range(report.step or 0, last_step):
        ids = torch.randint(10_000, (64,))
        optimizer.zero_grad()
        (model(ids) - ids % 2).square().mean().backward()
        optimizer.step()
        manager.save(step + 1)
dist.destroy_process_group()
