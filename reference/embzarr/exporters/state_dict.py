"""The state dict of a checkpoint's model, whose tensors stay in their files until read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.state import StoredState, as_numpy
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import UnsupportedError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import HASHED, OPTIMIZER_PREFIX, SORTED, IdMap
from embzarr.format.geometry import Box, Shape
from embzarr.format.state import MODEL, TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.importers import id_map_keys as keys
from embzarr.messages import Note

_SEGMENTS_LENGTH = 1025
"""TorchRec pads the bounds of a sorted map's shards to this."""


@dataclass
class ConvertReport:
    keys: list[str] = field(default_factory=list)
    """The keys of the state dict that was written."""
    bytes: int = 0
    """The size of its tensors."""
    notes: list[Note] = field(default_factory=list)
    """What was left out or changed."""
    warnings: list[Note] = field(default_factory=list)
    """Reasons why a model that loads it may not be the one that was saved."""


@dataclass(frozen=True)
class LazyTensor:
    source: ArraySource
    shape: Shape
    """Unlike its source's, this is empty for a scalar."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.source.itemsize

    def boxes(self, max_bytes: int) -> Iterator[Box]:
        """Boxes of the source that follow each other in C order."""
        for slab in self.source.slabs(self.source.whole, max_bytes):
            yield from _cut(slab, max_bytes // self.source.itemsize) if len(slab.sizes) > 1 else [slab]


def _cut(box: Box, most: int) -> Iterator[Box]:
    """For rows that are too long to read whole."""
    if math.prod(box.sizes[1:]) <= most:
        yield from box.slabs(most // math.prod(box.sizes[1:]), box.offsets[0])
        return
    for row in range(*box.rows):
        for part in _cut(Box(box.offsets[1:], box.sizes[1:]), most):
            yield Box((row, *part.offsets), (1, *part.sizes))


def state_dict_of(tree: Tree, report: ConvertReport) -> dict[str, Any]:
    """Its values are `LazyTensor`s, but for extra state, which may also have them inside."""
    state_dict: dict[str, Any] = {}
    for stored in tree.entries(tree.listings(), tree.store.threads_for_small_io):
        entry = stored.entry
        if entry.optimizer:
            report.notes.append(Note(entry.key, "its optimizer was left out"))
        if entry.key.startswith(OPTIMIZER_PREFIX):
            continue
        if entry.ids:
            report.notes.append(
                Note(entry.key, "its ids were left out; `embzarr export` writes them to Parquet")
            )
        if entry.bits:
            report.notes.append(Note(entry.key, f"its {entry.bits}-bit values were widened to float32"))
        for key in (entry.key, *entry.aliases):
            _add(state_dict, {key: LazyTensor(stored.values(), entry.shape)})
            if entry.id_map:
                _add(state_dict, _id_map_buffers(key, stored, entry.id_map, report))
    run, state = tree.run(), StoredState(tree)
    _add(state_dict, _model_values(state, report) | dict(run.extra_state))
    others = [name for name in state.manifest.names if name != MODEL]
    others += ["step"] * (run.step is not None) + ["metadata"] * bool(run.metadata)
    report.notes += [Note(name, "left out, as it is no part of the model") for name in others]
    return state_dict


def _add(state_dict: dict[str, Any], values: dict[str, Any]) -> None:
    if taken := state_dict.keys() & values.keys():
        raise UnsupportedError("two parts of the checkpoint would have this key", table=min(taken))
    state_dict.update(values)


def _model_values(state: StoredState, report: ConvertReport) -> dict[str, Any]:
    """What the model keeps outside its parameters and buffers."""

    def in_memory(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
        if array.tag == TENSOR:
            return LazyTensor(InMemory(values, dtype), values.shape)
        return as_numpy(array, values, dtype, path)

    def unread(array: Tagged, stored: StoredEntry, _: Path) -> LazyTensor | None:
        return LazyTensor(stored.values(), stored.entry.shape) if array.tag == TENSOR else None

    values = dict(state.value(MODEL, in_memory, unread)) if MODEL in state.manifest.values else {}
    if MODEL in state.manifest.rank_values:
        values |= (own := state.rank_value(MODEL, 0, in_memory))
        if state.manifest.world_size > 1:
            report.warnings += [Note(key, "each rank saved its own, and rank 0's was kept") for key in own]
    return values


def _id_map_buffers(
    key: str, stored: StoredEntry, id_map: IdMap, report: ConvertReport
) -> dict[str, LazyTensor]:
    prefix, rows = keys.module_prefix(key), stored.entry.shape[0]
    if prefix is None or id_map.scheme not in (SORTED, HASHED):
        text = "its id map has no keys in a state dict and was left out, so nothing says whose rows these are"
        report.warnings.append(Note(key, text))
        return {}
    arrays = {path.removeprefix("id_map/"): source for path, source in stored.id_arrays().items()}
    buffers = {keys.ITERATION: _integers([id_map.parameters.get("current_iter", 0)])}
    bounds = id_map.shard_bounds
    if id_map.scheme == SORTED:
        for name, source in arrays.items():
            buffers[keys.SORTED_BUFFERS.get(name, keys.SORTED_PREFIX + name)] = LazyTensor(source, (rows,))
        buffers[keys.SEGMENTS] = _integers([*bounds, *[-1] * (_SEGMENTS_LENGTH - len(bounds))])
        text = (
            f"its id map finds its ids only in a model with the same {len(bounds) - 1} shard(s); for another "
            "plan, load this checkpoint with embzarr.torchrec.load and save that model"
        )
        report.warnings.append(Note(key, text))
    else:
        buffers = {
            buffer: _columns([arrays.pop(name)])
            for name, buffer in keys.HASHED_BUFFERS.items()
            if name in arrays
        }
        if runtime := [
            arrays[name] for i in range(len(arrays)) if (name := f"{keys.RUNTIME_META}{i}") in arrays
        ]:
            buffers[keys.RUNTIME_META_BUFFER] = _columns(runtime)
        if buckets := id_map.parameters.get("buckets"):
            buffers[keys.BUCKETS] = _integers([[buckets]])
    return {prefix + name: tensor for name, tensor in buffers.items()}


def _integers(values: list[Any]) -> LazyTensor:
    array = np.array(values, "<i8")
    return LazyTensor(InMemory(array, "int64"), array.shape)


def _columns(vectors: Sequence[ArraySource]) -> LazyTensor:
    return LazyTensor(source := _Columns(vectors), source.shape)


class _Columns(ArraySource):
    def __init__(self, vectors: Sequence[ArraySource]) -> None:
        self.shape, self.dtype, self._vectors = (vectors[0].shape[0], len(vectors)), vectors[0].dtype, vectors

    def read(self, box: Box) -> NDArray:
        rows = Box(box.offsets[:1], box.sizes[:1])
        return np.stack([each.read(rows) for each in self._vectors[box.offsets[1] : box.ends[1]]], axis=1)
