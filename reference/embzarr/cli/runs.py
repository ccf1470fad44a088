"""The commands for a run's folder: `ls` and `clean`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from embzarr.cli import LOCATION
from embzarr.cli.output import Exit, print_json, print_line, print_table
from embzarr.errors import UsageError
from embzarr.messages import byte_size
from embzarr.storage import open_store
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.tools.runs import DAMAGED, RunReport, leftovers, list_run

_FOLDER = f"the folder of a run's checkpoints: {LOCATION}"


def add_ls(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help=_FOLDER)
    parser.add_argument("--verify", action="store_true", help="check every byte, and exit 1 on any damage")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    parser.set_defaults(run=_ls)


def _ls(options: Namespace) -> int:
    store = open_store(options.folder)
    report = list_run(store, quick=not options.verify)
    if options.json:
        rows = [row._asdict() | {"time": row.time and row.time.isoformat()} for row in report.rows]
        outcome = {"restore": report.restore, "fallback": report.fallback, "warnings": report.warnings}
        print_json({"folder": store.location, "quick": not options.verify, "checkpoints": rows, **outcome})
    else:
        _print_run(report)
    return Exit.INVALID if options.verify and any(row.state == DAMAGED for row in report.rows) else Exit.FINE


def _print_run(report: RunReport) -> None:
    if report.rows:
        header = ["checkpoint", "step", "time (UTC)", "size", "state", "needs"]
        cells = [
            [
                row.name,
                row.step,
                row.time and f"{row.time:%Y-%m-%d %H:%M:%S}",
                byte_size(row.bytes),
                row.state,
                row.base,
            ]
            for row in report.rows
        ]
        shown = slice(None if any(row.base for row in report.rows) else -1)
        print_table(header[shown], [row[shown] for row in cells], right=["step", "size"])
        print()
    for row in report.rows:
        if row.problem:
            print_line(f"{row.name}: {row.problem}")
    for warning in report.warnings:
        print_line(f"restore() would warn: {warning}")
    if not report.restore:
        print("restore() would find no checkpoint, and start at step 0.")
    elif report.fallback == report.restore:
        print(f"restore() would take {report.restore}.")
    else:
        rescue = f"with fallback=True it would take {report.fallback}" if report.fallback else "none is older"
        print(f"restore() would fail on {report.restore}; {rescue}.")


def add_clean(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help=_FOLDER)
    parser.add_argument("--dry-run", action="store_true", help="only show what would be removed")
    parser.add_argument("--yes", action="store_true", help="do not ask first, as it does at a terminal")
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="on a store or network file system, how long a save must be still (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print what was done as JSON")
    parser.set_defaults(run=_clean)


def _clean(options: Namespace) -> int:
    if not options.timeout >= 0:
        raise UsageError(f"--timeout must not be negative, and is {options.timeout:g}")
    store = open_store(options.folder)
    found = leftovers(store, options.timeout)
    doomed = [each for each in found if each.remove]
    if found and not options.json:
        rows = [
            ["remove" if each.remove else "keep", each.name, byte_size(each.bytes), each.why]
            for each in found
        ]
        print_table(["action", "leftover", "size", "what it is"], rows, right=["size"])
        sys.stdout.flush()
    removed = doomed if doomed and not options.dry_run and _is_confirmed(options) else []
    for each in removed:
        assert each.remove
        each.remove()
    if options.json:
        items = [{"name": e.name, "bytes": e.bytes, "why": e.why, "removed": e in removed} for e in found]
        print_json({"folder": store.location, "leftovers": items})
    elif removed:
        print(f"Removed {len(removed)}, which held {byte_size(sum(each.bytes for each in removed))}.")
    else:
        print("Nothing was removed." if found else "There is nothing to remove.")
    return Exit.FINE


def _is_confirmed(options: Namespace) -> bool:
    if options.yes or options.json or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    with suppress(EOFError):
        return input("Remove these? [y/N] ").strip().lower() in ("y", "yes")
    return False
