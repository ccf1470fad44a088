"""Clear what kills have left in a run's folder, and carry out what retention decides."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from embzarr.checkpoint.sums import DOCUMENT
from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, InvalidCheckpointError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.messages import Event, Stopwatch, log
from embzarr.run.folder import Folder, Member, is_checkpoint
from embzarr.run.names import UNPINNED, Contents, StepName
from embzarr.run.survey import Survey, run_of_rootless
from embzarr.storage.base import WORK, Remains, writing
from embzarr.storage.local import DraftFolder, LocalStore, drafts_in, files_below

WHAT_REMAINS = {
    None: "",
    Remains.UNFINISHED: "a save that has not committed",
    Remains.PARTLY_DELETED: "a checkpoint that is partly deleted",
    Remains.CUT_SHORT: "a folder that has lost its root and its run",
}


class Leftover(NamedTuple):
    name: str
    bytes: int
    why: str
    remove: Callable[[], object] | None
    """None if it must stay for now."""


def drafts(folder: Folder) -> list[DraftFolder]:
    return drafts_in(folder.location) if isinstance(folder.store, LocalStore) else []


def is_leftover(member: Member, has_later: bool, timeout: float) -> bool:
    """Whether a kill has left it, and nothing can come of it. `has_later` is about committed saves."""
    if member.is_link or member.is_committed:
        return False
    if member.remains == Remains.UNFINISHED:
        # A store's times are cut to whole seconds.
        quiet = time.time() - max(file.modified for file in member.files.values()) - 1
        return has_later and quiet > timeout
    return member.remains == Remains.PARTLY_DELETED or (member.is_empty and has_later)


def remove_leftover(member: Member) -> bool:
    """False if it has committed after all."""
    if member.remains == Remains.UNFINISHED and not member.store.take_over():
        return False
    return member.store.delete(member.own_files)


def leftovers(folder: Folder, timeout: float) -> list[Leftover]:
    """Never a committed checkpoint, however damaged, and nothing that is pinned."""
    found = []
    for draft in drafts(folder):
        size, is_dead = sum(file.size for _, file in files_below(draft.path)), draft.is_dead(timeout)
        why = "a save that was killed" if is_dead else "a save that may still be running"
        found.append(Leftover(draft.name, size, why, partial(_remove_draft, draft) if is_dead else None))
    contents, has_later = folder.contents(), False
    for place in contents.places:
        member = folder.look(place.name)
        leftover = partial(Leftover, member.name, sum(file.size for file in member.files.values()))
        is_dead = is_leftover(member, has_later, timeout) or (has_later and _has_no_top(member))
        if is_dead and place not in contents.pinned:
            found.append(leftover(WHAT_REMAINS[member.remains], partial(remove_leftover, member)))
        elif member.remains == Remains.UNFINISHED:
            wait = f"it has been still for {timeout:g} seconds" if has_later else "a later one has committed"
            found.append(leftover(f"a save that could yet commit; it can go once {wait}", None))
        has_later |= member.is_committed
    return found


def _remove_draft(draft: DraftFolder) -> None:
    with writing(draft.path):
        draft.remove(quietly=False)


def _has_no_top(member: Member) -> bool:
    """Nothing says whose it was, so no manager deletes it."""
    has_top = MANIFEST_NAME in member.files or f"run/{MANIFEST_NAME}" in member.files
    is_cut_short = member.remains == Remains.CUT_SHORT and not member.is_link
    return is_cut_short and not has_top and bool(member.own_files)


_FIRST_LOOKS = 8
"""How many of the newest names, and of the oldest, a prune searches for leftovers if it has not yet."""


class Pruner:
    """A failure here is only a warning."""

    def __init__(self, survey: Survey, timeout: float) -> None:
        self._survey, self._folder, self._timeout = survey, survey.folder, timeout
        self._waiting: set[StepName] = set()
        """Unfinished saves that may not yet be cleared."""
        self._warnings: list[str] = []

    def clear_leftovers(self, contents: Contents) -> Contents:
        """Returns what remains."""
        for draft in drafts(self._folder):  # no other job has shown itself, so no other host is saving here
            if StepName.parse(draft.destination) and draft.is_dead(quiet_seconds=0):
                draft.remove()
        if WORK in contents.names:  # a job has gone on from an unfinished copy
            self._folder.store.remove(WORK)
        places = contents.places
        unseen = [place for place in places if not self._survey[place].is_settled]
        # A killed save is among the newest, and a killed prune most likely among the oldest.
        doubtful = {*self._waiting.intersection(places), *unseen[:_FIRST_LOOKS], *unseen[-_FIRST_LOOKS:]}
        self._waiting = set()
        removed = {place for place in doubtful - contents.pinned if self._clear(place, places)}
        for place in contents.unpinned.difference(places):
            self._folder.store.remove(UNPINNED + place.name)
        return contents._replace(places=[place for place in places if place not in removed])

    def _clear(self, place: StepName, places: Sequence[StepName]) -> bool:
        """Remove it if it is a leftover, and else learn its facts."""
        self._waiting.add(place)  # so that a failure below is tried again
        with self.warning(f"could not clear or read {place.name}"):
            member = self._folder.look(place.name)
            later = (each for each in places if each > place)
            has_later = not member.is_committed and any(self._folder.committed(later))
            if is_leftover(member, has_later, self._timeout) and remove_leftover(member):
                log.info("removed what was left of %s", member.store.location)
                self._waiting.discard(place)
                self._survey.forget(place)
                return True
            if member.is_committed or (has_later and member.remains != Remains.UNFINISHED):
                self._survey[place].learn(member, is_settled=True)
                self._waiting.discard(place)
        return False

    def delete(self, doomed: Sequence[StepName], contents: Contents) -> None:
        """A base stays if one of its deltas could not be deleted."""
        needed: set[StepName | None] = set()
        for place in doomed:
            known, is_gone = self._survey[place], False
            with self.warning(f"could not delete {place.name}"):
                if place not in needed and not (known.is_base and self._is_base_of_a_copy(place, contents)):
                    is_gone = self._delete(place)
            if is_gone and place in contents.unpinned:
                self._folder.store.remove(UNPINNED + place.name)
            if not is_gone:
                needed.add(known.base)

    def _is_base_of_a_copy(self, base: StepName, contents: Contents) -> bool:
        """A failure to read any of them raises, and so keeps the base."""
        copies = (name for name in contents.others if is_checkpoint(self._folder.store.child(name)))
        return any(self._folder.look(name).base == base for name in copies)

    def _delete(self, place: StepName) -> bool:
        watch, known, member = Stopwatch(), self._survey[place], self._folder.look(place.name)
        if run_of_rootless(member):
            paths = member.own_files
            size = sum(member.files[path].size for path in paths)
        elif member.is_managed and member.save_id == known.save_id:
            try:
                tree = Tree(member.store.listed())
                files = list(tree.files())
            except InvalidCheckpointError as error:
                log.warning("%s has a damaged manifest, so it is left: %s", member.store.location, error)
                known.disown()
                return False
            paths, size = [file.path for file in files], sum(file.chunk_bytes for file in files)
            if tree.run().is_archive:
                paths += filter(DOCUMENT.fullmatch, member.store.files())
        else:
            self._survey.forget(place)  # it has been replaced
            return False
        if not member.store.delete(paths, is_spared=partial(self._folder.is_pinned, place)):
            return False
        self._survey.forget(place)
        event = Event("pruned", member.store.location, place.step, size, watch.seconds)
        event.log(f"pruned {event.path}: {size:,} bytes in {event.seconds:.2f} s")
        return True

    @contextmanager
    def warning(self, text: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._warnings.append(f"{text}: {error}")

    def take_warnings(self) -> list[str]:
        failures = self._survey.failures.items()
        unread = [f"could not clear or read {place.name}: {error}" for place, error in failures]
        warnings = self._warnings + unread
        self._warnings = []
        return list(dict.fromkeys(warnings))
