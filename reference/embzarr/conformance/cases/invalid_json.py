"""Faults in JSON text and in tagged values."""

from collections.abc import Callable, Iterator

from embzarr.conformance.cases.case import USER, WEIGHT, ReaderCase, edited, invalid, manifest_file
from embzarr.conformance.cases.valid_layouts import nested


def _replacing(old: bytes, new: bytes) -> Callable[[bytes], bytes]:
    return lambda text: text.replace(old, new, 1)


def _retyped(rule: str, variant: str, node: str, change: Callable[[bytes], bytes]) -> ReaderCase:
    return invalid(rule, variant, manifest_file(node), retype={node: change})


def _with_many_items(text: bytes) -> bytes:
    return text.replace(b'"embzarr":', b'"many":[' + b"0," * 2**22 + b'0],"embzarr":')


def cases() -> Iterator[ReaderCase]:
    rule = "json-syntax"
    yield _retyped(rule, "empty-root", "", lambda _: b"")
    yield _retyped(rule, "cut-short", USER, lambda text: text[:-1])
    yield _retyped(rule, "two-texts", "tables", lambda text: text + b"{}")
    yield _retyped(rule, "byte-order-mark", "", lambda text: b"\xef\xbb\xbf" + text)
    yield _retyped(rule, "utf-16", "run", lambda text: text.decode().encode("utf-16-le"))
    yield _retyped(rule, "trailing-comma", WEIGHT, lambda text: text[:-1] + b",}")
    for variant, value in {
        "not-utf-8": b'"\xff"',
        "nan-literal": b"NaN",
        "infinity-literal": b"-Infinity",
        "unpaired-surrogate": b'"\\ud83d"',
        "raw-newline-in-a-string": b'"\n"',
    }.items():
        yield _retyped(rule, variant, "run", _replacing(b'"a"', value))

    rule = "json-unique-keys"
    yield _retyped(rule, "other-value", "run", _replacing(b'"step":', b'"step":1,"step":'))
    yield _retyped(rule, "same-value", WEIGHT, _replacing(b"{", b'{"zarr_format":3,'))
    yield _retyped(rule, "spelled-with-an-escape", "run", _replacing(b'"run":', b'"r\\u0075n":1,"run":'))

    rule = "json-tagged"
    for variant, tagged in {
        "unknown-tag": {"$set": []},
        "tag-beside-another-key": {"$float": "inf", "unit": "s"},
        "finite-float": {"$float": "1.5"},
        "int-not-a-string": {"$int": 5},
        "int-with-a-plus": {"$int": "+5"},
        "int-of-4001-digits": {"$int": "9" * 4001},
        "tuple-not-a-list": {"$tuple": "ab"},
        "map-item-not-a-pair": {"$map": [[1]]},
        "map-key-twice": {"$map": [[1, "a"], [1, "b"]]},
        "map-key-is-a-list": {"$map": [[[1], "a"]]},
        "map-key-holds-a-list": {"$map": [[{"$tuple": [[1]]}, "a"]]},
        "map-key-is-nan": {"$map": [[{"$float": "nan"}, "a"]]},
        "map-key-holds-nan": {"$map": [[{"$tuple": [{"$float": "nan"}]}, "a"]]},
        "map-keys-1-and-true": {"$map": [[1, "a"], [True, "b"]]},
        "map-keys-equal-in-value": {"$map": [[1.0, "a"], [{"$int": "01"}, "b"]]},
        "counter-key-twice": {"$counter": [[1, 1], [1, 2]]},
        "bare-integer-past-2-to-the-53": -(2**53),
    }.items():
        yield edited(rule, variant, "run", {"metadata": {"deep": [tagged]}})
    for variant, value in {
        "number-past-float64": b"1e999",
        "bare-integer-of-5000-digits": b"9" * 5000,
    }.items():
        yield invalid(rule, variant, "run/zarr.json", "metadata", retype={"run": _replacing(b'"a"', value)})
    yield edited(rule, "metadata-not-a-mapping", "run", {"metadata": {"$tuple": []}})
    yield edited(rule, "in-extra-state", "run", {"extra_state": {"a": {"$set": []}}})
    yield edited(rule, "in-a-hyperparameter", USER, {"optimizer.hyperparameters": {"lr": {"$float": "big"}}})

    yield _retyped("limit-size", "one-byte-over", "", lambda text: text.ljust(2**26 + 1))
    too_deep = {"run": {"$.attributes.deep": nested(63)}}
    yield invalid("limit-depth", "65-deep", "run/zarr.json", edits=too_deep)
    yield _retyped("limit-count", "too-many-items", "", _with_many_items)
