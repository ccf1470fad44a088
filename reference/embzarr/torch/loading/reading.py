"""What each rank does between the rounds of a load. Only `RankReader.fill` changes the model."""

import pickle
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from embzarr.checkpoint.state import RankValues
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError
from embzarr.messages import OVERWRITTEN, Event, Stopwatch
from embzarr.parallel import run_tasks
from embzarr.run.descent import Descent
from embzarr.storage import open_store
from embzarr.storage.base import Store
from embzarr.torch.adapters.discovery import discover
from embzarr.torch.adapters.optimizer_parts import layouts_of
from embzarr.torch.live import history, ids, labels, schedulers
from embzarr.torch.live.entry import LiveModel, ReadPlan
from embzarr.torch.live.history import LastLoad, LoadedArray, check_since, descent_of, descents, last_loads
from embzarr.torch.live.job import Job
from embzarr.torch.live.labels import Label
from embzarr.torch.live.replicas import Numbered, SavedReplicas
from embzarr.torch.live.shards import LocalShard, row_span
from embzarr.torch.live.staging import Request, RowMoves, Staging, run_requests
from embzarr.torch.live.tensors import on_host
from embzarr.torch.loading.following import Following, Rehearsal
from embzarr.torch.loading.leader import Decision, Description, Findings, Leader, ModelView
from embzarr.torch.loading.optimizer_parts import OptimizerPlanner, saved_parts, unpassed
from embzarr.torch.loading.optimizers import Misfit, RestorePlan, settle
from embzarr.torch.loading.shared_reads import SharedRead, SharedReads, readers_of
from embzarr.torch.loading.state import StatePlanner
from embzarr.torch.options import LoadOptions
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.report import LoadReport, add_findings


class Restore(NamedTuple):
    """What a manager asks of a load."""

    location: str
    """The checkpoint's path in the manager's folder, even if that is a link to somewhere else."""
    reads_twice: bool
    """Check every byte before the model is touched."""


