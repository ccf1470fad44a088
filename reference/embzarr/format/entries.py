"""The manifests of entries: dense parameters and buffers, and tables with their sharding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from embzarr.errors import CheckpointError, printable, raise_first
from embzarr.format import dtypes
from embzarr.format.delta import EXTENDED_DELTA, FROM_BASE, PATCH_ROWS, Delta
from embzarr.format.documents import BEFORE_1_2, VERSION, Json, group_bytes, integers, parse_group
from embzarr.format.geometry import Shape, ShardTable, ceil_div, tiles
from embzarr.format.names import check_folders
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.row_space import INDEX, SLOT_ROWS, SPARE_ROWS, UINT64_IDS, IdsRecord, RowSpace
from embzarr.format.rules import Rule, broken


@dataclass(frozen=True)
class Shard:
    offsets: tuple[int, int]
    sizes: tuple[int, int]
    rank: int


_NO_SHARDS = ShardTable(np.empty((0, 2), np.int64), np.empty((0, 2), np.int64), np.empty(0, np.int64))


@dataclass(frozen=True, eq=False, repr=False)
class Sharding:
    """How a table was sharded when it was saved. Reads never depend on it."""

    type: str
    world_size: int = 1
    table: ShardTable = _NO_SHARDS
    """Empty until a save has heard from every rank."""

    @classmethod
    def unsharded(cls, shape: Shape) -> Self:
        table = ShardTable(np.zeros((1, 2), np.int64), np.array([shape]), np.zeros(1, np.int64))
        return cls("unsharded", 1, table)

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        rows = zip(*(column.tolist() for column in self.table), strict=True)
        return tuple(Shard(tuple(offsets), tuple(sizes), rank) for offsets, sizes, rank in rows)

    def to_json(self) -> Json:
        lists = {name: column.tolist() for name, column in self.table._asdict().items()}
        return {"type": self.type, "world_size": self.world_size, **lists}

    @classmethod
    def from_json(cls, record: Json) -> Self:
        table = ShardTable(*(np.array(record[name], np.int64) for name in ShardTable._fields))
        return cls(record["type"], int(record["world_size"]), table)

    def check(self, shape: Shape) -> Iterator[CheckpointError]:
        offsets, sizes, ranks = self.table
        if not len(offsets) == len(sizes) == len(ranks):
            yield broken(Rule.SHARDING_BOUNDS, "offsets, sizes and ranks differ in length", "sharding")
        elif (offsets + sizes > shape).any():
            yield broken(Rule.SHARDING_BOUNDS, f"a shard reaches outside the shape {shape}", "sharding.sizes")
        elif ranks.max() >= self.world_size:
            yield broken(Rule.SHARDING_BOUNDS, f"rank {ranks.max()} is past the world size", "sharding.ranks")
        elif not tiles(shape, offsets, sizes):
            yield broken(Rule.SHARDING_COVER, "the shards overlap or leave a gap", "sharding")

    def __repr__(self) -> str:
        return printable(
            f"<Sharding {self.type}, {len(self.table.ranks)} shards, world size {self.world_size}>"
        )


@cache
def sharding_of_type(sharding_type: str) -> Sharding:
    """One object for all tables of a type, which keeps what the ranks send each other small."""
    return Sharding(sharding_type)


TABLES, DENSE, STATE = "tables", "dense", "state"
STATE_PREFIX = "state:"
OPTIMIZER_PREFIX = "optimizer:"
"""Starts the key of state that belongs to an optimizer itself, such as a warm-up counter."""
QUANTIZED = "rowwise_quantized"
FOLLOWS, EXTENDED_STATE = "follows", "extended_state"
ENTRY_FEATURES = (FROM_BASE, FOLLOWS, EXTENDED_STATE, EXTENDED_DELTA)
TABLE_FEATURES = (QUANTIZED, SLOT_ROWS, SPARE_ROWS, UINT64_IDS, *ENTRY_FEATURES)
_FROM_1_2 = (SPARE_ROWS, UINT64_IDS, FOLLOWS, EXTENDED_STATE, EXTENDED_DELTA)
COLUMNS = "columns/"
"""Starts the path of each of a table's columns."""


