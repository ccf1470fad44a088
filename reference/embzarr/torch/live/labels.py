"""Which id each row of a live table has. Loads and saves learn it, and it stays with the table's module."""

import itertools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from embzarr.checkpoint.pairing import Catalog, ids_by_key
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import UsageError
from embzarr.format.entries import STATE_PREFIX, TABLES, Entry
from embzarr.format.geometry import Box
from embzarr.format.names import is_copy_of_key
from embzarr.format.row_space import KEY_ROWS, KEYS, IdsRecord
from embzarr.format.state import MODEL, OWN_PREFIX
from embzarr.messages import log
from embzarr.rows.given_ids import check_count
from embzarr.rows.id_index import IndexedIds
from embzarr.storage.base import Store
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.ids import (
    Digests,
    Followers,
    Ids,
    by_key,
    check_same_ids,
    checked_form,
    digests,
    follows_itself,
    indexed,
)
from embzarr.torch.live.job import Job
from embzarr.torch.live.shards import LocalShard

L = TypeVar("L", "Label", "Label | None")

_clock = itertools.count(1)


def now() -> int:
    """Orders the moments at which ids were given."""
    return next(_clock)


@dataclass
class Label:
    record: IdsRecord | None = None
    """None for an entry that follows a table, or whose ids were dropped on purpose."""
    ids: IndexedIds | None = None
    """Rank 0 holds them, as does any rank that has passed them."""
    follows: str | None = None
    given_at: int = 0
    """When the program gave or saved them. 0 if a load took them from its checkpoint."""
    saved_in: tuple[Store, str] | None = None
    """A checkpoint and a key, from which a rank that does not hold them can read them."""
    is_torn: bool = False
    """A load that was changing them has failed."""

    @classmethod
    def given(cls, ids: IndexedIds, at: int) -> "Label":
        return cls(ids.record, ids, given_at=at)


class _Kept(NamedTuple):
    label: Label
    leader: tuple[int, str] | None
    """As the owner of the table that it follows, since a key depends on which module is the model."""


_kept: "weakref.WeakKeyDictionary[nn.Module, dict[str, _Kept]]" = weakref.WeakKeyDictionary()
_unresolved: "weakref.WeakKeyDictionary[nn.Module, Mapping[str, Any]]" = weakref.WeakKeyDictionary()
"""By model, the ids that `relabel` has been given and that no save or load has accepted yet."""


def relabel(model: nn.Module, ids: Any) -> None:
    """The next save or load reads them, so that a step that is not due costs nothing."""
    ids = checked_form(ids)
    earlier = {name: each for name, each in _unresolved.get(model, {}).items() if name not in ids}
    _unresolved[model] = {**earlier, **ids}


def _relabelled(model: nn.Module) -> Ids:
    """If they are refused, so is every later save, until it is given others."""
    _unresolved[model] = ids = indexed(_unresolved.get(model))
    return ids


def labels_of(job: Job, live: LiveModel) -> dict[str, Label]:
    """By key."""
    owners = {key: each.owner for key, each in live.entries.items() if each.owner}
    keys = {(id(module), name): key for key, (module, name) in owners.items()}
    labels = {}
    for key, (module, name) in owners.items():
        label, leader = _kept.get(module, {}).get(name, (None, None))
        if label and (not leader or leader in keys):
            label.follows = keys[leader] if leader else None
            labels[key] = label
    if passed := _relabelled(live.module):
        try:
            _take_passed(labels, passed, job, live)
        except UsageError:
            _unresolved[live.module] = _mendable(passed, job, live)
            raise
        del _unresolved[live.module]
        keep(live, labels)
    return labels


def _mendable(refused: Ids, job: Job, live: LiveModel) -> Ids:
    """Without the faults that no later ids could replace: an unknown name, or a table's second name."""
    entries = [each.entry for each in live.entries.values()]
    names: dict[str, str] = {}
    for name in refused:
        with suppress(UsageError):
            resolved({name: None}, job, live)
            names |= ids_by_key({name: name}, entries)
    return {name: refused[name] for name in names.values()}


def keep(live: LiveModel, labels: Mapping[str, Label | None]) -> None:
    for key, label in labels.items():
        owner = _owner_of(live, key)
        if not owner:
            continue
        module, name = owner
        _kept.get(module, {}).pop(name, None)
        if label and not label.follows:
            _kept.setdefault(module, {})[name] = _Kept(label, None)
        elif label and (leader := _owner_of(live, label.follows)):
            _kept.setdefault(module, {})[name] = _Kept(label, (id(leader[0]), leader[1]))


