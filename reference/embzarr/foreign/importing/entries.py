"""The entries that a source's tensors become, each with the arrays to copy into it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.foreign.contents import ANY_RANK, Copies, SourceContents
from embzarr.foreign.id_maps import read_id_map
from embzarr.foreign.importing.ids import RowsAndIds
from embzarr.foreign.importing.optimizer_record import optimizer_records, verbatim_record
from embzarr.foreign.importing.optimizer_state import EMPTY_VALUE, OptimizerStates, ParamState
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.sections import Sections
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS, Entry, Sharding, TableEntry
from embzarr.format.geometry import Box, ShardTable
from embzarr.format.names import short_name
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.row_space import INDEX
from embzarr.rows.id_index import BuiltIds


class PlannedEntry(NamedTuple):
    entry: Entry
    arrays: dict[str, ForeignArray]
    """By their paths in the entry."""
    ids: BuiltIds | None = None


def planned_entries(
    contents: SourceContents,
    sections: Sections,
    optimizers: OptimizerStates,
    rows_and_ids: Mapping[str, RowsAndIds],
    options: ImportOptions,
    report: ImportReport,
) -> Iterator[PlannedEntry]:
    records = {} if options.weights_only else optimizer_records(sections, optimizers, options, report)
    for key, copies in (sections.tables | sections.dense).items():
        value = copies.first
        shape, dtype, record = value.tensor_shape, value.dtype, records.get(key)
        id_map, in_map = None, dict[str, ForeignArray]()
        ids, columns = rows_and_ids.get(key, RowsAndIds(None, {}))
        if key in sections.id_maps:
            id_map, in_map = read_id_map(key, value, sections.id_maps[key], contents, report.notes)
        if key in sections.dense:
            differs = copies.differing_rank is not None
            entry = Entry(key=key, shape=shape, dtype=dtype, optimizer=record, has_extended_state=differs)
        else:
            new_key = options.name or contents.table_name or key
            is_marked = options.as_tables and short_name(new_key) == new_key  # named as a save would name it
            entry = TableEntry(
                key=new_key,
                name=new_key.removesuffix(".weight") if is_marked else short_name(new_key),
                shape=shape,
                dtype=dtype,
                optimizer=record,
                sharding=_sharding(copies, record, contents),
                row_space=id_map or (INDEX if ids is None else ids.record),
                columns={name: column.dtype for name, column in columns.items()},
            )
        arrays = _arrays(entry, value, optimizers.states.get(key))
        arrays |= {f"id_map/{name}": array for name, array in in_map.items()}
        yield PlannedEntry(entry, arrays | {COLUMNS + name: each for name, each in columns.items()}, ids)
    for key, (kind, state) in optimizers.unattached.items():
        record = verbatim_record(kind, state)
        entry = Entry(key=key, shape=EMPTY_VALUE.shape, dtype=EMPTY_VALUE.dtype, optimizer=record)
        yield PlannedEntry(entry, _arrays(entry, EMPTY_VALUE, state))


def with_ties(planned: Iterable[PlannedEntry]) -> list[PlannedEntry]:
    """`torch.save` stores tied tensors once. They become one entry, unless each has state of its own."""
    kept: list[PlannedEntry] = []
    places: dict[object, int] = {}
    for entry, arrays, ids in planned:
        parts = tuple(arrays[entry.value_path].filled)
        place = places.setdefault((entry.dtype, parts), len(kept)) if parts else len(kept)
        if place == len(kept) or len(arrays) > 1 or entry.optimizer not in (None, kept[place][0].optimizer):
            kept.append(PlannedEntry(entry, arrays, ids))
        else:
            first = kept[place].entry
            kept[place] = kept[place]._replace(entry=replace(first, aliases=(*first.aliases, entry.key)))
    return kept


def _arrays(entry: Entry, value: ForeignArray, state: ParamState | None) -> dict[str, ForeignArray]:
    arrays = {entry.value_path: value}
    if entry.optimizer and state:
        for name, array in state.arrays.items():
            arrays[entry.optimizer.slot_path(state.slot_name(name, entry.optimizer.kind))] = array
    return arrays


def _sharding(copies: Copies, optimizer: OptimizerRecord | None, contents: SourceContents) -> Sharding:
    """No tool records the type, so this is the plainest one that the boxes allow."""
    weight, world_size = copies.first, contents.world_size
    fused = optimizer.fused if optimizer else None
    slots = optimizer.slots.values() if optimizer else ()
    shards = contents.shards_of(weight, {bound for slot in slots for bound in slot.column_bounds or ()})
    cuts_rows = len({box.offsets[0] for box, _ in shards}) > 1
    cuts_columns = len({box.offsets[1] for box, _ in shards}) > 1
    if not weight.sharded and not fused:
        if world_size == 1:
            return Sharding.unsharded(weight.shape)
        replicated = len(copies) > 1 or ANY_RANK in copies or (fused is False and not contents.cuts_shards)
        ranks = range(world_size) if replicated and len(copies) == 1 else copies
        kind = "data_parallel" if replicated else "unknown"
        shards = [(weight.whole, rank) for rank in ranks]
    elif cuts_columns:
        kind = "grid_shard" if cuts_rows else "column_wise"
    elif cuts_rows:
        kind = "row_wise" if len(shards) >= world_size else "table_row_wise"
    else:
        kind = "table_wise"
    shards.sort(key=lambda shard: shard[0].offsets[::-1])  # by column, then by row
    boxes = np.array([box for box, _ in shards], np.int64)
    table = ShardTable(boxes[:, 0], boxes[:, 1], np.array([rank for _, rank in shards], np.int64))
    return Sharding(kind, world_size, table)


def sources_of(planned: PlannedEntry) -> Mapping[str, ArraySource]:
    sources = dict(planned.ids.sources) if planned.ids else {}
    for path, array in planned.arrays.items():
        dtype = planned.entry.arrays[path].dtype
        sources[path] = array if array.dtype == dtype else _Widened(array, dtype)
    return sources


class _Widened(ArraySource):
    """A table's half-precision state, which widens exactly."""

    def __init__(self, saved: ArraySource, dtype: str) -> None:
        self.shape, self.dtype, self._saved = saved.shape, dtype, saved

    def read(self, box: Box) -> NDArray:
        return dtypes.to_readable(self._saved.read(box), self._saved.dtype).astype(dtypes.stored(self.dtype))
