"""Walk a checkpoint's manifests down from its root, checking each against its parent's digest."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from embzarr.array.patched import Patched, PatchRows
from embzarr.array.reader import ArrayReader, Home
from embzarr.array.source import ArraySource, Dequantized
from embzarr.array.spliced import Spliced, SpliceRuns
from embzarr.errors import CheckpointError, InvalidCheckpointError, locate
from embzarr.format import quantized
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.delta import PATCH_ROWS, Base, Splice
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, check_manifest_size, digest, parse_group
from embzarr.format.entries import (
    COLUMNS,
    DENSE,
    STATE,
    TABLES,
    Entry,
    TableEntry,
    parse_entry,
    sharding_of_type,
)
from embzarr.format.geometry import Shape
from embzarr.format.root import Listing, Root, RunRecord, parse_index, parse_state
from embzarr.format.row_space import IdMap
from embzarr.format.rules import MAX_MANIFEST_BYTES, MAX_SAFE_INTEGER, Rule
from embzarr.format.state import JobState
from embzarr.parallel import map_in_order, run_tasks
from embzarr.rows.id_map import StoredIdMap
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import IdSources, RowIds
from embzarr.storage.base import READ_FAILURES, Store, fail_reading

T = TypeVar("T")


FILES_OF_AN_ENTRY = 4
"""About how many a small one has."""


class Link(NamedTuple):
    """Leads to the manifest of the node at `path`."""

    path: str
    sha256: str
    parent: str = ""
    key: str = ""


class StoredFile(NamedTuple):
    path: str
    sha256: str | None
    """If that is recorded."""
    chunk_bytes: int = 0
    """Its size, if it is a chunk file."""


class StoredEntry:
    """An entry in a checkpoint. This is the one place that turns its stored arrays into values."""

    def __init__(self, tree: "Tree", own: Entry, path: str, children: Mapping[str, str]) -> None:
        self.tree, self.path, self.children = tree, path, children
        self.own = own
        """As its manifest has it. Its `arrays` are those in its own folder."""
        self.entry = replace(own, delta=None) if own.delta else own
        """As a full checkpoint would have it."""
        self.readers: dict[str, ArrayReader] = {}
        """Those of its own arrays whose manifests have been read."""
        self.base: StoredEntry | None = None
        """The base's entry, once something has needed it."""
        self._patch_rows: PatchRows | None = None
        self._splices: dict[str, SpliceRuns] = {}
        self._stand_ins: Mapping[str, ArraySource] = {}

    def with_entry(self, entry: Entry) -> "StoredEntry":
        """`entry` may lack some of the arrays, but must not have others."""
        result = copy.copy(self)
        result.entry = entry
        return result

    def with_arrays(self, sources: Mapping[str, ArraySource]) -> "StoredEntry":
        """With these in place of the arrays at their paths, for `array` and all that calls it."""
        result = copy.copy(self)
        result._stand_ins = {**self._stand_ins, **sources}
        return result

    def without_optimizer(self) -> "StoredEntry":
        return self.with_entry(replace(self.entry, optimizer=None))

    def without_shards(self) -> "StoredEntry":
        """For sending to other processes, as a table's list of shards is large."""
        result = copy.copy(self)
        if isinstance(self.entry, TableEntry) and isinstance(self.own, TableEntry):
            sharding = sharding_of_type(self.own.sharding.type)
            result.entry = replace(self.entry, sharding=sharding)
            result.own = replace(self.own, sharding=sharding)
        if self.base:
            result.base = self.base.without_shards()
        return result

    def reader(self, name: str) -> ArrayReader:
        """One of `own.arrays`."""
        if name not in self.readers:
            self.tree.open_arrays([(self, name)])
        return self.readers[name]

    def places_of(self, name: str) -> list[tuple["StoredEntry", str]]:
        """The stored arrays that one of `entry.arrays` is made from: any whole one, and then the others."""
        delta = self.own.delta
        if not delta or name not in delta.arrays:
            return [(self, name)]
        if splice := delta.splice_of(name):
            own = [(self, path) for path in delta.splice_paths(splice) if path in self.own.arrays]
            return [self._in_base(splice.of, None, name), *own] if splice.of else own
        shape = self.entry.arrays[name].shape
        if name in delta.inherited:
            return [self._in_base(name, shape, name)]
        shape = shape if delta.base_rows is None else (delta.base_rows, *shape[1:])
        return [self._in_base(name, shape, name), (self, PATCH_ROWS), (self, delta.patch_path(name))]

    def _in_base(self, path: str, shape: Shape | None, own: str) -> tuple["StoredEntry", str]:
        """The base's array must have the type of our array `own`, and that shape if one is given."""
        if not self.base:
            self.tree.open_bases([self])
        assert self.base
        dtype, theirs = self.entry.arrays[own].dtype, self.base.entry.arrays.get(path)
        if not theirs or theirs.dtype != dtype or shape not in (None, theirs.shape):
            raise self.tree.lacks_in_base(self, f"{path} of {shape or 'the type'} {dtype}")
        return self.base, path

    def readers_of(self, name: str) -> list[ArrayReader]:
        return [stored.reader(path) for stored, path in self.places_of(name)]

    def array(self, name: str) -> ArraySource:
        """One of `entry.arrays`."""
        if name in self._stand_ins:
            return self._stand_ins[name]
        delta = self.own.delta
        if not delta or name not in delta.arrays:
            return self.reader(name)
        holder, path = self.places_of(name)[0]
        if splice := delta.splice_of(name):
            literals = self.reader(delta.splice_paths(splice)[1]) if splice.literals else None
            base = holder.array(path) if splice.of else None
            return Spliced(self.entry.arrays[name].dtype, base, self.splice_runs(splice), literals)
        if name in delta.inherited:
            return holder.array(path)
        differs = delta.weights_differ and name == TableEntry.value_path
        return Patched(holder.array(path), self.patch_rows(), self.reader(delta.patch_path(name)), differs)

    def patch_rows(self) -> PatchRows:
        assert self.own.delta
        if not self._patch_rows:
            self._patch_rows = PatchRows(
                self.reader(PATCH_ROWS), self.entry.shape[0], self.own.delta.base_rows
            )
        return self._patch_rows

    def splice_runs(self, splice: Splice) -> SpliceRuns:
        assert self.own.delta
        if splice.array not in self._splices:
            holder, path = self.places_of(splice.array)[0]
            self._splices[splice.array] = SpliceRuns(
                self.reader(self.own.delta.splice_paths(splice)[0]),
                self.entry.arrays[splice.array].shape[0],
                holder.entry.arrays[path].shape[0] if splice.of else MAX_SAFE_INTEGER,
                splice.literals,
            )
        return self._splices[splice.array]

    def arrays(self) -> dict[str, ArraySource]:
        return {name: self.array(name) for name in self.entry.arrays}

    def value_readers(self) -> list[ArrayReader]:
        """The arrays that the values come from, the largest first."""
        names = quantized.PARTS if self.entry.bits else [self.entry.value_path]
        return [reader for name in names for reader in self.readers_of(name)]

    def values(self) -> ArraySource:
        """A table's weight, or a dense entry's value."""
        if self.entry.bits:
            return Dequantized(list(map(self.array, quantized.PARTS)), self.entry.shape, self.entry.bits)
        return self.array(self.entry.value_path)

    def slot(self, name: str) -> ArraySource:
        assert self.entry.optimizer
        return self.array(self.entry.optimizer.slot_path(name))

    def columns(self) -> dict[str, ArraySource]:
        return {name: self.array(COLUMNS + name) for name in self.entry.columns}

    def id_arrays(self) -> dict[str, ArraySource]:
        """The arrays that say what the rows mean, for copying."""
        return {name: self.array(name) for name in self.entry.arrays if self.entry.row_space.owns(name)}

    def row_ids(self) -> RowIds | None:
        """None for a plain index."""
        return self.ids() or self.id_map()

    def ids(self) -> StoredIds | None:
        """Like `id_map`, this is for code that works on one kind alone. All other code uses `row_ids`."""
        entry = self.entry
        return StoredIds(entry.ids, entry.shape[0], self._id_sources()) if entry.ids else None

    def id_map(self) -> StoredIdMap | None:
        space = self.entry.row_space
        return StoredIdMap(space, self._id_sources()) if isinstance(space, IdMap) else None

    def _id_sources(self) -> IdSources:
        return IdSources(self.entry.key, self.array, self._path_of, self.tree.store.is_networked)

    def _path_of(self, name: str) -> str:
        return self.readers_of(name)[-1].path


