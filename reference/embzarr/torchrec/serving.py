"""Quantized inference models, which a load fills by quantizing blocks of rows as they are read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from embzarr.array.source import ArraySource, Dequantized, read_rows
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes, quantized
from embzarr.format.entries import TableEntry
from embzarr.format.geometry import Box
from embzarr.messages import Note
from embzarr.parallel import Task
from embzarr.stack import is_torchrec
from embzarr.torch.live import LiveEntry, ReadPlan, Shards
from embzarr.torch.shards import shard_at
from embzarr.torch.staging import Staging

_SHARDED = ("ShardedQuantEmbeddingBagCollection", "ShardedQuantEmbeddingCollection")
_UNSHARDED = ("EmbeddingBagCollection", "EmbeddingCollection")
_BITS = {"INT8": 8, "INT4": 4, "INT2": 2}
_FLOATS = {"FP16": torch.float16, "FP32": torch.float32}
_SLAB_ELEMENTS = 2**19


def collection_classes(module: Any) -> list[type]:
    """The quantized collections among the module's class and its bases."""
    return [
        cls
        for cls in type(module).__mro__
        if cls.__name__ in _SHARDED
        or (cls.__name__ in _UNSHARDED and cls.__module__ == "torchrec.quant.embedding_modules")
    ]


def tables_of(collection: Any) -> list[tuple[Any, list[tuple[Any, ...]]]]:
    """Each table's config, and (offsets, values, scale, bias) for each shard. One process holds them all."""
    if is_torchrec(collection, *_SHARDED):
        kernels = [(tbe, config.embedding_tables) for tbe, config in collection.tbes_configs().items()]
    else:
        kernels = list(zip(collection._emb_modules, collection._key_to_tables.values(), strict=True))
    tables: dict[str, tuple[Any, list[tuple[Any, ...]]]] = {}
    for tbe, configs in kernels:
        for config, parts in zip(configs, tbe.split_embedding_weights_with_scale_bias(2), strict=True):
            shard = getattr(config, "local_metadata", None)
            offsets = tuple(shard.shard_offsets) if shard else (0, 0)
            tables.setdefault(config.name, (config, []))[1].append((offsets, *parts))
    return list(tables.values())


def purge_caches(collection: Any) -> None:
    for tbe in collection.tbes_configs() if is_torchrec(collection, *_SHARDED) else collection._emb_modules:
        tbe.reset_cache_states()


def live_table(entry: TableEntry, data_type: str, shards: list[tuple[Any, ...]]) -> LiveEntry:
    key = entry.key
    if dtype := _FLOATS.get(data_type):
        weights = [shard_at(offsets, values.view(dtype), key) for offsets, values, *_ in shards]
        return LiveEntry(
            replace(entry, dtype=dtypes.logical_name(dtype, key)), {"weight": weights}, is_serving=True
        )
    if data_type not in _BITS:
        raise UnsupportedError(f"tables that are served in {data_type} are not supported", table=key)
    bits = _BITS[data_type]
    arrays: Shards = {name: [] for name in quantized.PARTS}
    for (top, left), codes, scale, bias in shards:
        arrays["codes"].append(shard_at((top, left * bits // 8), codes, key))
        # Each column shard has the whole row's scale and bias.
        arrays["scale"].append(shard_at((top,), scale.view(torch.float16)[:, 0], key))
        arrays["bias"].append(shard_at((top,), bias.view(torch.float16)[:, 0], key))
    return _QuantizedTable(replace(entry, bits=bits), arrays, is_serving=True)


class _QuantizedTable(LiveEntry):
    def plan_reads(self, stored: StoredEntry, with_state: bool, plan: ReadPlan) -> None:
        request = _QuantizingRequest(stored.values(), self)
        plan.requests.append(request)
        plan.warnings.append(request.warnings)


@dataclass
class _QuantizingRequest:
    source: ArraySource
    table: LiveEntry
    lost_rows: list[int] = field(default_factory=list)

    def tasks(self, staging: Staging) -> Iterator[Task]:
        for slab in self.source.slabs(self.source.whole, _SLAB_ELEMENTS * self.source.itemsize):
            yield partial(self._read_rows, staging, *slab.rows)

    def _read_rows(self, staging: Staging, start: int, stop: int) -> None:
        bits = self.table.entry.bits
        assert bits
        if isinstance(self.source, Dequantized) and self.source.bits == bits:
            blocks = [read_rows(part, start, stop) for part in self.source.parts]
        else:
            blocks = list(quantized.quantize(read_rows(self.source, start, stop), bits))
        self.lost_rows.append(int(quantized.lost_rows(*blocks[1:]).sum()))
        for block, shards in zip(blocks, self.table.arrays.values(), strict=True):
            box = Box.whole(block.shape).with_rows(start, stop)
            for shard in shards:
                if (shared := shard.box.overlap(box)).volume:
                    with staging.writing(shard, block.dtype.name, shared) as out:
                        out[...] = block[shared.within(box)]

    def warnings(self) -> list[Note]:
        text = (
            f"{sum(self.lost_rows):,} rows are not finite or overflow the float16 scale, and will serve NaN"
        )
        return [Note(self.table.entry.key, text)] if any(self.lost_rows) else []
