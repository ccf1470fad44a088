"""Temporary files, for values that a source holds compressed or as text and that cannot be read in place."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import IO

from embzarr.checkpoint.builder import new_save_id
from embzarr.storage import Location, open_store, syscalls
from embzarr.storage.base import InputFile, writing
from embzarr.storage.local import LocalStore

Fill = Callable[[Callable[[bytes | memoryview], object]], object]
"""Passes all of a file's bytes, in order, to the function that it is given."""


class Scratch(ExitStack):
    """Its files have no names, so even a killed import leaves none behind."""

    def __init__(self, destination: Location) -> None:
        super().__init__()
        self._store = open_store(destination)

    @contextmanager
    def new_file(self) -> Iterator[IO[bytes]]:
        """On the destination's disk if it has one, as the system's temporary folder may be in memory."""
        folder = tempfile.gettempdir()
        if isinstance(self._store, LocalStore):
            if os.path.lexists(self._store.location):  # refuse a taken one now, not after a long read
                draft = self._store.draft(new_save_id())
                draft.begin()
                draft.abort()
            folder = os.path.dirname(self._store.location)
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
        with writing(f"a temporary file in {folder}"):
            yield (file := self.enter_context(tempfile.TemporaryFile(dir=folder)))
            file.flush()


class ScratchFile(InputFile, AbstractContextManager[InputFile]):
    """Filled when it is first opened, under any name."""

    def __init__(self, scratch: Scratch, fill: Fill) -> None:
        self._scratch, self._fill = scratch, fill
        self._lock = threading.Lock()
        self._fd = -1
        self._failure: BaseException | None = None

    def open(self, path: str = "") -> "ScratchFile":
        with self._lock:
            if self._failure:
                raise self._failure
            if self._fd < 0:
                try:
                    with self._scratch.new_file() as file:
                        self._fill(file.write)
                except BaseException as failure:
                    self._failure = failure
                    raise
                self._fd = file.fileno()
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:  # without pread, a read moves the descriptor's position
            return syscalls.read(self._fd, offset, length)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        for offset, buffer in zip(offsets, buffers, strict=True):
            self.read_into(offset, buffer)
