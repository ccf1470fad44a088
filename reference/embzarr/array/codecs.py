"""Checksums and optional compression of chunks."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent import futures
from functools import lru_cache
from typing import Any

import numpy as np
from fastcrc import crc32

from embzarr.errors import UsageError
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.storage.base import Buffer

CRC_BYTES = 4
CRC_TYPE = np.dtype("<u4")
crc32c: Any = crc32.iscsi

_ONE_BLOSC_BLOCK = 2**16
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def crcs_of(chunks: Sequence[Buffer]) -> NDArray:
    return np.fromiter(map(crc32c, chunks), CRC_TYPE, len(chunks))


def file_digest(crcs: NDArray) -> str:
    return hashlib.sha256(crcs.tobytes()).hexdigest()


def byte_view(array: NDArray) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def split(data: memoryview, size: int) -> list[memoryview]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def check_compression(compression: str | None) -> None:
    if compression not in (None, "zstd", "blosc"):
        raise UsageError(f"compression must be None, 'zstd' or 'blosc', not {compression!r}")


def compressor_for(compression: str | None, itemsize: int) -> Json | None:
    """The Zarr codec for a user's choice."""
    if compression == "zstd":
        return {"name": "zstd", "configuration": {"level": 3, "checksum": False}}
    if compression == "blosc":
        options = {"cname": "zstd", "clevel": 3, "shuffle": "shuffle", "typesize": itemsize, "blocksize": 0}
        return {"name": "blosc", "configuration": options}
    return None


def compress(compressor: Json, chunk: memoryview) -> bytes:
    from numcodecs import blosc, zstd  # slow to import, and most checkpoints are not compressed

    options = compressor["configuration"]
    if compressor["name"] == "zstd":
        return bytes(zstd.compress(chunk, options["level"], options["checksum"]))
    settings = (
        options["cname"].encode(),
        options["clevel"],
        blosc.SHUFFLE,
        options["blocksize"],
        options["typesize"],
    )
    if len(chunk) > _ONE_BLOSC_BLOCK and threading.current_thread() is threading.main_thread():
        # There, numcodecs lets several threads store the blocks in the order in which they finish.
        with futures.ThreadPoolExecutor(1) as other_thread:
            return bytes(other_thread.submit(blosc.compress, chunk, *settings).result())
    return bytes(blosc.compress(chunk, *settings))


def decompress_into(compressor: Json, data: memoryview, out: memoryview) -> None:
    """Raises ValueError unless the data fills `out` exactly. numcodecs would accept less."""
    from numcodecs import blosc, zstd

    is_zstd = compressor["name"] == "zstd"
    declared = _zstd_size(data) if is_zstd else _blosc_size(data)
    if declared not in (None, len(out)):
        raise ValueError(f"it holds {declared} bytes, not {len(out)}")
    try:
        (zstd if is_zstd else blosc).decompress(data, out)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _zstd_size(frame: memoryview) -> int | None:
    """The content size in a frame's header (RFC 8878), which is optional. Nothing may follow the frame."""
    if len(frame) < 6 or frame[:4] != _ZSTD_MAGIC:
        raise ValueError("it is not a zstd frame")
    descriptor = frame[4]
    single_segment = descriptor >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[descriptor & 3]
    width = (single_segment, 2, 4, 8)[descriptor >> 6]
    if _zstd_blocks_end(frame, start + width) + (descriptor & 4) != len(frame):  # 4 bytes of checksum
        raise ValueError("it is not exactly one zstd frame")
    return int.from_bytes(frame[start : start + width], "little") + 256 * (width == 2) if width else None


def _zstd_blocks_end(frame: memoryview, at: int) -> int:
    while at + 3 <= len(frame):
        header = int.from_bytes(frame[at : at + 3], "little")
        is_run = header >> 1 & 3 == 1
        at += 3 + (1 if is_run else header >> 3)
        if header & 1:
            return at
    raise ValueError("its zstd frame is cut short")


def _blosc_size(data: memoryview) -> int:
    # The C library trusts the header's own length, and would read past a shorter buffer.
    if len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data):
        raise ValueError("its blosc header is wrong")
    return int.from_bytes(data[4:8], "little")


MOST_CHUNKS = 512
"""With their CRCs, as many buffers as one system call takes."""


def joined_crcs(crcs: NDArray, chunk_bytes: int) -> list[int]:
    """The CRC of each row's chunks laid end to end, so that a batch is checked in one call.

    It rests on crc(a + b) = shift(crc(a), len(b)) XOR crc(b), with shift linear.
    """
    shifted = _shifts(chunk_bytes)[-crcs.shape[1] :] * _bits(crcs)
    return list(np.bitwise_xor.reduce(shifted.reshape(len(crcs), -1), axis=1).tolist())


def _bits(crcs: NDArray) -> NDArray:
    return np.unpackbits(crcs.view(np.uint8), bitorder="little").reshape(*crcs.shape, 32)


@lru_cache(maxsize=64)
def _shifts(chunk_bytes: int) -> NDArray:
    """Row -1 - k has what each bit of a CRC becomes when k more chunks follow."""
    zeros = bytes(chunk_bytes)
    step = np.array([crc32c(zeros, 1 << bit) for bit in range(32)], CRC_TYPE) ^ CRC_TYPE.type(crc32c(zeros))
    rows = np.array([[1 << bit for bit in range(32)]], CRC_TYPE)
    while len(rows) < MOST_CHUNKS:
        rows = np.vstack([np.bitwise_xor.reduce(step * _bits(rows), axis=-1), rows])
        step = np.bitwise_xor.reduce(step * _bits(step), axis=-1)
    return rows
