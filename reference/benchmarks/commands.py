"""The time and peak memory of the `embzarr` commands, each as a whole process."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import embzarr
from benchmarks.measuring import GIB, Figures, Samples, Settings, read_into_cache

DIM = 128
# A process's peak includes that of its parent at the fork, so each is started by a small one.
_LAUNCHER = """import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(bool(status))"""
_COPY_LINE = ["sh", "-c", "cp -r a out && sync"]
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
COPY = "cp -r and sync"
LINES = {
    "verify": "verify a",
    "nearest": "nearest a t 0",
    "diff": "diff a b",
    "stats": "stats a",
    "copy": "copy a out",
    "erase": "erase a out t 5",
    "archive --compression none": "archive a out --compression none",
    "archive": "archive a out",
    "quantize": "quantize a out --bits 8",
    "export": "export a t out/t.npy",
    "import": "import npy/t.npy out",
}


def commands(settings: Settings) -> Figures:
    figures = _start_up(settings.folder) | in_python(settings)
    half = Settings(settings.folder / "half", settings.gib / 2, settings.rounds)
    figures |= whole_processes(half, [COPY, *LINES])
    return figures | whole_processes(Settings(settings.folder / "double", settings.gib * 2, 0), list(LINES))


def _write(path: Path, gib: float, width: int = DIM, dtype: Any = np.float32) -> None:
    block = np.random.default_rng(0).normal(size=(2**22 // width, width)).astype(dtype)
    blocks = max(1, int(gib * GIB) // block.nbytes)
    with embzarr.Writer(path) as writer:
        stream = writer.stream_table("t", (blocks * len(block), width), dtype)
        for _ in range(blocks):
            stream.append(block)


def whole_processes(settings: Settings, names: list[str]) -> Figures:
    """With no rounds, each runs once and only its memory is given."""
    folder, samples, peaks = settings.folder, Samples(), {}
    for name in "ab":
        _write(folder / name, settings.gib)
    if "import" in names:
        (folder / "npy").mkdir()
        embzarr.export(folder / "a", "t", folder / "npy/t.npy")
    for name in samples.rounds(settings.rounds, names):
        for source in {"diff": ["a", "b"], "import": ["npy"]}.get(name, ["a"]):
            read_into_cache(folder / source)
        (folder / "out").mkdir()
        os.sync()
        command = [sys.executable, "-m", "embzarr", *LINES[name].split()] if name != COPY else _COPY_LINE
        _touch_free_memory(settings.gib)
        launch = [sys.executable, "-c", _LAUNCHER, *command]
        done = subprocess.run(launch, cwd=folder, check=True, stdout=subprocess.PIPE, env=_ENVIRONMENT)
        seconds, busy, peak = map(float, done.stdout.split())
        samples.add(f"commands on {settings.gib:g} GiB, s", name, seconds)
        samples.add(f"commands on {settings.gib:g} GiB, busy cores", name, busy / seconds)
        peaks[name] = peak / 1024
        shutil.rmtree(folder / "out")
    shutil.rmtree(folder)
    return samples.medians() | {f"commands on {settings.gib:g} GiB, peak MiB": peaks}


def _touch_free_memory(gib: float) -> None:
    """A virtual machine may hand idle memory back, and whoever next fills the page cache would pay."""
    np.ones(int(1.25 * gib * GIB), np.uint8)


def in_python(settings: Settings) -> Figures:
    """`nearest` and `diff` as calls, with no start-up to hide their cost, beside `verify` of that table."""
    folder, gib, samples = settings.folder / "calls", settings.gib / 4, Samples()
    _write(folder / "float32", gib)
    _write(folder / "twin", gib)
    _write(folder / "float32 of width 16", gib, width=16)
    _write(folder / "float16", gib, dtype=np.float16)
    _write(folder / "bfloat16", gib, dtype=ml_dtypes.bfloat16)
    for bits in (8, 4):
        embzarr.quantize(folder / "float32", folder / f"{bits}-bit", bits=bits)
    calls: dict[str, Callable[[Path], object]] = {
        "verify": embzarr.verify,
        "nearest": lambda path: embzarr.open(path).tables["t"].nearest(rows=0),
        "diff": lambda path: embzarr.diff(path, folder / "twin"),
    }
    for table in ("float32", "float32 of width 16", "float16", "bfloat16", "8-bit", "4-bit"):
        for name in samples.rounds(settings.rounds, calls if table == "float32" else ["verify", "nearest"]):
            for source in [table, "twin"] if name == "diff" else [table]:
                read_into_cache(folder / source)
            start = time.perf_counter()
            calls[name](folder / table)
            samples.add(f"calls on {table}, s", name, time.perf_counter() - start)
    shutil.rmtree(folder)
    return samples.medians()


def _start_up(folder: Path) -> Figures:
    values = np.ones((1000, 16), np.float32)
    with embzarr.Writer(folder / "many") as writer:
        for i in range(1000):
            writer.add_table(f"t{i}", values, optimizer=embzarr.OptimizerState("adagrad", {"sum": values}))
    times = {}
    for line in ["rows many t7 1 5 900", "info many"]:
        runs = []
        for _ in range(7):
            start = time.perf_counter()
            command = [sys.executable, "-m", "embzarr", *line.split()]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, env=_ENVIRONMENT)
            runs.append(time.perf_counter() - start)
        times[line.split()[0]] = statistics.median(runs)
    return {"a command on 1,000 tables, s": times}
