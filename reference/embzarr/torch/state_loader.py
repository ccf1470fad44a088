"""Restore a job's named objects, and what the model keeps outside its parameters and buffers."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import CheckpointError, MismatchError
from embzarr.format.names import is_extra_state
from embzarr.format.state import MODEL, RNG, SCHEDULERS, Path
from embzarr.format.tagged import Tagged
from embzarr.messages import Note, listed
from embzarr.torch import matching, tensors
from embzarr.torch.collective import Collective
from embzarr.torch.hooks import HookedModule, MetricState
from embzarr.torch.job import TrainingJob
from embzarr.torch.live import LiveModel, ReadPlan
from embzarr.torch.matching import LoadOptions, Pairing
from embzarr.torch.model import as_state_object
from embzarr.torch.report import LoadReport
from embzarr.torch.shards import is_distributed, local_shards, shape_of
from embzarr.torch.staging import ReadRequest

_ARGUMENTS = {RNG: "rng=True", SCHEDULERS: "scheduler="}


def match_names(saved: StoredState, job: TrainingJob, options: LoadOptions, report: LoadReport) -> list[str]:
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
        has = ", ".join(_ARGUMENTS.get(name, repr(name)) for name in names if name != MODEL) or "none"
        raise MismatchError(
            f"the checkpoint has no state for {lacks} (it has {has}); pass strict=False to leave that as it "
            "is"
        )
    report.initialised += [Note(name, "not in the checkpoint") for name in missing]
    report.skipped += [Note(name, "not asked for") for name in names if name not in asked and name != MODEL]
    return [name for name in names if name in asked or (name == MODEL and options.dense)]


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
    job: TrainingJob
    options: LoadOptions
    plan: ReadPlan
    report: LoadReport = field(default_factory=lambda: LoadReport(path=None))

    def plan_objects(self) -> None:
        for name, target in {**self.job.state, **self.job.rank_state}.items():
            if name in self.saved.manifest.names:
                self._plan_object(name, target)

    def _plan_object(self, name: str, target: Any) -> None:
        manifest, is_module = self.saved.manifest, isinstance(target, nn.Module)
        has_shared, has_own = name in manifest.values, name in manifest.rank_values
        can_merge = has_shared and is_module and name in self.job.state
        if has_own and manifest.world_size != self.collective.size and not can_merge:
            self._warn_of_world_size(name, name)
            return
        live = target.state_dict() if has_shared or is_module else {}
        if has_shared:
            sharded = partial(self._sharded, name, target, live)
            value = self.saved.value(name, partial(tensors.restored, live), sharded)
        if has_own:
            metrics = as_state_object(target).metric_states() if can_merge else {}
            own, unmerged = self._own_values(name, live, metrics)
            value = value | own if has_shared else own
            for key in unmerged.keys() & live.keys():
                value[key] = live[key]
                self._warn_of_world_size(f"{name}.{key}", name)
        if is_module:
            value = _for_module(name, target, live, value, self.options)
        self.plan.objects.append(partial(_load_object, name, target, value, self.options.strict))
        self.report.loaded.append(name)

    def _warn_of_world_size(self, key: str, name: str, outcome: str = "it was left as it is") -> None:
        then, now = self.saved.manifest.world_size, self.collective.size
        text = f"it was saved per rank, and the world size has changed from {then} to {now}, so {outcome}"
        self.report.warnings.append(Note(key, f"{text}; report.rank_state[{name!r}] has every rank's value"))

    def _own_values(
        self, name: str, live: Any, metrics: Mapping[str, MetricState]
    ) -> tuple[Any, dict[str, Any]]:
        """This rank's values; and rank 0's of those that have no meaning on this world size."""
        saved, rank, size = self.saved, self.collective.rank, self.collective.size
        convert = partial(tensors.restored, live)
        if saved.manifest.world_size == size:
            return saved.rank_value(name, rank, convert), {}
        first = saved.rank_value(name, 0, convert)
        metrics = {key: each for key, each in metrics.items() if each.reduce}
        ranks = range(rank, saved.manifest.world_size, size) if metrics else ()
        shares = [saved.rank_value(name, each, convert) for each in ranks]
        merged = {
            key: metrics[key].merged([share[key] for share in shares]) for key in first if key in metrics
        }
        return merged, {key: value for key, value in first.items() if key not in metrics}

    def _sharded(
        self, name: str, target: Any, live: Any, array: Tagged, stored: StoredEntry, path: Path
    ) -> Any:
        """The sharded tensor that an entry will fill, or None if the object needs it whole."""
        tensor, parameter = tensors.part_at(live, path), _parameter_at(target, path)
        key, shape = stored.entry.key, stored.entry.shape
        if tensor is None and is_distributed(parameter) and shape_of(parameter) == shape:
            tensor = torch.zeros_like(parameter)  # an optimizer makes its state at its first step
        if tensor is None and parameter is None and array.body.get("sharded") and self.collective.size > 1:
            text = (
                "a tensor was saved in shards, but the object has none in its place, so it is given the whole"
            )
            self.report.warnings.append(Note(name, text))
        if not is_distributed(tensor):
            return None
        if shape_of(tensor) != shape:
            raise MismatchError(
                f"the object has the shape {shape_of(tensor)} and the checkpoint {shape}", table=key
            )
        self.plan.requests += [ReadRequest(stored.values(), shard) for shard in local_shards(tensor, key)]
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
                else:
                    missing.append(key)
        unused = dict.fromkeys(key for key in values if key not in live.extra_state)
        for key in present:
            if key not in values and not is_extra_state(key):
                self.report.initialised.append(
                    Note(key, "not asked for" if self.job.skips(key) else "not loaded")
                )

        for hooked in live.hooked:
            ours = _below(hooked, values) if hooked.reads_saved_values else {}
            left_to_it = _below(hooked, pairing.left_to_hooks)
            foreign = {key: _whole(self.saved.entry(saved_key)) for key, saved_key in left_to_it.items()}
            foreign |= {key: value for key, value in ours.items() if key not in present and key in unused}
            unfilled = [key for key in pairing.unfilled if key.startswith(hooked.prefix)]
            unused = {key: None for key in unused if key not in ours}
            if foreign or unfilled:
                self._try_out(hooked, live, foreign, unfilled)
            if ours or foreign or unfilled or _below(hooked, pairing.listings) or _below(hooked, values):
                self.plan.objects.append(partial(hooked.load, ours | foreign, unfilled))
        return ModelKeys(missing, list(unused))

    def _model_values(
        self, live: LiveModel, extra_state: Mapping[str, Any], present: Mapping[str, Any]
    ) -> dict[str, Any]:
        """By live key."""
        values, renamed, skips = dict(extra_state), self.options.renamed, self.job.skips
        if MODEL in self.saved.manifest.values:
            values |= self.saved.value(MODEL, partial(tensors.restored, present))
        if MODEL in self.saved.manifest.rank_values:
            metrics = {
                renamed(key, back=True): each
                for hooked in live.hooked
                for key, each in hooked.metric_states().items()
            }
            own, unmerged = self._own_values(MODEL, present, metrics)
            values |= own
            for key in (key for key in unmerged if not skips(key) and not skips(renamed(key))):
                if is_extra_state(key):  # a module may not work with none
                    values[key] = unmerged[key]
                    self._warn_of_world_size(key, MODEL, "every rank got rank 0's")
                else:
                    self._warn_of_world_size(key, MODEL)
        return {
            renamed(key): value for key, value in values.items() if not skips(key) and not skips(renamed(key))
        }

    def _try_out(
        self, hooked: HookedModule, live: LiveModel, foreign: Mapping[str, Any], unfilled: Sequence[str]
    ) -> None:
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
                text = (
                    "a load hook filled it, so its optimizer state was not loaded; rename= would move that "
                    "too"
                )
                report.warnings.append(Note(key, text))


def _parameter_at(target: Any, path: Path) -> Any:
    if not isinstance(target, torch.optim.Optimizer) or path[:1] != ("state",) or len(path) != 3:
        return None
    by_position = [parameter for group in target.param_groups for parameter in group["params"]]
    return tensors.part_at(getattr(target, "params", by_position), path[1:2])


def _for_module(name: str, module: nn.Module, live: Any, value: Any, options: LoadOptions) -> Any:
    """The state in the module's own kind of dict, whose `_metadata` has the versions of its classes."""
    if not isinstance(value, Mapping):
        raise MismatchError(f"a module cannot load the saved {type(value).__name__}", table=name)
    if not as_state_object(module).reads_saved_values:
        if options.strict and (differing := sorted(live.keys() ^ value.keys())):
            message = f"only one of the object and the checkpoint has {listed(differing)}"
            raise MismatchError(f"{message}; pass strict=False to load whatever matches", table=name)
        for key in live.keys() & value.keys():
            ours, theirs = getattr(live[key], "shape", None), getattr(value[key], "shape", None)
            if ours != theirs and not is_extra_state(key):
                message = f"the object's {key!r} has the shape {ours} and the checkpoint's {theirs}"
                raise MismatchError(message, table=name)
    state_dict = type(live)(value)
    if hasattr(live, "_metadata"):
        state_dict._metadata = live._metadata
    return state_dict


def _load_object(name: str, target: Any, value: Any, strict: bool) -> None:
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
