"""Read boxes and rows of one stored array. Values come in their stored type."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from operator import mul
from typing import Any, NamedTuple, NoReturn

import numpy as np

from embzarr.array import codecs
from embzarr.array.chunk_file import ChunkBuffer, ChunkMap, FileReader, MapCache, check_size, read_map
from embzarr.array.codecs import CRC_BYTES, MOST_CHUNKS, joined_crcs
from embzarr.array.hashing import FileHash, InOrder
from embzarr.array.source import Damaged, InPlaceSource, Lineage
from embzarr.array.writer import BATCH_BYTES
from embzarr.errors import CheckpointError, InvalidCheckpointError, locate
from embzarr.format.array_manifest import ArrayManifest, file_name
from embzarr.format.documents import MANIFEST_NAME, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import ArraySpec
from embzarr.format.geometry import Box, Shape, ceil_div, run_starts
from embzarr.format.grid import Grid, cells_touching, flat_index
from embzarr.format.ranges import RowRanges
from embzarr.format.rules import MAX_MANIFEST_BYTES, Rule
from embzarr.parallel import run_tasks
from embzarr.storage.base import READ_FAILURES, Buffer, Store, fail_reading
from embzarr.workers import not_visible

_MANY_ROWS = 2000
_MANY_ROWS_PER_FILE = 40
_LONG_BYTES = 2**20
_MOST_FILES_SENT = 64
_MANIFESTS_ON_WORKER = 16
_ALL = slice(None)


class _ChunkColumn(NamedTuple):
    """One of a file's columns of chunks, and the part of it that is wanted. The slices leave out the rows."""

    number: int
    in_chunk: tuple[slice, ...]
    in_target: tuple[slice, ...]


class _ChunkColumns(NamedTuple):
    files_across: int
    by_file: dict[int, list[_ChunkColumn]]
    """By the file's place in its row of files."""


class Home(NamedTuple):
    """Where an array belongs."""

    key: str = ""
    root: str = ""
    """The digest of the checkpoint's root."""
    sha256: str = ""
    """That of the array's own manifest."""
    in_base: bool = False
    """A delta reads from it."""
    has_rows: bool = True
    """Its rows are the entry's, as those of a patch or of ids are not."""


_NO_HOME = Home()


class Fault(NamedTuple):
    """Damage to a file, and the rows of its array that cannot be read for it."""

    error: CheckpointError
    rows: tuple[int, int]


