"""NumPy's .npy: the values alone. It has no bfloat16, so that widens to float32, which loses nothing."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.tools.selection.rows import Batch, Selection


def write_npy(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    if selection.ids_from_map:
        message = ".npy has no place for the rows' ids; name the ids, or export to .parquet or .safetensors"
        raise UsageError(message, table=selection.table.key)
    header = {
        "descr": dtypes.readable(selection.dtype).str,
        "fortran_order": False,
        "shape": (selection.count, selection.width),
    }
    np.lib.format.write_array_header_1_0(file, header)
    for batch in batches:
        file.write(selection.readable(batch).data)
