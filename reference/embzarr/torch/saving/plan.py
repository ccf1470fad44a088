"""Merge what the ranks hold into one plan, and decide who writes which file. Both are pure functions."""

import math
import pickle
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import zstandard

from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, Sharding, TableEntry
from embzarr.format.geometry import Box, Shape, ShardTable, run_starts, tiles
from embzarr.format.grid import SHARED_FILE_BYTES, Cuts, Grid, choose_grid, with_larger_files
from embzarr.format.optimizer import OptimizerRecord, same_value
from embzarr.parallel import SMALL_BYTES
from embzarr.torch.live.entry import SHARD_VALUES, LiveEntry

_FEW_SHARDS = 8
"""So many are not worth packing."""
_MOST_FILES = 100_000
_LEAST_UNJOINED = 2**15
"""In bytes, a low estimate of a file that is not joined. It spares most saves the count of their files."""
_FILE_SIZES = (0, 2**20, 2**22, 2**24)
"""Past the last, the ranks would send each other most of the model."""


class PackedShards(NamedTuple):
    """Shards as runs of equal steps from each to the next, so an even split is small on any world size."""

    steps: NDArray
    """In rank, offsets and sizes."""
    counts: NDArray

    def rows(self) -> NDArray:
        """As `packed` took them. They are built an axis at a time, as NumPy is slow along a short one."""
        rows: NDArray = self.steps.T.repeat(self.counts, axis=1).cumsum(axis=1).T
        return rows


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
        return _shard_table(self.held.rows())


class Transfer(NamedTuple):
    array: int
    file: int
    box: Box


@dataclass
class FileTask:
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
    tasks: list[FileTask]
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
    """Some box has several holders."""


def plan_writes(
    arrays: Sequence[ShardedArray], world_size: int, rank: int, min_file_bytes: int | None = 0
) -> WritePlan:
    if min_file_bytes is None:
        min_file_bytes = least_file_bytes(arrays)
    grids, replicated = [], []
    tasks: dict[tuple[int, int], FileTask] = {}
    assigned_bytes = np.zeros(world_size, np.int64)
    # A task's key is its array and file. That of a batch of small arrays is its first array, and -1.
    batch, batch_bytes = (0, -1), 0
    for array, sharded in enumerate(arrays):
        grid, parts = assign_files(sharded, assigned_bytes, min_file_bytes)
        grids.append(grid)
        if parts.replicated:
            replicated.append(array)
        size = math.prod(sharded.shape) * sharded.itemsize
        is_small = size < SMALL_BYTES
        if is_small:
            batch_bytes += size
            if batch_bytes > SHARED_FILE_BYTES // 2:
                batch, batch_bytes = (array, -1), size
        mine = np.flatnonzero((parts.owners == rank) | (parts.shards.ranks == rank))
        columns = (column[mine].tolist() for column in (parts.files, *parts.shards, parts.owners))
        for file, offsets, sizes, holder, owner in zip(*columns, strict=True):
            key = batch if is_small else (array, file)
            if key not in tasks:
                tasks[key] = FileTask(is_small)
            task = tasks[key]
            if owner == rank and task.files[-1:] != [(array, file)]:
                task.files.append((array, file))
            if holder != owner:
                messages, peer = (task.receives, holder) if owner == rank else (task.sends, owner)
                messages.setdefault(peer, []).append(Transfer(array, file, Box(tuple(offsets), tuple(sizes))))
    return WritePlan(grids, [tasks[key] for key in sorted(tasks)], replicated)


