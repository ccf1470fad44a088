"""Move slabs between tensors and host memory: directly where possible, and else through a small buffer.

Every copy to or from a device is here. CPU tensors that need a cast take the same route.
"""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import le
from typing import NamedTuple, Protocol, TypeGuard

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
from embzarr.torch.live.devices import host_buffer, side_stream, synchronize
from embzarr.torch.live.shards import LocalShard, PickedRows, numpy_view, torch_dtype

SLAB_BYTES = 4 * 2**20
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Staging:
    """Serves one pass over a model. A thread copies on a side stream, beside the others' I/O."""

    def __init__(self, is_networked: bool = False) -> None:
        self.unbuffered_bytes = 2 * SLAB_BYTES if is_networked else FILE_BYTES
        """For one task: a whole file, which the kernel can read ahead, or less where each read waits."""
        self._synchronized: set[torch.device] = set()
        self._lock, self._strided_update = threading.Lock(), threading.Lock()

    def is_direct(self, shard: LocalShard, dtype: str) -> bool:
        return shard.host is not None and shard.tensor.dtype == torch_dtype(dtype)

    def read(self, shard: LocalShard, dtype: str, box: Box) -> NDArray:
        """A box of the shard, in the stored type of `dtype`."""
        index = box.within(shard.box)
        if isinstance(shard, PickedRows):
            return self.take(shard.origin, dtype, shard.rows[index[0]])[:, *index[1:]]
        if self.is_direct(shard, dtype):
            values: NDArray = shard.host[index]
            return values
        buffer = _buffer(shard.device, box, dtype)
        with self.on_side_stream(shard.device):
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
        if self.is_direct(shard, dtype):
            yield shard.host[index]
            return
        buffer = _buffer(shard.device, box, dtype)
        yield numpy_view(buffer)
        target = shard.tensor[index]
        distinct = _distinct(target)
        with self.on_side_stream(shard.device):
            target[distinct].copy_(buffer[distinct])

    def take(self, shard: LocalShard, dtype: str, rows: NDArray) -> NDArray:
        """Chosen rows of the array that the shard is a part of. Only they leave a device."""
        index = rows - shard.box.offsets[0]
        if self.is_direct(shard, dtype):
            values: NDArray = shard.host[index]
            return values
        buffer = _buffer(shard.device, shard.box.with_rows(0, len(rows)), dtype)
        with self.on_side_stream(shard.device):
            buffer.copy_(_picked(shard, rows))
        return numpy_view(buffer)

    def put(self, shard: LocalShard, dtype: str, rows: NDArray, values: NDArray) -> None:
        index = rows - shard.box.offsets[0]
        if self.is_direct(shard, dtype):
            shard.host[index] = values
            return
        buffer = _buffer(shard.device, shard.box.with_rows(0, len(rows)), dtype)
        numpy_view(buffer)[...] = values
        distinct = _distinct(shard.tensor)
        target = shard.tensor[distinct]
        if not shard.tensor.stride(0):  # all its rows are one in memory
            index = np.zeros_like(index)
        # With deterministic algorithms, CUDA updates a strided tensor by rewriting all of it.
        alone = nullcontext() if target.is_contiguous() else self._strided_update
        with alone, self.on_side_stream(shard.device):
            new = buffer[(slice(None), *distinct[1:])].to(target)
            _signed(target)[torch.from_numpy(index).to(target.device)] = _signed(new)

    def copy_out(self, device: torch.device, pairs: Iterable[tuple[LocalShard, LocalShard]]) -> None:
        """Fill each pinned copy from its original. The copies are queued together, and awaited once."""
        with self.on_side_stream(device):
            for original, copy in pairs:
                is_picked, box = isinstance(original, PickedRows), copy.box
                is_plain = not is_picked and original.tensor[box.within(original.box)].is_contiguous()
                # Anything else is first gathered in the device's own memory, so take it a slab at a time.
                height = box.sizes[0] if is_plain else SLAB_BYTES * box.sizes[0] // copy.tensor.nbytes
                for slab in box.slabs(max(1, height), box.offsets[0]):
                    copy.tensor[slab.within(box)].copy_(_values_in(original, slab), non_blocking=True)

    @contextmanager
    def on_side_stream(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            if device not in self._synchronized:
                synchronize(device)  # orders our copies after all that has been queued so far
                self._synchronized.add(device)
        with nullcontext() if device.type == "cpu" else side_stream(device), torch.inference_mode():
            yield


def _values_in(shard: LocalShard, box: Box) -> torch.Tensor:
    index = box.within(shard.box)
    if isinstance(shard, PickedRows):
        return _picked(shard.origin, shard.rows[index[0]])[:, *index[1:]]
    return shard.tensor[index]


def _picked(shard: LocalShard, rows: NDArray) -> torch.Tensor:
    index = torch.from_numpy(rows - shard.box.offsets[0]).to(shard.tensor.device, non_blocking=True)
    return _signed(shard.tensor).index_select(0, index).view(shard.tensor.dtype)


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot index the wider unsigned types."""
    return tensor.view(_SIGNED.get(tensor.dtype, tensor.dtype))


def _distinct(tensor: torch.Tensor) -> tuple[slice, ...]:
    """An index that leaves out the repeats of an expanded tensor, to which torch will not write."""
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


def _buffer(device: torch.device, box: Box, dtype: str) -> torch.Tensor:
    return host_buffer(device, box.sizes, torch_dtype(dtype))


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

    @classmethod
    def in_saved_order(cls, saved: NDArray, live: NDArray) -> "RowMoves":
        """So that the table is read from top to bottom."""
        order = np.argsort(saved, kind="stable")
        return cls(saved[order], live[order])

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
        unbuffered = source.reads_in_place and staging.is_direct(shard, source.dtype)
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


def run_requests(requests: Sequence[Request], store: Store, staging: Staging) -> None:
    large = (task for each in requests if not _is_small(each) for task in each.tasks(staging))
    run_tasks(large, store.threads)
    # Like sizes together, and all set up first, so that large copies do not push the code out of the cache.
    small = sorted(filter(_is_small, requests), key=lambda request: request.shard.box.volume)
    run_tasks([task for request in small for task in request.tasks(staging)], store.threads_for_small_io)


def _is_small(request: Request) -> TypeGuard[ReadRequest]:
    return isinstance(request, ReadRequest) and request.shard.tensor.nbytes < SMALL_BYTES
