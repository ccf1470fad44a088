"""Read boxes and rows of one stored array. Values come in their stored type."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from embzarr.array.chunk_file import ChunkBuffer, FileReader, MapCache, check_size, read_map
from embzarr.array.gather import Column, Columns, RowGather, columns_of, copy_rows, scan_rows
from embzarr.array.source import ArraySource, Lineage
from embzarr.array.writer import BATCH_BYTES
from embzarr.errors import CheckpointError, InvalidCheckpointError, locate
from embzarr.format.array_manifest import ArrayManifest, file_name
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.rules import Rule
from embzarr.parallel import run_tasks
from embzarr.storage.base import READ_FAILURES, Buffer, InputFile, Store, fail_reading

_MANY_ROWS = 2000
_MANY_ROWS_PER_FILE = 40


class ArrayReader(ArraySource):
    reads_in_place = True
    was_read_back = False
    """Its writer has just checked the contents of every file against this very manifest."""

    def __init__(
        self, store: Store, path: str, manifest: ArrayManifest, key: str, root: str, in_base: bool = False
    ) -> None:
        """`root` is the digest of the checkpoint's root. `in_base` says that a delta reads from it."""
        self._root, self._in_base = root, in_base
        self.store, self.path, self.manifest, self.key = store, path, manifest, key
        self.spec, self.grid = manifest.spec, manifest.grid
        self.shape, self.dtype = manifest.grid.shape, manifest.spec.dtype
        self._batch_chunks = max(1, BATCH_BYTES // manifest.chunk_bytes)
        self.scans_in_place = self.grid.file_shape[1:] == self.grid.chunk_shape[1:] == self.shape[1:]
        self._maps = MapCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.path, self.manifest, self.key, self._root, self._in_base)

    def lineage(self) -> Lineage:
        return Lineage((self._root, self.path))

    def file_path(self, file: int) -> str:
        return f"{self.path}/{file_name(self.grid, file, self.manifest.separator)}"

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self.grid.slabs(box, max_bytes // self.itemsize)

    def read(self, box: Box) -> NDArray:
        out = self.empty(box.sizes)
        self.read_into(box, out)
        return out

    def read_into(self, box: Box, out: NDArray) -> None:
        """After an error `out` holds unchecked bytes."""
        if not out.size:
            return
        (start, stop), file_height = box.rows, self.grid.file_shape[0]
        columns = columns_of(self.grid, box)
        for top in range(start - start % file_height, stop, file_height):
            target = out[max(0, top - start) : top + file_height - start]
            copy = partial(copy_rows, max(0, start - top), target, self._batch_chunks)
            self._each_column(top // file_height, columns, copy)

    def scan(self, start: int, stop: int) -> Iterator[NDArray]:
        """Where a chunk holds whole rows, the chunks are shown just as they were read, with no copy."""
        height, file_height = self.grid.chunk_shape[0], self.grid.file_shape[0]
        if not self.scans_in_place or start % height:
            yield from super().scan(start, stop)
            return
        for part in self.whole.with_rows(start, stop).slabs(file_height):
            file, row = divmod(part.offsets[0], file_height)
            try:
                with self.store.open(self.file_path(file)) as source:
                    yield from scan_rows(row, part.sizes[0], self._batch_chunks, self._reader(source, file))
            except READ_FAILURES as error:
                self._fail(error, file)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        span = span or self.whole
        out = self.empty((len(rows), *span.sizes[1:]))
        if not out.size:
            return out
        gather, columns = RowGather(rows, self.grid, self._batch_chunks), columns_of(self.grid, span)
        tasks = (
            partial(self._each_column, file_row, columns, partial(gather.copy, batches, out))
            for file_row, batches in gather.by_file_row.items()
        )
        # Cached chunks come so fast that a third thread would only wait for the interpreter. So would a
        # second where each file gives few rows, as most of the work is then Python's.
        is_large = len(rows) >= max(_MANY_ROWS, _MANY_ROWS_PER_FILE * len(gather.by_file_row))
        threads = max(self.store.threads_for_small_io, 2 if is_large else 1)
        run_tasks(tasks, threads)
        return out

    def _each_column(
        self, file_row: int, columns: Columns, use: Callable[[FileReader, Column], None]
    ) -> None:
        for place, in_file in columns.by_file.items():
            file = file_row * columns.files_across + place
            try:
                with self.store.open(self.file_path(file)) as source:
                    reader = self._reader(source, file)
                    for column in in_file:
                        use(reader, column)
            except READ_FAILURES as error:
                self._fail(error, file)

    def _reader(self, source: InputFile, file: int) -> FileReader:
        if not (chunk_map := self._maps.get(file)):
            self._maps.add(file, chunk_map := read_map(source, self.manifest, file))
        return FileReader(source, self.manifest, chunk_map)

    def check_size(self, file: int) -> None:
        try:
            check_size(self.store.size(self.file_path(file)), self.manifest.files[file].size)
        except READ_FAILURES as error:
            self._fail(error, file)

    def check_contents(self, file: int) -> None:
        if self.was_read_back:
            self.check_size(file)
            return
        recorded = self.manifest.files[file].sha256
        found = self.read_file(file, hashing=bool(recorded))
        if recorded and found != recorded:
            message = "the file does not match its SHA-256"
            self._fail(InvalidCheckpointError(message, rule=Rule.FILE_SHA256), file)

    def read_file(self, file: int, hashing: bool, use: Callable[[NDArray], None] | None = None) -> str | None:
        """Check every chunk, and show them to `use` in batches. `hashing` asks for the file's SHA-256."""
        try:
            with self.store.open(self.file_path(file)) as source:
                hashed = _HashedFile(source) if hashing else None
                chunk_map = read_map(hashed or source, self.manifest, file)
                reader = FileReader(hashed or source, self.manifest, chunk_map)
                source.expect_long_read()
                count = len(reader.chunk_map.crcs)
                buffer = ChunkBuffer(self.manifest, min(count, self._batch_chunks))
                for start in range(0, count, buffer.count):
                    chunks = reader.read(slice(start, start + buffer.count), buffer)
                    if use:
                        use(chunks)
                return hashed.finish() if hashed else None
        except READ_FAILURES as error:
            self._fail(error, file)

    def _fail(self, error: Exception, file: int) -> NoReturn:
        try:
            fail_reading(error, self.file_path(file), if_missing=Rule.FILE_PRESENT)
        except CheckpointError as failure:
            failure.rows = failure.rows or self.grid.file_box(file).rows
            failure.message += f" (in the base, {self.store.location})" if self._in_base else ""
            locate(failure, file=self.file_path(file), table=self.key, checkpoint=self.store.location)
            raise


class _HashedFile(InputFile):
    """Hashes a file as it is read from the top, so that checking its SHA-256 takes no second pass."""

    def __init__(self, source: InputFile) -> None:
        self._source, self._digest, self._done = source, hashlib.sha256(), 0
        self._early: dict[int, bytes] = {}
        """By offset: the index, which is read first and hashed last."""

    @property
    def size(self) -> int:
        return self._source.size

    def read(self, offset: int, length: int) -> bytes:
        self._early[offset] = self._source.read(offset, length)
        return self._early[offset]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._source.read_into(offset, buffer)
        self._add(offset, buffer)

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        self._source.read_each(offsets, buffers)

    def _add(self, offset: int, data: Buffer) -> None:
        if offset == self._done:
            self._digest.update(data)
            self._done += len(data)

    def finish(self) -> str:
        """Bytes are read again only where the chunks did not lie in order."""
        while self._done < self.size:
            length = min(4 * BATCH_BYTES, self.size - self._done)
            self._add(self._done, self._early.get(self._done) or self._source.read(self._done, length))
        return self._digest.hexdigest()