class RankReader:
    """Most methods take the result of a round, and return what the rank brings to the next."""

    _decision: Decision
    _fetched: Mapping[str, StoredEntry]
    _stored: dict[str, StoredEntry]
    """By live key."""
    replicas: SavedReplicas
    _optimizers: OptimizerPlanner
    _shared: SharedReads

    def __init__(
        self,
        collective: Collective,
        job: Job,
        store: Store,
        options: LoadOptions,
        following: Following | None,
    ) -> None:
        self._collective, self._job, self._store, self._options = collective, job, store, options
        self._following, self._watch = following, Stopwatch()
        self._choices: dict[str, Any] = {
            **{name: value for name, value in vars(options).items() if name != "since"},
            "skip": job.skip,
            "ids": ids.digests(job.ids or job.manager_ids),
            "having an optimizer": job.optimizer is not None,
        }
        """What a later load with `since=` must repeat."""
        self._loaded: Mapping[Hashable, LoadedArray] = {}
        if options.since:
            since = open_store(options.since)
            self._loaded = check_since(job.model, since, self._choices, not collective.rank)
        elif following and (last := last_loads.get(job.model)):
            self._loaded = last.arrays or {}
        job.wait_for_devices()
        self.live = live = discover(job, collective.size, loading=True)
        for check in live.before_load:
            check()
        self._schedulers = [] if options.weights_only else schedulers.describe(job, live)
        self._plan = ReadPlan(
            after_reading=list(live.after_load), keeps_rows=bool(options.since or following)
        )
        self._tracked: Mapping[Hashable, Request] = {}
        self._labels: Mapping[str, Label | None] = {}

    def describe(self) -> Description:
        live, entries = self.live, []
        groups: dict[object, list[str]] = {}
        for key, each in live.entries.items():
            captured = each.captured()
            captured.arrays = {}
            entries.append(captured)
            if each.optimizer:
                for group in each.optimizer.groups:
                    groups.setdefault(group, []).append(key)
        flexible = [hooked.prefix for hooked in live.hooked if hooked.reads_saved_values]
        view = ModelView(
            entries, list(groups.values()), flexible, live.other_keys, self._schedulers, layouts_of(live)
        )
        arguments = {"path": self._store.location} | self._options.arguments | self._job.arguments
        return Description(arguments, self._choices["ids"], pickle.dumps(view))

    def accept(self, decision: Decision, fetched: Mapping[str, StoredEntry]) -> None:
        self._decision, self._fetched = decision, fetched
        self._stored = decision.match.paired(fetched)
        decision.match.state.opened |= fetched
        self.replicas = SavedReplicas(self.live, self._stored, decision.match.state)

    def take_own_replicas(self, numbered: Numbered) -> None:
        self._stored |= self.replicas.own_views(
            numbered, self._options.weights_only, self._decision.match.report
        )

    def find_misfits(self) -> list[Misfit]:
        """Only a rank can tell what has no place in its optimizers."""
        match, restores, rows = self._decision
        options, stored = self._options, self._stored
        live_keys = {} if options.weights_only else {each.entry.key: key for key, each in stored.items()}
        parts = saved_parts(None if options.weights_only else match.state, self._collective)
        self._optimizers = OptimizerPlanner(
            self.live, parts, live_keys, restores, rows.changes, options.keep_hyperparameters
        )
        if options.weights_only:
            return []
        return [*self._optimizers.misfits(stored), *unpassed(self._job, self.live, stored, match.report)]

    def plan_reads(self, misfits: Sequence[Misfit]) -> Findings:
        match, restores, rows = self._decision
        live, stored, plan = self.live, self._stored, self._plan
        settle(misfits, restores, self._options, match.report)
        for key, each in live.entries.items():
            if key not in stored:
                continue
            first, restore = len(plan.requests), restores.get(key, RestorePlan())
            each.plan_reads(stored[key], restore.restore, rows.changes.get(key), plan)
            if restore.restore and restore.reset:  # the requests after those of its values are its slots'
                plan.cleared.update(range(first + len(each.shards), len(plan.requests)))
        state = StatePlanner(self._collective, match.state, self._job, self._options, rows, plan)
        state.plan_shards(live, stored, restores)
        model_keys = state.plan_model(live, match.record.extra_state, match.pairing)
        for scheduler, saved, view in zip(
            self._job.schedulers, match.schedulers, self._schedulers, strict=False
        ):
            plan.objects.append(partial(schedulers.restore, scheduler, schedulers.state_for(saved, view)))
        state.plan_objects()
        self._optimizers.plan(plan, dropped=[each.part for each in misfits if each.part])
        return Findings(plan.evictions, model_keys, state.report, [])

    def spans_by_id(self) -> dict[str, tuple[int, int]]:
        """This rank's run of the rows of each table whose ids move them."""
        shards: dict[str, list[LocalShard]] = {}
        for index, table in self._plan.by_id.items():
            shards.setdefault(table, []).extend(self._plan.requests[index].shards)
        return {table: row_span(each) for table, each in shards.items()}

    def move_by_id(self, moves: Mapping[str, RowMoves]) -> None:
        for index, table in self._plan.by_id.items():
            self._plan.requests[index] = self._plan.requests[index].only(moves[table])

    def narrow(self, findings: Findings) -> Findings:
        """Leave out what `since=` spares, and offer to share the reads of chunks that others need too."""
        plan = self._plan
        self._tracked = history.track(
            each for index, each in enumerate(plan.requests) if index not in plan.cleared
        )
        plan.requests = history.narrowed(plan.requests, self._loaded, self._tracked)
        left = [] if self._following else plan.requests  # a rehearsal reads them all
        self._shared = SharedReads(self._collective, self._store, left, self._stored.values())
        return findings._replace(column_requests=self._shared.column_requests)

    def rehearse(self, following: Following) -> None:
        """Read and check all that `fill` will write."""
        rehearsal = Rehearsal()
        run_requests(self._plan.requests, self._store, rehearsal)
        for key, stored in self._stored.items():
            if rehearsal.not_finite and key in self.live.entries:
                following.check_finite(self.live.entries[key], stored.entry.key, rehearsal.not_finite)
        self._plan.before_reading.append(rehearsal.perform)

    def check_bytes(self) -> None:
        """Each file is read by one rank."""
        readers = readers_of(self._fetched.values())
        readers.sort(key=lambda reader: (reader.store.location, reader.path))
        files = [(reader, file) for reader in readers for file in range(reader.grid.file_count)]
        share = files[self._collective.rank :: self._collective.size]
        run_tasks(
            (partial(reader.read_file, file, hashing=False) for reader, file in share), self._store.threads
        )

    def descent_after(self, restore: Restore | None) -> Descent:
        """A load of only a part, such as of a frozen table, leaves the model in its run and at its place."""
        match, descent = self._decision.match, descent_of(self.live.module)
        filled = {*match.pairing.listings, *match.pairing.left_to_hooks}
        if restore:
            return descent.loaded(restore.location, match.record, filled, is_restored=True)
        is_whole = self._options.tables is None and self._options.dense
        live_keys = match.live_keys.union(filter(self._job.skips, descent.keys))
        if descent.is_replaced_by(match.record, filled, match.saved_keys, live_keys, is_whole):
            return descent.loaded(self._store.location, match.record, filled, is_restored=False)
        return descent

    def fill(self, shared: list[SharedRead], descent: Descent, leader: Leader) -> None:
        """First the model forgets whatever a failure would make untrue."""
        job, live, plan, restores = self._job, self.live, self._plan, self._decision.restores
        plan.requests = self._shared.take_over(shared)
        self._watch.lap("check")
        if descent is not descent_of(live.module):
            descents[live.module] = descent.overwritten()
        last_loads.pop(job.model, None)
        if self._collective.rank:
            self._labels = labels.with_held_ids(self._decision.rows.labels, job, live)
        else:
            self._labels = leader.labels_after
        labels.keep(live, labels.while_changing(leader.labels_before, self._labels))
        is_training = self._options.is_partial or any(each.has_trained for each in restores.values())
        may_skip = is_training and not plan.keeps_rows
        try:
            _read(self._store, live, restores, plan, self._shared)
            if not self._defers_checksums:
                self._loaded = history.with_checksums(self._tracked, may_skip)
            _install(live, job.optimizer, self._stored, restores, self._optimizers, plan)
            job.wait_for_devices()  # or a stream of the caller's could run ahead of the last kernels
        except CheckpointError as error:
            error.message += f"; {OVERWRITTEN}"
            raise
        except BaseException as error:
            error.add_note(OVERWRITTEN)
            raise
        labels.keep(live, self._labels)
        if self._following:
            known = {key: label for key, label in self._labels.items() if label and key in live.entries}
            entries = {key: live.entries[key].entry for key in known}
            self._following.has_loaded(labels.id_indexes(known, entries, "table with ids"))

    @property
    def _defers_checksums(self) -> bool:
        """A follower takes them after it has let go of its lock, unless hooks may change the values first."""
        return bool(self._following) and not self._plan.objects

    def conclude(self, tree: Tree, descent: Descent, found: LoadReport) -> LoadReport:
        """Once every rank has filled its part."""
        if self._defers_checksums:
            self._loaded = history.with_checksums(self._tracked, may_skip=False)
        self._watch.lap("read")
        report, state = self._decision.match.report, self._decision.match.state
        add_findings(report, [found])
        report.saved_ids = labels.saved_id_lists(self._stored, self._labels)
        report.rank_state = {name: RankValues(state, name, on_host) for name in state.manifest.rank_values}
        last_loads[self._job.model] = LastLoad(
            self._store.location, tree.root.save_id, self._choices, self._loaded
        )
        descents[self.live.module] = descent
        if not self._collective.rank:
            readers = readers_of(self._fetched.values())
            size = sum(file.size for reader in readers for file in reader.manifest.files)
            event = Event("loaded", self._store.location, report.step, size, self._watch.seconds)
            event.log(f"loaded {event.path}: {size:,} bytes in {self._watch}")
        return report


