"""The time and peak memory of the `embzarr` commands, each as a whole process."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import embzarr
from benchmarks.measuring import GIB, Figures, Settings

DIM = 128
# A process's peak includes that of its parent at the fork, so each is started by a small one.
_LAUNCHER = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss)
sys.exit(bool(status))"""


def commands(settings: Settings) -> Figures:
    figures = _start_up(settings.folder)
    for gib in (settings.gib / 2, settings.gib * 2):
        folder = settings.folder / str(gib)
        block = np.random.default_rng(0).normal(size=(2**15, DIM)).astype(np.float32)
        with embzarr.Writer(folder / "c") as writer:
            stream = writer.stream_table("t", (int(gib * GIB) // block.nbytes * len(block), DIM))
            for _ in range(int(gib * GIB) // block.nbytes):
                stream.append(block)
        for line in [
            "verify c",
            "nearest c t 0",
            "stats c",
            "archive c a",
            "diff c a",
            "quantize c q --bits 8",
            "export c t t.npy",
            "import t.npy i",
        ]:
            start = time.perf_counter()
            command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "embzarr", *line.split()]
            peak = int(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)
            measured = {f"{gib:g} GiB, s": time.perf_counter() - start, f"{gib:g} GiB, peak MiB": peak / 1024}
            figures.setdefault(f"embzarr {line.split()[0]}", {}).update(measured)
        shutil.rmtree(folder)
    return figures


def _start_up(folder: Path) -> Figures:
    values = np.ones((1000, 16), np.float32)
    with embzarr.Writer(folder / "many") as writer:
        for i in range(1000):
            writer.add_table(f"t{i}", values, optimizer=embzarr.OptimizerState("adagrad", {"sum": values}))
    cached = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    times = {}
    for line in ["rows many t7 1 5 900", "info many"]:
        runs = []
        for _ in range(7):
            start = time.perf_counter()
            command = [sys.executable, "-m", "embzarr", *line.split()]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, env=cached)
            runs.append(time.perf_counter() - start)
        times[line.split()[0]] = statistics.median(runs)
    return {"a command on 1,000 tables, s": times}
