"""Tables in which some rows have no id, from format 1.2."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, edited, invalid, manifest_file, valid
from embzarr.conformance.cases.content import Json, basic, checkpoint, ids, quantized_table
from embzarr.conformance.cases.deltas import KEY, SUM, before, on_base
from embzarr.conformance.cases.encoder import DROP, Delta, Edits

_V1_2: Json = {"version": "1.2"}
_TRAILING = [14, 11, 12, 10, 13, None, None, None, None]
_GAPS = [None, 10, 11, None, None, 12, 13, None, None]
_STRING_GAPS = [None, "a", "bc", None, None, "\xe9", "d", None, None]


def _case(variant: str, content: Json, absent: list[Any], **layout: Any) -> ReaderCase:
    return replace(valid("ids-spare", variant, content, **_V1_2 | layout), absent_ids={KEY: absent})


def valid_contents() -> Iterator[ReaderCase]:
    """A lookup of the filler must find nothing, unless it is also a real id."""
    forms: dict[str, tuple[Sequence[Any], list[Any]]] = {
        "trailing-integers": (_TRAILING, [0, 15]),
        "trailing-strings": (["b", "a", *[None] * 7], ["", "c"]),
        "gaps-in-integers": (_GAPS, [0, 14]),
        "gaps-in-strings": (_STRING_GAPS, ["", "b"]),
        "zero-among-gaps": ([None, -1, None, 0, None, 7, None, None, 2**63 - 1], [1]),
        "empty-string-among-gaps": ([None, "a", None, "", None, "b", None, None, "c"], ["d"]),
        "only-the-last-row": ([*[None] * 8, ""], ["a"]),
        "no-ids-at-all": ([None] * 9, [0]),
    }
    for variant, (given, absent) in forms.items():
        yield _case(variant, basic(ids=ids(given, stride=2)), absent)
    yield _case("quantized", checkpoint(quantized_table("user", 9, 4, 8) | {"ids": ids(_GAPS)}), [0])


def cases() -> Iterator[ReaderCase]:
    yield from valid_contents()
    stated = {USER: {"ids.length": 9, "ids.count": 9}}
    yield _case("none-spare", basic(ids=ids(range(10, 19))), [0], edits=stated)
    yield from _in_deltas()
    yield from _invalid_arrays()
    yield from _invalid_manifests()


def _in_deltas() -> Iterator[ReaderCase]:
    patch = Delta(patched=["weight", SUM], rows=(1, 5, 7))

    def case(
        variant: str, record: Json, older: Json, inherited: Sequence[str], absent: list[Any], **base: Any
    ) -> ReaderCase:
        content, deltas = basic(ids=record), {KEY: patch._replace(inherited=inherited)}
        layout = on_base(content, deltas, before(basic(ids=older), deltas), **base)
        return _case(f"delta-{variant}", content, absent, **layout | _V1_2)

    for kind, given, filler in (("integers", _GAPS, 0), ("strings", _STRING_GAPS, "")):
        record = ids(given)
        yield case(f"inherits-{kind}", record, record, [f"ids/{name}" for name in record["arrays"]], [filler])
    yield case("fills-the-gaps", ids([15, 10, 11, 16, 17, 12, 13, None, None]), ids(_GAPS), [], [0])
    yield case("evicts-from-a-base-of-1.1", ids(_GAPS), ids(range(9, 18)), [], [9, 17], version="1.1")

    content = basic(ids=ids([None, *range(11, 19)]))
    layout = on_base(content, {KEY: Delta((), ["ids/present"], [1])}) | _V1_2
    yield invalid("delta-arrays", "patched-present", manifest_file(USER), "delta", content, **layout)


def _invalid_arrays() -> Iterator[ReaderCase]:
    def fault(rule: str, variant: str, array: str, record: Json) -> ReaderCase:
        return invalid(rule, variant, f"{USER}/ids/{array}", None, basic(ids=record), **_V1_2)

    rule = "ids-spare"
    yield fault(rule, "more-present-than-counted", "present", ids(_GAPS, present=[1, 1, 1, 0, 0, 1, 1]))
    fewer = ids(_GAPS, present=[0, 1, 0, 0, 0, 1, 1], masked_values=[0, 10, 0, 0, 0, 12, 13])
    yield fault(rule, "fewer-present-than-counted", "present", fewer)
    too_long = ids([None, 10, *[None] * 7], present=[0, 1, 0], masked_values=[0, 10, 0]) | {"length": 3}
    yield fault(rule, "length-past-the-last-id", "present", too_long)
    filled = ids(_GAPS, masked_values=[0, 10, 11, 7, 0, 12, 13])
    yield fault(rule, "filler-not-zero", "masked_values", filled)
    filled = ids(_STRING_GAPS, masked_offsets=[0, 1, 2, 4, 4, 4, 6, 7], bytes=list("xabc\xe9d".encode()))
    yield fault(rule, "filler-not-empty", "masked_offsets", filled | {"bytes": 7})

    indexed = ids(_GAPS, keys=[0, 10, 11, 12], rows=[0, 1, 2, 5], fences=[0])
    yield fault("ids-index", "a-filler-in-place-of-an-id", "rows", indexed)
    yield fault("ids-index", "row-past-the-length", "rows", ids(_TRAILING, rows=[3, 1, 2, 4, 5]))
    yield fault("ids-unique", "across-a-gap", "masked_values", ids([7, None, 7, *[None] * 6]))
    without_mask = ids([each or 0 for each in _GAPS[:7]])["sha256"]
    yield fault("ids-digest", "leaves-out-present", "present", ids(_GAPS) | {"sha256": without_mask})


def _invalid_manifests() -> Iterator[ReaderCase]:
    def edit(rule: str, variant: str, edits: Edits, at: str = "", given: Sequence[Any] = _GAPS) -> ReaderCase:
        return edited(rule, variant, USER, edits, at, basic(ids=ids(given)), **_V1_2)

    yield edit("ids-spare", "count-past-the-length", {"ids.count": 6}, "ids", _TRAILING)
    past = basic(ids=ids([None, None, *range(10, 18)]))
    yield invalid("ids-spare", "length-past-the-table", manifest_file(USER), "ids", past, **_V1_2)
    yield edit("feature-declared", "spare-rows", {"required_features": []})
    yield edit("manifest-schema", "length-with-no-count", {"ids.count": DROP}, "ids")
    yield edit("manifest-schema", "count-with-no-length", {"ids.length": DROP}, "ids")
    yield edit("manifest-schema", "negative-count", {"ids.count": -1})
    yield edit("entry-children", "no-present", {"children.ids/present": DROP}, "children")
    unmasked = ids(_GAPS)
    unmasked["arrays"]["values"] = unmasked["arrays"].pop("masked_values")
    content = basic(ids=unmasked)
    yield invalid("entry-children", "gaps-under-values", manifest_file(USER), "children", content, **_V1_2)
