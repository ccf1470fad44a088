"""Check a whole checkpoint and list everything that is wrong with it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from embzarr.array.reader import ArrayReader, Fault
from embzarr.array.source import ArraySource
from embzarr.checkpoint.batches import BATCH_BYTES
from embzarr.checkpoint.damage import EntryDamage
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.sums import document_problems, is_archive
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
from embzarr.format.delta import PATCH_ROWS
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import STATE, TABLES, FirstAxis, wrong_followers
from embzarr.format.geometry import Box
from embzarr.format.root import Listing, check_keys
from embzarr.format.rules import Rule
from embzarr.format.run import LostRows
from embzarr.format.state import NUMBER, Path, place
from embzarr.format.tagged import Tagged
from embzarr.messages import Note
from embzarr.parallel import THREADS, Meter, Progress, map_ahead
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store
from embzarr.workers import Step, Workers, WorkersError

_ONLY_SIZES = " (quick: manifests and sizes only, and no values were read)"
_MOST_LINES_FOR_A_FILE = 8
_MOST_IDS_SHOWN = 100_000

Suspects = Set[tuple[str, str]]
"""Files in which a read has met damage, each by its checkpoint's location and its path there."""
Checked = dict[Hashable, Any]
"""What checks have found, by which the deltas of a base spare each other its reading."""


@dataclass(frozen=True)
class VerifyReport:
    problems: list[CheckpointError]
    """Between them, their `rows` name every row that cannot be read. An empty range names none."""
    files: int
    """The chunk files that were found whole."""
    bytes: int
    unchecked: tuple[str, ...] = ()
    """The parts that this release does not know, such as a later version's nodes. They do not affect `ok`."""

    quick: bool = False
    """Only the manifests and the sizes of the files were checked."""
    notes: tuple[Note, ...] = ()
    damage: Mapping[str, EntryDamage] = field(default_factory=dict, repr=False, compare=False)

    @property
    def lost(self) -> list[LostRows]:
        """For each part of an entry that cannot all be read: its `key`, the `part`, and the `rows`."""
        return [lost for each in self.damage.values() for lost in each.lost]

    def ids_of(self, lost: LostRows) -> list[int | str | None] | None:
        """The id of each of the rows, with None where that is lost too. None if the table has no ids."""
        return self.damage[lost.key].ids_of(lost.rows)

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

    def _lines_of_problems(self) -> Iterator[str]:
        for (_, file), group in groupby(self.problems, lambda each: (each.checkpoint, each.file)):
            problems = list(group)
            shown = problems[:_MOST_LINES_FOR_A_FILE] if file else problems
            yield from map(str, shown)
            if others := len(problems) - len(shown):
                yield f"{file}: {others:,} more problems"

    def _lines_of_lost_rows(self) -> Iterator[str]:
        for lost in self.lost:
            are_few = lost.rows.count <= _MOST_IDS_SHOWN
            found = self.ids_of(lost) if are_few else None
            ids = iter(found or ())
            for start, stop in lost.rows:
                known = ", ".join(repr(each) for each in islice(ids, stop - start) if each is not None)
                rows = f"row {start}" if stop - start == 1 else f"rows {start} to {stop - 1}"
                with_ids = f", with the ids {known}" if known else ""
                yield f"lost: {lost.key}, {lost.part} of {rows}{with_ids}"
            if not are_few and self.damage[lost.key].stored.entry.row_space.has_ids:
                yield f"lost: {lost.key} has too many such rows to show their ids, which --json lists"

    def __str__(self) -> str:
        lines = [
            *self._lines_of_problems(),
            *self._lines_of_lost_rows(),
            *(f"not checked, as this release does not know it: {part}" for part in self.unchecked),
            *(f"note: {note.key}: {note.text}" for note in self.notes),
        ]
        if self.ok:
            lines.append(
                f"ok: {self.files:,} chunk files, {self.bytes:,} bytes{_ONLY_SIZES if self.quick else ''}"
            )
        else:
            count = "1 problem" if len(self.problems) == 1 else f"{len(self.problems)} problems"
            lines.append(f"{'unsupported' if self.unsupported else 'invalid'}: {count}")
        return "\n".join(printable(line, keep="") for line in lines)


