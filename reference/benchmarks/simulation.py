"""Run the real planner, in one process, for clusters that we do not have. No data moves."""

import math
import pickle
import time
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.measuring import Figures, Settings
from embzarr.format.array_manifest import ArrayManifest, FileRecord
from embzarr.format.entries import ArraySpec, Entry, Sharding, TableEntry
from embzarr.format.geometry import ShardTable, ceil_div
from embzarr.format.grid import Grid
from embzarr.torch.saving.plan import (
    LocalPlan,
    ShardedArray,
    assign_files,
    least_file_bytes,
    merge_plans,
    plan_writes,
)

DIM = 128
WORLD_SIZES = (8, 1024, 4096)
# The Criteo Terabyte tables of MLPerf's DLRM, capped at 40 million rows.
MLPERF = [
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10),
    *(2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36),
]
THOUSAND = np.exp(np.random.default_rng(0).uniform(math.log(1e2), math.log(4e7), 1000)).astype(int).tolist()


def planning(settings: Settings) -> Figures:
    return {
        f"simulated: {model}, {plan}, {world:,} ranks": _simulate(tables, plan, world)
        for model, tables in (("MLPerf DLRM", MLPERF), ("1,000 tables", THOUSAND))
        for plan in ("row-wise", "column-wise", "mixed")
        for world in WORLD_SIZES
    }


def file_sizes(settings: Settings) -> Figures:
    return {
        f"simulated: 1,000 tables, row-wise, 1,024 ranks, files of {mib} MiB or more": _simulate(
            THOUSAND, "row-wise", 1024, mib * 2**20
        )
        for mib in (0, 1, 4, 16, 64, 256)
    }


def _layouts(tables: list[int], plan: str, world: int) -> Iterator[ShardedArray]:
    """Each table's weights, then its row-wise Adagrad state."""
    next_rank = 0
    for rows in tables:
        kind = plan
        if plan == "mixed":
            limits = {"replicated": 1e3, "table-wise": 1e5, "column-wise": 1e6, "row-wise": math.inf}
            kind = next(name for name, limit in limits.items() if rows < limit)
        count = {"table-wise": 1, "column-wise": 4}.get(kind, world)
        index = np.arange(count)
        ranks = (next_rank + index) % world if count < world else index
        next_rank += count
        blocks = count if kind == "column-wise" else 1
        height = ceil_div(rows, world) if kind == "row-wise" else rows
        tops = np.minimum(index * height * (kind == "row-wise"), rows)
        for width in (DIM // blocks, 1):
            offsets = np.column_stack([tops, index * width * (blocks > 1)])
            sizes = np.column_stack([np.minimum(height, rows - tops), np.full(count, width)])
            yield ShardedArray((rows, width * blocks), 4, ShardTable(offsets, sizes, ranks))


def _local_plans(layouts: list[ShardedArray], world: int) -> list[LocalPlan]:
    """What each rank would report, with each array as an entry of its own."""
    entries = [(Entry(key=str(i), shape=each.shape, dtype="float32"), ()) for i, each in enumerate(layouts)]
    boxes = np.vstack(
        [
            np.column_stack([np.full(len(x.shards.ranks), i), x.shards.offsets, x.shards.sizes])
            for i, x in enumerate(layouts)
        ]
    )
    ranks = np.concatenate([layout.shards.ranks for layout in layouts])
    by_rank = np.split(
        boxes[np.argsort(ranks, kind="stable")], np.bincount(ranks, minlength=world).cumsum()[:-1]
    )
    return [LocalPlan.of(entries, {2: held}) for held in by_rank]


def _simulate(
    tables: list[int], plan: str, world: int, min_file_bytes: int | None = None
) -> dict[str, float]:
    local_plans = _local_plans(list(_layouts(tables, plan, world)), world)
    start = time.process_time()
    whole = merge_plans(local_plans)
    merged = time.process_time()
    plan_writes(layouts := whole.arrays, world, world // 2, min_file_bytes)
    planned = time.process_time()
    sent = pickle.dumps(whole)
    planning_mib = _peak_mib(
        lambda: plan_writes(pickle.loads(sent).arrays, world, world // 2, min_file_bytes)
    )
    merging_mib = _peak_mib(lambda: merge_plans([pickle.loads(pickle.dumps(each)) for each in local_plans]))

    written, held = np.zeros(world, np.int64), np.zeros(world, np.int64)
    grids, moved, largest_file = [], 0, 0
    least = least_file_bytes(layouts) if min_file_bytes is None else min_file_bytes
    for layout in layouts:
        grid, parts = assign_files(layout, written, least)
        grids.append(grid)
        moved += 4 * int(parts.shards.sizes.prod(axis=1)[parts.shards.ranks != parts.owners].sum())
        largest_file = max(largest_file, 4 * math.prod(grid.file_shape))
        np.add.at(held, layout.shards.ranks, 4 * layout.shards.sizes.prod(axis=1))
    return {
        "planning, s": planned - merged,
        "merging on rank 0, s": merged - start,
        "moved, %": 100 * moved / written.sum(),
        "largest load / mean": written.max() / written.mean(),
        "(written - one file) / held": max(0, ((written - largest_file) / np.maximum(held, 1)).max()),
        "files": sum(grid.file_count for grid in grids),
        "manifests, MiB": _manifest_bytes(layouts, grids, world) / 2**20,
        "planning, MiB": planning_mib,
        "merging on rank 0, MiB": merging_mib,
        "read / needed": _read_amplification(grids, _layouts(tables, "row-wise", world * 3 // 4)),
    }


def _peak_mib(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _manifest_bytes(layouts: list[ShardedArray], grids: list[Grid], world: int) -> int:
    total = 0
    for layout, grid in zip(layouts, grids, strict=True):
        file = FileRecord(4 * math.prod(grid.file_shape), "0" * 64)
        total += len(
            ArrayManifest(ArraySpec(grid.shape, "float32"), grid, [file] * grid.file_count).to_bytes()
        )
        if layout.shape[1] == DIM:
            sharding = Sharding("row_wise", world, layout.shards)
            total += len(
                TableEntry(
                    key="t", name="t", shape=layout.shape, dtype="float32", sharding=sharding
                ).to_bytes({})
            )
    return total


def _read_amplification(grids: list[Grid], targets: Iterator[ShardedArray]) -> float:
    """Loading row-wise on three quarters of the ranks: whole chunks and file tails, over the bytes needed."""
    read = needed = 0
    for grid, target in zip(grids, targets, strict=True):
        filled = target.shards.sizes[:, 0] > 0
        tops, ends = (
            target.shards.offsets[filled, 0],
            (target.shards.offsets + target.shards.sizes)[filled, 0],
        )
        (file_height, _), (chunk_height, chunk_width) = grid.file_shape, grid.chunk_shape
        chunks, files = (int(((ends - 1) // h - tops // h + 1).sum()) for h in (chunk_height, file_height))
        per_column = chunks * (4 * chunk_height * chunk_width + 4) + files * (
            20 * grid.chunks_per_file[0] + 4
        )
        read += per_column * grid.files_per_axis[1]
        needed += 4 * math.prod(grid.shape)
    return read / needed
