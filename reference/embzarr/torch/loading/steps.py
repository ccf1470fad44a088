"""The rounds of a collective load. Only the last touches the model."""

import pickle
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch

from embzarr.array.reader import ArrayReader
from embzarr.checkpoint.state import RankValues, StoredState
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError, MismatchError, UsageError, raise_first
from embzarr.format.entries import DENSE, OPTIMIZER_PREFIX, TABLES
from embzarr.format.root import Listing, RunRecord, check_keys
from embzarr.format.state import SCHEDULERS
from embzarr.messages import OVERWRITTEN, Event, Note, Stopwatch
from embzarr.parallel import map_in_order, run_tasks
from embzarr.rows.given_ids import IndexedIds
from embzarr.run.descent import Descent
from embzarr.run.names import StepName
from embzarr.stages import Stage, reached
from embzarr.storage import open_store
from embzarr.storage.base import Store
from embzarr.torch.adapters.modules import discover, unwrapped
from embzarr.torch.adapters.optimizer_parts import layouts_of
from embzarr.torch.live import history, ids, labels, schedulers
from embzarr.torch.live.entry import LiveEntry, LiveModel, ReadPlan
from embzarr.torch.live.history import LastLoad, check_since, descent_of, descents, last_loads
from embzarr.torch.live.ids import Followers
from embzarr.torch.live.job import TrainingJob
from embzarr.torch.live.labels import Label
from embzarr.torch.live.replicas import own_replicas
from embzarr.torch.live.schedulers import SchedulerPlan, SchedulerView
from embzarr.torch.live.shards import row_span
from embzarr.torch.live.staging import run_requests
from embzarr.torch.live.tensors import on_host
from embzarr.torch.loading import by_position, matching
from embzarr.torch.loading.by_position import Layout, Position
from embzarr.torch.loading.matching import LoadOptions, Pairing
from embzarr.torch.loading.optimizer_parts import OptimizerPlanner, saved_parts, unpassed
from embzarr.torch.loading.optimizers import RestorePlan, plan_restores, settle
from embzarr.torch.loading.rows import RowPlan, RowPlanner
from embzarr.torch.loading.shared_reads import SharedRead, SharedReads, Want, group_wants
from embzarr.torch.loading.state import ModelKeys, StatePlanner, check_model_keys, match_names
from embzarr.torch.ranks.collective import Collective, check_same_arguments
from embzarr.torch.report import LoadReport, add_findings


class _ModelView(NamedTuple):
    """One rank's model, with no memory."""

    entries: list[LiveEntry]
    groups: list[list[str]]
    """The keys in each kernel and parameter group."""
    flexible: list[str]
    """The prefixes of the modules that may take keys and shapes other than their own."""
    other_keys: list[str]
    schedulers: list[SchedulerView]
    layouts: list[Layout]


class _Description(NamedTuple):
    arguments: dict[str, Any]
    ids: dict[str, str | None]
    view: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""


class _Match(NamedTuple):
    """What only rank 0 holds."""

    entries: dict[str, LiveEntry]
    """Of all ranks."""
    groups: list[list[str]]
    to_fetch: list[Listing]
    ids: dict[str, IndexedIds]
    followers: Followers
    decision: "_Decision"


class _Decision(NamedTuple):
    pairing: Pairing
    state: StoredState
    record: RunRecord
    saved_keys: set[str]
    live_keys: set[str]
    schedulers: list[SchedulerPlan]
    positions: dict[str, Position]
    report: LoadReport
    restores: Mapping[str, RestorePlan] = {}
    rows: RowPlan = RowPlan(Followers(), grow=False)


class _Findings(NamedTuple):
    """What one rank has found while it planned its reads."""

    evictions: dict[tuple[str, int], int]
    model_keys: ModelKeys
    report: LoadReport


