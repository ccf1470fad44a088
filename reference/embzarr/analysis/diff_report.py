"""What `diff` returns, as text, JSON and HTML."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from embzarr.analysis.row_differences import SHOWN_ROWS, DifferingRows
from embzarr.display import as_html
from embzarr.errors import printable
from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.format.entries import DENSE, TABLES
from embzarr.messages import Note, grouped, id_in_json, listed

_MOST_DENSE = 2
"""The text sums up the dense entries if more than this many differ."""


@dataclass(frozen=True)
class Difference:
    key: str
    message: str
    rows: DifferingRows | None = None
    section: str | None = None
    """"tables" or "dense", or None for the rest of the job."""
    by_id: bool = False
    """Whether rows were paired by their ids."""

    def lines(self) -> Iterator[str]:
        text, rows = f"{self.key}: {self.message}", self.rows
        if not rows:
            yield text
            return
        ids = [None] * len(rows.rows) if rows.ids is None else rows.ids.tolist()
        more = ", ..." if rows.count > len(ids) else ""
        labels = ", ".join(map(self._label, rows.rows.tolist(), ids))
        yield f"{text} ({labels}{more}){_by_up_to(rows.largest)}"
        if (
            self.section == TABLES
            and self.message.startswith("weight")
            and rows.count > 1
            and rows.moved_most
        ):
            moved = (f"{self._label(each.row, each.id)} by {each.distance:.3g}" for each in rows.moved_most)
            yield f"  moved most: {', '.join(moved)}"

    def _label(self, row: int, raw_id: int | str | None) -> str:
        if raw_id is None:
            return f"empty row {row}" if self.rows and self.rows.ids is not None else str(row)
        return repr(raw_id) if self.by_id or isinstance(raw_id, str) else f"id {raw_id}"

    def to_json(self) -> Json:
        document: Json = {"key": self.key, "message": self.message}
        if not (rows := self.rows):
            return document
        ids = None if rows.ids is None else rows.ids.tolist()
        first = (ids if self.by_id and ids else rows.rows.tolist())[:SHOWN_ROWS]
        largest = math.inf if rows.largest is None else rows.largest
        document |= tagged.encode({"count": rows.count, "first": first, "largest": largest}, "rows")
        return document | {
            "rows": rows.rows.tolist(),
            "ids": ids and list(map(id_in_json, ids)),
            "moved_most": [
                {"row": row, "id": id_in_json(raw_id), "distance": tagged.encode(distance, "distance")}
                for row, raw_id, distance in rows.moved_most
            ],
        }


def _by_up_to(largest: float | None) -> str:
    if largest is None:
        return ""
    return f", by up to {largest:.3g}" if math.isfinite(largest) else ", not all finitely"


@dataclass(frozen=True, repr=False)
class DiffReport:
    differences: list[Difference]
    """Those of the tables first."""
    notes: list[Note]
    entries: int
    """How many pairs of entries were compared."""
    tables: Mapping[str, DifferingRows]
    """The rows whose weights differ, for each table whose weights could be compared; by key or short name."""

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def _verdict(self) -> str:
        return f"{'same' if self.same else 'different'}: {self.entries} entries compared"

    def lines(self) -> Iterator[str]:
        dense = [each for each in self.differences if each.section == DENSE]
        keys = list(dict.fromkeys(each.key for each in dense))
        for difference in self.differences:
            if difference.section != DENSE or len(keys) <= _MOST_DENSE:
                yield from difference.lines()
            elif difference is dense[0]:
                gaps = [each.rows.largest for each in dense if each.rows and each.rows.largest is not None]
                extent = _by_up_to(max(gaps, default=None))
                yield f"{len(keys):,} dense entries differ{extent}: {listed(keys, 3)}"
                yield from (f"  {line}" for line in _grouped(dense))
        yield from (f"note: {note.key}: {note.text}" for note in self.notes)
        yield self._verdict

    def __repr__(self) -> str:
        return "\n".join(printable(line, keep="") for line in self.lines())

    def _repr_html_(self) -> str:
        moved = ((key, *each) for key, rows in self.tables.items() for each in rows.moved_most)
        cells = ([key, row, raw_id, f"{distance:.4g}"] for key, row, raw_id, distance in moved)
        lines = [line for line in self.lines() if not line.startswith("  moved most")][:-1]
        return as_html(self._verdict, lines, ["moved most in", "row", "id", "distance"], cells)

    def to_json(self) -> Json:
        return {
            "same": self.same,
            "differences": [difference.to_json() for difference in self.differences],
            "notes": [{"key": note.key, "message": note.text} for note in self.notes],
        }


def _grouped(differences: list[Difference]) -> list[str]:
    """What differs other than values, such as a learning rate, which is mostly the same for every layer."""
    return grouped((Note(each.key, each.message) for each in differences if not each.rows), most=3)
