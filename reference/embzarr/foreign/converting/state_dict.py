"""The state dict of a checkpoint's model, whose tensors stay in their files until read."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.state import StoredState, as_numpy
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.foreign import id_map_keys as keys
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX
from embzarr.format.geometry import Box, Shape
from embzarr.format.row_space import HASHED, SORTED, IdMap
from embzarr.format.state import MODEL, REPLICAS, STATE_DICT, TENSOR, Path
from embzarr.format.tagged import Tagged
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
            if isinstance(entry.row_space, IdMap):
                _add(state_dict, _id_map_buffers(key, stored, entry.row_space, report))
    run, state = tree.run(), StoredState(tree)
    state_dict = _under_own_keys(state_dict, state, report)
    _add(state_dict, _model_values(state, report) | dict(run.extra_state))
    for key in state.manifest.values.get(REPLICAS, {}).keys() & state_dict.keys():
        report.warnings.append(Note(key, "its replicas differed, and the first one's values were kept"))
    others = [name for name in state.manifest.names if name not in (MODEL, STATE_DICT, REPLICAS)]
    others += ["step"] * (run.step is not None) + ["metadata"] * bool(run.metadata)
    report.notes += [Note(name, "left out, as it is no part of the model") for name in others]
    return state_dict


def _add(state_dict: dict[str, Any], values: dict[str, Any]) -> None:
    if taken := state_dict.keys() & values.keys():
        raise UnsupportedError("two parts of the checkpoint would have this key", table=min(taken))
    state_dict.update(values)


def _in_memory(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
    if array.tag == TENSOR:
        return LazyTensor(InMemory(values, dtype), values.shape)
    return as_numpy(array, values, dtype, path)


def _unread(array: Tagged, stored: StoredEntry, _: Path) -> LazyTensor | None:
    return LazyTensor(stored.values(), stored.entry.shape) if array.tag == TENSOR else None


def _under_own_keys(entries: dict[str, Any], state: StoredState, report: ConvertReport) -> dict[str, Any]:
    """As the `state_dict()` of the modules that rename, cut up or hide their tensors had them."""
    if STATE_DICT not in state.manifest.values:
        return entries
    own = state.value(STATE_DICT, _in_memory, _unread)
    state_dict = {key: value for key, value in entries.items() if key not in own}
    used = {view.get("of") for view in own.values() if view}
    for key, view in own.items():
        if view is None:
            if key in entries and key not in used:
                report.notes.append(
                    Note(key, "left out, as its module's state_dict() does not have it as it is")
                )
        elif "value" in view:
            state_dict[key] = view["value"]
        elif view["of"] in entries:
            whole = entries[view["of"]]
            state_dict[key] = (
                LazyTensor(_View(whole.source, view, key), tuple(view["shape"])) if "shape" in view else whole
            )
    return state_dict


class _View(ArraySource):
    """Elements of another source by their strides in its C order, as a tensor views its storage."""

    def __init__(self, whole: ArraySource, view: Mapping[str, Any], key: str) -> None:
        self.shape, self.dtype, self._whole = tuple(view["shape"]) or (1,), whole.dtype, whole
        self._strides, self._offset = tuple(view["strides"]) or (1,), view["offset"]
        is_whole_numbers = len(self.shape) == len(self._strides) and min(self._offset, *self._strides) >= 0
        if not is_whole_numbers or self._place([length - 1 for length in self.shape]) >= whole.whole.volume:
            raise InvalidCheckpointError("its module's view of an entry lies outside it", table=key)

    def _place(self, index: Sequence[int]) -> int:
        return int(self._offset + sum(map(operator.mul, index, self._strides)))

    def read(self, box: Box) -> NDArray:
        first, last, width = (
            self._place(box.offsets),
            self._place([end - 1 for end in box.ends]),
            self._whole.width,
        )
        rows = np.ascontiguousarray(
            self._whole.read(self._whole.whole.with_rows(first // width, last // width + 1))
        )
        strides = [stride * self.itemsize for stride in self._strides]
        return np.ndarray(box.sizes, rows.dtype, rows, first % width * self.itemsize, strides).copy()


def _model_values(state: StoredState, report: ConvertReport) -> dict[str, Any]:
    """What the model keeps outside its parameters and buffers."""
    values = dict(state.value(MODEL, _in_memory, _unread)) if MODEL in state.manifest.values else {}
    if MODEL in state.manifest.rank_values:
        values |= (own := state.rank_value(MODEL, 0, _in_memory))
        if state.manifest.world_size > 1:
            report.warnings += [Note(key, "each rank saved its own, and rank 0's was kept") for key in own]
    return values


def _id_map_buffers(
    key: str, stored: StoredEntry, id_map: IdMap, report: ConvertReport
) -> dict[str, LazyTensor]:
    prefix, rows = keys.module_prefix(key), stored.entry.shape[0]
    if prefix is None or id_map.scheme not in (SORTED, HASHED):
        message = "its id map has no keys in a state dict, so nothing would say whose rows these are"
        raise UnsupportedError(f"{message}; `embzarr export` writes the rows with their ids", table=key)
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
