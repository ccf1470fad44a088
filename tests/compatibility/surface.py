"""The public names, parameters and flags, one to a line.

To record them: python -m tests.compatibility.surface
"""

import argparse
import importlib
import importlib.util
import inspect
import re
import sys
import typing
from pathlib import Path
from unittest import mock

CURRENT = Path(__file__).with_name("surface.txt")
MODULES = ["embzarr", "embzarr.torch", "embzarr.torchrec", "embzarr.dcp", "embzarr.lightning"]
MADE_BY_USERS = ("CheckpointManager", "EmbzarrStrategy", "OptimizerState", "Writer")
PROTOCOLS = re.compile(r"__(getitem|setitem|len|iter|contains|bool|enter|exit|array\w*|arrow\w*)__")


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("embzarr")


def parameters(name, function):
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(listed):
        text = str(each.replace(annotation=each.empty))
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes {text.rstrip(each.name)}"
            continue
        yield f"{name} {'requires' if each.default is each.empty else 'takes'} {text}"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} has {each.name} at position {position}"


def members(name, cls):
    ours = list(filter(is_ours, cls.__mro__))
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-2])
    for base in ours:
        assigned = (
            re.findall(r"\bself\.(\w+)\b(?=[^=\n(]* = )", inspect.getsource(vars(base)["__init__"]))
            if has_own_init(base)
            else []
        )
        for member in {*vars(base), *inspect.get_annotations(base), *assigned}:
            if not member.startswith("_") or PROTOCOLS.fullmatch(member):
                yield f"{name}.{member}"
                if not member.startswith("_") and inspect.isfunction(method := getattr(cls, member, None)):
                    yield from parameters(f"{name}.{member}", method)


def has_own_init(cls):
    init = vars(cls).get("__init__")
    return inspect.isfunction(init) and init.__code__.co_filename.endswith(".py")


def names():
    for module in map(importlib.import_module, filter(importlib.util.find_spec, MODULES)):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if short in MADE_BY_USERS or not inspect.isclass(value):
                yield from parameters(name, value)
            if inspect.isclass(value):
                yield from members(name, value)
            elif (
                is_ours(result := typing.get_type_hints(value).get("return"))
                and result.__name__ not in module.__all__
            ):
                yield from members(f"{name}()", result)
    reader = importlib.import_module("embzarr.checkpoint.reader")
    yield from members("embzarr.Checkpoint.dense[]", reader.Dense)
    yield from members("embzarr.Table.optimizer", reader.Optimizer)


class Built(Exception):
    pass


def parser_for(*arguments):
    """The command builds only the parser that its arguments need."""

    def stop(parser, *_):
        raise Built(parser)

    try:
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
            mock.patch("os.cpu_count", lambda: 4),
        ):
            importlib.import_module("embzarr.cli").main(list(arguments))
    except Built as built:
        return built.args[0]


def subcommands(parser):
    return next((each.choices for each in parser._actions if each.nargs == argparse.PARSER), {})


def flags(name, parser):
    yield name
    positional = [each for each in parser._actions if not each.option_strings]
    for action in parser._actions:
        if action.nargs == argparse.PARSER or action.dest == "help":
            continue
        for flag in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            yield f"{name} {'requires' if action.required else 'takes'} {flag}"
            yield from (f"{name} {flag} may be {choice}" for choice in action.choices or ())
            if action.nargs in ("+", "*") or isinstance(action, argparse._AppendAction):
                yield f"{name} {flag} may be several"
            if action.nargs != 0 and action.option_strings:
                yield f"{name} {flag} has a value"
            if action.default and action.default != argparse.SUPPRESS:
                yield f"{name} {flag} is {action.default} by default"


def commands():
    yield from flags("embzarr", parser_for())
    for command in subcommands(parser_for()):
        parser = subcommands(parser_for(command))[command]
        yield from flags(f"embzarr {command}", parser)
        for action, inner in subcommands(parser).items():
            yield from flags(f"embzarr {command} {action}", inner)


def surface():
    return sorted({*names(), *commands()})


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else CURRENT).write_text("".join(f"{line}\n" for line in surface()))
