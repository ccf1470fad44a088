"""The commands that take ids: `rows`, `export` and `nearest`. Rows are printed a batch at a time."""

import io
import json
import math
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

import embzarr
from embzarr.analysis.export import WRITERS, export, export_selection, writer_for
from embzarr.analysis.selection import Selector
from embzarr.checkpoint.batches import Batch, Selection
from embzarr.cli import CHECKPOINT, add_dask, literal, working
from embzarr.cli.ids import STANDARD_INPUT, add_given_ids, add_id_arguments
from embzarr.cli.output import Exit, print_json, print_notes, print_table, printable
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.messages import EXACT_IN_FLOAT64, id_in_json
from embzarr.rows.id_files import FORMULA
from embzarr.rows.neighbours import METRICS
from embzarr.workers import Workers

_BATCH_BYTES = 2**18
_MOST_LINED_UP = 2**16
_NOT_IN_ROW_NUMBERS = re.compile(r"[^\d:,\s+-]")
_SLOT = "read this optimizer slot instead of the weights"


def add_rows(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE [ID ...]"
    _add_table_arguments(parser)
    add_id_arguments(parser, without_ids="they are read from standard input")
    parser.add_argument("--slot", metavar="NAME", help=_SLOT)
    parser.add_argument("--format", choices=list(FORMATS), default="table", help="default: %(default)s")
    parser.add_argument("--json", dest="format", action="store_const", const="json", help="as --format json")
    parser.set_defaults(run=_rows)


def _rows(options: Namespace) -> int:
    if not options.ids and not options.ids_file:
        if not sys.stdin or sys.stdin.isatty():
            raise UsageError("no ids: give some, such as 5 17 100:110, or --ids-file, or pipe them in")
        options.ids_file = [STANDARD_INPUT]
    selection = _select(options, options.slot, options.id_kind)
    print_notes(selection.notes)
    sys.stdout.writelines(FORMATS[options.format](selection))
    return Exit.FINE


def add_export(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE OUT [ID ...]"
    _add_table_arguments(parser)
    suffixes = ", ".join(WRITERS)
    parser.add_argument(
        "out",
        metavar="OUT",
        help=f"a local file that ends in one of {suffixes}; or a folder or URL for Parquet files",
    )
    add_id_arguments(parser, without_ids="the whole table is written")
    parser.add_argument("--slot", metavar="NAME", help=_SLOT)
    parser.add_argument("--since", metavar="OLDER", help="write the rows that differ from this checkpoint's")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_dask(parser)
    parser.set_defaults(run=_export)


def _export(options: Namespace) -> int:
    writer_for(options.out)
    if options.since is not None and (options.ids or options.ids_file):
        raise UsageError("--since chooses the rows, so give no ids")
    with working(options, "exporting") as how:
        if options.since is None:
            report = export_selection(
                _select(options, options.slot, options.id_kind), options.out, Workers(**how)
            )
        else:
            report = export(
                options.path,
                options.table,
                options.out,
                slot=options.slot,
                id_kind=options.id_kind,
                since=options.since,
                **how,
            )
    print_notes(report.notes)
    if options.json:
        evicted = list(map(id_in_json, report.evicted))
        print_json({"path": report.path, "name": report.name, "shape": report.shape, "evicted": evicted})
    else:
        print(printable(str(report)))
    return Exit.FINE


def add_nearest(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE [ID ...]"
    _add_table_arguments(parser)
    add_id_arguments(parser, without_ids="give --ids-file")
    parser.add_argument(
        "-k", type=int, default=10, help="how many rows to find for each; default: %(default)s"
    )
    parser.add_argument("--metric", choices=METRICS, default="cosine", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_dask(parser)
    parser.set_defaults(run=_nearest)


def _nearest(options: Namespace) -> int:
    if not options.ids and not options.ids_file:
        raise UsageError("no ids: give one or more, or --ids-file")
    table, kind = embzarr.open(options.path).tables[options.table], options.id_kind
    has_string_ids = table.ids is not None and table.ids.dtype == object
    if kind is None and has_string_ids and any(_NOT_IN_ROW_NUMBERS.search(word) for word in options.ids):
        kind = "raw"
    selection = _select(options, None, kind)
    print_notes(selection.notes)
    asked = [each for ids in selection.ids() for each in ids.tolist()]
    with working(options, "searching") as how:
        rows = np.concatenate([np.empty(0, np.int64), *selection.rows()])
        found = table.nearest(rows=rows, k=options.k, metric=options.metric, **how)
    results = list(zip(asked, found.ids.tolist(), found.rows.tolist(), found.scores.tolist(), strict=True))
    if options.json:
        queries = [
            {"query": id_in_json(query), "ids": list(map(id_in_json, ids)), "rows": rows, "scores": scores}
            for query, ids, rows, scores in results
        ]
        print_json({"metric": found.metric, "queries": queries})
    else:
        header = ["query", "id", "row", found.metric]
        lines = [
            [query, raw_id, row, f"{score:.6g}"]
            for query, ids, rows, scores in results
            for raw_id, row, score in zip(ids, rows, scores, strict=True)
        ]
        print_table(header, lines, right=header[2:])
    return Exit.FINE


def _add_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("table", metavar="TABLE", type=literal, help="its key, or its short name")


def _select(options: Namespace, slot: str | None, id_kind: str | None) -> Selection:
    selector = Selector(options.path, options.table, slot, id_kind)  # before standard input is waited for
    add_given_ids(options, selector)
    return selector.selection()


def _batches(selection: Selection) -> Iterator[Batch]:
    """Reads the first at once, so that a short selection prints either everything or nothing."""
    batches = (each._replace(values=selection.readable(each)) for each in selection.batches(_BATCH_BYTES))
    return chain(list(islice(batches, 1)), batches)


def _delimited(
    selection: Selection, mark: str, label: Callable[[Any], str], cells: Callable[[NDArray], Iterable[str]]
) -> Iterator[str]:
    """A header and a line for each row."""
    batches = _batches(selection)
    yield mark.join(_header(selection)) + "\n"
    for batch in batches:
        yield from (mark.join(line) + "\n" for line in _lines(batch, label, cells))


def _header(selection: Selection) -> list[str]:
    return [selection.id_name, *map(str, range(selection.width)), *selection.columns]


def _lines(
    batch: Batch, label: Callable[[Any], str], cells: Callable[[NDArray], Iterable[str]]
) -> Iterator[list[str]]:
    columns = map(cells, batch.columns.values())
    for raw_id, row, *others in zip(batch.ids.tolist(), batch.values, *columns, strict=True):
        yield [label(raw_id), *cells(row), *others]


def _shown(raw_id: int | str) -> str:
    return printable(str(raw_id), keep="")


def _as_table(selection: Selection) -> Iterator[str]:
    """With the fewest digits that give the value back in the array's own type."""
    if selection.width > _MOST_LINED_UP:
        yield from _delimited(selection, "  ", _shown, lambda row: map(str, row))
        return
    header = [_header(selection)]
    widths = [0] * len(header[0])
    for batch in _batches(selection):
        lines = header + list(_lines(batch, _shown, lambda row: map(str, row)))
        widths = list(map(max, widths, (max(map(len, column)) for column in zip(*lines, strict=True))))
        yield "".join("  ".join(map(str.rjust, line, widths)) + "\n" for line in lines)
        header = []


def _as_csv(selection: Selection) -> Iterator[str]:
    """With the digits of a float64, which is what most programs parse a number into."""
    at_terminal = sys.stdout.isatty()
    if selection.are_strings and not at_terminal and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")

    def label(raw_id: int | str) -> str:
        cell = _csv_cell(raw_id) if isinstance(raw_id, str) else str(raw_id)
        return _shown(cell) if at_terminal else cell

    return _delimited(selection, ",", label, lambda row: map(repr, row.tolist()))


def _csv_cell(text: str) -> str:
    """Quoted, and after an apostrophe if a spreadsheet would take it for a formula or drop an apostrophe."""
    marked = f"'{text}" if FORMULA.match(text) else text
    return '"' + marked.replace('"', '""') + '"'


def _as_json(selection: Selection) -> Iterator[str]:
    batches = _batches(selection)
    yield from _json_list('{"ids": ', selection.ids())
    yield from _json_list(', "rows": ', (batch.values for batch in batches))
    for number, (name, source) in enumerate(selection.columns.items()):
        parts = (dtypes.to_readable(part, source.dtype) for part in selection.column(name))
        yield from _json_list((", " if number else ', "columns": {') + f"{json.dumps(name)}: ", parts)
    yield "}}\n" if selection.columns else "}\n"


def _json_list(before: str, parts: Iterable[NDArray]) -> Iterator[str]:
    yield f"{before}["
    for number, part in enumerate(parts):
        yield (", " if number else "") + _json_items(part)
    yield "]"


def _json_items(array: NDArray) -> str:
    if array.dtype.kind in "iu":
        unsafe = (array >= EXACT_IN_FLOAT64) | (array <= -EXACT_IN_FLOAT64)
    elif array.dtype.kind == "f":
        unsafe = ~np.isfinite(array)
    else:
        unsafe = np.zeros(0, bool)
    if unsafe.any():
        array = array.astype(object)
        array[unsafe] = [_as_string(number) for number in array[unsafe]]
    return json.dumps(array.tolist(), allow_nan=False)[1:-1]


def _as_string(number: float) -> str:
    """For what JSON cannot hold, or JavaScript and jq would round."""
    if math.isfinite(number):
        return str(number)
    return json.dumps(number)  # NaN, Infinity or -Infinity


FORMATS = {"table": _as_table, "csv": _as_csv, "json": _as_json}
