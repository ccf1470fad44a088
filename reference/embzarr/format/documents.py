"""JSON documents: text that every parser reads alike, its schemas, and the `zarr.json` envelope."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jsonschema_rs
import numpy as np

from embzarr.errors import InvalidCheckpointError, UnsupportedError, raise_first
from embzarr.format.rules import MAX_JSON_DEPTH, MAX_JSON_ITEMS, MAX_MANIFEST_BYTES, Rule, broken

MANIFEST_NAME = "zarr.json"
MAJOR, MINOR = 1, 2
VERSION = f"{MAJOR}.{MINOR}"
BEFORE_1_2 = ("1.0", "1.1")

Json = dict[str, Any]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def group_bytes(manifest: Json | None = None) -> bytes:
    attributes = {} if manifest is None else {"embzarr": manifest}
    return dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def manifest_in(document: Any) -> Any:
    """The unchecked value of `attributes.embzarr`, or None."""
    attributes = document.get("attributes") if isinstance(document, dict) else None
    return attributes.get("embzarr") if isinstance(attributes, dict) else None


_NEW_IN_1_1 = {
    "run": ("created", "writer", "source", "base", "spent", "managed_base_as", "resumed_from", "abandoned"),
    "table": ("ids", "delta"),
    "dense-entry": ("delta",),
}
_NEW_IN_1_2 = {
    "run": ("run_id", "retention", "damaged", "not_finite", "archive", "lost"),
    "table": ("follows", "columns"),
    "dense-entry": ("follows",),
}
_MEMBERS_NEW_IN_1_2 = {
    "ids": ("length", "count"),
    "delta": ("base_rows", "spliced", "weights_differ"),
    "source": ("sha256", "operation"),
}


def _drop_later_fields(manifest: Any, schema: str, version: str) -> None:
    """In an earlier format these names were free, so they may hold anything and mean nothing."""
    if not isinstance(manifest, dict) or version not in BEFORE_1_2:
        return
    for name in _NEW_IN_1_2.get(schema, ()):
        manifest.pop(name, None)
    for name, later in _MEMBERS_NEW_IN_1_2.items():
        if isinstance(members := manifest.get(name), dict):
            manifest[name] = {key: value for key, value in members.items() if key not in later}
    if version == "1.1":
        return
    for name in _NEW_IN_1_1.get(schema, ()):
        manifest.pop(name, None)
    if schema.endswith("-index") and isinstance(items := manifest.get("entries"), list):
        for item in items:
            if isinstance(item, dict):
                item.pop("required_features", None)


def parse_group(
    data: bytes, schema: str, known_features: Iterable[str] | None = None, version: str = VERSION
) -> Json:
    document = loads(data)
    _drop_later_fields(manifest_in(document), schema, version)
    if known_features is not None:
        check_features(manifest_in(document), known_features)
    check_schema(document, schema, len(data), version if version in BEFORE_1_2 else VERSION)
    manifest: Json = manifest_in(document)
    return manifest


def check_features(manifest: Any, known: Iterable[str]) -> None:
    """Runs before the schema, since a feature may change what the rest of the manifest looks like."""
    listed = manifest.get("required_features") if isinstance(manifest, dict) else None
    if isinstance(listed, list) and (unknown := {f for f in listed if isinstance(f, str)} - set(known)):
        raise lacks_features(unknown, "$.attributes.embzarr.required_features")


def lacks_features(unknown: Iterable[str], json_path: str | None = None) -> UnsupportedError:
    return UnsupportedError(
        f"needs features that this release lacks ({', '.join(sorted(unknown))[:200]}); upgrade embzarr",
        rule=Rule.FEATURE_KNOWN,
        json_path=json_path,
    )


def integers(values: Iterable[float]) -> tuple[int, ...]:
    """JSON Schema takes 8.0 for an integer, so a checked field may still hold a float."""
    return tuple(map(int, values))


_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))


def dumps(document: object) -> bytes:
    # No whitespace at all, so that every byte of the root, which no digest covers, means something.
    data = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    _check_limits(data)
    return data


def loads(data: bytes) -> Any:
    _check_limits(data)
    try:
        document = _decode(data.decode())
        if _SURROGATE_ESCAPE.search(data):
            json.dumps(document, ensure_ascii=False).encode()  # raises if a surrogate has no partner
    except ValueError as error:
        raise broken(Rule.JSON_SYNTAX, f"not strict UTF-8 JSON: {error}") from None
    return document


def _decode(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except ValueError:  # perhaps only Python's limit on an integer's digits, which JSON does not have
        return _LONG_INTEGER_DECODER.decode(text)


def check_manifest_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise broken(Rule.LIMIT_SIZE, f"a manifest may have at most {MAX_MANIFEST_BYTES:,} bytes")


def _check_limits(data: bytes) -> None:
    """Measure the text before parsing it, as a parser needs many times its size in memory."""
    check_manifest_size(len(data))
    if len(data) <= MAX_JSON_ITEMS and data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    in_string, depth, items = False, 0, 0
    for start in range(0, len(structure), 2**20):
        marks = np.frombuffer(structure[start : start + 2**20], np.uint8)
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        opens = ((marks == ord("[")) | (marks == ord("{"))) & ~quoted
        closes = ((marks == ord("]")) | (marks == ord("}"))) & ~quoted
        depths = depth + np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32)
        items += int(np.count_nonzero(opens | ((marks == ord(",")) & ~quoted)))
        if depths.max() > MAX_JSON_DEPTH:
            raise broken(Rule.LIMIT_DEPTH, f"JSON may nest at most {MAX_JSON_DEPTH} deep")
        if items > MAX_JSON_ITEMS:
            raise broken(Rule.LIMIT_COUNT, f"a manifest may have at most {MAX_JSON_ITEMS:,} items")
        in_string, depth = bool(quoted[-1]), int(depths[-1])


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(key for key, kept in zip(keys, [*result, None], strict=False) if key != kept)
        raise broken(Rule.JSON_UNIQUE_KEYS, f"the key {repeated!r} appears twice in one object")
    return result


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _integer(digits: str) -> float:
    """One that no float64 holds becomes an infinity, which every field that the format reads refuses."""
    return int(digits) if len(digits) <= 310 else float(digits)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
_LONG_INTEGER_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_constant=_constant, parse_int=_integer
)

PLAIN_GROUP = group_bytes()

_MAX_REPORTED = 20
_SMALL_DOCUMENT_BYTES = 2**20


def bundled(name: str) -> Path:
    """A top-level file or folder of the repository that the wheel also carries."""
    package = Path(__file__).resolve().parent.parent
    in_checkout = package.parent.parent / name
    return in_checkout if package.parent.name == "reference" else package / "_bundled" / name


@cache
def _validator(schema: str, version: str) -> Any:
    folder = bundled("schema") / version
    common, own = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("common", schema))
    registry = jsonschema_rs.Registry([(common["$id"], common)])
    return jsonschema_rs.Draft202012Validator(own, registry=registry, mask="the value")


def fits_schema(document: Any, schema: str) -> bool:
    return bool(_validator(schema, VERSION).is_valid(document))


def check_schema(document: Any, schema: str, size: int = 0, version: str = VERSION) -> None:
    """`size` is the document's length in bytes."""
    validator = _validator(schema, version)
    if validator.is_valid(document):
        return
    errors = []
    if size <= _SMALL_DOCUMENT_BYTES:
        errors = validator.iter_errors(document)
    else:  # `iter_errors` builds all errors at once, which for a huge document would take gigabytes
        try:
            validator.validate(document)
        except jsonschema_rs.ValidationError as first:
            errors = [first]
    raise_first(
        InvalidCheckpointError(
            error.message[:300],
            rule=_rule(schema, error.instance_path, error.schema_path),
            json_path="$" + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error.instance_path),
        )
        for error in itertools.islice(errors, _MAX_REPORTED)
    )


def _rule(schema: str, instance_path: Sequence[str | int], schema_path: Sequence[str | int]) -> Rule:
    if "limited" in "".join(map(str, schema_path[-2:])):
        return Rule.LIMIT_COUNT
    if "folder" in schema_path[-2:]:
        return Rule.NAME_SAFE
    if schema == "array" and list(instance_path[:1]) != ["attributes"]:
        return Rule.ZARR_PROFILE
    return Rule.MANIFEST_SCHEMA
