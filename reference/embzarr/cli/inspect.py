"""The commands that look at checkpoints and change nothing: `info`, `verify`, `stats` and `diff`."""

import json
import textwrap
from argparse import ArgumentParser, Namespace
from collections import Counter

from embzarr.analysis.diff import diff
from embzarr.analysis.info import EntryInfo, InfoReport, info
from embzarr.analysis.stats import stats
from embzarr.analysis.stats_report import COLUMNS, StatsReport, cells, counted
from embzarr.checkpoint.verification import Checked, VerifyReport, verify_store
from embzarr.cli import CHECKPOINT, LOCATION, add_dask, working
from embzarr.cli.output import (
    Exit,
    error_json,
    optimizer_cells,
    print_json,
    print_line,
    print_table,
    printable,
)
from embzarr.errors import InvalidCheckpointError
from embzarr.format import tagged
from embzarr.format.delta import Delta
from embzarr.messages import byte_size, id_in_json
from embzarr.run.folder import Folder
from embzarr.run.listing import checkpoints_in
from embzarr.run.recovery import UNFINISHED_COPY
from embzarr.storage.base import WORK, Store
from embzarr.workers import Workers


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
    print_line(f"{report.path}: format {report.version}, {step}, {byte_size(report.bytes)}")
    if report.origin.created:
        copied = f", as a copy of the save {report.source.save_id}" if report.source else ""
        writer = f" by {report.origin.writer}" if report.origin.writer else ""
        print_line(f"written {report.origin.created:%Y-%m-%d %H:%M:%S} UTC{writer}{copied}")
    if report.source and report.source.operation:
        print_line(f"made from the root {report.source.sha256} by: {report.source.operation}")
    for lost in report.lost:
        print_line(f"salvaged: {lost.key}: {lost.text}")
    if report.base:
        print_line(f"a delta against {report.base}")
    if report.metadata:
        text = json.dumps(tagged.encode(report.metadata, "metadata"), ensure_ascii=False)
        print_line(f"metadata: {text if len(text) <= 400 else text[:400] + '... (see --json)'}")
    if report.tables:
        uses = Counter(table.name for table in report.tables)
        print()
        print_table(
            ["table", "rows", "dim", "dtype", "size", "sharding", "optimizer", "lr", "step"],
            [[each.name if uses[each.name] == 1 else each.key, *_info_cells(each)] for each in report.tables],
            right=["rows", "dim", "size"],
        )
    for table in report.tables:
        if table.spare_rows:
            held = table.shape[0] - table.spare_rows
            print_line(f"{table.name}: {counted(held, 'id')} and {counted(table.spare_rows, 'spare row')}")
        if table.columns:
            columns = ", ".join(f"{name} ({dtype})" for name, dtype in table.columns.items())
            print_line(f"{table.name}: with the columns {columns}")
        if report.base and not table.unsupported:
            print_line(f"{table.name}: {_stored_as(table.delta)}")
    for entry in report.tables + report.dense:
        if entry.follows:
            print_line(f"{entry.key} follows the ids of {entry.follows}")
    dense_size = byte_size(sum(entry.bytes for entry in report.dense))
    print(f"\ntables: {len(report.tables)}; dense entries: {len(report.dense)}, {dense_size}")
    for name, ranks, size in report.state:
        line = f"state: {name}"
        if size:
            line += f", {byte_size(size)}"
        if ranks:
            line += f", one value for each of {ranks} ranks"
        print_line(line)
    for entry in report.tables + report.dense:
        if entry.unsupported:
            print_line(f"unsupported: {entry.key} {entry.unsupported}")


def _stored_as(delta: Delta | None) -> str:
    if delta and delta.patched:
        return f"{delta.rows:,} rows differ from the base's"
    if delta and ("weight" in delta.inherited or "codes" in delta.inherited):
        return "as in the base"
    return "stored whole"


