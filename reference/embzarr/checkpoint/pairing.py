"""Find entries by key, alias or short name: for a name that a user gave, and for another side's entries."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from embzarr.errors import UnknownNameError, UsageError
from embzarr.format.entries import TABLES, Entry
from embzarr.format.root import Listing
from embzarr.messages import listed, unknown_name

T = TypeVar("T")
R = TypeVar("R")
Named = TypeVar("Named", bound=Entry | Listing)


class Catalog(Mapping[str, T]):
    """Opens its values on first use. Lookups take a key, an alias, or a short name that only one key has."""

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

    def knows(self, name: str) -> bool:
        """Unlike `in`, this is also true of a short name that several keys have."""
        return name in self._meanings

    def mapped(self, function: Callable[[T], R]) -> "Catalog[R]":
        result = Catalog(self._what, self._keys, partial(_apply, function, self))
        result._meanings = self._meanings
        return result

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


def _apply(function: Callable[[T], R], catalog: Catalog[T], key: str) -> R:
    return function(catalog[key])


def catalog_of(what: str, entries: Iterable[Entry | Listing], opener: Callable[[str], T]) -> Catalog[T]:
    """`opener` is given an entry's key."""
    by_key = {entry.key: entry for entry in entries}
    aliases = [(alias, key) for key, entry in by_key.items() for alias in entry.aliases]
    names = [(_short_name(entry), key) for key, entry in by_key.items()]
    # `save` names a table after its module, and `write` knows only the key. Both answer to that name.
    taken = {name for name, _ in names}
    modules = ((key.removesuffix(".weight"), key) for key, entry in by_key.items() if entry.section == TABLES)
    names += [(name, key) for name, key in modules if name not in taken and _short_name(by_key[key]) == key]
    return Catalog(what, by_key, opener, aliases, names)


def ids_by_key(ids: Mapping[str, T], entries: Iterable[Entry]) -> dict[str, T]:
    """`ids=`, with each name of a table replaced by that table's key. Any other name stays as it is."""
    keys = catalog_of("table", (entry for entry in entries if entry.section == TABLES), str)
    by_key: dict[str, T] = {}
    for name, given in ids.items():
        key = keys[name] if keys.knows(name) else name
        if key in by_key:
            raise UsageError("it is named twice, by its key and by another name", table=key)
        by_key[key] = given
    return by_key


def pair_entries(
    ours: Sequence[Entry | Listing],
    theirs: Sequence[Named],
    chosen: Mapping[str, Named] | None = None,
    renamed: Callable[[str], str] = str,
) -> dict[str, list[Named]]:
    """The partners of each of our entries, by its key.

    Entries pair by key or alias, so ours has several partners if it ties keys that they keep apart. Tables
    that are left over pair by a short name that each side has once.

    Args:
        chosen: Pairs that the user has made, by our key.
        renamed: Turns one of their keys into ours.
    """
    chosen = chosen or {}
    taken = {entry.key for entry in chosen.values()}
    free = {key: each for each in theirs if each.key not in taken for key in (each.key, *each.aliases)}
    # A key that was renamed onto another takes its place.
    free = {renamed(key): free[key] for key in sorted(free, key=lambda key: renamed(key) != key)}
    partners = {}
    for entry in ours:
        found = {free[key].key: free[key] for key in (entry.key, *entry.aliases) if key in free}
        partners[entry.key] = [chosen[entry.key]] if entry.key in chosen else list(found.values())
        taken.update(partner.key for partner in partners[entry.key])

    our_tables = [entry for entry in ours if entry.section == TABLES]
    their_tables = [entry for entry in theirs if entry.section == TABLES]
    uses = Counter(map(_short_name, our_tables)) + Counter(map(_short_name, their_tables))
    left_over = {_short_name(table): table for table in their_tables if table.key not in taken}
    for table in our_tables:
        name = _short_name(table)
        if not partners[table.key] and uses[name] == 2 and name in left_over:
            partners[table.key] = [left_over[name]]
    return partners


def _short_name(entry: Entry | Listing) -> str:
    return entry.name if isinstance(entry, Listing) else entry.short_name
