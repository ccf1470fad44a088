"""A folder of checkpoints from one training job: their names, their order, and pruning."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError
from embzarr.format.rules import Rule
from embzarr.stages import Stage, reached
from embzarr.storage.base import Store

_NAME = re.compile(r"step-(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?")


class StepName(NamedTuple):
    """Sorts in the order of saving, from names alone, so that damage cannot hide which is the latest."""

    attempt: int
    """Rises whenever a job saves a step that is not past all those of the attempt before."""
    step: int

    @property
    def name(self) -> str:
        return f"step-{self.step}.{self.attempt}" if self.attempt else f"step-{self.step}"


class Series:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._emptied: set[StepName] = set()
        """Some stores keep a folder whose objects are deleted, and each look into one costs a request."""

    def _newest_first(self) -> list[StepName]:
        matches = map(_NAME.fullmatch, self.store.children())
        return sorted(
            (StepName(int(match[2] or 0), int(match[1])) for match in matches if match), reverse=True
        )

    def next_place(self, step: int) -> StepName:
        last = next(iter(self._newest_first()), None)
        return StepName(last.attempt + (step <= last.step) if last else 0, step)

    def committed(self) -> Iterator[StepName]:
        """Newest first. Damaged checkpoints are included, and unfinished saves are not."""
        for place in self._newest_first():
            store = self.store.child(place.name)
            try:
                Tree(store, explain=False)
            except CheckpointError as error:
                if error.rule == Rule.ROOT_COMMITTED and store.is_unfinished():
                    continue
            yield place

    def prune(self, keep_last: int | None, keep_every: int | None) -> list[str]:
        """Call after a commit. What is damaged, or is not our own, is neither counted nor deleted.

        Returns warnings.
        """
        reached(Stage.PRUNING)
        self.store.remove_drafts(_NAME.fullmatch)
        kept, warnings = 0, []
        for place in self._newest_first() if keep_last else ():
            if place in self._emptied:
                continue
            try:
                tree = Tree(self.store.child(place.name), explain=False)
                is_ours = tree.run().managed_as == place.name
            except CheckpointError as error:
                if error.rule == Rule.ROOT_COMMITTED and kept:
                    self._emptied.add(place)
                continue
            if not is_ours or tree.store.location != f"{self.store.location}/{place.name}":  # a link
                continue
            kept += 1
            if keep_last and kept > keep_last and not (keep_every and place.step % keep_every == 0):
                try:
                    tree.store.delete([path for path, _ in tree.files()])
                except CheckpointError as error:
                    warnings.append(f"could not delete {place.name}: {error}")
        reached(Stage.PRUNED)
        return warnings
