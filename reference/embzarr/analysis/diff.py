"""`diff`: compare two checkpoints by their values and optimizer state, whatever their layout."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from embzarr.analysis.differences import (
    SHOWN_ROWS,
    ArrayPair,
    Detail,
    Difference,
    DifferingRows,
    DiffReport,
    Tally,
)
from embzarr.array.source import ArraySource, Regrouped
from embzarr.checkpoint.pairing import Catalog, pair_entries
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.errors import CheckpointError, UsageError
from embzarr.format import tagged
from embzarr.format.documents import digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, OPTIMIZER_PREFIX, TABLES, Entry
from embzarr.format.geometry import Shape
from embzarr.format.optimizer import OptimizerRecord, same_value
from embzarr.format.root import Listing, RunRecord
from embzarr.format.row_space import RAW_IDS, ROWS, IdMap
from embzarr.format.state import MODEL, SHARDS, JobState, from_tagged, held_values
from embzarr.format.tagged import Tagged
from embzarr.messages import Note
from embzarr.parallel import Meter, Progress
from embzarr.rows.comparison import Matches, matchings, suspect_rows
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import RowIds
from embzarr.storage import Location, open_store
from embzarr.workers import Workers

_ROW_MEAN_TOLERANCE = 2.0**-22  # a mean that was stored as float32 has been rounded once
_BRIEF = Detail(all_rows=False, top=0)

_Findings = Iterator[Note | Difference]


def diff(
    a: Location,
    b: Location,
    *,
    table: str | None = None,
    weights_only: bool = False,
    all_rows: bool = False,
    top: int = 10,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare two checkpoints, or just one `table` of them. One that cannot be read is an error.

    For each array the report names the `top` rows that moved most, and the first ten rows that differ, or
    with `all_rows` every one. Where both tables have ids, rows are paired by those.
    """
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 0:
        raise UsageError(f"top must be a whole number of at least 0, not {top!r:.80}")
    tree_a, tree_b = open_with_hints(open_store(a)), open_with_hints(open_store(b))
    workers, detail, compared = Workers(executor, progress), Detail(all_rows, top), 0
    found: list[Note | Difference] = []
    weights: dict[Listing, DifferingRows] = {}
    try:
        pairs = _pair_up(_listings(tree_a, weights_only), _listings(tree_b, weights_only))
        for ours, theirs in pairs if table is None else _only(table, pairs):
            listing = ours or theirs
            assert listing
            if not (ours and theirs):
                found.append(
                    Difference(listing.key, f"only in {'A' if ours else 'B'}", section=listing.section)
                )
                continue
            if set(ours.keys).isdisjoint(theirs.keys):
                found.append(Note(ours.key, f"compared with {theirs.key!r}, by its short name"))
            in_a, in_b = tree_a.entry(ours), tree_b.entry(theirs)
            if weights_only:
                in_a, in_b = in_a.without_optimizer(), in_b.without_optimizer()
            comparison = _Comparison(in_a, in_b, workers, detail if ours.section == TABLES else _BRIEF)
            found += (_in_section(each, ours.section) for each in comparison.findings())
            if ours.section == TABLES and comparison.values:
                weights[ours] = comparison.values
            compared += 1
        if table is None:
            found += _compare_runs(tree_a.run(), tree_b.run())
            found += _compare_state(StoredState(tree_a), StoredState(tree_b), weights_only, workers)
    except CheckpointError as error:
        if error.checkpoint:
            error.message += f" (in {error.checkpoint})"
        raise
    differences = [each for each in found if isinstance(each, Difference)]
    differences.sort(key=lambda each: [TABLES, DENSE, None].index(each.section))
    by_key = {listing.key: rows for listing, rows in weights.items()}
    names = [(listing.name, listing.key) for listing in weights]
    tables = Catalog("compared table", by_key, by_key.__getitem__, short_names=names)
    return DiffReport(differences, [each for each in found if isinstance(each, Note)], compared, tables)


