"""Copy a checkpoint with its tables quantized for serving, and without optimizer state."""

import argparse

from embzarr.cli.arguments import CHECKPOINT, DESTINATION
from embzarr.cli.output import Exit, byte_size, print_table
from embzarr.cli.progress import progress_bar
from embzarr.tools.quantizing import quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    parser.add_argument("--bits", type=int, choices=[8, 4, 2], required=True, help="per value")


def run(options: argparse.Namespace) -> int:
    with progress_bar("quantizing") as progress:
        losses = quantize(options.source, options.destination, options.bits, progress)
    header = ["table", "before", "after", "largest error", "relative error"]
    rows = [
        [
            x.key,
            byte_size(x.bytes_before),
            byte_size(x.bytes_after),
            f"{x.max_error:.3g}",
            f"{x.relative_error:.2%}",
        ]
        for x in losses
    ]
    print_table(header, rows, right=header[1:])
    before, after = sum(x.bytes_before for x in losses), sum(x.bytes_after for x in losses)
    saved = f", {1 - after / before:.0%} saved" if before else ""
    print(f"\nTables: {byte_size(before)} to {byte_size(after)}{saved}. Optimizer state was left out.")
    return Exit.FINE
