"""Rank 0's part in a load, and what the ranks send it and get back."""

import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple

from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import FILES_OF_AN_ENTRY, StoredEntry, Tree, open_with_hints
from embzarr.errors import MismatchError, raise_first
from embzarr.format.entries import DENSE, OPTIMIZER_PREFIX, TABLES
from embzarr.format.root import Listing, RunRecord, check_keys
from embzarr.format.state import SCHEDULERS
from embzarr.messages import Note
from embzarr.parallel import map_in_order
from embzarr.rows.id_index import IndexedIds
from embzarr.stages import Stage, reached
from embzarr.storage.base import Store
from embzarr.torch.live import ids, labels, schedulers
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.ids import Digests, Followers
from embzarr.torch.live.job import Job
from embzarr.torch.live.labels import Label
from embzarr.torch.live.schedulers import SchedulerPlan, SchedulerView
from embzarr.torch.live.staging import RowMoves
from embzarr.torch.loading import by_position, matching
from embzarr.torch.loading.by_position import Layout, Position
from embzarr.torch.loading.following import Following
from embzarr.torch.loading.matching import Pairing
from embzarr.torch.loading.optimizers import Misfit, RestorePlan, plan_restores
from embzarr.torch.loading.rows import RowPlan, RowPlanner
from embzarr.torch.loading.shared_reads import ColumnRequest, SharedRead, group_column_requests
from embzarr.torch.loading.state import ModelKeys, check_model_keys, match_names
from embzarr.torch.options import LoadOptions
from embzarr.torch.ranks.collective import Collective, check_same_arguments
from embzarr.torch.report import LoadReport, add_findings


class ModelView(NamedTuple):
    """One rank's model, with no memory."""

    entries: list[LiveEntry]
    groups: list[list[str]]
    """The keys in each kernel and parameter group."""
    flexible: list[str]
    """The prefixes of the modules that may take keys and shapes other than their own."""
    other_keys: list[str]
    """Those that are no entry's, and the modules that may have more."""
    schedulers: list[SchedulerView]
    layouts: list[Layout]


class Description(NamedTuple):
    arguments: dict[str, Any]
    ids: Digests
    view: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""


class Decision(NamedTuple):
    """What every rank is told, once the manifests are read."""

    match: "Match"
    restores: Mapping[str, RestorePlan]
    rows: RowPlan


class Match(NamedTuple):
    """What the checkpoint's indexes say of the model."""

    pairing: Pairing
    state: StoredState
    record: RunRecord
    saved_keys: set[str]
    live_keys: set[str]
    schedulers: list[SchedulerPlan]
    positions: dict[str, Position]
    report: LoadReport

    def paired(self, fetched: Mapping[str, StoredEntry]) -> dict[str, StoredEntry]:
        """What to load into each live key."""
        stored = {key: fetched[listing.key] for key, listing in self.pairing.listings.items()}
        for key, position in self.positions.items():
            if not stored[key].entry.optimizer:
                state = fetched[position.listing.key] if position.listing else None
                stored[key] = by_position.with_state_at(stored[key], state, position)
        return stored


class Findings(NamedTuple):
    """What one rank has found while it planned its reads."""

    evictions: dict[tuple[str, int], int]
    model_keys: ModelKeys
    report: LoadReport
    column_requests: list[ColumnRequest]


class Manifests:
    """Each rank reads and checks a share of the entries' manifests, and the sizes of their files."""

    def __init__(self, collective: Collective, weights_only: bool, following: Following | None) -> None:
        self._following = following
        self._rank, self._size, self._weights_only = collective.rank, collective.size, weights_only
        self._shares: dict[int, list[StoredEntry]] = {}

    def fetch(self, tree: Tree, listings: Sequence[Listing]) -> bytes:
        tree.store.await_commit()
        listings = listings[self._rank :: self._size]
        tree = tree.listed(FILES_OF_AN_ENTRY * len(listings))
        share = tree.entries(listings, tree.store.threads_for_small_io)
        if self._weights_only:
            share = [stored.without_optimizer() for stored in share]
        tree.check_sizes(tree.open_all(share))
        self._shares[self._rank] = [stored.without_shards() for stored in share]
        return pickle.dumps(self._shares[self._rank])

    def by_key(self, shares: Sequence[bytes]) -> dict[str, StoredEntry]:
        """No rank unpacks a share twice, or its own."""
        self._shares |= {
            rank: pickle.loads(data) for rank, data in enumerate(shares) if rank not in self._shares
        }
        entries = [stored for share in self._shares.values() for stored in share]
        if self._following:
            entries = list(map(self._following.with_retained_ids, entries))
        return {stored.entry.key: stored for stored in entries}


