"""Read each chunk once, where several column shards need parts of it.

A rank always does so for its own shards. From a network, ranks also share out the rows and send each other
their columns. From a local disk they do not, as a second read from the page cache costs less than a message.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource
from embzarr.checkpoint.tree import StoredEntry
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Task, run_tasks
from embzarr.storage.base import Store
from embzarr.torch.live.staging import SLAB_BYTES, ReadRequest, Request, Staging
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.ranks.exchange import Exchange, Message


class ColumnRequest(NamedTuple):
    """A request for a part of each chunk that it meets."""

    array: Hashable
    rank: int
    request: int
    box: Box
    columns: tuple[int, int]
    """Those of its chunks."""


class SharedRead(NamedTuple):
    box: Box
    column_requests: list[ColumnRequest]


def group_column_requests(column_requests: Iterable[ColumnRequest]) -> list[SharedRead]:
    """Those of one array and run of rows, if reading them together saves bytes."""
    groups: dict[Hashable, list[ColumnRequest]] = {}
    for each in column_requests:
        groups.setdefault((each.array, each.box.rows), []).append(each)
    reads = []
    for group in groups.values():
        left, right = min(each.columns[0] for each in group), max(each.columns[1] for each in group)
        if sum(each.columns[1] - each.columns[0] for each in group) > right - left:
            box = group[0].box
            reads.append(SharedRead(Box((box.offsets[0], left), (box.sizes[0], right - left)), group))
    return reads


def readers_of(entries: Iterable[StoredEntry]) -> list[ArrayReader]:
    """Of all their arrays, and of those of their bases."""
    opened = (each for stored in entries for each in (stored, stored.base) if each)
    return [reader for each in opened for reader in each.readers.values()]


class SharedReads:
    def __init__(
        self, collective: Collective, store: Store, requests: Sequence[Request], stored: Iterable[StoredEntry]
    ) -> None:
        self._collective, self._store, self._requests = collective, store, requests
        self._narrow = {
            n: each for n, each in enumerate(requests) if isinstance(each, ReadRequest) and _is_narrow(each)
        }
        column_requests = list(self._find_column_requests(stored)) if self._narrow else []
        self.column_requests = column_requests if store.is_networked else []
        """What to tell the other ranks."""
        self._own_column_requests = [] if store.is_networked else column_requests
        self._reads: list[SharedRead] = []
        self._staging = Staging()
        self._exchange = Exchange(collective)

    def _find_column_requests(self, stored: Iterable[StoredEntry]) -> Iterator[ColumnRequest]:
        grids = {reader.lineage().whole: reader.grid for reader in readers_of(stored)}
        for number, (source, shard, _) in self._narrow.items():
            lineage, box = source.lineage(), shard.box.overlap(source.whole)
            if lineage and lineage.whole in grids and box.volume:
                width = grids[lineage.whole].chunk_shape[1]
                left, right = box.offsets[1] // width * width, ceil_div(box.ends[1], width) * width
                right = min(right, source.shape[1])
                if right - left > box.sizes[1]:
                    yield ColumnRequest(lineage.whole, self._collective.rank, number, box, (left, right))

    def take_over(self, between_ranks: list[SharedRead]) -> list[Request]:
        """Returns the requests that are left."""
        rank = self._collective.rank
        reads = between_ranks + group_column_requests(self._own_column_requests)
        self._reads = [read for read in reads if any(each.rank == rank for each in read.column_requests)]
        taken = {each.request for read in self._reads for each in read.column_requests if each.rank == rank}
        return [request for number, request in enumerate(self._requests) if number not in taken]

    def run(self, first: Iterable[Callable[[], object]]) -> None:
        """`first` must precede the reads, and its failure must not keep other ranks waiting."""
        with self._exchange.deferring_failure():
            for work in first:
                work()
        self._exchange.run(partial(run_tasks, self._turns(), self._store.threads))

    def _turns(self) -> Iterator[Task]:
        """In a turn each rank of a read takes one slab. All go in one order, which rules out deadlock."""
        rank, tags = self._collective.rank, dict.fromkeys(range(self._collective.size), 0)
        for box, column_requests in self._reads:
            source = next(self._narrow[each.request].source for each in column_requests if each.rank == rank)
            ranks = list(dict.fromkeys(each.rank for each in column_requests))
            slabs = list(source.slabs(box, SLAB_BYTES))
            for start in range(0, len(slabs), len(ranks)):
                for peer in ranks:  # a message's tag is the number of the turn among those of its two ranks
                    tags[peer] += 1
                readers = dict(zip(ranks, slabs[start : start + len(ranks)], strict=False))
                yield partial(
                    self._turn, source, column_requests, readers, {peer: tags[peer] for peer in ranks}
                )

    def _turn(
        self,
        source: ArraySource,
        column_requests: list[ColumnRequest],
        slabs: dict[int, Box],
        tags: dict[int, int],
    ) -> None:
        exchange, rank = self._exchange, self._collective.rank
        ours = [each for each in column_requests if each.rank == rank]
        arriving = [
            (slab, exchange.receive(_message(source, ours, slab), peer, tags[peer]))
            for peer, slab in slabs.items()
            if peer != rank
        ]
        sent = []
        if rank in slabs:
            slab, values = slabs[rank], self._read(source, slabs[rank])
            for peer in tags.keys() - {rank}:
                theirs = [each for each in column_requests if each.rank == peer]
                message = _message(source, theirs, slab)
                for part, columns in zip(message.parts, _columns(theirs, slab, values), strict=True):
                    part[...] = columns
                sent.append(exchange.send(message, peer, tags[peer]))
            self._fill(ours, slab, _columns(ours, slab, values))
        for slab, message in arriving:
            exchange.wait(message)
            self._fill(ours, slab, message.parts)
        for message in sent:
            exchange.wait(message)

    def _read(self, source: ArraySource, slab: Box) -> NDArray:
        """After a failure these are zeros, and the load ends in an error on every rank."""
        with self._exchange.deferring_failure():
            if not self._exchange.failures:
                return source.read(slab)
        return np.zeros(slab.sizes, dtypes.stored(source.dtype))

    def _fill(self, column_requests: list[ColumnRequest], slab: Box, parts: list[NDArray]) -> None:
        if self._exchange.failures:
            return
        with self._exchange.deferring_failure():
            for each, part in zip(column_requests, parts, strict=True):
                source, shard, _ = self._narrow[each.request]
                with self._staging.writing(shard, source.dtype, each.box.overlap(slab)) as out:
                    out[...] = part


def _is_narrow(request: ReadRequest) -> bool:
    source, shard, moves = request
    is_plain = source.reads_in_place and not moves and len(source.shape) == 2
    return is_plain and shard.box.sizes[1] < source.shape[1]


def _message(source: ArraySource, column_requests: list[ColumnRequest], slab: Box) -> Message:
    return Message([(each.box.overlap(slab).sizes, source.dtype) for each in column_requests])


def _columns(column_requests: list[ColumnRequest], slab: Box, values: NDArray) -> list[NDArray]:
    return [values[each.box.overlap(slab).within(slab)] for each in column_requests]
