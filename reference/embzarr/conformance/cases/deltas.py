"""Deltas, from format 1.1. A case's content is what a reader returns, and its base lies in `../base`."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, invalid, manifest_file, valid
from embzarr.conformance.cases.chunk_files import blosc, zstd
from embzarr.conformance.cases.content import (
    WIDTHS,
    Json,
    basic,
    bits_of,
    checkpoint,
    dense,
    entries_in,
    from_bits,
    ids,
    key_of,
    optimizer,
    quantized_table,
    random,
    sorted_id_map,
    table,
)
from embzarr.conformance.cases.encoder import BASE, BASE_ID, DROP, Base, Delta, Edits, Files, Layout, encode
from embzarr.conformance.cases.job_state import with_state

KEY, SUM = key_of("user"), "optimizer/sum"
ID_MAP = ["id_map/raw_ids", "id_map/rows", "id_map/counts"]
_IDS = ["ids/offsets", "ids/bytes", "ids/keys", "ids/rows", "ids/fences"]
_ROWS = 1, 5, 6
PATCH = Delta(patched=["weight", SUM], rows=_ROWS)
_PATCHED = {KEY: PATCH}
_RUN, _ROOT = manifest_file("run"), manifest_file(BASE)


def before(content: Json, deltas: Mapping[str, Delta]) -> Json:
    """A base: it differs in each patched row, and in all floats that the delta stores whole."""
    older = copy.deepcopy(content) | {"step": 50, "metadata": {"of": "the base"}}
    for entry in entries_in(older):
        delta = deltas.get(entry["key"], Delta())
        arrays = {"weight" if "name" in entry else "value": entry["values"]}
        if record := entry["optimizer"]:
            arrays |= {f"optimizer/{name}": slot for name, slot in record["slots"].items()}
            record |= {"step": 3, "hyperparameters": {"lr": 0.5}}
        for path, array in arrays.items():
            bits = bits_of(array)
            if path in delta.patched:
                bits[[row for row in delta.rows if 0 <= row < len(bits)]] ^= 1
            elif path not in delta.inherited and "float" in array["dtype"]:
                bits ^= 1
            array["hex"] = bits.tobytes().hex()
    return older


def on_base(
    content: Json, deltas: Mapping[str, Delta], older: Json | None = None, path: str = BASE, **layout: Any
) -> Json:
    """The fields of a delta's layout. `layout` is the base's own."""
    return {"version": "1.1", "deltas": deltas, "base": Base(older or before(content, deltas), layout, path)}


def cases() -> Iterator[ReaderCase]:
    for group in (
        _contents,
        _not_from_the_base,
        _finding_the_base,
        _layouts,
        _wrong_bases,
        _wrong_paths,
        _wrong_arrays,
        _wrong_manifests,
    ):
        yield from group()


def _contents() -> Iterator[ReaderCase]:
    def case(
        variant: str, content: Json, deltas: Mapping[str, Delta], older: Json | None = None
    ) -> ReaderCase:
        return valid("delta-arrays", variant, content, **on_base(content, deltas, older))

    ways = ("patched", "inherited", "copied")
    trained = {
        "table": (KEY, "weight", basic()),
        "dense": (
            "w",
            "value",
            checkpoint(dense=[dense("w", (9, 2), optimizer=optimizer("adagrad", (9, 2)))]),
        ),
    }
    for (kind, (key, values, content)), of_values, of_slot in product(trained.items(), ways, ways):
        taken = {values: of_values, SUM: of_slot}
        patched, inherited = ([path for path in taken if taken[path] == way] for way in ways[:2])
        deltas = {key: Delta(inherited, patched, _ROWS if patched else ())} if patched or inherited else {}
        yield case(f"{kind}-{of_values}-slot-{of_slot}", content, deltas)

    adam = basic(optimizer=optimizer("adam", (9, 4)))
    backwards = ["optimizer/exp_avg_sq", "weight", "optimizer/exp_avg"]
    yield case("patches-in-any-order", adam, {KEY: Delta((), backwards, _ROWS)})
    blocks = basic(optimizer=optimizer("rowwise_adagrad", (9, 4), (0, 1, 4)))
    yield case("column-blocks", blocks, _PATCHED)
    for dtype in WIDTHS:
        typed = checkpoint(table("user", (9, 3), dtype, optimizer=optimizer("adagrad", (9, 3))))
        yield case(dtype, typed, _PATCHED)
    ranks = checkpoint(dense=[dense("vector", (9,)), dense("cube", (9, 2, 3)), dense("gain", ())])
    by_key = dict.fromkeys(["vector", "cube"], Delta((), ["value"], _ROWS)) | {"gain": Delta(["value"])}
    yield case("dense-ranks", ranks, by_key)
    yield case("no-rows", checkpoint(table("user", (0, 4))), {KEY: Delta(["weight"])})
    packed = checkpoint(quantized_table("user", 9, 7, 4))
    yield case("quantized-inherited", packed, {KEY: Delta(["codes", "scale", "bias"])})
    yield case("quantized-partly-inherited", packed, {KEY: Delta(["scale"])})

    mapped, named = basic(id_map=sorted_id_map()), basic(ids=ids(list("abcdefghi")))
    yield case("id-map-inherited", mapped, {KEY: PATCH._replace(inherited=ID_MAP)})
    other_map = before(basic(id_map=sorted_id_map(first_ids=(1, 2, 3))), _PATCHED)
    yield case("id-map-copied", mapped, _PATCHED, other_map)
    yield case("id-map-partly-inherited", mapped, {KEY: PATCH._replace(inherited=ID_MAP[1:])}, other_map)
    for with_ids in (
        case("ids-inherited", named, {KEY: PATCH._replace(inherited=_IDS)}),
        case("ids-copied", named, _PATCHED, before(basic(ids=ids(list("zbcdefgha"))), _PATCHED)),
    ):
        yield replace(with_ids, absent_ids={KEY: ["z"]})
    of_state = {"state:ema/weight": Delta((), ["value"], [1]), "state:ema/blob": Delta(["value"])}
    yield case("state", with_state(), of_state)

    # The delta alone says which entries there are, and the base's are found by key.
    older = before(basic(), _PATCHED)
    decoy = table("user", key="gone", optimizer=optimizer("rowwise_adagrad", (9, 4)))
    yield case(
        "other-entries-in-the-base", basic(), _PATCHED, older | {"tables": [decoy, older["tables"][0]]}
    )
    bare = checkpoint(table("user"))
    yield case("slots-only-in-the-base", bare, {KEY: Delta(["weight"])}, basic())
    yield case("slots-only-in-the-delta", basic(), {KEY: Delta(["weight"])}, bare)
    yield valid("patch-rows", "equal-to-the-base", **on_base(basic(), _PATCHED, basic()))
    for variant, rows in {"first": [0], "last": [8], "all": range(9), "every-other": range(0, 9, 2)}.items():
        yield valid("patch-rows", variant, **on_base(basic(), {KEY: PATCH._replace(rows=rows)}))


def _not_from_the_base() -> Iterator[ReaderCase]:
    def case(variant: str, content: Json, delta: Delta, older: Json, **layout: Any) -> ReaderCase:
        return valid("delta-arrays", variant, content, **on_base(content, {KEY: delta}, older), **layout)

    reset = basic()
    for array in (reset["tables"][0]["values"], reset["tables"][0]["optimizer"]["slots"]["sum"]):
        bits = bits_of(array)
        bits[list(_ROWS)] = 0
        array["hex"] = bits.tobytes().hex()
    yield case("rows-reset-to-zeros", reset, PATCH, basic())
    yield case("rows-that-were-zeros", basic(), PATCH, reset)

    whole = Delta(["weight", SUM])
    yield replace(case("state-only-in-the-base", basic(), whole, with_state()), needs=("state",))
    yield replace(case("ids-only-in-the-base", basic(), whole, basic(ids=ids(range(9)))), needs=("ids",))
    stale = {USER: {"children.weight": "0" * 64, f"children.{SUM}": "0" * 64}}
    yield case("stale-children", basic(), Delta([SUM], ["weight"], _ROWS), basic(), edits=stale)
    unused: Json = {"version": "1.1", "deltas": {KEY: Delta()}, "edits": {USER: {"delta": DROP}}}
    yield valid("feature-declared", "from-base-unused", **unused)


def _finding_the_base() -> Iterator[ReaderCase]:
    adam, swapped = (basic(optimizer=optimizer("adam", (9, 4))) for _ in range(2))
    slots = swapped["tables"][0]["optimizer"]["slots"]
    slots["exp_avg"], slots["exp_avg_sq"] = slots["exp_avg_sq"], slots["exp_avg"]
    deltas = {KEY: Delta(["optimizer/a"], ["optimizer/b"], _ROWS)}
    fields = on_base(adam, deltas, swapped, folders={"exp_avg": "b", "exp_avg_sq": "a"})
    yield valid("base-arrays", "slots-by-folder", adam, folders={"exp_avg": "a", "exp_avg_sq": "b"}, **fields)
    narrow = checkpoint(table("user", (9, 2), "float64", optimizer=optimizer("rowwise_adagrad", (9, 2))))
    yield valid("base-arrays", "slot-of-another-table", **on_base(basic(), {KEY: Delta([SUM])}, narrow))

    step = "a/b/c/step-100"
    ways: dict[str, tuple[str, Json]] = {
        "behind-a-link": (BASE, {"links": {"checkpoint": step}}),
        "behind-two-links": (BASE, {"links": {"checkpoint": "latest", "latest": step}}),
        "in-a-linked-folder": (
            "../../base",
            {"links": {"checkpoint": step, "job": "a/b/c"}, "path": "job/step-100"},
        ),
        "four-steps-up": ("../../../../base", {"links": {"checkpoint": step}}),
    }
    for variant, (path, links) in ways.items():
        yield replace(
            valid("base-path", variant, **on_base(basic(), _PATCHED, path=path)), real_path=step, **links
        )
    moved = on_base(basic(), _PATCHED, path="../disk/base") | {"edits": {"run": {"base.path": BASE}}}
    yield replace(valid("base-path", "base-is-a-link", **moved), links={"base": "disk/base"})

    # The two bases have one path and one `save_id`, and only the digest tells them apart.
    contents = (basic(values=random("float32", (9, 4), seed)) for seed in ("first", "second"))
    first, second = (
        valid("base-same", "after-another", each, **on_base(each, _PATCHED)) for each in contents
    )
    yield replace(second, earlier=first)
    elsewhere = valid("base-same", "after-a-move", **on_base(basic(), _PATCHED, path="../moved"))
    yield replace(elsewhere, earlier=valid("", "", **on_base(basic(), _PATCHED)))


def _layouts() -> Iterator[ReaderCase]:
    compressors = {"plain": None, "zstd": zstd(checksum=False), "blosc": blosc("lz4", "noshuffle")}
    for ours, theirs in product(compressors, repeat=2):
        fields = on_base(basic(), _PATCHED, compressor=compressors[theirs])
        yield valid("base-arrays", f"{ours}-on-{theirs}", compressor=compressors[ours], **fields)
    layouts: dict[str, Json] = {
        "another-grid": {"file": (6, 2), "chunk": (3, 1), "separator": "/"},
        "no-crc-table": {"crc_table": False, "shuffled": True, "gap": 3},
        "other-folders": {"folders": {"user": "item", "item": "user"}},
        "format-1.0": {"version": "1.0"},
        "a-later-minor-version": {"version": "1.12"},
    }
    for variant, layout in layouts.items():
        yield valid("base-arrays", f"base-with-{variant}", **on_base(basic(), _PATCHED, **layout))
    yield valid("base-arrays", "patch-in-columns", file=(2, 2), chunk=(1, 1), **on_base(basic(), _PATCHED))
    for variant, path in {
        "eight-names": "../a/b/c/d/e/f/g/h",
        "any-name": "../step 1%20\xe9..#?",
        "untidy-name": "../.e\u0301 ",
    }.items():
        yield valid("base-path", variant, **on_base(basic(), _PATCHED, path=path))


def _fault(
    rule: str, variant: str, file: str, at: str | None = None, content: Json | None = None, **layout: Any
) -> ReaderCase:
    """Row 4 comes from the base, and row 5 from the patch."""
    content = content or basic()
    case = invalid(rule, variant, file, at, content, **on_base(content, _PATCHED) | layout)
    return replace(case, rows_at_fault={KEY: [4, 5]})


def _wrong_bases() -> Iterator[ReaderCase]:
    def remove(files: Files) -> None:
        for name in [name for name in files if name.startswith(BASE)]:
            del files[name]

    def saved_again(save_id: str) -> Any:
        other = encode(basic(values=random("float32", (9, 4), "other")), Layout(save_id=save_id))
        return lambda files: files.update({f"{BASE}/{name}": data for name, data in other.items()})

    faults = [
        _fault("base-present", "gone", _ROOT, afterwards=remove),
        _fault("base-present", "no-root", _ROOT, afterwards=lambda files: files.pop(_ROOT)),
        _fault("base-present", "bare-root", _ROOT, edits={BASE: {"$.attributes": {}}}),
        _fault("base-present", "not-named", _RUN, edits={"run": {"base": DROP}}),
        _fault("base-same", "another-save", _ROOT, afterwards=saved_again("0" * 32)),
        _fault("base-same", "same-id-other-values", _ROOT, afterwards=saved_again(BASE_ID)),
        _fault("base-same", "another-digest", _ROOT, edits={"run": {"base.sha256": "0" * 64}}),
        _fault("base-same", "another-id", _ROOT, edits={"run": {"base.save_id": "0" * 32}}),
    ]
    yield from faults
    for case in faults:  # even a row that the patch holds needs the right base
        yield replace(case, variant=f"{case.variant}-patched-row", rows_at_fault={KEY: [5]})
        inherited = on_base(basic(), {KEY: Delta(["weight", SUM])})
        yield replace(case, variant=f"{case.variant}-inherited", layout=replace(case.layout, **inherited))

    every_row = on_base(basic(), {KEY: PATCH._replace(rows=range(9))})
    yield _fault("base-present", "gone-with-every-row-patched", _ROOT, afterwards=remove, **every_row)

    older = before(basic(), _PATCHED)
    chains = {"with-whole-entries": {}, "with-a-patch": {KEY: Delta((), ["weight", SUM], [4])}}
    for variant, deltas in chains.items():
        chained = on_base(older, deltas, path="../oldest")
        yield _fault("base-full", variant, _ROOT, base=Base(older, chained))


def _wrong_paths() -> Iterator[ReaderCase]:
    """A reader that does not check the path finds a sound base at its end."""
    for variant, path in {
        "inside-the-delta": "base",
        "up-again": "../base/../base",
        "dot": ".././base",
        "empty-name": "..//base",
        "trailing-slash": "../base/",
        "backslash": "../a\\base",
        "newline": "../base\n",
        "nine-names": "../a/b/c/d/e/f/g/h/i",
    }.items():
        yield _fault("base-path", variant, _RUN, "base.path", **on_base(basic(), _PATCHED, path=path))


def _wrong_arrays() -> Iterator[ReaderCase]:
    def user(shape: tuple[int, int] = (9, 4), dtype: str = "float32", **fields: Any) -> Json:
        values = random(dtype, shape, "older")
        return table("user", shape, values=values, optimizer=optimizer("rowwise_adagrad", shape), **fields)

    for variant, older in {
        "no-entry": checkpoint(table("item")),
        "only-an-alias": checkpoint(user(key="other", aliases=[KEY])),
        "in-another-index": checkpoint(dense=[dense(KEY, (9, 4))]),
        "no-slot": before(checkpoint(table("user")), _PATCHED),
        "more-rows": checkpoint(user((10, 4))),
        "fewer-columns": checkpoint(user((9, 1))),
        "another-type": checkpoint(user(dtype="int32")),
    }.items():
        yield _fault("base-arrays", variant, manifest_file(USER), base=Base(older, {}))
    halves, bits = (checkpoint(table("user", (9, 4), dtype)) for dtype in ("bfloat16", "uint16"))
    fields = on_base(halves, {KEY: Delta(["weight"])}, bits)
    case = _fault("base-arrays", "uint16-for-bfloat16", manifest_file(USER), None, halves, **fields)
    yield replace(case, needs=("extended_delta",))  # format 1.1 did not say which kind of type must agree

    for variant, rows in {
        "descending": (6, 5, 1),
        "out-of-order": (5, 1, 2, 3, 6),
        "row-twice": (1, 5, 5),
        "negative": (-5, 1, 5),
        "past-the-end": (1, 5, 9),
        "past-32-bits": (1, 5, 2**32 + 7),
    }.items():
        fields = on_base(basic(), {KEY: PATCH._replace(rows=rows)})
        yield _fault("patch-rows", variant, f"{USER}/patch/rows", **fields)


def _wrong_manifests() -> Iterator[ReaderCase]:
    file = manifest_file(USER)

    def edit(rule: str, variant: str, edits: Edits, at: str) -> ReaderCase:
        return _fault(rule, variant, file, at, edits={USER: edits})

    def taking(variant: str, content: Json, delta: Delta) -> ReaderCase:
        return _fault("delta-arrays", variant, file, "delta", content, **on_base(content, {KEY: delta}))

    wrong_fields: dict[str, Edits] = {
        "unknown-array": {"delta.inherited": ["optimizer/other"]},
        "in-both-lists": {"delta.inherited": ["weight"]},
        "twice-in-a-list": {"delta.patched": ["weight", SUM, SUM]},
        "patch-of-no-rows": {"delta.rows": 0},
        "more-rows-than-the-table": {"delta.rows": 10},
    }
    for variant, edits in wrong_fields.items():
        yield edit("delta-arrays", variant, edits, "delta")
    yield taking("rows-with-no-patch", basic(), Delta(["weight"], (), [1]))
    yield taking("patched-id-map", basic(id_map=sorted_id_map()), Delta((), ["id_map/counts"], _ROWS))
    yield taking("patched-ids", basic(ids=ids(range(9))), Delta((), ["ids/values"], _ROWS))
    yield taking("patched-codes", checkpoint(quantized_table("user", 9, 4, 8)), Delta((), ["codes"], _ROWS))
    short = basic(optimizer=optimizer("custom", (), slots={"sum": from_bits("int8", range(7))}))
    yield taking("patched-slot-of-another-length", short, Delta((), [SUM], _ROWS))

    yield edit("feature-declared", "from-base", {"required_features": []}, "required_features")
    yield edit("manifest-schema", "delta-lacks-rows", {"delta.rows": DROP}, "delta")
    yield _fault("manifest-schema", "base-lacks-a-digest", _RUN, "base", edits={"run": {"base.sha256": DROP}})
    for child in ("patch", "patch/rows", "patch/values-1"):
        yield edit("entry-children", f"no-{child.replace('/', '-')}", {f"children.{child}": DROP}, "children")
    for variant, array, edits in (
        ("patch-of-another-type", "values-0", {"$.data_type": "int32"}),
        ("patch-of-another-height", "values-0", {"$.shape": [4, 4]}),
        ("patch-rows-of-another-height", "rows", {"$.shape": [4]}),
    ):
        node = f"{USER}/patch/{array}"
        yield _fault("array-agrees", variant, manifest_file(node), next(iter(edits)), edits={node: edits})
