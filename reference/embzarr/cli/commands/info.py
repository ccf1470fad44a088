"""Show a checkpoint's tables, sharding and optimizers."""

import argparse
import json
from collections import Counter

from embzarr.checkpoint.summary import summarize
from embzarr.cli.arguments import CHECKPOINT
from embzarr.cli.output import Exit, byte_size, print_json, print_table, printable
from embzarr.format.documents import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(options: argparse.Namespace) -> int:
    summary = summarize(options.path)
    if options.json:
        print_json(summary)
    else:
        _print(summary)
    return (
        Exit.UNSUPPORTED
        if any("unsupported" in e for e in summary["tables"] + summary["dense"])
        else Exit.FINE
    )


def _print(summary: Json) -> None:
    tables, dense = summary["tables"], summary["dense"]
    step = "no step" if summary["step"] is None else f"step {summary['step']}"
    print(f"{printable(summary['path'])}: format {summary['version']}, {step}, {byte_size(summary['bytes'])}")
    if summary["metadata"]:
        text = json.dumps(summary["metadata"], ensure_ascii=False)
        print("metadata:", printable(text if len(text) <= 400 else text[:400] + "... (see --json)"))
    if tables:
        names = Counter(table["name"] for table in tables)
        print()
        print_table(
            ["table", "rows", "dim", "dtype", "size", "sharding", "optimizer", "lr", "step"],
            [[table["name" if names[table["name"]] == 1 else "key"], *_cells(table)] for table in tables],
            right=["rows", "dim", "size"],
        )
    dense_size = byte_size(sum(entry.get("bytes", 0) for entry in dense))
    print(f"\ntables: {len(tables)}; dense entries: {len(dense)}, {dense_size}")
    for entry in tables + dense:
        if "unsupported" in entry:
            print(printable(f"unsupported: {entry['key']} {entry['unsupported']}"))


def _cells(table: Json) -> list[object]:
    rows, dim = table["shape"]
    if "unsupported" in table:
        return [f"{rows:,}", dim, table["dtype"], *[None] * 5]
    sharding, optimizer, bits = table["sharding"], table["optimizer"] or {}, table["encoding"].get("bits")
    return [
        f"{rows:,}" + " slots" * (table["row_space"] == "slot"),
        dim,
        f"{bits}-bit" if bits else table["dtype"],
        byte_size(table["bytes"]),
        sharding["type"] + f" x{sharding['shards']}" * (sharding["shards"] > 1),
        optimizer.get("kind"),
        optimizer.get("hyperparameters", {}).get("lr"),
        optimizer.get("step"),
    ]
