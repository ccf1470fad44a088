"""`export`: stream a table, a slot or chosen rows into one file that other tools read."""

import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from embzarr.analysis.ids import IdFile, is_url
from embzarr.analysis.selection import Batch, Selection, Selector, select_changes
from embzarr.array.source import SUSPECT_BYTES
from embzarr.checkpoint.arrow import Records, provenance
from embzarr.checkpoint.display import as_html
from embzarr.checkpoint.given_ids import encode
from embzarr.checkpoint.stored_ids import RowIds
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.messages import Note, import_extra, listed, printable
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location
from embzarr.storage.base import writing
from embzarr.storage.file_systems import copy_access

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
    progress: Progress | None = None,
) -> ExportReport:
    """Write a table, or the rows that `ids` and `ids_file` name, to a .npy, .parquet or .safetensors file.

    `ids` is a list, an array or a slice, and each value in it is one id, just as it is. `slot` names an
    optimizer slot to write in place of the weights. A table that has ids or an id map needs `id_kind`: "raw"
    (or "hashed") for those, or "row" for row numbers. `since` is an older checkpoint, and chooses the rows
    that differ from its rows, which .npy cannot hold.
    """
    write = writer_for(out)
    files = [ids_file] if isinstance(ids_file, str | os.PathLike) else ids_file
    if since is None:
        selector = Selector(path, table, slot, id_kind)
        if ids is not None:
            selector.add(ids)
        for file in files:
            selector.add_file(IdFile.read(file))
        return export_selection(selector.selection(), out, progress)
    if ids is not None or files:
        raise UsageError("--since (since= in Python) chooses the rows, so give no ids")
    if write is _write_npy:
        raise UsageError(f".npy has no place to say which rows have changed; export to {_WITH_IDS}")
    selection, evicted = select_changes(path, table, since, slot, id_kind)
    return replace(export_selection(selection, out, progress), evicted=evicted.tolist())


def writer_for(out: Location) -> _Writer:
    """Call it before ids are read, or an output name that follows them would be taken for one."""
    _check_local(name := os.fspath(out))
    if not (write := WRITERS.get(os.path.splitext(name)[1].lower())):
        suffixes = ", ".join(WRITERS)
        raise UsageError(f"cannot tell a format from the output name {name!r}; end it in one of {suffixes}")
    return write


def export_selection(selection: Selection, out: Location, progress: Progress | None) -> ExportReport:
    write, path = writer_for(out), os.fspath(out)
    if selection.source.whole.volume * selection.source.itemsize > SUSPECT_BYTES and selection.is_whole:
        selection.source.probe()
    with replacing(path, selection.table.tree.store.location) as file:
        write(file, selection, _metered(selection, write is _write_parquet, progress))
    return ExportReport(path, selection.name, (selection.count, selection.width), selection.notes)


def _metered(selection: Selection, whole_rows: bool, progress: Progress | None) -> Iterator[Batch]:
    meter = Meter(progress, selection.count * selection.width * selection.source.itemsize)
    for batch in selection.batches(whole_rows=whole_rows) if selection.width else ():
        yield batch
        meter.advance(batch.values.nbytes)


def _write_npy(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """The values alone. The format has no bfloat16, so that widens to float32, which loses nothing."""
    if isinstance(selection.parts, RowIds):
        ways = f"name the ids, pass --id-kind row (id_kind= in Python), or export to {_WITH_IDS}"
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
    source, names = selection.source, (selection.id_name, _values_name(selection))
    about = provenance(selection.table, source)
    records = Records(names, selection.are_strings, source, dtypes.readable(source.dtype), about)
    arrow, parquet = records.arrow, import_extra("pyarrow.parquet", "parquet", "Parquet")
    # Trained values neither repeat nor compress, so only the ids get a codec and statistics.
    only_ids = {"compression": {selection.id_name: "snappy"}, "write_statistics": [selection.id_name]}
    with parquet.ParquetWriter(file, records.schema, use_dictionary=False, **only_ids) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(records.batch(batch.ids, selection.readable(batch)))
            size += max(group[-1].nbytes, 4 * batch.values.size)  # the writer widens each value
            if size >= ROW_GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.Table.from_batches(group))


