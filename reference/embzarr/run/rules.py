"""A manager's rules of retention, as a user passes them."""

import difflib
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from embzarr.errors import UsageError
from embzarr.format.root import check_step
from embzarr.format.run import Best
from embzarr.format.tagged import check_text

_NEARLY = 0.8


class Inherited(Enum):
    """Stands for a rule that was not passed."""

    INHERITED = "INHERITED"

    def __repr__(self) -> str:
        return self.value


INHERITED = Inherited.INHERITED


def passed_rules(keep_last: Any, keep_every: Any, keep_best: Any) -> dict[str, Any]:
    """By the names of `Retention`'s fields."""
    rules = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
    return {name: _checked(name, value) for name, value in rules.items() if value is not INHERITED}


def _checked(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name != "keep_best":
        return at_least_1(value, name)
    is_triple = isinstance(value, tuple | list) and len(value) == 3
    if not is_triple or not isinstance(value[0], str) or value[1] not in ("min", "max"):
        raise UsageError(f'keep_best must be like ("loss", "min", 2), not {value!r}')
    key = check_text(value[0], "the name in keep_best")
    return Best(key, value[1], at_least_1(value[2], "the count in keep_best"))


def at_least_1(value: Any, name: str) -> int:
    if not (number := check_step(value, name)):
        raise UsageError(f"{name} must be at least 1")
    return number


def slip_in(best: Best, metadata: Mapping[Any, Any]) -> str | None:
    """What the metadata has in place of the number that `keep_best` names, if that looks like a slip."""
    if best.name in metadata:
        value = metadata[best.name]
        return (
            None if value is None or best.score(metadata) is not None else f"a {type(value).__name__} there"
        )
    for key, value in metadata.items():
        if _is_near(str(key), best.name):
            return repr(key)
        for inner in value if isinstance(value, Mapping) else ():
            if inner == best.name or _is_near(f"{key}{inner}", best.name):
                return f"{inner!r} inside {key!r}"
    return None


def _is_near(key: str, name: str) -> bool:
    """Not so `val_loss` and `train_loss`, or `ndcg@5` and `ndcg@10`."""
    ours, theirs = (re.sub(r"[\W_]", "", text.casefold()) for text in (key, name))
    if not ours or re.findall(r"\d+", key) != re.findall(r"\d+", name):
        return False
    return sorted(ours) == sorted(theirs) or bool(difflib.get_close_matches(ours, [theirs], cutoff=_NEARLY))
