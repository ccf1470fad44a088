"""Check a checkpoint against the format, and list every problem."""

import argparse

from embzarr.checkpoint.verification import verify_path
from embzarr.cli.arguments import CHECKPOINT
from embzarr.cli.output import Exit, print_json, printable
from embzarr.cli.progress import progress_bar
from embzarr.parallel import Meter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--quick", action="store_true", help="check only manifests and file sizes")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    with progress_bar("verifying") as progress:
        report = verify_path(options.path, options.quick, Meter(progress))
    if options.json:
        fields = ("rule", "message", "file", "json_path", "table", "rows")
        problems = [{name: getattr(problem, name) for name in fields} for problem in report.problems]
        counts = {"files": report.files, "bytes": report.bytes}
        print_json({"ok": report.ok, "unsupported": report.unsupported, **counts, "problems": problems})
    else:
        print(printable(str(report)))
    return Exit.FINE if report.ok else Exit.UNSUPPORTED if report.unsupported else Exit.INVALID