class Restore(NamedTuple):
    """What a manager asks of a load."""

    location: str
    """In the manager's folder, though it may be a link."""
    reads_twice: bool
    """Check every byte before the model is touched."""


def load_checkpoint(
    collective: Collective,
    store: Store,
    job: TrainingJob,
    options: LoadOptions,
    embeddings_are_tables: bool,
    restore: Restore | None = None,
) -> LoadReport:
    """Runs on every rank. The caller emits the report's warnings."""
    watch = Stopwatch()
    try:
        with collective.sharing_errors():
            return _load(collective, store, job, options, embeddings_are_tables, restore)
    except BaseException as error:
        if not isinstance(error, UsageError) and (last := last_loads.get(job.model)):
            last.held = None
        descent_of(unwrapped(job.model)).note_damage(error)
        if not collective.rank:
            place = StepName.parse(store.location.rpartition("/")[2])
            event = Event("failed", store.location, place and place.step, None, watch.seconds)
            event.log(f"failed to load {event.path}: {error}")
        raise


def _load(
    collective: Collective,
    store: Store,
    job: TrainingJob,
    options: LoadOptions,
    embeddings_are_tables: bool,
    restore: Restore | None,
) -> LoadReport:
    watch = Stopwatch()
    choices = {name: value for name, value in vars(options).items() if name != "since"}
    choices |= {
        "skip": job.skip,
        "ids": ids.digests(job.ids or job.manager_ids),
        "having an optimizer": job.optimizer is not None,
    }
    before = (
        check_since(job.model, open_store(options.since), choices, not collective.rank)
        if options.since
        else {}
    )
    live = discover(job, collective.size, embeddings_are_tables=embeddings_are_tables, loading=True)
    held_labels = labels.labels_of(job, live) if not collective.rank else {}
    matches: list[_Match] = []
    planners: list[RowPlanner] = []

    def match(everyone: list[_Description]) -> tuple[Tree, list[Listing]]:
        check_same_arguments([description.arguments for description in everyone])
        ids.check_same_ids([description.ids for description in everyone])
        views = [pickle.loads(view) for view in dict.fromkeys(description.view for description in everyone)]
        matches.append(_match(tree := Tree(store), views, job, held_labels, options))
        reached(Stage.LOAD_MATCHED)
        return tree, matches[0].to_fetch

    def resolve(shares: list[bytes]) -> tuple[list[bytes], _Decision]:
        _unpack(shares, fetched)
        entries, decision = matches[0].entries, matches[0].decision
        stored = _paired(decision, _by_key(fetched))
        is_resume = bool(job.manager_made_at)
        planners.append(RowPlanner(entries, stored, held_labels, options, is_resume, decision.report))
        decision = _resolve(matches[0], planners[0], options)
        reached(Stage.LOAD_RESOLVED)
        return shares, decision  # still pickled, as no rank need unpack its own

    def check(everyone: list[tuple[_Findings, list[Want]]]) -> tuple[LoadReport, list[SharedRead]]:
        groups = group_wants([want for _, wants in everyone for want in wants])
        return _check_findings(options, [findings for findings, _ in everyone]), groups

    for refuse in live.before_load:
        refuse()
    views = [] if options.weights_only else schedulers.describe(job, live)
    tree, listings = collective.gather_broadcast(_describe(store, job, live, views, options), match)

    tree.store.await_commit()
    fetched = {collective.rank: _fetch(tree, listings[collective.rank :: collective.size], options)}
    shares, decision = collective.gather_broadcast(pickle.dumps(fetched[collective.rank]), resolve)

    _unpack(shares, fetched)
    decision.state.opened |= (by_key := _by_key(fetched))
    stored = _paired(decision, by_key)
    stored |= own_replicas(collective, live, stored, decision.state, options.weights_only, decision.report)
    optimizers, dropped = _place_optimizers(collective, job, live, stored, decision, options)
    plan, findings = _plan(collective, job, live, views, stored, decision, options)
    optimizers.plan(plan, dropped)
    _move_by_id(collective, plan, decision.rows, planners[0] if planners else None)
    tracked = history.track(each for index, each in enumerate(plan.requests) if index not in plan.cleared)
    plan.requests = history.narrowed(plan.requests, before, tracked)
    shared = SharedReads(collective, store, plan.requests, stored.values())
    found, groups = collective.gather_broadcast((findings, shared.wants), check)
    plan.requests = shared.take_over(groups)
    if restore and restore.reads_twice:
        _check_bytes(collective, store, by_key.values())
    watch.lap("check")

    descent = _descent_after(job, live, store, decision, options, restore)
    if descent is not descent_of(live.module):
        descents[live.module] = descent.overwritten()
    last_loads.pop(job.model, None)
    learnt = planners[0].labels if planners else labels.with_held_ids(decision.rows.labels, job, live)
    labels.keep(live, labels.while_changing(held_labels, learnt))
    is_resuming = any(each.has_trained for each in decision.restores.values())
    try:
        _read(store, live, decision.restores, plan, shared)
        held = history.with_checksums(tracked, may_skip=is_resuming and not options.since)
        _install(live, job.optimizer, stored, decision.restores, optimizers, plan)
    except CheckpointError as error:
        error.message += f"; {OVERWRITTEN}"
        raise
    except BaseException as error:
        error.add_note(OVERWRITTEN)
        raise
    labels.keep(live, learnt)
    report = decision.report
    add_findings(report, [found])
    report.saved_ids = labels.saved_id_lists(stored, learnt)
    report.rank_state = {
        name: RankValues(decision.state, name, on_host) for name in decision.state.manifest.rank_values
    }
    fits = _schedulers_in_metadata(job, live, options, report)
    report.warnings += collective.gather_broadcast(fits, _check_schedulers_in_metadata)
    watch.lap("read")
    last_loads[job.model] = LastLoad(store.location, tree.root.save_id, choices, held)
    descents[live.module] = descent
    if not collective.rank:
        size = sum(file.size for reader in _readers(by_key.values()) for file in reader.manifest.files)
        event = Event("loaded", store.location, report.step, size, watch.seconds)
        event.log(f"loaded {event.path}: {size:,} bytes in {watch}")
    return report