def least_file_bytes(arrays: Sequence[ShardedArray]) -> int:
    """The least size to join files to that keeps them few.

    Larger files make the ranks send each other more.
    """
    if sum(1 + math.prod(each.shape) * each.itemsize // _LEAST_UNJOINED for each in arrays) < _MOST_FILES:
        return 0
    counts = np.zeros(len(_FILE_SIZES), np.int64)
    for each in arrays:
        offsets, sizes, _ = each.shards
        cuts = [_cuts(axis) for axis in offsets[sizes.all(axis=1)].T]
        grid = choose_grid(each.shape, each.itemsize, cuts)
        counts += [
            with_larger_files(grid, each.itemsize, cuts[0].step, size).file_count for size in _FILE_SIZES
        ]
    # Where the tables are so large that joining saves few files, it is not worth its cost.
    enough = counts < max(_MOST_FILES, 1.1 * counts[-1])
    return _FILE_SIZES[int(enough.argmax())]


def assign_files(
    sharded: ShardedArray, assigned_bytes: NDArray, min_file_bytes: int = 0
) -> tuple[Grid, FileParts]:
    """Give each file to the rank that holds most of it, and add its size to that rank's `assigned_bytes`."""
    # An axis per row from here on, as NumPy is slow along a short last axis. Indexing would undo that order.
    offsets, sizes, ranks = (np.ascontiguousarray(column.T) for column in sharded.shards)
    if not sizes.all():
        filled = sizes.all(axis=0)
        offsets, sizes = offsets.compress(filled, axis=1), sizes.compress(filled, axis=1)
        ranks = ranks[filled]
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
        files = np.zeros(offsets.shape[1], np.int64)
        holders = ranks if starts is None else ranks[starts]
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
    position = first.take(box, axis=1)
    files, stride = np.zeros(len(box), np.int64), 1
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
    if not len(files):
        return np.empty(0, np.int64)
    if files[-1] == 0:  # there is just one
        return np.full(len(files), scores.argmax())
    is_best = scores == np.maximum.reduceat(scores, run_starts(files))[files]
    places = np.flatnonzero(is_best)
    best: NDArray = places[run_starts(files[places])][files]
    return best


class LocalPlan(NamedTuple):
    """What one rank reports. It is compressed, as rank 0 holds that of every rank."""

    entries: bytes
    """Most ranks send the same bytes, and those need merging only once."""
    boxes: bytes

    @classmethod
    def of(
        cls, entries: Sequence[tuple[Entry, Collection[str]]], boxes: Mapping[int, NDArray]
    ) -> "LocalPlan":
        """Each entry comes with the paths of its unsynced arrays.

        `boxes` has a matrix for each number of axes. A row of it is a shard: the place of its array among
        those of all the entries, its offsets, and its sizes.
        """
        planes = {axes: _byte_planes(rows) for axes, rows in boxes.items()}
        return cls(*(zstandard.compress(pickle.dumps(each), 1) for each in (entries, planes)))

    def shards(self) -> dict[int, NDArray]:
        return {axes: _from_byte_planes(each) for axes, each in _unpacked(self.boxes).items()}


def _unpacked(data: bytes) -> Any:
    return pickle.loads(zstandard.decompress(data))


def _byte_planes(rows: NDArray) -> NDArray:
    """Most bytes are zeros, or rise by one, which shows only when like bytes lie together."""
    steps = np.column_stack([np.diff(rows[:, 0], prepend=0), rows[:, 1:]])
    return np.ascontiguousarray(steps.view(np.uint8).T)


def _from_byte_planes(planes: NDArray) -> NDArray:
    rows = np.ascontiguousarray(planes.T).view(np.int64)
    rows[:, 0] = rows[:, 0].cumsum()
    return rows


class GlobalPlan(NamedTuple):
    entries: list[Entry]
    names: list[tuple[int, str]]
    """Each array's entry, and its path in that entry."""
    arrays: list[ShardedArray]
    first_replica_only: set[int]
    """The entries with replicas that nothing keeps equal, of which `arrays` lists only the first."""

    def numbers(self, index: int) -> range:
        """Those of an entry's arrays, the values first."""
        first = bisect_left(self.names, (index,))
        return range(first, first + len(self.entries[index].arrays))

    def check_cover(self, index: int) -> None:
        entry = self.entries[index]
        for number, path in zip(self.numbers(index), entry.arrays, strict=True):
            offsets, sizes, _ = self.arrays[number].shards
            if not tiles(self.arrays[number].shape, offsets, sizes):
                message = f"the ranks of this process group do not hold all of its {path} exactly once"
                raise UsageError(message, table=entry.key)

    def completed(self, index: int, world_size: int) -> Entry:
        """An entry as its manifest will have it."""
        self.check_cover(index)
        entry = self.entries[index]
        if entry.optimizer and entry.optimizer.fused and SHARD_VALUES in entry.optimizer.values:
            values = dict(entry.optimizer.values)
            if all(own == values for own in values.pop(SHARD_VALUES).values()):
                entry = replace(entry, optimizer=replace(entry.optimizer, values=values))
        if not isinstance(entry, TableEntry):
            return entry
        shards = self.arrays[self.numbers(index)[0]].shards
        order = np.lexsort((shards.ranks, *shards.offsets.T))  # TorchRec's order: by column, then by row
        table = ShardTable(*(column[order] for column in shards))
        return replace(entry, sharding=Sharding(entry.sharding.type, world_size, table))


def local_plan(entries: Sequence[LiveEntry]) -> LocalPlan:
    rows: dict[int, list[tuple[int, ...]]] = {}
    arrays = (live.arrays.get(path, ()) for live in entries for path in live.entry.arrays)
    for place, shards in enumerate(arrays):
        for shard in shards:
            rows.setdefault(len(shard.box.sizes), []).append((place, *shard.box.offsets, *shard.box.sizes))
    described = [(live.entry, live.unsynced) for live in entries]
    return LocalPlan.of(described, {axes: np.array(boxes, np.int64) for axes, boxes in rows.items()})


def merge_plans(everyone: Sequence[LocalPlan]) -> GlobalPlan:
    views = {data: _unpacked(data) for data in dict.fromkeys(plan.entries for plan in everyone)}
    merged: dict[str, Entry] = {}
    unsynced: set[tuple[str, str]] = set()
    for view in views.values():
        for entry, unsynced_paths in view:
            merged[entry.key] = _merge_entries(merged[entry.key], entry) if entry.key in merged else entry
            unsynced.update((entry.key, path) for path in unsynced_paths)
    entries = list(merged.values())
    names = [(index, path) for index, entry in enumerate(entries) for path in entry.arrays]
    numbers = {(entries[index].key, path): number for number, (index, path) in enumerate(names)}
    renumber = {
        data: np.array([numbers[entry.key, path] for entry, *_ in view for path in entry.arrays], np.int64)
        for data, view in views.items()
    }
    packers: dict[int, _Packer] = {}
    for rank, local in enumerate(everyone):
        for axes, rows in local.shards().items():
            arrays = renumber[local.entries][rows[:, 0]]
            rows[:, 0] = rank
            if axes not in packers:
                packers[axes] = _Packer(len(names), axes)
            packers[axes].add(arrays, rows)
    held = {number: shards for packer in packers.values() for number, shards in packer.result().items()}

    plan = GlobalPlan(entries, names, [], set())
    for (key, path), number in numbers.items():
        spec = merged[key].arrays[path]
        shards = held.get(number) or packed(np.empty((0, 1 + 2 * len(spec.stored_shape)), np.int64))
        array = ShardedArray(spec.stored_shape, dtypes.stored(spec.dtype).itemsize, shards)
        if (key, path) in unsynced:
            offsets, sizes, ranks = array.shards
            rows = np.column_stack([ranks, offsets, sizes])
            lowest_ranks = np.sort(np.unique(rows[:, 1:], axis=0, return_index=True)[1])
            if len(lowest_ranks) < len(rows):
                plan.first_replica_only.add(names[number][0])
            array = array._replace(held=packed(rows[lowest_ranks]))
        plan.arrays.append(array)
    return plan


class _Packer:
    """Makes every array's `PackedShards` as the ranks' shards come, and so never holds them all."""

    def __init__(self, arrays: int, axes: int) -> None:
        self._last, self._last_step = np.zeros((2, arrays, 1 + 2 * axes), np.int64)
        self._counts = np.zeros(arrays, np.int64)
        self._runs: list[NDArray] = []
        """For each: its array, the number of shards before it, and its step."""

    def add(self, arrays: NDArray, rows: NDArray) -> None:
        """One rank's shards. Those of one array lie together."""
        starts = run_starts(arrays)
        ordinals = np.arange(len(arrays)) - np.repeat(starts, np.diff(starts, append=len(arrays)))
        for ordinal in range(int(ordinals.max(initial=-1)) + 1):
            some, theirs = arrays, rows
            if len(starts) < len(arrays):  # an array has several, which are taken in turn
                some, theirs = arrays[ordinals == ordinal], rows[ordinals == ordinal]
            steps, counts = theirs - self._last[some], self._counts[some]
            is_new = (steps != self._last_step[some]).any(axis=1) | (counts == 0)
            if is_new.any():
                self._runs.append(np.column_stack([some[is_new], counts[is_new], steps[is_new]]))
            self._last[some], self._last_step[some], self._counts[some] = theirs, steps, counts + 1

    def result(self) -> dict[int, ShardTable | PackedShards]:
        found: dict[int, ShardTable | PackedShards] = {}
        runs = np.concatenate(self._runs)
        runs = runs[np.argsort(runs[:, 0], kind="stable")]
        for own in np.split(runs, run_starts(runs[:, 0])[1:]):
            array = int(own[0, 0])
            count = self._counts[array]
            shards = PackedShards(own[:, 2:].copy(), np.diff(own[:, 1], append=count))
            found[array] = shards if count > _FEW_SHARDS else packed(shards.rows())
        return found


def _merge_entries(a: Entry, b: Entry) -> Entry:
    if (a.section, a.shape, a.dtype) != (b.section, b.shape, b.dtype):
        raise _disagreement(a, "shape or type", f"{a.shape} {a.dtype}", f"{b.shape} {b.dtype}")
    if a.has_extended_state != b.has_extended_state:
        a, b = replace(a, has_extended_state=True), replace(b, has_extended_state=True)
    if b.optimizer is None or a.optimizer == b.optimizer:
        return a
    if a.optimizer is None:
        return replace(b, row_space=a.row_space)  # only rank 0 has ids
    return replace(a, optimizer=_merge_optimizers(a, a.optimizer, b.optimizer))


def _merge_optimizers(entry: Entry, a: OptimizerRecord, b: OptimizerRecord) -> OptimizerRecord:
    if (a.kind, a.slots) != (b.kind, b.slots):
        raise _disagreement(entry, "optimizer", f"{a.kind} {list(a.slots)}", f"{b.kind} {list(b.slots)}")
    for name in {**a.hyperparameters, **b.hyperparameters}:
        if not same_value(ours := a.hyperparameters.get(name), theirs := b.hyperparameters.get(name)):
            raise _disagreement(entry, name, ours, theirs)
    if a.step != b.step and a.uses_step:
        raise _disagreement(entry, "optimizer step", a.step, b.step)
    if a.values != b.values and not a.fused:
        raise _disagreement(entry, "optimizer state", a.values, b.values)
    values = dict(a.values)
    if a.fused:
        for name, value in b.values.items():
            # A fused kernel's own values are running maxima over its rows.
            values[name] = value | values[name] if name == SHARD_VALUES else max(value, values[name])
    return replace(a, step=max((s for s in (a.step, b.step) if s is not None), default=None), values=values)


def _disagreement(entry: Entry, what: str, ours: object, theirs: object) -> UsageError:
    return UsageError(f"the ranks disagree on its {what}: {ours} and {theirs}", table=entry.key)
