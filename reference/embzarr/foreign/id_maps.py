"""Id maps from and to the buffers that TorchRec's managed-collision modules have in a state dict."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.foreign.contents import KeyPath, Notes, SourceContents, dotted, plain
from embzarr.foreign.tensors import ForeignArray, LazyTensor
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES
from embzarr.format.geometry import Box
from embzarr.format.row_space import HASHED, INT64, RAW_IDS, ROWS, SORTED, IdMap

_SORTED_PREFIX = "_mch_"
"""Starts the buffers of a sorted map. The rest is the array's name, but for those in `_SORTED_BUFFERS`."""
_SORTED_BUFFERS = {RAW_IDS: "_mch_sorted_raw_ids", ROWS: "_mch_remapped_ids_mapping"}
_HASHED_BUFFERS = {RAW_IDS: "_hash_zch_identities", "metadata": "_hash_zch_metadata"}
_RUNTIME_META_BUFFER, _RUNTIME_META = "_hash_zch_runtime_meta", "runtime_meta_"
_ITERATION, _SEGMENTS, _BUCKETS = "_current_iter_tensor", "_output_segments_tensor", "_hash_zch_bucket"
_CONSTANTS = (_SEGMENTS, "_mch_slots", "_delimiter")
"""A module works these out for itself."""
_SEGMENTS_LENGTH = 1025
"""TorchRec pads the bounds of a sorted map's shards to this."""

_MODULES = "_managed_collision_collection._managed_collision_modules."
_TABLE = re.compile(r"(|.*\.)_embedding_module\.(?:embedding_bags|embeddings)\.([^.]+)\.weight", re.DOTALL)
_BUFFER = re.compile(rf"((?:.*\.)?{re.escape(_MODULES)}[^.]+\.)(.+)", re.DOTALL)


def _module_prefix(table_key: str) -> str | None:
    """What the keys of a table's id map would start with."""
    match = _TABLE.fullmatch(table_key)
    return f"{match[1]}{_MODULES}{match[2]}." if match else None


def id_map_leaves(paths: Iterable[KeyPath]) -> dict[KeyPath, dict[str, KeyPath]]:
    """For each table that has a map of a known scheme, its module's buffers by name."""
    modules: dict[KeyPath, dict[str, KeyPath]] = {}
    tables = {}
    for path in paths:
        if match := _BUFFER.fullmatch(str(path[-1])):
            modules.setdefault((*path[:-1], match[1]), {})[match[2]] = path
        elif prefix := _module_prefix(str(path[-1])):
            tables[path] = (*path[:-1], prefix)
    found = {table: modules.get(module, {}) for table, module in tables.items()}
    return {
        table: buffers
        for table, buffers in found.items()
        if _HASHED_BUFFERS[RAW_IDS] in buffers or buffers.keys() >= set(_SORTED_BUFFERS.values())
    }


