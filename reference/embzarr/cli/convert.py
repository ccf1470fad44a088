"""The commands that lead from and to other formats: `import` and `convert`."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from embzarr.cli import DESTINATION, add_compression, compression_of
from embzarr.cli.output import (
    Exit,
    optimizer_cells,
    print_table,
    printable,
    progress_bar,
)
from embzarr.format.entries import TableEntry
from embzarr.format.optimizer import KINDS


def add_import(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a folder, file or URL")
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    supplied = parser.add_argument_group("what the source did not record, for tables only")
    supplied.add_argument("--optimizer", metavar="KIND", help=", ".join(KINDS))
    supplied.add_argument("--lr", type=float, metavar="X", help="the learning rate")
    supplied.add_argument("--step", type=int, metavar="N", help="the optimizer's step, and the checkpoint's")
    parser.add_argument("--weights-only", action="store_true", help="leave out all optimizer state")
    parser.add_argument(
        "--table",
        dest="tables",
        action="append",
        default=[],
        metavar="NAME",
        help="import only this tensor, as a table; may be repeated",
    )
    parser.add_argument(
        "--name", help="rename the only table; a .npy table is otherwise named after its file"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out a dotted path of the source, such as ema or 'model.*.cache'; may be repeated",
    )
    add_compression(parser, default="none")
    parser.set_defaults(run=_import)


def _import(options: Namespace) -> int:
    from embzarr.importers import ImportOptions, import_checkpoint  # the other commands start faster without

    options.compression = compression_of(options)
    chosen = ImportOptions(**{field.name: getattr(options, field.name) for field in fields(ImportOptions)})
    with progress_bar("importing") as progress:
        report = import_checkpoint(options.source, options.destination, chosen, progress)
    tables = [entry for entry in report.entries if isinstance(entry, TableEntry)]
    print_table(
        ["table", "rows", "dim", "dtype", "sharding", "optimizer", "lr", "step"],
        [[t.name, *t.shape, t.dtype, t.sharding.type, *optimizer_cells(t.optimizer)] for t in tables],
        right=["rows", "dim", "lr", "step"],
    )
    counts = f"tables: {len(tables)}, dense entries: {len(report.entries) - len(tables)}"
    print(printable(f"imported from {report.tool} into {options.destination} ({counts})"))
    for label, remarks in (("note", report.notes), ("warning", report.warnings)):
        for line in remarks.lines():
            print(f"{label}: {printable(line, keep='')}", file=sys.stderr)
    return Exit.FINE
