"""The commands that analyze every value: `diff` and `stats`."""

import math
from argparse import ArgumentParser, Namespace
from collections import Counter

from embzarr.cli import CHECKPOINT, LOCATION
from embzarr.cli.output import (
    Exit,
    print_json,
    print_line,
    print_table,
    progress_bar,
)
from embzarr.tools.diff import Difference, diff
from embzarr.tools.stats import stats
from embzarr.tools.stats_report import COLUMNS, StatsReport, TableStats, cells, counted

_LISTED_ROWS = 10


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
