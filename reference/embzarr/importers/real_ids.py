"""The real id of each row: what the format holds for that, or the part of the source that `--ids` names."""

from dataclasses import replace

from embzarr.checkpoint.given_ids import IndexedIds, index_ids
from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.format import dtypes
from embzarr.importers.contents import Contents, Ids, KeyPath, dotted
from embzarr.importers.options import ImportReport
from embzarr.importers.state_dict import is_array, one_array, one_value
from embzarr.messages import unknown_name


def with_named_ids(contents: Contents, name: str | None, report: ImportReport) -> Contents:
    """The named leaf becomes the ids. Parquet's reader has already chosen its column by this name."""
    if name is None or contents.tool == "Parquet":
        return contents
    if contents.ids:
        raise UsageError("the words of this file are its ids; leave out --ids", file=contents.index_file)
    paths = {dotted(path): path for path in contents.leaves}
    if name not in paths:
        raise unknown_name(f"array or list in {contents.index_file}", name, paths)
    others = {path: load for path, load in contents.leaves.items() if path != paths[name]}
    return replace(contents, leaves=others, ids=lambda: _leaf_as_ids(contents, paths[name], report))


def _leaf_as_ids(contents: Contents, path: KeyPath, report: ImportReport) -> Ids:
    copies, name = contents.load(path), dotted(path)
    if not is_array(copies):
        ids: Ids = one_value(name, {(): copies}, report)
        return ids
    array = one_array(name, copies, report, may_differ=False)
    if len(array.tensor_shape) != 1 or array.dtype in dtypes.FLOATS:
        message = f"ids are one axis of integers or strings, and this is {array.tensor_shape} {array.dtype}"
        raise UsageError(message, table=name)
    values = array.read(array.whole)
    array.check()
    return values


def indexed_ids(contents: Contents, rows: dict[str, int]) -> IndexedIds | None:
    """`rows` has the height of each table that is to get them."""
    if not contents.ids or (ids := contents.ids()) is None:
        return None
    indexed = None
    for key, count in rows.items():
        try:
            indexed = index_ids(ids if indexed is None else indexed, count, key)
        except UsageError as error:
            raise InvalidCheckpointError(error.message, table=key, file=contents.index_file) from None
    return indexed
