"""What kills leave in a run's folder: drafts, saves that never committed, and half-done prunes."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from embzarr.format.documents import MANIFEST_NAME
from embzarr.run.folder import Folder, Member
from embzarr.storage.base import Remains, writing
from embzarr.storage.local import DraftFolder, LocalStore, drafts_in, files_below

WHAT_REMAINS = {
    None: "",
    Remains.UNFINISHED: "a save that has not committed",
    Remains.PARTLY_DELETED: "a checkpoint that is partly deleted",
    Remains.CUT_SHORT: "a folder that has lost its root and its run",
}


class Leftover(NamedTuple):
    name: str
    bytes: int
    why: str
    remove: Callable[[], object] | None
    """None if it must stay for now."""


def drafts(folder: Folder) -> list[DraftFolder]:
    return drafts_in(folder.location) if isinstance(folder.store, LocalStore) else []


def is_leftover(member: Member, has_later: bool, timeout: float) -> bool:
    """Whether a kill has left it, and nothing can come of it. `has_later` is about committed saves."""
    if member.is_link or member.is_committed:
        return False
    if member.remains == Remains.UNFINISHED:
        # A store's times are cut to whole seconds.
        quiet = time.time() - max(file.modified for file in member.files.values()) - 1
        return has_later and quiet > timeout
    return member.remains == Remains.PARTLY_DELETED or (member.is_empty and has_later)


def remove_leftover(member: Member) -> bool:
    """False if it has committed after all."""
    if member.remains == Remains.UNFINISHED and not member.store.take_over():
        return False
    return member.store.delete(member.own_files)


def leftovers(folder: Folder, timeout: float) -> list[Leftover]:
    """Never a committed checkpoint, however damaged, and nothing that is pinned."""
    found = []
    for draft in drafts(folder):
        size, is_dead = sum(file.size for _, file in files_below(draft.path)), draft.is_dead(timeout)
        why = "a save that was killed" if is_dead else "a save that may still be running"
        found.append(Leftover(draft.name, size, why, partial(_remove_draft, draft) if is_dead else None))
    contents, has_later = folder.contents(), False
    for place in contents.places:
        member = folder.look(place.name)
        leftover = partial(Leftover, member.name, sum(file.size for file in member.files.values()))
        is_dead = is_leftover(member, has_later, timeout) or (has_later and _has_no_top(member))
        if is_dead and place not in contents.pinned:
            found.append(leftover(WHAT_REMAINS[member.remains], partial(remove_leftover, member)))
        elif member.remains == Remains.UNFINISHED:
            wait = f"it has been still for {timeout:g} seconds" if has_later else "a later one has committed"
            found.append(leftover(f"a save that could yet commit; it can go once {wait}", None))
        has_later |= member.is_committed
    return found


def _remove_draft(draft: DraftFolder) -> None:
    with writing(draft.path):
        draft.remove(quietly=False)


def _has_no_top(member: Member) -> bool:
    """Nothing says whose it was, so no manager deletes it."""
    has_top = MANIFEST_NAME in member.files or f"run/{MANIFEST_NAME}" in member.files
    is_cut_short = member.remains == Remains.CUT_SHORT and not member.is_link
    return is_cut_short and not has_top and bool(member.own_files)
