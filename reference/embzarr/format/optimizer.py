"""The canonical optimizer record: the same under every sharding type, fused or not."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from embzarr.errors import CheckpointError
from embzarr.format import dtypes, tagged
from embzarr.format.documents import Json, integers
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Shape
from embzarr.format.names import Folders, check_folders
from embzarr.format.rules import Rule, broken


@dataclass(frozen=True)
class Kind:
    per_element: tuple[str, ...] = ()
    per_block: tuple[str, ...] = ()
    """Second moments kept once per row and column block."""
    hyperparameters: tuple[str, ...] = ("lr",)
    """Those that every record of this kind lists, if only as null."""
    uses_step: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        return self.per_element + self.per_block


_SHARED = ("lr", "weight_decay", "weight_decay_mode")
_ADAM = Kind(("exp_avg", "exp_avg_sq"), (), (*_SHARED, "eps", "beta1", "beta2"), uses_step=True)
_PARTIAL_ADAM = Kind(("exp_avg",), ("exp_avg_sq",), _ADAM.hyperparameters, uses_step=True)
KINDS = {
    "sgd": Kind(("momentum_buffer",), (), (*_SHARED, "momentum")),
    "adagrad": Kind(("sum",), (), (*_SHARED, "eps")),
    "rowwise_adagrad": Kind((), ("sum",), (*_SHARED, "eps")),
    "adam": _ADAM,
    "lamb": _ADAM,
    "partial_rowwise_adam": _PARTIAL_ADAM,
    "partial_rowwise_lamb": _PARTIAL_ADAM,
}
OTHER_KIND = Kind()

# Names in a record's `values`, which say how torch held the slots.
SPARSE_SLOTS, SLOT_TYPES, SLOT_AXES = "sparse_slots", "slot_types", "slot_axes"


def is_by_row(shape: Shape, values: Shape) -> bool:
    """Whether state of this shape has a row for each row of the values.

    Unless the shapes are equal, a second axis that is as long as the first leaves that in doubt.
    """
    return shape == values or (bool(shape) and shape[:1] == values[:1] and values[0] not in shape[1:])


def is_free_of_rows(shape: Shape, values: Shape) -> bool:
    """Whether state of this shape can be only about the columns of the values, or about all of them."""
    return all(length == 1 or (length in values[1:] and length != values[0]) for length in shape)


class Slot(NamedTuple):
    shape: Shape
    dtype: str
    column_bounds: Shape | None = None
    """Set for state with one value per row and column block."""
    folder: str = ""
    """`OptimizerRecord` assigns it."""

    @classmethod
    def of(
        cls,
        kind: str,
        shape: Shape,
        dtype: str,
        *,
        column_bounds: Shape | None = None,
        widen: bool = False,
    ) -> "Slot":
        """The canonical slot for state of this shape or, given `column_bounds`, of that many rows.

        With `widen`, state of a known kind is kept in at least float32, as fused kernels keep a table's.
        """
        if widen and kind in KINDS:
            dtype = dtypes.state_dtype(dtype)
        if column_bounds is None:
            return cls(shape, dtype)
        return cls((shape[0], len(column_bounds) - 1), dtype, column_bounds)

    def to_json(self) -> Json:
        record: Json = {"folder": self.folder, "shape": list(self.shape), "dtype": self.dtype}
        if self.column_bounds is not None:
            record["column_bounds"] = list(self.column_bounds)
        return record

    @classmethod
    def from_json(cls, record: Json) -> "Slot":
        column_bounds = integers(record["column_bounds"]) if "column_bounds" in record else None
        return cls(integers(record["shape"]), record["dtype"], column_bounds, record["folder"])


@dataclass(frozen=True)
class OptimizerRecord:
    kind: str
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    step: int | None = None
    slots: Mapping[str, Slot] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    """State that is not an array."""
    fused: bool | None = None

    def __post_init__(self) -> None:
        if not all(slot.folder for slot in self.slots.values()):
            slots = {}
            for name, folder in _folders(tuple(self.slots)):
                shape, dtype, column_bounds, _ = self.slots[name]
                slots[name] = Slot(shape, dtype, column_bounds, folder)
            object.__setattr__(self, "slots", slots)

    @property
    def uses_step(self) -> bool:
        """Whether the update may depend on the step."""
        kind = KINDS.get(self.kind)
        return (
            not kind
            or kind.uses_step
            or "prev_iter" in self.slots
            or bool(self.hyperparameters.get("lr_decay"))
        )

    def slot_path(self, name: str) -> str:
        return f"optimizer/{self.slots[name].folder}"

    def can_regroup(self, slot: str) -> bool:
        """Whether the slot is a mean of squared gradients, and so has a value under other column cuts."""
        return slot in KINDS.get(self.kind, OTHER_KIND).per_block

    def to_json(self) -> Json:
        return {
            "kind": self.kind,
            "fused": self.fused,
            "step": self.step,
            "hyperparameters": tagged.encode_each(self.hyperparameters, "hyperparameters"),
            "slots": {name: slot.to_json() for name, slot in self.slots.items()},
            "values": tagged.encode_each(self.values, "optimizer state"),
        }

    @classmethod
    def from_json(cls, record: Json) -> Self:
        return cls(
            record["kind"],
            tagged.decode_each(record["hyperparameters"], "optimizer.hyperparameters"),
            None if record["step"] is None else int(record["step"]),
            {name: Slot.from_json(slot) for name, slot in record["slots"].items()},
            tagged.decode_each(record.get("values", {}), "optimizer.values"),
            record.get("fused"),
        )

    def check(self, shape: Shape) -> Iterator[CheckpointError]:
        """`shape` is that of the values being optimized."""
        kind = KINDS.get(self.kind, OTHER_KIND)
        yield from check_folders((s.folder, f"optimizer.slots.{n}.folder") for n, s in self.slots.items())
        if self.slots and (missing := [name for name in kind.slots if name not in self.slots]):
            message = f"{self.kind} state needs the slots {list(kind.slots)} but lacks {missing}"
            yield broken(Rule.OPTIMIZER_SLOTS, message, "optimizer.slots")
        for name, slot in self.slots.items():
            where, bounds = f"optimizer.slots.{name}", slot.column_bounds
            if name in kind.slots and slot.dtype not in dtypes.FLOATS:
                yield broken(Rule.OPTIMIZER_SLOTS, f"slot {name!r} must be a float, not {slot.dtype}", where)
            if name in kind.per_element and (slot.shape != shape or bounds is not None):
                message = f"slot {name!r} of {self.kind} must have the shape {shape}, not {slot.shape}"
                yield broken(Rule.OPTIMIZER_SHAPE, f"{message}, and no column bounds", where)
            elif bounds is None:
                if name in kind.per_block:
                    yield broken(Rule.OPTIMIZER_BOUNDS, f"slot {name!r} needs column bounds", where)
            elif len(shape) != 2 or not are_bounds(bounds, shape[1]):
                message = f"column bounds of {name!r} must rise strictly from 0 to the width of {shape}"
                yield broken(Rule.OPTIMIZER_BOUNDS, message, f"{where}.column_bounds")
            elif slot.shape != (wanted := (shape[0], len(bounds) - 1)):
                message = f"slot {name!r} has one value per row and column block: {wanted}, not {slot.shape}"
                yield broken(Rule.OPTIMIZER_SHAPE, message, f"{where}.shape")


def are_bounds(bounds: Shape, length: int) -> bool:
    return bounds[:1] == (0,) and bounds[-1] == length and all(a < b for a, b in itertools.pairwise(bounds))


@lru_cache(maxsize=64)
def _folders(names: tuple[str, ...]) -> list[tuple[str, str]]:
    folders = Folders(names)
    return [(name, folders.assign(name, name)) for name in names]


def block_mean(values: NDArray, bounds: Shape, start: int, stop: int) -> NDArray:
    """The float64 value for columns start to stop: saved blocks weighted by their overlap with them."""
    edges = np.clip(bounds, start, stop)
    widths = np.diff(edges)
    used = widths > 0  # an infinity in a block that does not overlap must not leak in as 0 * inf
    if used.sum() == 1:
        return values[:, used.argmax()].astype(np.float64)
    mean: NDArray = (values[:, used].astype(np.float64) * widths[used]).sum(axis=1) / (stop - start)
    return mean


def same_value(a: object, b: object) -> bool:
    """Compare hyperparameters as float32, the precision that fused kernels keep."""
    if a == b:
        return True
    if not (isinstance(a, float | int) and isinstance(b, float | int)) or max(abs(a), abs(b)) > 3e38:
        return False
    return bool(np.array_equal(np.float32(a), np.float32(b), equal_nan=True))


# These choose how torch computes the update or begins its state, not what the update is.
_NOT_RECORDED = (
    "params",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "initial_accumulator_value",
)
_NUMBERS = ("lr", "eps", "beta1", "beta2", "weight_decay", "momentum", "dampening", "lr_decay")
_NO_DECAY = {"weight_decay": 0.0, "weight_decay_mode": "none"}
_FIXED_IN_KERNELS: dict[str, dict[str, Any]] = {
    "sgd": _NO_DECAY | {"momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adagrad": _NO_DECAY | {"lr_decay": 0.0},
    "rowwise_adagrad": {"lr_decay": 0.0},
    "adam": {"amsgrad": False},
}


def fixed_in_fused_kernels(kind: str) -> dict[str, Any]:
    """Options of torch's optimizers, at the values that describe the fused ones."""
    return _FIXED_IN_KERNELS.get(kind, {}) | {"maximize": False}


def from_torch_group(kind: str, group: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in group.items() if name not in _NOT_RECORDED}
    if isinstance(betas := values.get("betas"), list | tuple) and len(betas) == 2:
        values["beta1"], values["beta2"] = values.pop("betas")
    if kind not in KINDS:
        return values
    values |= {name: float(values[name]) for name in _NUMBERS if type(values.get(name)) is int}
    decoupled = values.pop("decoupled_weight_decay", None)
    if values.get("weight_decay") == 0:
        values["weight_decay_mode"] = "none"
    elif "weight_decay" in values and (decoupled is not None or not KINDS[kind].uses_step):
        # Without that flag, as in older releases of torch, Adam and AdamW look alike.
        values["weight_decay_mode"] = "decoupled" if decoupled else "l2"
    return values


def shortest(value: float) -> float:
    """0.1 for the float32 0.10000000149, so that a fused lr is recorded as a dense one would be."""
    return float(str(np.float32(value))) if abs(value) < 3e38 and float(np.float32(value)) == value else value
