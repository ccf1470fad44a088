"""Entries whose first axis follows the ids of a table, from format 1.2."""

from collections.abc import Iterator, Sequence
from typing import Any

from embzarr.conformance.cases.case import ReaderCase, invalid, manifest_file, valid
from embzarr.conformance.cases.content import Json, checkpoint, dense, ids, key_of, optimizer, table
from embzarr.conformance.cases.deltas import KEY, on_base
from embzarr.conformance.cases.encoder import Delta

_RULE = "ids-follows"
_V1_2: Json = {"version": "1.2"}
_NUMBERS = range(10, 19)


def _leader(given: Sequence[Any] = _NUMBERS, **fields: Any) -> Json:
    return table("user", ids=ids(given), **fields)


def _second(given: Sequence[Any] = _NUMBERS, follows: str = KEY) -> Json:
    """Its stride is not the leader's, as only their digests have to agree."""
    return table("second", (len(given), 2), ids=ids(given, stride=3), follows=follows)


def _bias(shape: Sequence[int] = (9,), follows: Any = KEY, **fields: Any) -> Json:
    return dense("bias", shape, follows=follows, **fields)


def _in_state(rows: int = 9) -> Json:
    values = {"ema": {"$tensor": {"key": "state:ema"}}}
    entries = [dense("state:ema", (rows, 4), follows=KEY)]
    return {"world_size": 1, "values": values, "rank_values": {}, "entries": entries}


def valid_contents() -> Iterator[ReaderCase]:
    trained, gaps = _bias(optimizer=optimizer("adagrad", (9,))), [None, "a", None, "b", *[None] * 5]
    for variant, content in {
        "dense-entries": checkpoint(_leader(), dense=[trained, dense("output", (9, 2, 3), follows=KEY)]),
        "a-table-before-its-leader": checkpoint(_second(), _leader()),
        "a-state-entry": checkpoint(_leader(), state=_in_state()),
        "strings-with-spare-rows": checkpoint(_leader(gaps), _second(gaps), dense=[_bias()]),
    }.items():
        yield valid(_RULE, variant, content, **_V1_2)


def cases() -> Iterator[ReaderCase]:
    yield from valid_contents()
    content = checkpoint(_leader(), _second(), dense=[_bias()])
    of_ids = [f"ids/{name}" for name in _leader()["ids"]["arrays"]]
    deltas = {key: Delta(of_ids, ["weight"], [5]) for key in (KEY, key_of("second"))}
    yield valid(_RULE, "in-a-delta", content, **on_base(content, deltas) | _V1_2)
    yield from _invalid()


def _invalid() -> Iterator[ReaderCase]:
    def fault(variant: str, node: str, content: Json, rule: str = _RULE, **layout: Any) -> ReaderCase:
        return invalid(rule, variant, manifest_file(node), "follows", content, **layout | _V1_2)

    def of_bias(variant: str, bias: Json, *tables: Json, rule: str = _RULE) -> ReaderCase:
        return fault(variant, "dense/bias", checkpoint(*tables, dense=[bias]), rule)

    yield of_bias("no-such-table", _bias(follows="gone"), _leader())
    yield of_bias("a-short-name", _bias(follows="user"), _leader())
    yield of_bias("an-alias", _bias(follows="tied"), _leader(aliases=["tied"]))
    yield of_bias("a-leader-with-no-ids", _bias(), table("user"))
    yield of_bias("a-leader-that-follows", _bias(follows=key_of("second")), _leader(), _second())
    yield of_bias("another-length", _bias((8,)), _leader())
    yield of_bias("only-the-rows-with-ids", _bias((5,)), _leader([*range(5), *[None] * 4]))
    yield of_bias("a-scalar", _bias(()), _leader())
    yield of_bias("follows-a-number", _bias(follows=7), _leader(), rule="manifest-schema")
    two_dense = checkpoint(_leader(), dense=[_bias(follows="other"), dense("other", (9, 4))])
    yield fault("a-dense-leader", "dense/bias", two_dense)
    yield fault("a-state-entry-of-another-length", "state/n-0", checkpoint(_leader(), state=_in_state(8)))
    for variant, second in {
        "itself": _second(follows=key_of("second")),
        "a-table-with-no-ids": table("second", follows=KEY),
        "a-table-with-ids-in-another-order": _second(_NUMBERS[::-1]),
        "a-table-with-further-spare-rows": _second([*_NUMBERS, None]),
    }.items():
        yield fault(variant, "tables/second", checkpoint(_leader(), second))

    undeclared: Json = {"dense/bias": {"required_features": []}}
    content = checkpoint(_leader(), dense=[_bias()])
    yield invalid(
        "feature-declared",
        "follows",
        manifest_file("dense/bias"),
        "required_features",
        content,
        edits=undeclared,
        **_V1_2,
    )

    # A delta says by itself which entries there are.
    alone, older = checkpoint(dense=[_bias()]), checkpoint(_leader(), dense=[_bias()])
    layout = on_base(alone, {"bias": Delta(["value"])}, older)
    yield fault("a-leader-only-in-the-base", "dense/bias", alone, **layout)
