"""Apply a `Rewrite` to what a user names: one checkpoint, or a whole run with its deltas and its pins."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import verify_tree
from embzarr.checkpoint.work import new_save_id, read_mark, write_mark
from embzarr.display import as_html
from embzarr.errors import (
    CheckpointError,
    InvalidCheckpointError,
    StorageError,
    UsageError,
    printable,
    raise_first,
)
from embzarr.format.root import Origin
from embzarr.format.rules import Rule
from embzarr.messages import Note, grouped
from embzarr.rewriting.engine import Engine, NewBase, Rewrite, check_is_known
from embzarr.run.folder import Folder, is_checkpoint
from embzarr.run.listing import checkpoints_in
from embzarr.run.names import StepName
from embzarr.storage import Location, open_destination
from embzarr.storage.base import WORK, Store
from embzarr.storage.zipped import ZipStore


@dataclass(frozen=True, repr=False)
class RewriteReport:
    path: str
    written: list[str]
    """The location of each checkpoint that this call wrote."""
    kept: list[str]
    """Those that an earlier call had written."""
    notes: list[Note]
    """What was left out, lost or not judged."""

    def lines(self) -> Iterator[str]:
        count = "" if self.written == [self.path] else f"{len(self.written):,} checkpoints to "
        kept = f"; {len(self.kept):,} were there already" if self.kept else ""
        yield f"Wrote {count}{self.path}{kept}."
        yield from grouped(self.notes, most=100)

    def __repr__(self) -> str:
        return "\n".join(printable(line, keep="") for line in self.lines())

    def _repr_html_(self) -> str:
        title, *lines = self.lines()
        return as_html(title, lines)


class Source(NamedTuple):
    """A checkpoint or a run, of which there may be several copies."""

    folders: list[Folder]
    names: list[str]
    """Those of a run's checkpoints, the newest first."""
    notes: list[Note]

    @classmethod
    def at(cls, *locations: Location) -> "Source":
        folders, notes = list(map(Folder, locations)), []
        members = [member for folder in folders for member in checkpoints_in(folder)]
        names = list(dict.fromkeys(each.name for each in reversed(members) if not each.is_link))
        if members:
            others = set(folders[0].contents().others).union(each.name for each in members) - set(names)
            notes = [Note(name, "left out, as it is a link or no checkpoint") for name in sorted(others)]
            if WORK in folders[0].contents().names:
                notes.append(
                    Note(folders[0].location, "it is itself an unfinished copy, and may lack checkpoints")
                )
        return cls(folders, sorted(names, key=_newest_first), notes)

    def copies(self, name: str | None = None) -> list[Store]:
        return [folder.store.child(name) if name else folder.store for folder in self.folders]


def _newest_first(name: str) -> tuple[int, ...]:
    place = StepName.parse(name)
    return (0, -place.attempt, -place.step) if place else (1,)


def apply(rewrite: Rewrite, source: Source, destination: Location) -> RewriteReport:
    store = open_destination(destination)
    _check_is_outside(store, source.copies())
    rewrite.notes += source.notes
    if source.names:
        written, kept = _Run(rewrite, source, store).write()
    else:
        written, kept = _write_one(rewrite, source, store)
    if rewrite.workers.stayed:
        rewrite.notes.append(rewrite.workers.note)
    return RewriteReport(store.location, written, kept, list(dict.fromkeys(rewrite.notes)))


def _check_is_outside(destination: Store, sources: Sequence[Store]) -> None:
    if any(f"{destination.location}/".startswith(f"{each.location}/") for each in sources):
        raise UsageError("the destination must lie outside the source, which never changes")


def _write_one(rewrite: Rewrite, source: Source, destination: Store) -> tuple[list[str], list[str]]:
    """Returns what was written, and what was there already."""
    tree = rewrite.open(source.copies())
    check_is_known(tree)
    if tree.run().base:
        _check_is_outside(destination, [tree.base.store])
    if rewrite.is_mirror and _is_made_from(destination, tree, rewrite.operation):
        return [], [destination.location]
    _blame_damage(rewrite, tree, destination)
    rewrite.prepare([tree])
    engine, meter = Engine(rewrite), rewrite.workers.meter
    meter.total = meter.done + (engine.size(tree, stays_delta=False) if meter.progress else 0)
    engine.write(tree, destination, rewrite.base, is_of_run=False)
    meter.advance(meter.total - meter.done)
    return [destination.location], []


def _blame_damage(rewrite: Rewrite, tree: Tree, destination: Store) -> None:
    """A source whose root is damaged differs from its sound copy, which nobody may be told to remove."""
    if rewrite.is_mirror and is_checkpoint(destination):
        raise_first(verify_tree(tree, quick=True).problems)


def _is_made_from(destination: Store, tree: Tree, operation: str) -> bool:
    with suppress(InvalidCheckpointError):
        found = Tree(destination)
        source = found.run().source
        is_rewritten = source and (source.sha256, source.operation) == (tree.root_sha256, operation)
        return found.root_sha256 == tree.root_sha256 or bool(is_rewritten)
    return False


