"""Print chosen rows of a table or of an optimizer slot."""

import argparse
import sys

from embzarr.cli.output import Exit
from embzarr.cli.selecting import add_id_arguments, add_table_arguments, select
from embzarr.errors import UsageError
from embzarr.tools.selection.id_file import STANDARD_INPUT
from embzarr.tools.selection.text import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE [ID ...]"
    add_table_arguments(parser)
    add_id_arguments(parser, without_ids="they are read from standard input")
    parser.add_argument("--format", choices=list(FORMATS), default="table", help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    files = options.ids_file
    if not options.ids and not files:
        if not sys.stdin or sys.stdin.isatty():
            raise UsageError("no ids: give some, such as 5 17 100:110, or --ids-file, or pipe them in")
        files = [STANDARD_INPUT]
    sys.stdout.writelines(FORMATS[options.format](select(options, files)))
    return Exit.FINE
