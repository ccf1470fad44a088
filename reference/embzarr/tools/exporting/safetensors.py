"""safetensors, written here because its library needs whole tensors in memory."""

import json
from collections.abc import Iterator
from typing import BinaryIO

from embzarr.format import dtypes
from embzarr.tools.exporting.provenance import provenance, values_name
from embzarr.tools.selection.rows import Batch, Selection


def write_safetensors(file: BinaryIO, selection: Selection, batches: Iterator[Batch]) -> None:
    """Unless the file holds every row in order, the ids come first, as a tensor of their own."""
    count, stored = selection.count, dtypes.stored(selection.dtype)
    with_ids = selection.ids_given or selection.ids_from_map
    start = 8 * count * with_ids
    header: dict[str, object] = {"__metadata__": provenance(selection)}
    if with_ids:
        header[selection.id_name] = {"dtype": "I64", "shape": [count], "data_offsets": [0, start]}
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    header[values_name(selection)] = {
        "dtype": special.get(selection.dtype, f"{stored.kind.upper()}{8 * stored.itemsize}"),
        "shape": [count, selection.width],
        "data_offsets": [start, start + count * selection.width * stored.itemsize],
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # readers map the file, and want the tensors aligned
    file.write(len(text).to_bytes(8, "little") + text)
    for ids in selection.ids() if with_ids else ():
        file.write(ids.astype("<i8").data)
    for batch in batches:
        file.write(batch.values.data)
