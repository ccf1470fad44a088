"""A folder of checkpoints from one training job: their names, their order, and which one to restore."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from embzarr.checkpoint.tree import FOREIGN_INDEXES, Tree, as_foreign
from embzarr.errors import CheckpointError, StorageError
from embzarr.format.delta import Spent
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.root import Run
from embzarr.format.rules import Rule
from embzarr.messages import listed
from embzarr.storage import Location
from embzarr.storage.base import FileInfo, Remains, Store

_NAME = re.compile(r"step-(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?")
_FOREIGN_FILES = (".pt", ".pth", ".ckpt", ".distcp", ".safetensors")
_LOOKS = 5
CHANGED = "it changed while it was read, so another job may be saving there"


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


class Member(NamedTuple):
    """What one look finds under a name in the folder."""

    name: str
    store: Store
    is_link: bool
    run: Run | None = None
    """None if it cannot be read."""
    remains: Remains | None = None
    """None if there is a root."""
    files: Mapping[str, FileInfo] = {}
    """Listed only if there is no root."""

    @property
    def is_committed(self) -> bool:
        """It may be damaged."""
        return self.remains in (None, Remains.LOST_ROOT)

    @property
    def is_managed(self) -> bool:
        return not self.is_link and self.run is not None and self.run.managed_name == self.name

    @property
    def fault(self) -> str | None:
        """Why it is not a checkpoint, unless it is just what a kill leaves of a save or a prune."""
        if self.remains != Remains.CUT_SHORT:
            return None
        if self.is_link and not os.path.exists(self.store.location):
            return f"is a link to {self.store.location}, which does not exist"
        return (
            as_foreign(self.store) or f"is cut short, or is not a checkpoint: it has no root {MANIFEST_NAME}"
        )


class Choice(NamedTuple):
    place: StepName | None
    newest: StepName | None
    """Of all that are committed."""
    doubts: list[str]
    """Signs that the job has got further than `place`."""


class NextSave(NamedTuple):
    place: StepName
    abandoned: tuple[tuple[str, str], ...]
    latest: StepName | None
    """The latest so far, if the save may not simply follow it."""
    base: str | None
    """That of the checkpoint that the save descends from, if that is a base or a delta of ours."""
    spent: Spent | None


class Series:
    def __init__(self, store: Store, given: Location = "") -> None:
        """`given` is the path before its links were followed."""
        self.store = store
        path = Path(os.path.expanduser(os.fsdecode(given))).absolute()
        self._links = [each for each in (path, *path.parents) if given and os.path.islink(each)]

    def places(self) -> list[StepName]:
        """Newest first, whatever each holds."""
        return _places(self.store.children())

    def look(self, name: str) -> Member:
        store = self.store.child(name)
        is_link = "://" not in store.location and os.path.islink(os.path.join(self.store.location, name))
        try:
            return Member(name, store, is_link, Tree(store, explain=False).run())
        except StorageError:
            raise
        except CheckpointError as error:
            if error.rule != Rule.ROOT_COMMITTED:
                return Member(name, store, is_link)
        files = store.files()
        return Member(name, store, is_link, None, store.remains(files), files)

    def committed(self, places: Iterable[StepName]) -> Iterator[StepName]:
        return (place for place in places if self.look(place.name).is_committed)

    def abandoned(self, places: Sequence[StepName]) -> set[StepName]:
        """Those of `places`, newest first, that the first of them does not descend from."""
        found: set[StepName] = set()
        for index, place in enumerate(places):
            member = self.look(place.name) if place not in found else None
            if member and member.run and member.is_managed:
                return found | within(member.run.abandoned, places)
            if member and member.is_committed and not member.run:
                # Its record is lost, but its name shows that it was saved after going back on these.
                found.update(each for each in places[index + 1 :] if each.step >= place.step)
        return found

    def next_save(self, step: int, resumed_from: StepName | None, incremental: bool) -> NextSave:
        places = self.places()
        last = places[0] if places else None
        place = StepName(last.attempt + (step <= last.step) if last else 0, step)
        later = [each for each in places if resumed_from and each > resumed_from]
        abandoned = self.abandoned(places[len(later) :]).union(later)
        groups = itertools.groupby(reversed(places), abandoned.__contains__)
        ranges = [list(group) for is_abandoned, group in groups if is_abandoned]
        names = tuple((each[0].name, each[-1].name) for each in ranges)
        latest = next(self.committed(places), None) if last and (last.step > step or later) else None
        parent = next(self.committed(places[len(later) :]), None) if incremental else None
        return NextSave(
            place, names, latest, *(self._base_of(self.look(parent.name)) if parent else (None, None))
        )

    def _base_of(self, member: Member) -> tuple[str | None, Spent | None]:
        run = member.run if member.is_managed else None
        name = run and (run.managed_base_as or (run.base and run.base.sibling))
        return (name, run.spent) if run and name and run.spent else (None, None)

    def choose(self, step: int | None = None) -> Choice:
        """The latest checkpoint, or the latest of a step."""
        doubts: list[str] = []
        for _ in range(_LOOKS):
            names = self.store.children()
            choice = self._choose(names, step)
            if _places(names) == self.places():
                return choice._replace(doubts=doubts + choice.doubts)
            doubts = [CHANGED]
        raise StorageError(f"{self.store.location} keeps changing while it is read")

    def _choose(self, names: list[str], step: int | None) -> Choice:
        places, chosen, doubts = _places(names), None, []
        for place in (place for place in places if step in (None, place.step)):
            member = self.look(place.name)
            if member.is_committed:
                chosen = place
                break
            if member.fault:
                doubts.append(f"{place.name} {member.fault}")
        if step is not None:
            return Choice(chosen, next(self.committed(places), None), doubts)
        if own := self._own_fault(names):
            return Choice(chosen, chosen, [own, *doubts])
        return Choice(chosen, chosen, doubts + self._others_ahead(names, chosen))

    def before(self, damaged: Sequence[StepName]) -> StepName | None:
        """Where to fall back to. `damaged` are those that were tried, in order."""
        places = [place for place in self.places() if place <= damaged[0]]
        abandoned = self.abandoned(places)
        older = [place for place in places if place < damaged[-1] and place not in abandoned]
        return next(self.committed(older), None)

    def has_moved_on(self, choice: Choice, place: StepName) -> bool:
        """Whether a save has committed since the choice, or `place` has been pruned."""
        return next(self.committed(self.places()), None) != choice.newest or not any(self.committed([place]))

    def _own_fault(self, names: Collection[str]) -> str | None:
        if dangling := [link for link in self._links if not os.path.exists(link)]:
            return f"{dangling[0]} is a link to a folder that does not exist"
        if MANIFEST_NAME in names and is_checkpoint(self.store):
            return "it is itself a checkpoint; give the manager the folder above it, or use load()"
        if foreign := FOREIGN_INDEXES.keys() & names and as_foreign(self.store):
            return f"it {foreign}"
        return None

    def _others_ahead(self, names: Collection[str], chosen: StepName | None) -> list[str]:
        """Checkpoints that are not named as ours are. Copies of earlier steps, such as `best`, are fine."""
        saved_at = self.saved_at(chosen.name) if chosen else 0.0
        found: dict[str, list[str]] = {}
        for name in other_names(names):
            with suppress(CheckpointError):  # a folder of the user's that we may not read
                kind, step = self._other(name, look_inside=not chosen)
                if kind and (
                    not chosen or (self.saved_at(name) > saved_at if step is None else step > chosen.step)
                ):
                    found.setdefault(kind, []).append(name)
        return [f"{listed(names, 4)} {kind}" for kind, names in found.items()]

    def _other(self, name: str, look_inside: bool) -> tuple[str | None, int | None]:
        """What a name holds, if that is any kind of checkpoint, and its step."""
        store, numbers = self.store.child(name), re.findall("[0-9]+", name)
        step = int(numbers[-1]) if numbers else None
        if is_checkpoint(store):
            run = self.look(name).run
            step = run.step if run and run.step is not None else step
            return "is a checkpoint, but the manager takes only names such as step-100; rename it", step
        if foreign := as_foreign(store):
            return foreign, step
        if look_inside and name.endswith(_FOREIGN_FILES):
            return "may be a checkpoint, which `embzarr import` converts", step
        for inner in sorted(store.children(), reverse=True)[:20] if look_inside else ():
            if is_checkpoint(store.child(inner)) or as_foreign(store.child(inner)):
                return "is a folder that holds checkpoints", None
        return None, None

    def saved_at(self, name: str) -> float:
        return max((file.modified for file in self.store.child(name).files().values()), default=0.0)


def within(ranges: Sequence[tuple[str, str]], places: Sequence[StepName]) -> set[StepName]:
    bounds = [(StepName.parse(first), StepName.parse(last)) for first, last in ranges]
    return {place for first, last in bounds if first and last for place in places if first <= place <= last}


def _places(names: Collection[str]) -> list[StepName]:
    return sorted(filter(None, map(StepName.parse, names)), reverse=True)


def other_names(names: Iterable[str]) -> list[str]:
    """Those that are neither a step's nor hidden, in order."""
    return sorted(name for name in names if not StepName.parse(name) and not name.startswith("."))


def is_checkpoint(store: Store) -> bool:
    """Whether it has a root, whole or not."""
    try:
        Tree(store, explain=False)
    except StorageError:
        raise
    except CheckpointError as error:
        return error.rule != Rule.ROOT_COMMITTED
    return True
