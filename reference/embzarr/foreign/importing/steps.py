"""The steps of an import, which are the same for every format. None of them needs torch."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.checkpoint.builder import Builder, Encoding
from embzarr.checkpoint.work import Work
from embzarr.errors import CheckpointError, InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import (
    ANY_RANK,
    Copies,
    Ids,
    KeyPath,
    Leaves,
    Notes,
    SourceContents,
    all_same,
    dotted,
    nest,
    one_value,
    plain,
)
from embzarr.foreign.files import ByteRange, TemporaryStore, located
from embzarr.foreign.formats.recognition import read_source
from embzarr.foreign.id_maps import check_id_maps, read_id_map
from embzarr.foreign.importing import keyed
from embzarr.foreign.importing.job_state import ImportedState
from embzarr.foreign.importing.keyed import RowsAndIds
from embzarr.foreign.importing.mixtures import MixtureCheck
from embzarr.foreign.importing.optimizer_layouts import in_one_layout
from embzarr.foreign.importing.optimizer_record import optimizer_records, verbatim_record
from embzarr.foreign.importing.optimizer_state import (
    EMPTY_VALUE,
    OptimizerStates,
    ParamState,
    read_optimizers,
)
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.sections import Sections, classify
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS, Entry, Sharding, TableEntry
from embzarr.format.geometry import Box, ShardTable
from embzarr.format.names import short_name
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.root import RunRecord
from embzarr.format.row_space import INDEX, IdMap
from embzarr.messages import unknown_name
from embzarr.parallel import Meter, Progress
from embzarr.rows.id_files import IdFileReader
from embzarr.rows.id_index import BuiltIds, in_batches
from embzarr.storage import Location, open_store
from embzarr.workers import Workers


class _PlannedEntry(NamedTuple):
    entry: Entry
    arrays: dict[str, ForeignArray]
    """By their paths in the entry."""
    ids: BuiltIds | None = None


class _Plan(NamedTuple):
    entries: list[_PlannedEntry]
    state: ImportedState | None
    others: Leaves
    """What goes into the metadata."""


def import_checkpoint(
    source: Location | Sequence[Location],
    destination: Location,
    *,
    optimizer: str | None = None,
    lr: float | None = None,
    step: int | None = None,
    weights_only: bool = False,
    tables: Sequence[str] = (),
    as_tables: Sequence[str] = (),
    name: str | None = None,
    skip: Sequence[str] = (),
    ids: str | None = None,
    ids_file: Location | None = None,
    compression: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> ImportReport:
    """Recognise `source` and copy it into a new checkpoint. After an error there is no checkpoint.

    Args:
        source: A file, a folder or a URL; or a list of the files or folders that make up one save.
        optimizer: The kind of the tables' optimizer, where the source does not settle it.
        lr: The tables' learning rate, where the source did not record one.
        step: The checkpoint's step, and that of the tables' optimizer where the source did not record one.
        weights_only: Leave out all optimizer state.
        tables: Import only these tensors, as tables. Each is a key or a short name.
        as_tables: Import everything, with the matrices that fit these shell patterns as tables.
        name: A new key for the only table.
        skip: Shell patterns for the dotted paths to leave out, with all that lies below them.
        ids: The column, array or list in the source that has the real id of each row.
        ids_file: A local file that has the real id of each row, as text, JSON or `.npy`.
    """
    options = ImportOptions(
        optimizer, lr, step, weights_only, tables, name, skip, ids, compression, as_tables, ids_file
    )
    sources = source if isinstance(source, Sequence) and not isinstance(source, str | bytes) else [source]
    workers, temporary = Workers(executor, progress), TemporaryStore(destination)
    contents = read_source(sources, ids, temporary)
    report = ImportReport(contents.tool, notes=Notes(contents.notes), warnings=Notes(contents.warnings))
    contents, rest = keyed.chosen(contents, options, report)
    plan = _Plan([], None, {})
    if contents.leaves or not contents.keyed:
        contents = _with_named_ids(in_one_layout(contents), ids)
        plan = _plan(contents, rest, temporary, report)
    dumped = list(keyed.dumped_tables(contents, options, temporary.spool, report)) if contents.keyed else []
    run = _run_record(contents, plan.others, step, report)
    identity = "import", [open_store(each).location for each in sources], options
    _write(plan, dumped, run, contents, Work(open_store(destination), identity), compression, workers)
    if workers.stayed:
        report.notes.add(*workers.note)
    report.entries = [each.entry for each in plan.entries] + [entry for entry, _ in dumped]
    for file in sorted(contents.files.without_crcs):
        report.warnings.add(file, "torch saved it without CRCs, so it could not be checked for damage")
    return report


def _plan(
    contents: SourceContents, options: ImportOptions, temporary: TemporaryStore, report: ImportReport
) -> _Plan:
    sections = classify(contents, options, report)
    mixture = MixtureCheck(contents, sections)
    mixture.check_ranks(options, report)
    mixture.check_counters()
    optimizers = read_optimizers(contents, sections, options, report)
    mixture.check_parameters(trained={*optimizers.states, *optimizers.groups})
    if (options.ids or options.ids_file is not None) and sections.id_maps:
        raise UsageError("a managed-collision table has its ids in its id map; leave out ids=")
    if options.ids_file is not None:
        rows = next(iter(sections.tables.values())).first.shape[0]
        contents = _with_ids_of_file(contents, options.ids_file, rows, report)
    rows_and_ids = _rows_and_ids(contents, sections, temporary, report)
    entries = _with_ties(_entries(contents, sections, optimizers, rows_and_ids, options, report))
    buffers = [each.entry for each in entries if each.entry.has_extended_state]
    state = ImportedState(contents, sections, buffers, report)
    return _Plan(entries, state, sections.others | optimizers.others)


def _run_record(
    contents: SourceContents, others: Leaves, step: int | None, report: ImportReport
) -> RunRecord:
    metadata = _metadata(contents, others, report)
    try:
        return RunRecord.checked(step, metadata)
    except CheckpointError as error:
        message = f"its other values do not fit in metadata: {error.message}; leave some out with skip="
        raise UnsupportedError(message, file=contents.index_file) from None


def _write(
    plan: _Plan,
    dumped: Sequence[tuple[Entry, Mapping[str, ArraySource]]],
    run: RunRecord,
    contents: SourceContents,
    work: Work,
    compression: str | None,
    workers: Workers,
) -> None:
    state = plan.state
    to_write = [*((each.entry, _sources(each)) for each in plan.entries), *dumped]
    to_write += [(entry, {entry.value_path: values}) for entry, values in (state.arrays if state else ())]
    workers.meter.total = sum(entry.decoded_bytes for entry, _ in to_write)
    with Builder(
        work,
        run,
        state=state.manifest if state else None,
        encoding=Encoding(compression),
        expected=[(entry.section, entry.short_name) for entry, _ in to_write],
        workers=workers,
    ) as builder:
        for entry, sources in to_write:
            with located(table=entry.key):
                builder.write(entry, sources)
        # Only now, as tensors may share a storage and its one CRC.
        to_check = [(each.entry.key, array) for each in plan.entries for array in each.arrays.values()]
        to_check += state.to_check if state else []
        keys = {part.data: key for key, array in reversed(to_check) for part in array.parts}
        workers.results(
            partial(_check, data, key) for data, key in reversed(keys.items()) if data.crc is not None
        )
        if any(isinstance(each.entry.row_space, IdMap) for each in plan.entries):
            check_id_maps(builder.finish(), contents.index_file)


def _check(data: ByteRange, key: str, _: Meter) -> None:
    with located(table=key):
        data.check()


def _sources(planned: _PlannedEntry) -> Mapping[str, ArraySource]:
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


def _with_named_ids(contents: SourceContents, name: str | None) -> SourceContents:
    """In a format that has no place for ids, the named leaf becomes them."""
    if name is None or contents.ids:
        return contents
    paths = {dotted(path): path for path in contents.leaves}
    if name not in paths:
        raise unknown_name(f"array or list in {contents.index_file}", name, paths)
    others = {path: load for path, load in contents.leaves.items() if path != paths[name]}
    return replace(contents, leaves=others, ids=lambda: _leaf_as_ids(contents, paths[name]))


def _with_ids_of_file(
    contents: SourceContents, file: Location, rows: int, report: ImportReport
) -> SourceContents:
    if contents.ids and contents.ids() is not None:
        raise UsageError("the source has ids of its own; leave out ids_file=")
    reader = IdFileReader(name := os.fsdecode(file), "id", 2**64, None)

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
    return keyed.checked_batches(array)


def _rows_and_ids(
    contents: SourceContents, sections: Sections, temporary: TemporaryStore, report: ImportReport
) -> dict[str, RowsAndIds]:
    """A source's ids and columns go to every table that has none of its own."""
    batches, ids, found = contents.ids and contents.ids(), None, {}
    for key, copies in sections.tables.items():
        rows = copies.first.shape[0]
        if key in sections.virtual:
            found[key] = keyed.of_virtual_table(
                key, rows, sections.virtual[key], contents, temporary.spool, report
            )
            continue
        if batches is not None and not ids:
            ids = keyed.built_ids(batches, rows, key, contents.index_file, temporary.spool)
        if ids and ids.record.count != rows:
            message = f"there are {ids.record.count:,} ids for {rows:,} rows; each row needs one"
            raise InvalidCheckpointError(message, table=key, file=contents.index_file)
        found[key] = RowsAndIds(ids, contents.columns)
    return found


