"""`ids=`: which tables it gives ids, and what it says of the entries whose rows may follow theirs."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from embzarr.checkpoint.pairing import Catalog, catalog_of, ids_by_key
from embzarr.errors import UsageError
from embzarr.format.entries import TABLES, Entry
from embzarr.format.names import matches
from embzarr.messages import unknown_name
from embzarr.rows.given_ids import check_count
from embzarr.rows.id_index import IndexedIds, index_ids

Ids = Mapping[str, IndexedIds | str | None]
"""By name: the ids, the table to follow, or None for rows that keep their numbers."""
Digests = Mapping[str, str | None]


_latest: "weakref.WeakValueDictionary[str, IndexedIds]" = weakref.WeakValueDictionary()
"""By name. The next ids of that name are most likely the same, but for a few."""


def checked_form(ids: Any) -> Mapping[str, Any]:
    """As much as can be checked without reading an id."""
    if not isinstance(ids, Mapping | None) or not all(isinstance(name, str) for name in ids or ()):
        raise UsageError(f"ids= must be a dict from a table's key or name to its ids, not {ids!r:.80}")
    for name, each in (ids or {}).items():
        if not isinstance(each, str | None):
            check_count(each, None, name)
    return ids or {}


def indexed(ids: Any) -> Ids:
    """Check and copy the argument. What an earlier call returned costs nothing."""
    result = dict(checked_form(ids))
    for name, each in result.items():
        if not isinstance(each, str | None):
            result[name] = _latest[name] = index_ids(each, name, _latest.get(name))
    return result


def digests(ids: Ids) -> Digests:
    return {name: each.record.sha256 if isinstance(each, IndexedIds) else each for name, each in ids.items()}


def check_same_ids(everyone: Sequence[Digests]) -> None:
    """Rank 0's ids are the ones that are used. Any that another rank passes must be the same."""
    for rank, theirs in enumerate(everyone):
        for name, digest in theirs.items():
            if name not in everyone[0]:
                raise UsageError(
                    f"rank {rank} passed ids for {name!r}, but rank 0, whose ids are used, did not"
                )
            if digest != everyone[0][name]:
                raise UsageError(
                    f"rank {rank} passed other ids for {name!r} than rank 0, or in another order"
                )


@dataclass
class Followers:
    """By key or pattern, the tables to follow: none to stay, and several if they have equal ids."""

    rules: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def leaders_of(self, keys: Sequence[str]) -> tuple[str, ...] | None:
        """None if nothing names it. Its own key comes first, and then the longest pattern."""
        fitting = (rule for rule in self.rules if any(matches(key, rule) for key in keys))
        rule = max(fitting, key=lambda rule: (rule in keys, len(rule)), default=None)
        return None if rule is None else self.rules[rule]

    def names(self, keys: Sequence[str]) -> bool:
        return any(key in self.rules for key in keys)


def by_key(
    ids: Ids, entries: Sequence[Entry], others: Sequence[str]
) -> tuple[dict[str, IndexedIds], Followers]:
    """`others` has the names of the job's objects, and the model's keys that are no entry's."""
    own: dict[str, IndexedIds] = {}
    followers = Followers()
    if not ids:
        return own, followers
    by_table_key = {entry.key: entry for entry in entries if entry.section == TABLES}
    tables = catalog_of("table in the model", by_table_key.values(), by_table_key.__getitem__)
    keys = [key for entry in entries for key in (entry.key, *entry.aliases)]
    named = ids_by_key(ids, entries)
    for key, each in named.items():
        if key in tables and tables[key].row_space.has_slots and each is not None:
            raise UsageError("a managed-collision table has its ids in its id map; give it none", table=key)
        if key in tables and isinstance(each, IndexedIds):
            check_count(each, tables[key].shape[0], key)
            own[key] = each
    for name, each in named.items():
        if name in own:
            continue
        is_known = any(matches(key, name) or matches(name, key) for key in others)
        if isinstance(each, IndexedIds):
            leaders = tuple(key for key, theirs in own.items() if theirs.record == each.record)
            leaders = leaders or (tables[name].key,)  # raises, as it is no table
        else:
            leaders = () if each is None else (_last_leader(name, named, tables),)
        if not is_known and not any(matches(key, name) for key in keys):
            raise unknown_name("table, parameter or buffer in the model", name, [*keys, *others])
        followers.rules[name] = leaders
    return own, followers


def _last_leader(name: str, named: Ids, tables: Catalog[Entry]) -> str:
    chain = [name]
    while isinstance(leader := named.get(chain[-1]), str):
        if tables[leader].key in chain:
            raise follows_itself(name)
        chain.append(tables[leader].key)
    return chain[-1]


def follows_itself(name: str) -> UsageError:
    return UsageError("ids= makes it follow itself; give one of the tables its ids", table=name)
