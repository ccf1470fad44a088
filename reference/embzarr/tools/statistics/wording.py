"""The cells and sentences that the terminal and the page share. All of it is plain text."""

from collections import Counter

from embzarr.format.documents import Json
from embzarr.tools.statistics.report import faulty_arrays

COLUMNS = ("table", "rows", "dim", "NaN", "inf", "min norm", "median", "max norm", "zero rows", "untouched")


def titles(report: Json) -> list[str]:
    """Each table's short name, or its key where the name is shared."""
    uses = Counter(table["name"] for table in report["tables"])
    return [table["name" if uses[table["name"]] == 1 else "key"] for table in report["tables"]]


def number(value: float) -> str:
    return f"{value:.3g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def share(count: int, total: int) -> str:
    """Never rounds a few to none, or nearly all to all."""
    text = f"{count / max(1, total):.1%}"
    return "<0.1%" if count and text == "0.0%" else ">99.9%" if count < total and text == "100.0%" else text


def untouched(table: Json) -> str:
    found = table["untouched_rows"]
    return f"{found['count']:,} ({share(found['count'], table['shape'][0])})" if found else "unknown"


def cells(table: Json) -> list[str]:
    """For all of `COLUMNS` but the first. NaNs and infinities include those in the optimizer's state."""
    size = [f"{length:,}" for length in table["shape"]]
    if "unsupported" in table:
        return [*size, *["-"] * 7]
    faults = [f"{sum(found[kind] for _, found in faulty_arrays(table)):,}" for kind in ("nan", "inf")]
    spread = ["-"] * 4
    if norms := table["norms"]:
        spread = [*map(number, (norms["min"], norms["percentiles"]["50"], norms["max"]))]
        spread.append(f"{norms['zero_rows']:,}")
    return [*size, *faults, *spread, untouched(table)]


def findings(entry: Json, most_rows: int) -> list[str]:
    if "unsupported" in entry:
        return [f"not examined: {entry['unsupported']}"]
    sentences = []
    for label, found in faulty_arrays(entry):
        rows = found["non_finite_rows"]
        shown = rows["first"][:most_rows]
        more = f" and {rows['count'] - len(shown):,} more" if rows["count"] > len(shown) else ""
        slots = " (slot numbers, not raw ids)" if entry.get("row_space") == "slot" else ""
        sentences.append(
            f"{label} has {found['nan']:,} NaN and {counted(found['inf'], 'infinite value')} "
            f"in {counted(rows['count'], 'row')}{slots}: {', '.join(map(str, shown))}{more}"
        )
    return sentences


def verdict(report: Json) -> str:
    tables, dense = report["tables"], report["dense"]
    skipped = sum("unsupported" in entry for entry in tables + dense)
    faulty = [sum(any(faulty_arrays(entry)) for entry in entries) for entries in (tables, dense)]
    examined = [sum("unsupported" not in entry for entry in entries) for entries in (tables, dense)]
    in_tables, in_dense = faulty if any(faulty) else examined
    places = [counted(in_tables, "table")] if in_tables or not in_dense else []
    places += [counted(in_dense, "dense entry", "dense entries")] if in_dense else []
    sentence = f"{'NaN' if any(faulty) else 'No NaN'} or infinite values in {' and '.join(places)}."
    return sentence + (f" Not examined: {counted(skipped, 'entry', 'entries')}." if skipped else "")
