"""One save of a manager's: its run names it and prunes after it, and it is a delta if that pays."""

from dataclasses import replace
from functools import partial

from torch import nn

from embzarr.errors import InvalidCheckpointError
from embzarr.format.entries import STATE
from embzarr.format.run import WrittenSinceBase
from embzarr.run.managed import NEW_BASE, ManagedRun, NextSave
from embzarr.run.retention import parts_of
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.saving.delta import Changes, find_changes, remember
from embzarr.torch.saving.writing import Committed, Destination, Snapshot, write_checkpoint


class ManagedSave:
    """A `Target`."""

    _model: nn.Module
    _whole: Snapshot
    _next: NextSave

    def __init__(self, run: ManagedRun, destination: Destination, step: int, is_urgent: bool) -> None:
        self._run, self._destination, self._step, self._is_urgent = run, destination, step, is_urgent
        self.location = run.folder.location
        self._committed: Committed | None = None
        self.warnings: list[str] = []
        """Those that are known when the call returns."""
        self._of_pruning: list[str] = []

    @property
    def is_committed(self) -> bool:
        return self._committed is not None

    def prepare(self, collective: Collective, model: nn.Module, snapshot: Snapshot) -> Snapshot:
        self._model, self._whole = model, snapshot
        self._name(collective)
        changes, spent = self._changes(collective), self._next.spent
        # Deltas only grow, so take a new base once one costs more than the average save since the last.
        if not (changes and spent and changes.deltas and changes.bytes * spent.saves < spent.bytes):
            return self._full()
        spent = WrittenSinceBase(spent.saves + 1, spent.bytes + changes.bytes)
        record = replace(self._next.recorded_in(snapshot.run), managed_as=self._next.place.name, spent=spent)
        return snapshot._replace(run=record).as_delta(changes)

    def _name(self, collective: Collective) -> None:
        run, descent, metadata = self._run, self._whole.descent, self._whole.run.metadata
        look = partial(run.next_save, descent, self._step, metadata, self._is_urgent)
        self._next = collective.on_rank_0(
            look, {"folder": run.folder.location, "incremental": run.incremental}
        )
        self._destination = self._destination._replace(store=run.folder.store.child(self._next.place.name))
        self.location = self._destination.store.location
        self.warnings = list(self._next.warnings)
        descent.settle_in(run.folder.location, self._next.run)

    def _changes(self, collective: Collective) -> Changes | None:
        if not self._next.base:
            return None
        base, entries = self._run.folder.store.child(self._next.base.name), self._whole.entries
        try:
            return find_changes(
                collective, self._model, entries, self._destination.store, base, is_manager=True
            )
        except InvalidCheckpointError as error:
            self._give_up_base(error)
            return None

    def _give_up_base(self, error: InvalidCheckpointError) -> None:
        self._whole.descent.note_damage(error)
        text = NEW_BASE.format(self._next.place.name)
        self._next = self._next._replace(
            damaged=self._run.with_damage(self._next.damaged, self._whole.descent)
        )
        self.warnings = [each for each in self.warnings if each != text] + [f"{text}: {error}"]

    def _full(self) -> Snapshot:
        record, name = self._next.recorded_in(self._whole.run), self._next.place.name
        record = (
            replace(record, managed_base_as=name)
            if self._run.incremental
            else replace(record, managed_as=name)
        )
        return self._whole._replace(run=record)

    def write(self, collective: Collective, snapshot: Snapshot, in_background: bool) -> None:
        if not collective.rank:
            self._of_pruning = self._run.before_write(self._next)
        try:
            self._committed = write_checkpoint(collective, self._destination, snapshot)
        except InvalidCheckpointError as error:  # the base failed its last check
            snapshot.descent.note_damage(error)
            if in_background or not snapshot.changes:
                raise
            self._name(collective)  # on a store, the first name is spent
            self._give_up_base(error)
            self._committed = write_checkpoint(collective, self._destination, self._full())
        keys = [entry.key for entry in self._committed.entries if entry.section != STATE]
        snapshot.descent.saved_in(self._run.folder.location, self._next.place, self._committed.save_id, keys)
        # So that the first delta need not read it. With a loan the entries are the model, which moves on.
        if in_background and snapshot.run.managed_base_as and not snapshot.loan:
            remember(self._model, self._committed.root, snapshot.entries)

    def finish(self, collective: Collective) -> list[str]:
        assert self._committed
        if collective.rank:
            return []
        parts = parts_of(self._committed.entries, self._whole.state.names)
        return self._of_pruning + self._run.after_commit(
            self._whole.descent, self._next, self._committed.record, parts
        )
