"""What a checkpoint holds, apart from how it is stored: the CHECKPOINT value of the protocol."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

Json = dict[str, Any]
Bits = npt.NDArray[Any]

WIDTHS = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8} | {
    f"{sign}int{8 * width}": width for sign in ("", "u") for width in (1, 2, 4, 8)
}
# The slots shaped like the values, and those with one value per row and column block.
SLOTS: dict[str, tuple[list[str], list[str]]] = {
    "sgd": (["momentum_buffer"], []),
    "adagrad": (["sum"], []),
    "rowwise_adagrad": ([], ["sum"]),
    "adam": (["exp_avg", "exp_avg_sq"], []),
    "lamb": (["exp_avg", "exp_avg_sq"], []),
    "partial_rowwise_adam": (["exp_avg"], ["exp_avg_sq"]),
    "partial_rowwise_lamb": (["exp_avg"], ["exp_avg_sq"]),
}
_ID_TYPES = {"bytes": "uint8", "present": "bool"}


def noise(seed: str, count: int) -> bytes:
    """Unlike a library's random numbers, these are the same in every release."""
    return hashlib.shake_128(seed.encode()).digest(count)


def from_bits(dtype: str, bits: Any) -> Json:
    values = np.array(bits, f"<u{WIDTHS[dtype]}")
    return {"dtype": dtype, "shape": list(values.shape), "hex": values.tobytes().hex()}


def bits_of(array: Json) -> Bits:
    data = bytearray.fromhex(array["hex"])
    return np.frombuffer(data, f"<u{WIDTHS[array['dtype']]}").reshape(array["shape"])


def random(dtype: str, shape: Sequence[int], seed: str) -> Json:
    width = WIDTHS[dtype]
    bits = np.frombuffer(noise(seed, math.prod(shape) * width), f"<u{width}").reshape(shape)
    if dtype == "bool":
        bits = bits & 1
    elif "float" in dtype:
        bits = bits & ~bits.dtype.type(1 << (8 * width - 2))  # finite, without the exponent's top bit
    return from_bits(dtype, bits)


def zeros(dtype: str, shape: Sequence[int]) -> Json:
    return from_bits(dtype, np.zeros(shape))


def optimizer(kind: str, shape: Sequence[int], bounds: Sequence[int] = (), **fields: Any) -> Json:
    per_element, per_block = SLOTS.get(kind, ([], []))
    slots = {name: random("float32", shape, f"{kind} {name}") for name in per_element}
    for name in per_block:
        edges = list(bounds or (0, shape[1]))
        slots[name] = random("float32", (shape[0], len(edges) - 1), f"{kind} {name}")
        slots[name]["column_bounds"] = edges
    record = {"kind": kind, "step": 7, "hyperparameters": {"lr": 0.1}, "values": {}, "fused": True}
    return record | {"slots": slots} | fields


def sharding(kind: str, world_size: int, *shards: tuple[int, int, int, int, int]) -> Json:
    """Each shard is its first row, first column, height, width and rank."""
    return {
        "type": kind,
        "world_size": world_size,
        "offsets": [list(shard[:2]) for shard in shards],
        "sizes": [list(shard[2:4]) for shard in shards],
        "ranks": [shard[4] for shard in shards],
    }


def dense(key: str, shape: Sequence[int], dtype: str = "float32", **fields: Any) -> Json:
    return {"key": key, "aliases": [], "values": random(dtype, shape, key), "optimizer": None} | fields


def key_of(name: str) -> str:
    return f"sparse.embedding_bags.{name}.weight"


def table(name: str, shape: Sequence[int] = (9, 4), dtype: str = "float32", **fields: Any) -> Json:
    own: Json = {"name": name, "features": [], "pooling": None, "quantized": None, "id_map": None}
    own["sharding"] = sharding("unsharded", 1, (0, 0, shape[0], shape[1], 0))
    return dense(fields.pop("key", key_of(name)), shape, dtype, **(own | fields))