class ArrayReader(InPlaceSource):
    def __init__(self, store: Store, path: str, manifest: ArrayManifest, home: Home = _NO_HOME) -> None:
        self.store, self.path, self.manifest, self.key, self._home = store, path, manifest, home.key, home
        self.spec, self.grid = manifest.spec, manifest.grid
        self.shape, self.dtype = manifest.grid.shape, manifest.spec.dtype
        self._batch_chunks = max(1, BATCH_BYTES // manifest.chunk_bytes)
        self.scans_in_place = self.grid.file_shape[1:] == self.grid.chunk_shape[1:] == self.shape[1:]
        self._maps = MapCache()
        self._hashes: dict[int, tuple[FileHash, NDArray] | None] = {}
        """For a file that has a SHA-256, the hash so far and its unread rows of chunks.

        None once it is checked.
        """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.path, self.manifest, self._home)

    def for_worker(self) -> tuple[Any, ...]:
        """A long list of files is read once by each worker, and not sent with each task."""
        if len(self.manifest.files) <= _MOST_FILES_SENT:
            return self.__reduce__()
        return _reopened, (self.store, self.path, self.spec, self._home)

    def lineage(self) -> Lineage:
        return Lineage((self._home.root, self.path))

    def lost(self, damaged: Damaged) -> RowRanges:
        return damaged(self)

    def file_path(self, file: int) -> str:
        return f"{self.path}/{file_name(self.grid, file, self.manifest.separator)}"

    def slabs(self, box: Box, max_bytes: int) -> Iterator[Box]:
        return self.grid.slabs(box, max_bytes // self.itemsize)

    def read_into(self, box: Box, out: NDArray) -> None:
        """After an error `out` holds unchecked bytes."""
        if not out.size:
            return
        (start, stop), file_height = box.rows, self.grid.file_shape[0]
        columns = _columns_of(self.grid, box)
        for top in range(start - start % file_height, stop, file_height):
            target = out[max(0, top - start) : top + file_height - start]
            copy = partial(_copy_rows, max(0, start - top), target, self._batch_chunks)
            rows = range(max(start, top), min(stop, top + file_height))
            self._each_column(
                top // file_height, columns, copy, rows if box.sizes[1:] == self.shape[1:] else None
            )

    def scan(self, start: int, stop: int) -> Iterator[NDArray]:
        """Where a chunk holds whole rows, the chunks are shown just as they were read, with no copy."""
        height, file_height = self.grid.chunk_shape[0], self.grid.file_shape[0]
        if not self.scans_in_place or start % height:
            yield from super().scan(start, stop)
            return
        for part in self.whole.with_rows(start, stop).slabs(file_height):
            file, row = divmod(part.offsets[0], file_height)
            with self._reading(file, range(*part.rows)) as reader:
                yield from _scan_rows(row, part.sizes[0], self._batch_chunks, reader)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        span = span or self.whole
        out = self.empty((len(rows), *span.sizes[1:]))
        if not out.size:
            return out
        gather, columns = _RowGather(rows, self.grid, self._batch_chunks), _columns_of(self.grid, span)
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
        self,
        file_row: int,
        columns: _ChunkColumns,
        use: Callable[[FileReader, _ChunkColumn], None],
        whole_rows: range | None = None,
    ) -> None:
        for place, in_file in columns.by_file.items():
            with self._reading(file_row * columns.files_across + place, whole_rows) as reader:
                for column in in_file:
                    use(reader, column)

    @contextmanager
    def _reading(self, file: int, whole_rows: range | None = None) -> Iterator[FileReader]:
        """The read that leaves none of a file's rows unread also checks its SHA-256, if it has one."""
        try:
            with self.store.open(self.file_path(file)) as source:
                if not (chunk_map := self._maps.get(file)):
                    chunk_map = read_map(source, self.manifest, file)
                    self._maps.add(file, chunk_map)
                if not whole_rows or not (hashing := self._hashing(file, chunk_map)):
                    yield FileReader(source, self.manifest, chunk_map)
                    return
                hashed, unread = hashing
                top, height = chunk_map.box.offsets[0], chunk_map.chunk_height
                yield FileReader(hashed.watching(source), self.manifest, chunk_map)
                unread[(whole_rows.start - top) // height : ceil_div(whole_rows.stop - top, height)] = False
                if not unread.any():
                    self._check_sha256(file, hashed.result(source))
                    self._hashes[file] = None
        except READ_FAILURES as error:
            self._fail(error, file)

    def _hashing(self, file: int, chunk_map: ChunkMap) -> tuple[FileHash, NDArray] | None:
        if self.manifest.files[file].sha256 and file not in self._hashes:
            unread = np.ones(len(chunk_map.crcs) // chunk_map.across, bool)
            self._hashes.setdefault(file, (FileHash(), unread))  # another thread may have come first
        return self._hashes.get(file)

    def _check_sha256(self, file: int, found: str | None) -> None:
        if self.manifest.files[file].sha256 not in (None, found):
            raise InvalidCheckpointError("the file does not match its SHA-256", rule=Rule.FILE_SHA256)

    def check_size(self, file: int, store: Store | None = None) -> None:
        try:
            check_size((store or self.store).size(self.file_path(file)), self.manifest.files[file].size)
        except READ_FAILURES as error:
            self._fail(error, file)

    def read_file(
        self,
        file: int,
        *,
        hashing: bool = False,
        use: Callable[[NDArray], object] | None = None,
        copy: Callable[[Buffer], object] | None = None,
    ) -> str | None:
        """Check all of a file. Returns its SHA-256, if that is recorded or `hashing` asks for it.

        `use` is shown the chunks in batches. `copy` is given the file's bytes, and then nothing is decoded.
        """
        try:
            with self.store.open(self.file_path(file)) as source:
                hashed = FileHash() if hashing or self.manifest.files[file].sha256 else None
                source = hashed.watching(source) if hashed else source
                copied = InOrder(copy) if copy else None
                watched = copied.watching(source) if copied else source
                reader = FileReader(watched, self.manifest, read_map(watched, self.manifest, file))
                source.expect_long_read()
                count = len(reader.chunk_map.crcs)
                buffer = ChunkBuffer(self.manifest, min(count, self._batch_chunks))
                for start in range(0, count, buffer.count):
                    chunks = reader.read(slice(start, start + buffer.count), buffer, decoding=not copy)
                    if use:
                        use(chunks)
                if copied:
                    copied.finish(source)
                found = hashed.result(source) if hashed else None
                self._check_sha256(file, found)
                return found
        except READ_FAILURES as error:
            self._fail(error, file)

    def faults(self, file: int) -> list[Fault]:
        """All that is wrong with a file. Nearly always that is nothing, which one pass shows."""
        try:
            self.read_file(file)
            return []
        except InvalidCheckpointError as error:
            whole = [Fault(error, self.grid.file_box(file).rows)]
        with suppress(InvalidCheckpointError), self._reading(file) as reader:
            found = reader.damaged_chunks(self._batch_chunks)
            return [Fault(self._located(error, file), rows) for error, rows in found] or whole
        return whole

    def fault(self, rule: Rule, message: str) -> InvalidCheckpointError:
        """For values that were read intact, but break a rule."""
        error = InvalidCheckpointError(message, rule=rule, file=self.path, table=self.key)
        error.checkpoint = self.store.location
        return error

    def _fail(self, error: Exception, file: int) -> NoReturn:
        try:
            fail_reading(error, self.file_path(file), if_missing=Rule.FILE_PRESENT)
        except CheckpointError as failure:
            self._located(failure, file)
            raise

    def _located(self, error: CheckpointError, file: int) -> CheckpointError:
        if not self._home.has_rows:
            error.rows = None
        elif not error.rows:
            error.rows = self.grid.file_box(file).rows
        if self._home.in_base:
            error.message += f" (in the base, {self.store.location})"
        return locate(error, file=self.file_path(file), table=self.key, checkpoint=self.store.location)


_manifests_on_worker: dict[str, ArrayManifest] = {}


def manifest_on_worker(store: Store, path: str, spec: ArraySpec, sha256: str) -> ArrayManifest:
    if not (manifest := _manifests_on_worker.get(sha256)):
        with store.open(f"{path}/{MANIFEST_NAME}") as source:
            data = source.read_all(MAX_MANIFEST_BYTES)
        if digest(data) != sha256:
            raise not_visible(f"{store.location}/{path}")
        if len(_manifests_on_worker) >= _MANIFESTS_ON_WORKER:
            _manifests_on_worker.clear()
        manifest = _manifests_on_worker[sha256] = ArrayManifest.parse(data, spec)
    return replace(manifest, spec=spec)


def _reopened(store: Store, path: str, spec: ArraySpec, home: Home) -> ArrayReader:
    return ArrayReader(store, path, manifest_on_worker(store, path, spec, home.sha256), home)


def _columns_of(grid: Grid, box: Box) -> _ChunkColumns:
    return _columns(grid.shape[1:], grid.file_shape[1:], grid.chunk_shape[1:], box.offsets[1:], box.sizes[1:])


@lru_cache(maxsize=64)  # a model's many tables have few widths
def _columns(
    shape: Shape, file_shape: Shape, chunk_shape: Shape, offsets: Shape, sizes: Shape
) -> _ChunkColumns:
    grid, wanted = Grid(shape, file_shape, chunk_shape), Box(offsets, sizes)
    by_file: dict[int, list[_ChunkColumn]] = {}
    for file in grid.files_touching(wanted):
        file_box = grid.file_box(file)
        counts, shared = tuple(map(ceil_div, file_box.sizes, chunk_shape)), wanted.overlap(file_box)
        for cell in cells_touching(shared.offsets, shared.ends, chunk_shape):
            chunk = Box(tuple(map(mul, cell, chunk_shape)), chunk_shape)
            position = tuple(c % slots for c, slots in zip(cell, grid.chunks_per_file, strict=True))
            part = chunk.overlap(wanted)
            column = _ChunkColumn(flat_index(position, counts), part.within(chunk), part.within(wanted))
            by_file.setdefault(file, []).append(column)
    return _ChunkColumns(grid.file_count, by_file)


def _copy_rows(row: int, out: NDArray, batch: int, reader: FileReader, column: _ChunkColumn) -> None:
    """`row` is the first, counted from the top of the file. `batch` chunks are read at a time."""
    out, height = out[(_ALL, *column.in_target)], reader.chunk_map.chunk_height
    if out.nbytes >= _LONG_BYTES:
        reader.source.expect_long_read()
        has_chunks_layout = out.flags.c_contiguous and out.shape[1:] == reader.manifest.grid.chunk_shape[1:]
        if has_chunks_layout and reader.chunk_map.across == 1:
            head = -row % height
            _copy_buffered(row, out[:head], batch, reader, column)
            direct = height * _read_direct(reader, ceil_div(row, height), out[head:], batch)
            row, out = row + head + direct, out[head + direct :]
    _copy_buffered(row, out, batch, reader, column)


def _copy_buffered(row: int, out: NDArray, batch: int, reader: FileReader, column: _ChunkColumn) -> None:
    if not len(out):
        return
    height, across = reader.chunk_map.chunk_height, reader.chunk_map.across
    first, skipped = divmod(row, height)
    stop, done = ceil_div(row + len(out), height), 0
    buffer = ChunkBuffer(reader.manifest, min(batch, stop - first))
    for start in range(first, stop, batch):
        end = min(stop, start + batch)
        chunks = reader.read(slice(start * across + column.number, end * across, across), buffer)
        filled = end * height - row
        _unchunk(chunks[(_ALL, _ALL, *column.in_chunk)], skipped, out[done:filled])
        skipped, done = 0, filled


def _scan_rows(row: int, count: int, batch: int, reader: FileReader) -> Iterator[NDArray]:
    """Show `count` rows of a file's only column of chunks, from the top of a chunk, where they were read."""
    height = reader.chunk_map.chunk_height
    first, stop = row // height, ceil_div(row + count, height)
    buffer = ChunkBuffer(reader.manifest, min(batch, stop - first))
    reader.source.expect_long_read()
    for start in range(first, stop, batch):
        chunks = reader.read(slice(start, min(stop, start + batch)), buffer)
        whole, rest = divmod(row + count - start * height, height)
        if whole:
            yield chunks[:whole]
        if whole < len(chunks):
            yield chunks[whole:, :rest]


def _unchunk(chunks: NDArray, skipped: int, out: NDArray) -> None:
    """Fill `out` with the rows of `chunks`, less the first `skipped`. CRCs lie between them in memory."""
    if skipped:
        head = chunks[0, skipped : skipped + len(out)]
        out[: len(head)] = head
        chunks, out = chunks[1:], out[len(head) :]
    whole, rest = divmod(len(out), chunks.shape[1])
    if whole:  # splitting an axis never copies, so this writes through
        out[: len(out) - rest].reshape(whole, *chunks.shape[1:])[...] = chunks[:whole]
    if rest:
        out[-rest:] = chunks[whole, :rest]


def _read_direct(reader: FileReader, first: int, out: NDArray, batch: int) -> int:
    """Fill `out` from the chunk `first` on, `batch` chunks at a time. Returns how many are in and checked.

    It stops at whatever is unusual, damage included, and leaves that to the ordinary read.
    """
    size, chunk_map = reader.manifest.chunk_bytes, reader.chunk_map
    batch = min(batch, MOST_CHUNKS)
    count = out.nbytes // size // batch * batch
    offsets = chunk_map.offsets[first : first + count]
    if not count or reader.manifest.compressor or (np.diff(offsets) != size + CRC_BYTES).any():
        return 0
    crcs = chunk_map.crcs[first : first + count].reshape(-1, batch)
    data, stored = codecs.byte_view(out), bytearray(CRC_BYTES * batch)
    cuts = [slice(start, start + size) for start in range(0, batch * size, size)]
    buffers = [data] * (2 * batch)  # in the file's order: a chunk, its CRC, the next chunk
    buffers[1::2] = codecs.split(memoryview(stored), CRC_BYTES)
    starts = zip(range(0, count, batch), offsets[::batch].tolist(), strict=True)
    for (done, offset), own, joined in zip(starts, crcs, joined_crcs(crcs, size), strict=True):
        target = data[done * size : (done + batch) * size]
        buffers[::2] = map(target.__getitem__, cuts)
        arrived = reader.source.scatter(offset, buffers) == len(target) + len(stored)
        if not arrived or codecs.crc32c(target) != joined or stored != own.tobytes():
            return done
    return count


class _ChunkBatch(NamedTuple):
    chunks: NDArray
    """Rising, and counted from the top of the file."""
    chunk_places: NDArray
    """For each chosen row, the place of its chunk in `chunks`."""
    rows: NDArray
    """Its row within that chunk."""
    places: NDArray
    """Its place among the chosen rows."""


class _RowGather:
    """Chosen rows, sorted into batches of chunks that each lie in one row of files."""

    def __init__(self, rows: NDArray, grid: Grid, batch_chunks: int) -> None:
        places = np.argsort(rows)
        chunk_of_row, within = np.divmod(rows[places].astype(np.int64, copy=False), grid.chunk_shape[0])
        first_rows = run_starts(chunk_of_row)
        file_rows, chunks = np.divmod(chunk_of_row[first_rows], grid.chunks_per_file[0])
        files = pairwise([*run_starts(file_rows).tolist(), len(chunks)])
        cuts = [start for a, b in files for start in range(a, b, batch_chunks)]
        sizes = np.diff([*cuts, len(chunks)])
        place_of_chunk = np.arange(len(chunks)) - np.repeat(cuts, sizes)
        chunk_places = np.repeat(place_of_chunk, np.diff(first_rows, append=len(rows)))

        self._most_chunks = int(sizes.max())
        self._idle: list[ChunkBuffer] = []
        self.by_file_row: dict[int, list[_ChunkBatch]] = {}
        row_cuts = pairwise([*first_rows[cuts].tolist(), len(rows)])
        for file_row, start, size, (a, b) in zip(
            file_rows[cuts].tolist(), cuts, sizes.tolist(), row_cuts, strict=True
        ):
            batch = _ChunkBatch(chunks[start : start + size], chunk_places[a:b], within[a:b], places[a:b])
            self.by_file_row.setdefault(file_row, []).append(batch)

    def copy(
        self, batches: list[_ChunkBatch], out: NDArray, reader: FileReader, column: _ChunkColumn
    ) -> None:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = ChunkBuffer(reader.manifest, self._most_chunks)
        across = reader.chunk_map.across
        for batch in batches:
            values = reader.read(
                batch.chunks if across == 1 else batch.chunks * across + column.number, buffer
            )
            source: Any = (batch.chunk_places, batch.rows, *column.in_chunk)
            target: Any = (batch.places, *column.in_target)
            out[target] = values[source]
        self._idle.append(buffer)
