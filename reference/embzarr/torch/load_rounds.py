"""The rounds of a collective load. Only the last touches the model."""

import pickle
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch

from embzarr.checkpoint.given_ids import IndexedIds
from embzarr.checkpoint.state import RankValues, StoredState
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError, MismatchError, UsageError, raise_first
from embzarr.format.entries import DENSE, TABLES
from embzarr.format.root import Listing, check_keys
from embzarr.format.state import SCHEDULERS
from embzarr.messages import Note, Stopwatch, log
from embzarr.parallel import map_in_order
from embzarr.stages import Stage, reached
from embzarr.storage import open_store
from embzarr.storage.base import Store
from embzarr.torch import ids, matching, schedulers
from embzarr.torch.collective import Collective, check_same_arguments
from embzarr.torch.history import Held, LastLoad, check_since, held_after, last_loads, narrowed
from embzarr.torch.job import TrainingJob
from embzarr.torch.live import LiveEntry, LiveModel, ReadPlan
from embzarr.torch.matching import LoadOptions, Pairing
from embzarr.torch.model import discover
from embzarr.torch.report import LoadReport, add_findings
from embzarr.torch.resume import RestorePlan, plan_restores
from embzarr.torch.schedulers import SchedulerPlan, SchedulerView
from embzarr.torch.shards import row_span
from embzarr.torch.shared_reads import SharedRead, SharedReads, Want, group_wants
from embzarr.torch.staging import RowMoves, run_requests
from embzarr.torch.state_loader import ModelKeys, StatePlanner, check_model_keys, match_names
from embzarr.torch.tensors import on_host

_OVERWRITTEN = "the model is now partly overwritten, so load another checkpoint before using it"


class _ModelView(NamedTuple):
    """One rank's model, with no memory."""

    entries: list[LiveEntry]
    groups: list[list[str]]
    """The keys in each kernel and parameter group."""
    flexible: list[str]
    """The prefixes of the modules that may take keys and shapes other than their own."""
    other_keys: list[str]
    schedulers: list[SchedulerView]


class _Description(NamedTuple):
    arguments: dict[str, Any]
    ids: dict[str, str]
    view: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""


class _Match(NamedTuple):
    """What only rank 0 holds."""

    entries: dict[str, LiveEntry]
    """Of all ranks."""
    groups: list[list[str]]
    to_fetch: list[Listing]
    ids: dict[str, IndexedIds]
    decision: "_Decision"


class _Decision(NamedTuple):
    pairing: Pairing
    state: StoredState
    extra_state: Mapping[str, Any]
    schedulers: list[SchedulerPlan]
    restores: dict[str, RestorePlan]
    with_ids: tuple[str, ...]
    report: LoadReport


class _Findings(NamedTuple):
    """What one rank has found while it planned its reads."""

    evictions: dict[tuple[str, int], int]
    model_keys: ModelKeys
    report: LoadReport


def load_checkpoint(
    collective: Collective, store: Store, job: TrainingJob, options: LoadOptions, embeddings_are_tables: bool
) -> LoadReport:
    """Runs on every rank. The caller emits the report's warnings."""
    try:
        with collective.sharing_errors():
            return _load(collective, store, job, options, embeddings_are_tables)
    except BaseException as error:
        if not isinstance(error, UsageError) and (last := last_loads.get(job.model)):
            last.held = None
        raise


