"""FBGEMM's training kernels: their shards, their UVM caches, and their optimizers in canonical form."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import comm_ops

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.entries import Entry
from embzarr.format.optimizer import (
    KINDS,
    OptimizerRecord,
    Slot,
    fixed_in_fused_kernels,
    same_value,
    shortest,
)
from embzarr.stack import is_torchrec
from embzarr.torch.adapters.optimizers import in_backward_optimizers
from embzarr.torch.live.devices import synchronize
from embzarr.torch.live.entry import SHARD_VALUES, LiveEntry, OptimizerAdapter, OptimizerTraits, Shards
from embzarr.torch.live.shards import LocalShard

IMPORT_THE_DUMP = "`embzarr import` reads a hash table from DynamicEmb's dump or from DCP's checkpoint"
_FUSED_KERNELS = ("BatchedFusedEmbeddingBag", "BatchedFusedEmbedding")
_DENSE_KERNELS = ("BatchedDenseEmbeddingBag", "BatchedDenseEmbedding")
_DEFAULT_LR = 0.01
_KIND_NAMES = {"exact_sgd": "sgd", "exact_adagrad": "adagrad", "exact_row_wise_adagrad": "rowwise_adagrad"}
_DECAY_MODES = {"NONE": "none", "L2": "l2", "DECOUPLE": "decoupled", "DECOUPLE_GLOBAL": "decoupled_global"}
_SWITCHABLE_MODES = {"l2": "L2", "decoupled": "DECOUPLE"}
_ARGUMENTS = ("eps", "beta1", "beta2", "weight_decay")
_BOTH_COUNTERS = {"counter_weight_decay_mode": "weight_decay_mode", "counter_halflife": "counter_halflife"}
_COUNTER_ONLY = (
    "adjustment_iter",
    "adjustment_ub",
    "learning_rate_mode",
    "grad_sum_decay",
    "tail_id_threshold",
    "is_tail_id_thresh_ratio",
)
_MODE_ARGUMENTS = {
    "counter": _BOTH_COUNTERS | {name: name for name in _COUNTER_ONLY},
    "cowclip": _BOTH_COUNTERS | {name: name for name in ("weight_norm_coefficient", "lower_bound")},
}
"""By decay mode, each further hyperparameter's name in the kernel's `optimizer_args`."""
_MODE_ATTRIBUTES = {
    "counter": {"max_counter_update_freq": "_max_counter_update_freq"},
    "decoupled_global": {"gwd_start_iter": "gwd_start_iter", "gwd_lower_bound": "gwd_lower_bound"},
}
"""Likewise, for those that are attributes of the kernel."""


class Kernel:
    """One table-batched module. It may serve hundreds of tables, so what they share is read and set once."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self.tbe = kernel, kernel.emb_module
        self.is_fused = is_torchrec(kernel, *_FUSED_KERNELS)
        self.described: dict[int, dict[str, Any]] = {}
        """Its hyperparameters, by the parameter group that gave the lr."""
        self.max_counters: list[float] = []
        """Those that its tables have been loaded with so far."""
        self.own_max_counters: list[float] = []
        """Likewise, of this very replica."""
        self.has_looked_ahead = False
        """A pipeline has looked up a batch that it has not yet trained on."""
        self._values_set: object = None
        self._step_set: int | None = None

    def weights(self) -> Iterator[tuple[str, tuple[int, ...], torch.Tensor]]:
        """Each shard's table, offsets and values. The offsets in an optimizer's `state_dict` can be wrong."""
        tables = self._kernel.config.embedding_tables
        for table, weight in zip(tables, self._kernel.split_embedding_weights(), strict=True):
            yield (
                table.name,
                tuple(table.local_metadata.shard_offsets) if table.local_metadata else (0, 0),
                weight,
            )

    @property
    def device(self) -> torch.device:
        return torch.device(getattr(self.tbe, "current_device", "cpu"))

    def refuse_if_prefetched(self) -> None:
        if self.tbe.lxu_cache_locations_list:
            raise UsageError(
                "a prefetched batch is in flight, and its forward pass would read rows from before the load; "
                "load before the train pipeline's first step, or once its batches have run out"
            )

    def purge_cache(self) -> None:
        self._kernel.purge()

    @property
    def param_group(self) -> dict[str, Any]:
        group: dict[str, Any] = self._kernel.fused_optimizer.param_groups[0]
        return group

    @cached_property
    def kind(self) -> str:
        name: str = self.tbe.optimizer.value
        return _KIND_NAMES.get(name, name.replace("row_wise", "rowwise"))

    @property
    def decay_mode(self) -> str:
        """What it really does with its weight_decay argument."""
        if self.kind in ("sgd", "adagrad"):
            return "none"
        if self.kind in KINDS and KINDS[self.kind].uses_step:
            return "decoupled"
        name: str = self.tbe.weight_decay_mode.name
        return _DECAY_MODES.get(name, name.lower())

    @cached_property
    def decay_modes(self) -> tuple[str, ...]:
        switchable = self.kind == "rowwise_adagrad" and self.decay_mode in ("none", *_SWITCHABLE_MODES)
        return tuple(_SWITCHABLE_MODES) if switchable else (self.decay_mode,)

    @cached_property
    def states(self) -> list[dict[str, torch.Tensor]]:
        """Live state for each of its shards, under FBGEMM's names, which say what it means."""
        states = self.tbe.get_optimizer_state() or [{}] * len(self.tbe.embedding_specs)
        return [{name: value for name, value in state.items() if name != "iter"} for state in states]

    @cached_property
    def step(self) -> int | None:
        if self.kind in ("sgd", "adagrad"):
            return None
        # It counts lookups. The update reads iter_cpu, which is copied from iter only while it is 0.
        lookups = int(self.tbe.iter_cpu) or int(self.tbe.iter)
        return lookups - 1 if lookups and self.has_looked_ahead else lookups

    def set_step(self, step: int) -> None:
        if step != self._step_set and self.kind not in ("sgd", "adagrad"):
            self.tbe.iter.fill_(step)
            self.tbe.iter_cpu.fill_(step)
            self._step_set = step

    @property
    def max_counter(self) -> torch.Tensor | None:
        return self.tbe.max_counter if self.tbe._used_rowwise_adagrad_with_counter else None

    def hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        arguments, mode = self.tbe.optimizer_args, self.decay_mode
        names = KINDS[self.kind].hyperparameters if self.kind in KINDS else _ARGUMENTS
        values: dict[str, Any] = self._learning_rates(group)
        values |= {name: float(getattr(arguments, name)) for name in _ARGUMENTS if name in names}
        decays = mode != "none" and arguments.weight_decay != 0
        values["weight_decay"] = values["weight_decay"] if decays else 0.0
        # A counter scales the lr even where nothing decays.
        values["weight_decay_mode"] = mode if decays or mode in _MODE_ARGUMENTS else "none"
        values |= {name: getattr(arguments, own) for name, own in _MODE_ARGUMENTS.get(mode, {}).items()}
        values |= {name: getattr(self.tbe, own) for name, own in _MODE_ATTRIBUTES.get(mode, {}).items()}
        values |= fixed_in_fused_kernels(self.kind)
        values["gradient_division"] = bool(comm_ops.GRADIENT_DIVISION)
        if arguments.gradient_clipping:
            values["max_gradient"] = float(arguments.max_gradient)
        if arguments.max_norm:
            values["max_norm"] = float(arguments.max_norm)
        return values

    def _learning_rates(self, group: dict[str, Any]) -> dict[str, Any]:
        """lr lives in the kernel and in parameter groups, which overwrite it at step() and zero_grad()."""
        kernel_lr = float(self.tbe.get_learning_rate())
        built_with = (self._kernel.config.fused_params or {}).get("learning_rate", _DEFAULT_LR)
        # What the groups hold as long as nothing but construction or a load has set them.
        untouched_lr = float(getattr(self.tbe, "_embzarr_loaded_lr", built_with))
        values = {name: value for name, value in group.items() if name != "params"}
        if len(values) == 1 and same_value(float(group["lr"]), untouched_lr):
            return {"lr": shortest(kernel_lr)}
        values["lr"] = shortest(float(group["lr"]))
        if not same_value(values["lr"], kernel_lr):
            values["kernel_lr"] = shortest(kernel_lr)
        return values

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        if values is self._values_set:
            return
        self._values_set, tbe, mode = values, self.tbe, self.decay_mode
        if "lr" in values:
            kernel_lr = values.get("kernel_lr", values["lr"])
            tbe.set_learning_rate(kernel_lr)
            tbe._embzarr_loaded_lr = kernel_lr if kernel_lr == values["lr"] else float("nan")
        tbe.update_hyper_parameters({name: float(values[name]) for name in _ARGUMENTS if name in values})
        arguments = {
            own: values[name] for name, own in _MODE_ARGUMENTS.get(mode, {}).items() if name in values
        }
        if values.get("weight_decay_mode") in _SWITCHABLE_MODES and len(self.decay_modes) > 1:
            tbe.weight_decay_mode = WeightDecayMode[_SWITCHABLE_MODES[values["weight_decay_mode"]]]
            arguments = dict.fromkeys(
                ("weight_decay_mode", "regularization_mode"), tbe.weight_decay_mode.value
            )
        tbe.optimizer_args = tbe.optimizer_args._replace(**arguments)
        for name, own in _MODE_ATTRIBUTES.get(mode, {}).items():
            if name in values:
                setattr(tbe, own, values[name])


