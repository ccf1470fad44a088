"""Restore a job's named objects, and what the model keeps outside its parameters and buffers."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import CheckpointError, MismatchError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Shape
from embzarr.format.names import is_extra_state
from embzarr.format.state import (
    ARRAY,
    DICT,
    IMPORTED,
    METRICS,
    MODEL,
    OPTIMIZERS,
    REPLICAS,
    RNG,
    SCHEDULERS,
    SHARDS,
    STATE_DICT,
    TENSOR,
    Path,
    place,
)
from embzarr.format.tagged import Tagged
from embzarr.messages import Note, listed
from embzarr.torch.adapters.discovery import as_state_object
from embzarr.torch.live import metrics, tensors
from embzarr.torch.live.devices import Generators
from embzarr.torch.live.entry import LiveModel, ReadPlan, RowChange
from embzarr.torch.live.hooks import HookedModule
from embzarr.torch.live.job import Job
from embzarr.torch.live.metrics import MetricState
from embzarr.torch.live.shards import is_distributed, local_shards, shape_of, torch_dtype
from embzarr.torch.loading import matching
from embzarr.torch.loading.matching import Pairing
from embzarr.torch.loading.optimizers import RestorePlan
from embzarr.torch.loading.rows import RowPlan
from embzarr.torch.options import LoadOptions
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.report import LoadReport

_ARGUMENTS = {RNG: "rng=True", SCHEDULERS: "scheduler="}
_UNASKED = (MODEL, OPTIMIZERS, REPLICAS, SHARDS, METRICS, STATE_DICT, DICT, IMPORTED)
"""These go with what a load is asked for, and have no argument of their own."""


def match_names(saved: StoredState, job: Job, options: LoadOptions, report: LoadReport) -> list[str]:
    """The names to load."""
    asked = [*job.state, *job.rank_state]
    if job.schedulers and options.weights_only:
        report.initialised.append(Note(SCHEDULERS, "untouched, as weights_only=True"))
    elif job.schedulers:
        asked.append(SCHEDULERS)
    names = saved.manifest.names
    missing = [name for name in asked if name not in names]
    if missing and options.strict:
        lacks = ", ".join(_ARGUMENTS.get(name, repr(name)) for name in missing)
        has = ", ".join(_ARGUMENTS.get(name, repr(name)) for name in names if name not in _UNASKED) or "none"
        message = f"the checkpoint has no state for {lacks} (it has {has})"
        raise MismatchError(f"{message}; pass strict=False to leave that as it is")
    report.initialised += [Note(name, "not in the checkpoint") for name in missing]
    report.skipped += [Note(name, "not asked for") for name in names if name not in (*asked, *_UNASKED)]
    asked += [REPLICAS, SHARDS, METRICS]
    if options.dense:
        asked.append(MODEL)
    if not options.weights_only:
        asked.append(OPTIMIZERS)
    return [name for name in names if name in asked]


class ModelKeys(NamedTuple):
    """What one rank could not pair."""

    missing: list[str]
    unused: list[str]


def check_model_keys(everyone: Sequence[ModelKeys], options: LoadOptions, report: LoadReport) -> None:
    """A module may exist on some ranks only."""
    missing = list(dict.fromkeys(key for keys in everyone for key in keys.missing))
    nowhere = set.intersection(*(set(keys.unused) for keys in everyone))
    unexpected = [key for key in everyone[0].unused if key in nowhere]
    matching.check_complete(missing, unexpected, options)
    report.initialised += [Note(key, "not in the checkpoint") for key in missing]
    report.skipped += [Note(key, "not in the model") for key in unexpected]


@dataclass
class StatePlanner:
    """Reads and checks one rank's state, and leaves the job as it is. What changes it goes into `plan`."""

    collective: Collective
    saved: StoredState
    job: Job
    options: LoadOptions
    rows: RowPlan
    plan: ReadPlan
    report: LoadReport = field(default_factory=lambda: LoadReport(path=None))

    @property
    def _is_same_world(self) -> bool:
        return self.saved.manifest.world_size == self.collective.size

    @property
    def _saved_ranks(self) -> range:
        """Those whose shares of a metric this rank takes over."""
        return range(self.collective.rank, self.saved.manifest.world_size, self.collective.size)

    def plan_objects(self) -> None:
        for name, target in {**self.job.state, **self.job.rank_state}.items():
            if name in self.saved.manifest.names:
                self._plan_object(name, target)

    def _plan_object(self, name: str, target: Any) -> None:
        manifest, is_module = self.saved.manifest, isinstance(target, nn.Module)
        has_shared, has_own = name in manifest.values, name in manifest.rank_values
        can_merge = has_shared and is_module and name in self.job.state
        if has_own and not self._is_same_world and not can_merge:
            self._warn_of_world_size(name, name)
            return
        live = target.state_dict() if has_shared or is_module or self.rows.changes else {}
        if has_shared:
            in_place = partial(self._in_place, name, target, live)
            value = self.saved.value(name, partial(self._restored, name, live), in_place)
            if manifest.values.get(IMPORTED):
                value = tensors.with_keys_of(live, value)
        if has_own:
            metric_states = as_state_object(target).metric_states() if can_merge else {}
            own, unmerged = self._own_values(name, live, metric_states)
            value = value | own if has_shared else own
            for key in unmerged.keys() & live.keys():
                value[key] = live[key]
                self._warn_of_world_size(f"{name}.{key}", name)
        if isinstance(target, Generators):
            text = "only one of the job and the checkpoint has this generator"
            self.report.warnings += [Note(f"{name}.{device}", text) for device in target.unmatched(value)]
        if is_module:
            value = self._for_module(name, target, live, value)
        self.plan.objects.append(partial(load_object, name, target, value, self.options.strict))
        has_metrics = self._plan_metrics(name, dict(metrics.metrics_in(target)))
        if tensors.has_leaves({} if value is None else value) or has_metrics:
            self.report.loaded.append(name)
        elif not any(note.key.partition(".")[0] == name for note in self.report.warnings):
            self.report.initialised.append(Note(name, "its saved state is empty"))

    def _for_module(self, name: str, module: nn.Module, live: Any, value: Any) -> Any:
        """The state in the module's own kind of dict, whose `_metadata` has the versions of its classes."""
        if not isinstance(value, Mapping):
            raise MismatchError(f"a module cannot load the saved {type(value).__name__}", table=name)
        shared = [key for key in live if key in value and not is_extra_state(key)]
        if not as_state_object(module).reads_saved_values:  # else its hooks may mend keys and shapes
            self._check_keys(name, live, value)
            for key in shared:
                _check_shape(name, key, live[key], value[key])
        for key in shared:
            ours, theirs = live[key], value[key]
            if (
                isinstance(ours, torch.Tensor)
                and isinstance(theirs, torch.Tensor)
                and ours.dtype != theirs.dtype
            ):
                self._check_type(f"{name}.{key}", ours, dtypes.logical_name(theirs.dtype, name))
        state_dict = type(live)(value)
        if hasattr(live, "_metadata"):
            state_dict._metadata = live._metadata
        return state_dict

    def _check_keys(self, name: str, live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        if self.options.strict and (differing := sorted(live.keys() ^ saved.keys())):
            message = f"only one of the object and the checkpoint has {listed(differing)}"
            raise MismatchError(f"{message}; pass strict=False to load whatever matches", table=name)
        report = self.report
        report.initialised += [
            Note(f"{name}.{key}", "not in the checkpoint") for key in live if key not in saved
        ]
        report.skipped += [Note(f"{name}.{key}", "not in the object") for key in saved if key not in live]

    def _check_type(self, key: str, live: torch.Tensor, saved: str) -> None:
        """A module copies the saved values into its own tensor, and would round them without a word."""
        ours = dtypes.logical_name(live.dtype, key)
        if ours == saved:
            return
        if not self.options.cast and not dtypes.holds(ours, saved):
            message = f"the object has the type {ours} and the checkpoint {saved}"
            raise MismatchError(f"{message}; pass cast=True to convert", table=key)
        self.report.converted.append(Note(key, f"cast from {saved} to {ours}"))

    def _plan_metrics(self, name: str, live: Mapping[str, Any]) -> bool:
        """What the state dicts of an object's metrics leave out. Returns whether any of it is restored."""
        if not live or METRICS not in self.saved.manifest.rank_values:
            return False
        present = {path: metrics.capture(metric) for path, metric in live.items()}
        shares = [self._metric_shares(name, rank, present) for rank in self._saved_ranks]
        first = shares[0] if self._is_same_world else self._metric_shares(name, 0, present)
        is_restored = False
        for path, saved in first.items():
            key = _dotted(name, (path,))
            metric = live.get(self.options.renamed(f"{path}.").rstrip(".") if name == MODEL else path)
            if metric is None or not metrics.fits(metric, saved):
                text = "the running state of a metric that the job no longer has"
                self.report.skipped.append(Note(key, text))
                continue
            if not self._is_same_world:
                merged = metrics.merged(metric, [share[path] for share in shares if path in share], saved)
                if merged is None:
                    if saved["updates"] and saved["states"]:
                        self._warn_of_world_size(key, METRICS)
                    continue
                saved = merged
            self.plan.objects.append(partial(metrics.restore, metric, saved))
            is_restored |= bool(saved["states"])
        return is_restored

    def _metric_shares(self, name: str, rank: int, present: Any) -> dict[str, Any]:
        def convert(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
            if path[0] != name:
                return None
            restored = self._restored if self._is_same_world else self._unmoved
            return restored(name, present, array, values, dtype, path[1:])

        shares: dict[str, Any] = self.saved.rank_value(METRICS, rank, convert).get(name, {})
        return shares

    def plan_shards(
        self, live: LiveModel, stored: Mapping[str, StoredEntry], restores: Mapping[str, RestorePlan]
    ) -> None:
        """What the ranks kept for their own shards."""
        manifest = self.saved.manifest
        if SHARDS not in manifest.rank_values:
            return
        record = cache(partial(self.saved.rank_value, SHARDS, convert=tensors.on_host))
        for key, each in live.entries.items():
            if key not in stored or not each.shards:
                continue
            saved_key = stored[key].entry.key
            own = dict(record(self.collective.rank).get(saved_key, {})) if self._is_same_world else {}
            if not (key in restores and restores[key].restore):
                own.pop("optimizer", None)
            everyone = (record(rank).get(saved_key) for rank in range(manifest.world_size))
            each.plan_shard_state(
                stored[key],
                own if own.get("shards") == each.boxes else None,
                filter(None, everyone),
                self.plan,
            )

    def _change(
        self, name: str, live: Any, array: Tagged, shape: Shape, path: Path, follows: str | None = None
    ) -> RowChange | None:
        if not self.rows.changes or name == RNG or array.tag not in (TENSOR, ARRAY):
            return None
        present = tensors.part_at(live, path)
        now = shape_of(present) if isinstance(present, torch.Tensor | np.ndarray) else None
        return self.rows.change_for(_dotted(name, path), shape, now, follows)

    def _restored(self, name: str, live: Any, array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
        if change := self._change(name, live, array, values.shape, path):
            return self._moved(change, InMemory(values, dtype), array, tensors.part_at(live, path))
        return tensors.restored(live, array, values, dtype, path)

    def _unmoved(self, name: str, live: Any, array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
        """For a share that is merged with others before any row has moved."""
        if self._change(name, live, array, values.shape, path):
            message = "a metric cannot follow a table's rows while the world size changes too; leave it out"
            raise MismatchError(message, table=place(name, path))
        return tensors.restored(live, array, values, dtype, path)

    def _moved(self, change: RowChange, source: ArraySource, array: Tagged, present: Any) -> Any:
        """New memory that the read will fill. A row that it leaves has the value that it has now."""
        shape = (change.rows, *source.shape[1:])
        tensor = torch.zeros(shape, dtype=torch_dtype(source.dtype), device="cpu")
        if isinstance(present, torch.Tensor | np.ndarray) and present.shape == shape:
            tensor = torch.as_tensor(present, device=present.device).detach().to(tensor.dtype, copy=True)
        self.plan.read(source, local_shards(tensor, ""), change)
        return tensor if array.tag == TENSOR else tensor.numpy()

    def _warn_of_world_size(self, key: str, name: str, outcome: str = "it was left as it is") -> None:
        then, now = self.saved.manifest.world_size, self.collective.size
        text = f"it was saved per rank, and the world size has changed from {then} to {now}, so {outcome}"
        self.report.warnings.append(Note(key, f"{text}; report.rank_state[{name!r}] has every rank's value"))

    def _own_values(
        self, name: str, live: Any, metric_states: Mapping[str, MetricState]
    ) -> tuple[Any, dict[str, Any]]:
        """This rank's values; and rank 0's of those that have no meaning on this world size."""
        saved, convert = self.saved, partial(self._restored, name, live)
        if self._is_same_world:
            return saved.rank_value(name, self.collective.rank, convert), {}
        first = saved.rank_value(name, 0, convert)
        mergeable = {key: each for key, each in metric_states.items() if each.reduce}
        ranks = self._saved_ranks if mergeable else ()
        shares = [saved.rank_value(name, rank, partial(self._unmoved, name, live)) for rank in ranks]
        merged = {
            key: mergeable[key].merged([share[key] for share in shares], first[key])
            for key in first
            if key in mergeable
        }
        return merged, {key: value for key, value in first.items() if key not in mergeable}

    def _in_place(
        self, name: str, target: Any, live: Any, array: Tagged, stored: StoredEntry, path: Path
    ) -> Any:
        """The tensor that the read will fill from an entry, or None if the object needs it as it is."""
        tensor, parameter = tensors.part_at(live, path), _parameter_at(target, path)
        key, shape = stored.entry.key, stored.entry.shape
        if change := self._change(name, live, array, shape, path, stored.entry.follows):
            shape = (change.rows, *shape[1:])
        if tensor is None and is_distributed(parameter) and shape_of(parameter) == shape:
            tensor = torch.zeros_like(parameter)  # an optimizer makes its state at its first step
        if tensor is None and parameter is None and array.body.get("sharded") and self.collective.size > 1:
            text = (
                "a tensor was saved in shards, but the object has none in its place, so it is given the whole"
            )
            self.report.warnings.append(Note(name, text))
        if not is_distributed(tensor):
            return self._moved(change, stored.values(), array, tensor) if change else None
        if shape_of(tensor) != shape:
            raise MismatchError(
                f"the object has the shape {shape_of(tensor)} and the checkpoint {shape}", table=key
            )
        if isinstance(target, nn.Module):
            self._check_type(_dotted(name, path), tensor, stored.entry.dtype)
        self.plan.read(stored.values(), local_shards(tensor, key), change)
        return tensor

    def plan_model(self, live: LiveModel, extra_state: Mapping[str, Any], pairing: Pairing) -> ModelKeys:
        """Extra state, made-up values, the entries that are left to hooks, and the hooks themselves."""
        values: dict[str, Any] = {}
        present: dict[str, Any] = {}
        missing = []
        if self.options.dense:
            for hooked in live.hooked:
                present |= hooked.made_up(hooked.module.state_dict())
            values = self._model_values(live, extra_state, present)
            for key, module in live.extra_state.items():
                if key in values:
                    self.plan.objects.append(partial(module.set_extra_state, values[key]))
                    self.report.loaded.append(key)
                else:
                    missing.append(key)
        unused = dict.fromkeys(key for key in values if key not in live.extra_state)
        for key in present:
            if key not in values and not is_extra_state(key):
                why = "not asked for" if self.job.skips(key) else "not loaded"
                self.report.initialised.append(Note(key, why))

        for hooked in live.hooked:
            ours = _below(hooked, values) if hooked.reads_saved_values else {}
            left_to_it = _below(hooked, pairing.left_to_hooks)
            foreign = {key: _whole(self.saved.entry(saved_key)) for key, saved_key in left_to_it.items()}
            foreign |= {key: value for key, value in ours.items() if key not in present and key in unused}
            unfilled = [key for key in pairing.unfilled if key.startswith(hooked.prefix)]
            self.report.loaded += [key for key in ours if key in present and key in unused]
            unused = {key: None for key in unused if key not in ours}
            if foreign or unfilled:
                records = [self.saved.entry(key).entry.optimizer for key in left_to_it.values()]
                self._try_out(hooked, live, foreign, unfilled, any(each and each.slots for each in records))
            if ours or foreign or unfilled or _below(hooked, pairing.listings) or _below(hooked, values):
                self.plan.objects.append(partial(hooked.load, ours | foreign, unfilled))
        if self.options.dense and not self.options.weights_only:
            self._plan_metrics(MODEL, live.metrics)
        return ModelKeys(missing, list(unused))

    def _model_values(
        self, live: LiveModel, extra_state: Mapping[str, Any], present: Mapping[str, Any]
    ) -> dict[str, Any]:
        """By live key."""
        values, renamed = dict(extra_state), self.options.renamed
        is_skipped = partial(matching.is_skipped, job=self.job, options=self.options)
        if MODEL in self.saved.manifest.values:
            values |= self.saved.value(MODEL, partial(self._restored, MODEL, present))
        if MODEL in self.saved.manifest.rank_values:
            metric_states = {
                renamed(key, back=True): each
                for hooked in live.hooked
                for key, each in hooked.metric_states().items()
            }
            own, unmerged = self._own_values(MODEL, present, metric_states)
            values |= own
            for key in unmerged:
                if is_skipped(key):
                    continue
                if is_extra_state(key):  # a module may not work with none
                    values[key] = unmerged[key]
                    self._warn_of_world_size(key, MODEL, "every rank got rank 0's")
                else:
                    self._warn_of_world_size(key, MODEL)
        return {renamed(key): value for key, value in values.items() if not is_skipped(key)}

    def _try_out(
        self,
        hooked: HookedModule,
        live: LiveModel,
        foreign: Mapping[str, Any],
        unfilled: Sequence[str],
        had_state: bool,
    ) -> None:
        """Learn what the module makes of the `foreign` keys. `had_state` is if those had optimizer state."""
        at_risk = [live.tensors[key] for key in unfilled if key in live.tensors]
        missing, unexpected = hooked.try_out(foreign, unfilled, at_risk)
        matching.check_complete(missing, unexpected, self.options)
        report = self.report
        report.initialised += [Note(key, "not in the checkpoint") for key in missing]
        report.skipped += [Note(key, "not in the model") for key in unexpected]
        for key in (key for key in unfilled if key not in missing):
            report.loaded.append(key)
            report.converted.append(Note(key, "filled by its module's own load_state_dict"))
            if live.entries[key].optimizer and not self.options.weights_only:
                if had_state and not self.options.reset_optimizer:
                    message = "a load hook fills it from other keys, whose optimizer state would be lost"
                    remedy = "rename= moves that too, and reset_optimizer=True goes on without it"
                    raise MismatchError(f"{message}; {remedy}", table=key)
                report.initialised.append(Note(key, "optimizer state, as a load hook filled it"))


def _check_shape(name: str, key: str, live: Any, saved: Any) -> None:
    ours, theirs = getattr(live, "shape", None), getattr(saved, "shape", None)
    if ours != theirs:
        message = f"the object's {key!r} has the shape {ours} and the checkpoint's {theirs}"
        raise MismatchError(message, table=name)


def _dotted(name: str, path: Path) -> str:
    """How `ids=` and a report name a part of an object."""
    parts = path if name == MODEL else (name, *path)
    return ".".join(filter(None, map(str, parts)))


def _parameter_at(target: Any, path: Path) -> Any:
    """The one whose state lies at a path in an optimizer's `state_dict`."""
    if not isinstance(target, torch.optim.Optimizer) or path[:1] != ("state",) or len(path) != 3:
        return None
    by_position = [parameter for group in target.param_groups for parameter in group["params"]]
    return tensors.part_at(getattr(target, "params", by_position), path[1:2])


def load_object(name: str, target: Any, value: Any, strict: bool) -> None:
    try:
        if isinstance(target, torch.optim.Optimizer) and isinstance(vars(target).get("params"), Mapping):
            _make_state(target, value["state"])
        if isinstance(target, nn.Module) and not strict:
            target.load_state_dict(value, strict=False)
        else:
            target.load_state_dict(value)
    except Exception as error:
        raise CheckpointError(
            f"load_state_dict() failed: {type(error).__name__}: {error}", table=name
        ) from error


def _make_state(optimizer: Any, states: Mapping[str, Any]) -> None:
    """TorchRec's optimizers load only into state that they already have."""
    live: MutableMapping[Any, Any] = optimizer.state
    for key, values in states.items():
        if key in optimizer.params and not live.get(optimizer.params[key]):
            live[optimizer.params[key]] = dict(values)


def _below(hooked: HookedModule, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key.startswith(hooked.prefix)}


def _whole(stored: StoredEntry) -> torch.Tensor:
    source = stored.values()
    return tensors.as_tensor(source.read(source.whole).reshape(stored.entry.shape), source.dtype)
