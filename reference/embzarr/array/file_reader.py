"""Read checked chunks from one chunk file."""

from itertools import accumulate
from typing import NamedTuple, NoReturn

import numpy as np

from embzarr.array import codecs
from embzarr.array.chunk_map import ChunkMap
from embzarr.array.codecs import CRC_BYTES, CRC_TYPE
from embzarr.array.frames import Frames
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.rules import Rule
from embzarr.storage.base import Source

Chunks = slice | NDArray
"""Numbers of a file's chunks."""


class FileReader(NamedTuple):
    source: Source
    manifest: ArrayManifest
    chunk_map: ChunkMap

    def read(self, chunks: Chunks, frames: Frames) -> NDArray:
        """The decoded chunks, as a view of `frames`."""
        offsets = self.chunk_map.offsets[chunks].tolist()
        count = len(offsets)
        if self.manifest.compressor:
            self._decompress(chunks, offsets, self.manifest.compressor, frames)
            return frames.chunks[:count]
        if _is_run(offsets, frames.frame_bytes):
            self.source.read_into(offsets[0], frames.data[: count * frames.frame_bytes])
        else:
            self.source.read_each(offsets, frames.each(count))
        stored = frames.crcs[:count].tobytes()
        if not frames.are_intact(count) or stored != self.chunk_map.crcs[chunks].tobytes():
            self._refuse(chunks, [frame[:-CRC_BYTES] for frame in frames.each(count)], stored)
        return frames.chunks[:count]

    def _decompress(self, chunks: Chunks, offsets: list[int], compressor: Json, frames: Frames) -> None:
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
        for place, (payload, frame) in enumerate(zip(payloads, frames.each(len(payloads)), strict=True)):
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
        raise self.chunk_map.fault(
            rule, np.arange(len(self.chunk_map.crcs))[chunks][place], problem
        ) from None


def _is_run(offsets: list[int], length: int) -> bool:
    end = offsets[0] + len(offsets) * length
    return offsets[-1] + length == end and offsets == list(range(offsets[0], end, length))