def _link(stored: StoredEntry, name: str) -> Link:
    return Link(f"{stored.path}/{name}", stored.children[name], stored.path, stored.entry.key)


class Tree:
    """Holds little but the root, so it is cheap to send to other processes."""

    _run: RunRecord | None = None
    _show: Callable[[str, bytes], object] | None = None

    def __init__(self, store: Store, uncommitted_root: bytes | None = None, is_base: bool = False) -> None:
        self.store, self._is_base = store, is_base
        if not uncommitted_root and (reason := store.why_no_checkpoint()):
            raise self._root_error(
                InvalidCheckpointError(f"{store.location} {reason}", rule=Rule.ROOT_COMMITTED)
            )
        try:
            data = uncommitted_root or self._read(MANIFEST_NAME, Rule.ROOT_COMMITTED)
            self.root, self.root_bytes, self.root_sha256 = Root.parse(data), data, digest(data)
        except CheckpointError as error:
            self._root_error(locate(error, file=MANIFEST_NAME))
            raise

    def for_worker(self) -> tuple[Any, ...]:
        """Without its list of entries, which a worker seldom needs."""
        state = {name: each for name, each in vars(self).items() if name not in ("by_key", "_run")}
        return object.__new__, (type(self),), state

    def _root_error(self, error: CheckpointError) -> CheckpointError:
        if self._is_base:
            error.message += f" (it should be the base, {self.store.location})"
            if error.rule == Rule.ROOT_COMMITTED:
                error.rule = str(Rule.BASE_PRESENT)
        return locate(error, checkpoint=self.store.location)

    @cached_property
    def base(self) -> "Tree":
        """Checked to be the very checkpoint that this delta was saved against."""
        if not (named := self.run().base):
            message = "an entry takes arrays from a base, but the run names none"
            raise locate(
                InvalidCheckpointError(message, rule=Rule.BASE_PRESENT, file=f"run/{MANIFEST_NAME}"),
                checkpoint=self.store.location,
            )
        base = self._open_base(named)
        base.check_is(named)
        if base.run().base:
            raise base._root_error(InvalidCheckpointError("it is itself a delta", rule=Rule.BASE_FULL))
        return base

    def _open_base(self, named: Base) -> "Tree":
        return Tree(self.store.relative(named.path), is_base=True)

    def showing_manifests(self, show: Callable[[str, bytes], object]) -> "Tree":
        """The same checkpoint. The function is shown the path and the bytes of each manifest that is read."""
        result = copy.copy(self)
        result._show = show
        return result

    def check_is(self, base: Base) -> None:
        if (self.root.save_id, self.root_sha256) != (base.save_id, base.sha256):
            what = (
                "an altered copy of"
                if self.root.save_id == base.save_id
                else f"the save {self.root.save_id}, and not"
            )
            raise self._root_error(
                InvalidCheckpointError(f"found {what} the save {base.save_id}", rule=Rule.BASE_SAME)
            )

    @cached_property
    def by_key(self) -> dict[tuple[str, str], Listing]:
        """By section and key."""
        return {(each.section, each.key): each for each in self.all_listings()}

    def open_bases(self, entries: Sequence[StoredEntry], threads: int = 1) -> None:
        """Find the base's entry for each of these that takes arrays from there."""
        deltas = [each for each in entries if each.own.delta and not each.base]
        if not deltas:
            return
        listings = []
        for stored in deltas:
            if not (listing := self.base.by_key.get((stored.own.section, stored.own.key))):
                raise self.lacks_in_base(stored, "entry with this key")
            listings.append(listing)
        for stored, found in zip(deltas, self.base.entries(listings, threads), strict=True):
            if found.own.delta:
                raise self.lacks_in_base(stored, "whole entry with this key")
            stored.base = found

    def lacks_in_base(self, stored: StoredEntry, what: str) -> CheckpointError:
        error = InvalidCheckpointError(
            f"the base, {self.base.store.location}, has no {what}", rule=Rule.BASE_ARRAYS
        )
        return locate(
            error, file=f"{stored.path}/{MANIFEST_NAME}", table=stored.own.key, checkpoint=self.store.location
        )

    def open_all(self, entries: Sequence[StoredEntry]) -> list[ArrayReader]:
        """Every stored array that the entries' arrays are made from, here and in the base."""
        threads = self.store.threads_for_small_io
        self.open_bases(entries, threads)
        places = list(
            dict.fromkeys(p for each in entries for name in each.entry.arrays for p in each.places_of(name))
        )
        for tree in dict.fromkeys(stored.tree for stored, _ in places):
            tree.open_arrays([place for place in places if place[0].tree is tree], threads)
        return [stored.readers[name] for stored, name in places]

    def listed(self, files: int | None = None) -> "Tree":
        """The same checkpoint, and its base, on what `Store.listed` gives."""
        result = copy.copy(self)
        result.store = self.store.listed(files)
        if "base" in vars(self):
            result.base = self.base.listed(files)
        return result

    def check_sizes(self, readers: Sequence[ArrayReader]) -> None:
        """Raise unless every chunk file of these arrays is there now, with its recorded size."""
        for location in dict.fromkeys(each.store.location for each in readers):
            here = [each for each in readers if each.store.location == location]
            store = here[0].store.listed(sum(len(each.manifest.files) for each in here))
            checks = (
                partial(each.check_size, file, store)
                for each in here
                for file in range(len(each.manifest.files))
            )
            run_tasks(checks, store.threads_for_small_io)

    def run(self) -> RunRecord:
        if not self._run or self._show:
            link = Link("run", self.root.children["run"])
            self._run = self._manifest(link, partial(RunRecord.parse, root=self.root))
        return self._run

    def index(self, section: str) -> list[Listing]:
        return self._manifest(
            Link(section, self.root.children[section]),
            partial(parse_index, section=section, version=self.root.version),
        )

    def listings(self) -> list[Listing]:
        """The model's entries."""
        return self.index(TABLES) + self.index(DENSE)

    def all_listings(self) -> list[Listing]:
        """The model's entries, and then those of the job's state."""
        return [*self.listings(), *self.state()[1]]

    def state(self) -> tuple[JobState, list[Listing]]:
        """Empty if the checkpoint has no state node."""
        if STATE not in self.nodes:
            return JobState(), []
        return self._manifest(
            Link(STATE, self.root.children[STATE]), partial(parse_state, version=self.root.version)
        )

    @property
    def nodes(self) -> list[str]:
        """The root's children that this release knows."""
        has_state = STATE in self.root.children and self.root.version != "1.0"
        return ["run", TABLES, DENSE, STATE] if has_state else ["run", TABLES, DENSE]

    def entry(self, listing: Listing) -> StoredEntry:
        return self.entries([listing])[0]

    def entries(self, listings: Sequence[Listing], threads: int = 1) -> list[StoredEntry]:
        for listing in listings:
            listing.check_supported()
        links = [Link(each.path, each.sha256, each.section, each.key) for each in listings]
        return self._manifests(links, [partial(self._parse_entry, each) for each in listings], threads)

    def _parse_entry(self, listing: Listing, data: bytes) -> StoredEntry:
        entry, children = parse_entry(data, listing.section, listing.aliases, self.root.version)
        listing.check_against(entry)
        return StoredEntry(self, entry, listing.path, children)

    def open_arrays(self, arrays: Sequence[tuple[StoredEntry, str]], threads: int = 1) -> None:
        """Read the manifests of many arrays in one go, which is faster than each on first use."""
        links = [_link(stored, name) for stored, name in arrays]
        parsers = [partial(ArrayManifest.parse, spec=stored.own.arrays[name]) for stored, name in arrays]
        manifests = self._manifests(links, parsers, threads)
        for (stored, name), link, manifest in zip(arrays, links, manifests, strict=True):
            has_rows = name.partition("/")[0] not in ("patch", stored.own.row_space.folder)
            home = Home(link.key, self.root_sha256, link.sha256, self._is_base, has_rows)
            stored.readers[name] = ArrayReader(
                self._store_of(link.path, manifest, home), link.path, manifest, home
            )

    def _store_of(self, path: str, manifest: ArrayManifest, home: Home) -> Store:
        return self.store

    def files(self) -> Iterator[StoredFile]:
        """Every file below the root's manifest."""
        for name in self.nodes:
            yield StoredFile(f"{name}/{MANIFEST_NAME}", self.root.children[name])
        for listing in self.all_listings():
            stored = self.entry(listing)
            yield StoredFile(f"{stored.path}/{MANIFEST_NAME}", listing.sha256)
            for name in [*stored.own.groups, *stored.own.arrays]:
                yield StoredFile(f"{stored.path}/{name}/{MANIFEST_NAME}", stored.children[name])
            for reader in map(stored.reader, stored.own.arrays):
                for file, record in enumerate(reader.manifest.files):
                    yield StoredFile(reader.file_path(file), record.sha256, record.size)

    def check_group(self, stored: StoredEntry, name: str) -> None:
        def parse(data: bytes) -> object:
            return data == PLAIN_GROUP or parse_group(data, "group")

        self._manifest(_link(stored, name), parse)

    def _manifest(self, link: Link, parse: Callable[[bytes], T]) -> T:
        return self._manifests([link], [parse], 1)[0]

    def _manifests(
        self, links: Sequence[Link], parsers: Sequence[Callable[[bytes], T]], threads: int
    ) -> list[T]:
        """Read all, then parse all: a loop that does one thing stays in the processor's cache."""
        parsed = []
        for link, parse, data in zip(links, parsers, map_in_order(self._fetch, links, threads), strict=True):
            try:
                parsed.append(parse(data))
            except CheckpointError as error:
                self._locate(error, link)
                raise
            if self._show:
                self._show(f"{link.path}/{MANIFEST_NAME}", data)
        return parsed

    def _fetch(self, link: Link) -> bytes:
        try:
            data = self._read(f"{link.path}/{MANIFEST_NAME}", Rule.MANIFEST_PRESENT)
            if digest(data) != link.sha256:
                holder = f"{link.parent}/{MANIFEST_NAME}" if link.parent else f"the root {MANIFEST_NAME}"
                message = f"does not match its digest in {holder}: damaged, edited or from another save"
                raise InvalidCheckpointError(message, rule=Rule.MANIFEST_DIGEST)
            return data
        except CheckpointError as error:
            self._locate(error, link)
            raise

    def _locate(self, error: CheckpointError, link: Link) -> None:
        if self._is_base:
            error.message += f" (in the base, {self.store.location})"
        locate(
            error, file=f"{link.path}/{MANIFEST_NAME}", table=link.key or None, checkpoint=self.store.location
        )

    def _read(self, file: str, if_missing: Rule) -> bytes:
        try:
            with self.store.open(file) as source:
                data = source.read_all(MAX_MANIFEST_BYTES)
                check_manifest_size(source.size)
                return data
        except READ_FAILURES as error:
            fail_reading(error, file, if_missing)


