"""The commands that take ids: `rows` and `export`. Rows are printed as numbers only, a batch at a time."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from embzarr.cli import CHECKPOINT, local_path
from embzarr.cli.output import Exit, print_notes, printable, progress_bar
from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.tools.export import WRITERS, export
from embzarr.tools.ids import EXACT_IN_FLOAT64, STANDARD_INPUT
from embzarr.tools.selection import ID_COLUMNS, Selection, select

_BATCH_BYTES = 2**18


def add_rows(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE [ID ...]"
    _add_table_arguments(parser)
    _add_id_arguments(parser, without_ids="they are read from standard input")
    parser.add_argument("--format", choices=list(FORMATS), default="table", help="default: %(default)s")
    parser.set_defaults(run=_rows)


def _rows(options: Namespace) -> int:
    files = options.ids_file
    if not options.ids and not files:
        if not sys.stdin or sys.stdin.isatty():
            raise UsageError("no ids: give some, such as 5 17 100:110, or --ids-file, or pipe them in")
        files = [STANDARD_INPUT]
    selection = select(
        options.path, options.table, options.ids, ids_file=files, slot=options.slot, id_kind=options.id_kind
    )
    print_notes(selection.notes)
    sys.stdout.writelines(FORMATS[options.format](selection))
    return Exit.FINE


def add_export(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE OUT [ID ...]"
    _add_table_arguments(parser)
    suffixes = ", ".join(WRITERS)
    parser.add_argument("out", metavar="OUT", help=f"a local file whose name ends in one of {suffixes}")
    _add_id_arguments(parser, without_ids="the whole table is written")
    parser.set_defaults(run=_export)


def _export(options: Namespace) -> int:
    with progress_bar("exporting") as progress:
        report = export(
            options.path,
            options.table,
            options.out,
            options.ids,
            ids_file=options.ids_file,
            slot=options.slot,
            id_kind=options.id_kind,
            progress=progress,
        )
    print_notes(report.notes)
    print(printable(f"{options.out}: {report.shape[0]:,} x {report.shape[1]} values of {report.name}"))
    return Exit.FINE


def _add_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("table", metavar="TABLE", help="its key, or its short name")


def _add_id_arguments(parser: ArgumentParser, without_ids: str) -> None:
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
        choices=list(ID_COLUMNS),
        help="required for a managed-collision table: whether ids are row numbers, raw ids, "
        "or ids after the model's hash function (for a table with hashes_input)",
    )


def _blocks(selection: Selection) -> Iterator[tuple[list[int], NDArray]]:
    """Reads the first block at once, so that a short selection prints either everything or nothing."""
    blocks = ((batch.ids.tolist(), selection.readable(batch)) for batch in selection.batches(_BATCH_BYTES))
    return chain(list(islice(blocks, 1)), blocks)


def _header(selection: Selection) -> list[str]:
    return [selection.id_name, *map(str, range(selection.width))]


def _as_table(selection: Selection) -> Iterator[str]:
    """With the fewest digits that give the value back in the array's own type."""
    header = [_header(selection)]
    widths = [0] * len(header[0])
    for ids, values in _blocks(selection):
        lines = header + [[str(id_), *map(str, row)] for id_, row in zip(ids, values, strict=True)]
        widths = list(map(max, widths, (max(map(len, column)) for column in zip(*lines, strict=True))))
        yield "".join("  ".join(map(str.rjust, line, widths)) + "\n" for line in lines)
        header = []


def _as_csv(selection: Selection) -> Iterator[str]:
    """With the digits of a float64, which is what most programs parse a number into."""
    blocks = _blocks(selection)
    yield ",".join(_header(selection)) + "\n"
    for ids, values in blocks:
        rows = zip(ids, values.tolist(), strict=True)
        yield "".join(",".join(map(repr, [id_, *row])) + "\n" for id_, row in rows)


def _as_json(selection: Selection) -> Iterator[str]:
    blocks = _blocks(selection)
    yield '{"ids": ['
    yield from _json_items(selection.ids())
    yield '], "rows": ['
    yield from _json_items(values for _, values in blocks)
    yield "]}\n"


def _json_items(arrays: Iterator[NDArray]) -> Iterator[str]:
    separator = ""
    for array in arrays:
        if array.dtype.kind in "iu":
            unsafe = (array >= EXACT_IN_FLOAT64) | (array <= -EXACT_IN_FLOAT64)
        else:
            unsafe = ~np.isfinite(array)
        if unsafe.any():
            array = array.astype(object)
            array[unsafe] = [_as_string(number) for number in array[unsafe]]
        yield separator + json.dumps(array.tolist(), allow_nan=False)[1:-1]
        separator = ", "


def _as_string(number: float) -> str:
    """For what JSON cannot hold, or JavaScript and jq would round."""
    if math.isfinite(number):
        return str(number)
    return json.dumps(number)  # NaN, Infinity or -Infinity


FORMATS = {"table": _as_table, "csv": _as_csv, "json": _as_json}
