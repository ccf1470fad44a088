"""From a dict to the job that is saved.

Modules, and the tensors of models' state dicts, become tables and dense entries. All else is job state under
its top-level key, and `:dict` records which part of the dict went where.
"""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from embzarr.dcp.flat import (
    FlatDict,
    Place,
    has_table,
    job_of,
    looks_like_a_model,
    main_model_first,
    objects_in,
    trainable_parts,
)
from embzarr.dcp.replacing import ReplacingTarget
from embzarr.errors import UsageError
from embzarr.foreign.contents import KeyPath, dotted, nest
from embzarr.foreign.importing.sections import MODEL_NAMES, without_wrappers
from embzarr.format import state
from embzarr.format.entries import STATE_PREFIX
from embzarr.format.state import DICT, OWN_PREFIX, TENSOR
from embzarr.format.tagged import Tagged, fingerprint
from embzarr.storage.base import Store
from embzarr.torch.adapters.discovery import unwrapped
from embzarr.torch.background import PendingSave
from embzarr.torch.live import tensors
from embzarr.torch.live.job import Job
from embzarr.torch.live.shards import is_distributed
from embzarr.torch.options import SaveOptions
from embzarr.torch.ranks.collective import Collective, check_same_arguments
from embzarr.torch.saving import steps


def save(
    collective: Collective, state_dict: Mapping[str, Any], store: Store, options: SaveOptions
) -> PendingSave | None:
    with collective.sharing_errors():
        flat = FlatDict(state_dict, trainable_parts(objects_in(state_dict)))
        agreed = collective.gather_broadcast(_offer(flat), _agree)
    step = agreed.values.get("step") if "step" not in agreed.differing else None
    is_step = type(step) is int and 0 <= step < 2**53
    return steps.save(
        collective, _job(flat, agreed), ReplacingTarget(store), options, step if is_step else None, None
    )


class _Offer(NamedTuple):
    """One rank's dict. Ranks may have different keys."""

    live: dict[str, Any]
    state_dicts: dict[KeyPath, bool]
    """Those that look like a model's, and whether each holds a table."""
    top_names: set[str]
    """How the keys of its models begin."""
    tensors: dict[KeyPath, dict[str, Any]]
    values: dict[KeyPath, tuple[bytes, bytes]]
    """A fingerprint and a pickle, which only goes to this job's own ranks."""


class _Agreement(NamedTuple):
    prefixes: dict[str, str]
    """By its name in the dict, how the keys of each model's entries begin."""
    keys: dict[str, str]
    """Of the entry of each tensor."""
    values: dict[str, Any]
    """By top-level key, all that is no part of a model."""
    differing: set[str]


def _offer(flat: FlatDict) -> _Offer:
    state_dicts = {
        place.path: has_table(place.value) for place in flat.containers.values() if looks_like_a_model(place)
    }
    top_names = {
        name
        for module in map(unwrapped, flat.modules.values())
        for name in (*module._modules, *module._parameters, *module._buffers)
    }
    arrays, values = {}, {}
    for place in flat.leaves.values():
        if place.is_tensor:
            arrays[place.path] = (
                {"sharded": True} if is_distributed(place.value) else tensors.device_field(place.value)
            )
        else:
            value = _as_data(place)
            values[place.path] = fingerprint(state.to_tagged(value, place.name, _inline)), pickle.dumps(value)
    live = {
        "modules": list(flat.modules),
        "optimizers": list(flat.optimizers),
        "schedulers": list(flat.schedulers),
    }
    return _Offer(live, state_dicts, top_names, arrays, values)


def _as_data(place: Place) -> Any:
    """A copy in plain types, with its tensors on the host. It refuses what only a pickle could hold."""
    value = place.value.getvalue() if isinstance(place.value, io.BytesIO) else place.value
    as_tagged = state.to_tagged(value, repr(place.name), _inline)
    return state.from_tagged(
        as_tagged, lambda array, path: tensors.on_host(array, *state.held_values(array), path)
    )


def _inline(value: Any, path: state.Path) -> Tagged | None:
    if isinstance(value, tensors.ARRAY_TYPES):
        return state.inline(*tensors.elements(value, dotted(path)))
    return None


