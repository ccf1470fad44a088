"""Rows and their ids in batches: as arrays, and as Arrow records for DuckDB, Polars and Parquet."""

import math
from collections.abc import Callable, Iterator, Mapping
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
from embzarr.format.entries import COLUMNS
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
_OWN_NAMES = ("id", "row", "hashed_id", "weight", "id_offsets", "id_bytes")

IdsAndRows = tuple[Rows, Rows]


class Batch(NamedTuple):
    ids: NDArray
    values: NDArray
    """One row per id, in the stored type."""
    columns: Mapping[str, NDArray]
    """In the type that NumPy reads return."""


def widened_type(dtype: str) -> np.dtype[Any]:
    """For DuckDB and Spark, which have no 16-bit floats."""
    return dtypes.readable(dtypes.state_dtype(dtype))


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows of a table's weight or of one optimizer slot, read a batch at a time."""

    table: StoredEntry
    name: str
    """The slot's name, or "weight"."""
    source: ArraySource
    id_name: str
    parts: list[IdsAndRows] | RowIds
    """A table's `RowIds` stand for all of its rows that have an id."""
    id_type: np.dtype[Any]
    is_whole: bool
    """Whether it is every row in order, and so needs no ids beside it."""
    notes: list[Note]

    def __post_init__(self) -> None:
        check_whole_rows(self.source, "printing, exporting and Arrow", self.table.entry.key)

    @property
    def width(self) -> int:
        return self.source.width

    @property
    def are_strings(self) -> bool:
        return self.id_type.kind == "O"

    @cached_property
    def columns(self) -> dict[str, ArraySource]:
        """The table's, which go with its weights. A name that a file may need for itself gets a prefix."""
        columns = self.table.columns() if self.name == "weight" else {}
        return {
            COLUMNS + name if name in _OWN_NAMES or name.isdigit() else name: source
            for name, source in columns.items()
        }

    def column(self, name: str) -> Iterator[NDArray]:
        """In its stored type."""
        return (read_chosen(self.columns[name], rows) for _, rows in self.cut(MOST_STRINGS, MOST_STRINGS))

    @cached_property
    def count(self) -> int:
        if isinstance(self.parts, RowIds):
            return self.parts.count()
        return sum(len(ids) for ids, _ in self.parts)

    def ids(self) -> Iterator[NDArray]:
        parts = self.cut(MOST_STRINGS, MOST_STRINGS)
        return (as_array(ids).astype(self.id_type, copy=False) for ids, _ in parts)

    def rows(self) -> Iterator[NDArray]:
        return (as_array(rows) for _, rows in self.cut(MOST_STRINGS, MOST_STRINGS))

    def batches(self, max_bytes: int | None = None) -> Iterator[Batch]:
        row_bytes = 8 + self.width * dtypes.readable(self.source.dtype).itemsize
        height = max(1, min((max_bytes or BATCH_BYTES) // row_bytes, MOST_STRINGS))
        parts = self.cut(max(1, BATCH_BYTES // row_bytes), max(1, GATHER_BYTES // row_bytes))
        for is_large, run in groupby(parts, lambda part: len(part[0]) * row_bytes > BATCH_BYTES):
            for ids, values, columns in map(self.read, run) if is_large else map_ahead(self.read, run):
                for start in range(0, len(ids), height):
                    part = slice(start, start + height)
                    cut_columns = {name: each[part] for name, each in columns.items()}
                    yield Batch(ids[part], values[part].copy(), cut_columns)
                del values  # or two fetches would be held at once

    def readable(self, batch: Batch) -> NDArray:
        return dtypes.to_readable(batch.values, self.source.dtype)

    def cut(self, in_order: int, scattered: int) -> Iterator[IdsAndRows]:
        """Into parts of up to `in_order` rows where they are consecutive, and else of up to `scattered`."""
        if isinstance(self.parts, RowIds):
            yield from self.parts.in_row_order(in_order)
            return
        for ids, rows in self.parts:
            height = in_order if isinstance(rows, range) else scattered
            for start in range(0, len(ids), height):
                yield ids[start : start + height], rows[start : start + height]

    def read(self, part: IdsAndRows) -> Batch:
        ids, rows = part
        stored = np.ascontiguousarray(read_chosen(self.source, rows), dtypes.stored(self.source.dtype))
        columns = {
            name: dtypes.to_readable(read_chosen(source, rows), source.dtype)
            for name, source in self.columns.items()
        }
        ids = as_array(ids).astype(self.id_type, copy=False)
        return Batch(ids, stored.reshape(len(ids), self.width), columns)


class Records:
    """Makes batches with a column of ids, a column of fixed-size lists, and the table's own columns."""

    def __init__(self, selection: Selection, name: str, stored_as: Callable[[str], np.dtype[Any]]) -> None:
        """`name` is that of the lists. `stored_as` gives the type in the records for each of ours."""
        arrow = self.arrow = import_extra("pyarrow", "parquet", "Arrow or Parquet")
        self._selection, self._key, source = selection, selection.table.entry.key, selection.source
        if not source.width:
            raise UsageError("Arrow and Parquet cannot hold rows of no values; use .npy", table=self._key)
        self._dtype = stored_as(source.dtype)
        self._columns = {column: stored_as(each.dtype) for column, each in selection.columns.items()}
        element = arrow.field("element", arrow.from_numpy_dtype(self._dtype), False)
        id_type = arrow.string() if selection.are_strings else arrow.from_numpy_dtype(selection.id_type)
        types = {
            selection.id_name: id_type,
            name: arrow.list_(element, source.width),
            **{column: arrow.from_numpy_dtype(dtype) for column, dtype in self._columns.items()},
        }
        fields = [arrow.field(*each, False) for each in types.items()]
        self.schema = arrow.schema(fields, provenance(selection.table, source))

    def batch(self, batch: Batch) -> Any:
        flat = self._flat(self._selection.readable(batch).astype(self._dtype, copy=False))
        lists = self.arrow.FixedSizeListArray.from_arrays(flat, type=self.schema.field(1).type)
        columns = (self._flat(batch.columns[name].astype(dtype)) for name, dtype in self._columns.items())
        return self.arrow.RecordBatch.from_arrays(
            [self._flat(batch.ids), lists, *columns], schema=self.schema
        )

    def extra(self, values: NDArray) -> Any:
        """A further column: of numbers if each row has one, and else of fixed-size lists."""
        flat, width = self._flat(np.ascontiguousarray(values)), math.prod(values.shape[1:])
        return flat if width == 1 else self.arrow.FixedSizeListArray.from_arrays(flat, width)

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
    every_row = Selection(table, "weight", source, id_name, ids, ids.dtype, is_whole=False, notes=[])
    records = Records(every_row, "weight", widened_type)
    batches = map(records.batch, every_row.batches())
    return records.arrow.RecordBatchReader.from_batches(records.schema, batches)
