"""What the rows of a table mean, as its manifest says: a plain index, real ids, or slots of an id map."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from fastcrc import crc64

from embzarr.errors import CheckpointError
from embzarr.format import tagged
from embzarr.format.documents import Json, integers
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div
from embzarr.format.names import check_folders
from embzarr.format.optimizer import are_bounds
from embzarr.format.rules import Rule, broken

INT64 = range(-(2**63), 2**63)
UINT64 = range(2**64)
UTF8 = "utf8"
UINT64_IDS = "uint64_ids"
"""The feature of a table whose ids have that type, which they do only if one is past the largest int64."""
SLOT_ROWS, SPARE_ROWS = "slot_rows", "spare_rows"
"""The features of a table that has an id map, and of one in which some rows have no id."""
BYTES, PRESENT = "ids/bytes", "ids/present"
KEYS, KEY_ROWS, FENCES = "ids/keys", "ids/rows", "ids/fences"
RAW_IDS, ROWS = "raw_ids", "rows"
"""The names of an id map's two main arrays."""
RAW_IDS_PATH, ROWS_PATH = f"id_map/{RAW_IDS}", f"id_map/{ROWS}"
SORTED, HASHED = "sorted", "hashed"

IdArrays = dict[str, tuple[int, str, str]]
"""The length, type and dimension name of each array, by its path below the table's folder."""


@dataclass(frozen=True)
class RowSpace:
    """What an entry's rows mean. This class is the plain index, and each other kind is a subclass.

    It knows only the manifest. `RowIds`, in `rows/`, reads the arrays. `rows` is always the table's height.
    """

    name: ClassVar[str] = "index"
    """The type of the manifest's `row_space`."""
    folder: ClassVar[str | None] = None
    """The folder of its arrays, below the table's."""
    has_ids: ClassVar[bool] = False
    """Whether rows stand for real ids, and not for their own numbers."""
    has_slots: ClassVar[bool] = False
    """Whether the model itself gives each id a row, so that the table takes no `ids=`."""

    @staticmethod
    def of_table(manifest: Json, rows: int) -> "RowSpace":
        if manifest["row_space"]["type"] != IdMap.name:
            return IdsRecord.from_json(manifest["ids"], rows) if "ids" in manifest else INDEX
        if "ids" in manifest:
            raise broken(Rule.IDS_TABLE, "a table whose rows are slots has its ids in its id map", "ids")
        return IdMap.from_json(manifest["row_space"])

    def manifest_fields(self, rows: int) -> Json:
        """Those in which the manifest differs from that of a plain index."""
        return {}

    def required_features(self, rows: int) -> list[str]:
        return []

    def id_arrays(self, rows: int) -> IdArrays:
        """The arrays that say what the rows mean."""
        return {}

    def owns(self, path: str) -> bool:
        """Whether an array of the entry is one of `id_arrays`."""
        return path.partition("/")[0] == self.folder

    def check(self, rows: int) -> Iterator[CheckpointError]:
        yield from ()

    @property
    def hashes_input(self) -> bool:
        """Whether ids are stored as they are after the model's own hash function."""
        return False

    @property
    def id_type(self) -> str | None:
        """The type of the ids that the table was given."""
        return None

    def spare_rows(self, rows: int) -> int:
        """How many rows were given no id."""
        return 0

    def summary(self, rows: int) -> str | None:
        """A few words for the table's `repr`."""
        return None

    @property
    def layout(self) -> object:
        """What a delta must share with its base to take arrays from there."""
        return None

    def needs_rerouting(self, saved: "RowSpace") -> bool:
        """Whether a model with this row space looks for the saved ids in other shards."""
        return False


INDEX = RowSpace()


