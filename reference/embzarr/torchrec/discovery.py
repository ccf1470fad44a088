"""Find every table, parameter and buffer of a model, or refuse the model by name."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchrec
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import data_type_to_dtype

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.sharding import shardless
from embzarr.torchrec import internals, modules, refusals
from embzarr.torchrec.fused_trainer import FusedTrainer
from embzarr.torchrec.live import LiveEntry, LiveModel
from embzarr.torchrec.optimizers import attach_trainers, flatten
from embzarr.torchrec.serving import serving_table
from embzarr.torchrec.tensors import is_distributed, piece_at, pieces_of, shape_of

_TABLE_HOLDERS = ("embedding_bags", "embeddings")


def discover(model: nn.Module, optimizer: Any, world_size: int, tables_only: bool = False) -> LiveModel:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    optimizers = list(flatten(optimizer))
    walk = _Walk({id(group) for each in optimizers for group in each.param_groups}, world_size, tables_only)
    walk.visit("", modules.unwrap(model))
    attach_trainers(walk.model, optimizers)
    return walk.model


class _Walk:
    def __init__(self, stepped_groups: set[int], world_size: int, tables_only: bool) -> None:
        self.model = LiveModel()
        self._stepped_groups, self._world_size = stepped_groups, world_size
        self._tables_only = tables_only
        self._first_keys: dict[Hashable, str] = {}
        self._table_keys: dict[str, Any] = {}

    def visit(self, prefix: str, module: nn.Module) -> None:
        refusals.check_module(prefix, module)
        if isinstance(module, internals.SHARDED_COLLECTIONS):
            self._add_sharded_collection(prefix, module)
            return
        if isinstance(module, internals.MANAGED_COLLISION):
            self._add_managed_collision(prefix, module)
            return
        if isinstance(module, internals.QUANTIZED):
            self._add_quantized_collection(prefix, module)
            return
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward pass the parameters may be temporary, gathered copies
        self._note_plain_tables(prefix, module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self._add_tensor(prefix + name, parameter, trainable=True)
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                self._add_tensor(prefix + name, buffer, trainable=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.model.extra_state[f"{prefix}_extra_state"] = module
        for child_prefix, child in modules.children(module, prefix):
            self.visit(child_prefix, child)
        if not (self._tables_only or isinstance(module, ShardedModule)):
            refusals.check_custom_state(prefix, module, self.model)

    def _note_plain_tables(self, prefix: str, module: nn.Module) -> None:
        configs = []
        if isinstance(module, torchrec.EmbeddingBagCollection):
            configs = module.embedding_bag_configs()
        elif isinstance(module, torchrec.EmbeddingCollection):
            configs = module.embedding_configs()
        by_name = {config.name: config for config in configs}
        for holder in _TABLE_HOLDERS:
            tables = module._modules.get(holder)
            for name, table in tables.items() if isinstance(tables, nn.ModuleDict) else ():
                if isinstance(modules.unwrap(table), nn.Embedding | nn.EmbeddingBag):
                    refusals.check_table(key := f"{prefix}{holder}.{name}.weight", by_name.get(name))
                    self._table_keys[key] = (name, by_name.get(name))

    def _add_tensor(self, key: str, value: torch.Tensor, trainable: bool) -> None:
        shape, dtype = shape_of(value), dtypes.logical_name(value.dtype, key)
        entry = Entry(key=key, shape=shape, dtype=dtype)
        if key in self._table_keys:
            plain = "data_parallel" if self._world_size > 1 else "unsharded"
            name, config = self._table_keys[key]
            entry = _table(key, name, config, shape, dtype, "dtensor" if is_distributed(value) else plain)
        bounds = (0, shape[1]) if len(shape) == 2 else ()
        self._add(id(value), LiveEntry(entry, pieces_of(value, key), value if trainable else None, bounds))

    def _add_sharded_collection(self, prefix: str, collection: Any) -> None:
        holder = next(name for name in _TABLE_HOLDERS if name in collection._modules)
        configs, plan = internals.table_configs(collection), collection.module_sharding_plan
        keys = {name: f"{prefix}{holder}.{name}.weight" for name in configs}
        for name, config in configs.items():
            refusals.check_table(keys[name], config, plan[name].compute_kernel)
        shards = defaultdict(list)
        for shard in internals.local_shards(collection, prefix.rstrip(".")):
            shards[shard.table].append(shard)
        for name, config in configs.items():
            key, shape = keys[name], (config.num_embeddings, config.embedding_dim)
            held = shards[name][0].weight.dtype if shards[name] else data_type_to_dtype(config.data_type)
            entry = _table(key, name, config, shape, dtypes.logical_name(held, key), plan[name].sharding_type)
            if entry.dtype not in dtypes.FLOATS:
                raise UnsupportedError(
                    f"tables that train in {config.data_type.name} are not supported", table=key
                )
            spec = plan[name].sharding_spec
            cuts = {shard.shard_offsets[1] for shard in spec.shards} if spec else {0}
            pieces = [piece_at(shard.offsets, shard.weight, key) for shard in shards[name]]
            parameter = getattr(collection, holder)[name].weight
            live = LiveEntry(entry, pieces, parameter, (*sorted(cuts), shape[1]), stacked=True)
            if shards[name] and shards[name][0].kernel:
                live.trainer = FusedTrainer(live, shards[name], self._stepped_groups)
            self._add((id(collection), name), live)
        kernels = dict.fromkeys(s.kernel for table in shards.values() for s in table if s.kernel)
        self.model.after_load += [kernel.purge_cache for kernel in kernels]
        table_keys = set(keys.values())
        for key, value in collection.state_dict(prefix=prefix, keep_vars=True).items():
            if key not in table_keys:
                self._add_tensor(key, value, isinstance(value, nn.Parameter))

    def _add_managed_collision(self, prefix: str, module: nn.Module) -> None:
        attribute, tables, collection, maps = internals.managed_collision_parts(module)
        before = set(self.model.entries)
        self.visit(f"{prefix}{attribute}.", tables)
        for live in [live for key, live in self.model.entries.items() if key not in before]:
            if isinstance(live.entry, TableEntry):
                live.id_map = internals.LiveIdMap(maps[live.entry.name], live.entry.key, collection)
                live.entry = replace(live.entry, id_map=live.id_map.record)

    def _add_quantized_collection(self, prefix: str, collection: Any) -> None:
        holder = "embedding_bags" if hasattr(collection, "embedding_bag_configs") else "embeddings"
        configs, shards = {}, defaultdict(list)
        for config, shard in internals.serving_shards(collection):
            configs[config.name] = config
            shards[config.name].append(shard)
        for name, config in configs.items():
            refusals.check_table(key := f"{prefix}{holder}.{name}.weight", config)
            serving, pieces = serving_table(key, config.data_type.name, shards[name])
            dtype = dtypes.logical_name(pieces[0].tensor.dtype, key) if pieces else "float32"
            entry = _table(key, name, config, (config.num_embeddings, config.embedding_dim), dtype, "unknown")
            self._add(
                (id(collection), name), LiveEntry(replace(entry, bits=serving.bits), pieces, serving=serving)
            )
        self.model.after_load.append(partial(internals.purge_serving_caches, collection))

    def _add(self, identity: Hashable, live: LiveEntry) -> None:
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


def _table(key: str, name: str, config: Any, shape: tuple[int, ...], dtype: str, sharding: str) -> TableEntry:
    pooling = getattr(config, "pooling", None)
    return TableEntry(
        key=key,
        name=name,
        shape=shape,
        dtype=dtype,
        sharding=shardless(sharding),
        features=tuple(config.feature_names) if config else (),
        pooling=pooling.value.lower() if pooling else None,
    )
