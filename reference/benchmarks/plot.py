"""Draw the timings of a run."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measuring import Figures

WORK = [
    "save, row-wise",
    "load, warm",
    "load, cold",
    "load into column-wise, warm",
    "1,000 small tables, save",
    "1,000 small tables, load",
    "training time lost to a background save",
    "far store, large tables, save",
    "far store, large tables, load",
]


def draw(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(13, 5.6), layout="constrained")
    for axes, work in zip(figure.subplots(3, 3).flat, WORK, strict=True):
        times = dict(sorted(figures.get(f"{work}, s", {}).items(), key=lambda item: -item[1]))
        colours = ["#1f6feb" if name.startswith("embzarr") else "#b4bcc6" for name in times]
        axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt="%.3g s", padding=3)
        axes.set_title(work[0].upper() + work[1:], loc="left", fontsize=10, fontweight="bold")
        axes.margins(x=0.3)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
