"""The commands that make a new checkpoint or run: `archive`, `copy`, `erase`, `quantize` and `repair`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from functools import partial

from embzarr.cli import LOCATION, add_compression, add_dask, compression_of, literal, working
from embzarr.cli.flags import notes_with_flags
from embzarr.cli.ids import add_given_ids, add_id_arguments
from embzarr.cli.output import (
    Exit,
    notes_json,
    print_json,
    print_line,
    print_notes,
    print_table,
    shown_location,
)
from embzarr.messages import byte_size, id_in_json
from embzarr.rewriting.archive import archive
from embzarr.rewriting.copy import copy
from embzarr.rewriting.erase import erase_wanted
from embzarr.rewriting.quantize import quantize
from embzarr.rewriting.repair import repair
from embzarr.rewriting.runs import RewriteReport
from embzarr.workers import Workers


def _add_places(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=f"a checkpoint or a run: {LOCATION}")
    parser.add_argument(
        "destination", metavar="DST", help=f"{LOCATION} for the result, or a .zip for one checkpoint"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_dask(parser)


def _print(report: RewriteReport, options: Namespace, **more: object) -> int:
    report = replace(report, notes=notes_with_flags(report.notes, options.parser))
    if options.json:
        outcome = {"ok": True, "path": report.path, "written": report.written, "kept": report.kept}
        print_json({**outcome, "notes": notes_json(report.notes), **more})
    else:
        for line in report.lines():
            print_line(line)
    return Exit.FINE


def add_copy(parser: ArgumentParser) -> None:
    _add_places(parser)
    parser.add_argument("--prune", action="store_true", help="apply the run's own rules and pins at DST")
    parser.set_defaults(run=_copy)


def _copy(options: Namespace) -> int:
    with working(options, "copying") as how:
        report = copy(options.source, options.destination, prune=options.prune, **how)
    return _print(report, options)


def add_repair(parser: ArgumentParser) -> None:
    _add_places(parser)
    parser.add_argument(
        "--from",
        dest="copies",
        metavar="COPY",
        action="append",
        default=[],
        help="another copy; may be repeated",
    )
    parser.add_argument("--salvage", action="store_true", help="put zeros in the rows that no copy has")
    parser.set_defaults(run=_repair)


def _repair(options: Namespace) -> int:
    with working(options, "repairing") as how:
        report = repair(
            options.source, options.destination, copies=options.copies, salvage=options.salvage, **how
        )
    lost = {path: [each.to_json() for each in losses] for path, losses in report.lost.items()}
    return _print(report, options, lost=lost)


def add_erase(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SRC DST TABLE [ID ...]"
    _add_places(parser)
    parser.add_argument("table", metavar="TABLE", type=literal, help="its key, or its short name")
    add_id_arguments(parser, without_ids="give --ids-file")
    parser.set_defaults(run=_erase)


def _erase(options: Namespace) -> int:
    with working(options, "erasing") as how:
        add_ids = partial(add_given_ids, options)
        report = erase_wanted(
            options.source, options.destination, options.table, add_ids, options.id_kind, Workers(**how)
        )
    return _print(report, options, unjudged=report.unjudged, absent=list(map(id_in_json, report.absent)))


def add_archive(parser: ArgumentParser) -> None:
    _add_places(parser)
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
    parser.set_defaults(run=_archive)


def _archive(options: Namespace) -> int:
    with working(options, "archiving") as how:
        report = archive(
            options.source,
            options.destination,
            weights_only=options.weights_only,
            discard_state=options.discard_state,
            compression=compression_of(options),
            chunk_bytes=options.chunk_bytes,
            **how,
        )
    path = shown_location(options.destination)
    if options.json:
        print_json({"ok": True, "path": path, "files": report.files, "bytes": report.bytes})
    else:
        print_line(f"Wrote and verified {path}: {byte_size(report.bytes)} of chunk files.")
    print_notes(report.notes)
    return Exit.FINE


def add_quantize(parser: ArgumentParser) -> None:
    _add_places(parser)
    parser.add_argument("--bits", type=int, choices=[8, 4, 2], required=True, help="per value")
    parser.add_argument("--base", metavar="PATH", help="an earlier result; write only what differs from it")
    parser.set_defaults(run=_quantize)


def _quantize(options: Namespace) -> int:
    with working(options, "quantizing") as how:
        report = quantize(options.source, options.destination, bits=options.bits, base=options.base, **how)
    notes = notes_with_flags(report.notes, options.parser)
    if options.json:
        tables = [asdict(table) for table in report.tables]
        path = shown_location(options.destination)
        print_json({"ok": True, "path": path, "tables": tables, "notes": notes_json(notes)})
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
