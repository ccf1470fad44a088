"""Write entries from their chunk files up to their manifests, and whole checkpoints from their entries."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Self

from embzarr.array.codecs import check_compression
from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, Zeroed
from embzarr.array.writer import Appender, ArrayPlan
from embzarr.checkpoint.tasks import (
    ChunkFiles,
    CopyTask,
    EncodeTask,
    JointSource,
    JointTask,
    Target,
    Written,
    files_of,
)
from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.work import Work
from embzarr.errors import CheckpointError, UsageError
from embzarr.format import dtypes
from embzarr.format.array_manifest import FileRecord
from embzarr.format.delta import Base
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, STATE, TABLES, Entry, FirstAxis, parse_entry
from embzarr.format.geometry import Box
from embzarr.format.grid import Grid, plain_grid
from embzarr.format.names import Folders
from embzarr.format.root import Listing, Origin, Root, RunRecord, index_bytes, parse_index, parse_state
from embzarr.format.state import JobState
from embzarr.messages import listed
from embzarr.parallel import THREADS
from embzarr.storage import Location, open_store
from embzarr.storage.base import Draft
from embzarr.workers import Step, Workers

FileRecords = Mapping[str, Sequence[FileRecord]]
"""The files of each of an entry's arrays, by its path."""
Sources = Mapping[str, ArraySource | JointSource]
"""One for each of an entry's arrays."""
_CHUNK_BYTES = range(2**10, 2**16 + 1)


class EntryFolders:
    """Gives each entry its folder, and refuses a key that is taken."""

    def __init__(self, expected: Iterable[tuple[str, str]] = ()) -> None:
        """`expected` has the section and short name of entries known in advance."""
        known = list(expected)
        self._folders = {
            section: Folders(name for its_section, name in known if its_section == section)
            for section in (TABLES, DENSE, STATE)
        }
        self._keys: set[str] = set()

    def assign(self, entry: Entry) -> str:
        keys = [entry.key, *entry.aliases]
        if len(set(keys)) != len(keys) or self._keys.intersection(keys):
            raise UsageError("this key, or an alias of it, is used twice", table=entry.key)
        self._keys.update(keys)
        return self._folders[entry.section].assign(entry.key, entry.short_name)


def check_entry(entry: Entry) -> None:
    """Refuse, before any data is written, an entry that a reader would refuse."""
    try:
        parse_entry(entry.to_bytes(dict.fromkeys([*entry.groups, *entry.arrays], "0" * 64)), entry.section)
    except CheckpointError as error:
        where = f" ({error.json_path.removeprefix('$.attributes.embzarr.')})" if error.json_path else ""
        raise UsageError(error.message + where, rule=error.rule, table=entry.key) from None


class EntryWriter:
    """Lays out one entry's arrays, and writes its manifests once some process has written their files."""

    def __init__(
        self,
        draft: Draft,
        entry: Entry,
        folder: str,
        compression: str | None,
        grids: Iterable[Grid],
    ) -> None:
        """`grids` are in the order of the entry's arrays."""
        self.entry, self._draft, self._folder = entry, draft, folder
        self._path = f"{entry.section}/{folder}"
        self.plans = {
            name: ArrayPlan(f"{self._path}/{name}", spec, grid, compression)
            for (name, spec), grid in zip(entry.arrays.items(), grids, strict=True)
        }

    def write_manifests(self, records: FileRecords) -> Listing:
        entry = self.entry
        documents = dict.fromkeys(entry.groups, PLAIN_GROUP)
        documents |= {name: plan.manifest(records[name]).to_bytes() for name, plan in self.plans.items()}
        children = {name: _put(self._draft, f"{self._path}/{name}", data) for name, data in documents.items()}
        return Listing.of(entry, self._folder, _put(self._draft, self._path, entry.to_bytes(children)))


def write_top(
    draft: Draft, origin: Origin, run: RunRecord, listings: Sequence[Listing], state: JobState | None
) -> bytes:
    """Write the run and the indexes, and return the root that commits them."""
    children = {"run": _put(draft, "run", run.to_bytes(origin))}
    for section in (TABLES, DENSE):
        data = index_bytes(listing for listing in listings if listing.section == section)
        parse_index(data, section)  # never commit an index that is past the limits
        children[section] = _put(draft, section, data)
    if state and state.names:
        data = index_bytes((listing for listing in listings if listing.section == STATE), state)
        parse_state(data)
        children[STATE] = _put(draft, STATE, data)
    return Root(origin.save_id, children).to_bytes()


def _put(draft: Draft, path: str, manifest: bytes) -> str:
    draft.put(f"{path}/{MANIFEST_NAME}", manifest)
    return digest(manifest)


