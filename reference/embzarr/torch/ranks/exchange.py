"""Messages between two ranks that carry parts of arrays, as a save or a load has planned them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from embzarr.array.codecs import byte_view
from embzarr.format import dtypes
from embzarr.format.geometry import Shape, ceil_div
from embzarr.torch.ranks.collective import Collective

_ALIGNMENT = 8


class Message:
    """One buffer, and an array within it for each of some shapes and types."""

    def __init__(self, layouts: Sequence[tuple[Shape, str]]) -> None:
        stored = [(shape, dtypes.stored(dtype)) for shape, dtype in layouts]
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in stored)
        *starts, end = itertools.accumulate(
            (ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0
        )
        buffer = np.empty(end, np.uint8)
        self.data = byte_view(buffer)
        self.parts = [
            np.ndarray(*layout, buffer, start) for layout, start in zip(stored, starts, strict=True)
        ]
        self.transfer: Any = None


class Exchange:
    """A rank that fails must still send and receive all that was planned, or others would wait for it."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self.failures: list[BaseException] = []

    @contextmanager
    def deferring_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.failures.append(failure)

    def run(self, work: Callable[[], object]) -> None:
        """Raises the first failure once the work has ended."""
        try:
            self._collective.waiting(work)
        except BaseException as failure:
            self.failures.append(failure)  # after Ctrl-C, no thread begins more
            raise
        if self.failures:
            raise self.failures[0]

    def send(self, message: Message, peer: int, tag: int) -> Message:
        message.transfer = self._collective.send(message.data, peer, tag)
        return message

    def receive(self, message: Message, peer: int, tag: int) -> Message:
        message.transfer = self._collective.receive(message.data, peer, tag)
        return message

    def wait(self, message: Message) -> None:
        self._collective.wait(message.transfer)