@torch.no_grad()
def _read(
    store: Store, live: LiveModel, plans: Mapping[str, RestorePlan], plan: ReadPlan, shared: SharedReads
) -> None:
    resets = [
        each.optimizer.reset
        for key, each in live.entries.items()
        if each.optimizer and key in plans and plans[key].reset
    ]
    try:
        shared.run(first=[*resets, *plan.before_reading])
        run_requests(plan.requests, store, Staging(store.is_networked))
    finally:
        for hook in plan.after_reading:
            hook()


@torch.no_grad()
def _install(
    live: LiveModel,
    optimizer: Any,
    stored: Mapping[str, StoredEntry],
    plans: Mapping[str, RestorePlan],
    optimizers: OptimizerPlanner,
    plan: ReadPlan,
) -> None:
    restores = [
        (key, each.optimizer, plans[key])
        for key, each in live.entries.items()
        if each.optimizer and key in plans
    ]
    for key, adapter, restore in restores:
        adapter.install_state(stored[key].entry.optimizer if restore.restore else None, restore.step)
    passed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in passed:
        if restores and hasattr(each, "post_load_state_dict"):
            each.post_load_state_dict()
    for _, adapter, restore in restores:
        adapter.set_hyperparameters(restore.hyperparameters)
    optimizers.apply()
    for load_object in plan.objects:
        load_object()
