"""Copy and erase a run, work on Dask, plan for a table that no disk here holds, and compress."""

import os
import shutil
import subprocess
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import embzarr
from benchmarks.measuring import GIB, Figures, Samples, Settings, read_into_cache
from embzarr.array import codecs as array_codecs
from embzarr.checkpoint.builder import Builder, Done
from embzarr.checkpoint.given import table_entry
from embzarr.format.array_manifest import FileRecord
from embzarr.format.grid import CHUNK_BYTES, plain_grid
from embzarr.format.root import RunRecord

DIM = 128
DELTAS = 8


def _write_run(folder: Path, gib: float, deltas: int) -> None:
    random = np.random.default_rng(0)
    weight = random.standard_normal((int(gib * GIB) // (4 * DIM), DIM), np.float32)
    ids = np.arange(len(weight)) * 7
    for step in range(deltas + 1):
        with embzarr.Writer(folder / f"step-{step}", base=folder / "step-0" if step else None) as writer:
            writer.add_table("t", weight, ids=ids)
        weight[random.integers(len(weight), size=len(weight) // 100)] += 1


def _timed(
    settings: Settings, samples: Samples, work: str, ways: dict[str, Callable[[Path], object]]
) -> None:
    out = settings.folder / "out"
    for name in samples.rounds(settings.rounds, ways):
        read_into_cache(settings.folder / "run")
        os.sync()
        np.ones(int(1.5 * settings.gib * GIB), np.uint8)  # a virtual machine is slow to touch idle memory
        start = time.perf_counter()
        ways[name](out)
        samples.add(work, name, time.perf_counter() - start)
        shutil.rmtree(out, ignore_errors=True)


def a_run(settings: Settings) -> Figures:
    _write_run(run := settings.folder / "run", settings.gib, DELTAS)
    ways: dict[str, Callable[[Path], object]] = {
        "cp -r and sync": lambda out: subprocess.run(
            ["sh", "-c", 'cp -r "$0" "$1" && sync', run, out], check=True
        ),
        "copy": partial(embzarr.copy, run),
        "erase": lambda out: embzarr.erase(run, out, "t", [700]),
    }
    _timed(settings, samples := Samples(), f"a base of {settings.gib:g} GiB and {DELTAS} deltas, s", ways)
    return samples.medians()


def two_workers(settings: Settings) -> Figures:
    from distributed import Client, LocalCluster

    _write_run(settings.folder / "run", settings.gib, 0)
    source, samples = settings.folder / "run/step-0", Samples()
    commands: dict[str, Callable[..., object]] = {
        "verify": lambda out, **how: embzarr.verify(source, **how),
        "stats": lambda out, **how: embzarr.stats(source, **how),
        "copy": partial(embzarr.copy, source),
        "archive": partial(embzarr.archive, source),
        "quantize": partial(embzarr.quantize, source, bits=8),
    }
    options: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        for name, command in commands.items():
            on_workers = partial(command, executor=client.get_executor())
            work = f"{name} of {settings.gib:g} GiB, s"
            _timed(settings, samples, work, {"threads": command, "two workers": on_workers})
    return samples.medians()


class _Counting(Executor):
    """Runs no task, and says that each has found nothing."""

    def __init__(self) -> None:
        self.tasks = self.bytes = 0

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        self.tasks, self.bytes = self.tasks + 1, self.bytes + len(arguments[0])
        (future := Future[Any]()).set_result((None, [], 0))
        return future


def planning(settings: Settings) -> Figures:
    """The table has all of its manifests, and no chunk file."""
    path, entry = settings.folder / "huge", table_entry("t", (10**13 // (4 * DIM), DIM), "float32", ())
    grid = plain_grid(entry.shape, 4)
    files = {("tables/t/weight", file): FileRecord(2**26, f"{file:064x}") for file in range(grid.file_count)}
    with Builder(path, RunRecord()) as builder:
        builder.write(entry, {}, done=Done({"weight": grid}, files))
    figures = {}
    for name, command in {
        "verify": embzarr.verify,
        "copy": partial(embzarr.copy, destination=path.with_name("c")),
    }.items():
        start = time.perf_counter()
        command(path, executor=(executor := _Counting()))  # type: ignore[operator]
        seconds = time.perf_counter() - start
        shutil.rmtree(path.with_name("c"), ignore_errors=True)
        figures[f"planning {name} for 10 TB"] = {
            "tasks": executor.tasks,
            "seconds": seconds,
            "MiB sent": executor.bytes / 2**20,
        }
    tracemalloc.start()
    embzarr.verify(path, executor=_Counting())
    figures["planning verify for 10 TB"]["peak MiB"] = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return figures


def codecs(settings: Settings) -> Figures:
    """On one core, for normal float32 weights."""
    data = array_codecs.byte_view(np.random.default_rng(0).standard_normal(2**24, np.float32) / 20)
    chunks, figures = array_codecs.split(data, CHUNK_BYTES), {}
    for name in ("zstd", "blosc"):
        compressor, start = array_codecs.compressor_for(name, 4) or {}, time.perf_counter()
        size = sum(len(array_codecs.compress(compressor, chunk)) for chunk in chunks)
        figures[f"compression={name}"] = {
            "size": size / len(data),
            "MB/s": len(data) / 1e6 / (time.perf_counter() - start),
        }
    return figures
