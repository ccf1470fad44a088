"""TorchRec's modules and optimizers, for the engine's walks. Those whose state is hidden are refused."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from torch import nn
from torchrec.modules.embedding_configs import data_type_to_dtype

from embzarr import stack
from embzarr.errors import UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.entries import TableEntry
from embzarr.stack import is_torchrec
from embzarr.torch.adapters.modules import TABLE_HOLDERS, ModuleWalk, refuse_by_class, table_entry
from embzarr.torch.adapters.optimizers import OptimizerWalk
from embzarr.torch.adapters.torchrec import fused, pipelines, serving
from embzarr.torch.adapters.torchrec.fused import IMPORT_THE_DUMP
from embzarr.torch.adapters.torchrec.managed_collision import ManagedCollisionTable
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.shards import shard_at

_SHARDED = ("ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection")
_MANAGED_COLLISION = (
    "BaseManagedCollisionEmbeddingCollection",
    "BaseShardedManagedCollisionEmbeddingCollection",
)
_CONTAINERS = ("ShardedFeatureProcessedEmbeddingBagCollection",)
"""Sharded modules that only hold other modules."""
_REFUSED_CLASSES = {
    "GenericITEPModule": "ITEP tables have rows that are physical slots, which the format has no place for",
    "ShardedITEPEmbeddingBagCollection": "ITEP tables have no place in the format",
    "ShardedITEPEmbeddingCollection": "ITEP tables have no place in the format",
    "ManagedCollisionModule": "an id map must be in a ManagedCollisionEmbedding(Bag)Collection",
    "FusedEmbeddingBagCollection": "an unsharded fused collection hides its tables; shard it first",
    "FusedEmbeddingCollection": "an unsharded fused collection hides its tables; shard it first",
}
_PLAIN_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")
_KERNEL_NAMES = {"key_value": "SSD (key-value)", "customized_kernel": "plug-in"}
_STASHES = {
    "optimizer_state": "_optimizer_state_restore_callbacks",
    "embedding_weights": "_embedding_weight_restore_callbacks",
    "emo_cache": "_emo_cache_restore_callbacks",
}
"""By what `MemoryStashingManager` can stash, its attribute that is not empty while it has done so."""


class TorchRecOptimizerWalk(OptimizerWalk):
    def parts(self, optimizer: Any) -> list[Any] | None:
        is_combined = is_torchrec(optimizer, "CombinedOptimizer")
        return [inner for _, inner in optimizer.optimizers] if is_combined else super().parts(optimizer)

    def is_fused(self, optimizer: Any) -> bool:
        return is_torchrec(optimizer, "FusedOptimizer")

    def known_kind(self, optimizer: Any) -> str | None:
        return (
            "rowwise_adagrad" if is_torchrec(optimizer, "RowWiseAdagrad") else super().known_kind(optimizer)
        )

    def named_parameters(self, optimizer: Any) -> Iterator[tuple[str, Any]]:
        return iter(optimizer.params.items() if is_torchrec(optimizer, "KeyedOptimizer") else ())


class TorchRecWalk(ModuleWalk):
    optimizer_walk = TorchRecOptimizerWalk
    refused_as_state: ClassVar[dict[str, str]] = ModuleWalk.refused_as_state | {
        "BaseShardedManagedCollisionEmbeddingCollection": "only the model's own id maps can follow a new plan"
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._configs: dict[int, dict[str, Any]] = {}
        self._looked_ahead: set[int] = set()
        _refuse_stashed_memory()
        self.model.before_load.append(partial(pipelines.check_loaders, self._job, loading=True))
        if not self._loading:
            pipelines.check_loaders(self._job, loading=False)

    @staticmethod
    def sharding_group(module: Any) -> Any:
        """It spans all the module's replicas."""
        env = getattr(module, "_env", None) if is_torchrec(module, *_SHARDED) else None
        return getattr(env, "global_pg", None) or getattr(env, "process_group", None)

    @classmethod
    def unwrap(cls, module: Any) -> nn.Module:
        if is_torchrec(module, "DistributedModelParallel"):
            return cls.unwrap(module._dmp_wrapped_module)
        return super().unwrap(module)

    def visit(self, prefix: str, module: nn.Module) -> None:
        refuse_by_class(prefix, module, _REFUSED_CLASSES)
        if pipelines.has_looked_ahead(module):
            self._looked_ahead.update(map(id, module.modules()))
            self.model.before_load.append(pipelines.refuse_to_load)
        if is_torchrec(module, *_SHARDED):
            self._add_sharded(prefix, module)
        elif is_torchrec(module, *_MANAGED_COLLISION) or (
            type(module).__name__ in serving.MANAGED_COLLISION and serving.collection_classes(module)
        ):
            self._add_managed_collision(prefix, module)
        elif is_torchrec(module, "ShardedTensorPool"):
            for key, value in module.state_dict(prefix=prefix).items():
                self.add_tensor(key, value, (module, key.removeprefix(prefix)), trainable=False)
        elif type(module) in serving.collection_classes(module):
            self._add_quantized(prefix, module)
        elif serving.collection_classes(module) or (
            is_torchrec(module, "ShardedModule") and not is_torchrec(module, *_CONTAINERS)
        ):
            reason = "embzarr does not know where this module keeps its state"
            refuse_by_class(prefix, module, {type(module).__name__: reason})
        else:
            super().visit(prefix, module)

    def table_fields(self, collection: Any, key: str, name: str) -> dict[str, Any]:
        if id(collection) not in self._configs:
            configs = []
            if is_torchrec(collection, "EmbeddingBagCollection"):
                configs = collection.embedding_bag_configs()
            elif is_torchrec(collection, "EmbeddingCollection"):
                configs = collection.embedding_configs()
            self._configs[id(collection)] = {config.name: config for config in configs}
        config = self._configs[id(collection)].get(name)
        return _table_fields(key, config) if config else {}

    @staticmethod
    def is_special(module: nn.Module) -> bool:
        return is_torchrec(module, "ShardedModule", *_MANAGED_COLLISION) or bool(
            serving.collection_classes(module)
        )

    def _add_sharded(self, prefix: str, collection: Any) -> None:
        holder = next(name for name in TABLE_HOLDERS if name in collection._modules)
        configs, plan = collection._table_name_to_config, collection.module_sharding_plan
        keys = {name: f"{prefix}{holder}.{name}.weight" for name in configs}
        fields = {
            name: _table_fields(keys[name], configs[name], plan[name].compute_kernel) for name in configs
        }
        kernels = fused.kernels_of(collection, prefix.rstrip("."))
        for kernel in kernels:
            kernel.has_looked_ahead = id(collection) in self._looked_ahead
        with fused.flushing_caches(kernels):
            state = collection.state_dict(prefix=prefix, keep_vars=True)
        held, is_2d = defaultdict(list), is_torchrec(collection._env, "ShardingEnv2D")
        for kernel in kernels:
            for place, (name, offsets, weight) in enumerate(kernel.weights()):
                held[name].append((kernel, place, shard_at(offsets, weight, keys[name])))

        for name, config in configs.items():
            key, shape = keys[name], (config.num_embeddings, config.embedding_dim)
            shards = [shard for *_, shard in held[name]]
            dtype = dtypes.logical_name(
                shards[0].tensor.dtype if shards else data_type_to_dtype(config.data_type), key
            )
            if dtype not in dtypes.FLOATS:
                message = f"tables that train in {config.data_type.name} are not supported"
                raise UnsupportedError(message, table=key)
            spec = plan[name].sharding_spec
            cuts = {shard.shard_offsets[1] for shard in spec.shards} if spec else {0}
            live = LiveEntry(
                table_entry(key, shape, dtype, plan[name].sharding_type, **fields[name]),
                {"weight": shards},
                parameter=getattr(collection, holder)[name].weight,
                owner=(collection, key.removeprefix(prefix)),
                column_bounds=(*sorted(cuts), shape[1]),
                stacked=True,
                # Each replica's cached rows overwrite the averages that `sync` put in the weights.
                unsynced=("weight",) if plan[name].compute_kernel == "fused_uvm_caching" else (),
            )
            if shards and held[name][0][0].is_fused:
                places = [(kernel, place) for kernel, place, _ in held[name]]
                live.optimizer = fused.FusedAdapter(live, places, self.optimizers.group_ids, is_2d)
            self.add((id(collection), name), live)

        for kernel in kernels:
            if kernel.is_fused:
                self.model.before_load.append(kernel.refuse_if_prefetched)
                self.model.after_load.append(kernel.purge_cache)
        table_keys = set(keys.values())
        for key, value in state.items():
            if key not in table_keys:
                self.add_tensor(
                    key, value, (collection, key.removeprefix(prefix)), isinstance(value, nn.Parameter)
                )

    def _add_managed_collision(self, prefix: str, module: Any) -> None:
        collection, entries = module._managed_collision_collection, self.model.entries
        before = set(entries)
        # A quantized collection that holds its own maps has its tables under the keys that they train with.
        if serving.collection_classes(module):
            self._add_quantized(f"{prefix}_embedding_module.", module)
        else:
            self.visit(f"{prefix}_embedding_module.", module._embedding_module)
        for key in [key for key in entries if key not in before]:
            if isinstance(table := entries[key].entry, TableEntry):
                id_map = collection._managed_collision_modules[table.name]
                entries[key] = ManagedCollisionTable(entries[key], id_map, collection)

    def _add_quantized(self, prefix: str, collection: Any) -> None:
        holder = "embedding_bags" if hasattr(collection, "embedding_bag_configs") else "embeddings"
        for config, parts in serving.tables_of(collection):
            key = f"{prefix}{holder}.{config.name}.weight"
            shape = (config.num_embeddings, config.embedding_dim)
            entry = table_entry(key, shape, "float32", "unknown", **_table_fields(key, config))
            live = serving.live_table(entry, config.data_type.name, parts)
            live.owner = collection, key.removeprefix(prefix)
            self.add((id(collection), config.name), live)
        self.model.after_load.append(partial(serving.purge_caches, collection))


