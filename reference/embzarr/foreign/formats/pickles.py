"""Read torch's pickles as data: tensors become unread arrays, and the rest values that JSON can hold.

The opcodes are interpreted here, so nothing that a pickle names is imported or called. A restricted
`pickle.Unpickler` is not enough: a small file can make it take gigabytes or overflow its stack.
"""

import math
import pickletools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import respelled
from embzarr.foreign.files import ByteRange, count, counts, text
from embzarr.foreign.tensors import ForeignArray, StoredBox
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box

_PERSISTENT_ID = "<persistent id>"

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "STRING", "SHORT_BINSTRING", "BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# Real pickles spend more than this many bytes on each container, so memory stays in proportion to the file.
_BYTES_PER_CONTAINER = 6
_FREE_CONTAINERS = 2**18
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
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
}
_PATH = re.compile(r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)Path")
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_PLAIN_CLASSES = ("Tensor", "Parameter", "Buffer", "TableBatchedEmbeddingSlice")
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(scalar|_reconstruct|_frombuffer)")
_FREE_BYTES = 2**22
_BYTES_PER_PICKLED_BYTE = 16
_MAX_DEPTH = 32


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(eq=False, repr=False, slots=True)
class PickledCall:
    """What calling or instantiating a global would have been given."""

    name: str
    arguments: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)
    """Keys and values in turn for a mapping, and otherwise the members."""


