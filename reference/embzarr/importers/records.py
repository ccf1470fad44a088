"""Make the record that a live save would, from what the source holds and then from the options."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from embzarr.errors import InvalidCheckpointError, UsageError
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
from embzarr.importers.groups import Group
from embzarr.importers.kinds import UNKNOWN, candidates
from embzarr.importers.options import ImportOptions
from embzarr.importers.readers.tensors import Tensor
from embzarr.importers.report import ImportReport
from embzarr.importers.slots import State


@dataclass(frozen=True)
class Optimizer:
    record: OptimizerRecord
    tensors: dict[str, Tensor]
    """By slot."""


def for_tables(
    tables: Mapping[str, tuple[Tensor, State | None, Group | None]],
    options: ImportOptions,
    report: ImportReport,
) -> dict[str, Optimizer]:
    """Where `--optimizer` fits only some of the tables, it and `--lr` describe those alone."""
    given = options.optimizer
    evidence = {key: _evidence(*table) for key, table in tables.items()}
    fitting = {key for key, (possible, _) in evidence.items() if given in (possible or ("sgd",))}
    optimizers = {}
    for key, (possible, state) in evidence.items():
        is_meant = key in fitting or not fitting
        kind = (
            _choose_kind(key, possible, given, report)
            if is_meant or state.fused
            else next(iter(possible), None)
        )
        if kind is None:
            remark = "the source has no optimizer for it; if plain SGD trained it, pass --optimizer sgd"
            report.notes.add(key, remark)
            continue
        if not (is_meant or state.fused):
            report.warnings.add(
                key, f"--optimizer {given} does not fit its state, which was taken for {kind}"
            )
        if not state.tensors and kind != "sgd":
            report.warnings.add(key, f"the source has no {kind} state for it, so that will start afresh")
        optimizer = _optimizer(key, kind, state, tables[key][2], report, is_table=True)
        values = optimizer.record.hyperparameters
        lr = _recorded_or_given(key, "lr", values.get("lr"), options.lr if is_meant else None, report)
        if state.fused is False and lr is not None and values.get("lr") is None:
            report.notes.add(key, "a load gives this --lr to any dense layers in its parameter group too")
        step = _recorded_or_given(key, "step", state.step, options.step, report)
        record = replace(optimizer.record, hyperparameters={**values, "lr": lr}, step=step)
        optimizers[key] = replace(optimizer, record=record)
    return optimizers


def _evidence(weight: Tensor, state: State | None, group: Group | None) -> tuple[tuple[str, ...], State]:
    possible = candidates(state or State(), group, weight.shape)
    # Among fused optimizers only SGD has no state, and torch's groups hold more than an lr.
    is_whole = group and (weight.sharded or not group.doubtful)
    only_lr = group and is_whole and set(group.values) - {"initial_lr"} == {"lr"}
    if not possible and (only_lr or (state and weight.sharded)):
        return ("sgd",), State(fused=True)
    return possible, state or State()


def for_dense(
    key: str, shape: Shape, state: State, group: Group | None, report: ImportReport
) -> Optimizer | None:
    possible = candidates(state, group, shape)
    if not possible:
        return None
    if len(possible) > 1:
        report.notes.add(
            key, f"taken to be trained by {possible[0]}, though {possible[1]} keeps the same state"
        )
    optimizer = _optimizer(key, possible[0], state, group, report, is_table=False)
    if optimizer.record.hyperparameters.get("lr") is None:
        report.notes.add(key, "no lr was recorded, so it is null and a load keeps the live one")
    return optimizer


def verbatim(kind: str, state: State) -> Optimizer:
    slots = {name: Slot(tensor.shape, tensor.dtype) for name, tensor in state.tensors.items()}
    return Optimizer(OptimizerRecord(kind, {}, state.step, slots, state.values, False), state.tensors)


def _choose_kind(key: str, possible: tuple[str, ...], given: str | None, report: ImportReport) -> str | None:
    if not possible or given in possible:
        return given
    if len(possible) > 1:
        choices = " or ".join(f"--optimizer {kind}" for kind in possible)
        fault = f"is not that of {given}" if given else "does not say which optimizer made it"
        raise UsageError(f"its state {fault}; pass {choices}, or --weights-only", table=key)
    if given:
        report.warnings.add(
            key, f"--optimizer {given} was ignored, as the source's state is that of {possible[0]}"
        )
    return possible[0]


def _recorded_or_given(key: str, name: str, recorded: Any, given: Any, report: ImportReport) -> Any:
    if recorded is None:
        if given is None:
            report.notes.add(key, f"no {name} was recorded, so it is null; --{name} supplies it")
        return given
    if given is not None and not (same_value(recorded, given) if name == "lr" else recorded == given):
        report.warnings.add(key, f"--{name} {given} was ignored, as the source records {recorded}")
    return recorded


def _optimizer(
    key: str, kind: str, state: State, group: Group | None, report: ImportReport, is_table: bool
) -> Optimizer:
    canon = KINDS.get(kind, OTHER_KIND)
    if kind == UNKNOWN:
        report.warnings.add(key, f"its optimizer was not recognised, so its state has the kind {UNKNOWN!r}")
    tensors, slots = {}, {}
    for name, tensor in state.tensors.items():
        # TorchRec calls a fused optimizer's first state momentum1, whatever it holds.
        slot = canon.slots[0] if state.fused and name == "momentum1" else name
        bounds = state.bounds.get(name) if kind in KINDS else None
        if slot in canon.slots and tensor.dtype not in dtypes.FLOATS:
            raise InvalidCheckpointError(
                f"its optimizer's {name!r} is {tensor.dtype}, not a float", table=key
            )
        dtype = dtypes.state_dtype(tensor.dtype) if is_table and kind in KINDS else tensor.dtype
        tensors[slot] = tensor
        slots[slot] = Slot(tensor.shape, dtype, bounds or ((0, 1) if slot in canon.per_block else None))

    settings = group.values if group else {}
    values = _fused_settings(kind, settings) if state.fused else from_torch_group(kind, settings)
    wanted = {"lr"} if state.fused else {"betas" if n == "beta1" else n for n in canon.hyperparameters}
    if doubtful := wanted.intersection(group.doubtful if group else ()):
        remark = "the ranks' param_groups disagree or were merged, so the source's {} could not be used"
        report.warnings.add(key, remark.format(", ".join(sorted(doubtful))))
    fused = False if state.fused is None and settings else state.fused
    if is_table and fused is False:
        values["gradient_division"] = True  # DDP always averages
    others = {name: value for name, value in state.values.items() if value is not None or kind not in KINDS}
    values = dict.fromkeys(canon.hyperparameters) | values
    return Optimizer(OptimizerRecord(kind, values, state.step, slots, others, fused), tensors)


def _fused_settings(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    values = settings | fixed_in_fused_kernels(kind)
    if isinstance(lr := values.get("lr"), float):
        values["lr"] = shortest(lr)
    return values
