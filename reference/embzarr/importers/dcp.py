"""Checkpoints of torch.distributed.checkpoint."""

import re
from functools import partial
from typing import Any, NamedTuple

from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.geometry import Box, Shape
from embzarr.importers import pickles, torch_save
from embzarr.importers.contents import (
    MAX_PATH_PARTS,
    Contents,
    Copies,
    ForeignArray,
    KeyPath,
    Position,
    dotted,
)
from embzarr.importers.files import Files, count, counts, damaged, inner_path, parsing, text
from embzarr.importers.pickles import fields, pairs
from embzarr.importers.torch_save import PATH_GLOBALS, TYPE_GLOBALS

INDEX = ".metadata"
_CLASSES = (
    *("Metadata", "TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    *("TensorProperties", "_MEM_FORMAT_ENCODING", "MetadataIndex", "StorageMeta"),
)
_GLOBALS = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _CLASSES),
    *("torch.distributed.checkpoint.filesystem._StorageInfo", "torch.serialization._get_layout"),
    *("torch.Size", "collections.OrderedDict", *TYPE_GLOBALS, *PATH_GLOBALS),
}
_DATA_FILE = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")


class _Item(NamedTuple):
    file: str
    start: int
    length: int
    rank: int


def read(files: Files) -> Contents:
    with parsing(INDEX):
        index = fields(pickles.load(files.read(INDEX, 0, files.size(INDEX)), _GLOBALS))
        version = text(index.get("version") or "1.")
        if not version.startswith("1."):
            raise UnsupportedError(f"DCP's layout version {version[:20]!r} is not supported")
        items = {_item_key(key): _item(info) for key, info in pairs(index["storage_data"])}
        world_size = 1 + max((item.rank for item in items.values()), default=0)
        nested = index.get("planner_data")
        paths = {text(name): _path(name, path) for name, path in pairs(nested)} if nested else {}
        leaves = {}
        for name, stored in pairs(index["state_dict_metadata"]):
            path = paths[text(name)] if paths else (text(name),)
            if stored.name.endswith(".BytesStorageMetadata"):
                leaves[path] = partial(_value, files, items.pop((name, None)))
                continue
            described = fields(stored)
            chunks = [(box, items.pop((name, box.offsets))) for box in _boxes(described["chunks"])]
            dtype = _dtype(described["properties"])
            leaves[path] = partial(_tensor, files, name, _size(described["size"]), dtype, chunks)
        if items:
            raise ValueError(f"it has stored data for {next(iter(items))[0]!r}, but does not describe it")
    return Contents("DCP", files, INDEX, leaves, world_size)


def refuse_without_index(files: Files) -> None:
    """Say why a folder that DCP wrote has no index."""
    if files.has("__0.metadata"):
        raise UnsupportedError("DCP's per-rank metadata (use_collectives=False) is not supported")
    if files.has("__0_0.distcp"):
        raise damaged(INDEX, "the file is missing: the save did not finish, or a copy left out dotfiles")


def _dtype(properties: Any) -> Any:
    """Some releases of torch pickle the properties as a tuple."""
    dtype = properties.state[0] if isinstance(properties.state, tuple) else fields(properties)["dtype"]
    return dtype.name


def _size(size: Any) -> Shape:
    return counts(size.arguments[0] if isinstance(size, pickles.Call) else size)


def _boxes(chunks: Any) -> list[Box]:
    boxes = [Box(_size(chunk["offsets"]), _size(chunk["sizes"])) for chunk in map(fields, chunks)]
    return list(dict.fromkeys(boxes))


def _item_key(key: Any) -> tuple[str, Shape | None]:
    index = fields(key)
    return text(index["fqn"]), None if index.get("offset") is None else _size(index["offset"])


def _item(info: Any) -> _Item:
    stored = fields(info)
    file = inner_path(stored["relative_path"])
    if transforms := stored.get("transform_descriptors"):
        raise UnsupportedError(
            f"DCP's {text(transforms[0])!r} transform is not supported; save without extensions"
        )
    if not (name := _DATA_FILE.fullmatch(file.rpartition("/")[2])):
        raise UnsupportedError(f"the data file {file!r} was not written by DCP's FileSystemWriter")
    return _Item(file, count(stored["offset"]), count(stored["length"]), int(name[1]))


def _path(name: str, parts: Any) -> KeyPath:
    if not 0 < len(parts) <= MAX_PATH_PARTS:
        raise ValueError(f"{name!r} is nested too deeply")
    path = tuple(part if isinstance(part, str) else Position(count(part)) for part in parts)
    if dotted(path) != name:
        raise ValueError(f"{name!r} is not the name of its own path")
    return path


def _value(files: Files, item: _Item) -> Copies:
    return {item.rank: torch_save.load(files, *item)}


def _tensor(files: Files, name: str, shape: Shape, dtype: str, chunks: list[tuple[Box, _Item]]) -> Copies:
    dtype = dtypes.logical_name(dtype, name)
    parts = []
    for box, item in chunks:
        if item.length == box.volume * dtypes.stored(dtype).itemsize:  # no room for a ZIP around it
            raise UnsupportedError("DCP's SerializationFormat.SAFETENSORS is not supported", file=item.file)
        stored = torch_save.load(files, *item)
        if not isinstance(stored, ForeignArray) or (stored.tensor_shape, stored.dtype) != (box.sizes, dtype):
            raise damaged(item.file, f"byte {item.start:,} does not begin the tensor that {INDEX} describes")
        parts.append(stored.parts[0].placed_at(box))
    with parsing(INDEX):
        return {parts[0].rank: ForeignArray.tiled(shape, dtype, parts, sharded=len(parts) > 1)}
