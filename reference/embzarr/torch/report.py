"""What a load did."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from embzarr.display import as_html
from embzarr.messages import Note, grouped, warn


class IdCounts(NamedTuple):
    kept: int
    new: int
    dropped: int


@dataclass(repr=False, kw_only=True)
class LoadReport:
    """What a load filled, converted and left alone. Print it for a summary."""

    path: str | None
    """None if a `CheckpointManager` had nothing to restore."""
    step: int | None = None
    """The step that the save was given."""
    metadata: Mapping[Any, Any] = field(default_factory=dict)
    """The metadata that the save was given."""
    loaded: list[str] = field(default_factory=list)
    """The model's keys that were filled, and the names of the other objects."""
    converted: list[Note] = field(default_factory=list)
    """What was loaded, but not bit for bit or not under its own key."""
    changed: list[Note] = field(default_factory=list)
    """Live hyperparameters that saved ones replaced."""
    skipped: list[Note] = field(default_factory=list)
    """What the checkpoint holds that was not loaded."""
    initialised: list[Note] = field(default_factory=list)
    """What the model holds that the checkpoint did not fill."""
    warnings: list[Note] = field(default_factory=list)
    """Why training may not go on exactly as it would have. Each was also given as a warning."""
    ids: Mapping[str, IdCounts] = field(default_factory=dict)
    """By key, for each table in `ids=`: how many ids were `kept`, are `new`, and were `dropped`."""
    saved_ids: Mapping[str, list[Any]] = field(default_factory=dict)
    """By a loaded table's key or name, the checkpoint's id for each row, with None for a spare row.

    A list ends at the last row that has an id, and is read when it is asked for.
    """
    rank_state: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By name, the `state_dict` that each rank saved. It is read when it is asked for."""

    def __str__(self) -> str:
        if self.path is None:
            return "No checkpoint yet: starting afresh."
        at = "" if self.step is None else f" at step {self.step}"
        lines = [f"Loaded {len(self.loaded)} entries from {self.path}{at}."]
        sections = {
            "Ids": [
                Note(key, f"{n.kept:,} kept, {n.new:,} new, {n.dropped:,} dropped")
                for key, n in self.ids.items()
            ],
            "Converted": self.converted,
            "Hyperparameters restored": self.changed,
            "Skipped": self.skipped,
            "Left as initialised": self.initialised,
            "Warnings": self.warnings,
        }
        for title, notes in sections.items():
            if notes:
                lines += [f"{title}:", *(f"  {line}" for line in grouped(notes, most=4))]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        title, *lines = str(self).splitlines()
        return as_html(title, lines)


def add_findings(report: LoadReport, findings: Iterable[LoadReport]) -> None:
    """Add what each rank has found, once each."""
    for found in findings:
        for name in ("loaded", "converted", "skipped", "initialised", "warnings"):
            if added := getattr(found, name):
                setattr(report, name, list(dict.fromkeys(getattr(report, name) + added)))


def emit_warnings(report: LoadReport) -> None:
    for line in grouped(report.warnings, most=4):
        warn(line)
