"""Make a managed-collision table's id map from its module's buffers."""

from collections.abc import Mapping
from typing import Any

from embzarr.checkpoint.tree import Tree
from embzarr.errors import InvalidCheckpointError
from embzarr.foreign import id_map_keys as keys
from embzarr.foreign.contents import Contents, ForeignArray, KeyPath, dotted
from embzarr.foreign.importing.options import ImportReport
from embzarr.foreign.importing.sections import is_array, one_array, plain, shards_of
from embzarr.format.entries import TABLES
from embzarr.format.geometry import Box
from embzarr.format.row_space import HASHED, INT64, RAW_IDS, SORTED, IdMap

_CONSTANTS = (keys.SEGMENTS, "_mch_slots", "_delimiter")
"""A module works these out for itself."""


def read_id_map(
    key: str, weight: ForeignArray, paths: Mapping[str, KeyPath], contents: Contents, report: ImportReport
) -> tuple[IdMap, dict[str, ForeignArray]]:
    """The map, and its arrays by name."""
    buffers = {}
    for name, path in paths.items():
        if name not in _CONSTANTS and is_array(copies := contents.load(path)):
            buffers[name] = one_array(dotted(path), copies)
    rows = weight.shape[0]
    bounds = tuple(sorted({box.offsets[0] for box, _ in shards_of(weight, (), contents)} | {0, rows}))
    parameters: dict[str, Any] = {"input_hash_size": None}
    if keys.HASHED_BUFFERS[RAW_IDS] in buffers:
        scheme, free_id, arrays = HASHED, -1, _hashed_arrays(buffers)
        parameters["buckets"] = buckets = _number(key, buffers.pop(keys.BUCKETS, None))
        if buckets and buckets > 0 and rows and not rows % buckets:
            bounds = tuple(range(0, rows + 1, rows // buckets))
        buffers.pop(keys.ITERATION, None)
        report.notes.add(key, "no input_hash_size was recorded; give the model the one that it had")
    else:
        scheme, free_id, arrays = SORTED, INT64[-1], _sorted_arrays(buffers)
        current_iter = _number(key, buffers.pop(keys.ITERATION, None)) or 0
        parameters |= {"current_iter": current_iter, "hashes_input": False}
        report.notes.add(
            key, "the source does not say if an input_hash_func changed its ids; none is assumed"
        )
    for name, array in arrays.items():
        if array.tensor_shape != (rows,):
            message = f"its id map's {name!r} has the shape {array.tensor_shape}, and the table {rows} rows"
            raise InvalidCheckpointError(message, table=key, file=contents.index_file)
    for name in buffers:
        report.notes.add(dotted(paths[name]), "left out, as it is no part of the id map")
    types = {name: array.dtype for name, array in arrays.items()}
    return IdMap(scheme, bounds, free_id, types, parameters), arrays


def _sorted_arrays(buffers: dict[str, ForeignArray]) -> dict[str, ForeignArray]:
    """Takes them out of `buffers`."""
    names = {buffer: name for name, buffer in keys.SORTED_BUFFERS.items()}
    return {
        names.get(buffer, buffer.removeprefix(keys.SORTED_PREFIX)): buffers.pop(buffer)
        for buffer in list(buffers)
        if buffer.startswith(keys.SORTED_PREFIX)
    }


def _hashed_arrays(buffers: dict[str, ForeignArray]) -> dict[str, ForeignArray]:
    """Takes them out of `buffers`. A map that never evicts has no metadata, or an empty one."""
    arrays = {}
    for name, buffer in keys.HASHED_BUFFERS.items():
        if (array := buffers.pop(buffer, None)) and array.size:
            arrays[name] = _column(array, 0) if array.shape[1:] == (1,) else array
    if (runtime := buffers.pop(keys.RUNTIME_META_BUFFER, None)) and len(runtime.shape) == 2 and runtime.size:
        arrays |= {f"{keys.RUNTIME_META}{i}": _column(runtime, i) for i in range(runtime.shape[1])}
    return arrays


def _column(matrix: ForeignArray, column: int) -> ForeignArray:
    rows, parts = matrix.shape[0], []
    for stored in matrix.filled:
        if (box := stored.box.overlap(Box((0, column), (rows, 1)))).volume:
            parts.append(stored.part(box).placed_at(Box(box.offsets[:1], box.sizes[:1]), stored.strides[:1]))
    return ForeignArray((rows,), matrix.dtype, parts)


def _number(key: str, array: ForeignArray | None) -> int | None:
    value = plain(key, array)
    while isinstance(value, list) and value:
        value = value[0]
    return value if type(value) is int else None


def check_id_maps(tree: Tree, index_file: str) -> None:
    """Read back what was written, as a map whose shards do not fit their rows would lose ids in silence."""
    for stored in tree.entries(tree.index(TABLES)):
        if stored.entry.row_space.has_slots and (row_ids := stored.row_ids()):
            try:
                for check, _ in row_ids.checks():
                    check()
            except InvalidCheckpointError as error:
                message = f"its id map is damaged, or was loaded under other shards: {error.message}"
                raise InvalidCheckpointError(
                    message, table=stored.entry.key, file=index_file, rows=error.rows
                ) from None
