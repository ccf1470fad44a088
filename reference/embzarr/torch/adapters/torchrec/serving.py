"""Quantized inference models, which a load fills by quantizing blocks of rows as they are read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from embzarr.array.source import ArraySource, Dequantized, Lineage, Rows, read_chosen
from embzarr.errors import CheckpointError, UnsupportedError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.geometry import Box
from embzarr.parallel import Task
from embzarr.stack import is_torchrec
from embzarr.torch.live.entry import LiveEntry, ReadPlan, RowChange, Shards
from embzarr.torch.live.shards import LocalShard, shard_at
from embzarr.torch.live.staging import RowMoves, Staging

_SHARDED = ("ShardedQuantEmbeddingBagCollection", "ShardedQuantEmbeddingCollection")
_UNSHARDED = ("EmbeddingBagCollection", "EmbeddingCollection")
MANAGED_COLLISION = (
    "QuantManagedCollisionEmbeddingBagCollection",
    "QuantManagedCollisionEmbeddingCollection",
)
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
        return _FloatTable(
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


class _FloatTable(LiveEntry):
    def read_values(self, source: ArraySource, change: RowChange | None, plan: ReadPlan) -> None:
        super().read_values(_Servable(source, self.entry), change, plan)


class _Servable(ArraySource):
    """Refuses the rows that hold a NaN, or that the model's type would make infinite."""

    def __init__(self, source: ArraySource, entry: Entry) -> None:
        self.shape, self.dtype, self._source, self._entry = source.shape, source.dtype, source, entry

    def lineage(self) -> Lineage | None:
        return self._source.lineage()

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self._source.slabs(box, max_bytes)

    def read(self, box: Box) -> NDArray:
        return self._checked(self._source.read(box), range(*box.rows))

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._checked(self._source.take(rows, span), rows)

    def _checked(self, block: NDArray, rows: Rows) -> NDArray:
        values = dtypes.to_readable(block, self.dtype)
        with np.errstate(over="ignore"):
            is_lost = ~np.isfinite(values.astype(self._entry.dtype, copy=False)) & ~np.isinf(values)
        _refuse_lost(
            is_lost.any(1), rows, self._entry, f"holds a NaN, or a value too large for {self._entry.dtype}"
        )
        return block


def _refuse_lost(is_lost: NDArray, rows: Rows, entry: Entry, fault: str) -> None:
    if is_lost.any():
        row = int(rows[int(is_lost.argmax())])
        message = f"the saved row {row:,} {fault}, and would be served as NaN; load an earlier checkpoint"
        raise CheckpointError(message, table=entry.key, rows=(row, row + 1))


class _QuantizedTable(LiveEntry):
    def read_values(self, source: ArraySource, change: RowChange | None, plan: ReadPlan) -> None:
        plan.add(_QuantizingRequest(source, self), change)


@dataclass
class _QuantizingRequest:
    source: ArraySource
    table: LiveEntry
    moves: RowMoves | None = None

    @property
    def shards(self) -> list[LocalShard]:
        return [shard for shards in self.table.arrays.values() for shard in shards]

    def only(self, moves: RowMoves) -> "_QuantizingRequest":
        return replace(self, moves=moves)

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
        _refuse_lost(
            quantized.lost_rows(*blocks[1:]),
            rows,
            self.table.entry,
            "is not finite or overflows the float16 scale",
        )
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
