"""Read rows from one process, with no torch."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tensorstore

import embzarr
from benchmarks.measuring import (
    GIB,
    Figures,
    Samples,
    Settings,
    bytes_read,
    drop_from_cache,
    fsync_all,
    read_into_cache,
)

DIM = 128


def random_rows(settings: Settings) -> Figures:
    rows = int(settings.gib * GIB) // (DIM * 4)
    values = np.arange(rows * DIM, dtype=np.uint32).reshape(rows, DIM).view(np.float32)
    checkpoint, file = settings.folder / "checkpoint", settings.folder / "mapped/table.safetensors"
    embzarr.write(checkpoint, {"t": values})
    file.parent.mkdir()
    safetensors.numpy.save_file({"t": values}, file)
    fsync_all(settings.folder)  # or the disk would still be busy with that file
    start = file.stat().st_size - values.nbytes
    spec = {"driver": "zarr3", "kvstore": f"file://{checkpoint}/tables/t/weight/"}
    # Each opens its source afresh. TensorStore reads the very files that embzarr does.
    engines: dict[str, Callable[[Any], Any]] = {
        "embzarr": lambda ids: embzarr.open(checkpoint).tables["t"].weight[ids],
        "TensorStore": lambda ids: tensorstore.open(spec).result()[ids].read().result(),
        "safetensors": lambda ids: np.memmap(file, np.float32, "r", start, values.shape)[ids],
    }
    samples, random = Samples(), np.random.default_rng(0)
    caches = ("warm", read_into_cache, 3 * settings.rounds), ("cold", drop_from_cache, settings.rounds)
    for cache, prepare, rounds in caches:
        for name in samples.rounds(rounds, engines):
            ids = random.integers(rows, size=10_000)
            prepare(file.parent if name == "safetensors" else checkpoint)
            began = time.perf_counter()
            found = engines[name](ids)
            samples.add(f"10,000 random rows, {cache}, s", name, time.perf_counter() - began)
            if found.tobytes() != values[ids].tobytes():
                raise AssertionError(f"{name} gave wrong rows")
    return samples.medians() | _one_row(settings.folder / "many", values)


def _one_row(path: Path, values: Any) -> Figures:
    embzarr.write(path, {f"t{i}": values[:100] for i in range(999)} | {"large": values})
    index = (path / "tables/zarr.json").stat().st_size
    before = bytes_read()
    row = embzarr.open(path).tables["large"].weight[12_345]
    total = bytes_read() - before
    assert row.tobytes() == values[12_345].tobytes()
    return {
        "open 1,000 tables and read one row, KiB": {
            "table index": index / 1024,
            "the rest": (total - index) / 1024,
        }
    }
