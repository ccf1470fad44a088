"""Bring the other layouts of an optimizer's state dict to one: `state.<name>.*` and `param_groups.<i>.*`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import ByRank, KeyPath, LazyLeaves, ListIndex, SourceContents
from embzarr.foreign.importing.sections import GROUPS, STATE

_PARAMS, _NAMES = "params", "param_names"


def in_one_layout(contents: SourceContents) -> SourceContents:
    leaves = _unflattened(contents.leaves, contents.world_size)
    return replace(contents, leaves=_named(_with_groups_split(leaves)))


def _if_supported(load: Callable[[], ByRank]) -> ByRank:
    """What is unsupported raises again later, unless the user leaves it out."""
    try:
        return load()
    except UnsupportedError:
        return {}


def _unflattened(leaves: LazyLeaves, world_size: int) -> LazyLeaves:
    """`flatten_optimizer_state_dict` makes keys like `state.<name>.<slot>` and `param_groups.<name>.lr`."""
    names: dict[KeyPath, set[str]] = {}
    for path in leaves:
        for depth, part in enumerate(path):
            if str(part).startswith(f"{GROUPS}."):
                names.setdefault(path[:depth], set()).add(_split(str(part), set())[1])
    keys = {str(path[-1]) for path in leaves}
    known = {optimizer: grouped | keys for optimizer, grouped in names.items()}
    found: LazyLeaves = {}
    for path, load in leaves.items():
        for depth, part in enumerate(map(str, path)):
            optimizer = path[:depth]
            if not part.startswith((f"{STATE}.", f"{GROUPS}.")):
                continue
            section, name, last = _split(part, known.get(optimizer, keys))
            # TorchRec's optimizers save no groups by default, and then only a parameter's name gives it away.
            if name and (optimizer in names or name in keys):
                path = (*optimizer, section, name, last, *path[depth + 1 :])
                if section == GROUPS:
                    on_all_ranks = partial(dict.fromkeys, range(world_size), [name])
                    found[*optimizer, GROUPS, name, _PARAMS] = on_all_ranks
                break
        found[path] = load
    return found


def _split(key: str, names: set[str]) -> tuple[str, str, str]:
    """The section, the parameter's name, and the rest, which has a dot in a fused optimizer's state."""
    section, _, rest = key.partition(".")
    name = next((start for start in _beginnings(rest) if start in names), rest.rpartition(".")[0])
    return section, name, rest[len(name) + 1 :]


def _beginnings(key: str) -> Iterator[str]:
    """From the longest, each before a dot."""
    for _ in range(min(key.count("."), 16)):
        key = key.rpartition(".")[0]
        yield key


def _with_groups_split(leaves: LazyLeaves) -> LazyLeaves:
    """Before torch 2.4, DCP kept all of `param_groups` as one value."""
    found: LazyLeaves = {}
    for path, load in leaves.items():
        copies = _if_supported(load) if path[-1] == GROUPS else {}
        if not copies or not all(map(_are_groups, copies.values())):
            found[path] = load
            continue
        split: dict[KeyPath, ByRank] = {}
        for rank, groups in copies.items():
            for place, group in enumerate(groups):
                for name, value in group.items():
                    split.setdefault((*path, ListIndex(place), str(name)), {})[rank] = value
        found |= {below: values.copy for below, values in split.items()}
    return found


def _are_groups(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(group, dict) and _PARAMS in group for group in value)


def _named(leaves: LazyLeaves) -> LazyLeaves:
    """An optimizer that was given `named_parameters()` lists the name of each position."""
    names: dict[KeyPath, dict[str, set[str]]] = {}
    groups = [path[:-1] for path in leaves if path[-3:-2] == (GROUPS,) and path[-1] == _NAMES]
    for group in groups:
        positions = _if_supported(leaves.get((*group, _PARAMS), dict))
        for rank, listed in _if_supported(leaves[*group, _NAMES]).items():
            places = positions.get(rank)
            if isinstance(listed, list) and isinstance(places, list) and len(listed) == len(places):
                for place, name in zip(places, listed, strict=True):
                    names.setdefault(group[:-2], {}).setdefault(str(place), set()).add(str(name))
    # Ranks that hold different parameters give one position several names.
    agreed = {
        optimizer: {place: min(each) for place, each in by_place.items()}
        for optimizer, by_place in names.items()
        if len(set().union(*by_place.values())) == len(by_place) == sum(map(len, by_place.values()))
    }
    found: LazyLeaves = {}
    for path, load in leaves.items():
        for optimizer, by_place in agreed.items():
            if path[: len(optimizer)] == optimizer and len(below := path[len(optimizer) :]) > 1:
                if below[0] == STATE:
                    path = (*optimizer, STATE, by_place.get(str(below[1]), below[1]), *below[2:])
                elif below[0] == GROUPS and below[2:] == (_PARAMS,):
                    load = leaves.get((*path[:-1], _NAMES), load)
        found[path] = load
    return found