def known_features(section: str, version: str) -> tuple[str, ...]:
    """Those that an entry may require in a checkpoint of this version."""
    features = TABLE_FEATURES if section == TABLES else ENTRY_FEATURES
    if version in BEFORE_1_2:
        return tuple(feature for feature in features if feature not in _FROM_1_2)
    return features


class ArraySpec(NamedTuple):
    """What an entry's manifest says that one of its arrays is."""

    shape: Shape
    dtype: str
    dimensions: tuple[str, ...] | None = None
    """Set where the format fixes their names."""

    @property
    def stored_shape(self) -> Shape:
        return self.shape or (1,)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A dense entry, and all that a table has in common with one."""

    section: ClassVar[str] = DENSE
    value_path: ClassVar[str] = "value"

    key: str
    shape: Shape
    dtype: str
    aliases: tuple[str, ...] = ()
    optimizer: OptimizerRecord | None = None
    bits: int | None = None
    """Set for a table in the rowwise_quantized encoding."""
    row_space: RowSpace = INDEX
    """What the rows mean. Only a table can have another than the plain index."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The type of each of a table's columns, which have a value for each row."""
    follows: str | None = None
    """The key of the table whose ids the first axis follows."""
    delta: Delta | None = None
    """Set for an entry that takes arrays from a base."""
    has_extended_state: bool = False
    """Training on it also needs state that format 1.1 had no place for."""

    @property
    def height(self) -> int:
        """The length of its first axis, or 0 for a scalar."""
        return self.shape[0] if self.shape else 0

    @property
    def short_name(self) -> str:
        return self.key

    @property
    def ids(self) -> IdsRecord | None:
        """The row space, if it came from `ids=`. Only such ids can be followed, or move rows in a load."""
        return self.row_space if isinstance(self.row_space, IdsRecord) else None

    @property
    def required_features(self) -> list[str]:
        used = {
            FROM_BASE: self.delta,
            FOLLOWS: self.follows,
            EXTENDED_STATE: self.has_extended_state,
            EXTENDED_DELTA: self.delta and self._is_extended(self.delta),
        }
        return [feature for feature in used if used[feature]]

    def _is_extended(self, delta: Delta) -> bool:
        has_column = any(path.startswith(COLUMNS) for path in delta.arrays)
        return bool(
            delta.spliced or delta.base_rows is not None or (self.bits and delta.patched) or has_column
        )

    @cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """Every array that is stored below the entry's folder, by its path there."""
        whole, delta = self._whole_arrays(), self.delta
        if not delta:
            return whole
        arrays = {path: spec for path, spec in whole.items() if path not in delta.arrays}
        for path in delta.patched:
            arrays[delta.patch_path(path)] = ArraySpec(
                (delta.rows, *whole[path].shape[1:]), whole[path].dtype
            )
        if delta.patched:
            arrays[PATCH_ROWS] = ArraySpec((delta.rows,), "int64")
        for splice in delta.spliced:
            runs, literals = delta.splice_paths(splice)
            arrays[runs] = ArraySpec((splice.runs, 3), "int64")
            if splice.literals:
                arrays[literals] = ArraySpec((splice.literals,), whole[splice.array].dtype)
        return arrays

    def _whole_arrays(self) -> dict[str, ArraySpec]:
        arrays = self._value_arrays()
        if self.optimizer:
            for name, slot in self.optimizer.slots.items():
                dimensions = self._dimensions(f"{name}_block" if slot.column_bounds else "col")
                fixed = slot.column_bounds or slot.shape == self.shape
                spec = ArraySpec(slot.shape, slot.dtype, dimensions if fixed else None)
                arrays[self.optimizer.slot_path(name)] = spec
        return arrays

    @property
    def row_arrays(self) -> list[str]:
        """The arrays that have a row for each of the entry's, ids apart. A delta patches them together."""
        return [
            path
            for path, spec in self.arrays.items()
            if self.shape and spec.shape[:1] == self.shape[:1] and not self.row_space.owns(path)
        ]

    @property
    def decoded_bytes(self) -> int:
        return sum(
            math.prod(spec.shape) * dtypes.stored(spec.dtype).itemsize for spec in self.arrays.values()
        )

    @property
    def groups(self) -> list[str]:
        """The plain groups between the entry and its arrays."""
        return sorted({path.partition("/")[0] for path in self.arrays if "/" in path})

    def check(self) -> Iterator[CheckpointError]:
        if self.optimizer:
            yield from self.optimizer.check(self.shape)
        if self.delta and (fault := self._delta_fault(self.delta)):
            yield broken(Rule.DELTA_ARRAYS, fault, "delta")

    def _delta_fault(self, delta: Delta) -> str | None:
        whole, named = self._whole_arrays(), delta.arrays
        if len(set(named)) < len(named) or not whole.keys() >= set(named):
            return "it must name arrays of the entry, each at most once"
        rows = self.height
        if bool(delta.rows) != bool(delta.patched) or delta.rows > rows:
            return (
                "a patch must have from 1 row up to as many as the entry, and with no patch, rows must be 0"
            )
        for path in delta.patched:
            if self.row_space.owns(path) or whole[path].shape[:1] != self.shape[:1]:
                return f"{path!r} is not an array that can be patched"
        if delta.base_rows is not None and not 0 < rows - delta.base_rows <= delta.rows:
            return "the entry must have more rows than base_rows, and its patch at least that many more"
        for path, of, runs, literals in delta.spliced:
            if not self.row_space.owns(path) or not self.row_space.owns(of or path):
                return f"{path!r} is not an array that can be spliced from {of!r:.80}"
            if not 0 < runs <= whole[path].shape[0] or literals > whole[path].shape[0]:
                return f"{path!r} must have a run, and no more runs or literals than elements"
        return None

    def to_bytes(self, children: Mapping[str, str]) -> bytes:
        return group_bytes(self._to_json() | {"children": dict(children)})

    def _dimensions(self, second: str) -> tuple[str, ...] | None:
        return None

    def _value_arrays(self) -> dict[str, ArraySpec]:
        return {self.value_path: ArraySpec(self.shape, self.dtype, self._dimensions("col"))}

    def _to_json(self) -> Json:
        manifest: Json = {
            "key": self.key,
            "shape": list(self.shape),
            "dtype": self.dtype,
            "required_features": self.required_features,
            "optimizer": self.optimizer.to_json() if self.optimizer else None,
        }
        if self.follows:
            manifest["follows"] = self.follows
        if self.delta:
            manifest["delta"] = self.delta.to_json()
        return manifest


