"""The options of a save and of a load. Each is checked once, from the arguments of a public call."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Self

from embzarr.array.codecs import check_compression
from embzarr.errors import UsageError
from embzarr.format.grid import MOST_MIN_FILE_BYTES
from embzarr.messages import listed
from embzarr.storage import open_store


def _own_fields(cls: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}


@dataclass(frozen=True)
class SaveOptions:
    compression: str | None = None
    min_file_bytes: int | None = None
    discard_incomplete: bool = False
    background: bool = False
    max_memory: int | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        given = cls(**_own_fields(cls, arguments))
        check_compression(given.compression)
        file_bytes = _byte_count(given.min_file_bytes, "min_file_bytes")
        if file_bytes and file_bytes > MOST_MIN_FILE_BYTES:
            raise UsageError(f"min_file_bytes may be {MOST_MIN_FILE_BYTES:,} at most, not {file_bytes:,}")
        memory = _byte_count(given.max_memory, "max_memory")
        return replace(given, min_file_bytes=file_bytes, max_memory=memory)

    @property
    def arguments(self) -> dict[str, Any]:
        """What every rank must agree on."""
        return {name: value for name, value in vars(self).items() if name != "max_memory"}


def _byte_count(value: Any, name: str) -> int | None:
    if value is None:
        return None
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or value < 0:
        raise UsageError(f"{name} must be a whole number of bytes, such as 2**26, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class LoadOptions:
    tables: tuple[str, ...] | None = None
    dense: bool = True
    rename: Mapping[str, str] = field(default_factory=dict)
    strict: bool = True
    weights_only: bool = False
    reset_optimizer: bool = False
    keep_hyperparameters: bool = False
    cast: bool = False
    grow: bool = False
    evict: bool = False
    since: str | None = None
    is_partial: ClassVar[bool] = False

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        given = _own_fields(cls, arguments)
        if (tables := given.get("tables")) is not None:
            given["tables"] = (tables,) if isinstance(tables, str) else tuple(tables)
        if given.get("since") is not None:
            given["since"] = open_store(given["since"]).location
        given["rename"] = copy.copy(given.get("rename") or {})
        return cls(**given)

    @property
    def arguments(self) -> dict[str, Any]:
        """What every rank must agree on."""
        tables = None if self.tables is None else set(self.tables)
        return vars(self) | {"tables": tables, "rename": dict(self.rename)}

    def __post_init__(self) -> None:
        if not all(isinstance(name, str) for name in self.tables or ()):
            raise UsageError(f"tables must be a list of keys or short names, not {self.tables!r}")
        if not isinstance(self.rename, Mapping) or not all(
            isinstance(name, str) for pair in self.rename.items() for name in pair
        ):
            raise UsageError(f"rename must be a dict from saved names to the model's, not {self.rename!r}")
        for old, new in self.rename.items():
            if is_prefix(old) != is_prefix(new):
                raise UsageError(
                    f"rename maps {old!r} to {new!r}, but only one is a prefix, which ends in '.'"
                )

    def check_prefixes(self, saved_keys: Sequence[str]) -> None:
        for old in filter(is_prefix, self.rename):
            if not any(key.startswith(old) for key in saved_keys):
                raise UsageError(f"no saved key starts with rename's {old!r}; there are {listed(saved_keys)}")

    def renamed(self, key: str, back: bool = False) -> str:
        """A saved key under the longest prefix that `rename` has for it, or `back` from a live key."""
        pairs = [(new, old) if back else (old, new) for old, new in self.rename.items() if is_prefix(old)]
        old, new = max((pair for pair in pairs if key.startswith(pair[0])), default=("", ""))
        return new + key.removeprefix(old)


class PartialLoad(LoadOptions):
    """As under DCP, the checkpoint may have more than the job, and a type may widen."""

    is_partial = True


def check_known(options: Mapping[str, Any], known: Sequence[str], taker: str) -> None:
    """Without this, a misspelt option would show only once there is a checkpoint to load."""
    if unknown := sorted(options.keys() - known):
        raise UsageError(f"{taker} has no option {listed(unknown)}; it has {listed(known, most=len(known))}")


def is_prefix(name: str) -> bool:
    return not name or name.endswith(".")
