"""Read a pickle as data. Its opcodes are interpreted here, so nothing that it names is imported or called.

A restricted `pickle.Unpickler` is not enough: a small file can make it take gigabytes or overflow its stack.
"""

import pickletools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from embzarr.errors import UnsupportedError

PERSISTENT_ID = "<persistent id>"

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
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


def load(data: bytes, known: Collection[str]) -> Any:
    """Lists, tuples and literals come back as they are, and all else as a `Global` or a `Call`.

    Nothing is hashed, which could take for ever. The result may share parts, or contain itself.
    """
    machine = _Machine(known, _FREE_CONTAINERS + len(data) // _BYTES_PER_CONTAINER)
    for opcode, argument, _ in pickletools.genops(data):
        machine.step(opcode.name, argument)
    (result,) = machine.stack
    return result


def pairs(mapping: Any) -> Iterable[tuple[Any, Any]]:
    return zip(mapping.items[::2], mapping.items[1::2], strict=True)


def fields(instance: Any) -> dict[str, Any]:
    """The attributes of a pickled object."""
    if len(instance.state.items) > 128:
        raise ValueError("an object has too many attributes")
    return {name: value for name, value in pairs(instance.state) if isinstance(name, str)}


class _Machine:
    def __init__(self, known: Collection[str], containers: int) -> None:
        self.stack: list[Any] = []
        self._known, self._containers_left = known, containers
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case _ if opcode in _TUPLE_LENGTHS:
                self._push(tuple(self._take(_TUPLE_LENGTHS[opcode])))
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                self._push(tuple(self._take_marked()))
            case "EMPTY_LIST":
                self._push([])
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
                self._push(Call(function.name, arguments))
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
        full = f"{'builtins' if module == '__builtin__' else module[:100]}.{name[:100]}"
        if full not in self._known:
            raise UnsupportedError(f"its pickle refers to {full}, and embzarr never runs a pickle's code")
        return Global(full)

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
