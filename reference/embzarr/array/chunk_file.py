"""Read one chunk file: check its index against the manifest, then read checked chunks into a buffer."""

import math
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import numpy as np

from embzarr.array import codecs
from embzarr.array.codecs import CRC_BYTES, CRC_TYPE, crc32c, split, stored_crc
from embzarr.errors import InvalidCheckpointError
from embzarr.format import dtypes
from embzarr.format.array_manifest import ArrayManifest, FileRecord
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, ceil_div
from embzarr.format.grid import Grid
from embzarr.format.rules import Rule
from embzarr.storage.base import InputFile

ABSENT = 2**64 - 1
CACHED_MAP_BYTES = 64 * 2**20
"""For each array that is open. That is enough for every file of an uncompressed table of 240 GiB."""
_MOST_CACHED_CAPACITY = 2**16
INDEX_ITEM_BYTES = 16
"""A chunk's offset and its length."""


class ChunkMap(NamedTuple):
    """A file's in-bounds chunks in grid order."""

    box: Box
    across: int
    """The number of its columns of chunks."""
    chunk_height: int
    offsets: NDArray
    lengths: NDArray
    crcs: NDArray

    @property
    def own_bytes(self) -> int:
        """Roughly its memory. Files with the usual index share their offsets, and have only one length."""
        is_usual = not self.lengths.strides[0]
        return 1024 + len(self.crcs) * (CRC_BYTES if is_usual else CRC_BYTES + INDEX_ITEM_BYTES)

    def rows_of(self, chunk: int) -> tuple[int, int]:
        start = self.box.offsets[0] + chunk // self.across * self.chunk_height
        return start, min(start + self.chunk_height, self.box.ends[0])


