"""What format 1.2 adds to deltas: splices of ids and id maps, grown tables, and patches of quantized rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, invalid, manifest_file, valid
from embzarr.conformance.cases.content import (
    WIDTHS,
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
from embzarr.conformance.cases.encoder import BASE, DROP, Delta, Edits, Splice

_NAMES = ["ann", "bo", "cy", "dee", "\xe9d", "flo", "gus", "hal", "ida"]
_PARTS = ["codes", "scale", "bias"]
_RUNS = f"{USER}/patch/runs-0"


def splice(array: str, new: Json, of: str | None, old: Json | None) -> Splice:
    """Where three elements step as three of the base's do, a run begins, and goes as far as it can."""
    modulus = 2 ** (8 * WIDTHS[new["dtype"]])
    ours = bits_of(new).tolist()
    theirs = bits_of(old).tolist() if old else [0] * len(ours)

    def steps(values: list[int], at: int) -> tuple[int, ...]:
        return tuple((each - values[at]) % modulus for each in values[at + 1 : at + 3])

    places = {steps(theirs, at): at for at in reversed(range(len(theirs) - 2))}
    runs: list[list[int]] = []
    literals: list[int] = []
    at = 0
    while at < len(ours):
        if (source := places.get(steps(ours, at))) is None:
            runs += [] if runs and runs[-1][1] < 0 else [[0, -1 - len(literals), 0]]
            literals.append(ours[at])
            at += 1
        else:
            runs.append([0, source, addend := (ours[at] - theirs[source]) % modulus])
            while at < len(ours) and source < len(theirs) and ours[at] == (theirs[source] + addend) % modulus:
                at, source = at + 1, source + 1
        runs[-1][0] = at
    return Splice(array, of, runs, literals)


def all_spliced(group: str, new: Json, old: Json) -> list[Splice]:
    """Each array of some ids or of an id map, from the base's of that name, or else of its other name."""
    splices = []
    for name, array in new["arrays"].items():
        names = (name, name.removeprefix("masked_"), f"masked_{name}")
        of = next((each for each in names if each in old["arrays"]), None)
        splices.append(splice(f"{group}/{name}", array, of and f"{group}/{of}", old["arrays"].get(of)))
    return splices


def extended(content: Json, deltas: Mapping[str, Delta], older: Json | None = None) -> Json:
    return on_base(content, deltas, older) | {"version": "1.2"}


def first_rows(content: Json, count: int) -> Json:
    """Of each entry's values and slots."""

    def cut(array: Json) -> Json:
        return array | from_bits(array["dtype"], bits_of(array)[:count])

    def shorter(entry: Json) -> Json:
        record = entry["optimizer"] and entry["optimizer"] | {
            "slots": {name: cut(slot) for name, slot in entry["optimizer"]["slots"].items()}
        }
        fields = {"values": cut(entry["values"]), "optimizer": record}
        if "name" in entry:
            fields["sharding"] = table("", fields["values"]["shape"])["sharding"]
        return entry | fields

    return content | {section: list(map(shorter, content[section])) for section in ("tables", "dense")}


def cases() -> Iterator[ReaderCase]:
    for group in (_splices, _grown, _other_patches, _wrong_runs, _wrong_manifests):
        yield from group()


def _with_ids(now: Sequence[Any], then: Sequence[Any]) -> tuple[Json, Json]:
    """The content and the layout of a delta whose ids are all spliced."""
    content, record = basic(ids=ids(now, stride=2)), ids(then)
    deltas = {KEY: PATCH._replace(spliced=all_spliced("ids", content["tables"][0]["ids"], record))}
    return content, extended(content, deltas, before(basic(ids=record), deltas))


