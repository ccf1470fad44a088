"""`repair`: a copy that takes each part from wherever it survives, and a salvage of the rest."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from embzarr.array.spool import Spool
from embzarr.checkpoint import sums
from embzarr.checkpoint.damage import EntryDamage
from embzarr.checkpoint.tree import Tree, open_with_hints
from embzarr.checkpoint.verification import Checked, VerifyReport, verify_tree
from embzarr.errors import CheckpointError, InvalidCheckpointError, raise_first
from embzarr.format.documents import digest
from embzarr.format.entries import TABLES
from embzarr.format.ranges import RowRanges
from embzarr.format.row_space import FENCES, KEY_ROWS, KEYS, RAW_IDS, ROWS, IdMap
from embzarr.format.rules import Rule
from embzarr.format.run import LostRows
from embzarr.parallel import Progress
from embzarr.rewriting.engine import Change, Contents, Rewrite, entries_of
from embzarr.rewriting.job_state import drop_names
from embzarr.rewriting.mended import MendedTree, versions_of
from embzarr.rewriting.runs import RewriteReport, Source, apply
from embzarr.rows.vacating import without_items, without_rows
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store
from embzarr.workers import Workers

_INDEX_OF_IDS = {KEYS, KEY_ROWS, FENCES}
_DAMAGE = {
    Rule.MANIFEST_PRESENT,
    Rule.MANIFEST_DIGEST,
    *(rule for rule in Rule if rule.startswith(("file-", "chunk-", "index-crc", "crc-table"))),
}
"""The rules that damage to an array's files breaks."""


@dataclass(frozen=True, repr=False)
class RepairReport(RewriteReport):
    lost: Mapping[str, list[LostRows]]
    """By the location of each checkpoint of the source that was salvaged, what it has lost."""


