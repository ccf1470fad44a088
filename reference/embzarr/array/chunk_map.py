"""Read a chunk file's tail, and check it against the manifest."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from embzarr.array import codecs
from embzarr.array.codecs import CRC_BYTES, CRC_TYPE
from embzarr.errors import InvalidCheckpointError
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.boxes import Box, Shape, ceil_div
from embzarr.format.dtypes import NDArray
from embzarr.format.rules import Rule
from embzarr.storage.base import Source

ABSENT = 2**64 - 1
_MOST_CACHED_SLOTS = 2**14


class ChunkMap(NamedTuple):
    """A file's in-bounds chunks in grid order."""

    box: Box
    across: int
    """The number of its columns of chunks."""
    chunk_height: int
    offsets: NDArray
    lengths: NDArray
    crcs: NDArray

    def fault(self, rule: Rule, chunk: int, problem: str) -> InvalidCheckpointError:
        start = self.box.offsets[0] + int(chunk) // self.across * self.chunk_height
        rows = start, min(start + self.chunk_height, self.box.ends[0])
        return InvalidCheckpointError(f"chunk {chunk} {problem}", rule=rule, rows=rows)


def check_size(actual: int, expected: int) -> None:
    if actual != expected:
        message = f"the file has {actual:,} bytes, but its manifest says {expected:,}"
        raise InvalidCheckpointError(message, rule=Rule.FILE_SIZE)


def packed_index(lengths: NDArray, slots: int) -> tuple[bytes, NDArray]:
    """The index, with its CRC, and the offsets of chunks that lie in order from the start of the file."""
    offsets = np.cumsum(lengths) - lengths
    index = np.full((slots, 2), ABSENT, "<u8")
    index[: len(lengths), 0], index[: len(lengths), 1] = offsets, lengths
    data = index.tobytes()
    return data + codecs.crc32c(data).to_bytes(CRC_BYTES, "little"), offsets


@lru_cache(maxsize=64)
def _usual_index(length: int, chunks: int, slots: int) -> tuple[bytes, NDArray, NDArray]:
    lengths = np.full(chunks, length, np.int64)
    return *packed_index(lengths, slots), lengths


def read_map(source: Source, manifest: ArrayManifest, file: int) -> ChunkMap:
    grid, record = manifest.grid, manifest.files[file]
    box = grid.file_box(file)
    if is_one_column := grid.file_shape[1:] == grid.chunk_shape[1:]:
        chunks, slots = ceil_div(box.sizes[0], grid.chunk_shape[0]), grid.file_shape[0] // grid.chunk_shape[0]
    else:
        chunks, slots = math.prod(map(ceil_div, box.sizes, grid.chunk_shape)), math.prod(grid.slots_per_axis)
    table_bytes = CRC_BYTES * chunks * manifest.crc_table
    tail_bytes = table_bytes + 16 * slots + CRC_BYTES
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
    is_plain = not manifest.compressor and is_one_column and slots <= _MOST_CACHED_SLOTS
    usual = _usual_index(length, chunks, slots) if is_plain and chunks * length <= data_end else None
    if usual and tail.endswith(usual[0]):
        found = ChunkMap(box, 1, grid.chunk_shape[0], usual[1], usual[2], crcs)
    else:
        per_axis = tuple(map(ceil_div, box.sizes, grid.chunk_shape))
        unread = ChunkMap(box, chunks // per_axis[0], grid.chunk_shape[0], crcs, crcs, crcs)
        found = _with_index(unread, per_axis, tail[table_bytes:], data_end, manifest)

    if not table_bytes:
        found = found._replace(crcs=np.empty(chunks, CRC_TYPE))
        targets = codecs.split(codecs.byte_view(found.crcs), CRC_BYTES)
        source.read_each((found.offsets + found.lengths - CRC_BYTES).tolist(), targets)
    if codecs.file_digest(found.crcs) != record.digest:
        message = "the file is not the one that was saved here: damaged, swapped or from another save"
        raise InvalidCheckpointError(message, rule=Rule.FILE_DIGEST)
    return found


def _with_index(
    chunk_map: ChunkMap, per_axis: Shape, data: bytes, data_end: int, manifest: ArrayManifest
) -> ChunkMap:
    def refuse(wrong: NDArray, rule: Rule, problem: str) -> None:
        if wrong.any():
            raise chunk_map.fault(rule, int(wrong.argmax()), problem)

    if codecs.crc32c(data[:-CRC_BYTES]) != int.from_bytes(data[-CRC_BYTES:], "little"):
        raise InvalidCheckpointError("the index does not match its CRC", rule=Rule.INDEX_CRC)
    index = np.frombuffer(data[:-CRC_BYTES], "<u8").reshape(*manifest.grid.slots_per_axis, 2)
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
    return chunk_map._replace(offsets=offsets, lengths=lengths)
