"""A run's folder as the person on call sees it: each checkpoint's state, and its pin."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import Checked, Suspects, verify_tree
from embzarr.errors import CheckpointError, InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.format.entries import DENSE, TABLES
from embzarr.run import recovery
from embzarr.run.folder import Folder, Member, is_checkpoint
from embzarr.run.names import Contents, StepName
from embzarr.run.pruning import WHAT_REMAINS, drafts
from embzarr.run.retention import Decision, Marks, decide
from embzarr.run.survey import Survey
from embzarr.storage.base import WORK, FileInfo, Remains
from embzarr.storage.local import DraftFolder, files_below

WHOLE, DAMAGED, UNFINISHED, ABANDONED = "whole", "damaged", "unfinished", "abandoned"
UNSUPPORTED, UNREADABLE = "unsupported", "unreadable"


class RunCheckpoint(NamedTuple):
    """One line of `embzarr ls`."""

    name: str
    """Such as "step-200"."""
    step: int | None
    """The step that it was saved at."""
    time: datetime | None
    """When it was saved."""
    bytes: int
    """The size of its own files."""
    base: str | None
    """For a delta, the name of the checkpoint that it needs."""
    state: str
    """One of "whole", "abandoned", "damaged", "unfinished", "unsupported" and "unreadable"."""
    problem: str | None = None
    """Why it does not load."""
    pinned: bool = False
    """Whether it has a pin, a user's or an automatic one."""
    pin_reason: str | None = None
    """Why it is pinned."""


_UNFINISHED_COPY = RunCheckpoint(WORK, None, None, 0, None, UNFINISHED, recovery.UNFINISHED_COPY)


class RunReport(NamedTuple):
    checkpoints: list[RunCheckpoint]
    restore: str | None
    """The checkpoint that `restore()` would try."""
    fallback: str | None
    """The one that `restore(fallback=True)` would end up with."""
    warnings: list[str]
    refusal: str | None
    """Why `restore()` would not start afresh."""


def contents_of_run(folder: Folder) -> Contents:
    if is_checkpoint(folder.store):
        raise UsageError(f"{folder.location} is itself a checkpoint; name the folder above it")
    return folder.contents()


def checkpoints_in(folder: Folder) -> list[Member]:
    """Damaged ones too. Empty if it is not a run's folder."""
    with suppress(CheckpointError):
        contents = contents_of_run(folder)
        if not {TABLES, DENSE} <= set(contents.names):  # a checkpoint, even if it has lost its root
            return [each for each in _members(folder, contents) if each.is_committed or each.fault]
    return []


def list_run(folder: Folder, quick: bool) -> RunReport:
    folder = folder.at_a_glance() if quick else folder
    contents, survey = contents_of_run(folder), Survey(folder)
    abandoned = {place.name for place in folder.abandoned(contents.places)}
    record = folder.latest_record(contents.places)
    survey.damaged = frozenset(record.damaged if record else ())
    rows, checked = {}, Checked()
    for member in _members(folder, contents):
        rows[member.name] = _row(member, member.name in abandoned, quick, survey.suspects(), checked)
        if place := StepName.parse(member.name):
            survey[place].learn(member, is_settled=True)
    whole = {name for name, row in rows.items() if row.state in (WHOLE, ABANDONED)}
    automatic = decision_for(survey, contents, whole).pins
    pins = automatic | {each: folder.why_pinned(each) for each in contents.pinned}
    for place, reason in pins.items():
        if place.name in rows:
            rows[place.name] = rows[place.name]._replace(pinned=True, pin_reason=reason)

    choice = recovery.choose(folder)
    fallback, tried = choice.place, []
    while fallback and fallback.name in rows and rows[fallback.name].state == DAMAGED:
        tried.append(fallback)
        fallback = recovery.before(folder, tried)
    refusal = choice.refusal(folder)
    checkpoints = [*rows.values(), *map(_draft_row, drafts(folder))]
    if WORK in contents.names:
        checkpoints.append(_UNFINISHED_COPY)
    return RunReport(
        checkpoints,
        choice.place.name if choice.place else None,
        fallback.name if fallback else None,
        [sign.text for sign in choice.signs],
        refusal.message if refusal else None,
    )


def decision_for(survey: Survey, contents: Contents, whole: Set[str] | None = None) -> Decision:
    """By the run's own rules. `whole` has the names that are known to load."""
    record = survey.folder.latest_record(contents.places)
    if not record or not record.retention:
        return Decision([], {})
    known = survey.begin_round(contents.places, record.run, record.damaged)
    if whole is not None:
        for each in known:
            each.assume(each.place.name in whole)
    marks = Marks(survey.folder.abandoned(contents.places), contents.pinned, contents.unpinned)
    return decide(record.retention, known, marks)


def _members(folder: Folder, contents: Contents) -> Iterator[Member]:
    """A manager's in the order of saving, and then any other checkpoints."""
    for place in reversed(contents.places):
        member = folder.look(place.name)
        # A prune leaves the user's own files.
        is_pruned = member.files and member.remains == Remains.CUT_SHORT and not member.own_files
        if member.remains != Remains.NOTHING and not is_pruned and not member.is_empty:
            yield member
    for name in contents.others:
        with suppress(CheckpointError):
            if is_checkpoint(folder.store.child(name)):
                yield folder.look(name)


def _row(
    member: Member, is_abandoned: bool, quick: bool, suspects: Suspects, checked: Checked
) -> RunCheckpoint:
    files = member.store.files().values()
    step, time, base = _step_in(member.name), _last_written(files), None
    if record := member.record:
        if record.step is not None:
            step = record.step
        # A rewritten checkpoint of a run shows when the job saved it.
        origin = record.source if member.is_managed and record.source else record.origin
        if origin and origin.created:
            time = origin.created
        if record.base:
            base = record.base.sibling or record.base.path
    row = partial(RunCheckpoint, member.name, step, time, sum(file.size for file in files), base)
    if member.fault:
        return row(DAMAGED, f"it {member.fault}")
    if not member.is_committed:
        return row(UNFINISHED, WHAT_REMAINS[member.remains])
    try:
        problems = verify_tree(Tree(member.store), quick, suspects=suspects, checked=checked).problems
    except CheckpointError as error:
        problems = [error]
    if not problems:
        return row(ABANDONED if is_abandoned else WHOLE)
    if damage := [problem for problem in problems if isinstance(problem, InvalidCheckpointError)]:
        return row(DAMAGED, str(damage[0]))
    is_unsupported = all(isinstance(problem, UnsupportedError) for problem in problems)
    return row(UNSUPPORTED if is_unsupported else UNREADABLE, str(problems[0]))


def _draft_row(draft: DraftFolder) -> RunCheckpoint:
    files = [file for _, file in files_below(draft.path)]
    step, size = _step_in(draft.destination), sum(file.size for file in files)
    why = WHAT_REMAINS[Remains.UNFINISHED]
    return RunCheckpoint(draft.name, step, _last_written(files), size, None, UNFINISHED, why)


def _step_in(name: str) -> int | None:
    place = StepName.parse(name)
    return place.step if place else None


def _last_written(files: Iterable[FileInfo]) -> datetime | None:
    seconds = max((file.modified for file in files), default=None)
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
