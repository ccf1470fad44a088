"""A table's ids: their record in its manifest, the arrays that hold them, and their keys in the index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from fastcrc import crc64

from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div

UTF8 = "utf8"
SPARE_ROWS = "spare_rows"
"""The feature of a table in which some rows have no id."""
BYTES, PRESENT = "ids/bytes", "ids/present"
KEYS, KEY_ROWS, FENCES = "ids/keys", "ids/rows", "ids/fences"


@dataclass(frozen=True)
class IdsRecord:
    """Tables with equal records have the same ids in the same rows, and the same index."""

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
    def by_row(self) -> str:
        """The path of the integers, or of the strings' offsets."""
        return by_row_path(self.are_strings, self.has_gaps)

    @property
    def digested(self) -> list[str]:
        """The arrays that `sha256` covers, in order."""
        return [path for path in self.arrays if path not in (KEYS, KEY_ROWS, FENCES)]

    @property
    def arrays(self) -> dict[str, tuple[int, str, str]]:
        """The length, type and dimension name of each array, by its path below the table's folder."""
        arrays = {self.by_row: (self.length, "int64", "row")}
        if self.are_strings:
            arrays = {
                self.by_row: (self.length + 1, "int64", "id_offset"),
                BYTES: (self.bytes, "uint8", "id_byte"),
            }
        if self.has_gaps:
            arrays[PRESENT] = (self.length, "bool", "row")
        return arrays | {
            KEYS: (self.count, "int64", "entry"),
            KEY_ROWS: (self.count, "int64", "entry"),
            FENCES: (ceil_div(self.count, self.stride), "int64", "fence"),
        }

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


def by_row_path(are_strings: bool, has_gaps: bool) -> str:
    """With gaps it has another name, under which no stock Zarr reader takes a filler for an id."""
    name = "offsets" if are_strings else "values"
    return f"ids/masked_{name}" if has_gaps else f"ids/{name}"


def string_keys(encoded: Sequence[bytes]) -> NDArray:
    return np.fromiter(map(crc64.xz, encoded), np.uint64, len(encoded)).view(np.int64)
