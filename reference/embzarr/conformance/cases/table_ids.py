"""Tables with an id for each row, from format 1.1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import USER, ReaderCase, edited, invalid, valid
from embzarr.conformance.cases.content import (
    Json,
    basic,
    checkpoint,
    ids,
    key_of,
    quantized_table,
    sorted_id_map,
    table,
)
from embzarr.conformance.cases.encoder import DROP

SAME_KEY = "a" * 23, "makeockcgmeicgogiagmcec", "kkciacgcmmkkcaccekaaaee"
_NUMBERS = [7, -(2**63), 2**63 - 1, 0, -1, 2**53 + 1, 2**53, 3, 5]
_STRINGS = ["007", "7", "", "a\0", "a", "\ufeffa", "\xe9", "e\u0301", "\U0001f3ac"]
_PLAIN = list("abcdefghi")


def _case(rule: str, variant: str, content: Json, absent: list[Any]) -> ReaderCase:
    return replace(valid(rule, variant, content, version="1.1"), absent_ids={key_of("user"): absent})


def valid_contents() -> Iterator[ReaderCase]:
    yield _case("ids-index", "integers", basic(ids=ids(_NUMBERS)), [1, 4, 2**63 - 2, -(2**63) + 1])
    yield _case("ids-utf8", "exact-strings", basic(ids=ids(_STRINGS)), ["07", " 7", "a\0\0", "e"])
    for stride in (1, 2, 100):
        sharing = ids([SAME_KEY[1], *_PLAIN[:7], SAME_KEY[0]], stride)
        yield _case("ids-unique", f"shared-key-stride-{stride}", basic(ids=sharing), [SAME_KEY[2]])
    yield _case("ids-offsets", "no-rows", checkpoint(table("user", (0, 4), ids=ids([]))), [0])
    yield _case("ids-offsets", "no-bytes", checkpoint(table("user", (1, 4), ids=ids([""]))), ["a"])
    yield _case(
        "ids-table", "quantized", checkpoint(quantized_table("user", 9, 4, 8) | {"ids": ids(_PLAIN)}), []
    )


def cases() -> Iterator[ReaderCase]:
    yield from valid_contents()
    yield from _invalid_arrays()
    yield from _invalid_manifests()


def _invalid_arrays() -> Iterator[ReaderCase]:
    def fault(rule: str, variant: str, array: str, record: Json) -> ReaderCase:
        return invalid(rule, variant, f"{USER}/ids/{array}", None, basic(ids=record), version="1.1")

    rising, rows = list(range(10, 19)), list(range(9))
    yield fault("ids-offsets", "not-from-zero", "offsets", ids(_PLAIN, offsets=[1, *range(1, 10)]))
    yield fault("ids-offsets", "short-of-the-end", "offsets", ids(_PLAIN, offsets=[*rows, 8]))
    yield fault("ids-offsets", "falling", "offsets", ids(_PLAIN, offsets=[0, 2, 1, *range(3, 10)]))
    yield fault("ids-offsets", "past-the-end", "offsets", ids(_PLAIN, offsets=[0, 2**62, *range(2, 10)]))
    for variant, data in (("stray-byte", b"\xff"), ("surrogate", b"\xed\xa0\x80"), ("overlong", b"\xc0\xaf")):
        yield fault("ids-utf8", variant, "bytes", ids([data, *_PLAIN[1:]]))
    yield fault("ids-utf8", "character-across-two-ids", "bytes", ids([b"\xc3", b"\xa9", *_PLAIN[2:]]))
    yield fault("ids-unique", "integers", "values", ids([*rising[:8], 12]))
    yield fault("ids-unique", "strings", "bytes", ids([*_PLAIN[:8], "c"]))
    yield fault("ids-unique", "around-a-shared-key", "bytes", ids([*SAME_KEY[:2], *_PLAIN[:6], SAME_KEY[0]]))
    yield fault("ids-index", "swapped-rows", "rows", ids(rising, rows=[1, 0, *rows[2:]]))
    yield fault("ids-index", "row-past-the-end", "rows", ids(rising, rows=[*rows[:8], 9]))
    yield fault("ids-index", "another-key", "rows", ids(rising, keys=[*rising[:8], 19], fences=[10, 14, 19]))
    yield fault(
        "ids-index",
        "unsorted",
        "keys",
        ids(rising, keys=[10, 12, 11, *rising[3:]], rows=[0, 2, 1, *rows[3:]]),
    )
    yield fault("ids-index", "another-fence", "fences", ids(rising, fences=[10, 15, 18]))
    yield fault("ids-digest", "integers", "values", ids(rising) | {"sha256": "0" * 64})
    yield fault("ids-digest", "strings", "bytes", ids(_PLAIN) | {"sha256": ids(_PLAIN[::-1])["sha256"]})


def _invalid_manifests() -> Iterator[ReaderCase]:
    content, layout = basic(ids=ids(_PLAIN)), {"version": "1.1"}
    both = basic(ids=ids(_NUMBERS), id_map=sorted_id_map())
    yield invalid("ids-table", "beside-an-id-map", f"{USER}/zarr.json", "ids", both, **layout)
    yield edited("manifest-schema", "ids-of-another-type", USER, {"ids.type": "uuid"}, "", content, **layout)
    yield edited("manifest-schema", "ids-with-no-stride", USER, {"ids.stride": 0}, "", content, **layout)
    yield edited("manifest-schema", "ids-with-no-length", USER, {"ids.bytes": DROP}, "ids", content, **layout)
    yield edited(
        "entry-children", "no-keys", USER, {"children.ids/keys": DROP}, "children", content, **layout
    )
    file = f"{USER}/ids/bytes/c.0"
    yield invalid("file-present", "of-ids", file, None, content, afterwards=lambda f: f.pop(file), **layout)
