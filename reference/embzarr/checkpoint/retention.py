"""Which checkpoints of a series to keep, and the removal of the rest and of what kills leave behind."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from embzarr.checkpoint.series import Member, NextSave, Series, StepName, is_checkpoint, other_names, within
from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import verify_tree
from embzarr.errors import CheckpointError, InvalidCheckpointError, UsageError
from embzarr.format.documents import MANIFEST_NAME, parse_group
from embzarr.format.root import NODES, check_step
from embzarr.format.rules import MAX_MANIFEST_BYTES
from embzarr.messages import log
from embzarr.stages import Stage, reached
from embzarr.storage.base import READ_FAILURES, FileInfo, Remains
from embzarr.storage.drafts import drafts_in
from embzarr.storage.local import LocalStore

_OWN_FILE = re.compile(rf"({'|'.join(NODES)})/(.+/)?(zarr\.json|c(\.[0-9]+)*)")
_RECHECKS = 8
"""How many kept checkpoints a prune looks at again. It trusts its earlier look at any further ones."""
_FIRST_LOOKS = 8
"""How many names that it has not yet seen a prune searches for leftovers."""


class Best(NamedTuple):
    name: str
    mode: str
    number: int

    def score(self, metadata: Mapping[Any, Any]) -> float | None:
        """Lower is better."""
        value = metadata.get(self.name)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        if isinstance(value, float) and not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


class Policy(NamedTuple):
    keep_last: int | None
    keep_every: int | None
    keep_best: Best | None

    @classmethod
    def checked(cls, keep_last: Any, keep_every: Any, keep_best: Any) -> Self:
        if keep_best is not None:
            is_triple = isinstance(keep_best, tuple | list) and len(keep_best) == 3
            if not is_triple or not isinstance(keep_best[0], str) or keep_best[1] not in ("min", "max"):
                raise UsageError(f'keep_best must be like ("loss", "min", 2), not {keep_best!r}')
            keep_best = Best(keep_best[0], keep_best[1], at_least_1(keep_best[2], "the count in keep_best"))
        return cls(
            None if keep_last is None else at_least_1(keep_last, "keep_last"),
            None if keep_every is None else at_least_1(keep_every, "keep_every"),
            keep_best,
        )


def at_least_1(value: Any, name: str) -> int:
    if not (number := check_step(value, name)):
        raise UsageError(f"{name} must be at least 1")
    return number


def own_files(files: Mapping[str, FileInfo]) -> list[str]:
    """Those that are named as a checkpoint's are. This is all that can be known once manifests are gone."""
    return [path for path in files if _OWN_FILE.fullmatch(path)]


def is_leftover(member: Member, has_later: bool, timeout: float) -> bool:
    """Whether a kill has left it, and nothing can come of it. `has_later` is about committed saves."""
    if member.is_link or member.is_committed:
        return False
    if member.remains == Remains.UNFINISHED:
        # A store's times are cut to whole seconds.
        quiet = time.time() - max(file.modified for file in member.files.values()) - 1
        return has_later and quiet > timeout
    is_empty = (
        member.remains == Remains.CUT_SHORT and not member.files and not member.store.why_no_checkpoint()
    )
    return member.remains == Remains.PARTLY_DELETED or (is_empty and has_later)


def remove_leftover(member: Member) -> bool:
    """False if it has committed after all."""
    if member.remains == Remains.UNFINISHED and not member.store.take_over():
        return False
    member.store.delete(own_files(member.files))
    return True


class _Facts(NamedTuple):
    """What stays true of a name for as long as it is listed."""

    is_ours: bool
    score: float | None = None
    base: StepName | None = None
    """The one that a delta needs."""
    is_base: bool = False


