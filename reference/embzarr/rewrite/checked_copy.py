"""Copy chunk files into an archive, and prove that each reads back as its source did."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.reader import ArrayReader
from embzarr.array.source import (
    ArraySource,
    ReusedMemory,
)
from embzarr.array.writer import ArrayPlan, write_file
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import StorageError
from embzarr.format.array_manifest import ArrayManifest, FileRecord
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.parallel import Meter
from embzarr.storage.base import Draft


class Copier:
    """Writes each chunk file and reads it back at once. That one pass checks, compares and hashes it."""

    def __init__(self) -> None:
        self.read_back: dict[str, ArrayManifest] = {}
        """By path, with the records of the files that have passed."""
        self._records: dict[str, list[FileRecord]] = {}
        self._scratch, self._lock = ReusedMemory(), threading.Lock()

    def copy(self, draft: Draft, plan: ArrayPlan, file: int, source: ArraySource, meter: Meter) -> FileRecord:
        with self._lock:
            if plan.path not in self._records:
                self._records[plan.path] = [FileRecord(0, "")] * plan.grid.file_count
                self.read_back[plan.path] = plan.manifest(self._records[plan.path])
        records, original = self._records[plan.path], _Checksummed(source, self._scratch)
        records[file] = write_file(draft, plan, file, original, meter)
        reader = ArrayReader(draft.readable(), plan.path, self.read_back[plan.path], key="", root="")
        box, crc, rows_done = plan.grid.file_box(file), 0, 0

        def add(chunks: NDArray) -> None:
            nonlocal crc, rows_done
            padded = self._scratch.array(chunks.shape, chunks.dtype)
            padded[...] = chunks
            rows = padded.reshape(-1, *chunks.shape[2:])
            values = rows[(slice(box.sizes[0] - rows_done), *map(slice, box.sizes[1:]))]
            crc, rows_done = crc32c(byte_view(np.ascontiguousarray(values)), crc), rows_done + len(values)
            meter.advance(values.nbytes)

        records[file] = records[file]._replace(sha256=reader.read_file(file, hashing=True, use=add))
        if crc != original.crc:
            message = "the archive does not read back as the source did"
            raise StorageError(message, file=plan.file_path(file), rows=box.rows)
        return records[file]


class _Checksummed(ArraySource):
    """Keeps the checksum, from before compression, of all that is read. Each read ends the one before."""

    def __init__(self, source: ArraySource, scratch: ReusedMemory) -> None:
        self.shape, self.dtype, self._source, self._scratch = source.shape, source.dtype, source, scratch
        self.crc = 0

    def read(self, box: Box) -> NDArray:
        values = self._scratch.read(self._source, box)
        self.crc = crc32c(byte_view(np.ascontiguousarray(values)), self.crc)
        return values


class WrittenTree(Tree):
    """A draft. An array whose manifest is the one that it was read back with need not be read again."""

    def __init__(self, draft: Draft, root: bytes, read_back: Mapping[str, ArrayManifest]) -> None:
        super().__init__(draft.readable(), root)
        self._read_back = read_back

    def open_arrays(self, arrays: Sequence[tuple[StoredEntry, str]], threads: int = 1) -> None:
        super().open_arrays(arrays, threads)
        for reader in (stored.readers[name] for stored, name in arrays):
            reader.was_read_back = reader.manifest == self._read_back.get(reader.path)
