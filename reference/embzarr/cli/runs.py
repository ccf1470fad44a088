"""The commands for a run's folder: `ls`, `pin`, `unpin` and `clean`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from embzarr.cli import LOCATION
from embzarr.cli.output import Exit, print_json, print_line, print_table
from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.messages import byte_size
from embzarr.run.folder import Folder
from embzarr.run.listing import DAMAGED, RunReport, contents_of_run, list_run
from embzarr.run.pruning import leftovers
from embzarr.run.run import Run
from embzarr.storage.base import DEFAULT_TIMEOUT

_FOLDER = f"the folder of a run's checkpoints: {LOCATION}"


def _existing(location: str) -> Folder:
    folder = Folder(location)
    if reason := folder.store.why_no_checkpoint():
        raise InvalidCheckpointError(f"{folder.location} {reason.partition(', and')[0]}")
    return folder


def add_ls(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help=_FOLDER)
    parser.add_argument("--verify", action="store_true", help="check every byte, and exit 1 on any damage")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    parser.set_defaults(run=_ls)


def _ls(options: Namespace) -> int:
    folder = _existing(options.folder)
    report = list_run(folder, quick=not options.verify)
    if options.json:
        rows = [
            row._asdict() | {"time": row.time.isoformat() if row.time else None} for row in report.checkpoints
        ]
        print_json(
            {
                "folder": folder.location,
                "quick": not options.verify,
                "checkpoints": rows,
                "restore": report.restore,
                "fallback": report.fallback,
                "warnings": report.warnings,
                "refusal": report.refusal,
            }
        )
    else:
        _print_run(report)
    is_damaged = any(row.state == DAMAGED for row in report.checkpoints)
    return Exit.INVALID if options.verify and is_damaged else Exit.FINE


def _print_run(report: RunReport) -> None:
    if report.checkpoints:
        header = ["checkpoint", "step", "time (UTC)", "size", "state", "needs"]
        cells = [
            [
                row.name,
                row.step,
                f"{row.time:%Y-%m-%d %H:%M:%S}" if row.time else None,
                byte_size(row.bytes),
                f"{row.state}, pinned" if row.pinned else row.state,
                row.base,
            ]
            for row in report.checkpoints
        ]
        if not any(row.base for row in report.checkpoints):  # no deltas, so no column for their bases
            header, cells = header[:-1], [row[:-1] for row in cells]
        print_table(header, cells, right=["step", "size"])
        print()
    for row in report.checkpoints:
        if row.problem:
            print_line(f"{row.name}: {row.problem}")
        if row.pinned:
            print_line(f"{row.name} is pinned" + (f", as {row.pin_reason}" if row.pin_reason else ""))
    if report.refusal:
        print_line(f"restore() would refuse to start {report.refusal}")
        return
    for warning in report.warnings:
        print_line(f"restore() would warn: {warning}")
    if not report.restore:
        print("restore() would find no checkpoint, and start at step 0.")
    elif report.fallback == report.restore:
        print(f"restore() would take {report.restore}.")
    elif report.fallback:
        print(
            f"restore() would fail on {report.restore}; with fallback=True it would take {report.fallback}."
        )
    else:
        print(f"restore() would fail on {report.restore}; fallback=True would find no whole one before it.")


def _add_step(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help=_FOLDER)
    parser.add_argument("step", type=_step, metavar="STEP", help="a step, or a name such as step-200.1")
    parser.add_argument("--json", action="store_true", help="print what was done as JSON")


def _step(text: str) -> int | str:
    return int(text) if text.isascii() and text.isdecimal() else text.rstrip("/")


def add_pin(parser: ArgumentParser) -> None:
    _add_step(parser)
    parser.set_defaults(run=_pin)


def _pin(options: Namespace) -> int:
    run = Run(_existing(options.folder).location)
    name = run.pin(options.step)
    if options.json:
        print_json({"folder": run.path, "pinned": [name]})
    else:
        print(f"Pinned {name}.")
    return Exit.FINE


def add_unpin(parser: ArgumentParser) -> None:
    _add_step(parser)
    parser.set_defaults(run=_unpin)


def _unpin(options: Namespace) -> int:
    run = Run(_existing(options.folder).location)
    names = run.unpin(options.step)
    if options.json:
        print_json({"folder": run.path, "unpinned": names})
    else:
        print(f"Unpinned {', '.join(names)}." if names else "It was not pinned.")
    return Exit.FINE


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
    folder = _existing(options.folder)
    contents_of_run(folder)  # refuses a checkpoint's own folder
    found = leftovers(folder, options.timeout)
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
        print_json({"folder": folder.location, "leftovers": items})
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
