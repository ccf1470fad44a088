"""`convert`: write a checkpoint's model in another tool's format."""

import operator
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.state import StoredState, as_numpy
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import Notes
from embzarr.foreign.formats import safetensors
from embzarr.foreign.formats.dynamicemb_writer import DumpWriter
from embzarr.foreign.id_maps import id_map_buffers
from embzarr.foreign.tensors import LazyTensor
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, OPTIMIZER_PREFIX
from embzarr.format.geometry import Box
from embzarr.format.root import check_step
from embzarr.format.row_space import IdMap
from embzarr.format.state import DICT, IMPORTED, MODEL, REPLICAS, STATE_DICT, TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.messages import Note, import_extra, listed
from embzarr.parallel import Meter, Progress, map_ahead
from embzarr.storage import Location, open_store
from embzarr.storage.output import output_path, publishing

FORMATS = ("dcp", "safetensors", "dynamicemb")
_MOST_RANKS = 2**16
_SLAB_BYTES = 4 * 2**20


@dataclass
class ConvertReport:
    keys: list[str] = field(default_factory=list)
    """The keys of the state dict, or the tables, that were written."""
    bytes: int = 0
    """The size of its tensors."""
    notes: Notes = field(default_factory=Notes)
    """What was left out or changed."""
    warnings: Notes = field(default_factory=Notes)
    """Reasons why a model that loads it may not be the one that was saved."""


def convert(
    source: Location,
    destination: Location,
    *,
    to: str,
    ranks: int | None = None,
    progress: Progress | None = None,
) -> ConvertReport:
    """Write the model's state dict, under its own keys. After an error there is no destination.

    Args:
        source: A checkpoint's folder or URL.
        destination: A local path where nothing is yet. It becomes a folder, unless it ends in `.safetensors`.
        to: "dcp", which needs torch, or "safetensors". Or "dynamicemb", for a dump of the tables that have
            integer ids or an id map, with their optimizer state.
        ranks: With "dynamicemb", the world size that will load the dump.
    """
    if to not in FORMATS:
        raise UsageError(f"to= must be one of {listed(FORMATS)}, not {to!r}")
    if (ranks is None) == (to == "dynamicemb"):
        raise UsageError('to="dynamicemb" needs ranks=, the world size that will load it, and no other does')
    check_step(ranks, "ranks=")
    if ranks is not None and not 1 <= ranks <= _MOST_RANKS:
        raise UsageError(f"ranks= must be from 1 to {_MOST_RANKS:,}, not {ranks}")
    tree = Tree(open_store(source))
    output_path(destination)
    is_one_file = os.fsdecode(destination).endswith(safetensors.SUFFIX)
    if to == "dcp" and is_one_file:
        raise UsageError('a DCP checkpoint is a folder; for a .safetensors file, pass to="safetensors"')
    if to == "dcp":
        import_extra("torch.distributed.checkpoint", "torch", "converting to DCP")
    with publishing(destination, tree.store.location) as path:
        if ranks:
            return _write_dump(tree, path, ranks, progress)
        report = ConvertReport()
        state_dict = _state_dict(tree, report)
        tensors = {key: value for key, value in state_dict.items() if isinstance(value, LazyTensor)}
        report.keys = list(state_dict if to == "dcp" else tensors)
        report.bytes = sum(tensor.bytes for tensor in tensors.values())
        meter = Meter(progress, report.bytes)
        if to == "dcp":
            from embzarr.foreign.formats import dcp_writer

            dcp_writer.write_folder(path, state_dict, meter)
        else:
            text = "left out, as safetensors holds only tensors; load_state_dict will need strict=False"
            report.warnings += [Note(key, text) for key in state_dict if key not in tensors]
            write = safetensors.write_file if is_one_file else safetensors.write_folder
            write(path, {key: _streamed(tensor, meter) for key, tensor in tensors.items()})
    return report


def _write_dump(tree: Tree, path: pathlib.Path, ranks: int, progress: Progress | None) -> ConvertReport:
    report = ConvertReport()
    writer = DumpWriter(tree, ranks, report.notes, report.warnings)
    writer.write(path, progress)
    report.keys, report.bytes = writer.keys, writer.bytes
    others = [*(listing.key for listing in tree.index(DENSE)), *tree.state()[0].names]
    report.notes += [Note(name, "left out, as a dump has only tables") for name in others]
    return report


