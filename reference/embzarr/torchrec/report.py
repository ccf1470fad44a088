"""What a load did."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from embzarr.checkpoint.catalog import listed
from embzarr.errors import CheckpointWarning


class Note(NamedTuple):
    key: str
    text: str


@dataclass(repr=False, kw_only=True)
class LoadReport:
    path: str | None
    """None if a `CheckpointManager` had nothing to restore."""
    step: int | None = None
    metadata: Mapping[Any, Any] = field(default_factory=dict)
    loaded: list[str] = field(default_factory=list)
    """The model's keys that were filled."""
    converted: list[Note] = field(default_factory=list)
    """What was loaded, but not bit for bit or not under its own key."""
    changed: list[Note] = field(default_factory=list)
    """Live hyperparameters that saved ones replaced."""
    skipped: list[Note] = field(default_factory=list)
    """What the checkpoint holds that was not loaded."""
    initialised: list[Note] = field(default_factory=list)
    """What the model holds that the checkpoint did not fill."""
    warnings: list[Note] = field(default_factory=list)

    def __str__(self) -> str:
        if self.path is None:
            return "No checkpoint yet: starting afresh."
        at = "" if self.step is None else f" at step {self.step}"
        lines = [f"Loaded {len(self.loaded)} entries from {self.path}{at}."]
        sections = {
            "Converted": self.converted,
            "Hyperparameters restored": self.changed,
            "Skipped": self.skipped,
            "Left as initialised": self.initialised,
            "Warnings": self.warnings,
        }
        for title, notes in sections.items():
            if notes:
                lines += [f"{title}:", *(f"  {line}" for line in _grouped(notes))]
        return "\n".join(lines)

    __repr__ = __str__


def emit_warnings(report: LoadReport, stacklevel: int) -> None:
    for line in _grouped(report.warnings):
        warnings.warn(line, CheckpointWarning, stacklevel=stacklevel + 1)


def _grouped(notes: list[Note]) -> list[str]:
    keys: dict[str, list[str]] = {}
    for note in notes:
        keys.setdefault(note.text, []).append(note.key)
    return [f"{listed(names, most=4)}: {text}" for text, names in keys.items()]
