"""Python values to and from tagged JSON (section 2)."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import RuleError, require

MAX_SAFE_INTEGER = 2**53 - 1


def tag(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case None | bool() | str():
            return value
        case int():
            require(abs(value) < 10**4000, "json-tagged", "an integer has more than 4,000 digits")
            return value if abs(value) <= MAX_SAFE_INTEGER else {"$int": str(value)}
        case float():
            return value if math.isfinite(value) else {"$float": str(value)}
        case list():
            return [tag(item) for item in value]
        case tuple():
            return {"$tuple": [tag(item) for item in value]}
        case Counter():
            return {"$counter": _pairs(value)}
        case Mapping() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return tag_members(value)
        case Mapping():
            return {"$map": _pairs(value)}
    raise RuleError("json-tagged", f"a {type(value).__name__} has no tagged form")


def _pairs(mapping: Mapping[Any, object]) -> list[list[object]]:
    require(not any(map(_holds_nan, mapping)), "json-tagged", "a key is or holds NaN")
    return [[tag(key), tag(item)] for key, item in mapping.items()]


def _holds_nan(key: object) -> bool:
    return any(map(_holds_nan, key)) if isinstance(key, tuple) else key != key


def tag_members(members: Mapping[str, object]) -> dict[str, object]:
    """For objects such as `hyperparameters`, whose values are tagged but whose names are not."""
    return {name: tag(value) for name, value in members.items()}


def untag(value: object) -> Any:
    match value:
        case {"$float": str(text)}:
            return float(text)
        case {"$int": str(digits)}:
            return int(digits)
        case {"$tuple": list(items)}:
            return tuple(untag(item) for item in items)
        case {"$map": list(pairs)}:
            return {untag(key): untag(item) for key, item in pairs}
        case {"$counter": list(pairs)}:
            return Counter(untag({"$map": pairs}))
        case dict():
            return untag_members(value)
        case list():
            return [untag(item) for item in value]
    return value


def untag_members(members: Mapping[str, object]) -> dict[str, object]:
    return {name: untag(value) for name, value in members.items()}
