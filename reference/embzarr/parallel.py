"""Run tasks on threads that live for one call. A pool kept between calls would hang after a fork."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4
BUSY_THREADS = max(
    2, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
"""For work that keeps a core busy: one for each that this process may use."""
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
    outcome: futures.Future[R] = futures.Future()
    try:
        # Not an executor's thread, which the interpreter would wait for at its exit.
        threading.Thread(target=_settle, args=(outcome, block), name="embzarr-wait", daemon=True).start()
        while not outcome.done():
            futures.wait([outcome], _SIGNAL_SECONDS)
    except BaseException:
        cancel()
        futures.wait([outcome], 5 * _SIGNAL_SECONDS)
        raise
    try:
        return outcome.result()
    finally:
        del outcome  # or a failure and its traceback would keep each other alive


def _settle(outcome: futures.Future[R], block: Callable[[], R]) -> None:
    try:
        outcome.set_result(block())
    except BaseException as failure:
        outcome.set_exception(failure)
        del outcome  # as in `interruptibly`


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
        self.progress, self.total, self.done = progress, total, 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self.progress and count:
                self.progress(min(self.done, self.total) if self.total else self.done, self.total)


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    pending = iter(items)
    while group := list(itertools.islice(pending, size)):
        yield group


def map_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, a few items at a time. No thread runs while the caller holds a result."""
    for group in in_groups(items, THREADS):
        yield from map_in_order(function, group)
