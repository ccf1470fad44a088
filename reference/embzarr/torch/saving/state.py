"""Capture a job's named objects, and what the model keeps outside its parameters and buffers."""

import hashlib
import itertools
import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes, state, tagged
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import StateEntry
from embzarr.format.geometry import Box
from embzarr.format.names import is_extra_state
from embzarr.format.state import (
    METRICS,
    MODEL,
    OPTIMIZERS,
    PER_RANK,
    SCHEDULERS,
    SHARDS,
    STATE_DICT,
    JobState,
    Path,
    RankRecords,
)
from embzarr.format.tagged import Tagged
from embzarr.torch.adapters.discovery import as_state_object
from embzarr.torch.adapters.optimizer_parts import capture_parts
from embzarr.torch.live import metrics, schedulers, tensors
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.hooks import HookedModule
from embzarr.torch.live.job import Job
from embzarr.torch.live.shards import LocalShard, is_distributed, local_shards, shape_of
from embzarr.torch.live.staging import Staging
from embzarr.torch.ranks.collective import Collective, check_same_arguments

_SCALARS = ""
"""Stands for all of a module's shared scalars, as no key of a `state_dict` is empty."""

_StateDicts = Sequence[tuple[HookedModule, Mapping[str, Any]]]


@dataclass
class _ModuleValues:
    """A module's `state_dict`. It may hold some values that the ranks share and some that they do not."""

    shared: dict[str, Any] = field(default_factory=dict)
    buffers: Collection[str] = ()
    own: dict[str, Any] = field(default_factory=dict)
    undecided: dict[str, Any] = field(default_factory=dict)
    """These are shared if every rank has the same."""


class _Offer(NamedTuple):
    arguments: dict[str, Any]
    outlines: dict[str, bytes]
    """By name, a fingerprint of all but the elements of an object's arrays."""
    undecided: set[tuple[str, str, bytes]]
    """The name, key and digest of each."""
    schedulers: bytes
    parts: dict[str, tuple[bytes | None, list[str]]]
    """The digest and the keys of each part of the optimizers' state."""
    own_names: list[str]
    """Those of the format's names for which this rank has values."""


class _Agreement(NamedTuple):
    common: set[tuple[str, str]]
    """The names and keys of the undecided values that are shared."""
    differing: set[str]
    """The names that have others."""
    schedulers: list[schedulers.Saved]
    per_rank: dict[str, list[str]]
    """The keys of each part that some rank lacks, or has otherwise."""
    own_names: list[str]


