"""Read-only mappings that open their values on first use."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from embzarr.errors import UnknownNameError
from embzarr.messages import listed, unknown_name

T = TypeVar("T")


class Catalog(Mapping[str, T]):
    """Iterates over keys. Lookups also take an alias, or a short name that only one key has."""

    def __init__(
        self,
        what: str,
        keys: Iterable[str],
        opener: Callable[[str], T],
        aliases: Iterable[tuple[str, str]] = (),
        short_names: Iterable[tuple[str, str]] = (),
    ) -> None:
        self._what, self._opener = what, opener
        self._keys = list(keys)
        self._opened: dict[str, T] = {}
        self._meanings: dict[str, list[str]] = {}
        for name, key in short_names:
            self._meanings.setdefault(name, []).append(key)
        self._meanings |= {alias: [key] for alias, key in aliases} | {key: [key] for key in self._keys}

    def __getitem__(self, name: str) -> T:
        keys = self._meanings.get(name)
        if not keys:
            raise unknown_name(self._what, name, self._meanings)
        if len(keys) > 1:
            raise UnknownNameError(f"more than one {self._what} is named {name!r}; use a key: {listed(keys)}")
        if keys[0] not in self._opened:
            self._opened[keys[0]] = self._opener(keys[0])
        return self._opened[keys[0]]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and len(self._meanings.get(name, ())) == 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<{len(self)} x {self._what}: {listed(self._keys)}>"