class MapCache:
    """The checked maps of some of an array's files. It has no lock, as one could be held across a fork."""

    def __init__(self) -> None:
        self._maps: dict[int, ChunkMap] = {}
        self._heaviest = 0

    def get(self, file: int) -> ChunkMap | None:
        return self._maps.get(file)

    def add(self, file: int, chunk_map: ChunkMap) -> None:
        self._heaviest = max(self._heaviest, chunk_map.own_bytes)
        if len(self._maps) * self._heaviest >= CACHED_MAP_BYTES:
            # Reads go through the files in order, so the oldest map is the very one that is needed next.
            # Dropping some of the newest keeps the rest useful on every pass.
            files = list(self._maps)
            for newer in files[len(files) * 15 // 16 :]:
                self._maps.pop(newer, None)
        self._maps[file] = chunk_map


def check_size(actual: int, expected: int) -> None:
    if actual != expected:
        message = f"the file has {actual:,} bytes, but its manifest says {expected:,}"
        raise InvalidCheckpointError(message, rule=Rule.FILE_SIZE)


def packed_index(lengths: NDArray, capacity: int) -> tuple[bytes, NDArray]:
    """An index of `capacity` chunks with its CRC, and the offsets of chunks that lie in order from byte 0."""
    offsets = np.cumsum(lengths) - lengths
    index = np.full((capacity, 2), ABSENT, "<u8")
    index[: len(lengths), 0], index[: len(lengths), 1] = offsets, lengths
    data = index.tobytes()
    return data + stored_crc(data), offsets


@lru_cache(maxsize=64)
def _usual_index(length: int, chunks: int, capacity: int) -> tuple[bytes, NDArray, NDArray]:
    lengths = np.broadcast_to(np.int64(length), chunks)
    return *packed_index(lengths, capacity), lengths


def read_map(source: InputFile, manifest: ArrayManifest, file: int) -> ChunkMap:
    grid, record = manifest.grid, manifest.files[file]
    box = grid.file_box(file)
    is_one_column = grid.file_shape[1:] == grid.chunk_shape[1:]
    if is_one_column:
        chunks = ceil_div(box.sizes[0], grid.chunk_shape[0])
        capacity = grid.file_shape[0] // grid.chunk_shape[0]
    else:
        chunks = math.prod(map(ceil_div, box.sizes, grid.chunk_shape))
        capacity = math.prod(grid.chunks_per_file)
    table_bytes = CRC_BYTES * chunks if manifest.crc_table else 0
    tail_bytes = table_bytes + INDEX_ITEM_BYTES * capacity + CRC_BYTES
    data_end = record.size - tail_bytes
    try:
        tail = source.read(data_end, tail_bytes) if data_end >= 0 else None
    finally:
        check_size(source.size, record.size)  # after the read, which tells an object store's size for free
    if tail is None:
        raise InvalidCheckpointError("the file is too short for its index", rule=Rule.INDEX_CRC)

    crcs = np.frombuffer(tail[:table_bytes], CRC_TYPE)
    length = manifest.chunk_bytes + CRC_BYTES
    # Nearly every index is the one that we would write, and then one comparison checks all of it.
    is_plain = not manifest.compressor and is_one_column and capacity <= _MOST_CACHED_CAPACITY
    usual = _usual_index(length, chunks, capacity) if is_plain and chunks * length <= data_end else None
    if usual and tail.endswith(usual[0]):
        _, offsets, lengths = usual
        across = 1
    else:
        per_axis = tuple(map(ceil_div, box.sizes, grid.chunk_shape))
        offsets, lengths = _checked_index(tail[table_bytes:], per_axis, data_end, manifest)
        across = chunks // per_axis[0]

    if not table_bytes:
        crcs = np.empty(chunks, CRC_TYPE)
        source.read_each((offsets + lengths - CRC_BYTES).tolist(), split(codecs.byte_view(crcs), CRC_BYTES))
    if codecs.file_digest(crcs) != record.digest:
        message = "the file is not the one that was saved here: damaged, swapped or from another save"
        raise InvalidCheckpointError(message, rule=Rule.FILE_DIGEST)
    return ChunkMap(box, across, grid.chunk_shape[0], offsets, lengths, crcs)


def record_of_file(source: InputFile, grid: Grid, file: int) -> FileRecord:
    """What its own CRC table says of a file that we have written."""
    table_bytes = CRC_BYTES * ceil_div(grid.file_box(file).sizes[0], grid.chunk_shape[0])
    start = source.size - table_bytes - INDEX_ITEM_BYTES * grid.chunks_per_file[0] - CRC_BYTES
    if start < 0:
        raise EOFError
    crcs = np.frombuffer(source.read(start, table_bytes), CRC_TYPE)
    return FileRecord(source.size, codecs.file_digest(crcs))


def _checked_index(
    data: bytes, per_axis: Shape, data_end: int, manifest: ArrayManifest
) -> tuple[NDArray, NDArray]:
    """The offsets and lengths of the chunks that are in bounds, of which each axis has `per_axis`."""

    def refuse(wrong: NDArray, rule: Rule, problem: str) -> None:
        if wrong.any():
            raise InvalidCheckpointError(f"chunk {wrong.argmax()} {problem}", rule=rule)

    if codecs.crc32c(data[:-CRC_BYTES]) != int.from_bytes(data[-CRC_BYTES:], "little"):
        raise InvalidCheckpointError("the index does not match its CRC", rule=Rule.INDEX_CRC)
    index = np.frombuffer(data[:-CRC_BYTES], "<u8").reshape(*manifest.grid.chunks_per_file, 2)
    offsets, lengths = index[tuple(map(slice, per_axis))].reshape(-1, 2).T
    refuse((offsets == ABSENT) & (lengths == ABSENT), Rule.CHUNK_PRESENT, "is absent")
    refuse(np.maximum(offsets, lengths) > data_end, Rule.CHUNK_RANGE, "lies outside the file's data")
    offsets, lengths = offsets.astype(np.int64), lengths.astype(np.int64)
    ends = offsets + lengths
    refuse(ends > data_end, Rule.CHUNK_RANGE, "lies outside the file's data")
    if manifest.compressor:
        wrong = (lengths <= CRC_BYTES) | (lengths > 2 * manifest.chunk_bytes + 1024)
    else:
        wrong = lengths != manifest.chunk_bytes + CRC_BYTES
    refuse(wrong, Rule.CHUNK_SIZE, "has the wrong length")
    order = np.argsort(offsets)
    overlaps = np.zeros(len(order), bool)
    overlaps[order[1:]] = offsets[order[1:]] < ends[order[:-1]]
    refuse(overlaps, Rule.CHUNK_RANGE, "overlaps another")
    return offsets, lengths


_PAGE_BYTES = 4096
_LARGE_BYTES = 2**19


class ChunkBuffer:
    """Memory for a batch of frames, each a chunk followed by its CRC, as they lie in a file.

    Make it only once a file's index has been checked, as a manifest alone can claim any size.
    """

    def __init__(self, manifest: ArrayManifest, count: int) -> None:
        self.count, self.frame_bytes = count, manifest.chunk_bytes + CRC_BYTES
        self.data = _memory(count * self.frame_bytes)
        frames = np.frombuffer(self.data, _frame_type(manifest.spec.dtype, manifest.grid.chunk_shape))
        self.chunks: NDArray = frames["chunk"]
        self.crcs: NDArray = frames["crc"]
        self._each: list[memoryview] = []

    def each(self, count: int) -> list[memoryview]:
        self._each = self._each or split(self.data, self.frame_bytes)
        return self._each[:count]

    def are_intact(self, count: int) -> bool:
        return bool(crc32c(self.data[: count * self.frame_bytes]) == _intact_crc(count, self.frame_bytes))


def _memory(size: int) -> memoryview:
    """Large blocks are aligned to a page: some AMD processors copy 3 times slower if they are just off."""
    if size < _LARGE_BYTES:
        return np.empty(size, np.uint8).data
    memory = np.empty(size + _PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _PAGE_BYTES :][:size].data


@lru_cache(maxsize=1024)
def _frame_type(dtype: str, chunk_shape: Shape) -> np.dtype[Any]:
    return np.dtype([("chunk", dtypes.stored(dtype), chunk_shape), ("crc", CRC_TYPE)])


@lru_cache(maxsize=1024)
def _intact_crc(count: int, frame_bytes: int) -> int:
    """A chunk's own CRC cancels its content out, so all intact frames give what frames of zeros do."""
    zeros = bytes(frame_bytes - CRC_BYTES)
    frame, crc = zeros + stored_crc(zeros), 0
    for _ in range(count):
        crc = crc32c(frame, crc)
    return crc


Chunks = slice | NDArray
"""Numbers of a file's chunks."""


class FileReader(NamedTuple):
    source: InputFile
    manifest: ArrayManifest
    chunk_map: ChunkMap

    def read(self, chunks: Chunks, buffer: ChunkBuffer, decoding: bool = True) -> NDArray:
        """The decoded chunks, as a view of `buffer`. Without `decoding` they are only checked."""
        offsets = self.chunk_map.offsets[chunks].tolist()
        count = len(offsets)
        if self.manifest.compressor:
            payloads = self._payloads(chunks, offsets)
            if decoding:
                self._decompress(chunks, payloads, self.manifest.compressor, buffer)
            return buffer.chunks[:count]
        if _is_run(offsets, buffer.frame_bytes):
            self.source.read_into(offsets[0], buffer.data[: count * buffer.frame_bytes])
        else:
            self.source.read_each(offsets, buffer.each(count))
        stored = buffer.crcs[:count].tobytes()
        if not buffer.are_intact(count) or stored != self.chunk_map.crcs[chunks].tobytes():
            self._refuse(chunks, [frame[:-CRC_BYTES] for frame in buffer.each(count)], stored)
        return buffer.chunks[:count]

    def damaged_chunks(self, batch: int) -> list[tuple[InvalidCheckpointError, tuple[int, int]]]:
        """The first error in each run of damaged chunks, and the run's rows."""
        count = len(self.chunk_map.crcs)
        buffer = ChunkBuffer(self.manifest, min(count, batch))
        found: list[tuple[InvalidCheckpointError, tuple[int, int]]] = []
        for start in range(0, count, batch):
            with suppress(InvalidCheckpointError):
                self.read(slice(start, start + batch), buffer)
                continue
            for chunk in range(start, min(count, start + batch)):
                try:
                    self.read(slice(chunk, chunk + 1), buffer)
                except InvalidCheckpointError as error:
                    first, after = self.chunk_map.rows_of(chunk)
                    if found and found[-1][1][1] >= first:  # it goes on from the last run
                        earlier, (first, _) = found.pop()
                        found.append((earlier, (first, after)))
                    else:
                        found.append((error.with_traceback(None), (first, after)))
        return found

    def _payloads(self, chunks: Chunks, offsets: list[int]) -> list[memoryview]:
        lengths = self.chunk_map.lengths[chunks].tolist()
        data, starts = memoryview(bytearray(sum(lengths))), list(accumulate(lengths[:-1], initial=0))
        packed = [data[start : start + length] for start, length in zip(starts, lengths, strict=True)]
        if offsets == [offsets[0] + start for start in starts]:
            self.source.read_into(offsets[0], data)
        else:
            self.source.read_each(offsets, packed)
        payloads, stored = [p[:-CRC_BYTES] for p in packed], b"".join(p[-CRC_BYTES:] for p in packed)
        if not codecs.crcs_of(payloads).tobytes() == stored == self.chunk_map.crcs[chunks].tobytes():
            self._refuse(chunks, payloads, stored)
        return payloads

    def _decompress(
        self, chunks: Chunks, payloads: list[memoryview], compressor: Json, buffer: ChunkBuffer
    ) -> None:
        for place, (payload, frame) in enumerate(zip(payloads, buffer.each(len(payloads)), strict=True)):
            try:
                codecs.decompress_into(compressor, payload, frame[:-CRC_BYTES])
            except ValueError as error:
                self._fault(Rule.CHUNK_SIZE, chunks, place, f"cannot be decompressed: {error}")

    def _refuse(self, chunks: Chunks, payloads: list[memoryview], stored: bytes) -> NoReturn:
        """Find the chunk that made a batch fail."""
        own = np.frombuffer(stored, CRC_TYPE)
        if (wrong := codecs.crcs_of(payloads) != own).any():
            self._fault(Rule.CHUNK_CRC, chunks, int(wrong.argmax()), "does not match its CRC")
        place = int((own != self.chunk_map.crcs[chunks]).argmax())
        self._fault(Rule.CRC_TABLE, chunks, place, "is not the one that was saved here")

    def _fault(self, rule: Rule, chunks: Chunks, place: int, problem: str) -> NoReturn:
        chunk = int(np.arange(len(self.chunk_map.crcs))[chunks][place])
        raise InvalidCheckpointError(
            f"chunk {chunk} {problem}", rule=rule, rows=self.chunk_map.rows_of(chunk)
        ) from None


def _is_run(offsets: list[int], length: int) -> bool:
    end = offsets[0] + len(offsets) * length
    return offsets[-1] + length == end and offsets == list(range(offsets[0], end, length))
