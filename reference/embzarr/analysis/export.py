"""`export`: stream a table, a slot or chosen rows into a file or folder that other tools read."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from embzarr.analysis.parquet_folder import write_folder
from embzarr.analysis.selection import Selector, select_changes
from embzarr.array.source import SUSPECT_BYTES
from embzarr.checkpoint.batches import Batch, Records, Selection, provenance
from embzarr.display import as_html
from embzarr.errors import UsageError, printable
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.messages import Note, import_extra, listed
from embzarr.parallel import Meter, Progress
from embzarr.rows.given_ids import encode
from embzarr.rows.space import RowIds
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store
from embzarr.storage.output import output_path, replacing
from embzarr.workers import Workers, not_visible

ROW_GROUP_BYTES = 8 * 2**20
_WITH_IDS = ".parquet or .safetensors"

_Writer = Callable[[BinaryIO, Selection, Iterator[Batch]], None]


@dataclass(frozen=True)
class ExportReport:
    path: str
    name: str
    """The slot's name, or "weight"."""
    shape: tuple[int, int]
    notes: list[Note]
    evicted: list[int | str] = field(default_factory=list)
    """With `since`, the ids that only the older checkpoint has."""

    def __str__(self) -> str:
        text = f"{self.path}: {self.shape[0]:,} x {self.shape[1]} values of {self.name}"
        if self.evicted:
            text += f"; {len(self.evicted):,} ids were evicted: {listed(self.evicted)}"
        return printable(text, keep="")

    def _repr_html_(self) -> str:
        return as_html(str(self), (f"{note.key}: {note.text}" for note in self.notes))


