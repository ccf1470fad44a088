"""The adapter for embzarr itself, in both roles: `python -m embzarr.conformance.reference [--verify]`."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from embzarr.array.source import InMemory
from embzarr.checkpoint import reader
from embzarr.checkpoint.bases import named_as_base, open_as_base
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.deltas import Version, cut_down, version_in
from embzarr.checkpoint.indexing import Array
from embzarr.checkpoint.tree import StoredEntry, open_with_hints
from embzarr.checkpoint.verification import verify
from embzarr.conformance.cases import FEATURES
from embzarr.errors import CheckpointError, InvalidCheckpointError, UnsupportedError
from embzarr.format import dtypes, tagged
from embzarr.format.documents import Json
from embzarr.format.entries import COLUMNS, DENSE, TABLES, Entry, Sharding, StateEntry, TableEntry
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.root import RunRecord
from embzarr.format.row_space import INDEX, IdMap, IdsRecord
from embzarr.format.state import JobState
from embzarr.storage import open_store


def read_checkpoint(path: str) -> Json:
    checkpoint = reader.open(path)
    tree = open_with_hints(open_store(path))
    state, listings = tree.state()
    entries = [_entry(reader.Dense(tree, listing)) for listing in listings]
    return {
        **({"state": state.to_json() | {"entries": entries}} if state.names else {}),
        "step": checkpoint.step,
        "metadata": tagged.encode(checkpoint.metadata, "metadata"),
        "extra_state": tagged.encode_each(tree.run().extra_state, "extra_state"),
        "tables": [_entry(reader.Table(tree, listing)) for listing in tree.index(TABLES)],
        "dense": [_entry(reader.Dense(tree, listing)) for listing in tree.index(DENSE)],
    }


def read_rows(path: str, key: str, rows: Sequence[int]) -> Json:
    return _array(reader.open(path).tables[key].weight, rows)


def find_rows(path: str, key: str, ids: Sequence[str]) -> list[int]:
    table = reader.open(path).tables[key]
    are_strings = table.ids is not None and table.ids.dtype == object
    if are_strings:
        return list(table.rows_of(ids, missing=-1).tolist())
    numbers = np.array(list(map(int, ids)), object)
    rows = np.full(len(numbers), -1)
    # No one type holds both -1 and 2**64 - 1.
    for of_one_sign in ((numbers >= -(2**63)) & (numbers < 0), (numbers >= 0) & (numbers < 2**64)):
        rows[of_one_sign] = table.rows_of(numbers[of_one_sign], missing=-1)
    return list(rows.tolist())


def _array(array: Array, index: Any = ...) -> Json:
    values, dtype = np.asarray(array[index]), array.__embzarr_source__().dtype
    if dtype == "bfloat16":
        values = values.view(np.uint32) >> 16
    data = np.asarray(values, dtypes.stored(dtype)).tobytes()
    return {"dtype": dtype, "shape": list(values.shape), "hex": data.hex()}


def _part(stored: StoredEntry, name: str) -> Json:
    part = stored.array(name)
    return _array(Array(part, stored.readers_of(name), name, part.shape))


def _entry(stored: reader.Table | reader.Dense) -> Json:
    try:
        manifest = stored.__embzarr_entry__().entry
    except UnsupportedError:
        return {"key": stored.key, "status": "unsupported"}
    entry: Json = {"key": stored.key, "aliases": list(stored.aliases), "optimizer": None}
    if manifest.follows:
        entry["follows"] = manifest.follows
    if manifest.optimizer and stored.optimizer:
        entry["optimizer"] = manifest.optimizer.to_json()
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
    if isinstance(entry.row_space, IdMap):
        arrays = {name: _part(stored, f"id_map/{name}") for name in entry.row_space.arrays}
        fields["id_map"] = entry.row_space.to_json() | {"arrays": arrays}
    if entry.ids:
        arrays = {name.removeprefix("ids/"): _part(stored, name) for name in stored.id_arrays()}
        fields["ids"] = entry.ids.to_json(entry.shape[0]) | {"arrays": arrays}
    return fields | (
        {"columns": {name: _array(each) for name, each in table.columns.items()}} if table.columns else {}
    )


def write_checkpoint(path: str, content: Json, base: str | None = None) -> None:
    extra_state = tagged.decode_each(content["extra_state"], "extra_state")
    run = RunRecord.checked(content["step"], tagged.decode(content["metadata"], "metadata"), extra_state)
    state = content.get("state")
    entries = [(given, _given_entry(given, Entry)) for given in content["tables"] + content["dense"]]
    entries += [(given, _given_entry(given, StateEntry)) for given in (state["entries"] if state else ())]
    tree = open_as_base(open_store(base)) if base else None
    with Builder(path, run, state=state and JobState.from_json(state)) as builder:
        builder.base = named_as_base(tree, builder.work.store) if tree else None
        for given, entry in entries:
            sources = {name: _source(array) for name, array in _arrays(entry, given).items()}
            theirs = version_in(tree, entry)
            builder.write(*(cut_down(Version(entry, sources), theirs) if theirs else (entry, sources)))
        builder.check_base()


def _given_entry(given: Json, dense_type: type[Entry]) -> Entry:
    common: Json = {"key": given["key"], "aliases": tuple(given["aliases"]), "optimizer": None}
    common |= {"shape": tuple(given["values"]["shape"]), "dtype": given["values"]["dtype"]}
    common["follows"] = given.get("follows")
    if optimizer := given["optimizer"]:
        slots = {name: slot | {"folder": ""} for name, slot in optimizer["slots"].items()}
        common["optimizer"] = OptimizerRecord.from_json(optimizer | {"slots": slots})
    if "name" not in given:
        return dense_type(**common)
    row_space = INDEX
    if given.get("ids"):
        row_space = IdsRecord.from_json(given["ids"], common["shape"][0])
    if id_map := given["id_map"]:
        types = {name: array["dtype"] for name, array in id_map["arrays"].items()}
        row_space = IdMap.from_json(id_map | {"arrays": types})
    return TableEntry(
        **common,
        name=given["name"],
        sharding=Sharding.from_json(given["sharding"]),
        features=tuple(given["features"]),
        pooling=given["pooling"],
        bits=given["quantized"] and given["quantized"]["bits"],
        row_space=row_space,
        columns={name: array["dtype"] for name, array in given.get("columns", {}).items()},
    )


def _arrays(entry: Entry, given: Json) -> Json:
    """By their paths below the entry."""
    arrays = {entry.value_path: given["values"]}
    if given.get("quantized"):
        arrays = {name: given["quantized"][name] for name in ("codes", "scale", "bias")}
    if given.get("id_map"):
        arrays |= {f"id_map/{name}": array for name, array in given["id_map"]["arrays"].items()}
    if given.get("ids"):
        arrays |= {f"ids/{name}": array for name, array in given["ids"]["arrays"].items()}
    arrays |= {COLUMNS + name: array for name, array in given.get("columns", {}).items()}
    if entry.optimizer:
        arrays |= {entry.optimizer.slot_path(name): a for name, a in given["optimizer"]["slots"].items()}
    return arrays


def _source(array: Json) -> InMemory:
    values = np.frombuffer(bytes.fromhex(array["hex"]), dtypes.stored(array["dtype"]))
    return InMemory(values.reshape(array["shape"]), array["dtype"])


def serve(respond: Callable[[Json], Json]) -> None:
    for line in sys.stdin.buffer:
        print(json.dumps(respond(json.loads(line))), flush=True)


def answer(request: Json, verify_first: bool = False) -> Json:
    """With `verify_first` the reader is a validator."""
    if request["op"] == "hello":
        return {"status": "ok", "features": FEATURES}
    path = request["path"]
    if request["op"] == "write":
        try:
            write_checkpoint(path, request["checkpoint"], request.get("base"))
        except CheckpointError as error:
            return {"status": "refused", "message": str(error)}
        return {"status": "ok"}
    try:
        if request["op"] == "rows":
            return {"status": "ok", "values": read_rows(path, request["key"], request["rows"])}
        if request["op"] == "find":
            return {"status": "ok", "rows": find_rows(path, request["key"], request["ids"])}
        for problem in verify(path).problems if verify_first else ():
            if not isinstance(problem, UnsupportedError):
                raise problem
        return {"status": "ok", "checkpoint": read_checkpoint(path)}
    except InvalidCheckpointError as error:
        return {"status": "invalid", "message": str(error)}
    except UnsupportedError as error:
        return {"status": "unsupported", "message": str(error)}


if __name__ == "__main__":
    serve(partial(answer, verify_first="--verify" in sys.argv))
