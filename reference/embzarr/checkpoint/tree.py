"""Walk a checkpoint's manifests down from its root, checking each against its parent's digest."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, Dequantized
from embzarr.checkpoint.id_map import StoredIdMap
from embzarr.checkpoint.stored_ids import RowIds, StoredIds
from embzarr.errors import CheckpointError, InvalidCheckpointError, locate
from embzarr.format import quantized
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, check_manifest_size, digest, parse_group
from embzarr.format.entries import DENSE, STATE, TABLES, Entry, parse_entry
from embzarr.format.root import Listing, Root, Run, parse_index, parse_state
from embzarr.format.rules import MAX_MANIFEST_BYTES, Rule
from embzarr.format.state import JobState
from embzarr.parallel import map_in_order
from embzarr.storage.base import READ_FAILURES, Store, fail_reading

T = TypeVar("T")


class _Link(NamedTuple):
    """Leads to the manifest of the node at `path`."""

    path: str
    sha256: str
    parent: str = ""
    key: str = ""


class StoredEntry:
    """An entry in a checkpoint. This is the one place that turns its stored arrays into values."""

    def __init__(self, tree: "Tree", entry: Entry, path: str, children: Mapping[str, str]) -> None:
        self.tree, self.entry, self.path, self.children = tree, entry, path, children
        self.readers: dict[str, ArrayReader] = {}
        """The arrays whose manifests have been read."""

    def with_entry(self, entry: Entry) -> "StoredEntry":
        return StoredEntry(self.tree, entry, self.path, self.children)

    def without_optimizer(self) -> "StoredEntry":
        return self.with_entry(replace(self.entry, optimizer=None))

    def array(self, name: str) -> ArrayReader:
        """One of `entry.arrays`, as it is stored."""
        if name not in self.readers:
            self.tree.open_arrays([(self, name)])
        return self.readers[name]

    def arrays(self) -> dict[str, ArrayReader]:
        return {name: self.array(name) for name in self.entry.arrays}

    def value_readers(self) -> list[ArrayReader]:
        """The arrays that the values come from, the largest first."""
        return [
            self.array(name) for name in (quantized.PARTS if self.entry.bits else [self.entry.value_path])
        ]

    def values(self) -> ArraySource:
        """A table's weight, or a dense entry's value."""
        readers = self.value_readers()
        return Dequantized(readers, self.entry.shape, self.entry.bits) if self.entry.bits else readers[0]

    def slot(self, name: str) -> ArrayReader:
        assert self.entry.optimizer
        return self.array(self.entry.optimizer.slot_path(name))

    def id_map(self) -> StoredIdMap | None:
        return StoredIdMap(self.entry.id_map, self.array) if self.entry.id_map else None

    def ids(self) -> StoredIds | None:
        entry = self.entry
        return StoredIds(entry.ids, entry.shape[0], entry.key, self.array) if entry.ids else None

    def id_arrays(self) -> dict[str, ArraySource]:
        """The arrays of the ids or of the id map, for copying."""
        return {name: self.array(name) for name in self.entry.arrays if name.startswith(("ids/", "id_map/"))}

    def row_ids(self) -> RowIds | None:
        """Whichever of the two the table has."""
        return self.ids() or self.id_map()


def _link(stored: StoredEntry, name: str) -> _Link:
    return _Link(f"{stored.path}/{name}", stored.children[name], stored.path, stored.entry.key)


class Tree:
    """Holds no state but the root, so it is cheap to send to other processes."""

    def __init__(self, store: Store, uncommitted_root: bytes | None = None, explain: bool = True) -> None:
        """With `explain`, a failure looks around for a hint, which costs requests."""
        self.store = store
        if not uncommitted_root and (reason := store.why_no_checkpoint()):
            raise InvalidCheckpointError(f"{store.location} {reason}", rule=Rule.ROOT_COMMITTED)
        try:
            self.root = Root.parse(uncommitted_root or self._read(MANIFEST_NAME, Rule.ROOT_COMMITTED))
        except CheckpointError as error:
            error.message += _hint_for(error, store) if explain else ""
            locate(error, file=MANIFEST_NAME)
            raise

    def run(self) -> Run:
        return self._manifest(_Link("run", self.root.children["run"]), partial(Run.parse, root=self.root))

    def index(self, section: str) -> list[Listing]:
        return self._manifest(
            _Link(section, self.root.children[section]), partial(parse_index, section=section)
        )

    def listings(self) -> list[Listing]:
        """The model's entries."""
        return self.index(TABLES) + self.index(DENSE)

    def state(self) -> tuple[JobState, list[Listing]]:
        """Empty if the checkpoint has no state node."""
        if STATE not in self.nodes:
            return JobState(), []
        return self._manifest(_Link(STATE, self.root.children[STATE]), parse_state)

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
        links = [_Link(each.path, each.sha256, each.section, each.key) for each in listings]
        return self._manifests(links, [partial(self._parse_entry, each) for each in listings], threads)

    def _parse_entry(self, listing: Listing, data: bytes) -> StoredEntry:
        entry, children = parse_entry(data, listing.section, listing.aliases)
        listing.check_against(entry)
        return StoredEntry(self, entry, listing.path, children)

    def open_arrays(self, arrays: Sequence[tuple[StoredEntry, str]], threads: int = 1) -> None:
        """Read the manifests of many arrays in one go, which is faster than each on first use."""
        links = [_link(stored, name) for stored, name in arrays]
        parsers = [partial(ArrayManifest.parse, spec=stored.entry.arrays[name]) for stored, name in arrays]
        manifests = self._manifests(links, parsers, threads)
        for (stored, name), link, manifest in zip(arrays, links, manifests, strict=True):
            stored.readers[name] = ArrayReader(self.store, link.path, manifest, link.key)

    def files(self) -> Iterator[tuple[str, str | None]]:
        """Every file below the root's manifest, with its SHA-256 if that is recorded."""
        for name in self.nodes:
            yield f"{name}/{MANIFEST_NAME}", self.root.children[name]
        for listing in self.listings() + self.state()[1]:
            stored = self.entry(listing)
            yield f"{stored.path}/{MANIFEST_NAME}", listing.sha256
            for name in [*stored.entry.groups, *stored.entry.arrays]:
                yield f"{stored.path}/{name}/{MANIFEST_NAME}", stored.children[name]
            for reader in stored.arrays().values():
                for file, record in enumerate(reader.manifest.files):
                    yield reader.file_path(file), record.sha256

    def check_group(self, stored: StoredEntry, name: str) -> None:
        def parse(data: bytes) -> object:
            return data == PLAIN_GROUP or parse_group(data, "group")

        self._manifest(_link(stored, name), parse)

    def _manifest(self, link: _Link, parse: Callable[[bytes], T]) -> T:
        return self._manifests([link], [parse], 1)[0]

    def _manifests(
        self, links: Sequence[_Link], parsers: Sequence[Callable[[bytes], T]], threads: int
    ) -> list[T]:
        """Read all, then parse all: a loop that does one thing stays in the processor's cache."""
        parsed = []
        for link, parse, data in zip(links, parsers, map_in_order(self._fetch, links, threads), strict=True):
            try:
                parsed.append(parse(data))
            except CheckpointError as error:
                self._locate(error, link)
                raise
        return parsed

    def _fetch(self, link: _Link) -> bytes:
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

    def _locate(self, error: CheckpointError, link: _Link) -> None:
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


_FOREIGN = {".metadata": "a DCP", ".snapshot_metadata": "a torchsnapshot"}


def _hint_for(error: CheckpointError, store: Store) -> str:
    """Say what a location holds instead of a checkpoint. `error` came from its root."""
    inside = re.fullmatch(r"(.+)/(?:run|tables|dense|state)(?:/[^/]+){0,3}", store.location)
    if inside and error.rule == Rule.MANIFEST_SCHEMA:
        return f"; if this is a part of a checkpoint, name the whole: {inside[1]}"
    if error.rule != Rule.ROOT_COMMITTED:
        return ""
    return f"; {store.location} is not a committed embzarr checkpoint{_instead(store)}"


def _instead(store: Store) -> str:
    for file, maker in _FOREIGN.items():
        with suppress(*READ_FAILURES):
            store.size(file)
            return f"; it is {maker} checkpoint, which `embzarr import` converts"
    with suppress(CheckpointError):
        if steps := [name for name in store.children() if re.fullmatch(r"step-[0-9.]+", name)]:
            return (
                f"; name one of the folders in it, such as {max(steps, key=lambda name: (len(name), name))}"
            )
    return ""