def _write_safetensors(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """Written here, as its library needs whole tensors in memory. Any ids go beside the values."""
    count, stored = selection.count, dtypes.stored(selection.source.dtype)
    header: dict[str, object] = {"__metadata__": provenance(selection.table, selection.source)}
    start = 8 * (count + selection.are_strings) * (not selection.is_whole)
    stop = start + count * selection.width * stored.itemsize
    strings = partial(map, partial(encode, key=selection.table.entry.key))
    if selection.are_strings:  # the format has none, so they are kept as in a checkpoint
        size = sum(sum(map(len, encoded)) for encoded in strings(selection.ids()))
        header["id_offsets"] = {"dtype": "I64", "shape": [count + 1], "data_offsets": [0, start]}
        header["id_bytes"] = {"dtype": "U8", "shape": [size], "data_offsets": [stop, stop + size]}
    elif not selection.is_whole:
        header[selection.id_name] = {"dtype": "I64", "shape": [count], "data_offsets": [0, start]}
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    header[_values_name(selection)] = {
        "dtype": special.get(selection.source.dtype, f"{stored.kind.upper()}{8 * stored.itemsize}"),
        "shape": [count, selection.width],
        "data_offsets": [start, stop],
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # readers map the file, and want the tensors aligned
    file.write(len(text).to_bytes(8, "little") + text)
    if selection.are_strings:
        ends = np.zeros(1, "<i8")
        file.write(ends.data)
        for encoded in strings(selection.ids()):
            ends = ends[-1] + np.cumsum(list(map(len, encoded)), dtype="<i8")
            file.write(ends.data)
    elif not selection.is_whole:
        file.writelines(ids.astype("<i8").data for ids in selection.ids())
    file.writelines(batch.values.data for batch in batches)
    if selection.are_strings:
        file.writelines(map(b"".join, strings(selection.ids())))


WRITERS: dict[str, _Writer] = {
    ".npy": _write_npy,
    ".parquet": _write_parquet,
    ".safetensors": _write_safetensors,
}


def _values_name(selection: Selection) -> str:
    """A slot may have any name, even one that the file needs for something else."""
    taken = selection.name in (selection.id_name, "id_offsets", "id_bytes", "__metadata__")
    return f"optimizer/{selection.name}" if taken else selection.name


@contextmanager
def replacing(path: str, checkpoint: str) -> Iterator[BinaryIO]:
    """A file already at `path` is replaced only once the block has succeeded."""
    target = _target(path, checkpoint)
    unfinished = target.with_name(f".embzarr-{secrets.token_hex(8)}.partial")
    with writing(path):
        try:
            # Private from the start: whoever opens a file keeps their access when its mode changes.
            mode = 0o600 if target.exists() else 0o666
            with open(unfinished, "xb", opener=partial(os.open, mode=mode)) as file:
                copy_access(str(target), str(unfinished))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, target)
        finally:
            with suppress(OSError):
                unfinished.unlink()


def _check_local(path: str) -> None:
    if is_url(path):
        raise UsageError("cannot write to a URL: give the path of a local file")
    if not path or "\0" in path:
        raise UsageError(f"cannot write to {path!r}: give the path of a local file")


def _target(path: str, checkpoint: str) -> Path:
    _check_local(path)
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not os.path.isdir(target.parent):
        raise UsageError(f"cannot write to {path}: there is no folder {target.parent}")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"cannot write to {path}: it exists and is not a plain file")
    if target.is_relative_to(checkpoint):
        raise UsageError(f"cannot write to {path}: it lies inside the checkpoint, which never changes")
    return target
