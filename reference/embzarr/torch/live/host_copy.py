"""The host copy that a background save writes from, and what it does where that would not fit."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from embzarr.errors import CheckpointError
from embzarr.format import dtypes
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Task, run_tasks, wait_for
from embzarr.torch.live.devices import has_streams, pinned_bytes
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


_kept: dict[torch.device, torch.Tensor] = {}
"""Memory for the copies from each device. It is reused, as fresh memory costs several times the copy."""


def kept_bytes() -> int:
    return sum(map(len, _kept.values()))


def free(above: int = 0) -> None:
    if kept_bytes() > above:
        _kept.clear()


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
    places: dict[torch.device, list[int]] = {}
    for place, (shard, _) in enumerate(parts):
        places.setdefault(shard.device, []).append(place)
    _reserve({device: bytes_for(parts[place] for place in each) for device, each in places.items()})
    staging = Staging()
    copies: dict[int, LocalShard] = {}
    tasks: list[Iterable[Task]] = []
    for device, each in places.items():
        copies |= dict(zip(each, _laid_out([parts[place] for place in each], _kept[device]), strict=True))
        pairs = [(parts[place][0], copies[place]) for place in each if copies[place].box.volume]
        if has_streams(device):
            tasks.insert(0, [partial(staging.copy_out, device, pairs)])
        else:
            tasks.append(_copy_tasks(staging, pairs))
    run_tasks(chain.from_iterable(tasks))
    return [copies[place] for place in range(len(parts))]


def _reserve(sizes: Mapping[torch.device, int]) -> None:
    if all(device in _kept and size <= len(_kept[device]) for device, size in sizes.items()):
        return
    _kept.clear()
    for device, size in sizes.items():
        if size and has_streams(device):
            _kept[device] = pinned_bytes(device, size)
        else:
            _kept[device] = torch.empty(size, dtype=torch.uint8, device="cpu")


def _laid_out(parts: Sequence[ShardPart], memory: torch.Tensor) -> Iterator[LocalShard]:
    sizes = [bytes_for([part]) for part in parts]
    for (shard, box), own in zip(parts, memory[: sum(sizes)].split(sizes), strict=True):
        yield LocalShard(box, own.view(shard.tensor.dtype)[: box.volume].view(box.sizes))


def _copy_tasks(staging: Staging, pairs: Iterable[tuple[LocalShard, LocalShard]]) -> Iterator[Task]:
    def copy_slab(source: ShardSource, copy: LocalShard, slab: Box) -> None:
        with staging.writing(copy, source.dtype, slab) as out:
            source.read_into(slab, out)

    for original, copy in pairs:
        dtype = dtypes.logical_name(copy.tensor.dtype, "")
        source = ShardSource(original.box.ends, dtype, [original], staging)
        # Large copies between host tensors are the fastest; other slabs pass through a buffer.
        for slab in source.slabs(copy.box, SLAB_BYTES * (1 if original.host is None else 32)):
            yield partial(copy_slab, source, copy, slab)
