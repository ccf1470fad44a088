"""Write the fixtures beside this file. Run it once under torch 2.0 and once under torch 2.1."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, ShardMetadata, init_from_local_shards

USER = "sparse.embedding_bags.user.weight"


def by_rows(whole, rank):
    mine = whole[3 * rank : 3 * rank + 3].clone()
    offsets = [3 * rank] + [0] * (whole.dim() - 1)
    place = ShardMetadata(offsets, list(mine.shape), f"rank:{rank}/cpu")
    return init_from_local_shards([Shard(mine, place)], *whole.shape)


def write(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    state = {
        "model": {USER: by_rows(torch.arange(20.0).reshape(5, 4), rank), "head.bias": torch.ones(2).half()},
        "optim": {
            "state": {USER: {"user.momentum1": by_rows(torch.arange(5.0), rank)}},
            "param_groups": [{"params": [USER], "lr": 0.25}],
        },
        "run": {"epoch": 3},
    }
    folder = Path(__file__).parent / torch.__version__[:3]
    (folder / "ranks").mkdir(parents=True, exist_ok=True)
    dcp.save_state_dict(state, dcp.FileSystemWriter(folder / "dcp"))
    torch.save(state, folder / "ranks" / f"rank{rank}.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(write, (f"{temporary}/store",), nprocs=2)
