"""Memory for a batch of chunks as they lie in a file, each followed by its CRC."""

from functools import lru_cache
from typing import Any

import numpy as np

from embzarr.array.codecs import CRC_BYTES, CRC_TYPE, crc32c, split
from embzarr.format import dtypes
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.boxes import Shape
from embzarr.format.dtypes import NDArray

_PAGE_BYTES = 4096
_LARGE_BYTES = 2**19


class Frames:
    """Neighbouring chunks arrive here in one piece, and any batch is checked in one call.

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
    """Large blocks start on a page: some AMD processors copy three times slower to just past one's start."""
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
    frame, crc = zeros + crc32c(zeros).to_bytes(CRC_BYTES, "little"), 0
    for _ in range(count):
        crc = crc32c(frame, crc)
    return crc
