"""Copy runs of rows, or chosen rows, from a chunk file's chunks to their places in memory."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from embzarr.array import codecs
from embzarr.array.chunk_file import ChunkBuffer, FileReader
from embzarr.array.codecs import CRC_BYTES, MOST_CHUNKS, joined_crcs
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, ceil_div, run_starts
from embzarr.format.grid import Grid, cells_touching, flat_index


class Column(NamedTuple):
    """One of a file's columns of chunks, and the part of it that is wanted. The slices leave out the rows."""

    number: int
    in_chunk: tuple[slice, ...]
    in_target: tuple[slice, ...]


class Columns(NamedTuple):
    files_across: int
    by_file: dict[int, list[Column]]
    """By the file's place in its row of files."""


def columns_of(grid: Grid, box: Box) -> Columns:
    return _columns(grid.shape[1:], grid.file_shape[1:], grid.chunk_shape[1:], box.offsets[1:], box.sizes[1:])


@lru_cache(maxsize=64)  # a model's many tables have few widths
def _columns(shape: Shape, file_shape: Shape, chunk_shape: Shape, offsets: Shape, sizes: Shape) -> Columns:
    grid, wanted = Grid(shape, file_shape, chunk_shape), Box(offsets, sizes)
    by_file: dict[int, list[Column]] = {}
    for file in grid.files_touching(wanted):
        file_box = grid.file_box(file)
        counts, shared = tuple(map(ceil_div, file_box.sizes, chunk_shape)), wanted.overlap(file_box)
        for cell in cells_touching(shared.offsets, shared.ends, chunk_shape):
            chunk = Box(tuple(map(mul, cell, chunk_shape)), chunk_shape)
            position = tuple(c % slots for c, slots in zip(cell, grid.chunks_per_file, strict=True))
            part = chunk.overlap(wanted)
            column = Column(flat_index(position, counts), part.within(chunk), part.within(wanted))
            by_file.setdefault(file, []).append(column)
    return Columns(grid.file_count, by_file)


_ALL = slice(None)
_LONG_BYTES = 2**20


def copy_rows(row: int, out: NDArray, batch: int, reader: FileReader, column: Column) -> None:
    """`row` is the first, counted from the top of the file. `batch` chunks are read at a time."""
    out, height = out[(_ALL, *column.in_target)], reader.chunk_map.chunk_height
    if out.nbytes >= _LONG_BYTES:
        reader.source.expect_long_read()
        has_chunks_layout = out.flags.c_contiguous and out.shape[1:] == reader.manifest.grid.chunk_shape[1:]
        if has_chunks_layout and reader.chunk_map.across == 1:
            head = -row % height
            _copy_buffered(row, out[:head], batch, reader, column)
            direct = height * read_direct(reader, ceil_div(row, height), out[head:], batch)
            row, out = row + head + direct, out[head + direct :]
    _copy_buffered(row, out, batch, reader, column)


def _copy_buffered(row: int, out: NDArray, batch: int, reader: FileReader, column: Column) -> None:
    if not len(out):
        return
    height, across = reader.chunk_map.chunk_height, reader.chunk_map.across
    first, skipped = divmod(row, height)
    stop, done = ceil_div(row + len(out), height), 0
    buffer = ChunkBuffer(reader.manifest, min(batch, stop - first))
    for start in range(first, stop, batch):
        end = min(stop, start + batch)
        chunks = reader.read(slice(start * across + column.number, end * across, across), buffer)
        filled = end * height - row
        _unchunk(chunks[(_ALL, _ALL, *column.in_chunk)], skipped, out[done:filled])
        skipped, done = 0, filled


def scan_rows(row: int, count: int, batch: int, reader: FileReader) -> Iterator[NDArray]:
    """Show `count` rows of a file's only column of chunks, from the top of a chunk, where they were read."""
    height = reader.chunk_map.chunk_height
    first, stop = row // height, ceil_div(row + count, height)
    buffer = ChunkBuffer(reader.manifest, min(batch, stop - first))
    reader.source.expect_long_read()
    for start in range(first, stop, batch):
        chunks = reader.read(slice(start, min(stop, start + batch)), buffer)
        whole, rest = divmod(row + count - start * height, height)
        if whole:
            yield chunks[:whole]
        if whole < len(chunks):
            yield chunks[whole:, :rest]


