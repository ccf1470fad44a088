"""Walk two checkpoints side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, Regrouped
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError
from embzarr.format.entries import DENSE, OPTIMIZER_PREFIX, RAW_IDS, ROWS, TABLES, TableEntry
from embzarr.format.optimizer import OptimizerRecord, same_value
from embzarr.format.root import Listing
from embzarr.format.tagged import fingerprint
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location, open_store
from embzarr.tools.comparing.raw_ids import match_ids
from embzarr.tools.comparing.rows import RowTally, compare_by_row, compare_matched

# A mean that was stored as float32 has been rounded once.
_ROW_MEAN_TOLERANCE = 2.0**-22


class Finding(NamedTuple):
    key: str
    text: str
    rows: RowTally | None = None


@dataclass
class Comparison:
    differences: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    entries: int = 0


class _Pair(NamedTuple):
    label: str
    a: ArraySource
    b: ArraySource
    tally: RowTally


def compare(
    a: Location, b: Location, with_optimizer: bool = True, progress: Progress | None = None
) -> Comparison:
    trees = Tree(open_store(a)), Tree(open_store(b))
    result, meter = Comparison(), Meter(progress)
    try:
        _compare_runs(trees, result)
        indexes = [
            [
                x
                for x in tree.index(TABLES) + tree.index(DENSE)
                if with_optimizer or not x.key.startswith(OPTIMIZER_PREFIX)
            ]
            for tree in trees
        ]
        for listings in _pair_up(indexes[0], indexes[1], result):
            nodes = [tree.entry(listing) for tree, listing in zip(trees, listings, strict=True)]
            nodes = nodes if with_optimizer else [node.without_optimizer() for node in nodes]
            _EntryComparison(nodes[0], nodes[1], result, meter).run()
            result.entries += 1
    except CheckpointError as error:
        error.message += f" (in {error.checkpoint})" if error.checkpoint else ""
        raise
    return result


def _compare_runs(trees: Sequence[Tree], result: Comparison) -> None:
    a, b = (tree.run() for tree in trees)
    if a.step != b.step:
        result.notes.append(Finding("run", f"the steps are {a.step} and {b.step}"))
    if fingerprint(a.metadata) != fingerprint(b.metadata):
        result.notes.append(Finding("run", "the metadata differs"))
    for key in {**a.extra_state, **b.extra_state}:
        if len({key in run.extra_state and fingerprint(run.extra_state[key]) for run in (a, b)}) > 1:
            result.differences.append(Finding(key, "the extra state differs"))


def _pair_up(a: list[Listing], b: list[Listing], result: Comparison) -> Iterator[tuple[Listing, Listing]]:
    """By key or alias, and then tables by a short name that is unique on both sides."""
    by_key = {key: listing for listing in b for key in listing.keys}
    keys_in_a = {key for listing in a for key in listing.keys}
    counts = Counter(listing.name for listing in a + b if listing.section == TABLES)
    by_name = {
        x.name: x for x in b if x.section == TABLES and counts[x.name] == 2 and keys_in_a.isdisjoint(x.keys)
    }
    paired = set()
    for listing in a:
        partners = list(dict.fromkeys(by_key[key] for key in listing.keys if key in by_key))
        if not partners and listing.section == TABLES and listing.name in by_name:
            partners = [by_name[listing.name]]
            result.notes.append(Finding(listing.key, f"compared with {partners[0].key!r}, by its short name"))
        if not partners:
            result.differences.append(Finding(listing.key, "only in A"))
        for partner in partners:
            paired.add(partner)
            yield listing, partner
    result.differences += [Finding(listing.key, "only in B") for listing in b if listing not in paired]


class _EntryComparison:
    def __init__(self, a: StoredEntry, b: StoredEntry, result: Comparison, meter: Meter) -> None:
        self._a, self._b, self._result, self._meter = a, b, result, meter

    def _differ(self, text: str, rows: RowTally | None = None) -> None:
        self._result.differences.append(Finding(self._a.entry.key, text, rows))

    def _note(self, text: str) -> None:
        self._result.notes.append(Finding(self._a.entry.key, text))

    def _same(self, what: str, a: object, b: object) -> bool:
        if a != b:
            self._differ(f"{what} is {a} in A and {b} in B")
        return a == b

    def run(self) -> None:
        a, b = self._a.entry, self._b.entry
        self._same("the type", a.dtype, b.dtype)
        maps = [entry.id_map if isinstance(entry, TableEntry) else None for entry in (a, b)]
        spaces = [id_map.scheme + " slots" if id_map else "index" for id_map in maps]
        if not (self._same("the shape", a.shape, b.shape) and self._same("the row space", *spaces)):
            return
        pairs = [
            _Pair(a.value_path, self._a.values(), self._b.values(), RowTally()),
            *self._optimizer_pairs(),
        ]
        extras = []
        if maps[0] and maps[1]:
            self._same("the id map's arrays", sorted(maps[0].arrays), sorted(maps[1].arrays))
            self._same("the id map's parameters", dict(maps[0].parameters), dict(maps[1].parameters))
            for name in [name for name in maps[0].arrays if name in maps[1].arrays]:
                views = (side.array(f"id_map/{name}") for side in (self._a, self._b))
                extras.append(_Pair(name, next(views), next(views), RowTally()))
        placement = [pair for pair in extras if pair.label in (RAW_IDS, ROWS)]
        extras = [pair for pair in extras if pair not in placement]
        for pair in placement:
            compare_by_row(pair.a, pair.b, pair.tally, self._meter)
        by_id = any(pair.tally.count for pair in placement)
        if by_id:
            self._compare_by_raw_id(pairs, extras)
        for pair in pairs + extras:
            if not by_id:
                compare_by_row(pair.a, pair.b, pair.tally, self._meter)
            if pair.tally.count:
                where = "raw ids" if by_id else f"of {pair.a.shape[0]:,} rows"
                self._differ(f"{pair.label} differs in {pair.tally.count:,} {where}", pair.tally)

    def _compare_by_raw_id(self, pairs: list[_Pair], extras: list[_Pair]) -> None:
        self._note("ids live in different rows, so rows are compared by raw id, and rows with no id are not")
        lonely = RowTally(), RowTally()
        for matches in match_ids(self._a, self._b):
            for chosen, places in ((pairs, matches.by_row), (extras, matches.by_entry)):
                for pair in chosen:
                    compare_matched(pair.a, pair.b, places, pair.tally)
            for tally, ids in zip(lonely, matches.unmatched, strict=True):
                if len(ids):
                    tally.add(ids, np.zeros(len(ids)), np.full(len(ids), np.inf))
        for tally, side in zip(lonely, "AB", strict=True):
            if tally.count:
                self._differ(f"{tally.count:,} raw ids are only in {side}", tally)

    def _optimizer_pairs(self) -> Iterator[_Pair]:
        a, b = self._a.entry.optimizer, self._b.entry.optimizer
        if not self._same("the optimizer", a.kind if a else "absent", b.kind if b else "absent") or not (
            a and b
        ):
            return
        self._compare_settings(a, b)
        self._same("the optimizer's state", sorted(a.slots), sorted(b.slots))
        for name in [name for name in a.slots if name in b.slots]:
            ours, theirs = self._a.array(a.slot_path(name)), self._b.array(b.slot_path(name))
            bounds = a.slots[name].column_bounds, b.slots[name].column_bounds
            if bounds[0] and bounds[1] and bounds[0] != bounds[1] and a.can_regroup(name):
                self._note(f"{name!r} is cut at {list(bounds[0])} and {list(bounds[1])}; comparing row means")
                whole = (0, self._a.entry.shape[1])
                means = Regrouped(ours, bounds[0], whole), Regrouped(theirs, bounds[1], whole)
                yield _Pair(f"the row mean of {name!r}", *means, RowTally(_ROW_MEAN_TOLERANCE))
            elif self._same(f"the layout of {name!r}", (ours.shape, bounds[0]), (theirs.shape, bounds[1])):
                yield _Pair(f"slot {name!r}", ours, theirs, RowTally())

    def _compare_settings(self, a: OptimizerRecord, b: OptimizerRecord) -> None:
        for name, ours in a.hyperparameters.items():
            theirs = b.hyperparameters.get(name)
            if ours is not None and theirs is not None and not same_value(ours, theirs):
                self._same(name, ours, theirs)
        if a.step is not None and b.step is not None:
            self._same("the optimizer's step", a.step, b.step)
        for name in [name for name in a.values if name in b.values]:
            if fingerprint(a.values[name]) != fingerprint(b.values[name]):
                self._differ(f"the optimizer's {name} is {a.values[name]} in A and {b.values[name]} in B")
