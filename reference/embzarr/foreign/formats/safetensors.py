"""safetensors: one file, the parts that an index names, or the shards of DCP's Hugging Face writer."""

import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from embzarr.errors import UnsupportedError, UsageError
from embzarr.foreign.contents import ANY_RANK, ByRank, Format, LazyLeaves, SourceContents, SourceFiles
from embzarr.foreign.files import ByteRange, Files, counts, damaged, inner_path, parsing, text
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape
from embzarr.messages import Note, listed

SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_INDEX = f"model{_INDEX_SUFFIX}"
_METADATA = "__metadata__"
_TYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{word}{bits}"
    for letter, word in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
PART_BYTES = 5 * 10**9
"""A tensor cannot span parts, so a larger one makes a larger part."""
_SHARDING = "DCP_SHARDING_INFO"
_NUMBERED = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
_OF_A_RANK = re.compile(r"(?:.*/)?shard-([0-9]{1,6})-model-[^/]*")


class SafetensorsFile:
    """It may begin anywhere in a file, but ends with it."""

    def __init__(self, files: Files, file: str, start: int = 0) -> None:
        self._files, self.file = files, file
        with parsing(file):
            (length,) = struct.unpack("<Q", files.read(file, start, 8))
            header = json.loads(files.read(file, start + 8, length), object_pairs_hook=_without_repeats)
            self.metadata = dict(header.pop(_METADATA, None) or {})
            self.sharding = json.loads(self.metadata.pop(_SHARDING, "null"))
            self._start, end = start + 8 + length, 0
            for first, last in sorted(counts(entry["data_offsets"]) for entry in header.values()):
                if first != end:
                    raise ValueError("its tensors overlap or leave a gap")
                end = last
            files.require(file, self._start + end, exactly=True)
            self.entries = {text(name): entry for name, entry in header.items()}

    def tensor(self, name: str) -> ForeignArray:
        with parsing(self.file):
            entry = self.entries[name]
            code, (first, last) = text(entry["dtype"]), entry["data_offsets"]
            dtype = dtypes.logical_name(_TYPES.get(code, f"safetensors {code}"), "")
            data = ByteRange(self._files, self.file, self._start + first, last - first)
            return ForeignArray.contiguous(counts(entry["shape"]), dtype, data)

    def offsets_of(self, name: str) -> Shape:
        """Where DCP says that this part of a tensor belongs."""
        with parsing(self.file):
            return counts(self.sharding[name]["saved_offsets"])


def _recognises(files: Files, name: str, head: bytes) -> bool:
    return name.endswith(_INDEX_SUFFIX) or head.startswith(b"\0\0\0\0{", 4)


def _parts_in(files: Files) -> list[str]:
    """With no index, only their names say that files belong together."""
    if files.has(_INDEX):
        return [_INDEX]
    if indexes := files.ending_in(_INDEX_SUFFIX):
        return indexes
    names = files.ending_in(SUFFIX)
    if all(map(_OF_A_RANK.fullmatch, names)):
        return names
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    series = {(match[1], match[3]) for match in numbered}
    if len(names) > 1 and (len(numbered) < len(names) or len(series) > 1):
        raise UsageError(f"the folder has no index, and holds {listed(names)}; name the files to import")
    for prefix, total in series:
        for number in range(1, int(total) + 1):
            files.require(f"{prefix}-{number:0{len(numbered[0][2])}}-of-{total}{SUFFIX}", 0)
    return names


def _read(source: SourceFiles) -> SourceContents:
    files, names = source.files, source.names
    if any(name.endswith(_INDEX_SUFFIX) for name in names):
        if len(names) > 1:
            raise UsageError(f"an index names all the parts, so import one alone of {listed(names)}")
        return _from_index(files, names[0])
    parts = [SafetensorsFile(files, name) for name in names]
    if len(parts) > 1 and all(_OF_A_RANK.fullmatch(part.file) and part.sharding for part in parts):
        return _from_shards(files, parts)
    return _joined(files, parts, names[0])


FORMAT = Format(_read, _recognises, (SUFFIX, _INDEX_SUFFIX), parts_in=_parts_in)


def _from_index(files: Files, index_file: str) -> SourceContents:
    folder = index_file[: index_file.rfind("/") + 1]
    with parsing(index_file):
        places = json.loads(files.read_all(index_file), object_pairs_hook=_without_repeats)["weight_map"]
        places = {name: folder + inner_path(file) for name, file in places.items()}
    parts = {file: SafetensorsFile(files, file) for file in dict.fromkeys(places.values())}
    for name, file in places.items():
        if name not in parts[file].entries:
            raise damaged(file, f"it lacks {name!r}, which {index_file} says that it holds")
    for file, part in parts.items():
        if others := [name for name in part.entries if places.get(name) != file]:
            raise damaged(file, f"it holds {listed(others)}, which {index_file} does not put there")
    return replace(_joined(files, list(parts.values()), index_file), indexed_files=list(parts))


