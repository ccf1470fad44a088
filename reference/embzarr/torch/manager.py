"""`CheckpointManager`, which decides when to save, and has a run say where."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self, TypeVar

from torch import nn

from embzarr.errors import StorageError, UsageError
from embzarr.format.root import check_step
from embzarr.messages import warn
from embzarr.run.descent import Descent, Source
from embzarr.run.folder import Folder
from embzarr.run.managed import ManagedRun
from embzarr.run.names import StepName
from embzarr.run.recovery import Choice, Recovery
from embzarr.run.retention import INHERITED, Inherited, at_least_1, passed_rules
from embzarr.storage import Location
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.torch import background
from embzarr.torch.adapters.discovery import discover, unwrapped
from embzarr.torch.background import PendingSave
from embzarr.torch.call import collective_call, connected, exclusive
from embzarr.torch.live import labels
from embzarr.torch.live.history import descent_of
from embzarr.torch.live.job import OBJECT_ARGUMENTS, Job
from embzarr.torch.loading import steps as loading
from embzarr.torch.loading.reading import Restore
from embzarr.torch.options import LoadOptions, SaveOptions, check_known
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.ranks.preemption import Preemption, checked_signals
from embzarr.torch.report import LoadReport, emit_warnings
from embzarr.torch.saving import steps as saving
from embzarr.torch.saving.targets import ManagedTarget

T = TypeVar("T")

_LOAD_OPTIONS = (*(each.name for each in fields(LoadOptions)), *OBJECT_ARGUMENTS)


class CheckpointManager:
    """Keeps one job's checkpoints in a folder, as `step-100`, `step-200` and so on. Every call is collective.

    Args:
        scheduler, state, rank_state, rng, skip, compression, min_file_bytes, process_group, timeout:
            As for `save`.
        ids: The vocabulary that the job starts with. `restore` moves the saved rows to it. Without it the
            manager takes the saved ids, and carries them on.
        every: `save` acts at the multiples of this step.
        keep_last: How many whole checkpoints to keep, of the most recently saved; None keeps all. This rule
            and the next two are the run's own unless they are passed. A new run has 3, None and None.
        keep_every: Also keep those whose step is a multiple of this.
        keep_best: Also keep the best by a number in their metadata, as in `("loss", "min", 2)`.
        background: Save as `async_save` does.
        max_memory: As for `async_save`.
        incremental: Save deltas, and a new base whenever that is cheaper.
        signals: When any rank gets one of these, all save at one step soon after, and set `preempted`.
    """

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
        keep_last: int | Inherited | None = INHERITED,
        keep_every: int | Inherited | None = INHERITED,
        keep_best: tuple[str, str, int] | Inherited | None = INHERITED,
        background: bool = True,
        incremental: bool = False,
        signals: Iterable[int] = (),
        compression: str | None = None,
        max_memory: int | None = None,
        min_file_bytes: int | None = None,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        given = dict(locals())
        self._every = at_least_1(every, "every")
        rules = passed_rules(keep_last, keep_every, keep_best)
        self._options, self._process_group, self._timeout = SaveOptions.of(given), process_group, timeout
        self._run = ManagedRun(Folder(folder), rules, incremental, timeout)
        job = Job.of(given)
        self._job = replace(job, ids={}, manager_ids=job.ids, manager_made_at=labels.now())
        self._pending: PendingSave | None = None
        self._restored: Source | None = None
        """The checkpoint of the last restore, until the job moves on from its step."""
        self._has_checked_run = self._preempted = False
        self._preemption: Preemption | None = None
        if numbers := checked_signals(signals):
            self._preemption = Preemption(numbers, timeout)
            weakref.finalize(self, self._preemption.close)
            with self._collective("CheckpointManager") as collective:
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
        live = discover(job, 1, loading=True)
        entries = {key: each.entry for key, each in live.entries.items()}
        current, _ = labels.current(job, live)
        return labels.id_lists(current, entries, "table with ids")

    @exclusive
    def restore(
        self, *, step: int | None = None, required: bool = False, fallback: bool = False, **options: Any
    ) -> LoadReport:
        """Load the most recently saved checkpoint; with none, change nothing and report step 0.

        Args:
            step: Load the latest save of this step instead. The next save then abandons the later ones.
            required: Raise if there is no checkpoint, or a sign that the job has got further than this one.
            fallback: If the checkpoint is damaged, warn and try the one before it. Each is read twice, so
                that no byte of a damaged one reaches the model.
            options: Those of `load`. `evict=True` is needed before a saved id may be dropped.
        """
        check_known(options, ["step", "required", "fallback", *_LOAD_OPTIONS], "restore()")
        step, run = check_step(step), self._run
        ask = partial(self._ask, "restore", {"step": step, "required": required, "fallback": fallback})
        load = partial(self._load, options, fallback)
        report = Recovery(run.folder, ask, load, step, required, fallback, run.is_taken_over).run()
        if not report:
            return LoadReport(path=None, step=0)
        emit_warnings(report)
        return report

    def _load(self, options: dict[str, Any], fallback: bool, place: StepName, choice: Choice) -> LoadReport:
        folder = self._run.folder
        store = folder.store.child(place.name)
        can_fall_back = fallback and place != choice.seen[-1]
        restore = Restore(f"{folder.location}/{place.name}", reads_twice=can_fall_back)
        with self._collective("restore") as collective:
            job = self._job.with_objects(options)
            if "ids" in options:
                job = replace(job, manager_ids={})
            report = loading.load(collective, job, store, LoadOptions.of(options), restore=restore)
        if report.step is None:
            report.step = place.step
        self._descent.restored(folder.location, choice.seen, report.step)
        self._restored = self._descent.source
        return report

    @exclusive
    def take_over(self) -> None:
        """Go on in this folder from the model as it is, whatever it holds, and pin its latest checkpoint."""
        run = self._ask("take_over", {}, partial(self._run.pin_latest, self._descent))
        self._run.take_over(self._descent, run)

    def due(self, step: int) -> bool:
        """Whether `save(step)` will act. It is the same on every rank, and waits only after a signal."""
        number = _needed_step(step)
        is_signalled = self._preemption is not None and self._preemption.is_due(number, is_saving=False)
        return is_signalled or self._is_scheduled(number)

    def _is_scheduled(self, step: int) -> bool:
        restored = self._restored
        is_restored = restored is not None and restored is self._descent.source and step == restored.step
        return step % self._every == 0 and not is_restored

    def save(
        self,
        step: int,
        metadata: Mapping[Any, Any] | None = None,
        *,
        force: bool = False,
        ids: Mapping[str, Any] | None = None,
    ) -> bool:
        """Save if `step` is due and was not just restored, or with `force`. Returns whether it did.

        `ids` relabel the rows of the tables that they name from now on, whether or not the step is due. They
        are not read, or copied, until a step is.
        """
        number = _needed_step(step)
        if ids is not None:
            labels.relabel(unwrapped(self._job.model), ids)
        is_signalled = self._preemption is not None and self._preemption.is_due(number, is_saving=True)
        is_due = bool(force) or is_signalled or self._is_scheduled(number)
        if self._restored and (is_due or number != self._restored.step):
            self._restored = None
        if is_due:
            self._save(number, metadata, is_signalled)
        elif not self._has_checked_run:
            with suppress(StorageError):  # each rank looks for itself, so that none waits for another
                self._run.check_run(self._descent)
        self._has_checked_run = True
        return is_due

    @exclusive
    def _save(self, step: int, metadata: Mapping[Any, Any] | None, is_signalled: bool) -> None:
        options = replace(self._options, background=False) if is_signalled else self._options
        target, model = ManagedTarget(self._run, step, is_urgent=is_signalled), self._job.model
        try:
            with connected("CheckpointManager.save", model, self._process_group, self._timeout) as collective:
                self._pending = saving.save(collective, self._job, target, options, step, metadata)
        finally:
            if self._preemption and is_signalled and target.is_committed:
                self._preemption.saved()
                self._preempted = True
        for message in target.warnings:
            warn(message)

    def wait(self) -> None:
        """Wait for a background save, and raise its failure, unless another call has done so."""
        pending, self._pending = self._pending, None
        if pending:
            background.finish(pending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:  # after a failure other ranks may be gone, and waiting would hide its cause
                self.wait()
        finally:
            if self._preemption:
                self._preemption.close()

    @property
    def _descent(self) -> Descent:
        return descent_of(unwrapped(self._job.model))

    def _collective(self, name: str) -> AbstractContextManager[Collective]:
        return collective_call(name, self._job.model, self._process_group, self._timeout)

    def _ask(self, call: str, arguments: Mapping[str, Any], look: Callable[[], T]) -> T:
        with self._collective(call) as collective:
            return collective.on_rank_0(look, {"folder": self._run.folder.location, **arguments})


def _needed_step(step: Any) -> int:
    number = check_step(step)
    if number is None:
        raise UsageError("the manager needs a step")
    return number
