"""Valid content that is seldom written, in the corners of ids, columns, state and deltas."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, invalid, valid
from embzarr.conformance.cases.content import (
    Json,
    basic,
    bits_of,
    checkpoint,
    dense,
    from_bits,
    ids,
    optimizer,
    quantized_table,
    random,
    sorted_id_map,
    table,
)
from embzarr.conformance.cases.deltas import KEY, PATCH, SUM, before, on_base
from embzarr.conformance.cases.encoder import BASE, DROP, Delta, Files, Layout, Splice, encode
from embzarr.conformance.cases.extended_deltas import extended, first_rows
from embzarr.conformance.cases.job_state import with_state
from embzarr.conformance.cases.table_ids import SAME_KEY

_NUMBERS = list(range(10, 19))


def cases() -> Iterator[ReaderCase]:
    for group in (_ids, _misleading_indexes, _columns, _state, _deltas, _splices, _spelling):
        yield from group()


def _looked_up(case: ReaderCase, *absent: Any) -> ReaderCase:
    return replace(
        case, absent_ids={each["key"]: list(absent) for each in case.content["tables"] if "ids" in each}
    )


def _ids() -> Iterator[ReaderCase]:
    def case(rule: str, variant: str, record: Json, *absent: Any, version: str = "1.1") -> ReaderCase:
        return _looked_up(valid(rule, variant, basic(ids=record), version=version), *absent)

    yield case("ids-unique", "three-share-a-key", ids([*SAME_KEY, *"abcdef"], stride=2))
    yield case("ids-index", "stride-past-32-bits", ids(_NUMBERS, stride=2**32 + 1), 7)
    yield case("ids-index", "integer-past-64-bits", ids(_NUMBERS), 2**64 + 10, 10 - 2**64)
    yield case("ids-index", "minor-version-past-8-bits", ids(_NUMBERS), 7, version="1.256")
    marks = ids([None, *_NUMBERS[1:]], present=[0, 1, 2, 255, 1, 128, 1, 1, 2])
    yield case("ids-spare", "any-byte-is-true", marks, 0, version="1.2")
    twins = checkpoint(
        table("user", ids=ids(_NUMBERS, stride=4)), table("bias", (9, 1), ids=ids(_NUMBERS, stride=1))
    )
    yield _looked_up(valid("ids-index", "equal-ids-with-other-strides", twins, version="1.1"), 7)


def _misleading_indexes() -> Iterator[ReaderCase]:
    """Each has the index of other ids, so it proposes a row that lacks the id sought."""
    for variant, (held, sought) in {
        "row-with-a-longer-id": ("ab", "a"),
        "row-that-differs-after-a-nul": ("a\0x", "a\0y"),
    }.items():
        record, other = ids([held, *"bcdefghi"]), ids([sought, *"bcdefghi"])
        record["arrays"] |= {name: other["arrays"][name] for name in ("keys", "rows", "fences")}
        case = invalid("ids-index", variant, f"{USER}/ids/rows", None, basic(ids=record), version="1.1")
        yield _looked_up(case, sought)
    record = ids([None, *_NUMBERS[1:]], keys=[0, *_NUMBERS[2:]], rows=[0, *range(2, 9)], fences=[0, 15])
    yield _looked_up(
        invalid("ids-index", "spare-row", f"{USER}/ids/rows", None, basic(ids=record), version="1.2"), 0
    )


def _columns() -> Iterator[ReaderCase]:
    columns = {name: random("int32", (9,), name) for name in ("Count", "seen.last", "keys", "weight")}
    for variant, content in {
        "columns-of-any-name": basic(columns=columns),
        "columns-of-a-quantized-table": checkpoint(quantized_table("user", 9, 4, 8) | {"columns": columns}),
        "columns-beside-an-id-map": basic(columns=columns, id_map=sorted_id_map()),
    }.items():
        yield valid("entry-children", variant, content, version="1.2")


def _state() -> Iterator[ReaderCase]:
    values: Json = {"none": None, "zero": 0, "text": "", "list": [], "mapping": {}, "no": False}
    state = {"world_size": 1, "values": values, "rank_values": {}, "entries": []}
    yield valid("state-arrays", "empty-values-and-no-entries", basic() | {"state": state}, version="1.1")
    state = state | {
        "values": {"a": {"$tensor": {"key": "ema"}}},
        "entries": [dense("ema", (3,), aliases=["twin"])],
    }
    yield valid("state-arrays", "any-key-and-an-alias", basic() | {"state": state}, version="1.1")

    def add_state(files: Files) -> None:
        other = encode(with_state(), Layout(version="1.1"))
        files |= {name: data for name, data in other.items() if name.startswith("state/")}

    case = valid("read-unknown-fields", "state-that-the-root-lacks", version="1.1", afterwards=add_state)
    yield replace(case, needs=("state",))


def _deltas() -> Iterator[ReaderCase]:
    def case(
        variant: str, content: Json, delta: Delta, older: Json | None = None, **layout: Any
    ) -> ReaderCase:
        return valid("delta-arrays", variant, content, **extended(content, {KEY: delta}, older), **layout)

    # What the delta lacks, it lacks.
    bare = basic(optimizer=optimizer("rowwise_adagrad", (9, 4), step=None))
    older = basic(columns={"count": random("int8", (9,), "count")}) | {
        "extra_state": {"head._extra_state": 7}
    }
    lacking = case(
        "fields-only-in-the-base", bare, Delta(["weight"]), older, edits={"run": {"extra_state": DROP}}
    )
    yield replace(lacking, needs=("columns",))

    adam = basic(optimizer=optimizer("adam", (9, 4)))
    yield case(
        "one-path-starts-another", adam, Delta(["optimizer/exp_avg"], ["optimizer/exp_avg_sq"], (1, 5))
    )

    grown, known = basic(ids=ids([*_NUMBERS[:7], None, None])), ids(_NUMBERS[:7])
    delta = Delta([f"ids/{name}" for name in known["arrays"]], ["weight", SUM], (1, 7, 8), base_rows=7)
    older = first_rows(before(grown, {KEY: delta}), 7)
    older["tables"][0]["ids"] = known
    yield _looked_up(case("grown-with-inherited-ids", grown, delta, older), 0)
    counted = basic(optimizer=optimizer("custom", (), slots={"sum": random("float32", (3,), "three")}))
    delta = Delta([SUM], ["weight"], (7, 8), base_rows=7)
    yield case(
        "grown-with-a-slot-of-another-length", counted, delta, first_rows(before(counted, {KEY: delta}), 7)
    )

    now, wide = quantized_table("user", 9, 4, 8), quantized_table("user", 9, 8, 4)
    yield case("codes-of-other-bits", checkpoint(now), Delta(["codes", "scale", "bias"]), checkpoint(wide))
    scale = bits_of(now["quantized"]["scale"])
    scale[[1, 5]] ^= 256
    then = now | {"quantized": now["quantized"] | {"scale": from_bits("float16", scale)}}
    yield case(
        "only-scale-patched", checkpoint(now), Delta(["codes", "bias"], ["scale"], (1, 5)), checkpoint(then)
    )

    # The base's own version and features count, and only for the entries that are needed.
    free = {f"{BASE}/{USER}": {"ids": 7, "delta": 7, "columns": 7}}
    yield valid(
        "base-arrays",
        "base-with-names-of-1.1-in-1.0",
        edits=free,
        **on_base(basic(), {KEY: PATCH}, version="1.0"),
    )
    later = {f"{BASE}/tables/dropped": {"required_features": ["from_a_later_version"]}}
    older = before(basic(), {KEY: PATCH})
    older["tables"].append(table("dropped"))
    fields = on_base(basic(), {KEY: PATCH}, older)
    yield valid("base-arrays", "base-with-an-unsupported-entry", edits=later, **fields)
    later_delta: Json = {USER: {"delta.base_rows": 3, "delta.spliced": [{"array": "weight"}]}}
    yield valid(
        "read-unknown-fields", "delta-of-1.2-in-1.1", edits=later_delta, **on_base(basic(), {KEY: PATCH})
    )


def _splices() -> Iterator[ReaderCase]:
    def case(variant: str, arrays: Mapping[str, tuple[Json, Json]], *splices: Splice) -> ReaderCase:
        now, then = sorted_id_map(), sorted_id_map()
        for name, (new, old) in arrays.items():
            now["arrays"][name], then["arrays"][name] = new, old
        layout = extended(content := basic(id_map=now), {KEY: Delta(spliced=splices)}, basic(id_map=then))
        return valid("splice-runs", variant, content, **layout)

    addend, path = 2**62 + 2**33 + 1, "id_map/counts"
    counts = from_bits("int64", [addend + each for each in range(9)]), from_bits("int64", range(9))
    yield case("addend-past-53-bits", {"counts": counts}, Splice(path, path, [[9, 0, addend]], []))
    one, path = 0x3F800000, "id_map/score"
    scores = from_bits("float32", [one + 3] * 9), from_bits("float32", [one] * 9)
    yield case("addend-of-floats", {"score": scores}, Splice(path, path, [[9, 0, 3]], []))


def _spelling() -> Iterator[ReaderCase]:
    content = basic(ids=ids(_NUMBERS))
    delta = PATCH._replace(spliced=[Splice("ids/values", "ids/values", [[8, 0, 0], [9, -1, 0]], [18])])
    numbers = {
        "ids.stride": 4.0,
        "delta.rows": 3.0,
        "delta.spliced[0].runs": 2.0,
        "delta.spliced[0].literals": 1.0,
    }
    layout = extended(content, {KEY: delta}) | {"edits": {USER: numbers}}
    yield _looked_up(valid("manifest-schema", "integers-of-a-delta-with-a-fraction", content, **layout), 7)

    node = f"{USER}/optimizer/exp_avg"

    def use_slashes(files: Files) -> None:
        for name in [name for name in files if name.startswith(f"{node}/c.")]:
            files[node + name.removeprefix(node).replace(".", "/")] = files.pop(name)

    edits = {node: {"$.chunk_key_encoding.configuration.separator": "/"}}
    adam = basic(optimizer=optimizer("adam", (9, 4)))
    yield valid("zarr-profile", "a-separator-for-each-array", adam, edits=edits, afterwards=use_slashes)
