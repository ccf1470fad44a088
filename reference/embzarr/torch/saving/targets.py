"""Where a save goes: to a path, or to the next name of a manager's run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embzarr.errors import InvalidCheckpointError
from embzarr.format.entries import STATE, Entry
from embzarr.format.root import RunRecord
from embzarr.format.run import WrittenSinceBase
from embzarr.run.managed import NEW_BASE, ManagedRun, NextSave
from embzarr.run.retention import parts_of
from embzarr.storage.base import Draft, Store
from embzarr.torch.saving.delta import Changes
from embzarr.torch.saving.snapshot import Snapshot


class Committed(NamedTuple):
    save_id: str
    entries: Sequence[Entry]
    record: RunRecord | None
    """As it was written. Only rank 0 has it."""


class Target:
    """A path, and perhaps a base. The steps of a save call these methods in this order."""

    is_managed = False

    def __init__(self, store: Store, base: Store | None) -> None:
        self.store, self.base = store, base
        self.arguments: dict[str, Any] = {"path": store.location, "base": base.location if base else None}
        """What every rank must agree on."""

    def choose(self, snapshot: Snapshot) -> NextSave | None:
        """On rank 0."""
        return None

    def accept(self, choice: NextSave | None, snapshot: Snapshot) -> None:
        """After this, `store` and `base` are final."""

    def prefers_delta(self, changes: Changes) -> bool:
        return bool(changes.deltas)

    def recorded_in(self, record: RunRecord, changes: Changes | None) -> RunRecord:
        return record

    def make_room(self) -> None:
        """On rank 0, before anything is written."""

    def draft(self, save_id: str, discard_incomplete: bool = False) -> Draft:
        return self.store.draft(save_id, discard_incomplete)

    def give_up_base(self, damage: InvalidCheckpointError) -> None:
        """Unless it raises, the steps begin again with `choose`."""
        raise damage

    def finish(self, snapshot: Snapshot, committed: Committed) -> list[str]:
        """After the last round. Returns warnings."""
        return []


class ManagedTarget(Target):
    """Its run names it and prunes after it, and it is a delta if that pays."""

    is_managed = True
    _next: NextSave

    def __init__(self, run: ManagedRun, step: int, is_urgent: bool) -> None:
        super().__init__(run.folder.store, None)
        self._run, self._step, self._is_urgent = run, step, is_urgent
        self.arguments = {"folder": run.folder.location, "incremental": run.incremental}
        self.is_committed = False
        self.warnings: list[str] = []
        """Those that are known when the call returns."""
        self._pruning_warnings: list[str] = []
        self._damage: InvalidCheckpointError | None = None

    def choose(self, snapshot: Snapshot) -> NextSave:
        return self._run.next_save(snapshot.descent, self._step, snapshot.record.metadata, self._is_urgent)

    def accept(self, choice: NextSave | None, snapshot: Snapshot) -> None:
        assert choice
        folder = self._run.folder
        self._next, self.warnings = choice, list(choice.warnings)
        self.store = folder.store.child(choice.place.name)
        self.base = folder.store.child(choice.base.name) if choice.base and not self._damage else None
        if self._damage:
            text = NEW_BASE.format(choice.place.name)
            self.warnings = [each for each in self.warnings if each != text] + [f"{text}: {self._damage}"]
        snapshot.descent.settle_in(folder.location, choice.run)

    def prefers_delta(self, changes: Changes) -> bool:
        """Deltas only grow, so take a new base once one costs more than the average save since the last."""
        spent = self._next.spent
        return bool(changes.deltas and spent and changes.bytes * spent.saves < spent.bytes)

    def recorded_in(self, record: RunRecord, changes: Changes | None) -> RunRecord:
        record = self._next.recorded_in(record)
        if changes and (spent := self._next.spent):
            return replace(record, spent=WrittenSinceBase(spent.saves + 1, spent.bytes + changes.bytes))
        return replace(record, is_base=self._run.incremental)

    def make_room(self) -> None:
        self._pruning_warnings += self._run.before_write(self._next)

    def give_up_base(self, damage: InvalidCheckpointError) -> None:
        if not self.base:
            raise damage
        self._damage = damage

    def finish(self, snapshot: Snapshot, committed: Committed) -> list[str]:
        self.is_committed = True
        descent = snapshot.descent
        keys = [entry.key for entry in committed.entries if entry.section != STATE]
        descent.saved_in(self._run.folder.location, self._next.place, committed.save_id, keys)
        if not committed.record:
            return []
        parts = parts_of(committed.entries, snapshot.state.names)
        return self._pruning_warnings + self._run.after_commit(descent, self._next, committed.record, parts)
