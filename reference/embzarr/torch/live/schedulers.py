"""Learning-rate schedulers. Their state is by parameter group, and a checkpoint keeps it by parameter."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from embzarr.errors import MismatchError, UsageError
from embzarr.format import state
from embzarr.format.optimizer import same_value
from embzarr.format.state import Path
from embzarr.format.tagged import Tagged, fingerprint
from embzarr.messages import Note, listed
from embzarr.torch.live import tensors
from embzarr.torch.live.entry import LiveModel
from embzarr.torch.live.job import Job, is_scheduler
from embzarr.torch.live.optimizer import groups_of
from embzarr.torch.live.tensors import part_at

_BY_GROUP = {
    "base_lrs": "base_lrs",
    "_last_lr": "_last_lr",
    "lr_lambdas": "lr_lambdas",
    "min_lrs": "patience",
    "max_lrs": "step_ratio",
    "base_momentums": "step_ratio",
    "max_momentums": "step_ratio",
}
"""torch's own lists by group, each with a field that shows that the list is torch's."""
_NOT_BY_GROUP = ("_milestones", "_schedule_phases")
_UNNAMED = "#"
"""Starts the stand-in key of a group that has no parameter of the model's."""

Saved = dict[str, Any]
"""One scheduler, as SPEC.md describes it."""
ByKey = dict[str, Any]


class SchedulerView(NamedTuple):
    """One scheduler on one rank."""

    class_name: str
    groups: list[list[str]]
    """The keys in each parameter group."""
    state: Any


def describe(job: Job, live: LiveModel) -> list[SchedulerView]:
    if not job.schedulers:
        return []
    by_parameter = live.parameter_keys()
    by_group: dict[int, list[str]] = {}
    for key, each in live.entries.items():
        if each.optimizer:
            for group in each.optimizer.param_groups:
                by_group.setdefault(id(group), []).append(key)
    given = [
        *live.optimizers,
        *(each for each in job.state.values() if isinstance(each, torch.optim.Optimizer)),
    ]
    restorable = {id(group) for optimizer in given for group in groups_of(optimizer)} | set(by_group)
    views = []
    for scheduler in job.schedulers:
        name, groups, unnamed = type(scheduler).__name__, [], itertools.count()
        for group in scheduler.optimizer.param_groups:
            if id(group) not in restorable:
                raise UsageError(f"the {name} sets the lr of an optimizer that was not passed; pass that too")
            keys = by_group.get(id(group)) or [
                by_parameter[id(p)] for p in group["params"] if id(p) in by_parameter
            ]
            groups.append(keys or [f"{_UNNAMED}{next(unnamed)}"])
        values = state.to_tagged(_as_data(scheduler), name, partial(_inline, name))
        views.append(SchedulerView(name, groups, values))
    return views


def _as_data(value: Any) -> Any:
    """A subclass may hold other schedulers, and functions, which its constructor makes again."""
    if is_scheduler(value):
        return _as_data(value.state_dict())
    if isinstance(value, Mapping) and not isinstance(value, Counter):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_data(item) for item in value]
    return None if _is_rebuilt(value) else value


def _is_rebuilt(value: Any) -> bool:
    return callable(value) or isinstance(value, torch.optim.Optimizer)


def _inline(name: str, value: Any, path: Path) -> Tagged | None:
    if isinstance(value, tensors.ARRAY_TYPES):
        return state.inline(*tensors.elements(value, state.place(name, path)))
    return None


def merge(views: Sequence[SchedulerView]) -> Saved:
    """One scheduler's state, from that of every rank."""
    name = views[0].class_name
    lists = [dict(_lists(view.state, len(view.groups))) for view in views]
    states = [copy.deepcopy(view.state) for view in views]
    by_group = []
    for path, is_certain in lists[0].items():
        if not all(path in each for each in lists):
            continue
        values = _by_key(views, path)
        if values is None:
            if is_certain:
                place = state.place(name, path)
                raise UsageError(f"the ranks disagree on {place}; step it alike on every rank")
            continue
        differs = len({fingerprint(part_at(view.state, path)) for view in views}) > 1
        by_group.append({"path": list(path), "certain": is_certain or differs, "values": _grouped(values)})
        if differs:
            for each in states:
                _put(each, path, _with_items(part_at(each, path), []))
    for view, each in zip(views, states, strict=True):
        fields = [n for n in each | states[0] if fingerprint(each.get(n)) != fingerprint(states[0].get(n))]
        if fields or view.class_name != name:
            raise UsageError(
                f"the ranks disagree on {listed(fields)} of the {name}; step it alike on every rank"
            )
    return {"class": name, "state": states[0], "by_group": by_group}


