"""The hidden folders that saves leave on a file system: which are dead, and what space they hold."""

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from embzarr.messages import byte_size
from embzarr.storage import file_systems, syscalls
from embzarr.storage.base import FileInfo

_DRAFT_NAME = re.compile(r"\.(.*)\.[0-9a-f]{32}\.embzarr-(draft|trash)", re.DOTALL)
_MEASURING_SECONDS = 3


def is_draft(path: str) -> bool:
    return bool(_DRAFT_NAME.fullmatch(os.path.basename(path)))


class DraftFolder(NamedTuple):
    path: str
    destination: str
    """The name that it would have taken."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def is_dead(self, quiet_seconds: float) -> bool:
        """A live save holds a lock on its draft. Other hosts' locks may not show, so there we go by age."""
        is_locked = syscalls.is_locked(self.path)
        if is_locked or not quiet_seconds:
            return not is_locked
        if is_locked is not None and not file_systems.is_networked(self.path):
            return True
        with suppress(OSError):
            times = [os.stat(self.path).st_mtime, *(file.modified for _, file in files_below(self.path))]
            return time.time() - max(times) > quiet_seconds
        return False

    def remove(self, quietly: bool = True) -> None:
        trash = self.path.rpartition("-")[0] + "-trash"
        with suppress(OSError if quietly else FileNotFoundError):
            os.rename(self.path, trash)  # a writer that is still alive now fails instead of racing us
            shutil.rmtree(trash, ignore_errors=quietly)


def drafts_in(parent: str) -> list[DraftFolder]:
    try:
        matches = map(_DRAFT_NAME.fullmatch, sorted(os.listdir(parent)))
    except OSError:
        return []
    found = (DraftFolder(os.path.join(parent, match[0]), match[1]) for match in matches if match)
    return [draft for draft in found if not os.path.islink(draft.path)]


def files_below(folder: str, prefix: str = "") -> Iterator[tuple[str, FileInfo]]:
    """It follows no link, and lists each as a file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from files_below(entry.path, f"{prefix}{entry.name}/")
                continue
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                yield prefix + entry.name, FileInfo(status.st_size, status.st_mtime)


def what_holds_the_space(error: OSError, own_draft: str) -> str:
    """A clause for the message of a full disk, and nothing for any other error."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return ""
    parent, own = os.path.split(own_draft)
    sizes: dict[str, int] = {}
    deadline = time.monotonic() + _MEASURING_SECONDS
    with suppress(OSError):
        for path, file in files_below(parent):
            name = path.partition("/")[0]
            sizes[name] = sizes.get(name, 0) + file.size
            if time.monotonic() > deadline:
                break
    written = sizes.pop(own, 0)
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:6]
    holders = ", ".join(f"{name} ({byte_size(sizes[name])})" for name in largest) or "nothing else"
    advice = "; `embzarr clean` removes unfinished saves" if any(map(is_draft, sizes)) else ""
    return f" after {byte_size(written)}; {parent} holds {holders}{advice}"
