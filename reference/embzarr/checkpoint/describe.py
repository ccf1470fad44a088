"""Turn the arguments of a `Writer` into entries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from embzarr.checkpoint.sources import ArraySource
from embzarr.errors import UsageError
from embzarr.format.boxes import Shape
from embzarr.format.entries import TABLES, Entry, TableEntry
from embzarr.format.names import short_name
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord, Slot, with_folders
from embzarr.format.root import check_step
from embzarr.format.sharding import unsharded
from embzarr.format.tagged import check_text

_OTHER_NAMES = {"learning_rate": "'lr'", "epsilon": "'eps'", "betas": "'beta1' and 'beta2'"}


@dataclass(frozen=True)
class OptimizerState:
    """The optimizer of a table or dense parameter, as given to a `Writer`."""

    kind: str
    state: Mapping[str, Any] = field(default_factory=dict)
    """A sliceable array per slot. A row-wise slot is [rows] or [rows, k]."""
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    step: int | None = None
    column_bounds: Sequence[int] | None = None
    """The k + 1 bounds of the row-wise slots' column blocks. Needed only where k > 1."""

    def __post_init__(self) -> None:
        """Unknown kinds and names are kept as they are, so a near miss would never be restored."""
        kind = check_text(self.kind, "the optimizer's kind")
        if kind not in KINDS and kind.lower() in KINDS:
            raise UsageError(f"the optimizer kind {kind!r} is spelled {kind.lower()!r}")
        for name, value in (("state", self.state), ("hyperparameters", self.hyperparameters)):
            if not isinstance(value, Mapping):
                raise UsageError(f"the optimizer's {name} must be a dict, not {type(value).__name__}")
        for other, ours in _OTHER_NAMES.items() if kind in KINDS else ():
            if other in self.hyperparameters:
                raise UsageError(f"the hyperparameter {other!r} is called {ours}")


def check_optimizer(optimizer: object, key: str) -> None:
    if not isinstance(optimizer, OptimizerState | None):
        message = f"optimizer must be an embzarr.OptimizerState, not {type(optimizer).__name__}"
        raise UsageError(message, table=key)


def table_entry(key: str, shape: Shape, dtype: str, features: Sequence[str]) -> TableEntry:
    if len(shape) != 2:
        raise UsageError(f"a table must have the shape [rows, dim], not {shape}", table=key)
    name = short_name(check_text(key, "a table's key"))
    names = (features,) if isinstance(features, str) else tuple(features)
    return TableEntry(key=key, name=name, shape=shape, dtype=dtype, sharding=unsharded(shape), features=names)


def with_optimizer(
    entry: Entry, value: ArraySource, optimizer: OptimizerState | None, total_rows: int | None = None
) -> tuple[Entry, dict[str, ArraySource]]:
    """The entry and the source of each of its arrays. With `total_rows`, the sources are a block of rows."""
    if optimizer is None:
        return entry, {entry.value_path: value}
    kind = KINDS.get(optimizer.kind, OTHER_KIND)
    slots, state = {}, {}
    for name, values in optimizer.state.items():
        source = state[name] = ArraySource(
            values, entry.key, as_column=entry.section == TABLES or name in kind.per_block
        )
        shape, bounds = source.shape, None
        is_extra_column = (
            name not in kind.per_element and shape != value.shape and shape[:1] == value.shape[:1]
        )
        if len(entry.shape) == 2 and (
            name in kind.per_block or (entry.section == TABLES and is_extra_column)
        ):
            given = optimizer.column_bounds
            if given is None and shape[1:] != (1,) and name in kind.per_block:
                raise UsageError(
                    f"slot {name!r} has the shape {shape}, so it needs column_bounds", table=entry.key
                )
            if given is not None or shape[1:] == (1,):
                bounds = (0, entry.shape[1]) if given is None else tuple(map(int, given))
        if total_rows is not None:
            if shape[:1] != value.shape[:1]:
                raise UsageError(f"slot {name!r} is {shape}, beside {value.shape[0]} rows", table=entry.key)
            shape = (total_rows, *shape[1:])
        slots[check_text(name, "a slot's name")] = Slot(shape, source.dtype, bounds)
    record = optimizer_record(optimizer, slots)
    sources = {entry.value_path: value} | {record.slot_path(name): source for name, source in state.items()}
    return replace(entry, optimizer=record), sources


def optimizer_record(optimizer: OptimizerState, slots: Mapping[str, Slot]) -> OptimizerRecord:
    step = check_step(optimizer.step, "the optimizer's step")
    hyperparameters = dict.fromkeys(KINDS.get(optimizer.kind, OTHER_KIND).hyperparameters) | dict(
        optimizer.hyperparameters
    )
    return OptimizerRecord(optimizer.kind, hyperparameters, step, with_folders(slots))
