"""A TorchRec job that saves without pause, and whose values say which save they belong to."""

import faulthandler
import itertools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan

import embzarr
from embzarr.stages import Stage, watching
from embzarr.torchrec import CheckpointManager

ROWS, DIM = {"user": 20_011, "item": 1_009}, 16
MOST_RANKS, KEEP_LAST = 3, 2
PHASES = ["between saves", "inside a save", "inside a prune"]
PHASE_FROM = {
    Stage.SAVE_STARTED: "inside a save",
    Stage.COMMITTED: "between saves",
    Stage.PRUNING: "inside a prune",
    Stage.PRUNED: "between saves",
}

context = multiprocessing.get_context("fork")


class Board:
    """What the ranks tell the parent, in shared memory that no kill can leave locked.

    Steps come again after a rollback, so each save also has a tick, which only ever rises.
    """

    def __init__(self) -> None:
        self.begun = context.RawValue("q")
        self.acknowledged = context.RawArray("q", MOST_RANKS)
        self.preempted = context.RawArray("q", MOST_RANKS)
        self.recovered = context.RawArray("b", MOST_RANKS)
        self.phase = context.RawValue("b")


class Launch(NamedTuple):
    folder: str
    meeting: Path
    world: int
    background: bool
    first_tick: int
    restore: dict[str, Any]
    expected_tick: int
    """That of the checkpoint that the restore must take, or 0 if there is none."""
    incremental: bool = False


def require(holds: object, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def values_at(tick: int, table: str, is_state: bool) -> Any:
    """Each tick changes one row in 20. Integers below 2**24 are exact."""
    last_change = tick - (tick - np.arange(ROWS[table], dtype=np.float32)) % 20
    values = np.arange(ROWS[table] * DIM, dtype=np.float32).reshape(-1, DIM) + last_change[:, None]
    return -values if is_state else values


def build(world: int) -> Any:
    tables = [
        torchrec.EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    model = torch.nn.ModuleDict({"ebc": torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))})
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.1})
    per_table = {"user": sharding_plan.row_wise(), "item": sharding_plan.table_wise(rank=world - 1)}
    plan = sharding_plan.construct_module_sharding_plan(model["ebc"], per_table, device_type="cpu")
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan({"ebc": plan}))


def shards(model: Any, tick: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each of this rank's live weights and Adagrad sums, with its values at `tick`."""
    weights, states = model.state_dict(), model.fused_optimizer.state_dict()["state"]
    for table in ROWS:
        key = f"ebc.embedding_bags.{table}.weight"
        sums = [value for name, value in states.get(key, {}).items() if name.endswith("momentum1")]
        for tensor in [weights[key], *sums]:
            values = torch.from_numpy(values_at(tick, table, tensor is not weights[key]))
            for shard in tensor.local_shards():
                top = shard.metadata.shard_offsets[0]
                yield shard.tensor.detach(), values[top : top + len(shard.tensor)]


def announce(board: Board, stage: Stage) -> None:
    if stage in PHASE_FROM:
        board.phase.value = PHASES.index(PHASE_FROM[stage])


def run_rank(rank: int, launch: Launch, board: Board) -> None:
    faulthandler.register(signal.SIGUSR1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(launch.world), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", f"file://{launch.meeting}", rank=rank, world_size=launch.world)
    with watching(partial(announce, board)) if rank == 0 else nullcontext():
        try:
            keep_saving(rank, launch, board)
        except embzarr.CheckpointError as error:
            if "lost contact" not in str(error):
                raise


def keep_saving(rank: int, launch: Launch, board: Board) -> None:
    model = build(launch.world)
    manager = CheckpointManager(
        launch.folder,
        model,
        keep_last=KEEP_LAST,
        background=launch.background,
        incremental=launch.incremental,
        signals=[signal.SIGTERM],
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(is damaged, so the one before it|so it is passed over)")
        report = manager.restore(**launch.restore)
    restored = report.metadata.get("tick", 0)
    require(restored == launch.expected_tick, f"tick {restored} was restored, and not {launch.expected_tick}")
    exact = all(torch.equal(live, values) for live, values in shards(model, restored))
    require(exact or not restored, f"tick {restored} was restored with other values")
    for step, tick in zip(itertools.count((report.step or 0) + 1), itertools.count(launch.first_tick)):
        for live, values in shards(model, tick):
            live.copy_(values)
        board.begun.value = max(board.begun.value, tick + 1)
        manager.save(step, {"tick": tick})
        if is_first := tick == launch.first_tick:
            manager.wait()
            if rank == 0 and "://" not in launch.folder:
                require_nothing_left(launch.folder, launch.incremental)
        # A background save is acknowledged by `wait`, or by the next save.
        board.acknowledged[rank] = tick - (launch.background and not is_first and not manager.preempted)
        board.recovered[rank] = True
        if manager.preempted:
            board.preempted[rank] = tick
            return


def require_nothing_left(folder: str, incremental: bool) -> None:
    names = sorted(os.listdir(folder))
    is_tidy = all(embzarr.verify(f"{folder}/{name}", quick=True).ok for name in names)
    require(
        is_tidy and len(names) <= KEEP_LAST + 2 * incremental,
        f"after a restart's first save there is {names}",
    )