def unpickle(data: bytes | BinaryIO, length: int, persistent_ids: list[Any] | None = None) -> Any:
    """Lists, tuples and literals come back as they are, and all else as a global or a `PickledCall`.

    Nothing is hashed, which could take for ever. The result may share parts, or contain itself.
    """
    machine = _Machine(_FREE_CONTAINERS + length // _BYTES_PER_CONTAINER)
    for opcode, argument, _ in pickletools.genops(data):
        machine.step(opcode.name, argument)
        if opcode.name == "BINPERSID" and persistent_ids is not None:
            persistent_ids.append(machine.stack[-1].arguments)
    (result,) = machine.stack
    return result


def never_run(name: str) -> UnsupportedError:
    return UnsupportedError(f"its pickle refers to {name}, and embzarr never runs a pickle's code")


def pairs(mapping: Any) -> Iterable[tuple[Any, Any]]:
    return zip(mapping.items[::2], mapping.items[1::2], strict=True)


def fields(instance: Any) -> dict[str, Any]:
    """The attributes of a pickled object."""
    parts = instance.state if isinstance(instance.state, tuple) else [instance.state]  # a pair with __slots__
    mappings = [part for part in parts if part is not None]
    if len(mappings) > 2 or any(len(mapping.items) > 128 for mapping in mappings):
        raise ValueError("an object has too many attributes")
    return {name: value for mapping in mappings for name, value in pairs(mapping) if isinstance(name, str)}


def _name_of(function: Any) -> str:
    """Protocol 2 reaches a nested class through a call of `getattr`."""
    return function.name if isinstance(function, _Global) else f"what {function.name[:200]} returns"


class _Machine:
    def __init__(self, containers: int) -> None:
        self.stack: list[Any] = []
        self._containers_left = containers
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case _ if opcode in _TUPLE_LENGTHS:
                self._push(tuple(self._take(_TUPLE_LENGTHS[opcode])))
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = stack[-1]
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                self._push(tuple(self._take_marked()))
            case "EMPTY_LIST":
                self._push([])
            case "LIST":
                self._push(self._take_marked())
            case "DICT":
                self._push(PickledCall("builtins.dict", (), items=self._take_marked()))
            case "FROZENSET":
                self._push(PickledCall("builtins.frozenset", (self._take_marked(),)))
            case "BYTEARRAY8":
                stack.append(bytes(argument))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "EMPTY_DICT":
                self._push(PickledCall("builtins.dict", ()))
            case "EMPTY_SET":
                self._push(PickledCall("builtins.set", ()))
            case "APPEND" | "SETITEM":
                self._extend(self._take(1 if opcode == "APPEND" else 2))
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._extend(self._take_marked())
            case "GLOBAL":
                self._push(self._global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                self._push(self._global(*self._take(2)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._take(2)
                self._push(PickledCall(_name_of(function), arguments))
            case "NEWOBJ_EX":
                function, arguments, keywords = self._take(3)
                self._push(PickledCall(_name_of(function), (arguments, keywords)))
            case "OBJ":
                function, *arguments = self._take_marked()
                self._push(PickledCall(_name_of(function), tuple(arguments)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                self._push(PickledCall(_PERSISTENT_ID, stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the opcode {opcode}, which no checkpoint needs")

    def _global(self, module: Any, name: Any) -> _Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("its pickle has a global with no name")
        return _Global(f"{'builtins' if module == '__builtin__' else module[:100]}.{name[:100]}")

    def _push(self, container: Any) -> None:
        self._containers_left -= 1
        if self._containers_left < 0:
            raise ValueError("its pickle makes far more objects than a checkpoint of its size has")
        self.stack.append(container)

    def _take(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise ValueError("its pickle takes from an empty stack")
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _take_marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target if isinstance(target, list) else target.items).extend(items)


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
    return isinstance(value, PickledCall) and value.name in (*_TENSORS, *_PARAMETERS, _SUBCLASS)


def is_mapping(value: Any) -> bool:
    return isinstance(value, PickledCall) and value.name in _MAPPINGS


def items_of(mapping: PickledCall) -> Iterable[tuple[Any, Any]]:
    """A Counter passes its items to its constructor, and so did Python 2's OrderedDict."""
    if mapping.arguments and mapping.name != "collections.defaultdict":
        (given,) = mapping.arguments
        yield from pairs(given) if isinstance(given, PickledCall) else given
    yield from pairs(mapping)


def storage_itemsize(storage_type: Any) -> int:
    if storage_type.name == "torch.storage.UntypedStorage":
        return 1
    return dtypes.stored(_storage_dtype(storage_type)).itemsize


def _storage_dtype(storage_type: Any) -> str:
    name = storage_type.name.replace("torch.cuda.", "torch.")
    return dtypes.logical_name(_STORAGE_TYPES.get(name, name), "")


def _subclass_of(value: Any) -> str | None:
    is_subclass = isinstance(value, PickledCall) and value.name == _SUBCLASS
    return str(value.arguments[1].name.rpartition(".")[2]) if is_subclass else None


def from_bytes(data: bytes) -> Any:
    return respelled({"bytes_hex": data.hex()}, data)


class PickleReader:
    """Reads the parts of one pickle. Each use of a part counts against a limit, as parts may be shared."""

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
            value = PickledCall(value.arguments[0].name, value.arguments[2])
        if value.name not in _TENSORS:
            raise never_run(value.name)
        storage, first, shape, strides = value.arguments[:4]
        if storage.name != _PERSISTENT_ID:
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
        if isinstance(value, _Global):
            return respelled(value.name, None)
        if isinstance(value, PickledCall):
            return self._called(value, depth + 1)
        return from_bytes(value) if isinstance(value, bytes) else value

    def _called(self, call: PickledCall, depth: int) -> Any:
        if is_tensor(call):
            tensor = self._tensor(call)
            self._charge(8 * math.prod(max(length, 1) for length in tensor.shape))
            return respelled(tensor.tolist(), tensor)
        if numpy_call := _NUMPY.fullmatch(call.name):
            values = _numpy_values(numpy_call[1], call)
            self._charge(values.itemsize * math.prod(max(length, 1) for length in values.shape))
            is_array = numpy_call[1] != "scalar" and values.dtype.kind != "U"
            return respelled(values.tolist(), values.copy()) if is_array else values.tolist()
        if is_mapping(call):
            items = [(self._plain(key, depth), self._plain(value, depth)) for key, value in items_of(call)]
            if any(isinstance(key, list | dict) for key, _ in items):
                raise UnsupportedError("a pickled dict has keys that are not plain values")
            return Counter(dict(items)) if call.name == "collections.Counter" else dict(items)
        match call.name:
            case "torch.Size":
                return tuple(*self._plain(call.arguments, depth))
            case "torch.device":
                return respelled(":".join(map(str, self._plain(call.arguments, depth))), None)
            case "builtins.set" | "builtins.frozenset":
                items = list(*self._plain(call.arguments, depth)) + self._plain(call.items, depth)
                return respelled(items, None)
            case "_codecs.encode" | "builtins.bytes":
                return self._plain(_bytes(call), depth)
            case name if _PATH.fullmatch(name):
                return respelled("/".join(self._plain(call.arguments, depth)).replace("//", "/", 1), None)
            case "_io.BytesIO":
                return self._plain(_bytes(call.state[0]), depth)
        raise never_run(call.name)


def _bytes(value: Any) -> bytes:
    """Protocol 2 writes bytes as a call that encodes text."""
    if isinstance(value, PickledCall):
        value = value.arguments[0] if value.arguments else ""
    return value if isinstance(value, bytes) else text(value).encode("latin1")


def _numpy_values(function: str, call: PickledCall) -> NDArray:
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
