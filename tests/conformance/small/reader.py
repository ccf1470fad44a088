"""A reader with the checks that SPEC.md asks of every reader, and no others."""

import hashlib
import json
import math
import re
from typing import NamedTuple

import numpy as np
from fastcrc import crc32
from numcodecs import Zstd

FEATURES = ["dense", "float16", "bfloat16", "zstd", "rowwise_quantized", "slot_rows", "from_base", "ids"]
KNOWN = {"tables": ["rowwise_quantized", "slot_rows", "from_base"], "dense": ["from_base"]}


class Invalid(Exception):
    pass


class Unsupported(Exception):
    pass


class Checkpoint(NamedTuple):
    path: object
    root: dict
    run: dict


def require(holds, rule, where):
    if not holds:
        raise (Unsupported if rule in ("version-major", "feature-known") else Invalid)(f"{rule}: {where}")


def crc(data):
    return crc32.iscsi(data).to_bytes(4, "little")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def contents(file):
    """What stands for a missing file fails whichever check comes next."""
    return file.read_bytes() if file.exists() else b"{}"


def node(folder, digest):
    data = contents(folder / "zarr.json")
    require(sha256(data) == digest, "manifest-digest", folder)
    return json.loads(data)


def manifest(document):
    return document.get("attributes", {}).get("embzarr")


def open_checkpoint(path):
    root = manifest(json.loads(contents(path / "zarr.json")))
    require(re.match(r"1\.", root["version"]), "version-major", path)
    require(not root["required_features"], "feature-known", path)
    return Checkpoint(path, root, manifest(node(path / "run", root["children"]["run"])))


def items(checkpoint, index):
    return manifest(node(checkpoint.path / index, checkpoint.root["children"][index]))["entries"]


def read_file(file, chunks, count, size, digest, decode):
    """`chunks` has the part of the result that each of the file's chunks fills."""
    data = contents(file)
    require(len(data) == size, "file-size", file)
    index = data[-16 * count - 4 : -4]
    require(crc(index) == data[-4:], "index-crc", file)
    crcs = b""
    for target, (offset, length) in zip(
        chunks, np.frombuffer(index, "<u8").reshape(count, 2).tolist(), strict=True
    ):
        if target.size:
            payload, own_crc = data[offset:][: length - 4], data[offset:][length - 4 : length]
            require(crc(payload) == own_crc, "chunk-crc", file)
            target[...] = decode(payload, file)[tuple(map(slice, target.shape))]
            crcs += own_crc
    require(sha256(crcs) == digest, "file-digest", file)


