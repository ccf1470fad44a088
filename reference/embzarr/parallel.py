"""Run tasks on threads that live for one call. A pool kept between calls would hang after a fork."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4
SMALL_BYTES = 2**20
"""Below this a task is mostly Python, so threads would only take turns, and pay for it."""

Task = Callable[[], object]
Progress = Callable[[int, int], object]
"""Takes the bytes done and the bytes in all, or 0 if that is not known."""


def run_tasks(tasks: Iterable[Task], threads: int = THREADS) -> None:
    """Start tasks in order. After a failure start no more, wait for the running ones, and raise it."""
    if threads == 1:
        for each in tasks:
            each()
        return
    pending = iter(tasks)
    first = list(itertools.islice(pending, threads))
    helpers = len(first) - 1
    queue = itertools.chain(first, pending)
    lock = threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                with lock:
                    task = next(queue, None)
                if task is None:
                    return
                task()
        except BaseException as failure:
            failures.append(failure)

    workers = [threading.Thread(target=work, name="embzarr-io", daemon=True) for _ in range(helpers)]
    for worker in workers:
        worker.start()
    work()
    for worker in workers:
        worker.join()
    if failures:
        raise failures[0]


def map_in_order(function: Callable[[T], R], items: Sequence[T], threads: int = THREADS) -> list[R]:
    if threads == 1:
        return list(map(function, items))
    results: dict[int, R] = {}

    def compute(index: int) -> None:
        results[index] = function(items[index])

    run_tasks((partial(compute, index) for index in range(len(items))), threads)
    return [results[index] for index in range(len(items))]


class Meter:
    """Adds up the bytes that several threads have handled, and tells a `Progress` one call at a time."""

    def __init__(self, progress: Progress | None, total: int = 0) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if self._progress:
            with self._lock:
                self._done += count
                self._progress(self._done, self._total)


def map_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, a few items at a time. No thread runs while the caller holds a result."""
    pending = iter(items)
    while group := list(islice(pending, THREADS)):
        yield from map_in_order(function, group)
