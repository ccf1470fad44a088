"""Kill a job that keeps saving and pruning, at random moments, and check what each kill leaves."""

import argparse
import faulthandler
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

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
MOST_RANKS = 3
PATIENCE = 60.0
"""Seconds. Far below the save's own timeout, so a rank that ends within it has noticed the kill."""
PHASES = ["between saves", "inside a save", "inside a prune"]
PHASE_FROM = {
    Stage.SAVE_STARTED: "inside a save",
    Stage.COMMITTED: "between saves",
    Stage.PRUNING: "inside a prune",
    Stage.PRUNED: "between saves",
}

_context = multiprocessing.get_context("fork")


class Board:
    """What the ranks tell the parent, in shared memory that no kill can leave locked."""

    def __init__(self) -> None:
        self.acknowledged = _context.RawArray("q", MOST_RANKS)
        self.recovered = _context.RawArray("b", MOST_RANKS)
        self.phase = _context.RawValue("b")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def values_at(step: int, table: str, is_state: bool) -> Any:
    """Every element changes with the step, as integers below 2**24 are exact."""
    values = np.arange(ROWS[table] * DIM, dtype=np.float32).reshape(-1, DIM) + step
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


def shards(model: Any, step: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each of this rank's live weights and Adagrad sums, with its values at `step`."""
    weights, states = model.state_dict(), model.fused_optimizer.state_dict()["state"]
    for table in ROWS:
        key = f"ebc.embedding_bags.{table}.weight"
        sums = [value for name, value in states.get(key, {}).items() if name.endswith("momentum1")]
        for tensor in [weights[key], *sums]:
            values = torch.from_numpy(values_at(step, table, tensor is not weights[key]))
            for shard in tensor.local_shards():
                top = shard.metadata.shard_offsets[0]
                yield shard.tensor.detach(), values[top : top + len(shard.tensor)]


def announce(board: Board, stage: Stage) -> None:
    if stage in PHASE_FROM:
        board.phase.value = PHASES.index(PHASE_FROM[stage])


def run_rank(rank: int, world: int, meeting: Path, folder: Path, background: bool, board: Board) -> None:
    faulthandler.register(signal.SIGUSR1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(world), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=world)
    with watching(partial(announce, board)) if rank == 0 else nullcontext():
        keep_saving(rank, world, folder, background, board)


def keep_saving(rank: int, world: int, folder: Path, background: bool, board: Board) -> None:
    model = build(world)
    manager = CheckpointManager(folder, model, keep_last=1, background=background)
    restored = manager.restore().step or 0
    require(restored >= max(board.acknowledged), f"step {restored} is older than one that was acknowledged")
    exact = all(torch.equal(live, values) for live, values in shards(model, restored))
    require(exact or not restored, f"step {restored} was restored with other values")
    for step in itertools.count(restored + 1):
        for live, values in shards(model, step):
            live.copy_(values)
        try:
            manager.save(step)
            if step == restored + 1:
                manager.wait()
        except embzarr.CheckpointError as error:
            if "lost contact" in str(error):
                return
            raise
        # A background save is acknowledged by `wait`, or by the next save.
        board.acknowledged[rank] = step - (background and step > restored + 1)
        board.recovered[rank] = True


def check_folder(folder: Path, acknowledged: int) -> int:
    """Returns how many checkpoints were checked."""
    steps = []
    for root in folder.glob("step-*/zarr.json"):
        require(embzarr.verify(root.parent).ok, f"{root.parent} does not verify")
        checkpoint = embzarr.open(root.parent)
        steps.append(step := checkpoint.step or 0)
        for name in ROWS:
            table = checkpoint.tables[name]
            assert table.optimizer
            for is_state, array in ((False, table.weight), (True, table.optimizer.state["sum"])):
                exact = np.array_equal(array[:], values_at(step, name, is_state))
                require(exact, f"{root.parent} holds other values than those of its step")
    require(max(steps, default=0) >= acknowledged, f"the acknowledged step {acknowledged} is lost")
    return len(steps)


def run_and_kill(work: Path, number: int, board: Board, chance: random.Random) -> list[str]:
    """Start the job, see it restore and save, and kill it. Returns what kind of kill this was."""
    world, background = chance.randint(2, MOST_RANKS), chance.random() < 0.5
    victims = chance.choice([[chance.randrange(world)], list(range(world))])
    board.recovered[:] = [False] * MOST_RANKS
    arguments = world, work / f"meeting-{number}", work / "run", background, board
    ranks = [_context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(world)]
    for process in ranks:
        process.start()
    try:
        deadline = time.monotonic() + PATIENCE
        while not all(board.recovered[:world]):
            alive = all(process.is_alive() for process in ranks)
            require(alive and time.monotonic() < deadline, "the job did not restore and save")
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.2))
        require(all(process.is_alive() for process in ranks), "a rank ended before the kill")
        phase = PHASES[board.phase.value]
        for rank in victims:
            ranks[rank].kill()
        for rank, process in enumerate(ranks):
            process.join(PATIENCE)
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)  # it prints where it hangs
                process.join(1)
            require(rank in victims or process.exitcode == 0, f"rank {rank} hung or crashed after the kill")
    finally:
        for process in ranks:
            process.kill()
            process.join()
    who = "of one rank" if len(victims) == 1 else "of all ranks"
    return [phase, who, "with background saves" if background else "with blocking saves"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="on the file system to test (default: a temporary one)")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", embzarr.CheckpointWarning)
    logging.disable(logging.ERROR)  # every surviving rank would log its failed save
    chance, board, start = random.Random(options.seed), Board(), time.monotonic()
    kinds: Counter[str] = Counter()
    checked = 0
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        work = Path(name)
        try:
            for number in range(options.kills):
                kinds.update(run_and_kill(work, number, board, chance))
                checked += check_folder(work / "run", max(board.acknowledged))
            remnants = sum(not (path / "zarr.json").exists() for path in work.glob("run/step-*"))
            run_and_kill(work, options.kills, board, chance)  # only to see the last kill recovered from
        except RuntimeError as problem:
            sys.exit(f"FAILED after {kinds.total() // 3} kills: {problem}")
    print(f"{options.kills} kills in {time.monotonic() - start:.0f} s, with seed {options.seed}")
    for kind, count in sorted(kinds.items()):
        print(f"{count:6} {kind}")
    print(f"{checked:6} committed checkpoints found after them, all whole and exact")
    print(f"{remnants:6} partly deleted old checkpoints left behind")


if __name__ == "__main__":
    main()
