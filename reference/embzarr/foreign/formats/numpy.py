"""`.npy` and `.npz` files."""

import io
import math
import tokenize
import zipfile
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import ByRank, Format, LazyLeaves, SourceContents, SourceFiles, stem
from embzarr.foreign.files import ZIP_MAGIC, ByteRange, TemporaryStore, Unpacked, ZipArchive, counts, parsing
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.geometry import Shape
from embzarr.messages import listed

_HEADER_BYTES = 2**16
_BLOCK_BYTES = 2**20


class _Header(NamedTuple):
    shape: Shape
    order: str
    dtype: np.dtype[Any]
    start: int

    @property
    def length(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def big_endian(self) -> bool:
        return self.dtype.str.startswith(">")


def _read_npy(source: SourceFiles) -> SourceContents:
    files, (file,) = source.files, source.names
    with parsing(file):
        header = _header(files.read(file, 0, min(files.size(file), _HEADER_BYTES)))
        dtype = dtypes.logical_name(header.dtype, "")
        files.require(file, header.start + header.length, exactly=True)
        data = ByteRange(files, file, header.start, header.length, big_endian=header.big_endian)
        array = ForeignArray.contiguous(header.shape, dtype, data, order=header.order)
    name = file.removesuffix(".npy") or file
    return SourceContents(".npy", files, file, {(name,): lambda: {0: array}}, table_name=name)


def _read_npz(source: SourceFiles) -> SourceContents:
    files, (file,) = source.files, source.names
    with parsing(file):
        archive = ZipArchive(files, file)
    if others := [member.filename for member in archive.members if not member.filename.endswith(".npy")]:
        message = f"this ZIP is neither torch.save's nor an .npz, as it holds {listed(others)}; unpack it"
        raise UnsupportedError(message, file=file)
    leaves: LazyLeaves = {
        (member.filename.removesuffix(".npy"),): cache(partial(_member, archive, member, source.temporary))
        for member in archive.members
    }
    name = stem(file) if list(leaves) == [("arr_0",)] else None  # what savez calls an unnamed array
    return SourceContents(".npz", files, file, leaves, table_name=name)


NPY = Format(_read_npy, lambda files, name, head: head.startswith(npy_format.MAGIC_PREFIX), (".npy",))
NPZ = Format(_read_npz, lambda files, name, head: head.startswith(ZIP_MAGIC), (".npz",))


def _header(head: bytes) -> _Header:
    stream = io.BytesIO(head)
    major, _ = npy_format.read_magic(stream)
    if major not in (1, 2, 3):
        raise UnsupportedError(f"version {major} of the .npy format is not supported")
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    try:
        shape, column_major, dtype = parse(stream)
    except tokenize.TokenError:
        raise ValueError("its header does not parse") from None
    return _Header(counts(shape), "F" if column_major else "C", dtype, stream.tell())


def _member(archive: ZipArchive, member: zipfile.ZipInfo, temporary: TemporaryStore) -> ByRank:
    with parsing(archive.file):
        with archive.zip.open(member) as stream:
            header = _header(stream.read(_HEADER_BYTES))
        is_text = header.dtype.kind == "U"
        dtype = "" if is_text else dtypes.logical_name(header.dtype, "")
        if header.start + header.length != member.file_size or not header.dtype.itemsize:
            raise ValueError(f"{member.filename} does not have the length that its header gives")
        if is_text:
            values = np.frombuffer(archive.zip.read(member), header.dtype, offset=header.start)
            return {0: values.reshape(header.shape, order="F" if header.order == "F" else "C").tolist()}
        first, misaligned = divmod(header.start, header.dtype.itemsize)
        if member.compress_type != zipfile.ZIP_STORED or misaligned:
            unpacked = Unpacked(temporary, _blocks(archive, member, header.start))
            data = ByteRange(unpacked, archive.file, 0, header.length, big_endian=header.big_endian)
            return {0: ForeignArray.contiguous(header.shape, dtype, data, order=header.order)}
        data = archive.range_of(member, header.big_endian)  # its CRC covers the header too
        return {0: ForeignArray.contiguous(header.shape, dtype, data, order=header.order, first=first)}


def _blocks(archive: ZipArchive, member: zipfile.ZipInfo, start: int) -> Iterator[bytes]:
    """zipfile checks the CRC."""
    with parsing(archive.file), archive.zip.open(member) as stream:
        length = len(stream.read(start))
        while block := stream.read(_BLOCK_BYTES):
            yield block
            length += len(block)
        if length != member.file_size:
            raise ValueError(f"{member.filename} is shorter than its ZIP says")
