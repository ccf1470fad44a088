"""The ids of a source's tables: from its format, a named leaf, a file, or beside a virtual table."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from embzarr.array.spool import Spool
from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.foreign.contents import Ids, KeyPath, SourceContents, dotted, id_batches, one_value
from embzarr.foreign.files import TemporaryStore
from embzarr.foreign.importing.options import ImportReport
from embzarr.foreign.importing.sections import Sections
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.messages import unknown_name
from embzarr.rows.given_ids import without_spare_rows
from embzarr.rows.id_files import IdFileReader
from embzarr.rows.id_index import BuiltIds, build_ids, in_batches
from embzarr.storage import Location


class RowsAndIds(NamedTuple):
    ids: BuiltIds | None
    columns: Mapping[str, ForeignArray]


def built_ids(batches: Ids, rows: int, key: str, file: str, spool: Spool) -> BuiltIds:
    """Nothing in a source marks a row as spare, so each needs an id."""
    given, first_null = 0, None

    def counted() -> Iterator[object]:
        nonlocal given, first_null
        for batch in batches:
            present, found = without_spare_rows(batch, key)
            if first_null is None and not present.all():
                first_null = given + int(present.argmin())
            given += len(present)
            yield found

    try:
        ids = build_ids(counted(), key, spool)
    except UsageError as error:
        if error.table != key:  # it is about where the ids are, and not about them
            raise
        raise InvalidCheckpointError(error.message, table=key, file=file) from None
    _check_count(given, rows, key, file)
    if first_null is not None:
        message = f"the id of row {first_null:,} is null; each row needs one"
        raise InvalidCheckpointError(message, table=key, file=file)
    return ids


def _check_count(ids: int, rows: int, key: str, file: str) -> None:
    if ids != rows:
        message = f"there are {ids:,} ids for {rows:,} rows; each row needs one"
        raise InvalidCheckpointError(message, table=key, file=file)


def _checked_batches(ids: ForeignArray) -> Ids:
    yield from id_batches(ids)
    ids.check()


def _of_virtual_table(
    key: str,
    rows: int,
    paths: Mapping[str, KeyPath],
    contents: SourceContents,
    spool: Spool,
    report: ImportReport,
) -> RowsAndIds:
    arrays = {name: contents.load(path).replica(dotted(path)) for name, path in paths.items()}
    if buckets := arrays.pop("bucket", None):
        if (total := int(buckets.checked_values().sum())) != rows:
            raise InvalidCheckpointError(
                f"its buckets count {total:,} ids, and it has {rows:,} rows", table=key
            )
        report.notes.add(
            dotted(paths["bucket"]), f"left out, as the ids give the sizes of its {buckets.size:,} buckets"
        )
    for name, array in arrays.items():
        if array.tensor_shape not in ((rows,), (rows, 1)):
            message = f"its {name} has the shape {array.tensor_shape}, and the table {rows:,} rows"
            raise InvalidCheckpointError(message, table=key, file=contents.index_file)
    columns = {name: each.column(0) if each.tensor_shape[1:] else each for name, each in arrays.items()}
    ids = built_ids(_checked_batches(columns.pop("weight_id")), rows, key, contents.index_file, spool)
    return RowsAndIds(ids, columns)


def with_named_ids(contents: SourceContents, name: str | None) -> SourceContents:
    """In a format that has no place for ids, the named leaf becomes them."""
    if name is None or contents.ids:
        return contents
    paths = {dotted(path): path for path in contents.leaves}
    if name not in paths:
        raise unknown_name(f"array or list in {contents.index_file}", name, paths)
    others = {path: load for path, load in contents.leaves.items() if path != paths[name]}
    return replace(contents, leaves=others, ids=lambda: _leaf_as_ids(contents, paths[name]))


def with_ids_of_file(
    contents: SourceContents, file: Location, rows: int, report: ImportReport
) -> SourceContents:
    if contents.ids and contents.ids() is not None:
        raise UsageError("the source has ids of its own; leave out ids_file=")
    name = os.fsdecode(file)
    reader = IdFileReader(name, "id", 2**64, None)

    def batches() -> Ids:
        yield from reader.read_one_per_row(rows)
        report.notes += reader.notes

    return replace(contents, ids=batches, index_file=name)


def _leaf_as_ids(contents: SourceContents, path: KeyPath) -> Ids:
    copies, name = contents.load(path), dotted(path)
    if not copies.is_array:
        ids = one_value(name, {(): copies})
        if not isinstance(ids, list | tuple):
            raise InvalidCheckpointError(f"it is no list or array of ids, but {ids!r:.80}", table=name)
        return in_batches(ids)
    array = copies.replica(name)
    if len(array.tensor_shape) != 1 or array.dtype in dtypes.FLOATS:
        message = f"ids are one axis of integers or strings, and this is {array.tensor_shape} {array.dtype}"
        raise UsageError(message, table=name)
    return _checked_batches(array)


def ids_of_tables(
    contents: SourceContents, sections: Sections, temporary: TemporaryStore, report: ImportReport
) -> dict[str, RowsAndIds]:
    """A source's ids and columns go to every table that has none of its own."""
    batches = contents.ids() if contents.ids else None
    ids, found = None, {}
    for key, copies in sections.tables.items():
        rows = copies.first.shape[0]
        if key in sections.virtual:
            found[key] = _of_virtual_table(
                key, rows, sections.virtual[key], contents, temporary.spool, report
            )
            continue
        if batches is not None and not ids:
            ids = built_ids(batches, rows, key, contents.index_file, temporary.spool)
        if ids:
            _check_count(ids.record.count, rows, key, contents.index_file)
        found[key] = RowsAndIds(ids, contents.columns)
    return found