def _load(
    collective: Collective, store: Store, job: TrainingJob, options: LoadOptions, embeddings_are_tables: bool
) -> LoadReport:
    watch = Stopwatch()
    choices = {name: value for name, value in vars(options).items() if name != "since"}
    choices |= {
        "skip": job.skip,
        "ids": ids.digests(job.ids),
        "having an optimizer": job.optimizer is not None,
    }
    before = (
        check_since(job.model, open_store(options.since), choices, not collective.rank)
        if options.since
        else {}
    )
    live = discover(job, collective.size, embeddings_are_tables=embeddings_are_tables, loading=True)
    matches: list[_Match] = []

    def match(everyone: list[_Description]) -> tuple[Tree, list[Listing]]:
        check_same_arguments([description.arguments for description in everyone])
        ids.check_same_ids([description.ids for description in everyone])
        views = [pickle.loads(view) for view in dict.fromkeys(description.view for description in everyone)]
        matches.append(_match(tree := Tree(store), views, job, options))
        reached(Stage.LOAD_MATCHED)
        return tree, matches[0].to_fetch

    def resolve(shares: list[bytes]) -> tuple[list[bytes], _Decision]:
        _unpack(shares, fetched)
        decision = _resolve(matches[0], _by_key(fetched), options, job.optimizer is not None)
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
    stored = {key: by_key[listing.key] for key, listing in decision.pairing.listings.items()}
    moves = _moves_by_id(collective, live, stored, decision, matches[0] if matches else None)
    plan, findings, held = _plan(collective, job, live, views, stored, decision, options, moves, before)
    shared = SharedReads(collective, store, plan.requests, stored.values())
    found, groups = collective.gather_broadcast((findings, shared.wants), check)
    plan.requests = shared.take_over(groups)
    watch.lap("check")

    last_loads.pop(job.model, None)
    try:
        _apply(store, live, job.optimizer, stored, decision.restores, plan, shared)
    except CheckpointError as error:
        error.message += f"; {_OVERWRITTEN}"
        raise
    except BaseException as error:
        error.add_note(_OVERWRITTEN)
        raise
    report = decision.report
    add_findings(report, [found])
    report.warnings += [note for notes in plan.warnings for note in notes()]
    report.rank_state = {
        name: RankValues(decision.state, name, on_host) for name in decision.state.manifest.rank_values
    }
    fits = _schedulers_in_metadata(job, live, options, report)
    report.warnings += collective.gather_broadcast(fits, _check_schedulers_in_metadata)
    watch.lap("read")
    last_loads[job.model] = LastLoad(
        store.location, tree.root.save_id, options.tables is None and options.dense, choices, held
    )
    if not collective.rank:
        opened = (each for stored in by_key.values() for each in (stored, stored.base) if each)
        files = (
            file for each in opened for reader in each.readers.values() for file in reader.manifest.files
        )
        log.info("loaded %s: %s bytes in %s", store.location, f"{sum(file.size for file in files):,}", watch)
    return report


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
    view = _ModelView(entries, list(groups.values()), flexible, [*live.extra_state, *live.skipped], views)
    arguments = {"path": store.location} | vars(options) | job.arguments
    arguments |= {"tables": options.tables and set(options.tables), "rename": dict(options.rename)}
    return _Description(arguments, ids.digests(job.ids), pickle.dumps(view))


def _match(tree: Tree, views: Sequence[_ModelView], job: TrainingJob, options: LoadOptions) -> _Match:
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
    new_ids = ids.by_key(job.ids, (each.entry for each in entries.values()))
    pairing = matching.match(entries, saved, job, tuple(views[0].flexible), new_ids, options, report)
    new_ids = {key: each for key, each in new_ids.items() if key in pairing.listings}
    names = match_names(state, job, options, report)
    plans = _plan_schedulers(state, views, pairing, options, report) if SCHEDULERS in names else []

    hooked_keys = set(pairing.left_to_hooks.values())
    to_fetch = [*pairing.listings.values(), *(listing for listing in saved if listing.key in hooked_keys)]
    to_fetch += [state.listings[key] for name in names for key in state.manifest.keys_of(name)]
    decision = _Decision(pairing, state, run.extra_state, plans, {}, tuple(new_ids), report)
    groups = [keys for view in views for keys in view.groups]
    return _Match(entries, groups, list(dict.fromkeys(to_fetch)), new_ids, decision)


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


