"""Check a whole checkpoint and list everything that is wrong with it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import TASK_BYTES, ArraySource
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.display import as_html
from embzarr.errors import (
    CheckpointError,
    InvalidCheckpointError,
    StorageError,
    UnsupportedError,
    UsageError,
    locate,
    printable,
)
from embzarr.format import dtypes
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.delta import PATCH_ROWS
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import STATE, TABLES
from embzarr.format.geometry import Box, Shape
from embzarr.format.root import Listing, check_keys
from embzarr.format.row_space import IdsRecord
from embzarr.format.rules import Rule, broken
from embzarr.format.state import NUMBER, Path, place
from embzarr.format.tagged import Tagged
from embzarr.parallel import THREADS, Meter, Task, map_ahead, run_tasks
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store

_ONLY_SIZES = " (quick: manifests and sizes only, and no values were read)"

Files = Set[tuple[str, str]]
"""Each by its checkpoint's location, and its path there."""


@dataclass(frozen=True)
class VerifyReport:
    problems: list[CheckpointError]
    files: int
    """The chunk files that were found whole."""
    bytes: int
    unchecked: tuple[str, ...] = ()
    """The parts that this release does not know, such as a later version's nodes. They do not affect `ok`."""

    quick: bool = False
    """Only the manifests and the sizes of the files were checked."""

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def unsupported(self) -> bool:
        """Nothing was found wrong, but a part needs a later release and was not checked."""
        return not self.ok and all(isinstance(problem, UnsupportedError) for problem in self.problems)

    def __bool__(self) -> bool:
        return self.ok

    def _repr_html_(self) -> str:
        *problems, summary = str(self).splitlines()
        return as_html(summary, problems)

    def __str__(self) -> str:
        lines = [
            *map(str, self.problems),
            *(f"not checked, as this release does not know it: {part}" for part in self.unchecked),
        ]
        if self.ok:
            lines.append(
                f"ok: {self.files:,} chunk files, {self.bytes:,} bytes{_ONLY_SIZES if self.quick else ''}"
            )
        else:
            count = "1 problem" if len(self.problems) == 1 else f"{len(self.problems)} problems"
            lines.append(f"{'unsupported' if self.unsupported else 'invalid'}: {count}")
        return "\n".join(printable(line, keep="") for line in lines)


def verify(path: Location, *, quick: bool = False, finite: bool = False) -> VerifyReport:
    """Read and check every byte of a checkpoint, and list all that is wrong.

    Args:
        quick: Check only the manifests and the sizes of the files.
        finite: Also report each array that holds a NaN or an infinity.
    """
    return verify_store(open_store(path), quick, finite)


def verify_store(store: Store, quick: bool, finite: bool = False, meter: Meter | None = None) -> VerifyReport:
    if quick and finite:
        raise UsageError("a quick check reads no values, so it cannot tell whether they are finite")
    try:
        report = verify_tree(tree := open_with_hints(store), quick, meter)
        return replace(report, problems=list(_not_finite(tree))) if finite and report.ok else report
    except CheckpointError as error:
        return VerifyReport([error, *error.related], 0, 0, quick=quick)


def verify_tree(
    tree: Tree,
    quick: bool = False,
    meter: Meter | None = None,
    suspects: Files = frozenset(),
    already_read: Mapping[str, ArrayManifest] | None = None,
) -> VerifyReport:
    """Even a quick check reads the `suspects`.

    No check reads an array again whose path and very manifest are in `already_read`.
    """
    walk = _Walk(quick, meter or Meter(None), suspects, already_read or {})
    run_tasks(walk.tasks(tree), max(THREADS, tree.store.threads_for_small_io))
    problems = sorted(walk.problems, key=lambda problem: problem.file or "")
    return VerifyReport(problems, walk.files, walk.bytes, tuple(walk.unchecked), quick)