_IN_KERNEL = {
    *_ARGUMENTS,
    "weight_decay_mode",
    "kernel_lr",
    *(name for modes in (_MODE_ARGUMENTS, _MODE_ATTRIBUTES) for names in modes.values() for name in names),
}


def kernels_of(collection: Any, path: str) -> list[Kernel]:
    kernels = []
    for lookup in collection._lookups:
        while isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for kernel in lookup._emb_modules:
            name = type(kernel).__name__
            if name not in _FUSED_KERNELS + _DENSE_KERNELS:
                tables = sorted({table.name for table in kernel.config.embedding_tables})
                raise UnsupportedError(
                    f"the tables {tables} use the {name} kernel; {IMPORT_THE_DUMP}", table=path
                )
            kernels.append(Kernel(kernel))
    return kernels


@contextmanager
def flushing_caches(kernels: Sequence[Kernel]) -> Iterator[None]:
    """Wraps a collection's `state_dict()`, which writes the rows in its UVM caches back to the weights."""
    devices = {kernel.device for kernel in kernels}
    synchronize(*devices)  # a prefetch, on its own stream, writes a row before its tag
    yield
    synchronize(*devices)


class FusedAdapter(OptimizerAdapter):
    def __init__(
        self,
        live: LiveEntry,
        places: list[tuple[Kernel, int]],
        stepped_groups: Collection[int],
        is_replicated: bool,
    ) -> None:
        """`places` has each shard's kernel and number there; `stepped_groups`, ids of the user's groups."""
        self._live, self._places, self._stepped_groups = live, places, stepped_groups
        self._is_replicated = is_replicated
        self._kernels = list(dict.fromkeys(kernel for kernel, _ in places))
        self.groups, self.traits = list(self._kernels), OptimizerTraits(self._kernels[0].decay_modes)
        own = in_backward_optimizers(live.parameter)
        self.param_groups = [k.param_group for k in self._kernels] + [g for o in own for g in o.param_groups]

    def capture(self) -> tuple[OptimizerRecord, Shards]:
        return self._captured

    @cached_property
    def _captured(self) -> tuple[OptimizerRecord, Shards]:
        live, first = self._live, self._kernels[0]
        slots: dict[str, Slot] = {}
        shards: Shards = {}
        for (kernel, place), weight in zip(self._places, live.shards, strict=True):
            for name, values in kernel.states[place].items():
                per_row = values.dim() == 1
                dtype = dtypes.state_dtype(dtypes.logical_name(values.dtype, live.entry.key))
                bounds = live.column_bounds if per_row else None
                slots[name] = Slot.of(first.kind, live.entry.shape, dtype, column_bounds=bounds)
                shard = live.block_shard(weight, values) if per_row else LocalShard(weight.box, values)
                shards.setdefault(name, []).append(shard)
        group = next((g for g in self.param_groups if id(g) in self._stepped_groups), self.param_groups[0])
        if id(group) not in first.described:
            first.described[id(group)] = first.hyperparameters(group)
        record = OptimizerRecord(
            first.kind, first.described[id(group)], first.step, slots, self._values(), True
        )
        return record, shards

    def _values(self) -> dict[str, Any]:
        counters = {
            tuple(shard.box): float(kernel.max_counter)
            for (kernel, _), shard in zip(self._places, self._live.shards, strict=True)
            if kernel.max_counter is not None
        }
        if not counters:
            return {}
        by_shard = {box: {"max_counter": value} for box, value in counters.items()}
        return {"max_counter": max(counters.values()), SHARD_VALUES: by_shard}

    def unsynced_slots(self, record: OptimizerRecord) -> list[str]:
        return [name for name in record.slots if name != "sum"]  # `DMPCollection.sync` averages that alone

    def shard_state(self) -> dict[str, Any]:
        """The record has the largest counter of each shard, but the replicas of a shard have one each."""
        counters = [float(k.max_counter) for k, _ in self._places if k.max_counter is not None]
        return {"max_counter": counters} if counters and self._is_replicated else {}

    def set_shard_state(self, values: Mapping[str, Any]) -> None:
        for (kernel, _), value in zip(self._places, values["max_counter"], strict=True):
            if kernel.max_counter is not None:
                kernel.own_max_counters.append(value)
                kernel.max_counter.fill_(max(kernel.own_max_counters))

    def allocate_state(self, saved: Entry) -> Shards:
        return self.capture()[1]

    def reset(self) -> None:
        for shards in self.capture()[1].values():
            for shard in shards:
                shard.tensor.zero_()

    def install_state(self, saved: OptimizerRecord | None, step: int | None) -> None:
        for (kernel, _), shard in zip(self._places, self._live.shards, strict=True):
            if step is not None:
                kernel.set_step(step)
            if saved and kernel.max_counter is not None and "max_counter" in saved.values:
                own = saved.values.get(SHARD_VALUES, {}).get(tuple(shard.box), saved.values)
                kernel.max_counters.append(own["max_counter"])
                kernel.max_counter.fill_(max(kernel.max_counters))

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        for group in self.param_groups:
            group.update({name: value for name, value in values.items() if name not in _IN_KERNEL})
        for kernel in self._kernels:
            kernel.set_hyperparameters(values)
