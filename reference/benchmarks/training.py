"""Save, load and reshard a TorchRec model on two ranks."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import embzarr.torchrec
from benchmarks.engines import Dcp, Embzarr, Engine, Raw, Safetensors, Torchsnapshot
from benchmarks.measuring import GIB, Figures, Samples, Settings, drop_from_cache, read_into_cache
from benchmarks.models import DIM, Model
from benchmarks.ranks import launch, on_rank_0, together

TABLES = 4
DCP_SETTINGS = (Dcp(1), Dcp(4))


def rows_for(gib: float) -> int:
    return int(gib * GIB) // (TABLES * DIM * 4)


def next_prime(number: int) -> int:
    while any(number % divisor == 0 for divisor in range(2, int(number**0.5) + 1)):
        number += 1
    return number


def saving_and_loading(settings: Settings) -> Figures:
    figures: Figures = launch(2, _two_ranks, settings)
    figures |= launch(3, _three_ranks, settings)
    return _best_dcp(figures)


def other_plans(settings: Settings) -> Figures:
    return _best_dcp(launch(2, _other_plans, settings))


def many_tables(settings: Settings) -> Figures:
    return _best_dcp(launch(2, _many_tables, settings))


def growth(settings: Settings) -> Figures:
    figures: Figures = launch(2, _growth, settings)
    return figures


def pause(settings: Settings) -> Figures:
    figures: Figures = launch(2, _pause, settings)
    return figures


def _best_dcp(figures: Figures) -> Figures:
    """DCP gets its best setting for each figure."""
    for engines in figures.values():
        if found := [engines.pop(engine.name) for engine in DCP_SETTINGS if engine.name in engines]:
            engines["DCP"] = min(found)
    return figures


def _empty(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    os.sync()


class _Trial:
    def __init__(self, settings: Settings) -> None:
        self.samples, self._settings = Samples(), settings

    def path(self, engine: Engine) -> Path:
        return self._settings.folder / engine.name

    def rounds(self, engines: Sequence[Engine]) -> Any:
        return self.samples.rounds(self._settings.rounds, engines)

    def save(self, work: str, engine: Engine, model: Model) -> None:
        on_rank_0(_empty, self.path(engine))
        self._add(work, engine, together(engine.save, self.path(engine), model))

    def load(self, work: str, engine: Engine, model: Model, weights_only: bool = False) -> None:
        model.clear()
        on_rank_0(drop_from_cache if "cold" in work else read_into_cache, self.path(engine))
        self._add(work, engine, together(engine.load, self.path(engine), model, weights_only))
        model.check(f"{engine.name}: {work}", weights_only)

    def discard(self, engine: Engine) -> None:
        on_rank_0(shutil.rmtree, self.path(engine))

    def _add(self, work: str, engine: Engine, cost: Any) -> None:
        self.samples.add(f"{work}, s", engine.name, cost.seconds)
        self.samples.add(f"{work}, extra MiB", engine.name, cost.extra_mib)


def _two_ranks(settings: Settings) -> Figures:
    trial, rows = _Trial(settings), rows_for(settings.gib)
    model, other = Model(TABLES, rows, "row_wise"), Model(TABLES, rows, "column_wise")
    model.fill()
    for engine in trial.rounds([Embzarr(), *DCP_SETTINGS, Torchsnapshot(), Safetensors(), Raw()]):
        trial.save("save, row-wise", engine, model)
        trial.load("load, warm", engine, model)
        if not isinstance(engine, Safetensors | Raw):
            trial.load("load into column-wise, warm", engine, other, weights_only=True)
        trial.load("load, cold", engine, model)
        on_rank_0(drop_from_cache, trial.path(engine))
    return trial.samples.medians()


def _three_ranks(settings: Settings) -> Figures:
    trial, model = _Trial(settings), Model(TABLES, rows_for(settings.gib), "row_wise")
    for engine in trial.rounds([Embzarr(), Dcp(1), Torchsnapshot()]):
        # torchsnapshot leaves the optimizer state of a rank that did not save unloaded, with no error.
        trial.load("load 2 ranks into 3, warm", engine, model, weights_only=isinstance(engine, Torchsnapshot))
    return trial.samples.medians()


def _other_plans(settings: Settings) -> Figures:
    trial, rows = _Trial(settings), rows_for(settings.gib)
    # Twice a prime, less one, gives row-wise blocks of prime height, which no grid can follow.
    awkward = next(
        p for p in map(next_prime, range(rows, 2 * rows, 97)) if next_prime(p // 2 + 1) == p // 2 + 1
    )
    for work, count, sharding in [
        ("save, column-wise", rows, "column_wise"),
        ("save, row-wise, prime rows", awkward, "row_wise"),
        ("save, column-wise, prime rows", awkward, "column_wise"),
    ]:
        model = Model(TABLES, count, sharding)
        model.fill()
        for engine in trial.rounds([Embzarr(), *DCP_SETTINGS, Raw()]):
            trial.save(work, engine, model)
            if isinstance(engine, Embzarr):
                model.clear()
                engine.load(trial.path(engine), model)
                model.check(work)
            trial.discard(engine)
        del model
    return trial.samples.medians()


def _many_tables(settings: Settings) -> Figures:
    trial = _Trial(settings)
    for tables in (100, 1000):
        model = Model(tables, 1000, "row_wise")
        model.fill()
        for engine in trial.rounds([Embzarr(), *DCP_SETTINGS]):
            trial.save(f"{tables:,} small tables, save", engine, model)
            trial.load(f"{tables:,} small tables, load", engine, model)
    return trial.samples.medians()


def _growth(settings: Settings) -> Figures:
    trial = _Trial(settings)
    for gib in (settings.gib * 0.3, settings.gib * 3):
        model = Model(TABLES, rows_for(gib), "row_wise")
        model.fill()
        for engine in trial.rounds([Embzarr()]):
            trial.save(f"{gib:.1f} GiB, save", engine, model)
            trial.load(f"{gib:.1f} GiB, load", engine, model)
        del model
    return trial.samples.medians()


def _pause(settings: Settings) -> Figures:
    model, samples, path = Model(TABLES, rows_for(settings.gib), "row_wise"), Samples(), settings.folder / "c"
    model.fill()
    copies = [torch.empty_like(tensor) for tensor in model.tensors]
    group = dist.new_group(backend="gloo")
    pending: list[Any] = []
    # DCP's default stager fails on a ShardedTensor, and its caching one needs a GPU; this is its third.
    starts = {
        "embzarr": lambda: pending.append(embzarr.torchrec.async_save(path, model.dmp)),
        "DCP": lambda: pending.append(
            dcp.async_save(model.state_dict(), storage_writer=Dcp(1).writer(path), process_group=group)
        ),
        "memory copy": lambda: [
            copy.copy_(tensor) for copy, tensor in zip(copies, model.tensors, strict=True)
        ],
    }
    for name in samples.rounds(settings.rounds, starts):
        on_rank_0(_empty, path)
        samples.add("pause of a background save, s", name, together(starts[name]).seconds)
        if pending:
            model.clear()  # the checkpoint must hold the values from before this
            pending.pop().result()
            (Embzarr() if name == "embzarr" else Dcp(1)).load(path, model)
            model.check(name)
    return samples.medians()