def repair(
    source: Location,
    destination: Location,
    *,
    copies: Sequence[Location] = (),
    salvage: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> RepairReport:
    """Build a whole checkpoint or run from a damaged one and other `copies` of it, chunk by chunk.

    Indexes are made anew where no copy has them. If anything else is lost it fails, unless `salvage` asks for
    zeros in those rows' values and optimizer state. The new checkpoint then records which they are.
    """
    others = [copies] if isinstance(copies, str | os.PathLike) else copies
    for store in map(open_store, others):
        if reason := store.why_no_checkpoint():
            raise InvalidCheckpointError(f"the copy {store.location} {reason}")
    rewrite = _Repair(Workers(executor, progress), salvage, open_store(destination).scratch_folder)
    report = apply(rewrite, Source.at(source, *others), destination)
    return RepairReport(**vars(report), lost=rewrite.lost)


class _Repair(Rewrite):
    operation = "repair"

    def __init__(self, workers: Workers, salvage: bool, folder: str) -> None:
        super().__init__(workers)
        self._salvage, self._folder = salvage, folder
        self._checked: Checked = {}
        self._reports: dict[str, VerifyReport] = {}
        self.lost: dict[str, list[LostRows]] = {}

    def open(self, copies: Sequence[Store]) -> Tree:
        try:
            return MendedTree(copies)
        except CheckpointError:
            return open_with_hints(copies[0])

    def _report(self, tree: Tree) -> VerifyReport:
        if tree.root_sha256 not in self._reports:
            self._reports[tree.root_sha256] = verify_tree(tree, False, self.workers, checked=self._checked)
        return self._reports[tree.root_sha256]

    def prepare(self, trees: Sequence[Tree]) -> None:
        for tree in trees:
            report, where = self._report(tree), tree.store.location
            if fatal := [each for each in report.problems if not _can_be_salvaged(each, report)]:
                fatal[0].message += f"; no copy of {where} makes up for that, and it cannot be salvaged"
                raise_first(fatal)
            damage = report.damage.values()
            if not self._salvage and any(each.elements.keys() - _INDEX_OF_IDS for each in damage):
                worst = sorted(report.problems, key=lambda each: each.rows == (0, 0))
                remedy = "Name another in copies=, or pass salvage=True"
                worst[0].message += f"; no copy of {where} has it whole. {remedy}"
                raise_first(worst)

    def changes(self, tree: Tree) -> bool:
        """A delta whose base has been changed finds it gone, and so is rewritten too."""
        return not self._report(tree).ok

    def documents(self, tree: Tree) -> dict[str, bytes]:
        """The archive's own where some list of sums vouches for them, and else those of this release."""
        assert isinstance(tree, MendedTree)
        lists = [
            sums.listed_sums(each)[0] for each in versions_of(tree.copies, sums.SUMS, sums.MOST_SUMS_BYTES)
        ]
        found = {}
        for path, ours in sums.own_documents(tree).items():
            vouched, versions = {each.get(path) for each in lists}, versions_of(tree.copies, path)
            if path != sums.SUMS and (versions or any(vouched) or path == sums.SPEC):
                found[path] = next((data for data in versions if digest(data) in vouched), ours)
        return sums.with_sums(tree, found)

    def contents(self, tree: Tree) -> Contents:
        contents, damage, lost = Contents.of(tree), self._report(tree).damage, []
        names = [
            name for name, records in contents.state.rank_values.items() if _has_lost(damage.get(records.key))
        ]
        lost += [LostRows(name, "state", RowRanges()) for name in names]
        drop_names(contents, names)
        kept = {each.key for each in contents.listings}
        for key, each in damage.items():
            if key in kept:
                contents.replaced[key], of_entry = _salvaged(each)
                lost += of_entry
        if any(_has_lost_ids(each) for each in damage.values()):
            lost += self._with_new_ids(tree, contents, damage)
        contents.run = replace(contents.run, lost=(*contents.run.lost, *lost))
        if lost:
            self.lost[tree.store.location] = lost
            self.notes += [each.note for each in contents.run.lost]
        return contents

    def _with_new_ids(
        self, tree: Tree, contents: Contents, damage: Mapping[str, EntryDamage]
    ) -> list[LostRows]:
        """Tables that share ids all get those of the one that has lost the fewest."""
        sharing: dict[str, list[EntryDamage]] = {}
        for stored in entries_of(tree, tree.index(TABLES)):
            if stored.entry.ids:
                key = stored.entry.key
                sharing.setdefault(stored.entry.follows or key, []).append(
                    damage.get(key) or EntryDamage(stored, {})
                )
        lost = []
        for tables in (each for each in sharing.values() if any(map(_has_lost_ids, each))):
            best = min(tables, key=lambda each: each.rows_of("ids").count)
            ids, rows = best.readable.ids(), best.rows_of("ids")
            assert ids
            built = without_rows(ids, rows, Spool(self._folder))
            for change in (contents.change_of(each.stored) for each in tables):
                entry = replace(change.entry, row_space=built.record)
                contents.replaced[entry.key] = change._replace(
                    entry=entry, new={**change.new, **built.sources}
                )
                if rows:
                    lost.append(LostRows(entry.key, "ids", rows))
        return lost


def _can_be_salvaged(problem: CheckpointError, report: VerifyReport) -> bool:
    """Damage to an array, of which the rows are known. A broken rule, or a failure to read, is neither."""
    return (
        isinstance(problem, InvalidCheckpointError)
        and problem.table in report.damage
        and problem.rule in _DAMAGE
    )


def _has_lost(damage: EntryDamage | None) -> bool:
    return bool(damage and damage.elements)


def _has_lost_ids(damage: EntryDamage) -> bool:
    return bool(damage.stored.entry.ids) and any(map(damage.stored.entry.row_space.owns, damage.elements))


def _salvaged(damage: EntryDamage) -> tuple[Change, list[LostRows]]:
    """A row whose values are lost loses its optimizer state too.

    One that has lost only that keeps its values.
    """
    entry, readable = damage.stored.entry, damage.readable
    values = damage.rows_of("values")
    zeroed = dict(damage.elements)
    for path in entry.row_arrays:
        if damage.part_of(path) == "optimizer":
            zeroed[path] = values | damage.rows_of("optimizer")
        elif damage.part_of(path) != "columns":
            zeroed[path] = values
    new = {path: readable.array(path) for path in damage.unopened}
    lost = [each for each in damage.lost if each.part != "ids"]
    if isinstance(entry.row_space, IdMap) and (paths := list(filter(entry.row_space.owns, damage.elements))):
        placing = [path for path in paths if path.partition("/")[2] in (RAW_IDS, ROWS)]
        items = RowRanges.union(damage.elements[path] for path in placing)
        arrays, rows = without_items(entry.row_space, readable.id_arrays(), items.rows())
        new |= arrays
        if items:
            lost.append(LostRows(entry.key, "ids", RowRanges.of_rows(rows)))
        if others := RowRanges.union(damage.elements[path] for path in paths if path not in placing) - items:
            ids = readable.id_map()
            assert ids
            lost.append(LostRows(entry.key, "state", ids.rows_at(f"id_map/{RAW_IDS}", others)))
    return Change(entry, new, zeroed), lost
