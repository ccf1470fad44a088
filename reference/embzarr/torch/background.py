"""The one background save that a process may have."""

import atexit
import copy
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext

from embzarr.errors import CheckpointError
from embzarr.messages import warn
from embzarr.torch.live.host_copy import LiveReading
from embzarr.torch.ranks.collective import Collective, portable


class PendingSave:
    """Returned by `async_save`."""

    def __init__(self, work: "_Work") -> None:
        self._work = work

    def done(self) -> bool:
        return not self._work.is_alive()

    def result(self, timeout: float | None = None) -> None:
        """Wait for the commit, or raise why there was none. Not collective."""
        self._work.join(timeout)
        if not self.done():
            raise TimeoutError("the save is still running")
        if self._work.failure:
            self._work.reported = True
            raise self._work.failure
        self._work.emit_warnings()


def finish(pending: PendingSave) -> None:
    """As `result`, but for a failure that a later call has raised already."""
    if not pending._work.reported:
        pending.result()


class _Work(threading.Thread):
    def __init__(
        self, collective: Collective, write: Callable[[], list[str]], live_reading: LiveReading | None
    ) -> None:
        super().__init__(name="embzarr-save", daemon=False)  # so that a normal exit waits for it
        self.collective = collective
        self.failure: BaseException | None = None
        self.reported = False
        self.outcome: Future[None] = Future()
        self._write, self._live_reading = write, live_reading
        self._warnings: list[str] = []

    def run(self) -> None:
        try:
            self._warnings = self._write()
        except BaseException as failure:
            self.failure = failure
        del self._write  # it holds the host copy, which may now be released
        if self._live_reading:
            self._live_reading.end()
        if self.failure:
            self.outcome.set_exception(self.failure)
        else:
            self.outcome.set_result(None)

    def emit_warnings(self) -> None:
        """On the user's thread, where a warning has a line to point at."""
        while self._warnings:
            warn(self._warnings.pop(0))


class _Background:
    def __init__(self) -> None:
        self.work: _Work | None = None
        self.exit_check: multiprocessing.util.Finalize | None = None


_state = _Background()


def start(
    collective: Collective, write: Callable[[], list[str]], live_reading: LiveReading | None
) -> PendingSave:
    """`write` returns its warnings. With `live_reading`, this returns only once that has ended."""
    if multiprocessing.parent_process() and not _state.exit_check:
        # A forked child of multiprocessing runs these at its end, but not atexit's handlers.
        _state.exit_check = multiprocessing.util.Finalize(
            None, _fail_the_process_if_a_save_failed_unseen, exitpriority=-1000
        )
    _state.work = work = _Work(collective, write, live_reading)
    with live_reading.lasting() if live_reading else nullcontext():
        work.start()
    return PendingSave(work)


def wait() -> None:
    """Call before using a collective, which the background save may be using."""
    if work := _state.work:
        work.join()
        if work.collective.broken and (failure := take_failure()):
            raise failure  # now, as connecting again would wait long for a dead rank
        work.emit_warnings()


def join() -> None:
    """As `wait`, but it reports nothing."""
    if _state.work:
        _state.work.join()


def take_failure() -> CheckpointError | None:
    """That of the last background save, if it has not been raised here. Call after `wait`."""
    work, _state.work = _state.work, None
    if not work or not work.failure or work.reported:
        return None
    work.reported = True
    failure = copy.copy(portable(work.failure))
    failure.message = f"the previous background save failed: {failure.message}"
    failure.__cause__ = work.failure
    return failure


@atexit.register
def _fail_the_process_if_a_save_failed_unseen() -> None:
    try:
        wait()
        if failure := take_failure():
            raise failure
    except CheckpointError as error:
        print(f"embzarr: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exception here would leave the exit status at 0


def _forget_in_child() -> None:
    _state.work = _state.exit_check = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