@dataclass(frozen=True, kw_only=True)
class StateEntry(Entry):
    """An array within the value of one of a job's named objects, or all ranks' records of one."""

    section: ClassVar[str] = STATE


@dataclass(frozen=True, kw_only=True)
class TableEntry(Entry):
    section: ClassVar[str] = TABLES
    value_path: ClassVar[str] = "weight"

    name: str
    sharding: Sharding
    features: tuple[str, ...] = ()
    pooling: str | None = None

    @property
    def short_name(self) -> str:
        return self.name

    @property
    def required_features(self) -> list[str]:
        encoding = [QUANTIZED] if self.bits else []
        return encoding + self.row_space.required_features(self.shape[0]) + super().required_features

    def check(self) -> Iterator[CheckpointError]:
        yield from super().check()
        yield from self.sharding.check(self.shape)
        if self.bits and (self.dtype != "float32" or self.optimizer):
            message = "a quantized table must have the dtype float32 and no optimizer"
            yield broken(Rule.QUANTIZED_TABLE, message, "encoding")
        yield from self.row_space.check(self.shape[0])
        yield from check_folders((name, "columns") for name in self.columns)

    def _dimensions(self, second: str) -> tuple[str, ...]:
        return ("row", second)

    def _value_arrays(self) -> dict[str, ArraySpec]:
        rows, columns = self.shape
        arrays = super()._value_arrays()
        if self.bits:
            codes = ArraySpec((rows, ceil_div(columns * self.bits, 8)), "uint8", ("row", "code_byte"))
            per_row = ArraySpec((rows,), "float16", ("row",))
            arrays = {"codes": codes, "scale": per_row, "bias": per_row}
        for path, (length, dtype, dimension) in self.row_space.id_arrays(rows).items():
            arrays[path] = ArraySpec((length,), dtype, (dimension,))
        for name, dtype in self.columns.items():
            arrays[COLUMNS + name] = ArraySpec((rows,), dtype, ("row",))
        return arrays

    def _to_json(self) -> Json:
        manifest = super()._to_json() | {
            "name": self.name,
            "features": list(self.features),
            "pooling": self.pooling,
            "encoding": {"type": QUANTIZED, "bits": self.bits} if self.bits else {"type": "plain"},
            "row_space": {"type": INDEX.name},
            "sharding": self.sharding.to_json(),
            **self.row_space.manifest_fields(self.shape[0]),
        }
        if self.columns:
            manifest["columns"] = dict(self.columns)
        return manifest


