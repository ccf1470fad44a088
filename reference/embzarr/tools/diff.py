"""`diff`: compare two checkpoints by their values and optimizer state, whatever their layout."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from embzarr.array.source import ArraySource, Regrouped, read_rows
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.id_map import IdMapItems
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError
from embzarr.format import dtypes, tagged
from embzarr.format.documents import Json, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX, RAW_IDS, ROWS, TABLES, Entry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.optimizer import OptimizerRecord, same_value
from embzarr.format.root import Listing, Run
from embzarr.format.state import MODEL, JobState, from_tagged
from embzarr.format.tagged import Tagged
from embzarr.messages import Note
from embzarr.parallel import Meter, Progress, run_tasks
from embzarr.storage import Location, open_store

SHOWN_ROWS = 10
_ROW_MEAN_TOLERANCE = 2.0**-22  # a mean that was stored as float32 has been rounded once
_IDS_PER_PASS = 2**19
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class DifferingRows:
    count: int
    first: list[int]
    """Row numbers, or raw ids where ids have moved."""
    largest: float | None
    """Infinite where only one side is finite, and None where only one side has the rows."""


@dataclass(frozen=True)
class Difference:
    note: Note
    rows: DifferingRows | None = None

    def to_json(self) -> Json:
        document = {"key": self.note.key, "message": self.note.text}
        if rows := self.rows:
            largest = math.inf if rows.largest is None else rows.largest
            document |= tagged.encode({"count": rows.count, "first": rows.first, "largest": largest}, "rows")
        return document


@dataclass(frozen=True)
class DiffReport:
    differences: list[Difference]
    notes: list[Note]
    entries: int
    """How many pairs of entries were compared."""

    def to_json(self) -> Json:
        return {
            "same": not self.differences,
            "differences": [difference.to_json() for difference in self.differences],
            "notes": [{"key": note.key, "message": note.text} for note in self.notes],
        }


def diff(
    a: Location, b: Location, *, weights_only: bool = False, progress: Progress | None = None
) -> DiffReport:
    tree_a, tree_b = Tree(open_store(a)), Tree(open_store(b))
    meter, compared = Meter(progress), 0
    try:
        found = list(_compare_runs(tree_a.run(), tree_b.run()))
        found += _compare_state(StoredState(tree_a), StoredState(tree_b), weights_only, meter)
        in_a, in_b = _listings(tree_a, weights_only), _listings(tree_b, weights_only)
        paired = set()
        for listing, partners in _pair_up(in_a, in_b):
            if not partners:
                found.append(Difference(Note(listing.key, "only in A")))
            for partner in partners:
                if set(listing.keys).isdisjoint(partner.keys):
                    found.append(Note(listing.key, f"compared with {partner.key!r}, by its short name"))
                ours, theirs = tree_a.entry(listing), tree_b.entry(partner)
                if weights_only:
                    ours, theirs = ours.without_optimizer(), theirs.without_optimizer()
                found += _compare_entries(ours, theirs, meter)
                paired.add(partner)
                compared += 1
        found += [Difference(Note(listing.key, "only in B")) for listing in in_b if listing not in paired]
    except CheckpointError as error:
        error.message += f" (in {error.checkpoint})" if error.checkpoint else ""
        raise
    differences = [each for each in found if isinstance(each, Difference)]
    return DiffReport(differences, [each for each in found if isinstance(each, Note)], compared)


def _compare_runs(a: Run, b: Run) -> Iterator[Note | Difference]:
    if a.step != b.step:
        yield Note("run", f"the steps are {a.step} and {b.step}")
    if tagged.fingerprint(a.metadata) != tagged.fingerprint(b.metadata):
        yield Note("run", "the metadata differs")
    for key in {**a.extra_state, **b.extra_state}:
        in_both = key in a.extra_state and key in b.extra_state
        if not in_both or tagged.fingerprint(a.extra_state[key]) != tagged.fingerprint(b.extra_state[key]):
            yield Difference(Note(key, "the extra state differs"))


def _compare_state(
    a: StoredState, b: StoredState, weights_only: bool, meter: Meter
) -> Iterator[Note | Difference]:
    in_a, in_b = a.manifest, b.manifest
    for name in dict.fromkeys([*in_a.names, *in_b.names]):
        if weights_only and name != MODEL:
            continue
        if name not in in_a.names or name not in in_b.names:
            yield Difference(Note(name, f"state only in {'A' if name in in_a.names else 'B'}"))
            continue
        if _outline(in_a, name) != _outline(in_b, name):
            yield Difference(Note(name, "the state differs"))
        records = in_a.rank_values.get(name)
        for key in in_a.keys_of(name):
            if key in b.listings and not (records and key == records.key):
                yield from _compare_entries(a.entry(key), b.entry(key), meter)
        counts = [each.world_size if name in each.rank_values else 0 for each in (in_a, in_b)]
        if counts[0] != counts[1]:
            yield from _unequal(name, "the number of ranks with state of their own", *counts)
        elif ranks := [
            rank for rank in range(counts[0]) if _of_rank(a, name, rank) != _of_rank(b, name, rank)
        ]:
            rows = DifferingRows(len(ranks), ranks[:SHOWN_ROWS], None)
            yield Difference(Note(name, f"the state differs on {len(ranks):,} of {counts[0]:,} ranks"), rows)


def _outline(state: JobState, name: str) -> bytes:
    """Without where and how the arrays were held, which is layout."""
    return tagged.fingerprint(
        from_tagged(
            state.values.get(name), lambda each, _: (each.tag, each.body.get("key"), each.body.get("hex"))
        )
    )


def _of_rank(state: StoredState, name: str, rank: int) -> bytes:
    def summed_up(array: Tagged, values: NDArray, dtype: str, _: object) -> object:
        return array.tag, dtype, values.shape, digest(values.tobytes())

    return tagged.fingerprint(state.rank_value(name, rank, summed_up))


def _listings(tree: Tree, weights_only: bool) -> list[Listing]:
    return [each for each in tree.listings() if not (weights_only and each.key.startswith(OPTIMIZER_PREFIX))]


def _pair_up(a: list[Listing], b: list[Listing]) -> Iterator[tuple[Listing, list[Listing]]]:
    """By key or alias, and then tables by a short name that is unique on both sides."""
    by_key = {key: listing for listing in b for key in listing.keys}
    keys_in_a = {key for listing in a for key in listing.keys}
    uses = Counter(listing.name for listing in a + b if listing.section == TABLES)
    by_name = {each.name: each for each in b if each.section == TABLES and keys_in_a.isdisjoint(each.keys)}
    for listing in a:
        partners = list(dict.fromkeys(by_key[key] for key in listing.keys if key in by_key))
        if not partners and listing.section == TABLES and uses[listing.name] == 2 and listing.name in by_name:
            partners = [by_name[listing.name]]
        yield listing, partners


class _Tally:
    """Counts the rows that differ, from several threads."""

    def __init__(self) -> None:
        self.count, self.largest = 0, 0.0
        self.first: list[int] = []
        self._lock = threading.Lock()

    def add(self, labels: NDArray, gap: float = 0.0) -> None:
        with self._lock:
            self.count += len(labels)
            self.first = sorted([*self.first, *np.sort(labels)[:SHOWN_ROWS].tolist()])[:SHOWN_ROWS]
            self.largest = max(self.largest, gap)


class _ArrayPair:
    """One array of each side, and the rows in which they have been found to differ."""

    def __init__(self, label: str, a: ArraySource, b: ArraySource, relative_tolerance: float = 0.0) -> None:
        self.label, self.a, self.b, self._tolerance = label, a, b, relative_tolerance
        self.tally = _Tally()

    def compare_by_row(self, meter: Meter) -> None:
        def compare(slab: Box) -> None:
            self._compare(np.arange(*slab.rows), read_rows(self.a, *slab.rows), read_rows(self.b, *slab.rows))
            meter.advance(slab.volume * self.a.itemsize)

        run_tasks(partial(compare, slab) for slab in self.a.slabs(self.a.whole, BATCH_BYTES))

    def compare_matched(self, ids: NDArray, rows_a: NDArray, rows_b: NDArray) -> None:
        def compare(part: slice) -> None:
            a = dtypes.to_readable(self.a.take(rows_a[part]), self.a.dtype)
            b = dtypes.to_readable(self.b.take(rows_b[part]), self.b.dtype)
            self._compare(ids[part], a, b)

        height = max(1, BATCH_BYTES // (8 * max(1, math.prod(self.a.shape[1:]))))
        run_tasks(partial(compare, slice(start, start + height)) for start in range(0, len(ids), height))

    def _compare(self, labels: NDArray, a: NDArray, b: NDArray) -> None:
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        unequal = a != b
        rows = np.flatnonzero(unequal.any(axis=1))
        if not len(rows):
            return
        a, b, unequal = a[rows].astype(np.float64), b[rows].astype(np.float64), unequal[rows]
        unequal &= ~(np.isnan(a) & np.isnan(b))
        with np.errstate(all="ignore"):
            gap = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
            if self._tolerance:
                unequal &= ~np.isclose(a, b, rtol=self._tolerance, atol=0)
        self.tally.add(labels[rows[unequal.any(axis=1)]], float(gap.max(initial=0, where=unequal)))


def _unequal(key: str, what: str, a: object, b: object) -> list[Difference]:
    return [] if a == b else [Difference(Note(key, f"{what} is {a} in A and {b} in B"))]


def _row_space(entry: Entry) -> str:
    return f"{entry.id_map.scheme} slots" if entry.id_map else "index"


def _compare_entries(a: StoredEntry, b: StoredEntry, meter: Meter) -> Iterator[Note | Difference]:
    key = a.entry.key
    yield from _unequal(key, "the type", a.entry.dtype, b.entry.dtype)
    misfit = _unequal(key, "the shape", a.entry.shape, b.entry.shape)
    misfit = misfit or _unequal(key, "the row space", _row_space(a.entry), _row_space(b.entry))
    if misfit:
        yield from misfit
        return

    per_row = [_ArrayPair(a.entry.value_path, a.values(), b.values())]
    record_a, record_b = a.entry.optimizer, b.entry.optimizer
    kinds = [record.kind if record else "absent" for record in (record_a, record_b)]
    yield from _unequal(key, "the optimizer", *kinds)
    if record_a and record_b and record_a.kind == record_b.kind:
        yield from _compare_records(key, record_a, record_b)
        slots, found = _pair_slots(a, b)
        per_row += slots
        yield from found

    in_map = []
    if (map_a := a.entry.id_map) and (map_b := b.entry.id_map):
        yield from _unequal(key, "the id map's arrays", sorted(map_a.arrays), sorted(map_b.arrays))
        yield from _unequal(key, "the id map's parameters", dict(map_a.parameters), dict(map_b.parameters))
        shared = [name for name in map_a.arrays if name in map_b.arrays]
        in_map = [_ArrayPair(name, a.array(f"id_map/{name}"), b.array(f"id_map/{name}")) for name in shared]
    placement = [pair for pair in in_map if pair.label in (RAW_IDS, ROWS)]
    per_item = [pair for pair in in_map if pair not in placement]

    for pair in placement:
        pair.compare_by_row(meter)
    ids_moved = any(pair.tally.count for pair in placement)
    if ids_moved:
        yield Note(
            key, "ids live in different rows, so rows are compared by raw id, and rows with no id are not"
        )
        yield from _compare_by_raw_id(a, b, per_row, per_item)
    else:
        for pair in per_row + per_item:
            pair.compare_by_row(meter)
    for pair in per_row + per_item:
        if count := pair.tally.count:
            where = "raw ids" if ids_moved else f"of {pair.a.shape[0]:,} rows"
            rows = DifferingRows(count, pair.tally.first, pair.tally.largest)
            yield Difference(Note(key, f"{pair.label} differs in {count:,} {where}"), rows)


def _compare_records(key: str, a: OptimizerRecord, b: OptimizerRecord) -> Iterator[Difference]:
    for name, ours in a.hyperparameters.items():
        theirs = b.hyperparameters.get(name)
        if ours is not None and theirs is not None and not same_value(ours, theirs):
            yield from _unequal(key, name, ours, theirs)
    if a.step is not None and b.step is not None:
        yield from _unequal(key, "the optimizer's step", a.step, b.step)
    for name, ours in a.values.items():
        if name in b.values and tagged.fingerprint(ours) != tagged.fingerprint(b.values[name]):
            yield Difference(Note(key, f"the optimizer's {name} is {ours} in A and {b.values[name]} in B"))
    yield from _unequal(key, "the optimizer's state", sorted(a.slots), sorted(b.slots))


def _pair_slots(a: StoredEntry, b: StoredEntry) -> tuple[list[_ArrayPair], list[Note | Difference]]:
    """The slots that can be compared, and what there is to say about their layouts."""
    key, record_a, record_b = a.entry.key, a.entry.optimizer, b.entry.optimizer
    assert record_a and record_b
    pairs = []
    found: list[Note | Difference] = []
    for name in [name for name in record_a.slots if name in record_b.slots]:
        ours, theirs = a.slot(name), b.slot(name)
        cuts_a, cuts_b = record_a.slots[name].column_bounds, record_b.slots[name].column_bounds
        if cuts_a and cuts_b and cuts_a != cuts_b and record_a.can_regroup(name):
            found.append(
                Note(key, f"{name!r} is cut at {list(cuts_a)} and {list(cuts_b)}; comparing row means")
            )
            uncut = (0, a.entry.shape[1])
            means = Regrouped(ours, cuts_a, uncut), Regrouped(theirs, cuts_b, uncut)
            pairs.append(_ArrayPair(f"the row mean of {name!r}", *means, _ROW_MEAN_TOLERANCE))
        elif misfit := _unequal(key, f"the layout of {name!r}", (ours.shape, cuts_a), (theirs.shape, cuts_b)):
            found += misfit
        else:
            pairs.append(_ArrayPair(f"slot {name!r}", ours, theirs))
    return pairs, found


def _compare_by_raw_id(
    a: StoredEntry, b: StoredEntry, per_row: list[_ArrayPair], per_item: list[_ArrayPair]
) -> list[Difference]:
    """Compare the pairs, a bounded share of the ids at a time. Returns the ids that only one side has."""
    only_in = {"A": _Tally(), "B": _Tally()}
    passes = ceil_div(a.entry.shape[0], _IDS_PER_PASS)
    for share in range(passes):
        ours, theirs = _share_of_ids(a, share, passes), _share_of_ids(b, share, passes)
        ids, in_a, in_b = np.intersect1d(ours.raw_ids, theirs.raw_ids, return_indices=True)
        order = np.argsort(ours.rows[in_a])  # so that at least one table is read from top to bottom
        ids, in_a, in_b = ids[order], in_a[order], in_b[order]
        for pair in per_row:
            pair.compare_matched(ids, ours.rows[in_a], theirs.rows[in_b])
        for pair in per_item:
            pair.compare_matched(ids, ours.items[in_a], theirs.items[in_b])
        only_in["A"].add(np.setdiff1d(ours.raw_ids, ids))
        only_in["B"].add(np.setdiff1d(theirs.raw_ids, ids))
    return [
        Difference(
            Note(a.entry.key, f"{tally.count:,} raw ids are only in {side}"),
            DifferingRows(tally.count, tally.first, None),
        )
        for side, tally in only_in.items()
        if tally.count
    ]


def _share_of_ids(stored: StoredEntry, share: int, passes: int) -> IdMapItems:
    id_map = stored.id_map()
    assert id_map
    parts = [np.empty((3, 0), np.int64)]
    for block in id_map.in_item_order():
        chosen = (block.raw_ids.view(np.uint64) * _SCRAMBLE >> np.uint64(32)) % passes == share
        parts.append(np.stack([column[chosen] for column in block]))
    return IdMapItems(*np.hstack(parts))
