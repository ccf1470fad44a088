"""`Run`, the public view of a run's folder, which needs no torch."""

import operator
from collections.abc import Iterator

from embzarr.checkpoint.reader import Checkpoint
from embzarr.checkpoint.tree import open_with_hints
from embzarr.errors import UnknownNameError, UsageError
from embzarr.run import recovery
from embzarr.run.folder import Folder
from embzarr.run.listing import RunCheckpoint, contents_of_run, decision_for, list_run
from embzarr.run.names import PINNED, UNPINNED, StepName
from embzarr.run.survey import Survey
from embzarr.storage import Location
from embzarr.storage.base import DELETING


class Run:
    """The checkpoints that a `CheckpointManager` keeps in a folder or at a URL. Each use looks afresh.

    `run[200]` opens the latest save of step 200, and `run["step-200.1"]` the checkpoint of that name.
    Iterating gives the steps.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = Folder(folder)
        self.path = self._folder.location
        """Its location, with any links followed."""

    @property
    def checkpoints(self) -> list[RunCheckpoint]:
        """What `embzarr ls` shows, in the order of saving.

        Each has a `name`, `step`, `time`, `bytes`, `base`, `state`, `problem`, `pinned` and `pin_reason`.
        """
        return list_run(self._folder, quick=True).checkpoints

    def latest(self) -> Checkpoint | None:
        """The checkpoint that `restore()` would take, or None if it would start afresh."""
        choice = recovery.choose(self._folder)
        if refusal := choice.refusal(self._folder):
            raise refusal
        return self._open(choice.place) if choice.place else None

    def __getitem__(self, step: int | str) -> Checkpoint:
        return self._open(self._find(step))

    def __iter__(self) -> Iterator[int]:
        places = self._folder.committed(contents_of_run(self._folder).places)
        return iter(sorted({place.step for place in places}))

    def pin(self, step: int | str) -> str:
        """Keep every manager, running or not, from deleting a checkpoint or its base. Returns its name."""
        place, store = self._find(step), self._folder.store
        self._folder.pin(place, "a user pinned it")
        # A prune shows that it has begun, and only then looks for a pin. So one of us sees the other.
        if store.child(place.name).has(DELETING) or not self._folder.look(place.name).is_committed:
            store.remove(PINNED + place.name)
            raise UnknownNameError(f"{place.name} in {self.path} is being deleted")
        store.remove(UNPINNED + place.name)
        return place.name

    def unpin(self, step: int | str) -> list[str]:
        """Remove the pins of a step, automatic ones too, so that the next save may prune it.

        Returns the names of the checkpoints that were pinned.
        """
        contents = contents_of_run(self._folder)
        pinned = {place for place in contents.pinned if _is_named(place, step)}
        if not pinned:
            self._find(step)
        contents = contents._replace(pinned=contents.pinned - pinned)
        decision = decision_for(Survey(self._folder), contents)
        automatic = {place for place in decision.pins if _is_named(place, step)}
        for place in automatic:
            self._folder.lift_automatic_pin(place)
        for place in pinned:
            self._folder.store.remove(PINNED + place.name)
        return [place.name for place in sorted(pinned | automatic)]

    def __repr__(self) -> str:
        return f"embzarr.Run({self.path!r})"

    def _find(self, step: int | str) -> StepName:
        places = contents_of_run(self._folder).places
        if found := next(self._folder.committed(place for place in places if _is_named(place, step)), None):
            return found
        latest = next(self._folder.committed(places), None)
        hint = f"the latest is {latest.name}, and `embzarr ls` shows all" if latest else "it has none at all"
        what = f"named {step!r:.80}" if isinstance(step, str) else f"of step {step}"
        raise UnknownNameError(f"{self.path} has no checkpoint {what}; {hint}")

    def _open(self, place: StepName) -> Checkpoint:
        return Checkpoint(open_with_hints(self._folder.store.child(place.name)))


def _is_named(place: StepName, step: int | str) -> bool:
    if isinstance(step, str):
        return step == place.name
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise UsageError(f'a step must be an integer, or a name such as "step-200", not {step!r:.80}')
    return operator.index(step) == place.step
