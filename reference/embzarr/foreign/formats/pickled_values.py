"""What torch's pickles describe, as unread arrays and as values that JSON can hold."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import ForeignArray, StoredBox
from embzarr.foreign.files import ByteRange, count, counts, text
from embzarr.foreign.formats.pickles import PERSISTENT_ID, Call, Global, fields, never_run, pairs
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box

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
_COMPLEX_TYPES = {"torch.ComplexFloatStorage": "complex64", "torch.ComplexDoubleStorage": "complex128"}
_PATHS = {
    f"{module}.{pure}{system}Path"
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for system in ("Posix", "Windows")
}
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_PLAIN_CLASSES = ("Tensor", "Parameter", "Buffer", "TableBatchedEmbeddingSlice")
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_SIMPLE = (
    *("torch.Size", "torch.device", "builtins.set", "builtins.frozenset", "_codecs.encode", "builtins.bytes"),
)
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(scalar|_reconstruct|_frombuffer)")
_FREE_BYTES = 2**22
_BYTES_PER_PICKLED_BYTE = 16
_MAX_DEPTH = 32


class PickledShards(NamedTuple):
    """One rank's part of a ShardedTensor. It leaves out the list of every rank's shards, which is long."""

    shape: Any
    dtype: str
    local_shards: list[Any]
    rank: int
    world_size: int
    has_replicas: bool


def shards_in(value: Any) -> PickledShards | None:
    if _subclass_of(value) != "ShardedTensor":
        return None
    _, _, (_, dtype, shape, *_), (local_shards, _, group, *_) = value.arguments
    group = fields(group)
    rank, world_size = count(group["global_rank"]), count(group["global_world_size"])
    has_replicas = count(group["local_world_size"]) < world_size
    return PickledShards(counts(shape), dtype.name, local_shards, rank, world_size, has_replicas)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and value.name in (*_TENSORS, *_PARAMETERS, _SUBCLASS)


def is_mapping(value: Any) -> bool:
    return isinstance(value, Call) and value.name in _MAPPINGS


def items_of(mapping: Call) -> Iterable[tuple[Any, Any]]:
    """A Counter passes its items to its constructor, and so did Python 2's OrderedDict."""
    if mapping.arguments and mapping.name != "collections.defaultdict":
        (given,) = mapping.arguments
        yield from pairs(given) if isinstance(given, Call) else given
    yield from pairs(mapping)


def storage_itemsize(storage_type: Any) -> int:
    if storage_type.name == "torch.storage.UntypedStorage":
        return 1
    return dtypes.stored(_storage_dtype(storage_type)).itemsize


def _storage_dtype(storage_type: Any) -> str:
    name = storage_type.name.replace("torch.cuda.", "torch.")
    return dtypes.logical_name(_STORAGE_TYPES.get(name, _COMPLEX_TYPES.get(name, name)), "")


def _subclass_of(value: Any) -> str | None:
    is_subclass = isinstance(value, Call) and value.name == _SUBCLASS
    return str(value.arguments[1].name.rpartition(".")[2]) if is_subclass else None


def from_bytes(data: bytes) -> dict[str, str]:
    return {"bytes_hex": data.hex()}


