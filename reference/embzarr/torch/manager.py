"""`CheckpointManager`."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from torch import nn

from embzarr.array.codecs import check_compression
from embzarr.checkpoint.retention import Policy, Pruner, at_least_1
from embzarr.checkpoint.series import CHANGED, Choice, NextSave, Series, StepName
from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.format.delta import Spent
from embzarr.format.root import check_step
from embzarr.format.rules import Rule
from embzarr.messages import listed, log, warn
from embzarr.storage import Location, open_store
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.torch import background, labels
from embzarr.torch.background import PendingSave
from embzarr.torch.call import collective_call, exclusive
from embzarr.torch.collective import Collective, check_same_arguments
from embzarr.torch.delta import find_changes, remember
from embzarr.torch.history import LastLoad, last_loads
from embzarr.torch.ids import indexed
from embzarr.torch.job import TrainingJob
from embzarr.torch.load_rounds import load_checkpoint
from embzarr.torch.matching import LoadOptions
from embzarr.torch.model import discover, unwrapped
from embzarr.torch.preemption import Preemption, checked_signals
from embzarr.torch.report import LoadReport, emit_warnings
from embzarr.torch.save_rounds import Destination, Snapshot, write_checkpoint
from embzarr.torch.saver import Saver, checked_file_bytes, checked_memory, copy_to_host

T = TypeVar("T")

_NEW_BASE = "the base is damaged, so {} is a new one: {}"
_NONE_OLDER = "none is older, unless `embzarr ls` shows an abandoned one, which restore(step=) can take"
_RESTORE_TRIES = 3
"""In a folder that keeps changing."""


class _Restored(NamedTuple):
    place: StepName
    step: int
    load: LastLoad


class _Save(NamedTuple):
    plan: NextSave
    destination: Destination
    snapshot: Snapshot
    last_load: LastLoad | None
    """The load that it is the first save after."""
    warnings: list[str]


class CheckpointManager:
    """Keeps one job's checkpoints in a folder, as `step-100`, `step-200` and so on. Every call is collective.

    Args:
        scheduler, state, rank_state, rng, skip, compression, min_file_bytes, process_group, timeout:
            As for `save`.
        ids: The vocabulary that the job starts with. `restore` moves the saved rows to it. Without it the
            manager takes the saved ids, and carries them on.
        every: `save` acts at the multiples of this step.
        keep_last: How many whole checkpoints to keep, of the most recently saved; None keeps all.
        keep_every: Also keep those whose step is a multiple of this.
        keep_best: Also keep the best by a number in their metadata, as in `("loss", "min", 2)`.
        background: Save as `async_save` does.
        max_memory: As for `async_save`.
        incremental: Save deltas, and a new base whenever that is cheaper.
        signals: When any rank gets one of these, all save at one step soon after, and set `preempted`.
    """

    _embeddings_are_tables = True

    def __init__(
        self,
        folder: Location,
        model: nn.Module,
        optimizer: Any = None,
        *,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
        rank_state: Mapping[str, Any] | None = None,
        rng: bool = False,
        skip: Iterable[str] = (),
        ids: Mapping[str, Any] | None = None,
        every: int = 1,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        background: bool = True,
        incremental: bool = False,
        signals: Iterable[int] = (),
        compression: str | None = None,
        max_memory: int | None = None,
        min_file_bytes: int = 0,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._every, policy = at_least_1(every, "every"), Policy.checked(keep_last, keep_every, keep_best)
        check_compression(compression)
        self._min_file_bytes = checked_file_bytes(min_file_bytes)
        self._max_memory = checked_memory(max_memory)
        self._series = Series(open_store(folder), given=folder)
        self._pruner, self._unscored = Pruner(self._series, policy, timeout), policy.keep_best
        job = TrainingJob.checked(model, optimizer, scheduler, state, rank_state, rng, skip, None)
        self._job = replace(job, manager_ids=indexed(ids), manager_made_at=labels.now())
        self._objects: dict[str, Any] = {
            "scheduler": scheduler,
            "state": dict(state or {}),
            "rank_state": dict(rank_state or {}),
            "rng": rng,
            "skip": self._job.skip,
            "ids": None,
        }
        self._background, self._incremental, self._compression = background, incremental, compression
        self._process_group, self._timeout = process_group, timeout
        self._pending: PendingSave | None = None
        self._restored: _Restored | None = None
        self._has_moved = self._preempted = False
        self._preemption: Preemption | None = None
        if numbers := checked_signals(signals):
            self._preemption = Preemption(numbers, timeout)
            weakref.finalize(self, self._preemption.close)
            with self._call("CheckpointManager") as collective:
                self._preemption.connect(collective)

    @property
    def preempted(self) -> bool:
        """True on every rank once the save that a signal asked for has committed."""
        return self._preempted

    @property
    def ids(self) -> Mapping[str, list[Any]]:
        """By a table's key or name, the id that each row has now, with None for a spare row.

        A list ends at the last row that has an id. Not collective.
        """
        background.wait()  # a rank that was not given them reads them from the last save
        job = replace(self._job, optimizer=None)
        live = discover(job, 1, embeddings_are_tables=self._embeddings_are_tables, loading=True)
        entries = {key: each.entry for key, each in live.entries.items()}
        return labels.id_lists(labels.current(job, live)[0], entries, "table with ids")

    @exclusive
    def restore(
        self, *, step: int | None = None, required: bool = False, fallback: bool = False, **options: Any
    ) -> LoadReport:
        """Load the most recently saved checkpoint; with none, change nothing and report step 0.

        Args:
            step: Load the latest save of this step instead. The next save then abandons the later ones.
            required: Raise if there is no checkpoint, or a sign that the job has got further than this one.
            fallback: If the checkpoint is damaged, warn and try the one before it.
            options: Those of `load`. `evict=True` is needed before a saved id may be dropped.
        """
        known = [*(option.name for option in fields(LoadOptions)), *self._objects]
        if unknown := sorted(options.keys() - known):  # or a slip would show only at the first restart
            known = ["step", "required", "fallback", *known]
            raise UsageError(
                f"restore() has no option {listed(unknown)}; it has {listed(known, most=len(known))}"
            )
        step, series = check_step(step), self._series
        arguments = {"step": step, "required": required, "fallback": fallback}
        failure: InvalidCheckpointError | None = None
        for _ in range(_RESTORE_TRIES):
            choice = self._ask("restore", lambda: series.choose(step), arguments)
            self._doubt(choice.doubts, choice.place, required)
            if not choice.place and failure:
                break
            if not choice.place:
                return self._start_afresh(choice, step, required)
            outcome = self._restore_from(choice, choice.place, required, fallback, options)
            if isinstance(outcome, LoadReport):
                return outcome
            failure = outcome
        assert failure
        raise failure

    def _restore_from(
        self, choice: Choice, place: StepName, required: bool, fallback: bool, options: dict[str, Any]
    ) -> LoadReport | InvalidCheckpointError:
        """Returns the error if the folder has changed meanwhile, as then nothing need be damaged."""
        series, damaged = self._series, []
        while True:
            try:
                report = self._load(place, options)
            except InvalidCheckpointError as error:
                if self._ask("restore", lambda: series.has_moved_on(choice, place)):  # noqa: B023
                    self._doubt([CHANGED], None, required)
                    return error
                damaged.append(place)
                older = self._ask("restore", lambda: series.before(damaged))
                if not older or not fallback:
                    remedy = "fallback=True would try the one before it" if older else _NONE_OLDER
                    error.message += f"; so {place.name} is damaged, and {remedy}"
                    raise
                warn(f"{place.name} is damaged, so the one before it, {older.name}, is tried: {error}")
                place = older
                continue
            if place == choice.newest and self._ask("restore", lambda: series.has_moved_on(choice, place)):  # noqa: B023
                self._doubt([CHANGED], place, required)
            emit_warnings(report)
            return report

    def _load(self, place: StepName, options: dict[str, Any]) -> LoadReport:
        objects = {name: options.get(name, value) for name, value in self._objects.items()}
        with self._call("restore") as collective:
            job = TrainingJob.checked(self._job.model, self._job.optimizer, **objects)
            own_ids = {} if "ids" in options else self._job.manager_ids
            job = replace(job, manager_ids=own_ids, manager_made_at=self._job.manager_made_at)
            chosen = LoadOptions.checked(**{name: options[name] for name in options.keys() - objects})
            store = self._series.store.child(place.name)
            report = load_checkpoint(collective, store, job, chosen, self._embeddings_are_tables)
        report.step = place.step if report.step is None else report.step
        self._restored, self._has_moved = _Restored(place, report.step, last_loads[job.model]), False
        return report

    def _doubt(self, doubts: list[str], place: StepName | None, required: bool) -> None:
        for doubt in doubts:
            message = f"in {self._series.store.location}: {doubt}"
            if required:
                raise InvalidCheckpointError(f"{message}; and required=True", rule=Rule.ROOT_COMMITTED)
            warn(message + (f"; restore() takes {place.name}" if place else ""))

    def _start_afresh(self, choice: Choice, step: int | None, required: bool) -> LoadReport:
        folder = self._series.store.location
        if step is not None or required:
            what = "no checkpoint, and required=True" if step is None else f"no checkpoint of step {step}"
            latest = (
                f"; the latest is {choice.newest.name}, and `embzarr ls` shows all" if choice.newest else ""
            )
            raise InvalidCheckpointError(f"{folder} has {what}{latest}", rule=Rule.ROOT_COMMITTED)
        self._ask(
            "restore", lambda: log.info("no checkpoint in %s, so the job starts afresh at step 0", folder)
        )
        return LoadReport(path=None, step=0)

    def due(self, step: int) -> bool:
        """Whether `save(step)` will act. It is the same on every rank, and waits only after a signal."""
        number = _needed_step(step)
        is_signalled = self._preemption is not None and self._preemption.is_due(number, is_saving=False)
        return is_signalled or self._is_scheduled(number)

    def _is_scheduled(self, step: int) -> bool:
        restored = self._restored
        if restored and not self._has_moved and restored.load is last_loads.get(self._job.model):
            return step % self._every == 0 and step != restored.step
        return step % self._every == 0

    def save(
        self,
        step: int,
        metadata: Mapping[Any, Any] | None = None,
        *,
        force: bool = False,
        ids: Mapping[str, Any] | None = None,
    ) -> bool:
        """Save if `step` is due and was not just restored, or with `force`. Returns whether it did.

        `ids` relabel the rows of the tables that they name from now on, whether or not the step is due.
        """
        number = _needed_step(step)
        if ids is not None:
            labels.relabel(unwrapped(self._job.model), indexed(ids))
        is_signalled = self._preemption is not None and self._preemption.is_due(number, is_saving=True)
        is_due = force or is_signalled or self._is_scheduled(number)
        self._has_moved |= self._restored is not None and number != self._restored.step
        if is_due:
            self._save(number, metadata, is_signalled)
        return bool(is_due)

    @exclusive
    def _save(self, step: int, metadata: Mapping[Any, Any] | None, is_signalled: bool) -> None:
        in_background, self._has_moved = self._background and not is_signalled, True
        with self._call("CheckpointManager.save") as collective:
            snapshot = Saver(self._embeddings_are_tables).capture(collective, self._job, step, metadata)
            save = self._prepare(collective, snapshot, step, self._incremental)
            warnings = [*save.warnings, *self._check_score(snapshot.run.metadata, is_signalled)]
            if in_background:
                save = save._replace(snapshot=copy_to_host(collective, save.snapshot, self._max_memory))
            else:
                save, written = self._write_now(collective, save, snapshot)
        if in_background:
            write = partial(self._write_in_background, collective, save)
            self._pending = background.start(collective, write, save.snapshot.loan)
        else:
            if self._preemption and is_signalled:
                self._preemption.saved()
                self._preempted = True
            warnings += written + self._prune(collective, save)
        for message in warnings:
            warn(message)

    def _prepare(self, collective: Collective, snapshot: Snapshot, step: int, as_delta: bool) -> _Save:
        """Name the save, and cut it down to a delta if that pays."""
        last_load, resumed_from = self._resumed_from()
        look = partial(self._series.next_save, step, resumed_from, as_delta)
        plan = self._on_rank_0(collective, look, {"incremental": self._incremental})
        name, warnings = plan.place.name, self._going_back(plan, resumed_from)
        store, changes = self._series.store.child(name), None
        if plan.base:
            try:
                base = self._series.store.child(plan.base)
                changes = find_changes(
                    collective, self._job.model, snapshot.entries, store, base, is_manager=True
                )
            except InvalidCheckpointError as error:
                warnings.append(_NEW_BASE.format(name, error))
        run = replace(snapshot.run, resumed_from=resumed_from and resumed_from.name, abandoned=plan.abandoned)
        # Deltas only grow, so take a new base once one costs more than the average save since the last.
        if changes and plan.spent and changes.bytes * plan.spent.saves < plan.spent.bytes and changes.deltas:
            spent = Spent(plan.spent.saves + 1, plan.spent.bytes + changes.bytes)
            snapshot = snapshot._replace(run=replace(run, managed_as=name, spent=spent)).as_delta(changes)
        elif self._incremental:
            snapshot = snapshot._replace(run=replace(run, managed_base_as=name))
        else:
            snapshot = snapshot._replace(run=replace(run, managed_as=name))
        destination = Destination(store, self._compression, min_file_bytes=self._min_file_bytes)
        return _Save(plan, destination, snapshot, last_load, warnings)

    def _write_now(self, collective: Collective, save: _Save, whole: Snapshot) -> tuple[_Save, list[str]]:
        try:
            return save, self._write(collective, save)[1]
        except InvalidCheckpointError as error:  # the base failed its last check
            if not save.snapshot.changes:
                raise
            save, failure = self._prepare(collective, whole, save.plan.place.step, as_delta=False), error
            return save, [
                _NEW_BASE.format(save.plan.place.name, failure),
                *self._write(collective, save)[1],
            ]

    def _write_in_background(self, collective: Collective, save: _Save) -> list[str]:
        root, warnings = self._write(collective, save)
        # So that the first delta need not read it. With a loan the entries are the model, which moves on.
        if save.snapshot.run.managed_base_as and not save.snapshot.loan:
            remember(self._job.model, root, save.snapshot.entries)
        return warnings + self._prune(collective, save)

    def _write(self, collective: Collective, save: _Save) -> tuple[str, list[str]]:
        """Returns the digest of the root, and warnings."""
        is_resumed = bool(save.snapshot.run.resumed_from)
        warnings = [] if collective.rank else self._pruner.before_save(save.plan, is_resumed)
        root = write_checkpoint(collective, save.destination, save.snapshot)
        if save.last_load:
            save.last_load.continued_in.add(self._series.store.location)
        return root, warnings

    def _prune(self, collective: Collective, save: _Save) -> list[str]:
        return [] if collective.rank else self._pruner.after_save(save.plan.place)

    def _resumed_from(self) -> tuple[LastLoad | None, StepName | None]:
        """The checkpoint of this folder that the model was loaded from, if no save has recorded that yet."""
        folder, last_load = self._series.store.location, last_loads.get(self._job.model)
        if not last_load or not last_load.is_whole or folder in last_load.continued_in:
            return None, None
        if self._restored and self._restored.load is last_load:
            return last_load, self._restored.place
        parent, _, name = last_load.location.rpartition("/")
        return last_load, StepName.parse(name) if parent == folder else None

    def _going_back(self, next_save: NextSave, resumed_from: StepName | None) -> list[str]:
        """After `restore` the user knows of it."""
        place, latest = next_save.place, next_save.latest
        if (
            not latest
            or latest.step <= place.step
            or (self._restored and self._restored.place == resumed_from)
        ):
            return []
        fate = "is abandoned" if resumed_from else "will be pruned before it"
        return [
            f"{place.name} is behind {latest.name}, but as the later save it now counts as the latest, "
            f"and {latest.name} {fate}"
        ]

    def _check_score(self, metadata: Mapping[Any, Any], is_signalled: bool) -> list[str]:
        """Only the first save warns, in case the name is mistyped. Not every step need be evaluated."""
        if not self._unscored or is_signalled:
            return []
        best, self._unscored = self._unscored, None
        if best.score(metadata) is not None:
            return []
        return [f"this save's metadata has no number {best.name!r}, so keep_best cannot keep it"]

    def wait(self) -> None:
        """Wait for a background save, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:  # after a failure other ranks may be gone, and waiting would hide its cause
                self.wait()
        finally:
            if self._preemption:
                self._preemption.close()

    def _call(self, name: str) -> AbstractContextManager[Collective]:
        return collective_call(name, self._job.model, self._process_group, self._timeout)

    def _ask(self, call: str, look: Callable[[], T], arguments: Mapping[str, Any] = {}) -> T:
        with self._call(call) as collective:
            return self._on_rank_0(collective, look, arguments)

    def _on_rank_0(
        self, collective: Collective, look: Callable[[], T], arguments: Mapping[str, Any] = {}
    ) -> T:
        def combine(everyone: list[dict[str, Any]]) -> T:
            check_same_arguments(everyone)
            return look()

        return collective.gather_broadcast({"folder": self._series.store.location, **arguments}, combine)


def _needed_step(step: Any) -> int:
    number = check_step(step)
    if number is None:
        raise UsageError("the manager needs a step")
    return number