def _in_section(finding: Note | Difference, section: str) -> Note | Difference:
    return replace(finding, section=section) if isinstance(finding, Difference) else finding


def _compare_runs(a: RunRecord, b: RunRecord) -> _Findings:
    if a.step != b.step:
        yield Note("run", f"the steps are {a.step} and {b.step}")
    if tagged.fingerprint(a.metadata) != tagged.fingerprint(b.metadata):
        yield Note("run", "the metadata differs")
    for key in {**a.extra_state, **b.extra_state}:
        in_both = key in a.extra_state and key in b.extra_state
        if not in_both or tagged.fingerprint(a.extra_state[key]) != tagged.fingerprint(b.extra_state[key]):
            yield Difference(key, "the extra state differs")


def _compare_state(a: StoredState, b: StoredState, weights_only: bool, workers: Workers) -> _Findings:
    in_a, in_b = a.manifest, b.manifest
    for name in dict.fromkeys([*in_a.names, *in_b.names]):
        if weights_only and name != MODEL:
            continue
        if name == SHARDS:
            ours, theirs = _pending_ids(a), _pending_ids(b)
            keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
            yield from (Difference(key, "the ids seen since the last eviction round differ") for key in keys)
            continue
        if name not in in_a.names or name not in in_b.names:
            yield Difference(name, f"state only in {'A' if name in in_a.names else 'B'}")
            continue
        if _outline(in_a, name) != _outline(in_b, name):
            yield Difference(name, "the state differs")
        records = in_a.rank_values.get(name)
        for key in in_a.keys_of(name):
            if key in b.listings and not (records and key == records.key):
                yield from _Comparison(a.entry(key), b.entry(key), workers, _BRIEF).findings()
        counts = [each.world_size if name in each.rank_values else 0 for each in (in_a, in_b)]
        if counts[0] != counts[1]:
            yield from _unequal(name, "the number of ranks with state of their own", *counts)
            continue
        ranks = [rank for rank in range(counts[0]) if _of_rank(a, name, rank) != _of_rank(b, name, rank)]
        if ranks:
            rows = DifferingRows(len(ranks), np.array(ranks[:SHOWN_ROWS]))
            yield Difference(name, f"the state differs on {len(ranks):,} of {counts[0]:,} ranks", rows)


def _pending_ids(state: StoredState) -> dict[str, bytes]:
    """By table, whichever shards held them. The rest of what a shard keeps depends on the plan."""
    found: dict[str, list[NDArray]] = {}
    for rank in range(state.manifest.world_size) if SHARDS in state.manifest.rank_values else ():
        for key, values in state.rank_value(SHARDS, rank).items():
            if "history" in values and len(values["history"]["ids"]):
                found.setdefault(key, []).append(values["history"]["ids"])
    return {key: np.sort(np.concatenate(parts)).tobytes() for key, parts in found.items()}


def _outline(state: JobState, name: str) -> bytes:
    """Without where and how the arrays were held, which is layout."""

    def outline(array: Tagged, _: object) -> object:
        if "key" in array.body:  # its entry is compared by itself
            return array.tag, array.body["key"]
        values, dtype = held_values(array)
        return array.tag, dtype, values.shape, array.body["hex"]

    return tagged.fingerprint(from_tagged(state.values.get(name), outline))


def _of_rank(state: StoredState, name: str, rank: int) -> bytes:
    def summed_up(array: Tagged, values: NDArray, dtype: str, _: object) -> object:
        return array.tag, dtype, values.shape, digest(values.tobytes())

    return tagged.fingerprint(state.rank_value(name, rank, summed_up))


def _listings(tree: Tree, weights_only: bool) -> list[Listing]:
    return [each for each in tree.listings() if not (weights_only and each.key.startswith(OPTIMIZER_PREFIX))]


_Pair = tuple[Listing | None, Listing | None]


