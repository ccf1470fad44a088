"""Import other tools' checkpoints, without torch.

A reader turns one format's files into `Contents`, and everything after that is the same for all formats.
To add a format, write its reader and teach `recognition` to tell it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from embzarr.array.source import ArraySource
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import Contents, ForeignArray, Leaves, dotted, nest
from embzarr.foreign.files import located
from embzarr.foreign.formats.recognition import read_source
from embzarr.foreign.importing.id_maps import check_id_maps, read_id_map
from embzarr.foreign.importing.one_save import OneSave
from embzarr.foreign.importing.optimizer_layouts import in_one_layout
from embzarr.foreign.importing.optimizer_record import optimizer_records, verbatim_record
from embzarr.foreign.importing.optimizer_state import (
    EMPTY_VALUE,
    OptimizerStates,
    ParamState,
    read_optimizers,
)
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.rank_values import RankValues
from embzarr.foreign.importing.real_ids import indexed_ids, with_named_ids
from embzarr.foreign.importing.sections import (
    Sections,
    classify,
    every_value,
    first_copy,
    sharding_of,
)
from embzarr.foreign.temporary import Scratch
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.geometry import Box
from embzarr.format.names import short_name
from embzarr.format.root import RunRecord
from embzarr.format.row_space import INDEX
from embzarr.parallel import Meter, Progress
from embzarr.rows.given_ids import IndexedIds
from embzarr.storage import Location
from embzarr.storage.base import Draft

__all__ = ["ImportReport", "import_checkpoint"]

_Plan = list[tuple[Entry, dict[str, ForeignArray]]]
"""Each entry, with its arrays by their paths."""


def import_checkpoint(
    source: Location | Sequence[Location],
    destination: Location,
    *,
    optimizer: str | None = None,
    lr: float | None = None,
    step: int | None = None,
    weights_only: bool = False,
    tables: Sequence[str] = (),
    name: str | None = None,
    skip: Sequence[str] = (),
    ids: str | None = None,
    compression: str | None = None,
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
        name: A new key for the only table.
        skip: Shell patterns for the dotted paths to leave out, with all that lies below them.
        ids: The column, array or list in the source that has the real id of each row.
    """
    options = ImportOptions(optimizer, lr, step, weights_only, tables, name, skip, ids, compression)
    sources = source if isinstance(source, Sequence) and not isinstance(source, str | bytes) else [source]
    with Scratch(destination) as scratch:
        contents = read_source(sources, options, scratch)
        return _import(in_one_layout(contents), destination, options, progress)


def _import(
    contents: Contents, destination: Location, options: ImportOptions, progress: Progress | None
) -> ImportReport:
    report = ImportReport(contents.tool)
    report.notes += contents.notes
    report.warnings += contents.warnings
    contents = with_named_ids(contents, options.ids)
    sections = classify(contents, options, report)
    one_save = OneSave(contents, sections)
    one_save.check_ranks(options, report)
    one_save.check_counters()
    optimizers = read_optimizers(contents, sections, options, report)
    one_save.check_parameters(trained={*optimizers.states, *optimizers.groups})
    if options.ids and sections.id_maps:
        raise UsageError("a managed-collision table has its ids in its id map; leave out --ids")
    ids = indexed_ids(contents, {key: first_copy(each).shape[0] for key, each in sections.tables.items()})
    plan = _with_ties(list(_plan(contents, sections, optimizers, ids, options, report)))
    plan = [(replace(e, has_extended_state=True) if e.key in one_save.differing else e, a) for e, a in plan]
    own = RankValues(contents, sections, [entry for entry, _ in plan if entry.has_extended_state], report)
    run = _run(contents, sections.others | optimizers.others, own.extra_state, options.step, report)
    report.entries = [entry for entry, _ in plan]
    for file in sorted(contents.files.without_crcs):
        report.warnings.add(file, "torch saved it without CRCs, so it could not be checked for damage")

    def check(draft: Draft, root: bytes) -> None:
        # Only now, as tensors may share a storage and its one CRC.
        for entry, arrays in plan:
            with located(table=entry.key):
                for array in arrays.values():
                    array.check()
        for key in one_save.differing:
            with located(table=key):
                for copy in sections.dense[key].values():
                    copy.check()
        if sections.id_maps:
            check_id_maps(Tree(draft.readable(), root), contents.index_file)

    entries = [*report.entries, *(entry for entry, _ in own.arrays)]
    meter = Meter(progress, sum(entry.decoded_bytes for entry in entries))
    names = [(entry.section, entry.short_name) for entry in entries]
    with Builder(
        destination,
        run,
        state=own.manifest,
        compression=options.compression,
        expected=names,
        meter=meter,
        before_commit=check,
    ) as builder:
        for entry, arrays in plan:
            _copy(builder, entry, arrays, ids)
        for entry, values in own.arrays:
            builder.write(entry, {entry.value_path: values})
    return report