def _owner_of(live: LiveModel, key: str | None) -> tuple[nn.Module, str] | None:
    return live.entries[key].owner if key in live.entries else None


def _source_of(labels: Mapping[str, Label], key: str) -> Label:
    """The label that has the entry's ids: its leader's, or else its own."""
    return labels.get(labels.get(key, Label()).follows or key, Label())


def resolved(ids: Ids, job: Job, live: LiveModel) -> tuple[dict[str, IndexedIds], Followers]:
    others = [*job.state, *job.rank_state, *live.other_keys]
    return by_key(ids, [each.entry for each in live.entries.values()], others)


def _links(followers: Followers, own: Mapping[str, IndexedIds], live: LiveModel) -> dict[str, str | None]:
    """For each entry that is named, the table that it follows."""
    links: dict[str, str | None] = {}
    if not followers.rules:
        return links
    for key, each in live.entries.items():
        entry, keys = each.entry, (key, *each.entry.aliases)
        leaders = None if key in own or entry.row_space.has_slots else followers.leaders_of(keys)
        if leaders is None or key in leaders:
            continue
        fitting = [name for name in leaders if live.entries[name].entry.shape[:1] == entry.shape[:1]]
        if leaders and not fitting and followers.names(keys):
            raise cannot_follow(entry, live.entries[leaders[0]].entry)
        if fitting or not leaders:
            links[key] = fitting[0] if len(fitting) == 1 else None
    return links


def cannot_follow(entry: Entry, leader: Entry) -> UsageError:
    message = f"it has the shape {entry.shape}, so its first axis cannot follow the {leader.shape[0]:,} rows"
    return UsageError(f"{message} of {leader.key!r}", table=entry.key)


def _take_passed(labels: dict[str, Label], passed: Ids, job: Job, live: LiveModel) -> Followers:
    own, followers = resolved(passed, job, live)
    links = _links(followers, own, live)
    unnamed = {key: label for key, label in labels.items() if key not in own and key not in links}
    for key, ids in own.items():
        _check_twins(key, ids, unnamed, labels, live)
    for key, leader in links.items():
        if leader or followers.names([key]) or labels.get(key, Label()).follows:
            labels[key] = Label(follows=leader, given_at=now())
    labels |= {key: Label.given(ids, now()) for key, ids in own.items()}
    return followers


def _check_twins(
    key: str, ids: IndexedIds, unnamed: Mapping[str, Label], labels: Mapping[str, Label], live: LiveModel
) -> None:
    """Two tables with the same ids may share a vocabulary, or may both just count from 0."""
    if (old := labels.get(key, Label()).ids) is None:
        return
    for other, label in unnamed.items():
        is_twin = label.record == old.record and _rows(live, other) == _rows(live, key)
        if is_twin and not _extends(ids, old):
            raise UsageError(
                f"it had the same ids as {key!r}, whose rows ids= gives to others; name it too, "
                f"as in {other!r}: {key!r}, or give it the ids that it has",
                table=other,
            )


def _rows(live: LiveModel, key: str) -> int:
    return live.entries[key].entry.height


def _extends(new: IndexedIds, old: IndexedIds) -> bool:
    """Whether each of the old ids is in the same row among the new."""
    if new.record == old.record or not old.record.count:
        return True
    if new.record.are_strings != old.record.are_strings or len(new) < len(old):
        return False
    if new.record.type != old.record.type and old.arrays[KEYS][0] < 0:  # the same bits, but another id
        return False
    keys, rows = np.zeros(len(new), np.int64), old.arrays[KEY_ROWS]
    keys[new.arrays[KEY_ROWS]] = new.arrays[KEYS]
    return bool(new.present(len(old))[rows].all() and (keys[rows] == old.arrays[KEYS]).all())


def _take_managers(labels: dict[str, Label], job: Job, live: LiveModel) -> Followers:
    """A manager's own ids never move an id to another row, as no load has moved its values there."""
    own, followers = resolved(job.manager_ids, job, live)
    for key, ids in own.items():
        label = labels.get(key, Label())
        if label.is_torn or label.given_at > job.manager_made_at:
            continue
        source = _source_of(labels, key)
        held = ids if source.record in (None, ids.record) else _ids_of(source, key)
        if _extends(ids, held):
            labels[key] = Label.given(ids, job.manager_made_at)
        elif not _extends(held, ids):
            log.warning(
                "%r keeps the ids of its last load or save, and not the manager's; restore() or "
                "load(ids=) moves rows to other ids, and save(ids=) relabels them",
                key,
            )
    for key, leader in _links(followers, own, live).items():
        label = labels.get(key, Label())
        is_same = label.record and label.record == labels.get(leader or "", Label()).record
        if leader and (key not in labels or is_same):
            labels[key] = Label(follows=leader)
    return followers


