"""Read rows from one process, with no torch."""

import importlib
import shutil
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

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
ROWS = 10_000

Read = Callable[[Any], Any]
"""Opens its source afresh, and returns those rows as a NumPy array."""


def random_rows(settings: Settings) -> Figures:
    figures: Figures = {}
    for part in (against_peers, from_many_files, one_row):
        folder = settings.folder / part.__name__
        figures |= part(Settings(folder, settings.gib, settings.rounds))
        shutil.rmtree(folder)
    return figures


def _table(settings: Settings) -> Any:
    return (
        np.arange(int(settings.gib * GIB) // 4 // DIM * DIM, dtype=np.uint32)
        .reshape(-1, DIM)
        .view(np.float32)
    )


def _embzarr(folder: Path, values: Any, chunk_bytes: int | None = None) -> Read:
    embzarr.write(folder, {"t": values}, chunk_bytes=chunk_bytes)
    return lambda ids: embzarr.open(folder).tables["t"].weight[ids]


def _tensorstore(folder: Path, values: Any) -> Read:
    """It reads the files that embzarr writes, and checks the CRC of each chunk and index."""
    embzarr.write(folder, {"t": values})
    tensorstore = importlib.import_module("tensorstore")
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/tables/t/weight/"}
    return lambda ids: tensorstore.open(spec).result()[ids].read().result()


def _safetensors(folder: Path, values: Any) -> Read:
    """A memory map, which checks nothing."""
    folder.mkdir(parents=True)
    importlib.import_module("safetensors.numpy").save_file({"t": values}, file := folder / "t.safetensors")
    start = file.stat().st_size - values.nbytes
    return lambda ids: np.memmap(file, np.float32, "r", start, values.shape)[ids]


def _lance(folder: Path, values: Any) -> Read:
    """One column of fixed-size lists. Lance does not check the values."""
    lance, arrow = importlib.import_module("lance"), importlib.import_module("pyarrow")
    column = arrow.FixedSizeListArray.from_arrays(values.reshape(-1), DIM)
    lance.write_dataset(arrow.table({"t": column}), folder)
    return lambda ids: lance.dataset(folder).take(ids)["t"].combine_chunks().flatten().to_numpy()


_PEERS = {"TensorStore": _tensorstore, "safetensors": _safetensors, "Lance": _lance}


def against_peers(settings: Settings) -> Figures:
    values, folder = _table(settings), settings.folder
    engines = {"embzarr": _embzarr(folder / "embzarr", values)}
    small = "embzarr, 4 KiB chunks"
    engines[small] = _embzarr(folder / small, values, 4096)
    for name, prepare in _PEERS.items():
        if find_spec(name.lower()):
            engines[name] = prepare(folder / name, values)
        else:
            print(f"{name} is not installed, so it is left out")
    fsync_all(folder)  # or the disk would still be busy
    samples, random = Samples(), np.random.default_rng(0)
    caches = ("warm", read_into_cache, 3 * settings.rounds), ("cold", drop_from_cache, settings.rounds)
    for cache, set_cache, rounds in caches:
        for name in samples.rounds(rounds, engines):
            set_cache(folder / name)
            seconds = _time(engines[name], random.integers(len(values), size=ROWS), values)
            samples.add(f"{ROWS:,} random rows, {cache}, s", name, seconds)
    return samples.medians()


def _time(read: Read, ids: Any, values: Any) -> float:
    began = time.perf_counter()
    found = read(ids)
    seconds = time.perf_counter() - began
    if found.tobytes() != values[ids].tobytes():
        raise AssertionError("wrong rows")
    return seconds


def from_many_files(settings: Settings) -> Figures:
    """The same table in more files, as more ranks would save it. It stays open between the reads."""
    values, tables = _table(settings), {}
    for files in (8, 128, 512):
        with mock.patch("embzarr.format.grid.FILE_BYTES", -(-values.nbytes // files)):
            embzarr.write(settings.folder / f"{files} files", {"t": values})
        tables[f"{files} files"] = embzarr.open(settings.folder / f"{files} files").tables["t"].weight
    samples, random = Samples(), np.random.default_rng(0)
    for name in samples.rounds(3 * settings.rounds, tables):
        read_into_cache(settings.folder / name)
        for count in (ROWS, ROWS // 10):
            seconds = _time(tables[name].__getitem__, random.integers(len(values), size=count), values)
            samples.add(
                f"{count:,} random rows of an open table, microseconds per row", name, seconds / count * 1e6
            )
    return samples.medians()


def one_row(settings: Settings) -> Figures:
    path, values = settings.folder, _table(settings)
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
