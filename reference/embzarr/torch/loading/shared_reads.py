"""Read each chunk once, where several column shards need parts of it.

A rank always does so for its own shards. From a network, ranks also share out the rows and send each other
their columns. From a local disk they do not, as a second read from the page cache costs less than a message.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.codecs import byte_view
from embzarr.array.source import ArraySource
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Failures, Task, run_tasks
from embzarr.storage.base import Store
from embzarr.torch.live.staging import SLAB_BYTES, ReadRequest, Request, Staging
from embzarr.torch.ranks.collective import Collective


class Want(NamedTuple):
    """A request for a part of each chunk that it meets."""

    array: Hashable
    rank: int
    request: int
    box: Box
    columns: tuple[int, int]
    """Those of its chunks."""


class SharedRead(NamedTuple):
    box: Box
    wants: list[Want]


def group_wants(wants: Iterable[Want]) -> list[SharedRead]:
    """Those of one array and run of rows, if reading them together saves bytes."""
    groups: dict[Hashable, list[Want]] = {}
    for want in wants:
        groups.setdefault((want.array, want.box.rows), []).append(want)
    reads = []
    for group in groups.values():
        left, right = min(want.columns[0] for want in group), max(want.columns[1] for want in group)
        if sum(stop - start for *_, (start, stop) in group) > right - left:
            box = group[0].box
            reads.append(SharedRead(Box((box.offsets[0], left), (box.sizes[0], right - left)), group))
    return reads


class SharedReads:
    """After a local failure it still sends and receives all that was planned, so that no rank waits."""

    def __init__(
        self, collective: Collective, store: Store, requests: Sequence[Request], stored: Iterable[StoredEntry]
    ) -> None:
        self._collective, self._store, self._requests = collective, store, requests
        self._narrow = {
            n: each for n, each in enumerate(requests) if isinstance(each, ReadRequest) and _is_narrow(each)
        }
        wants = list(self._find_wants(stored)) if self._narrow else []
        self.wants, self._own_wants = (wants, []) if store.is_networked else ([], wants)
        """What to tell the other ranks."""
        self._reads: list[SharedRead] = []
        self._staging = Staging()
        self._failures = Failures()

    def _find_wants(self, stored: Iterable[StoredEntry]) -> Iterator[Want]:
        opened = (each for entry in stored for each in (entry, entry.base) if each)
        grids = {reader.lineage().whole: reader.grid for each in opened for reader in each.readers.values()}
        for number, (source, shard, _) in self._narrow.items():
            lineage, box = source.lineage(), shard.box.overlap(source.whole)
            if lineage and lineage.whole in grids and box.volume:
                width = grids[lineage.whole].chunk_shape[1]
                left, right = box.offsets[1] // width * width, ceil_div(box.ends[1], width) * width
                right = min(right, source.shape[1])
                if right - left > box.sizes[1]:
                    yield Want(lineage.whole, self._collective.rank, number, box, (left, right))

    def take_over(self, between_ranks: list[SharedRead]) -> list[Request]:
        """Returns the requests that are left."""
        rank = self._collective.rank
        reads = between_ranks + group_wants(self._own_wants)
        self._reads = [read for read in reads if any(want.rank == rank for want in read.wants)]
        taken = {want.request for read in self._reads for want in read.wants if want.rank == rank}
        return [request for number, request in enumerate(self._requests) if number not in taken]

    def run(self, first: Iterable[Callable[[], object]]) -> None:
        """`first` must precede the reads, and its failure must not keep other ranks waiting."""
        with self._failures.deferring():
            for work in first:
                work()
        try:
            if self._reads:
                self._collective.waiting(partial(run_tasks, self._turns(), self._store.threads))
        except BaseException as failure:
            self._failures.append(failure)  # after Ctrl-C, no thread begins another slab
            raise
        if self._failures:
            raise self._failures[0]

    def _turns(self) -> Iterator[Task]:
        """In a turn each rank of a read takes one slab. All go in one order, which rules out deadlock."""
        rank, tags = self._collective.rank, dict.fromkeys(range(self._collective.size), 0)
        for box, wants in self._reads:
            source = next(self._narrow[want.request].source for want in wants if want.rank == rank)
            ranks = list(dict.fromkeys(want.rank for want in wants))
            slabs = list(source.slabs(box, SLAB_BYTES))
            for start in range(0, len(slabs), len(ranks)):
                for peer in ranks:  # a message's tag is the number of the turn among those of its two ranks
                    tags[peer] += 1
                readers = dict(zip(ranks, slabs[start : start + len(ranks)], strict=False))
                yield partial(self._turn, source, wants, readers, {peer: tags[peer] for peer in ranks})

    def _turn(
        self, source: ArraySource, wants: list[Want], slabs: dict[int, Box], tags: dict[int, int]
    ) -> None:
        collective, rank = self._collective, self._collective.rank
        ours = [want for want in wants if want.rank == rank]
        arriving, sent = [], []
        for peer in slabs.keys() - {rank}:
            data, parts = _message(source, ours, slabs[peer])
            arriving.append((collective.receive(data, peer, tags[peer]), slabs[peer], parts))
        if rank in slabs:
            slab, values = slabs[rank], self._read(source, slabs[rank])
            sent = [
                self._send(source, wants, slab, values, peer, tags[peer]) for peer in tags if peer != rank
            ]
            self._fill(ours, slab, [values[want.box.overlap(slab).within(slab)] for want in ours])
        for transfer, slab, parts in arriving:
            collective.wait(transfer)
            self._fill(ours, slab, parts)
        for transfer in sent:
            collective.wait(transfer)

    def _read(self, source: ArraySource, slab: Box) -> NDArray:
        """After a failure these are zeros, and the load ends in an error on every rank."""
        with self._failures.deferring():
            if not self._failures:
                return source.read(slab)
        return np.zeros(slab.sizes, dtypes.stored(source.dtype))

    def _send(
        self, source: ArraySource, wants: list[Want], slab: Box, values: NDArray, peer: int, tag: int
    ) -> Any:
        theirs = [want for want in wants if want.rank == peer]
        data, parts = _message(source, theirs, slab)
        for want, part in zip(theirs, parts, strict=True):
            part[...] = values[want.box.overlap(slab).within(slab)]
        return self._collective.send(data, peer, tag)

    def _fill(self, wants: list[Want], slab: Box, parts: list[NDArray]) -> None:
        with self._failures.deferring():
            for want, part in zip(wants, parts, strict=True) if not self._failures else ():
                source, shard, _ = self._narrow[want.request]
                with self._staging.writing(shard, source.dtype, want.box.overlap(slab)) as out:
                    out[...] = part


def _is_narrow(request: ReadRequest) -> bool:
    source, shard, moves = request
    is_plain = source.reads_in_place and not moves and len(source.shape) == 2
    return is_plain and shard.box.sizes[1] < source.shape[1]


def _message(source: ArraySource, wants: list[Want], slab: Box) -> tuple[memoryview, list[NDArray]]:
    """Memory for the wants' columns of a slab, and each one's array within it."""
    height, widths = slab.sizes[0], [want.box.sizes[1] for want in wants]
    data = np.empty(height * sum(widths), dtypes.stored(source.dtype))
    return byte_view(data), [
        part.reshape(height, -1) for part in np.split(data, height * np.cumsum(widths[:-1], dtype=int))
    ]