def verify(
    path: Location,
    *,
    quick: bool = False,
    finite: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Read and check every byte of a checkpoint, and list all that is wrong.

    Args:
        quick: Check only the manifests and the sizes of the files.
        finite: Also report each array that holds a NaN or an infinity.
    """
    return verify_store(open_store(path), quick, finite, Workers(executor, progress), {})


def verify_store(store: Store, quick: bool, finite: bool, workers: Workers, checked: Checked) -> VerifyReport:
    if quick and finite:
        raise UsageError("a quick check reads no values, so it cannot tell whether they are finite")
    try:
        tree = open_with_hints(store.listed() if quick else store)
        report = verify_tree(tree, quick, workers, checked=checked)
        if not any(str(each.file).endswith(MANIFEST_NAME) for each in report.problems):
            report = replace(report, notes=tuple(each.note for each in tree.run().lost))
            if is_archive(tree):
                report.problems.extend(document_problems(tree))
        if finite and report.ok:
            report.problems.extend(_not_finite(tree, workers))
        return report
    except WorkersError:
        raise
    except CheckpointError as error:
        return VerifyReport([error, *error.related], 0, 0, quick=quick)


def verify_tree(
    tree: Tree,
    quick: bool = False,
    workers: Workers | None = None,
    suspects: Suspects = frozenset(),
    checked: Checked | None = None,
) -> VerifyReport:
    """Even a quick check reads the `suspects`."""
    walk = _Walk(quick, suspects, {} if checked is None else checked)
    threads = tree.store.threads_for_small_io
    if quick or not workers:
        workers = Workers()
    workers.run(walk.steps(tree), threads if quick else max(THREADS, threads))
    damage = {stored.entry.key: EntryDamage(stored, faults) for stored, faults in walk.damaged.items()}
    problems = walk.problems + [problem for each in damage.values() for problem in each.problems()]
    for problem in walk.problems:
        if each := damage.get(problem.table or ""):
            problem.rows = each.span_of(problem) or problem.rows
    problems.sort(key=lambda problem: problem.file or "")
    return VerifyReport(problems, walk.files, walk.bytes, tuple(walk.unchecked), quick, damage=damage)


def file_key(reader: ArrayReader, file: int) -> Hashable:
    """Under which `Checked` has the faults of a file that has been read."""
    return reader.store.location, reader.file_path(file), reader.manifest.files[file]


def _not_finite(tree: Tree, workers: Workers) -> Iterator[CheckpointError]:
    for listing in tree.all_listings():
        stored = tree.entry(listing)
        slots = stored.entry.optimizer.slots if stored.entry.optimizer else ()
        sources = {stored.entry.value_path: stored.values()} | {f"slot {n!r}": stored.slot(n) for n in slots}
        sources |= {f"column {name!r}": source for name, source in stored.columns().items()}
        for name, source in sources.items():
            slabs = source.slabs(source.whole, BATCH_BYTES) if source.dtype in dtypes.FLOATS else ()
            rows: list[int] = []
            workers.share(partial(_first_not_finite, source), slabs, BATCH_BYTES, rows.extend)
            if rows:
                message = f"its {name} has a NaN or an infinity, first in row {rows[0]:,}"
                yield CheckpointError(message, table=listing.key)
    state = StoredState(tree)
    for name in state.manifest.names:
        if where := next(_held_not_finite(state, name), None):
            yield CheckpointError(f"{where} has a NaN or an infinity", table=name)


def _first_not_finite(source: ArraySource, slabs: Iterable[Box], _: Meter) -> list[int]:
    return next(filter(None, map_ahead(partial(_rows_not_finite, source), slabs)), [])


def _held_not_finite(state: StoredState, name: str) -> Iterator[str]:
    """The arrays that have no entry of their own. A plain number, such as a best loss, may be infinite."""
    found: list[str] = []

    def check(array: Tagged, values: NDArray, dtype: str, path: Path) -> None:
        if array.tag != NUMBER and not np.isfinite(dtypes.to_readable(values, dtype)).all():
            found.append(place("its state", path))

    if name in state.manifest.values:
        state.value(name, check, instead=lambda *_: "an entry")
        yield from found
    if name not in state.manifest.rank_values:
        return
    for rank in range(state.manifest.world_size):
        found.clear()
        state.rank_value(name, rank, check)
        yield from (f"{where} on rank {rank}" for where in found)


def _rows_not_finite(source: ArraySource, slab: Box) -> list[int]:
    finite = np.isfinite(dtypes.to_readable(source.read(slab), source.dtype))
    return [] if finite.all() else [slab.offsets[0] + int(np.argwhere(~finite)[0, 0])]


class _Walk:
    """Checks the manifests itself, and gives out the checks that read chunk files as steps."""

    def __init__(self, quick: bool, suspects: Suspects, checked: Checked) -> None:
        self.problems: list[CheckpointError] = []
        self.damaged: dict[StoredEntry, dict[ArrayReader, list[Sequence[Fault]]]] = {}
        self.unchecked: list[str] = []
        self.files = self.bytes = 0
        self._quick, self._suspects, self._checked = quick, suspects, checked
        self._said: set[str] = set()
        self._axes: dict[str, FirstAxis] = {}

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            # Every entry of a delta meets the same fault in its base.
            if str(error) not in self._said:
                self._said.add(str(error))
                self.problems += [error, *error.related]

    def steps(self, tree: Tree) -> Iterator[Step]:
        with self._noting():
            if tree.run().base:
                tree.base.run()
        if tree.root.is_newer:
            self.unchecked.append(f"any fields that format {tree.root.version} adds")
        self.unchecked += [name for name in tree.root.children if name not in tree.nodes]
        keys: list[str] = []
        paths: dict[str, str] = {}
        for section in tree.nodes[1:]:
            with self._noting():
                listings = tree.state()[1] if section == STATE else tree.index(section)
                file = f"{section}/{MANIFEST_NAME}"
                self.problems += [locate(problem, file=file) for problem in check_keys(listings, keys)]
                for listing in listings:
                    keys += listing.keys
                    paths[listing.key] = listing.path
                    yield from self._entry_steps(tree, listing)
                if section == STATE and not self._quick:
                    state = StoredState(tree)
                    for name in state.manifest.rank_values:
                        yield partial(_record_problems, state, name), self.problems.extend
        unread = paths.keys() - self._axes.keys()  # those are reported already
        if any(each.file == f"{TABLES}/{MANIFEST_NAME}" for each in self.problems):
            return  # the tables that others follow are unknown
        for key, error in wrong_followers(self._axes):
            if self._axes[key].follows not in unread:
                file = f"{paths[key]}/{MANIFEST_NAME}"
                self.problems.append(locate(error, file=file, table=key, checkpoint=tree.store.location))

    def _entry_steps(self, tree: Tree, listing: Listing) -> Iterator[Step]:
        with self._noting():
            stored = tree.entry(listing)
            self._axes[listing.key] = FirstAxis.of(stored.entry)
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
                    yield from self._file_steps(stored, holder.reader(name))
            opened = {n for n, each in made_from.items() if all(path in of.readers for of, path in each)}
            if len(opened) < len(stored.entry.arrays):
                self.damaged.setdefault(stored, {})
            if not self._quick:
                yield from self._rule_steps(stored, opened)

    def _file_steps(self, stored: StoredEntry, reader: ArrayReader) -> Iterator[Step]:
        def note(file: int, found: Sequence[Fault] | CheckpointError) -> None:
            if isinstance(found, CheckpointError):  # it could not be read, and may be whole
                self.problems.append(found)
            elif found:
                self.damaged.setdefault(stored, {}).setdefault(reader, []).append(found)
            else:
                self.files, self.bytes = self.files + 1, self.bytes + reader.manifest.files[file].size

        for file in range(reader.grid.file_count):
            only_size = self._quick and (reader.store.location, reader.file_path(file)) not in self._suspects
            key = (file_key(reader, file), "size") if only_size else file_key(reader, file)
            yield from self._once(key, partial(_faults, reader, file, only_size), partial(note, file))

    def _once(
        self, key: Hashable, task: Callable[[Meter], Any], use: Callable[[Any], object]
    ) -> Iterator[Step]:
        def remember(result: Any) -> None:
            self._checked[key] = result
            use(result)

        if key in self._checked:
            use(self._checked[key])
        else:
            yield task, remember

    def _rule_steps(self, stored: StoredEntry, opened: Set[str]) -> Iterator[Step]:
        """`opened` has the entry's arrays whose manifests are all intact."""
        add = self.problems.extend
        if PATCH_ROWS in stored.readers:
            yield partial(_broken_rules, stored.patch_rows().check, (Rule.PATCH_ROWS,)), add
        for splice in stored.own.delta.spliced if stored.own.delta else ():
            if splice.array in opened:
                yield partial(_broken_rules, stored.splice_runs(splice).check, (Rule.SPLICE_RUNS,)), add
        paths = list(filter(stored.entry.row_space.owns, stored.entry.arrays))
        if opened >= set(paths) and (row_ids := stored.row_ids()):
            places = tuple(
                (each.store.location, each.path) for path in paths for each in stored.readers_of(path)
            )
            for check, rules in row_ids.checks():
                key = places, rules, repr(stored.entry.row_space)
                yield from self._once(key, partial(_broken_rules, check, rules), add)


def _faults(reader: ArrayReader, file: int, only_size: bool, meter: Meter) -> list[Fault] | CheckpointError:
    try:
        if not only_size:
            return reader.faults(file)
        reader.check_size(file)
        return []
    except InvalidCheckpointError as error:
        return [Fault(error, reader.grid.file_box(file).rows)]
    except CheckpointError as error:
        return error
    finally:
        meter.advance(reader.grid.file_box(file).volume * reader.itemsize)


def _record_problems(state: StoredState, name: str, _: Meter) -> list[CheckpointError]:
    path = state.listings[state.manifest.rank_values[name].key].path
    try:
        for rank in range(state.manifest.world_size):
            state.rank_value(name, rank)
    except CheckpointError as error:
        # Damage to a file is reported by that file's own check, but a failed read leaves them unchecked.
        return [error] if error.file == f"{path}/value" or isinstance(error, StorageError) else []
    return []


def _broken_rules(check: Callable[[], None], rules: Sequence[Rule], _: Meter) -> list[CheckpointError]:
    try:
        check()
    except CheckpointError as error:
        # Damage to a file is reported by that file's own check.
        return [error] if error.rule in rules or not isinstance(error, InvalidCheckpointError) else []
    return []
