"""Save, load and reshard a TorchRec model on two ranks."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.engines import (
    Dcp,
    DropIn,
    Embzarr,
    Engine,
    Raw,
    RunaiStreamer,
    Safetensors,
    Torchsnapshot,
    installed,
)
from benchmarks.measuring import (
    GIB,
    Figures,
    Samples,
    Settings,
    drop_from_cache,
    empty_folder,
    read_into_cache,
)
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
    figures = _best_dcp(launch(2, _two_ranks, settings)) | _best_dcp(launch(3, _three_ranks, settings))
    for unit in ("s", "extra MiB"):  # it only loads, and safetensors saved for it
        figures[f"save, row-wise, {unit}"].pop(RunaiStreamer.name, None)
    return figures


def other_plans(settings: Settings) -> Figures:
    return _best_dcp(launch(2, _other_plans, settings))


def drop_in(settings: Settings) -> Figures:
    figures: Figures = launch(2, _drop_in, settings)
    return figures


def many_tables(settings: Settings) -> Figures:
    return _best_dcp(launch(2, _many_tables, settings))


def growth(settings: Settings) -> Figures:
    figures: Figures = launch(2, _growth, settings)
    return figures


def _best_dcp(figures: Figures) -> Figures:
    """DCP gets its best setting for each figure."""
    for engines in figures.values():
        if found := [engines.pop(engine.name) for engine in DCP_SETTINGS if engine.name in engines]:
            engines["DCP"] = min(found)
    return figures


class _Trial:
    def __init__(self, settings: Settings) -> None:
        self.samples, self._settings = Samples(), settings

    def path(self, engine: Engine) -> Path:
        return self._settings.folder / engine.name

    def rounds(self, engines: Sequence[Engine]) -> Any:
        return self.samples.rounds(self._settings.rounds, filter(installed, engines))

    def save(self, work: str, engine: Engine, model: Model) -> None:
        on_rank_0(empty_folder, self.path(engine))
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
    for engine in trial.rounds(
        [Embzarr(), *DCP_SETTINGS, Torchsnapshot(), Safetensors(), RunaiStreamer(), Raw()]
    ):
        trial.save("save, row-wise", engine, model)
        trial.load("load, warm", engine, model)
        if not isinstance(engine, Safetensors | Raw):
            trial.load("load into column-wise, warm", engine, other, weights_only=True)
        trial.load("load, cold", engine, model)
        on_rank_0(drop_from_cache, trial.path(engine))
    return trial.samples.medians()


def _drop_in(settings: Settings) -> Figures:
    trial, model = _Trial(settings), Model(TABLES, rows_for(settings.gib), "row_wise")
    model.fill()
    for engine in trial.rounds([Embzarr(), DropIn(is_live=True), DropIn(is_live=False)]):
        trial.save("save from a dict", engine, model)
        trial.load("load into a dict, warm", engine, model)
        trial.discard(engine)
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
