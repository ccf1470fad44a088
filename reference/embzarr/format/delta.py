"""What a delta says of its base, and of the arrays that it takes from there."""

import posixpath
import re
from typing import NamedTuple

from embzarr.format.documents import Json
from embzarr.format.rules import Rule, broken

FROM_BASE = "from_base"
"""The feature of an entry that takes any array from the base."""
EXTENDED_DELTA = "extended_delta"
"""The feature of one that does so in a way that format 1.1 lacked."""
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


class Splice(NamedTuple):
    """An array of ids or of an id map, as runs that each come from a base's array or from literals."""

    array: str
    of: str | None
    """The path of the base's array. None stands for zeros."""
    runs: int
    literals: int


class Delta(NamedTuple):
    """An entry's arrays that are not stored whole, by their paths in a full checkpoint."""

    inherited: tuple[str, ...] = ()
    patched: tuple[str, ...] = ()
    rows: int = 0
    """How many rows each patch has."""
    base_rows: int | None = None
    """Set if the patched arrays have grown. Their later rows are all in the patch."""
    spliced: tuple[Splice, ...] = ()
    weights_differ: bool = False
    """The weights of every patched row differ from the base's, so changes can be listed without it."""

    @property
    def arrays(self) -> tuple[str, ...]:
        return (*self.inherited, *self.patched, *(each.array for each in self.spliced))

    @property
    def of_base(self) -> tuple[str, ...]:
        """The base's arrays that it needs."""
        return (*self.inherited, *self.patched, *(each.of for each in self.spliced if each.of))

    def patch_path(self, array: str) -> str:
        """Never the array's own name, under which a stock Zarr reader would take it for the whole."""
        return f"patch/values-{self.patched.index(array)}"

    def splice_of(self, array: str) -> Splice | None:
        return next((each for each in self.spliced if each.array == array), None)

    def splice_paths(self, splice: Splice) -> tuple[str, str]:
        """Of its runs and its literals."""
        number = self.spliced.index(splice)
        return f"patch/runs-{number}", f"patch/literals-{number}"

    def to_json(self) -> Json:
        record: Json = {"inherited": list(self.inherited), "patched": list(self.patched), "rows": self.rows}
        if self.base_rows is not None:
            record["base_rows"] = self.base_rows
        if self.spliced:
            record["spliced"] = [each._asdict() for each in self.spliced]
        if self.weights_differ:
            record["weights_differ"] = True
        return record

    @classmethod
    def from_json(cls, record: Json) -> "Delta":
        return cls(
            tuple(record["inherited"]),
            tuple(record["patched"]),
            int(record["rows"]),
            int(record["base_rows"]) if "base_rows" in record else None,
            tuple(
                Splice(each["array"], each["of"], int(each["runs"]), int(each["literals"]))
                for each in record.get("spliced", ())
            ),
            record.get("weights_differ", False),
        )
