"""The commands that lead from and to other formats: `import` and `convert`."""

import sys
from argparse import ArgumentParser, Namespace

from embzarr.cli import CHECKPOINT, DESTINATION, add_compression, add_dask, compression_of, working
from embzarr.cli.flags import notes_with_flags
from embzarr.cli.output import (
    Exit,
    notes_json,
    optimizer_cells,
    print_json,
    print_line,
    print_table,
    printable,
    progress_bar,
    shown_location,
)
from embzarr.format.entries import TableEntry
from embzarr.format.optimizer import KINDS
from embzarr.messages import Note, byte_size, grouped


def add_import(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", nargs="+", help="a folder, file or URL; or several that make up one save"
    )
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
        "--as-table",
        dest="as_tables",
        action="append",
        default=[],
        metavar="PATTERN",
        help="import everything, with what fits a pattern such as 'item_emb.*' as tables; may be repeated",
    )
    parser.add_argument("--name", help="rename the only table; one with no name is named after its file")
    parser.add_argument("--ids", metavar="NAME", help="the column, array or list that has the id of each row")
    parser.add_argument(
        "--ids-file", metavar="FILE", help="a text, JSON or .npy file with the id of each row"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out a dotted path of the source, such as ema or 'model.*.cache'; may be repeated",
    )
    add_compression(parser, default="none")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_dask(parser)
    parser.set_defaults(run=_import)


def _import(options: Namespace) -> int:
    from embzarr.foreign.importing.steps import import_checkpoint  # the other commands start faster without

    with working(options, "importing") as how:
        report = import_checkpoint(
            options.source,
            options.destination,
            optimizer=options.optimizer,
            lr=options.lr,
            step=options.step,
            weights_only=options.weights_only,
            tables=options.tables,
            name=options.name,
            skip=options.skip,
            ids=options.ids,
            as_tables=options.as_tables,
            ids_file=options.ids_file,
            compression=compression_of(options),
            **how,
        )
    notes, warnings = (notes_with_flags(each, options.parser) for each in (report.notes, report.warnings))
    if options.json:
        keys = [entry.key for entry in report.entries]
        print_json({"tool": report.tool, "keys": keys, **_remarks_json(notes, warnings)})
        return Exit.FINE
    tables = [entry for entry in report.entries if isinstance(entry, TableEntry)]
    if tables:
        print_table(
            ["table", "rows", "dim", "dtype", "sharding", "optimizer", "lr", "step"],
            [[t.name, *t.shape, t.dtype, t.sharding.type, *optimizer_cells(t.optimizer)] for t in tables],
            right=["rows", "dim", "lr", "step"],
        )
    counts = f"tables: {len(tables)}, dense entries: {len(report.entries) - len(tables)}"
    print_line(f"imported from {report.tool} into {shown_location(options.destination)} ({counts})")
    _print_remarks(notes, warnings)
    return Exit.FINE


def add_convert(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument(
        "destination", metavar="DST", help="a new local folder, or a new file that ends in .safetensors"
    )
    parser.add_argument(
        "--to", choices=["dcp", "safetensors", "dynamicemb"], required=True, help="dcp needs torch"
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="for dynamicemb: the world size that will load it"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_convert)


def _convert(options: Namespace) -> int:
    from embzarr.foreign.converting import convert

    with progress_bar("converting") as progress:
        report = convert(
            options.source, options.destination, to=options.to, ranks=options.ranks, progress=progress
        )
    notes, warnings = (notes_with_flags(each, options.parser) for each in (report.notes, report.warnings))
    if options.json:
        print_json({"keys": report.keys, "bytes": report.bytes, **_remarks_json(notes, warnings)})
        return Exit.FINE
    counts = f"keys: {len(report.keys)}, {byte_size(report.bytes)}"
    what = f"a dump for {options.ranks} rank(s)" if options.ranks else "the model's state dict"
    print_line(f"wrote {what} to {options.destination} ({counts})")
    _print_remarks(notes, warnings)
    return Exit.FINE


def _remarks_json(notes: list[Note], warnings: list[Note]) -> dict[str, object]:
    return {"notes": notes_json(notes), "warnings": notes_json(warnings)}


def _print_remarks(notes: list[Note], warnings: list[Note]) -> None:
    for label, remarks in (("note", notes), ("warning", warnings)):
        for line in grouped(remarks):
            print(f"{label}: {printable(line, keep='')}", file=sys.stderr)