def _readers(fetched: Iterable[StoredEntry]) -> list[ArrayReader]:
    opened = (each for stored in fetched for each in (stored, stored.base) if each)
    return [reader for each in opened for reader in each.readers.values()]


def _check_bytes(collective: Collective, store: Store, fetched: Iterable[StoredEntry]) -> None:
    """Collective. Each file is read by one rank."""
    readers = sorted(_readers(fetched), key=lambda reader: (reader.store.location, reader.path))
    files = [(reader, file) for reader in readers for file in range(reader.grid.file_count)]
    share = files[collective.rank :: collective.size]
    run_tasks((partial(reader.read_file, file, hashing=False) for reader, file in share), store.threads)
    collective.barrier()


def _descent_after(
    job: TrainingJob,
    live: LiveModel,
    store: Store,
    decision: _Decision,
    options: LoadOptions,
    restore: Restore | None,
) -> Descent:
    """A load of only a part, such as of a frozen table, leaves the model in its run and at its place."""
    descent, filled = descent_of(live.module), {*decision.pairing.listings, *decision.pairing.left_to_hooks}
    if restore:
        return descent.loaded(restore.location, decision.record, filled, is_restored=True)
    is_whole = options.tables is None and options.dense
    live_keys = decision.live_keys.union(filter(job.skips, descent.keys))
    if descent.is_replaced_by(decision.record, filled, decision.saved_keys, live_keys, is_whole):
        return descent.loaded(store.location, decision.record, filled, is_restored=False)
    return descent


