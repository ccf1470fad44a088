"""Which optimizers could have left a parameter's state and group."""

from embzarr.errors import UnsupportedError
from embzarr.format.geometry import Shape
from embzarr.importers.groups import Group
from embzarr.importers.slots import State

UNKNOWN = "unknown"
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


def candidates(state: State, group: Group | None, shape: Shape) -> tuple[str, ...]:
    """The likeliest comes first. There are none if the source says nothing."""
    names, settings = set(state.tensors), group.values if group else {}
    if state.fused:
        return _fused(state)
    if telling := next((kind for slot, kind in _TELLING_SLOTS.items() if slot in names), None):
        return (telling,)
    if names == {"sum"} and (state.bounds or state.tensors["sum"].shape == shape):
        if state.bounds:
            return ("rowwise_adagrad",)
        # With one column the two make the same state, but only torch's own has `foreach`.
        either = shape[1:] == (1,) and "foreach" not in settings
        return ("adagrad", "rowwise_adagrad") if either else ("adagrad",)
    if not all(tensor.shape == shape for tensor in state.tensors.values()):
        return (UNKNOWN,)
    if names - {"max_exp_avg_sq"} == {"exp_avg", "exp_avg_sq"} or (not names and "amsgrad" in settings):
        if "amsgrad" in settings or "max_exp_avg_sq" in names:
            return ("adam",)
        is_radam = "decoupled_weight_decay" in settings and not (group and group.doubtful)
        return ("RAdam",) if is_radam else ("adam", "lamb")
    if names == {"momentum_buffer"} or (not names and "nesterov" in settings):
        return ("sgd",)
    return (UNKNOWN,) if names or state.values or state.step is not None else ()


def _fused(state: State) -> tuple[str, ...]:
    per_row = {name: name in state.bounds for name in state.tensors if name not in _FUSED_EXTRAS}
    if per_row == {"momentum1": True}:
        return ("rowwise_adagrad",)
    if per_row == {"momentum1": False}:
        return ("adagrad",)
    if per_row == {"momentum1": False, "exp_avg_sq": False}:
        return ("adam", "lamb")
    if per_row == {"momentum1": False, "exp_avg_sq": True}:
        return ("partial_rowwise_adam", "partial_rowwise_lamb")
    raise UnsupportedError(
        f"the fused optimizer that keeps {sorted(state.tensors)} is not supported; "
        "--weights-only imports the weights"
    )
