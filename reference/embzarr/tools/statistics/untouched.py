"""Which optimizer slot, if any, shows the rows that never had a gradient."""

from typing import NamedTuple

from embzarr.format.optimizer import KINDS, OptimizerRecord

_SQUARED_GRADIENTS = ("sum", "exp_avg_sq")
_SURVIVING_DECAY = 1e-25
"""Times a squared gradient of 1e-12, this is still a normal float32."""


class Witness(NamedTuple):
    slot: str | None
    """Zero in just the untouched rows."""
    why_none: str | None = None


def find_witness(record: OptimizerRecord | None) -> Witness:
    if not record or not record.slots:
        return Witness(None, "no optimizer state was saved")
    kind = KINDS.get(record.kind)
    slot = next((name for name in _SQUARED_GRADIENTS if kind and name in kind.slots), None)
    if not slot:
        return Witness(None, f"{record.kind} keeps no known sum of squared gradients")
    reason = _doubt(record, slot)
    return Witness(None, reason) if reason else Witness(slot)


def _doubt(record: OptimizerRecord, slot: str) -> str | None:
    settings = record.hyperparameters
    if record.slots[slot].dtype == "float16":
        return "float16 state rounds small gradients to zero"
    if settings.get("initial_accumulator_value"):
        return "the accumulators did not start at zero"
    if record.fused:  # it updates only the rows in a batch, so nothing below applies
        return None
    if settings.get("weight_decay") and settings.get("weight_decay_mode") not in ("none", "decoupled"):
        return "weight decay may have given every row a gradient"
    beta2, step = settings.get("beta2"), record.step
    if slot == "exp_avg_sq" and beta2 is not None and step and min(abs(beta2), 1) ** step < _SURVIVING_DECAY:
        return "the state of rows touched long ago may have decayed to zero"
    return None