def current(job: Job, live: LiveModel) -> tuple[dict[str, Label], Followers]:
    """As a save would store them, and what the call says of the entries that follow them."""
    labels = labels_of(job, live)
    followers = _take_managers(labels, job, live)
    followers.rules |= _take_passed(labels, job.ids, job, live).rules
    for key, label in labels.items():
        if label.follows:
            label.follows = _last_leader(key, labels)
    return labels, followers


def _last_leader(key: str, labels: Mapping[str, Label]) -> str:
    """One call may name a leader that an earlier call has made a follower."""
    chain = [key]
    while leader := labels.get(chain[-1], Label()).follows:
        if leader in chain:
            raise follows_itself(leader)
        chain.append(leader)
    return chain[-1]


@dataclass
class LabelChoice:
    """In one round, rank 0 decides what a save stores, and every rank keeps that."""

    job: Job
    live: LiveModel
    is_rank_0: bool
    labels: dict[str, Label] = field(default_factory=dict)
    followers: Followers = field(default_factory=Followers)

    def offer(self) -> tuple[Digests, Digests]:
        """Of the manager's ids, and of those that were passed."""
        job, live = self.job, self.live
        passed: Ids = {}
        if not self.is_rank_0:  # it is for rank 0 to refuse a wrong name, once
            passed = {**_mendable(_relabelled(live.module), job, live), **job.ids}
        return digests(job.manager_ids), digests(resolved(passed, job, live)[0])

    def decide(self, offers: list[tuple[Digests, Digests]]) -> tuple[dict[str, Label], Followers]:
        labels, followers = current(self.job, self.live)
        final = {key: label.record.sha256 for key, label in labels.items() if label.record}
        check_same_ids([of_manager for of_manager, _ in offers])
        check_same_ids([final, *(passed for _, passed in offers[1:])])
        self.labels = _checked(labels, self.job, self.live)
        return {key: replace(label, ids=None, saved_in=None) for key, label in labels.items()}, followers

    def accept(self, decided: tuple[dict[str, Label], Followers]) -> None:
        labels, self.followers = decided
        if not self.is_rank_0:
            self.labels = with_held_ids(labels, self.job, self.live)
        for label in self.labels.values():
            label.given_at = now()
        keep(self.live, self.labels)


def _checked(labels: dict[str, Label], job: Job, live: LiveModel) -> dict[str, Label]:
    for key, label in labels.items():
        if label.is_torn and not job.skips(key):
            message = "a load that failed has left some of its rows under other ids; load again before a save"
            raise UsageError(message, table=key)
        if label.ids is not None:
            check_count(label.ids, _rows(live, key), key)
        if label.follows and _rows(live, key) != _rows(live, label.follows):
            raise cannot_follow(live.entries[key].entry, live.entries[label.follows].entry)
    return labels


def with_held_ids(labels: Mapping[str, L], job: Job, live: LiveModel) -> dict[str, L]:
    """Rank 0's labels, with the ids that this rank happens to have too."""
    given: list[Any] = [
        *job.manager_ids.values(),
        *_relabelled(live.module).values(),
        *job.ids.values(),
    ]
    del _unresolved[live.module]
    before: dict[str, Label] = labels_of(job, live)
    held = {
        e.record: e for e in [*given, *(label.ids for label in before.values())] if isinstance(e, IndexedIds)
    }
    places = {label.record: label.saved_in for label in before.values()}
    for label in labels.values():
        if label and label.record:
            label.ids, label.saved_in = held.get(label.record), label.saved_in or places.get(label.record)
    return dict(labels)


def freshest(ids: Mapping[str, IndexedIds], held: Mapping[str, Label], made_at: int) -> dict[str, IndexedIds]:
    """A manager's ids, but for the tables that the program has given others since it made the manager."""
    later = [key for key, label in held.items() if key in ids and label.given_at > made_at]
    newer = {key: _source_of(held, key).ids for key in later}
    return {key: each for key, each in {**ids, **newer}.items() if each is not None}


def while_changing(held: Mapping[str, Label], learnt: Mapping[str, Label | None]) -> dict[str, Label]:
    """What a load that fails would leave: rows of which some have their old ids and some their new."""
    changing = (
        key for key, new in learnt.items() if (new or Label()).record != held.get(key, Label()).record
    )
    return {key: Label(is_torn=True) for key in changing}