def _joined(files: Files, parts: list[SafetensorsFile], index_file: str) -> SourceContents:
    holders: dict[str, SafetensorsFile] = {}
    for part in parts:
        if part.sharding is not None and not _holds_whole_tensors(part):
            message = "it holds one rank's shards of a DCP checkpoint; name their folder, or consolidate them"
            raise UnsupportedError(message, file=part.file)
        for name in part.entries:
            if holders.setdefault(name, part) is not part:
                raise damaged(part.file, f"it holds {name!r}, and so does {holders[name].file}")
    leaves: LazyLeaves = {(name,): partial(_whole, part, name) for name, part in holders.items()}
    return SourceContents("safetensors", files, index_file, leaves, metadata=_metadata(parts))


def _metadata(parts: list[SafetensorsFile]) -> dict[str, dict[str, Any]]:
    values: dict[str, dict[str, Any]] = {}
    for part in parts:
        for name, value in part.metadata.items():
            values.setdefault(name, {})[part.file] = value
    return values


def _holds_whole_tensors(part: SafetensorsFile) -> bool:
    """DCP records offsets even when one process wrote everything, but then the name has no rank."""
    if _OF_A_RANK.fullmatch(part.file) or not _NUMBERED.fullmatch(part.file):
        return False
    return not any(any(part.offsets_of(name)) for name in part.entries)


def _whole(part: SafetensorsFile, name: str) -> ByRank:
    return {0: part.tensor(name)}


def _from_shards(files: Files, parts: list[SafetensorsFile]) -> SourceContents:
    holders: dict[str, list[SafetensorsFile]] = {}
    for part in parts:
        for name in part.entries:
            holders.setdefault(name, []).append(part)
    leaves: LazyLeaves = {(name,): partial(_assembled, held, name) for name, held in holders.items()}
    last = max(parts, key=_rank_of)
    text = "these shards record no whole shapes, so check the sizes: a later rank's file would not be missed"
    contents = SourceContents("safetensors", files, parts[0].file, leaves, world_size=_rank_of(last) + 1)
    return replace(contents, metadata=_metadata(parts), warnings=[Note(last.file, text)])


def _rank_of(part: SafetensorsFile) -> int:
    match = _OF_A_RANK.fullmatch(part.file)
    assert match
    return max(0, int(match[1]) - 1)


def _assembled(parts: list[SafetensorsFile], name: str) -> ByRank:
    boxes, dtype = [], parts[0].tensor(name).dtype
    for part in parts:
        if (tensor := part.tensor(name)).dtype != dtype:
            raise damaged(part.file, f"it is {tensor.dtype} here, and {dtype} in {parts[0].file}")
        box = Box(part.offsets_of(name), tensor.tensor_shape)
        boxes.append(tensor.parts[0].placed_at(box)._replace(rank=_rank_of(part)))
    with parsing(parts[0].file):
        shape = tuple(map(max, zip(*(stored.box.ends for stored in boxes), strict=True)))
        sharded = len(boxes) > 1
        return {ANY_RANK if sharded else boxes[0].rank: ForeignArray.tiled(shape, dtype, boxes, sharded)}


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(members)
    if len(unique) < len(members):
        raise ValueError("its header has a name twice")
    return unique


class StreamedTensor(NamedTuple):
    dtype: str
    shape: Shape
    blocks: Iterable[NDArray]
    """Its values in C order."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * dtypes.stored(self.dtype).itemsize


def write(file: BinaryIO, tensors: Mapping[str, StreamedTensor], metadata: Mapping[str, str]) -> None:
    """Written here, as the format's library needs whole tensors in memory."""
    if _METADATA in tensors:
        raise UnsupportedError("safetensors keeps this key for itself", table=_METADATA)
    # Readers map the file. With a padded header and the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -dtypes.stored(item[1].dtype).itemsize)
    header: dict[str, object] = {_METADATA: metadata}
    end = 0
    for key, tensor in ordered:
        start, end = end, end + tensor.bytes
        header[key] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for _, (dtype, _, blocks) in ordered:
        file.writelines(np.ascontiguousarray(block, dtypes.stored(dtype)).data for block in blocks)


def write_file(path: Path, tensors: Mapping[str, StreamedTensor]) -> None:
    with path.open("xb") as file:
        write(file, tensors, {"format": "pt"})


def write_folder(path: Path, tensors: Mapping[str, StreamedTensor]) -> None:
    """Under the names that Hugging Face's libraries look for."""
    parts: list[dict[str, StreamedTensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if parts[-1] and size + tensor.bytes > PART_BYTES:
            parts.append({})
            size = 0
        parts[-1][key] = tensor
        size += tensor.bytes
    path.mkdir()
    places: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        name = f"model-{number:05}-of-{len(parts):05}{SUFFIX}"
        write_file(path / name, part)
        places |= dict.fromkeys(part, name)
    index = {"metadata": {"total_size": sum(each.bytes for each in tensors.values())}, "weight_map": places}
    (path / _INDEX).write_text(json.dumps(index, indent=2))
