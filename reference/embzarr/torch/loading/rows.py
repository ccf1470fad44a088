"""Decide where a load puts each saved row, when ids move rows or a table has grown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import MismatchError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX, TABLES, Entry
from embzarr.format.geometry import Shape
from embzarr.format.names import is_copy_of_key
from embzarr.format.row_space import KEY_ROWS
from embzarr.messages import Note, listed
from embzarr.rows.id_index import IndexedIds
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import NO_ROW, named
from embzarr.torch.live.entry import LiveEntry, RowChange
from embzarr.torch.live.ids import Followers, follows_itself
from embzarr.torch.live.labels import Label, cannot_follow, now
from embzarr.torch.live.staging import RowMoves
from embzarr.torch.loading.matching import wrong_shape
from embzarr.torch.options import LoadOptions
from embzarr.torch.report import IdCounts, LoadReport

_LOOKUP_IDS = 2**20


@dataclass
class RowPlan:
    """The same on every rank. Keys are the model's."""

    followers: Followers
    grow: bool
    changes: dict[str, RowChange] = field(default_factory=dict)
    reordered: dict[str, int] = field(default_factory=dict)
    """The saved rows of each table in which a row number now means another id."""
    saved: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    """By saved key, the live key and the saved shape, if anything changes."""
    labels: dict[str, Label | None] = field(default_factory=dict)
    """Those that the load changes, without the ids themselves. None where it takes a label away."""

    @property
    def moves_by_id(self) -> bool:
        return any(change.table for change in self.changes.values())

    def change_for(
        self, name: str, shape: Shape, live: Shape | None, follows: str | None
    ) -> RowChange | None:
        """For a tensor of the job's other state, by its dotted name.

        `shape` is the saved one, `live` that of the tensor now, and `follows` the table that the save named.
        """
        if not self.changes or not shape:
            return None
        if not self.followers.names([name]):
            copied = [
                key for key, (_, whole) in self.saved.items() if whole == shape and is_copy_of_key(name, key)
            ]
            if copied:
                return self.changes.get(self.saved[max(copied, key=len)][0])
        leaders = self.followers.leaders_of([name])
        if leaders is None and follows in self.saved:
            leaders = (self.saved[follows][0],)
        changes = [self.changes[key] for key in leaders or () if key in self.changes]
        if change := next((each for each in changes if each.saved_rows == shape[0]), None):
            return change
        resized = {
            key: each for key, each in self.changes.items() if each.rows != each.saved_rows == shape[0]
        }
        moved = [key for key, rows in self.reordered.items() if rows == shape[0]]
        if leaders is None and moved:
            raise _undecided([name], moved[0])
        if leaders is None and resized and live is None:
            raise _undecided([name], next(iter(resized)))
        grown = [each for each in resized.values() if live and each.saved_rows < each.rows == live[0]]
        return grown[0]._replace(table=None) if grown and self.grow else None


def _undecided(names: Sequence[str], table: str) -> MismatchError:
    return MismatchError(
        f"the rows of {table!r} change, and {listed(names)} may follow them, having as many. Say which in "
        f"ids=: {names[0]!r}: {table!r} moves it alike, {names[0]!r}: None leaves it by row number, and "
        "'*': None leaves all that are not named"
    )


