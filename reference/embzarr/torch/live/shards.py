"""The parts that one rank holds of a plain tensor, a ShardedTensor or a DTensor."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, Shape, ceil_div


@dataclass
class LocalShard:
    box: Box
    tensor: torch.Tensor
    """Live memory with the box's sizes, on any device. Its type may differ from the array's."""
    is_copy: bool = False
    """It is in host memory that nothing will change."""

    @cached_property
    def device(self) -> torch.device:
        return self.tensor.device

    @cached_property
    def host(self) -> Any:
        """The tensor's own memory as a NumPy array, or None if it is on a device."""
        return numpy_view(self.tensor) if self.device.type == "cpu" else None


@dataclass(kw_only=True)
class PickedRows(LocalShard):
    """A box of a patch, whose values are still in `origin`. It can only be read, and through `Staging`."""

    origin: LocalShard
    rows: NDArray
    """For each row of the box, its row in the origin's array."""

    @cached_property
    def host(self) -> None:
        return None


def row_span(shards: Iterable[LocalShard]) -> tuple[int, int]:
    """From the first row that any of them holds to the row after the last."""
    spans = [shard.box.rows for shard in shards]
    return (min(spans)[0], max(stop for _, stop in spans)) if spans else (0, 0)


def numpy_view(tensor: torch.Tensor) -> NDArray:
    """The memory of a CPU tensor, in the format's stored type."""
    array: NDArray = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def is_distributed(value: Any) -> bool:
    return isinstance(value, ShardedTensor | DTensor)


def has_boxes(value: torch.Tensor) -> bool:
    """Whether it is plain values, in one piece or in shards. A sparse tensor counts, as its dense form is."""
    if isinstance(value, DTensor):
        are_boxes = all(_is_simple(each) for each in value.placements)
        return are_boxes and has_boxes(value._local_tensor)
    if isinstance(value, ShardedTensor) or value.is_sparse:
        return True
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or _is_wrapper(value))


def shape_of(value: Any) -> Shape:
    if torch.nn.parameter.is_lazy(value):
        raise UsageError("a lazy module has no parameters yet; run one forward pass first")
    return tuple(value.metadata().size if isinstance(value, ShardedTensor) else value.shape)


def local_shards(value: Any, key: str) -> list[LocalShard]:
    if isinstance(value, ShardedTensor):
        return [shard_at(s.metadata.shard_offsets, s.tensor, key) for s in value.local_shards()]
    if not isinstance(value, DTensor):
        return [shard_at((0,) * value.dim(), value, key)]
    local: Any = value._local_tensor
    if hasattr(local, "local_offsets"):  # a LocalShardsWrapper, whose placements cannot be trusted
        # On a rank with no shard it still lists one offset.
        return [
            shard_at(o, s, key) for o, s in zip(local.local_offsets(), local.local_shards(), strict=False)
        ]
    if odd := [p for p in value.placements if not _is_simple(p)]:
        raise UnsupportedError(f"a DTensor with the placement {odd[0]!r} is not a set of boxes", table=key)
    if value.device_mesh.get_coordinate() is None or not local.numel():
        return []
    box = Box.whole(tuple(value.shape))
    for mesh_axis in _cutting_order(value, key):
        box = _piece(box, value, mesh_axis)
    if box.sizes != tuple(local.shape):
        message = f"its placements give this rank {box.sizes} of it, but the rank holds {tuple(local.shape)}"
        raise UnsupportedError(message, table=key)
    return [shard_at(box.offsets, local, key)]


def _is_simple(placement: Any) -> bool:
    return type(placement) in (Shard, Replicate) or _is_strided(placement)


def _is_strided(placement: Any) -> bool:
    return type(placement).__name__ == "_StridedShard"


def _cutting_order(value: Any, key: str) -> list[int]:
    """The axes of the mesh. FSDP2's strided shard cuts what a later axis, of tensor parallelism, has cut."""
    mesh, placements = value.device_mesh, value.placements
    cutting = [axis for axis, each in enumerate(placements) if type(each) is not Replicate]
    strided = [axis for axis in cutting if _is_strided(placements[axis])]
    for axis in strided:
        later = [
            mesh.size(each)
            for each in cutting
            if each > axis and placements[each].dim == placements[axis].dim
        ]
        if placements[axis].split_factor != math.prod(later):
            raise UnsupportedError(
                f"a DTensor with the placements {placements} is not a set of boxes", table=key
            )
    return [axis for axis in cutting if axis not in strided] + strided[::-1]


def _piece(box: Box, value: Any, mesh_axis: int) -> Box:
    """This rank's, as `torch.chunk` cuts it."""
    axis, mesh = value.placements[mesh_axis].dim, value.device_mesh
    offsets, sizes = list(box.offsets), list(box.sizes)
    length = ceil_div(sizes[axis], mesh.size(mesh_axis))
    start = min(sizes[axis], length * mesh.get_coordinate()[mesh_axis])
    offsets[axis], sizes[axis] = offsets[axis] + start, min(length, sizes[axis] - start)
    return Box(tuple(offsets), tuple(sizes))


def shard_at(offsets: Any, tensor: torch.Tensor, key: str) -> LocalShard:
    if tensor.is_meta:
        message = "it is on the meta device and so has no memory; materialise the model first"
        raise UsageError(message, table=key)
    tensor = tensor.detach()
    if tensor.is_sparse or not has_boxes(tensor):
        raise UnsupportedError(f"a {tensor.layout} {type(tensor).__name__} has no plain values", table=key)
    tensor = tensor.as_subclass(torch.Tensor) if type(tensor) is not torch.Tensor else tensor
    if not tensor.dim():
        return LocalShard(Box((0,), (1,)), tensor.view(1))
    return LocalShard(Box(tuple(map(int, offsets)), tuple(tensor.shape)), tensor)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))