def export(
    path: Location,
    table: str,
    out: Location,
    ids: Any = None,
    *,
    ids_file: Location | Sequence[Location] = (),
    slot: str | None = None,
    id_kind: str | None = None,
    since: Location | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> ExportReport:
    """Write a table, or the rows that `ids` and `ids_file` name, to a .npy, .parquet or .safetensors file.

    `ids` is a list, an array or a slice, and each value in it is one id, just as it is. `slot` names an
    optimizer slot to write in place of the weights. A table that has ids or an id map needs `id_kind`: "raw"
    (or "hashed") for those, or "row" for row numbers. `since` is an older checkpoint, and chooses the rows
    that differ from its rows, which .npy cannot hold.

    A URL, or a name with no suffix, becomes a folder of Parquet files. Those are written in parallel, and
    also have the optimizer's slots. A single file is written in order, so by one worker.
    """
    write, workers = writer_for(out), Workers(executor, progress)
    if since is None:
        selector = Selector(path, table, slot, id_kind)
        selector.add_given(ids, ids_file)
        return export_selection(selector.selection(), out, workers)
    if ids is not None or ids_file:
        raise UsageError("since= chooses the rows, so give no ids")
    if write is _write_npy:
        raise UsageError(f".npy has no place to say which rows have changed; export to {_WITH_IDS}")
    stores = open_store(path), open_store(since)
    ((selection, evicted),) = workers.results([partial(_changes, *stores, table, slot, id_kind)])
    return replace(export_selection(selection, out, workers), evicted=evicted.tolist())


def _changes(
    new: Store, old: Store, table: str, slot: str | None, id_kind: str | None, _: Meter
) -> tuple[Selection, NDArray]:
    return select_changes(new.location, table, old.location, slot, id_kind)


def writer_for(out: Location) -> _Writer | None:
    """None for a folder.

    Call it before ids are read, or an output name that follows them would be taken for one.
    """
    name = os.fspath(out)
    suffix, is_url = os.path.splitext(name)[1].lower(), "://" in name and not name.startswith("file://")
    is_an_id = re.fullmatch(r"[\d:,+-]*", name)
    is_folder = name.endswith("/") or not (suffix or is_an_id) or (is_url and suffix == ".parquet")
    if is_folder and not re.match("https?:", name):
        return None
    output_path(out)
    if suffix not in WRITERS:
        ways = f"end it in one of {', '.join(WRITERS)}, or in / for a folder of Parquet files"
        raise UsageError(f"cannot tell a format from the output name {name!r}; {ways}")
    return WRITERS[suffix]


def export_selection(selection: Selection, out: Location, workers: Workers) -> ExportReport:
    write, path = writer_for(out), os.fspath(out)
    if selection.source.whole.volume * selection.source.itemsize > SUSPECT_BYTES and selection.is_whole:
        selection.source.probe()
    workers.meter.total = selection.count * selection.width * selection.source.itemsize
    if write:
        target = output_path(out)
        nearest = open_store(next(folder for folder in target.parents if folder.is_dir()))
        workers.results([partial(_write_file, write, selection, str(target), nearest)])
        if not target.is_file():
            raise not_visible(str(target))
        left_out = selection.columns if write is _write_npy else ()
        notes = [Note(name, f"this column was left out; {_WITH_IDS} has a place for it") for name in left_out]
    else:
        store = open_store(out)
        notes = write_folder(selection, _values_name(selection), store, workers)
        path = store.location if "://" in path else path
    return ExportReport(path, selection.name, (selection.count, selection.width), selection.notes + notes)


def _write_file(write: _Writer, selection: Selection, path: str, folder: Store, meter: Meter) -> None:
    """`folder` is sent along so that a worker checks that it sees it."""
    with replacing(path, selection.table.tree.store.location) as file:
        write(file, selection, _metered(selection, meter))


def _metered(selection: Selection, meter: Meter) -> Iterator[Batch]:
    for batch in selection.batches() if selection.width else ():
        yield batch
        meter.advance(batch.values.nbytes)


def _write_npy(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """The values alone. The format has no bfloat16, so that widens to float32, which loses nothing."""
    if isinstance(selection.parts, RowIds):
        ways = f'name the ids, pass id_kind="row", or export to {_WITH_IDS}'
        message = f".npy has no place for the rows' ids; {ways}"
        raise UsageError(message, table=selection.table.entry.key)
    header = {
        "descr": dtypes.readable(selection.source.dtype).str,
        "fortran_order": False,
        "shape": (selection.count, selection.width),
    }
    np.lib.format.write_array_header_1_0(file, header)
    for batch in batches:
        file.write(selection.readable(batch).data)


def _write_parquet(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """A column of ids and a column of fixed-size lists. bfloat16 widens to float32."""
    records = Records(selection, _values_name(selection), dtypes.readable)
    arrow, parquet = records.arrow, import_extra("pyarrow.parquet", "parquet", "Parquet")
    # Trained values neither repeat nor compress, so only the ids get a codec and statistics.
    only_ids = {"compression": {selection.id_name: "snappy"}, "write_statistics": [selection.id_name]}
    with parquet.ParquetWriter(file, records.schema, use_dictionary=False, **only_ids) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(records.batch(batch))
            size += max(group[-1].nbytes, 4 * batch.values.size)  # the writer widens each value
            if size >= ROW_GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.Table.from_batches(group))


def _write_safetensors(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """Any ids go beside the values. The format has no strings, so those are kept as in a checkpoint."""
    from embzarr.foreign.formats.safetensors import StreamedTensor, write  # `rows` starts faster without

    count, source = selection.count, selection.source
    tensors = {}
    if selection.are_strings:
        size = sum(sum(map(len, strings)) for strings in _encoded_ids(selection))
        joined = (np.frombuffer(b"".join(strings), np.uint8) for strings in _encoded_ids(selection))
        tensors["id_offsets"] = StreamedTensor("int64", (count + 1,), _id_offsets(selection))
        tensors["id_bytes"] = StreamedTensor("uint8", (size,), joined)
    elif not selection.is_whole:
        tensors[selection.id_name] = StreamedTensor(selection.id_type.name, (count,), selection.ids())
    for name, column in selection.columns.items():
        tensors[name] = StreamedTensor(column.dtype, (count,), selection.column(name))
    values = (batch.values for batch in batches)
    tensors[_values_name(selection)] = StreamedTensor(source.dtype, (count, selection.width), values)
    write(file, tensors, provenance(selection.table, source))


def _encoded_ids(selection: Selection) -> Iterator[list[bytes]]:
    return (encode(ids, selection.table.entry.key) for ids in selection.ids())


def _id_offsets(selection: Selection) -> Iterator[NDArray]:
    ends = np.zeros(1, np.int64)
    yield ends
    for strings in _encoded_ids(selection):
        ends = ends[-1] + np.cumsum(list(map(len, strings)), dtype=np.int64)
        yield ends


WRITERS: dict[str, _Writer] = {
    ".npy": _write_npy,
    ".parquet": _write_parquet,
    ".safetensors": _write_safetensors,
}


def _values_name(selection: Selection) -> str:
    """A slot may have any name, even one that the file needs for something else."""
    taken = selection.name in (selection.id_name, "id_offsets", "id_bytes", "__metadata__")
    return f"optimizer/{selection.name}" if taken else selection.name
