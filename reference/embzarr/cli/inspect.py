"""The commands that look at whole checkpoints: `info`, `verify`, `diff` and `stats`."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections import Counter

from embzarr.checkpoint.verification import verify_path
from embzarr.cli.arguments import CHECKPOINT, LOCATION
from embzarr.cli.output import (
    Exit,
    byte_size,
    optimizer_cells,
    print_json,
    print_line,
    print_table,
    printable,
    progress_bar,
)
from embzarr.format import tagged
from embzarr.parallel import Meter
from embzarr.tools.diff import Difference, diff
from embzarr.tools.info import EntryInfo, InfoReport, info
from embzarr.tools.stats import stats
from embzarr.tools.stats_report import COLUMNS, StatsReport, TableStats, cells, counted

_LISTED_ROWS = 10


def add_info(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.set_defaults(run=_info)


def _info(options: Namespace) -> int:
    report = info(options.path)
    if options.json:
        print_json(report.to_json())
    else:
        _print_info(report)
    return Exit.UNSUPPORTED if any(entry.unsupported for entry in report.tables + report.dense) else Exit.FINE


def _print_info(report: InfoReport) -> None:
    step = "no step" if report.step is None else f"step {report.step}"
    print(f"{printable(report.path)}: format {report.version}, {step}, {byte_size(report.bytes)}")
    if report.metadata:
        text = json.dumps(tagged.encode(report.metadata, "metadata"), ensure_ascii=False)
        print("metadata:", printable(text if len(text) <= 400 else text[:400] + "... (see --json)"))
    if report.tables:
        uses = Counter(table.name for table in report.tables)
        print()
        print_table(
            ["table", "rows", "dim", "dtype", "size", "sharding", "optimizer", "lr", "step"],
            [[each.name if uses[each.name] == 1 else each.key, *_info_cells(each)] for each in report.tables],
            right=["rows", "dim", "size"],
        )
    dense_size = byte_size(sum(entry.bytes for entry in report.dense))
    print(f"\ntables: {len(report.tables)}; dense entries: {len(report.dense)}, {dense_size}")
    for entry in report.tables + report.dense:
        if entry.unsupported:
            print(printable(f"unsupported: {entry.key} {entry.unsupported}"))


def _info_cells(table: EntryInfo) -> list[object]:
    (rows, dim), sharding = table.shape, table.sharding
    if not sharding:
        return [f"{rows:,}", dim, table.dtype, None, None, *optimizer_cells(None)]
    return [
        f"{rows:,} slots" if table.row_space == "slot" else f"{rows:,}",
        dim,
        f"{table.bits}-bit" if table.bits else table.dtype,
        byte_size(table.bytes),
        f"{sharding.type} x{sharding.shards}" if sharding.shards > 1 else sharding.type,
        *optimizer_cells(table.optimizer),
    ]


def add_verify(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--quick", action="store_true", help="check only manifests and file sizes")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_verify)


def _verify(options: Namespace) -> int:
    with progress_bar("verifying") as progress:
        report = verify_path(options.path, options.quick, Meter(progress))
    if options.json:
        fields = ("rule", "message", "file", "json_path", "table", "rows")
        problems = [{name: getattr(problem, name) for name in fields} for problem in report.problems]
        counts = {"files": report.files, "bytes": report.bytes}
        print_json({"ok": report.ok, "unsupported": report.unsupported, **counts, "problems": problems})
    else:
        print(printable(str(report)))
    if report.ok:
        return Exit.FINE
    return Exit.UNSUPPORTED if report.unsupported else Exit.INVALID


def add_diff(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=f"one checkpoint: {LOCATION}")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument("--weights-only", action="store_true", help="ignore optimizers")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=_diff)


def _diff(options: Namespace) -> int:
    with progress_bar("comparing") as progress:
        report = diff(options.a, options.b, weights_only=options.weights_only, progress=progress)
    if options.json:
        print_json(report.to_json())
    else:
        for difference in report.differences:
            print_line(_describe(difference))
        for note in report.notes:
            print_line(f"note: {note.key}: {note.text}")
        print(f"{'different' if report.differences else 'same'}: {report.entries} entries compared")
    return Exit.INVALID if report.differences else Exit.FINE


def _describe(difference: Difference) -> str:
    text, rows = f"{difference.note.key}: {difference.note.text}", difference.rows
    if rows:
        more = ", ..." if rows.count > len(rows.first) else ""
        text += f" ({', '.join(map(str, rows.first))}{more})"
        if rows.largest is not None:
            text += f", by up to {rows.largest:.3g}" if math.isfinite(rows.largest) else ", not all finitely"
    return text


def add_stats(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--html", metavar="OUT", help="also write a self-contained page with plots")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.set_defaults(run=_stats)


def _stats(options: Namespace) -> int:
    with progress_bar("scanning") as progress:
        report = stats(options.path, html=options.html, progress=progress)
    if options.json:
        print_json(report.to_json())
    else:
        _print_stats(report)
    return Exit.UNSUPPORTED if report.unexamined else Exit.FINE


def _print_stats(report: StatsReport) -> None:
    tables = report.titled_tables()
    if tables:
        print_table(COLUMNS, [[title, *cells(table)] for title, table in tables], right=COLUMNS[1:])
        print()
    reasons = Counter(table.untouched_unknown for table in report.tables if isinstance(table, TableStats))
    for reason, count in reasons.items():
        if reason:
            print_line(f"Untouched rows are unknown in {counted(count, 'table')}: {reason}.")
    print_line(report.verdict())
    for title, entry in tables + [(entry.key, entry) for entry in report.dense]:
        for finding in entry.findings(_LISTED_ROWS):
            print_line(f"  {title}: {finding}")
