"""The rewrite engine: entries of an `Original` pass through a `Rewrite`, and tasks write the new files."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from embzarr.array.codecs import check_compression
from embzarr.array.source import ArraySource
from embzarr.checkpoint.bases import named_as_base
from embzarr.checkpoint.builder import (
    EntryFolders,
    EntryWriter,
    check_entry,
    checked_chunk_bytes,
    new_save_id,
    plain_grids,
    write_top,
)
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.errors import InvalidCheckpointError, StorageError, UnsupportedError, UsageError
from embzarr.format.array_manifest import ArrayManifest, FileRecord
from embzarr.format.entries import OPTIMIZER_PREFIX, Entry
from embzarr.format.root import Listing, RunRecord
from embzarr.format.rules import Rule
from embzarr.format.state import MODEL, STATE_DICT, JobState
from embzarr.parallel import Meter, run_tasks
from embzarr.rewrite.deltas import Version, cut_down
from embzarr.rewrite.tasks import CopyTask, FileTask, JointSource, JointTask, TaskResult
from embzarr.storage import Location, open_store

NewSources = Mapping[str, ArraySource | JointSource]
Rewrite = Callable[[Entry, Mapping[str, ArraySource]], tuple[Entry, NewSources] | None]
"""From an entry and the source of each of its arrays to new ones, or to None, which drops the entry."""

_MODEL_STATE = (MODEL, STATE_DICT)
"""The state that belongs to the weights: what modules keep beside them, and their own keys for them."""


def unchanged(entry: Entry, sources: Mapping[str, ArraySource]) -> tuple[Entry, NewSources]:
    return entry, sources


class Original:
    """The part of a checkpoint that is rewritten. The rest is never read, so it may be damaged."""

    def __init__(self, source: Location, weights_only: bool = False, discard_state: bool = False) -> None:
        """The options are as for `archive`."""
        self.tree = open_with_hints(open_store(source))
        if self.tree.root.is_newer:
            message = f"the source has format {self.tree.root.version}, whose new fields a rewrite would drop"
            raise UnsupportedError(f"{message}; upgrade embzarr", rule=Rule.REWRITE_MINOR)
        self.run, self.listings = self.tree.run(), self.tree.listings()
        self.weights_only = weights_only or discard_state
        if self.weights_only:
            self.listings = [each for each in self.listings if not each.key.startswith(OPTIMIZER_PREFIX)]
            self.state, in_state = (JobState(), []) if discard_state else self._model_state()
        else:
            self.state, in_state = self.tree.state()
        self.listings += in_state

    def _model_state(self) -> tuple[JobState, list[Listing]]:
        try:
            state, listings = self.tree.state()
        except InvalidCheckpointError as error:
            error.message += (
                "; a part of the model, such as modules' extra state, may be in it. To copy the weights "
                "without that, archive with discard_state=True"
            )
            raise
        kept = replace(
            state,
            values={name: value for name, value in state.values.items() if name in _MODEL_STATE},
            rank_values={name: value for name, value in state.rank_values.items() if name in _MODEL_STATE},
        )
        keys = {key for name in kept.names for key in kept.keys_of(name)}
        return kept, [each for each in listings if each.key in keys]

    def entries(self) -> Iterator[StoredEntry]:
        """Read afresh each time, as the shard lists of many tables can be large."""
        return (self.chosen(self.tree.entry(listing)) for listing in self.listings)

    def chosen(self, stored: StoredEntry) -> StoredEntry:
        if not self.weights_only:
            return stored
        return stored.with_entry(replace(stored.entry, optimizer=None, has_extended_state=False))

    def check_is_outside(self, location: str) -> None:
        for tree in [self.tree, self.tree.base] if self.run.base else [self.tree]:
            if f"{location}/".startswith(f"{tree.store.location}/"):
                raise UsageError("the destination must lie outside the source, which never changes")


class NewBase(NamedTuple):
    """What a rewritten delta takes arrays from."""

    tree: Tree
    is_alike: bool
    """The same rewrite has made it from the original's own base, so nothing need be read to compare them."""


