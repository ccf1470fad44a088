"""The real id of each row: what the format holds for that, or the part of the source that `--ids` names."""

from dataclasses import replace

from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.foreign.contents import Contents, Ids, KeyPath, dotted
from embzarr.foreign.importing.sections import is_array, one_array, one_value
from embzarr.format import dtypes
from embzarr.messages import unknown_name
from embzarr.rows.given_ids import IndexedIds, index_ids


def with_named_ids(contents: Contents, name: str | None) -> Contents:
    """The named leaf becomes the ids. Parquet's reader has already chosen its column by this name."""
    if name is None or contents.tool == "Parquet":
        return contents
    if contents.ids:
        raise UsageError("the words of this file are its ids; leave out --ids", file=contents.index_file)
    paths = {dotted(path): path for path in contents.leaves}
    if name not in paths:
        raise unknown_name(f"array or list in {contents.index_file}", name, paths)
    others = {path: load for path, load in contents.leaves.items() if path != paths[name]}
    return replace(contents, leaves=others, ids=lambda: _leaf_as_ids(contents, paths[name]))


def _leaf_as_ids(contents: Contents, path: KeyPath) -> Ids:
    copies, name = contents.load(path), dotted(path)
    if not is_array(copies):
        ids: Ids = one_value(name, {(): copies})
        if not isinstance(ids, list | tuple):
            raise InvalidCheckpointError(f"it is no list or array of ids, but {ids!r:.80}", table=name)
        return ids
    array = one_array(name, copies)
    if len(array.tensor_shape) != 1 or array.dtype in dtypes.FLOATS:
        message = f"ids are one axis of integers or strings, and this is {array.tensor_shape} {array.dtype}"
        raise UsageError(message, table=name)
    values = array.read(array.whole)
    array.check()
    return values


def indexed_ids(contents: Contents, rows: dict[str, int]) -> IndexedIds | None:
    """`rows` has the height of each table that is to get them. Nothing in a source marks a row as spare."""
    if not contents.ids or (ids := contents.ids()) is None:
        return None
    indexed = None
    for key, count in rows.items():
        try:
            indexed = _one_for_each_row(ids, count, key, indexed)
        except UsageError as error:
            raise InvalidCheckpointError(error.message, table=key, file=contents.index_file) from None
    return indexed


def _one_for_each_row(ids: Ids, rows: int, key: str, indexed: IndexedIds | None) -> IndexedIds:
    indexed = index_ids(ids, None, key) if indexed is None else indexed
    if len(ids) != rows:
        raise UsageError(f"there are {len(ids):,} ids for {rows:,} rows; each row needs one")
    if indexed.record.count < rows:
        raise UsageError(f"the id of row {indexed.present(rows).argmin():,} is null; each row needs one")
    return indexed
