"""The tables of a dump of hash tables, whose keys become their ids."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.array.spool import Spool
from embzarr.checkpoint.pairing import Catalog
from embzarr.errors import UsageError
from embzarr.foreign.contents import KeyedTable, SourceContents, dotted, id_batches
from embzarr.foreign.importing.ids import built_ids
from embzarr.foreign.importing.optimizer_record import recorded_or_given
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.format.entries import COLUMNS, Sharding, TableEntry
from embzarr.format.geometry import ShardTable
from embzarr.format.names import matches
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord, Slot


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
    leaves = contents.leaves
    if named and not others:
        for path in leaves:
            report.notes.add(dotted(path), "left out, as tables= imports nothing else")
        leaves = {}
    if options.name and tables and (len(tables) > 1 or leaves):
        raise UsageError("name= needs a single table; choose one with tables=")
    # A pattern that fits nothing at all goes on too, to be refused there.
    patterns = [
        pattern
        for pattern, found in skipped.items()
        if not found or any(matches(dotted(path), pattern) for path in leaves)
    ]
    rest = replace(options, tables=others, skip=patterns)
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
    step = None
    if record.uses_step:
        step = recorded_or_given(table.key, "step", record.step, options.step, report)
    return replace(record, hyperparameters={**record.hyperparameters, "lr": lr}, step=step)


def _sharding(table: KeyedTable) -> Sharding:
    if len(table.heights) == 1:
        return Sharding.unsharded(table.weight.shape)
    offsets = [(top, 0) for top in accumulate(table.heights[:-1], initial=0)]
    sizes = [(height, table.weight.shape[1]) for height in table.heights]
    return Sharding(
        "row_wise", len(sizes), ShardTable(np.array(offsets), np.array(sizes), np.arange(len(sizes)))
    )
