"""Publish a local file or folder that is no checkpoint, so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from embzarr.errors import StorageError, UsageError
from embzarr.storage import Location, open_store, syscalls
from embzarr.storage.base import writing
from embzarr.storage.file_systems import copy_access


def output_path(location: Location) -> Path:
    """With its links resolved. No message quotes a URL, as it may hold a password."""
    if "://" in str(location) and not str(location).startswith("file://"):
        raise UsageError("cannot write to a URL: write to a local file or folder, and upload that")
    return Path(open_store(location).location)


def _refuse_if_taken(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StorageError(
            f"{path} already exists, and embzarr never overwrites; give a new path or remove it"
        )


def _refuse_all_but_a_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write to {path}: it exists and is not a plain file")


@contextmanager
def publishing(
    location: Location, checkpoint: str, check: Callable[[Path], None] = _refuse_if_taken
) -> Iterator[Path]:
    """A hidden path at which to make a file, or a folder of files. It moves to `location` after the block.

    Missing parents are made, and the result has the permissions of what it replaces. `check` refuses what
    must not be replaced, and `checkpoint` is the location of the one that is being read.
    """
    path = output_path(location)
    if path.is_relative_to(checkpoint):
        raise UsageError(f"cannot write to {path}: it lies inside the checkpoint, which never changes")
    hidden = path.parent / f".embzarr-{secrets.token_hex(8)}.partial"
    new = hidden / "new"
    with writing(str(path)):
        check(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Private from the start: whoever opens a file keeps their access when its mode changes.
            hidden.mkdir(0o700)
            copy_access(str(path), str(hidden))  # new files take on a replaced folder's group and ACL
            yield new
            made = new.rglob("*") if new.is_dir() else [new]
            for each in made:
                if each.is_dir():
                    syscalls.sync_folder(str(each))
                else:
                    syscalls.sync_file(str(each))
            copy_access(str(path), str(new))
            if new.is_dir():
                syscalls.sync_folder(str(new))
            check(path)
            os.replace(new, path)
            syscalls.sync_folder(str(path.parent))
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def replacing(location: Location, checkpoint: str) -> Iterator[BinaryIO]:
    """Publish one file, which may take the place of another."""
    with publishing(location, checkpoint, _refuse_all_but_a_file) as path, path.open("xb") as file:
        yield file
