"""Turn a signal to any rank into one step at which all ranks save, with no waiting until a signal comes.

The signalled rank posts a notice in the job's store. Every rank has a thread that looks for it, and then
posts the furthest step that its rank has asked about. All save at the first step past the furthest of those.
The threads answer even while a rank is held in one of training's own collectives.
"""

import os
import secrets
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from embzarr.errors import CheckpointError, UsageError
from embzarr.messages import log
from embzarr.torch.ranks.collective import Collective, check_same_arguments

_POLL_SECONDS = 0.05
_POLLS_PER_SECOND = 2000
"""Over all ranks, which one store must serve."""


class _Position(NamedTuple):
    restarts: int
    """How often the steps have gone backwards."""
    step: int


def checked_signals(signals: Any) -> list[signal.Signals]:
    if signals is None:
        return []
    given = signals if isinstance(signals, Iterable) and not isinstance(signals, str) else [signals]
    try:
        numbers = sorted(set(map(signal.Signals, given)))
    except (TypeError, ValueError):
        raise UsageError(f"signals must be a list such as [signal.SIGTERM], not {signals!r}") from None
    for number in numbers:
        if number.name in ("SIGKILL", "SIGSTOP"):
            raise UsageError(f"{number.name} cannot be caught")
    if numbers and threading.current_thread() is not threading.main_thread():
        raise UsageError("a manager with signals= must be made on the main thread")
    return numbers


class Preemption:
    def __init__(self, signals: list[signal.Signals], timeout: float) -> None:
        self._timeout, self._pid = timeout, os.getpid()
        self._signalled: signal.Signals | None = None
        self._lock = threading.RLock()
        self._restarts, self._last_step = 0, -1
        self._furthest = _Position(0, -1)
        self._store: Any = None
        """None on one rank."""
        self._size = 1
        self._notices = 0
        """How many have been dealt with. Each has its own keys in the store."""
        self._has_answered = self._closed = False
        self._agreed: _Position | None = None
        self._wake, self._is_settled = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="embzarr-preemption", daemon=True)
        self._previous = {number: signal.signal(number, self._on_signal) for number in signals}

    def connect(self, collective: Collective) -> None:
        def name_keys(everyone: list[dict[str, Any]]) -> str:
            check_same_arguments(everyone)
            return secrets.token_hex(8)  # the store outlives the workers that torchrun restarts

        name = collective.gather_broadcast({"signals": [each.name for each in self._previous]}, name_keys)
        if collective.size > 1:
            self._store, self._size = dist.PrefixStore(f"embzarr/{name}", collective.store), collective.size
            self._thread.start()

    def is_due(self, step: int, is_saving: bool) -> bool:
        """The same on every rank, for the same step."""
        with self._lock:
            if step < self._last_step:
                self._restarts, self._last_step = self._restarts + 1, -1
            if is_saving:
                self._last_step = step
            position = _Position(self._restarts, step)
            if self._signalled and not self._store and not self._agreed:
                self._agreed = self._furthest
            must_wait = (
                self._store is not None and not self._closed and (self._signalled or self._has_answered)
            )
            if not must_wait and not self._agreed:
                self._furthest = max(self._furthest, position)
                return False
        if must_wait:
            self._wake.set()
            self._is_settled.wait(self._timeout)
        if not self._agreed:
            raise CheckpointError(
                f"a signal came, but not all ranks answered within timeout={self._timeout:g} seconds"
            )
        with self._lock:
            self._furthest = max(self._furthest, position)
        return position > self._agreed

    def saved(self) -> None:
        """Be ready for another signal."""
        with self._lock:
            self._notices += 1
            self._signalled, self._has_answered, self._agreed = None, False, None
            self._is_settled.clear()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed = True
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(5)
        if threading.current_thread() is threading.main_thread():
            for number in self._previous:
                if signal.getsignal(number) == self._on_signal:
                    self._restore_handler(number)

    def _restore_handler(self, number: signal.Signals) -> None:
        previous = self._previous[number]
        signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if os.getpid() == self._pid and not self._closed:
            self._signalled = signal.Signals(number)
            return
        # A forked child, or a job whose manager is gone, must end as it would have without us.
        self._restore_handler(signal.Signals(number))
        signal.raise_signal(number)

    def _watch(self) -> None:
        """It polls, since a store's own wait keeps other threads from using the store."""
        with suppress(RuntimeError):  # the store's host has gone, and the job with it
            while not self._closed:
                self._poll()
                self._wake.wait(max(_POLL_SECONDS, self._size / _POLLS_PER_SECOND))
                self._wake.clear()
            self._answer()  # so that a rank that is signalled in its last steps does not wait for us
        self._is_settled.set()

    def _poll(self) -> None:
        with self._lock:
            notice, signalled = self._notices, self._signalled
            if self._agreed:
                return
        if not self._has_answered:
            if signalled:
                log.warning("got %s, so all ranks will save at their next common step", signalled.name)
                self._store.set(f"{notice}/notice", "")
            if not self._store.check([f"{notice}/notice"]):
                return
            self._answer()
        if self._store.check([f"{notice}/agreed"]):
            agreed = _parse(self._store.get(f"{notice}/agreed").decode())
            with self._lock:
                self._agreed = agreed
                self._is_settled.set()

    def _answer(self) -> None:
        with self._lock:
            if self._has_answered:
                return
            self._has_answered = True
            notice, mine = self._notices, self._furthest
        held, key = "", f"{notice}/furthest"
        while not held or _parse(held) < mine:
            held = self._store.compare_set(key, held, f"{mine.restarts} {mine.step}").decode()
        if self._store.add(f"{notice}/answers", 1) == self._size:
            self._store.set(f"{notice}/agreed", self._store.get(key))


def _parse(text: str) -> _Position:
    return _Position(*map(int, text.split()))
