"""Run the benchmarks and print their medians."""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

from benchmarks.measuring import Figures, Settings

PARTS = {
    "main": "training.saving_and_loading",
    "drop-in": "training.drop_in",
    "plans": "training.other_plans",
    "tables": "training.many_tables",
    "growth": "training.growth",
    "pause": "background.cost_to_training",
    "far": "far_store.large_tables",
    "far-tables": "far_store.small_tables",
    "deltas": "deltas.deltas",
    "follow": "following.commit_to_served_row",
    "rows": "reading.random_rows",
    "s3": "object_store.requests",
    "commands": "commands.commands",
    "keeping": "keeping.a_run",
    "dask": "keeping.two_workers",
    "10-tb": "keeping.planning",
    "codecs": "keeping.codecs",
    "requests": "object_store.small_tables",
    "simulation": "simulation.planning",
    "files": "simulation.file_sizes",
}


def show(figures: Figures) -> None:
    for work, values in figures.items():
        ours = values.get("embzarr") if work.endswith(", s") else None
        cells = [
            f"{name} {value:,.{3 if value < 100 else 0}f}"
            + (f" ({value / ours:.2f}x)" if ours and name != "embzarr" else "")
            for name, value in values.items()
        ]
        print(f"{work}: {' | '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--gib", type=float, default=2, help="the model's size; default: 2")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--folder", default=".", help="a place on the disk to measure; default: here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the figures to this file")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the figures to an .svg or .png")
    parser.add_argument("--plot-deltas", type=Path, metavar="FILE", help="likewise, for the part on deltas")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    figures: Figures = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for part in options.parts or PARTS:
        module, function = PARTS[part].split(".")
        with tempfile.TemporaryDirectory(dir=options.folder, prefix=".bench-") as folder:
            settings = Settings(Path(folder).resolve(), options.gib, options.rounds)
            measured = getattr(importlib.import_module(f"benchmarks.{module}"), function)(settings)
        show(measured)
        figures |= measured
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1))
    if options.plot:
        importlib.import_module("benchmarks.plot").draw(figures, options.plot)
    if options.plot_deltas:
        importlib.import_module("benchmarks.deltas").draw(figures, options.plot_deltas)


if __name__ == "__main__":
    main()