class Values:
    """Reads the parts of one pickle. It charges for each on every use, as parts may be shared."""

    def __init__(self, storage: Callable[[str], ByteRange], pickled_bytes: int, rank: int = 0) -> None:
        self._storage, self.rank = storage, rank
        self._left = _FREE_BYTES + _BYTES_PER_PICKLED_BYTE * pickled_bytes

    def leaf(self, value: Any) -> Any:
        return self._tensor(value) if is_tensor(value) else self._plain(value, 0)

    def shard(self, shard: Any, dtype: str) -> StoredBox:
        """One of a ShardedTensor's local shards, in its place."""
        place, tensor = fields(fields(shard)["metadata"]), self._tensor(fields(shard)["tensor"])
        box = Box(counts(place["shard_offsets"]), counts(place["shard_sizes"]))
        if (tensor.tensor_shape, tensor.dtype) != (box.sizes, dtype):
            raise ValueError(f"a shard of size {box.sizes} holds {tensor.tensor_shape} {tensor.dtype}")
        return tensor.parts[0].placed_at(box)

    def _tensor(self, value: Any) -> ForeignArray:
        if value.name in _PARAMETERS:
            value = value.arguments[0]
        if subclass := _subclass_of(value):
            if subclass == "DTensor":
                raise UnsupportedError("a DTensor that torch.save wrote is not supported; save it with DCP")
            if subclass not in _PLAIN_CLASSES:
                raise never_run(value.arguments[1].name)
            value = Call(value.arguments[0].name, value.arguments[2])
        if value.name not in _TENSORS:
            raise never_run(value.name)
        storage, first, shape, strides = value.arguments[:4]
        if storage.name != PERSISTENT_ID:
            raise ValueError("a tensor has no storage")
        (_, storage_type, key, _, _, *view), rest = storage.arguments, list(value.arguments[6:])
        is_typed = value.name.endswith("v3")
        dtype = dtypes.logical_name(rest.pop(0).name, "") if is_typed else _storage_dtype(storage_type)
        if any(flags is not None and flags.items for flags in rest):
            raise UnsupportedError("lazily negated or conjugated tensors are not supported")
        if view not in ([], [None]):
            raise UnsupportedError("views of a storage, which torch 0.4 could write, are not supported")
        data = self._storage(text(key))
        stored = StoredBox(Box.whole(counts(shape)), self.rank, data, counts(strides), count(first))
        volume, itemsize = stored.box.volume, dtypes.stored(dtype).itemsize
        if volume and (stored.first + stored.extent) * itemsize > data.length:
            raise ValueError("a tensor is larger than its storage")
        self._charge(max(0, volume * itemsize - data.length))  # `expand` repeats elements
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
        if is_tensor(call):
            tensor = self._tensor(call)
            self._charge(8 * math.prod(max(length, 1) for length in tensor.shape))
            return tensor.tolist()
        if numpy_call := _NUMPY.fullmatch(call.name):
            values = _numpy_values(numpy_call[1], call)
            self._charge(values.itemsize * math.prod(max(length, 1) for length in values.shape))
            return values.tolist()
        if is_mapping(call):
            items = [(self._plain(key, depth), self._plain(value, depth)) for key, value in items_of(call)]
            if any(isinstance(key, list | dict) for key, _ in items):
                raise UnsupportedError("a pickled dict has keys that are not plain values")
            return dict(items)
        if call.name not in (*_PATHS, *_SIMPLE):
            raise never_run(call.name)
        arguments = self._plain(call.arguments, depth)
        match call.name:
            case "torch.Size":
                return tuple(*arguments)
            case "torch.device":
                return ":".join(map(str, arguments))
            case "builtins.set" | "builtins.frozenset":
                return list(*arguments) + self._plain(call.items, depth)
            case "_codecs.encode" | "builtins.bytes":
                return from_bytes(_bytes(call))
        return "/".join(arguments).replace("//", "/", 1)


def _bytes(value: Any) -> bytes:
    """Protocol 2 writes bytes as a call that encodes text."""
    if isinstance(value, Call):
        value = value.arguments[0] if value.arguments else ""
    return value if isinstance(value, bytes) else text(value).encode("latin1")


def _numpy_values(function: str, call: Call) -> NDArray:
    if function == "scalar":
        (dtype, data), shape, column_major = call.arguments, (), False
    elif function == "_frombuffer":
        data, dtype, shape, order = call.arguments
        column_major = order != "C"
    else:
        _, shape, dtype, column_major, data = call.state
    code = text(dtype.state[1]) + text(dtype.arguments[0])
    if not re.fullmatch(r"[<>|]([biuf][1248]|U[1-9][0-9]{0,3})", code):
        raise UnsupportedError(f"NumPy values of the type {code[:20]!r} are not supported")
    return np.frombuffer(_bytes(data), code).reshape(counts(shape), order="F" if column_major else "C")
