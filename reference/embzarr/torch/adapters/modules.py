"""Find every table, parameter and buffer of a model, under the keys that it would have with no wrappers."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from embzarr import stack
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.entries import STATE_PREFIX, Entry, StateEntry, TableEntry, sharding_of_type
from embzarr.format.geometry import Shape
from embzarr.format.names import short_name
from embzarr.torch.adapters.optimizers import OptimizerWalk
from embzarr.torch.live import metrics
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.hooks import HookedModule, is_hooked
from embzarr.torch.live.job import Job
from embzarr.torch.live.shards import is_distributed, local_shards, shape_of

TABLE_HOLDERS = ("embedding_bags", "embeddings")
"""TorchRec's collections keep their tables in a `ModuleDict` of one of these names."""
# The one child of torch.compile's and of activation checkpointing's wrapper.
_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
_BARE_KERNEL = "a bare FBGEMM kernel does not say which tables it holds"
_REFUSED_CLASSES = {
    "FullyShardedDataParallel": "FSDP1 flattens its parameters; use fully_shard",
    "SplitTableBatchedEmbeddingBagsCodegen": _BARE_KERNEL,
    "IntNBitTableBatchedEmbeddingBagsCodegen": _BARE_KERNEL,
}


class ModuleWalk:
    """Knows torch's own modules. A library's adapter overrides the methods that have no underscore."""

    optimizer_walk = OptimizerWalk
    refused_as_state: ClassVar[dict[str, str]] = _REFUSED_CLASSES

    def __init__(self, job: Job, optimizers: OptimizerWalk, world_size: int, loading: bool) -> None:
        self.model, self.optimizers = LiveModel(self.unwrap(job.model)), optimizers
        self.skipped_parameters: set[int] = set()
        self._job, self._loading = job, loading
        self._plain_sharding = "data_parallel" if world_size > 1 else "unsharded"
        self._first_keys: dict[Hashable, str] = {}
        self._tables: dict[str, dict[str, Any]] = {}
        """By key, the fields of the tables that are plain parameters."""

    @staticmethod
    def sharding_group(module: nn.Module) -> Any:
        """The process group of a module that shards itself, and all that is below it."""
        return None

    @classmethod
    def unwrap(cls, module: nn.Module) -> nn.Module:
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            return cls.unwrap(module.module)
        for name in _WRAPPED_CHILDREN:
            if (inner := module._modules.get(name)) is not None:
                return cls.unwrap(inner)
        return module

    def visit(self, prefix: str, module: nn.Module) -> None:
        refuse_by_class(prefix, module, _REFUSED_CLASSES)
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward pass the parameters may be temporary, gathered copies
        self._note_tables(prefix, module)
        metrics.share_groups(module)
        if metrics.is_metric(module):
            self.model.metrics[prefix.rstrip(".")] = module
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.add_tensor(prefix + name, parameter, (module, name), trainable=True)
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                self.add_tensor(prefix + name, buffer, (module, name), trainable=False)
        has_extra_state = type(module).get_extra_state is not nn.Module.get_extra_state
        if has_extra_state and not self._skips(f"{prefix}_extra_state"):
            self.model.extra_state[f"{prefix}_extra_state"] = module
        hooked_before = len(self.model.hooked)
        for name, child in module._modules.items():  # `named_children` would list a shared child only once
            if child is None:
                continue
            if self._skips(prefix + name):
                self.skipped_parameters |= {id(p) for each in child.modules() for p in each.parameters()}
            else:
                self.visit(f"{prefix}{name}.", self.unwrap(child))
        if is_hooked(module):
            del self.model.hooked[hooked_before:]  # its own state dict covers those within it
            self.model.hooked.append(HookedModule(prefix, module, self.is_special))

    def _skips(self, key: str) -> bool:
        if skips := self._job.skips(key):
            self.model.skipped.append(key)
        return skips

    def table_fields(self, collection: nn.Module, key: str, name: str) -> dict[str, Any]:
        """What an unsharded collection says of one of its tables."""
        return {}

    @staticmethod
    def is_special(module: nn.Module) -> bool:
        """Whether `visit` finds the module's state elsewhere than in its parameters and buffers."""
        return False

    def _note_tables(self, prefix: str, module: nn.Module) -> None:
        for holder in TABLE_HOLDERS:
            tables = module._modules.get(holder)
            if not isinstance(tables, nn.ModuleDict):
                continue
            for name, table in tables.items():
                if isinstance(self.unwrap(table), nn.Embedding | nn.EmbeddingBag):
                    key = f"{prefix}{holder}.{name}.weight"
                    self._tables[key] = {"name": name} | self.table_fields(module, key, name)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            pooling = module.mode if isinstance(module, nn.EmbeddingBag) else None
            self._tables.setdefault(f"{prefix}weight", {"name": prefix[:-1] or "weight", "pooling": pooling})

    def add_tensor(
        self, key: str, value: torch.Tensor, owner: tuple[nn.Module, str], trainable: bool
    ) -> None:
        if self._skips(key):
            self.skipped_parameters.add(id(value))
            return
        if self._loading and torch.nn.parameter.is_lazy(value):
            return  # its module's hook gives it the saved size
        self.model.tensors[key] = value
        shape, dtype = shape_of(value), dtypes.logical_name(value.dtype, key)
        if key in self._tables and len(shape) == 2:
            sharding = "dtensor" if is_distributed(value) else self._plain_sharding
            entry: Entry = table_entry(key, shape, dtype, sharding, **self._tables[key])
        else:
            entry = Entry(key=key, shape=shape, dtype=dtype)
        live = LiveEntry(
            entry,
            {entry.value_path: local_shards(value, key)},
            parameter=value if trainable else None,
            owner=owner,
            column_bounds=(0, shape[1]) if len(shape) == 2 else (),
            is_buffer=not trainable,
            unsynced=() if trainable else (entry.value_path,),
        )
        self.add(id(value), live)

    def add_loose(self, key: str, value: torch.Tensor) -> None:
        """A tensor of a state dict. Nothing says that the ranks keep it equal, so each keeps its own."""
        shape, dtype = shape_of(value), dtypes.logical_name(value.dtype, key)
        entry = Entry(key=key, shape=shape, dtype=dtype)
        # The rows of a managed-collision table are slots, which mean nothing without a live id map.
        is_table = len(shape) == 2 and short_name(key) != key and "_embedding_module." not in key
        if key.startswith(STATE_PREFIX):
            entry = StateEntry(key=key, shape=shape, dtype=dtype)
        elif is_table:
            sharding = "unknown" if is_distributed(value) else self._plain_sharding
            entry = table_entry(key, shape, dtype, sharding, name=short_name(key))
        self.model.tensors[key] = value
        self.model.entries[key] = LiveEntry(
            entry,
            {entry.value_path: local_shards(value, key)},
            column_bounds=(0, shape[1]) if len(shape) == 2 else (),
            unsynced=(entry.value_path,),
        )

    def add(self, identity: Hashable, live: LiveEntry) -> None:
        """Tied keys become one entry, which is a table if any of them names one."""
        entries, key = self.model.entries, live.entry.key
        first_key = self._first_keys.setdefault(identity, key)
        if first_key == key:
            entries[key] = live
            return
        kept, other = entries[first_key], live
        if isinstance(live.entry, TableEntry) and not isinstance(kept.entry, TableEntry):
            kept, other = live, entries.pop(first_key)
            entries[key], self._first_keys[identity] = live, key
        kept.entry = replace(kept.entry, aliases=(*kept.entry.aliases, other.entry.key, *other.entry.aliases))


def table_entry(key: str, shape: Shape, dtype: str, sharding: str, **fields: Any) -> TableEntry:
    return TableEntry(key=key, shape=shape, dtype=dtype, sharding=sharding_of_type(sharding), **fields)


def refuse_by_class(prefix: str, module: nn.Module, reasons: dict[str, str]) -> None:
    for name in stack.class_names(module):
        if name in reasons:
            message = f"{type(module).__name__} is not supported: {reasons[name]}"
            raise UnsupportedError(message, table=prefix.rstrip(".") or None)