def read_array(folder, digest, shape, dtype):
    document = node(folder, digest)
    inner, files = document["codecs"][0]["configuration"], manifest(document)["files"]
    first, *compressor, _ = inner["codecs"]
    require(first.get("configuration", {}).get("endian", "little") == "little", "zarr-profile", folder)
    stored = np.dtype(dtype.replace("bfloat16", "uint16"))
    require(document["data_type"] == stored.name, "array-agrees", folder)
    require(document["shape"] == (shape or [1]), "array-agrees", folder)
    file_shape = np.array(document["chunk_grid"]["configuration"]["chunk_shape"], int)
    chunk_shape = np.array(inner["chunk_shape"], int)
    separator = document["chunk_key_encoding"].get("configuration", {}).get("separator", "/")

    def decode(payload, file):
        data = Zstd().decode(payload) if compressor else payload
        require(len(data) == math.prod(chunk_shape) * stored.itemsize, "chunk-size", file)
        return (
            np.resize(np.frombuffer(data, "u1"), math.prod(chunk_shape) * stored.itemsize)
            .view(stored)
            .reshape(chunk_shape)
        )

    out = np.zeros(np.array(document["shape"], int), stored)
    for number, position in enumerate(np.ndindex(*-(out.shape // -file_shape))):
        corners = [
            position * file_shape + cell * chunk_shape for cell in np.ndindex(*file_shape // chunk_shape)
        ]
        chunks = [out[tuple(map(slice, corner, corner + chunk_shape))] for corner in corners]
        file = folder / separator.join(["c", *map(str, position)])
        read_file(
            file, chunks, len(chunks), files["sizes"][number], files["chunk_crc32c_sha256"][number], decode
        )
    return out if shape else out.reshape(())


class Entry:
    def __init__(self, checkpoint, index, item):
        self.checkpoint, self.index, self.folder = checkpoint, index, checkpoint.path / index / item["folder"]
        self.fields = manifest(node(self.folder, item["sha256"]))
        require(
            all(name in KNOWN[index] for name in self.fields["required_features"]),
            "feature-known",
            self.folder,
        )
        if checkpoint.root["version"] == "1.0":
            self.fields |= {"delta": None, "ids": None}

    def stored(self, path, shape, dtype):
        return read_array(self.folder / path, self.fields["children"][path], shape, dtype)

    def array(self, path, shape, dtype):
        delta = self.fields.get("delta")
        if not delta or path not in delta["inherited"] + delta["patched"]:
            return self.stored(path, shape, dtype)
        named = self.checkpoint.run["base"]
        base = open_checkpoint(self.checkpoint.path / named["path"])
        require(sha256(contents(base.path / "zarr.json")) == named["sha256"], "base-same", base.path)
        require(base.root["save_id"] == named["save_id"], "base-same", base.path)
        values = find(base, self.index, self.fields["key"]).stored(path, shape, dtype)
        if path in delta["patched"]:
            rows = self.stored("patch/rows", [delta["rows"]], "int64")
            require(min(rows) >= 0, "patch-rows", self.folder)
            name = f"patch/values-{delta['patched'].index(path)}"
            values[rows] = self.stored(name, [delta["rows"], *shape[1:]], dtype)
        return values

    def values(self):
        shape, dtype = self.fields["shape"], self.fields["dtype"]
        if self.index == "dense":
            return self.array("value", shape, dtype)
        if not (bits := self.fields["encoding"].get("bits")):
            return self.array("weight", shape, dtype)
        rows, columns = shape
        packed = self.array("codes", [rows, math.ceil(columns * bits / 8)], "uint8")
        scale, bias = (
            self.array(name, [rows], "float16").astype("f4")[:, None] for name in ("scale", "bias")
        )
        starts = np.arange(columns) * bits
        return (packed[:, starts // 8] >> starts % 8 & 2**bits - 1).astype("f4") * scale + bias

    def ids(self):
        record, rows = self.fields["ids"], self.fields["shape"][0]
        if record["type"] == "int64":
            return {"values": self.array("ids/values", [rows], "int64")}
        offsets = self.array("ids/offsets", [rows + 1], "int64")
        return {"offsets": offsets, "bytes": self.array("ids/bytes", [record["bytes"]], "uint8")}


def find(checkpoint, index, key):
    return Entry(checkpoint, index, {item["key"]: item for item in items(checkpoint, index)}[key])


def described(values, dtype=None):
    return {"dtype": dtype or values.dtype.name, "shape": list(values.shape), "hex": values.tobytes().hex()}


def describe(checkpoint, index, item):
    try:
        entry = Entry(checkpoint, index, item)
    except Unsupported:
        return {"key": item["key"], "status": "unsupported"}
    fields = entry.fields
    for slot in fields["optimizer"]["slots"].values() if fields["optimizer"] else ():
        slot["hex"] = entry.array(f"optimizer/{slot['folder']}", slot["shape"], slot["dtype"]).tobytes().hex()
    if (space := fields.get("row_space", {})).get("type") == "slot":
        arrays = {
            name: entry.array(f"id_map/{name}", fields["shape"][:1], dtype)
            for name, dtype in space["arrays"].items()
        }
        fields["id_map"] = space | {"arrays": {name: described(array) for name, array in arrays.items()}}
    if fields.get("ids"):
        fields["ids"]["arrays"] = {name: described(array) for name, array in entry.ids().items()}
    return fields | {"aliases": item.get("aliases"), "values": described(entry.values(), fields["dtype"])}


def respond(request, path):
    checkpoint = open_checkpoint(path)
    if request["op"] == "read":
        entries = {
            index: [describe(checkpoint, index, item) for item in items(checkpoint, index)] for index in KNOWN
        }
        return {"checkpoint": checkpoint.run | entries}
    table = find(checkpoint, "tables", request["key"])
    if request["op"] == "rows":
        return {"values": described(table.values()[request["rows"]], table.fields["dtype"])}
    ids = table.ids()
    if "values" in ids:
        rows = {str(each): row for row, each in enumerate(ids["values"])}
    else:
        strings = np.split(ids["bytes"], ids["offsets"][1:-1])
        rows = {each.tobytes().decode(): row for row, each in enumerate(strings)}
    return {"rows": [rows.get(each, -1) for each in request["ids"]]}


def answer(request, path):
    try:
        return {"status": "ok"} | respond(request, path)
    except Unsupported as error:
        return {"status": "unsupported", "message": str(error)}
    except (Invalid, LookupError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        return {"status": "invalid", "message": repr(error)}