def _streamed(tensor: LazyTensor, meter: Meter) -> safetensors.StreamedTensor:
    def blocks() -> Iterator[NDArray]:
        for values in map_ahead(tensor.source.read, tensor.boxes(_SLAB_BYTES)):
            yield values
            meter.advance(values.nbytes)

    return safetensors.StreamedTensor(tensor.source.dtype, tensor.shape, blocks())


def _state_dict(tree: Tree, report: ConvertReport) -> dict[str, Any]:
    """Its values are `LazyTensor`s, but for extra state, which may also have them inside."""
    state_dict: dict[str, Any] = {}
    for stored in tree.entries(tree.listings(), tree.store.threads_for_small_io):
        entry = stored.entry
        if entry.optimizer:
            report.notes.add(entry.key, "its optimizer was left out")
        if entry.key.startswith(OPTIMIZER_PREFIX):
            continue
        if entry.ids:
            report.notes.add(entry.key, "its ids were left out; `embzarr export` writes them to Parquet")
        if entry.columns:
            report.notes.add(entry.key, "its columns were left out; `embzarr export` writes them to Parquet")
        if entry.bits:
            report.notes.add(entry.key, f"its {entry.bits}-bit values were widened to float32")
        for key in (entry.key, *entry.aliases):
            _add(state_dict, {key: LazyTensor(stored.values(), entry.shape)})
            if isinstance(entry.row_space, IdMap):
                _add(state_dict, id_map_buffers(key, stored, entry.row_space, report.warnings))
    run, state = tree.run(), StoredState(tree)
    state_dict = _under_own_keys(state_dict, state, report)
    _add(state_dict, _model_values(state, report) | dict(run.extra_state))
    for key in state.manifest.values.get(REPLICAS, {}).keys() & state_dict.keys():
        report.warnings.add(key, "its replicas differed, and the first one's values were kept")
    others = [
        name for name in state.manifest.names if name not in (MODEL, STATE_DICT, REPLICAS, DICT, IMPORTED)
    ]
    if run.step is not None:
        others.append("step")
    if run.metadata:
        others.append("metadata")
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
                report.notes.add(key, "left out, as its module's state_dict() does not have it as it is")
        elif "value" in view:
            state_dict[key] = view["value"]
        elif view["of"] in entries and "shape" in view:
            state_dict[key] = LazyTensor(_View(entries[view["of"]].source, view, key), tuple(view["shape"]))
        elif view["of"] in entries:
            state_dict[key] = entries[view["of"]]
    return state_dict


class _View(ArraySource):
    """Elements of another source by their strides in its C order, as a tensor views its storage."""

    def __init__(self, whole: ArraySource, view: Mapping[str, Any], key: str) -> None:
        self.shape, self.dtype, self._whole = tuple(view["shape"]) or (1,), whole.dtype, whole
        self._strides, self._offset = tuple(view["strides"]) or (1,), view["offset"]
        is_well_formed = len(self.shape) == len(self._strides) and min(self._offset, *self._strides) >= 0
        if not is_well_formed or self._place([length - 1 for length in self.shape]) >= whole.whole.volume:
            raise InvalidCheckpointError("its module's view of an entry lies outside it", table=key)

    def _place(self, index: Sequence[int]) -> int:
        return int(self._offset + sum(map(operator.mul, index, self._strides)))

    def read(self, box: Box) -> NDArray:
        first, last = self._place(box.offsets), self._place([end - 1 for end in box.ends])
        source, width = self._whole, self._whole.width
        rows = np.ascontiguousarray(source.read(source.whole.with_rows(first // width, last // width + 1)))
        strides = [stride * self.itemsize for stride in self._strides]
        return np.ndarray(box.sizes, rows.dtype, rows, first % width * self.itemsize, strides).copy()


def _model_values(state: StoredState, report: ConvertReport) -> dict[str, Any]:
    """What the model keeps outside its parameters and buffers."""
    values = dict(state.value(MODEL, _in_memory, _unread)) if MODEL in state.manifest.values else {}
    if MODEL in state.manifest.rank_values:
        own = state.rank_value(MODEL, 0, _in_memory)
        values |= own
        if state.manifest.world_size > 1:
            report.warnings += [Note(key, "each rank saved its own, and rank 0's was kept") for key in own]
    return values
