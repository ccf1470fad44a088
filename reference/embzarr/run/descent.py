"""What a live model has learnt from its loads and saves: its run, and where in that run it stands."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from embzarr.errors import InvalidCheckpointError
from embzarr.format.root import RunRecord
from embzarr.format.run import RunId
from embzarr.run.names import StepName


@dataclass(eq=False)
class Source:
    """The checkpoint that the model was loaded from."""

    location: str
    step: int | None
    created: datetime | None
    loaded_at: datetime
    is_restored: bool = False
    """A manager chose it."""


@dataclass(eq=False)
class Descent:
    run: RunId | None = None
    keys: frozenset[str] = frozenset()
    """Those of the model's entries that the run's checkpoints hold."""
    source: Source | None = None
    homes: set[str] = field(default_factory=set)
    """The folders that are known to be its run's."""
    continued_in: set[str] = field(default_factory=set)
    """The folders that have been saved to since the load, and so have recorded any rollback."""
    seen: dict[str, set[StepName]] = field(default_factory=dict)
    """By folder, the checkpoints that are no sign of another job."""
    save_ids: set[str] = field(default_factory=set)
    """Of its own saves that `seen` may lack."""
    damaged: set[tuple[str, str]] = field(default_factory=set)
    """The location of each checkpoint in which a read has met damage, and the file."""

    def is_of_run(self, record: RunRecord) -> bool:
        """Whether a checkpoint is of the model's run."""
        if record.origin and record.origin.save_id in self.save_ids:
            return True
        return bool(self.run and record.run and self.run.matches(record.run))

    def is_replaced_by(
        self, record: RunRecord, filled: Set[str], saved: Set[str], live: Set[str], is_whole: bool
    ) -> bool:
        """Whether a load fills so much that the model then descends from its checkpoint.

        The sets have the keys that the load fills, that the checkpoint has, and that the model has.
        `is_whole` says that no option chose some tables, or left the dense entries out.
        """
        if not (held := self.keys & live):
            return is_whole or filled >= live
        return bool(filled) and filled >= (held & saved if self.is_of_run(record) else held)

    def loaded(self, location: str, record: RunRecord, filled: Set[str], is_restored: bool) -> "Descent":
        """What it is once a load has replaced the model's values."""
        created = record.origin.created if record.origin else None
        source = Source(location, record.step, created, datetime.now(UTC), is_restored)
        # As in `manager.restore().step or load(path, model)`, where the run has saved only step 0.
        starts_run = not record.run and self.source and self.source.is_restored and not self.source.step
        if self.is_of_run(record) or (starts_run and not self.continued_in):
            run, homes = self.run, self.homes
            if record.run and not (run and run.id):
                run = record.run
        else:
            run, homes = record.run, set()
        return Descent(run, frozenset(filled), source, homes, set(), self.seen, self.save_ids, self.damaged)

    def overwritten(self) -> "Descent":
        """What it is during such a load, and after one that has failed."""
        return Descent(seen=self.seen, save_ids=self.save_ids, damaged=self.damaged)

    def restored(self, folder: str, seen: Iterable[StepName], step: int) -> None:
        assert self.source
        self.source.step, self.seen[folder] = step, set(seen)
        self.homes.add(folder)

    def settle_in(self, folder: str, run: RunId | None) -> None:
        self.run = run or self.run
        self.homes.add(folder)

    def saved_in(self, folder: str, place: StepName, save_id: str, keys: Iterable[str]) -> None:
        """Note a save that a manager has committed."""
        self.keys = frozenset(keys)
        self.continued_in.add(folder)
        self.save_ids.discard(save_id)
        if folder in self.seen:
            self.seen[folder].add(place)

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except InvalidCheckpointError as error:
            if error.checkpoint and error.file:
                self.damaged.add((error.checkpoint, error.file))
            raise