class StateCapture:
    """One rank's part. Two rounds decide which values the ranks share, and where each rank's own go."""

    def __init__(self, collective: Collective, job: Job, live: LiveModel) -> None:
        self._collective, self._job, self._live = collective, job, live
        self.entries: dict[str, LiveEntry] = {}
        self._values: dict[str, Any] = {}
        self._rank_values: dict[str, RankRecords] = {}
        self._own = {METRICS: _metric_values(job, live), SHARDS: _shard_values(job, live)}
        self._parts = capture_parts(live, job.skips)
        self._state_dicts = [(hooked, hooked.module.state_dict()) for hooked in live.hooked]
        self._modules = {MODEL: _model_values(job, live, self._state_dicts)}
        self._outlines: dict[str, bytes] = {}
        for name, each in job.state.items():
            self._add_object(name, each)
        self._records = {name: _record(name, each.state_dict()) for name, each in job.rank_state.items()}
        self.extended = {*self._own[SHARDS], *(key for part in self._parts.values() for key in part.keys)}
        """The keys of the model's entries that some of it belongs to."""
        job.check_skip([*live.entries, *live.skipped])

    def _add_object(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._modules[name] = _module_values(value)
            return
        before = len(self.entries)
        self._values[name] = _shared(name, value.state_dict(), self.entries)
        added = itertools.islice(reversed(self.entries.values()), len(self.entries) - before)
        layouts = sorted((each.entry.key, each.entry.shape, each.entry.dtype) for each in added)
        self._outlines[name] = tagged.fingerprint((self._values[name], layouts))

    @property
    def manifest(self) -> JobState:
        return JobState(self._collective.size, self._values, self._rank_values)

    def offer(self) -> _Offer:
        undecided = {
            (name, key, hashlib.sha256(_record(name, {key: value})).digest())
            for name, module in self._modules.items()
            for key, value in {**module.undecided, _SCALARS: _scalars_of(name, module.shared)}.items()
        }
        views = pickle.dumps(schedulers.describe(self._job, self._live))
        digests = {
            name: (_digest(each.shared, self._collective), each.keys) for name, each in self._parts.items()
        }
        own_names = [name for name, values in self._own.items() if values]
        return _Offer(self._job.arguments, self._outlines, undecided, views, digests, own_names)

    def settle(self, agreement: _Agreement) -> dict[str, int]:
        """Returns the size of this rank's record under each name."""
        values, records, entries = self._values, self._records, self.entries
        per_rank = agreement.per_rank
        for name, module in self._modules.items():
            for key, value in module.undecided.items():
                home = module.shared if (name, key) in agreement.common else module.own
                home[key] = value
            if name != MODEL or module.shared:
                scalars_agree = (name, _SCALARS) in agreement.common
                values[name] = _shared(name, module.shared, entries, module.buffers, may_inline=scalars_agree)
            if name in agreement.differing or module.own:
                records[name] = _record(name, module.own)
        if agreement.schedulers:
            values[SCHEDULERS] = agreement.schedulers
        if self._parts or per_rank:
            shared = {name: part.shared for name, part in self._parts.items() if name not in per_rank}
            values[OPTIMIZERS] = _shared(OPTIMIZERS, shared | {PER_RANK: per_rank}, entries)
        if per_rank:
            own = {name: part.own() for name, part in self._parts.items() if name in per_rank}
            records[OPTIMIZERS] = _record(OPTIMIZERS, own)
        if own_keys := _own_keys(self._job, self._live, self._state_dicts):
            values[STATE_DICT] = _shared(STATE_DICT, own_keys, entries, may_inline=False)
        records |= {name: _record(name, self._own[name]) for name in agreement.own_names}
        return {name: len(record) for name, record in records.items()}

    def place_records(self, offsets_by_name: Mapping[str, tuple[int, ...]]) -> None:
        """Each name's records make one sharded array, so that small ones share files."""
        for name, offsets in offsets_by_name.items():
            key, record = state.free_key(f"{name}/ranks", self.entries), bytearray(self._records[name])
            box = Box((offsets[self._collective.rank],), (len(record),))
            shard = LocalShard(box, torch.frombuffer(record, dtype=torch.uint8))
            entry = StateEntry(key=key, shape=(offsets[-1],), dtype="uint8")
            self.entries[key] = LiveEntry(entry, {"value": [shard]})
            self._rank_values[name] = RankRecords(key, offsets)


def _metric_values(job: Job, live: LiveModel) -> dict[str, Any]:
    """By the name of the object, and then by the path in it."""
    found = {name: dict(metrics.metrics_in(each)) for name, each in {**job.state, **job.rank_state}.items()}
    found[MODEL] = live.metrics
    return {
        name: {path: metrics.capture(each[path]) for path in each} for name, each in found.items() if each
    }


def _shard_values(job: Job, live: LiveModel) -> dict[str, Any]:
    states = {key: each.shard_state() for key, each in live.entries.items() if not job.skips(key)}
    return {key: values | {"shards": live.entries[key].boxes} for key, values in states.items() if values}


def _own_keys(job: Job, live: LiveModel, state_dicts: _StateDicts) -> dict[str, Any]:
    """Where the model's `state_dict` differs from its parameters and buffers."""
    found = {
        key: view for hooked, each in state_dicts for key, view in hooked.own_keys(each, live.tensors).items()
    }
    return {key: view for key, view in found.items() if not job.skips(key)}


def _digest(part: Any, collective: Collective) -> bytes | None:
    """Equal for parts that hold the same, a sharded tensor's values apart."""
    if part is None:
        return None
    if collective.size == 1:
        return b""
    staging = Staging()

    def summary(array: Any, path: Path) -> Tagged | None:
        if not isinstance(array, torch.Tensor):
            return Tagged("", _record(OPTIMIZERS, array)) if isinstance(array, tensors.ARRAY_TYPES) else None
        shards = [] if is_distributed(array) else local_shards(array, OPTIMIZERS)
        return Tagged("", [str(array.dtype), *(staging.checksum(each, each.box) for each in shards)])

    return tagged.fingerprint(state.to_tagged(part, _label(OPTIMIZERS), summary))


def _model_values(job: Job, live: LiveModel, state_dicts: _StateDicts) -> _ModuleValues:
    values = _ModuleValues(undecided={key: each.get_extra_state() for key, each in live.extra_state.items()})
    for hooked, state_dict in state_dicts:
        metric_states = hooked.metric_states()
        for key, value in hooked.made_up(state_dict).items():
            if job.skips(key):
                live.skipped.append(key)
            elif key in metric_states:
                values.own[key] = metric_states[key].own(value)
            elif not is_extra_state(key):
                if not hooked.reads_saved_values:
                    raise UnsupportedError(
                        f"{type(hooked.module).__name__}.state_dict() makes up this value, and nothing would "
                        "load it; keep it in a buffer or in get_extra_state(), or leave it out with skip=",
                        table=key,
                    )
                values.undecided[key] = value
    return values


def _module_values(module: nn.Module) -> _ModuleValues:
    hooked, state_dict = as_state_object(module), module.state_dict()
    made_up, metric_states = hooked.made_up(state_dict), hooked.metric_states()
    return _ModuleValues(
        shared={key: value for key, value in state_dict.items() if key not in made_up},
        buffers={key for key, _ in module.named_buffers(remove_duplicate=False)},
        own={key: metric_states[key].own(value) for key, value in made_up.items() if key in metric_states},
        undecided={key: value for key, value in made_up.items() if key not in metric_states},
    )


def agree_on_state(offers: list[_Offer]) -> _Agreement:
    check_same_arguments([offer.arguments for offer in offers])
    for rank, offer in enumerate(offers):
        for name, outline in offer.outlines.items():
            if outline != offers[0].outlines.get(name):
                raise UsageError(
                    f"state[{name!r}] differs between ranks 0 and {rank}; pass it in rank_state= instead"
                )
    common = set.intersection(*(offer.undecided for offer in offers))
    differing = {name for offer in offers for name, key, _ in offer.undecided - common if key != _SCALARS}
    views = map(pickle.loads, dict.fromkeys(offer.schedulers for offer in offers))
    merged = [schedulers.merge(each) for each in zip(*views, strict=True)]
    per_rank = {}
    for name in dict.fromkeys(name for offer in offers for name in offer.parts):
        held = [offer.parts.get(name, (None, [])) for offer in offers]
        digests = {digest for digest, _ in held}
        if None in digests or len(digests) > 1:
            per_rank[name] = list(dict.fromkeys(key for _, keys in held for key in keys))
    own_names = sorted({name for offer in offers for name in offer.own_names})
    return _Agreement({(name, key) for name, key, _ in common}, differing, merged, per_rank, own_names)


def _label(name: str) -> str:
    return "state_dict" if name == MODEL else f"the state_dict of {name!r}"


def _is_inlined(name: str, array: torch.Tensor) -> bool:
    return not is_distributed(array) and state.is_inlined(name, tuple(array.shape))


def _scalars_of(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: each
        for key, each in values.items()
        if isinstance(each, torch.Tensor) and _is_inlined(name, each)
    }


def _shared(
    name: str,
    value: Any,
    entries: dict[str, LiveEntry],
    buffers: Collection[str] = (),
    may_inline: bool = True,
) -> Any:
    """The value as the manifest holds it. Each of its arrays is added to `entries`, or is inlined if small.

    A save checks that the ranks' copies of an entry are equal. With `may_inline`, the caller has that
    checked for the small arrays.
    """

    def store(array: Any, path: Path) -> Tagged | None:
        if not isinstance(array, tensors.ARRAY_TYPES):
            return array if isinstance(array, Tagged) else None  # it names one of the job's own tensors
        where, tag = state.place(_label(name), path), state.TENSOR
        if not isinstance(array, torch.Tensor):
            tag, values, dtype = state.numpy_values(array, where)
            array = tensors.as_tensor(np.array(values), dtype)
        if may_inline and _is_inlined(name, array):
            held = state.inline(tag, *tensors.elements(array, where)[1:])
            return Tagged(tag, held.body | tensors.device_field(array))
        key = state.free_key("/".join(map(str, (name, *path))), entries)
        entry = StateEntry(key=key, shape=shape_of(array), dtype=dtypes.logical_name(array.dtype, where))
        unsynced = ("value",) if len(path) == 1 and path[0] in buffers else ()
        entries[key] = LiveEntry(entry, {"value": local_shards(array, where)}, unsynced=unsynced)
        details = {"sharded": True} if is_distributed(array) else tensors.device_field(array)
        return Tagged(tag, {"key": key, **details})

    return state.to_tagged(value, _label(name), store)


def _record(name: str, value: Any) -> bytes:
    def elements(array: Any, where: str) -> tuple[str, NDArray, str, dict[str, str]] | None:
        is_array = isinstance(array, tensors.ARRAY_TYPES)
        return (*tensors.elements(array, where), tensors.device_field(array)) if is_array else None

    return state.record_of(value, _label(name), elements)


def record_offsets(everyone: Sequence[Mapping[str, int]]) -> dict[str, tuple[int, ...]]:
    if any(sizes.keys() != everyone[0].keys() for sizes in everyone):
        raise UsageError("only some ranks have metrics in the model or in state=; pass those in rank_state=")
    return {name: (0, *itertools.accumulate(sizes[name] for sizes in everyone)) for name in everyone[0]}
