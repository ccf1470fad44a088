"""Make the record that a live save would, from what the source holds and then from the options."""

from dataclasses import replace
from typing import Any

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.importing.optimizer_state import OptimizerStates, ParamState
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.param_groups import ParamGroup
from embzarr.foreign.importing.sections import Sections
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.geometry import Shape
from embzarr.format.optimizer import (
    KINDS,
    OTHER_KIND,
    OptimizerRecord,
    Slot,
    fixed_in_fused_kernels,
    from_torch_group,
    same_value,
    shortest,
)

_UNKNOWN = "unknown"
_NO_GROUP = ParamGroup({}, set())
_FUSED_EXTRAS = {"prev_iter", "row_counter"}
# A live save names torch's other optimizers after their classes.
_TELLING_SLOTS = {
    "acc_delta": "Adadelta",
    "square_avg": "RMSprop",
    "exp_inf": "Adamax",
    "mu_product": "NAdam",
    "step_size": "Rprop",
    "ax": "ASGD",
}


def optimizer_records(
    sections: Sections, optimizers: OptimizerStates, options: ImportOptions, report: ImportReport
) -> dict[str, OptimizerRecord]:
    records = _table_records(sections, optimizers, options, report)
    if options.lr is not None and not records:
        if any(optimizers.may_hold_by_position(each.first) for each in sections.tables.values()):
            raise UsageError("the source's param_groups have the rates, which a load restores; leave out lr=")
        raise UsageError("the source has no optimizer for its tables, so lr= needs optimizer=")
    for key, copies in sections.dense.items():
        state, group = optimizers.states.get(key, ParamState()), optimizers.groups.get(key, _NO_GROUP)
        kinds = _possible_kinds(state, group, copies.first.tensor_shape)
        if not kinds:
            continue
        if len(kinds) > 1:
            report.notes.add(key, f"{kinds[0]} is assumed, though {kinds[1]} keeps the same state")
        records[key] = _record(key, kinds[0], state, group, report, is_table=False)
        if records[key].hyperparameters.get("lr") is None:
            report.notes.add(key, "no lr was recorded, so it is null and a load keeps the live one")
    return records


def verbatim_record(kind: str, state: ParamState) -> OptimizerRecord:
    slots = {name: Slot.of(kind, array.tensor_shape, array.dtype) for name, array in state.arrays.items()}
    return OptimizerRecord(kind, {}, state.step, slots, state.values, fused=False)


def _table_records(
    sections: Sections, optimizers: OptimizerStates, options: ImportOptions, report: ImportReport
) -> dict[str, OptimizerRecord]:
    """Where `optimizer=` fits only some of the tables, it and `lr=` describe those alone."""
    given, evidence, records = options.optimizer, {}, {}
    for key, copies in sections.tables.items():
        group = optimizers.groups.get(key, _NO_GROUP)
        evidence[key] = _table_kinds(copies.first, optimizers.states.get(key), group)
    fitting = {key for key, (kinds, _) in evidence.items() if given in (kinds or ("sgd",))}
    for key, (kinds, state) in evidence.items():
        is_meant = key in fitting or not fitting
        if not kinds and optimizers.may_hold_by_position(sections.tables[key].first):
            if given and is_meant:
                message = "the source keeps its optimizer's state by position, which a load matches"
                raise UsageError(f"{message}; leave out optimizer= and lr=", table=key)
            continue
        kind = _choose_kind(key, kinds, given) if is_meant or state.fused else next(iter(kinds), None)
        if kind is None:
            text = 'the source has no optimizer for it; if plain SGD trained it, pass optimizer="sgd"'
            report.notes.add(key, text)
            continue
        if given and kind != given:
            report.notes.add(key, f"optimizer={given!r} was ignored, as its state is that of {kind}")
        if not state.arrays and kind != "sgd":
            report.notes.add(key, f"it has no {kind} state, so that will start afresh")
        record = _record(key, kind, state, optimizers.groups.get(key, _NO_GROUP), report, is_table=True)
        recorded_lr = record.hyperparameters.get("lr")
        lr = recorded_or_given(key, "lr", recorded_lr, options.lr if is_meant else None, report)
        if state.fused is False and lr is not None and recorded_lr is None:
            report.notes.add(key, "a load gives this lr= to any dense layers in its parameter group too")
        step = recorded_or_given(key, "step", state.step, options.step, report)
        records[key] = replace(record, hyperparameters={**record.hyperparameters, "lr": lr}, step=step)
    return records


def _table_kinds(
    weight: ForeignArray, saved: ParamState | None, group: ParamGroup
) -> tuple[tuple[str, ...], ParamState]:
    state = saved or ParamState()
    kinds = _possible_kinds(state, group, weight.shape)
    # Among fused optimizers only SGD has no state, and torch's groups hold more than an lr.
    only_lr = set(group.values) - {"initial_lr"} == {"lr"} and (weight.sharded or not group.doubtful)
    if not kinds and (only_lr or (saved is not None and weight.sharded)):
        return ("sgd",), ParamState(fused=True)
    return kinds, state


