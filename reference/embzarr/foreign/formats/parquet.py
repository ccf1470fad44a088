"""Parquet with ids and a column of vectors, or one for each dimension, in one file or in several."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.foreign.contents import ByRank, Format, Ids, LazyLeaves, SourceContents, SourceFiles
from embzarr.foreign.files import ByteRange, Files, FileView, TemporaryStore, Unpacked, damaged, parsing
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS
from embzarr.format.geometry import Shape
from embzarr.format.names import is_safe
from embzarr.messages import Note, import_extra, listed, unknown_name
from embzarr.rows.id_index import in_batches

_SUFFIX = ".parquet"
_OWN_KEY = b"embzarr.table"
_PANDAS_INDEX = "__index_level_0__"
_BUFFER_BYTES = 2**20
_BATCH_VALUES = 2**18


def _recognises(files: Files, name: str, head: bytes) -> bool:
    return head.startswith(b"PAR1") and not head[4:5].isalnum() and head[4:5] != b" "  # PAR1 is a word too


def _read(source: SourceFiles) -> SourceContents:
    """A single column of vectors is named after the source. Several keep their own names."""
    files, names, name, id_column, temporary = source
    dataset = _Dataset(files, names)
    columns = dict(zip(dataset.schema.names, dataset.schema.types, strict=True))
    vectors = [column for column, kind in columns.items() if dataset.is_vector(kind)]
    spread = {} if vectors else _spread_vectors(dataset, columns)
    if not vectors and not spread:
        found = ", ".join(f"{column!r} ({kind})" for column, kind in list(columns.items())[:8])
        message = "no column holds lists of numbers, and none are numbered as the dimensions of a vector are"
        raise UsageError(f"{message}; there are {found}", file=names[0])
    taken = {*vectors, *(column for each in spread.values() for column in each)}
    others = {column: kind for column, kind in columns.items() if column not in taken}
    own_key = (dataset.schema.metadata or {}).get(_OWN_KEY)
    index_name = dataset.ranges[0].name if dataset.ranges else None
    if id_column is None:
        id_column = _id_column(dataset, others, index_name)
    elif id_column not in (*others, index_name):
        raise unknown_name(f"column of ids in {names[0]}", id_column, others)
    named = {each.removeprefix(COLUMNS): each for each in others if each not in (id_column, _PANDAS_INDEX)}
    kept = {}
    for plain_name, column in named.items():
        if is_safe(plain_name) and (array := _column(dataset, column, temporary)):
            kept[plain_name] = array
    left_out = [each for each in others if each != id_column and each.removeprefix(COLUMNS) not in kept]
    text = "left out, as it is neither the vectors, their ids, nor a number in each row under a plain name"
    leaves: LazyLeaves = {(each,): cache(partial(_vectors, dataset, each, temporary)) for each in vectors}
    leaves |= {(key,): cache(partial(_joined, dataset, each, temporary)) for key, each in spread.items()}
    name = own_key.decode(errors="replace") if own_key else name
    return SourceContents(
        "Parquet",
        files,
        names[0],
        leaves,
        table_name=name if len(leaves) == 1 else None,
        ids=partial(_ids, dataset, id_column, bool(own_key)),
        columns=kept,
        notes=[Note(each, text) for each in left_out],
    )


FORMAT = Format(_read, _recognises, (_SUFFIX,), parts_in=lambda files: files.ending_in(_SUFFIX))


class _Range(NamedTuple):
    """pandas stores an index of evenly spaced integers in the file's metadata, and in no column."""

    name: str | None
    ids: range


def _pandas_range(file: Any) -> _Range | None:
    described = json.loads((file.schema_arrow.metadata or {}).get(b"pandas", "{}"))
    match described.get("index_columns"):
        case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
            if len(ids := range(start, stop, step)) == file.metadata.num_rows:  # else rows were cut since
                return _Range(None if name is None else str(name), ids)
    return None