@dataclass
class RowPlanner:
    """Runs on rank 0, which alone has the ids."""

    entries: Mapping[str, LiveEntry]
    stored: Mapping[str, StoredEntry]
    """Those that are loaded, by live key."""
    held: Mapping[str, Label]
    """The model's labels before the load."""
    options: LoadOptions
    is_resume: bool
    """A manager restores."""
    is_following: bool
    report: LoadReport
    labels: dict[str, Label | None] = field(default_factory=dict)
    _saved_rows: dict[str, NDArray] = field(default_factory=dict)
    _counts: dict[str, IdCounts] = field(default_factory=dict)

    def plan(self, own: Mapping[str, IndexedIds], followers: Followers) -> RowPlan:
        """`own` has the ids that tables are to have, by key."""
        plan = RowPlan(followers, self.options.grow)
        own = {key: own[key] for key in own if key in self.stored}
        leaders, undecided = self._leaders(own, followers)
        for key in self.stored:
            ids = own.get(leaders.get(key, key))
            if ids is not None and (key not in leaders or self._has_other_ids(key, leaders[key])):
                self._move(plan, key, ids)
        for key, leader in leaders.items():
            self._follow(plan, key, leader)
        self._check_undecided(plan, undecided)
        for key in [key for key in self.stored if key not in plan.changes]:
            self._fit_rows(plan, key)
        if plan.changes:
            entries = ((key, each.entry) for key, each in self.stored.items())
            plan.saved = {name: (key, e.shape) for key, e in entries for name in (e.key, *e.aliases)}
        self.labels = self._labels(own, leaders)
        plan.labels = {key: replace(label, ids=None) if label else None for key, label in self.labels.items()}
        self.report.ids = self._counts
        return plan

    def _saved(self, key: str) -> Entry:
        return self.stored[key].entry

    def _has_other_ids(self, key: str, table: str) -> bool:
        """Whether it was saved with ids, which are not those of the table."""
        return self._saved(key).ids not in (None, self._saved(table).ids)

    def _leaders(
        self, own: Mapping[str, IndexedIds], followers: Followers
    ) -> tuple[dict[str, str], list[str]]:
        """The table that each entry follows, and the entries of which nothing says."""
        live_keys = {each.entry.key: key for key, each in self.stored.items()}
        leaders, undecided = {}, []
        for key, stored in self.stored.items():
            entry, saved = self.entries[key].entry, stored.entry
            if (
                entry.row_space.has_slots
                or not saved.shape
                or key.startswith(OPTIMIZER_PREFIX)
                or (key in own and saved.ids)
            ):
                continue
            keys = (key, *entry.aliases)
            named = followers.leaders_of(keys)
            if key in own:
                named = tuple(each for each in own if own[each].record == own[key].record and each != key)
            if named and (leader := self._leader_among(key, named, followers.names(keys), key in own)):
                leaders[key] = leader
            elif named is None and saved.follows in live_keys:
                leaders[key] = live_keys[saved.follows]
            elif named != () and key not in own:
                undecided.append(key)
        last = {key: leaders.get(leader, leader) for key, leader in leaders.items()}
        for key, leader in last.items():
            if key == leader and key not in own:
                raise follows_itself(key)
        return last, undecided

    def _leader_among(self, key: str, named: Sequence[str], is_exact: bool, needs_ids: bool) -> str | None:
        loaded = [each for each in named if each in self.stored and (self._saved(each).ids or not needs_ids)]
        fitting = [
            each for each in loaded if each != key and self._saved(each).shape[0] == self._saved(key).shape[0]
        ]
        if len({self._saved(each).ids for each in fitting}) > 1:
            message = f"its ids are those of {listed(fitting)}, which were saved with different ones"
            raise MismatchError(f"{message}; name the table that it follows", table=key)
        if is_exact and not fitting:
            fault = "was saved with other rows" if loaded else "is not loaded"
            raise MismatchError(f"it cannot follow {named[0]!r}, which {fault}", table=key)
        return fitting[0] if fitting else None

    def _move(self, plan: RowPlan, key: str, ids: IndexedIds) -> None:
        saved, rows = self.stored[key].ids(), self.entries[key].entry.shape[0]
        if not saved:
            remedy = "restore(ids=None) goes" if self.is_resume else "leave it out of ids= to go"
            message = (
                f"ids= cannot move its rows, as the checkpoint has no ids for it; {remedy} by row number"
            )
            raise MismatchError(message, table=key)
        if saved.record.has_same_ids(ids.record):
            self._counts[key] = IdCounts(ids.record.count, 0, 0)
            if rows != saved.rows:
                plan.changes[key] = RowChange(saved.rows, rows, None)
            return
        sources = _saved_rows(ids, saved, rows)
        kept = np.flatnonzero(sources != NO_ROW)
        counts = self._counts[key] = IdCounts(
            len(kept), ids.record.count - len(kept), saved.count() - len(kept)
        )
        self._check_dropped(key, saved, ids, sources, counts)

        shared = min(rows, saved.rows)
        was_spare, has_id = _spare_rows(saved, shared), ids.present(shared)
        is_new = has_id & (sources[:shared] == NO_ROW)
        if (sources[kept] != kept).any() or (is_new & ~was_spare).any():
            plan.reordered[key] = saved.rows
        # A row with no id may still be trained, as one for unknown ids is. And a job that goes back has
        # trained the ids that it gained since, so their rows hold no initial values.
        is_going_back = self.is_resume and self.held.get(key, Label()).record == ids.record
        stays = np.flatnonzero(was_spare & (~has_id | (is_new & is_going_back)))
        sources[stays] = stays
        self._saved_rows[key], plan.changes[key] = sources, RowChange(saved.rows, rows, key)

    def _check_dropped(
        self, key: str, saved: StoredIds, ids: IndexedIds, sources: NDArray, counts: IdCounts
    ) -> None:
        if not counts.dropped or (counts.kept and (self.options.evict or not self.is_resume)):
            return
        is_dropped = ~_spare_rows(saved, saved.rows)
        is_dropped[sources[sources != NO_ROW]] = False
        some = named(np.asarray(saved.take(np.flatnonzero(is_dropped)[:3])))
        if not counts.kept and (counts.new or not self.is_resume):
            ours = f", and ids= has {named(ids.take(ids.arrays[KEY_ROWS][:3]))}" if counts.new else ""
            message = f"none of its ids is in the checkpoint, which has {some}{ours}"
            raise MismatchError(f"{message}; spell them alike, or leave the table out with skip=", table=key)
        remedy = "Make the manager with no ids= and take the vocabulary from manager.ids"
        if counts.kept:  # not even `evict` drops them all
            remedy += ", or pass evict=True to drop their rows"
        message = f"{counts.dropped:,} of its saved ids are not among the manager's, such as {some}"
        raise MismatchError(f"{message}. {remedy}", table=key)

    def _follow(self, plan: RowPlan, key: str, leader: str) -> None:
        entry, table = self.entries[key].entry, self.entries[leader].entry
        if leader in plan.changes and entry.shape[0] != table.shape[0]:
            error = cannot_follow(entry, table)
            raise MismatchError(error.message, table=key)
        if leader in plan.changes and key not in self._counts:
            plan.changes[key] = plan.changes[leader]
            self.report.converted.append(Note(key, f"its rows follow the ids of {leader!r}"))
        if leader in self._counts and entry.section == TABLES:
            self._counts.setdefault(key, self._counts[leader])

    def _check_undecided(self, plan: RowPlan, undecided: Sequence[str]) -> None:
        for table, rows in plan.reordered.items():
            doubtful = [
                key
                for key in undecided
                if self._saved(key).shape[0] == rows and not self._has_other_ids(key, table)
            ]
            if doubtful:
                raise _undecided(doubtful, table)

    def _fit_rows(self, plan: RowPlan, key: str) -> None:
        """For an entry whose rows no ids move."""
        entry, saved = self.entries[key].entry, self._saved(key)
        if entry.shape == saved.shape:
            return
        sizes = saved.shape[0], entry.shape[0]
        may_grow = entry.section == TABLES or any(
            (self._saved(each).shape[0], self.entries[each].entry.shape[0]) == sizes
            for each in self.stored
            if self.entries[each].entry.section == TABLES
        )
        remedy = None
        if may_grow and sizes[1] > sizes[0]:
            if self.options.grow:
                new = (
                    "rows that hold no id"
                    if entry.row_space.has_slots
                    else f"rows {sizes[0]} to {sizes[1] - 1} are new"
                )
                self.report.initialised.append(Note(key, new))
                plan.changes[key] = RowChange(*sizes, None)
                return
            remedy = "pass grow=True to add the new rows"
        elif entry.row_space.has_slots:
            if self.options.evict:
                return
            remedy = "pass evict=True to keep the ids that fit"
        raise wrong_shape(entry, saved.shape, remedy)

    def _labels(self, own: Mapping[str, IndexedIds], leaders: Mapping[str, str]) -> dict[str, Label | None]:
        labels: dict[str, Label | None] = {}
        for key, stored in self.stored.items():
            saved_ids, place = stored.ids(), (stored.tree.store, stored.entry.key)
            if key in own:
                given = Label.given(own[key], now())
                if saved_ids and saved_ids.record == own[key].record:
                    given.saved_in = place
                labels[key] = given
            elif key in leaders and (leaders[key] in own or not self._has_other_ids(key, leaders[key])):
                labels[key] = Label(follows=leaders[key])
            elif saved_ids:
                labels[key] = Label(saved_ids.record, self._in_memory(key, saved_ids), saved_in=place)
            elif key in self.held:
                labels[key] = None
        # One that is not loaded keeps its rows, and so cannot follow a table whose ids change.
        for key, label in self.held.items():
            if key in self.stored or label.follows not in labels:
                continue
            old, new = self.held.get(label.follows), labels[label.follows] or Label()
            if old and old.record != new.record:
                labels[key] = replace(old) if self.entries[key].entry.section == TABLES else None
        return labels

    def _in_memory(self, key: str, saved: StoredIds) -> IndexedIds | None:
        """They are read now, as the checkpoint may be gone when a save, or a follower's user, needs them."""
        if self.entries[key].is_serving and not self.is_following:
            return None
        held = self.held.get(key, Label())
        return held.ids if held.record == saved.record and held.ids is not None else saved.in_memory()

    def moves_for(self, everyone: Sequence[Mapping[str, tuple[int, int]]]) -> list[dict[str, RowMoves]]:
        """For each rank's run of the rows of each table, which saved rows fill it."""
        wanted = {item for spans in everyone for item in spans.items()}
        moves = {(key, span): _moves(self._saved_rows[key], *span) for key, span in wanted}
        return [{key: moves[key, span] for key, span in spans.items()} for spans in everyone]


