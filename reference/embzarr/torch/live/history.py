"""What each live model descends from, and what a load with `since=` can therefore leave unread."""

import math
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.parallel import THREADS, map_in_order
from embzarr.rows.space import NO_ROW
from embzarr.run.descent import Descent
from embzarr.storage.base import Store
from embzarr.torch.live.shards import LocalShard, row_span
from embzarr.torch.live.staging import SLAB_BYTES, Request, RowMoves, Staging

_BLOCK_BYTES = 2**18
"""Of live memory, for each checksum."""
_LARGE_BYTES = 2**26


class LoadedArray(NamedTuple):
    """What a load put into some memory: a whole stored array, but for some patched rows."""

    whole: Hashable
    patched: NDArray
    moves: RowMoves | None
    checksums: NDArray
    """Of each block of that memory, by which the next load sees what has changed it since."""


@dataclass(eq=False)
class LastLoad:
    location: str
    save_id: str
    options: Mapping[str, Any]
    arrays: Mapping[Hashable, LoadedArray] | None
    """None once a later load has failed."""


last_loads: "weakref.WeakKeyDictionary[nn.Module, LastLoad]" = weakref.WeakKeyDictionary()
"""A load that failed after it had begun to change the model leaves none."""
descents: "weakref.WeakKeyDictionary[nn.Module, Descent]" = weakref.WeakKeyDictionary()
"""By the module inside any wrappers."""


def descent_of(module: nn.Module) -> Descent:
    return descents.setdefault(module, Descent())


def _was_of(last: LastLoad, checkpoint: Store) -> bool:
    try:
        return Tree(checkpoint).root.save_id == last.save_id
    except CheckpointError:  # it may have been pruned by now, and then its path must do
        return last.location == checkpoint.location


def check_since(
    model: nn.Module, since: Store, options: Mapping[str, Any], look: bool
) -> Mapping[Hashable, LoadedArray]:
    """Only one rank needs to `look` at the checkpoint itself."""
    last, remedy = last_loads.get(model), "load it whole, without since="
    if not last or last.arrays is None:
        raise UsageError(
            f"since= needs a model that has been loaded, and whose last load succeeded; {remedy}"
        )
    if look and not _was_of(last, since):
        was = "another save at that path" if last.location == since.location else last.location
        raise UsageError(f"since= is {since.location}, but the model's last load was of {was}; {remedy}")
    for name, value in options.items():
        if value != last.options[name]:
            change = f"{name} was {last.options[name]!r} and is {value!r}"
            raise UsageError(f"since= needs the options of the last load, but {change}; {remedy}")
    return last.arrays


def _place(request: Request) -> Hashable:
    return tuple([(shard.box, shard.tensor.dtype, shard.tensor.data_ptr()) for shard in request.shards])


def track(requests: Iterable[Request]) -> dict[Hashable, Request]:
    """Those that fill their memory from stored arrays."""
    return {_place(each): each for each in requests if each.shards and each.source.lineage()}


def with_checksums(tracked: Mapping[Hashable, Request], may_skip: bool) -> dict[Hashable, LoadedArray]:
    """Once they have run. With `may_skip` a large model is spared the time, and `since=` reads it whole."""
    shards = (shard for each in tracked.values() for shard in each.shards)
    if may_skip and sum(shard.tensor.nbytes for shard in shards) >= _LARGE_BYTES:
        return {}
    staging = Staging()
    return {
        place: LoadedArray(*_lineage(each), each.moves, _checksums(each, staging))
        for place, each in tracked.items()
    }


def narrowed(
    requests: Sequence[Request], before: Mapping[Hashable, LoadedArray], tracked: Mapping[Hashable, Request]
) -> list[Request]:
    """The requests, each cut down to the rows that differ from what the last load left in its memory."""
    staging = Staging()
    places = [_place(each) if before else None for each in requests]
    return [
        _narrowed(each, before[place], staging) if place in before and tracked.get(place) is each else each
        for each, place in zip(requests, places, strict=True)
    ]


def _narrowed(request: Request, old: LoadedArray, staging: Staging) -> Request:
    """To the rows that either load patches or that have changed, if all others come from the same array."""
    whole, patched = _lineage(request)
    if whole != old.whole:
        return request
    blocks = _blocks(request)
    changed = [
        blocks[index][1].rows for index in np.flatnonzero(_checksums(request, staging) != old.checksums)
    ]
    if 2 * len(changed) > len(blocks):
        return request
    stale = np.union1d(old.patched, patched)
    altered = np.concatenate([np.empty(0, np.int64), *(np.arange(*span) for span in changed)])
    if not request.moves and not old.moves:
        rows = np.union1d(stale, altered)
        rows = rows[rows < request.source.shape[0]]
        return request.only(RowMoves(rows, rows))
    start = row_span(request.shards)[0]
    before, now = _saved_rows(request, old.moves), _saved_rows(request, request.moves)
    before[altered - start] = NO_ROW
    live = np.flatnonzero((now != NO_ROW) & ((now != before) | np.isin(now, stale)))
    return request.only(RowMoves.in_saved_order(now[live], start + live))


def _saved_rows(request: Request, moves: RowMoves | None) -> NDArray:
    """For each of the request's live rows, the one that fills it. Rows that it has gained are patched."""
    start, stop = row_span(request.shards)
    rows = np.arange(start, stop)
    if not moves:
        return np.where(rows < request.source.shape[0], rows, NO_ROW)
    saved, live = moves.into(Box((start,), (stop - start,)))
    rows.fill(NO_ROW)
    rows[live - start] = saved
    return rows


def _lineage(request: Request) -> tuple[Hashable, NDArray]:
    lineage = request.source.lineage()
    assert lineage
    span = request.source.whole.rows if request.moves else row_span(request.shards)
    return lineage.whole, lineage.patched(*span)


def _block_height(shard: LocalShard) -> int:
    return max(1, _BLOCK_BYTES // (shard.tensor.itemsize * math.prod(shard.box.sizes[1:])))


def _blocks(request: Request, at_once: int = 1) -> list[tuple[LocalShard, Box]]:
    shards = [shard for shard in request.shards if shard.box.volume]
    return [
        (shard, box)
        for shard in shards
        for box in shard.box.slabs(at_once * _block_height(shard), shard.box.offsets[0])
    ]


def _checksums(request: Request, staging: Staging) -> NDArray:
    def of_slab(slab: tuple[LocalShard, Box]) -> list[int]:
        return staging.checksums(*slab, _block_height(slab[0]))

    slabs = _blocks(request, at_once=SLAB_BYTES // _BLOCK_BYTES)
    found = map_in_order(of_slab, slabs, THREADS if len(slabs) > 1 else 1)
    return np.fromiter(chain.from_iterable(found), np.uint64)