class _Dataset:
    def __init__(self, files: Files, names: Sequence[str]) -> None:
        self.arrow = import_extra("pyarrow", "parquet", "Parquet")
        self._parquet = import_extra("pyarrow.parquet", "parquet", "Parquet")
        self._files, self.names, self.rows = files, names, 0
        ranges = []
        for name in names:
            with self._open(name) as file:
                if name == names[0]:
                    self.schema = file.schema_arrow
                if not file.schema_arrow.equals(self.schema):
                    raise damaged(name, f"its columns differ from those of {names[0]}")
                self.rows += file.metadata.num_rows
                ranges.append(_pandas_range(file))
        self.ranges = [each for each in ranges if each] if all(ranges) else []
        if len(set(self.schema.names)) < len(self.schema.names):
            raise damaged(names[0], "two of its columns have one name")

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with parsing(name):
            try:
                with self._parquet.ParquetFile(FileView(self._files, name), **options) as file:
                    yield file
            except OSError as error:  # pyarrow's word for most damage; a failed read is a StorageError by now
                raise ValueError(str(error)) from None

    def is_vector(self, kind: Any) -> bool:
        types = self.arrow.types
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        numbers = (types.is_floating, types.is_integer, types.is_boolean)
        return bool(is_list) and any(is_number(kind.value_type) for is_number in numbers)

    def could_be_ids(self, kind: Any) -> bool:
        types = self.arrow.types
        kind = kind.value_type if types.is_dictionary(kind) else kind
        return bool(types.is_integer(kind) or "string" in str(kind).partition("<")[0])

    def batches(self, column: str, rows: int) -> Iterator[tuple[str, int, Any]]:
        return ((name, start, batch.column(column)) for name, start, batch in self.records([column], rows))

    def records(self, columns: list[str], rows: int) -> Iterator[tuple[str, int, Any]]:
        """Each batch with its file, and the row of that file at which it starts."""
        for name in self.names:
            with self._open(name) as file:
                start = 0
                for group in range(file.num_row_groups):  # one reader would keep every group's buffers
                    for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                        yield name, start, batch
                        start += len(batch)
                if start != file.metadata.num_rows:
                    raise ValueError(f"it has {start:,} rows, and its footer says {file.metadata.num_rows:,}")


def _id_column(dataset: _Dataset, columns: dict[str, Any], index_name: str | None) -> str | None:
    if "id" in (*columns, index_name):
        return "id"
    found = [column for column, kind in columns.items() if dataset.could_be_ids(kind)]
    if index_name and index_name not in columns:
        found.append(index_name)
    found = [column for column in found if column != _PANDAS_INDEX] or found
    if len(found) > 1:
        raise UsageError(f"{listed(found)} could be the ids; name one with ids=", file=dataset.names[0])
    return found[0] if found else None


def _ids(dataset: _Dataset, column: str | None, is_our_export: bool) -> Ids | None:
    if not dataset.rows:
        return None
    if column is None or column not in dataset.schema.names:
        ranges = [each.ids for each in dataset.ranges]
        if column is None and all(each == range(len(each)) for each in ranges):
            return None
        parts = (part for each in ranges for part in in_batches(each))
        return (np.arange(part.start, part.stop, part.step) for part in parts)
    # An export of a table that has no ids numbers its rows.
    if is_our_export and _are_row_numbers(_id_batches(dataset, column)):
        return None
    return _id_batches(dataset, column)


def _id_batches(dataset: _Dataset, column: str) -> Iterator[NDArray]:
    for file, start, batch in dataset.batches(column, _BATCH_VALUES):
        _refuse_first(batch.is_null(), file, start, f"has no id in {column!r}")
        yield batch.to_numpy(zero_copy_only=False)


def _are_row_numbers(batches: Iterator[NDArray]) -> bool:
    start = 0
    for batch in batches:
        if not np.array_equal(batch, np.arange(start, start + len(batch))):
            return False
        start += len(batch)
    return True


def _dtype_of(kind: Any, column: str) -> str:
    return dtypes.logical_name(np.dtype(kind.to_pandas_dtype()), column)


def _array_of(values: Unpacked, shape: Shape, dtype: str, dataset: _Dataset) -> ForeignArray:
    length = math.prod(shape) * dtypes.stored(dtype).itemsize
    return ForeignArray.contiguous(shape, dtype, ByteRange(values, dataset.names[0], 0, length))


