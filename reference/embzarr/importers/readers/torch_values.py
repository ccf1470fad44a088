"""Turn the inert result of a `torch.save` pickle into tensors and values that JSON can hold."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.geometry import Box
from embzarr.importers.readers.files import count, counts, text
from embzarr.importers.readers.payloads import Payload
from embzarr.importers.readers.pickles import PERSISTENT_ID, Call, Global, pairs
from embzarr.importers.readers.tensors import Piece, Tensor, extent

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
GLOBALS = {
    *(*_STORAGE_TYPES, *TYPE_GLOBALS, *PATH_GLOBALS, *_TENSORS, _PARAMETER, *_MAPPINGS, *_NUMPY_SCALARS),
    *("torch.storage.UntypedStorage", "torch.Size", "torch.device", "numpy.dtype", "_codecs.encode"),
    *("builtins.set", "builtins.bytes", "builtins.list", "builtins.int", "builtins.long", "builtins.float"),
}
MAX_VALUE_BYTES = 2**22
_MAX_DEPTH = 32


def from_bytes(data: bytes) -> dict[str, str]:
    return {"bytes_hex": data.hex()}


class Values:
    """Reads one pickle's result. It charges for each part on every use, as parts may be shared."""

    def __init__(self, storage: Callable[[str], Payload], rank: int) -> None:
        self._storage, self._rank, self._left = storage, rank, MAX_VALUE_BYTES

    def leaf(self, value: Any) -> Any:
        return self._tensor(value) or self._plain(value, 0)

    def _tensor(self, value: Any) -> Tensor | None:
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
        dtype, payload = dtypes.logical_name(named, ""), self._storage(text(key))
        piece = Piece(Box.whole(counts(shape)), self._rank, payload, counts(strides), count(first))
        needed = max(piece.box.volume, piece.first + extent(piece.box.sizes, piece.strides))
        if piece.box.volume and needed * dtypes.stored(dtype).itemsize > payload.length:
            raise ValueError("a tensor is larger than its storage")
        return Tensor(piece.box.sizes, dtype, [piece])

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
            self._charge(8 * int(np.prod(np.maximum(tensor.shape, 1), dtype=np.float64)))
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