def _entries(
    contents: SourceContents,
    sections: Sections,
    optimizers: OptimizerStates,
    rows_and_ids: Mapping[str, RowsAndIds],
    options: ImportOptions,
    report: ImportReport,
) -> Iterator[_PlannedEntry]:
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
        yield _PlannedEntry(entry, arrays | {COLUMNS + name: each for name, each in columns.items()}, ids)
    for key, (kind, state) in optimizers.unattached.items():
        record = verbatim_record(kind, state)
        entry = Entry(key=key, shape=EMPTY_VALUE.shape, dtype=EMPTY_VALUE.dtype, optimizer=record)
        yield _PlannedEntry(entry, _arrays(entry, EMPTY_VALUE, state))


def _with_ties(planned: Iterable[_PlannedEntry]) -> list[_PlannedEntry]:
    """`torch.save` stores tied tensors once. They become one entry, unless each has state of its own."""
    kept: list[_PlannedEntry] = []
    places: dict[object, int] = {}
    for entry, arrays, ids in planned:
        parts = tuple(arrays[entry.value_path].filled)
        place = places.setdefault((entry.dtype, parts), len(kept)) if parts else len(kept)
        if place == len(kept) or len(arrays) > 1 or entry.optimizer not in (None, kept[place][0].optimizer):
            kept.append(_PlannedEntry(entry, arrays, ids))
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


def _metadata(contents: SourceContents, others: Leaves, report: ImportReport) -> dict[str, Any]:
    """Where ranks or files differ on a value, as on a data loader's position, it holds that of each."""
    values = {}
    for path, copies in others.items():
        by_rank = {rank: plain(dotted(path), copy) for rank, copy in sorted(copies.items())}
        if all_same(by_rank.values()):
            values[path] = by_rank[min(by_rank)]
        else:
            values[path] = {"by_rank": by_rank}
            text = "the ranks saved different values, which metadata holds under 'by_rank'"
            report.notes.add(dotted(path), text)
        report.notes.add(dotted(path[:2]), "kept in metadata")
    beside_tensors = {
        name: by_file[min(by_file)] if all_same(by_file.values()) else {"by_file": by_file}
        for name, by_file in contents.metadata.items()
    }
    return {**beside_tensors, **nest(values)}
