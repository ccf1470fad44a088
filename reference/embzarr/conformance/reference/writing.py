"""Write a checkpoint from the protocol's values."""

import numpy as np

from embzarr.array.source import InMemory
from embzarr.checkpoint.builder import Builder
from embzarr.format import dtypes, tagged
from embzarr.format.documents import Json
from embzarr.format.entries import Entry, IdMap, Sharding, TableEntry
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.root import Run


def write_checkpoint(path: str, content: Json) -> None:
    extra_state = tagged.decode_each(content["extra_state"], "extra_state")
    run = Run.checked(content["step"], tagged.decode(content["metadata"], "metadata"), extra_state)
    with Builder(path, run) as builder:
        for given in content["tables"] + content["dense"]:
            entry = _entry(given)
            builder.write(entry, {name: _source(array) for name, array in _arrays(entry, given).items()})


def _entry(given: Json) -> Entry:
    common: Json = {"key": given["key"], "aliases": tuple(given["aliases"]), "optimizer": None}
    common |= {"shape": tuple(given["values"]["shape"]), "dtype": given["values"]["dtype"]}
    if optimizer := given["optimizer"]:
        slots = {name: slot | {"folder": ""} for name, slot in optimizer["slots"].items()}
        common["optimizer"] = OptimizerRecord.from_json(optimizer | {"slots": slots})
    if "name" not in given:
        return Entry(**common)
    if id_map := given["id_map"]:
        types = {name: array["dtype"] for name, array in id_map["arrays"].items()}
        id_map = IdMap.from_json(id_map | {"arrays": types})
    return TableEntry(
        **common,
        name=given["name"],
        sharding=Sharding.from_json(given["sharding"]),
        features=tuple(given["features"]),
        pooling=given["pooling"],
        bits=given["quantized"] and given["quantized"]["bits"],
        id_map=id_map,
    )


def _arrays(entry: Entry, given: Json) -> Json:
    """By their paths below the entry."""
    arrays = {entry.value_path: given["values"]}
    if given.get("quantized"):
        arrays = {name: given["quantized"][name] for name in ("codes", "scale", "bias")}
    if given.get("id_map"):
        arrays |= {f"id_map/{name}": array for name, array in given["id_map"]["arrays"].items()}
    if entry.optimizer:
        arrays |= {entry.optimizer.slot_path(name): a for name, a in given["optimizer"]["slots"].items()}
    return arrays


def _source(array: Json) -> InMemory:
    values = np.frombuffer(bytes.fromhex(array["hex"]), dtypes.stored(array["dtype"]))
    return InMemory(values.reshape(array["shape"]), array["dtype"])
