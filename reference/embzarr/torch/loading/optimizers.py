"""Decide, once for all ranks, what becomes of each entry's optimizer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from embzarr.errors import MismatchError
from embzarr.format.entries import TABLES, Entry
from embzarr.format.optimizer import (
    KINDS,
    SLOT_TYPES,
    OptimizerRecord,
    is_by_row,
    is_free_of_rows,
    same_value,
)
from embzarr.messages import Note
from embzarr.torch.live.entry import LiveEntry, OptimizerTraits, RowChange
from embzarr.torch.options import LoadOptions
from embzarr.torch.report import LoadReport

_KEEP = "keep_hyperparameters=True keeps the live"
_FIXED_WHEN_BUILT = ("gradient_division", "max_gradient", "max_norm")
_NOT_IN_FUSED_KERNELS = ("momentum", "dampening", "nesterov", "maximize", "lr_decay", "amsgrad")


class _GroupMember(NamedTuple):
    """One of the entries that share a kernel or a parameter group, and so their hyperparameters."""

    key: str
    live: OptimizerRecord
    saved: OptimizerRecord | None
    is_table: bool
    traits: OptimizerTraits

    @property
    def decay_modes(self) -> tuple[str, ...]:
        return self.traits.decay_modes

    def is_setting(self, name: str) -> bool:
        return self.traits.settings is None or name in self.traits.settings


class Misfit(NamedTuple):
    """Saved optimizer state that a rank has no place for."""

    key: str
    text: str
    reset: tuple[str, ...] = ()
    """The entries whose optimizers start afresh without it."""
    part: str | None = None
    """The name of the saved part that is then left out."""


@dataclass
class RestorePlan:
    restore: bool = False
    """Load the saved slots."""
    reset: bool = False
    """First put the live state back as it was before any training."""
    has_trained: bool = False
    """What is restored is of an optimizer that had made a step."""
    step: int | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)


def plan_restores(
    targets: Mapping[str, LiveEntry],
    saved: Mapping[str, Entry],
    groups: Iterable[Sequence[str]],
    changes: Mapping[str, RowChange],
    options: LoadOptions,
    report: LoadReport,
) -> dict[str, RestorePlan]:
    """`saved` is by live key. `groups` lists the keys in each kernel and parameter group of every rank."""
    if options.weights_only:
        trained = [key for key in saved if targets[key].entry.optimizer]
        report.initialised += [Note(key, "optimizer untouched, as weights_only=True") for key in trained]
        return {}
    plans = {key: RestorePlan() for key, target in targets.items() if target.entry.optimizer}
    usable: dict[str, OptimizerRecord] = {}
    for key, entry in saved.items():
        if record := _usable(targets[key], entry, plans.get(key), key in changes, options, report):
            usable[key] = record
    for keys in _components(groups):
        members = [
            _GroupMember(
                key, live, usable.get(key), targets[key].entry.section == TABLES, targets[key].traits
            )
            for key in keys
            if (live := targets[key].entry.optimizer)
        ]
        values = _resolve_hyperparameters(members, options.keep_hyperparameters, report)
        for member in members:
            plans[member.key].hyperparameters = values
        if members[0].live.fused:
            _share_step(members, plans, report)
    return plans


def settle(
    misfits: Sequence[Misfit], plans: Mapping[str, RestorePlan], options: LoadOptions, report: LoadReport
) -> None:
    """Refuse the load, or if it was asked for, start afresh where the saved state has no place."""
    for key, text, reset, _ in misfits:
        if not options.reset_optimizer:
            raise _refusal(key, text)
        report.initialised.append(Note(key, f"optimizer state, as {text}"))
        for each in reset:
            plans[each].reset = True
            plans[each].restore = plans[each].has_trained = False


def _refusal(key: str, mismatch: str) -> MismatchError:
    return MismatchError(
        f"{mismatch}; pass reset_optimizer=True to start it afresh, or weights_only=True", table=key
    )


def _usable(
    target: LiveEntry,
    entry: Entry,
    plan: RestorePlan | None,
    rows_change: bool,
    options: LoadOptions,
    report: LoadReport,
) -> OptimizerRecord | None:
    """Fills in the entry's plan. Returns the saved record if it is to be restored."""
    key, live, saved = target.entry.key, target.entry.optimizer, entry.optimizer
    if live is None or plan is None:
        if saved:
            report.skipped.append(Note(key, f"its {saved.kind} optimizer, since nothing given trains it"))
        return None
    if saved is None:
        plan.reset = True
        if live.kind != "sgd" or live.hyperparameters.get("momentum"):
            report.initialised.append(Note(key, "optimizer state, as none was saved"))
            advice = "weights_only=True leaves the optimizer alone"
            report.warnings.append(
                Note(key, f"no optimizer was saved, so {live.kind} starts afresh; {advice}")
            )
        return None
    mismatch = _mismatch(target, live, saved)
    if rows_change and not mismatch:
        mismatch = _rows_mismatch(entry, saved)
    if mismatch:
        if not options.reset_optimizer:
            raise _refusal(key, mismatch)
        plan.reset = True
        report.initialised.append(Note(key, f"optimizer state, as {mismatch}"))
        return None

    plan.restore, plan.step = True, saved.step
    has_free_rows = target.entry.row_space.needs_rerouting(entry.row_space)  # which no saved row fills
    plan.reset = not saved.slots or rows_change or has_free_rows
    plan.has_trained = bool(saved.slots or saved.step or saved.values)
    if rows_change and saved.slots and saved.kind not in KINDS:
        report.initialised.append(
            Note(key, f"{saved.kind}'s state of any new rows, which is zero unless it had made its own")
        )
    counts_steps = saved.uses_step and saved.kind in KINDS and target.traits.settings is None
    if saved.step is None and saved.slots and counts_steps:
        report.warnings.append(
            Note(key, f"no step was saved, so {saved.kind} goes on from step {live.step or 0}")
        )
    for name, slot in saved.slots.items():
        if slot.column_bounds not in (None, target.column_bounds):
            change = f"from column bounds {list(slot.column_bounds or ())} to {list(target.column_bounds)}"
            report.converted.append(Note(key, f"row-wise {name!r} averaged {change}; row means are kept"))
        narrow = not live.fused and target.entry.dtype in ("float16", "bfloat16")
        if narrow and slot.dtype != target.entry.dtype and saved.fused is not False:
            text = f"{name!r} cast from {slot.dtype} to {target.entry.dtype}, as torch keeps it"
            if not options.cast:
                raise MismatchError(
                    f"its optimizer's state would be rounded: {text}; pass cast=True to allow that", table=key
                )
            report.converted.append(Note(key, text))
        elif slot.dtype == entry.dtype != target.entry.dtype and name not in saved.values.get(SLOT_TYPES, ()):
            report.converted.append(Note(key, f"{name!r} cast with its parameter"))
    return saved


