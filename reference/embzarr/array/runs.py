"""Read a run of consecutive rows from one file."""

from embzarr.array.columns import Column
from embzarr.array.file_reader import FileReader
from embzarr.array.frames import Frames
from embzarr.format.boxes import ceil_div
from embzarr.format.dtypes import NDArray

_ALL = slice(None)


def copy_rows(row: int, out: NDArray, frames: Frames, reader: FileReader, column: Column) -> None:
    """`row` is the first, counted from the top of the file."""
    height, across = reader.chunk_map.chunk_height, reader.chunk_map.across
    out, wanted = out[(_ALL, *column.in_target)], (_ALL, _ALL, *column.in_chunk)
    first, skipped = divmod(row, height)
    stop, done = ceil_div(row + len(out), height), 0
    for start in range(first, stop, frames.count):
        end = min(stop, start + frames.count)
        chunks = reader.read(slice(start * across + column.number, end * across, across), frames)
        _unchunk(chunks[wanted], skipped, out[done : (done := end * height - row)])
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
