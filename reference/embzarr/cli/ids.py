"""The ids that a command is given, as words and as files."""

import os
import sys
from argparse import ArgumentParser, Namespace

from embzarr.analysis.selection import ID_COLUMNS, WantedIds
from embzarr.cli import literal, local_path
from embzarr.errors import UsageError
from embzarr.rows.id_files import Ids, parse_list

STANDARD_INPUT = "-"


def add_id_arguments(parser: ArgumentParser, without_ids: str) -> None:
    # With nargs="*", argparse before Python 3.12 refuses ids that follow an option.
    ids = parser.add_argument(
        "ids",
        metavar="ID",
        nargs="+",
        type=literal,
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
    parser.add_argument(
        "--id-kind",
        choices=list(ID_COLUMNS),
        help="for a table with ids or managed collision, whether ids are row numbers, raw ids, or ids "
        "after the model's hash function; all commands but erase require it",
    )


def add_given_ids(options: Namespace, wanted: WantedIds) -> None:
    """This is the one place where the words of a command become ids."""
    for word in options.ids:
        if wanted.takes_strings:
            wanted.add([word])
        elif word == STANDARD_INPUT:
            _add_file(wanted, word)
        else:
            for ids in _integers_in(word, wanted.limit):
                wanted.add(ids)
    for path in options.ids_file:
        _add_file(wanted, path)


def _integers_in(word: str, limit: int) -> Ids:
    try:
        if ids := parse_list(word, limit):
            return ids
    except UsageError:
        if not os.path.isfile(word):
            raise
        raise UsageError(f"{word!r} is not an id; to read ids from it, put --ids-file first") from None
    raise UsageError(f"{word!r} is not an id")


def _add_file(wanted: WantedIds, path: str) -> None:
    if path != STANDARD_INPUT:
        wanted.add_file(path)
        return
    try:
        data = sys.stdin.buffer.read() if sys.stdin else b""
    except OSError as error:
        raise UsageError(f"cannot read ids from standard input: {error.strerror or error}") from None
    wanted.add_contents("standard input", data)
