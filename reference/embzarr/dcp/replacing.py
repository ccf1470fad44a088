"""As under DCP, a save takes the place of the checkpoint at its path, and leaves all other files there."""

import os
import re
from contextlib import suppress

from embzarr.checkpoint.tree import Tree
from embzarr.errors import InvalidCheckpointError, StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.root import NODES
from embzarr.format.rules import Rule
from embzarr.storage.base import Draft, Store, writing
from embzarr.storage.local import LocalStore
from embzarr.storage.replacing import ReplacingDraft, set_aside
from embzarr.torch.saving.targets import Target

_OF_DCP = re.compile(r"\.metadata(\.tmp)?|__\d+_\d+\.distcp")
_OURS = {MANIFEST_NAME, *NODES}


class ReplacingTarget(Target):
    def __init__(self, store: Store) -> None:
        super().__init__(store, None)
        self._replaced: set[str] = set()

    def make_room(self) -> None:
        store = self.store
        if not isinstance(store, LocalStore):
            if store.has(MANIFEST_NAME) or store.has(".metadata"):
                message = (
                    f"{store.location} has a checkpoint, and an object store cannot replace one in one step"
                )
                raise StorageError(f"{message}; save each to a path of its own", rule=Rule.COMMIT_IMMUTABLE)
            return
        with writing(store.location):
            if (found := where_it_is(store)) is not store:
                os.rename(found.location, store.location)
            names = set(os.listdir(store.location)) if os.path.lexists(store.location) else set()
        self._replaced = set(filter(_OF_DCP.fullmatch, names))
        if ours := names & _OURS:
            self._check_is_replaceable(sorted(ours))
            self._replaced |= ours

    def _check_is_replaceable(self, names: list[str]) -> None:
        problem = f"it has {names[0]!r}, which is no part of a readable checkpoint"
        with suppress(InvalidCheckpointError):
            if not Tree(self.store).run().managed_as:
                return
            problem = "it belongs to a CheckpointManager's run"
        message = f"cannot save over {self.store.location}, as {problem}; save to another path"
        raise StorageError(message, rule=Rule.COMMIT_IMMUTABLE)

    def draft(self, save_id: str, discard_incomplete: bool = False) -> Draft:
        if not isinstance(self.store, LocalStore):
            return super().draft(save_id, discard_incomplete)
        return ReplacingDraft(self.store.location, save_id, self._replaced)


def where_it_is(store: Store) -> Store:
    """The checkpoint of a path, even if a save was killed while it was taking its place."""
    if isinstance(store, LocalStore) and not os.path.lexists(store.location):
        aside = set_aside(store.location)
        return LocalStore(aside) if os.path.isdir(aside) else store
    return store
