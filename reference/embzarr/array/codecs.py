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
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
"""In the order of Blosc's numbers for them."""
_per_thread = threading.local()


def stored_crc(data: Buffer) -> bytes:
    """Its CRC, as a file holds it."""
    return int(crc32c(data)).to_bytes(CRC_BYTES, "little")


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
    if compression not in (None, "none", "zstd", "blosc"):
        raise UsageError(f"compression= must be 'zstd', 'blosc', 'none' or None, not {compression!r:.80}")


def compressor_for(compression: str | None, itemsize: int) -> Json | None:
    """The Zarr codec for a user's choice."""
    if compression == "zstd":
        return {"name": "zstd", "configuration": {"level": 3, "checksum": False}}
    if compression == "blosc":
        options = {"cname": "lz4", "clevel": 1, "shuffle": "bitshuffle", "typesize": itemsize, "blocksize": 0}
        return {"name": "blosc", "configuration": options}
    return None


def compress(compressor: Json, chunk: memoryview) -> bytes:
    from numcodecs import blosc, zstd  # slow to import, and most checkpoints are not compressed

    options = compressor["configuration"]
    if compressor["name"] == "zstd":
        return bytes(zstd.compress(chunk, options["level"], options.get("checksum", False)))
    settings = (
        options["cname"].encode(),
        options["clevel"],
        _SHUFFLES.index(options["shuffle"]),
        options["blocksize"],
        options.get("typesize", 1),
    )
    if len(chunk) > _ONE_BLOSC_BLOCK and threading.current_thread() is threading.main_thread():
        # There, numcodecs lets several threads store the blocks in the order in which they finish.
        with futures.ThreadPoolExecutor(1) as other_thread:
            return bytes(other_thread.submit(blosc.compress, chunk, *settings).result())
    return bytes(blosc.compress(chunk, *settings))


def decompress_into(compressor: Json, data: memoryview, out: memoryview) -> None:
    """Raises ValueError unless the data is a single frame that fills `out` exactly."""
    if compressor["name"] == "zstd":
        _decompress_zstd(data, out)
    else:
        _decompress_blosc(data, out)


def _decompress_zstd(frame: memoryview, out: memoryview) -> None:
    import zstandard  # numcodecs would accept further frames

    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdDecompressor(max_window_size=2**zstandard.WINDOWLOG_MAX)
    try:
        if (declared := zstandard.frame_content_size(frame)) != -1:  # or it would allocate that much
            _check_decoded_size(declared, out)
        chunk = _per_thread.zstd.decompress(frame, max_output_size=len(out), allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    _check_decoded_size(len(chunk), out)
    out[:] = chunk


def _decompress_blosc(data: memoryview, out: memoryview) -> None:
    from numcodecs import blosc

    # The C library trusts the header's own length, and would read past a shorter buffer.
    if len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data):
        raise ValueError("its blosc header is wrong")
    _check_decoded_size(int.from_bytes(data[4:8], "little"), out)
    try:
        blosc.decompress(data, out)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _check_decoded_size(size: int, out: memoryview) -> None:
    if size != len(out):
        raise ValueError(f"it holds {size} bytes, not {len(out)}")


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