class FirstAxis(NamedTuple):
    """What `follows` is checked by. A whole entry, with its list of shards, is too large to keep."""

    is_table: bool
    length: Shape
    ids: IdsRecord | None
    follows: str | None

    @classmethod
    def of(cls, entry: Entry) -> "FirstAxis":
        return cls(entry.section == TABLES, entry.shape[:1], entry.ids, entry.follows)

    def why_it_cannot_follow(self, leader: "FirstAxis | None") -> str | None:
        if not leader or not leader.is_table or leader is self:
            return "which is not the key of another table"
        if not leader.ids:
            return "which has no ids"
        if leader.follows:
            return f"which itself follows {leader.follows!r}"
        if self.length != leader.length:
            return f"but its first axis does not have that table's {leader.length[0]:,} rows"
        if self.is_table and not self.ids:
            return "but has no copy of that table's ids"
        if self.ids and not self.ids.has_same_ids(leader.ids):
            return "but has other ids than that table"
        return None


def wrong_followers(axes: Mapping[str, FirstAxis]) -> Iterator[tuple[str, CheckpointError]]:
    for key, axis in axes.items():
        if axis.follows and (why := axis.why_it_cannot_follow(axes.get(axis.follows))):
            yield key, broken(Rule.IDS_FOLLOWS, f"it follows {axis.follows!r}, {why}", "follows")


def parse_entry(
    data: bytes, section: str, aliases: tuple[str, ...] = (), version: str = VERSION
) -> tuple[Entry, dict[str, str]]:
    """The entry, and the digests of the nodes below it."""
    is_table = section == TABLES
    schema = "table" if is_table else "dense-entry"
    manifest = parse_group(data, schema, known_features(section, version), version)
    common = {
        "key": manifest["key"],
        "shape": integers(manifest["shape"]),
        "dtype": manifest["dtype"],
        "aliases": aliases,
        "optimizer": OptimizerRecord.from_json(manifest["optimizer"]) if manifest["optimizer"] else None,
        "follows": manifest.get("follows"),
        "delta": Delta.from_json(manifest["delta"]) if "delta" in manifest else None,
        "has_extended_state": EXTENDED_STATE in manifest["required_features"],
    }
    entry: Entry
    if is_table:
        entry = _table(manifest, common)
    elif section == STATE:
        entry = StateEntry(**common)
    else:
        entry = Entry(**common)
    if version in BEFORE_1_2 and entry.bits and entry.delta and entry.delta.patched:
        raise broken(Rule.DELTA_ARRAYS, "before format 1.2, a quantized table cannot be patched", "delta")
    raise_first(
        broken(Rule.FEATURE_DECLARED, f"the entry uses {feature} but does not list it", "required_features")
        for feature in entry.required_features
        if feature not in manifest["required_features"]
    )
    raise_first(entry.check())
    children = manifest["children"]
    raise_first(
        broken(Rule.ENTRY_CHILDREN, f"no digest for {path!r}", "children")
        for path in [*entry.groups, *entry.arrays]
        if path not in children
    )
    return entry, children


def _table(manifest: Json, common: Json) -> TableEntry:
    encoding = manifest["encoding"]
    return TableEntry(
        **common,
        name=manifest["name"],
        sharding=Sharding.from_json(manifest["sharding"]),
        features=tuple(manifest.get("features", ())),
        pooling=manifest.get("pooling"),
        bits=int(encoding["bits"]) if encoding["type"] == QUANTIZED else None,
        row_space=RowSpace.of_table(manifest, common["shape"][0]),
        columns=manifest.get("columns", {}),
    )