def _info_cells(table: EntryInfo) -> list[object]:
    if not table.shape:
        return [None] * 8
    (rows, dim), sharding = table.shape, table.sharding
    if not sharding:
        return [f"{rows:,}", dim, table.dtype, None, None, *optimizer_cells(None)]
    unit = ""
    if table.row_space == "slot":
        unit = " slots"
    elif table.ids and not table.spare_rows:
        unit = " ids"
    return [
        f"{rows:,}{unit}",
        dim,
        f"{table.bits}-bit" if table.bits else table.dtype,
        byte_size(table.bytes),
        f"{sharding.type} x{sharding.shards}" if sharding.shards > 1 else sharding.type,
        *optimizer_cells(table.optimizer),
    ]


def add_verify(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help=f"a checkpoint, or a run's folder: {LOCATION}"
    )
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--quick", action="store_true", help="check only manifests and file sizes")
    depth.add_argument("--finite", action="store_true", help="also fail on a NaN or an infinity")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_dask(parser)
    parser.set_defaults(run=_verify)


def _verify(options: Namespace) -> int:
    given = list(map(Folder, options.paths))
    stores: list[Store] = []
    for folder in given:
        stores += [each.store for each in checkpoints_in(folder)] or [folder.store]
    is_single, checked = stores == [given[0].store], Checked()
    reports, documents = [], []

    def show(location: str, report: VerifyReport) -> None:
        reports.append(report)
        if options.json:
            documents.append(_verify_json(location, report))
        else:
            prefix = "" if is_single else printable(f"{location}: ", keep="")
            print(printable(textwrap.indent(str(report), prefix)), flush=True)

    with working(options, "verifying") as how:
        workers = Workers(**how)
        for store in stores:
            show(store.location, verify_store(store, options.quick, options.finite, workers, checked))
    for folder in given:
        if folder.store not in stores and folder.store.has(WORK):
            show(folder.location, VerifyReport([InvalidCheckpointError(UNFINISHED_COPY)], 0, 0))
    ok = all(report.ok for report in reports)
    if options.json:
        print_json(documents[0] if is_single else {"ok": ok, "checkpoints": documents})
    if ok:
        return Exit.FINE
    return Exit.UNSUPPORTED if all(report.ok or report.unsupported for report in reports) else Exit.INVALID


def _verify_json(path: str, report: VerifyReport) -> dict[str, object]:
    fields = {
        name: getattr(report, name) for name in ("ok", "unsupported", "quick", "files", "bytes", "unchecked")
    }
    lost = [each.to_json() | {"ids": _ids_json(report.ids_of(each))} for each in report.lost]
    return {
        "path": path,
        **fields,
        "problems": [error_json(problem) for problem in report.problems],
        "lost": lost,
    }


def _ids_json(ids: list[int | str | None] | None) -> list[int | str | None] | None:
    return None if ids is None else list(map(id_in_json, ids))


def add_diff(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=f"one checkpoint: {LOCATION}")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument("--table", metavar="NAME", help="compare only this table")
    parser.add_argument("--weights-only", action="store_true", help="ignore optimizers")
    parser.add_argument("--all-rows", action="store_true", help="name every row of a table that differs")
    parser.add_argument(
        "--top",
        metavar="N",
        type=int,
        default=10,
        help="name the N rows that moved most; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_dask(parser)
    parser.set_defaults(run=_diff)


def _diff(options: Namespace) -> int:
    with working(options, "comparing") as how:
        report = diff(
            options.a,
            options.b,
            table=options.table,
            weights_only=options.weights_only,
            all_rows=options.all_rows,
            top=options.top,
            **how,
        )
    if options.json:
        print_json(report.to_json())
    else:
        for line in report.lines():
            print_line(line)
    return Exit.FINE if report.same else Exit.INVALID


def add_stats(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--html", metavar="OUT", help="also write a self-contained page with plots")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    add_dask(parser)
    parser.set_defaults(run=_stats)


def _stats(options: Namespace) -> int:
    with working(options, "scanning") as how:
        report = stats(options.path, html=options.html, **how)
    if options.json:
        print_json(report.to_json())
    else:
        _print_stats(report)
    return Exit.UNSUPPORTED if report.unexamined else Exit.FINE


def _print_stats(report: StatsReport) -> None:
    tables = report.titled_tables()
    if tables:
        print_table(COLUMNS, [[title, *cells(table)] for title, table in tables], right=COLUMNS[1:])
        print()
    for line in report.lines():
        print_line(line)
