"""Compare a case's content with what an adapter made of it. The latter may be any JSON."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from embzarr.conformance.adapter_process import Failure
from embzarr.conformance.cases.content import bits_of
from embzarr.errors import CheckpointError
from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.format.optimizer import same_value

_Check = Callable[[Any, Any, str], None]


def check_checkpoint(
    expected: Json,
    actual: Any,
    sections: Collection[str],
    blocked: Collection[str] = (),
    ignored: Collection[str] = (),
) -> None:
    """Raise a `Failure` at the first difference.

    `blocked` has the keys that must be unsupported, and `ignored` the members of an entry not to compare.
    """
    _record(expected, actual, "checkpoint", step=_plain, metadata=_tagged, extra_state=_tagged_by_name)
    listed = {section: (expected[section], actual.get(section)) for section in sections}
    if "state" in expected:
        state = actual.get("state")
        _record(expected["state"], state, "state", world_size=_plain, values=_plain, rank_values=_plain)
        listed["state.entries"] = expected["state"]["entries"], state.get("entries")
    elif actual.get("state"):
        raise _malformed("state", "none", actual["state"])
    for section, (wanted, entries) in listed.items():
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise _malformed(section, "a list of objects", entries)
        keys = sorted(str(entry.get("key")) for entry in entries)
        _plain(sorted(entry["key"] for entry in wanted), keys, f"the keys of {section}")
        by_key = {str(entry.get("key")): entry for entry in entries}
        for entry in wanted:
            where, found = f"{section}[{entry['key']!r}]", by_key[entry["key"]]
            is_blocked = entry["key"] in blocked
            _plain("unsupported" if is_blocked else "ok", found.get("status", "ok"), f"{where}.status")
            if not is_blocked:
                _entry(entry, found, where, ignored)


def check_array(expected: Json, actual: Any, where: str) -> None:
    _record(expected, actual, where, dtype=_plain, shape=_plain, column_bounds=_plain)
    wanted, found = expected["hex"], actual.get("hex")
    if not isinstance(found, str) or len(found) != len(wanted):
        raise _malformed(f"{where}.hex", f"{len(wanted)} hex digits", found)
    if wanted != (found := found.lower()):
        try:
            ours, theirs = bits_of(expected), bits_of(expected | {"hex": found})
        except ValueError:
            raise _malformed(f"{where}.hex", "hex digits", found) from None
        dtype = expected["dtype"]
        differs = (ours != theirs) & (theirs != (ours > 0)) if dtype == "bool" else ours != theirs
        if not differs.any():  # true may come back as 1
            return
        at = tuple(map(int, np.unravel_index(differs.argmax(), ours.shape)))
        raise Failure(
            f"{where}, element {list(at)}: expected {_shown(ours[at], dtype)}, "
            f"got {_shown(theirs[at], dtype)}; {differs.sum():,} of {differs.size:,} elements differ"
        )


def _shown(bits: Any, dtype: str) -> str:
    """The number, and its bytes as the protocol gives them, which tell NaNs and zeros apart."""
    value = (np.uint32(bits) << 16).view(np.float32) if dtype == "bfloat16" else bits.view(dtype)
    return f"{value!s} (hex {bits.tobytes().hex()})"


def _entry(expected: Json, actual: Json, where: str, ignored: Collection[str]) -> None:
    _record(expected, actual, where, aliases=_names, values=check_array, optimizer=_optimizer)
    if "name" in expected:
        _record(expected, actual, where, name=_plain, features=_list, pooling=_plain)
        _record(expected, actual, where, sharding=_sharding, id_map=_id_map)
    for name, check in {"ids": _ids, "columns": _arrays}.items():
        if name in expected and name not in ignored:
            _record(expected, actual, where, **{name: check})
        elif name not in ignored and actual.get(name):
            raise _malformed(f"{where}.{name}", "none", actual[name])
    if "follows" not in ignored:
        _record(expected, actual, where, follows=_plain)


def _sharding(expected: Json, actual: Any, where: str) -> None:
    _record(expected, actual, where, **dict.fromkeys(expected, _plain))


def _optimizer(expected: Json | None, actual: Any, where: str) -> None:
    if expected is None:
        return _plain(None, actual, where)
    _record(expected, actual, where, kind=_plain, step=_plain, fused=_plain, values=_tagged_by_name)
    return _record(expected, actual, where, hyperparameters=_hyperparameters, slots=_arrays)


def _id_map(expected: Json | None, actual: Any, where: str) -> None:
    if expected is None:
        return _plain(None, actual, where)
    _record(expected, actual, where, scheme=_plain, shard_bounds=_plain, free_id=_tagged)
    return _record(expected, actual, where, parameters=_tagged_by_name, arrays=_arrays)


def _ids(expected: Json, actual: Any, where: str) -> None:
    """The stride, and so the fences, are a writer's to choose."""
    _record(expected, actual, where, type=_plain)
    arrays = _object(actual.get("arrays"), f"{where}.arrays")
    for name in expected["arrays"].keys() - {"keys", "rows", "fences"}:
        check_array(expected["arrays"][name], arrays.get(name), f"{where}.arrays[{name!r}]")


