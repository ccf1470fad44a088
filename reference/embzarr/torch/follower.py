"""`Follower`, which keeps a served model equal to the latest checkpoint of a run."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from torch import nn

from embzarr.errors import CheckpointError, InvalidCheckpointError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.rules import Rule
from embzarr.format.run import NotFinite
from embzarr.rows.given_ids import as_ids
from embzarr.rows.id_index import IndexedIds
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import IdSources
from embzarr.run import recovery
from embzarr.run.folder import Folder
from embzarr.storage import Location
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.torch.call import collective_call, exclusive
from embzarr.torch.live.history import LastLoad, last_loads
from embzarr.torch.live.job import Job
from embzarr.torch.loading import steps as loading
from embzarr.torch.loading.following import Following, NotFiniteError
from embzarr.torch.options import LoadOptions, check_known
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.report import LoadReport, emit_warnings

_OPTIONS = ("tables", "dense", "skip", "ids", "rename", "strict", "cast", "grow", "evict", "weights_only")
_TRIES = 3


class _Latest(NamedTuple):
    name: str
    save_id: str | None
    """None if it cannot be read."""
    at_start: NotFinite | None
    """As `Following` has it."""


class Follower:
    """Keeps a float or quantized model equal to the latest checkpoint in a manager's folder.

    Args:
        options: Those of `load` that are about the model: `tables`, `dense`, `skip`, `ids`, `rename`,
            `strict`, `cast`, `grow` and `evict`. No optimizer is ever loaded.
        process_group, timeout: As for `load`. With several ranks, `update` is collective.
    """

    def __init__(
        self,
        folder: Location,
        model: nn.Module,
        *,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        check_known(options, _OPTIONS, "a Follower")
        if not options.setdefault("weights_only", True):
            raise UsageError("a Follower never loads an optimizer; leave out weights_only=")
        self._job = Job.of({"model": model, "optimizer": None, **options})
        self._options = LoadOptions.of(options)
        self._folder, self._process_group, self._timeout = Folder(folder), process_group, timeout
        self._following = Following()
        self._served: LastLoad | None = None
        self._refused: tuple[_Latest, NotFiniteError] | None = None
        self.lock: AbstractContextManager[Any] = self._following.lock
        """It is held while the model and `ids` change. A request that holds it sees just one checkpoint."""

    @property
    def ids(self) -> Mapping[str, list[Any]]:
        """By a table's key or name, the id that each of the model's rows has now, or None for a spare row."""
        return self._following.ids.mapped(IndexedIds.tolist)

    def rows_of(self, table: str, ids: Any, *, missing: int | None = None) -> NDArray:
        """The model's row for each id. One that has none gives `missing`, or is an error if that is None."""
        if not self._served:
            raise UsageError("the follower has loaded no checkpoint yet, and so has no ids")
        held = self._following.ids[table]
        known = StoredIds(held.record, len(held), IdSources(table, held.sources.__getitem__))
        return known.rows_of(as_ids(ids, table), missing)

    @exclusive
    def update(self) -> LoadReport | None:
        """Load the latest checkpoint, or return None if the model has it already, or there is none.

        If it is damaged, does not fit, or newly holds a NaN or an infinity, this raises a `CheckpointError`
        and leaves the model as it was.
        """
        latest = self._latest()
        for tries_left in reversed(range(_TRIES)):
            if not latest or self._is_served(latest):
                break
            try:
                return self._load(latest)
            except InvalidCheckpointError:
                failed, latest = latest, self._latest()  # the job may have gone on, and pruned it
                if latest == failed or not tries_left:
                    raise
        return None

    def _is_served(self, latest: _Latest) -> bool:
        served = self._served
        return bool(served and served is last_loads.get(self._job.model) and served.save_id == latest.save_id)

    def _load(self, latest: _Latest) -> LoadReport:
        if self._refused and self._refused[0] == latest:  # to read it again would change nothing
            raise self._refused[1].with_traceback(None)
        self._following.at_start = latest.at_start
        store = self._folder.store.child(latest.name)
        try:
            with self._collective() as collective:
                report = loading.load(collective, self._job, store, self._options, following=self._following)
        except NotFiniteError as error:
            error.message += f" in {store.location}, so the model was left as it was"
            self._refused = latest, error
            raise
        self._served = last_loads[self._job.model]
        emit_warnings(report)
        return report

    def _latest(self) -> _Latest | None:
        with self._collective() as collective:
            return collective.on_rank_0(self._look, {"folder": self._folder.location})

    def _look(self) -> _Latest | None:
        folder, choice = self._folder, recovery.choose(self._folder)
        if not choice.place:
            if sign := next((each for each in choice.signs if each.is_plain), None):
                raise InvalidCheckpointError(f"in {folder.location}: {sign.text}", rule=Rule.ROOT_COMMITTED)
            return None
        at_start: NotFinite | None = NotFinite({}, {})
        with suppress(CheckpointError):
            if not self._served and (oldest := folder.latest_record(reversed(choice.seen))):
                at_start = oldest.not_finite
        return _Latest(choice.place.name, folder.look(choice.place.name).save_id, at_start)

    def _collective(self) -> AbstractContextManager[Collective]:
        return collective_call("update", self._job.model, self._process_group, self._timeout)
