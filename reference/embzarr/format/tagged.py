"""Python values to and from JSON, with tags for what JSON would lose."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from embzarr.errors import UsageError
from embzarr.format.rules import MAX_JSON_DEPTH, MAX_SAFE_INTEGER, Rule, broken

_MAX_DIGITS = 4000
_INTEGER = re.compile(rf"-?[0-9]{{1,{_MAX_DIGITS}}}")
_TOO_LARGE = 10**_MAX_DIGITS
_MAPPINGS: dict[str, type[dict[Any, Any]]] = {"$map": dict, "$counter": Counter}


@dataclass(frozen=True)
class Tagged:
    """A value under one of the further tags that only a job's state may have."""

    tag: str
    body: Any


Extension = Callable[[str, Any], Tagged | None]
"""Takes a further tag and its decoded body, and returns None if it is malformed."""


def encode(value: object, where: str, depth: int = 0) -> Any:
    """`where` names the value in errors."""
    if depth > MAX_JSON_DEPTH:  # the exact limit is checked on the whole manifest
        raise UsageError(f"{where[:200]} is nested too deeply, or contains itself", rule=Rule.LIMIT_DEPTH)
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return check_text(value, where)
    if isinstance(value, int):
        if abs(value) >= _TOO_LARGE:
            raise UsageError(f"{where} has more than {_MAX_DIGITS} digits")
        return int(value) if abs(value) <= MAX_SAFE_INTEGER else {"$int": str(int(value))}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, Tagged):
        return {value.tag: encode(value.body, where, depth + 1)}
    if isinstance(value, list):
        return [encode(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"$tuple": encode(list(value), where, depth + 1)}
    if isinstance(value, Mapping):
        tag = "$counter" if isinstance(value, Counter) else "$map"
        if tag == "$map" and all(isinstance(key, str) and not key.startswith("$") for key in value):
            return encode_each(value, where, depth)
        pairs = [
            [encode(key, f"a key of {where}", depth + 3), encode(item, f"{where}[{key!r}]", depth + 3)]
            for key, item in value.items()
        ]
        if any(map(_holds_nan, value)):
            raise UsageError(f"a key of {where} is or holds NaN, which equals nothing", rule=Rule.JSON_TAGGED)
        return {tag: pairs}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which JSON cannot hold; "
        "use None, bool, int, float, str, list, tuple or dict (tensors and arrays have .tolist())"
    )


def encode_each(values: Mapping[str, object], where: str, depth: int = 0) -> dict[str, Any]:
    """Encode the values of an object whose keys are names, and so never tags."""
    return {
        check_text(key, f"a key of {where}"): encode(item, f"{where}[{key!r}]", depth + 1)
        for key, item in values.items()
    }


def check_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{where} must be a string, not {text!r}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where} is not valid Unicode: {text!r}") from None
    return text


def decode(value: Any, field: str, extension: Extension | None = None) -> Any:
    if isinstance(value, list):
        return [decode(item, field, extension) for item in value]
    if not isinstance(value, dict):
        if type(value) is int and abs(value) > MAX_SAFE_INTEGER:
            raise broken(Rule.JSON_TAGGED, "an integer past 2**53 - 1 must be written as $int", field)
        if type(value) is float and not math.isfinite(value):
            raise broken(Rule.JSON_TAGGED, "a number is too large for a float64", field)
        return value
    if not any(key.startswith("$") for key in value):
        return {key: decode(item, field, extension) for key, item in value.items()}
    tag, body = next(iter(value.items())) if len(value) == 1 else ("", None)
    if tag == "$float" and body in ("inf", "-inf", "nan"):
        return float(body)
    if tag == "$int" and isinstance(body, str) and _INTEGER.fullmatch(body):
        return int(body)
    if tag == "$tuple" and isinstance(body, list):
        return tuple(decode(body, field, extension))
    if tag in _MAPPINGS and isinstance(body, list) and all(isinstance(p, list) and len(p) == 2 for p in body):
        try:
            pairs = {decode(key, field): decode(item, field, extension) for key, item in body}
            if len(pairs) == len(body) and not any(map(_holds_nan, pairs)):
                return _MAPPINGS[tag](pairs)
        except TypeError:  # a list or an object as a key
            pass
    if extension and (further := extension(tag, decode(body, field, extension))):
        return further
    raise broken(Rule.JSON_TAGGED, f"malformed tagged value {str(value)[:80]}", field)


def _holds_nan(key: object) -> bool:
    return any(map(_holds_nan, key)) if isinstance(key, tuple) else key != key


def decode_each(values: Mapping[str, Any], field: str) -> dict[str, Any]:
    return {key: decode(item, field) for key, item in values.items()}


def fingerprint(value: Any) -> bytes:
    """The same for equal values, whatever the order of their dicts, and NaN included."""
    return hashlib.sha256(repr(_ordered(value)).encode()).digest()


def _ordered(value: Any) -> Any:
    if isinstance(value, Tagged):
        return Tagged(value.tag, _ordered(value.body))
    if isinstance(value, Mapping):
        return {"items": sorted((repr(key), _ordered(item)) for key, item in value.items())}
    return type(value)(map(_ordered, value)) if isinstance(value, list | tuple) else value
