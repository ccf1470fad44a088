"""Put a file together from damaged copies. A digest decides, so nothing is ever guessed."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from embzarr.array.chunk_file import ABSENT, INDEX_ITEM_BYTES
from embzarr.array.codecs import CRC_BYTES, stored_crc
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.geometry import ceil_div

_MOST_TRIES = 2**12


def _first_right(choices: Sequence[Sequence[bytes]], sha256: str) -> bytes | None:
    """One choice for each part, such that the whole has the digest."""
    joined = map(b"".join, itertools.islice(itertools.product(*choices), _MOST_TRIES))
    return next((data for data in joined if hashlib.sha256(data).hexdigest() == sha256), None)


def mended_document(copies: Sequence[bytes], sha256: str) -> bytes | None:
    """Where no copy is whole, each stretch in which they differ is tried from each."""
    if whole := _first_right([copies], sha256):
        return whole
    alike = [np.frombuffer(each, np.uint8) for each in copies if len(each) == max(map(len, copies))]
    differs = np.any([each != alike[0] for each in alike], axis=0) if alike else np.empty(0, bool)
    cuts = [0, *(np.flatnonzero(np.diff(differs)) + 1).tolist(), len(differs)]
    parts = [list(dict.fromkeys(each[a:b].tobytes() for each in alike)) for a, b in itertools.pairwise(cuts)]
    return _first_right(parts, sha256)


class FileMender:
    """A copy may be cut short, or damaged anywhere, its index and its table of CRCs included."""

    def __init__(self, manifest: ArrayManifest, file: int, copies: Sequence[bytes]) -> None:
        self._manifest, self._record, self._copies = manifest, manifest.files[file], copies
        grid = manifest.grid
        in_bounds = tuple(map(slice, map(ceil_div, grid.file_box(file).sizes, grid.chunk_shape)))
        self._capacity = math.prod(grid.chunks_per_file)
        self._places = np.arange(self._capacity).reshape(grid.chunks_per_file)[in_bounds].ravel().tolist()
        """Where the index has each chunk."""
        self._index_start = self._record.size - INDEX_ITEM_BYTES * self._capacity - CRC_BYTES
        table_bytes = CRC_BYTES * len(self._places) if manifest.crc_table else 0
        self._data_end = self._index_start - table_bytes

    def mended(self) -> bytes | None:
        """With zeros for each chunk that no copy has. None if it cannot be told which chunks belong."""
        index = self._stored_index() or self._derived_index()
        if not index or self._data_end < 0:
            return None
        spans = np.frombuffer(index[:-CRC_BYTES], "<u8").reshape(-1, 2)[self._places].tolist()
        if any(length <= CRC_BYTES or offset + length > self._data_end for offset, length in spans):
            return None
        tables = [each[self._data_end : self._index_start] for each in self._copies]
        table = _first_right([tables], self._record.digest)
        if not table:
            choices = [self._crc_choices(chunk, *span) for chunk, span in enumerate(spans)]
            table = _first_right(choices, self._record.digest)
        return self._joined(spans, table, index) if table else None

    def _joined(self, spans: list[list[int]], table: bytes, index: bytes) -> bytes:
        data = bytearray(self._copies[0][: self._data_end].ljust(self._data_end, b"\0"))
        for chunk, (offset, length) in enumerate(spans):
            crc = table[CRC_BYTES * chunk : CRC_BYTES * (chunk + 1)]
            found = next((each for each in self._payloads(offset, length) if stored_crc(each) == crc), None)
            data[offset : offset + length] = found + crc if found else bytes(length)
        return bytes(data + (table if self._manifest.crc_table else b"") + index)

    def _payloads(self, offset: int, length: int) -> Iterator[bytes]:
        return (each[offset : offset + length - CRC_BYTES] for each in self._copies)

    def _in_tables(self, chunk: int) -> list[bytes]:
        start = self._data_end + CRC_BYTES * chunk
        return [each[start : start + CRC_BYTES] for each in self._copies if self._manifest.crc_table]

    def _after_chunk(self, end: int) -> list[bytes]:
        """In each copy, the CRC of the chunk that ends there."""
        return [each[end - CRC_BYTES : end] for each in self._copies]

    def _crc_choices(self, chunk: int, offset: int, length: int) -> list[bytes]:
        """A CRC is stored twice in each copy, and can be computed. What two of those agree on is enough."""
        computed = list(map(stored_crc, self._payloads(offset, length)))
        found = self._after_chunk(offset + length) + self._in_tables(chunk)
        stored = [each for each in found if len(each) == CRC_BYTES]
        agreed = [each for each in computed if each in stored]
        return list(dict.fromkeys(agreed or stored + computed))

    def _indexes(self) -> list[bytes]:
        return [each[self._index_start : self._record.size] for each in self._copies]

    def _stored_index(self) -> bytes | None:
        whole = (each for each in self._indexes() if len(each) == self._record.size - self._index_start)
        return next((each for each in whole if stored_crc(each[:-CRC_BYTES]) == each[-CRC_BYTES:]), None)

    def _derived_index(self) -> bytes | None:
        """For chunks that lie in order from the top of the file, as nearly all writers leave them."""
        index, offset = np.full((self._capacity, 2), ABSENT, "<u8"), 0
        claims = [np.frombuffer(each[: len(each) // 8 * 8], "<u8")[1::2] for each in self._indexes()]
        for chunk, place in enumerate(self._places):
            length = self._manifest.chunk_bytes + CRC_BYTES
            if self._manifest.compressor:
                listed = [int(each[place]) for each in claims if place < len(each)]
                length = self._length_at(offset, chunk, listed)
            index[place], offset = (offset, length), offset + length
        return index.tobytes() + stored_crc(index.tobytes())

    def _length_at(self, offset: int, chunk: int, listed: list[int]) -> int:
        """That of a compressed chunk: what an index says of it, or else what its own bytes do."""
        most = min(2 * self._manifest.chunk_bytes + 1024, self._data_end - offset)
        own = (self._frame_length(each[offset : offset + most]) + CRC_BYTES for each in self._copies)
        lengths = []
        for length in itertools.chain(listed, own):
            if CRC_BYTES < length <= most:
                lengths.append(length)
                stored, tables = set(self._after_chunk(offset + length)), set(self._in_tables(chunk))
                computed = map(stored_crc, self._payloads(offset, length))
                if stored & tables or (stored | tables).intersection(computed):
                    return length
        return lengths[0] if lengths else 0

    def _frame_length(self, data: bytes) -> int:
        import zstandard

        assert self._manifest.compressor
        if self._manifest.compressor["name"] == "blosc":
            return int.from_bytes(data[12:16], "little")
        with suppress(zstandard.ZstdError):
            decoder = zstandard.ZstdDecompressor().decompressobj()
            decoder.decompress(data)
            return len(data) - len(decoder.unused_data) if decoder.eof else 0
        return 0
