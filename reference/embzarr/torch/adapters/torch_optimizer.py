"""One parameter's state in a torch optimizer, to and from its canonical record."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from embzarr.format import dtypes, tagged
from embzarr.format.entries import TABLES, Entry
from embzarr.format.optimizer import (
    KINDS,
    OTHER_KIND,
    SLOT_AXES,
    SLOT_TYPES,
    SPARSE_SLOTS,
    OptimizerRecord,
    Slot,
    from_torch_group,
    is_by_row,
)
from embzarr.torch.live.entry import LiveEntry, OptimizerAdapter, OptimizerTraits, Shards
from embzarr.torch.live.optimizer import LiveOptimizer, is_builtin
from embzarr.torch.live.shards import (
    LocalShard,
    has_boxes,
    is_distributed,
    local_shards,
    shape_of,
    torch_dtype,
)
from embzarr.torch.live.tensors import axis_order, empty_in_order

_MARKS = (SPARSE_SLOTS, SLOT_TYPES, SLOT_AXES)
_RATES = ("lr", "initial_lr", "betas")


def other_kind(member: LiveOptimizer) -> str:
    return f"other_{member.name}" if member.name in KINDS else member.name


class TorchAdapter(OptimizerAdapter):
    def __init__(self, live: LiveEntry, kind: str, member: LiveOptimizer, group: int | None) -> None:
        assert live.parameter is not None
        self._live, self._parameter, self._kind, self.member = live, live.parameter, kind, member
        self.group = {} if group is None else member.groups[group]
        self._per_block = KINDS.get(kind, OTHER_KIND).per_block
        self._is_builtin = is_builtin(type(member.optimizer))
        self._allocated: dict[str, torch.Tensor] = {}
        self._types: Mapping[str, str] = {}
        self.param_groups = [] if group is None else [member.optimizer.param_groups[group]]
        self.groups = list(map(id, self.param_groups))
        decay_mode = "decoupled" if self.group.get("decoupled_weight_decay") else "l2"
        self.traits = OptimizerTraits((decay_mode,), member.settings, (kind, other_kind(member)))

    @property
    def _state(self) -> Any:
        return self.member.states.get(self._parameter, {})

    @property
    def _named_state(self) -> Mapping[Any, Any]:
        """Empty if the optimizer keeps something other than a dict for the parameter."""
        state = self._state
        return state if isinstance(state, Mapping) else {}

    @property
    def _held_state(self) -> Any:
        """The optimizer's very own, whereas `_state` may be what its state dict shows."""
        return getattr(self.member.optimizer, "state", {}).get(self._parameter, {})

    @cached_property
    def is_whole(self) -> bool:
        """Whether the parameter is all of the entry's values, and a plain tensor."""
        return self._parameter.shape == self._live.entry.shape and not is_distributed(self._parameter)

    def other_state(self) -> Any:
        """What the record has no place for."""
        if not isinstance(self._state, Mapping):
            return self._state
        return {name: value for name, value in self._state.items() if not self._is_recorded(name, value)}

    def _is_recorded(self, name: Any, value: Any) -> bool:
        if not isinstance(name, str) or name in _MARKS:
            return False
        if not isinstance(value, torch.Tensor):
            return is_plain(value)
        if not has_boxes(value) or not dtypes.is_known(value.dtype):
            return False
        if name in self._per_block or value.shape == self._parameter.shape:
            return getattr(value, "placements", None) == getattr(self._parameter, "placements", None)
        return not is_distributed(value) and (self.is_whole or not value.dim())

    def capture(self) -> tuple[OptimizerRecord, Shards]:
        state = {name: value for name, value in self._named_state.items() if self._is_recorded(name, value)}
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        step = int(state["step"]) if _is_count(state.get("step")) else None
        counter = tensors.pop("step") if step is not None and _is_scalar(state["step"]) else None
        kind = self._kind if self._fits_kind(tensors) else other_kind(self.member)
        values = {n: v for n, v in state.items() if not isinstance(v, torch.Tensor)}
        values = {name: value for name, value in values.items() if value is not None or kind not in KINDS}
        values |= self._marks(tensors, counter)
        slots, shards = {}, {}
        for name, value in tensors.items():
            slots[name], shards[name] = self._slot(kind, name, value.to_dense() if value.is_sparse else value)
        values = _checked_copy(values, f"the optimizer state of {self._live.entry.key!r}")
        return OptimizerRecord(kind, self._hyperparameters(), step, slots, values, False), shards

    def _fits_kind(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """A subclass of a known optimizer may keep other state."""
        kind = KINDS.get(self._kind, OTHER_KIND)
        return not tensors or (
            all(name in tensors and tensors[name].is_floating_point() for name in kind.slots)
            and all(tensors[name].shape == self._parameter.shape for name in kind.per_element)
        )

    def _marks(self, tensors: Mapping[str, torch.Tensor], counter: torch.Tensor | None) -> dict[str, Any]:
        """How the tensors differ from what a load would otherwise make."""
        held = self._held_state if tensors else {}
        types = {
            name: value.dtype
            for name, value in tensors.items()
            if value.dtype != self._parameter.dtype and getattr(held.get(name), "dtype", None) == value.dtype
        }
        if counter is not None and (counter.dtype != torch.float32 or self._kind == "sgd"):
            types["step"] = counter.dtype
        marks = {
            SPARSE_SLOTS: [name for name, value in tensors.items() if value.is_sparse],
            SLOT_TYPES: {name: dtypes.logical_name(dtype, name) for name, dtype in types.items()},
            SLOT_AXES: {
                name: axis_order(value)
                for name, value in tensors.items()
                if axis_order(value) != axis_order(self._parameter if self._is_full(value) else None)
            },
        }
        return {name: mark for name, mark in marks.items() if mark}

    def _is_full(self, values: torch.Tensor) -> bool:
        return values.shape == self._parameter.shape

    def _slot(self, kind: str, name: str, values: torch.Tensor) -> tuple[Slot, list[LocalShard]]:
        live, entry = self._live, self._live.entry
        dtype = dtypes.logical_name(values.dtype, entry.key)
        slot = partial(Slot.of, kind, dtype=dtype, widen=entry.section == TABLES)
        if name in self._per_block:
            parts = zip(live.shards, self._local_parts(values), strict=True)
            shards = [live.block_shard(weight, part) for weight, part in parts]
            return slot(entry.shape, column_bounds=live.column_bounds), shards
        if self._is_full(values):
            parts = zip(live.shards, self._local_parts(values), strict=True)
            return slot(entry.shape), [LocalShard(weight.box, part) for weight, part in parts]
        return slot(shape_of(values)), local_shards(values, entry.key)

    def _local_parts(self, values: torch.Tensor) -> list[torch.Tensor]:
        """The part of `values` for each shard of the parameter."""
        live = self._live
        if live.stacked:
            return list(values.detach().split([shard.box.sizes[0] for shard in live.shards]))
        return [shard.tensor for shard in local_shards(values, live.entry.key)]

    def unsynced_slots(self, record: OptimizerRecord) -> list[str]:
        """A number such as a norm comes from a rank's own shard."""
        return [] if self.is_whole else [name for name, slot in record.slots.items() if not slot.shape]

    def _hyperparameters(self) -> dict[str, Any]:
        group = {
            name: _numbers(value) if name in _RATES or isinstance(value, np.generic) else value
            for name, value in self.group.items()
        }
        values = from_torch_group(
            self._kind, {n: v for n, v in group.items() if n != "params" and is_plain(v)}
        )
        if self._live.entry.section == TABLES:
            values["gradient_division"] = True  # DDP always averages
        return _checked_copy(values, f"the parameter group of {self._live.entry.key!r}")

    def misfit(self, saved: Entry) -> str | None:
        """Why the saved slots have no place on this rank, if they have none."""
        for name, slot in saved.optimizer.slots.items() if saved.optimizer else ():
            if slot.shape not in ((), saved.shape) and not slot.column_bounds and not self.is_whole:
                return f"the saved state {name!r} cannot be cut to fit this parameter"
        return None

    def allocate_state(self, saved: Entry) -> Shards:
        assert saved.optimizer
        self._types = saved.optimizer.values.get(SLOT_TYPES, {})
        self._allocated = {name: self._memory_for(name, saved) for name in saved.optimizer.slots}
        return {name: self._slot(self._kind, name, values)[1] for name, values in self._allocated.items()}

    def _memory_for(self, name: str, saved: Entry) -> torch.Tensor:
        assert saved.optimizer
        parameter, slot = self._parameter.detach(), saved.optimizer.slots[name]
        existing = self._named_state.get(name)
        dtype, order = self._type_for(name, saved), saved.optimizer.values.get(SLOT_AXES, {}).get(name)
        like: Any = parameter[:, :1] if name in self._per_block else None
        shape, device = slot.shape, parameter.device
        if slot.column_bounds is None and slot.shape == saved.shape:
            like = parameter
        elif is_by_row(slot.shape, saved.shape):
            shape = (self._live.entry.shape[0], *shape[1:])
        elif not shape and self._is_builtin:
            device = self._scalar_device
        shape = shape if like is None else like.shape
        if (
            self._is_recorded(name, existing)
            and isinstance(existing, torch.Tensor)
            and not existing.is_sparse
        ):
            is_alike = (
                existing.numel() == like.numel() if name in self._per_block else existing.shape == shape
            )
            if is_alike and existing.dtype == dtype:
                return existing
        if like is not None and (name not in saved.optimizer.values.get(SLOT_AXES, {}) or not self.is_whole):
            return torch.zeros_like(like, dtype=dtype)
        return empty_in_order(shape, order, dtype, device).zero_()

    def _type_for(self, name: str, saved: Entry) -> torch.dtype:
        """As in torch's own load, state follows its parameter's type, unless it is known to have its own."""
        assert saved.optimizer
        stored = saved.optimizer.slots[name].dtype
        if name in self._types:
            return torch_dtype(self._types[name])
        if stored == saved.dtype:
            return self._parameter.dtype
        if stored not in dtypes.FLOATS:
            return torch_dtype(stored)
        # Earlier formats do not say if a table's state was widened. The optimizer's own load will decide.
        is_widened = saved.optimizer.kind in KINDS and (saved.section == TABLES or self._is_builtin)
        return self._parameter.dtype if is_widened and not self.member.own_dict else torch_dtype(stored)

    @property
    def _scalar_device(self) -> torch.device:
        on_device = (
            self.group.get("capturable")
            or self.group.get("fused")
            or isinstance(self.member.optimizer, torch.optim.ASGD)
        )
        return self._parameter.device if on_device else torch.device("cpu")

    def reset(self) -> None:
        state = self._named_state
        # Some optimizers make their state when they are built, and cannot step without it.
        if self._kind in ("adagrad", "rowwise_adagrad") and {"sum", "step"} <= state.keys():
            state["sum"].fill_(self.group.get("initial_accumulator_value", 0))
            state["step"].zero_()
        elif self._is_builtin or not state or not all(map(self._is_initial, state.values())):
            self.member.states.pop(self._parameter, None)
            for values in self._allocated.values():
                values.zero_()

    def _is_initial(self, value: Any) -> bool:
        """Zero, a tensor of one value, or a copy of the weights."""
        if not isinstance(value, torch.Tensor) or is_distributed(value) or not has_boxes(value):
            return not isinstance(value, torch.Tensor) and not value
        if value.numel() <= 1 or value.is_sparse:
            return not value.is_sparse and not value.any()
        return is_copy_of(value, self._parameter) or bool((value == value.flatten()[0]).all())

    def install_state(self, saved: OptimizerRecord | None, step: int | None) -> None:
        if saved is None:
            return
        values = {} if saved.fused else {n: v for n, v in saved.values.items() if n not in _MARKS}
        for name in saved.values.get(SPARSE_SLOTS, ()):
            if type(self._allocated.get(name)) is torch.Tensor and not self._live.stacked:
                self._allocated[name] = self._allocated[name].to_sparse(1)
        self._undo_counting(saved)
        is_known = saved.kind in KINDS
        if not (self._allocated or values or (step is not None and not is_known)):
            if not self._is_builtin:
                self.member.states.pop(self._parameter, None)
            return
        state = self.member.states.setdefault(self._parameter, {})
        counter, dtype = state.get("step"), torch_dtype(self._types.get("step", "float32"))
        state.clear()  # in place, as wrapping optimizers may hold this same dict
        is_counted = is_known and saved.kind != "sgd" and (self._is_builtin or saved.fused is not False)
        if "step" in self._types or is_counted or (step is not None and saved.kind != "sgd"):
            if not _is_scalar(counter) or (counter.dtype != dtype and "step" in self._types):
                counter = torch.zeros((), dtype=dtype, device=self._scalar_device)
            state["step"] = counter if step is None else counter.fill_(step)
        state |= self._allocated | values

    def _undo_counting(self, saved: OptimizerRecord) -> None:
        """A group may have begun to count since the save, if the job is going back."""
        for name in [name for name in self.group if name != "params" and not self.member.is_setting(name)]:
            if name in saved.hyperparameters and saved.hyperparameters[name] is None:
                self.group[name] = None
            elif name not in saved.hyperparameters and not saved.slots and saved.step is None:
                is_number = type(self.group[name]) in (int, float, torch.Tensor)
                if is_number and name not in getattr(self.member.optimizer, "defaults", {}):
                    del self.group[name]

    def undo_casts(self) -> None:
        """torch's `load_state_dict` has given each slot its parameter's type, whatever it had."""
        held = self._held_state
        for name, values in self._allocated.items():
            if name in self._types and getattr(held.get(name), "dtype", None) == self._parameter.dtype:
                held[name] = values

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        values = {
            name: value for name, value in values.items() if name not in ("weight_decay_mode", "kernel_lr")
        }
        if len(self.group.get("betas") or ()) == 2 and ("beta1" in values or "beta2" in values):
            first, second = self.group["betas"]
            values["betas"] = (values.pop("beta1", first), values.pop("beta2", second))
        for name, value in values.items():
            self.group[name] = _like(self.group.get(name), value) if name in _RATES else value


def other_group_values(member: LiveOptimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a record's hyperparameters cannot hold. Functions are the program's to give."""
    defaults = getattr(member.optimizer, "defaults", {})
    return {
        name: value
        for name, value in group.items()
        if name != "params"
        and not (is_plain(value) or callable(value) or isinstance(value, np.float64 | np.int64 | np.bool_))
        and not (name in _RATES and (is_builtin(type(member.optimizer)) or not is_plain(defaults.get(name))))
    }


def is_copy_of(value: Any, parameter: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_sparse or value.is_complex() or not has_boxes(value):
        return False
    ours, theirs = local_shards(value, ""), local_shards(parameter, "")
    return [each.box for each in ours] == [each.box for each in theirs] and all(
        a.tensor.any() and torch.equal(a.tensor.to(b.tensor), b.tensor)
        for a, b in zip(ours, theirs, strict=True)
    )


def is_plain(value: Any) -> bool:
    """Whether JSON's tags give it back as it is."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(is_plain(name) and is_plain(item) for name, item in value.items())
    return value is None or type(value) in (bool, int, float, str)


def _like(live: Any, value: Any) -> Any:
    """A tensor stays the same tensor, which a captured graph may hold."""
    if isinstance(live, torch.Tensor):
        return live.copy_(torch.as_tensor(value, dtype=torch.float64))
    if isinstance(live, tuple | list) and isinstance(value, tuple | list) and len(live) == len(value):
        return type(live)(map(_like, live, value))
    return value


def _checked_copy(values: dict[str, Any], where: str) -> dict[str, Any]:
    """A background save outlives this moment."""
    return tagged.decode_each(tagged.encode_each(values, where), where)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.dim()


def _is_count(value: Any) -> bool:
    single = value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float)
    return single and float(value).is_integer() and 0 <= float(value) < 2**53


def _numbers(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value)(map(_numbers, value)) if type(value) in (tuple, list) else value
