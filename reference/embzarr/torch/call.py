"""What every collective call of the public API begins with."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from torch import nn

from embzarr.errors import UsageError
from embzarr.torch import background
from embzarr.torch.adapters.discovery import process_group_of
from embzarr.torch.ranks.collective import Collective, collective_for

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def collective_call(name: str, model: nn.Module, process_group: Any, timeout: float) -> Iterator[Collective]:
    """For any call but a save. The block must end with a round, so that all ranks raise its error."""
    with connected(name, model, process_group, timeout) as collective, collective.sharing_errors():
        if failure := background.take_failure():
            raise failure
        yield collective


@contextmanager
def connected(name: str, model: nn.Module, process_group: Any, timeout: float) -> Iterator[Collective]:
    """Waits for the background save, and leaves its failure for the block to take."""
    was_collecting = gc.isenabled()
    gc.disable()  # our many short-lived objects would set off full collections, slow on a large model
    try:
        background.wait()
        collective = collective_for(process_group or process_group_of(model), timeout)
        collective.call = f"{name}()"
        yield collective
    finally:
        if was_collecting:
            gc.enable()


class _Postponed(BaseException):
    """Stops a signal handler. It is no `Exception`, so that the handler does not catch it."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: str | None = None
        self.handling: list[int] = []
        """The signals whose handlers are running, the innermost last."""
        self.postponed: list[int] = []


_running = _Running()


def exclusive(call: Callable[P, T]) -> Callable[P, T]:
    """Keeps one call from starting inside another, where their messages would mix.

    A signal handler that tries is stopped at that point, and is run again once the outer call has ended.
    """

    name = call.__name__.lstrip("_")

    @wraps(call)
    def guarded(*arguments: P.args, **options: P.kwargs) -> T:
        if _running.call and _running.handling:
            _running.postponed.append(_running.handling[-1])
            raise _Postponed
        if _running.call:
            raise UsageError(f"{name}() was called from inside {_running.call}()")
        try:
            with _watching_handlers():
                try:
                    _running.call = name
                    return call(*arguments, **options)
                finally:
                    _running.call = None
        finally:
            postponed, _running.postponed = _running.postponed, []
            for number in dict.fromkeys(postponed):
                signal.raise_signal(number)

    return guarded


@contextmanager
def _watching_handlers() -> Iterator[None]:
    """Wraps the program's signal handlers in `_handle`. Python runs them on the main thread alone."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal.Signals} if is_main else {}
    watched = {
        number: partial(_handle, handler)
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    try:
        for number, wrapper in watched.items():
            signal.signal(number, wrapper)
        yield
    finally:
        for number, wrapper in watched.items():
            if signal.getsignal(number) is wrapper:
                signal.signal(number, handlers[number])


def _handle(handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None) -> None:
    before = len(_running.postponed)
    _running.handling.append(number)
    try:
        handler(number, frame)
    except BaseException:
        if len(_running.postponed) == before:  # else it is `_Postponed`, or an error that this has caused
            raise
    finally:
        _running.handling.pop()
