"""The ZIP archives of `torch.save` and `numpy.savez`, whose uncompressed members are read in place."""

import struct
import zipfile

from embzarr.foreign.files import ByteRange, Files, FileView

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Archive:
    """Its methods raise what `parsing` takes for damage."""

    def __init__(self, files: Files, file: str, start: int = 0, length: int | None = None) -> None:
        self.files, self.file, self._start = files, file, start
        self._view = FileView(files, file, start, length)
        self.zip = zipfile.ZipFile(self._view)
        self.members = self.zip.infolist()
        if len({member.filename for member in self.members}) < len(self.members):
            raise ValueError("its ZIP has a name twice")
        # After torch's `set_crc32_options(False)` every CRC is 0. A 0 among real ones is still checked.
        self.has_crcs = any(member.CRC for member in self.members)

    def range_of(self, member: zipfile.ZipInfo, big_endian: bool = False) -> ByteRange:
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its ZIP has a compressed member, which torch.save never writes")
        self._view.seek(member.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(self._view.read(_LOCAL_HEADER.size))
        offset = self._view.tell() + name_length + extra_length
        if magic != MAGIC or offset + member.file_size > self._view.length:
            raise ValueError("a member's bytes are not where its ZIP says")
        crc = member.CRC if self.has_crcs else None
        return ByteRange(self.files, self.file, self._start + offset, member.file_size, crc, big_endian)

    def read(self, member: zipfile.ZipInfo) -> bytes:
        data = self.range_of(member)
        if self.has_crcs:
            return self.zip.read(member)
        self._view.seek(data.start - self._start)
        return self._view.read(data.length)
