"""Everything that a checkpoint can hold. Readers read these, and writers write them."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from embzarr.conformance.cases.case import ReaderCase, valid
from embzarr.conformance.cases.content import (
    SLOTS,
    WIDTHS,
    Json,
    basic,
    bits_of,
    checkpoint,
    dense,
    from_bits,
    optimizer,
    quantized_table,
    random,
    sharding,
    sorted_id_map,
    table,
    zeros,
)

_EXPONENT_BITS = {"float16": 5, "bfloat16": 8, "float32": 8, "float64": 11}


def cases() -> Iterator[ReaderCase]:
    for group in (_values, _runs, _names, _shardings, _optimizers, _dense, _features):
        yield from group()


def _extremes(dtype: str) -> list[int]:
    top = 1 << (8 * WIDTHS[dtype] - 1)
    if dtype == "bool":
        return [0, 1]
    if dtype not in _EXPONENT_BITS:
        return [0, 1, top - 1, top, top + 1, 2 * top - 1]
    infinity = top - (top >> _EXPONENT_BITS[dtype])
    quiet_nan = infinity | infinity >> 1
    # Both zeros and infinities, the least and greatest numbers, and quiet and signalling NaNs with payloads.
    return [0, top, infinity, top | infinity, 1, infinity - 1, quiet_nan | 5, top | infinity | 1]


def _values() -> Iterator[ReaderCase]:
    yield valid("read-values", "basic")
    yield valid("read-values", "no-entries", checkpoint(step=None))
    for dtype in WIDTHS:
        yield valid("read-values", dtype, checkpoint(table("user", (7, 3), dtype)))
        values = from_bits(dtype, [_extremes(dtype), _extremes(dtype)[::-1]])
        edges = table("user", values["shape"], values=values)
        yield valid("read-values", f"{dtype}-extremes", checkpoint(edges))
    yield valid("read-values", "one-element", checkpoint(table("user", (1, 1))))
    no_rows = table("user", (0, 4), optimizer=optimizer("rowwise_adagrad", (0, 4)))
    yield valid("array-file-list", "no-rows", checkpoint(no_rows))
    yield valid("array-file-list", "no-columns", checkpoint(table("user", (5, 0))))

    untouched = optimizer("adagrad", (9, 4), slots={"sum": zeros("float32", (9, 4))})
    yield valid("file-present", "only-zeros", basic(values=zeros("float32", (9, 4)), optimizer=untouched))
    bits = bits_of(random("float32", (3001, 16), "long"))
    bits[700:2900] = 0
    long = table("user", bits.shape, values=from_bits("float32", bits))
    yield valid("chunk-present", "band-of-zeros", checkpoint(long), file=(1024, None), chunk=(256, None))


def _runs() -> Iterator[ReaderCase]:
    tagged = {
        "floats": [{"$float": "inf"}, {"$float": "-inf"}, {"$float": "nan"}, 0.1, 1e-300],
        "integers": [{"$int": "-9007199254740993"}, {"$int": "1" + "0" * 40}, 2**53 - 1, -1],
        "tuple": {"$tuple": [1, {"$tuple": []}, [None, True, "1"]]},
        "map": {"$map": [[1, "one"], ["$float", "nan"], [{"$tuple": [1, 2]}, {"a": None}]]},
        "counter": {"$counter": [[30, 1], ["a", 2]]},
    }
    yield valid("json-tagged", "every-form", basic() | {"metadata": tagged})
    yield valid("json-tagged", "metadata-is-a-map", basic() | {"metadata": {"$map": [[3, "three"]]}})
    extra_state = {"tower._extra_state": tagged, "$not-a-tag": 1}
    yield valid("json-tagged", "extra-state", basic() | {"extra_state": extra_state})
    deepest: Any = 1e300
    for _ in range(60):
        deepest = [deepest]
    yield valid("limit-depth", "deepest-metadata", basic() | {"metadata": {"deep": deepest}})
    keys = {"$map": [[1, "a"], ["1", "b"], [1.5, "c"], [None, "d"], [{"$float": "inf"}, "e"], [False, "f"]]}
    spelled = {"keys": keys, "small": {"$int": "-007"}, "plain": {"$map": [["a", 1]]}}
    yield valid("json-tagged", "free-spellings", basic() | {"metadata": spelled})
    text = {"näme 表 😀": 'quote " backslash \\ newline \n nul \0', "": "[{" * 70, "__proto__": {"a": 1}}
    yield valid("json-syntax", "any-text", basic() | {"metadata": text})
    yield valid("manifest-schema", "step-zero", basic() | {"step": 0})
    yield valid("manifest-schema", "largest-step", basic() | {"step": 2**53 - 1})


def _names() -> Iterator[ReaderCase]:
    names = ["../up", "a/b", "con", "NUL.txt", "zarr.json", "__x", "dot.", ".", "ü 表", "x" * 300, "a\n"]
    yield valid("name-safe", "unsafe-names", checkpoint(*(table(name, (2, 2)) for name in names)))
    slots = {name: random("float32", (9, 4), name) for name in ("../up", "aux", "state", "State")}
    yield valid("name-safe", "unsafe-slot-names", basic(optimizer=optimizer("custom", (), slots=slots)))
    twins = table("user"), table("User"), table("user", key="other.embeddings.user.weight")
    yield valid("name-unique", "clashing-names", checkpoint(*twins))
    yield valid("key-unique", "aliases", basic(aliases=["tower.user.weight", "head.weight"]))
    crossed = table("item", key="user"), table("user", key="item")
    yield valid("key-unique", "a-name-is-another-key", checkpoint(*crossed))


def _shardings() -> Iterator[ReaderCase]:
    quarters = (5, 1, 4, 3, 3), (0, 0, 5, 1, 0), (0, 1, 5, 3, 2), (5, 0, 4, 1, 1)
    records = {
        "table-wise": sharding("table_wise", 8, (0, 0, 9, 4, 5)),
        "column-wise": sharding("column_wise", 2, (0, 0, 9, 1, 1), (0, 1, 9, 3, 0)),
        "grid-out-of-order": sharding("grid_shard", 4, *quarters),
        "replicas": sharding("data_parallel", 2, (0, 0, 9, 4, 0), (0, 0, 9, 4, 1)),
        "empty-shard": sharding("row_wise", 2, (0, 0, 9, 4, 0), (9, 0, 0, 4, 1)),
        "another-type": sharding("spiral", 1, (0, 0, 9, 4, 0)),
    }
    for variant, record in records.items():
        yield valid("sharding-cover", variant, basic(sharding=record))


def _trained(kind: str, shape: tuple[int, int] = (9, 4), **fields: Any) -> Json:
    return checkpoint(table("user", shape, optimizer=optimizer(kind, shape, **fields)))


def _optimizers() -> Iterator[ReaderCase]:
    for kind in SLOTS:
        yield valid("optimizer-slots", kind.replace("_", "-"), _trained(kind))
    for dtype, kind in product(("float16", "bfloat16"), SLOTS):
        narrow = table("user", (9, 4), dtype, optimizer=optimizer(kind, (9, 4)))
        yield valid("optimizer-slots", f"{dtype}-table-float32-{kind.replace('_', '-')}", checkpoint(narrow))
    for dtype in ("float16", "bfloat16", "float64"):
        state = {"sum": random(dtype, (9, 4), "sum")}
        yield valid("optimizer-slots", f"float32-table-{dtype}-slot", _trained("adagrad", slots=state))
    yield valid("optimizer-slots", "no-state-yet", _trained("adam", slots={}, step=None, fused=None))
    extra = optimizer("rowwise_adagrad", (9, 4))["slots"] | {
        "prev_iter": random("int64", (9, 1), "prev_iter") | {"column_bounds": [0, 4]},
        "row_counter": random("float32", (9,), "row_counter"),
    }
    yield valid("optimizer-slots", "further-slots", _trained("rowwise_adagrad", slots=extra))
    slots = {"factor": random("float64", (2, 3, 2), "factor"), "clock": random("int32", (), "clock")}
    other: Json = {
        "hyperparameters": {"lr": "auto"},
        "values": {"phase": {"$tuple": [1, "b"]}},
        "fused": False,
    }
    yield valid("optimizer-slots", "another-kind", _trained("shampoo", slots=slots, **other))
    hyperparameters = {"lr": 0.001, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01}
    more = {"weight_decay_mode": "decoupled", "momentum": None, "amsgrad": False, "clip": {"$float": "inf"}}
    complete = _trained("adam", hyperparameters=hyperparameters | more, step=2**40 + 1)
    yield valid("optimizer-slots", "hyperparameters", complete)
    # Where the state is square, a transposed one still has the right shape.
    yield valid("optimizer-shape", "square-state", _trained("rowwise_adagrad", (3, 6), bounds=(0, 2, 4, 6)))
    yield valid("optimizer-shape", "square-table", _trained("adam", (4, 4)))
    yield valid("optimizer-bounds", "uneven", _trained("partial_rowwise_adam", (9, 7), bounds=(0, 1, 5, 7)))
    per_column = _trained("rowwise_adagrad", (5, 2), bounds=(0, 1, 2))
    yield valid("array-dimensions", "a-block-per-column", per_column)


def _dense() -> Iterator[ReaderCase]:
    def holding(*entries: Json) -> Json:
        return checkpoint(table("user"), dense=list(entries))

    shapes = [(), (1,), (5,), (3, 2), (5, 2, 3), (2, 1, 3, 2, 2)]
    yield valid("read-values", "dense-ranks", holding(*(dense(f"rank.{s}", s) for s in shapes)))
    empty = [dense(f"empty.{shape}", shape) for shape in [(0,), (3, 0), (2, 0, 2)]]
    yield valid("array-file-list", "dense-zero-length-axes", holding(*empty))
    types = [dense(f"buffer.{dtype}", (5,), dtype) for dtype in WIDTHS if "float16" not in dtype]
    yield valid("read-values", "dense-types", holding(*types))
    yield valid("read-values", "dense-bfloat16-scalar", holding(dense("gain", (), "bfloat16")))
    trained = [
        dense("linear.weight", (3, 3), optimizer=optimizer("adam", (3, 3), fused=False)),
        dense("gain", (), optimizer=optimizer("sgd", (), fused=False)),
        dense("optimizer:warmup", (0,), optimizer=optimizer("warmup", (), values={"iter": 40})),
    ]
    yield valid("optimizer-slots", "dense", holding(*trained))
    yield valid("key-unique", "dense-aliases", holding(dense("encoder.weight", (3, 2), aliases=["tied"])))
    unsafe = [dense(key, (2,)) for key in ("../up", "prn", "bias", "Bias")]
    yield valid("name-safe", "unsafe-dense-keys", holding(*unsafe))
    yield valid("limit-count", "31-axes", holding(dense("deep", (2, *[1] * 30))))


def _features() -> Iterator[ReaderCase]:
    for bits in (8, 4, 2):
        content = checkpoint(quantized_table("user", 9, 7, bits), table("item"))
        yield valid("quantized-table", f"{bits}-bits", content)
    yield valid("id-map-rows", "sorted", basic(id_map=sorted_id_map()))
    hashed = {
        "scheme": "hashed",
        "shard_bounds": [0, 9],
        "free_id": -1,
        "parameters": {"buckets": 3, "input_hash_size": 4000},
        "arrays": {"raw_ids": random("int64", (9,), "ids"), "metadata": random("int32", (9,), "hours")},
    }
    yield valid("id-map-shape", "hashed", basic(id_map=hashed))
    both = quantized_table("user", 9, 4, 4) | {"id_map": sorted_id_map()}
    yield valid("feature-declared", "both-features", checkpoint(both))
