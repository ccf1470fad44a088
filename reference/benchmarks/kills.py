"""Kill, preempt, damage and roll back a job that keeps saving, and check that it loses and leaves nothing."""

import argparse
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

import embzarr
from benchmarks import servers
from benchmarks.killed_job import (
    DIM,
    KEEP_LAST,
    MOST_RANKS,
    PHASES,
    ROWS,
    Board,
    Launch,
    context,
    require,
    run_rank,
    values_at,
)
from embzarr.run.folder import Folder
from embzarr.run.listing import list_run
from embzarr.storage import open_store
from embzarr.torch import CheckpointManager

T = TypeVar("T")

PATIENCE = 240.0
"""Seconds. Far below the save's own timeout, so a rank that ends within it has noticed the kill."""
CHECKPOINT_BYTES = sum(ROWS.values()) * DIM * 4 * 2


class Saved(NamedTuple):
    name: str
    step: int
    tick: int
    base: str | None


def in_child(function: Callable[..., T], *arguments: Any) -> T:
    """The parent never talks to the store, whose client would not survive its forks."""
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def check_folder(folder: str, acknowledged: int) -> list[Saved]:
    """Returns the checkpoints that are not abandoned, the oldest first."""
    found = []
    for row in list_run(Folder(folder), quick=False).checkpoints:
        require(
            row.state in ("whole", "abandoned", "unfinished"), f"{row.name} is {row.state}: {row.problem}"
        )
        if row.state == "unfinished":
            continue
        checkpoint = embzarr.open(f"{folder}/{row.name}")
        tick = checkpoint.metadata["tick"]
        for name in ROWS:
            table = checkpoint.tables[name]
            assert table.optimizer
            for is_state, array in ((False, table.weight), (True, table.optimizer.state["sum"])):
                exact = np.array_equal(array[:], values_at(tick, name, is_state))
                require(exact, f"{row.name} holds other values than those that were saved")
        if row.state == "whole":
            found.append(Saved(row.name, checkpoint.step or 0, tick, row.base))
    require(found and found[-1].tick >= acknowledged, f"the acknowledged tick {acknowledged} is lost")
    return found


