"""The names in a run's folder: those of its checkpoints, which give their order, and those of its pins."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

_NAME = re.compile(r"step-(0|[1-9][0-9]{0,15})(?:\.([1-9][0-9]{0,15}))?")
PINNED, UNPINNED = ".embzarr-pinned-", ".embzarr-unpinned-"
"""Each is followed by a checkpoint's name. The second lifts an automatic pin."""

Ranges = tuple[tuple[str, str], ...]
"""The first and last name of each."""


class StepName(NamedTuple):
    """Sorts in the order of saving, from names alone, so that damage cannot hide which is the latest."""

    attempt: int
    """Rises whenever a job saves a step that is not past all those of the attempt before."""
    step: int

    @property
    def name(self) -> str:
        return f"step-{self.step}.{self.attempt}" if self.attempt else f"step-{self.step}"

    @classmethod
    def parse(cls, name: str) -> "StepName | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[2] or 0), int(match[1])) if match else None


class Contents(NamedTuple):
    """What one listing of the folder shows."""

    places: list[StepName]
    """Newest first, whatever each holds."""
    pinned: set[StepName]
    unpinned: set[StepName]
    names: list[str]

    @classmethod
    def of(cls, names: list[str]) -> "Contents":
        def after(prefix: str) -> set[StepName]:
            rests = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
            return set(filter(None, map(StepName.parse, rests)))

        return cls(sorted(after(""), reverse=True), after(PINNED), after(UNPINNED), names)

    @property
    def others(self) -> list[str]:
        """The names that are neither a step's nor hidden, in order."""
        return sorted(name for name in self.names if not StepName.parse(name) and not name.startswith("."))

    def next_place(self, step: int) -> StepName:
        if not self.places:
            return StepName(0, step)
        last = self.places[0]
        return StepName(last.attempt if step > last.step else last.attempt + 1, step)


def as_ranges(chosen: Set[StepName], places: Iterable[StepName]) -> Ranges:
    groups = itertools.groupby(sorted(places), chosen.__contains__)
    runs = [list(group) for is_chosen, group in groups if is_chosen]
    return tuple((run[0].name, run[-1].name) for run in runs)


def within(ranges: Ranges, places: Sequence[StepName]) -> set[StepName]:
    """The places that lie in any of the ranges. A running sum counts the ranges that are open at each."""
    ordered, openings = sorted(places), [0] * (len(places) + 1)
    for first, last in (map(StepName.parse, names) for names in ranges):
        if first and last and first <= last:
            openings[bisect_left(ordered, first)] += 1
            openings[bisect_right(ordered, last)] -= 1
    return set(itertools.compress(ordered, itertools.accumulate(openings)))
