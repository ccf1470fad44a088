"""A job's state, a checkpoint's origin, features on index items, and names that later versions took."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, edited, invalid, valid
from embzarr.conformance.cases.content import Json, basic, dense, from_bits, ids, key_of
from embzarr.conformance.cases.encoder import DROP, Layout, compact

_STATE, _RECORDS = "state/zarr.json", "state/n-2/value"
_POSITION = {"$array": {"dtype": "int16", "shape": [2], "offset": 1}}


def _record(value: Any, data: bytes = b"") -> bytes:
    text = compact(value)
    return len(text).to_bytes(8, "little") + text + data


def with_state(last_record: bytes | None = None, **values: Any) -> Json:
    records = [_record({"at": _POSITION}, b"\0\1\0\2\0"), last_record or _record({"at": None})]
    entries = [
        dense("state:ema/weight", (3, 2)),
        dense("state:ema/blob", (5,), "uint8"),
        dense("state:loader/ranks", (), values=from_bits("uint8", list(b"".join(records)))),
    ]
    ema = {
        "weight": {"$tensor": {"key": "state:ema/weight"}},
        "blob": {"$bytes": {"key": "state:ema/blob"}},
        "decay": {"$number": {"dtype": "float32", "shape": [], "hex": "0000003f"}},
    }
    state = {
        "world_size": 2,
        "values": {"ema": {"$ordered": ema}, "scaler": {"scale": 65536.0}} | values,
        "rank_values": {
            "loader": {"key": "state:loader/ranks", "offsets": [0, *accumulate(map(len, records))]}
        },
        "entries": entries,
    }
    return basic() | {"state": state}


def valid_contents() -> Iterator[ReaderCase]:
    yield valid("state-arrays", "every-tag", with_state(), version="1.1")
    yield valid("state-ranks", "shared-and-own-parts", with_state(loader={"epoch": 3}), version="1.1")


def cases() -> Iterator[ReaderCase]:
    yield from valid_contents()
    origin = {"created": "2026-01-31T23:59:59.5Z", "writer": "a writer 2.0", "source": {"save_id": "0" * 32}}
    yield valid("read-unknown-fields", "origin", version="1.1", edits={"run": origin})
    managed = {"managed_base_as": "step-100", "spent": {"saves": 1, "bytes": 204}, "resumed_from": "step-50"}
    managed_run = {"run": managed | {"abandoned": [["step-60", "step-90"]]}}
    yield valid("read-unknown-fields", "a-managers-fields", version="1.1", edits=managed_run)
    yield from _of_a_run()
    yield _free_names_in_1_0()
    yield from _free_names_before_1_2()
    yield from _extended_state()
    yield from _invalid_state()
    yield from _index_features()


def _of_a_run() -> Iterator[ReaderCase]:
    best = {"name": "loss", "mode": "min", "number": 2}
    fields: Json = {
        "run_id": {"id": "1" * 32, "began_unnamed": True},
        "retention": {"keep_last": 3, "keep_every": None, "keep_best": best},
        "damaged": [["step-50", "tables/user/weight/c.0.0"]],
        "not_finite": {"parameters": {}, "others": {}},
    }
    yield valid("read-unknown-fields", "the-fields-of-a-run", version="1.2", edits={"run": fields})
    for version in ("1.0", "1.1"):
        edits = {"run": dict.fromkeys(fields, 7)}
        yield valid("read-unknown-fields", f"fields-of-a-run-in-{version}", version=version, edits=edits)
    for name in fields:
        yield edited(
            "manifest-schema", f"{name.replace('_', '-')}-is-a-number", "run", {name: 7}, version="1.2"
        )


def _free_names_in_1_0() -> ReaderCase:
    """A writer of format 1.0 was free to use the names that 1.1 has since taken."""
    in_run = ["created", "writer", "source", "base", "spent", "managed_base_as", "resumed_from", "abandoned"]
    edits: Json = {
        "": {"children.state": "0" * 64},
        "run": dict.fromkeys(in_run, 7),
        "tables": {"entries[0].required_features": 7},
        USER: {"ids": 7, "delta": 7},
    }
    return valid("read-unknown-fields", "names-of-1.1-in-1.0", edits=edits)


def _free_names_before_1_2() -> Iterator[ReaderCase]:
    rule, with_dense = "read-unknown-fields", basic() | {"dense": [dense("bias", (3,))]}
    edits: Json = {USER: {"follows": 7}, "dense/bias": {"follows": "no such table"}}
    for version in ("1.0", "1.1"):
        yield valid(rule, f"follows-in-{version}", with_dense, version=version, edits=edits)
    named = basic(ids=ids(range(10, 19)))
    for variant, length, count in (("numbers", 5, 3), ("text", "nine", None)):
        edits = {USER: {"ids.length": length, "ids.count": count}}
        case = valid(rule, f"length-and-count-as-{variant}-in-1.1", named, version="1.1", edits=edits)
        yield replace(case, absent_ids={key_of("user"): [0]})


def _extended_state() -> Iterator[ReaderCase]:
    """The feature alone, which an entry may list without using it."""
    on_dense = basic() | {"dense": [dense("bias", (3,), extended_state=True), dense("gain", ())]}
    for place, content in {"a-table": basic(extended_state=True), "a-dense-entry": on_dense}.items():
        yield valid("feature-declared", f"extended-state-on-{place}", content, version="1.2")
    velocity = {
        ":type": "tensor",
        "of": key_of("user"),
        "shape": [3, 2],
        "value": {"$tensor": {"key": "state:ema/weight"}},
    }
    part = {"keys": [key_of("user")], "state": {"by_beta": {"$map": [[0.9, velocity]]}}}
    names: Json = {
        ":optimizers": {f"parameter:{key_of('user')}": part, "per_rank": {}},
        ":state_dict": {
            key_of("user"): None,
            "first_row": {"of": key_of("user"), "shape": [2], "strides": [1], "offset": 0},
        },
    }
    content = basic(extended_state=True) | {"state": with_state(**names)["state"]}
    yield valid("state-arrays", "the-names-of-1.2", content, version="1.2")


def _invalid_state() -> Iterator[ReaderCase]:
    def edit(rule: str, variant: str, path: str, value: Any, at: str) -> ReaderCase:
        return edited(rule, variant, "state", {path: value}, at, with_state(), version="1.1")

    def value(rule: str, variant: str, tagged: Any) -> ReaderCase:
        return invalid(rule, variant, _STATE, "values.odd", with_state(odd=tagged), version="1.1")

    def record(rule: str, variant: str, data: bytes) -> ReaderCase:
        return invalid(rule, variant, _RECORDS, None, with_state(data), version="1.1")

    yield value("state-arrays", "no-such-entry", {"$tensor": {"key": key_of("user")}})
    yield value("state-arrays", "bytes-of-floats", {"$bytes": {"key": "state:ema/weight"}})
    yield value("state-arrays", "offset-outside-a-record", _POSITION)
    yield value("json-tagged", "array-with-no-elements", {"$array": {"dtype": "int8", "shape": [1]}})
    yield value("json-tagged", "too-few-digits", {"$array": {"dtype": "int8", "shape": [2], "hex": "00"}})
    yield value("json-tagged", "pickle", {"$pickle": "gAQu"})
    where = "rank_values.loader"
    yield edit("state-ranks", "too-few-offsets", "world_size", 3, where)
    yield edit("state-ranks", "past-the-entry", f"{where}.offsets[2]", 9999, where)
    yield edit("state-ranks", "falling-offsets", f"{where}.offsets[1]", 0, where)
    yield edit("state-ranks", "not-bytes", f"{where}.key", "state:ema/weight", where)
    yield record("state-ranks", "record-cut-short", _record({"at": 1})[:-1])
    yield record("state-arrays", "array-past-its-record", _record(_POSITION, b"\0\1"))

    content, file = with_state(), "state/n-0/value/c.0.0"
    yield invalid(
        "file-present", "of-state", file, None, content, version="1.1", afterwards=lambda f: f.pop(file)
    )
    yield invalid(
        "manifest-present", "state", _STATE, None, content, version="1.1", afterwards=lambda f: f.pop(_STATE)
    )


def _index_features() -> Iterator[ReaderCase]:
    later = ["from_a_later_version"]
    for variant, name, value in (("type", "dtype", "float8_e4m3"), ("shape", "shape", [None, 4, 2])):
        item = {"entries[0].required_features": later, f"entries[0].{name}": value}
        layout = Layout(
            version="1.1", edits={"tables": item, USER: {"required_features": later, name: value}}
        )
        place = "tables/zarr.json", None
        case = ReaderCase(
            "feature-known",
            f"on-an-index-item-with-another-{variant}",
            basic(),
            layout,
            "unsupported",
            *place,
        )
        yield replace(case, blocked=(key_of("user"),), needs=("index_features",))
    of_1_2 = "spare_rows", "follows", "extended_state"
    for feature in ("from_base", "slot_rows", *of_1_2):
        version = "1.2" if feature in of_1_2 else "1.1"
        known = {"tables": {"entries[0].required_features": [feature], "entries[0].shape": DROP}}
        variant, at = f"index-item-with-{feature.replace('_', '-')}-and-no-shape", "entries[0]"
        case = invalid("manifest-schema", variant, "tables/zarr.json", at, version=version, edits=known)
        yield replace(case, needs=("index_features", feature))
    for feature in of_1_2:
        item = {"entries[0].required_features": [feature], "entries[0].dtype": "string"}
        layout = Layout(version="1.1", edits={"tables": item, USER: {"required_features": [feature]}})
        variant = f"{feature.replace('_', '-')}-on-an-index-item-in-1.1"
        case = ReaderCase("feature-known", variant, basic(), layout, "unsupported", "tables/zarr.json")
        yield replace(case, blocked=(key_of("user"),), needs=("index_features",))
    of_tables = {"dense": {"entries[0].required_features": ["slot_rows"], "entries[0].dtype": "string"}}
    content, layout = basic() | {"dense": [dense("bias", (3,))]}, Layout(version="1.1", edits=of_tables)
    case = ReaderCase("feature-known", "slot-rows-on-a-dense-item", content, layout, "unsupported")
    yield replace(case, file="dense/zarr.json", blocked=("bias",), needs=("index_features",))