def _pair_up(a: list[Listing], b: list[Listing]) -> list[_Pair]:
    """None stands for the partner of an entry that has none."""
    partners = pair_entries(a, b)
    paired = {partner for found in partners.values() for partner in found}
    pairs: list[_Pair] = []
    for ours in a:
        pairs += [(ours, theirs) for theirs in partners[ours.key]] or [(ours, None)]
    return pairs + [(None, theirs) for theirs in b if theirs not in paired]


def _only(table: str, pairs: list[_Pair]) -> list[_Pair]:
    """Those of the table with this key, alias or short name on either side."""
    by_key: dict[str, list[_Pair]] = {}
    aliases, names = set(), set()
    for pair in pairs:
        if listings := [each for each in pair if each and each.section == TABLES]:
            key = listings[0].key
            by_key.setdefault(key, []).append(pair)
            aliases |= {(alias, key) for each in listings for alias in each.keys}
            names |= {(each.name, key) for each in listings}
    return Catalog("table", by_key, by_key.__getitem__, sorted(aliases), sorted(names))[table]


def _unequal(key: str, what: str, a: object, b: object) -> list[Difference]:
    return [] if a == b else [Difference(key, f"{what} is {a} in A and {b} in B")]


def _row_space(entry: Entry) -> str:
    return f"{entry.row_space.scheme} slots" if isinstance(entry.row_space, IdMap) else "index"


def _leaders_ids(stored: StoredEntry) -> StoredIds | None:
    entry = stored.entry
    leader = stored.tree.by_key.get((TABLES, entry.follows)) if entry.follows else None
    return stored.tree.entry(leader).ids() if leader and leader.shape[:1] == entry.shape[:1] else None


def _share_a_base(a: Tree, b: Tree) -> bool:
    """Not so two copies of one checkpoint, which are compared to learn whether both are whole."""
    ours, theirs = ((each.base if each.run().base else each).store.location for each in (a, b))
    return ours == theirs and a.root_sha256 != b.root_sha256


def _ids_of_rows(a: StoredEntry, b: StoredEntry) -> tuple[RowIds | None, RowIds | None]:
    """A table has its own. Any other entry has those of the table that it follows on both sides."""
    if TABLES not in (a.entry.section, b.entry.section) and a.entry.follows and b.entry.follows:
        return _leaders_ids(a), _leaders_ids(b)
    return a.row_ids(), b.row_ids()


