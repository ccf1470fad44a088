"""`export`: stream a table, a slot or chosen rows into one file that other tools read."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from embzarr.checkpoint.id_map import StoredIdMap
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.messages import Note, import_extra
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location
from embzarr.storage.base import writing
from embzarr.tools.selection import Batch, Selection, select

ROW_GROUP_BYTES = 8 * 2**20


@dataclass(frozen=True)
class ExportReport:
    name: str
    """The slot's name, or "weight"."""
    shape: tuple[int, int]
    notes: list[Note]


def export(
    path: Location,
    table: str,
    out: str,
    ids: Sequence[str] = (),
    *,
    ids_file: Sequence[str] = (),
    slot: str | None = None,
    id_kind: str | None = None,
    progress: Progress | None = None,
) -> ExportReport:
    """The suffix of `out` chooses the format. The rows are chosen as `select` does."""
    # Before ids are read, or an output name that follows them would be taken for one.
    write = WRITERS.get(os.path.splitext(out)[1].lower())
    if not write:
        suffixes = ", ".join(WRITERS)
        raise UsageError(f"cannot tell a format from the output name {out!r}; end it in one of {suffixes}")
    selection = select(path, table, ids, ids_file=ids_file, slot=slot, id_kind=id_kind)
    with replacing(out, selection.table.tree.store.location) as file:
        write(file, selection, _metered(selection, progress))
    return ExportReport(selection.name, (selection.count, selection.width), selection.notes)


def _metered(selection: Selection, progress: Progress | None) -> Iterator[Batch]:
    meter = Meter(progress, selection.count * selection.width * selection.source.itemsize)
    for batch in selection.batches():
        yield batch
        meter.advance(batch.values.nbytes)


def _write_npy(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """The values alone. The format has no bfloat16, so that widens to float32, which loses nothing."""
    if isinstance(selection.parts, StoredIdMap):
        message = ".npy has no place for the rows' ids; name the ids, or export to .parquet or .safetensors"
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
    arrow, parquet = (import_extra(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    if not selection.width:
        raise UsageError("Parquet cannot hold rows of no values; use .npy", table=selection.table.entry.key)
    element = arrow.field("element", arrow.from_numpy_dtype(dtypes.readable(selection.source.dtype)), False)
    row_type = arrow.list_(element, selection.width)
    columns = [(selection.id_name, arrow.int64(), False), (_values_name(selection), row_type, False)]
    schema = arrow.schema([arrow.field(*column) for column in columns], _provenance(selection))

    def records(batch: Batch) -> Any:
        rows = arrow.FixedSizeListArray.from_arrays(_flat(arrow, selection.readable(batch)), type=row_type)
        return arrow.RecordBatch.from_arrays([_flat(arrow, batch.ids), rows], schema=schema)

    # Trained values neither repeat nor compress, so only the ids get a codec and statistics.
    only_ids = {"compression": {selection.id_name: "snappy"}, "write_statistics": [selection.id_name]}
    with parquet.ParquetWriter(file, schema, use_dictionary=False, **only_ids) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(records(batch))
            size += max(group[-1].nbytes, 4 * batch.values.size)  # the writer widens each value
            if size >= ROW_GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.Table.from_batches(group))


def _flat(arrow: Any, values: NDArray) -> Any:
    """Unlike `pyarrow.array`, this does not load pandas, which would cost more memory than the export."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values.ravel()
    kind = arrow.from_numpy_dtype(values.dtype)
    return arrow.Array.from_buffers(kind, values.size, [None, arrow.py_buffer(data)])


def _write_safetensors(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """Written here, as its library needs whole tensors in memory. Any ids come first, as a tensor."""
    count, stored = selection.count, dtypes.stored(selection.source.dtype)
    with_ids = not selection.is_whole
    start = 8 * count if with_ids else 0
    header: dict[str, object] = {"__metadata__": _provenance(selection)}
    if with_ids:
        header[selection.id_name] = {"dtype": "I64", "shape": [count], "data_offsets": [0, start]}
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    header[_values_name(selection)] = {
        "dtype": special.get(selection.source.dtype, f"{stored.kind.upper()}{8 * stored.itemsize}"),
        "shape": [count, selection.width],
        "data_offsets": [start, start + count * selection.width * stored.itemsize],
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # readers map the file, and want the tensors aligned
    file.write(len(text).to_bytes(8, "little") + text)
    if with_ids:
        for ids in selection.ids():
            file.write(ids.astype("<i8").data)
    for batch in batches:
        file.write(batch.values.data)


WRITERS = {".npy": _write_npy, ".parquet": _write_parquet, ".safetensors": _write_safetensors}


def _provenance(selection: Selection) -> dict[str, str]:
    return {
        "embzarr.save_id": selection.table.tree.root.save_id,
        "embzarr.table": selection.table.entry.key,
        "embzarr.dtype": selection.source.dtype,
    }


def _values_name(selection: Selection) -> str:
    """A slot may have any name, even one that the file needs for something else."""
    taken = selection.name in (selection.id_name, "__metadata__")
    return f"optimizer/{selection.name}" if taken else selection.name


@contextmanager
def replacing(path: str, checkpoint: str) -> Iterator[BinaryIO]:
    """A file already at `path` is replaced only once the block has succeeded."""
    target = _target(path, checkpoint)
    partial = target.with_name(f".embzarr-{secrets.token_hex(8)}.partial")
    with writing(path):
        try:
            with open(partial, "xb") as file:
                with suppress(OSError):  # there may be no such file, or no modes on this file system
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            with suppress(OSError):
                partial.unlink()


def _target(path: str, checkpoint: str) -> Path:
    if not path or "://" in path or "\0" in path:
        raise UsageError(f"cannot write to {path!r}: give the path of a local file")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not os.path.isdir(target.parent):
        raise UsageError(f"cannot write to {path}: there is no folder {target.parent}")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"cannot write to {path}: it exists and is not a plain file")
    if target.is_relative_to(checkpoint):
        raise UsageError(f"cannot write to {path}: it lies inside the checkpoint, which never changes")
    return target
