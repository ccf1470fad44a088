"""Read a checkpoint into the protocol's values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embzarr.checkpoint import reader
from embzarr.checkpoint.indexing import Array
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes, tagged
from embzarr.format.documents import Json
from embzarr.format.entries import TableEntry


def read_checkpoint(path: str) -> Json:
    checkpoint = reader.open(path)
    return {
        "step": checkpoint.step,
        "metadata": tagged.encode(checkpoint.metadata, "metadata"),
        "extra_state": tagged.encode_each(checkpoint.extra_state, "extra_state"),
        "tables": [_entry(table) for table in checkpoint.tables.values()],
        "dense": [_entry(entry) for entry in checkpoint.dense.values()],
    }


def read_rows(path: str, key: str, rows: Sequence[int]) -> Json:
    return _array(reader.open(path).tables[key].weight, rows)


def _array(array: Array, index: Any = ...) -> Json:
    values, dtype = np.asarray(array[index]), array.__embzarr_source__().dtype
    if dtype == "bfloat16":
        values = values.view(np.uint32) >> 16
    data = np.asarray(values, dtypes.stored(dtype)).tobytes()
    return {"dtype": dtype, "shape": list(values.shape), "hex": data.hex()}


def _part(stored: StoredEntry, name: str) -> Json:
    part = stored.array(name)
    return _array(Array(part, [part], name, part.shape))


def _entry(stored: reader.Table | reader.Dense) -> Json:
    try:
        record = stored.__embzarr_entry__().entry.optimizer
    except UnsupportedError:
        return {"key": stored.key, "status": "unsupported"}
    entry: Json = {"key": stored.key, "aliases": list(stored.aliases), "optimizer": None}
    if record and stored.optimizer:
        entry["optimizer"] = record.to_json()
        for name, slot in entry["optimizer"]["slots"].items():
            slot |= _array(stored.optimizer.state[name])
    return entry | (_table(stored) if isinstance(stored, reader.Table) else {"values": _array(stored.value)})


def _table(table: reader.Table) -> Json:
    stored = table.__embzarr_entry__()
    entry = stored.entry
    assert isinstance(entry, TableEntry)
    fields: Json = {"name": table.name, "features": list(table.features), "pooling": entry.pooling}
    fields |= {"values": _array(table.weight), "sharding": table.sharding.to_json()}
    fields |= {"quantized": None, "id_map": None}
    if entry.bits:
        parts = {name: _part(stored, name) for name in ("codes", "scale", "bias")}
        fields["quantized"] = {"bits": entry.bits, **parts}
    if entry.id_map:
        arrays = {name: _part(stored, f"id_map/{name}") for name in entry.id_map.arrays}
        fields["id_map"] = entry.id_map.to_json() | {"arrays": arrays}
    return fields
