"""The rewrite engine for one checkpoint: a `Rewrite` says what changes, and tasks write the new files."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource, Zeroed
from embzarr.checkpoint import sums
from embzarr.checkpoint.bases import named_as_base
from embzarr.checkpoint.builder import Builder, Encoding, Sources
from embzarr.checkpoint.deltas import Version, cut_down, version_in
from embzarr.checkpoint.tasks import CopyTask, JointSource, Target
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.checkpoint.work import Work
from embzarr.errors import CheckpointError, UnsupportedError, raise_first
from embzarr.format.entries import Entry
from embzarr.format.ranges import RowRanges
from embzarr.format.root import Listing, RunRecord
from embzarr.format.rules import Rule
from embzarr.format.state import JobState
from embzarr.messages import Note
from embzarr.parallel import BUSY_THREADS
from embzarr.storage.base import Store
from embzarr.workers import Step, Workers

_ENTRIES_AT_A_TIME = 64
_NONE: Mapping[str, Any] = {}


class Change(NamedTuple):
    """What becomes of an entry. Each array that is not named stays as it is."""

    entry: Entry
    new: Sources = _NONE
    zeroed: Mapping[str, RowRanges] = _NONE


@dataclass
class Contents:
    """What becomes of a checkpoint. All that it leaves out is never read, and so may be damaged."""

    run: RunRecord
    state: JobState
    listings: list[Listing]
    change: Callable[[StoredEntry], Change] = lambda stored: Change(stored.entry)
    replaced: dict[str, Change] = field(default_factory=dict)
    """By key, entries whose change is known in advance."""
    has_optimizers: bool = True

    @classmethod
    def of(cls, tree: Tree) -> "Contents":
        state, in_state = tree.state()
        return cls(tree.run(), state, tree.listings() + in_state)

    def change_of(self, stored: StoredEntry) -> Change:
        return self.replaced.get(stored.entry.key) or self.change(stored)


class NewBase(NamedTuple):
    """What a rewritten delta takes arrays from."""

    tree: Tree
    is_alike: bool = True
    """The same rewrite has made it from the original's own base, so nothing need be read to compare them."""


class Rewrite:
    """What a command does to each checkpoint. This one, `copy`, changes nothing."""

    operation = "copy"
    """Recorded in the result."""
    options: Hashable = None
    """With `operation`, all that tells its work from other work."""
    encoding = Encoding(keeps_files=True)
    is_mirror = False
    """It may add to a run that it has made before, and goes on past a damaged checkpoint."""
    base: NewBase | None = None
    """One that the user has named."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.notes: list[Note] = []

    def open(self, copies: Sequence[Store]) -> Tree:
        return open_with_hints(copies[0])

    def prepare(self, trees: Sequence[Tree]) -> None:
        """It is shown every checkpoint, the newest first, before anything is written."""

    def changes(self, tree: Tree) -> bool:
        """If not, the checkpoint's files are copied as they are, and it keeps its root."""
        return True

    def contents(self, tree: Tree) -> Contents:
        return Contents.of(tree)

    def makes_archive(self, tree: Tree) -> bool:
        return sums.is_archive(tree)

    def documents(self, tree: Tree) -> dict[str, bytes]:
        """Those of an archive that is copied as it is."""
        raise_first(sums.document_problems(tree))
        return sums.stored_documents(tree)

    def threads(self, *stores: Store) -> int:
        """One for each core and one to wait for the disk. More only help where they wait for a network."""
        return max([BUSY_THREADS + 1, *(store.threads for store in stores if store.is_networked)])

    def check(self, tree: Tree, written: Tree, builder: Builder) -> None:
        """A last look at a new checkpoint, before it is committed."""

    def recall(self, tree: Tree, written: Store) -> None:
        """Put into the report what an earlier attempt did to a checkpoint, which it has left in `written`."""
        if self.changes(tree):
            self.contents(tree)


def check_is_known(tree: Tree) -> None:
    if tree.root.is_newer:
        message = f"the source has format {tree.root.version}, whose new fields a rewrite would drop"
        raise UnsupportedError(f"{message}; upgrade embzarr", rule=Rule.REWRITE_MINOR)


def entries_of(tree: Tree, listings: Sequence[Listing]) -> Iterator[StoredEntry]:
    """A few at a time, as the shard lists of many tables can be large."""
    for start in range(0, len(listings), _ENTRIES_AT_A_TIME):
        yield from tree.entries(listings[start : start + _ENTRIES_AT_A_TIME], tree.store.threads_for_small_io)