def read_id_map(
    key: str, weight: ForeignArray, paths: Mapping[str, KeyPath], contents: SourceContents, notes: Notes
) -> tuple[IdMap, dict[str, ForeignArray]]:
    """The map, and its arrays by name."""
    buffers = {}
    for name, path in paths.items():
        if name not in _CONSTANTS and (copies := contents.load(path)).is_array:
            buffers[name] = copies.replica(dotted(path))
    rows = weight.shape[0]
    bounds = tuple(sorted({box.offsets[0] for box, _ in contents.shards_of(weight)} | {0, rows}))
    parameters: dict[str, Any] = {"input_hash_size": None}
    if _HASHED_BUFFERS[RAW_IDS] in buffers:
        scheme, free_id, arrays = HASHED, -1, _hashed_arrays(buffers)
        parameters["buckets"] = buckets = _number(key, buffers.pop(_BUCKETS, None))
        if buckets and buckets > 0 and rows and not rows % buckets:
            bounds = tuple(range(0, rows + 1, rows // buckets))
        buffers.pop(_ITERATION, None)
        notes.add(key, "no input_hash_size was recorded; give the model the one that it had")
    else:
        scheme, free_id, arrays = SORTED, INT64[-1], _sorted_arrays(buffers)
        current_iter = _number(key, buffers.pop(_ITERATION, None)) or 0
        parameters |= {"current_iter": current_iter, "hashes_input": False}
        notes.add(key, "the source does not say if an input_hash_func changed its ids; none is assumed")
    for name, array in arrays.items():
        if array.tensor_shape != (rows,):
            message = f"its id map's {name!r} has the shape {array.tensor_shape}, and the table {rows} rows"
            raise InvalidCheckpointError(message, table=key, file=contents.index_file)
    for name in buffers:
        notes.add(dotted(paths[name]), "left out, as it is no part of the id map")
    types = {name: array.dtype for name, array in arrays.items()}
    return IdMap(scheme, bounds, free_id, types, parameters), arrays


def _sorted_arrays(buffers: dict[str, ForeignArray]) -> dict[str, ForeignArray]:
    """Takes them out of `buffers`."""
    names = {buffer: name for name, buffer in _SORTED_BUFFERS.items()}
    return {
        names.get(buffer, buffer.removeprefix(_SORTED_PREFIX)): buffers.pop(buffer)
        for buffer in list(buffers)
        if buffer.startswith(_SORTED_PREFIX)
    }


def _hashed_arrays(buffers: dict[str, ForeignArray]) -> dict[str, ForeignArray]:
    """Takes them out of `buffers`. A map that never evicts has no metadata, or an empty one."""
    arrays = {}
    for name, buffer in _HASHED_BUFFERS.items():
        if (array := buffers.pop(buffer, None)) and array.size:
            arrays[name] = array.column(0) if array.shape[1:] == (1,) else array
    if (runtime := buffers.pop(_RUNTIME_META_BUFFER, None)) and len(runtime.shape) == 2 and runtime.size:
        arrays |= {f"{_RUNTIME_META}{i}": runtime.column(i) for i in range(runtime.shape[1])}
    return arrays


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


def id_map_buffers(key: str, stored: StoredEntry, id_map: IdMap, warnings: Notes) -> dict[str, LazyTensor]:
    prefix, rows = _module_prefix(key), stored.entry.shape[0]
    if prefix is None or id_map.scheme not in (SORTED, HASHED):
        message = "its id map has no keys in a state dict, so nothing would say whose rows these are"
        raise UnsupportedError(f"{message}; `embzarr export` writes the rows with their ids", table=key)
    arrays = {path.removeprefix("id_map/"): source for path, source in stored.id_arrays().items()}
    if id_map.scheme == SORTED:
        bounds = id_map.shard_bounds
        buffers = {_ITERATION: _integers([id_map.parameters.get("current_iter", 0)])}
        for name, source in arrays.items():
            buffers[_SORTED_BUFFERS.get(name, _SORTED_PREFIX + name)] = LazyTensor(source, (rows,))
        buffers[_SEGMENTS] = _integers([*bounds, *[-1] * (_SEGMENTS_LENGTH - len(bounds))])
        text = (
            f"its id map finds its ids only in a model with the same {len(bounds) - 1} shard(s); for another "
            "plan, load this checkpoint with embzarr.torchrec.load and save that model"
        )
        warnings.add(key, text)
    else:
        buffers = {
            buffer: _columns([arrays.pop(name)]) for name, buffer in _HASHED_BUFFERS.items() if name in arrays
        }
        names = (f"{_RUNTIME_META}{column}" for column in range(len(arrays)))
        if runtime := [arrays[name] for name in names if name in arrays]:
            buffers[_RUNTIME_META_BUFFER] = _columns(runtime)
        if buckets := id_map.parameters.get("buckets"):
            buffers[_BUCKETS] = _integers([[buckets]])
    return {prefix + name: tensor for name, tensor in buffers.items()}


def _integers(values: list[Any]) -> LazyTensor:
    array = np.array(values, "<i8")
    return LazyTensor(InMemory(array, "int64"), array.shape)


def _columns(vectors: Sequence[ArraySource]) -> LazyTensor:
    source = _SideBySide(vectors)
    return LazyTensor(source, source.shape)


class _SideBySide(ArraySource):
    def __init__(self, vectors: Sequence[ArraySource]) -> None:
        self.shape, self.dtype, self._vectors = (vectors[0].shape[0], len(vectors)), vectors[0].dtype, vectors

    def read(self, box: Box) -> NDArray:
        rows = Box(box.offsets[:1], box.sizes[:1])
        return np.stack([each.read(rows) for each in self._vectors[box.offsets[1] : box.ends[1]]], axis=1)
