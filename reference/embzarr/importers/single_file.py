"""`.npy` and safetensors files."""

import io
import json
import math
import struct
import tokenize
from functools import partial
from typing import Any

from numpy.lib import format as npy_format

from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.importers.contents import Contents, Copies, ForeignArray, KeyPath
from embzarr.importers.files import ByteRange, Files, counts, parsing, text

_NPY_HEADER_BYTES = 2**16
_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{word}{bits}"
    for letter, word in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


def read_npy(files: Files, file: str) -> Contents:
    header = io.BytesIO(files.read(file, 0, min(files.size(file), _NPY_HEADER_BYTES)))
    with parsing(file):
        major, _ = npy_format.read_magic(header)
        if major not in (1, 2, 3):
            raise UnsupportedError(f"version {major} of the .npy format is not supported")
        parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        try:
            shape, column_major, numpy_type = parse(header)
        except tokenize.TokenError:
            raise ValueError("its header does not parse") from None
        shape, dtype = counts(shape), dtypes.logical_name(numpy_type, "")
        start, length = header.tell(), math.prod(shape) * numpy_type.itemsize
        files.require(file, start + length, exactly=True)
        data = ByteRange(files, file, start, length, big_endian=numpy_type.str.startswith(">"))
        array = ForeignArray.contiguous(shape, dtype, data, order="F" if column_major else "C")
    name = file.removesuffix(".npy") or file
    return Contents(".npy", files, file, {(name,): lambda: {0: array}}, is_one_table=True)


def read_safetensors(files: Files, file: str) -> Contents:
    with parsing(file):
        (length,) = struct.unpack("<Q", files.read(file, 0, 8))
        header = json.loads(files.read(file, 8, length), object_pairs_hook=_without_repeats)
        metadata = dict(header.pop("__metadata__", None) or {})
        if "DCP_SHARDING_INFO" in metadata:
            raise UnsupportedError("it holds one rank's shards of a DCP checkpoint; consolidate that first")
        end = 0
        for first, last in sorted(counts(entry["data_offsets"]) for entry in header.values()):
            if first != end:
                raise ValueError("its tensors overlap or leave a gap")
            end = last
        files.require(file, 8 + length + end, exactly=True)
        names: dict[KeyPath, Any] = {(text(name),): entry for name, entry in header.items()}
    leaves = {path: partial(_safetensor, files, file, 8 + length, entry) for path, entry in names.items()}
    return Contents("safetensors", files, file, leaves, metadata=metadata)


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(members)
    if len(unique) < len(members):
        raise ValueError("its header has a name twice")
    return unique


def _safetensor(files: Files, file: str, start: int, entry: Any) -> Copies:
    with parsing(file):
        name, (first, last) = text(entry["dtype"]), entry["data_offsets"]
        dtype = dtypes.logical_name(_SAFETENSORS_TYPES.get(name, f"safetensors {name}"), "")
        data = ByteRange(files, file, start + first, last - first)
        return {0: ForeignArray.contiguous(counts(entry["shape"]), dtype, data)}