class _Comparison:
    """Of one entry on each side."""

    def __init__(self, a: StoredEntry, b: StoredEntry, workers: Workers, detail: Detail) -> None:
        self._a, self._b, self._key, self._workers, self._detail = a, b, a.entry.key, workers, detail
        self._ids_a, self._ids_b = _ids_of_rows(a, b)
        self._has_ids = bool(self._ids_a and self._ids_b and self._ids_a.can_pair_with(self._ids_b))
        self.values: DifferingRows | None = None
        """Where the values differ, once they have been compared."""

    def findings(self) -> _Findings:
        a, b, key = self._a.entry, self._b.entry, self._key
        yield from _unequal(key, "the type", a.dtype, b.dtype)
        yield from _unequal(key, "the shape", a.shape, b.shape)
        yield from _unequal(key, "the row space", _row_space(a), _row_space(b))
        if a.follows != b.follows:
            yield Note(key, f"it follows the ids of {a.follows!r} in A and of {b.follows!r} in B")
        if not self._fit(a.shape, b.shape) or _row_space(a) != _row_space(b):
            return
        if not self._has_ids:
            types = (each.ids.type if each.ids else "absent" for each in (a, b))
            yield from _unequal(key, "the type of the ids", *types)

        per_row = [self._pair(a.value_path, self._a.values(), self._b.values())]
        yield from _unequal(key, "the columns", sorted(a.columns.items()), sorted(b.columns.items()))
        ours, theirs = self._a.columns(), self._b.columns()
        per_row += [self._pair(f"column {n!r}", ours[n], theirs[n]) for n in ours if n in theirs]
        kinds = [record.kind if record else "absent" for record in (a.optimizer, b.optimizer)]
        yield from _unequal(key, "the optimizer", *kinds)
        others: list[ArrayPair] = []
        if a.optimizer and b.optimizer and a.optimizer.kind == b.optimizer.kind:
            yield from _compare_records(key, a.optimizer, b.optimizer)
            yield from self._pair_slots(a.optimizer, b.optimizer, per_row, others)
        per_item = []
        if isinstance(a.row_space, IdMap) and isinstance(b.row_space, IdMap):
            yield from _unequal(
                key, "the id map's arrays", sorted(a.row_space.arrays), sorted(b.row_space.arrays)
            )
            yield from _unequal(
                key, "the id map's parameters", dict(a.row_space.parameters), dict(b.row_space.parameters)
            )
            shared = [name for name in a.row_space.arrays if name in b.row_space.arrays]
            per_item = [self._map_pair(name) for name in shared if name not in (RAW_IDS, ROWS)]

        by_id = self._ids_moved()
        if by_id:
            has_spare_rows = any(ids and ids.spare_rows for ids in (self._ids_a, self._ids_b))
            ignored = ", and rows with no id are not" if a.row_space.has_slots or has_spare_rows else ""
            why = "ids live in different rows" if a.shape == b.shape else "the numbers of rows differ"
            yield Note(key, f"{why}, so rows are compared by raw id{ignored}")
            yield from self._compare_by_id(per_row, per_item)
        for pair in others if by_id else per_row + per_item + others:
            pair.compare_by_row(self._workers)
        for pair in per_row + per_item + others:
            # In a map that has not changed, items were compared, and those are not rows.
            are_rows = pair in per_row or (by_id and pair in per_item)
            rows = pair.tally.result((self._ids_a or self._ids_b) if are_rows else None)
            self.values = self.values or rows
            where = "raw ids" if by_id and are_rows else f"of {pair.a.shape[0]:,} rows"
            if rows.count:
                yield Difference(key, f"{pair.label} differs in {rows.count:,} {where}", rows, by_id=by_id)

    def _fit(self, a: Shape, b: Shape) -> bool:
        """Rows that have ids can be paired however many each side has."""
        return a == b or (self._has_ids and a[1:] == b[1:])

    def _pair(self, label: str, a: ArraySource, b: ArraySource, tolerance: float = 0.0) -> ArrayPair:
        return ArrayPair(
            label, a, b, Tally(self._detail), tolerance, _share_a_base(self._a.tree, self._b.tree)
        )

    def _map_pair(self, name: str) -> ArrayPair:
        return self._pair(name, self._a.array(f"id_map/{name}"), self._b.array(f"id_map/{name}"))

    def _ids_moved(self) -> bool:
        a, b = self._a.entry, self._b.entry
        if isinstance(self._ids_a, StoredIds) and isinstance(self._ids_b, StoredIds):
            are_same = self._ids_a.record.has_same_ids(self._ids_b.record) and a.shape == b.shape
            return self._has_ids and not are_same
        if not (isinstance(a.row_space, IdMap) and isinstance(b.row_space, IdMap)):
            return False
        if a.shape != b.shape or (ROWS in a.row_space.arrays) != (ROWS in b.row_space.arrays):
            return True
        placement = [self._map_pair(name) for name in (RAW_IDS, ROWS) if name in a.row_space.arrays]
        for pair in placement:
            pair.compare_by_row(self._workers)
        return any(pair.tally.count for pair in placement)

    def _compare_by_id(self, per_row: list[ArrayPair], per_item: list[ArrayPair]) -> _Findings:
        assert self._ids_a and self._ids_b
        only_in = Tally(self._detail), Tally(self._detail)
        tallies = [*only_in, *(pair.tally for pair in per_row + per_item)]

        def merge(found: list[Tally]) -> None:
            for total, part in zip(tallies, found, strict=True):
                total.merge(part)

        pairs = [pair.empty() for pair in per_row], [pair.empty() for pair in per_item]
        shares = matchings(self._ids_a, self._ids_b)
        self._workers.run(
            ((partial(_compare_share, each, self._detail, *pairs), merge) for each in shares), threads=1
        )
        for side, tally, ids in zip("AB", only_in, (self._ids_a, self._ids_b), strict=True):
            if tally.count:
                message = f"{tally.count:,} raw ids are only in {side}"
                yield Difference(self._key, message, tally.result(ids), by_id=True)

    def _pair_slots(
        self, a: OptimizerRecord, b: OptimizerRecord, per_row: list[ArrayPair], others: list[ArrayPair]
    ) -> _Findings:
        """Add the slots that can be compared to those lists, and report on their layouts."""
        rows = self._a.entry.shape[:1], self._b.entry.shape[:1]
        for name in [name for name in a.slots if name in b.slots]:
            ours, theirs = self._a.slot(name), self._b.slot(name)
            cuts_a, cuts_b = a.slots[name].column_bounds, b.slots[name].column_bounds
            has_rows = (ours.shape[:1], theirs.shape[:1]) == rows
            fits = ours.shape[1:] == theirs.shape[1:] if has_rows else ours.shape == theirs.shape
            if cuts_a and cuts_b and cuts_a != cuts_b and a.can_regroup(name):
                yield Note(
                    self._key, f"{name!r} is cut at {list(cuts_a)} and {list(cuts_b)}; comparing row means"
                )
                uncut = (0, self._a.entry.shape[1])
                means = Regrouped(ours, cuts_a, uncut), Regrouped(theirs, cuts_b, uncut)
                per_row.append(self._pair(f"the row mean of {name!r}", *means, _ROW_MEAN_TOLERANCE))
            elif cuts_a != cuts_b or not fits:
                yield from _unequal(
                    self._key, f"the layout of {name!r}", (ours.shape, cuts_a), (theirs.shape, cuts_b)
                )
            elif has_rows:
                per_row.append(self._pair(f"slot {name!r}", ours, theirs))
            else:
                others.append(self._pair(f"slot {name!r}", ours, theirs))


