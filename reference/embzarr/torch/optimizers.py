"""Find the torch optimizer that trains each parameter, and put its state in canonical form."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from embzarr import stack
from embzarr.errors import MismatchError, UnsupportedError, UsageError
from embzarr.format import dtypes, tagged
from embzarr.format.entries import OPTIMIZER_PREFIX, TABLES, Entry
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord, Slot, from_torch_group
from embzarr.torch.live import LiveEntry, LiveModel, OptimizerAdapter, Shards
from embzarr.torch.shards import LocalShard, is_distributed, local_shards, shape_of, torch_dtype

_KIND_OF = ((torch.optim.SGD, "sgd"), (torch.optim.Adagrad, "adagrad"), (torch.optim.Adam, "adam"))
# Their state is not in `state`, or not all of it.
_OPAQUE = ("ZeroRedundancyOptimizer", "SemisyncOptimizer")
_SPARSE_SLOTS = "sparse_slots"
"""In a record's `values`: the slots that were sparse tensors, as SGD's momentum is under sparse gradients."""


def in_backward_optimizers(parameter: torch.Tensor | None) -> list[Any]:
    return list(getattr(parameter, "_in_backward_optimizers", ()))


class OptimizerWalk:
    """Knows torch's own optimizers. A library's adapter overrides the first five methods."""

    def __init__(self, argument: Any) -> None:
        self._combined: list[Any] = []
        self._optimizers = list(self._flatten(argument))
        self.group_ids = {id(group) for each in self._optimizers for group in each.param_groups}

    def parts(self, optimizer: Any) -> list[Any] | None:
        """The members of something that only combines optimizers."""
        return list(optimizer) if isinstance(optimizer, list | tuple) else None

    def wrapped(self, optimizer: Any) -> Any:
        by_convention = getattr(optimizer, "optimizer", None)
        return by_convention if isinstance(by_convention, torch.optim.Optimizer) else None

    def is_fused(self, optimizer: Any) -> bool:
        """Whether its state is in the model's kernels."""
        return False

    def known_kind(self, optimizer: Any) -> str | None:
        return next((kind for cls, kind in _KIND_OF if isinstance(optimizer, cls)), None)

    def named_parameters(self, optimizer: Any) -> Iterator[tuple[str, Any]]:
        return iter(())

    def _flatten(self, optimizer: Any) -> Iterator[Any]:
        """Every optimizer within the argument, each after those that it wraps."""
        if (parts := self.parts(optimizer)) is not None:
            self._combined += [optimizer] if hasattr(optimizer, "param_groups") else []
            for part in parts:
                yield from self._flatten(part)
        elif isinstance(optimizer, torch.optim.Optimizer):
            if opaque := [name for name in stack.class_names(optimizer) if name in _OPAQUE]:
                raise UnsupportedError(f"{opaque[0]} keeps its state where embzarr cannot reach it")
            yield from self._flatten(self.wrapped(optimizer))
            yield optimizer
        elif optimizer is not None:
            raise UsageError(
                f"optimizer must be a torch or TorchRec optimizer, not {type(optimizer).__name__}"
            )

    def attach_to(self, model: LiveModel, skipped: Collection[int]) -> None:
        """`skipped` has the ids of parameters that have no entry."""
        model.optimizers = self._optimizers + self._combined
        by_parameter = {
            id(live.parameter): live for live in model.entries.values() if live.parameter is not None
        }
        # An optimizer that runs in the backward pass clears the gradient, so a later one never steps.
        for live in by_parameter.values():
            for optimizer in [] if live.optimizer else in_backward_optimizers(live.parameter):
                if hasattr(optimizer, "param_groups") and not self.is_fused(optimizer):
                    self._attach(live, optimizer, optimizer.param_groups[0])
        untrained = {id(p) for live in model.entries.values() for p in live.untrained_parameters()}
        seen: dict[int, Any] = {}
        for optimizer, group, parameter in self._trained_parameters():
            if id(parameter) in untrained or (id(parameter) in skipped and id(parameter) not in by_parameter):
                continue
            if id(parameter) not in by_parameter:
                raise UsageError(
                    f"the optimizer trains a parameter of shape {shape_of(parameter)} that is not "
                    "in the model; pass a module that holds it, and build the optimizer after sharding"
                )
            live = by_parameter[id(parameter)]
            if seen.setdefault(id(parameter), optimizer) is not optimizer:
                raise UnsupportedError(
                    "two optimizers train it, and a checkpoint has one", table=live.entry.key
                )
            if not live.optimizer:
                self._attach(live, optimizer, group)
        self._add_own_state(model, set(by_parameter))

    def _trained_parameters(self) -> Iterator[tuple[Any, dict[str, Any], torch.Tensor]]:
        for optimizer in self._optimizers:
            if not (self.wrapped(optimizer) or self.is_fused(optimizer)):
                for group in optimizer.param_groups:
                    yield from ((optimizer, group, parameter) for parameter in group["params"])

    def _attach(self, live: LiveEntry, optimizer: Any, group: dict[str, Any]) -> None:
        if not live.shards and live.stacked:
            return  # a rank with no shard has only a placeholder
        if live.stacked and len({shard.box.sizes[1] for shard in live.shards}) > 1:
            message = "TorchRec cannot train shards of unequal widths on one rank's dense kernel"
            raise UnsupportedError(message, table=live.entry.key)
        kind = self.known_kind(optimizer)
        if not kind or (KINDS[kind].per_block and len(live.entry.shape) != 2):
            name = type(optimizer).__name__
            kind = f"other_{name}" if name in KINDS else name
        live.optimizer = TorchAdapter(live, kind, group, optimizer.state)

    def _add_own_state(self, model: LiveModel, known: set[int]) -> None:
        """A wrapper such as WarmupOptimizer keeps its state under an empty, made-up parameter."""
        for optimizer in self._optimizers:
            for name, parameter in self.named_parameters(optimizer):
                if (
                    type(parameter) is torch.nn.Parameter
                    and not parameter.numel()
                    and id(parameter) not in known
                ):
                    known.add(id(parameter))
                    key = f"{OPTIMIZER_PREFIX}{name}"
                    while key in model.entries:
                        key += "+"
                    entry = Entry(key=key, shape=(0,), dtype="float32")
                    live = model.entries[key] = LiveEntry(
                        entry, {"value": local_shards(parameter, key)}, parameter
                    )
                    live.optimizer = TorchAdapter(live, "wrapper", {}, optimizer.state)


