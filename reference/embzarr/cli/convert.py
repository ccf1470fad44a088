"""The commands that write a checkpoint: `archive`, `quantize` and `import`."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from embzarr.cli import CHECKPOINT, DESTINATION
from embzarr.cli.output import (
    Exit,
    byte_size,
    optimizer_cells,
    print_notes,
    print_table,
    printable,
    progress_bar,
)
from embzarr.format.entries import TableEntry
from embzarr.format.optimizer import KINDS
from embzarr.tools.rewrite import archive, quantize


def _add_compression(parser: ArgumentParser, default: str) -> None:
    choices = ["zstd", "blosc", "none"]
    parser.add_argument("--compression", choices=choices, default=default, help="default: %(default)s")


def _compression(options: Namespace) -> str | None:
    return None if options.compression == "none" else str(options.compression)


def add_archive(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizer state")
    _add_compression(parser, default="zstd")
    parser.set_defaults(run=_archive)


def _archive(options: Namespace) -> int:
    with progress_bar("archiving") as progress:
        report = archive(
            options.source,
            options.destination,
            weights_only=options.weights_only,
            compression=_compression(options),
            progress=progress,
        )
    print(f"Wrote and verified {printable(options.destination)}: {byte_size(report.bytes)} of chunk files.")
    return Exit.FINE


def add_quantize(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    parser.add_argument("--bits", type=int, choices=[8, 4, 2], required=True, help="per value")
    parser.set_defaults(run=_quantize)


def _quantize(options: Namespace) -> int:
    with progress_bar("quantizing") as progress:
        report = quantize(options.source, options.destination, bits=options.bits, progress=progress)
    header, rows = ["table", "before", "after", "largest error", "relative error"], []
    for table in report.tables:
        sizes = byte_size(table.bytes_before), byte_size(table.bytes_after)
        rows.append([table.key, *sizes, f"{table.max_error:.3g}", f"{table.relative_error:.2%}"])
    print_table(header, rows, right=header[1:])
    before = sum(table.bytes_before for table in report.tables)
    after = sum(table.bytes_after for table in report.tables)
    saved = f", {1 - after / before:.0%} saved" if before else ""
    print(f"\nTables: {byte_size(before)} to {byte_size(after)}{saved}. Optimizer state was left out.")
    print_notes(report.notes)
    return Exit.FINE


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
    _add_compression(parser, default="none")
    parser.set_defaults(run=_import)


def _import(options: Namespace) -> int:
    from embzarr.importers import ImportOptions, import_checkpoint  # the other commands start faster without

    options.compression = _compression(options)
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
