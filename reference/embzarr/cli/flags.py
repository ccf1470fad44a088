"""The library's messages name Python arguments. Here they gain the flags that stand for them."""

import ast
import re
import shlex
from argparse import Action, ArgumentParser
from collections.abc import Iterable

from embzarr.messages import Note

_STRING = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_VALUE = rf"True|False|None|-?\d+(?:\.\d+)?|{_STRING}|\[{_STRING}(?:, {_STRING})*\]"
# Quoted text is passed over, as it is the user's. So is the argument of another call, as in `f(step=)`.
_QUOTED_OR_ARGUMENT = re.compile(
    rf"(?<!\w){_STRING}|(?<![^\s`(])(?<!\w\()(?P<name>\w+)=(?P<value>{_VALUE})?(?=[`).,;:]*(?:\s|$))"
)


def with_flags(message: str, parser: ArgumentParser) -> str:
    """Flags are only ever appended, so an id, key or path that looks like an argument stays as it is.

    A flag stands for the Python argument that its `dest` names.
    """
    actions = {action.dest: action for action in parser._actions if action.option_strings}
    named = [found for found in _QUOTED_OR_ARGUMENT.finditer(message) if found["name"] in actions]
    flags = dict.fromkeys(_as_typed(actions[found["name"]], found["value"]) for found in named)
    if not flags:
        return message
    gap = "\n" if "\n" in message else " "
    return f"{message}{gap}(on the command line: {', '.join(flags)})"


def notes_with_flags(notes: Iterable[Note], parser: ArgumentParser) -> list[Note]:
    return [Note(note.key, with_flags(note.text, parser)) for note in notes]


def _as_typed(action: Action, python_value: str | None) -> str:
    flag = action.option_strings[-1]
    try:
        value = ast.literal_eval(python_value or "None")
    except (SyntaxError, ValueError):  # it only looked like a value
        value = None
    if action.nargs == 0:
        return f"no {flag}" if value is False else flag
    if value is None:
        return flag
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)
