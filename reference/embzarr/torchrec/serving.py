"""Quantized inference models, which a load fills by quantizing blocks of rows as they are read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from embzarr.array.source import ArraySource, Dequantized, Rows, read_chosen
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TableEntry
from embzarr.format.geometry import Box
from embzarr.messages import Note
from embzarr.parallel import Task
from embzarr.stack import is_torchrec
from embzarr.torch.live import LiveEntry, ReadPlan, Shards
from embzarr.torch.shards import LocalShard, shard_at
from embzarr.torch.staging import RowMoves, Staging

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
    moves: RowMoves | None = None

    @property
    def shards(self) -> list[LocalShard]:
        return [shard for shards in self.table.arrays.values() for shard in shards]

    def only(self, moves: RowMoves) -> "_QuantizingRequest":
        return replace(self, moves=moves)  # both count their lost rows in one list

    def tasks(self, staging: Staging) -> Iterator[Task]:
        if self.moves:
            batches = self.moves.batches(max(1, _SLAB_ELEMENTS // max(1, self.source.width)))
            yield from (partial(self._move_rows, staging, each) for each in batches)
            return
        for slab in self.source.slabs(self.source.whole, _SLAB_ELEMENTS * self.source.itemsize):
            yield partial(self._read_rows, staging, *slab.rows)

    def _quantized(self, rows: Rows) -> Iterator[tuple[NDArray, LocalShard]]:
        """The codes, the scale and the bias of saved rows, each with every shard of that array."""
        source, bits = self.source, self.table.entry.bits
        assert bits
        if isinstance(source, Dequantized) and source.bits == bits:
            blocks = [read_chosen(part, rows) for part in source.parts]
        else:
            blocks = list(
                quantized.quantize(dtypes.to_readable(read_chosen(source, rows), source.dtype), bits)
            )
        self.lost_rows.append(int(quantized.lost_rows(*blocks[1:]).sum()))
        for block, shards in zip(blocks, self.table.arrays.values(), strict=True):
            yield from ((block, shard) for shard in shards)

    def _read_rows(self, staging: Staging, start: int, stop: int) -> None:
        for block, shard in self._quantized(range(start, stop)):
            box = Box.whole(block.shape).with_rows(start, stop)
            if (shared := shard.box.overlap(box)).volume:
                with staging.writing(shard, block.dtype.name, shared) as out:
                    out[...] = block[shared.within(box)]

    def _move_rows(self, staging: Staging, moves: RowMoves) -> None:
        for block, shard in self._quantized(moves.saved):
            places, rows = RowMoves(np.arange(len(block)), moves.live).into(shard.box)
            columns = shard.box.within(Box.whole(block.shape))[1:]
            staging.put(shard, block.dtype.name, rows, block[places][(slice(None), *columns)])

    def warnings(self) -> list[Note]:
        text = (
            f"{sum(self.lost_rows):,} rows are not finite or overflow the float16 scale, and will serve NaN"
        )
        return [Note(self.table.entry.key, text)] if any(self.lost_rows) else []
