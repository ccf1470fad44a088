"""What the rows of hash tables need, from format 1.2: uint64 ids, and columns."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, edited, valid
from embzarr.conformance.cases.content import WIDTHS, Json, basic, checkpoint, ids, key_of, random, table
from embzarr.conformance.cases.encoder import DROP

_KEY = key_of("user")
_HASHES = [2**64 - 1, 7, 2**63, 0, 2**63 - 1, 2**53 + 1, 2**63 + 2**53 + 1, 2**64 - 2, 1]


def _columns(*dtypes: str) -> Json:
    return {dtype: random(dtype, (9,), f"column {dtype}") for dtype in dtypes}


def valid_contents() -> Iterator[ReaderCase]:
    """An id is found by its value, and not by its bits: -1 is not 2^64 - 1."""
    forms: dict[str, list[Any]] = {
        "uint64": _HASHES,
        "uint64-with-gaps": [2**63, None, 2**64 - 1, *[None] * 6],
    }
    for variant, given in forms.items():
        case = valid("ids-index", variant, basic(ids=ids(given, stride=2)), version="1.2")
        yield replace(case, absent_ids={_KEY: [-1, -(2**63), 2**63 + 1, 8]})
    plain = [dtype for dtype in WIDTHS if "float16" not in dtype]
    for variant, content in {
        "columns-of-every-type": basic(columns=_columns(*plain)),
        "columns-of-16-bit-floats": basic(columns=_columns("float16", "bfloat16")),
        "columns-beside-ids": basic(columns=_columns("int64"), ids=ids(list("abcdefghi"))),
        "columns-of-no-rows": checkpoint(table("user", (0, 4), columns={"count": random("int8", (0,), "")})),
    }.items():
        yield valid("entry-children", variant, content, version="1.2")


def cases() -> Iterator[ReaderCase]:
    yield from valid_contents()
    signed = valid("ids-index", "int64-is-not-uint64", basic(ids=ids(range(-1, 8))), version="1.1")
    yield replace(signed, absent_ids={_KEY: [2**64 - 1]})
    yield valid("read-unknown-fields", "columns-in-1.1", version="1.1", edits={USER: {"columns": {"a": 1}}})

    hashed: Json = {"content": basic(ids=ids(_HASHES)), "version": "1.2"}
    yield edited("feature-declared", "uint64-ids", USER, {"required_features": []}, **hashed)
    yield edited(
        "array-agrees", "uint64-ids-as-int64", f"{USER}/ids/values", {"$.data_type": "int64"}, **hashed
    )
    counted: Json = {"content": basic(columns=_columns("int64")), "version": "1.2"}
    yield edited("name-safe", "column", USER, {"columns": {"../weight": "int64"}}, "columns", **counted)
    yield edited("name-unique", "columns", USER, {"columns": {"int64": "int64", "INT64": "int64"}}, **counted)
    yield edited("entry-children", "no-column", USER, {"children.columns/int64": DROP}, "children", **counted)
    yield edited("array-agrees", "short-column", f"{USER}/columns/int64", {"$.shape": [8]}, **counted)
