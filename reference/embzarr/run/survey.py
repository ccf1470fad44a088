"""What is known of a folder's checkpoints, remembered so that a save's cost does not grow with them."""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import verify_tree
from embzarr.errors import InvalidCheckpointError, StorageError, UnsupportedError
from embzarr.format.documents import MANIFEST_NAME, parse_group
from embzarr.format.rules import MAX_MANIFEST_BYTES
from embzarr.format.run import NAN, UNNAMED, DamagedFile, NotFinite, RunId
from embzarr.messages import log
from embzarr.run.folder import Folder, Member
from embzarr.run.names import StepName
from embzarr.run.retention import parts_of
from embzarr.storage.base import READ_FAILURES, Remains

_NEVER_LOADS = NotFinite({"": NAN}, {"": NAN})
"""So that a checkpoint with no root is never kept as the last finite one."""


class _Facts(NamedTuple):
    """What stays true of a name for as long as it is listed."""

    run: RunId | None = None
    """None unless a manager saved it under this name."""
    save_id: str | None = None
    is_base: bool = False
    base: StepName | None = None
    numbers: Mapping[Any, float] = {}
    not_finite: NotFinite | None = None

    @classmethod
    def of(cls, member: Member) -> "_Facts":
        if not (record := member.record):
            return cls(run_of_rootless(member), not_finite=_NEVER_LOADS)
        numbers = {name: value for name, value in record.metadata.items() if isinstance(value, int | float)}
        run = record.run if member.is_managed else None
        return cls(run, member.save_id, record.is_base, member.base, numbers, record.not_finite)


class Survey:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.run: RunId | None = None
        self.damaged: frozenset[DamagedFile] = frozenset()
        self.trusted: Set[StepName] = set()
        """Those that are not looked at again, once they have been found whole."""
        self.failures: dict[StepName, StorageError] = {}
        """Of this round."""
        self._checkpoints: dict[StepName, Surveyed] = {}

    def begin_round(
        self, places: Iterable[StepName], run: RunId | None, damaged: Iterable[DamagedFile]
    ) -> list["Surveyed"]:
        """Until the next round, each checkpoint is listed once at most."""
        self.run, self.damaged, self.trusted, self.failures = run, frozenset(damaged), set(), {}
        self._checkpoints = {place: self[place] for place in places}
        for each in self._checkpoints.values():
            each.begin_round()
        return list(self._checkpoints.values())

    def __getitem__(self, place: StepName) -> "Surveyed":
        if place not in self._checkpoints:
            self._checkpoints[place] = Surveyed(self, place)
        return self._checkpoints[place]

    def forget(self, place: StepName) -> None:
        self._checkpoints.pop(place, None)

    def suspects(self) -> set[tuple[str, str]]:
        """The damaged files, as a verification takes them."""
        return {(f"{self.folder.location}/{name}", file) for name, file in self.damaged}


class Surveyed:
    """One name in the folder, whose facts are read when they are first asked for."""

    def __init__(self, survey: Survey, place: StepName) -> None:
        self._survey, self.place = survey, place
        self.is_settled = False
        """It has been looked at, and is no save that may yet commit."""
        self._known: _Facts | None = None
        self._listing: int | None = None
        """A hash of the listing of this round."""
        self._is_whole: bool | None = None
        self._checked_as: object = None
        self._is_checked_this_round = False

    def begin_round(self) -> None:
        self._listing, self._is_checked_this_round = None, False
        if not self.is_settled:
            self._known = None

    def learn(self, member: Member, is_settled: bool = False) -> None:
        """A name that is not committed may yet be, unless the caller knows better."""
        self._known, self.is_settled = _Facts.of(member), is_settled or member.is_committed

    def disown(self) -> None:
        """It will never load and cannot be deleted, so it needs no base."""
        self._known, self.is_settled = _Facts(), True

    @property
    def _facts(self) -> _Facts:
        if not self._known:
            try:
                self.learn(self._survey.folder.look(self.place.name))
            except StorageError as error:
                self._known, self._survey.failures[self.place] = _Facts(), error
        assert self._known
        return self._known

    @property
    def is_own(self) -> bool:
        return bool(self._facts.run and self._survey.run and self._facts.run.matches(self._survey.run))

    @property
    def is_unreadable(self) -> bool:
        return not self._facts.run and self.place in self._survey.failures

    @property
    def save_id(self) -> str | None:
        return self._facts.save_id

    @property
    def is_base(self) -> bool:
        return self._facts.is_base

    @property
    def base(self) -> StepName | None:
        return self._facts.base

    @property
    def numbers(self) -> Mapping[Any, float]:
        return self._facts.numbers

    @property
    def not_finite(self) -> NotFinite | None:
        return self._facts.not_finite

    @cached_property
    def parts(self) -> frozenset[str]:
        try:
            tree = Tree(self._survey.folder.store.child(self.place.name).listed())
            entries = tree.entries(tree.listings(), tree.store.threads_for_small_io)
            return parts_of((each.own for each in entries), tree.state()[0].names)
        except InvalidCheckpointError:
            return frozenset()
        except UnsupportedError:
            return frozenset([f"what only a later release can read of {self.place.name}"])

    @property
    def is_whole(self) -> bool:
        """As `verify --quick` finds it, which also reads the files that are known to be damaged."""
        is_trusted = self._is_whole is not None and self.place in self._survey.trusted
        if not self._is_checked_this_round and not is_trusted:
            if (state := self._state()) != self._checked_as:
                self._is_whole, self._checked_as = self._verify(), state
            self._is_checked_this_round = True
        return bool(self._is_whole)

    def assume(self, is_whole: bool) -> None:
        """For this round."""
        self._is_whole, self._is_checked_this_round = is_whole, True

    def note_saved(self, parts: frozenset[str]) -> None:
        """It is whole until its files or its base's change."""
        self.assume(True)
        self.parts, self._checked_as = parts, self._state()

    def _state(self) -> object:
        needed = [self, self._survey[self.base]] if self.base else [self]
        names = {each.place.name for each in needed}
        damaged = {each for each in self._survey.damaged if each.checkpoint in names}
        return [each._listed() for each in needed], damaged

    def _listed(self) -> int:
        if self._listing is None:
            self._listing = hash(frozenset(self._survey.folder.store.child(self.place.name).files().items()))
        return self._listing

    def _verify(self) -> bool:
        store = self._survey.folder.store.child(self.place.name)
        try:
            tree = Tree(store.listed())
            problems = verify_tree(tree, quick=True, suspects=self._survey.suspects()).problems
        except InvalidCheckpointError as error:
            problems = [error]
        if problems and not any(isinstance(problem, InvalidCheckpointError) for problem in problems):
            raise problems[0]  # it may be whole, and what to keep depends on that
        if problems:
            log.warning("%s is damaged, and does not count as kept: %s", store.location, problems[0])
        return not problems


def run_of_rootless(member: Member) -> RunId | None:
    """The run of a checkpoint that has lost its root, if its record shows that a manager saved it."""
    if member.remains not in (Remains.LOST_ROOT, Remains.CUT_SHORT) or member.is_link:
        return None
    path = f"run/{MANIFEST_NAME}"
    if MANIFEST_NAME in member.files or path not in member.files:
        return None
    with suppress(*READ_FAILURES), member.store.open(path) as file:
        manifest = parse_group(file.read_all(MAX_MANIFEST_BYTES), "run")
        if member.name in (manifest.get("managed_as"), manifest.get("managed_base_as")):
            return RunId.from_json(manifest["run_id"]) if "run_id" in manifest else UNNAMED
    return None
