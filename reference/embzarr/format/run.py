"""What a checkpoint records of the run that it belongs to. No reader needs any of it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.ranges import RowRanges
from embzarr.messages import Note

INFINITY, NAN = "infinity", "nan"


class RunId(NamedTuple):
    id: str
    """Empty for a run whose checkpoints are older than format 1.2."""
    began_unnamed: bool = False
    """The run's first checkpoints are of that age."""

    def matches(self, other: "RunId") -> bool:
        if self.id and other.id:
            return self.id == other.id
        return self.began_unnamed and other.began_unnamed

    def to_json(self) -> Json:
        return {"id": self.id} | ({"began_unnamed": True} if self.began_unnamed else {})

    @classmethod
    def from_json(cls, record: Json) -> "RunId":
        return cls(record["id"], record.get("began_unnamed", False))


UNNAMED = RunId("", began_unnamed=True)


class Best(NamedTuple):
    name: str
    mode: str
    number: int

    def score(self, metadata: Mapping[Any, Any]) -> float | None:
        """Lower is better."""
        value = metadata.get(self.name)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        if isinstance(value, float) and not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


class Retention(NamedTuple):
    """The rules by which a manager keeps checkpoints."""

    keep_last: int | None = 3
    keep_every: int | None = None
    keep_best: Best | None = None

    def to_json(self) -> Json:
        return self._asdict() | {"keep_best": self.keep_best._asdict() if self.keep_best else None}

    @classmethod
    def from_json(cls, record: Json) -> "Retention":
        last, every, best = (record[name] for name in cls._fields)
        return cls(
            None if last is None else int(last),
            None if every is None else int(every),
            None if best is None else Best(best["name"], best["mode"], int(best["number"])),
        )


class NotFinite(NamedTuple):
    """By key, the entries that are not finite: `NAN` for one that holds a NaN, and else `INFINITY`."""

    parameters: Mapping[str, str]
    others: Mapping[str, str]
    """Buffers, and the slots of optimizers."""

    @classmethod
    def from_json(cls, record: Json) -> "NotFinite":
        return cls(record["parameters"], record["others"])


class DamagedFile(NamedTuple):
    """One in which a read has met damage that its size does not show."""

    checkpoint: str
    """Its name in the run's folder."""
    file: str


class LostRows(NamedTuple):
    """What damage has taken of an entry."""

    key: str
    """The entry's, or the name of a part of the job's state that is lost as a whole."""
    part: str
    """One of "values", "optimizer", "columns", "ids" and "state"."""
    rows: RowRanges

    def to_json(self) -> Json:
        return {"key": self.key, "part": self.part, "rows": self.rows.pairs.tolist()}

    @classmethod
    def from_json(cls, record: Json) -> "LostRows":
        return cls(record["key"], record["part"], RowRanges(record["rows"]))

    @property
    def note(self) -> Note:
        return Note(self.key, f"the checkpoint was salvaged, and {self.text}")

    @property
    def text(self) -> str:
        if not self.rows:
            return "it was lost"
        what = "optimizer state" if self.part == "optimizer" else self.part
        noun = "row" if self.rows.count == 1 else "rows"
        return f"{self.rows.count:,} {noun} lost the {what}: {self.rows}"


class WrittenSinceBase(NamedTuple):
    """What a manager has written since it took its base, that base included: the field `spent`."""

    saves: int
    bytes: int
    """Before compression."""

    @classmethod
    def from_json(cls, record: Json) -> "WrittenSinceBase":
        return cls(int(record["saves"]), int(record["bytes"]))


_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}


def worst_in(values: NDArray, dtype: str) -> str | None:
    """`NAN`, `INFINITY` or None, for values in their stored type.

    It compares their bits, as two maxima of integers take far less time than `isfinite`.
    """
    if not (infinity := _INFINITY_BITS.get(dtype)):
        return None
    size = values.itemsize
    positive = int(values.view(f"<i{size}").max(initial=0))
    negative = int(values.view(f"<u{size}").max(initial=0)) - 2 ** (8 * size - 1)
    largest = max(positive, negative)
    if largest < infinity:
        return None
    return INFINITY if largest == infinity else NAN