class Engine:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._workers = rewrite, rewrite.workers
        self._contents: dict[str, Contents] = {}

    def contents(self, tree: Tree) -> Contents:
        """The last few are kept, so that a base's serve all of its deltas."""
        found = self._contents.pop(tree.root_sha256, None) or self._rewrite.contents(tree)
        self._contents = dict(list(self._contents.items())[-2:]) | {tree.root_sha256: found}
        return found

    def size(self, tree: Tree, stays_delta: bool) -> int:
        """About what the meter will be told of."""
        contents = self.contents(tree)
        entries = entries_of(tree, contents.listings)
        if stays_delta:
            return sum(each.own.decoded_bytes for each in entries)
        if not contents.has_optimizers:
            entries = (each.without_optimizer() for each in entries)
        return sum(each.entry.decoded_bytes for each in entries)

    def write(self, tree: Tree, destination: Store, base: NewBase | None, is_of_run: bool) -> None:
        rewrite, named = self._rewrite, tree.run().base
        base_sha256 = base.tree.root_sha256 if base else None
        work = Work(destination, (rewrite.operation, rewrite.options, tree.root_sha256, base_sha256))
        if not rewrite.changes(tree) and (not named or _is_there(destination, tree)):
            self._duplicate(tree, work)
        else:
            self._rebuild(tree, work, base, is_of_run)

    def _duplicate(self, tree: Tree, work: Work) -> None:
        documents = self._rewrite.documents(tree) if self._rewrite.makes_archive(tree) else {}
        with work:
            steps = _copying_steps(
                tree.showing_manifests(work.draft.put), Target(work.draft, work.is_resumed)
            )
            self._workers.run(steps, self._rewrite.threads(tree.store, work.store))
            for path, data in documents.items():
                work.draft.put(path, data)
            work.commit(tree.root_bytes)

    def _rebuild(self, tree: Tree, work: Work, base: NewBase | None, is_of_run: bool) -> None:
        rewrite, contents = self._rewrite, self.contents(tree)
        is_archive = rewrite.makes_archive(tree)
        builder = Builder(
            work,
            _new_record(tree, contents.run, rewrite.operation, is_archive, is_of_run),
            state=contents.state,
            encoding=replace(rewrite.encoding, is_hashed=is_archive),
            expected=[(listing.section, listing.name) for listing in contents.listings],
            workers=self._workers,
        )
        if base:
            builder.base = named_as_base(base.tree, work.store)
        if is_of_run and tree.run().base:  # a manager tells a delta by this
            builder.run = replace(builder.run, base=builder.base)
        entries = (self._rewritten(stored, contents, base) for stored in entries_of(tree, contents.listings))
        with builder:
            builder.write_all(entries, rewrite.threads(tree.store, work.store))
            written = builder.finish()
            if base:  # a draft may lie elsewhere than its checkpoint will, and so cannot find its base
                written.base = base.tree
            rewrite.check(tree, written, builder)
            if is_archive:
                for path, data in sums.own_documents(written).items():
                    work.draft.put(path, data)

    def _rewritten(
        self, stored: StoredEntry, contents: Contents, base: NewBase | None
    ) -> tuple[Entry, Sources]:
        change = contents.change_of(stored)
        if base and (theirs := self._base_version(stored, base)):
            return cut_down(_version(stored, change), theirs, stored if base.is_alike else None)
        return change.entry, _sources(stored, change)

    def _base_version(self, stored: StoredEntry, base: NewBase) -> Version | None:
        if not base.is_alike:
            return version_in(base.tree, stored.entry)
        if (stored.entry.section, stored.entry.key) not in base.tree.by_key:
            return None
        stored.tree.open_bases([stored])
        old = stored.base
        return _version(old, self.contents(old.tree).change_of(old)) if old else None


def _sources(stored: StoredEntry, change: Change) -> dict[str, ArraySource | JointSource]:
    def source(path: str) -> ArraySource | JointSource:
        if path in change.new:
            return change.new[path]
        array, rows = stored.array(path), change.zeroed.get(path)
        return Zeroed(array, rows) if rows else array

    return {path: source(path) for path in change.entry.arrays}


def _version(stored: StoredEntry, change: Change) -> Version:
    sources = _sources(stored, change)
    apart = {
        path: each.alone(path) if isinstance(each, JointSource) else each for path, each in sources.items()
    }
    kept = {path: change.zeroed.get(path, RowRanges()) for path in sources if path not in change.new}
    return Version(change.entry, apart, kept)


def _is_there(destination: Store, delta: Tree) -> bool:
    """Whether the delta would find its base from its new place."""
    named = delta.run().base
    assert named
    with suppress(CheckpointError):
        return Tree(destination.relative(named.path)).root_sha256 == named.sha256
    return False


def _new_record(tree: Tree, old: RunRecord, operation: str, is_archive: bool, is_of_run: bool) -> RunRecord:
    """Alone, it is no manager's to delete. In a run it keeps its place and its history."""
    assert old.origin
    source = old.origin._replace(sha256=tree.root_sha256, operation=operation)
    alone = RunRecord(old.step, old.metadata, old.extra_state, run_id=old.run_id, lost=old.lost)
    return replace(old if is_of_run else alone, base=None, damaged=(), source=source, is_archive=is_archive)


def _copying_steps(tree: Tree, target: Target) -> Iterator[Step]:
    """To read a manifest of `tree` is to copy it."""
    tree.run()
    unknown = [name for name in tree.root.children if name not in tree.nodes]
    for stored in entries_of(tree, tree.all_listings()):
        known = {*stored.own.groups, *stored.own.arrays}
        unknown += [f"{stored.path}/{name}" for name in stored.children if name not in known]
        for name in stored.own.groups:
            tree.check_group(stored, name)
        tree.open_arrays([(stored, name) for name in stored.own.arrays], tree.store.threads_for_small_io)
        for reader in stored.readers.values():
            for file in range(reader.grid.file_count):
                yield CopyTask(target, reader.path, file, reader), lambda _: None
    if unknown:
        raise UnsupportedError("this release does not know this part, and so cannot copy it", file=unknown[0])
