"""Delta checkpoints of a TorchRec model on two ranks, beside full saves, DCP and raw writes."""

import os
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure

from benchmarks.engines import Dcp, Raw
from benchmarks.measuring import GIB, Figures, Samples, Settings, read_into_cache
from benchmarks.models import DIM, Model
from benchmarks.ranks import launch, on_rank_0, together
from embzarr.torchrec import CheckpointManager, load, release_memory, save

PERCENTS = (0.1, 1, 5, 20, 50, 90)
SAVES = 50
ZIPF_EXPONENT = 1.05


def deltas(settings: Settings) -> Figures:
    figures: Figures = launch(2, _measure, settings)
    return figures


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def _change(model: Model, rows: np.ndarray) -> None:
    """Flips the lowest bits of these rows of this rank's weight and state, so a second call undoes it."""
    for tensor in model.tensors:
        tensor.view(torch.int32).numpy()[rows] ^= 1


def _measure(settings: Settings) -> Figures:
    model = Model(1, int(max(settings.gib / 2, 1) * GIB) // (DIM * 4), "row_wise")
    model.fill()
    save(settings.folder / "base", model.dmp)
    return _first_delta(settings, model) | _by_share(settings, model) | _managed(settings, model)


def _chosen(model: Model, percent: float) -> np.ndarray:
    height = len(model.tensors[0])
    return np.random.default_rng(dist.get_rank()).permutation(height)[: int(height * percent / 100)]


def _first_delta(settings: Settings, model: Model) -> Figures:
    """It reads the base, and makes the fingerprints that later deltas reuse."""
    samples, base, path = Samples(), settings.folder / "base", settings.folder / "c"
    _change(model, rows := _chosen(model, 1))
    for _ in samples.rounds(settings.rounds, [None]):
        release_memory()
        on_rank_0(_remove, path)
        on_rank_0(read_into_cache, base)
        cost = together(lambda: save(path, model.dmp, base=base))
        samples.add("first delta, 1% changed", "s", cost.seconds)
        samples.add("first delta, 1% changed", "extra MiB per rank", cost.extra_mib)
    for name in samples.rounds(settings.rounds, ["embzarr", "full"]):
        on_rank_0(read_into_cache, base)
        model.clear()
        cost = together(load, path if name == "embzarr" else base, model.dmp)
        samples.add("load of base and delta, 1% changed, warm, s", name, cost.seconds)
        _change(model, rows if name == "embzarr" else rows[:0])
        model.check(f"the load of {name}")
    return samples.medians()


def _by_share(settings: Settings, model: Model) -> Figures:
    samples, base, path = Samples(), settings.folder / "base", settings.folder / "c"
    ways = {
        "full": lambda: save(path, model.dmp),
        "DCP": lambda: Dcp(1).save(path, model),
        "raw bytes": lambda: Raw().save(path, model),
    }
    ways |= {f"{percent:g}%": lambda: save(path, model.dmp, base=base) for percent in PERCENTS}
    for name in samples.rounds(settings.rounds, ways):
        _change(model, rows := _chosen(model, float(name[:-1]) if "%" in name else 0))
        on_rank_0(_remove, path)
        cost = together(ways[name])
        samples.add("save by share of rows changed, s", name, cost.seconds)
        samples.add("save by share of rows changed, MiB", name, _size(path) / 2**20)
        samples.add("save by share of rows changed, extra MiB per rank", name, cost.extra_mib)
        _change(model, rows)
    on_rank_0(_remove, path)
    return samples.medians()


def _managed(settings: Settings, model: Model) -> Figures:
    """Between two saves, each rank's rows are looked up by a Zipf law until 1% of them have been."""
    folder, height = settings.folder / "run", len(model.tensors[0])
    random = np.random.default_rng(dist.get_rank())
    shares = np.cumsum(np.arange(1, height + 1) ** -ZIPF_EXPONENT)
    by_popularity, written, bases = random.permutation(height), 0, 0
    with CheckpointManager(folder, model.dmp, incremental=True, keep_last=1, background=False) as manager:
        for step in range(1, SAVES + 1):
            lookups = shares.searchsorted(random.random(height // 4) * shares[-1])
            firsts = np.sort(np.unique(lookups, return_index=True)[1])[: height // 100]
            for tensor in model.tensors:
                tensor.view(torch.int32).numpy()[by_popularity[lookups[firsts]]] += 1
            manager.save(step)
            written += _size(folder / f"step-{step}")
            bases += not list(folder.glob(f"step-{step}/tables/*/patch"))
    saving = SAVES * _size(settings.folder / "base") / written
    return {f"{SAVES} managed saves under Zipf lookups": {"bases": bases, "times fewer bytes": saving}}


def draw(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (unit, title) in zip(
        figure.subplots(1, 2), {"MiB": "MiB written", "s": "Seconds"}.items(), strict=True
    ):
        values = figures[f"save by share of rows changed, {unit}"]
        axes.plot(PERCENTS, [values[f"{p:g}%"] for p in PERCENTS], "o-", color="#1f6feb", label="delta")
        axes.axhline(values["full"], color="#1f6feb", linestyle="--", label="full save")
        axes.axhline(values["DCP"], color="#8b949e", linestyle=":", label="DCP")
        axes.set(xlabel="Rows changed since the base, %", ylim=(0, None))
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
