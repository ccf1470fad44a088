"""Rows and their ids as Arrow record batches, for DuckDB, Polars, PyArrow and Parquet."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, Rows, check_whole_rows, read_chosen
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.rules import MAX_ID_BYTES
from embzarr.messages import import_extra
from embzarr.parallel import map_ahead
from embzarr.rows.given_ids import encode
from embzarr.rows.space import RowIds, RowNumbers

MOST_STRINGS = 2**30 // MAX_ID_BYTES
"""In one batch, whose offsets have 32 bits."""


class Records:
    """Makes batches with a column of ids and a column of fixed-size lists."""

    def __init__(
        self,
        names: tuple[str, str],
        are_strings: bool,
        source: ArraySource,
        dtype: Any,
        about: Mapping[str, str],
    ) -> None:
        arrow = self.arrow = import_extra("pyarrow", "parquet", "Arrow or Parquet")
        self._key, self._dtype = about["embzarr.table"], dtype
        if not source.width:
            raise UsageError("Arrow and Parquet cannot hold rows of no values; use .npy", table=self._key)
        check_whole_rows(source, "Arrow and Parquet", self._key)
        element = arrow.field("element", arrow.from_numpy_dtype(dtype), False)
        types = arrow.string() if are_strings else arrow.int64(), arrow.list_(element, source.width)
        self.schema = arrow.schema(
            [arrow.field(*each, False) for each in zip(names, types, strict=True)], about
        )

    def batch(self, ids: NDArray, values: NDArray) -> Any:
        flat = self._flat(values.astype(self._dtype, copy=False))
        lists = self.arrow.FixedSizeListArray.from_arrays(flat, type=self.schema.field(1).type)
        return self.arrow.RecordBatch.from_arrays([self._flat(ids), lists], schema=self.schema)

    def _flat(self, values: NDArray) -> Any:
        """Unlike `pyarrow.array`, this does not load pandas, which would cost more memory than a stream."""
        buffers: list[Any]
        if values.dtype == object:
            encoded = encode(values, self._key)
            kind = self.arrow.string()
            buffers = [np.cumsum([0, *map(len, encoded)], dtype=np.int32), b"".join(encoded)]
        else:
            kind = self.arrow.from_numpy_dtype(values.dtype)
            buffers = [np.packbits(values, bitorder="little") if values.dtype == bool else values.ravel()]
        return self.arrow.Array.from_buffers(kind, values.size, [None, *map(self.arrow.py_buffer, buffers)])


def provenance(table: StoredEntry, source: ArraySource) -> dict[str, str]:
    return {
        "embzarr.save_id": table.tree.root.save_id,
        "embzarr.table": table.entry.key,
        "embzarr.dtype": source.dtype,
    }


def table_stream(table: StoredEntry) -> Any:
    """A `pyarrow.RecordBatchReader` of the rows that have an id, which reads as it is read."""
    source, entry = table.values(), table.entry
    ids: RowIds = table.row_ids() or RowNumbers(entry.shape[0], entry.key)
    id_name = "hashed_id" if entry.row_space.hashes_input else "id"
    dtype = dtypes.readable(dtypes.state_dtype(source.dtype))  # DuckDB has no 16-bit floats
    records = Records((id_name, "weight"), ids.are_strings, source, dtype, provenance(table, source))

    def read(part: tuple[NDArray, Rows]) -> Any:
        return records.batch(part[0], dtypes.to_readable(read_chosen(source, part[1]), source.dtype))

    height = max(1, BATCH_BYTES // (8 + source.width * dtype.itemsize))
    parts = ids.in_row_order(min(height, MOST_STRINGS) if ids.are_strings else height)
    return records.arrow.RecordBatchReader.from_batches(records.schema, map_ahead(read, parts))
