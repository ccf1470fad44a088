"""What a writer of deltas is asked for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import WEIGHT, ReaderCase, WriterCase, valid
from embzarr.conformance.cases.content import (
    Json,
    bits_of,
    checkpoint,
    from_bits,
    ids,
    optimizer,
    random,
    table,
)
from embzarr.conformance.cases.deltas import KEY, on_base
from embzarr.conformance.cases.encoder import Delta
from embzarr.conformance.cases.invalid_tree import removing
from embzarr.conformance.cases.job_state import with_state

_SHAPE = 300, 4


def _content(**fields: Any) -> Json:
    fields = {"optimizer": optimizer("rowwise_adagrad", _SHAPE)} | fields
    return checkpoint(table("user", _SHAPE, **fields))


def _base(content: Json, **layout: Any) -> ReaderCase:
    return valid("", "", content | {"step": 50}, version="1.1", file=(128, None), chunk=(16, None), **layout)


def _with_rows(array: Json, rows: list[int], bits: int) -> Json:
    values = bits_of(array)
    values[rows] = bits
    return array | from_bits(array["dtype"], values)


def cases() -> Iterator[WriterCase]:
    old, user = _content(), _content()["tables"][0]
    trained = _content(values=_with_rows(user["values"], [0, 17, 299], 0x3F800000))
    zeros = _content(values=_with_rows(user["values"], [5, 6], 0))
    state = _with_rows(user["optimizer"]["slots"]["sum"], [7], 0x3F800000)
    names = [f"id {row}" for row in range(300)]
    changes: dict[str, tuple[Json, Json]] = {
        "no-change": (old, old),
        "some-rows": (trained, old),
        "rows-reset": (zeros, old),
        "sign-of-zero": (_content(values=_with_rows(user["values"], [5, 6], 2**31)), zeros),
        "only-state": (_content(optimizer=user["optimizer"] | {"slots": {"sum": state}}), old),
        "another-optimizer": (_content(optimizer=optimizer("adagrad", _SHAPE)), old),
        "other-ids": (_content(ids=ids([*names[:9], "new", *names[10:]])), _content(ids=ids(names))),
        "a-new-table": (checkpoint(user, table("item")), checkpoint(table("gone"), user)),
        "another-shape": (checkpoint(user, table("item", (12, 4))), checkpoint(user, table("item"))),
        "another-type": (
            checkpoint(user, table("item", values=random("int32", (9, 4), "same bits"))),
            checkpoint(user, table("item", values=random("uint32", (9, 4), "same bits"))),
        ),
        "state-dropped": (trained, old | {"state": with_state()["state"]}),
    }
    for variant, (now, then) in changes.items():
        yield WriterCase("delta-arrays", variant, now, base=_base(then))
    yield WriterCase("base-path", "in-another-folder", trained, base=_base(old), base_path="runs/a b/base")
    yield WriterCase("base-path", "through-a-link", trained, base=_base(old), is_behind_link=True)

    file = f"{WEIGHT}/c.1.0"
    for rule, variant, base in (
        ("base-present", "no-root", _base(old, afterwards=removing("zarr.json"))),
        ("base-kept", "managed", _base(old, edits={"run": {"managed_as": "base"}})),
        ("base-kept", "file-lost", _base(old, afterwards=removing(file))),
        ("base-kept", "file-cut", _base(old, afterwards=lambda files: files.update({file: b""}))),
        ("base-full", "a-delta", valid("", "", old, **on_base(old, {KEY: Delta(["weight"])}, path="../old"))),
    ):
        yield WriterCase(rule, variant, trained, base=replace(base, outcome="invalid"))
