"""A run's folder, and what one look finds under each name in it."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from embzarr.checkpoint.sums import DOCUMENT
from embzarr.checkpoint.tree import Tree, as_foreign
from embzarr.errors import CheckpointError, StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.root import NODES, RunRecord
from embzarr.format.rules import Rule
from embzarr.run.names import PINNED, UNPINNED, Contents, StepName, within
from embzarr.storage import Location, open_store
from embzarr.storage.base import READ_FAILURES, FileInfo, Remains, Store

_OWN_FILE = re.compile(rf"({'|'.join(NODES)})/(.+/)?(zarr\.json|c(\.[0-9]+)*)")
_MOST_REASON_BYTES = 2**10
_COPIED = "\n(copied with the run)"


class Member(NamedTuple):
    """What one look finds under a name in the folder."""

    name: str
    store: Store
    is_link: bool
    record: RunRecord | None = None
    """None if it cannot be read."""
    remains: Remains | None = None
    """None if there is a root."""
    files: Mapping[str, FileInfo] = {}
    """Listed only if there is no root."""

    @property
    def is_committed(self) -> bool:
        """It may be damaged."""
        return self.remains in (None, Remains.LOST_ROOT)

    @property
    def is_managed(self) -> bool:
        return not self.is_link and self.record is not None and self.record.managed_as == self.name

    @property
    def save_id(self) -> str | None:
        return self.record.origin.save_id if self.record and self.record.origin else None

    @property
    def base(self) -> StepName | None:
        """The checkpoint of this folder that it needs, if it is a delta."""
        base = self.record.base if self.record and not self.is_link else None
        return StepName.parse(base.sibling or "") if base else None

    @property
    def own_files(self) -> list[str]:
        """Those that are named as a checkpoint's are. No more can be known once its manifests are gone."""
        return [path for path in self.files if _OWN_FILE.fullmatch(path) or DOCUMENT.fullmatch(path)]

    @property
    def is_empty(self) -> bool:
        """As a kill leaves the folder of a checkpoint that was all but deleted."""
        is_bare = self.remains == Remains.CUT_SHORT and not self.files and not self.is_link
        return is_bare and not self.store.why_no_checkpoint()

    @property
    def fault(self) -> str | None:
        """Why it is not a checkpoint, unless it is just what a kill leaves of a save or a prune."""
        if self.remains != Remains.CUT_SHORT or self.is_empty:
            return None
        if self.is_link and not os.path.exists(self.store.location):
            return f"is a link to {self.store.location}, which does not exist"
        return (
            as_foreign(self.store) or f"is cut short, or is not a checkpoint: it has no root {MANIFEST_NAME}"
        )


class Folder:
    def __init__(self, location: Location) -> None:
        self.store = open_store(location)
        self.location = self.store.location
        path = Path(os.path.expanduser(os.fsdecode(location))).absolute()
        self.links = [each for each in (path, *path.parents) if os.path.islink(each)]
        """Those in the path as it was given."""

    def at_a_glance(self) -> "Folder":
        """For one look at all of it. A checkpoint is listed once, and later changes to it do not show."""
        result = copy.copy(self)
        result.store = self.store.listing_children()
        return result

    def contents(self) -> Contents:
        return Contents.of(self.store.children())

    def look(self, name: str) -> Member:
        store = self.store.child(name)
        is_link = "://" not in store.location and os.path.islink(os.path.join(self.location, name))
        try:
            return Member(name, store, is_link, Tree(store).run())
        except StorageError:
            raise
        except CheckpointError as error:
            if error.rule != Rule.ROOT_COMMITTED:
                return Member(name, store, is_link)
        files = store.files()
        return Member(name, store, is_link, None, store.remains(files), files)

    def committed_members(self, places: Iterable[StepName]) -> Iterator[Member]:
        members = (self.look(place.name) for place in places)
        return (member for member in members if member.is_committed)

    def committed(self, places: Iterable[StepName]) -> Iterator[StepName]:
        return (place for place in places if self.look(place.name).is_committed)

    def latest_record(self, places: Iterable[StepName]) -> RunRecord | None:
        """Of the first that a manager saved, and that can be read."""
        return next((member.record for member in self.committed_members(places) if member.is_managed), None)

    def abandoned(self, places: Sequence[StepName]) -> set[StepName]:
        """Those of `places`, newest first, that the first of them does not descend from."""
        found: set[StepName] = set()
        for index, place in enumerate(places):
            if place in found:
                continue
            member = self.look(place.name)
            if member.record and member.is_managed:
                return found | within(member.record.abandoned, places)
            if member.is_committed and not member.record:
                # Its record is lost, but its name shows that it was saved after going back on these.
                found.update(each for each in places[index + 1 :] if each.step >= place.step)
        return found

    def place_at(self, location: str) -> StepName | None:
        parent, _, name = location.rpartition("/")
        return StepName.parse(name) if parent == self.location else None

    def pin(self, place: StepName, reason: str, is_copied: bool = False) -> None:
        text = reason + _COPIED if is_copied else reason
        self.store.put(PINNED + place.name, text.encode())

    def is_pinned(self, place: StepName) -> bool:
        return self.store.has(PINNED + place.name)

    def why_pinned(self, place: StepName) -> str:
        return self._pin_text(place).removesuffix(_COPIED)

    def is_pin_copied(self, place: StepName) -> bool:
        return self._pin_text(place).endswith(_COPIED)

    def _pin_text(self, place: StepName) -> str:
        with suppress(*READ_FAILURES), self.store.open(PINNED + place.name) as file:
            return file.read_all(_MOST_REASON_BYTES).decode(errors="replace")
        return ""

    def lift_automatic_pin(self, place: StepName) -> None:
        self.store.put(UNPINNED + place.name, b"")


def is_checkpoint(store: Store) -> bool:
    """Whether it has a root, whole or not."""
    try:
        Tree(store)
    except StorageError:
        raise
    except CheckpointError as error:
        return error.rule != Rule.ROOT_COMMITTED
    return True
