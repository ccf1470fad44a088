"""The wording that errors, warnings and reports share."""

import difflib
import importlib
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

from embzarr.errors import CheckpointWarning, UnknownNameError, UnsupportedError, printable

_PACKAGE = os.path.dirname(__file__) + os.sep


def _spell_out(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    if (shown := printable(text)) != text:
        record.msg, record.args = shown, ()
    return True


log = logging.getLogger("embzarr")
log.addFilter(_spell_out)

EXACT_IN_FLOAT64 = 2**53
OVERWRITTEN = "the model is now partly overwritten, so load another checkpoint before using it"


class Event(NamedTuple):
    """Its fields become the attributes of a log record."""

    event: Literal["saved", "loaded", "pruned", "failed"]
    path: str
    step: int | None
    bytes: int | None
    seconds: float

    def log(self, message: str, level: int = logging.INFO) -> None:
        log.log(level, "%s", message, extra=self._asdict())


class Note(NamedTuple):
    """One thing that a report says about one key."""

    key: str
    text: str


def grouped(notes: Iterable[Note], most: int = 8) -> list[str]:
    """One line for each text, however many keys it applies to."""
    keys: dict[str, dict[str, None]] = {}
    for note in notes:
        keys.setdefault(note.text, {})[note.key] = None
    return [f"{listed(list(names), most)}: {text}" for text, names in keys.items()]


def listed(names: Sequence[object], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def id_in_json(raw_id: int | str | None) -> int | str | None:
    """An integer that JavaScript and jq would round becomes a string."""
    return str(raw_id) if isinstance(raw_id, int) and abs(raw_id) >= EXACT_IN_FLOAT64 else raw_id


def byte_size(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


class Stopwatch:
    """Times the phases of a call, for its line in the log."""

    def __init__(self) -> None:
        self._start = self._last = time.monotonic()
        self._phases: list[str] = []

    def lap(self, phase: str) -> None:
        now = time.monotonic()
        self._phases.append(f"{phase} {now - self._last:.2f} s")
        self._last = now

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def __str__(self) -> str:
        return f"{self._last - self._start:.2f} s ({', '.join(self._phases)})"


def warn(message: str) -> None:
    """Warn at the line that called into embzarr, however deep below it this is."""
    frame: FrameType | None = sys._getframe()
    level = outermost = 1
    while frame:
        if frame.f_code.co_filename.startswith(_PACKAGE):
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), CheckpointWarning, stacklevel=outermost + 1)


def unknown_name(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """`what` is a noun, which may go on to name a place: "table", or "array in model.pt"."""
    names = list(dict.fromkeys(known))
    close = difflib.get_close_matches(str(name), names, n=5, cutoff=0.5)
    hint = f"the nearest: {listed(close)}" if close else f"there are: {listed(names) or 'none'}"
    noun, _, place = what.partition(" in ")
    where = f" in {place}" if place else ""
    return UnknownNameError(f"no {noun} {name!r}{where}; {hint}")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a library that only some features need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"{purpose} needs {module.partition('.')[0]}: pip install 'embzarr[{extra}]' ({error})"
        raise UnsupportedError(message) from error