def _describe(
    store: Store, job: TrainingJob, live: LiveModel, views: list[SchedulerView], options: LoadOptions
) -> _Description:
    entries = []
    groups: dict[object, list[str]] = {}
    for key, each in live.entries.items():
        entries.append(captured := each.captured())
        captured.arrays = {}
        for group in each.optimizer.groups if each.optimizer else ():
            groups.setdefault(group, []).append(key)
    flexible = [hooked.prefix for hooked in live.hooked if hooked.reads_saved_values]
    view = _ModelView(entries, list(groups.values()), flexible, live.other_keys, views, layouts_of(live))
    arguments = {"path": store.location} | vars(options) | job.arguments
    arguments |= {"tables": options.tables and set(options.tables), "rename": dict(options.rename)}
    return _Description(arguments, ids.digests(job.ids or job.manager_ids), pickle.dumps(view))


def _match(
    tree: Tree, views: Sequence[_ModelView], job: TrainingJob, held: Mapping[str, Label], options: LoadOptions
) -> _Match:
    entries: dict[str, LiveEntry] = {}
    for live in (live for view in views for live in view.entries):
        known = entries.setdefault(live.entry.key, live).entry
        if (known.shape, known.dtype) != (live.entry.shape, live.entry.dtype):
            raise MismatchError("the ranks disagree on its shape or type", table=known.key)
        if not known.optimizer:
            entries[known.key] = live

    reads: list[Any] = [
        tree.run,
        partial(tree.index, TABLES),
        partial(tree.index, DENSE),
        partial(StoredState, tree),
    ]
    run, tables, dense, state = map_in_order(call, reads, tree.store.threads_for_small_io)
    saved = tables + dense
    if run.base:
        _ = tree.base.by_key  # read once, and sent to all
    raise_first(check_keys([*saved, *state.listings.values()]))
    saved_keys = [*(key for listing in saved for key in listing.keys), *run.extra_state, *state.model_keys()]
    job.check_skip([*entries, *(key for view in views for key in view.other_keys), *saved_keys])
    options.check_prefixes(saved_keys)
    report = LoadReport(path=tree.store.location, step=run.step, metadata=run.metadata)
    others = [*job.state, *job.rank_state, *(key for view in views for key in view.other_keys)]
    new_ids, followers = ids.by_key(
        job.ids or job.manager_ids, [each.entry for each in entries.values()], others
    )
    if not job.ids:
        new_ids = labels.freshest(new_ids, held, job.manager_made_at)
    pairing = matching.match(entries, saved, job, tuple(views[0].flexible), options, report)
    layouts = [] if options.weights_only else views[0].layouts
    positions = by_position.match_positions(run.metadata, saved, layouts, entries, options.reset_optimizer)
    positions = {key: each for key, each in positions.items() if key in pairing.listings}
    names = match_names(state, job, options, report)
    plans = _plan_schedulers(state, views, pairing, options, report) if SCHEDULERS in names else []

    hooked_keys = set(pairing.left_to_hooks.values())
    to_fetch = [*pairing.listings.values(), *(listing for listing in saved if listing.key in hooked_keys)]
    to_fetch += [state.listings[key] for name in names for key in state.manifest.keys_of(name)]
    to_fetch += [each.listing for each in positions.values() if each.listing]
    live_keys = {key for key in entries if not key.startswith(OPTIMIZER_PREFIX)}
    decision = _Decision(pairing, state, run, set(saved_keys), live_keys, plans, positions, report)
    groups = [keys for view in views for keys in view.groups]
    return _Match(entries, groups, list(dict.fromkeys(to_fetch)), new_ids, followers, decision)


