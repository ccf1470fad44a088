"""Commit a checkpoint in place of a folder that exists, so that the path always holds the old or the new."""

import os
import shutil
from collections.abc import Collection

from embzarr.errors import UsageError
from embzarr.storage import syscalls
from embzarr.storage.local import LocalDraft


def set_aside(path: str) -> str:
    """Where the old folder is for an instant, on a file system that cannot exchange two names."""
    parent, name = os.path.split(path)
    return os.path.join(parent, f".{name}.embzarr-replaced")


class ReplacingDraft(LocalDraft):
    def __init__(self, destination: str, save_id: str, replaced: Collection[str]) -> None:
        """`replaced` has the names in the folder that go. All else in it is kept."""
        super().__init__(destination, save_id)
        self._replaced = replaced

    def _refuse_if_taken(self) -> None:
        if f"{os.getcwd()}/".startswith(f"{self._destination}/"):
            raise UsageError(
                f"cannot replace {self._destination}, the working folder; use a folder inside it"
            )

    def _take_name(self) -> None:
        new, path, aside = self._folder, self._destination, set_aside(self._destination)
        if not os.path.isdir(path):
            os.rename(new, path)
            return
        shutil.copytree(
            path, new, symlinks=True, ignore=self._left_out, copy_function=_link, dirs_exist_ok=True
        )
        if set(os.listdir(path)) - set(self._replaced):  # then the copy has added names
            for folder, _, _ in os.walk(new):
                syscalls.sync_folder(folder)
        if not syscalls.exchange(new, path):
            shutil.rmtree(aside, ignore_errors=True)
            os.rename(path, aside)
            try:
                os.rename(new, path)
            except BaseException:
                os.rename(aside, path)
                raise
            os.rename(aside, new)
        # The old folder now has the draft's name, and so is cleared away once the commit is durable.

    def _left_out(self, folder: str, names: list[str]) -> Collection[str]:
        return self._replaced if folder == self._destination else ()


def _link(source: str, target: str) -> None:
    """The same file under both names, so that a log that is open goes on."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        shutil.copy2(source, target)
        syscalls.sync_file(target)
