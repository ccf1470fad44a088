"""Stream a table, a slot or chosen rows into one file that other tools read."""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.parallel import Meter, Progress
from embzarr.tools.exporting.npy import write_npy
from embzarr.tools.exporting.output_file import replacing
from embzarr.tools.exporting.parquet import write_parquet
from embzarr.tools.exporting.safetensors import write_safetensors
from embzarr.tools.selection.rows import Batch, Selection

WRITERS = {".npy": write_npy, ".parquet": write_parquet, ".safetensors": write_safetensors}


def writer_for(path: str) -> Callable[[BinaryIO, Selection, Iterator[Batch]], None]:
    """The suffix of `path` chooses the format."""
    write = WRITERS.get(os.path.splitext(path)[1].lower())
    if not write:
        suffixes = ", ".join(WRITERS)
        raise UsageError(f"cannot tell a format from the output name {path!r}; end it in one of {suffixes}")
    return write


def export(selection: Selection, path: str, progress: Progress | None = None) -> None:
    write = writer_for(path)
    with replacing(path, selection.table._tree.store.location) as file:
        write(file, selection, _metered(selection, progress))


def _metered(selection: Selection, progress: Progress | None) -> Iterator[Batch]:
    meter = Meter(progress, selection.count * selection.width * dtypes.stored(selection.dtype).itemsize)
    for batch in selection.batches():
        yield batch
        meter.advance(batch.values.nbytes)
