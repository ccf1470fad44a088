"""Each delta reads a part of its base again, so that damage there cannot go unnoticed for long."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from functools import partial

from embzarr.array.reader import ArrayReader
from embzarr.array.source import TASK_BYTES
from embzarr.format.geometry import Box, ceil_div
from embzarr.parallel import Task, run_tasks
from embzarr.torch.ranks.collective import Collective

TURNS = 20
"""In this many, every byte has been read."""
_LEAST_PIECE_BYTES = 2**16
"""A small array is not worth a request at every turn."""


def read_back(collective: Collective, arrays: Sequence[ArrayReader], turn: int | None) -> None:
    """This rank's share of one turn, or of all of them."""
    reads = (read for array in arrays for read in _reads(array, turn))
    share = itertools.islice(reads, collective.rank, None, collective.size)
    run_tasks(share, arrays[0].store.threads if arrays else 1)


def _reads(array: ArrayReader, turn: int | None) -> Iterator[Task]:
    whole, height = array.whole, array.grid.chunk_shape[0]
    if turn is not None:
        pieces = min(TURNS, ceil_div(whole.volume * array.itemsize, _LEAST_PIECE_BYTES))
        # By its path and not its place, so that no array loses its turn when another comes or goes.
        piece = (turn + zlib.crc32(array.path.encode())) % TURNS
        if piece >= pieces:
            return
        chunks = ceil_div(array.shape[0], height)
        start, stop = (min(array.shape[0], chunks * each // pieces * height) for each in (piece, piece + 1))
        whole = whole.with_rows(start, stop)
    if whole.volume:
        for slab in array.slabs(whole, TASK_BYTES // 4):
            yield partial(_read_from_storage, array, slab)


def _read_from_storage(array: ArrayReader, slab: Box) -> None:
    for file in array.grid.files_touching(slab):
        array.store.drop_cache(array.file_path(file))
    array.read(slab)
