"""The host copy that a background save writes from, and what it does where that would not fit."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from embzarr.errors import CheckpointError
from embzarr.format import dtypes
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Task, run_tasks, wait_for
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.shards import LocalShard
from embzarr.torch.live.staging import SLAB_BYTES, ShardSource, Staging

_ALIGNMENT = 64

ShardPart = tuple[LocalShard, Box]


class LiveReading:
    """The caller waits while the save reads live memory, until what is left fits in `max_memory`."""

    def __init__(self, max_memory: int) -> None:
        self.max_memory = max_memory
        self._ended = threading.Event()
        self._recalled = False

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """The block starts the save."""
        try:
            yield
            wait_for(self._ended)
        except BaseException:
            self._recalled = True  # the caller leaves early, and may change the model
            raise

    def check(self) -> None:
        """If this passes after a read of live memory, the caller was still waiting during that read."""
        if self._recalled:
            raise CheckpointError("the call was interrupted while the model was still being read")

    def end(self) -> None:
        self._ended.set()


class _Kept:
    memory = torch.empty(0, dtype=torch.uint8, device="cpu")
    """Reused, as the first touch of fresh memory costs several times the copy."""


def free(above: int = 0) -> None:
    if len(_Kept.memory) > above:
        _Kept.memory = _Kept.memory.new_empty(0)


def live_parts(entries: Sequence[LiveEntry]) -> list[ShardPart]:
    shards = (shard for live in entries for shards in live.arrays.values() for shard in shards)
    return [(shard, shard.box) for shard in shards if not shard.is_copy]


def bytes_for(parts: Iterable[ShardPart]) -> int:
    return sum(ceil_div(box.volume * shard.tensor.itemsize, _ALIGNMENT) * _ALIGNMENT for shard, box in parts)


def of_entries(entries: Sequence[LiveEntry]) -> list[LiveEntry]:
    in_order = iter(of_parts(live_parts(entries)))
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


def of_parts(parts: Sequence[ShardPart]) -> list[LocalShard]:
    """The copies are valid until the next call, which reuses their memory."""
    sizes = [bytes_for([part]) for part in parts]
    if sum(sizes) > len(_Kept.memory):
        free()
        _Kept.memory = _Kept.memory.new_empty(sum(sizes))
    copies = [
        LocalShard(box, memory.view(shard.tensor.dtype)[: box.volume].view(box.sizes))
        for (shard, box), memory in zip(parts, _Kept.memory[: sum(sizes)].split(sizes), strict=True)
    ]
    run_tasks(_copy_tasks([shard for shard, _ in parts], copies))
    return copies


def _copy_tasks(originals: list[LocalShard], copies: list[LocalShard]) -> Iterator[Task]:
    staging = Staging()

    def copy_slab(source: ShardSource, copy: LocalShard, slab: Box) -> None:
        with staging.writing(copy, source.dtype, slab) as out:
            source.read_into(slab, out)

    for original, copy in zip(originals, copies, strict=True):
        dtype = dtypes.logical_name(copy.tensor.dtype, "")
        source = ShardSource(original.box.ends, dtype, [original], staging)
        # Large copies between host tensors are the fastest; other slabs pass through a buffer.
        for slab in source.slabs(copy.box, SLAB_BYTES * (1 if original.host is None else 32)):
            yield partial(copy_slab, source, copy, slab)
