"""Compare the values and optimizer state of two checkpoints, whatever plans saved them."""

import argparse
import math

from embzarr.cli.arguments import LOCATION
from embzarr.cli.output import Exit, print_json, printable
from embzarr.cli.progress import progress_bar
from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.tools.comparing.checkpoints import Finding, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=f"one checkpoint: {LOCATION}")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument("--weights-only", action="store_true", help="ignore optimizers")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    with progress_bar("comparing") as progress:
        result = compare(options.a, options.b, not options.weights_only, progress)
    if options.json:
        differences, notes = (list(map(_to_json, found)) for found in (result.differences, result.notes))
        print_json({"same": not differences, "differences": differences, "notes": notes})
    else:
        for line in [
            *map(_describe, result.differences),
            *(f"note: {_describe(note)}" for note in result.notes),
        ]:
            print(printable(line, keep=""))
        print(f"{'different' if result.differences else 'same'}: {result.entries} entries compared")
    return Exit.INVALID if result.differences else Exit.FINE


def _describe(finding: Finding) -> str:
    text, rows = f"{finding.key}: {finding.text}", finding.rows
    if rows:
        text += f" ({', '.join(map(str, rows.first))}{', ...' * (rows.count > len(rows.first))})"
        if "only in" not in finding.text:
            text += f", by up to {rows.largest:.3g}" if math.isfinite(rows.largest) else ", not all finitely"
    return text


def _to_json(finding: Finding) -> Json:
    document: Json = {"key": finding.key, "message": finding.text}
    if rows := finding.rows:
        document |= tagged.encode({"count": rows.count, "first": rows.first, "largest": rows.largest}, "rows")
    return document
