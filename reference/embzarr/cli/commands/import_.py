"""Make a checkpoint from a DCP or torchsnapshot folder, or from a .npy or safetensors file."""

import argparse
import sys
from dataclasses import fields

from embzarr.cli.arguments import DESTINATION, add_compression, compression
from embzarr.cli.output import Exit, print_table, printable
from embzarr.cli.progress import progress_bar
from embzarr.format.entries import TableEntry
from embzarr.format.optimizer import KINDS
from embzarr.importers import ImportOptions, import_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(options: argparse.Namespace) -> int:
    options.compression = compression(options)
    chosen = ImportOptions(**{field.name: getattr(options, field.name) for field in fields(ImportOptions)})
    with progress_bar("importing") as progress:
        report = import_checkpoint(options.source, options.destination, chosen, progress)
    tables = [entry for entry in report.entries if isinstance(entry, TableEntry)]
    rows = []
    for table in tables:
        record = table.optimizer
        trained = (record.kind, record.hyperparameters.get("lr"), record.step) if record else (None,) * 3
        rows.append((table.name, *table.shape, table.dtype, table.sharding.type, *trained))
    header = ("table", "rows", "dim", "dtype", "sharding", "optimizer", "lr", "step")
    print_table(header, rows, right=("rows", "dim", "lr", "step"))
    counts = f"tables: {len(tables)}, dense entries: {len(report.entries) - len(tables)}"
    print(printable(f"imported from {report.tool} into {options.destination} ({counts})"))
    for label, remarks in (("note", report.notes), ("warning", report.warnings)):
        for line in remarks.lines():
            print(f"{label}: {printable(line, keep='')}", file=sys.stderr)
    return Exit.FINE
