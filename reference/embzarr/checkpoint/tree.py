"""Walk a checkpoint's manifests down from its root, checking each against its parent's digest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from embzarr.array.reader import ArrayReader
from embzarr.checkpoint.near_misses import hint_for
from embzarr.errors import CheckpointError, InvalidCheckpointError
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, digest, parse_group
from embzarr.format.entries import DENSE, TABLES, Entry, parse_entry
from embzarr.format.index import Listing, parse_index
from embzarr.format.root import Root, Run
from embzarr.format.rules import MAX_MANIFEST_BYTES, Rule
from embzarr.format.strict_json import check_manifest_size
from embzarr.parallel import map_in_order
from embzarr.storage.base import READ_FAILURES, Store, fail_reading

T = TypeVar("T")


class _Link(NamedTuple):
    """Leads to the manifest of the node at `path`."""

    path: str
    sha256: str
    parent: str = ""
    key: str = ""


class Node(NamedTuple):
    """An entry together with its place in a checkpoint."""

    entry: Entry
    path: str
    children: Mapping[str, str]

    def link(self, name: str) -> _Link:
        return _Link(f"{self.path}/{name}", self.children[name], self.path, self.entry.key)

    def without_optimizer(self) -> "Node":
        return self._replace(entry=replace(self.entry, optimizer=None))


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
            error.message += hint_for(error, store) if explain else ""
            error._locate(file=MANIFEST_NAME)
            raise

    def run(self) -> Run:
        return self._manifest(_Link("run", self.root.children["run"]), partial(Run.parse, root=self.root))

    def index(self, section: str) -> list[Listing]:
        return self._manifest(
            _Link(section, self.root.children[section]), partial(parse_index, section=section)
        )

    def node(self, listing: Listing) -> Node:
        return self.nodes([listing])[0]

    def nodes(self, listings: Sequence[Listing], threads: int = 1) -> list[Node]:
        links = [_Link(each.path, each.sha256, each.section, each.key) for each in listings]
        return self._manifests(links, [partial(_parse_node, listing=each) for each in listings], threads)

    def array(self, node: Node, name: str) -> ArrayReader:
        return self._readers([(node, name)], 1)[0]

    def arrays(self, node: Node) -> dict[str, ArrayReader]:
        return self.all_arrays([node])[0]

    def all_arrays(self, nodes: Sequence[Node], threads: int = 1) -> list[dict[str, ArrayReader]]:
        readers = iter(self._readers([(node, name) for node in nodes for name in node.entry.arrays], threads))
        return [dict(zip(node.entry.arrays, readers, strict=False)) for node in nodes]

    def _readers(self, arrays: Sequence[tuple[Node, str]], threads: int) -> list[ArrayReader]:
        links = [node.link(name) for node, name in arrays]
        parsers = [partial(ArrayManifest.parse, spec=node.entry.arrays[name]) for node, name in arrays]
        manifests = self._manifests(links, parsers, threads)
        return [
            ArrayReader(self.store, link.path, manifest, link.key)
            for link, manifest in zip(links, manifests, strict=True)
        ]

    def files(self) -> Iterator[tuple[str, str | None]]:
        """Every file below the root's manifest, with its SHA-256 if that is recorded."""
        for name in ("run", TABLES, DENSE):
            yield f"{name}/{MANIFEST_NAME}", self.root.children[name]
        for listing in self.index(TABLES) + self.index(DENSE):
            node = self.node(listing)
            yield f"{node.path}/{MANIFEST_NAME}", listing.sha256
            for name in [*node.entry.groups, *node.entry.arrays]:
                yield f"{node.path}/{name}/{MANIFEST_NAME}", node.children[name]
            for reader in self.arrays(node).values():
                yield from (
                    (reader.file_path(i), file.sha256) for i, file in enumerate(reader.manifest.files)
                )

    def check_group(self, node: Node, name: str) -> None:
        def parse(data: bytes) -> object:
            return data == PLAIN_GROUP or parse_group(data, "group")

        self._manifest(node.link(name), parse)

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
        error._locate(
            file=f"{link.path}/{MANIFEST_NAME}", table=link.key or None, checkpoint=self.store.location
        )

    def _read(self, file: str, if_missing: Rule) -> bytes:
        try:
            with self.store.open(file) as source:
                data = source.read_all(MAX_MANIFEST_BYTES)
                check_manifest_size(source.size)
                return data
        except READ_FAILURES as error:
            fail_reading(error, file, if_missing)


def _parse_node(data: bytes, listing: Listing) -> Node:
    entry, children = parse_entry(data, listing.section, listing.aliases)
    listing.check_against(entry)
    return Node(entry, listing.path, children)