class Leader:
    """Rank 0's part, with a method for each round."""

    _match: Match
    _rows: RowPlanner
    _ids: dict[str, IndexedIds]
    _followers: Followers

    def __init__(
        self,
        job: Job,
        live: LiveModel,
        store: Store,
        options: LoadOptions,
        manifests: Manifests,
        is_following: bool,
    ) -> None:
        self._job, self._live, self._store = job, live, store
        self._options, self._manifests, self._is_following = options, manifests, is_following
        self._entries: dict[str, LiveEntry] = {}
        """Of all ranks."""
        self._groups: list[list[str]] = []
        self.labels_before: dict[str, Label] = {}

    @property
    def labels_after(self) -> dict[str, Label | None]:
        """Unlike those that the other ranks are told, these hold the ids themselves."""
        return self._rows.labels

    def match(self, everyone: list[Description]) -> tuple[Tree, list[Listing]]:
        """Pair the live entries with those in the indexes. Returns the ones whose manifests are needed."""
        check_same_arguments([description.arguments for description in everyone])
        ids.check_same_ids([description.ids for description in everyone])
        views = [pickle.loads(view) for view in dict.fromkeys(description.view for description in everyone)]
        self._merge(views)
        job, options, entries = self._job, self._options, self._entries
        tree = open_with_hints(self._store)
        record, saved, state = _read_indexes(tree)
        beside_entries = list(dict.fromkeys([*record.extra_state, *state.model_keys()]))
        saved_keys = [*(key for listing in saved for key in listing.keys), *beside_entries]
        other_keys = [key for view in views for key in view.other_keys]
        job.check_skip([*entries, *other_keys, *saved_keys])
        options.check_prefixes(saved_keys)
        self._resolve_ids(other_keys)

        report = LoadReport(path=tree.store.location, step=record.step, metadata=record.metadata)
        report.warnings += [each.note for each in record.lost]
        for key in beside_entries:
            if not options.dense or matching.is_skipped(key, job, options):
                report.skipped.append(Note(key, "not asked for"))
        saved += [listing for key, listing in state.listings.items() if key in entries]
        pairing = matching.match(entries, saved, job, tuple(views[0].flexible), options, report)
        layouts = [] if options.weights_only else views[0].layouts
        positions = by_position.match_positions(
            record.metadata, saved, layouts, entries, options.reset_optimizer
        )
        positions = {key: each for key, each in positions.items() if key in pairing.listings}
        names = match_names(state, job, options, report)
        plans = _plan_schedulers(state, views, pairing, options, report) if SCHEDULERS in names else []
        live_keys = {key for key in entries if not key.startswith(OPTIMIZER_PREFIX)}
        self._match = Match(pairing, state, record, set(saved_keys), live_keys, plans, positions, report)

        hooked_keys = set(pairing.left_to_hooks.values())
        needed = [*pairing.listings.values(), *(listing for listing in saved if listing.key in hooked_keys)]
        needed += [state.listings[key] for name in names for key in state.manifest.keys_of(name)]
        needed += [each.listing for each in positions.values() if each.listing]
        reached(Stage.LOAD_MATCHED)
        return tree, list(dict.fromkeys(needed))

    def _merge(self, views: Sequence[ModelView]) -> None:
        self._groups = [keys for view in views for keys in view.groups]
        for live in (live for view in views for live in view.entries):
            known = self._entries.setdefault(live.entry.key, live).entry
            if (known.shape, known.dtype) != (live.entry.shape, live.entry.dtype):
                raise MismatchError("the ranks disagree on its shape or type", table=known.key)
            if not known.optimizer:
                self._entries[known.key] = live

    def _resolve_ids(self, other_keys: Sequence[str]) -> None:
        job, entries = self._job, [each.entry for each in self._entries.values()]
        self.labels_before = labels.labels_of(job, self._live)
        others = [*job.state, *job.rank_state, *other_keys]
        self._ids, self._followers = ids.by_key(job.ids or job.manager_ids, entries, others)
        if not job.ids:
            self._ids = labels.freshest(self._ids, self.labels_before, job.manager_made_at)

    def decide(self, shares: list[bytes]) -> tuple[list[bytes], Decision]:
        """Where rows go, and what becomes of each optimizer."""
        match, options, entries = self._match, self._options, self._entries
        stored, report = match.paired(self._manifests.by_key(shares)), match.report
        saved = {key: each.entry for key, each in stored.items()}
        for key, entry in saved.items():
            matching.check_encoding(entries[key].entry, entry, options, report)
            matching.check_id_map(entries[key].entry, entry, report)
            report.skipped += [Note(key, f"a model has no place for its column {n!r}") for n in entry.columns]
        is_resume = bool(self._job.manager_made_at)
        self._rows = RowPlanner(
            entries, stored, self.labels_before, options, is_resume, self._is_following, report
        )
        rows = self._rows.plan(self._ids, self._followers)
        restores = plan_restores(entries, saved, self._groups, rows.changes, options, report)
        by_position.report_matches(match.positions, restores, report)
        reached(Stage.LOAD_RESOLVED)
        return shares, Decision(match, restores, rows)

    def unite_misfits(self, everyone: list[list[Misfit]]) -> list[Misfit]:
        return list(dict.fromkeys(misfit for misfits in everyone for misfit in misfits))

    def share_moves(self, everyone: list[dict[str, tuple[int, int]]]) -> list[dict[str, RowMoves]]:
        """Only rank 0 has looked the ids up, so it tells each rank where its own rows come from."""
        return self._rows.moves_for(everyone)

    def check(self, everyone: list[Findings]) -> tuple[LoadReport, list[SharedRead]]:
        """The last refusals. Returns what to add to the report, and the reads that ranks share."""
        report = LoadReport(path=None)
        check_model_keys([findings.model_keys for findings in everyone], self._options, report)
        evictions = _check_evictions(self._options, [findings.evictions for findings in everyone])
        report.converted, report.warnings = evictions, list(evictions)
        add_findings(report, (findings.report for findings in everyone))
        reached(Stage.LOAD_CHECKED)
        requests = [each for findings in everyone for each in findings.column_requests]
        return report, group_column_requests(requests)