class Rewriter:
    """Makes a new checkpoint, which is discarded unless it is committed within the `with` block.

    Run every one of `tasks`, anywhere and in any order, and `add` the results; `run` does so on threads.
    Then `finish`, and give the root to `draft.commit`.
    """

    def __init__(
        self,
        original: Original,
        destination: Location,
        rewrite: Rewrite,
        *,
        compression: str | None = None,
        chunk_bytes: int | None = None,
        read_back: bool = False,
        base: NewBase | None = None,
    ) -> None:
        """With `read_back`, each file that is copied is also read back, compared and hashed."""
        check_compression(compression)
        self._compression, self._chunk_bytes = compression, checked_chunk_bytes(chunk_bytes)
        self._original, self._rewrite, self._read_back = original, rewrite, read_back
        self.store, self._save_id = open_store(destination), new_save_id()
        original.check_is_outside(self.store.location)
        self._base, self._named_base = base, base and named_as_base(base.tree, self.store)
        self._uses_base = False
        self.draft = self.store.draft(self._save_id)
        self.draft.allow_repeated_files()
        self.manifests: dict[str, ArrayManifest] = {}
        """By path, for the arrays of the entries that are finished."""
        self.summaries: dict[str, dict[int, Any]] = {}
        """What each task of a `JointSource` found, by the entry's key and the task's first row."""
        self._records: dict[str, dict[int, FileRecord]] = {}
        self._unfinished: dict[str, EntryWriter] = {}
        self._listings: dict[str, Listing | None] = {}
        self._is_planned = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.draft.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self.draft.abort()  # nothing is left to remove after a commit

    def run(self, meter: Meter, threads: int) -> None:
        def run_one(task: FileTask) -> None:
            self.add(task(meter))

        run_tasks((partial(run_one, task) for task in self.tasks()), threads)

    def tasks(self) -> Iterator[FileTask]:
        """An entry is read only once its tasks are asked for, so few are in memory at a time."""
        folders = EntryFolders((listing.section, listing.name) for listing in self._original.listings)
        for stored in self._original.entries():
            if rewritten := self._rewritten(stored):
                entry, sources = rewritten
                check_entry(entry)
                self._uses_base |= bool(entry.delta)
                yield from self._tasks_of(entry, folders.assign(entry), sources)
        self._is_planned = True

    def _rewritten(self, stored: StoredEntry) -> tuple[Entry, NewSources] | None:
        base = self._base_version(stored)
        if not base:
            return self._rewrite(stored.entry, stored.arrays())
        new = self._version(stored)
        return new and cut_down(new, base, stored)

    def _version(self, stored: StoredEntry) -> Version | None:
        if not (rewritten := self._rewrite(stored.entry, arrays := stored.arrays())):
            return None
        entry, sources = rewritten
        has_own_ids = all(
            sources.get(path) is each for path, each in arrays.items() if stored.entry.row_space.owns(path)
        )
        apart = {
            path: each.alone(path) if isinstance(each, JointSource) else each
            for path, each in sources.items()
        }
        return Version(entry, apart, has_own_ids)

    def _base_version(self, stored: StoredEntry) -> Version | None:
        name = stored.entry.section, stored.entry.key
        if not self._base or not (listing := self._base.tree.by_key.get(name)) or listing.unknown_features:
            return None
        if not self._base.is_alike:
            theirs = self._base.tree.entry(listing)
            return Version(theirs.entry, theirs.arrays())
        self._original.tree.open_bases([stored])
        return self._version(self._original.chosen(stored.base)) if stored.base else None

    def _tasks_of(self, entry: Entry, folder: str, sources: NewSources) -> Iterator[FileTask]:
        grids = plain_grids(entry, self._chunk_bytes)
        joint_sources = dict.fromkeys(each for each in sources.values() if isinstance(each, JointSource))
        for joint in joint_sources:
            grids |= joint.grids(grids)
        writer = EntryWriter(self.draft, entry, folder, self._compression, grids.values())
        self._listings[entry.key], self._unfinished[entry.key] = None, writer
        self._records.update({plan.path: {} for plan in writer.plans.values()})
        self._finish_if_written(entry.key)  # an empty entry has no file
        for joint in joint_sources:
            plans = {name: plan for name, plan in writer.plans.items() if sources[name] is joint}
            yield from JointTask.split(self.draft, entry.key, plans, joint)
        for name, plan in writer.plans.items():
            if isinstance(source := sources[name], ArraySource):
                for file in range(plan.grid.file_count):
                    yield CopyTask(self.draft, entry.key, plan, file, source, self._read_back)

    def add(self, result: TaskResult) -> None:
        """A result may come twice. The last one that an entry lacks has its manifests written."""
        with self._lock:
            for (path, file), record in result.files.items():
                if self._records[path].setdefault(file, record) != record:
                    raise StorageError(f"a task that ran twice wrote different files in {path}")
            if result.summaries:
                self.summaries.setdefault(result.key, {}).update(result.summaries)
        self._finish_if_written(result.key)

    def _finish_if_written(self, key: str) -> None:
        with self._lock:
            writer = self._unfinished.get(key)
            if not writer or any(
                len(self._records[p.path]) < p.grid.file_count for p in writer.plans.values()
            ):
                return
            del self._unfinished[key]
        records = {}
        for name, plan in writer.plans.items():
            records[name] = [self._records[plan.path][file] for file in range(plan.grid.file_count)]
            self.manifests[plan.path] = plan.manifest(records[name])
        self._listings[key] = writer.write_manifests(records)

    def finish(self) -> bytes:
        """Write the run and the indexes, and return the root that commits them."""
        listings = [listing for listing in self._listings.values() if listing]
        if not self._is_planned or len(listings) < len(self._listings):
            raise UsageError("nothing was committed, because the results of some tasks are missing")
        old = self._original.run
        run = RunRecord(old.step, old.metadata, old.extra_state, run_id=old.run_id, source=old.origin)
        run = replace(run, base=self._named_base if self._uses_base else None)
        return write_top(self.draft, self._save_id, run, listings, self._original.state)