def _possible_kinds(state: ParamState, group: ParamGroup, shape: Shape) -> tuple[str, ...]:
    """The likeliest comes first. There are none if the source says nothing."""
    if state.fused:
        return _possible_fused_kinds(state)
    names, settings = set(state.arrays), group.values
    for slot, kind in _TELLING_SLOTS.items():
        if slot in names:
            return (kind,)
    if names == {"sum"} and state.column_bounds:
        return ("rowwise_adagrad",)
    if any(array.tensor_shape != shape for array in state.arrays.values()):
        return (_UNKNOWN,)
    if names == {"sum"}:
        # With one column the two make the same state, but only torch's own has `foreach`.
        either = shape[1:] == (1,) and "foreach" not in settings
        return ("adagrad", "rowwise_adagrad") if either else ("adagrad",)
    if names - {"max_exp_avg_sq"} == {"exp_avg", "exp_avg_sq"} or (not names and "amsgrad" in settings):
        if "amsgrad" in settings or "max_exp_avg_sq" in names:
            return ("adam",)
        is_radam = "decoupled_weight_decay" in settings and not group.doubtful
        return ("RAdam",) if is_radam else ("adam", "lamb")
    if names == {"momentum_buffer"} or (not names and "nesterov" in settings):
        return ("sgd",)
    return (_UNKNOWN,) if names or state.values or state.step is not None else ()


def _possible_fused_kinds(state: ParamState) -> tuple[str, ...]:
    per_row = {name: name in state.column_bounds for name in state.arrays if name not in _FUSED_EXTRAS}
    if per_row == {"momentum1": True}:
        return ("rowwise_adagrad",)
    if per_row == {"momentum1": False}:
        return ("adagrad",)
    if per_row == {"momentum1": False, "exp_avg_sq": False}:
        return ("adam", "lamb")
    if per_row == {"momentum1": False, "exp_avg_sq": True}:
        return ("partial_rowwise_adam", "partial_rowwise_lamb")
    message = f"the fused optimizer that keeps {sorted(state.arrays)} is not supported"
    raise UnsupportedError(f"{message}; weights_only=True imports the weights")


def _choose_kind(key: str, kinds: tuple[str, ...], given: str | None) -> str | None:
    if not kinds or given in kinds:
        return given
    if len(kinds) > 1:
        choices = " or ".join(f"optimizer={kind!r}" for kind in kinds)
        fault = f"is not that of {given}" if given else "does not say which optimizer made it"
        raise UsageError(f"its state {fault}; pass {choices}, or weights_only=True", table=key)
    return kinds[0]


def recorded_or_given(key: str, name: str, recorded: Any, given: Any, report: ImportReport) -> Any:
    if recorded is None:
        if given is None:
            report.notes.add(key, f"no {name} was recorded, so it is null; {name}= supplies it")
        return given
    is_same = same_value(recorded, given) if name == "lr" else recorded == given
    if given is not None and not is_same:
        report.notes.add(key, f"{name}={given} was ignored, as the source records {recorded}")
    return recorded


def _record(
    key: str, kind: str, state: ParamState, group: ParamGroup, report: ImportReport, is_table: bool
) -> OptimizerRecord:
    definition = KINDS.get(kind, OTHER_KIND)
    if kind == _UNKNOWN:
        report.warnings.add(key, f"its optimizer was not recognised, so its state has the kind {_UNKNOWN!r}")
    slots = {}
    for name, array in state.arrays.items():
        slot = state.slot_name(name, kind)
        if slot in definition.slots and array.dtype not in dtypes.FLOATS:
            raise InvalidCheckpointError(f"its optimizer's {name!r} is {array.dtype}, not a float", table=key)
        bounds = state.column_bounds.get(name) if kind in KINDS else None
        if bounds is None and slot in definition.per_block:
            bounds = (0, 1)  # a table of one column
        slots[slot] = Slot.of(kind, array.tensor_shape, array.dtype, column_bounds=bounds, widen=is_table)

    settings = dict.fromkeys(definition.hyperparameters)
    if state.fused:
        settings |= group.values | fixed_in_fused_kernels(kind)
        if isinstance(settings["lr"], float):
            settings["lr"] = shortest(settings["lr"])
        wanted = {"lr"}
    else:
        settings |= from_torch_group(kind, group.values)
        wanted = {"betas" if name == "beta1" else name for name in definition.hyperparameters}
    if doubtful := ", ".join(sorted(wanted & group.doubtful)):
        text = f"the ranks' param_groups disagree or were merged, so their {doubtful} could not be used"
        report.warnings.add(key, text)
    fused = False if state.fused is None and group.values else state.fused
    if is_table and fused is False:
        settings["gradient_division"] = True  # DDP always averages
    values = {name: value for name, value in state.values.items() if value is not None or kind not in KINDS}
    return OptimizerRecord(kind, settings, state.step, slots, values, fused)