def check_rows(expected: list[int], actual: Any, where: str) -> None:
    _plain(expected, actual, where)


def _hyperparameters(expected: Json, actual: Any, where: str) -> None:
    for name in expected | _object(actual, where):
        wanted, found = expected.get(name), actual.get(name)
        if not (_is_number(wanted) and _is_number(found) and same_value(wanted, found)):
            _tagged(wanted, found, f"{where}[{name!r}]")


def _record(expected: Json, actual: Any, where: str, **checks: _Check) -> None:
    for name, check in checks.items():
        check(expected.get(name), _object(actual, where).get(name), f"{where}.{name}")


def _by_name(expected: Json, actual: Any, where: str, check: _Check) -> None:
    _plain(sorted(expected), sorted(_object(actual, where)), f"the names in {where}")
    for name in expected:
        check(expected[name], actual[name], f"{where}[{name!r}]")


def _arrays(expected: Json, actual: Any, where: str) -> None:
    _by_name(expected, actual, where, check_array)


def _tagged_by_name(expected: Json, actual: Any, where: str) -> None:
    _by_name(expected, {} if actual is None else actual, where, _tagged)


def _tagged(expected: Any, actual: Any, where: str) -> None:
    try:
        found = tagged.decode(actual, where)
    except (CheckpointError, RecursionError):
        raise _malformed(where, "a tagged value", actual) from None
    _plain(tagged.decode(expected, where), found, where)


def _list(expected: list[Any], actual: Any, where: str) -> None:
    _plain(expected, [] if actual is None else actual, where)


def _names(expected: list[str], actual: Any, where: str) -> None:
    _list(sorted(expected), sorted(actual, key=str) if isinstance(actual, list) else actual, where)


def _plain(expected: Any, actual: Any, where: str) -> None:
    """Python's equality, except that true is not 1 and NaN is itself."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        for key in expected:
            _plain(expected[key], actual[key], f"{where}[{key!r}]")
    elif (
        isinstance(expected, list | tuple) and type(actual) is type(expected) and len(actual) == len(expected)
    ):
        for i, item in enumerate(expected):
            _plain(item, actual[i], f"{where}[{i}]")
    else:
        both_nan = expected != expected and actual != actual
        if _is_number(expected) != _is_number(actual) or not (expected == actual or both_nan):
            raise _differs(where, expected, actual)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _object(value: Any, where: str) -> Json:
    if not isinstance(value, dict):
        raise _malformed(where, "an object", value)
    return value


def _differs(where: str, expected: object, actual: object) -> Failure:
    return _malformed(where, repr(expected)[:160], actual)


def _malformed(where: str, expected: str, actual: object) -> Failure:
    return Failure(f"{where}: expected {expected}, got {repr(actual)[:160]}")