def _column(dataset: _Dataset, column: str, temporary: TemporaryStore) -> ForeignArray | None:
    """None unless it has a number in each row."""
    types, kind = dataset.arrow.types, dataset.schema.field(column).type
    if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        return None
    if any(batch.null_count for *_, batch in dataset.batches(column, _BATCH_VALUES)):
        return None
    blocks = (
        each.to_numpy(zero_copy_only=False).tobytes() for *_, each in dataset.batches(column, _BATCH_VALUES)
    )
    return _array_of(Unpacked(temporary, blocks), (dataset.rows,), _dtype_of(kind, column), dataset)


def _vectors(dataset: _Dataset, column: str, temporary: TemporaryStore) -> ByRank:
    kind = dataset.schema.field(column).type
    dtype = _dtype_of(kind.value_type, column)
    first = next((batch[0] for *_, batch in dataset.batches(column, 1) if len(batch)), None)
    width = getattr(kind, "list_size", len(first) if first is not None and first.is_valid else 0)
    values = Unpacked(temporary, _blocks(dataset, column, width, dtype))
    if not dataset.rows or not width:
        values.unpack()  # nothing will read it, and so check that the other rows are empty too
    return {0: _array_of(values, (dataset.rows, width), dtype, dataset)}


def _blocks(dataset: _Dataset, column: str, width: int, dtype: str) -> Iterator[bytes]:
    for file, start, batch in dataset.batches(column, max(1, _BATCH_VALUES // (width or 2**10))):
        _refuse_first(batch.is_null(), file, start, f"has no vector in {column!r}")
        fault = f"does not have {width} values in {column!r}, as the first has"
        _refuse_first(np.asarray(batch.value_lengths()) != width, file, start, fault)
        values = batch.flatten()
        if values.null_count:
            has_null = np.asarray(values.is_null()).reshape(-1, width).any(axis=1)
            _refuse_first(has_null, file, start, f"has a null among its values in {column!r}")
        yield values.to_numpy(zero_copy_only=False).astype(dtypes.stored(dtype), copy=False).tobytes()


def _spread_vectors(dataset: _Dataset, columns: dict[str, Any]) -> dict[str, list[str]]:
    """Columns such as `0`, `1`, `2` or `dim_1`, `dim_2`, in order, by how their names begin."""
    types, series = dataset.arrow.types, defaultdict(list)
    for column, kind in columns.items():
        numbered = re.fullmatch(r"(.*?)([0-9]{1,9})", column, re.DOTALL)
        if numbered and (types.is_floating(kind) or types.is_integer(kind)):
            series[numbered[1]].append((int(numbered[2]), column))
    found = {}
    for start, members in series.items():
        if len(members) < 2:
            continue
        members.sort()
        numbers, names = [number for number, _ in members], [column for _, column in members]
        if numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise UsageError(
                f"the numbers of the columns {listed(names)} have a gap or a repeat", file=dataset.names[0]
            )
        if len({columns[column] for column in names}) > 1:
            raise UsageError(f"the columns {listed(names)} have different types", file=dataset.names[0])
        found[start.rstrip("_-. ") or "vectors"] = names
    floats = [column for column, kind in columns.items() if types.is_floating(kind)]
    is_all_but_the_ids = (
        len(floats) > 1 and len(columns) <= len(floats) + 1 and len({columns[each] for each in floats}) == 1
    )
    if not found and is_all_but_the_ids:
        return {"vectors": floats}
    return found


def _joined(dataset: _Dataset, columns: list[str], temporary: TemporaryStore) -> ByRank:
    dtype = _dtype_of(dataset.schema.field(columns[0]).type, columns[0])

    def blocks() -> Iterator[bytes]:
        for file, start, batch in dataset.records(columns, max(1, _BATCH_VALUES // len(columns))):
            for column in columns:
                if batch.column(column).null_count:
                    _refuse_first(batch.column(column).is_null(), file, start, f"has a null in {column!r}")
            rows = np.stack([batch.column(each).to_numpy() for each in columns], 1)
            yield rows.astype(dtypes.stored(dtype)).tobytes()

    return {0: _array_of(Unpacked(temporary, blocks()), (dataset.rows, len(columns)), dtype, dataset)}


def _refuse_first(wrong: Any, file: str, start: int, fault: str) -> None:
    if (wrong := np.asarray(wrong)).any():
        raise InvalidCheckpointError(f"row {start + wrong.argmax():,} {fault}", file=file)
