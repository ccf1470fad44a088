"""Find NaN and infinite values, the spread of row norms, and rows that the optimizer never touched."""

import argparse
from collections import Counter

import embzarr
from embzarr.cli.arguments import CHECKPOINT
from embzarr.cli.output import Exit, print_json, print_table, printable
from embzarr.cli.progress import progress_bar
from embzarr.format.documents import Json
from embzarr.tools.statistics import wording
from embzarr.tools.statistics.page import write_page
from embzarr.tools.statistics.report import gather

_LISTED_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--html", metavar="OUT", help="also write a self-contained page with plots")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(options: argparse.Namespace) -> int:
    checkpoint = embzarr.open(options.path)
    with progress_bar("scanning") as progress:
        if options.html is None:
            report = gather(checkpoint, progress)
        else:
            report = write_page(checkpoint, options.html, progress)
    if options.json:
        print_json(report)
    else:
        _print(report)
    complete = all("unsupported" not in entry for entry in report["tables"] + report["dense"])
    return Exit.FINE if complete else Exit.UNSUPPORTED


def _print(report: Json) -> None:
    tables = list(zip(wording.titles(report), report["tables"], strict=True))
    if tables:
        lines = [[title, *wording.cells(table)] for title, table in tables]
        print_table(wording.COLUMNS, lines, right=wording.COLUMNS[1:])
        print()
    reasons = Counter(table.get("untouched_unknown") for _, table in tables)
    notes = [
        f"Untouched rows are unknown in {wording.counted(count, 'table')}: {reason}."
        for reason, count in reasons.items()
        if reason
    ]
    notes.append(wording.verdict(report))
    for title, entry in [*tables, *((entry["key"], entry) for entry in report["dense"])]:
        notes += [f"  {title}: {finding}" for finding in wording.findings(entry, _LISTED_ROWS)]
    for note in notes:
        print(printable(note, keep=""))
