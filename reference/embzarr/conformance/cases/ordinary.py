"""Content as real runs hold it: thousands of rows, long ids, large patches, and many arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from embzarr.conformance.cases.case import ReaderCase, valid
from embzarr.conformance.cases.content import (
    Json,
    basic,
    bits_of,
    checkpoint,
    from_bits,
    ids,
    optimizer,
    random,
    sorted_id_map,
    table,
)
from embzarr.conformance.cases.deltas import KEY, SUM, before, on_base
from embzarr.conformance.cases.encoder import Delta, Splice
from embzarr.conformance.cases.extended_deltas import all_spliced, extended, first_rows

_FILES: Json = {"file": (1024, None), "chunk": (256, None)}
_LARGE_FILES: Json = {"file": (2**15, None), "chunk": (2**12, None)}
_MANY = 70_000
"""More than 16 bits can count."""


def _urls(numbers: Sequence[int]) -> list[Any]:
    """A thousand take more than 64 KiB."""
    return [f"https://shop.example/caf\xe9/{n % 13}/{'item-' * (n % 17)}{n * 7919 % 10**6}" for n in numbers]


def _hashes(count: int) -> list[int]:
    return list(bits_of(random("int64", (count,), "hashes")).view("<i8").tolist())


def _with_ids(given: Sequence[Any], stride: int, **fields: Any) -> Json:
    shape = len(given), 2
    fields = {"ids": ids(given, stride), "optimizer": optimizer("rowwise_adagrad", shape)} | fields
    return checkpoint(table("user", shape, **fields))


def valid_contents() -> Iterator[ReaderCase]:
    urls = _urls(range(1200))
    case = valid("ids-offsets", "a-catalogue", _with_ids(urls, 35), version="1.1", **_LARGE_FILES)
    yield replace(case, absent_ids={KEY: [urls[5] + "0", urls[1100][:-1]]})

    # Each pair differs only in its last byte.
    long = ["x" * (length - 1) + last for length in (256, 4097, 2**16) for last in "ab"]
    case = valid("ids-offsets", "long-ids", _with_ids(long, 2), version="1.1", **_LARGE_FILES)
    yield replace(case, absent_ids={KEY: ["x" * 255, "x" * 4096 + "c", "x" * (2**16 - 1) + "c"]})


def cases() -> Iterator[ReaderCase]:
    yield from valid_contents()
    tables = [table(f"t{number}", (number, 3)) for number in range(1, 25)]
    trained = table("user", (1500, 16), optimizer=optimizer("adam", (1500, 16)))
    yield valid("read-values", "a-model", checkpoint(trained, *tables), file=(128, None), chunk=(8, None))
    yield from _large_deltas()
    yield from _many_arrays()


def _large_deltas() -> Iterator[ReaderCase]:
    *known, unknown = _hashes(_MANY + 1)
    content = _with_ids(known, 200, optimizer=None)
    inherited = [f"ids/{name}" for name in content["tables"][0]["ids"]["arrays"]]
    deltas = {KEY: Delta(inherited, ["weight"], [row for row in range(_MANY) if row % 19])}
    case = valid("patch-rows", "many-rows", content, **on_base(content, deltas), **_LARGE_FILES)
    yield replace(case, absent_ids={KEY: [unknown]})

    one_run = {
        KEY: Delta(
            [*inherited[1:], "weight"], spliced=[Splice("ids/values", "ids/values", [[_MANY, 0, 0]], [])]
        )
    }
    yield valid("splice-runs", "a-long-run", content, **extended(content, one_run, content), **_LARGE_FILES)

    # A day of a catalogue: some ids go, some are replaced, and the table grows for new ones.
    then, now = _urls(range(1200)), _urls(range(1400))
    now[3:1200:7] = _urls(range(2000, 2171))
    now[5:1200:90] = [None] * 14
    content = _with_ids([*now, *[None] * 100], 37, columns={"count": random("int64", (1500,), "count")})
    rows = [*range(0, 1200, 3), *range(1200, 1500)]
    spliced = all_spliced("ids", content["tables"][0]["ids"], old_ids := ids(then, 35))
    deltas = {KEY: Delta((), ["weight", SUM], rows, 1200, spliced)}
    older = first_rows(before(content, deltas), 1200)
    older["tables"][0] |= {"ids": old_ids, "columns": {}}
    for variant, version in {"a-day-of-a-catalogue": "1.2", "a-day-of-a-catalogue-in-1.10": "1.10"}.items():
        layout = extended(content, deltas, older) | _FILES | {"version": version, "chunk": (64, None)}
        yield replace(valid("splice-runs", variant, content, **layout), absent_ids={KEY: then[3:6:2]})


def _many_arrays() -> Iterator[ReaderCase]:
    """As text, 10 comes before 2."""
    slots = {f"moment_{number}": random("float32", (9, 4), str(number)) for number in range(12)}
    content = basic(optimizer=optimizer("custom", (), slots=slots))
    deltas = {KEY: Delta((), [*(f"optimizer/{name}" for name in slots), "weight"], (1, 5, 6))}
    yield valid("delta-arrays", "many-patched-arrays", content, **on_base(content, deltas))

    old_map, new_map = sorted_id_map(first_ids=(1, 2, 3)), sorted_id_map()
    for number in range(10):
        old_map["arrays"][f"extra_{number}"] = from_bits("int64", range(9))
        new_map["arrays"][f"extra_{number}"] = from_bits("int64", [*range(number, number + 8), 50 + number])
    content, deltas = basic(id_map=new_map), {KEY: Delta(spliced=all_spliced("id_map", new_map, old_map))}
    layout = extended(content, deltas, before(basic(id_map=old_map), deltas))
    yield valid("splice-runs", "many-spliced-arrays", content, **layout)
