"""A temporary file for values that a source holds compressed or as text, and that cannot be read in place."""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from embzarr.checkpoint.builder import new_save_id
from embzarr.storage import Location, open_store
from embzarr.storage.base import InputFile, writing
from embzarr.storage.local import LocalStore

Fill = Callable[[Callable[[bytes | memoryview], object]], object]
"""Passes all of a file's bytes, in order, to the function that it is given."""


class Scratch(ExitStack):
    """The file has no name, so even a killed import does not leave it behind."""

    def __init__(self, destination: Location) -> None:
        super().__init__()
        self._store = open_store(destination)
        self._file: IO[bytes] | None = None
        self.lock = threading.Lock()
        """Hold this to call either method."""

    def append(self, fill: Fill) -> range:
        """Returns where the bytes are."""
        with writing(f"a temporary file in {self._folder}"):
            self._file = self._file or self._create()
            start = self._file.seek(0, os.SEEK_END)
            fill(self._file.write)
            self._file.flush()
            return range(start, self._file.tell())

    def read(self, offset: int, length: int) -> bytes:
        assert self._file
        self._file.seek(offset)
        return self._file.read(length)

    @cached_property
    def _folder(self) -> str:
        """On the destination's disk if it has one, as the system's temporary folder may be in memory."""
        if not isinstance(self._store, LocalStore):
            return tempfile.gettempdir()
        return next(str(folder) for folder in Path(self._store.location).parents if folder.is_dir())

    def _create(self) -> IO[bytes]:
        if isinstance(self._store, LocalStore) and os.path.lexists(self._store.location):
            draft = self._store.draft(new_save_id())  # refuse a taken one now, not after a long read
            draft.begin()
            draft.abort()
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self.callback(_discard, file)
        return file


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing would try again to write what a full disk refused
        file.close()


class ScratchFile(InputFile, AbstractContextManager[InputFile]):
    """A part of the temporary file, which is filled when it is first opened, under any name."""

    def __init__(self, scratch: Scratch, fill: Fill) -> None:
        self._scratch, self._fill = scratch, fill
        self._place: range | None = None
        self._failure: BaseException | None = None

    def open(self, path: str = "") -> "ScratchFile":
        with self._scratch.lock:
            if self._failure:
                raise self._failure
            try:
                self._place = self._scratch.append(self._fill) if self._place is None else self._place
            except BaseException as failure:
                self._failure = failure
                raise
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @property
    def size(self) -> int:
        return len(self._place or ())

    def read(self, offset: int, length: int) -> bytes:
        if self._place is None or offset + length > len(self._place):
            raise EOFError
        with self._scratch.lock:
            return self._scratch.read(self._place.start + offset, length)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        for offset, buffer in zip(offsets, buffers, strict=True):
            self.read_into(offset, buffer)
