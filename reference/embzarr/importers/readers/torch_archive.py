"""The uncompressed ZIP that `torch.save` writes, at a byte range of a file."""

import io
import struct
import zipfile
from typing import Any

from embzarr.errors import UnsupportedError
from embzarr.importers.readers import pickles, torch_values
from embzarr.importers.readers.files import Files, parsing
from embzarr.importers.readers.payloads import Payload
from embzarr.storage.base import InputFile

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES = 2**12


def load(files: Files, file: str, start: int, length: int, rank: int) -> Any:
    """A plain value, or a Tensor whose elements have not been read."""
    files.require(file, start + length)
    with files.open(file) as source, parsing(file):
        window = _Window(source, start, length)
        with zipfile.ZipFile(window) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                raise ValueError("its ZIP has a compressed member, which torch.save never writes")
            if members["data.pkl"].compress_size > torch_values.MAX_VALUE_BYTES:
                raise UnsupportedError(f"a pickle may have at most {torch_values.MAX_VALUE_BYTES:,} bytes")
            pickled = archive.read(members["data.pkl"])
            big_endian = "byteorder" in members and archive.read(members["byteorder"]) == b"big"

        def storage(key: str) -> Payload:
            member = members[f"data/{key}"]
            window.seek(member.header_offset)
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
            offset = window.tell() + name_length + extra_length
            if magic != ZIP_MAGIC or offset + member.file_size > length:
                raise ValueError("a tensor's bytes are not where its ZIP says")
            return Payload(files, file, start + offset, member.file_size, member.CRC, big_endian)

        return torch_values.Values(storage, rank).leaf(pickles.load(pickled, torch_values.GLOBALS))


class _Window(io.RawIOBase):
    """Both ends are fetched once, as zipfile makes many small reads there and each could be a request."""

    def __init__(self, source: InputFile, start: int, length: int) -> None:
        self._source, self._start, self._length, self._position = source, start, length, 0
        size = min(length, _END_BYTES)
        self._ends = {offset: source.read(start + offset, size) for offset in {0, length - size}}

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise ValueError("its ZIP points before its own start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, max(0, self._length - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if size > 2 * torch_values.MAX_VALUE_BYTES:
            raise ValueError("its ZIP has too large a directory")
        self._position += size
        for offset, data in self._ends.items():
            if offset <= start and start + size <= offset + len(data):
                return data[start - offset : start - offset + size]
        return self._source.read(self._start + start, size)
