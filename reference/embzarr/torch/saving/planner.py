"""Decide which rank writes which file, and what it must be sent. A pure function of shard metadata."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, ShardTable, run_starts
from embzarr.format.grid import SHARED_FILE_BYTES, Cuts, Grid, choose_grid, with_larger_files
from embzarr.parallel import SMALL_BYTES

_FEW_SHARDS = 8


class PackedShards(NamedTuple):
    """Shards as runs of equal steps from each to the next, so an even split is small on any world size."""

    steps: NDArray
    """In rank, offsets and sizes."""
    counts: NDArray


def packed(rows: NDArray) -> ShardTable | PackedShards:
    """`rows` has each shard's rank, offsets and sizes."""
    if len(rows) <= _FEW_SHARDS:
        return _shard_table(rows.copy())  # a view would keep all arrays' shards alive
    steps = np.diff(rows, axis=0, prepend=0)
    starts = run_starts(steps)
    return PackedShards(steps[starts], np.diff(starts, append=len(rows)))


def _shard_table(rows: NDArray) -> ShardTable:
    axes = rows.shape[1] // 2
    return ShardTable(rows[:, 1 : 1 + axes], rows[:, 1 + axes :], rows[:, 0])


class ShardedArray(NamedTuple):
    shape: Shape
    itemsize: int
    held: ShardTable | PackedShards

    @property
    def shards(self) -> ShardTable:
        if isinstance(self.held, ShardTable):
            return self.held
        return _shard_table(self.held.steps.T.repeat(self.held.counts, axis=1).cumsum(axis=1).T)


class Transfer(NamedTuple):
    array: int
    file: int
    box: Box


@dataclass
class Job:
    """One rank's part in writing one file, or the files of a batch of small arrays."""

    is_batch: bool
    files: list[tuple[int, int]] = field(default_factory=list)
    sends: dict[int, list[Transfer]] = field(default_factory=dict)
    """By peer. Each list travels as one message."""
    receives: dict[int, list[Transfer]] = field(default_factory=dict)


@dataclass
class WritePlan:
    """One rank's share."""

    grids: list[Grid]
    jobs: list[Job]
    """In an order that all ranks share, which rules out deadlock."""
    replicated: list[int]
    """The arrays of which some box has several holders."""


class FileParts(NamedTuple):
    """The overlaps of an array's shards with its files, ordered by file."""

    files: NDArray
    shards: ShardTable
    owners: NDArray
    """The rank that writes each part's file."""
    replicated: bool


def plan_writes(
    arrays: Sequence[ShardedArray], world_size: int, rank: int, min_file_bytes: int = 0
) -> WritePlan:
    grids, replicated = [], []
    jobs: dict[tuple[int, int], Job] = {}
    assigned_bytes = np.zeros(world_size, np.int64)
    batch, batch_bytes = (0, -1), 0
    for array, sharded in enumerate(arrays):
        grid, parts = assign_files(sharded, assigned_bytes, min_file_bytes)
        grids.append(grid)
        if parts.replicated:
            replicated.append(array)
        size = math.prod(sharded.shape) * sharded.itemsize
        is_small = size < SMALL_BYTES
        if is_small and (batch_bytes := batch_bytes + size) > SHARED_FILE_BYTES // 2:
            batch, batch_bytes = (array, -1), size
        mine = np.flatnonzero((parts.owners == rank) | (parts.shards.ranks == rank))
        columns = (column[mine].tolist() for column in (parts.files, *parts.shards, parts.owners))
        for file, offsets, sizes, holder, owner in zip(*columns, strict=True):
            key = batch if is_small else (array, file)
            job = jobs.get(key) or jobs.setdefault(key, Job(is_small))
            if owner == rank and job.files[-1:] != [(array, file)]:
                job.files.append((array, file))
            if holder != owner:
                messages, peer = (job.receives, holder) if owner == rank else (job.sends, owner)
                messages.setdefault(peer, []).append(Transfer(array, file, Box(tuple(offsets), tuple(sizes))))
    return WritePlan(grids, [jobs[key] for key in sorted(jobs)], replicated)


