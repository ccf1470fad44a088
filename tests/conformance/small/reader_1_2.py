"""A small reader of format 1.2 with its adapter, written from SPEC.md and PROTOCOL.md alone.

It is a reader in the sense of section 12, and neither hardened nor a validator. Elements are held as
unsigned integers of their width, so that every bit survives.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
import re
import sys

import numpy as np
from fastcrc import crc32, crc64
from numcodecs import Blosc, Zstd

TABLE_FEATURES = {"rowwise_quantized", "slot_rows", "spare_rows", "uint64_ids"}
ENTRY_FEATURES = {"from_base", "extended_delta", "follows", "extended_state"}
FEATURES_FROM_1_2 = {"spare_rows", "uint64_ids", "extended_delta", "follows", "extended_state"}
OPTIONS = ["dense", "state", "ids", "columns", "index_features", "float16", "bfloat16", "zstd", "blosc"]
FEATURES = OPTIONS + sorted(TABLE_FEATURES | ENTRY_FEATURES)

WIDTHS = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
WIDTHS |= {f"{sign}int{8 * width}": width for sign in ("", "u") for width in (1, 2, 4, 8)}
ID_INDEX = ("keys", "rows", "fences")
BASES = {}


class InvalidError(Exception):
    pass


class UnsupportedError(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise InvalidError(rule)


@contextlib.contextmanager
def parsing():
    """Report a manifest that is not JSON, lacks a field or has one of another type."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidError(f"manifest-schema: {error!r}") from error


def integer(value):
    require(value == int(value) and value >= 0, "manifest-schema")
    return int(value)


def integers(values):
    return [integer(value) for value in values]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def read_file(path, rule):
    require(os.path.isfile(path), rule)
    with open(path, "rb") as file:
        return file.read()


def read_node(folder, digest):
    data = read_file(f"{folder}/zarr.json", "manifest-present")
    require(sha256(data) == digest, "manifest-digest")
    return json.loads(data.decode("utf-8"))


def read_manifest(folder, digest):
    return read_node(folder, digest)["attributes"]["embzarr"]


def ends_in_crc(data):
    return len(data) >= 4 and crc32.iscsi(data[:-4]) == int.from_bytes(data[-4:], "little")


