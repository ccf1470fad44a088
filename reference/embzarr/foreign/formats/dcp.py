"""The folders of torch.distributed.checkpoint: one, or several that make up a step."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from embzarr.errors import UnsupportedError, UsageError
from embzarr.foreign.contents import (
    MAX_PATH_PARTS,
    ByRank,
    Format,
    KeyPath,
    LazyLeaves,
    ListIndex,
    SourceContents,
    SourceFiles,
    dotted,
)
from embzarr.foreign.files import Files, count, counts, damaged, inner_path, parsing, text
from embzarr.foreign.formats import torch_save
from embzarr.foreign.formats.pickles import PickledCall, fields, never_run, pairs, unpickle
from embzarr.foreign.formats.safetensors import SafetensorsFile
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.geometry import Box, Shape
from embzarr.messages import listed

INDEX = ".metadata"
_PER_RANK_INDEX, _FIRST_DATA_FILE = "__0.metadata", "__0_0.distcp"
_MARKERS = (INDEX, _FIRST_DATA_FILE, _PER_RANK_INDEX)
_INDEX_CLASS = "torch.distributed.checkpoint.metadata.Metadata"
_DATA_FILE = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")


class _Item(NamedTuple):
    file: str
    start: int
    length: int
    rank: int


_OpenSafetensors = Callable[[str, int], SafetensorsFile]


def _recognises(files: Files, name: str, head: bytes) -> bool:
    return os.path.basename(name) == INDEX or name.endswith(".distcp")


def _folders_in(files: Files) -> list[str]:
    return [name for name in files.listing[1] if any(files.has(f"{name}/{marker}") for marker in _MARKERS)]


def _read(source: SourceFiles) -> SourceContents:
    """Where a step is kept as several folders, each one's name starts the paths of its values."""
    files, names = source.files, source.names
    if not names:
        return read_folder(files)
    if len({re.sub("[0-9]+", "", name) for name in names}) < len(names):
        raise UsageError(f"{listed(names)} look like the steps of a run; name one of them")
    folders = {name: read_folder(files, f"{name}/") for name in names}
    leaves = {(name, *path): load for name, each in folders.items() for path, load in each.leaves.items()}
    world_size = max(each.world_size for each in folders.values())
    indexes = " and ".join(each.index_file for each in folders.values())
    return SourceContents("DCP", files, indexes, leaves, world_size, folders=names)


FORMAT = Format(_read, _recognises, markers=_MARKERS, parts_in=_folders_in)


def read_folder(files: Files, folder: str = "") -> SourceContents:
    """`folder` is empty, or ends in a slash."""
    index_file, opened = folder + INDEX, cache(partial(SafetensorsFile, files))
    if not files.has(index_file):
        if files.has(folder + _PER_RANK_INDEX):
            raise UnsupportedError("DCP's per-rank metadata (use_collectives=False) is not supported")
        if files.has(folder + _FIRST_DATA_FILE):
            raise damaged(
                index_file, "the file is missing: the save did not finish, or a copy left out dotfiles"
            )
    with parsing(index_file):
        data = files.read_all(index_file)
        root = unpickle(data, len(data))
        if root.name != _INDEX_CLASS:
            raise never_run(root.name)
        index = fields(root)
        version = text(index.get("version") or "1.")
        if not version.startswith("1."):
            raise UnsupportedError(f"DCP's layout version {version[:20]!r} is not supported")
        items = {_item_key(key): _item(info, folder) for key, info in pairs(index["storage_data"])}
        world_size = 1 + max((item.rank for item in items.values()), default=0)
        nested = index.get("planner_data")
        paths = {text(name): _path(name, path) for name, path in pairs(nested)} if nested else {}
        leaves: LazyLeaves = {}
        for name, stored in pairs(index["state_dict_metadata"]):
            path = paths[text(name)] if paths else (text(name),)
            if stored.name.endswith(".BytesStorageMetadata"):
                leaves[path] = partial(_value, files, items.pop((name, None)))
                continue
            described = fields(stored)
            chunks = [(box, items.pop((name, box.offsets))) for box in _boxes(described["chunks"])]
            dtype = _dtype(described["properties"])
            shape = _size(described["size"])
            leaves[path] = partial(_tensor, files, opened, index_file, name, shape, dtype, chunks)
        if items:
            raise ValueError(f"it has stored data for {next(iter(items))[0]!r}, but does not describe it")
    return SourceContents("DCP", files, index_file, leaves, world_size)


