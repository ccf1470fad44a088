"""Which checkpoint a job resumes from, and the signs that the job has got further than that one."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from embzarr.checkpoint.tree import FOREIGN_INDEXES, Tree, as_foreign
from embzarr.errors import CheckpointError, InvalidCheckpointError, StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.rules import Rule
from embzarr.messages import OVERWRITTEN, listed, log, warn
from embzarr.run.folder import Folder, is_checkpoint
from embzarr.run.names import Contents, StepName
from embzarr.storage.base import WORK

T = TypeVar("T")
R = TypeVar("R")

_FOREIGN_FILES = (".pt", ".pth", ".ckpt", ".distcp", ".safetensors")
_NAMES_A_STEP = re.compile(
    r"(step|ckpt|checkpoint|epoch|iter|iteration|^)[-_=.]?0*[1-9][0-9]*$", re.IGNORECASE
)
_CHANGED = "it changed while it was read, so another job may be saving there"
_NONE_OLDER = "none is older, unless `embzarr ls` shows an abandoned one, which restore(step=) can take"
UNFINISHED_COPY = "it is a copy of a run that has not finished, and may lack later checkpoints"
_PROBED_ROWS = 2**10
_LOOKS, _TRIES = 5, 3
"""At a folder that keeps changing: to list it, and to load from it."""


class Sign(NamedTuple):
    """That the job has got further than the checkpoint that is chosen."""

    text: str
    is_plain: bool = False
    """It is reason enough not to start at step 0."""


class Choice(NamedTuple):
    place: StepName | None
    seen: list[StepName]
    """The newest that is committed, and all before it."""
    signs: list[Sign]

    @property
    def newest(self) -> StepName | None:
        return self.seen[0] if self.seen else None

    def refusal(self, folder: Folder) -> InvalidCheckpointError | None:
        if self.place or not (plain := [sign.text for sign in self.signs if sign.is_plain]):
            return None
        remedy = "To start at step 0 all the same, call manager.take_over() first"
        return InvalidCheckpointError(f"in {folder.location}: {plain[0]}. {remedy}", rule=Rule.ROOT_COMMITTED)


def choose(folder: Folder, step: int | None = None) -> Choice:
    """The latest checkpoint, or the latest of a step."""
    signs: list[Sign] = []
    for _ in range(_LOOKS):
        contents = folder.contents()
        choice = _choose(folder, contents, step)
        if contents.places == folder.contents().places:
            return choice._replace(signs=signs + choice.signs)
        signs = [Sign(_CHANGED)]
    raise StorageError(f"{folder.location} keeps changing while it is read")


def _choose(folder: Folder, contents: Contents, step: int | None) -> Choice:
    chosen, signs = None, []
    for place in (place for place in contents.places if step in (None, place.step)):
        member = folder.look(place.name)
        if member.is_committed:
            chosen = place
            break
        if member.fault:
            signs.append(Sign(f"{place.name} {member.fault}", is_plain=True))
    newest = chosen if step is None else next(folder.committed(contents.places), None)
    seen = [place for place in contents.places if newest and place <= newest]
    if step is not None:
        return Choice(chosen, seen, signs)
    if fault := _fault_of(folder, contents):
        return Choice(chosen, seen, [Sign(fault, is_plain=True), *signs])
    return Choice(chosen, seen, signs + _others_ahead(folder, contents, chosen))


def before(folder: Folder, damaged: Sequence[StepName]) -> StepName | None:
    """Where to fall back to. `damaged` are those that were tried, in order."""
    places = [place for place in folder.contents().places if place <= damaged[0]]
    abandoned = folder.abandoned(places)
    older = [place for place in places if place < damaged[-1] and place not in abandoned]
    return next(folder.committed(older), None)


def _needs_the_same(folder: Folder, place: StepName, damage: CheckpointError) -> bool:
    """Whether a checkpoint reads the rows of a base that another could not. Only those are read to tell."""
    if not damage.rows or not damage.table:
        return False
    start, stop = damage.rows
    damaged_file = f"{damage.checkpoint}/{damage.file}"
    try:
        tree = Tree(folder.store.child(place.name))
        listing = next((each for each in tree.listings() if each.key == damage.table), None)
        if not listing:
            return False
        stored = tree.entry(listing)
        for path in stored.entry.row_arrays:
            if any(f"{each.store.location}/{each.path}/" in damaged_file for each in stored.readers_of(path)):
                source = stored.array(path)
                source.take(np.arange(start, min(source.shape[0], stop, start + _PROBED_ROWS)))
    except InvalidCheckpointError as error:
        return (error.checkpoint, error.file) == (damage.checkpoint, damage.file)
    return False


def _fault_of(folder: Folder, contents: Contents) -> str | None:
    if dangling := [link for link in folder.links if not os.path.exists(link)]:
        return f"{dangling[0]} is a link to a folder that does not exist"
    if WORK in contents.names:
        return UNFINISHED_COPY
    if MANIFEST_NAME in contents.names and is_checkpoint(folder.store):
        return "it is itself a checkpoint; give the manager the folder above it, or use load()"
    if FOREIGN_INDEXES.keys() & contents.names and (foreign := as_foreign(folder.store)):
        return f"it {foreign}"
    return None


class _Other(NamedTuple):
    """A checkpoint that is not named as ours are."""

    sign: Sign
    step: int | None


def _others_ahead(folder: Folder, contents: Contents, chosen: StepName | None) -> list[Sign]:
    """Copies of earlier steps, such as `best`, are fine."""

    def is_ahead(name: str, step: int | None) -> bool:
        if not chosen:
            return True
        if step is None:
            return _saved_at(folder, name) > _saved_at(folder, chosen.name)
        return step > chosen.step

    found: dict[Sign, list[str]] = {}
    for name in contents.others:
        with suppress(CheckpointError):  # a folder of the user's that we may not read
            if (other := _other(folder, name, look_inside=not chosen)) and is_ahead(name, other.step):
                found.setdefault(other.sign, []).append(name)
    return [sign._replace(text=f"{listed(names, 4)} {sign.text}") for sign, names in found.items()]


def _other(folder: Folder, name: str, look_inside: bool) -> _Other | None:
    store, numbers = folder.store.child(name), re.findall("[0-9]+", name)
    step, has_step = int(numbers[-1]) if numbers else None, bool(_NAMES_A_STEP.search(name))
    if is_checkpoint(store):
        record = folder.look(name).record
        if record and record.step is not None:
            step, has_step = record.step, record.step > 0
        text = "is a checkpoint, but the manager takes only names such as step-100; rename it"
        return _Other(Sign(text, has_step), step)
    if foreign := as_foreign(store):
        return _Other(Sign(foreign, has_step), step)
    if not look_inside:
        return None
    if name.endswith(_FOREIGN_FILES):
        return _Other(Sign("may be a checkpoint, which `embzarr import` converts"), step)
    for inner in sorted(store.children(), reverse=True)[:20]:
        if is_checkpoint(store.child(inner)) or as_foreign(store.child(inner)):
            return _Other(Sign("is a folder that holds checkpoints"), None)
    return None


def _saved_at(folder: Folder, name: str) -> float:
    return max((file.modified for file in folder.store.child(name).files().values()), default=0.0)


class Ask(Protocol):
    """Has one process look at the folder, and tells all."""

    def __call__(self, look: Callable[[], T]) -> T: ...


@dataclass
class Recovery(Generic[R]):
    """One call of `restore`."""

    folder: Folder
    ask: Ask
    load: Callable[[StepName, Choice], R]
    step: int | None
    required: bool
    fallback: bool
    is_taken_over: bool

    def run(self) -> R | None:
        """None if the job starts afresh."""
        failure: InvalidCheckpointError | None = None
        for _ in range(_TRIES):
            choice = self.ask(partial(choose, self.folder, self.step))
            self._heed(choice)
            if not choice.place and failure:
                break
            if not choice.place:
                self._start_afresh(choice)
                return None
            outcome = self._load_or_fall_back(choice, choice.place)
            if not isinstance(outcome, InvalidCheckpointError):
                return outcome
            failure = outcome
        assert failure
        raise failure

    def _load_or_fall_back(self, choice: Choice, place: StepName) -> R | InvalidCheckpointError:
        """Returns the error if the folder has changed meanwhile, as then nothing need be damaged."""
        damaged: list[StepName] = []
        while True:
            has_moved_on = partial(self._has_moved_on, choice, place)
            try:
                loaded = self.load(place, choice)
            except InvalidCheckpointError as error:
                if self.ask(has_moved_on):
                    self._doubt(_CHANGED, None)
                    return error
                damaged.append(place)
                place = self._fall_back(damaged, error)
                continue
            if place == choice.newest and self.ask(has_moved_on):
                self._doubt(_CHANGED, place)
            return loaded

    def _fall_back(self, damaged: list[StepName], error: InvalidCheckpointError) -> StepName:
        name, older = damaged[-1].name, self.ask(partial(before, self.folder, damaged))
        while older and self.fallback and self.ask(partial(_needs_the_same, self.folder, older, error)):
            if not (earlier := self.ask(partial(before, self.folder, [*damaged, older]))):
                break
            warn(f"{older.name} needs the same damaged rows as {name}, so it is passed over")
            damaged.append(older)
            older = earlier
        # An older checkpoint need not fill all that a failed load has written.
        if older and self.fallback and OVERWRITTEN not in error.message:
            warn(f"{name} is damaged, so the one before it, {older.name}, is tried: {error}")
            return older
        remedy = "fallback=True would try the one before it, at the next start" if older else _NONE_OLDER
        error.message += f"; so {name} is damaged, and {remedy}"
        raise error

    def _has_moved_on(self, choice: Choice, place: StepName) -> bool:
        """Whether a save has committed since the choice, or `place` has been pruned."""
        newest = next(self.folder.committed(self.folder.contents().places), None)
        return newest != choice.newest or not self.folder.look(place.name).is_committed

    def _heed(self, choice: Choice) -> None:
        if self.is_taken_over:
            return
        if self.step is None and (refusal := choice.refusal(self.folder)):
            raise refusal
        for sign in choice.signs:
            self._doubt(sign.text, choice.place)

    def _doubt(self, text: str, place: StepName | None) -> None:
        message = f"in {self.folder.location}: {text}"
        if self.required:
            raise InvalidCheckpointError(f"{message}; and required=True", rule=Rule.ROOT_COMMITTED)
        warn(message + (f"; restore() takes {place.name}" if place else ""))

    def _start_afresh(self, choice: Choice) -> None:
        location = self.folder.location
        if self.step is None and not self.required:
            self.ask(lambda: log.info("no checkpoint in %s, so the job starts afresh at step 0", location))
            return
        what = (
            "no checkpoint, and required=True" if self.step is None else f"no checkpoint of step {self.step}"
        )
        latest = f"; the latest is {choice.newest.name}, and `embzarr ls` shows all" if choice.newest else ""
        raise InvalidCheckpointError(f"{location} has {what}{latest}", rule=Rule.ROOT_COMMITTED)
