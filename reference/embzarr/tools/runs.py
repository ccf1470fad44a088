"""A run's folder as the person on call sees it: what it holds, and what can go."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from embzarr.checkpoint.retention import is_leftover, own_files, remove_leftover
from embzarr.checkpoint.series import Member, Series, StepName, is_checkpoint, other_names
from embzarr.checkpoint.verification import verify_store
from embzarr.errors import CheckpointError, InvalidCheckpointError, UsageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.entries import DENSE, TABLES
from embzarr.storage.base import Remains, Store, writing
from embzarr.storage.drafts import DraftFolder, drafts_in, files_below
from embzarr.storage.local import LocalStore

WHOLE, DAMAGED, UNFINISHED, ABANDONED = "whole", "damaged", "unfinished", "abandoned"
UNSUPPORTED, UNREADABLE = "unsupported", "unreadable"


class Row(NamedTuple):
    name: str
    step: int | None
    time: datetime | None
    bytes: int
    base: str | None
    """The checkpoint that a delta needs."""
    state: str
    problem: str | None = None


class RunReport(NamedTuple):
    rows: list[Row]
    restore: str | None
    """The checkpoint that `restore()` would try."""
    fallback: str | None
    """The one that `restore(fallback=True)` would end up with."""
    warnings: list[str]


class Leftover(NamedTuple):
    name: str
    bytes: int
    why: str
    remove: Callable[[], object] | None
    """None if it must stay for now."""


def _series(store: Store) -> Series:
    if reason := store.why_no_checkpoint():
        raise InvalidCheckpointError(f"{store.location} {reason.partition(', and')[0]}")
    if is_checkpoint(store):
        raise UsageError(f"{store.location} is itself a checkpoint; name the folder above it")
    return Series(store)


def _members(series: Series) -> Iterator[Member]:
    """A manager's in the order of saving, and then any other checkpoints."""
    names = series.store.children()
    for place in sorted(filter(None, map(StepName.parse, names))):
        member = series.look(place.name)
        is_pruned = member.files and member.remains == Remains.CUT_SHORT and not own_files(member.files)
        if member.remains != Remains.NOTHING and not is_pruned:  # a prune leaves the user's own files
            yield member
    for name in other_names(names):
        with suppress(CheckpointError):
            if is_checkpoint(series.store.child(name)):
                yield series.look(name)


def _drafts(store: Store) -> list[DraftFolder]:
    return drafts_in(store.location) if isinstance(store, LocalStore) else []


def checkpoints_in(store: Store) -> list[Store]:
    """Those of a run's folder, damaged ones too. Empty if it is not such a folder."""
    with suppress(CheckpointError):
        if not {TABLES, DENSE} <= set(store.children()):  # a checkpoint, even if it has lost its root
            members = _members(_series(store))
            return [member.store for member in members if member.is_committed or member.fault]
    return []


def list_run(store: Store, quick: bool) -> RunReport:
    series = _series(store)
    abandoned = {place.name for place in series.abandoned(series.places())}
    rows = {member.name: _row(member, member.name in abandoned, quick) for member in _members(series)}
    choice = series.choose()
    place, tried = choice.place, []
    while place and place.name in rows and rows[place.name].state == DAMAGED:
        tried.append(place)
        place = series.before(tried)
    drafts = list(map(_draft_row, _drafts(store)))
    return RunReport(
        [*rows.values(), *drafts], choice.place and choice.place.name, place and place.name, choice.doubts
    )


def _row(member: Member, is_abandoned: bool, quick: bool) -> Row:
    files, place, run = member.store.files(), StepName.parse(member.name), member.run
    step = run.step if run and run.step is not None else place and place.step
    modified = max((file.modified for file in files.values()), default=None)
    time = (run and run.origin and run.origin.created) or _time(modified)
    base = run.base.sibling or run.base.path if run and run.base else None
    row = partial(Row, member.name, step, time, sum(file.size for file in files.values()), base)
    if member.fault:
        return row(DAMAGED, f"it {member.fault}")
    if not member.is_committed:
        return row(UNFINISHED, _WHY[member.remains])
    report = verify_store(member.store, quick)
    if report.ok:
        return row(ABANDONED if is_abandoned else WHOLE)
    damage = [problem for problem in report.problems if isinstance(problem, InvalidCheckpointError)]
    state = DAMAGED if damage else UNSUPPORTED if report.unsupported else UNREADABLE
    return row(state, str((damage or report.problems)[0]))


_WHY = {
    None: "",
    Remains.UNFINISHED: "a save that has not committed",
    Remains.PARTLY_DELETED: "a checkpoint that is partly deleted",
    Remains.CUT_SHORT: "a folder that has lost its root and its run",
}


def _draft_row(draft: DraftFolder) -> Row:
    files, place = [file for _, file in files_below(draft.path)], StepName.parse(draft.destination)
    time = _time(max((file.modified for file in files), default=None))
    size = sum(file.size for file in files)
    name = draft.path.rpartition("/")[2]
    return Row(name, place and place.step, time, size, None, UNFINISHED, _WHY[Remains.UNFINISHED])


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def leftovers(store: Store, timeout: float) -> list[Leftover]:
    """Never a committed checkpoint, however damaged."""
    series, found = _series(store), []
    for draft in _drafts(store):
        row, is_dead = _draft_row(draft), draft.is_dead(timeout)
        why = "a save that was killed" if is_dead else "a save that may still be running"
        found.append(Leftover(row.name, row.bytes, why, partial(_remove_draft, draft) if is_dead else None))
    has_later = False
    for place in series.places():
        member = series.look(place.name)
        leftover = partial(Leftover, member.name, sum(file.size for file in member.files.values()))
        if is_leftover(member, has_later, timeout) or (has_later and _is_gutted(member)):
            found.append(leftover(_WHY[member.remains], partial(remove_leftover, member)))
        elif member.remains == Remains.UNFINISHED:
            wait = f"it has been still for {timeout:g} seconds" if has_later else "a later one has committed"
            found.append(leftover(f"a save that could yet commit; it can go once {wait}", None))
        has_later |= member.is_committed
    return found


def _remove_draft(draft: DraftFolder) -> None:
    with writing(draft.path):
        draft.remove(quietly=False)


def _is_gutted(member: Member) -> bool:
    """As a killed prune of the first release left it."""
    has_top = MANIFEST_NAME in member.files or f"run/{MANIFEST_NAME}" in member.files
    return (
        member.remains == Remains.CUT_SHORT
        and not member.is_link
        and not has_top
        and bool(own_files(member.files))
    )
