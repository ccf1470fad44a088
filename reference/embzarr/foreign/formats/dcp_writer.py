"""Write a folder of torch.distributed.checkpoint. No other format's file imports torch.

`dcp.save` holds all of a file's tensors in memory, so the items and their index are written here.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from embzarr.foreign.formats import dcp
from embzarr.foreign.tensors import LazyTensor
from embzarr.format import dtypes
from embzarr.format.geometry import Box
from embzarr.parallel import Meter

CHUNK_BYTES = 16 * 2**20
"""A rank loads whole chunks, so this also bounds what it reads beyond its own rows."""
FILE_BYTES = 4 * 2**30


def write_folder(path: Path, state_dict: dict[str, Any], meter: Meter) -> None:
    values = {key: v if isinstance(v, LazyTensor) else _in_memory(v) for key, v in state_dict.items()}
    # A load looks for nested extra state under the names that DCP's own planner gives its parts.
    planner = DefaultSavePlanner()
    planner.set_up_planner(values)
    path.mkdir()
    with _DataFiles(path) as files:
        described = {name: _write(files, name, value, meter) for name, value in planner.state_dict.items()}
    index = metadata.Metadata(described, planner_data=planner.mappings, storage_data=files.places)
    (path / dcp.INDEX).write_bytes(pickle.dumps(index))


class _DataFiles(ExitStack):
    """Each is `torch.save` archives end to end."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._count, self._name = folder, 0, ""
        self._file: BinaryIO | None = None
        self.places: dict[metadata.MetadataIndex, _StorageInfo] = {}

    def add(self, index: metadata.MetadataIndex, value: Any) -> None:
        if self._file is None or self._file.tell() >= FILE_BYTES:
            self.close()
            self._name, self._count = f"__0_{self._count}.distcp", self._count + 1
            self._file = self.enter_context((self._folder / self._name).open("xb"))
        item = io.BytesIO()
        torch.save(value, item)  # given the file, torch would hide why a write to it failed
        start = self._file.tell()
        length = self._file.write(item.getbuffer())
        self.places[index] = _StorageInfo(self._name, start, length)


def _write(files: _DataFiles, name: str, value: Any, meter: Meter) -> metadata.STORAGE_TYPES:
    if isinstance(value, torch.Tensor):
        shape, dtype = tuple(value.shape), value.dtype
        pieces = iter([(Box.whole(shape), value)])
    elif isinstance(value, LazyTensor):
        shape, dtype, pieces = value.shape, getattr(torch, value.source.dtype), _pieces(value, meter)
    else:
        files.add(metadata.MetadataIndex(name), value)
        return metadata.BytesStorageMetadata()
    chunks: list[metadata.ChunkStorageMetadata] = []
    for box, tensor in pieces:
        files.add(metadata.MetadataIndex(name, box.offsets, len(chunks)), tensor)
        chunks.append(metadata.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
    return metadata.TensorStorageMetadata(metadata.TensorProperties(dtype=dtype), torch.Size(shape), chunks)


def _pieces(tensor: LazyTensor, meter: Meter) -> Iterator[tuple[Box, torch.Tensor]]:
    if tensor.bytes <= CHUNK_BYTES:  # as are scalars and empty tensors, which have no rows to cut
        yield Box.whole(tensor.shape), _in_memory(tensor)
        meter.advance(tensor.bytes)
        return
    for box in tensor.boxes(CHUNK_BYTES):
        yield box, _read(tensor, box)
        meter.advance(box.volume * tensor.source.itemsize)


def _read(tensor: LazyTensor, box: Box) -> torch.Tensor:
    values = torch.empty(box.sizes, dtype=getattr(torch, tensor.source.dtype), device="cpu")
    if box.volume:
        memory = values.view(torch.uint8).numpy().view(dtypes.stored(tensor.source.dtype))
        tensor.source.read_into(box, memory)
    return values


def _in_memory(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        return _read(value, value.source.whole).reshape(value.shape)
    if isinstance(value, list | tuple):
        return type(value)(map(_in_memory, value))
    if isinstance(value, dict):
        return type(value)({key: _in_memory(item) for key, item in value.items()})
    return value
