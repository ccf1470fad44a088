"""What `stats` returns, and the plain text for it that the terminal and the page share."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.format.geometry import Shape

COLUMNS = ("table", "rows", "dim", "NaN", "inf", "min norm", "median", "max norm", "zero rows", "untouched")


@dataclass(frozen=True)
class RowSet:
    """How many rows, the first few, and how many lie in each band of `band_rows` rows."""

    count: int
    first: list[int]
    band_rows: int
    bands: list[int]


@dataclass(frozen=True)
class NonFinite:
    nan: int
    inf: int
    non_finite_rows: RowSet


@dataclass(frozen=True)
class RowNorm:
    row: int
    norm: float


@dataclass(frozen=True)
class Histogram:
    """Of the norms above zero, in bars of one width on a logarithmic axis."""

    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Norms:
    """Of the finite rows."""

    rows: int
    zero_rows: int
    min: float
    mean: float
    max: float
    percentiles: dict[int, float]
    largest: list[RowNorm]
    histogram: Histogram


@dataclass(frozen=True)
class EntryStats:
    """What every entry of a report has."""

    key: str
    name: str
    shape: Shape
    dtype: str

    def faults(self) -> dict[str, NonFinite]:
        """The arrays that hold a NaN or an infinity, by label."""
        return {}

    def findings(self, most_rows: int) -> list[str]:
        sentences = []
        slots = " (slot numbers, not raw ids)" if self.has_slot_rows else ""
        for label, found in self.faults().items():
            rows = found.non_finite_rows
            shown = rows.first[:most_rows]
            more = f" and {rows.count - len(shown):,} more" if rows.count > len(shown) else ""
            sentences.append(
                f"{label} has {found.nan:,} NaN and {counted(found.inf, 'infinite value')} "
                f"in {counted(rows.count, 'row')}{slots}: {', '.join(map(str, shown))}{more}"
            )
        return sentences

    @property
    def has_findings(self) -> bool:
        return bool(self.findings(0))

    @property
    def has_slot_rows(self) -> bool:
        return isinstance(self, TableStats) and self.row_space == "slot"


@dataclass(frozen=True)
class Unexamined(EntryStats):
    unsupported: str

    def findings(self, most_rows: int) -> list[str]:
        return [f"not examined: {self.unsupported}"]


@dataclass(frozen=True)
class DenseStats(EntryStats):
    values: NonFinite
    slots: dict[str, NonFinite]

    def faults(self) -> dict[str, NonFinite]:
        return _faults("value", self.values, self.slots)


@dataclass(frozen=True)
class TableStats(EntryStats):
    bits: int | None
    row_space: str
    optimizer: str | None
    values: NonFinite
    slots: dict[str, NonFinite]
    norms: Norms | None
    """None if no row is finite."""
    untouched_rows: RowSet | None
    untouched_unknown: str | None
    """Why `untouched_rows` is None."""

    def faults(self) -> dict[str, NonFinite]:
        return _faults("weight", self.values, self.slots)


def _faults(label: str, values: NonFinite, slots: Mapping[str, NonFinite]) -> dict[str, NonFinite]:
    arrays = {label: values} | {f"slot {name}": found for name, found in slots.items()}
    return {name: found for name, found in arrays.items() if found.nan or found.inf}


@dataclass(frozen=True)
class StatsReport:
    path: str
    step: int | None
    metadata: Mapping[Any, Any]
    tables: list[EntryStats]
    """Each is a `TableStats` or `Unexamined`."""
    dense: list[EntryStats]
    """Each is a `DenseStats` or `Unexamined`."""

    @property
    def unexamined(self) -> int:
        return sum(isinstance(entry, Unexamined) for entry in self.tables + self.dense)

    def verdict(self) -> str:
        is_faulty = any(entry.faults() for entry in self.tables + self.dense)

        def is_meant(entry: EntryStats) -> bool:
            return bool(entry.faults()) if is_faulty else not isinstance(entry, Unexamined)

        tables, dense = sum(map(is_meant, self.tables)), sum(map(is_meant, self.dense))
        places = [counted(tables, "table")] if tables or not dense else []
        if dense:
            places.append(counted(dense, "dense entry", "dense entries"))
        sentence = f"{'NaN' if is_faulty else 'No NaN'} or infinite values in {' and '.join(places)}."
        if self.unexamined:
            sentence += f" Not examined: {counted(self.unexamined, 'entry', 'entries')}."
        return sentence

    def titled_tables(self) -> list[tuple[str, EntryStats]]:
        """A title is the short name, or the key where the name is shared."""
        uses = Counter(table.name for table in self.tables)
        return [(table.name if uses[table.name] == 1 else table.key, table) for table in self.tables]

    def to_json(self) -> Json:
        return vars(self) | {
            "metadata": tagged.encode(self.metadata, "metadata"),
            "tables": [asdict(table) for table in self.tables],
            "dense": [asdict(entry) for entry in self.dense],
        }


def cells(table: EntryStats) -> list[str]:
    """For all of `COLUMNS` but the first. NaNs and infinities include those in the optimizer's state."""
    size = [f"{length:,}" for length in table.shape]
    if not isinstance(table, TableStats):
        return size + ["-"] * 7
    faults = table.faults().values()
    non_finite = [f"{sum(found.nan for found in faults):,}", f"{sum(found.inf for found in faults):,}"]
    spread = ["-"] * 4
    if norms := table.norms:
        spread = [number(norms.min), number(norms.percentiles[50]), number(norms.max), f"{norms.zero_rows:,}"]
    return [*size, *non_finite, *spread, untouched(table)]


def untouched(table: TableStats) -> str:
    """Never rounds a few rows to none, or nearly all to all."""
    if not table.untouched_rows:
        return "unknown"
    count, rows = table.untouched_rows.count, table.shape[0]
    share = f"{count / max(1, rows):.1%}"
    if count and share == "0.0%":
        share = "<0.1%"
    elif count < rows and share == "100.0%":
        share = ">99.9%"
    return f"{count:,} ({share})"


def number(value: float) -> str:
    return f"{value:.3g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