def assign_files(
    sharded: ShardedArray, assigned_bytes: NDArray, min_file_bytes: int = 0
) -> tuple[Grid, FileParts]:
    """Give each file to the rank that holds most of it, and add its size to that rank's `assigned_bytes`."""
    # An axis per row from here on, as NumPy is slow along a short last axis. Indexing would undo that order.
    offsets, sizes, ranks = (np.ascontiguousarray(column.T) for column in sharded.shards)
    if not sizes.all():
        filled = sizes.all(axis=0)
        offsets, sizes, ranks = (
            offsets.compress(filled, axis=1),
            sizes.compress(filled, axis=1),
            ranks[filled],
        )
    starts = None
    if not (offsets[0, 1:] > offsets[0, :-1]).all():
        # Replicas of a box end up together, the least loaded first.
        order = np.lexsort((assigned_bytes[ranks], *offsets[::-1]))
        ranks, starts = ranks[order], run_starts(offsets.T[order])
        offsets, sizes = offsets.take(order[starts], axis=1), sizes.take(order[starts], axis=1)
    cuts = [_cuts(axis) for axis in offsets]
    grid = choose_grid(sharded.shape, sharded.itemsize, cuts)
    grid = with_larger_files(grid, sharded.itemsize, cuts[0].step, min_file_bytes)
    replicated = offsets.shape[1] < len(ranks)

    if grid.file_count == 1:
        files, holders = np.zeros(offsets.shape[1], np.int64), ranks if starts is None else ranks[starts]
    else:
        files, shard, ordinal, offsets, sizes = _cut_at_files(grid, offsets, sizes)
        if starts is not None:  # a box's files go round its replicas
            shard = starts[shard] + ordinal % np.diff(starts, append=len(ranks))[shard]
        holders = ranks[shard]
    volumes = sizes.prod(axis=0)
    # Among equal shares the least loaded rank wins.
    owners = holders[_best_of_each(files, volumes - assigned_bytes[holders] / (assigned_bytes.max() + 1))]
    np.add.at(assigned_bytes, owners, volumes * sharded.itemsize)
    return grid, FileParts(files, ShardTable(offsets.T, sizes.T, holders), owners, replicated)


def _cuts(offsets: NDArray) -> Cuts:
    step = int(np.gcd.reduce(offsets))
    if not step:
        return Cuts()
    ordered = np.sort(offsets, kind="stable")
    return Cuts(1 + int(np.count_nonzero(ordered[1:] != ordered[:-1])), step)


def _cut_at_files(grid: Grid, offsets: NDArray, sizes: NDArray) -> tuple[NDArray, ...]:
    """For each overlap of a box and a file: the file, the box, its place in the box, offsets and sizes."""
    cell, ends = np.array(grid.file_shape)[:, None], offsets + sizes
    first = offsets // cell
    spans = (ends - 1) // cell - first + 1
    counts = spans.prod(axis=0)
    box = np.repeat(np.arange(len(counts)), counts)
    ordinal = rest = np.arange(len(box)) - (np.cumsum(counts) - counts)[box]
    position, files, stride = first.take(box, axis=1), np.zeros(len(box), np.int64), 1
    for axis in reversed(range(len(cell))):
        if grid.files_per_axis[axis] > 1:
            rest, step = np.divmod(rest, spans[axis][box]) if axis else (rest, rest)
            position[axis] += step
            files += position[axis] * stride
            stride *= grid.files_per_axis[axis]
    corners = position * cell
    offsets = np.maximum(corners, offsets.take(box, axis=1))
    parts = files, box, ordinal, offsets, np.minimum(corners + cell, ends.take(box, axis=1)) - offsets
    if (files[1:] >= files[:-1]).all():
        return parts
    order = np.argsort(files, kind="stable")
    return tuple(values.take(order, axis=-1) for values in parts)


def _best_of_each(files: NDArray, scores: NDArray) -> NDArray:
    """For each item, the place of an item of the same file with the top score. Every file has an item."""
    if not len(files) or not files[-1]:
        return np.full(len(files), scores.argmax() if len(files) else 0)
    is_best = scores == np.maximum.reduceat(scores, run_starts(files))[files]
    places = np.flatnonzero(is_best)
    best: NDArray = places[run_starts(files[places])][files]
    return best
