"""Tables whose rows come with their ids: those of a dump, and TorchRec's virtual tables in a state dict."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.array.spool import Spool
from embzarr.checkpoint.pairing import Catalog
from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.foreign.contents import Ids, KeyedTable, KeyPath, SourceContents, dotted, id_batches
from embzarr.foreign.id_maps import column_of
from embzarr.foreign.importing.optimizer_record import recorded_or_given
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.tensors import ForeignArray
from embzarr.format.entries import COLUMNS, Sharding, TableEntry
from embzarr.format.geometry import ShardTable
from embzarr.format.names import matches
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord, Slot
from embzarr.rows.given_ids import without_spare_rows
from embzarr.rows.id_index import BuiltIds, build_ids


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
    if given != rows or first_null is not None:
        fault = (
            f"there are {given:,} ids for {rows:,} rows"
            if given != rows
            else f"the id of row {first_null:,} is null"
        )
        raise InvalidCheckpointError(f"{fault}; each row needs one", table=key, file=file)
    return ids


def checked_batches(ids: ForeignArray) -> Ids:
    yield from id_batches(ids)
    ids.check()


def of_virtual_table(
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
    columns = {name: column_of(each, 0) if each.tensor_shape[1:] else each for name, each in arrays.items()}
    ids = built_ids(checked_batches(columns.pop("weight_id")), rows, key, contents.index_file, spool)
    return RowsAndIds(ids, columns)


def dumped_tables(
    contents: SourceContents, options: ImportOptions, spool: Spool, report: ImportReport
) -> Iterator[tuple[TableEntry, dict[str, ArraySource]]]:
    """Each with the sources of its arrays."""
    for table in contents.keyed:
        shape = table.weight.shape
        ids = built_ids(id_batches(table.ids), shape[0], table.key, contents.index_file, spool)
        sources = {"weight": table.weight, **ids.sources}
        sources |= {COLUMNS + name: column for name, column in table.columns.items()}
        record = None if options.weights_only else _optimizer(table, options, report)
        if record:
            state = table.slots(ids, spool, report.notes) if shape[0] else {}
            per_block = KINDS.get(record.kind, OTHER_KIND).per_block
            bounds = dict.fromkeys(per_block, (0, shape[1]))
            record = replace(
                record, slots={n: Slot(s.shape, s.dtype, bounds.get(n)) for n, s in state.items()}
            )
            sources |= {record.slot_path(name): source for name, source in state.items()}
        if not shape[0]:
            report.notes.add(
                table.key, "it has no keys, and a dump does not record the width of an empty table"
            )
        entry = TableEntry(
            key=options.name or table.key,
            name=options.name or table.name,
            shape=shape,
            dtype=table.weight.dtype,
            optimizer=record,
            sharding=_sharding(table),
            row_space=ids.record,
            columns={name: column.dtype for name, column in table.columns.items()},
        )
        yield entry, sources


def chosen(
    contents: SourceContents, options: ImportOptions, report: ImportReport
) -> tuple[SourceContents, ImportOptions]:
    """The dump's tables that the options leave in, and the options for the rest of the source."""
    if not (tables := {table.key: table for table in contents.keyed}):
        return contents, options
    if options.ids or options.ids_file is not None:
        raise UsageError("the keys of a dump are its ids; leave out ids= and ids_file=")
    keys = Catalog("table", tables, str, short_names=[(table.name, key) for key, table in tables.items()])
    named = {name: keys[name] for name in options.tables if keys.knows(name) or not contents.leaves}
    skipped = {pattern: [key for key in tables if matches(key, pattern)] for pattern in options.skip}
    if unused := [pattern for pattern, found in skipped.items() if not found and not contents.leaves]:
        raise UsageError(f"skip={unused!r} matches none of {list(tables)!r:.200}")
    for key in list(tables):
        if any(key in found for found in skipped.values()) or (options.tables and key not in named.values()):
            report.notes.add(tables.pop(key).key, "left out by skip= or tables=")
    others = [name for name in options.tables if name not in named]
    leaves = {} if named and not others else contents.leaves
    if options.name and (len(tables) != 1 or leaves):
        raise UsageError("name= needs a single table; choose one with tables=")
    rest = replace(options, tables=others, skip=[pattern for pattern, found in skipped.items() if not found])
    return replace(contents, keyed=list(tables.values()), leaves=leaves), rest


def _optimizer(table: KeyedTable, options: ImportOptions, report: ImportReport) -> OptimizerRecord | None:
    if not (record := table.optimizer):
        return None
    if record.kind not in KINDS:
        report.warnings.add(
            table.key, f"its optimizer was not recognised, so its state has the kind {record.kind!r}"
        )
    lr = record.hyperparameters.get("lr")
    if options.optimizer and options.optimizer != record.kind:
        if lr is not None or KINDS[options.optimizer] != KINDS.get(record.kind):
            raise UsageError(f"its state is that of {record.kind}; leave out optimizer=", table=table.key)
        record = replace(record, kind=options.optimizer)
    lr = recorded_or_given(table.key, "lr", lr, options.lr, report)
    step = (
        recorded_or_given(table.key, "step", record.step, options.step, report) if record.uses_step else None
    )
    return replace(record, hyperparameters={**record.hyperparameters, "lr": lr}, step=step)


def _sharding(table: KeyedTable) -> Sharding:
    if len(table.heights) == 1:
        return Sharding.unsharded(table.weight.shape)
    offsets = [(top, 0) for top in accumulate(table.heights[:-1], initial=0)]
    sizes = [(height, table.weight.shape[1]) for height in table.heights]
    return Sharding(
        "row_wise", len(sizes), ShardTable(np.array(offsets), np.array(sizes), np.arange(len(sizes)))
    )
