"""The commands that copy a checkpoint: `archive` and `quantize`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from embzarr.cli import CHECKPOINT, DESTINATION, add_compression, compression_of
from embzarr.cli.flags import notes_with_flags
from embzarr.cli.output import (
    Exit,
    print_json,
    print_line,
    print_notes,
    print_table,
    progress_bar,
)
from embzarr.messages import byte_size
from embzarr.rewrite.archive import archive
from embzarr.rewrite.quantize import quantize
from embzarr.storage import open_store


def add_archive(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    parser.add_argument(
        "--weights-only", action="store_true", help="leave out optimizer and job state, even if it is damaged"
    )
    parser.add_argument(
        "--discard-state",
        action="store_true",
        help="as --weights-only, and also leave out what the job's state holds of the model",
    )
    add_compression(parser, default="zstd")
    parser.add_argument(
        "--chunk-bytes",
        type=int,
        metavar="N",
        help="the least that is read to get one row, from 1024 to 65536; default: 16384",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_archive)


def _archive(options: Namespace) -> int:
    with progress_bar("archiving") as progress:
        report = archive(
            options.source,
            options.destination,
            weights_only=options.weights_only,
            discard_state=options.discard_state,
            compression=compression_of(options),
            chunk_bytes=options.chunk_bytes,
            progress=progress,
        )
    if options.json:
        print_json({"ok": True, "path": _destination(options), "files": report.files, "bytes": report.bytes})
        return Exit.FINE
    print_line(f"Wrote and verified {_destination(options)}: {byte_size(report.bytes)} of chunk files.")
    return Exit.FINE


def _destination(options: Namespace) -> str:
    """A path as it was given, and a URL as its store shows it, which is without secrets."""
    given: str = options.destination
    return open_store(given).location if "://" in given else given


def add_quantize(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    parser.add_argument("--bits", type=int, choices=[8, 4, 2], required=True, help="per value")
    parser.add_argument("--base", metavar="PATH", help="an earlier result; write only what differs from it")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_quantize)


def _quantize(options: Namespace) -> int:
    with progress_bar("quantizing") as progress:
        report = quantize(
            options.source, options.destination, bits=options.bits, base=options.base, progress=progress
        )
    notes = notes_with_flags(report.notes, options.parser)
    if options.json:
        tables = [asdict(table) for table in report.tables]
        remarks = [{"key": note.key, "message": note.text} for note in notes]
        print_json({"ok": True, "path": _destination(options), "tables": tables, "notes": remarks})
        return Exit.FINE
    header, rows = ["table", "before", "after", "largest error", "relative error"], []
    for table in report.tables:
        sizes = byte_size(table.bytes_before), byte_size(table.bytes_after)
        rows.append([table.key, *sizes, f"{table.max_error:.3g}", f"{table.relative_error:.2%}"])
    print_table(header, rows, right=header[1:])
    before = sum(table.bytes_before for table in report.tables)
    after = sum(table.bytes_after for table in report.tables)
    saved = f", {1 - after / before:.0%} saved" if before else ""
    print(f"\nTables: {byte_size(before)} to {byte_size(after)}{saved}. Optimizer state was left out.")
    print_notes(notes)
    return Exit.FINE
