"""Read an uncompressed checkpoint with nothing but NumPy: python minimal_reader.py PATH

It follows SPEC.md and makes every check of section 7. It is written to be read, not to be fast.
"""

import hashlib
import json
import sys
from collections.abc import Collection
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

CRC_OF_BYTE = [reduce(lambda c, _: c >> 1 ^ 0x82F63B78 * (c & 1), range(8), byte) for byte in range(256)]
# These features of format 1.2 ask nothing of a reader that returns values and ignores ids.
HARMLESS_FEATURES = {
    "weight": ["spare_rows", "uint64_ids", "follows", "extended_state"],
    "value": ["follows", "extended_state"],
}


class InvalidError(Exception):
    """The checkpoint is damaged. The message starts with the rule."""


class UnsupportedError(Exception):
    """The checkpoint needs something that this reader lacks."""


def require(holds: object, rule: str, path: Path) -> None:
    if not holds:
        raise InvalidError(f"{rule}: {path}")


def crc32c(data: bytes) -> bytes:
    crc = reduce(lambda c, byte: CRC_OF_BYTE[(c ^ byte) & 0xFF] ^ c >> 8, data, 0xFFFFFFFF)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def read_node(folder: Path, digest: str | None, known_features: Collection[str] = ()) -> tuple[Any, Any]:
    """A node's zarr.json and its manifest. Only the root has no digest."""
    file = folder / "zarr.json"
    require(file.is_file(), "manifest-present" if digest else "root-committed", file)
    data = file.read_bytes()
    require(digest in (None, hashlib.sha256(data).hexdigest()), "manifest-digest", file)
    document = json.loads(data)
    manifest = document.get("attributes", {}).get("embzarr")
    require(manifest is not None, "manifest-schema" if digest else "root-committed", file)
    if digest is None and not manifest["version"].startswith("1."):
        raise UnsupportedError(f"version {manifest['version']}: {file}")
    if unknown := [name for name in manifest.get("required_features", ()) if name not in known_features]:
        raise UnsupportedError(f"features {unknown}: {file}")
    return document, manifest


def read_array(folder: Path, digest: str) -> Any:
    document, manifest = read_node(folder, digest)
    inner = document["codecs"][0]["configuration"]
    codecs = [codec["name"] for codec in inner["codecs"]]
    if codecs != ["bytes", "crc32c"]:
        raise UnsupportedError(f"codecs {codecs}: {folder}")
    endian = inner["codecs"][0].get("configuration", {}).get("endian", "little")
    require(endian == "little" and inner.get("index_location", "end") == "end", "zarr-profile", folder)
    separator = document["chunk_key_encoding"].get("configuration", {}).get("separator", "/")
    grid, files = document["chunk_grid"]["configuration"], manifest["files"]
    file_shape, chunk_shape = np.array([grid["chunk_shape"], inner["chunk_shape"]], np.int64)
    out = np.empty(document["shape"], np.dtype(document["data_type"]).newbyteorder("<"))
    for number, position in enumerate(np.ndindex(*-(out.shape // -file_shape))):
        file = folder / separator.join(["c", *map(str, position)])
        require(file.is_file(), "file-present", file)
        data = file.read_bytes()
        require(len(data) == files["sizes"][number], "file-size", file)
        cells = list(np.ndindex(*file_shape // chunk_shape))
        index = data[-4 - 16 * len(cells) : -4]
        require(len(index) == 16 * len(cells) and crc32c(index) == data[-4:], "index-crc", file)
        items, crcs = np.frombuffer(index, "<u8").reshape(-1, 2).tolist(), hashlib.sha256()
        for cell, (offset, length) in zip(cells, items, strict=True):
            corner = position * file_shape + cell * chunk_shape
            target = out[tuple(map(slice, corner, corner + chunk_shape))]
            if target.size:  # the chunk is in bounds
                require(offset != 2**64 - 1, "chunk-present", file)
                require(offset + length <= len(data), "chunk-range", file)
                require(length == chunk_shape.prod() * out.itemsize + 4, "chunk-size", file)
                payload, crc = data[offset : offset + length - 4], data[offset + length - 4 : offset + length]
                require(crc32c(payload) == crc, "chunk-crc", file)
                chunk = np.frombuffer(payload, out.dtype).reshape(chunk_shape)
                target[...] = chunk[tuple(map(slice, target.shape))]
                crcs.update(crc)
        # Having read every chunk, this reader can take the digest from them and needs no CRC table.
        require(crcs.hexdigest() == files["chunk_crc32c_sha256"][number], "file-digest", file)
    return out


def read_entry(folder: Path, digest: str, value_name: str, version: str) -> dict[str, Any]:
    """The manifest, with the arrays under `values` and `state`. A bfloat16 stays a uint16."""
    features = () if version in ("1.0", "1.1") else HARMLESS_FEATURES[value_name]
    entry: dict[str, Any] = read_node(folder, digest, features)[1]

    def array(path: str, shape: list[float]) -> Any:
        values = read_array(folder / path, entry["children"][path])
        require(list(values.shape) == (shape or [1]), "array-agrees", folder / path)
        return values if shape else values.reshape(())

    slots = entry["optimizer"]["slots"] if entry["optimizer"] else {}
    state = {name: array(f"optimizer/{slot['folder']}", slot["shape"]) for name, slot in slots.items()}
    return entry | {"values": array(value_name, entry["shape"]), "state": state}


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The run's manifest, with the entries by key under `tables` and `dense`."""
    root = read_node(path, None)[1]
    children, version = root["children"], root["version"]
    checkpoint: dict[str, Any] = read_node(path / "run", children["run"])[1]
    for section, value_name in (("tables", "weight"), ("dense", "value")):
        listings = read_node(path / section, children[section])[1]["entries"]
        checkpoint[section] = {
            e["key"]: read_entry(path / section / e["folder"], e["sha256"], value_name, version)
            for e in listings
        }
    return checkpoint


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        for key, table in read_checkpoint(Path(sys.argv[1]))["tables"].items():
            print(key, table["dtype"], table["values"], sep="\n")
    except (InvalidError, UnsupportedError, LookupError, ValueError, TypeError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
