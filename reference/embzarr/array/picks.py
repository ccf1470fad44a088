"""Read chosen rows, sorted into batches of chunks that each lie in one row of files."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.columns import Column
from embzarr.array.file_reader import FileReader
from embzarr.array.frames import Frames
from embzarr.format.dtypes import NDArray
from embzarr.format.grid import Grid
from embzarr.format.tiling import run_starts


class Batch(NamedTuple):
    chunks: NDArray
    """Rising, and counted from the top of the file."""
    frames: NDArray
    """For each chosen row, the place of its chunk in `chunks`."""
    rows: NDArray
    """Its row within that chunk."""
    places: NDArray
    """Its place among the chosen rows."""


class Picks:
    def __init__(self, rows: NDArray, grid: Grid, batch_chunks: int) -> None:
        places = np.argsort(rows)
        chunk_of_row, within = np.divmod(rows[places].astype(np.int64, copy=False), grid.chunk_shape[0])
        first_rows = run_starts(chunk_of_row)
        levels, chunks = np.divmod(chunk_of_row[first_rows], grid.slots_per_axis[0])
        files = pairwise([*run_starts(levels).tolist(), len(chunks)])
        cuts = [start for a, b in files for start in range(a, b, batch_chunks)]
        sizes = np.diff([*cuts, len(chunks)])
        frame_of_chunk = np.arange(len(chunks)) - np.repeat(cuts, sizes)
        frames = np.repeat(frame_of_chunk, np.diff(first_rows, append=len(rows)))

        self._most_chunks = int(sizes.max())
        self._idle: list[Frames] = []
        self.by_level: dict[int, list[Batch]] = {}
        row_cuts = pairwise([*first_rows[cuts].tolist(), len(rows)])
        for level, start, size, (a, b) in zip(
            levels[cuts].tolist(), cuts, sizes.tolist(), row_cuts, strict=True
        ):
            batch = Batch(chunks[start : start + size], frames[a:b], within[a:b], places[a:b])
            self.by_level.setdefault(level, []).append(batch)

    def copy(self, batches: list[Batch], out: NDArray, reader: FileReader, column: Column) -> None:
        try:
            frames = self._idle.pop()
        except IndexError:
            frames = Frames(reader.manifest, self._most_chunks)
        across = reader.chunk_map.across
        for batch in batches:
            values = reader.read(
                batch.chunks if across == 1 else batch.chunks * across + column.number, frames
            )
            source: Any = (batch.frames, batch.rows, *column.in_chunk)
            target: Any = (batch.places, *column.in_target)
            out[target] = values[source]
        self._idle.append(frames)
