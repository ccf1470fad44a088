"""Copy a checkpoint into a canonical, compressed form that carries the spec and a SHA256SUMS."""

import argparse

from embzarr.cli.arguments import CHECKPOINT, DESTINATION, add_compression, compression
from embzarr.cli.output import Exit, byte_size, printable
from embzarr.cli.progress import progress_bar
from embzarr.tools.archiving import archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=CHECKPOINT)
    parser.add_argument("destination", metavar="DST", help=DESTINATION)
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizer state")
    add_compression(parser, default="zstd")


def run(options: argparse.Namespace) -> int:
    with progress_bar("archiving") as progress:
        report = archive(
            options.source,
            options.destination,
            with_optimizer=not options.weights_only,
            compression=compression(options),
            progress=progress,
        )
    print(f"Wrote and verified {printable(options.destination)}: {byte_size(report.bytes)} of chunk files.")
    return Exit.FINE