def _plan(
    contents: Contents,
    sections: Sections,
    optimizers: OptimizerStates,
    ids: IndexedIds | None,
    options: ImportOptions,
    report: ImportReport,
) -> Iterator[tuple[Entry, dict[str, ForeignArray]]]:
    records = {} if options.weights_only else optimizer_records(sections, optimizers, options, report)
    for key, copies in (sections.tables | sections.dense).items():
        value = first_copy(copies)
        shape, dtype, record = value.tensor_shape, value.dtype, records.get(key)
        id_map, in_map = None, dict[str, ForeignArray]()
        if key in sections.id_maps:
            id_map, in_map = read_id_map(key, value, sections.id_maps[key], contents, report)
        if key in sections.dense:
            entry = Entry(key=key, shape=shape, dtype=dtype, optimizer=record)
        else:
            new_key = options.name or contents.table_name or key
            entry = TableEntry(
                key=new_key,
                name=short_name(new_key),
                shape=shape,
                dtype=dtype,
                optimizer=record,
                sharding=sharding_of(copies, record, contents),
                row_space=id_map or (INDEX if ids is None else ids.record),
            )
        arrays = _arrays(entry, value, optimizers.states.get(key))
        yield entry, arrays | {f"id_map/{name}": array for name, array in in_map.items()}
    for key, (kind, state) in optimizers.unattached.items():
        record = verbatim_record(kind, state)
        entry = Entry(key=key, shape=EMPTY_VALUE.shape, dtype=EMPTY_VALUE.dtype, optimizer=record)
        yield entry, _arrays(entry, EMPTY_VALUE, state)


def _with_ties(plan: _Plan) -> _Plan:
    """`torch.save` stores tied tensors once. They become one entry, unless each has state of its own."""
    kept: _Plan = []
    places: dict[object, int] = {}
    for entry, arrays in plan:
        parts = tuple(arrays[entry.value_path].filled)
        place = places.setdefault((entry.dtype, parts), len(kept)) if parts else len(kept)
        if place == len(kept) or len(arrays) > 1 or entry.optimizer not in (None, kept[place][0].optimizer):
            kept.append((entry, arrays))
        else:
            first, its_arrays = kept[place]
            kept[place] = replace(first, aliases=(*first.aliases, entry.key)), its_arrays
    return kept


def _arrays(entry: Entry, value: ForeignArray, state: ParamState | None) -> dict[str, ForeignArray]:
    arrays = {entry.value_path: value}
    if entry.optimizer and state:
        for name, array in state.arrays.items():
            arrays[entry.optimizer.slot_path(state.slot_name(name, entry.optimizer.kind))] = array
    return arrays


def _run(
    contents: Contents, others: Leaves, extra_state: dict[str, Any], step: int | None, report: ImportReport
) -> RunRecord:
    values = {}
    for path, copies in others.items():
        values[path] = every_value(dotted(path), copies, report)
        report.notes.add(dotted(path[:2]), "kept in metadata")
    try:
        return RunRecord.checked(step, {**contents.metadata, **nest(values)}, extra_state)
    except CheckpointError as error:
        message = f"its other values do not fit in metadata: {error.message}; leave some out with --skip"
        raise UnsupportedError(message, file=contents.index_file) from None


def _copy(builder: Builder, entry: Entry, arrays: dict[str, ForeignArray], ids: IndexedIds | None) -> None:
    sources = ids.sources() if ids is not None and entry.ids else {}
    for path, array in arrays.items():
        dtype = entry.arrays[path].dtype
        sources[path] = array if array.dtype == dtype else _Widened(array, dtype)
    with located(table=entry.key):
        builder.write(entry, sources)


class _Widened(ArraySource):
    """A table's half-precision state, which widens exactly."""

    def __init__(self, saved: ArraySource, dtype: str) -> None:
        self.shape, self.dtype, self._saved = saved.shape, dtype, saved

    def read(self, box: Box) -> NDArray:
        return dtypes.to_readable(self._saved.read(box), self._saved.dtype).astype(dtypes.stored(self.dtype))