def _lists(value: Any, groups: int, path: Path = ()) -> Iterator[tuple[Path, bool]]:
    """Each list that has an item per group, and whether its name shows that this is no coincidence."""
    if not isinstance(value, dict):
        return
    for name, item in value.items():
        items, here = _items(item), (*path, name)
        if items and all(
            isinstance(each, dict) and ("last_epoch" in each or "_last_lr" in each) for each in items
        ):
            for index, nested in enumerate(items):
                yield from _lists(nested, groups, (*here, index))
        elif items is not None and len(items) == groups and name not in _NOT_BY_GROUP:
            yield here, name in _BY_GROUP and _BY_GROUP[name] in value
        else:
            yield from _lists(item, groups, here)


def _items(value: Any) -> list[Any] | None:
    """Those of a list, a tuple or an array."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Tagged) and value.tag in (state.TENSOR, state.ARRAY) and value.body["shape"]:
        values, dtype = state.held_values(value)
        return [state.inline(value.tag, values[row, ...], dtype) for row in range(len(values))]
    return None


def _with_items(like: Any, items: list[Any]) -> Any:
    if not isinstance(like, Tagged):
        return type(like)(items)
    shape, digits = [len(items), *like.body["shape"][1:]], "".join(item.body["hex"] for item in items)
    return Tagged(like.tag, like.body | {"shape": shape, "hex": digits})


def _put(value: Any, path: Path, item: Any) -> None:
    part_at(value, path[:-1])[path[-1]] = item


def _by_key(views: Sequence[SchedulerView], path: Path) -> ByKey | None:
    """None if some parameter would have two values."""
    values: ByKey = {}
    for view in views:
        for keys, item in zip(view.groups, _items(part_at(view.state, path)) or (), strict=True):
            if not all(_same(values.setdefault(key, item), item) for key in keys):
                return None
    return values


def _grouped(values: ByKey) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        groups.setdefault(repr(value), {"keys": [], "value": value})["keys"].append(key)
    return list(groups.values())


def _same(a: Any, b: Any) -> bool:
    return same_value(a, b) or fingerprint(a) == fingerprint(b)


class SchedulerPlan(NamedTuple):
    """The same on every rank."""

    state: Any
    by_group: dict[Path, ByKey]
    """By live key."""


def plan_restore(
    saved: Saved, views: Sequence[SchedulerView], saved_keys: Mapping[str, str], keep_rates: bool
) -> tuple[SchedulerPlan, list[Note]]:
    """`saved_keys` has the saved key of each live one, where it differs."""
    if saved["class"] is None:
        saved, saved_keys = _as_if_saved_from(views, saved["state"]), {}
    name = saved["class"]
    if other := [view.class_name for view in views if view.class_name != name]:
        raise MismatchError(f"the scheduler is a {other[0]}, and a {name} was saved; leave out scheduler=")
    live_groups = [keys for view in views for keys in view.groups]
    live_keys = [key for keys in live_groups for key in keys]
    fields = {
        tuple(field["path"]): {key: group["value"] for group in field["values"] for key in group["keys"]}
        for field in saved["by_group"]
    }
    plan, notes = SchedulerPlan(saved["state"], {}), []
    for field, (path, values) in zip(saved["by_group"], fields.items(), strict=True):
        ours = {key: values[old] for key in live_keys if (old := saved_keys.get(key, key)) in values}
        if not (field["certain"] or _is_by_group(saved, path, fields, ours, views)):
            continue
        if keep_rates:
            plan.by_group[path] = {}
            continue
        plan.by_group[path] = ours
        for keys in live_groups:
            known = [key for key in keys if key in ours]
            if clash := [key for key in known if not _same(ours[key], ours[known[0]])]:
                raise MismatchError(
                    f"{known[0]!r} and {clash[0]!r} now share a parameter group, but "
                    f"{state.place(name, path)} was {ours[known[0]]} for one and {ours[clash[0]]} for the "
                    "other. Give them separate groups or kernels, or pass keep_hyperparameters=True to go "
                    "on with the live rates"
                )
            if not known:
                notes += [Note(key, f"its rates in the {name}, as none were saved") for key in keys]
    return plan, notes


def _as_if_saved_from(views: Sequence[SchedulerView], imported: Any) -> Saved:
    """An import does not know a scheduler's class or groups, so its fields and their lengths must fit."""
    name, values = views[0].class_name, tensors.with_keys_of(views[0].state, imported)
    ours, theirs = (
        {key for key in each if key[0] != "_" and key != "verbose"} for each in (views[0].state, values)
    )
    if ours != theirs:
        message = f"only one of the {name} and the imported scheduler has {listed(sorted(ours ^ theirs))}"
        raise MismatchError(f"{message}; build the scheduler as it was, or leave out scheduler=")
    by_group = []
    for path in (path for path, is_certain in _lists(views[0].state, len(views[0].groups)) if is_certain):
        items = _items(part_at(values, path)) or []
        by_key: ByKey = {}
        is_uniform = bool(items) and all(_same(item, items[0]) for item in items)
        for view in views:
            if not is_uniform and (len(items) != len(view.groups) or view.groups != views[0].groups):
                message = (
                    f"the import has {len(items)} values of {state.place(name, path)}, and does not say whose"
                )
                raise MismatchError(
                    f"{message}; build the parameter groups as they were, or leave out scheduler="
                )
            by_key |= {
                key: items[0 if is_uniform else at] for at, keys in enumerate(view.groups) for key in keys
            }
        by_group.append({"path": list(path), "certain": True, "values": _grouped(by_key)})
    return {"class": name, "state": values, "by_group": by_group}