def quantized_table(name: str, rows: int, columns: int, bits: int) -> Json:
    parts = {"codes": random("uint8", (rows, -(-columns * bits // 8)), name)}
    parts |= {part: random("float16", (rows,), name + part) for part in ("scale", "bias")}
    packed = bits_of(parts["codes"])
    codes = [packed[:, c * bits // 8] >> (c * bits % 8) & (2**bits - 1) for c in range(columns)]
    scale, bias = (bits_of(parts[part]).view("<f2").astype("<f4")[:, None] for part in ("scale", "bias"))
    values = from_bits("float32", (np.stack(codes, 1).astype("<f4") * scale + bias).view("<u4"))
    return table(name, (rows, columns), values=values, quantized={"bits": bits, **parts})


def sorted_id_map(
    rows: Sequence[int] = (2, 0, 3, 1, 8, 4, 7, 5, 6), first_ids: Sequence[int] = (3, 17, 2**53 + 1)
) -> Json:
    """For a table of nine rows."""
    free = 2**63 - 1
    raw_ids = [*first_ids, free, 2**64 - 5, 2**62, 2**62 + 1, free, free]  # 2**64 - 5 is the int64 -5
    arrays = {"raw_ids": from_bits("int64", raw_ids), "rows": from_bits("int64", rows)}
    return {
        "scheme": "sorted",
        "shard_bounds": [0, 4, 9],
        "free_id": {"$int": str(free)},
        "parameters": {"current_iter": 12, "input_hash_size": {"$int": str(free)}, "hashes_input": False},
        "arrays": arrays | {"counts": from_bits("int64", range(9))},
    }


def _crc64_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0xC96C5795D7870F42 if value & 1 else 0)
    return value


_CRC64_OF_BYTE = [_crc64_of_byte(value) for value in range(256)]


def _key(data: bytes) -> int:
    """CRC-64/XZ, as a signed integer."""
    crc = 2**64 - 1
    for byte in data:
        crc = _CRC64_OF_BYTE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return (crc ^ 2**63 - 1) - 2**63


def int64s(values: Sequence[int]) -> Json:
    return from_bits("int64", [value % 2**64 for value in values])


def ids(given: Sequence[Any], stride: int = 4, **instead: Sequence[int]) -> Json:
    """`given` are integers, or strings and bytes, and None for a spare row. `instead` has wrong arrays."""
    used = [row for row, each in enumerate(given) if each is not None]
    length = max(used, default=-1) + 1
    record: Json = {"type": "int64", "stride": stride}
    if len(used) < len(given):
        record |= {"length": length, "count": len(used)}
    prefix, given = "masked_" if len(used) < length else "", given[:length]
    if used and not isinstance(given[-1], int):
        encoded = [each.encode() if isinstance(each, str) else each or b"" for each in given]
        own = {f"{prefix}offsets": [0, *accumulate(map(len, encoded))], "bytes": list(b"".join(encoded))}
        record |= {"type": "utf8", "bytes": sum(map(len, encoded))}
        keys = list(map(_key, encoded))
    else:
        own = {f"{prefix}values": [each or 0 for each in given]}
        keys = [((each or 0) + 2**63) % 2**64 - 2**63 for each in given]
        record["type"] = "uint64" if any((each or 0) >= 2**63 for each in given) else "int64"
    if prefix:
        own["present"] = [each is not None for each in given]
    rows = sorted(used, key=keys.__getitem__)
    rising = [keys[row] for row in rows]
    lists = own | {"keys": rising, "rows": rows, "fences": rising[::stride]} | instead
    arrays = {
        name: from_bits(_ID_TYPES[name], values) if name in _ID_TYPES else int64s(values)
        for name, values in lists.items()
    }
    if record["type"] == "uint64":
        arrays[f"{prefix}values"]["dtype"] = "uint64"
    digest = hashlib.sha256(bytes.fromhex("".join(arrays[name]["hex"] for name in own))).hexdigest()
    return record | {"sha256": digest, "arrays": arrays}


def rows_by_id(record: Json) -> dict[Any, int]:
    """Of a valid table. An id is an integer or a string."""
    arrays = {name.removeprefix("masked_"): bits_of(array) for name, array in record["arrays"].items()}
    if record["type"] != "utf8":
        held = arrays["values"].view(record["type"]).tolist()
    else:
        held = [arrays["bytes"][start:stop].tobytes().decode() for start, stop in pairwise(arrays["offsets"])]
    return {each: row for row, each in enumerate(held) if "present" not in arrays or arrays["present"][row]}


def checkpoint(*tables: Json, **fields: Any) -> Json:
    return {"step": 100, "metadata": {}, "extra_state": {}, "tables": list(tables), "dense": []} | fields


def basic(**user_fields: Any) -> Json:
    """What most cases start from. It needs no optional feature."""
    fields: Json = {
        "optimizer": optimizer("rowwise_adagrad", (9, 4)),
        "sharding": sharding("row_wise", 2, (0, 0, 5, 4, 0), (5, 0, 4, 4, 1)),
        "features": ["user_id"],
        "pooling": "sum",
    }
    return checkpoint(table("user", **(fields | user_fields)), table("item", (3, 2)), metadata={"run": "a"})


def entries_in(content: Json) -> list[Json]:
    return [*content["tables"], *content["dense"], *content.get("state", {}).get("entries", ())]


def arrays_in(entry: Json) -> Iterator[Json]:
    yield entry["values"]
    yield from entry["optimizer"]["slots"].values() if entry["optimizer"] else ()
    yield from entry["id_map"]["arrays"].values() if entry.get("id_map") else ()
    yield from entry["ids"]["arrays"].values() if entry.get("ids") else ()
    yield from entry.get("columns", {}).values()


def required_features(entry: Json) -> list[str]:
    used = {
        "rowwise_quantized": entry.get("quantized"),
        "slot_rows": entry.get("id_map"),
        "spare_rows": "count" in entry.get("ids", {}),
        "uint64_ids": entry.get("ids", {}).get("type") == "uint64",
        "follows": entry.get("follows"),
        "extended_state": entry.get("extended_state"),
    }
    return [feature for feature, record in used.items() if record]


def optional_features(content: Json) -> set[str]:
    features = {"dense"} if content["dense"] else set()
    features |= {"state"} if "state" in content else set()
    for entry in entries_in(content):
        features |= {array["dtype"] for array in arrays_in(entry)} & {"float16", "bfloat16"}
        features.update(required_features(entry), entry.keys() & {"ids", "columns"})
    return features
