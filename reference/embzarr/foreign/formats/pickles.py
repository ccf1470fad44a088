"""Read a pickle as data. Its opcodes are interpreted here, so nothing that it names is imported or called.

A restricted `pickle.Unpickler` is not enough: a small file can make it take gigabytes or overflow its stack.
"""

import pickletools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from embzarr.errors import UnsupportedError

PERSISTENT_ID = "<persistent id>"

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


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """What calling or instantiating a global would have been given."""

    name: str
    arguments: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)
    """Keys and values in turn for a mapping, and otherwise the members."""


def load(data: bytes | BinaryIO, length: int, persistent_ids: list[Any] | None = None) -> Any:
    """Lists, tuples and literals come back as they are, and all else as a `Global` or a `Call`.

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
    return function.name if isinstance(function, Global) else f"what {function.name[:200]} returns"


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
                self._push(Call("builtins.dict", (), items=self._take_marked()))
            case "FROZENSET":
                self._push(Call("builtins.frozenset", (self._take_marked(),)))
            case "BYTEARRAY8":
                stack.append(bytes(argument))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "EMPTY_DICT":
                self._push(Call("builtins.dict", ()))
            case "EMPTY_SET":
                self._push(Call("builtins.set", ()))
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
                self._push(Call(_name_of(function), arguments))
            case "NEWOBJ_EX":
                function, arguments, keywords = self._take(3)
                self._push(Call(_name_of(function), (arguments, keywords)))
            case "OBJ":
                function, *arguments = self._take_marked()
                self._push(Call(_name_of(function), tuple(arguments)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                self._push(Call(PERSISTENT_ID, stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the opcode {opcode}, which no checkpoint needs")

    def _global(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("its pickle has a global with no name")
        return Global(f"{'builtins' if module == '__builtin__' else module[:100]}.{name[:100]}")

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
