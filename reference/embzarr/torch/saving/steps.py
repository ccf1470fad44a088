"""A save, from top to bottom, with every round in which the ranks meet. Every rank runs all of it.

In a round each rank brings a value, rank 0 combines them, and all get the result or the first error.
"""

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from embzarr.checkpoint.bases import path_to
from embzarr.errors import CheckpointError, InvalidCheckpointError
from embzarr.format.root import RunRecord
from embzarr.messages import Event, Stopwatch, log, warn
from embzarr.storage.base import Store
from embzarr.torch import background
from embzarr.torch.adapters.discovery import discover
from embzarr.torch.background import PendingSave
from embzarr.torch.live.job import Job
from embzarr.torch.live.labels import LabelChoice
from embzarr.torch.live.replicas import ReplicaCapture, differing_replicas, number_replicas
from embzarr.torch.options import SaveOptions
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.saving.delta import Changes, Comparison, cut_down, open_base
from embzarr.torch.saving.plan import local_plan
from embzarr.torch.saving.snapshot import Snapshot, check_savable, snapshot_of
from embzarr.torch.saving.state import StateCapture, agree_on_state, record_offsets
from embzarr.torch.saving.targets import Committed, Target
from embzarr.torch.saving.writing import Leader, RankWriter


def save(
    collective: Collective, job: Job, target: Target, options: SaveOptions, step: Any, metadata: Any
) -> PendingSave | None:
    """For `save`, `async_save` and a manager alike."""
    outcome = _Outcome(collective, target, step)
    with outcome.logging_failure(logging.INFO), collective.sharing_errors():
        outcome.old_failure = collective.gather_broadcast(outcome.old_failure, _first)
        if outcome.old_failure:  # it is raised only once this save has committed
            options = replace(options, background=False)
        snapshot = capture(collective, job, RunRecord.checked(step, metadata))
        try:
            writer, committed = start(collective, snapshot, target, options)
        except InvalidCheckpointError as damage:
            target.give_up_base(damage)
            writer, committed = start(collective, snapshot, target, options)
    if committed:
        outcome.tell(target.finish(snapshot, committed))
        return None
    return background.start(collective, partial(_go_on, collective, writer, outcome), writer.live_reading)


def capture(collective: Collective, job: Job, record: RunRecord) -> Snapshot:
    watch = Stopwatch()
    job.wait_for_devices()
    live = discover(job, collective.size, loading=False)
    check_savable(job, live, is_rank_0=not collective.rank)
    state, labels = StateCapture(collective, job, live), LabelChoice(job, live, not collective.rank)
    sizes = state.settle(collective.gather_broadcast(state.offer(), agree_on_state))
    state.place_records(collective.gather_broadcast(sizes, record_offsets))
    labels.accept(collective.gather_broadcast(labels.offer(), labels.decide))
    snapshot = snapshot_of(job, live, record, state, labels, watch)
    replicas = ReplicaCapture(snapshot.entries)
    checksums = replicas.checksums(collective.gather_scatter(replicas.places, number_replicas))
    return snapshot.with_replicas(*replicas.keep(collective.gather_broadcast(checksums, differing_replicas)))


def start(
    collective: Collective, snapshot: Snapshot, target: Target, options: SaveOptions
) -> tuple[RankWriter, Committed | None]:
    """Do all that the caller waits for. A background save is then still to be written."""
    target.accept(collective.on_rank_0(partial(target.choose, snapshot), target.arguments), snapshot)
    changes = compare(collective, snapshot, target, target.base) if target.base else None
    snapshot = snapshot._replace(record=target.recorded_in(snapshot.record, changes))
    if changes:
        snapshot = cut_down(snapshot, changes)
    writer = RankWriter(collective, snapshot, changes, target, options)
    if not options.background:
        return writer, write(collective, writer)
    writer.copy_to_host()
    collective.barrier()
    snapshot.watch.lap("copy")
    return writer, None


def compare(collective: Collective, snapshot: Snapshot, target: Target, base: Store) -> Changes | None:
    """None if a full checkpoint is the better."""
    with snapshot.descent.noting_damage(), collective.sharing_errors():
        path = path_to(base, target.store)
        opened = collective.gather_broadcast(
            local_plan(snapshot.entries), partial(open_base, base, target.is_managed)
        )
        comparison = Comparison(collective, snapshot, opened)
        manifests = collective.gather_broadcast(pickle.dumps(comparison.share), list)
        decided = collective.gather_scatter(comparison.compare(manifests), comparison.decide)
    changes = comparison.changes(path, *decided)
    return changes if target.prefers_delta(changes) else None


def write(collective: Collective, writer: RankWriter) -> Committed:
    leader = Leader(writer.snapshot, writer.target, writer.options)
    with writer.snapshot.descent.noting_damage(), leader.aborting_on_failure(), collective.sharing_errors():
        agreed = collective.gather_broadcast(writer.propose(), leader.begin)
        collective.gather_broadcast(writer.plan(agreed, leader.draft), leader.compare_replicas)
        records = collective.gather_scatter(writer.write_files(), leader.share_out)
        root = collective.gather_broadcast(writer.write_manifests(records), leader.commit)
    return writer.conclude(root, leader)


def _go_on(collective: Collective, writer: RankWriter, outcome: "_Outcome") -> list[str]:
    """On the background thread. Returns warnings."""
    with outcome.logging_failure(logging.ERROR):
        committed = write(collective, writer)
    return writer.target.finish(writer.snapshot, committed)


def _first(failures: list[CheckpointError | None]) -> CheckpointError | None:
    """A rank has none if `result()` has raised it there already."""
    return next(filter(None, failures), None)


class _Outcome:
    """What the user hears of this save, and of the background save before it."""

    def __init__(self, collective: Collective, target: Target, step: Any) -> None:
        self._is_rank_0, self._target, self._step = not collective.rank, target, step
        self._watch = Stopwatch()
        self.old_failure = background.take_failure()

    @contextmanager
    def logging_failure(self, level: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            event = Event("failed", self._target.store.location, self._step, None, self._watch.seconds)
            if self._is_rank_0:
                event.log(f"failed to save {event.path}: {error}", level)
            elif level > logging.INFO:  # rank 0 may be dead
                log.log(level, "failed to save %s: %s", event.path, error)
            if self.old_failure:
                error.add_note(f"Before this, {self.old_failure}")
            raise

    def tell(self, warnings: list[str]) -> None:
        """After the commit."""
        try:
            for message in warnings:
                warn(message)
        finally:
            if self.old_failure:
                self.old_failure.message += f"; but {self._target.store.location} has now been saved"
                raise self.old_failure