def _table_fields(key: str, config: Any, kernel: str = "dense") -> dict[str, Any]:
    if getattr(config, "use_virtual_table", False) or "virtual" in kernel:
        raise UnsupportedError(
            f"a live virtual table cannot be saved or loaded; {IMPORT_THE_DUMP}", table=key
        )
    if getattr(config, "num_embeddings_post_pruning", None):
        raise UnsupportedError("pruned (ITEP) tables have no place in the format", table=key)
    if kernel not in _PLAIN_KERNELS:
        what = _KERNEL_NAMES.get(kernel, kernel)
        message = f"{what} tables keep their rows where embzarr cannot reach them; {IMPORT_THE_DUMP}"
        raise UnsupportedError(message, table=key)
    pooling = getattr(config, "pooling", None)
    return {
        "name": config.name,
        "features": tuple(config.feature_names),
        "pooling": pooling.value.lower() if pooling else None,
    }


def _refuse_stashed_memory() -> None:
    """A stashing pipeline frees device memory between steps, and swaps in buffers that it still fills."""
    if not (manager := stack.memory_stashing_manager()):
        return
    if getattr(manager, "_stash_executor", None):
        manager.thread_submit(lambda: None).result()  # its one thread may be in the middle of a stash
    for what, callbacks in _STASHES.items():
        if getattr(manager, callbacks, None):
            raise UsageError(
                "TorchRec has stashed a part of the state away from its device; "
                f"call MemoryStashingManager.restore_{what}() before a save or a load"
            )