class TorchAdapter(OptimizerAdapter):
    def __init__(
        self, live: LiveEntry, kind: str, group: dict[str, Any], states: MutableMapping[Any, dict[str, Any]]
    ) -> None:
        assert live.parameter is not None
        self._live, self._parameter = live, live.parameter
        self._kind, self._group, self._states = kind, group, states
        self._per_block = KINDS.get(kind, OTHER_KIND).per_block
        self._allocated: dict[str, torch.Tensor] = {}
        self.groups, self.param_groups = ([id(group)], [group]) if group else ([], [])
        self.decay_modes = ("decoupled" if group.get("decoupled_weight_decay") else "l2",)

    @property
    def _state(self) -> dict[str, Any]:
        return self._states.get(self._parameter, {})

    def capture(self) -> tuple[OptimizerRecord, Shards]:
        entry = self._live.entry
        slots, shards, step = {}, {}, None
        values: dict[str, Any] = {}
        for name, value in self._state.items():
            tagged.check_text(name, f"a name in the optimizer state of {entry.key!r}")
            if name == "step" and _is_count(value):
                step = int(value)
                if isinstance(value, torch.Tensor):
                    continue
            if isinstance(value, torch.Tensor):
                if value.is_sparse:
                    values.setdefault(_SPARSE_SLOTS, []).append(name)
                    value = value.to_dense()
                slots[name], shards[name] = self._slot(name, value)
            elif value is not None or self._kind not in KINDS:
                values[name] = value
        values = _checked_copy(values, f"the optimizer state of {entry.key!r}")
        record = OptimizerRecord(self._kind, self._hyperparameters(), step, slots, values, False)
        return record, shards

    def _slot(self, name: str, values: torch.Tensor) -> tuple[Slot, list[LocalShard]]:
        live, entry = self._live, self._live.entry
        slot = partial(
            Slot.of,
            self._kind,
            dtype=dtypes.logical_name(values.dtype, entry.key),
            widen=entry.section == TABLES,
        )
        if name in self._per_block:
            parts = zip(live.shards, self._local_parts(values), strict=True)
            shards = [live.block_shard(weight, part) for weight, part in parts]
            return slot(entry.shape, column_bounds=live.column_bounds), shards
        if values.shape == self._parameter.shape:
            parts = zip(live.shards, self._local_parts(values), strict=True)
            return slot(entry.shape), [LocalShard(weight.box, part) for weight, part in parts]
        if live.stacked and values.dim():
            message = f"cannot tell which rows the optimizer's {name!r} belongs to"
            raise UnsupportedError(message, table=entry.key)
        return slot(shape_of(values)), local_shards(values, entry.key)

    def _local_parts(self, values: torch.Tensor) -> list[torch.Tensor]:
        """The part of `values` for each shard of the parameter."""
        live = self._live
        if live.stacked:
            return list(values.detach().split([shard.box.sizes[0] for shard in live.shards]))
        return [shard.tensor for shard in local_shards(values, live.entry.key)]

    def _hyperparameters(self) -> dict[str, Any]:
        values = from_torch_group(self._kind, {n: _plain(v) for n, v in self._group.items() if n != "params"})
        if self._live.entry.section == TABLES:
            values["gradient_division"] = True  # DDP always averages
        return _checked_copy(values, f"the parameter group of {self._live.entry.key!r}")

    def allocate_state(self, saved: Entry) -> Shards:
        slots = saved.optimizer.slots if saved.optimizer else {}
        self._allocated = {name: self._memory_for(name, slot, saved) for name, slot in slots.items()}
        return {name: self._slot(name, values)[1] for name, values in self._allocated.items()}

    def _memory_for(self, name: str, slot: Slot, saved: Entry) -> torch.Tensor:
        parameter, existing = self._parameter.detach(), self._state.get(name)
        dtype = torch_dtype(slot.dtype)
        per_element = slot.column_bounds is None and slot.shape == saved.shape
        if name in self._per_block or per_element:
            if isinstance(existing, torch.Tensor) and not existing.is_sparse:
                return existing
            # As in torch's own load_state_dict, a torch optimizer's state follows its parameter's type.
            dtype = parameter.dtype if self._kind in KINDS else dtype
            return torch.zeros_like(parameter if per_element else parameter[:, :1], dtype=dtype)
        is_whole = parameter.shape == saved.shape and not is_distributed(parameter)
        if slot.shape and not is_whole:
            message = (
                f"the saved state {name!r} cannot be cut to fit this parameter; pass reset_optimizer=True"
            )
            raise MismatchError(message, table=self._live.entry.key)
        if isinstance(existing, torch.Tensor) and (existing.shape, existing.dtype) == (slot.shape, dtype):
            return existing
        return torch.zeros(
            slot.shape, dtype=dtype, device=parameter.device if slot.shape else self._scalar_device
        )

    @property
    def _scalar_device(self) -> torch.device:
        on_device = self._group.get("capturable") or self._group.get("fused")
        return self._parameter.device if on_device else torch.device("cpu")

    def reset(self) -> None:
        if self._kind in ("adagrad", "rowwise_adagrad") and self._state:  # these make their state up front
            self._state["sum"].fill_(self._group.get("initial_accumulator_value", 0))
            self._state["step"].zero_()
        else:
            self._states.pop(self._parameter, None)
            for values in self._allocated.values():
                values.zero_()

    def install_state(self, saved: OptimizerRecord | None, step: int | None) -> None:
        values = dict(saved.values) if saved and not saved.fused else {}
        for name in values.pop(_SPARSE_SLOTS, ()):
            if (
                name in self._allocated
                and type(self._allocated[name]) is torch.Tensor
                and not self._live.stacked
            ):
                self._allocated[name] = self._allocated[name].to_sparse(1)
        if not (self._allocated or values or (step is not None and self._kind not in KINDS)):
            return
        state = self._states.setdefault(self._parameter, {})
        counter = state.get("step")
        state.clear()  # in place, as wrapping optimizers may hold this same dict
        state |= self._allocated
        if self._kind != "sgd" and (step is not None or self._kind in KINDS):
            if not isinstance(counter, torch.Tensor):
                counter = torch.zeros((), dtype=torch.float32, device=self._scalar_device)
            state["step"] = counter if step is None else counter.fill_(step)
        state |= values

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        values = {
            name: value for name, value in values.items() if name not in ("weight_decay_mode", "kernel_lr")
        }
        if "betas" in self._group and ("beta1" in values or "beta2" in values):
            first, second = self._group["betas"]
            values["betas"] = (values.pop("beta1", first), values.pop("beta2", second))
        for name, value in values.items():
            if isinstance(self._group.get(name), torch.Tensor):
                self._group[name].copy_(torch.as_tensor(value))
            else:
                self._group[name] = value


def _checked_copy(values: dict[str, Any], where: str) -> dict[str, Any]:
    """A background save outlives this moment."""
    return tagged.decode_each(tagged.encode_each(values, where), where)


def _is_count(value: Any) -> bool:
    single = value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float)
    return single and float(value).is_integer() and float(value) >= 0


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value
