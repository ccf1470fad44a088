"""How much lies in a folder, and how much of local files this process reads."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from embzarr.storage.local import LocalStore


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@contextmanager
def bytes_read():
    """`total` counts what is asked of the local store's files."""
    counts, real = SimpleNamespace(total=0), LocalStore.open

    def add(count):
        counts.total += count

    class Counted:
        def __init__(self, file):
            self._file = file

        def __getattr__(self, name):
            return getattr(self._file, name)

        def read(self, offset, length):
            return add(length) or self._file.read(offset, length)

        def read_all(self, limit):
            return add(self._file.size) or self._file.read_all(limit)

        def read_into(self, offset, buffer):
            return add(len(buffer)) or self._file.read_into(offset, buffer)

        def read_each(self, offsets, buffers):
            return add(sum(map(len, buffers))) or self._file.read_each(offsets, buffers)

        def scatter(self, offset, buffers):
            return add(sum(map(len, buffers))) or self._file.scatter(offset, buffers)

    @contextmanager
    def counted(store, path):
        with real(store, path) as file:
            yield Counted(file)

    with mock.patch.object(LocalStore, "open", counted):
        yield counts
