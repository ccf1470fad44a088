"""The steps of an import, which are the same for every format. None of them needs torch."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource
from embzarr.checkpoint.builder import Builder, Encoding
from embzarr.checkpoint.work import Work
from embzarr.errors import CheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import Leaves, Notes, SourceContents, all_same, dotted, nest, plain
from embzarr.foreign.files import ByteRange, TemporaryStore, located
from embzarr.foreign.formats.recognition import read_source
from embzarr.foreign.id_maps import check_id_maps
from embzarr.foreign.importing import keyed
from embzarr.foreign.importing.entries import PlannedEntry, planned_entries, sources_of, with_ties
from embzarr.foreign.importing.ids import ids_of_tables, with_ids_of_file, with_named_ids
from embzarr.foreign.importing.job_state import ImportedState
from embzarr.foreign.importing.mixtures import MixtureCheck
from embzarr.foreign.importing.optimizer_layouts import in_one_layout
from embzarr.foreign.importing.optimizer_state import read_optimizers
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.sections import Sections, classify
from embzarr.format.entries import Entry
from embzarr.format.root import RunRecord
from embzarr.format.row_space import IdMap
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location, open_store
from embzarr.workers import Workers


class _Plan(NamedTuple):
    entries: list[PlannedEntry]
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
        contents = with_named_ids(in_one_layout(contents), ids)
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
    if options.ids or options.ids_file is not None:
        _check_takes_ids(sections)
    if options.ids_file is not None:
        rows = next(iter(sections.tables.values())).first.shape[0]
        contents = with_ids_of_file(contents, options.ids_file, rows, report)
    rows_and_ids = ids_of_tables(contents, sections, temporary, report)
    entries = with_ties(planned_entries(contents, sections, optimizers, rows_and_ids, options, report))
    buffers = [each.entry for each in entries if each.entry.has_extended_state]
    state = ImportedState(contents, sections, buffers, report)
    return _Plan(entries, state, sections.others | optimizers.others)


def _check_takes_ids(sections: Sections) -> None:
    remedy = "leave out ids= and ids_file="
    if sections.id_maps:
        raise UsageError(f"a managed-collision table has its ids in its id map; {remedy}")
    if sections.virtual.keys() == sections.tables.keys():
        raise UsageError(f"a virtual table has its ids in its weight_id; {remedy}")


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
    to_write = [*((each.entry, sources_of(each)) for each in plan.entries), *dumped]
    if state:
        to_write += [(entry, {entry.value_path: values}) for entry, values in state.arrays]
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
        if state:
            to_check += state.to_check
        # Backwards, so that an error names the first tensor that has those bytes.
        keys = {part.data: key for key, array in reversed(to_check) for part in array.parts}
        workers.results(
            partial(_check, data, key) for data, key in reversed(keys.items()) if data.crc is not None
        )
        if any(isinstance(each.entry.row_space, IdMap) for each in plan.entries):
            check_id_maps(builder.finish(), contents.index_file)


def _check(data: ByteRange, key: str, _: Meter) -> None:
    with located(table=key):
        data.check()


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
    nested = nest(values)
    if isinstance(nested, list):  # the source is itself a list, such as [epoch, state_dict]
        nested = dict(enumerate(nested))
    return {**beside_tensors, **nested}