def checked_chunk_bytes(size: object) -> int | None:
    if size is None:
        return None
    if not isinstance(size, Integral) or int(size) not in _CHUNK_BYTES:
        limits = f"from {_CHUNK_BYTES[0]:,} to {_CHUNK_BYTES[-1]:,}"
        raise UsageError(f"chunk_bytes= must be a whole number {limits}, not {size!r:.80}")
    return int(size)


def plain_grids(entry: Entry, chunk_bytes: int | None) -> dict[str, Grid]:
    """For each of the arrays of an entry whose files follow no shards."""
    return {
        name: plain_grid(spec.stored_shape, dtypes.stored(spec.dtype).itemsize, chunk_bytes)
        for name, spec in entry.arrays.items()
    }


@dataclass(frozen=True)
class Encoding:
    """How new chunk files are made."""

    compression: str | None = None
    chunk_bytes: int | None = None
    keeps_files: bool = False
    """A stored array keeps its own layout, so that its unchanged files are copied as they are."""
    is_hashed: bool = False

    def __post_init__(self) -> None:
        check_compression(self.compression)
        object.__setattr__(self, "chunk_bytes", checked_chunk_bytes(self.chunk_bytes))


class Done(NamedTuple):
    """The arrays of an entry whose files others have written."""

    grids: Mapping[str, Grid]
    """By the array's path in its entry."""
    files: ChunkFiles


