"""safetensors, written here because its library needs whole tensors in memory."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from embzarr.errors import UnsupportedError
from embzarr.foreign.converting.state_dict import ConvertReport, LazyTensor
from embzarr.foreign.formats.safetensors import INDEX, METADATA, SUFFIX, TYPES
from embzarr.messages import Note
from embzarr.parallel import Meter, Progress, map_ahead

PART_BYTES = 5 * 10**9
"""A tensor cannot span parts, so a larger one makes a larger part."""
_SLAB_BYTES = 4 * 2**20
_CODES = {dtype: code for code, dtype in TYPES.items()}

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
    # Readers map the file. With the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].source.itemsize)
    header: dict[str, object] = {METADATA: {"format": "pt"}}
    end = 0
    for key, tensor in ordered:
        start, end = end, end + tensor.bytes
        header[key] = {
            "dtype": _CODES[tensor.source.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for values in map_ahead(tensor.source.read, tensor.boxes(_SLAB_BYTES)):
                meter.advance(file.write(np.ascontiguousarray(values).data))
