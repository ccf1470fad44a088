"""safetensors: one file, the parts that an index names, or the shards of DCP's Hugging Face writer."""

import json
import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from embzarr.errors import UnsupportedError, UsageError
from embzarr.foreign.contents import ANY_RANK, Contents, Copies, ForeignArray, LazyLeaves
from embzarr.foreign.files import ByteRange, Files, counts, damaged, inner_path, parsing, text
from embzarr.foreign.importing.one_save import is_counter, refuse_other_steps
from embzarr.foreign.importing.sections import all_same
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape
from embzarr.messages import Note, listed

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
INDEX = f"model{INDEX_SUFFIX}"
METADATA = "__metadata__"
TYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{word}{bits}"
    for letter, word in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}
_CODES = {dtype: code for code, dtype in TYPES.items()}
_SHARDING = "DCP_SHARDING_INFO"
_NUMBERED = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
_OF_A_RANK = re.compile(r"(?:.*/)?shard-([0-9]{1,6})-model-[^/]*")


class Part:
    """A safetensors file, which may begin anywhere in a file but ends with it."""

    def __init__(self, files: Files, file: str, start: int = 0) -> None:
        self._files, self.file = files, file
        with parsing(file):
            (length,) = struct.unpack("<Q", files.read(file, start, 8))
            header = json.loads(files.read(file, start + 8, length), object_pairs_hook=_without_repeats)
            self.metadata = dict(header.pop(METADATA, None) or {})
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
            dtype = dtypes.logical_name(TYPES.get(code, f"safetensors {code}"), "")
            data = ByteRange(self._files, self.file, self._start + first, last - first)
            return ForeignArray.contiguous(counts(entry["shape"]), dtype, data)

    def offsets_of(self, name: str) -> Shape:
        """Where DCP says that this part of a tensor belongs."""
        with parsing(self.file):
            return counts(self.sharding[name]["saved_offsets"])


def read_index(files: Files, index_file: str) -> Contents:
    folder = index_file[: index_file.rfind("/") + 1]
    with parsing(index_file):
        data = files.read(index_file, 0, files.size(index_file))
        places = json.loads(data, object_pairs_hook=_without_repeats)["weight_map"]
        places = {name: folder + inner_path(file) for name, file in places.items()}
    parts = {file: Part(files, file) for file in dict.fromkeys(places.values())}
    for name, file in places.items():
        if name not in parts[file].entries:
            raise damaged(file, f"it lacks {name!r}, which {index_file} says that it holds")
    for file, part in parts.items():
        if others := [name for name in part.entries if places.get(name) != file]:
            raise damaged(file, f"it holds {listed(others)}, which {index_file} does not put there")
    return _joined(files, list(parts.values()), index_file)


def read_folder(files: Files, names: Sequence[str]) -> Contents:
    """With no index, only their names say that files belong together."""
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if not all(map(_OF_A_RANK.fullmatch, names)):
        series = {(match[1], match[3]) for match in numbered}
        if len(names) > 1 and (len(numbered) < len(names) or len(series) > 1):
            raise UsageError(f"the folder has no index, and holds {listed(names)}; name the files to import")
        for prefix, total in series:
            for number in range(1, int(total) + 1):
                files.size(f"{prefix}-{number:0{len(numbered[0][2])}}-of-{total}{SUFFIX}")
    return read(files, names)


def read(files: Files, names: Sequence[str]) -> Contents:
    parts = [Part(files, name) for name in names]
    if len(parts) > 1 and all(_OF_A_RANK.fullmatch(part.file) and part.sharding for part in parts):
        return _from_shards(files, parts)
    return _joined(files, parts, names[0])


def _joined(files: Files, parts: list[Part], index_file: str) -> Contents:
    holders: dict[str, Part] = {}
    for part in parts:
        if part.sharding is not None and not _holds_whole_tensors(part):
            message = "it holds one rank's shards of a DCP checkpoint; name their folder, or consolidate them"
            raise UnsupportedError(message, file=part.file)
        for name in part.entries:
            if holders.setdefault(name, part) is not part:
                raise damaged(part.file, f"it holds {name!r}, and so does {holders[name].file}")
    leaves: LazyLeaves = {(name,): partial(_whole, part, name) for name, part in holders.items()}
    return Contents("safetensors", files, index_file, leaves, metadata=_metadata(parts))


def _metadata(parts: list[Part]) -> dict[str, Any]:
    """A value on which the parts differ is kept for each of them."""
    values: dict[str, dict[str, Any]] = {}
    for part in parts:
        for name, value in part.metadata.items():
            values.setdefault(name, {})[part.file] = value
    merged = {}
    for name, by_file in values.items():
        if is_counter((name,)):
            refuse_other_steps(name, by_file.items())
        merged[name] = next(iter(by_file.values())) if all_same(by_file.values()) else {"by_file": by_file}
    return merged


def _holds_whole_tensors(part: Part) -> bool:
    """DCP records offsets even when one process wrote everything, but then the name has no rank."""
    if _OF_A_RANK.fullmatch(part.file) or not _NUMBERED.fullmatch(part.file):
        return False
    return not any(any(part.offsets_of(name)) for name in part.entries)


def _whole(part: Part, name: str) -> Copies:
    return {0: part.tensor(name)}


def _from_shards(files: Files, parts: list[Part]) -> Contents:
    holders: dict[str, list[Part]] = {}
    for part in parts:
        for name in part.entries:
            holders.setdefault(name, []).append(part)
    leaves: LazyLeaves = {(name,): partial(_assembled, held, name) for name, held in holders.items()}
    last = max(parts, key=_rank_of)
    doubt = (
        "these shards record no whole shapes, so check the sizes: any later rank's file would not be missed"
    )
    world_size = _rank_of(last) + 1
    return Contents(
        "safetensors",
        files,
        parts[0].file,
        leaves,
        world_size,
        metadata=_metadata(parts),
        warnings=[Note(last.file, doubt)],
    )


def _rank_of(part: Part) -> int:
    match = _OF_A_RANK.fullmatch(part.file)
    assert match
    return max(0, int(match[1]) - 1)


def _assembled(parts: list[Part], name: str) -> Copies:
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


def write(file: BinaryIO, tensors: Mapping[str, StreamedTensor], metadata: Mapping[str, str]) -> None:
    """Written here, as the format's library needs whole tensors in memory."""
    # Readers map the file. With a padded header and the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -dtypes.stored(item[1].dtype).itemsize)
    header: dict[str, object] = {METADATA: metadata}
    end = 0
    for key, (dtype, shape, _) in ordered:
        start, end = end, end + math.prod(shape) * dtypes.stored(dtype).itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for _, (dtype, _, blocks) in ordered:
        file.writelines(np.ascontiguousarray(block, dtypes.stored(dtype)).data for block in blocks)
