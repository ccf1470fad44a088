"""The one background save that a process may have, and the host copy of the state that it writes from."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from embzarr.errors import CheckpointError
from embzarr.format import dtypes
from embzarr.format.geometry import Box, ceil_div
from embzarr.messages import log, warn
from embzarr.parallel import Task, run_tasks
from embzarr.torch.collective import Collective
from embzarr.torch.delta import forget_fingerprints
from embzarr.torch.live import LiveEntry
from embzarr.torch.shards import LocalShard
from embzarr.torch.staging import SLAB_BYTES, ShardSource, Staging

_ALIGNMENT = 64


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


class _Work(threading.Thread):
    def __init__(self, collective: Collective, write: Callable[[], list[str]]) -> None:
        super().__init__(name="embzarr-save", daemon=False)  # so that a normal exit waits for it
        self.collective = collective
        self.failure: BaseException | None = None
        self.reported = False
        self._write = [write]
        self._warnings: list[str] = []

    def run(self) -> None:
        try:
            self._warnings = self._write.pop()()  # lets go of the host copy, which may then be released
        except BaseException as failure:
            log.error("a background save failed: %s", failure)
            self.failure = failure

    def emit_warnings(self) -> None:
        """On the user's thread, where a warning has a line to point at."""
        while self._warnings:
            warn(self._warnings.pop(0))


class _Background:
    def __init__(self) -> None:
        self.work: _Work | None = None
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.exit_check: multiprocessing.util.Finalize | None = None


_state = _Background()


def start(collective: Collective, write: Callable[[], list[str]]) -> PendingSave:
    """`write` returns its warnings."""
    if multiprocessing.parent_process() and not _state.exit_check:
        # A forked child of multiprocessing runs these at its end, but not atexit's handlers.
        _state.exit_check = multiprocessing.util.Finalize(
            None, _fail_the_process_if_a_save_failed_unseen, exitpriority=-1000
        )
    _state.work = _Work(collective, write)
    _state.work.start()
    return PendingSave(_state.work)


def wait() -> None:
    """Call before using a collective, which the background save may be using."""
    if work := _state.work:
        work.join()
        if work.collective.broken:
            raise_unreported_failure()  # now, as connecting again would wait long for a dead rank
        work.emit_warnings()


def raise_unreported_failure() -> None:
    """Call after `wait`, inside a collective, so that every rank raises even if only some had not heard."""
    work, _state.work = _state.work, None
    if work and work.failure and not work.reported:
        work.reported = True
        raise CheckpointError(f"the previous background save failed: {work.failure}") from work.failure


def release_memory() -> None:
    """Wait for a background save, then free what saves keep for reuse: the host copy, and fingerprints."""
    if _state.work:
        _state.work.join()
    forget_fingerprints()
    _free_host_copy()


def _free_host_copy() -> None:
    _state.memory = _state.memory.new_empty(0)


def host_copy(entries: Sequence[LiveEntry]) -> list[LiveEntry]:
    """The copies are valid until the next call, which reuses their memory."""
    originals = [
        shard for live in entries for shards in live.arrays.values() for shard in shards if not shard.is_copy
    ]
    sizes = [ceil_div(shard.tensor.nbytes, _ALIGNMENT) * _ALIGNMENT for shard in originals]
    if sum(sizes) > len(_state.memory):
        _free_host_copy()
        _state.memory = _state.memory.new_empty(sum(sizes))
    copies = [
        LocalShard(shard.box, memory[: shard.tensor.nbytes].view(shard.tensor.dtype).view(shard.box.sizes))
        for shard, memory in zip(originals, _state.memory[: sum(sizes)].split(sizes), strict=True)
    ]
    run_tasks(_copy_tasks(originals, copies))
    in_order = iter(copies)
    return [
        replace(
            live,
            arrays={
                path: [shard if shard.is_copy else next(in_order) for shard in shards]
                for path, shards in live.arrays.items()
            },
        )
        for live in entries
    ]


def _copy_tasks(originals: list[LocalShard], copies: list[LocalShard]) -> Iterator[Task]:
    staging = Staging()

    def copy_slab(source: ShardSource, copy: LocalShard, slab: Box) -> None:
        with staging.writing(copy, source.dtype, slab) as out:
            source.read_into(slab, out)

    for original, copy in zip(originals, copies, strict=True):
        source = ShardSource(
            original.box.ends, dtypes.logical_name(copy.tensor.dtype, ""), [original], staging
        )
        # Large copies between host tensors are the fastest; a device's slabs pass through pinned memory.
        for slab in source.slabs(original.box, SLAB_BYTES * (1 if original.host is None else 32)):
            yield partial(copy_slab, source, copy, slab)


@atexit.register
def _fail_the_process_if_a_save_failed_unseen() -> None:
    try:
        wait()
        raise_unreported_failure()
    except CheckpointError as error:
        print(f"embzarr: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exception here would leave the exit status at 0


def _forget_in_child() -> None:
    _state.work = _state.exit_check = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
