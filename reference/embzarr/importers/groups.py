"""The hyperparameters that saved parameter groups really give each parameter.

Groups are saved by position, and ranks that hold different tables have different lists. DCP merges those
lists key by key, and so does torchsnapshot's `replicated`. A group's `params` may then come from one rank
and its `lr` from another rank's group for other parameters.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from embzarr.importers.copies import all_same, plain
from embzarr.importers.readers.contents import Copies, Path, nest
from embzarr.importers.readers.tensors import ANY_RANK

_MIXED = -2


@dataclass
class Group:
    values: dict[str, Any] = field(default_factory=dict)
    doubtful: set[str] = field(default_factory=set)
    """Names in its group whose values may belong to other parameters."""


def read_groups(
    leaves: Mapping[Path, Copies],
    holdings: Mapping[int, frozenset[str]],
    resolve: Callable[[str], str | None],
) -> dict[str | None, Group]:
    """By key, or under None for the parameters that `resolve` does not know.

    `leaves` are by their path below `param_groups`, and `holdings` has each rank's sharded tables.
    """
    # Ranks that hold the same tables have the same list.
    lists = {held: number for number, held in enumerate(dict.fromkeys(holdings.values()))}
    list_of = {rank: lists[held] for rank, held in holdings.items()} | {ANY_RANK: _MIXED * (len(lists) > 1)}
    members: dict[tuple[Any, int], set[str | None]] = defaultdict(set)
    parts: dict[tuple[Any, str], dict[int, dict[Path, Any]]] = defaultdict(dict)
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
                parts[position, name].setdefault(rank, {})[path[2:]] = value
    settings: dict[Any, dict[str, dict[int, dict[str, Any]]]] = defaultdict(lambda: defaultdict(dict))
    for (position, name), by_rank in parts.items():
        for rank, below in by_rank.items():
            value = nest(below)
            settings[position][name].setdefault(list_of[rank], {})[repr(value)] = value

    votes: dict[str | None, dict[str, list[Any]]] = {}
    for (position, source), keys in members.items():
        for key in keys:
            for name, by_list in settings[position].items():
                trusted = by_list.get(source, {}) if source != _MIXED else {}
                votes.setdefault(key, {}).setdefault(name, []).extend(trusted.values())
    return {
        key: Group(
            {name: values[0] for name, values in by_name.items() if values and all_same(values)},
            {name for name, values in by_name.items() if not (values and all_same(values))},
        )
        for key, by_name in votes.items()
    }