def _rows_mismatch(entry: Entry, saved: OptimizerRecord) -> str | None:
    for name, slot in saved.slots.items():
        if not (
            slot.column_bounds
            or is_by_row(slot.shape, entry.shape)
            or is_free_of_rows(slot.shape, entry.shape)
        ):
            return f"its rows change, and the saved {name!r} of {slot.shape} does not go by row"
    return None


def _mismatch(target: LiveEntry, live: OptimizerRecord, saved: OptimizerRecord) -> str | None:
    if saved.kind not in (live.kind, *target.traits.kinds):
        return f"the model trains it with {live.kind} and the checkpoint with {saved.kind}"
    if live.fused and saved.slots and set(live.slots) != set(saved.slots):
        return (
            f"its fused {live.kind} keeps {sorted(live.slots)} and the checkpoint has {sorted(saved.slots)}"
        )
    for name, slot in saved.slots.items():
        if live.fused and (slot.column_bounds is None) != (live.slots[name].column_bounds is None):
            return f"only one of the model and the checkpoint keeps {name!r} per row"
        if live.fused and slot.column_bounds is None and slot.shape[1:] != live.slots[name].shape[1:]:
            return f"the saved {name!r} has the shape {slot.shape}"
        if slot.column_bounds and not saved.can_regroup(name):
            if not live.fused:
                return f"its torch optimizer has no place for the saved {name!r}"
            if slot.column_bounds != target.column_bounds:
                return (
                    f"{name!r} was saved for the column bounds {list(slot.column_bounds)}, "
                    f"and has no value under {list(target.column_bounds)}"
                )
    return None


def _share_step(
    members: Sequence[_GroupMember], plans: Mapping[str, RestorePlan], report: LoadReport
) -> None:
    """A fused kernel has one counter for all its tables."""
    stateful = bool(members[0].live.slots)
    steps = {
        member.key: 0 if stateful and not member.saved.slots else member.saved.step
        for member in members
        if member.saved
    }
    known = {key: step for key, step in steps.items() if step is not None}
    step = max(known.values(), default=0 if any(plans[m.key].reset for m in members) else None)
    if len(set(known.values())) > 1 and members[0].live.uses_step:
        low, high = min(known, key=known.__getitem__), max(known, key=known.__getitem__)
        raise MismatchError(
            f"{low!r} was saved at optimizer step {known[low]} and {high!r} at {known[high]}, but they "
            "now share one fused kernel with one counter; shard them apart, or pass weights_only=True"
        )
    for member in members:
        plans[member.key].step = step
        if known.get(member.key, step) != step and member.live.step is not None:
            report.converted.append(Note(member.key, f"step {known[member.key]} became its kernel's {step}"))