def _compare_share(
    match: Callable[[], Matches],
    detail: Detail,
    per_row: list[ArrayPair],
    per_item: list[ArrayPair],
    meter: Meter,
) -> list[Tally]:
    """The ids that only A has, those that only B has, and then the differences of each pair."""
    ours, theirs, *only_in = match()
    tallies = [Tally(detail), Tally(detail)]
    for tally, rows in zip(tallies, only_in, strict=True):
        tally.add(rows)
    for pair in per_row:
        chosen = np.ones(len(ours.rows), bool)
        if pair.is_of_one_array and len(chosen):
            suspects = suspect_rows(pair.a, pair.b, int(ours.rows[0]), int(ours.rows[-1]) + 1)
            chosen = (ours.rows != theirs.rows) | np.isin(ours.rows, suspects)
        own = pair.empty()
        own.compare_matched(ours.rows[chosen], ours.rows[chosen], theirs.rows[chosen], meter)
        tallies.append(own.tally)
    for pair in per_item:
        own = pair.empty()
        own.compare_matched(ours.rows, ours.items, theirs.items, meter)
        tallies.append(own.tally)
    return tallies


def _compare_records(key: str, a: OptimizerRecord, b: OptimizerRecord) -> Iterator[Difference]:
    for name, ours in a.hyperparameters.items():
        theirs = b.hyperparameters.get(name)
        if ours is not None and theirs is not None and not same_value(ours, theirs):
            yield from _unequal(key, name, ours, theirs)
    if a.step is not None and b.step is not None:
        yield from _unequal(key, "the optimizer's step", a.step, b.step)
    for name, ours in a.values.items():
        if name in b.values and tagged.fingerprint(ours) != tagged.fingerprint(b.values[name]):
            yield Difference(key, f"the optimizer's {name} is {ours} in A and {b.values[name]} in B")
    yield from _unequal(key, "the optimizer's state", sorted(a.slots), sorted(b.slots))
