"""The `embzarr` command."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

import embzarr
from embzarr.cli import commands
from embzarr.cli.arguments import Parser
from embzarr.cli.output import Exit, printable
from embzarr.errors import CheckpointError, UnsupportedError, UsageError


def _command_modules(arguments: Sequence[str]) -> dict[str, ModuleType]:
    """Only the command that was asked for is imported, to keep start-up short."""
    names = {module.name.rstrip("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    wanted = arguments[:1] if arguments and arguments[0] in names else names
    return {name: importlib.import_module(f"{commands.__name__}.{names[name]}") for name in wanted}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    modules = _command_modules(arguments)
    parser = Parser(
        prog="embzarr",
        description="Inspect, check and convert embzarr checkpoints.",
        epilog="Exit status: 0 fine, 1 invalid or different, 2 wrong usage, 3 unsupported.",
    )
    parser.add_argument("--version", action="version", version=f"embzarr {embzarr.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, module in modules.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    try:
        status: int = modules[options.subcommand].run(options)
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