def _components(groups: Iterable[Sequence[str]]) -> list[list[str]]:
    """A table has one value on all ranks, so groups that share a table share their values."""
    parent: dict[str, str] = {}

    def find(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    for keys in groups:
        for key in keys:
            parent[find(key)] = find(keys[0])
    components: dict[str, list[str]] = {}
    for key in list(parent):
        components.setdefault(find(key), []).append(key)
    return list(components.values())


class _Decay(NamedTuple):
    """The amount means nothing without the mode, so the two are resolved as one value."""

    amount: float
    mode: str

    def __str__(self) -> str:
        return f"{self.amount} ({self.mode})" if self.amount else "0"


def _resolve_hyperparameters(
    members: Sequence[_GroupMember], keeps_settings: bool, report: LoadReport
) -> dict[str, Any]:
    """The values to set. A name that is left out keeps its live value."""
    saved = {m.key: _values(m.saved, m.decay_modes) for m in members if m.saved}
    live = _values(members[0].live, members[0].decay_modes)
    resolved: dict[str, Any] = {}
    for name in dict.fromkeys(name for values in saved.values() for name in values):
        if keeps_settings and members[0].is_setting(name):
            continue
        votes = [(m, saved[m.key][name]) for m in members if name in saved.get(m.key, ())]
        votes = [(member, value) for member, value in votes if _can_set(member, name, value, report)]
        if others := [vote for vote in votes[1:] if not _same(vote[1], votes[0][1])]:
            raise _conflict(name, votes[0], others[0], live.get(name))
        if votes:
            resolved[name] = votes[0][1]
            _note_change(name, live.get(name), resolved[name], members, report)
    if isinstance(decay := resolved.get("weight_decay"), _Decay):
        resolved["weight_decay"], resolved["weight_decay_mode"] = decay
    return resolved


def _values(record: OptimizerRecord, decay_modes: tuple[str, ...]) -> dict[str, Any]:
    values = {name: value for name, value in record.hyperparameters.items() if value is not None}
    mode = values.pop("weight_decay_mode", None)
    if "weight_decay" in values and "weight_decay_mode" in record.hyperparameters:
        if values["weight_decay"] and mode != "none":
            values["weight_decay"] = _Decay(values["weight_decay"], mode or decay_modes[0])
        else:
            values["weight_decay"] = _Decay(0.0, "none")
    return values


def _can_set(member: _GroupMember, name: str, value: Any, report: LoadReport) -> bool:
    live = member.live
    if isinstance(value, _Decay):
        if value.amount and (value.mode not in member.decay_modes or value.mode == "none"):
            kept = _values(live, member.decay_modes).get(name)
            message = f"weight_decay was {value}, which this optimizer cannot do"
            raise MismatchError(f"{message}; {_KEEP} {kept}", table=member.key)
        if value.amount and _changed_sides(member):
            text = f"weight_decay {value} acts on every row when dense, but only on a batch's rows when fused"
            report.warnings.append(Note(member.key, text))
    if name == "gradient_division" and not member.is_table:
        return False  # only tables record it
    if name in _FIXED_WHEN_BUILT or (live.fused and name in _NOT_IN_FUSED_KERNELS):
        kept = live.hyperparameters.get(name)
        if not same_value(value, kept) and (value or kept):
            message = f"{name} was {value}, which a load cannot set here. Build the job with that value"
            raise MismatchError(f"{message}; or {_KEEP} {kept}", table=member.key)
        return False
    return name != "kernel_lr" or bool(live.fused)


def _changed_sides(member: _GroupMember) -> bool:
    """From a fused kernel to a torch optimizer, or back."""
    return member.saved is not None and member.saved.fused not in (None, member.live.fused)


def _note_change(
    name: str, live: Any, value: Any, members: Sequence[_GroupMember], report: LoadReport
) -> None:
    if live is None or name == "kernel_lr" or _same(value, live):
        return
    for member in members:
        report.changed.append(Note(member.key, f"{name} from {live} to {value}"))
        if _changed_sides(member):
            was, now = ("a torch optimizer", "fused") if member.live.fused else ("a fused kernel", "dense")
            text = f"now {now}, it keeps the {name} {value} that {was} trained it with; {_KEEP} {live}"
            report.warnings.append(Note(member.key, text))
        elif not member.saved or member.saved.hyperparameters.get(name) is None:
            text = f"with no saved {name}, it takes the {value} of its kernel or parameter group"
            report.warnings.append(Note(member.key, f"{text}; {_KEEP} {live}"))


def _conflict(
    name: str, one: tuple[_GroupMember, Any], other: tuple[_GroupMember, Any], live: Any
) -> MismatchError:
    remedy = f"{_KEEP} {live}" if one[0].is_setting(name) else "weights_only=True leaves the optimizer alone"
    return MismatchError(
        f"{one[0].key!r} and {other[0].key!r} now share a kernel or a parameter group, but were saved with "
        f"{name} {one[1]} and {other[1]}. Give them separate groups or kernels; or {remedy}"
    )


def _same(a: Any, b: Any) -> bool:
    if isinstance(b, _Decay):
        return isinstance(a, _Decay) and a.mode == b.mode and same_value(a.amount, b.amount)
    return same_value(a, b)
