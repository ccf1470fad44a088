"""What the tools that write a checkpoint from another have in common."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import UnsupportedError, UsageError
from embzarr.format.entries import DENSE, OPTIMIZER_PREFIX, TABLES, Entry
from embzarr.format.root import Listing
from embzarr.format.rules import Rule
from embzarr.storage import Location, open_store


class Source:
    def __init__(self, source: Location, destination: Location, with_optimizer: bool) -> None:
        self.tree = Tree(open_store(source))
        if self.tree.root.is_newer:
            message = f"the source has format {self.tree.root.version}, whose new fields a rewrite would drop"
            raise UnsupportedError(f"{message}; upgrade embzarr", rule=Rule.REWRITE_MINOR)
        if f"{open_store(destination).location}/".startswith(f"{self.tree.store.location}/"):
            raise UsageError("the destination must lie outside the source, which never changes")
        self._with_optimizer = with_optimizer
        self.run = replace(self.tree.run(), managed_as=None)
        self.listings: list[Listing] = [
            listing
            for listing in self.tree.index(TABLES) + self.tree.index(DENSE)
            if with_optimizer or not listing.key.startswith(OPTIMIZER_PREFIX)
        ]
        self.names = [(listing.section, listing.name) for listing in self.listings]

    def nodes(self) -> Iterator[StoredEntry]:
        """Read afresh each time, as the shard lists of many tables can be large."""
        for listing in self.listings:
            node = self.tree.entry(listing)
            yield node if self._with_optimizer else node.without_optimizer()


def decoded_bytes(entries: Iterable[Entry]) -> int:
    return sum(entry.decoded_bytes for entry in entries)
