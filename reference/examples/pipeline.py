"""Resume a job that trains through TorchRec's pipeline, with no batch skipped or repeated.

torchrun --nproc-per-node=2 pipeline.py run
"""

import argparse
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from embzarr.torchrec import CheckpointManager, PipelineLoader

ROWS, CPU = 200, torch.device("cpu")


def as_batch(examples: list[tuple[torch.Tensor, ...]]) -> Batch:
    dense, ids, clicks = map(torch.stack, zip(*examples, strict=True))
    return Batch(dense, torchrec.KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids)), clicks)


def build() -> tuple[Any, Any, Any]:
    """A sharded model, its optimizer, and a loader of made-up clicks."""
    torch.manual_seed(0)
    dense, ids = torch.randn(640, 4), torch.randint(ROWS, (640,))
    data = TensorDataset(dense, ids, (dense[:, 0] + ids % 2 > 0.5).long())
    loader = StatefulDataLoader(data, 32, sampler=DistributedSampler(data), collate_fn=as_batch)
    config = torchrec.EmbeddingBagConfig(ROWS, 16, "user", feature_names=["user"])
    tables = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
    model = DistributedModelParallel(DLRMTrain(DLRM(tables, 4, [16], [16, 1])), device=CPU)
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    return model, KeyedOptimizerWrapper(parameters, lambda each: torch.optim.Adam(each, lr=0.01)), loader


def train(folder: str, steps: int) -> list[float]:
    model, optimizer, loader = build()
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    loader = PipelineLoader(loader, pipeline)
    losses = []
    with CheckpointManager(folder, model, optimizer, rank_state={"loader": loader}, every=3) as manager:
        step = manager.restore().step or 0
        while step < steps:
            batches = iter(loader)  # one epoch, or the rest of one
            with suppress(StopIteration):
                while step < steps:
                    loss, *_ = pipeline.progress(batches)
                    losses.append(loss.item())
                    step += 1
                    manager.save(step)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    losses = train(options.folder, options.steps)
    if dist.get_rank() == 0:
        print(f"Trained {len(losses)} steps")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
