"""The commands that say what a checkpoint holds and whether it is whole: `info` and `verify`."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter

from embzarr.checkpoint.verification import verify_path
from embzarr.cli import CHECKPOINT
from embzarr.cli.output import (
    Exit,
    byte_size,
    optimizer_cells,
    print_json,
    print_table,
    printable,
    progress_bar,
)
from embzarr.format import tagged
from embzarr.parallel import Meter
from embzarr.tools.info import EntryInfo, InfoReport, info


def add_info(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.set_defaults(run=_info)


def _info(options: Namespace) -> int:
    report = info(options.path)
    if options.json:
        print_json(report.to_json())
    else:
        _print_info(report)
    return Exit.UNSUPPORTED if any(entry.unsupported for entry in report.tables + report.dense) else Exit.FINE


def _print_info(report: InfoReport) -> None:
    step = "no step" if report.step is None else f"step {report.step}"
    print(f"{printable(report.path)}: format {report.version}, {step}, {byte_size(report.bytes)}")
    if report.origin.created:
        copied = f", as a copy of the save {report.source.save_id}" if report.source else ""
        writer = f" by {report.origin.writer}" if report.origin.writer else ""
        print(printable(f"written {report.origin.created:%Y-%m-%d %H:%M:%S} UTC{writer}{copied}", keep=""))
    if report.metadata:
        text = json.dumps(tagged.encode(report.metadata, "metadata"), ensure_ascii=False)
        print("metadata:", printable(text if len(text) <= 400 else text[:400] + "... (see --json)"))
    if report.tables:
        uses = Counter(table.name for table in report.tables)
        print()
        print_table(
            ["table", "rows", "dim", "dtype", "size", "sharding", "optimizer", "lr", "step"],
            [[each.name if uses[each.name] == 1 else each.key, *_info_cells(each)] for each in report.tables],
            right=["rows", "dim", "size"],
        )
    dense_size = byte_size(sum(entry.bytes for entry in report.dense))
    print(f"\ntables: {len(report.tables)}; dense entries: {len(report.dense)}, {dense_size}")
    for name, ranks, size in report.state:
        facts = [byte_size(size)] if size else []
        facts += [f"one value for each of {ranks} ranks"] if ranks else []
        print(printable(", ".join([f"state: {name}", *facts]), keep=""))
    for entry in report.tables + report.dense:
        if entry.unsupported:
            print(printable(f"unsupported: {entry.key} {entry.unsupported}"))


def _info_cells(table: EntryInfo) -> list[object]:
    if not table.shape:
        return [None] * 8
    (rows, dim), sharding = table.shape, table.sharding
    if not sharding:
        return [f"{rows:,}", dim, table.dtype, None, None, *optimizer_cells(None)]
    return [
        f"{rows:,} slots" if table.row_space == "slot" else f"{rows:,}",
        dim,
        f"{table.bits}-bit" if table.bits else table.dtype,
        byte_size(table.bytes),
        f"{sharding.type} x{sharding.shards}" if sharding.shards > 1 else sharding.type,
        *optimizer_cells(table.optimizer),
    ]


def add_verify(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--quick", action="store_true", help="check only manifests and file sizes")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_verify)


def _verify(options: Namespace) -> int:
    with progress_bar("verifying") as progress:
        report = verify_path(options.path, options.quick, Meter(progress))
    if options.json:
        fields = ("rule", "message", "file", "json_path", "table", "rows")
        problems = [{name: getattr(problem, name) for name in fields} for problem in report.problems]
        counts = {"files": report.files, "bytes": report.bytes, "unchecked": report.unchecked}
        print_json({"ok": report.ok, "unsupported": report.unsupported, **counts, "problems": problems})
    else:
        print(printable(str(report)))
    if report.ok:
        return Exit.FINE
    return Exit.UNSUPPORTED if report.unsupported else Exit.INVALID
