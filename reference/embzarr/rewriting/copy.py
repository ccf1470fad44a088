"""`copy`: a rewrite that changes nothing, and so can mirror a live run."""

from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

from embzarr.checkpoint import sums
from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, UsageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.root import NODES
from embzarr.messages import Note
from embzarr.parallel import Progress
from embzarr.rewriting.engine import Rewrite
from embzarr.rewriting.runs import RewriteReport, Source, apply
from embzarr.run.folder import Folder
from embzarr.run.listing import decision_for
from embzarr.run.names import PINNED
from embzarr.run.pruning import Pruner
from embzarr.run.survey import Survey
from embzarr.storage import Location
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.workers import Workers


def copy(
    source: Location,
    destination: Location,
    *,
    prune: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> RewriteReport:
    """Copy a checkpoint or a run byte for byte, and check every chunk on the way.

    Called again, it copies only the checkpoints that are new. It deletes nothing, unless `prune` applies the
    run's own rules and pins at the destination. A delta that would not find its base there is made whole.
    """
    found = Source.at(source)
    if prune and not found.names:
        raise UsageError(f"prune=True is for a run, and {found.folders[0].location} holds none")
    report = apply(_Copy(Workers(executor, progress)), found, destination)
    if not prune:
        return report
    return replace(report, notes=report.notes + _pruned(found.folders[0], Folder(destination)))


class _Copy(Rewrite):
    is_mirror = True

    def changes(self, tree: Tree) -> bool:
        with suppress(CheckpointError):  # a web server lists nothing
            ours = (*NODES, MANIFEST_NAME, sums.SUMS, sums.SPEC, "schema")
            others = (name for name in tree.store.children() if name not in ours and name[:1] != ".")
            self.notes += [Note(name, "left out, as it is no part of the checkpoint") for name in others]
        return False


def _pruned(source: Folder, folder: Folder) -> list[Note]:
    """A pin that came from the source goes when the source's does. One that was made here stays."""
    for place in folder.contents().pinned - source.contents().pinned:
        if folder.is_pin_copied(place):
            folder.store.remove(PINNED + place.name)
    before, survey = folder.contents(), Survey(folder)
    pruner = Pruner(survey, DEFAULT_TIMEOUT)
    pruner.delete(decision_for(survey, before).delete, before)
    gone = sorted(set(before.places) - set(folder.committed(folder.contents().places)))
    warnings = [Note(folder.location, text) for text in pruner.take_warnings()]
    return [Note(place.name, "pruned") for place in gone] + warnings
