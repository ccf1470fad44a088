"""Run the tasks of a long command on threads, or on an Executor that may span machines."""

import io
import itertools
import pickle
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from embzarr.errors import CheckpointError, StorageError, UsageError
from embzarr.messages import Note
from embzarr.parallel import THREADS, Meter, Progress, in_groups

T = TypeVar("T")
R = TypeVar("R")

MOST_IN_FLIGHT = 256
"""Tasks that an executor has been given, and whose results have not been used."""
WORKER_TASK_BYTES = 64 * 2**20
"""What a task reads, where that is ours to choose. It dwarfs the cost of sending one."""

Step = tuple[Callable[[Meter], Any], Callable[[Any], object]]
"""A task, which may run anywhere and more than once, and what the caller does with its result."""


class StaysHere(Exception):
    """Raised by the `for_worker` of what exists in this process alone."""


class WorkersError(StorageError):
    """The workers failed, and not the work."""


class Workers:
    """Runs tasks on the executor, or with none on threads here.

    An object's method `for_worker`, if it has one, takes the place of `__reduce__` in what is sent.
    """

    def __init__(
        self, executor: Executor | None = None, progress: Progress | None = None, total: int = 0
    ) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            wanted = "a concurrent.futures.Executor, such as a Dask client's get_executor()"
            raise UsageError(f"executor= must be {wanted}, not {type(executor).__name__}")
        self.executor, self.meter = executor, Meter(progress, total)
        self.stayed = 0
        """How many tasks could not be sent to the executor."""

    @property
    def note(self) -> Note:
        what = "ids, and what can only be read in order or is held in memory"
        return Note("executor", f"{self.stayed:,} tasks ran in this process instead, for {what}")

    def run(self, steps: Iterable[Step], threads: int = THREADS) -> None:
        """Results are used in order, on this thread. After a failure no task of ours is left running here."""
        pending = iter(steps)
        first = list(itertools.islice(pending, 2))
        if not self.executor and (threads == 1 or len(first) < 2):
            for task, use in itertools.chain(first, pending):
                use(task(self.meter))
            return
        waiting: deque[tuple[Future[Any], Callable[[Future[Any]], Any], Callable[[Any], object]]] = deque()

        def use_oldest() -> None:
            future, outcome, use = waiting.popleft()
            use(outcome(future))

        with ThreadPoolExecutor(threads, "embzarr-io") as here:
            try:
                for task, use in itertools.chain(first, pending):
                    if sent := self._send(task):
                        waiting.append((sent, self._received, use))
                    else:
                        waiting.append((here.submit(task, self.meter), Future.result, use))
                    while len(waiting) >= (MOST_IN_FLIGHT if sent else 4 * threads):
                        use_oldest()
                while waiting:
                    use_oldest()
            finally:
                for future, _, _ in waiting:
                    future.cancel()

    def results(self, tasks: Iterable[Callable[[Meter], R]], threads: int = THREADS) -> list[R]:
        found: list[R] = []
        self.run(((task, found.append) for task in tasks), threads)
        return found

    def share(
        self,
        function: Callable[[Iterable[T], Meter], R],
        parts: Iterable[T],
        part_bytes: int,
        use: Callable[[R], object],
    ) -> None:
        """For a function that has threads of its own. With no executor, one call gets all the parts."""
        groups = (
            in_groups(parts, max(1, WORKER_TASK_BYTES // max(1, part_bytes))) if self.executor else [parts]
        )
        self.run(((partial(function, group), use) for group in groups), threads=1)

    def _send(self, task: Callable[[Meter], Any]) -> Future[Any] | None:
        if not self.executor:
            return None
        try:
            payload = _pickled(task)
        except StaysHere:
            self.stayed += 1
            return None
        try:
            # The token keeps Dask from taking an earlier result for this one.
            return self.executor.submit(_run_sent, payload, secrets.token_hex(8))
        except Exception as error:
            raise _lost(error) from error

    def _received(self, future: Future[Any]) -> Any:
        try:
            failure, result, done = future.result()
        except (Exception, CancelledError) as error:
            raise _lost(error) from error
        if failure:
            raise failure
        self.meter.advance(done)
        return result


def _lost(error: BaseException) -> WorkersError:
    return WorkersError(f"the workers failed ({type(error).__name__}: {error}); run the command again")


def _pickled(task: object) -> bytes:
    import cloudpickle  # for a user's lambdas

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            has_own_way = hasattr(type(value), "for_worker")
            return value.for_worker() if has_own_way else super().reducer_override(value)

    payload = io.BytesIO()
    try:
        Pickler(payload).dump(task)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"cannot send the work to an executor: {error}") from error
    return payload.getvalue()


def _run_sent(payload: bytes, token: str) -> tuple[Exception | None, Any, int]:
    """A task's failure is returned, so that whatever is raised is the executor's own."""
    meter = Meter(None)
    try:
        return None, pickle.loads(payload)(meter), meter.done
    except Exception as error:
        if not isinstance(error, CheckpointError):
            with suppress(Exception):
                error.add_note(f"It was raised on a worker on {socket.gethostname()}.")
        return error, None, 0


def not_visible(location: str) -> WorkersError:
    where = f"a worker on {socket.gethostname()} does not see what this process sees at {location}"
    return WorkersError(f"{where}; every worker needs the same file system, or the same store and keys")
