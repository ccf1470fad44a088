"""The CRC of chunks laid end to end, worked out from the chunks' own CRCs.

A reader can then check a whole batch in one call, which is faster than one call per chunk and leaves the
interpreter to other threads. It rests on crc(a + b) = shift(crc(a), len(b)) XOR crc(b), with shift linear.
"""

from functools import lru_cache

import numpy as np

from embzarr.array.codecs import CRC_TYPE, crc32c
from embzarr.format.dtypes import NDArray

MOST_CHUNKS = 512
"""With their CRCs, as many buffers as one system call takes."""


def joined_crcs(crcs: NDArray, chunk_bytes: int) -> list[int]:
    """`crcs` has a row for each batch."""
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