def _spare_rows(saved: StoredIds, count: int) -> NDArray:
    """A mask of the first rows."""
    empty = saved.empty_rows(0, count)
    return np.zeros(count, bool) if empty is None else empty


def _moves(saved_rows: NDArray, start: int, stop: int) -> RowMoves:
    live = start + np.flatnonzero(saved_rows[start:stop] != NO_ROW)
    return RowMoves.in_saved_order(saved_rows[live], live)


def _saved_rows(ids: IndexedIds, saved: StoredIds, height: int) -> NDArray:
    """For each of the model's rows, the row of its id in the checkpoint, or `NO_ROW`."""
    rows = np.full(height, NO_ROW)
    if not (saved.count() and ids.record.count):
        return rows
    if saved.are_strings != ids.record.are_strings:
        kinds = ("strings", "integers") if saved.are_strings else ("integers", "strings")
        raise MismatchError(
            f"its saved ids are {kinds[0]}, and those in ids= are {kinds[1]}", table=saved.key
        )
    # In the order of their keys, so that each batch needs only a part of the saved index.
    for start in range(0, ids.record.count, _LOOKUP_IDS):
        batch = ids.arrays[KEY_ROWS][start : start + _LOOKUP_IDS]
        rows[batch] = saved.rows_of(ids.take(batch), NO_ROW)
    return rows
