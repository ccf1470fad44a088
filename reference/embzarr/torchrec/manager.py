"""`CheckpointManager`."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

from torch import nn

from embzarr.array.codecs import check_compression
from embzarr.checkpoint.catalog import listed
from embzarr.checkpoint.series import Series
from embzarr.distributed import background
from embzarr.distributed import save as collective
from embzarr.distributed.background import PendingSave
from embzarr.distributed.team import DEFAULT_TIMEOUT, Team
from embzarr.errors import CheckpointError, CheckpointWarning, InvalidCheckpointError, UsageError
from embzarr.format.root import check_step
from embzarr.storage import Location, open_store
from embzarr.torchrec.calls import idle_team
from embzarr.torchrec.loading import load
from embzarr.torchrec.options import LoadOptions
from embzarr.torchrec.report import LoadReport
from embzarr.torchrec.saving import Saving


class CheckpointManager:
    """Keeps one job's checkpoints in a folder, as `step-100`, `step-200` and so on. Every call is collective.

    Args:
        every: `save` acts at the multiples of this step.
        keep_last: How many of the most recently saved to keep; None keeps all.
        keep_every: Also keep those whose step is a multiple of this.
        background: Save as `async_save` does.
    """

    def __init__(
        self,
        folder: Location,
        model: nn.Module,
        optimizer: Any = None,
        *,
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
        self._model, self._optimizer = model, optimizer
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
        known = [option.name for option in fields(LoadOptions)]
        if unknown := sorted(options.keys() - known):  # or a slip would show only at the first restart
            raise UsageError(
                f"restore() has no option {listed(unknown)}; it has {listed(known, most=len(known))}"
            )
        places = self._on_rank_0(self._team(), lambda: list(self._series.committed()))
        options |= {"process_group": self._process_group, "timeout": self._timeout}
        for place in places:
            try:
                report = load(self._path(place.name), self._model, self._optimizer, **options)
            except InvalidCheckpointError as error:
                if fallback and place != places[-1]:
                    message = f"{place.name} is damaged, so the one before it is tried: {error}"
                    warnings.warn(message, CheckpointWarning, stacklevel=2)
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
        team, series, self._restored_step = self._team(), self._series, None
        place, latest = self._on_rank_0(
            team, lambda: (series.next_place(number), next(series.committed(), None))
        )
        saving = Saving(
            team, self._path(place.name), self._model, self._optimizer, number, metadata, self._compression
        )
        saving.managed_as = place.name
        if self._background:
            self._pending = background.start(team, saving, then=lambda: self._prune(team))
        else:
            collective.save(team, saving)
            self._prune(team)
        if latest and latest.step > number:
            message = (
                f"{place.name} is behind {latest.name}, but as the later save it now counts as the latest"
            )
            warnings.warn(
                f"{message}, and {latest.name} will be pruned before it", CheckpointWarning, stacklevel=2
            )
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

    def _team(self) -> Team:
        return idle_team(self._model, self._process_group, self._timeout)

    def _path(self, name: str) -> str:
        return f"{self._series.store.location}/{name}"

    def _on_rank_0(self, team: Team, look: Any) -> Any:
        def contribute() -> dict[str, Any]:
            background.raise_unreported_failure()
            return {"folder": self._series.store.location}

        def combine(everyone: list[dict[str, Any]]) -> Any:
            collective.check_same_arguments(everyone)
            return look()

        return team.decide(contribute, combine)

    def _prune(self, team: Team) -> None:
        try:
            if team.rank == 0:
                self._series.prune(self._keep_last, self._keep_every)
        except CheckpointError as error:  # the save itself has succeeded
            warnings.warn(f"could not prune old checkpoints: {error}", CheckpointWarning, stacklevel=1)
