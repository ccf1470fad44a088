"""The `embzarr` command, and the parsing that its subcommands share."""

import argparse
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import embzarr
from embzarr.cli.output import Exit, printable
from embzarr.errors import CheckpointError, UnsupportedError, UsageError

COMMANDS = {
    "archive": (
        "rewrite",
        "Copy a checkpoint into a canonical, compressed form that carries the spec and a SHA256SUMS.",
    ),
    "conformance": ("conformance", "Test a reader or writer, in any language, against the specification."),
    "convert": ("convert", "Write a checkpoint's model as a DCP folder or as safetensors."),
    "diff": (
        "analyze",
        "Compare the values and optimizer state of two checkpoints, whatever plans saved them.",
    ),
    "export": ("rows", "Write a table, an optimizer slot or chosen rows to .npy, Parquet or safetensors."),
    "import": (
        "convert",
        "Make a checkpoint from another tool's checkpoint, or from a file of vectors.",
    ),
    "info": ("inspect", "Show a checkpoint's tables, sharding and optimizers."),
    "nearest": ("rows", "Find the rows of a table that are nearest to a row."),
    "quantize": (
        "rewrite",
        "Copy a checkpoint with its tables quantized for serving, and without optimizer state.",
    ),
    "rows": ("rows", "Print chosen rows of a table or of an optimizer slot."),
    "stats": (
        "analyze",
        "Find NaN and infinite values, the spread of row norms, and rows that the optimizer never touched.",
    ),
    "verify": ("inspect", "Check a checkpoint against the format, and list every problem."),
}
"""For each command, the module that has its `add_NAME(parser)`, and its help."""

LOCATION = "a folder or URL"
DESTINATION = f"{LOCATION} for the new checkpoint, where nothing is yet"
CHECKPOINT = f"the checkpoint: {LOCATION}"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working once a release adds a similar flag.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        """Refuse what is left over here, so that the usage shown is that of the command at fault."""
        options, unknown = super().parse_known_args(None if args is None else list(args), namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return options or argparse.Namespace(), []


def local_path(text: str) -> str:
    """The file system would take a URL for a path below a folder named `s3:`."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is a URL; give a local path")
    return os.path.expanduser(text)


def add_compression(parser: argparse.ArgumentParser, default: str) -> None:
    choices = ["zstd", "blosc", "none"]
    parser.add_argument("--compression", choices=choices, default=default, help="default: %(default)s")


def compression_of(options: argparse.Namespace) -> str | None:
    return None if options.compression == "none" else str(options.compression)


def parser_for(command: str | None) -> Parser:
    """Only the module of that command is imported, to keep start-up short."""
    parser = Parser(
        prog="embzarr",
        description="Inspect, check and convert embzarr checkpoints.",
        epilog="Exit status: 0 fine, 1 invalid or different, 2 wrong usage, 3 unsupported.",
    )
    parser.add_argument("--version", action="version", version=f"embzarr {embzarr.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, (module, text) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=text, description=text)
        if name == command:
            add_arguments = getattr(importlib.import_module(f"{__name__}.{module}"), f"add_{name}")
            add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    command = next((word for word in arguments if word in COMMANDS), None)
    options = parser_for(command).parse_args(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except CheckpointError as error:
        print(f"embzarr: {printable(str(error))}", file=sys.stderr)
        if isinstance(error, UnsupportedError):
            return Exit.UNSUPPORTED
        return Exit.USAGE if isinstance(error, UsageError) else Exit.INVALID
    except BrokenPipeError:  # as in `embzarr info | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
