"""The parts of a collective load: fetch each manifest on one rank, then fill each rank's own pieces."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import le
from typing import NamedTuple, Protocol, TypeGuard

from embzarr.array.reader import ArrayReader
from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.views import View
from embzarr.distributed.pieces import Piece
from embzarr.distributed.staging import SLAB_BYTES, Staging, is_direct
from embzarr.distributed.team import Team
from embzarr.format.boxes import Box
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.grid_choice import FILE_BYTES
from embzarr.format.index import Listing
from embzarr.format.sharding import shardless
from embzarr.parallel import SMALL_BYTES, THREADS, Task, run_tasks


class SavedEntry(NamedTuple):
    entry: Entry
    readers: dict[str, ArrayReader]


class Fill(NamedTuple):
    """Fills the part of a piece that a view has values for; a grown table keeps its new rows."""

    view: View
    piece: Piece

    def tasks(self, staging: Staging) -> Iterator[Task]:
        view, piece = self
        # With no buffer in between, a task takes a whole file, which the kernel can then read ahead.
        unbuffered = type(view) is View and is_direct(piece, view.dtype)
        if unbuffered and piece.host.nbytes < SMALL_BYTES and all(map(le, piece.box.ends, view.shape)):
            yield partial(view.reader.read_into, piece.box, piece.host)
            return
        box = piece.box.overlap(Box.whole(view.shape))
        for slab in view.slabs(box, FILE_BYTES if unbuffered else SLAB_BYTES):
            yield partial(self._fill_slab, staging, slab)

    def _fill_slab(self, staging: Staging, slab: Box) -> None:
        with staging.fill(self.piece, self.view.dtype, slab) as out:
            self.view.read_into(slab, out)


class Filler(Protocol):
    def tasks(self, staging: Staging) -> Iterator[Task]: ...


def fetch_share(
    team: Team, tree: Tree, listings: Sequence[Listing], with_optimizer: bool
) -> list[SavedEntry]:
    """Read and check this rank's share of the manifests, and the sizes of their files."""

    threads = tree.store.threads_for_small_io
    nodes = tree.nodes(listings[team.rank :: team.size], threads)
    nodes = nodes if with_optimizer else [node.without_optimizer() for node in nodes]
    readers = tree.all_arrays(nodes, threads)
    share = [SavedEntry(_without_shards(node.entry), each) for node, each in zip(nodes, readers, strict=True)]
    checks = (
        partial(reader.check_size, file)
        for saved in share
        for reader in saved.readers.values()
        for file in range(len(reader.manifest.files))
    )
    run_tasks(checks, threads)
    return share


def _without_shards(entry: Entry) -> Entry:
    """Their list is large, and of no use to a load."""
    return replace(entry, sharding=shardless(entry.sharding.type)) if isinstance(entry, TableEntry) else entry


def fill_all(fillers: Sequence[Filler], threads: int = THREADS, threads_if_small: int = 1) -> None:
    staging = Staging()
    run_tasks((task for each in fillers if not _is_small(each) for task in each.tasks(staging)), threads)
    # Like sizes together, and all set up first, so that large copies do not push the code out of the cache.
    small = sorted(filter(_is_small, fillers), key=lambda fill: fill.piece.box.volume)
    run_tasks([task for fill in small for task in fill.tasks(staging)], threads_if_small)


def _is_small(filler: Filler) -> TypeGuard[Fill]:
    return isinstance(filler, Fill) and filler.piece.tensor.nbytes < SMALL_BYTES
