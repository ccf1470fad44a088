"""A report as one HTML page that loads nothing and runs nothing."""

import html
import json
from collections.abc import Iterable, Iterator
from importlib import resources

from embzarr.checkpoint.reader import Checkpoint
from embzarr.format.documents import Json
from embzarr.format.entries import Sharding
from embzarr.parallel import Progress
from embzarr.tools.exporting.output_file import replacing
from embzarr.tools.statistics import plots, wording
from embzarr.tools.statistics.report import faulty_arrays, gather

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LISTED_ROWS = 20


def write_page(checkpoint: Checkpoint, path: str, progress: Progress | None = None) -> Json:
    """Returns the report. The file is opened first, so that a wrong path does not waste a long scan."""
    with replacing(path, checkpoint.path) as file:
        report = gather(checkpoint, progress)
        file.writelines(part.encode() for part in _page(checkpoint, report))
    return report


def _text(text: str) -> str:
    """Every string from a checkpoint passes through here. Invisible characters are spelled out."""
    return html.escape("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text))


def _page(checkpoint: Checkpoint, report: Json) -> Iterator[str]:
    name = _text(report["path"].rstrip("/").rpartition("/")[2])
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    step = "no step" if report["step"] is None else f"step {report['step']:,}"
    sound = not any(wording.findings(entry, 0) for entry in report["tables"] + report["dense"])
    yield (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{name}: embzarr stats</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style></head>\n'
        f'<body><h1>{name}</h1><p class="soft">{_text(report["path"])} · {step}</p>'
        f'<p class="verdict {"good" if sound else "bad"}">{wording.verdict(report)}</p>\n'
    )
    if report["metadata"]:
        metadata = _text(json.dumps(report["metadata"], indent=2, ensure_ascii=False))
        yield f"<details><summary>Metadata</summary><pre>{metadata}</pre></details>\n"
    tables = list(zip(map(_text, wording.titles(report)), report["tables"], strict=True))
    if tables:
        yield _overview(tables)
    in_dense = [f"{e['key']}: {line}" for e in report["dense"] for line in wording.findings(e, _LISTED_ROWS)]
    if in_dense:
        yield f'<section class="faulty"><h2>Dense entries</h2>{_findings(in_dense)}</section>\n'
    for index, (title, table) in enumerate(tables):
        found = wording.findings(table, _LISTED_ROWS)
        yield f'<section id="t{index}" class="{"faulty" if found else "sound"}"><h2>{title}</h2>'
        yield f'<p class="soft">{_facts(table)}</p>{_findings(found)}'
        if "unsupported" not in table and all(table["shape"]):
            layout = _layout(checkpoint.tables[table["key"]].sharding, table)
            yield f'<div class="figures">{_norms(table)}{_positions(table)}{layout}</div>'
        yield "</section>\n"
    yield "</body></html>\n"


def _overview(tables: list[tuple[str, Json]]) -> str:
    """Tables with findings come first, as they would be lost among a thousand others."""
    lines = ["".join(f"<th>{column}</th>" for column in wording.COLUMNS)]
    for index, (title, table) in sorted(enumerate(tables), key=lambda x: not wording.findings(x[1][1], 0)):
        line = f'<td><a href="#t{index}">{title}</a></td>'
        for column, cell in zip(wording.COLUMNS[1:], wording.cells(table), strict=True):
            opening = '<td class="bad">' if column in ("NaN", "inf") and cell != "0" else "<td>"
            line += f"{opening}{_text(cell)}</td>"
        lines.append(line)
    rows = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<section><div class="scroll"><table>{rows}</table></div></section>\n'


def _findings(sentences: Iterable[str]) -> str:
    items = "".join(f"<li>{_text(sentence)}</li>" for sentence in sentences)
    return items and f'<ul class="bad">{items}</ul>'


def _facts(table: Json) -> str:
    rows, dim = table["shape"]
    values = f"{table['bits']}-bit" if table.get("bits") else table["dtype"]
    facts = [table["key"], f"{rows:,} \N{MULTIPLICATION SIGN} {dim:,} {values}", table.get("optimizer")]
    if table.get("row_space") == "slot":
        facts.append("row numbers are slots, not raw ids")
    return " · ".join(_text(fact) for fact in facts if fact)


def _figure(caption: str, plot: str, *notes: str) -> str:
    lines = "".join(f"<p>{_text(note)}</p>" for note in notes)
    return f"<figure><figcaption>{caption}</figcaption>{plot}{lines}</figure>"


def _norms(table: Json) -> str:
    norms = table["norms"]
    if not norms or not norms["histogram"]["counts"]:
        return _figure("Row norms", "", "Every finite row is zero." if norms else "No row is finite.")
    low, median, high = (wording.number(norms["percentiles"][p]) for p in ("1", "50", "99"))
    largest = ", ".join(f"{wording.number(top['norm'])} (row {top['row']})" for top in norms["largest"][:3])
    notes = [f"Median {median}; 98% lie from {low} to {high}.", f"Largest: {largest}."]
    notes += [f"Not drawn: {wording.counted(norms['zero_rows'], 'zero row')}."] if norms["zero_rows"] else []
    return _figure("Row norms, on a log axis", plots.norm_histogram(norms["histogram"]), *notes)


def _positions(table: Json) -> str:
    untouched = table["untouched_rows"]
    faults = [found["non_finite_rows"] for _, found in faulty_arrays(table)]
    plot = plots.row_bands(table["shape"][0], untouched, faults) if untouched or faults else ""
    notes = [
        f"{wording.untouched(table)} never had a gradient."
        if untouched
        else f"Unknown: {table['untouched_unknown']}."
    ]
    notes += ["Red marks rows with NaN or infinite values."] if faults else []
    return _figure("Untouched rows", plot, *notes)


def _layout(sharding: Sharding, table: Json) -> str:
    shards, ranks = wording.counted(len(sharding.table.ranks), "shard"), f"world size {sharding.world_size:,}"
    return _figure(
        "Shard layout", plots.shard_layout(sharding, table["shape"]), f"{sharding.type}, {shards}, {ranks}."
    )
