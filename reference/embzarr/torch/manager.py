"""`CheckpointManager`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, Self, TypeVar

from torch import nn

from embzarr.array.codecs import check_compression
from embzarr.checkpoint.series import Series
from embzarr.errors import CheckpointError, InvalidCheckpointError, UsageError
from embzarr.format.root import check_step
from embzarr.messages import listed, warn
from embzarr.storage import Location, open_store
from embzarr.torch import background
from embzarr.torch.background import PendingSave
from embzarr.torch.call import collective_call
from embzarr.torch.collective import DEFAULT_TIMEOUT, Collective, check_same_arguments
from embzarr.torch.job import TrainingJob
from embzarr.torch.loader import Loader
from embzarr.torch.matching import LoadOptions
from embzarr.torch.report import LoadReport
from embzarr.torch.saver import Destination, Saver, copy_to_host, write_checkpoint

T = TypeVar("T")


class CheckpointManager:
    """Keeps one job's checkpoints in a folder, as `step-100`, `step-200` and so on. Every call is collective.

    Args:
        every: `save` acts at the multiples of this step.
        keep_last: How many of the most recently saved to keep; None keeps all.
        keep_every: Also keep those whose step is a multiple of this.
        background: Save as `async_save` does.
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
        every: int = 1,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        background: bool = True,
        compression: str | None = None,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        for name, value in (("every", every or 0), ("keep_last", keep_last), ("keep_every", keep_every)):
            if check_step(value, name) == 0:
                raise UsageError(f"{name} must be at least 1")
        check_compression(compression)
        self._series = Series(open_store(folder))
        self._job = TrainingJob.checked(model, optimizer, scheduler, state, rank_state, rng, skip)
        self._objects = {
            "scheduler": scheduler,
            "state": dict(state or {}),
            "rank_state": dict(rank_state or {}),
            "rng": rng,
            "skip": self._job.skip,
        }
        self._every, self._keep_last, self._keep_every = every, keep_last, keep_every
        self._background, self._compression = background, compression
        self._process_group, self._timeout = process_group, timeout
        self._pending: PendingSave | None = None
        self._restored_step: int | None = None

    def restore(self, *, fallback: bool = False, **options: Any) -> LoadReport:
        """Load the most recently saved checkpoint; with none, change nothing and report step 0.

        With `fallback`, a damaged checkpoint gives a warning and the one before it is tried.
        Other options are those of `load`.
        """
        known = [*(option.name for option in fields(LoadOptions)), *self._objects]
        if unknown := sorted(options.keys() - known):  # or a slip would show only at the first restart
            raise UsageError(
                f"restore() has no option {listed(unknown)}; it has {listed(known, most=len(known))}"
            )
        with collective_call(self._job.model, self._process_group, self._timeout) as collective:
            places = self._on_rank_0(collective, lambda: list(self._series.committed()))
        load = Loader(self._embeddings_are_tables).load
        options = self._objects | options | {"process_group": self._process_group, "timeout": self._timeout}
        for place in places:
            try:
                report = load(self._path(place.name), self._job.model, self._job.optimizer, **options)
            except InvalidCheckpointError as error:
                if fallback and place != places[-1]:
                    warn(f"{place.name} is damaged, so the one before it is tried: {error}")
                    continue
                remedy = (
                    "none is older" if place == places[-1] else "fallback=True would try the one before it"
                )
                error.message += f"; so {place.name} is damaged, and {remedy}"
                raise
            self._restored_step = report.step = place.step if report.step is None else report.step
            return report
        return LoadReport(path=None, step=0)

    def save(self, step: int, metadata: Mapping[Any, Any] | None = None, *, force: bool = False) -> bool:
        """Save if `step` is due and was not just restored, or with `force`. Returns whether it did."""
        number = check_step(step)
        if number is None:
            raise UsageError("the manager needs a step")
        if not force and (number % self._every or number == self._restored_step):
            return False
        series, self._restored_step = self._series, None
        with collective_call(self._job.model, self._process_group, self._timeout) as collective:
            place, latest = self._on_rank_0(
                collective, lambda: (series.next_place(number), next(series.committed(), None))
            )
            saver = Saver(self._embeddings_are_tables)
            snapshot = saver.capture(collective, self._job, number, metadata)
            snapshot = snapshot._replace(run=replace(snapshot.run, managed_as=place.name))
            destination = Destination(open_store(self._path(place.name)), self._compression)
            if self._background:
                snapshot, warnings = copy_to_host(collective, snapshot), []
            else:
                warnings = write_checkpoint(collective, destination, snapshot)
        if self._background:
            self._pending = background.start(
                collective,
                lambda: write_checkpoint(collective, destination, snapshot) + self._prune(collective),
            )
        else:
            warnings += self._prune(collective)
        if latest and latest.step > number:
            warnings.append(
                f"{place.name} is behind {latest.name}, but as the later save it now counts as the latest, "
                f"and {latest.name} will be pruned before it"
            )
        for message in warnings:
            warn(message)
        return True

    def wait(self) -> None:
        """Wait for a background save, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not failure:  # after a failure other ranks may be gone, and waiting would hide its cause
            self.wait()

    def _path(self, name: str) -> str:
        return f"{self._series.store.location}/{name}"

    def _on_rank_0(self, collective: Collective, look: Callable[[], T]) -> T:
        def combine(everyone: list[dict[str, Any]]) -> T:
            check_same_arguments(everyone)
            return look()

        return collective.gather_broadcast({"folder": self._series.store.location}, combine)

    def _prune(self, collective: Collective) -> list[str]:
        """Returns warnings, as the save itself has succeeded."""
        try:
            return [] if collective.rank else self._series.prune(self._keep_last, self._keep_every)
        except CheckpointError as error:
            return [f"could not prune old checkpoints: {error}"]