def grid(shape, cell):
    return [-(-length // step) for length, step in zip(shape, cell, strict=True)]


def place_in(position, counts):
    return int(np.ravel_multi_index(position, counts))


class Array:
    """An array of a logical shape and type. Subclasses say where its rows come from."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype
        self.stored_shape = shape or [1]
        self.bits = np.dtype(f"<u{WIDTHS[dtype]}")

    def blank(self, count):
        return np.zeros([count, *self.stored_shape[1:]], self.bits)

    def take(self, rows):
        rows = np.asarray(rows, np.int64)
        require(((rows >= 0) & (rows < self.stored_shape[0])).all(), "a row outside its array")
        return self.gather(rows) if len(rows) and all(self.shape) else self.blank(len(rows))

    def whole(self):
        if 0 in self.shape:
            return self.blank(self.shape[0])
        return self.take(np.arange(self.stored_shape[0]))


class Stored(Array):
    def __init__(self, folder, digest, shape, dtype):
        super().__init__(shape, dtype)
        node = read_node(folder, digest)
        require(node["shape"] == self.stored_shape, "array-agrees")
        require(node["data_type"] == ("uint16" if dtype == "bfloat16" else dtype), "array-agrees")
        self.folder, self.open_files = folder, {}
        self.read_profile(node)
        manifest = node["attributes"]["embzarr"]
        self.has_crc_table = manifest.get("crc_table", False)
        self.sizes = integers(manifest["files"]["sizes"])
        self.digests = manifest["files"]["chunk_crc32c_sha256"]
        require(len(self.sizes) == len(self.digests) == math.prod(self.file_grid), "array-file-list")

    def read_profile(self, node):
        (sharding,) = node["codecs"]
        config, keys = sharding["configuration"], node["chunk_key_encoding"]
        names = [node["chunk_grid"]["name"], keys["name"], sharding["name"]]
        require(names == ["regular", "default", "sharding_indexed"], "zarr-profile")
        require(not node.get("storage_transformers"), "zarr-profile")
        first, *middle, last = config["codecs"]
        self.compressors = [codec["name"] for codec in middle]
        require(self.compressors in ([], ["zstd"], ["blosc"]), "zarr-profile")
        require((first["name"], last["name"]) == ("bytes", "crc32c"), "zarr-profile")
        require(first.get("configuration", {}).get("endian", "little") == "little", "zarr-profile")
        self.separator = keys.get("configuration", {}).get("separator", "/")
        file_shape = integers(node["chunk_grid"]["configuration"]["chunk_shape"])
        self.chunk_shape = integers(config["chunk_shape"])
        require(all(file_shape + self.chunk_shape), "zarr-profile")
        require(not any(f % c for f, c in zip(file_shape, self.chunk_shape, strict=True)), "zarr-grid")
        self.file_grid = grid(self.stored_shape, file_shape)
        self.chunk_grid = grid(self.stored_shape, self.chunk_shape)
        self.per_file = grid(file_shape, self.chunk_shape)

    def open_file(self, position):
        """Check a file, and give each in-bounds chunk with the CRC that went into the digest."""
        number = place_in(position, self.file_grid)
        name = self.separator.join(["c", *map(str, position)])
        data = read_file(f"{self.folder}/{name}", "file-present")
        require(len(data) == self.sizes[number], "file-size")
        axes = zip(position, self.per_file, self.chunk_grid, strict=True)
        in_bounds = list(itertools.product(*(range(min(n, total - at * n)) for at, n, total in axes)))
        index_start = len(data) - 16 * math.prod(self.per_file) - 4
        table_start = index_start - (4 * len(in_bounds) if self.has_crc_table else 0)
        require(table_start >= 0 and ends_in_crc(data[index_start:]), "index-crc")
        index = np.frombuffer(data[index_start:-4], "<u8").reshape([*self.per_file, 2])
        ranges = index[tuple(np.transpose(in_bounds))].tolist()
        require(all(size >= 4 and start + size <= table_start for start, size in ranges), "chunk-present")
        chunks = [data[start : start + size] for start, size in ranges]
        crcs = data[table_start:index_start] if self.has_crc_table else b"".join(c[-4:] for c in chunks)
        require(sha256(crcs) == self.digests[number], "file-digest")
        return {at: (chunks[i], crcs[4 * i : 4 * i + 4]) for i, at in enumerate(in_bounds)}

    def chunk(self, position):
        file, inner = zip(*map(divmod, position, self.per_file), strict=True)
        if file not in self.open_files:
            self.open_files[file] = self.open_file(file)
        chunk, crc = self.open_files[file][inner]
        require(ends_in_crc(chunk), "chunk-crc")
        require(chunk[-4:] == crc, "crc-table")
        data = self.decompress(chunk[:-4])
        require(len(data) == math.prod(self.chunk_shape) * self.bits.itemsize, "chunk-size")
        return np.frombuffer(data, self.bits).reshape(self.chunk_shape)

    def decompress(self, payload):
        if not self.compressors:
            return payload
        is_blosc = self.compressors == ["blosc"]
        # Blosc trusts the length in its header, and would read past a short buffer.
        require(not is_blosc or 16 <= len(payload) == int.from_bytes(payload[12:16], "little"), "chunk-size")
        try:
            return bytes((Blosc() if is_blosc else Zstd()).decode(payload))
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InvalidError(f"chunk-size: {error}") from error

    def gather(self, rows):
        height, *widths = self.chunk_shape
        chunk_rows, which = np.unique(rows // height, return_inverse=True)
        padded = [n * width for n, width in zip(self.chunk_grid[1:], widths, strict=True)]
        bands = np.zeros([len(chunk_rows), height, *padded], self.bits)
        for across in itertools.product(*map(range, self.chunk_grid[1:])):
            box = [slice(at * width, (at + 1) * width) for at, width in zip(across, widths, strict=True)]
            for band, chunk_row in zip(bands, chunk_rows.tolist(), strict=True):
                band[(slice(None), *box)] = self.chunk((chunk_row, *across))
        return bands[(which, rows % height, *map(slice, self.stored_shape[1:]))]


class Patched(Array):
    def __init__(self, shape, base, patch_rows, patch):
        super().__init__(shape, base.dtype)
        self.base, self.patch_rows, self.patch = base, patch_rows, patch

    def gather(self, rows):
        patch_rows = self.patch_rows.whole().view("<i8")
        require(len(patch_rows) and (patch_rows[1:] > patch_rows[:-1]).all(), "patch-rows")
        require(patch_rows[0] >= 0 and patch_rows[-1] < self.shape[0], "patch-rows")
        places = np.searchsorted(patch_rows, rows).clip(max=len(patch_rows) - 1)
        in_patch = patch_rows[places] == rows
        result = self.blank(len(rows))
        result[~in_patch] = self.base.take(rows[~in_patch])
        result[in_patch] = self.patch.take(places[in_patch])
        return result


class Spliced(Array):
    def __init__(self, shape, dtype, of, runs, literals):
        super().__init__(shape, dtype)
        self.of, self.literals = of, literals
        self.ends, self.sources, self.addends = runs.whole().view("<i8").T
        self.starts = np.concatenate([[0], self.ends[:-1]])
        require((self.ends > self.starts).all() and self.ends[-1:].tolist() == shape, "splice-runs")

    def gather(self, rows):
        run = np.searchsorted(self.ends, rows, side="right")
        source, k = self.sources[run], rows - self.starts[run]
        is_literal = source < 0
        result = self.blank(len(rows))
        if self.of is not None:
            result[~is_literal] = self.of.take((source + k)[~is_literal])
        if is_literal.any():
            require(self.literals is not None, "splice-runs")
            result[is_literal] = self.literals.take((-1 - source + k)[is_literal])
        return result + self.addends[run].astype(self.bits)


class Checkpoint:
    def __init__(self, folder):
        self.folder = os.path.realpath(folder)
        root = json.loads(read_file(f"{self.folder}/zarr.json", "root-committed"))["attributes"]["embzarr"]
        version = re.fullmatch(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})", root["version"])
        require(version, "version-major")
        if version[1] != "1":
            raise UnsupportedError("version-major")
        self.minor = int(version[2])
        check_features(root["required_features"], set())
        self.save_id, self.children = root["save_id"], root["children"]
        self.manifests = {}

    def manifest(self, node):
        if node not in self.manifests:
            self.manifests[node] = read_manifest(f"{self.folder}/{node}", self.children[node])
        return self.manifests[node]

    def has_state(self):
        return self.minor >= 1 and "state" in self.children

    def entry(self, index, key):
        items = self.manifest(index)["entries"] if index != "state" or self.has_state() else []
        matches = [item for item in items if item["key"] == key]
        require(len(matches) == 1, f"{index} has no single entry {key!r}")
        return Entry(self, index, matches[0])

    @functools.cached_property
    def base(self):
        link = self.manifest("run").get("base")
        require(link, "base-present")
        folder = os.path.normpath(os.path.join(self.folder, link["path"]))
        # The base may have been deleted or replaced since it was cached.
        require(sha256(read_file(f"{folder}/zarr.json", "base-present")) == link["sha256"], "base-same")
        cache_key = (folder, link["sha256"])
        if cache_key not in BASES:
            BASES[cache_key] = Checkpoint(folder)
        base = BASES[cache_key]
        require(base.save_id == link["save_id"], "base-same")
        return base


def check_features(listed, known):
    require(isinstance(listed, list), "manifest-schema")
    if not set(listed) <= known:
        raise UnsupportedError(f"feature-known: {listed}")


class Entry:
    def __init__(self, checkpoint, index, item):
        self.checkpoint, self.index, self.key = checkpoint, index, item["key"]
        self.folder = f"{checkpoint.folder}/{index}/{item['folder']}"
        known = ENTRY_FEATURES | TABLE_FEATURES if index == "tables" else ENTRY_FEATURES
        if checkpoint.minor < 2:
            known = known - FEATURES_FROM_1_2
        if checkpoint.minor >= 1:
            check_features(item.get("required_features", []), known)
        self.manifest = read_manifest(self.folder, item["sha256"])
        check_features(self.manifest["required_features"], known)
        require(self.manifest["key"] == self.key, "index-agrees")
        self.shape, self.dtype = integers(self.manifest["shape"]), self.manifest["dtype"]
        self.delta = self.since(1, self.manifest, "delta")
        self.ids, self.id_arrays, self.columns, self.code_bits = None, {}, {}, None
        # The logical shape and type of each array that the manifest calls for, by its path.
        self.arrays = self.table_arrays() if index == "tables" else {"value": (self.shape, self.dtype)}
        for slot in (self.manifest["optimizer"] or {"slots": {}})["slots"].values():
            self.arrays[f"optimizer/{slot['folder']}"] = (integers(slot["shape"]), slot["dtype"])

    def since(self, minor, fields, name):
        """Give an optional field, which means nothing in a version before its own."""
        return fields.get(name) if self.checkpoint.minor >= minor else None

    def table_arrays(self):
        rows, dim = self.shape
        encoding, row_space = self.manifest["encoding"], self.manifest["row_space"]
        require(encoding["type"] in ("plain", "rowwise_quantized"), "manifest-schema")
        require(row_space["type"] in ("index", "slot"), "manifest-schema")
        arrays = {"weight": (self.shape, self.dtype)}
        if encoding["type"] == "rowwise_quantized":
            self.code_bits = integer(encoding["bits"])
            require(self.code_bits in (2, 4, 8) and self.dtype == "float32", "quantized-table")
            arrays = {"codes": ([rows, (dim * self.code_bits + 7) // 8], "uint8")}
            arrays["scale"] = arrays["bias"] = ([rows], "float16")
        if row_space["type"] == "slot":
            arrays |= {f"id_map/{name}": ([rows], dtype) for name, dtype in row_space["arrays"].items()}
        self.columns = self.since(2, self.manifest, "columns") or {}
        arrays |= {f"columns/{name}": ([rows], dtype) for name, dtype in self.columns.items()}
        self.ids = self.since(1, self.manifest, "ids")
        if self.ids is not None:
            self.describe_ids(rows)
        return arrays | {f"ids/{name}": form for name, form in self.id_arrays.items()}

    def describe_ids(self, rows):
        length = count = rows
        if self.since(2, self.ids, "count") is not None:
            length, count = integer(self.ids["length"]), integer(self.ids["count"])
        self.stride = integer(self.ids["stride"])
        require(self.stride and self.ids["type"] in ("int64", "uint64", "utf8"), "manifest-schema")
        require(count <= length <= rows, "ids-spare")
        self.has_gaps = count < length
        self.prefix = "masked_" if self.has_gaps else ""
        if self.ids["type"] == "utf8":
            self.id_arrays["bytes"] = ([integer(self.ids["bytes"])], "uint8")
            self.id_arrays[f"{self.prefix}offsets"] = ([length + 1], "int64")
        else:
            self.id_arrays[f"{self.prefix}values"] = ([length], self.ids["type"])
        if self.has_gaps:
            self.id_arrays["present"] = ([length], "bool")
        self.id_arrays["keys"] = self.id_arrays["rows"] = ([count], "int64")
        self.id_arrays["fences"] = (grid([count], [self.stride]), "int64")

    def stored(self, path, shape, dtype):
        return Stored(f"{self.folder}/{path}", self.manifest["children"][path], shape, dtype)

    def base_array(self, path, shape, dtype):
        """Open an array of the base. A shape of None allows any."""
        base = self.checkpoint.base.entry(self.index, self.key)
        require(base.delta is None, "base-full")
        require(path in base.arrays, "base-arrays")
        base_shape, base_dtype = base.arrays[path]
        require(base_dtype == dtype and shape in (None, base_shape), "base-arrays")
        return base.stored(path, base_shape, base_dtype)

    @parsing()
    def array(self, path):
        shape, dtype = self.arrays[path]
        if self.delta is None:
            return self.stored(path, shape, dtype)
        splices = self.since(2, self.delta, "spliced") or []
        listed = self.delta["inherited"] + self.delta["patched"] + [splice["array"] for splice in splices]
        require(listed.count(path) <= 1, "delta-arrays")
        if path in self.delta["inherited"]:
            return self.base_array(path, shape, dtype)
        if path in self.delta["patched"]:
            return self.patched(path, shape, dtype)
        for n, splice in enumerate(splices):
            if splice["array"] == path:
                return self.spliced(n, splice, shape, dtype)
        return self.stored(path, shape, dtype)

    def patched(self, path, shape, dtype):
        count, place = integer(self.delta["rows"]), self.delta["patched"].index(path)
        base_rows = self.since(2, self.delta, "base_rows")
        base_shape = shape if base_rows is None else [integer(base_rows), *shape[1:]]
        base = self.base_array(path, base_shape, dtype)
        require(shape[0] == self.shape[0], "delta-arrays")
        patch_rows = self.stored("patch/rows", [count], "int64")
        patch = self.stored(f"patch/values-{place}", [count, *shape[1:]], dtype)
        return Patched(shape, base, patch_rows, patch)

    def spliced(self, n, splice, shape, dtype):
        of = None if splice["of"] is None else self.base_array(splice["of"], None, dtype)
        require(of is None or len(of.shape) == 1, "delta-arrays")
        runs = self.stored(f"patch/runs-{n}", [integer(splice["runs"]), 3], "int64")
        count = integer(splice["literals"])
        literals = self.stored(f"patch/literals-{n}", [count], dtype) if count else None
        return Spliced(shape, dtype, of, runs, literals)

    def values(self, rows=None):
        """Give the ARRAY of these rows, or of all."""

        def elements(path):
            return self.array(path).whole() if rows is None else self.array(path).take(rows)

        shape = self.shape if rows is None else [len(rows), *self.shape[1:]]
        if self.code_bits is None:
            return encode(elements("weight" if self.index == "tables" else "value"), shape, self.dtype)
        first_bit = np.arange(self.shape[1]) * self.code_bits
        codes = (elements("codes")[:, first_bit // 8] >> (first_bit % 8)) & (2**self.code_bits - 1)
        scale, bias = (elements(path).view("<f2").astype("<f4")[:, None] for path in ("scale", "bias"))
        with np.errstate(all="ignore"):
            return encode(codes.astype("<f4") * scale + bias, shape, "float32")

    def dump(self, path):
        return encode(self.array(path).whole(), *self.arrays[path])


def encode(elements, shape, dtype):
    return {"dtype": dtype, "shape": shape, "hex": elements.tobytes().hex()}


def parse_id(text, id_type):
    """Give the id's stored bytes and its key, or None if the type cannot hold it."""
    if id_type == "utf8":
        data = text.encode("utf-8", "surrogatepass")
        return data, int.from_bytes(crc64.xz(data).to_bytes(8, "little"), "little", signed=True)
    value = int(text)
    lowest = 0 if id_type == "uint64" else -(2**63)
    if not lowest <= value < lowest + 2**64:
        return None
    data = (value % 2**64).to_bytes(8, "little")
    return data, int.from_bytes(data, "little", signed=True)


def ids_of(table, rows):
    """Give the stored bytes of each row's id."""
    if table.ids["type"] != "utf8":
        return [value.tobytes() for value in table.array(f"ids/{table.prefix}values").take(rows)]
    offsets, text = table.array(f"ids/{table.prefix}offsets"), table.array("ids/bytes")
    starts, stops = offsets.take(rows).view("<i8"), offsets.take(rows + 1).view("<i8")
    require(((starts >= 0) & (starts <= stops) & (stops <= text.shape[0])).all(), "ids-offsets")
    lengths = stops - starts
    ends = np.cumsum(lengths)
    joined = text.take(np.repeat(stops - ends, lengths) + np.arange(lengths.sum())).tobytes()
    return [joined[end - length : end] for end, length in zip(ends.tolist(), lengths.tolist(), strict=True)]


def find(table, texts):
    found = [-1] * len(texts)
    if table.ids is None:
        return found
    keys, fences = table.array("ids/keys"), table.array("ids/fences").whole().view("<i8")
    windows, askers, places = {}, [], []
    for asker, text in enumerate(texts):
        if (parsed := parse_id(text, table.ids["type"])) is None:
            continue
        data, key = parsed
        below, not_above = int(fences.searchsorted(key, "left")), int(fences.searchsorted(key, "right"))
        start, stop = max(below - 1, 0) * table.stride, min(not_above * table.stride, keys.shape[0])
        if (start, stop) not in windows:
            windows[start, stop] = keys.take(np.arange(start, stop)).view("<i8")
        for place in np.flatnonzero(windows[start, stop] == key).tolist():
            askers.append((asker, data))
            places.append(start + place)
    rows = table.array("ids/rows").take(places).view("<i8")
    present = table.array("ids/present").take(rows) != 0 if table.has_gaps else [True] * len(rows)
    for (asker, data), row, own, has_id in zip(askers, rows, ids_of(table, rows), present, strict=True):
        if has_id and own == data:
            found[asker] = int(row)
    return found


def pick(fields, *names):
    return {name: fields[name] for name in names if name in fields}


def dump_optimizer(entry):
    record = entry.manifest["optimizer"]
    if record is None:
        return None
    slots = {
        name: entry.dump(f"optimizer/{slot['folder']}") | pick(slot, "column_bounds")
        for name, slot in record["slots"].items()
    }
    return pick(record, "kind", "step", "hyperparameters", "values", "fused") | {"slots": slots}


def dump_table(table):
    result = pick(table.manifest, "name", "sharding", "features", "pooling")
    row_space = table.manifest["row_space"]
    if row_space["type"] == "slot":
        result["id_map"] = pick(row_space, "scheme", "shard_bounds", "free_id", "parameters")
        result["id_map"]["arrays"] = {name: table.dump(f"id_map/{name}") for name in row_space["arrays"]}
    if table.ids is not None:
        arrays = {name: table.dump(f"ids/{name}") for name in table.id_arrays if name not in ID_INDEX}
        result["ids"] = {"type": table.ids["type"], "arrays": arrays}
    if table.columns:
        result["columns"] = {name: table.dump(f"columns/{name}") for name in table.columns}
    return result


def dump_entry(checkpoint, index, item):
    try:
        with parsing():
            entry = Entry(checkpoint, index, item)
        result = {"key": entry.key, "aliases": item.get("aliases", []), "values": entry.values()}
        result["optimizer"] = dump_optimizer(entry)
        if (leader := entry.since(2, entry.manifest, "follows")) is not None:
            result["follows"] = leader
        return result | dump_table(entry) if index == "tables" else result
    except UnsupportedError:
        return {"key": item["key"], "status": "unsupported"}


def dump_index(checkpoint, index):
    with parsing():
        items = list(checkpoint.manifest(index)["entries"])
    return [dump_entry(checkpoint, index, item) for item in items]


def dump_checkpoint(checkpoint):
    with parsing():
        run = checkpoint.manifest("run")
        result = {"step": run["step"], "metadata": run["metadata"]} | pick(run, "extra_state")
    for index in ("tables", "dense"):
        result[index] = dump_index(checkpoint, index)
    if checkpoint.has_state():
        result["state"] = {"entries": dump_index(checkpoint, "state")}
        result["state"] |= pick(checkpoint.manifest("state"), "world_size", "values", "rank_values")
    return result


def serve(request):
    if request["op"] == "hello":
        return {"features": FEATURES}
    with parsing():
        checkpoint = Checkpoint(request["path"])
    if request["op"] == "read":
        return {"checkpoint": dump_checkpoint(checkpoint)}
    with parsing():
        table = checkpoint.entry("tables", request["key"])
    if request["op"] == "rows":
        return {"values": table.values(request["rows"])}
    return {"rows": find(table, request["ids"])}


def answer(request):
    try:
        return {"status": "ok"} | serve(request)
    except InvalidError as error:
        return {"status": "invalid", "message": str(error)}
    except UnsupportedError as error:
        return {"status": "unsupported", "message": str(error)}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(answer(json.loads(line))), flush=True)
