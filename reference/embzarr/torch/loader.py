"""`load`, and the rounds of a collective load. Only the last touches the model."""

import pickle
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError, MismatchError, raise_first
from embzarr.format.entries import TableEntry, sharding_of_type
from embzarr.format.root import Listing, check_keys
from embzarr.messages import Note
from embzarr.parallel import run_tasks
from embzarr.stages import Stage, reached
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store
from embzarr.torch import matching
from embzarr.torch.call import collective_call
from embzarr.torch.collective import DEFAULT_TIMEOUT, Collective, check_same_arguments
from embzarr.torch.live import LiveEntry, LiveModel, ReadPlan
from embzarr.torch.matching import LoadOptions
from embzarr.torch.model import discover
from embzarr.torch.report import LoadReport, emit_warnings
from embzarr.torch.resume import RestorePlan, plan_restores
from embzarr.torch.staging import run_requests

_OVERWRITTEN = "the model is now partly overwritten, so load another checkpoint before using it"


@dataclass(frozen=True)
class Loader:
    """`embzarr.torch` and `embzarr.torchrec` export the method of one each."""

    embeddings_are_tables: bool

    def load(
        self,
        path: Location,
        model: nn.Module,
        optimizer: Any = None,
        *,
        tables: Iterable[str] | None = None,
        dense: bool = True,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        weights_only: bool = False,
        reset_optimizer: bool = False,
        keep_hyperparameters: bool = False,
        cast: bool = False,
        grow: bool = False,
        evict: bool = False,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> LoadReport:
        """Load a checkpoint in place, under any plan and world size. Every rank must call this alike.

        All that manifests and file sizes can show is checked before the model is touched.

        Args:
            tables: Load only these of the model's tables, by key or short name.
            dense: Load the parameters and buffers that are not tables.
            rename: Maps a saved key or short name to the model's.
            strict: Refuse if either side has an entry that the other lacks.
            weights_only: Leave every optimizer as it is.
            reset_optimizer: Start an entry's optimizer afresh where the saved one does not fit it.
            keep_hyperparameters: Restore state and step, but keep the live lr, eps, betas and so on.
            cast: Convert values to the model's types.
            grow: Fill the first rows of a table that has more rows than were saved.
            evict: Drop the least used ids of a managed-collision table where a shard has no room for them.
            timeout: The longest wait for another rank, in seconds.
        """
        with collective_call(model, process_group, timeout) as collective:
            options = LoadOptions(
                tables=None if tables is None else (tables,) if isinstance(tables, str) else tuple(tables),
                dense=dense,
                rename=rename or {},
                strict=strict,
                weights_only=weights_only,
                reset_optimizer=reset_optimizer,
                keep_hyperparameters=keep_hyperparameters,
                cast=cast,
                grow=grow,
                evict=evict,
            )
            store = open_store(path)
            live = discover(
                model,
                optimizer,
                collective.size,
                embeddings_are_tables=self.embeddings_are_tables,
                tables_only=not dense,
            )
            report = _read_checkpoint(collective, store, live, optimizer, options)
        emit_warnings(report)
        return report


class _Description(NamedTuple):
    arguments: dict[str, Any]
    model: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""


class _Match(NamedTuple):
    """What only rank 0 holds."""

    entries: dict[str, LiveEntry]
    """Of all ranks, with no memory."""
    groups: list[list[str]]
    """The keys in each kernel and parameter group of every rank."""
    listings: dict[str, Listing]
    """By live key."""
    extra_state: Mapping[str, Any]
    report: LoadReport


class _Decision(NamedTuple):
    shares: list[bytes]
    """What each rank fetched, still pickled, as no rank need unpack its own."""
    saved_keys: dict[str, str]
    """By live key."""
    restores: dict[str, RestorePlan]
    extra_state: Mapping[str, Any]
    report: LoadReport


def _read_checkpoint(
    collective: Collective, store: Store, live: LiveModel, optimizer: Any, options: LoadOptions
) -> LoadReport:
    matches: list[_Match] = []

    def match(everyone: list[_Description]) -> tuple[Tree, list[Listing]]:
        check_same_arguments([description.arguments for description in everyone])
        tree = Tree(store)
        matches.append(_match(tree, [description.model for description in everyone], options))
        reached(Stage.LOAD_MATCHED)
        return tree, list(dict.fromkeys(matches[0].listings.values()))

    def resolve(shares: list[bytes]) -> _Decision:
        _unpack(shares, fetched)
        decision = _resolve(matches[0], shares, _by_key(fetched), options, optimizer is not None)
        reached(Stage.LOAD_RESOLVED)
        return decision

    for check in live.before_load:
        check()
    tree, listings = collective.gather_broadcast(_describe(store, live, options), match)

    tree.store.await_commit()
    fetched = {collective.rank: _fetch(tree, listings[collective.rank :: collective.size], options)}
    decision = collective.gather_broadcast(pickle.dumps(fetched[collective.rank]), resolve)

    _unpack(decision.shares, fetched)
    by_key = _by_key(fetched)
    stored = {key: by_key[saved_key] for key, saved_key in decision.saved_keys.items()}
    plan = _plan_reads(live, stored, decision.restores)
    evictions = collective.gather_broadcast(plan.evictions, partial(_check_evictions, options))

    try:
        _apply(store, live, optimizer, stored, decision, plan)
    except CheckpointError as error:
        error.message += f"; {_OVERWRITTEN}"
        raise
    except BaseException as error:
        error.add_note(_OVERWRITTEN)
        raise
    report = decision.report
    report.converted += evictions
    report.warnings += evictions + [note for notes in plan.warnings for note in notes()]
    collective.barrier()
    return report


def _describe(store: Store, live: LiveModel, options: LoadOptions) -> _Description:
    entries = []
    groups: dict[object, list[str]] = {}
    for key, each in live.entries.items():
        entries.append(captured := each.captured())
        captured.arrays = {}
        for group in each.optimizer.groups if each.optimizer else ():
            groups.setdefault(group, []).append(key)
    arguments = {"path": store.location} | vars(options)
    arguments |= {"tables": options.tables and set(options.tables), "rename": dict(options.rename)}
    return _Description(arguments, pickle.dumps((entries, list(groups.values()), list(live.extra_state))))


def _match(tree: Tree, models: Sequence[bytes], options: LoadOptions) -> _Match:
    entries: dict[str, LiveEntry] = {}
    groups: list[list[str]] = []
    extra_keys: dict[str, None] = {}
    for their_entries, their_groups, their_extra_keys in map(pickle.loads, dict.fromkeys(models)):
        groups += their_groups
        extra_keys |= dict.fromkeys(their_extra_keys)
        for live in their_entries:
            known = entries.setdefault(live.entry.key, live).entry
            if (known.shape, known.dtype) != (live.entry.shape, live.entry.dtype):
                raise MismatchError("the ranks disagree on its shape or type", table=known.key)
            if not known.optimizer:
                entries[known.key] = live

    run, saved = tree.run(), tree.listings()
    raise_first(check_keys(saved))
    report = LoadReport(path=tree.store.location, step=run.step, metadata=run.metadata)
    listings = matching.match(entries, saved, options, report)
    extra_state = matching.match_extra_state(list(extra_keys), run.extra_state, options, report)
    return _Match(entries, groups, listings, extra_state, report)


def _fetch(tree: Tree, listings: Sequence[Listing], options: LoadOptions) -> list[StoredEntry]:
    """Read and check this rank's share of the manifests, and the sizes of their files."""
    threads = tree.store.threads_for_small_io
    share = tree.entries(listings, threads)
    for stored in share:
        if options.weights_only:
            stored.entry = replace(stored.entry, optimizer=None)
        if isinstance(stored.entry, TableEntry):  # the list of its shards is large, and of no use to a load
            stored.entry = replace(stored.entry, sharding=sharding_of_type(stored.entry.sharding.type))
    tree.open_arrays([(stored, name) for stored in share for name in stored.entry.arrays], threads)
    readers = [reader for stored in share for reader in stored.readers.values()]
    run_tasks(
        (partial(r.check_size, file) for r in readers for file in range(len(r.manifest.files))), threads
    )
    return share


def _unpack(shares: list[bytes], fetched: dict[int, list[StoredEntry]]) -> None:
    fetched |= {rank: pickle.loads(data) for rank, data in enumerate(shares) if rank not in fetched}


def _by_key(fetched: Mapping[int, list[StoredEntry]]) -> dict[str, StoredEntry]:
    return {stored.entry.key: stored for share in fetched.values() for stored in share}


def _resolve(
    match: _Match,
    shares: list[bytes],
    stored: Mapping[str, StoredEntry],
    options: LoadOptions,
    training: bool,
) -> _Decision:
    saved_keys = {key: listing.key for key, listing in match.listings.items()}
    saved = {key: stored[saved_key].entry for key, saved_key in saved_keys.items()}
    for key, entry in saved.items():
        matching.check_encoding(match.entries[key].entry, entry, options, match.report)
        matching.check_id_map(match.entries[key].entry, entry, match.report)
    restores = plan_restores(match.entries, saved, match.groups, options, training, match.report)
    return _Decision(shares, saved_keys, restores, match.extra_state, match.report)


def _plan_reads(
    live: LiveModel, stored: Mapping[str, StoredEntry], restores: Mapping[str, RestorePlan]
) -> ReadPlan:
    plan = ReadPlan(after_reading=list(live.after_load))
    for key, each in live.entries.items():
        if key in stored:
            each.plan_reads(stored[key], key in restores and restores[key].restore, plan)
    return plan


def _check_evictions(options: LoadOptions, everyone: list[dict[tuple[str, int], int]]) -> list[Note]:
    by_shard = {shard: count for counts in everyone for shard, count in counts.items()}  # replicas count once
    totals: Counter[str] = Counter()
    for (key, _), count in by_shard.items():
        totals[key] += count
    for key, count in (+totals).items():
        if not options.evict:
            message = f"{count:,} ids do not fit in the shards that now own them"
            raise MismatchError(f"{message}; add rows, or pass evict=True to drop the least used", table=key)
    reached(Stage.LOAD_CHECKED)
    return [Note(key, f"{count:,} of its least used ids were evicted") for key, count in (+totals).items()]


@torch.no_grad()
def _apply(
    store: Store,
    live: LiveModel,
    optimizer: Any,
    stored: Mapping[str, StoredEntry],
    decision: _Decision,
    plan: ReadPlan,
) -> None:
    restores = [
        (key, each.optimizer, decision.restores[key])
        for key, each in live.entries.items()
        if each.optimizer and key in decision.restores
    ]
    for _, adapter, restore in restores:
        if restore.reset:
            adapter.reset()
    try:
        run_requests(plan.requests, store.threads, store.threads_for_small_io)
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
    for key, module in live.extra_state.items():
        if key in decision.extra_state:
            module.set_extra_state(decision.extra_state[key])
