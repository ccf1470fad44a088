"""Recover a table's shards and sharding from the pieces that were stored."""

import itertools
from collections.abc import Collection

import numpy as np

from embzarr.errors import UnsupportedError
from embzarr.format.entries import Sharding
from embzarr.format.geometry import Box, Shape, ShardTable, ceil_div
from embzarr.format.optimizer import OptimizerRecord
from embzarr.importers.outline import first_copy
from embzarr.importers.readers.contents import Contents, Copies
from embzarr.importers.readers.tensors import ANY_RANK, Tensor

Shard = tuple[Box, int]


def column_bounds(weight: Tensor, blocks: int, contents: Contents) -> Shape:
    """The bounds of the `blocks` column blocks that the optimizer's state shows the table to have had."""
    width = weight.shape[1]
    cuts = sorted({0, width} | {piece.box.offsets[1] for piece in weight.filled})
    if len(cuts) == blocks + 1:
        return tuple(cuts)
    # torchsnapshot cuts a shard by columns only where the shards are equal chunks of the columns.
    bounds = (*range(0, width, ceil_div(width, max(blocks, 1))), width)
    if contents.cuts_shards and len(bounds) == blocks + 1 and set(bounds) <= set(cuts):
        lefts = {box.offsets[1] for box, _ in shards_of(weight, bounds, contents)}
        if lefts == set(bounds[:-1]):
            return bounds
    raise UnsupportedError(
        f"its optimizer state has {blocks} column blocks, which its weights, cut at the columns {cuts}, "
        "do not explain; --weights-only imports the weights"
    )


def shards_of(weight: Tensor, bounds: Collection[int], contents: Contents) -> list[Shard]:
    """In stored order. A rank's pieces that lie side by side are one shard, unless a bound parts them."""
    shards: list[Shard] = []
    for piece in weight.pieces:
        box = piece.box
        if contents.cuts_shards and shards and shards[-1][1] == piece.rank and box.volume:
            last = shards[-1][0]
            both = Box(last.offsets, (box.ends[0] - last.offsets[0], box.ends[1] - last.offsets[1]))
            below = box.offsets == (last.ends[0], last.offsets[1]) and box.sizes[1] == last.sizes[1]
            beside = box.offsets == (last.offsets[0], last.ends[1]) and box.sizes[0] == last.sizes[0]
            if below or (beside and box.offsets[1] not in bounds):
                shards[-1] = both, piece.rank
                continue
        shards.append((box, piece.rank))
    return shards


def sharding_of(copies: Copies, optimizer: OptimizerRecord | None, contents: Contents) -> Sharding:
    """Neither tool records the type, so this is the plainest one that the boxes allow."""
    weight, world_size = first_copy(copies), contents.world_size
    fused = optimizer.fused if optimizer else None
    slots = optimizer.slots.values() if optimizer else ()
    shards = shards_of(weight, {bound for slot in slots for bound in slot.column_bounds or ()}, contents)
    tops, lefts = ({box.offsets[axis] for box, _ in shards} for axis in (0, 1))
    if not weight.sharded and not fused:
        if world_size == 1:
            return Sharding.unsharded(weight.shape)
        replicated = len(copies) > 1 or ANY_RANK in copies or (fused is False and not contents.cuts_shards)
        holders = range(world_size) if replicated and len(copies) == 1 else copies
        kind = "data_parallel" if replicated else "unknown"
        shards = list(zip(itertools.repeat(Box.whole(weight.shape)), holders))
    elif len(lefts) > 1:
        kind = "grid_shard" if len(tops) > 1 else "column_wise"
    elif len(tops) > 1:
        kind = "row_wise" if len(shards) >= world_size else "table_row_wise"
    else:
        kind = "table_wise"
    shards.sort(key=lambda shard: shard[0].offsets[::-1])
    boxes = np.array([box for box, _ in shards], np.int64)
    return Sharding(
        kind, world_size, ShardTable(boxes[:, 0], boxes[:, 1], np.array([r for _, r in shards], np.int64))
    )