def damage(folder: str, name: str, flip: bool) -> None:
    store = open_store(folder).child(name)
    path = max((path for path in store.files() if "/c." in path), key=lambda path: "user" in path)
    if "://" in folder:
        client = servers.client_for(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        client.delete_object(Bucket=servers.BUCKET, Key=f"run/{name}/{path}")
    elif flip:
        data = bytearray((file := Path(store.location, path)).read_bytes())
        data[0] ^= 1
        file.write_bytes(data)
    else:
        os.remove(f"{store.location}/{path}")


def check_last_save(folder: str) -> None:
    """On a store, failed saves go only after `timeout`, so this save has a short one."""
    time.sleep(3)
    run = embzarr.Run(folder)
    with CheckpointManager(folder, torch.nn.Module(), keep_last=KEEP_LAST, timeout=1) as manager:
        manager.take_over()
        for step in range(2**40, 2**40 + 20):
            manager.save(step)
            manager.wait()
            # This model has no tables, so the last checkpoints that have them are pinned in turn.
            for pinned in (each for each in run.checkpoints if each.pinned):
                run.unpin(pinned.name)
    left = {path.partition("/")[0] for path in open_store(folder).files()}
    require(len(left) == KEEP_LAST, f"{sorted(left)} are left")


class Night:
    def __init__(self, work: Path, folder: str, options: argparse.Namespace) -> None:
        self.work, self.folder, self.chance = work, folder, random.Random(options.seed)
        self.board, self.incremental = Board(), options.incremental
        self.saved: list[Saved] = []
        self.server: servers.S3Server | None = None
        self.counts: Counter[str] = Counter()

    def run_once(self, number: int) -> None:
        """Start the job, see it restore and save, stop it, and check what that leaves."""
        chance, board = self.chance, self.board
        world, background = chance.randint(2, MOST_RANKS), chance.random() < 0.5
        restore, expected = self._upset()
        meeting, tick = self.work / f"meeting-{number}", board.begun.value + 1
        launch = Launch(self.folder, meeting, world, background, tick, restore, expected, self.incremental)
        board.recovered[:] = board.preempted[:] = [0] * MOST_RANKS
        ranks = [context.Process(target=run_rank, args=(rank, launch, board)) for rank in range(world)]
        for process in ranks:
            process.start()
        try:
            self._wait(ranks, lambda: all(board.recovered[:world]), "the job did not restore and save")
            time.sleep(chance.uniform(0, 0.2))
            if self.server and number % 10 == 5:
                self._restart_server(self.server, ranks)
            require(all(process.is_alive() for process in ranks), "a rank ended before the kill")
            self.counts.update([PHASES[board.phase.value], self._stop(ranks)])
            self.counts["with background saves" if background else "with blocking saves"] += 1
        finally:
            for process in ranks:
                process.kill()
                process.join()
        self.saved = in_child(check_folder, self.folder, max(board.acknowledged))

    def _upset(self) -> tuple[dict[str, Any], int]:
        """The options of the next restore, and the tick that it must find."""
        kind = self.chance.choice(["a rollback", "a flipped bit", "a lost file", *[None] * 5])
        if not self.saved or len(self.saved) < 2 or not kind:
            return {"required": bool(self.saved)}, self.saved[-1].tick if self.saved else 0
        self.counts[
            f"restarts after {kind if kind == 'a rollback' or not self.server else 'a lost file'}"
        ] += 1
        if kind == "a rollback":
            return {"step": self.saved[-2].step}, self.saved[-2].tick
        # The latest, or the base that it needs.
        victim = self.chance.choice([self.saved[-1].name, self.saved[-1].base or self.saved[-1].name])
        unharmed = [each for each in self.saved if victim not in (each.name, each.base)]
        if not unharmed:  # the run has had only one base so far
            victim, unharmed = self.saved[-1].name, self.saved[:-1]
        self.counts["restarts at which the damage was to a base"] += victim != self.saved[-1].name
        in_child(damage, self.folder, victim, kind == "a flipped bit")
        return {"fallback": True}, unharmed[-1].tick

    def _restart_server(self, server: servers.S3Server, ranks: list[Any]) -> None:
        server.stop()
        time.sleep(self.chance.uniform(0, 5))
        server.start()
        before = max(self.board.acknowledged)
        self._wait(
            ranks, lambda: max(self.board.acknowledged) > before + 2, "the job did not outlive the outage"
        )
        self.counts["restarts of the server under a running job"] += 1

    def _stop(self, ranks: list[Any]) -> str:
        one = [self.chance.randrange(len(ranks))]
        kinds = {
            "SIGKILL to one rank": one,
            "SIGKILL to all ranks": range(len(ranks)),
            "SIGTERM to one rank": [],
        }
        kind, victims = self.chance.choice(list(kinds.items()))
        for rank in victims:
            ranks[rank].kill()
        if not victims:
            ranks[one[0]].terminate()
        for rank, process in enumerate(ranks):
            process.join(PATIENCE)
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)  # it prints where it hangs
                process.join(1)
            require(rank in victims or process.exitcode == 0, f"rank {rank} hung or crashed after {kind}")
        ticks = set(self.board.preempted[: len(ranks)])
        require(victims or (len(ticks) == 1 and 0 not in ticks), f"the ranks were preempted at {ticks}")
        return kind

    def _wait(self, ranks: list[Any], is_done: Callable[[], bool], problem: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            require(all(process.is_alive() for process in ranks) and time.monotonic() < deadline, problem)
            time.sleep(0.005)


@contextmanager
def tight_disk(folder: Path, checkpoints: int) -> Iterator[None]:
    """With room for this many and a third."""
    size = int(CHECKPOINT_BYTES * (checkpoints + 1 / 3))
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--incremental", action="store_true", help="save deltas")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--folder", type=Path, help="on the file system to test (default: a temporary one)")
    place.add_argument(
        "--tight", action="store_true", help="on a tmpfs that has no checkpoint's room to spare"
    )
    place.add_argument("--seaweedfs", action="store_true", help="on a server that is killed now and then")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", embzarr.CheckpointWarning)
    logging.disable(logging.ERROR)  # every surviving rank would log its failed save
    start = time.monotonic()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        (work / "run").mkdir()
        night = Night(work, f"s3://{servers.BUCKET}/run" if options.seaweedfs else f"{work}/run", options)
        if options.tight:
            room = KEEP_LAST + (3 if options.incremental else 1)  # and the next; or also a base and its spare
            stack.enter_context(tight_disk(work / "run", room))
        if options.seaweedfs:
            night.server = stack.enter_context(servers.seaweedfs(work / "run"))
            os.environ.update(servers.environment_for(night.server.port))
        number = 0
        try:
            for number in range(options.kills):
                night.run_once(number)
            in_child(check_last_save, night.folder)
        except RuntimeError as problem:
            sys.exit(f"FAILED after {number} kills: {problem}")
    print(f"{options.kills} kills in {time.monotonic() - start:.0f} s, with seed {options.seed}")
    for kind, count in sorted((+night.counts).items()):
        print(f"{count:6} {kind}")
    print("Every checkpoint was whole and exact, none was lost, and nothing was left behind.")


if __name__ == "__main__":
    main()
