"""What a delta says of its base, and of the arrays that it takes from there."""

import posixpath
import re
from typing import NamedTuple

from embzarr.format.documents import Json
from embzarr.format.rules import Rule, broken

FROM_BASE = "from_base"
"""The feature of an entry that takes any array from the base."""
PATCH_ROWS = "patch/rows"
MOST_STEPS_UP, MOST_STEPS_DOWN = 4, 8
_PATH = re.compile(
    rf"(\.\./){{1,{MOST_STEPS_UP}}}((?!\.\.?(/|$))[^/\\\x00-\x1f]+(/|$)){{1,{MOST_STEPS_DOWN}}}"
)


class Base(NamedTuple):
    path: str
    """From the delta's own folder."""
    save_id: str
    sha256: str
    """Of its root."""

    @property
    def sibling(self) -> str | None:
        """Its name, if it lies in the same folder as the delta."""
        folder, name = posixpath.split(self.path)
        return name if folder == ".." else None

    @classmethod
    def from_json(cls, record: Json) -> "Base":
        if not is_base_path(record["path"]):
            raise broken(
                Rule.BASE_PATH, f"{record['path']!r:.200} is not a path that a base may have", "base.path"
            )
        return cls(record["path"], record["save_id"], record["sha256"])


def is_base_path(path: str) -> bool:
    return bool(_PATH.fullmatch(path)) and not path.endswith("/")


class Delta(NamedTuple):
    """An entry's arrays that are not stored whole, by their paths in a full checkpoint."""

    inherited: tuple[str, ...] = ()
    patched: tuple[str, ...] = ()
    rows: int = 0
    """How many rows each patch has."""

    def patch_path(self, array: str) -> str:
        """Never the array's own name, under which a stock Zarr reader would take it for the whole."""
        return f"patch/values-{self.patched.index(array)}"

    def to_json(self) -> Json:
        return {"inherited": list(self.inherited), "patched": list(self.patched), "rows": self.rows}

    @classmethod
    def from_json(cls, record: Json) -> "Delta":
        return cls(tuple(record["inherited"]), tuple(record["patched"]), int(record["rows"]))