def _unchunk(chunks: NDArray, skipped: int, out: NDArray) -> None:
    """Fill `out` with the rows of `chunks`, less the first `skipped`. CRCs lie between them in memory."""
    if skipped:
        head = chunks[0, skipped : skipped + len(out)]
        out[: len(head)] = head
        chunks, out = chunks[1:], out[len(head) :]
    whole, rest = divmod(len(out), chunks.shape[1])
    if whole:  # splitting an axis never copies, so this writes through
        out[: len(out) - rest].reshape(whole, *chunks.shape[1:])[...] = chunks[:whole]
    if rest:
        out[-rest:] = chunks[whole, :rest]


def read_direct(reader: FileReader, first: int, out: NDArray, batch: int) -> int:
    """Fill `out` from the chunk `first` on, `batch` chunks at a time. Returns how many are in and checked.

    It stops at whatever is unusual, damage included, and leaves that to the ordinary read.
    """
    size, chunk_map = reader.manifest.chunk_bytes, reader.chunk_map
    batch = min(batch, MOST_CHUNKS)
    count = out.nbytes // size // batch * batch
    offsets = chunk_map.offsets[first : first + count]
    if not count or reader.manifest.compressor or (np.diff(offsets) != size + CRC_BYTES).any():
        return 0
    crcs = chunk_map.crcs[first : first + count].reshape(-1, batch)
    data, stored = codecs.byte_view(out), bytearray(CRC_BYTES * batch)
    cuts = [slice(start, start + size) for start in range(0, batch * size, size)]
    buffers = [data] * (2 * batch)
    buffers[1::2] = codecs.split(memoryview(stored), CRC_BYTES)
    starts = zip(range(0, count, batch), offsets[::batch].tolist(), strict=True)
    for (done, offset), own, joined in zip(starts, crcs, joined_crcs(crcs, size), strict=True):
        target = data[done * size : (done + batch) * size]
        buffers[::2] = map(target.__getitem__, cuts)
        arrived = reader.source.scatter(offset, buffers) == len(target) + len(stored)
        if not arrived or codecs.crc32c(target) != joined or stored != own.tobytes():
            return done
    return count


class ChunkBatch(NamedTuple):
    chunks: NDArray
    """Rising, and counted from the top of the file."""
    chunk_places: NDArray
    """For each chosen row, the place of its chunk in `chunks`."""
    rows: NDArray
    """Its row within that chunk."""
    places: NDArray
    """Its place among the chosen rows."""


class RowGather:
    """Chosen rows, sorted into batches of chunks that each lie in one row of files."""

    def __init__(self, rows: NDArray, grid: Grid, batch_chunks: int) -> None:
        places = np.argsort(rows)
        chunk_of_row, within = np.divmod(rows[places].astype(np.int64, copy=False), grid.chunk_shape[0])
        first_rows = run_starts(chunk_of_row)
        file_rows, chunks = np.divmod(chunk_of_row[first_rows], grid.chunks_per_file[0])
        files = pairwise([*run_starts(file_rows).tolist(), len(chunks)])
        cuts = [start for a, b in files for start in range(a, b, batch_chunks)]
        sizes = np.diff([*cuts, len(chunks)])
        place_of_chunk = np.arange(len(chunks)) - np.repeat(cuts, sizes)
        chunk_places = np.repeat(place_of_chunk, np.diff(first_rows, append=len(rows)))

        self._most_chunks = int(sizes.max())
        self._idle: list[ChunkBuffer] = []
        self.by_file_row: dict[int, list[ChunkBatch]] = {}
        row_cuts = pairwise([*first_rows[cuts].tolist(), len(rows)])
        for file_row, start, size, (a, b) in zip(
            file_rows[cuts].tolist(), cuts, sizes.tolist(), row_cuts, strict=True
        ):
            batch = ChunkBatch(chunks[start : start + size], chunk_places[a:b], within[a:b], places[a:b])
            self.by_file_row.setdefault(file_row, []).append(batch)

    def copy(self, batches: list[ChunkBatch], out: NDArray, reader: FileReader, column: Column) -> None:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = ChunkBuffer(reader.manifest, self._most_chunks)
        across = reader.chunk_map.across
        for batch in batches:
            values = reader.read(
                batch.chunks if across == 1 else batch.chunks * across + column.number, buffer
            )
            source: Any = (batch.chunk_places, batch.rows, *column.in_chunk)
            target: Any = (batch.places, *column.in_target)
            out[target] = values[source]
        self._idle.append(buffer)
