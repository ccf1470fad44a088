"""Move slabs between tensors and host memory: directly where possible, and else through a small buffer.

Every copy to or from a device is here. CPU tensors that need a cast take the same route.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import le
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch
from fastcrc import crc64

from embzarr.array.codecs import byte_view
from embzarr.array.source import ArraySource
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape
from embzarr.format.grid import FILE_BYTES
from embzarr.parallel import SMALL_BYTES, Task, run_tasks
from embzarr.storage.base import Store
from embzarr.torch.live.shards import LocalShard, PickedRows, numpy_view, torch_dtype

SLAB_BYTES = 4 * 2**20


def synchronize(device: torch.device) -> None:
    """Wait for all that is queued on the device, on any stream."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


class Staging:
    """Serves one pass over a model. Each thread copies on a stream of its own, beside the others' I/O."""

    def __init__(self, is_networked: bool = False) -> None:
        self.unbuffered_bytes = 2 * SLAB_BYTES if is_networked else FILE_BYTES
        """For one task: a whole file, which the kernel can read ahead, or less where each read waits."""
        self._streams: dict[tuple[torch.device, int], Any] = {}
        self._synchronized: set[torch.device] = set()
        self._lock = threading.Lock()

    def read(self, shard: LocalShard, dtype: str, box: Box) -> NDArray:
        """A box of the shard, in the stored type of `dtype`."""
        index = box.within(shard.box)
        if isinstance(shard, PickedRows):
            return self.take(shard.origin, dtype, shard.rows[index[0]])[:, *index[1:]]
        if _is_direct(shard, dtype):
            values: NDArray = shard.host[index]
            return values
        with self.on_side_stream(shard.device):
            buffer = _buffer(shard.device, box, dtype)
            buffer.copy_(shard.tensor[index])
        return numpy_view(buffer)

    def checksum(self, shard: LocalShard, box: Box) -> int:
        """Of the bytes that a box of the shard holds."""
        dtype, crc = dtypes.logical_name(shard.tensor.dtype, ""), 0
        height = max(1, SLAB_BYTES // max(1, shard.tensor.itemsize * math.prod(box.sizes[1:])))
        for slab in box.slabs(height, box.offsets[0]) if box.volume else ():
            crc = crc64.xz(byte_view(np.ascontiguousarray(self.read(shard, dtype, slab))), crc)
        return crc

    def checksums(self, shard: LocalShard, slab: Box, height: int) -> list[int]:
        """Of each `height` rows of a slab."""
        values = np.ascontiguousarray(self.read(shard, dtypes.logical_name(shard.tensor.dtype, ""), slab))
        return [crc64.xz(byte_view(values[row : row + height])) for row in range(0, len(values), height)]

    @contextmanager
    def writing(self, shard: LocalShard, dtype: str, box: Box) -> Iterator[NDArray]:
        """An array for the caller to fill with a box of `dtype` values, which then are in the shard."""
        index = box.within(shard.box)
        if _is_direct(shard, dtype):
            yield shard.host[index]
            return
        with self.on_side_stream(shard.device):
            buffer = _buffer(shard.device, box, dtype)
            yield numpy_view(buffer)
            shard.tensor[index].copy_(buffer)

    def take(self, shard: LocalShard, dtype: str, rows: NDArray) -> NDArray:
        """Chosen rows of the array that the shard is a part of. Only they leave a device."""
        index = rows - shard.box.offsets[0]
        if _is_direct(shard, dtype):
            values: NDArray = shard.host[index]
            return values
        with self.on_side_stream(shard.device):
            buffer = _buffer(shard.device, shard.box.with_rows(0, len(rows)), dtype)
            buffer.copy_(shard.tensor.index_select(0, torch.from_numpy(index).to(shard.tensor.device)))
        return numpy_view(buffer)

    def put(self, shard: LocalShard, dtype: str, rows: NDArray, values: NDArray) -> None:
        index = rows - shard.box.offsets[0]
        if _is_direct(shard, dtype):
            shard.host[index] = values
            return
        with self.on_side_stream(shard.device):
            buffer = _buffer(shard.device, shard.box.with_rows(0, len(rows)), dtype)
            numpy_view(buffer)[...] = values
            shard.tensor[torch.from_numpy(index).to(shard.tensor.device)] = buffer.to(shard.tensor)

    @contextmanager
    def on_side_stream(self, device: torch.device) -> Iterator[None]:
        if device.type == "cpu":
            with torch.inference_mode():
                yield
            return
        module = torch.get_device_module(device)
        # A new thread's current device is GPU 0, and leaving a stream from there opens a context on it.
        with module.device(device), torch.inference_mode():
            stream = self._stream(module, device)
            try:
                with module.stream(stream):
                    yield
            finally:
                stream.synchronize()  # a copy into a strided target ends with a kernel that does not block

    def _stream(self, module: Any, device: torch.device) -> Any:
        with self._lock:
            if device not in self._synchronized:
                synchronize(device)  # orders our copies after all that training has queued
                self._synchronized.add(device)
            key = device, threading.get_ident()
            if key not in self._streams:
                self._streams[key] = module.Stream(device)
            return self._streams[key]


def _is_direct(shard: LocalShard, dtype: str) -> bool:
    return shard.host is not None and shard.tensor.dtype == torch_dtype(dtype)


def _buffer(device: torch.device, box: Box, dtype: str) -> torch.Tensor:
    """torch keeps freed pinned memory for reuse, so the buffers in flight are all that is ever pinned."""
    return torch.empty(box.sizes, dtype=torch_dtype(dtype), device="cpu", pin_memory=device.type != "cpu")


class ShardSource(ArraySource):
    """An array, of which only the boxes that these shards cover can be read."""

    def __init__(self, shape: Shape, dtype: str, shards: Sequence[LocalShard], staging: Staging) -> None:
        self.shape, self.dtype = shape, dtype
        self._shards, self._staging = shards, staging

    def read(self, box: Box) -> NDArray:
        parts = [(shard, part) for shard in self._shards if (part := shard.box.overlap(box)).volume]
        if len(parts) == 1:
            return self._staging.read(parts[0][0], self.dtype, box)
        joined = np.empty(box.sizes, dtypes.stored(self.dtype))
        for shard, part in parts:
            joined[part.within(box)] = self._staging.read(shard, self.dtype, part)
        return joined


class RowMoves(NamedTuple):
    """Fill each of the rows `live` from its partner in `saved`, which ascends."""

    saved: NDArray
    live: NDArray

    def into(self, box: Box) -> "RowMoves":
        inside = (self.live >= box.offsets[0]) & (self.live < box.ends[0])
        return RowMoves(self.saved[inside], self.live[inside])

    def batches(self, rows: int) -> Iterator["RowMoves"]:
        for start in range(0, len(self.saved), rows):
            yield RowMoves(self.saved[start : start + rows], self.live[start : start + rows])


class Request(Protocol):
    """Work that fills live memory."""

    @property
    def source(self) -> ArraySource: ...
    @property
    def shards(self) -> Sequence[LocalShard]: ...
    @property
    def moves(self) -> RowMoves | None:
        """If None, it fills every row that the source has, from the same row."""

    def only(self, moves: RowMoves) -> "Request": ...
    def tasks(self, staging: Staging) -> Iterator[Task]: ...


class ReadRequest(NamedTuple):
    """Fills the part of a shard that the source has values for; a grown table keeps its new rows."""

    source: ArraySource
    shard: LocalShard
    moves: RowMoves | None = None

    @property
    def shards(self) -> list[LocalShard]:
        return [self.shard]

    def only(self, moves: RowMoves) -> "ReadRequest":
        return self._replace(moves=moves)

    def tasks(self, staging: Staging) -> Iterator[Task]:
        source, shard, moves = self
        if moves:
            height = max(1, SLAB_BYTES // max(8, source.itemsize * math.prod(shard.box.sizes[1:])))
            yield from (
                partial(self._move_rows, staging, each) for each in moves.into(shard.box).batches(height)
            )
            return
        unbuffered = source.reads_in_place and _is_direct(shard, source.dtype)
        if unbuffered and shard.host.nbytes < SMALL_BYTES and all(map(le, shard.box.ends, source.shape)):
            yield partial(source.read_into, shard.box, shard.host)
            return
        size = staging.unbuffered_bytes if unbuffered else SLAB_BYTES
        for slab in source.slabs(shard.box.overlap(source.whole), size):
            yield partial(self._read_slab, staging, slab)

    def _move_rows(self, staging: Staging, moves: RowMoves) -> None:
        staging.put(self.shard, self.source.dtype, moves.live, self.source.take(moves.saved, self.shard.box))

    def _read_slab(self, staging: Staging, slab: Box) -> None:
        with staging.writing(self.shard, self.source.dtype, slab) as out:
            self.source.read_into(slab, out)


def run_requests(requests: Sequence[Request], store: Store) -> None:
    staging = Staging(store.is_networked)
    large = (task for each in requests if not _is_small(each) for task in each.tasks(staging))
    run_tasks(large, store.threads)
    # Like sizes together, and all set up first, so that large copies do not push the code out of the cache.
    small = sorted(filter(_is_small, requests), key=lambda request: request.shard.box.volume)
    run_tasks([task for request in small for task in request.tasks(staging)], store.threads_for_small_io)


def _is_small(request: Request) -> TypeGuard[ReadRequest]:
    return isinstance(request, ReadRequest) and request.shard.tensor.nbytes < SMALL_BYTES
