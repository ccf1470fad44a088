"""The arguments that `rows` and `export` share."""

import argparse
import os
import sys
from collections.abc import Sequence

import embzarr
from embzarr.cli.arguments import CHECKPOINT, local_path
from embzarr.cli.output import printable
from embzarr.errors import UsageError
from embzarr.tools.selection.id_file import STANDARD_INPUT, read_id_file
from embzarr.tools.selection.id_list import IdList
from embzarr.tools.selection.rows import IdKind, Selection, check_id_kind, id_limit


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("table", metavar="TABLE", help="its key, or its short name")


def add_id_arguments(parser: argparse.ArgumentParser, without_ids: str) -> None:
    # With nargs="*", argparse before Python 3.12 refuses ids that follow an option.
    ids = parser.add_argument(
        "ids",
        metavar="ID",
        nargs="+",
        default=[],
        help=f"an id, or a range START:STOP that leaves out STOP; with no ids, {without_ids}",
    )
    ids.required = False
    parser.add_argument(
        "--ids-file",
        metavar="FILE",
        type=local_path,
        action="append",
        default=[],
        help="ids as text, one-column CSV, JSON or .npy; - is standard input; may be repeated",
    )
    parser.add_argument("--slot", metavar="NAME", help="read this optimizer slot instead of the weights")
    parser.add_argument(
        "--id-kind",
        choices=[kind.value for kind in IdKind],
        help="required for a managed-collision table: whether ids are row numbers, raw ids, "
        "or ids after the model's hash function (for a table with hashes_input)",
    )


def select(options: argparse.Namespace, files: Sequence[str]) -> Selection:
    table = embzarr.open(options.path).tables[options.table]
    kind = IdKind(options.id_kind) if options.id_kind else None
    check_id_kind(table, kind)  # before standard input is waited for
    ids = IdList(id_limit(table, kind))
    for text in options.ids:
        if text == STANDARD_INPUT:
            read_id_file(text, ids)
        else:
            _add_argument(ids, text)
    for file in files:
        read_id_file(file, ids)
    for note in ids.notes:
        print(f"embzarr: {printable(note)}", file=sys.stderr)
    return Selection(table, ids if options.ids or files else None, options.slot, kind)


def _add_argument(ids: IdList, text: str) -> None:
    try:
        ids.add_argument(text)
    except UsageError:
        if os.path.isfile(text):
            raise UsageError(f"{text!r} is not an id; to read ids from it, put --ids-file first") from None
        raise
