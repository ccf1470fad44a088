"""The bytes of one stored tensor, and their CRC-32 gathered from reads that come in any order."""

from dataclasses import dataclass, field

from fastcrc import crc32

from embzarr.importers.readers.files import Files, damaged
from embzarr.storage.base import InputFile

_GAP_BYTES = 2**22
_POLYNOMIAL = 0xEDB88320


@dataclass(eq=False)
class Payload:
    files: Files
    file: str
    start: int
    length: int
    crc: int | None = None
    big_endian: bool = False
    _runs: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The start and CRC of each run of bytes read so far, by its end."""

    def read(self, source: InputFile, offset: int, length: int) -> bytes:
        data = source.read(self.start + offset, length)
        if self.crc is not None:
            # Each dict operation is atomic. A run that a race overwrites is only read again by `check`.
            start, so_far = self._runs.pop(offset, (offset, 0))
            self._runs[offset + length] = start, crc32.iso_hdlc(data, so_far)
        return data

    def check(self) -> None:
        """Call this once the reads are done. It reads whatever they left out."""
        if self.crc is None:
            return
        runs = sorted((start, end, crc) for end, (start, crc) in self._runs.items())
        self._runs.clear()
        position = total = 0
        for start, end, crc in [*runs, (self.length, self.length, 0)]:
            if start < position:
                continue
            for offset in range(position, start, _GAP_BYTES):
                gap = self.files.read(self.file, self.start + offset, min(_GAP_BYTES, start - offset))
                total = crc32.iso_hdlc(gap, total)
            position, total = end, joined_crc(total, crc, end - start)
        if total != self.crc:
            last = self.start + self.length - 1
            raise damaged(self.file, f"the file is damaged: bytes {self.start:,} to {last:,} fail their CRC")


def joined_crc(first: int, second: int, second_length: int) -> int:
    """The CRC of two runs end to end: first * x**(bits in the second) + second, as polynomials."""
    power = 1 << 23  # x**8, as bit 31 stands for x**0
    while first and second_length:
        if second_length & 1:
            first = _product(first, power)
        power, second_length = _product(power, power), second_length >> 1
    return first ^ second


def _product(a: int, b: int) -> int:
    result = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            result ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return result
