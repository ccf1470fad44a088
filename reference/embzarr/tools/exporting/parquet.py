"""Parquet: a column of ids and a column of fixed-size lists. bfloat16 widens to float32."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.messages import import_extra
from embzarr.tools.exporting.provenance import provenance, values_name
from embzarr.tools.selection.rows import Batch, Selection

ROW_GROUP_BYTES = 8 * 2**20


def write_parquet(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    arrow, parquet = (import_extra(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    if not selection.width:
        raise UsageError("Parquet cannot hold rows of no values; use .npy", table=selection.table.key)
    element = arrow.field("element", arrow.from_numpy_dtype(dtypes.readable(selection.dtype)), False)
    row_type = arrow.list_(element, selection.width)
    columns = [(selection.id_name, arrow.int64(), False), (values_name(selection), row_type, False)]
    schema = arrow.schema([arrow.field(*column) for column in columns], provenance(selection))

    def records(batch: Batch) -> Any:
        rows = arrow.FixedSizeListArray.from_arrays(_flat(arrow, selection.readable(batch)), type=row_type)
        return arrow.RecordBatch.from_arrays([_flat(arrow, batch.ids), rows], schema=schema)

    # Trained values neither repeat nor compress, so only the ids get a codec and statistics.
    only_ids = {"compression": {selection.id_name: "snappy"}, "write_statistics": [selection.id_name]}
    with parquet.ParquetWriter(file, schema, use_dictionary=False, **only_ids) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(records(batch))
            size += max(group[-1].nbytes, 4 * batch.values.size)  # the writer widens each value
            if size >= ROW_GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.Table.from_batches(group))


def _flat(arrow: Any, values: NDArray) -> Any:
    """Unlike `pyarrow.array`, this does not load pandas, which would cost more memory than the export."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values.ravel()
    kind = arrow.from_numpy_dtype(values.dtype)
    return arrow.Array.from_buffers(kind, values.size, [None, arrow.py_buffer(data)])
