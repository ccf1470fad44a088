"""The uncompressed ZIP that `torch.save` writes, as arrays and values that JSON can hold."""

import io
import math
import re
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.geometry import Box
from embzarr.importers import pickles
from embzarr.importers.contents import ForeignArray, StoredBox
from embzarr.importers.files import ByteRange, Files, count, counts, parsing, text
from embzarr.importers.pickles import PERSISTENT_ID, Call, Global, pairs
from embzarr.storage.base import InputFile

_STORAGE_TYPES = {
    "torch.BoolStorage": "bool",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.ByteStorage": "uint8",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
}
# Types that the format lacks are known too, so that the refusal can name the tensor.
_OTHER_TYPES = (
    *("uint16", "uint32", "uint64", "complex32", "complex64", "complex128", "qint8", "quint8", "qint32"),
    *("quint4x2", "quint2x4", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
TYPE_GLOBALS = {f"torch.{name}" for name in (*_STORAGE_TYPES.values(), *_OTHER_TYPES)}
PATH_GLOBALS = {
    f"{module}.{pure}{system}Path"
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for system in ("Posix", "Windows")
}
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETER = "torch._utils._rebuild_parameter"
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_GLOBALS = {
    *(*_STORAGE_TYPES, *TYPE_GLOBALS, *PATH_GLOBALS, *_TENSORS, _PARAMETER, *_MAPPINGS, *_NUMPY_SCALARS),
    *("torch.storage.UntypedStorage", "torch.Size", "torch.device", "numpy.dtype", "_codecs.encode"),
    *("builtins.set", "builtins.bytes", "builtins.list", "builtins.int", "builtins.long", "builtins.float"),
}
_MAX_VALUE_BYTES = 2**22
_MAX_DEPTH = 32
ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES = 2**12


def load(files: Files, file: str, start: int, length: int, rank: int) -> Any:
    """The plain value or the unread ForeignArray that is saved at a byte range of a file."""
    files.require(file, start + length)
    with files.open(file) as source, parsing(file):
        window = _Window(source, start, length)
        archive = zipfile.ZipFile(window)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("its ZIP has a compressed member, which torch.save never writes")
        if members["data.pkl"].compress_size > _MAX_VALUE_BYTES:
            raise UnsupportedError(f"a pickle may have at most {_MAX_VALUE_BYTES:,} bytes")
        # After `set_crc32_options(False)` every CRC is 0. A 0 among real ones is checked like any other.
        has_crcs = any(member.CRC for member in members.values())
        if not has_crcs:
            files.without_crcs.add(file)

        def read(name: str) -> bytes:
            if has_crcs:
                return archive.read(members[name])
            window.seek_data(members[name])
            return window.read(members[name].compress_size)

        def storage(key: str) -> ByteRange:
            member = members[f"data/{key}"]
            crc = member.CRC if has_crcs else None
            return ByteRange(files, file, start + window.seek_data(member), member.file_size, crc, big_endian)

        big_endian = "byteorder" in members and read("byteorder") == b"big"
        return _Values(storage, rank).leaf(pickles.load(read("data.pkl"), _GLOBALS))


class _Window(io.RawIOBase):
    """Both ends are fetched once, as zipfile makes many small reads there and each could be a request."""

    def __init__(self, source: InputFile, start: int, length: int) -> None:
        self._source, self._start, self._length, self._position = source, start, length, 0
        size = min(length, _END_BYTES)
        self._ends = {offset: source.read(start + offset, size) for offset in {0, length - size}}

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._length}
        position = origins[whence] + offset
        if position < 0:
            raise ValueError("its ZIP points before its own start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, max(0, self._length - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if size > 2 * _MAX_VALUE_BYTES:
            raise ValueError("its ZIP has too large a directory")
        self._position += size
        for offset, data in self._ends.items():
            if offset <= start and start + size <= offset + len(data):
                return data[start - offset : start - offset + size]
        return self._source.read(self._start + start, size)

    def seek_data(self, member: zipfile.ZipInfo) -> int:
        self.seek(member.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(self.read(_LOCAL_HEADER.size))
        offset = self._position + name_length + extra_length
        if magic != ZIP_MAGIC or offset + member.file_size > self._length:
            raise ValueError("a member's bytes are not where its ZIP says")
        return self.seek(offset)


def from_bytes(data: bytes) -> dict[str, str]:
    return {"bytes_hex": data.hex()}


class _Values:
    """Reads one pickle's result. It charges for each part on every use, as parts may be shared."""

    def __init__(self, storage: Callable[[str], ByteRange], rank: int) -> None:
        self._storage, self._rank, self._left = storage, rank, _MAX_VALUE_BYTES

    def leaf(self, value: Any) -> Any:
        return self._tensor(value) or self._plain(value, 0)

    def _tensor(self, value: Any) -> ForeignArray | None:
        if isinstance(value, Call) and value.name == _PARAMETER:
            value = value.arguments[0]
        if not (isinstance(value, Call) and value.name in _TENSORS):
            return None
        storage, first, shape, strides, _, _, *rest = value.arguments
        if storage.name != PERSISTENT_ID:
            raise ValueError("a tensor has no storage")
        _, storage_type, key, _, _ = storage.arguments
        named = rest.pop(0).name if value.name.endswith("v3") else _STORAGE_TYPES[storage_type.name]
        if any(flags is not None and flags.items for flags in rest):
            raise UnsupportedError("lazily negated or conjugated tensors are not supported")
        dtype, data = dtypes.logical_name(named, ""), self._storage(text(key))
        stored = StoredBox(Box.whole(counts(shape)), self._rank, data, counts(strides), count(first))
        volume, itemsize = stored.box.volume, dtypes.stored(dtype).itemsize
        if volume and max(volume, stored.first + stored.extent) * itemsize > data.length:
            raise ValueError("a tensor is larger than its storage")
        return ForeignArray(stored.box.sizes, dtype, [stored])

    def _charge(self, cost: int, depth: int = 0) -> None:
        self._left -= cost
        if self._left < 0 or depth > _MAX_DEPTH:
            raise UnsupportedError("the pickled value is too large or too deeply nested, or contains itself")

    def _plain(self, value: Any, depth: int) -> Any:
        length = len(value) if isinstance(value, str | bytes) else 0
        self._charge(8 + (value.bit_length() // 8 if isinstance(value, int) else length), depth)
        if isinstance(value, list | tuple):
            return type(value)(self._plain(item, depth + 1) for item in value)
        if isinstance(value, Global):
            return value.name
        if isinstance(value, Call):
            return self._called(value, depth + 1)
        return from_bytes(value) if isinstance(value, bytes) else value

    def _called(self, call: Call, depth: int) -> Any:
        if tensor := self._tensor(call):
            self._charge(8 * math.prod(max(length, 1) for length in tensor.shape))
            return tensor.tolist()
        if call.name in _NUMPY_SCALARS:
            return _numpy_scalar(*call.arguments)
        arguments = self._plain(call.arguments, depth)
        if call.name in _MAPPINGS:
            given = dict(*arguments) if call.name != "collections.defaultdict" else {}
            return given | {self._plain(k, depth): self._plain(v, depth) for k, v in pairs(call)}
        if call.name in PATH_GLOBALS:
            return "/".join(arguments).replace("//", "/", 1)
        match call.name:
            case "torch.Size":
                return tuple(*arguments)
            case "torch.device":
                return ":".join(map(str, arguments))
            case "builtins.set":
                return list(*arguments) + self._plain(call.items, depth)
            case "_codecs.encode" | "builtins.bytes":  # how protocol 2 writes bytes
                return from_bytes(arguments[0].encode("latin1") if arguments else b"")
        raise UnsupportedError(f"its pickle calls {call.name}, and embzarr never runs a pickle's code")


def _numpy_scalar(dtype: Any, data: Any) -> Any:
    code = text(dtype.state[1]) + text(dtype.arguments[0])
    if not re.fullmatch(r"[<>|][biuf][1248]", code):
        raise UnsupportedError(f"NumPy scalars of the type {code[:20]!r} are not supported")
    raw = data if isinstance(data, bytes) else data.arguments[0].encode("latin1")
    return np.frombuffer(raw, code).item()
