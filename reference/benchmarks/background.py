"""What a background save costs a training job on two ranks."""

import os
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import embzarr.torchrec
from benchmarks.engines import Dcp, Embzarr
from benchmarks.measuring import GIB, Figures, Samples, Settings, empty_folder
from benchmarks.models import Model
from benchmarks.ranks import launch, on_rank_0, together
from benchmarks.training import TABLES, rows_for

_BATCH, _IDLE_STEPS = 2048, 30


def cost_to_training(settings: Settings) -> Figures:
    # DCP's writer processes meet at this store. One of their own making would listen on every address.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    figures: Figures = launch(2, _job, settings, store.port)
    return figures


class _Training:
    def __init__(self, model: Model, rows: int) -> None:
        ids = torch.randint(rows, (TABLES * _BATCH,))
        features = [f"t{i}" for i in range(TABLES)]
        self._batch = torchrec.KeyedJaggedTensor(features, ids, lengths=torch.ones_like(ids))
        self._tables = model.dmp.module["ebc"]
        self._head = torch.nn.Linear(TABLES * 128, 64)

    def step(self, is_saved: bool = True) -> bool:
        """Returns whether every rank's save has ended."""
        (self._head(self._tables(self._batch).values()) - 1).square().mean().backward()
        flag = torch.tensor([int(is_saved)])
        dist.all_reduce(flag, dist.ReduceOp.MIN)
        return bool(flag)

    def seconds_per_step(self) -> float:
        return together(lambda: [self.step() for _ in range(_IDLE_STEPS)]).seconds / _IDLE_STEPS


def _starts(model: Model, path: Path, gib: float) -> dict[str, Callable[[], Any]]:
    group = dist.new_group(backend="gloo")

    def with_dcp(mode: AsyncCheckpointerType) -> Any:
        # DCP's default stager fails on a ShardedTensor, and its caching one needs a GPU; this is its third.
        writer = Dcp(1).writer(path)
        return dcp.async_save(
            model.state_dict(), storage_writer=writer, process_group=group, async_checkpointer_type=mode
        )

    ours = partial(embzarr.torchrec.async_save, path, model.dmp)
    return {
        "embzarr": ours,
        "embzarr, half the memory": partial(ours, max_memory=int(gib * GIB) // 4),
        "DCP thread": partial(with_dcp, AsyncCheckpointerType.THREAD),
        "DCP process": partial(with_dcp, AsyncCheckpointerType.PROCESS),
    }


def _job(settings: Settings, port: int) -> Figures:
    os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    rows, samples, path = rows_for(settings.gib), Samples(), settings.folder / "c"
    model = Model(TABLES, rows, "row_wise")
    training, starts = _Training(model, rows), _starts(model, path, settings.gib)
    # A smaller allowance frees the memory that a whole copy would reuse, so the two do not take turns.
    for names in (["embzarr", "DCP thread", "DCP process"], ["embzarr, half the memory"]):
        for name in samples.rounds(settings.rounds, names):
            on_rank_0(empty_folder, path)
            model.clear()
            before = training.seconds_per_step()
            model.fill()
            dist.barrier()
            start, steps = time.perf_counter(), 1
            pending = starts[name]()
            dist.barrier()
            samples.add("pause of a background save, s", name, time.perf_counter() - start)
            model.spoil()  # the checkpoint must hold the values from before this
            while not training.step(pending.done()):
                steps += 1
            elapsed = time.perf_counter() - start
            pending.result()
            usual = (before + training.seconds_per_step()) / 2
            samples.add("training time lost to a background save, s", name, elapsed - steps * usual)
            samples.add("time until a background save commits, s", name, elapsed)
            (Dcp(1) if "DCP" in name else Embzarr()).load(path, model)
            model.check(name)
    return samples.medians()