def _splices() -> Iterator[ReaderCase]:
    numbers = [10, 20, 30, 45, 50, 60, 75, 80, 90]
    changes: dict[str, tuple[Sequence[Any], Sequence[Any], list[Any]]] = {
        "string-added": (_NAMES, [*_NAMES[:8], None], ["", "zed"]),
        "string-replaced": (["ann", "bo", "cy", "dee", "a longer one", *_NAMES[5:]], _NAMES, ["\xe9d"]),
        "string-removed": ([*_NAMES[:3], None, *_NAMES[4:]], _NAMES, ["dee", ""]),
        "gap-filled": (_NAMES, [None, *_NAMES[1:]], [""]),
        "strings-moved": (_NAMES[4:] + _NAMES[:4], _NAMES, ["zed"]),
        "integer-replaced": ([*numbers[:4], -7, *numbers[5:]], numbers, [50]),
        "integer-removed": ([*numbers[:4], None, *numbers[5:]], numbers, [50, 0]),
        "addend-wraps": ([each + 2**63 - 100 for each in numbers], [each - 2**63 for each in numbers], [0]),
        "uint64": ([2**63 + 5, *numbers[1:]], [2**64 - 1, *numbers[1:]], [2**64 - 1, 5 - 2**63]),
    }
    for variant, (now, then, absent) in changes.items():
        content, layout = _with_ids(now, then)
        yield replace(valid("splice-runs", variant, content, **layout), absent_ids={KEY: absent})
    content, layout = _with_ids(_NAMES[::-1], _NAMES)
    yield valid("splice-runs", "runs-in-columns", content, file=(2, 2), chunk=(1, 1), **layout)

    mapped, old_map = sorted_id_map(), sorted_id_map(first_ids=(1, 2, 3))
    deltas = {KEY: PATCH._replace(spliced=all_spliced("id_map", mapped, old_map))}
    older = before(basic(id_map=old_map), deltas)
    yield valid("splice-runs", "id-map", content := basic(id_map=mapped), **extended(content, deltas, older))
    # Literals take an addend too, and need be neither in order nor all used.
    by_hand = Splice(
        "id_map/counts", None, [[2, -7, -7], [3, 40, 2], [9, -1, 3]], [0, 1, 2, 3, 4, 5, 7, 8, 99]
    )
    yield valid(
        "splice-runs", "literals-in-any-order", content, **extended(content, {KEY: Delta(spliced=[by_hand])})
    )


def _grown() -> Iterator[ReaderCase]:
    def case(variant: str, content: Json, key: str, delta: Delta) -> ReaderCase:
        older = first_rows(before(content, {key: delta}), delta.base_rows or 0)
        return valid("base-arrays", f"grown-{variant}", content, **extended(content, {key: delta}, older))

    yield case("table", basic(), KEY, PATCH._replace(rows=(1, 5, 7, 8), base_rows=7))
    yield case("only-new-rows", basic(), KEY, PATCH._replace(rows=range(3, 9), base_rows=3))
    yield case("from-no-rows", basic(), KEY, PATCH._replace(rows=range(9), base_rows=0))
    bias = checkpoint(dense=[dense("w", (9, 2), optimizer=optimizer("adagrad", (9, 2)))])
    yield case("dense", bias, "w", Delta(patched=["value"], rows=(0, 8), base_rows=8))

    def fault(rule: str, variant: str, file: str, rows: Sequence[int], held: int) -> ReaderCase:
        deltas = {KEY: PATCH._replace(rows=rows, base_rows=7)}
        layout = extended(basic(), deltas, first_rows(before(basic(), deltas), held))
        return replace(invalid(rule, variant, file, **layout), rows_at_fault={KEY: [7]})

    yield fault("patch-rows", "new-row-missing", f"{USER}/patch/rows", (1, 5, 8), 7)
    yield fault("base-arrays", "other-rows-than-base-rows", manifest_file(USER), (1, 7, 8), 6)