class Pruner:
    """It remembers what it has seen, so that a save costs the same however many checkpoints are kept."""

    def __init__(self, series: Series, policy: Policy, timeout: float) -> None:
        self._series, self._policy, self._timeout = series, policy, timeout
        self._facts: dict[StepName, _Facts] = {}
        self._waiting: set[StepName] = set()
        """Unfinished saves that may not yet be cleared."""
        self._checked: dict[StepName, tuple[int, bool]] = {}
        """A hash of the listing, and whether it was whole with that listing."""
        self._warnings: list[str] = []

    def before_save(self, save: NextSave, is_resumed: bool) -> list[str]:
        """Make room by finishing what a killed job began. Returns warnings."""
        self._remove_drafts()
        keep_last = self._policy.keep_last
        with self._warning("could not clear what a killed job left"):
            places = self._remove_leftovers()
            # A job may have died between a commit and its prune. As we hold a checkpoint that loads,
            # we can delete what is surplus both now and after this save.
            if is_resumed and keep_last and (surplus := self._surplus(places, keep_last)):
                later = self._surplus(places, max(keep_last - 1, 1), within(save.abandoned, places))
                self._delete_each(
                    [each for each in surplus if each in later and each.name != save.base], places
                )
        return self._take_warnings()

    def after_save(self, saved: StepName) -> list[str]:
        """Returns warnings, as the save itself has succeeded."""
        reached(Stage.PRUNING)
        store = self._series.store.child(saved.name)
        with suppress(CheckpointError):
            store.note_commit()
        self._remove_drafts()
        with self._warning("could not prune old checkpoints"):
            self._forget(saved)
            places = self._remove_leftovers()
            if self._policy.keep_last:
                self._checked[saved] = _signature(store.files()), True
                self._delete_each(self._surplus(places, self._policy.keep_last), places)
        reached(Stage.PRUNED)
        return self._take_warnings()

    def _remove_drafts(self) -> None:
        """One folder is for one job, so no other host has a save under way here."""
        if isinstance(store := self._series.store, LocalStore):
            for draft in drafts_in(store.location):
                if StepName.parse(draft.destination) and draft.is_dead(quiet_seconds=0):
                    draft.remove()

    def _remove_leftovers(self) -> list[StepName]:
        """Returns the places that remain."""
        places = self._series.places()
        for gone in (self._facts.keys() | self._checked.keys()) - set(places):
            self._forget(gone)
        unseen = [place for place in places if place not in self._facts]
        # A killed save is among the newest, and a killed prune most likely among the oldest.
        doubtful = self._waiting.union(unseen[:_FIRST_LOOKS], unseen[-_FIRST_LOOKS:])
        removed = {place for place in doubtful if not self._look(place, places)}
        return [place for place in places if place not in removed]

    def _look(self, place: StepName, places: Sequence[StepName]) -> bool:
        """Learn its facts, or remove it if it is a leftover. Returns whether it is still there."""
        self._facts[place] = _Facts(False)
        self._waiting.add(place)  # so that a failure below is tried again
        with self._warning(f"could not clear or read {place.name}"):
            member = self._series.look(place.name)
            later = (each for each in places if each > place)
            has_later = not member.is_committed and any(self._series.committed(later))
            if is_leftover(member, has_later, self._timeout) and remove_leftover(member):
                log.info("removed what was left of %s", member.store.location)
                self._forget(place)
                return False
            if member.is_committed or (has_later and member.remains != Remains.UNFINISHED):
                self._facts[place] = _facts_of(member, self._policy.keep_best)
                self._waiting.discard(place)
        return True

    def _surplus(
        self, places: Sequence[StepName], keep_last: int, abandoned: Set[StepName] | None = None
    ) -> list[StepName]:
        """What to delete, in order."""
        _, keep_every, keep_best = self._policy
        candidates = [place for place in places if not keep_every or place.step % keep_every]
        if len(places) <= keep_last or not candidates:
            return []
        abandoned = self._series.abandoned(places) if abandoned is None else abandoned
        in_order = sorted(places, key=abandoned.__contains__)  # each part stays newest first
        whole, damaged = self._first_whole(self._ours(in_order, places), keep_last)
        kept = {*whole, *damaged[: keep_last - len(whole)]}
        surplus = list(self._ours((place for place in candidates if place not in kept), places))
        if keep_best and surplus:
            ours = self._ours(places, places)
            kept.update(self._best([place for place in ours if place not in abandoned], keep_best.number))
        if whole and self._policy.keep_last != 1 and any(self._facts[place].is_base for place in surplus):
            kept.update(self._spare_base(whole[0], places, abandoned))
        doomed = (place for place in surplus if place not in kept)
        return sorted(doomed, key=lambda place: (place not in abandoned and place not in damaged, place))

    def _ours(self, some: Iterable[StepName], places: Sequence[StepName]) -> Iterator[StepName]:
        """Those that a manager saved. Each is looked at only when its turn comes."""
        for place in some:
            if (place in self._facts or self._look(place, places)) and self._facts[place].is_ours:
                yield place

    def _best(self, rivals: Sequence[StepName], count: int) -> list[StepName]:
        scores = {place: self._facts[place].score for place in rivals}
        ranking = sorted((s, place) for place, s in scores.items() if s is not None and s < math.inf)
        return self._first_whole((place for _, place in ranking), count)[0]

    def _spare_base(
        self, newest: StepName, places: Sequence[StepName], abandoned: Set[StepName]
    ) -> list[StepName]:
        """The whole base before that of `newest`, so that one damaged file cannot take every checkpoint."""
        base = self._facts[newest].base or newest
        if base not in self._facts or not self._facts[base].is_base:
            return []
        earlier = self._ours((place for place in places if place < base and place not in abandoned), places)
        return self._first_whole((place for place in earlier if self._facts[place].is_base), 1)[0]

    def _first_whole(self, places: Iterator[StepName], count: int) -> tuple[list[StepName], list[StepName]]:
        """The first that are whole, and those that were passed over as damaged."""
        whole: list[StepName] = []
        damaged: list[StepName] = []
        fresh: set[StepName] = set()
        for index, place in enumerate(places):
            needed = list(filter(None, [self._facts[place].base, place]))
            for each in needed:
                if each not in fresh and (each not in self._checked or index < _RECHECKS):
                    self._check(each)
                    fresh.add(each)
            (whole if all(self._checked[each][1] for each in needed) else damaged).append(place)
            if len(whole) == count:
                break
        return whole, damaged

    def _check(self, place: StepName) -> None:
        """As `verify --quick`, unless the files are as they were at the last check."""
        store = self._series.store.child(place.name)
        signature = _signature(store.files())
        if place in self._checked and self._checked[place][0] == signature:
            return
        try:
            problems = verify_tree(Tree(store, explain=False), quick=True).problems
        except InvalidCheckpointError as error:
            problems = [error]
        if problems and not any(isinstance(problem, InvalidCheckpointError) for problem in problems):
            raise problems[0]  # it may be whole, and what to keep depends on that
        if problems:
            log.warning("%s is damaged, and does not count as kept: %s", store.location, problems[0])
        self._checked[place] = signature, not problems

    def _delete_each(self, doomed: Sequence[StepName], places: Sequence[StepName]) -> None:
        """A base goes last, and only if no delta that is still there needs it."""
        bases, gone = [place for place in doomed if self._facts[place].is_base], set()
        for place in [place for place in doomed if place not in bases]:
            with self._warning(f"could not delete {place.name}"):
                gone.update([place] if self._delete(place) else [])
        remaining = [place for place in places if place not in gone]
        for base in bases:
            with self._warning(f"could not delete {base.name}"):
                if not self._is_needed(base, remaining):
                    self._delete(base)

    def _is_needed(self, base: StepName, places: Sequence[StepName]) -> bool:
        if any(self._facts[each].base == base for each in places if each in self._facts):
            return True
        # A failure to read any of these raises, and so keeps the base. A user may have copied a delta too.
        unknown = [
            each.name for each in places if each > base and (each not in self._facts or each in self._waiting)
        ]
        others = other_names(self._series.store.children())
        names = unknown + [name for name in others if is_checkpoint(self._series.store.child(name))]
        return any(_facts_of(self._series.look(name), None).base == base for name in names)

    def _delete(self, place: StepName) -> bool:
        member = self._series.look(place.name)
        self._forget(place)
        if _is_our_wreck(member):
            member.store.delete(own_files(member.files))
        elif member.is_managed:
            try:
                paths = [path for path, _ in Tree(member.store, explain=False).files()]
            except InvalidCheckpointError as error:
                self._facts[place] = _Facts(False)
                log.warning("%s has a damaged manifest, so it is left: %s", member.store.location, error)
                return True  # it needs no base, as it will never load
            member.store.delete(paths)
        else:
            return False
        return True

    def _forget(self, place: StepName) -> None:
        self._facts.pop(place, None)
        self._waiting.discard(place)
        self._checked.pop(place, None)

    @contextmanager
    def _warning(self, text: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._warnings.append(f"{text}: {error}")

    def _take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return list(dict.fromkeys(warnings))


def _facts_of(member: Member, best: Best | None) -> _Facts:
    run = member.run
    if not run:
        return _Facts(_is_our_wreck(member))
    base = StepName.parse(run.base.sibling or "") if run.base and not member.is_link else None
    return _Facts(member.is_managed, best and best.score(run.metadata), base, bool(run.managed_base_as))


def _signature(files: Mapping[str, FileInfo]) -> int:
    return hash(frozenset(files.items()))


def _is_our_wreck(member: Member) -> bool:
    """It has a checkpoint's files but no root, and nothing says that it was not a manager's."""
    if member.remains not in (Remains.LOST_ROOT, Remains.CUT_SHORT) or member.is_link:
        return False
    if MANIFEST_NAME in member.files or not own_files(member.files):
        return False
    if (run := f"run/{MANIFEST_NAME}") not in member.files:
        return True
    with suppress(*READ_FAILURES), member.store.open(run) as file:
        manifest = parse_group(file.read_all(MAX_MANIFEST_BYTES), "run")
        return member.name in (manifest.get("managed_as"), manifest.get("managed_base_as"))
    return False