def with_labels(
    entries: Sequence[LiveEntry], labels: Mapping[str, Label], is_rank_0: bool
) -> list[LiveEntry]:
    """Rank 0 holds the ids, as arrays of their tables."""
    saved = {each.entry.key for each in entries}
    result = []
    for live in entries:
        label = labels.get(live.entry.key, Label())
        source = _source_of(labels, live.entry.key)
        follows = label.follows if source.record and label.follows in saved else None
        if follows:
            live = replace(live, entry=replace(live.entry, follows=follows))
        if is_rank_0 and source.ids is not None and live.entry.section == TABLES:
            live = _with_ids(live, source.ids)
        result.append(live)
    return result


def with_leaders(
    state: Sequence[LiveEntry],
    entries: Sequence[LiveEntry],
    labels: Mapping[str, Label],
    followers: Followers,
) -> list[LiveEntry]:
    """The job's other tensors, marked where they copy an entry that has a vocabulary, or are named."""
    tables = {e.entry.key: e.entry for e in entries if labels.get(e.entry.key, Label()).record}
    leaders = {
        (key, each.entry.shape): each.entry.follows or each.entry.key
        for each in entries
        if each.entry.follows or each.entry.key in tables
        for key in (each.entry.key, *each.entry.aliases)
    }
    result = []
    for live in state:
        name, shape = live.entry.key.removeprefix(STATE_PREFIX).replace("/", "."), live.entry.shape
        named = [
            leader for (key, whole), leader in leaders.items() if whole == shape and is_copy_of_key(name, key)
        ]
        if not named or followers.names([name]):
            named = list(followers.leaders_of([name.removeprefix(f"{MODEL}.")]) or ())
        is_own = name.startswith(OWN_PREFIX) and not name.startswith(MODEL)
        fits = len(named) == 1 and named[0] in tables and tables[named[0]].shape[:1] == shape[:1]
        result.append(
            replace(live, entry=replace(live.entry, follows=named[0])) if fits and not is_own else live
        )
    return result


def _with_ids(live: LiveEntry, ids: IndexedIds) -> LiveEntry:
    with warnings.catch_warnings(action="ignore"):  # that they are read-only; nothing writes to them
        tensors = {path: torch.from_numpy(values) for path, values in ids.arrays.items()}
    arrays = {
        path: [LocalShard(Box.whole((len(each),)), each, is_copy=True)] for path, each in tensors.items()
    }
    return replace(live, entry=replace(live.entry, row_space=ids.record), arrays=live.arrays | arrays)


def saved_id_lists(
    stored: Mapping[str, StoredEntry], learnt: Mapping[str, Label | None]
) -> Mapping[str, list[Any]]:
    """The checkpoint's. Those that the model has taken over are in memory, and outlast it."""
    held = {label.record: label.ids for label in learnt.values() if label}
    entries = {key: replace(each.entry, key=key) for key, each in stored.items() if each.entry.ids}
    labels = {
        key: Label(entry.ids, held.get(entry.ids), saved_in=(stored[key].tree.store, stored[key].entry.key))
        for key, entry in entries.items()
    }
    return id_lists(labels, entries, "table with saved ids")


def id_lists(labels: Mapping[str, Label], entries: Mapping[str, Entry], what: str) -> Mapping[str, list[Any]]:
    return id_indexes(labels, entries, what).mapped(IndexedIds.tolist)


def id_indexes(labels: Mapping[str, Label], entries: Mapping[str, Entry], what: str) -> Catalog[IndexedIds]:
    """By a table's key or name, its ids. They are read when they are asked for."""
    sources = {key: _source_of(labels, key) for key in labels}
    tables = [
        entries[key] for key, label in sources.items() if label.record and entries[key].section == TABLES
    ]
    return Catalog(
        what,
        [entry.key for entry in tables],
        partial(_ids_by_key, sources),
        [(alias, entry.key) for entry in tables for alias in entry.aliases],
        [(entry.short_name, entry.key) for entry in tables],
    )


def _ids_by_key(labels: Mapping[str, Label], key: str) -> IndexedIds:
    return _ids_of(labels[key], key)


def _ids_of(label: Label, key: str) -> IndexedIds:
    if label.ids is not None:
        return label.ids
    if not label.saved_in:
        raise UsageError("only rank 0 has its ids, as no save of them has been committed", table=key)
    store, saved_key = label.saved_in
    tree = Tree(store)
    stored = tree.entry(tree.by_key[TABLES, saved_key]).ids()
    if not stored or stored.record != label.record:
        raise UsageError(f"{store.location} has been replaced, and no longer has its ids", table=key)
    return stored.in_memory()