class Builder:
    """Builds a checkpoint entry by entry. Leaving the `with` block commits; an exception discards it."""

    def __init__(
        self,
        place: Location | Work,
        run: RunRecord,
        *,
        state: JobState | None = None,
        encoding: Encoding | None = None,
        expected: Iterable[tuple[str, str]] = (),
        workers: Workers | None = None,
    ) -> None:
        """
        Args:
            state: The job's named objects, whose entries must be among those written.
            expected: The section and short name of the entries to come, where those are known.
        """
        self.work = place if isinstance(place, Work) else Work(open_store(place))
        self.run, self.state, self.encoding = run, state, encoding or Encoding()
        self.workers = workers or Workers()
        self.base: Base | None = None
        """What the run names, if an entry turns out to need it."""
        self.files: ChunkFiles = {}
        """Those that tasks have read back and hashed."""
        self.axes: dict[str, FirstAxis] = {}
        self.summaries: dict[str, list[Any]] = {}
        """By the entry's key, what each task of a `JointSource` found."""
        self._folders = EntryFolders(expected)
        self._listings: dict[str, Listing | None] = {}
        self._refusal: str | None = "use the writer in a `with` block"
        self._entered = False
        self._root = b""

    @property
    def target(self) -> Target:
        return Target(self.work.draft, self.work.is_resumed, self.encoding.is_hashed)

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("a writer can be used only once")
        self.work.__enter__()
        self._entered, self._refusal = True, None
        return self

    def __exit__(self, *failure: Any) -> None:
        with ExitStack() as ending:
            ending.callback(setattr, self, "_refusal", "the writer is closed")
            if failure[0]:
                self.work.__exit__(*failure)
                return
            ending.push(self.work.__exit__)
            with self.writing():
                self.work.commit(self._root or self._write_top())

    def finish(self) -> Tree:
        """End the writing, and open the checkpoint as it will be committed, for a last check."""
        with self.writing():
            self._root = self._write_top()
            return Tree(self.work.draft.readable(), self._root)

    def check_base(self) -> None:
        """End the writing of a delta, whose base may have been deleted or replaced meanwhile."""
        if self.run.base:
            written = self.finish()
            written.check_sizes(written.open_all(written.entries(written.all_listings())))

    def _write_top(self) -> bytes:
        if unwritten := [key for key, listing in self._listings.items() if not listing]:
            raise UsageError(f"nothing was committed, because {listed(unwritten)} was not finished")
        listings = [listing for listing in self._listings.values() if listing]
        return write_top(self.work.draft, self.work.origin, self.run, listings, self.state)

    def write(
        self, entry: Entry, sources: Sources, folder: str | None = None, done: Done | None = None
    ) -> None:
        """`folder` is what `reserve` gave, and `done` has any arrays that others have written there."""
        steps = self._steps(entry, folder or self.reserve(entry), sources, done or Done({}, {}))
        is_in_order = any(
            isinstance(each, ArraySource) and each.is_read_in_order for each in sources.values()
        )
        with self.writing():
            self.workers.run(steps, 1 if is_in_order else THREADS)

    def write_all(self, entries: Iterable[tuple[Entry, Sources]], threads: int = THREADS) -> None:
        """An entry is taken only once its tasks are needed, so few are in memory at a time."""
        steps = (
            step
            for entry, sources in entries
            for step in self._steps(entry, self.reserve(entry), sources, Done({}, {}))
        )
        with self.writing():
            self.workers.run(steps, threads)

    def reserve(self, entry: Entry) -> str:
        """Check an entry, and give it its folder and its place in the index."""
        if self._refusal or self._root:
            raise UsageError(self._refusal or "the checkpoint is finished")
        check_entry(entry)
        folder = self._folders.assign(entry)
        self._listings[entry.key], self.axes[entry.key] = None, FirstAxis.of(entry)
        if entry.delta and self.base:
            self.run = replace(self.run, base=self.base)
        return folder

    def _entry_writer(
        self, entry: Entry, folder: str, grids: Mapping[str, Grid] | None = None
    ) -> EntryWriter:
        chosen = plain_grids(entry, self.encoding.chunk_bytes) | dict(grids or {})
        return EntryWriter(self.work.draft, entry, folder, self.encoding.compression, chosen.values())

    def _steps(self, entry: Entry, folder: str, given: Sources, done: Done) -> Iterator[Step]:
        sources = {name: given[name] for name in entry.arrays if name not in done.grids}
        joints = dict.fromkeys(each for each in sources.values() if isinstance(each, JointSource))
        usual = plain_grids(entry, self.encoding.chunk_bytes)
        grids = {name: grid for joint in joints for name, grid in joint.grids(usual).items()}
        writer = self._entry_writer(entry, folder, {**grids, **done.grids})
        originals = {
            name: found for name, each in sources.items() if (found := self._original(entry, name, each))
        }
        writer.plans |= {
            name: ArrayPlan.of_copy(writer.plans[name].path, each.manifest)
            for name, each in originals.items()
        }
        files = dict(done.files)
        count = sum(plan.grid.file_count for plan in writer.plans.values())

        def add(written: Written) -> None:
            files.update(written.files)
            if self.encoding.is_hashed:
                self.files.update(written.files)
            if written.summary is not None:
                self.summaries.setdefault(entry.key, []).append(written.summary)
            if len(files) == count:
                self._write_manifests(writer, files)

        if len(files) == count:  # there is no task to wait for
            self._write_manifests(writer, files)
        for joint in joints:
            plans = {name: plan for name, plan in writer.plans.items() if sources.get(name) is joint}
            grid = next(iter(plans.values())).grid
            for slab in Box.whole(grid.shape).slabs(grid.file_shape[0]):
                yield JointTask(self.target, plans, slab.rows, joint), add
        for name, plan in writer.plans.items():
            source = sources.get(name)
            if not isinstance(source, ArraySource):
                continue
            for file in range(plan.grid.file_count):
                rows = plan.grid.file_box(file).rows
                has_new_zeros = isinstance(source, Zeroed) and source.rows.within(*rows)
                if name in originals and not has_new_zeros:
                    yield CopyTask(self.target, plan.path, file, originals[name]), add
                else:
                    yield EncodeTask(self.target, plan, file, source.only(*rows)), add

    def _original(self, entry: Entry, name: str, source: ArraySource | JointSource) -> ArrayReader | None:
        """The stored array whose layout one of ours keeps."""
        stored = source.source if isinstance(source, Zeroed) else source
        if (
            not self.encoding.keeps_files
            or not isinstance(stored, ArrayReader)
            or stored.spec != entry.arrays[name]
        ):
            return None
        can_encode = stored.manifest.crc_table and stored.grid.file_shape[1:] == stored.grid.chunk_shape[1:]
        return stored if stored is source or can_encode else None

    @contextmanager
    def appending(self, entry: Entry, folder: str) -> Iterator[Callable[[str, NDArray], None]]:
        """Write an entry whose rows arrive in order. The function takes an array's path and its next rows."""
        writer = self._entry_writer(entry, folder)
        appenders = {name: Appender(self.work.draft, plan) for name, plan in writer.plans.items()}
        try:
            yield partial(self._append, appenders)
            with self.writing():
                self._write_manifests(writer, files_of(appenders.values()))
        finally:
            for appender in appenders.values():
                appender.close()

    def _append(self, appenders: Mapping[str, Appender], name: str, rows: NDArray) -> None:
        with self.writing():
            appenders[name].append(rows)

    def _write_manifests(self, writer: EntryWriter, files: ChunkFiles) -> None:
        in_order = {
            name: [files[plan.path, file] for file in range(plan.grid.file_count)]
            for name, plan in writer.plans.items()
        }
        self._listings[writer.entry.key] = writer.write_manifests(in_order)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A caller who swallows a failed write must not get a checkpoint with a part missing."""
        if self._refusal:
            raise UsageError(self._refusal)
        try:
            yield
        except BaseException as error:
            self._refusal = f"nothing was committed, because an earlier write failed: {error}"
            raise