def _not_finite(tree: Tree) -> Iterator[CheckpointError]:
    for listing in tree.listings() + tree.state()[1]:
        stored = tree.entry(listing)
        slots = stored.entry.optimizer.slots if stored.entry.optimizer else ()
        sources = {stored.entry.value_path: stored.values()} | {f"slot {n!r}": stored.slot(n) for n in slots}
        sources |= {f"column {name!r}": source for name, source in stored.columns().items()}
        for name, source in sources.items():
            slabs = source.slabs(source.whole, TASK_BYTES // 4) if source.dtype in dtypes.FLOATS else ()
            rows = (row for found in map_ahead(partial(_rows_not_finite, source), slabs) for row in found)
            if (first := next(rows, None)) is not None:
                message = f"its {name} has a NaN or an infinity, first in row {first:,}"
                yield CheckpointError(message, table=listing.key)
    state = StoredState(tree)
    for name in state.manifest.names:
        if where := next(_held_not_finite(state, name), None):
            yield CheckpointError(f"{where} has a NaN or an infinity", table=name)


def _held_not_finite(state: StoredState, name: str) -> Iterator[str]:
    """The arrays that have no entry of their own. A plain number, such as a best loss, may be infinite."""
    found: list[str] = []

    def check(array: Tagged, values: NDArray, dtype: str, path: Path) -> None:
        if array.tag != NUMBER and not np.isfinite(dtypes.to_readable(values, dtype)).all():
            found.append(place("its state", path))

    if name in state.manifest.values:
        state.value(name, check, instead=lambda *_: "an entry")
        yield from found
    for rank in range(state.manifest.world_size) if name in state.manifest.rank_values else ():
        found.clear()
        state.rank_value(name, rank, check)
        yield from (f"{where} on rank {rank}" for where in found)


def _rows_not_finite(source: ArraySource, slab: Box) -> list[int]:
    finite = np.isfinite(dtypes.to_readable(source.read(slab), source.dtype))
    return [] if finite.all() else [slab.offsets[0] + int(np.argwhere(~finite)[0, 0])]


class _FirstAxis(NamedTuple):
    """What `follows` is checked by. A whole entry, with its list of shards, is too large to keep."""

    length: Shape
    ids: IdsRecord | None
    follows: str | None


def _why_it_cannot_follow(own: _FirstAxis, leader: _FirstAxis | None, is_table: bool) -> str | None:
    if not leader:
        return "which is not the key of another table"
    if not leader.ids:
        return "which has no ids"
    if leader.follows:
        return f"which itself follows {leader.follows!r}"
    if own.length != leader.length:
        return f"but its first axis does not have that table's {leader.length[0]:,} rows"
    if is_table and not own.ids:
        return "but has no copy of that table's ids"
    if own.ids and not own.ids.has_same_ids(leader.ids):
        return "but has other ids than that table"
    return None


class _Walk:
    def __init__(
        self, quick: bool, meter: Meter, suspects: Files, already_read: Mapping[str, ArrayManifest]
    ) -> None:
        self.problems: list[CheckpointError] = []
        self.unchecked: list[str] = []
        self.files = self.bytes = 0
        self._quick, self._meter, self._suspects = quick, meter, suspects
        self._already_read = already_read
        self._said: set[str] = set()
        self._axes: dict[Listing, _FirstAxis] = {}
        self._lock = threading.Lock()

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            # Every entry of a delta meets the same fault in its base.
            if str(error) not in self._said:
                self._said.add(str(error))
                self.problems += [error, *error.related]

    def tasks(self, tree: Tree) -> Iterator[Task]:
        with self._noting():
            if tree.run().base:
                tree.base.run()
        if tree.root.is_newer:
            self.unchecked.append(f"any fields that format {tree.root.version} adds")
        self.unchecked += [name for name in tree.root.children if name not in tree.nodes]
        keys: list[str] = []
        for section in tree.nodes[1:]:
            with self._noting():
                listings = tree.state()[1] if section == STATE else tree.index(section)
                file = f"{section}/{MANIFEST_NAME}"
                self.problems += [locate(problem, file=file) for problem in check_keys(listings, keys)]
                for listing in listings:
                    keys += listing.keys
                    yield from self._entry_tasks(tree, listing)
                if section == STATE and not self._quick:
                    state = StoredState(tree)
                    yield from (
                        partial(self._check_records, state, name) for name in state.manifest.rank_values
                    )
        if any(axis.follows for axis in self._axes.values()):
            with self._noting():
                self._check_followers(tree)

    def _check_followers(self, tree: Tree) -> None:
        tables = {listing.key: listing for listing in tree.index(TABLES)}
        for listing, axis in self._axes.items():
            leader = tables.get(axis.follows) if axis.follows and axis.follows != listing.key else None
            if not axis.follows or (leader and leader not in self._axes):  # that one is reported already
                continue
            if why := _why_it_cannot_follow(axis, leader and self._axes[leader], listing.section == TABLES):
                error = broken(Rule.IDS_FOLLOWS, f"it follows {axis.follows!r}, {why}", "follows")
                file = f"{listing.path}/{MANIFEST_NAME}"
                self.problems.append(
                    locate(error, file=file, table=listing.key, checkpoint=tree.store.location)
                )

    def _entry_tasks(self, tree: Tree, listing: Listing) -> Iterator[Task]:
        with self._noting():
            stored = tree.entry(listing)
            self._axes[listing] = _FirstAxis(stored.entry.shape[:1], stored.entry.ids, stored.entry.follows)
            known = {*stored.own.groups, *stored.own.arrays}
            self.unchecked += [f"{stored.path}/{name}" for name in stored.children if name not in known]
            for name in stored.own.groups:
                with self._noting():
                    tree.check_group(stored, name)
            places = dict.fromkeys((stored, name) for name in stored.own.arrays)
            made_from = {}
            with self._noting():
                made_from = {name: stored.places_of(name) for name in stored.entry.arrays}
                places |= dict.fromkeys(place for each in made_from.values() for place in each)
            for holder, name in places:
                with self._noting():
                    reader = holder.reader(name)
                    only_sizes = self._quick or reader.manifest == self._already_read.get(reader.path)
                    for file in range(reader.grid.file_count):
                        yield partial(self._check_file, reader, file, only_sizes)
            if not self._quick:
                opened = {n for n, each in made_from.items() if all(path in of.readers for of, path in each)}
                yield from self._rule_tasks(stored, opened)

    def _rule_tasks(self, stored: StoredEntry, opened: Set[str]) -> Iterator[Task]:
        """`opened` has the entry's arrays whose manifests are all intact."""
        if PATCH_ROWS in stored.readers:
            yield partial(self._check_rules, stored.patch_rows().check, Rule.PATCH_ROWS)
        for splice in stored.own.delta.spliced if stored.own.delta else ():
            if splice.array in opened:
                yield partial(self._check_rules, stored.splice_runs(splice).check, Rule.SPLICE_RUNS)
        can_read_ids = not any(map(stored.entry.row_space.owns, stored.entry.arrays.keys() - opened))
        if can_read_ids and (row_ids := stored.row_ids()):
            yield from (partial(self._check_rules, check, *rules) for check, rules in row_ids.checks())

    def _check_file(self, reader: ArrayReader, file: int, only_sizes: bool) -> None:
        with self._noting():
            is_suspect = self._suspects and (reader.store.location, reader.file_path(file)) in self._suspects
            (reader.check_size if only_sizes and not is_suspect else reader.check_contents)(file)
            size = reader.manifest.files[file].size
            with self._lock:
                self.files, self.bytes = self.files + 1, self.bytes + size
            self._meter.advance(reader.grid.file_box(file).volume * reader.itemsize)

    def _check_records(self, state: StoredState, name: str) -> None:
        path = state.listings[state.manifest.rank_values[name].key].path
        try:
            for rank in range(state.manifest.world_size):
                state.rank_value(name, rank)
        except CheckpointError as error:
            # Damage to a file is reported by that file's own check, but a failed read leaves them unchecked.
            if error.file == f"{path}/value" or isinstance(error, StorageError):
                self.problems.append(error)

    def _check_rules(self, check: Callable[[], None], *rules: Rule) -> None:
        try:
            check()
        except InvalidCheckpointError as error:
            if error.rule in rules:  # damage to a file is reported by that file's own check
                self.problems.append(error)
        except CheckpointError as error:  # a read failed, so the ids are unchecked
            self.problems.append(error)
