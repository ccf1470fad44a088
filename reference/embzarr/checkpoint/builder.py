"""Write entries from their chunk files up to their manifests, and whole checkpoints in one process."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Self

from embzarr.array.codecs import check_compression
from embzarr.array.source import ArraySource
from embzarr.array.writer import Appender, ArrayPlan, write_file
from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, UsageError
from embzarr.format import dtypes
from embzarr.format.array_manifest import FileRecord
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, STATE, TABLES, Entry, parse_entry
from embzarr.format.grid import Grid, plain_grid
from embzarr.format.names import Folders
from embzarr.format.root import Listing, Root, RunRecord, index_bytes, parse_index, parse_state
from embzarr.format.state import JobState
from embzarr.parallel import Meter, run_tasks
from embzarr.storage import Location, open_store
from embzarr.storage.base import Draft

FileRecords = Mapping[str, Sequence[FileRecord]]
"""The files of each of an entry's arrays, by its path."""
_CHUNK_BYTES = range(2**10, 2**16 + 1)


def new_save_id() -> str:
    return secrets.token_hex(16)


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
    draft: Draft, save_id: str, run: RunRecord, listings: Sequence[Listing], state: JobState | None
) -> bytes:
    """Write the run and the indexes, and return the root that commits them."""
    children = {"run": _put(draft, "run", run.to_bytes(save_id))}
    for section in (TABLES, DENSE):
        data = index_bytes(listing for listing in listings if listing.section == section)
        parse_index(data, section)  # never commit an index that is past the limits
        children[section] = _put(draft, section, data)
    if state and state.names:
        parse_state(data := index_bytes((listing for listing in listings if listing.section == STATE), state))
        children[STATE] = _put(draft, STATE, data)
    return Root(save_id, children).to_bytes()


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


class Builder:
    """Builds a checkpoint entry by entry. Leaving the `with` block commits; an exception discards it."""

    def __init__(
        self,
        path: Location,
        run: RunRecord,
        *,
        state: JobState | None = None,
        compression: str | None = None,
        expected: Iterable[tuple[str, str]] = (),
        meter: Meter | None = None,
        discard_incomplete: bool = False,
        chunk_bytes: int | None = None,
    ) -> None:
        """
        Args:
            state: The job's named objects, whose entries must be among those written.
            expected: The section and short name of the entries to come, where those are known.
        """
        check_compression(compression)
        self._chunk_bytes = checked_chunk_bytes(chunk_bytes)
        self._run, self._state, self._save_id = run, state, new_save_id()
        self._draft = open_store(path).draft(self._save_id, discard_incomplete)
        self._compression, self._meter = compression, meter or Meter(None)
        self._folders = EntryFolders(expected)
        self._listings: dict[str, Listing | None] = {}
        self._refusal: str | None = "use the writer in a `with` block"
        self._entered = False
        self._root = b""

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("a writer can be used only once")
        self._draft.begin()
        self._entered, self._refusal = True, None
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:
                with self.writing():
                    self._draft.commit(self._root or self._write_top())
        finally:
            self._refusal = "the writer is closed"
            self._draft.abort()  # nothing is left to remove after a commit

    def finish(self) -> Tree:
        """End the writing, and open the checkpoint as it will be committed, for a last check."""
        with self.writing():
            self._root = self._write_top()
            return Tree(self._draft.readable(), self._root)

    def _write_top(self) -> bytes:
        listings = [listing for listing in self._listings.values() if listing]
        return write_top(self._draft, self._save_id, self._run, listings, self._state)

    def write(self, entry: Entry, sources: Mapping[str, ArraySource]) -> None:
        """`sources` has one for each of `entry.arrays`."""
        writer = self._writer(entry, self.reserve(entry))
        files = [(name, file) for name, plan in writer.plans.items() for file in range(plan.grid.file_count)]
        records: dict[str, dict[int, FileRecord]] = {name: {} for name in writer.plans}

        def write(name: str, file: int) -> None:
            records[name][file] = write_file(
                self._draft, writer.plans[name], file, sources[name], self._meter
            )

        with self.writing():
            run_tasks(partial(write, name, file) for name, file in files)
            self._write_manifests(writer, records)

    def _writer(self, entry: Entry, folder: str) -> EntryWriter:
        grids = plain_grids(entry, self._chunk_bytes)
        return EntryWriter(self._draft, entry, folder, self._compression, grids.values())

    def reserve(self, entry: Entry) -> str:
        """Check an entry, and give it its folder and its place in the index."""
        if self._refusal or self._root:
            raise UsageError(self._refusal or "the checkpoint is finished")
        check_entry(entry)
        folder = self._folders.assign(entry)
        self._listings[entry.key] = None
        return folder

    @contextmanager
    def appending(self, entry: Entry, folder: str) -> Iterator[Callable[[str, NDArray], None]]:
        """Write an entry whose rows arrive in order. The function takes an array's path and its next rows."""
        writer = self._writer(entry, folder)
        appenders = {name: Appender(self._draft, plan) for name, plan in writer.plans.items()}
        try:
            yield partial(self._append, appenders)
            with self.writing():
                self._write_manifests(
                    writer, {name: appender.records for name, appender in appenders.items()}
                )
        finally:
            for appender in appenders.values():
                appender.close()

    def _append(self, appenders: Mapping[str, Appender], name: str, rows: NDArray) -> None:
        with self.writing():
            appenders[name].append(rows)

    def _write_manifests(self, writer: EntryWriter, records: Mapping[str, Mapping[int, FileRecord]]) -> None:
        in_order = {name: [files[file] for file in sorted(files)] for name, files in records.items()}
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
