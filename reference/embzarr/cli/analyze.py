"""The commands that analyze every value: `diff` and `stats`."""

from argparse import ArgumentParser, Namespace

from embzarr.analysis.diff import diff
from embzarr.analysis.stats import stats
from embzarr.analysis.stats_report import COLUMNS, StatsReport, cells
from embzarr.cli import CHECKPOINT, LOCATION
from embzarr.cli.output import (
    Exit,
    print_json,
    print_line,
    print_table,
    progress_bar,
)


def add_diff(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=f"one checkpoint: {LOCATION}")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument("--table", metavar="NAME", help="compare only this table")
    parser.add_argument("--weights-only", action="store_true", help="ignore optimizers")
    parser.add_argument("--all-rows", action="store_true", help="name every row of a table that differs")
    parser.add_argument(
        "--top",
        metavar="N",
        type=int,
        default=10,
        help="name the N rows that moved most; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=_diff)


def _diff(options: Namespace) -> int:
    with progress_bar("comparing") as progress:
        report = diff(
            options.a,
            options.b,
            table=options.table,
            weights_only=options.weights_only,
            all_rows=options.all_rows,
            top=options.top,
            progress=progress,
        )
    if options.json:
        print_json(report.to_json())
    else:
        for line in report.lines():
            print_line(line)
    return Exit.FINE if report.same else Exit.INVALID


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
    for line in report.lines():
        print_line(line)
