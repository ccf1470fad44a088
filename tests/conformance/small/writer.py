"""A writer of format 1.0 that cuts files by the advised size."""

import hashlib
import json
import math
import secrets
import struct

import numpy as np
from fastcrc import crc32

FEATURES = ["dense", "float16", "bfloat16", "rowwise_quantized", "slot_rows"]
CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
CHUNK_BYTES, FILE_BYTES = 2**14, 2**26


def crc(data):
    return crc32.iscsi(data).to_bytes(4, "little")


def put(file, data):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def node(folder, manifest, **members):
    document = {"zarr_format": 3, "node_type": "group", "attributes": {"embzarr": manifest}} | members
    return put(folder / "zarr.json", json.dumps(document).encode())


def write_array(folder, array, names):
    dtype, shape = array["dtype"].replace("bfloat16", "uint16"), array["shape"] or [1]
    data, widths = bytes.fromhex(array["hex"]), [max(1, length) for length in shape[1:]]
    row_bytes = math.prod(widths) * np.dtype(dtype).itemsize
    height = max(1, CHUNK_BYTES // row_bytes)
    size = height * row_bytes
    count = max(1, min(FILE_BYTES // size, math.ceil(len(data) / size)))
    files = {"sizes": [], "chunk_crc32c_sha256": []}
    for number, start in enumerate(range(0, len(data), count * size)):
        starts = range(start, min(len(data), start + count * size), size)
        payloads = [data[at : at + size].ljust(size, b"\0") for at in starts]
        crcs = b"".join(map(crc, payloads))
        index = b"".join(struct.pack("<QQ", i * (size + 4), size + 4) for i in range(len(payloads)))
        index = index.ljust(16 * count, b"\xff")
        file = b"".join([*(payload + crc(payload) for payload in payloads), crcs, index, crc(index)])
        put(folder / ".".join(["c", str(number), *"0" * len(widths)]), file)
        files["sizes"].append(len(file))
        files["chunk_crc32c_sha256"].append(hashlib.sha256(crcs).hexdigest())
    sharding = {"chunk_shape": [height, *widths], "codecs": CODECS, "index_codecs": CODECS}
    members = {
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "fill_value": False if dtype == "bool" else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [height * count, *widths]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    return node(
        folder, {"files": files, "crc_table": True}, **members, **{"dimension_names": names} if names else {}
    )


def write_entry(index, folder, entry):
    values, is_table = entry["values"], "name" in entry
    listed = {"key": entry["key"], "shape": values["shape"], "dtype": values["dtype"]}
    manifest, arrays = {"required_features": [], "optimizer": entry["optimizer"]}, {"value": (values, None)}
    if is_table:
        listed["name"], arrays = entry["name"], {"weight": (values, ["row", "col"])}
        manifest |= {name: entry[name] for name in ("features", "pooling", "sharding")}
        manifest |= {"encoding": {"type": "plain"}, "row_space": {"type": "index"}}
    if packed := entry.get("quantized"):
        manifest["required_features"].append("rowwise_quantized")
        manifest["encoding"] = {"type": "rowwise_quantized", "bits": packed["bits"]}
        arrays = {name: (packed[name], ["row"]) for name in ("scale", "bias")}
        arrays["codes"] = packed["codes"], ["row", "code_byte"]
    if id_map := entry.get("id_map"):
        manifest["required_features"].append("slot_rows")
        types = {name: array["dtype"] for name, array in id_map["arrays"].items()}
        manifest["row_space"] = id_map | {"type": "slot", "arrays": types}
        arrays |= {f"id_map/{name}": (array, ["entry"]) for name, array in id_map["arrays"].items()}
    if record := entry["optimizer"]:
        manifest["optimizer"] = record | {"slots": {}}
        for number, (name, slot) in enumerate(record["slots"].items()):
            names = ["row", "col"] if is_table and slot["shape"] == values["shape"] else None
            arrays[f"optimizer/s{number}"] = (
                slot,
                ["row", f"{name}_block"] if "column_bounds" in slot else names,
            )
            manifest["optimizer"]["slots"][name] = slot | {"folder": f"s{number}", "hex": None}
    children = {path: write_array(index / folder / path, *array) for path, array in arrays.items()}
    for group in {path.rpartition("/")[0] for path in arrays} - {""}:
        children[group] = node(index / folder / group, {})
    digest = node(index / folder, listed | manifest | {"children": children})
    return listed | {"folder": folder, "aliases": entry["aliases"], "sha256": digest}


def answer(request, path):
    if path.exists():
        return {"status": "refused"}
    content, identity = request["checkpoint"], {"version": "1.0", "save_id": secrets.token_hex(16)}
    run = {name: content[name] for name in ("step", "metadata", "extra_state")}
    children = {"run": node(path / "run", identity | run)}
    for index in ("tables", "dense"):
        entries = [
            write_entry(path / index, f"e{number}", entry) for number, entry in enumerate(content[index])
        ]
        children[index] = node(path / index, {"entries": entries})
    node(path, identity | {"required_features": [], "children": children})
    return {"status": "ok"}
