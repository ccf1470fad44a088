"""Read long runs of whole chunks straight into their target, which saves a copy."""

import numpy as np

from embzarr.array import codecs
from embzarr.array.codecs import CRC_BYTES
from embzarr.array.file_reader import FileReader
from embzarr.array.joined_crc import MOST_CHUNKS, joined_crcs
from embzarr.format.dtypes import NDArray


def read_direct(reader: FileReader, first: int, out: NDArray, batch: int) -> int:
    """Fill `out` from the chunk `first` on, `batch` chunks at a time. Returns how many are in and checked.

    It stops at whatever is unusual, damage included, and leaves that to the ordinary read.
    """
    size, chunk_map = reader.manifest.chunk_bytes, reader.chunk_map
    batch = min(batch, MOST_CHUNKS)
    count = out.nbytes // size // batch * batch
    offsets = chunk_map.offsets[first : first + count]
    if not count or reader.manifest.compressor or (np.diff(offsets) != size + CRC_BYTES).any():
        return 0
    crcs = chunk_map.crcs[first : first + count].reshape(-1, batch)
    data, stored = codecs.byte_view(out), bytearray(CRC_BYTES * batch)
    cuts = [slice(start, start + size) for start in range(0, batch * size, size)]
    buffers = [data] * (2 * batch)
    buffers[1::2] = codecs.split(memoryview(stored), CRC_BYTES)
    starts = zip(range(0, count, batch), offsets[::batch].tolist(), strict=True)
    for (done, offset), own, joined in zip(starts, crcs, joined_crcs(crcs, size), strict=True):
        target = data[done * size : (done + batch) * size]
        buffers[::2] = map(target.__getitem__, cuts)
        arrived = reader.source.scatter(offset, buffers) == len(target) + len(stored)
        if not arrived or codecs.crc32c(target) != joined or stored != own.tobytes():
            return done
    return count