def _read_indexes(tree: Tree) -> tuple[RunRecord, list[Listing], StoredState]:
    reads: list[Any] = [
        tree.run,
        partial(tree.index, TABLES),
        partial(tree.index, DENSE),
        partial(StoredState, tree),
    ]
    record, tables, dense, state = map_in_order(call, reads, tree.store.threads_for_small_io)
    if record.base:
        _ = tree.base.by_key  # read once, and sent to all
    raise_first(check_keys([*tables, *dense, *state.listings.values()]))
    return record, tables + dense, state


def _plan_schedulers(
    state: StoredState,
    views: Sequence[ModelView],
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


def _check_evictions(options: LoadOptions, everyone: list[dict[tuple[str, int], int]]) -> list[Note]:
    by_shard = {shard: count for counts in everyone for shard, count in counts.items()}  # replicas count once
    totals: Counter[str] = Counter()
    for (key, _), count in by_shard.items():
        totals[key] += count
    notes = []
    for key, count in totals.items():
        if not count:
            continue
        if not options.evict:
            message = f"{count:,} ids do not fit in the shards that now own them"
            raise MismatchError(f"{message}; add rows, or pass evict=True to drop the least used", table=key)
        notes.append(Note(key, f"{count:,} of its least used ids were evicted"))
    return notes