def _agree(offers: list[_Offer]) -> _Agreement:
    check_same_arguments([offer.live for offer in offers])
    arrays = {path: details for offer in reversed(offers) for path, details in offer.tensors.items()}
    modules = offers[0].live["modules"]
    candidates = {path: with_table for offer in offers for path, with_table in offer.state_dicts.items()}
    # Beside a model, a state dict with no table is more likely a metric's or an average's.
    models = [path for path, with_table in candidates.items() if with_table]
    if not models and not modules:
        models = sorted(candidates, key=lambda path: dotted(path[-1:]) not in MODEL_NAMES)[:1]
    own_keys = {path: key for model in models for path, key in _model_keys(model, arrays).items()}
    top_names = {key.partition(".")[0] for key in own_keys.values()}.union(
        *(each.top_names for each in offers)
    )
    prefixes = _prefixes([*modules, *map(dotted, models)], top_names)

    keys = {dotted(path): prefixes[dotted(path[:-1])] + key for path, key in own_keys.items()}
    leaves: dict[KeyPath, Any] = {}
    for path in arrays:
        if path in own_keys:
            continue
        keys[dotted(path)] = STATE_PREFIX + dotted(path)
        leaves[path] = Tagged(TENSOR, {"key": keys[dotted(path)], **arrays[path]})
    inner = {
        path[:depth] for offer in offers for path in (*offer.values, *arrays) for depth in range(len(path))
    }
    first: dict[KeyPath, bytes] = {}
    differing = set()
    for path, (digest, data) in (item for offer in offers for item in offer.values.items()):
        if path in inner or path in arrays or first.setdefault(path, digest) != digest:
            differing.add(dotted(path))
        if path not in inner and path not in leaves and path not in arrays:
            leaves[path] = pickle.loads(data)
    values = {str(name): value for name, value in nest(leaves).items()}
    if reserved := [name for name in values if not name or name.startswith(OWN_PREFIX)]:
        raise UsageError(f"a key of the dict must not be empty or start with {OWN_PREFIX!r}: {reserved[0]!r}")
    return _Agreement(prefixes, keys, values, differing)


def _model_keys(model: KeyPath, paths: Iterable[KeyPath]) -> dict[KeyPath, str]:
    """The keys that its tensors would have with no wrappers around the model."""
    keys = {path: without_wrappers(str(path[-1])) for path in paths if path[:-1] == model}
    is_wrapped = all(key.startswith("module.") for key in keys.values())
    return {path: key.removeprefix("module.") for path, key in keys.items()} if is_wrapped else keys


def _prefixes(models: list[str], top_names: set[str]) -> dict[str, str]:
    """The main model has its own keys, unless another's would then be among them."""
    prefixes = {name: f"{name}." if name else "" for name in models}
    if not models:
        return prefixes
    main, *others = main_model_first(models)
    if "" not in others and top_names.isdisjoint(name.partition(".")[0] for name in others):
        prefixes[main] = ""
    return prefixes


def _job(flat: FlatDict, agreed: _Agreement) -> Job:
    models = {
        name: {"prefix": prefix, "is_module": name in flat.modules}
        for name, prefix in agreed.prefixes.items()
    }
    record = {"models": models, "optimizers": list(flat.optimizers), "schedulers": list(flat.schedulers)}
    own = {name: _as_data(flat.leaves[name]) for name in sorted(agreed.differing) if _is_value(flat, name)}
    return job_of(
        flat,
        agreed.prefixes,
        {agreed.keys[name]: place.value for name, place in flat.leaves.items() if place.is_tensor},
        state={name: _Value(value) for name, value in (agreed.values | {DICT: record}).items()},
        rank_state={DICT: _Value({"values": own})} if agreed.differing else {},
    )


def _is_value(flat: FlatDict, name: str) -> bool:
    return name in flat.leaves and not flat.leaves[name].is_tensor


class _Value:
    def __init__(self, value: Any) -> None:
        self._value = value

    def state_dict(self) -> Any:
        return self._value
