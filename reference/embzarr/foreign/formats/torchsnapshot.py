"""Snapshots of torchsnapshot."""

import base64
import json
import os
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import (
    ANY_RANK,
    MAX_PATH_PARTS,
    ByRank,
    Format,
    KeyPath,
    LazyLeaves,
    ListIndex,
    SourceContents,
    SourceFiles,
)
from embzarr.foreign.files import ByteRange, Files, count, counts, inner_path, parsing, text
from embzarr.foreign.formats import torch_save
from embzarr.foreign.formats.pickles import from_bytes
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.geometry import Box

_INDEX = ".snapshot_metadata"
_CONTAINERS = ("dict", "OrderedDict", "list")
_MAX_WORLD_SIZE = 10**6
_INLINE: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "str": text,
    "bool": {"True": True, "False": False}.__getitem__,
    "float": lambda value: struct.unpack("<d", base64.b64decode(value, validate=True))[0],
    "bytes": lambda value: from_bytes(base64.b64decode(value, validate=True)),
}

_Entries = dict[int, Any]
"""One path's entries in the index, by rank."""


def _read(source: SourceFiles) -> SourceContents:
    files = source.files
    with parsing(_INDEX):
        data = files.read_all(_INDEX)
        if data.startswith((b"version:", b"manifest:")):
            raise UnsupportedError("the YAML index of early torchsnapshot releases is not supported")
        index = json.loads(data)
        world_size = count(index["world_size"])
        by_name: dict[str, _Entries] = {}
        for key, entry in index["manifest"].items():
            rank, _, name = text(key).partition("/")
            if not 0 <= int(rank) < world_size <= _MAX_WORLD_SIZE:
                raise ValueError(f"{key!r} belongs to none of its {world_size} ranks")
            by_name.setdefault(name, {})[int(rank)] = entry
        leaves: LazyLeaves = {
            path: partial(_copies, files, each, world_size) for path, each in _leaves(by_name)
        }
    return SourceContents(
        "torchsnapshot", files, _INDEX, leaves, world_size, cuts_shards=True, has_rank_copies=True
    )


FORMAT = Format(_read, lambda files, name, head: os.path.basename(name) == _INDEX, markers=(_INDEX,))


def _leaves(by_name: dict[str, _Entries]) -> Iterator[tuple[KeyPath, _Entries]]:
    """An empty container counts as a leaf."""
    paths: dict[str, KeyPath] = {"": ()}
    keys: dict[str, dict[str, str | int]] = {}
    for name in sorted(by_name, key=lambda name: name.count("/")):
        parent, _, last = name.rpartition("/")
        if parent in by_name and parent not in keys:
            keys[parent] = {str(key): key for key in _listed_keys(by_name[parent])}
        if not parent:
            part: str | int = unquote(last)
        else:
            part = keys[parent][unquote(last)] if keys[parent] else ListIndex(count(int(last)))
        paths[name] = (*paths[parent], part)
        if len(paths[name]) > MAX_PATH_PARTS:
            raise ValueError(f"{name!r} is nested too deeply")
    found = {paths[name] for name in by_name}
    for name, entries in by_name.items():
        for key in _listed_keys(entries):
            if (*paths[name], key) not in found:
                raise ValueError(f"{name!r} lists {key!r}, which has no entry")
        if name not in keys:
            yield paths[name], entries
        elif any(entry["type"] not in _CONTAINERS for entry in entries.values()):
            raise UnsupportedError(f"{name!r} is a container on some ranks and a value on others")


def _listed_keys(entries: _Entries) -> list[str | int]:
    keys = [key for entry in entries.values() for key in entry.get("keys", ())]
    return [key if type(key) is int else str(key) for key in keys]


def _copies(files: Files, entries: _Entries, world_size: int) -> ByRank:
    with parsing(_INDEX):
        if all(entry["type"] == "ShardedTensor" for entry in entries.values()):
            shards = [(rank, shard) for rank, entry in sorted(entries.items()) for shard in entry["shards"]]
            return {ANY_RANK: _assembled(files, shards)}
        # A replicated entry is listed under rank 0, whichever rank wrote it. Only inline ones were compared.
        if 0 in entries and entries[0].get("replicated") and entries[0]["type"] in _INLINE:
            return dict.fromkeys(range(world_size), _value(files, entries[0], 0))
        writers = {ANY_RANK if entry.get("replicated") else rank: entry for rank, entry in entries.items()}
        return {rank: _value(files, entry, rank) for rank, entry in sorted(writers.items())}


def _value(files: Files, entry: Any, rank: int) -> Any:
    match kind := text(entry["type"]):
        case "Tensor":
            return _tensor(files, entry, rank)
        case "ChunkedTensor":
            return _assembled(files, [(rank, chunk) for chunk in entry["chunks"]], entry)
        case "object":
            return torch_save.load_item(files, *_byte_range(files, entry), rank)
        case _ if kind in _CONTAINERS:
            return [] if kind == "list" else {}
        case _ if kind in _INLINE:
            return _INLINE[kind](entry["serialized_value"])
    raise UnsupportedError(f"torchsnapshot's {kind!r} entries are not supported")


def _byte_range(files: Files, entry: Any) -> tuple[str, int, int]:
    file = inner_path(entry["location"])
    start, end = counts(entry.get("byte_range") or (0, files.size(file)))
    files.require(file, end)
    return file, start, count(end - start)


def _tensor(files: Files, entry: Any, rank: int) -> ForeignArray:
    shape, dtype = counts(entry["shape"]), dtypes.logical_name(text(entry["dtype"]), "")
    file, start, length = _byte_range(files, entry)
    if entry["serializer"] == "buffer_protocol":
        if not entry.get("byte_range"):
            files.require(file, Box.whole(shape).volume * dtypes.stored(dtype).itemsize, exactly=True)
        return ForeignArray.contiguous(shape, dtype, ByteRange(files, file, start, length), rank)
    if entry["serializer"] != "torch_save":
        raise UnsupportedError(f"torchsnapshot's {text(entry['serializer'])!r} serializer is not supported")
    tensor = torch_save.load_item(files, file, start, length, rank)
    if not isinstance(tensor, ForeignArray) or (tensor.tensor_shape, tensor.dtype) != (shape, dtype):
        raise ValueError(f"{file} does not hold the tensor that it describes")
    return tensor


def _assembled(files: Files, parts: list[tuple[int, Any]], whole: Any = None) -> ForeignArray:
    """A sharded tensor has no `whole` entry, so only its parts tell its shape and type."""
    boxes, types = [], set()
    for rank, part in parts:
        array = _tensor(files, part["tensor"], rank)
        box = Box(counts(part["offsets"]), counts(part["sizes"]))
        if array.tensor_shape != box.sizes:
            raise ValueError(f"a piece of size {box.sizes} holds a tensor of shape {array.tensor_shape}")
        types.add(array.dtype)
        boxes.append(array.parts[0].placed_at(box))
    if len(types) != 1:
        raise ValueError("a tensor has no pieces, or pieces of several types")
    ends = [stored.box.ends for stored in boxes]
    shape = counts(whole["shape"]) if whole else tuple(map(max, zip(*ends, strict=True)))
    return ForeignArray.tiled(shape, types.pop(), boxes, sharded=not whole)
