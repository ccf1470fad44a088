"""`info`: a checkpoint at a glance, from its manifests alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from embzarr.checkpoint.tree import Tree, open_with_hints
from embzarr.errors import UnsupportedError
from embzarr.format import tagged
from embzarr.format.delta import Delta
from embzarr.format.documents import Json
from embzarr.format.entries import DENSE, QUANTIZED, TABLES, TableEntry
from embzarr.format.geometry import Shape
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.root import Listing, Origin
from embzarr.format.run import LostRows
from embzarr.parallel import map_in_order
from embzarr.storage import Location, open_store


class ShardCount(NamedTuple):
    """A sharding without its list of shards, which over many tables can be large."""

    type: str
    world_size: int
    shards: int


@dataclass(frozen=True)
class EntryInfo:
    key: str
    name: str
    path: str
    shape: Shape
    dtype: str
    unsupported: str | None = None
    """Why this release cannot read it. Nothing below is known then."""
    bytes: int = 0
    optimizer: OptimizerRecord | None = None
    delta: Delta | None = None
    follows: str | None = None
    sharding: ShardCount | None = None
    """This and the rest are set for a table."""
    features: tuple[str, ...] = ()
    bits: int | None = None
    row_space: str | None = None
    ids: str | None = None
    """Their type, if the table has ids."""
    spare_rows: int = 0
    columns: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> Json:
        document: Json = {name: getattr(self, name) for name in ("key", "name", "path", "shape", "dtype")}
        if self.unsupported:
            return document | {"unsupported": self.unsupported}
        document |= {"bytes": self.bytes, "optimizer": self.optimizer.to_json() if self.optimizer else None}
        document["delta"] = self.delta.to_json() if self.delta else None
        document["follows"] = self.follows
        if self.sharding:
            document["features"] = self.features
            document["encoding"] = {"type": QUANTIZED, "bits": self.bits} if self.bits else {"type": "plain"}
            document["row_space"] = self.row_space
            document["ids"] = self.ids
            document["spare_rows"] = self.spare_rows
            document["columns"] = self.columns
            document["sharding"] = self.sharding._asdict()
        return document


class StateInfo(NamedTuple):
    """One of the job's named objects."""

    name: str
    ranks: int | None
    """How many ranks saved a value of their own, if they did."""
    bytes: int
    """Of the files of its arrays and records."""


@dataclass(frozen=True)
class InfoReport:
    path: str
    version: str
    save_id: str
    step: int | None
    metadata: Mapping[Any, Any]
    bytes: int
    """Of all its own chunk files."""
    tables: list[EntryInfo]
    dense: list[EntryInfo]
    state: list[StateInfo]
    origin: Origin
    source: Origin | None
    base: str | None
    lost: Sequence[LostRows]

    def to_json(self) -> Json:
        fields = {name: value for name, value in vars(self).items() if name != "origin"}
        return (
            fields
            | {"created": None, "writer": None}
            | self.origin.to_json()
            | {
                "source": self.source.to_json() if self.source else None,
                "lost": [each.to_json() for each in self.lost],
                "state": [each._asdict() for each in self.state],
                "metadata": tagged.encode(self.metadata, "metadata"),
                "tables": [table.to_json() for table in self.tables],
                "dense": [entry.to_json() for entry in self.dense],
            }
        )


def info(path: Location) -> InfoReport:
    tree = open_with_hints(open_store(path))
    run, threads = tree.run(), tree.store.threads_for_small_io
    tables = map_in_order(partial(_entry_info, tree), tree.index(TABLES), threads)
    dense = map_in_order(partial(_entry_info, tree), tree.index(DENSE), threads)
    job, listings = tree.state()
    sizes = {each.key: each.bytes for each in map_in_order(partial(_entry_info, tree), listings, threads)}
    state = [
        StateInfo(
            name,
            job.world_size if name in job.rank_values else None,
            sum(map(sizes.__getitem__, job.keys_of(name))),
        )
        for name in job.names
    ]
    assert run.origin
    return InfoReport(
        path=tree.store.location,
        version=tree.root.version,
        save_id=tree.root.save_id,
        step=run.step,
        metadata=run.metadata,
        bytes=sum(entry.bytes for entry in tables + dense) + sum(sizes.values()),
        tables=tables,
        dense=dense,
        state=state,
        origin=run.origin,
        source=run.source,
        base=tree.base.store.location if run.base else None,
        lost=run.lost,
    )


def _entry_info(tree: Tree, listing: Listing) -> EntryInfo:
    listed = listing.key, listing.name, listing.path, listing.shape, listing.dtype
    try:
        stored = tree.entry(listing)
    except UnsupportedError as error:
        return EntryInfo(*listed, unsupported=error.message)
    entry = stored.entry
    size = sum(
        file.size for reader in map(stored.reader, stored.own.arrays) for file in reader.manifest.files
    )
    common = EntryInfo(
        *listed, bytes=size, optimizer=entry.optimizer, delta=stored.own.delta, follows=entry.follows
    )
    if not isinstance(entry, TableEntry):
        return common
    return replace(
        common,
        sharding=ShardCount(entry.sharding.type, entry.sharding.world_size, len(entry.sharding.table.ranks)),
        features=entry.features,
        bits=entry.bits,
        row_space=entry.row_space.name,
        ids=entry.row_space.id_type,
        spare_rows=entry.row_space.spare_rows(entry.shape[0]),
        columns=entry.columns,
    )