def _dtype(properties: Any) -> Any:
    """Some releases of torch pickle the properties as a tuple."""
    dtype = properties.state[0] if isinstance(properties.state, tuple) else fields(properties)["dtype"]
    return dtype.name


def _size(size: Any) -> Shape:
    return counts(size.arguments[0] if isinstance(size, PickledCall) else size)


def _boxes(chunks: Any) -> list[Box]:
    boxes = [Box(_size(chunk["offsets"]), _size(chunk["sizes"])) for chunk in map(fields, chunks)]
    return list(dict.fromkeys(boxes))


def _item_key(key: Any) -> tuple[str, Shape | None]:
    index = fields(key)
    return text(index["fqn"]), None if index.get("offset") is None else _size(index["offset"])


def _item(info: Any, folder: str) -> _Item:
    stored = fields(info)
    file = inner_path(stored["relative_path"])
    if transforms := stored.get("transform_descriptors"):
        raise UnsupportedError(
            f"DCP's {text(transforms[0])!r} transform is not supported; save without extensions"
        )
    if not (name := _DATA_FILE.fullmatch(file.rpartition("/")[2])):
        raise UnsupportedError(f"the data file {file!r} was not written by DCP's FileSystemWriter")
    return _Item(folder + file, count(stored["offset"]), count(stored["length"]), int(name[1]))


def _path(name: str, parts: Any) -> KeyPath:
    if not 0 < len(parts) <= MAX_PATH_PARTS:
        raise ValueError(f"{name!r} is nested too deeply")
    path = tuple(part if isinstance(part, str) else ListIndex(count(part)) for part in parts)
    if dotted(path) != name:
        raise ValueError(f"{name!r} is not the name of its own path")
    return path


def _value(files: Files, item: _Item) -> ByRank:
    return {item.rank: torch_save.load_item(files, *item)}


def _tensor(
    files: Files,
    opened: _OpenSafetensors,
    index_file: str,
    name: str,
    shape: Shape,
    dtype: str,
    chunks: list[tuple[Box, _Item]],
) -> ByRank:
    dtype = dtypes.logical_name(dtype, name)
    boxes = []
    for box, item in chunks:
        if item.length == box.volume * dtypes.stored(dtype).itemsize:  # no room for a ZIP around it
            stored = _from_safetensors(opened(item.file, item.start), name, box)
        else:
            stored = torch_save.load_item(files, *item)
        if not isinstance(stored, ForeignArray) or (stored.tensor_shape, stored.dtype) != (box.sizes, dtype):
            raise damaged(item.file, f"byte {item.start:,} does not begin the tensor that {INDEX} describes")
        boxes.append(stored.parts[0].placed_at(box)._replace(rank=item.rank))
    with parsing(index_file):
        return {boxes[0].rank: ForeignArray.tiled(shape, dtype, boxes, sharded=len(boxes) > 1)}


def _from_safetensors(part: SafetensorsFile, name: str, box: Box) -> ForeignArray:
    """All of a file's tensors are in one safetensors file at its end, where their items point."""
    if part.offsets_of(name) != box.offsets:
        raise damaged(
            part.file,
            f"the shard at {list(box.offsets)} is not in the file: with safetensors serialization, "
            "DCP keeps only one of a rank's shards of a tensor",
        )
    return part.tensor(name)
