"""The `conformance` command: test a reader or writer, in any language, against the specification."""

import argparse
import os
import textwrap
from pathlib import Path

from embzarr.cli import local_path
from embzarr.cli.output import Exit, print_json, print_table, printable
from embzarr.conformance.cases import FEATURES
from embzarr.conformance.export import export_cases
from embzarr.conformance.runner import VERDICTS, Report, Settings, run_kit
from embzarr.errors import UsageError

_FAILURES_SHOWN = 20
_LONGEST_TIMEOUT = 86_400


def add_conformance(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for role in ("reader", "writer"):
        usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
        subparser = actions.add_parser(role, help=f"test a {role} through its adapter", usage=usage)
        _add_role_arguments(subparser, role)
    cases = actions.add_parser("cases", help="write the cases into a folder")
    cases.add_argument("folder", metavar="DIR", type=local_path, help="a local folder, new or empty")
    parser.set_defaults(run=_conformance)


def _add_role_arguments(parser: argparse.ArgumentParser, role: str) -> None:
    add = parser.add_argument
    add("command", metavar="COMMAND", nargs="+", help="the adapter; see conformance/PROTOCOL.md")
    add("--case", metavar="PATTERN", action="append", default=[], help="run only this rule, or glob of cases")
    for option, verb in (("--only", "run only"), ("--without", "skip")):
        text = f"{verb} the cases that need one of: %(choices)s"
        add(option, metavar="FEATURE", action="append", default=[], choices=FEATURES, help=text)
    if role == "reader":
        add("--validator", action="store_true", help="demand that every invalid case is rejected")
    timeout, jobs = Settings.timeout, min(4, os.cpu_count() or 1)
    add("--timeout", metavar="SECONDS", type=float, default=timeout, help="for each reply (%(default)s)")
    add("--jobs", metavar="N", type=int, default=jobs, help="copies to run (%(default)s)")
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", metavar="FILE", type=local_path, help="also write the report as JUnit XML")


def _conformance(options: argparse.Namespace) -> int:
    if options.action == "cases":
        counts = export_cases(Path(options.folder))
        print(printable(f"{options.folder}: {counts['reader']} reader and {counts['writer']} writer cases"))
        return Exit.FINE
    if options.jobs < 1 or not 0 < options.timeout <= _LONGEST_TIMEOUT:
        raise UsageError(f"--jobs must be at least 1, and --timeout above 0 and at most {_LONGEST_TIMEOUT}")
    settings = Settings(
        patterns=options.case,
        only=options.only,
        without=options.without,
        validator=getattr(options, "validator", False),
        timeout=options.timeout,
        jobs=options.jobs,
    )
    report = run_kit(options.action, options.command, settings)
    if options.json:
        print_json(report.to_json())
    else:
        _print(report)
    if options.junit:
        report.save_junit(options.junit)
    if report.ok:
        return Exit.FINE
    return Exit.INVALID if report.failures else Exit.UNSUPPORTED


def _print(report: Report) -> None:
    rows = [
        [rule, *(count or None for count in counts.values())] for rule, counts in report.by_rule().items()
    ]
    print_table(["rule", *VERDICTS], rows, right=VERDICTS)
    for failure in report.failures[:_FAILURES_SHOWN]:
        print(f"\nFAILED {failure.case} [{failure.rule}]")
        print(textwrap.indent(printable(failure.message), "  "))
    if len(report.failures) > _FAILURES_SHOWN:
        print(f"\n{len(report.failures) - _FAILURES_SHOWN} more failures are in --json")
    totals = ", ".join(f"{count} {verdict}" for verdict, count in report.totals.items())
    print(f"\n{report.role}: {totals}; optional features: {', '.join(report.features) or 'none'}")
