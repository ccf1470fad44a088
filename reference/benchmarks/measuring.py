"""Time, memory and the page cache. Linux only."""

import ctypes
import os
import random
import re
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
GIB = 2**30

Figures = dict[str, dict[str, float]]
"""By work, then by engine or by what was measured."""


@dataclass(frozen=True)
class Settings:
    folder: Path
    gib: float
    rounds: int


class Samples:
    def __init__(self) -> None:
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._counting = True

    def rounds(self, count: int, engines: Iterable[T]) -> Iterator[T]:
        """Each engine once per round, in shuffled order, after a warm-up round that does not count."""
        order = list(engines)
        for number in range(count + 1):
            self._counting = number > 0
            random.Random(number).shuffle(order)
            yield from order

    def add(self, work: str, engine: str, value: float) -> None:
        if self._counting:
            self._values[work][engine].append(value)

    def medians(self) -> Figures:
        return {
            work: {engine: statistics.median(values) for engine, values in sorted(engines.items())}
            for work, engines in self._values.items()
        }


def status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def reset_peak_memory() -> float:
    """Returns the resident MiB now. Freed memory is handed back first, or its reuse would not count."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_mib("VmRSS")


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _descriptors(folder: Path) -> Iterator[int]:
    for path in [folder, *folder.rglob("*")]:
        fd = os.open(path, os.O_RDONLY)
        yield fd
        os.close(fd)


def empty_folder(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    os.sync()


def fsync_all(folder: Path) -> None:
    for fd in _descriptors(folder):
        os.fsync(fd)


def drop_from_cache(folder: Path) -> None:
    for fd in _descriptors(folder):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_cache(folder: Path) -> None:
    """Files that were just written need not be cached: some machines drop idle pages early."""
    buffer = bytearray(2**21)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