def _plan_schedulers(
    state: StoredState,
    views: Sequence[_ModelView],
    pairing: Pairing,
    options: LoadOptions,
    report: LoadReport,
) -> list[SchedulerPlan]:
    saved, count = state.manifest.values[SCHEDULERS], len(views[0].schedulers)
    if len(saved) != count:
        raise MismatchError(f"{len(saved)} schedulers were saved, and scheduler= has {count}")
    saved_keys = {key: listing.key for key, listing in pairing.listings.items()}
    plans = []
    for each, *ranks in zip(saved, *(view.schedulers for view in views), strict=True):
        plan, notes = schedulers.plan_restore(each, ranks, saved_keys, options.keep_hyperparameters)
        plans.append(plan)
        report.initialised += dict.fromkeys(notes)
    report.loaded.append(SCHEDULERS)
    return plans


def _fetch(tree: Tree, listings: Sequence[Listing], options: LoadOptions) -> list[StoredEntry]:
    """Read and check this rank's share of the manifests, and the sizes of their files."""
    share = tree.entries(listings, tree.store.threads_for_small_io)
    share = [stored.without_optimizer() for stored in share] if options.weights_only else share
    tree.check_sizes(tree.open_all(share))
    return [stored.without_shards() for stored in share]


def _unpack(shares: list[bytes], fetched: dict[int, list[StoredEntry]]) -> None:
    fetched |= {rank: pickle.loads(data) for rank, data in enumerate(shares) if rank not in fetched}


def _by_key(fetched: Mapping[int, list[StoredEntry]]) -> dict[str, StoredEntry]:
    return {stored.entry.key: stored for share in fetched.values() for stored in share}


def _paired(decision: _Decision, fetched: Mapping[str, StoredEntry]) -> dict[str, StoredEntry]:
    """What to load into each live key."""
    stored = {key: fetched[listing.key] for key, listing in decision.pairing.listings.items()}
    for key, position in decision.positions.items():
        if not stored[key].entry.optimizer:
            state = fetched[position.listing.key] if position.listing else None
            stored[key] = by_position.with_state_at(stored[key], state, position)
    return stored


def _resolve(match: _Match, planner: RowPlanner, options: LoadOptions) -> _Decision:
    report, saved = match.decision.report, {key: each.entry for key, each in planner.stored.items()}
    for key, entry in saved.items():
        matching.check_encoding(match.entries[key].entry, entry, options, report)
        matching.check_id_map(match.entries[key].entry, entry, report)
    rows = planner.plan(match.ids, match.followers)
    restores = plan_restores(match.entries, saved, match.groups, rows.changes, options, report)
    by_position.report_matches(match.decision.positions, restores, report)
    return match.decision._replace(restores=restores, rows=rows)


def _place_optimizers(
    collective: Collective,
    job: TrainingJob,
    live: LiveModel,
    stored: Mapping[str, StoredEntry],
    decision: _Decision,
    options: LoadOptions,
) -> tuple[OptimizerPlanner, list[str]]:
    """Collective. Only a rank can tell what has no place in its optimizers. Returns the parts to drop."""
    live_keys = {} if options.weights_only else {each.entry.key: key for key, each in stored.items()}
    parts = saved_parts(None if options.weights_only else decision.state, collective)
    planner = OptimizerPlanner(
        live, parts, live_keys, decision.restores, decision.rows.changes, options.keep_hyperparameters
    )
    if options.weights_only:
        return planner, []
    found = [*planner.misfits(stored), *unpassed(job, live, stored, decision.report)]
    misfits = collective.gather_broadcast(
        found, lambda everyone: list(dict.fromkeys(m for each in everyone for m in each))
    )
    settle(misfits, decision.restores, options, decision.report)
    return planner, [each.part for each in misfits if each.part]


