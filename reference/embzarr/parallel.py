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
_SIGNAL_SECONDS = 0.1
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
    try:
        for worker in workers:
            worker.join()
    except BaseException as interruption:  # the caller is about to clean up what the workers write
        failures.insert(0, interruption)
        for worker in workers:
            worker.join()
    if failures:
        raise failures[0]


def wait_for(event: threading.Event) -> None:
    """In short waits, since a signal that another thread took wakes no one."""
    while not event.wait(_SIGNAL_SECONDS):
        pass


def interruptibly(block: Callable[[], R], cancel: Callable[[], object]) -> R:
    """Run code that waits in native calls on another thread, so that signal handlers can run on this one.

    If a handler raises, as that of Ctrl-C does, `cancel` must make the block end.
    """
    if threading.current_thread() is not threading.main_thread():
        return block()
    results: list[R] = []
    failures: list[BaseException] = []
    ended = threading.Event()

    def run() -> None:
        try:
            results.append(block())
        except BaseException as failure:
            failures.append(failure)
        ended.set()

    try:
        threading.Thread(target=run, name="embzarr-wait", daemon=True).start()
        wait_for(ended)
    except BaseException:
        cancel()
        ended.wait(5 * _SIGNAL_SECONDS)
        raise
    if failures:
        raise failures.pop()
    return results[0]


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