FOREIGN_INDEXES = {".metadata": "a DCP", ".snapshot_metadata": "a torchsnapshot"}


def open_with_hints(store: Store, is_base: bool = False) -> Tree:
    """For a location that a user named. If it is no checkpoint, spend some requests on saying what it is."""
    try:
        return Tree(store, is_base=is_base)
    except CheckpointError as error:
        whole = re.fullmatch(r"(.+)/(?:run|tables|dense|state)(?:/[^/]+){0,3}", store.location)
        if whole and error.rule == Rule.MANIFEST_SCHEMA:
            error.message += f"; if this is a part of a checkpoint, name the whole: {whole[1]}"
        elif error.file and error.rule in (Rule.ROOT_COMMITTED, Rule.BASE_PRESENT):
            error.message += f"; {store.location} is not a committed embzarr checkpoint{_instead(store)}"
        raise


def as_foreign(store: Store) -> str | None:
    """What to say of a location that holds another tool's checkpoint."""
    for file, maker in FOREIGN_INDEXES.items():
        with suppress(*READ_FAILURES):
            store.size(file)
            return f"is {maker} checkpoint, which `embzarr import` converts"
    return None


def _instead(store: Store) -> str:
    if foreign := as_foreign(store):
        return f"; it {foreign}"
    with suppress(CheckpointError):
        if steps := [name for name in store.children() if re.fullmatch(r"step-[0-9.]+", name)]:
            latest = max(steps, key=lambda name: (len(name), name))
            return f"; name one of the folders in it, such as {latest}"
    return ""
