"""What `stats` returns, and the plain text for it that the terminal and the page share."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from embzarr.display import as_html
from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.format.geometry import Shape
from embzarr.messages import id_in_json

COLUMNS = ("table", "rows", "dim", "NaN", "inf", "min norm", "median", "max norm", "zero rows", "untouched")
_LISTED_ROWS = 10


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
                f"in {counted(rows.count, 'row')}{slots}: {', '.join(map(self.row_label, shown))}{more}"
            )
        return sentences

    def row_label(self, row: int) -> str:
        raw_id = self.ids.get(row) if isinstance(self, TableStats) else None
        return str(row) if raw_id is None else f"{row} (id {raw_id!r})"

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
    columns: dict[str, NonFinite]
    norms: Norms | None
    """None if no row in use is finite."""
    untouched_rows: RowSet | None
    untouched_unknown: str | None
    """Why `untouched_rows` is None."""
    occupied: int | None
    """Where a row can lack an id, how many hold one. Norms and untouched rows are of those alone."""
    ids: dict[int, int | str]
    """The id of each row that is named above, by its number."""

    @property
    def rows_in_use(self) -> int:
        return self.shape[0] if self.occupied is None else self.occupied

    def occupancy(self) -> str:
        used, rows, noun = self.rows_in_use, self.shape[0], "slot" if self.has_slot_rows else "row"
        return f"{used:,} of {counted(rows, noun)} hold an id ({_share(used, rows)})"

    def faults(self) -> dict[str, NonFinite]:
        columns = {f"column {name}": found for name, found in self.columns.items() if found.nan or found.inf}
        return _faults("weight", self.values, self.slots) | columns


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

    def lines(self) -> Iterator[str]:
        """What there is to say below the table of `cells`."""
        tables = self.titled_tables()
        examined = [(title, table) for title, table in tables if isinstance(table, TableStats)]
        for title, table in examined:
            if table.occupied is not None:
                yield f"{title}: {table.occupancy()}; norms and untouched rows are of those."
            if table.ids and table.norms:
                largest = (
                    f"{number(top.norm)} in row {table.row_label(top.row)}" for top in table.norms.largest[:3]
                )
                yield f"{title}: the largest norms are {', '.join(largest)}."
        for reason, count in Counter(table.untouched_unknown for _, table in examined).items():
            if reason:
                yield f"Untouched rows are unknown in {counted(count, 'table')}: {reason}."
        yield self.verdict()
        for title, entry in tables + [(entry.key, entry) for entry in self.dense]:
            yield from (f"  {title}: {finding}" for finding in entry.findings(_LISTED_ROWS))

    def _repr_html_(self) -> str:
        rows = ([title, *cells(table)] for title, table in self.titled_tables())
        verdict = self.verdict()
        return as_html(verdict, (line for line in self.lines() if line != verdict), COLUMNS, rows)

    def to_json(self) -> Json:
        tables = [asdict(table) for table in self.tables]
        for table in tables:
            table["ids"] = {row: id_in_json(raw_id) for row, raw_id in table.get("ids", {}).items()}
        return vars(self) | {
            "metadata": tagged.encode(self.metadata, "metadata"),
            "tables": tables,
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
    if not table.untouched_rows:
        return "unknown"
    return f"{table.untouched_rows.count:,} ({_share(table.untouched_rows.count, table.rows_in_use)})"


def _share(count: int, rows: int) -> str:
    """Never rounds a few rows to none, or nearly all to all."""
    share = f"{count / max(1, rows):.1%}"
    if count and share == "0.0%":
        return "<0.1%"
    return ">99.9%" if count < rows and share == "100.0%" else share


def number(value: float) -> str:
    return f"{value:.3g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
