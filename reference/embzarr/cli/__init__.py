"""The `embzarr` command, and the parsing that its subcommands share."""

import argparse
import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import embzarr
from embzarr.cli.flags import with_flags
from embzarr.cli.output import error_json, exit_status, print_json, printable, progress_bar
from embzarr.errors import CheckpointError, StorageError, UsageError
from embzarr.messages import import_extra
from embzarr.storage.urls import scrubbed, without_secrets

COMMANDS = {
    "archive": (
        "rewrite",
        "Copy a checkpoint or run into a canonical form that carries the spec and a SHA256SUMS.",
    ),
    "clean": ("runs", "Remove what killed saves and prunes have left in a run's folder, after showing it."),
    "conformance": ("conformance", "Test a reader or writer, in any language, against the specification."),
    "convert": ("convert", "Write a checkpoint's model as a DCP folder, safetensors or a DynamicEmb dump."),
    "copy": ("rewrite", "Copy and check a checkpoint or run. Run again, it copies only what is new."),
    "diff": (
        "inspect",
        "Compare the values and optimizer state of two checkpoints, whatever plans saved them.",
    ),
    "erase": ("rewrite", "Copy a checkpoint or run without some ids, and all that belongs to them."),
    "export": ("rows", "Write a table, an optimizer slot or chosen rows to .npy, Parquet or safetensors."),
    "import": (
        "convert",
        "Make a checkpoint from another tool's checkpoint, or from a file of vectors.",
    ),
    "info": ("inspect", "Show a checkpoint's tables, sharding and optimizers."),
    "ls": ("runs", "List a run's checkpoints with their state, and say which one restore() would take."),
    "nearest": ("rows", "Find the rows of a table that are nearest to a row."),
    "pin": ("runs", "Keep every manager from deleting a checkpoint of a run."),
    "quantize": (
        "rewrite",
        "Copy a checkpoint or run with its tables quantized for serving, and without optimizer state.",
    ),
    "repair": ("rewrite", "Build a whole checkpoint or run from damaged copies of it."),
    "rows": ("rows", "Print chosen rows of a table or of an optimizer slot."),
    "stats": (
        "inspect",
        "Find NaN and infinite values, the spread of row norms, and rows that the optimizer never touched.",
    ),
    "unpin": ("runs", "Remove a checkpoint's pin, so that a manager may delete it."),
    "verify": ("inspect", "Check checkpoints against the format, and list every problem."),
}
"""For each command, the module that has its `add_NAME(parser)`, and its help."""
_TAKE_IDS = ("erase", "export", "nearest", "rows")

LOCATION = "a folder or URL"
DESTINATION = f"{LOCATION} for the new checkpoint, where nothing is yet"
CHECKPOINT = f"the checkpoint: {LOCATION}"
_DASHES = "\0--"
"""Stands for a `--` that is an id or a name, while argparse works. No real argument holds a NUL."""


class _WrongArguments(Exception):
    def __init__(self, parser: argparse.ArgumentParser, message: str) -> None:
        self.parser, self.message = parser, message


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working once a release adds a similar flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise _WrongArguments(self, message)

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


def literal(text: str) -> str:
    """The type of a word that may itself be `--`."""
    return "--" if text == _DASHES else text


def _with_dashes_hidden(arguments: Sequence[str]) -> list[str]:
    """Python 3.11's argparse drops a `--` even after the one that ends the options."""
    start = arguments.index("--") + 1 if "--" in arguments else len(arguments)
    return [*arguments[:start], *(_DASHES if word == "--" else word for word in arguments[start:])]


def add_compression(parser: argparse.ArgumentParser, default: str) -> None:
    choices = ["zstd", "blosc", "none"]
    parser.add_argument("--compression", choices=choices, default=default, help="default: %(default)s")


def add_dask(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dask", dest="executor", metavar="ADDRESS", help="work on the Dask cluster that has this scheduler"
    )


@contextmanager
def working(options: argparse.Namespace, label: str) -> Iterator[dict[str, Any]]:
    """The `executor` and the `progress` of a long command."""
    with ExitStack() as stack:
        executor = None
        if options.executor is not None:
            distributed = import_extra("distributed", "dask", "--dask")
            try:
                client = stack.enter_context(distributed.Client(options.executor, set_as_default=False))
                executor = client.get_executor()
            except (OSError, ValueError) as error:
                raise StorageError(f"cannot reach a Dask scheduler at {options.executor}: {error}") from None
        yield {"executor": executor, "progress": stack.enter_context(progress_bar(label))}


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
            subparser.set_defaults(parser=subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    command = next((word for word in arguments if word in COMMANDS), None)
    as_json = "--json" in arguments
    if command in _TAKE_IDS:
        arguments = _with_dashes_hidden(arguments)
    try:
        options = parser_for(command).parse_args(arguments)
    except _WrongArguments as wrong:
        message = _without_urls(wrong.message, arguments)
        if as_json:
            print_json({"ok": False, "error": error_json(UsageError(message))})
        argparse.ArgumentParser.error(wrong.parser, printable(message, keep=""))
    try:
        with _unwinding_on_signals(), _printing_warnings(options.parser):
            status: int = options.run(options)
            sys.stdout.flush()
            return status
    except CheckpointError as error:
        for word in arguments:  # a URL in the place of a table or an id is quoted as typed, or cut short
            if (shown := without_secrets(word)) != word:
                error.message = scrubbed(error.message.replace(word, shown))
        error.message = with_flags(error.message, options.parser)
        return _fail(error, as_json)
    except BrokenPipeError:  # as in `embzarr info | head`
        _discard_output()
        return 141
    except OSError as error:
        message = f"cannot write {error.filename or 'the output'}: {error.strerror or error}"
        return _fail(StorageError(message), as_json)
    except MemoryError as error:
        return _fail(CheckpointError(f"out of memory: {error}"), as_json)
    except KeyboardInterrupt:
        return 130


def _without_urls(message: str, arguments: Sequence[str]) -> str:
    """argparse quotes what it refuses, and no store has yet taken a password or a signature out of that."""
    tails = [word[word.index(":/") :] for word in arguments if ":/" in word]
    for tail in sorted(tails, key=len, reverse=True):
        message = message.replace(repr(tail)[1:-1], "://...").replace(tail, "://...")
    return message


def _fail(error: CheckpointError, as_json: bool) -> int:
    with suppress(OSError):
        print(f"embzarr: {printable(str(error))}", file=sys.stderr)
    try:
        if as_json:
            print_json({"ok": False, "error": error_json(error)})
        sys.stdout.flush()
    except OSError:
        _discard_output()
    return exit_status(error)


def _discard_output() -> None:
    """Or Python would try to write it once more at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _printing_warnings(parser: argparse.ArgumentParser) -> Iterator[None]:
    """With their flags, and without the line of Python that they come from."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"warning: {printable(with_flags(str(message), parser))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these end the process on the spot, which would leave its partial files."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if is_main and each.name in ("SIGTERM", "SIGHUP")]
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # not under nohup

    def unwind(number: int, _: object) -> None:
        for each in taken:
            signal.signal(each, signal.SIG_IGN)  # a second one must not cut the cleaning short
        raise SystemExit(128 + number)

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
