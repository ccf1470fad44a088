"""The ranks that save or load together. They act in rounds, and an error on one is raised on all."""

import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from embzarr import stack
from embzarr.errors import CheckpointError, UsageError
from embzarr.parallel import interruptibly
from embzarr.torch.ranks.connection import connect

T = TypeVar("T")
R = TypeVar("R")

_CONTROL_TAG = 0
_FAN_OUT = 8
"""A round's result goes down a tree, in which each rank passes it to this many."""
_HEAD_BYTES = 2**14
"""Gloo must be told a message's size, so each begins with a part of this size, which has the length."""

_collectives: "weakref.WeakKeyDictionary[Any, dict[float, Collective]]" = weakref.WeakKeyDictionary()
ALONE = object()
"""In place of a group, for a call that meets no other rank."""


def collective_for(group: Any, timeout: float) -> "Collective":
    """The first call for a group connects its ranks, and so all must make it.

    No message goes through the group itself, so it may be NCCL, or busy.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if group is ALONE:
        return Collective(0, 1, timeout)
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"process_group must be a group that this rank belongs to, not {group!r}")
    if group is None or group.size() == 1:
        return Collective(0, 1, timeout)
    known = _collectives.setdefault(group, {})
    if timeout not in known or known[timeout].broken:
        known[timeout] = Collective(group.rank(), group.size(), timeout, stack.store_of(group))
    return known[timeout]


def check_same_arguments(everyone: Sequence[dict[str, Any]]) -> None:
    for rank, arguments in enumerate(everyone):
        for name, value in arguments.items():
            if value != everyone[0][name]:
                detail = f"rank 0 passed {everyone[0][name]!r} and rank {rank} passed {value!r}"
                if name == "metadata":
                    detail = (
                        f"rank {rank}'s differs from rank 0's; pass a scheduler as scheduler=, and other "
                        "per-rank values in rank_state="
                    )
                raise UsageError(f"every rank must pass the same {name}, but {detail}")


class Collective:
    """It uses only sends and receives. Gloo's own collectives can abort a process as it exits."""

    def __init__(self, rank: int, size: int, timeout: float, store: Any = None) -> None:
        self.rank, self.size, self.store = rank, size, store
        self.call = ""
        """The public call that is under way, which all ranks must be making."""
        self.broken = False
        self._timeout = timedelta(seconds=timeout)
        self._shared_failure: Callable[[], BaseException | None] = lambda: None
        """A weak reference to the last error that a round has raised on all ranks."""
        self._gloo: Any = None
        if size > 1:
            with self._talking():
                self._gloo = connect(store, rank, size, timeout)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A rank that fails in this block reports that in the next round, so the block must end with one."""
        try:
            yield
        except Exception as error:
            if self.size == 1 or self.broken or error is self._shared_failure():
                raise
            self._round(None, lambda _: None, own_failure=error)
        except BaseException:
            self._hang_up()
            raise

    def barrier(self) -> None:
        self._round(None, lambda _: None)

    def gather_broadcast(self, value: T, combine: Callable[[list[T]], R]) -> R:
        """Rank 0 combines every rank's value, and all get the result."""
        result: R = self._round(value, combine)
        return result

    def on_rank_0(self, look: Callable[[], R], arguments: dict[str, Any]) -> R:
        """All get its result, if all have passed the same arguments."""

        def combine(everyone: list[dict[str, Any]]) -> R:
            check_same_arguments(everyone)
            return look()

        return self.gather_broadcast(arguments, combine)

    def gather_scatter(self, value: T, combine: Callable[[list[T]], list[R]]) -> R:
        """As `gather_broadcast`, but `combine` returns one result for each rank."""
        results: list[R] = []
        self._round(value, lambda values: results.extend(combine(values)))
        if self.rank:
            result: R = pickle.loads(self._receive_from([0])[0])
            return result
        self._send_to({rank: pickle.dumps(results[rank]) for rank in range(1, self.size)})
        return results[0]

    def _round(
        self, value: Any, combine: Callable[[list[Any]], Any], own_failure: Exception | None = None
    ) -> Any:
        if self.size == 1:
            return combine([value])
        mine = pickle.dumps((self.call, portable(own_failure) if own_failure else None, value))
        cause = own_failure
        try:
            if self.rank:
                reply = self.waiting(partial(self._ask, mine))
            else:
                everyone = [mine, *self._receive_from(range(1, self.size))]
                try:
                    reply = pickle.dumps(_outcome(everyone, combine))
                except Exception as error:
                    cause, reply = error, pickle.dumps((portable(error), None))
            first_child = self.rank * _FAN_OUT + 1
            self._send_to(dict.fromkeys(range(first_child, min(first_child + _FAN_OUT, self.size)), reply))
        except BaseException:
            self._hang_up()
            raise
        failure, result = pickle.loads(reply)
        if failure:
            self._shared_failure = weakref.ref(failure)  # or its traceback would keep the model alive
            raise failure from cause
        return result

    def _ask(self, question: bytes) -> bytes:
        """Gloo sends nothing until the receiver has said that it is ready, so say that first."""
        parent = (self.rank - 1) // _FAN_OUT
        head = self._expect(parent)
        self._send_bytes(0, question)
        return self._receive_bytes(parent, head)

    def _send_to(self, messages: Mapping[int, bytes]) -> None:
        def send_all() -> None:
            for rank, data in messages.items():
                self._send_bytes(rank, data)

        if messages:
            self.waiting(send_all)

    def _send_bytes(self, rank: int, data: bytes) -> None:
        """Most fit the head, and so take one message."""
        whole = memoryview(bytearray(len(data).to_bytes(8, "little") + data.ljust(_HEAD_BYTES - 8)))
        self.wait(self.send(whole[:_HEAD_BYTES], rank, _CONTROL_TAG))
        if len(whole) > _HEAD_BYTES:
            self.wait(self.send(whole[_HEAD_BYTES:], rank, _CONTROL_TAG))

    def _receive_from(self, ranks: Iterable[int]) -> list[bytes]:
        return self.waiting(lambda: [self._receive_bytes(rank, self._expect(rank)) for rank in ranks])

    def waiting(self, block: Callable[[], R]) -> R:
        """Run code that waits for other ranks, such that Ctrl-C still acts at once."""
        return interruptibly(block, self._hang_up) if self.size > 1 else block()

    def _expect(self, rank: int) -> tuple[bytearray, Any]:
        head = bytearray(_HEAD_BYTES)
        return head, self.receive(memoryview(head), rank, _CONTROL_TAG)

    def _receive_bytes(self, rank: int, expected: tuple[bytearray, Any]) -> bytes:
        head, transfer = expected
        self.wait(transfer)
        size = int.from_bytes(head[:8], "little")
        if rest := bytearray(max(0, 8 + size - _HEAD_BYTES)):
            self.wait(self.receive(memoryview(rest), rank, _CONTROL_TAG))
        return b"".join([head[8 : 8 + size], rest])

    def send(self, data: memoryview, rank: int, tag: int) -> Any:
        with self._talking():
            return self._gloo.send([torch.frombuffer(data, dtype=torch.uint8)], rank, tag)

    def receive(self, into: memoryview, rank: int, tag: int) -> Any:
        with self._talking():
            return self._gloo.recv([torch.frombuffer(into, dtype=torch.uint8)], rank, tag)

    def wait(self, transfer: Any) -> None:
        with self._talking():
            transfer.wait(self._timeout)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            if self.broken:
                raise RuntimeError("the connection is closed")
            yield
        except (RuntimeError, TimeoutError) as error:
            self._hang_up()
            raise CheckpointError(
                f"lost contact with another rank: it died, did not make the same call, or took more than "
                f"timeout={self._timeout.total_seconds():g} seconds ({str(error).splitlines()[0][:200]})"
            ) from None

    def _hang_up(self) -> None:
        """Close our sockets, so that ranks that wait for us fail now and not at their timeout."""
        self.broken = self.size > 1
        gloo, self._gloo = self._gloo, None
        if not gloo:
            return
        # Gloo has no close(), but a receive that times out closes every connection.
        for peer in range(self.size):
            if peer != self.rank:
                with suppress(RuntimeError):
                    gloo.recv([torch.empty(1, device="cpu")], peer, 2**31 - 1).wait(timedelta(milliseconds=1))


def _outcome(
    everyone: list[bytes], combine: Callable[[list[Any]], Any]
) -> tuple[CheckpointError | None, Any]:
    """The lowest rank's failure, or else the combined values."""
    calls, failures, values = zip(*map(pickle.loads, everyone), strict=True)
    for rank, call in enumerate(calls):
        if call != calls[0]:
            message = f"rank 0 called {calls[0]} and rank {rank} called {call}"
            return UsageError(f"every rank must make the same call, but {message}"), None
    failed = [rank for rank, failure in enumerate(failures) if failure]
    if not failed:
        return None, combine(list(values))
    failure = failures[failed[0]]
    if len(failed) < len(everyone):
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        failure.message += f" (on rank {failed[0]}{others})"
    return failure, None


def portable(error: BaseException) -> CheckpointError:
    """The error in a form that other ranks can unpickle, as an arbitrary exception may not be."""
    if isinstance(error, CheckpointError):
        return error
    return CheckpointError("; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