@dataclass(frozen=True)
class IdsRecord(RowSpace):
    """Real ids. Tables with equal records have the same ids in the same rows, and the same index."""

    folder = "ids"
    has_ids = True

    type: str
    sha256: str
    stride: int
    """The number of keys from one fence to the next."""
    length: int
    """The rows up to the last that has an id. All later rows are spare."""
    count: int
    """The rows that have an id."""
    bytes: int = 0
    """The length of all the strings together."""

    @property
    def are_strings(self) -> bool:
        return self.type == UTF8

    @property
    def has_gaps(self) -> bool:
        """Whether a spare row comes before a row that has an id."""
        return self.count < self.length

    def has_same_ids(self, other: "IdsRecord") -> bool:
        """Whatever their indexes. Bytes alone do not tell integers from strings."""
        return (self.type, self.length, self.sha256) == (other.type, other.length, other.sha256)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of its ids in memory."""
        return np.dtype(object if self.are_strings else self.type)

    @property
    def by_row(self) -> str:
        """The path of the integers, or of the strings' offsets.

        With gaps it has another name, under which no stock Zarr reader takes a filler for an id.
        """
        name = "offsets" if self.are_strings else "values"
        return f"ids/masked_{name}" if self.has_gaps else f"ids/{name}"

    @property
    def digested(self) -> list[str]:
        """The arrays that `sha256` covers, in order."""
        return [path for path in self.arrays if path not in (KEYS, KEY_ROWS, FENCES)]

    @property
    def arrays(self) -> IdArrays:
        if self.are_strings:
            arrays = {
                self.by_row: (self.length + 1, "int64", "id_offset"),
                BYTES: (self.bytes, "uint8", "id_byte"),
            }
        else:
            arrays = {self.by_row: (self.length, self.type, "row")}
        if self.has_gaps:
            arrays[PRESENT] = (self.length, "bool", "row")
        return arrays | {
            KEYS: (self.count, "int64", "entry"),
            KEY_ROWS: (self.count, "int64", "entry"),
            FENCES: (ceil_div(self.count, self.stride), "int64", "fence"),
        }

    def manifest_fields(self, rows: int) -> Json:
        return {"ids": self.to_json(rows)}

    def required_features(self, rows: int) -> list[str]:
        features = [SPARE_ROWS] if self.count < rows else []
        if self.type == "uint64":
            features.append(UINT64_IDS)
        return features

    def id_arrays(self, rows: int) -> IdArrays:
        return self.arrays

    def check(self, rows: int) -> Iterator[CheckpointError]:
        if not self.count <= self.length <= rows:
            yield broken(Rule.IDS_SPARE, "count may not exceed length, nor length the table's rows", "ids")

    @property
    def id_type(self) -> str:
        return self.type

    def spare_rows(self, rows: int) -> int:
        return rows - self.count

    def summary(self, rows: int) -> str:
        ids = "string ids" if self.are_strings else f"{self.type} ids"
        if self.count == rows:
            return ids
        return f"{ids} in {self.count:,} rows" if self.count else "every row is spare"

    def to_json(self, rows: int) -> Json:
        record: Json = {"type": self.type, "sha256": self.sha256, "stride": self.stride}
        if self.are_strings:
            record["bytes"] = self.bytes
        if self.count != rows or self.length != rows:
            record |= {"length": self.length, "count": self.count}
        return record

    @classmethod
    def from_json(cls, record: Json, rows: int) -> Self:
        size = int(record["bytes"]) if record["type"] == UTF8 else 0
        length, count = int(record.get("length", rows)), int(record.get("count", rows))
        return cls(record["type"], record["sha256"], int(record["stride"]), length, count, size)


def string_keys(encoded: Sequence[bytes]) -> NDArray:
    return np.fromiter(map(crc64.xz, encoded), np.uint64, len(encoded)).view(np.int64)


@dataclass(frozen=True)
class IdMap(RowSpace):
    """Item i says that the id `raw_ids[i]` lives in row `rows[i]`, or in row i if there is no `rows`."""

    name = "slot"
    folder = "id_map"
    has_ids = True
    has_slots = True

    scheme: str
    shard_bounds: tuple[int, ...]
    free_id: int
    """The raw id of an unused item."""
    arrays: Mapping[str, str]
    """The dtype of each array, all of which have one element per item."""
    parameters: Mapping[str, object]

    @property
    def hashes_input(self) -> bool:
        return bool(self.parameters.get("hashes_input"))

    def manifest_fields(self, rows: int) -> Json:
        return {"row_space": self.to_json()}

    def required_features(self, rows: int) -> list[str]:
        return [SLOT_ROWS]

    def id_arrays(self, rows: int) -> IdArrays:
        return {f"{self.folder}/{name}": (rows, dtype, "entry") for name, dtype in self.arrays.items()}

    def summary(self, rows: int) -> str:
        return "rows are slots: see rows_of()"

    @property
    def layout(self) -> object:
        return self.scheme, self.shard_bounds, dict(self.arrays)

    def needs_rerouting(self, saved: RowSpace) -> bool:
        if self.scheme != SORTED or not isinstance(saved, IdMap):
            return False
        ours, theirs = ((each.shard_bounds, each.parameters.get("input_hash_size")) for each in (self, saved))
        return ours != theirs

    def to_json(self) -> Json:
        return {
            "type": self.name,
            "scheme": self.scheme,
            "shard_bounds": list(self.shard_bounds),
            "free_id": tagged.encode(self.free_id, "free_id"),
            "arrays": dict(self.arrays),
            "parameters": tagged.encode_each(self.parameters, "id map parameters"),
        }

    @classmethod
    def from_json(cls, record: Json) -> Self:
        return cls(
            record["scheme"],
            integers(record["shard_bounds"]),
            int(tagged.decode(record["free_id"], "row_space.free_id")),
            record["arrays"],
            tagged.decode_each(record["parameters"], "row_space.parameters"),
        )

    def check(self, rows: int) -> Iterator[CheckpointError]:
        yield from check_folders((name, "row_space.arrays") for name in self.arrays)
        if self.arrays.get(RAW_IDS) != "int64" or self.arrays.get(ROWS, "int64") != "int64":
            message = f"an id map needs {RAW_IDS!r}, and that and {ROWS!r} must be int64"
            yield broken(Rule.ID_MAP_SHAPE, message, "row_space.arrays")
        if int(self.free_id) not in INT64:
            yield broken(Rule.ID_MAP_SHAPE, "the free id must be an int64", "row_space.free_id")
        if not are_bounds(self.shard_bounds, rows):
            message = f"shard bounds must rise strictly from 0 to {rows}"
            yield broken(Rule.ID_MAP_SHAPE, message, "row_space.shard_bounds")
