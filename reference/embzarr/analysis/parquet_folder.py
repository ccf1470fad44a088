"""Export to a folder of Parquet files, each of which one task writes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from embzarr.array.source import ArraySource, read_chosen
from embzarr.checkpoint.batches import MOST_STRINGS, Batch, IdsAndRows, Records, Selection, widened_type
from embzarr.checkpoint.tasks import Target
from embzarr.checkpoint.work import Work
from embzarr.errors import StorageError, UsageError
from embzarr.format import dtypes
from embzarr.format.documents import digest
from embzarr.format.optimizer import is_by_row
from embzarr.messages import Note, import_extra
from embzarr.parallel import BUSY_THREADS, Meter
from embzarr.rows.space import RowIds, as_array
from embzarr.storage.base import Store
from embzarr.workers import Workers

FILE_BYTES = 64 * 2**20
ROW_GROUP_BYTES = 2**20
"""The least that a query reads of a file whose ids it cannot rule out."""
SUCCESS = "_SUCCESS"
"""Written last, under the name that Spark gives it."""


def write_folder(selection: Selection, name: str, store: Store, workers: Workers) -> list[Note]:
    """`name` is that of the column of values."""
    table = selection.table
    if f"{store.location}/".startswith(f"{table.tree.store.location}/"):
        raise UsageError(
            f"cannot write to {store.location}: it lies inside the checkpoint, which never changes"
        )
    if store.has(SUCCESS):
        raise StorageError(f"{store.location} already exists, and embzarr never overwrites; give a new path")
    Records(selection, name, dtypes.readable)  # refuse now what no file could hold
    record, slots, notes = table.entry.optimizer, {}, []
    for slot, spec in record.slots.items() if record and selection.name == "weight" else ():
        if is_by_row(spec.shape, table.entry.shape) or (spec.column_bounds and 0 not in spec.shape[1:]):
            is_taken = slot in (name, selection.id_name, *selection.columns)
            slots[f"optimizer/{slot}" if is_taken else slot] = table.slot(slot)
        else:
            notes.append(Note(slot, "this slot was left out, as it has no row for each of the table's"))
    row_bytes = 8 + sum(4 * each.width for each in (selection.source, *slots.values()))
    parts = list(_parts(selection, max(1, FILE_BYTES // row_bytes)))
    chosen = [repr(rows) if isinstance(rows, range) else digest(rows.tobytes()) for _, rows in parts]
    identity = "export", table.tree.root_sha256, table.entry.key, selection.name, selection.id_name, chosen
    group_rows = min(MOST_STRINGS, ROW_GROUP_BYTES // row_bytes + 1)
    with Work(store, identity) as work:
        write = partial(_write_part, Target(work.draft, work.is_resumed), name, slots, group_rows)
        tasks = (
            partial(write, f"part-{number:06}.parquet", _only(selection, part), part)
            for number, part in enumerate(parts)
        )
        workers.results(tasks, BUSY_THREADS)
        work.commit(b"", SUCCESS)
    return notes


def _parts(selection: Selection, height: int) -> Iterator[IdsAndRows]:
    """There is always one, so that an empty selection has its columns too.

    Ids of whole tables are read later.
    """
    if isinstance(ids := selection.parts, RowIds):
        spans = [range(start, min(ids.rows, start + height)) for start in range(0, ids.rows, height)]
        yield from ((span, span) for span in spans or [range(0)])
    else:
        yield from list(selection.cut(height, height)) or [(range(0), range(0))]


def _only(selection: Selection, part: IdsAndRows) -> Selection:
    return selection if isinstance(selection.parts, RowIds) else replace(selection, parts=[part])


def _write_part(
    target: Target,
    name: str,
    slots: Mapping[str, ArraySource],
    group_rows: int,
    path: str,
    selection: Selection,
    part: IdsAndRows,
    meter: Meter,
) -> None:
    """Its rows are in the order of their ids, so the statistics of each row group rule most ids out."""
    ids, rows = part
    if isinstance(selection.parts, RowIds) and isinstance(rows, range):
        ids = selection.parts.read(rows.start, rows.stop)
        if np.ma.is_masked(ids):
            ids, rows = np.ma.compressed(ids), as_array(rows)[~np.ma.getmaskarray(ids)]
    whole = selection.read((np.asarray(ids), rows))
    state = {slot: dtypes.to_readable(read_chosen(each, rows), each.dtype) for slot, each in slots.items()}
    records, order = Records(selection, name, widened_type), np.argsort(whole.ids, kind="stable")
    arrow, parquet = records.arrow, import_extra("pyarrow.parquet", "parquet", "Parquet")
    groups = []
    for chosen in np.split(order, range(group_rows, len(order), group_rows)):
        columns = {column: values[chosen] for column, values in whole.columns.items()}
        group = records.batch(Batch(whole.ids[chosen], whole.values[chosen], columns))
        for slot, values in state.items():
            group = group.append_column(
                slot, records.extra(values[chosen].astype(widened_type(slots[slot].dtype)))
            )
        groups.append(group)
    # Trained values neither repeat nor compress, so only single numbers get a codec and statistics.
    plain = [each.name for each in groups[0].schema if not arrow.types.is_fixed_size_list(each.type)]
    options = {
        "use_dictionary": False,
        "compression": dict.fromkeys(plain, "snappy"),
        "write_statistics": plain,
    }
    sink = arrow.BufferOutputStream()
    with parquet.ParquetWriter(sink, groups[0].schema, **options) as writer:
        for group in groups:
            writer.write_batch(group)
    _put(target, path, memoryview(sink.getvalue()).cast("B"))
    meter.advance(whole.values.nbytes)


def _put(target: Target, path: str, data: memoryview) -> None:
    """A file that an earlier attempt has left stays, if it has the same bytes."""
    if target.is_resumed:
        with suppress(FileNotFoundError), target.draft.readable().open(path) as earlier:
            if earlier.read_all(len(data)) == data:
                target.draft.keep(path)
                return
    target.draft.write(path, lambda sink: sink.write([data]))
