"""A new local file or folder, which appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embzarr.errors import StorageError, UsageError
from embzarr.storage import Location, open_store, syscalls
from embzarr.storage.base import writing
from embzarr.storage.file_systems import copy_access, make_folder_like
from embzarr.storage.local import LocalStore


class Destination:
    def __init__(self, location: Location, checkpoint: str) -> None:
        store = open_store(location)
        if not isinstance(store, LocalStore):
            raise UsageError(f"cannot write to {store.location}: give a local path, and upload the result")
        self._path = Path(store.location)
        if self._path.is_relative_to(checkpoint):
            raise UsageError(
                f"cannot write to {self._path}: it lies inside the checkpoint, which never changes"
            )
        with writing(store.location):
            self._refuse_if_taken()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A hidden path beside the destination, at which to make a file or a folder of files."""
        parent = self._path.parent
        # The folder around it keeps out all whom the destination does, from the first byte on.
        around = parent / f".embzarr-{secrets.token_hex(8)}.partial"
        staged = around / "new"
        with writing(str(self._path)):
            try:
                parent.mkdir(parents=True, exist_ok=True)
                make_folder_like(str(around), str(self._path))
                yield staged
                for file in staged.iterdir() if staged.is_dir() else [staged]:
                    syscalls.sync_file(str(file))
                if staged.is_dir():
                    copy_access(str(self._path), str(staged))
                    syscalls.sync_folder(str(staged))
                self._refuse_if_taken()
                os.rename(staged, self._path)
                syscalls.sync_folder(str(parent))
            finally:
                shutil.rmtree(around, ignore_errors=True)

    def _refuse_if_taken(self) -> None:
        path = self._path
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise StorageError(
                f"{path} already exists, and embzarr never overwrites; give a new path or remove it"
            )
