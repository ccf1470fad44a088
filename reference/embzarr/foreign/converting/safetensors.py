"""safetensors, written here because its library needs whole tensors in memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embzarr.errors import UnsupportedError
from embzarr.foreign.converting.state_dict import ConvertReport, LazyTensor
from embzarr.foreign.formats.safetensors import INDEX, METADATA, SUFFIX, StreamedTensor, write
from embzarr.format.dtypes import NDArray
from embzarr.messages import Note
from embzarr.parallel import Meter, Progress, map_ahead

PART_BYTES = 5 * 10**9
"""A tensor cannot span parts, so a larger one makes a larger part."""
_SLAB_BYTES = 4 * 2**20

_Tensors = dict[str, LazyTensor]


def write_file(
    path: Path, state_dict: dict[str, Any], report: ConvertReport, progress: Progress | None
) -> None:
    tensors = _tensors(state_dict, report)
    _write_part(path, tensors, Meter(progress, report.bytes))


def write_folder(
    path: Path, state_dict: dict[str, Any], report: ConvertReport, progress: Progress | None
) -> None:
    """Under the names that Hugging Face's libraries look for."""
    parts: list[_Tensors] = [{}]
    size = 0
    for key, tensor in _tensors(state_dict, report).items():
        if parts[-1] and size + tensor.bytes > PART_BYTES:
            parts.append({})
            size = 0
        parts[-1][key] = tensor
        size += tensor.bytes
    path.mkdir()
    meter = Meter(progress, report.bytes)
    places: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        name = f"model-{number:05}-of-{len(parts):05}{SUFFIX}"
        _write_part(path / name, part, meter)
        places |= dict.fromkeys(part, name)
    (path / INDEX).write_text(
        json.dumps({"metadata": {"total_size": report.bytes}, "weight_map": places}, indent=2)
    )


def _tensors(state_dict: dict[str, Any], report: ConvertReport) -> _Tensors:
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, LazyTensor)}
    if METADATA in tensors:
        raise UnsupportedError("safetensors keeps this key for itself", table=METADATA)
    text = "left out, as safetensors holds only tensors; load_state_dict will need strict=False"
    report.warnings += [Note(key, text) for key in state_dict if key not in tensors]
    report.keys, report.bytes = list(tensors), sum(tensor.bytes for tensor in tensors.values())
    return tensors


def _write_part(path: Path, tensors: _Tensors, meter: Meter) -> None:
    streamed = {key: StreamedTensor(t.source.dtype, t.shape, _blocks(t, meter)) for key, t in tensors.items()}
    with path.open("xb") as file:
        write(file, streamed, {"format": "pt"})


def _blocks(tensor: LazyTensor, meter: Meter) -> Iterator[NDArray]:
    for values in map_ahead(tensor.source.read, tensor.boxes(_SLAB_BYTES)):
        yield values
        meter.advance(values.nbytes)
