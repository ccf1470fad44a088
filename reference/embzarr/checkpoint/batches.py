"""Rows and their ids in batches: as arrays, and as Arrow records for DuckDB, Polars and Parquet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, Rows, check_whole_rows, read_chosen
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.rules import MAX_ID_BYTES
from embzarr.messages import Note, import_extra
from embzarr.parallel import map_ahead
from embzarr.rows.given_ids import encode
from embzarr.rows.space import RowIds, RowNumbers, as_array

MOST_STRINGS = 2**30 // MAX_ID_BYTES
"""In one batch, whose offsets have 32 bits."""
BATCH_BYTES = 2 * 2**20
GATHER_BYTES = 128 * 2**20
"""Scattered rows are fetched this much at a time, as each fetch may read most of the table's chunks."""

IdsAndRows = tuple[Rows, Rows]


class Batch(NamedTuple):
    ids: NDArray
    values: NDArray
    """One row per id, in the stored type."""


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows of a table's weight or of one optimizer slot, read a batch at a time."""

    table: StoredEntry
    name: str
    """The slot's name, or "weight"."""
    source: ArraySource
    id_name: str
    parts: list[IdsAndRows] | RowIds
    """A table's ids stand for every one of them."""
    are_strings: bool
    is_whole: bool
    """Whether it is every row in order, and so needs no ids beside it."""
    notes: list[Note]

    def __post_init__(self) -> None:
        check_whole_rows(self.source, "printing, exporting and Arrow", self.table.entry.key)

    @property
    def width(self) -> int:
        return self.source.width

    @cached_property
    def count(self) -> int:
        if isinstance(self.parts, RowIds):
            return self.parts.count()
        return sum(len(ids) for ids, _ in self.parts)

    def ids(self) -> Iterator[NDArray]:
        return (as_array(ids) for ids, _ in self._cut(MOST_STRINGS, MOST_STRINGS))

    def rows(self) -> Iterator[NDArray]:
        return (as_array(rows) for _, rows in self._cut(MOST_STRINGS, MOST_STRINGS))

    def batches(self, max_bytes: int | None = None) -> Iterator[Batch]:
        row_bytes = 8 + self.width * dtypes.readable(self.source.dtype).itemsize
        height = max(1, min((max_bytes or BATCH_BYTES) // row_bytes, MOST_STRINGS))
        parts = self._cut(max(1, BATCH_BYTES // row_bytes), max(1, GATHER_BYTES // row_bytes))
        for is_large, run in groupby(parts, lambda part: len(part[0]) * row_bytes > BATCH_BYTES):
            for ids, values in map(self._read, run) if is_large else map_ahead(self._read, run):
                for start in range(0, len(ids), height):
                    yield Batch(ids[start : start + height], values[start : start + height].copy())
                del values  # or two fetches would be held at once

    def readable(self, batch: Batch) -> NDArray:
        return dtypes.to_readable(batch.values, self.source.dtype)

    def _cut(self, in_order: int, scattered: int) -> Iterator[IdsAndRows]:
        """Into parts of up to that many rows."""
        if isinstance(self.parts, RowIds):
            yield from self.parts.in_row_order(in_order)
            return
        for ids, rows in self.parts:
            height = in_order if isinstance(rows, range) else scattered
            for start in range(0, len(ids), height):
                yield ids[start : start + height], rows[start : start + height]

    def _read(self, part: IdsAndRows) -> Batch:
        ids, rows = part
        stored = np.ascontiguousarray(read_chosen(self.source, rows), dtypes.stored(self.source.dtype))
        return Batch(as_array(ids), stored.reshape(len(ids), self.width))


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
    every_row = Selection(table, "weight", source, id_name, ids, ids.are_strings, is_whole=False, notes=[])
    dtype = dtypes.readable(dtypes.state_dtype(source.dtype))  # DuckDB has no 16-bit floats
    records = Records((id_name, "weight"), ids.are_strings, source, dtype, provenance(table, source))
    batches = (records.batch(batch.ids, every_row.readable(batch)) for batch in every_row.batches())
    return records.arrow.RecordBatchReader.from_batches(records.schema, batches)