def _resolve(
    match: _Match, stored: Mapping[str, StoredEntry], options: LoadOptions, training: bool
) -> _Decision:
    report = match.decision.report
    saved = {key: stored[listing.key].entry for key, listing in match.decision.pairing.listings.items()}
    for key, entry in saved.items():
        matching.check_encoding(match.entries[key].entry, entry, options, report)
        matching.check_id_map(match.entries[key].entry, entry, report)
    return match.decision._replace(
        restores=plan_restores(match.entries, saved, match.groups, options, training, report)
    )


def _moves_by_id(
    collective: Collective,
    live: LiveModel,
    stored: Mapping[str, StoredEntry],
    decision: _Decision,
    match: _Match | None,
) -> dict[str, RowMoves]:
    """Rank 0 looks the ids up, a table at a time, and tells each rank of its own rows."""
    moves: dict[str, RowMoves] = {}
    counts = {}
    for key in decision.with_ids:
        arrays = live.entries[key].arrays.values() if key in live.entries else ()
        span = row_span(shard for shards in arrays for shard in shards)
        look_up = partial(ids.look_up, match.ids[key] if match else None, stored[key], key)
        found, counts[key] = collective.gather_scatter(span, look_up)
        moves |= {key: found} if found else {}
        if counts[key].new and not counts[key].kept:
            decision.report.warnings.append(
                Note(key, "none of its ids is in the checkpoint, so no row was loaded")
            )
    decision.report.ids = counts
    return moves


def _plan(
    collective: Collective,
    job: TrainingJob,
    live: LiveModel,
    views: Sequence[SchedulerView],
    stored: Mapping[str, StoredEntry],
    decision: _Decision,
    options: LoadOptions,
    moves: Mapping[str, RowMoves],
    before: Mapping[Hashable, Held],
) -> tuple[ReadPlan, _Findings, dict[Hashable, Held]]:
    plan, restores = ReadPlan(after_reading=list(live.after_load)), decision.restores
    held: dict[Hashable, Held] = {}
    hooked = tuple(each.prefix for each in live.hooked)  # a hook may change values after they are read
    for key, each in ((key, each) for key, each in live.entries.items() if key in stored):
        first, restore = len(plan.requests), restores.get(key, RestorePlan())
        each.plan_reads(stored[key], restore.restore, plan)
        requests = plan.requests[first:]
        if key in moves:
            restore.reset |= restore.restore  # for the new ids
            height = stored[key].entry.shape[0]
            requests = [r.only(moves[key]) if r.source.shape[0] == height else r for r in requests]
        if not key.startswith(hooked) and not (
            restore.restore and restore.reset and len(requests) > len(each.shards)
        ):
            held |= (after := held_after(requests))
            requests = [narrowed(request, before, after) for request in requests] if before else requests
        plan.requests[first:] = requests
    planner = StatePlanner(collective, decision.state, job, options, plan)
    model_keys = planner.plan_model(live, decision.extra_state, decision.pairing)
    for scheduler, scheduler_plan, view in zip(job.schedulers, decision.schedulers, views, strict=False):
        plan.objects.append(
            partial(schedulers.restore, scheduler, schedulers.state_for(scheduler_plan, view))
        )
    planner.plan_objects()
    return plan, _Findings(plan.evictions, model_keys, planner.report), held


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
def _apply(
    store: Store,
    live: LiveModel,
    optimizer: Any,
    stored: Mapping[str, StoredEntry],
    plans: Mapping[str, RestorePlan],
    plan: ReadPlan,
    shared: SharedReads,
) -> None:
    restores = [
        (key, each.optimizer, plans[key])
        for key, each in live.entries.items()
        if each.optimizer and key in plans
    ]
    try:
        shared.run(first=[adapter.reset for _, adapter, restore in restores if restore.reset])
        run_requests(plan.requests, store)
    finally:
        for hook in plan.after_reading:
            hook()
    for key, adapter, restore in restores:
        adapter.install_state(stored[key].entry.optimizer if restore.restore else None, restore.step)
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if restores and hasattr(each, "post_load_state_dict"):
            each.post_load_state_dict()
    for _, adapter, restore in restores:
        adapter.set_hyperparameters(restore.hyperparameters)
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