def _plan(
    collective: Collective,
    job: TrainingJob,
    live: LiveModel,
    views: Sequence[SchedulerView],
    stored: Mapping[str, StoredEntry],
    decision: _Decision,
    options: LoadOptions,
) -> tuple[ReadPlan, _Findings]:
    plan = ReadPlan(after_reading=list(live.after_load))
    for key, each in ((key, each) for key, each in live.entries.items() if key in stored):
        first, restore = len(plan.requests), decision.restores.get(key, RestorePlan())
        each.plan_reads(stored[key], restore.restore, decision.rows.changes.get(key), plan)
        if restore.restore and restore.reset:
            plan.cleared.update(range(first + len(each.shards), len(plan.requests)))
    planner = StatePlanner(collective, decision.state, job, options, decision.rows, plan)
    planner.plan_shards(live, stored, decision.restores)
    model_keys = planner.plan_model(live, decision.record.extra_state, decision.pairing)
    for scheduler, scheduler_plan, view in zip(job.schedulers, decision.schedulers, views, strict=False):
        plan.objects.append(
            partial(schedulers.restore, scheduler, schedulers.state_for(scheduler_plan, view))
        )
    planner.plan_objects()
    return plan, _Findings(plan.evictions, model_keys, planner.report)


def _move_by_id(collective: Collective, plan: ReadPlan, rows: RowPlan, planner: RowPlanner | None) -> None:
    """Collective. Rank 0 has looked the ids up, and tells each rank of its own rows."""
    if not any(change.table for change in rows.changes.values()):
        return
    shards: dict[str, list[Any]] = {}
    for index, table in plan.by_id.items():
        shards.setdefault(table, []).extend(plan.requests[index].shards)
    spans = {table: row_span(each) for table, each in shards.items()}
    moves = collective.gather_scatter(spans, lambda everyone: planner.moves_for(everyone) if planner else [])
    for index, table in plan.by_id.items():
        plan.requests[index] = plan.requests[index].only(moves[table])


def _check_findings(options: LoadOptions, everyone: list[_Findings]) -> LoadReport:
    report = LoadReport(path=None)
    check_model_keys([findings.model_keys for findings in everyone], options, report)
    evictions = _check_evictions(options, [findings.evictions for findings in everyone])
    report.converted, report.warnings = evictions, list(evictions)
    add_findings(report, (findings.report for findings in everyone))
    reached(Stage.LOAD_CHECKED)
    return report


def _check_evictions(options: LoadOptions, everyone: list[dict[tuple[str, int], int]]) -> list[Note]:
    by_shard = {shard: count for counts in everyone for shard, count in counts.items()}  # replicas count once
    totals: Counter[str] = Counter()
    for (key, _), count in by_shard.items():
        totals[key] += count
    for key, count in (+totals).items():
        if not options.evict:
            message = f"{count:,} ids do not fit in the shards that now own them"
            raise MismatchError(f"{message}; add rows, or pass evict=True to drop the least used", table=key)
    return [Note(key, f"{count:,} of its least used ids were evicted") for key, count in (+totals).items()]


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
        run_requests(plan.requests, store)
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
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if restores and hasattr(each, "post_load_state_dict"):
            each.post_load_state_dict()
    for _, adapter, restore in restores:
        adapter.set_hyperparameters(restore.hyperparameters)
    optimizers.apply()
    for load_object in plan.objects:
        load_object()


def _schedulers_in_metadata(
    job: TrainingJob, live: LiveModel, options: LoadOptions, report: LoadReport
) -> list[bool]:
    if not live.optimizers or job.schedulers or options.weights_only:
        return []
    fused = [job.model.fused_optimizer] if hasattr(job.model, "fused_optimizer") else []
    return schedulers.fits_by_position(
        report.metadata, live.optimizers + fused, not options.keep_hyperparameters
    )


def _check_schedulers_in_metadata(everyone: list[list[bool]]) -> list[Note]:
    """Each rank needs a state that fits, and each state a rank: the user may have gathered one per rank."""
    if not everyone[0] or (all(map(any, everyone)) and all(map(any, zip(*everyone, strict=True)))):
        return []
    text = (
        "it holds a scheduler's state, but the parameter groups have changed, so load_state_dict() would "
        "give them the wrong rates; pass scheduler= to save and load instead"
    )
    return [Note("metadata", text)]
