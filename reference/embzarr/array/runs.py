"""Read a run of consecutive rows from one file."""

from embzarr.array.columns import Column
from embzarr.array.direct import read_direct
from embzarr.array.file_reader import FileReader
from embzarr.array.frames import Frames
from embzarr.format.boxes import ceil_div
from embzarr.format.dtypes import NDArray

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
            _copy(row, out[:head], batch, reader, column)
            direct = height * read_direct(reader, ceil_div(row, height), out[head:], batch)
            row, out = row + head + direct, out[head + direct :]
    _copy(row, out, batch, reader, column)


def _copy(row: int, out: NDArray, batch: int, reader: FileReader, column: Column) -> None:
    if not len(out):
        return
    height, across = reader.chunk_map.chunk_height, reader.chunk_map.across
    first, skipped = divmod(row, height)
    stop, done = ceil_div(row + len(out), height), 0
    frames = Frames(reader.manifest, min(batch, stop - first))
    for start in range(first, stop, batch):
        end = min(stop, start + batch)
        chunks = reader.read(slice(start * across + column.number, end * across, across), frames)
        _unchunk(chunks[(_ALL, _ALL, *column.in_chunk)], skipped, out[done : (done := end * height - row)])
        skipped = 0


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
