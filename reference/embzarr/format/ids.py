"""A table's ids: their record in its manifest, the arrays that hold them, and their keys in the index."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
from fastcrc import crc64

from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div

UTF8 = "utf8"
VALUES, BYTES, OFFSETS = "ids/values", "ids/bytes", "ids/offsets"
KEYS, KEY_ROWS, FENCES = "ids/keys", "ids/rows", "ids/fences"


@dataclass(frozen=True)
class IdsRecord:
    """Tables with equal records have the same ids in the same rows, and the same index."""

    type: str
    sha256: str
    stride: int
    """The number of keys from one fence to the next."""
    bytes: int = 0
    """The length of all the strings together."""

    @property
    def are_strings(self) -> bool:
        return self.type == UTF8

    def arrays(self, rows: int) -> dict[str, tuple[int, str, str]]:
        """The length, type and dimension name of each array, by its path below the table's folder."""
        strings = {BYTES: (self.bytes, "uint8", "id_byte"), OFFSETS: (rows + 1, "int64", "id_offset")}
        return (strings if self.are_strings else {VALUES: (rows, "int64", "row")}) | {
            KEYS: (rows, "int64", "entry"),
            KEY_ROWS: (rows, "int64", "entry"),
            FENCES: (ceil_div(rows, self.stride), "int64", "fence"),
        }

    def to_json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "bytes" or self.are_strings}

    @classmethod
    def from_json(cls, record: Json) -> Self:
        size = int(record["bytes"]) if record["type"] == UTF8 else 0
        return cls(record["type"], record["sha256"], int(record["stride"]), size)


def string_keys(encoded: Sequence[bytes]) -> NDArray:
    return np.fromiter(map(crc64.xz, encoded), np.uint64, len(encoded)).view(np.int64)