def _other_patches() -> Iterator[ReaderCase]:
    for bits in (8, 4, 2):
        now, other = quantized_table("user", 9, 7, bits), quantized_table("other", 9, 7, bits)["quantized"]
        parts = {name: bits_of(now["quantized"][name]) for name in _PARTS}
        for name, part in parts.items():
            part[list(PATCH.rows)] = bits_of(other[name])[list(PATCH.rows)]
        then = now | {
            "quantized": other | {name: from_bits(other[name]["dtype"], parts[name]) for name in parts}
        }
        layout = extended(checkpoint(now), {KEY: PATCH._replace(patched=_PARTS)}, checkpoint(then))
        yield valid("delta-arrays", f"{bits}-bit-rows-patched", checkpoint(now), **layout)

    content = basic(columns={"count": from_bits("int32", range(9)), "seen": random("float64", (9,), "seen")})
    deltas = {KEY: Delta(["columns/seen"], ["columns/count", "weight"], PATCH.rows)}
    older = before(content, deltas)
    older["tables"][0]["columns"]["count"] = from_bits("int32", [0, 7, 2, 3, 4, 7, 7, 7, 8])
    yield valid("delta-arrays", "columns", content, **extended(content, deltas, older))
    hinted = {USER: {"delta.weights_differ": True}}
    yield valid("delta-arrays", "weights-differ", edits=hinted, **extended(basic(), {KEY: PATCH}))


def _wrong_runs() -> Iterator[ReaderCase]:
    content = basic(ids=ids(range(10, 19)))
    for variant, runs in {
        "ends-early": [[4, 0, 0], [8, 4, 0]],
        "ends-late": [[4, 0, 0], [10, 0, 4]],
        "empty-run": [[4, 0, 0], [4, 0, 0], [9, 4, 0]],
        "out-of-order": [[6, 0, 0], [4, 0, 0], [9, 4, 0]],
        "past-the-base": [[4, 0, 0], [9, 5, 2**64 - 1]],
        "past-the-literals": [[7, 0, 0], [9, -2, 0]],
        "source-past-63-bits": [[7, 0, 0], [9, 2**63 - 1, 0]],
    }.items():
        deltas = {KEY: Delta(spliced=[Splice("ids/values", "ids/values", runs, [17, 18])])}
        yield invalid("splice-runs", variant, _RUNS, None, content, **extended(content, deltas))
    layout = extended(
        content, {KEY: Delta(spliced=[Splice("ids/values", "ids/values", [[9, -1, 0]], range(10, 19))])}
    )
    wrong = {"run": {"base.sha256": "0" * 64}}
    yield invalid(
        "base-same", "splice-of-literals-alone", manifest_file(BASE), None, content, edits=wrong, **layout
    )
    for variant, of in {"no-such-array": "ids/offsets", "of-another-type": "ids/present"}.items():
        deltas = {KEY: Delta(spliced=[Splice("ids/values", of, [[9, 0, 0]], [])])}
        layout = extended(content, deltas, basic(ids=ids([10, None, *range(12, 19)])))
        yield invalid("base-arrays", f"splice-{variant}", manifest_file(USER), None, content, **layout)


def _wrong_manifests() -> Iterator[ReaderCase]:
    content, layout = _with_ids(_NAMES, [*_NAMES[:8], None])

    def edit(rule: str, variant: str, edits: Edits, at: str) -> ReaderCase:
        return invalid(rule, variant, manifest_file(USER), at, content, **layout, edits={USER: edits})

    wrong_fields: dict[str, Edits] = {
        "splice-of-the-weight": {"delta.spliced[0].array": "weight", "delta.patched": [SUM]},
        "splice-from-the-weight": {"delta.spliced[0].of": "weight"},
        "spliced-and-inherited": {"delta.inherited": ["ids/keys"]},
        "splice-of-no-runs": {"delta.spliced[0].runs": 0},
        "base-rows-not-fewer": {"delta.base_rows": 9},
        "more-new-rows-than-patched": {"delta.base_rows": 5},
    }
    for variant, edits in wrong_fields.items():
        yield edit("delta-arrays", variant, edits, "delta")
    yield edit(
        "feature-declared", "extended-delta", {"required_features": ["from_base"]}, "required_features"
    )
    yield edit("manifest-schema", "splice-lacks-runs", {"delta.spliced[0].runs": DROP}, "delta.spliced[0]")
    yield edit("entry-children", "no-patch-runs", {"children.patch/runs-0": DROP}, "children")
