"""Find each parameter's settings in an optimizer's `param_groups`, and which of them can be trusted."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import ANY_RANK, KeyPath, Leaves, SourceContents, nest, plain
from embzarr.foreign.importing.sections import GROUPS, Sections

Resolver = Callable[[str], str | None]
"""Gives the key of the parameter that an optimizer means by a name."""


class ParamGroup(NamedTuple):
    values: dict[str, Any]
    doubtful: set[str]
    """Names in the group whose values may belong to other parameters."""


def read_all_groups(
    contents: SourceContents,
    sections: Sections,
    rank_tables: Mapping[int, frozenset[str]],
    resolve: Resolver,
) -> tuple[dict[str, ParamGroup], Leaves]:
    """Each parameter's group, and the leaves that no record could take, which can then still be looked up."""
    groups: dict[str, ParamGroup] = {}
    unused = {}
    for prefix, paths in sections.optimizers.items():
        leaves = {path: contents.load(path) for path in paths if path[len(prefix)] == GROUPS}
        below = {path[len(prefix) + 1 :]: copies for path, copies in leaves.items()}
        found = read_groups(below, rank_tables, resolve)
        if None in found or any(group.doubtful for group in found.values()):
            unused.update(leaves)
        for key, group in found.items():
            if key and groups.setdefault(key, group) != group:
                message = "two optimizers list it with different settings; leave one out with skip="
                raise UnsupportedError(message, table=key)
    return groups, unused


def read_groups(
    leaves: Leaves, rank_tables: Mapping[int, frozenset[str]], resolve: Resolver
) -> dict[str | None, ParamGroup]:
    """By key, or under None for unknown parameters. `leaves` are by their path below `param_groups`.

    Groups are saved by position, and ranks that hold different tables have different lists. DCP merges those
    lists key by key, and so does torchsnapshot's `replicated`. A group's `params` may then come from one rank
    and its `lr` from another rank's group for other parameters.
    """
    # Ranks that hold the same tables have the same list, which the first of them stands for.
    first_ranks: dict[frozenset[str], int] = {}
    list_of = {rank: first_ranks.setdefault(tables, rank) for rank, tables in rank_tables.items()}
    list_of[ANY_RANK] = ANY_RANK if len(first_ranks) > 1 else min(first_ranks.values())

    members: dict[tuple[Any, int], set[str | None]] = defaultdict(set)  # by position and list
    parts: dict[tuple[Any, str, int], dict[KeyPath, Any]] = defaultdict(dict)  # by position, name and rank
    for path, copies in leaves.items():
        if len(path) < 2:
            continue
        position, name = path[0], str(path[1])
        for rank, copy in copies.items():
            value = plain(name, copy)
            if name == "params":
                names = value if isinstance(value, list | tuple) else [value]
                members[position, list_of[rank]].update(resolve(str(each)) for each in names)
            else:
                parts[position, name, rank][path[2:]] = value

    setting_names: dict[Any, dict[str, None]] = defaultdict(dict)  # by position
    trusted: dict[tuple[Any, str, int], dict[str, Any]] = defaultdict(dict)  # distinct values, by their repr
    for (position, name, rank), below in parts.items():
        setting_names[position][name] = None
        if list_of[rank] != ANY_RANK:
            value = nest(below)
            trusted[position, name, list_of[rank]][repr(value)] = value

    seen: dict[str | None, dict[str, dict[str, Any]]] = defaultdict(dict)  # by key and name
    for (position, rank), keys in members.items():
        for key in keys:
            for name in setting_names[position]:
                seen[key].setdefault(name, {}).update(trusted[position, name, rank])
    groups = {}
    for key, by_name in seen.items():
        agreed = {name: next(iter(values.values())) for name, values in by_name.items() if len(values) == 1}
        groups[key] = ParamGroup(agreed, by_name.keys() - agreed.keys())
    return groups
