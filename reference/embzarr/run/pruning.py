"""Carry out what retention decides, and clear what kills have left. A failure here is only a warning."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, InvalidCheckpointError
from embzarr.messages import Event, Stopwatch, log
from embzarr.run.folder import is_checkpoint
from embzarr.run.leftovers import drafts, is_leftover, remove_leftover
from embzarr.run.names import UNPINNED, Contents, StepName
from embzarr.run.survey import Survey, run_of_wreck
from embzarr.storage.base import Remains

_FIRST_LOOKS = 8
"""How many of the newest names, and of the oldest, a prune searches for leftovers if it has not yet."""


class Pruner:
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
        if run_of_wreck(member):
            paths = member.own_files
            size = sum(member.files[path].size for path in paths)
        elif member.is_managed and member.save_id == known.save_id:
            try:
                files = list(Tree(member.store, explain=False).files())
            except InvalidCheckpointError as error:
                log.warning("%s has a damaged manifest, so it is left: %s", member.store.location, error)
                known.disown()
                return False
            paths, size = [file.path for file in files], sum(file.chunk_bytes for file in files)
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
        unread = self._survey.failures.items()
        warnings = self._warnings + [
            f"could not clear or read {each.name}: {error}" for each, error in unread
        ]
        self._warnings = []
        return list(dict.fromkeys(warnings))