class _Run:
    """The folder is marked until all is there. Each checkpoint is committed whole, and after its base."""

    def __init__(self, rewrite: Rewrite, source: Source, destination: Store) -> None:
        if isinstance(destination, ZipStore):
            raise UsageError(
                "a ZIP file holds one checkpoint, and not a run; name one of the run's checkpoints"
            )
        if rewrite.base:
            raise UsageError("base= is for one checkpoint; in a run, each delta keeps its own base")
        self._rewrite, self._source, self._folder = rewrite, source, Folder(destination.location)
        self._engine = Engine(rewrite)
        # A mirror may go on from any copy of its source, and other work only from the same folder.
        made_from = True if rewrite.is_mirror else source.folders[0].location
        self._identity = rewrite.operation, rewrite.options, made_from
        self._failures: list[CheckpointError] = []

    def write(self) -> tuple[list[str], list[str]]:
        rewrite, store, meter = self._rewrite, self._folder.store, self._rewrite.workers.meter
        is_marked = self._check_destination()
        trees = {}
        for name in self._source.names:
            with self._trying(name):
                tree = rewrite.open(self._source.copies(name))
                check_is_known(tree)
                tree.run()
                trees[name] = tree
        rewrite.prepare(list(trees.values()))
        bases = {name: base for name, tree in trees.items() if (base := _base_among(tree, trees))}
        there = set(store.children())
        kept = [n for n in trees if n in there and _is_made_from(store.child(n), trees[n], rewrite.operation)]
        for name in kept:
            rewrite.recall(trees[name], store.child(name))
        in_order = dict.fromkeys(each for name in trees for each in (bases.get(name, name), name))
        sizes = {name: 0 for name in in_order if name not in kept}
        if meter.progress:
            for name in sizes:
                with suppress(CheckpointError):  # it will be met again
                    sizes[name] = self._engine.size(trees[name], stays_delta=name in bases)
        meter.total, written = meter.done + sum(sizes.values()), []

        if not is_marked and (sizes or self._failures):
            store.put(WORK, write_mark(Origin.new(new_save_id()), self._identity))
        self._copy_pins()
        for name, size in sizes.items():
            end = meter.done + size
            with self._trying(name):
                _blame_damage(rewrite, trees[name], store.child(name))
                new_base = NewBase(Tree(store.child(bases[name]), is_base=True)) if name in bases else None
                self._engine.write(trees[name], store.child(name), new_base, is_of_run=True)
                store.child(name).note_commit()
                written.append(name)
            meter.advance(max(0, end - meter.done))
        if self._failures:
            self._failures[0].message += f"; all that is whole in the source was copied to {store.location}"
            raise_first(self._failures)
        store.remove(WORK)
        return [store.child(name).location for name in written], [store.child(name).location for name in kept]

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            members = [folder.look(name) for folder in self._source.folders]
            if not any(each.is_committed or (each.own_files and each.fault) for each in members):
                self._rewrite.notes.append(Note(name, "left out, as it is deleted or is no checkpoint"))
                return
            error.message += f" (in {name})"
            if not self._rewrite.is_mirror or not isinstance(error, InvalidCheckpointError):
                raise
            self._failures.append(error)

    def _check_destination(self) -> bool:
        """Returns whether it has our mark."""
        folder, ours = self._folder, self._source.folders[0]
        if is_checkpoint(folder.store) or os.path.isfile(folder.location):
            raise StorageError(
                f"{folder.location} already exists, and is no run's folder", rule=Rule.COMMIT_IMMUTABLE
            )
        if read_mark(folder.store, WORK, self._identity, "give another folder"):
            return True
        contents = folder.contents()
        if contents.names and not self._rewrite.is_mirror:
            message = f"{folder.location} already exists, and embzarr never overwrites; give a new folder"
            raise StorageError(message, rule=Rule.COMMIT_IMMUTABLE)
        there, here = folder.latest_record(contents.places), ours.latest_record(ours.contents().places)
        if there and here and there.run and here.run and not there.run.matches(here.run):
            raise UsageError(
                f"{folder.location} holds another run, with {there.managed_as}; give another folder"
            )
        return False

    def _copy_pins(self) -> None:
        """Before the checkpoints, so that none is ever there without its pin."""
        there = self._folder.contents()
        for folder in self._source.folders:
            contents = folder.contents()
            for place in contents.pinned - there.pinned:
                self._folder.pin(place, folder.why_pinned(place), is_copied=True)
            for place in contents.unpinned - there.unpinned:
                self._folder.lift_automatic_pin(place)


def _base_among(delta: Tree, trees: Mapping[str, Tree]) -> str | None:
    """The name of its base, if it is a delta and that is one of `trees`."""
    base = delta.run().base
    if not base or not base.sibling or base.sibling not in trees:
        return None
    return base.sibling if trees[base.sibling].root_sha256 == base.sha256 else None
