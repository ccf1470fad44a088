"""Sharded TorchRec models whose every value can be checked quickly."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

DIM = 128
_COLUMNS = np.random.default_rng(0).integers(2**24, size=DIM, dtype=np.int32)


class Model:
    """Float32 tables of one size with fused row-wise Adagrad."""

    def __init__(self, tables: int, rows: int, sharding: str) -> None:
        names = [f"t{i}" for i in range(tables)]
        configs = [
            torchrec.EmbeddingBagConfig(rows, DIM, n, feature_names=[n], init_fn=torch.nn.init.zeros_)
            for n in names
        ]
        ebc = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, ebc.parameters(), {"lr": 0.1})
        ranks = list(range(dist.get_world_size()))
        how = sharding_plan.row_wise() if sharding == "row_wise" else sharding_plan.column_wise(ranks)
        plan = sharding_plan.construct_module_sharding_plan(ebc, dict.fromkeys(names, how), device_type="cpu")
        self.dmp = DistributedModelParallel(
            torch.nn.ModuleDict({"ebc": ebc}), device=torch.device("cpu"), plan=ShardingPlan({"ebc": plan})
        )
        self._weights = list(_shards(self.dmp.state_dict().values()))
        states = self.dmp.fused_optimizer.state_dict()["state"].values()
        self._states = list(_shards(value for state in states for value in state.values()))
        self.tensors = [tensor for _, _, tensor in self._weights + self._states]

    def state_dict(self, weights_only: bool = False) -> dict[str, Any]:
        optimizer = {} if weights_only else {"optim": self.dmp.fused_optimizer.state_dict()}
        return {"model": self.dmp.state_dict()} | optimizer

    def fill(self) -> None:
        for rows, columns, values in self._patterns(self._weights + self._states):
            np.add(rows[:, None], columns, out=values)

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()

    def spoil(self) -> None:
        """Quickly make every part of every shard wrong."""
        for tensor in self.tensors:
            tensor[::1024] = 0

    def check(self, what: str, weights_only: bool = False) -> None:
        for rows, columns, values in self._patterns(self._weights + ([] if weights_only else self._states)):
            sums = rows * np.int32(len(columns)) + columns.sum(dtype=np.int32)
            if (values.sum(axis=1, dtype=np.int32) != sums).any() or (values[0] != rows[0] + columns).any():
                raise AssertionError(f"{what} gave wrong values")

    @staticmethod
    def _patterns(shards: list[tuple[int, list[int], torch.Tensor]]) -> Iterator[tuple[Any, Any, Any]]:
        """The bits of each value are the sum of a number for its table and row and one for its column.

        Like real weights, the values are small normal floats that hardly compress.
        """
        for table, offsets, tensor in shards:
            values = tensor.view(torch.int32).numpy().reshape(len(tensor), -1)
            rows = (offsets[0] + np.arange(len(values)) + table * 7919) * 2654435761 % 2**24 + 0x3C000000
            left = offsets[1] if len(offsets) > 1 else 0
            yield rows.astype(np.int32), _COLUMNS[left : left + values.shape[1]], values


def _shards(values: Any) -> Iterator[tuple[int, list[int], torch.Tensor]]:
    for table, value in enumerate(values):
        for shard in value.local_shards():
            yield table, shard.metadata.shard_offsets, shard.tensor.detach()