def _is_by_group(
    saved: Saved, path: Path, fields: Mapping[Path, ByKey], ours: ByKey, views: Sequence[SchedulerView]
) -> bool:
    """Whether a subclass's list follows the groups, or only happened to be as long when it was saved."""
    as_saved = _items(part_at(saved["state"], path))
    live = [_items(part_at(view.state, path)) for view in views]
    followed = [
        [next((ours[key] for key in keys if key in ours), None) for keys in view.groups] for view in views
    ]
    if all(each == as_saved for each in live):
        return False  # the constructor makes this very list, whatever the groups
    if all(each == as_saved for each in followed):
        return True
    if fields[path] == fields.get((*path[:-1], "_last_lr")) or live == followed:
        return True
    if all(each is not None for each in live):
        if any(each and len(each) != len(view.groups) for each, view in zip(live, views, strict=True)):
            return False
        if any(each and len(each) != len(as_saved or ()) for each in live):
            return True
    if _proportional(fields[path], fields.get((*path[:-1], "base_lrs"), {})):
        return True
    raise MismatchError(
        f"the parameter groups have changed, and nothing shows whether {state.place(saved['class'], path)} "
        "has an item for each. Keep it in the groups or in a dict, or leave out scheduler="
    )


def _proportional(values: ByKey, rates: ByKey) -> bool:
    numbers = [*values.values(), *rates.values()]
    if not all(isinstance(each, float) and each for each in numbers) or len(set(rates.values())) < 2:
        return False
    ratios = [values[key] / rate for key, rate in rates.items()]
    return all(math.isclose(ratio, ratios[0]) for ratio in ratios)


def state_for(plan: SchedulerPlan, view: SchedulerView) -> Any:
    """This rank's `state_dict`. A group with no saved value keeps its own."""
    values = copy.deepcopy(plan.state)
    for path, by_key in plan.by_group.items():
        live, items = _items(part_at(view.state, path)) or [], []
        for index, keys in enumerate(view.groups):
            known = [by_key[key] for key in keys if key in by_key] or live[index : index + 1]
            if not known:
                raise MismatchError(f"{state.place(view.class_name, path)} has no value for {listed(keys)}")
            items.append(known[0])
        _put(values, path, _with_items(part_at(values, path), items))
    return values


def restore(scheduler: Any, values: Any) -> None:
    def fetch(array: Tagged, path: Path) -> Any:
        return tensors.restored(scheduler.state_dict(), array, *state.held_values(array), path)

    _with_objects(state.from_tagged(values, fetch), scheduler)


def _with_objects(saved: Any, live: Any) -> Any:
    """The reverse of `_as_data`, which loads each scheduler that it meets."""
    if is_scheduler(live):
        live.load_state_dict(_with_objects(saved, live.state_dict()))
        return live
    if type(saved) is dict and isinstance(live, Mapping):
        return {key: _with_objects(item, live.get(key)) for key, item in saved.items()}
    if isinstance(saved, list) and isinstance(live, list) and len(saved) == len(live):
        return [_with_objects(*pair) for pair in zip(saved, live, strict=True)]
    return live if _is_rebuilt(live) else saved
