"""The `state` node: a job's named objects as data, each with one value for all ranks or one per rank."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from embzarr.errors import CheckpointError, UsageError
from embzarr.format import documents, dtypes, tagged
from embzarr.format.documents import Json, integers
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import STATE_PREFIX
from embzarr.format.geometry import Shape
from embzarr.format.rules import MAX_JSON_DEPTH, Rule, broken
from embzarr.format.tagged import Tagged

TENSOR, ARRAY, BYTES, NUMBER = ARRAY_TAGS = ("$tensor", "$array", "$bytes", "$number")
_ORDERED = "$ordered"
_LENGTH_BYTES = 8
_MOST_INLINE = 16

OWN_PREFIX = ":"
"""Starts the names that a writer gives, as opposed to its user."""
MODEL, RNG, SCHEDULERS = ":model", ":rng", ":schedulers"
OPTIMIZERS, REPLICAS, SHARDS, METRICS = ":optimizers", ":replicas", ":shards", ":metrics"
STATE_DICT, DICT, IMPORTED = ":state_dict", ":dict", ":imported"
PER_RANK = "per_rank"
"""In `:optimizers`, the keys of each part that the ranks saved apart."""

Path = tuple[Any, ...]
"""The keys and positions that lead to a part of a value."""
Store = Callable[[Any, Path], Tagged | None]
"""Returns what stands for a tensor, an array or bytes, and None for any other value."""
Fetch = Callable[[Tagged, Path], Any]


class RankRecords(NamedTuple):
    key: str
    """Of the entry that holds every rank's record."""
    offsets: tuple[int, ...]
    """Where each rank's record starts, and then where the last ends."""


@dataclass(frozen=True)
class JobState:
    """The state node's manifest, but for its index of entries."""

    world_size: int = 1
    values: Mapping[str, Any] = field(default_factory=dict)
    """By name, as `to_tagged` gives them."""
    rank_values: Mapping[str, RankRecords] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list({**self.values, **self.rank_values})

    def keys_of(self, name: str) -> list[str]:
        """The entries that hold a name's arrays and records."""
        keys = [array.body["key"] for array in arrays_in(self.values.get(name)) if "key" in array.body]
        return [*keys, self.rank_values[name].key] if name in self.rank_values else keys

    def only(self, name: str) -> "JobState":
        values = {name: self.values[name]} if name in self.values else {}
        rank_values = {name: self.rank_values[name]} if name in self.rank_values else {}
        return JobState(self.world_size, values, rank_values)

    def to_json(self) -> Json:
        return {
            "world_size": self.world_size,
            "values": tagged.encode_each(self.values, "state"),
            "rank_values": {
                name: {"key": records.key, "offsets": list(records.offsets)}
                for name, records in self.rank_values.items()
            },
        }

    @classmethod
    def from_json(cls, manifest: Json) -> Self:
        values = {name: _decode(value, f"values.{name}") for name, value in manifest["values"].items()}
        rank_values = {
            name: RankRecords(records["key"], integers(records["offsets"]))
            for name, records in manifest["rank_values"].items()
        }
        return cls(int(manifest["world_size"]), values, rank_values)

    def check(self, entries: Mapping[str, tuple[Shape, str] | None]) -> Iterator[CheckpointError]:
        """`entries` has the shape and type of each entry, or None where this release cannot know them."""
        for name, value in self.values.items():
            for array in arrays_in(value):
                key = array.body.get("key")
                if "hex" not in array.body and key not in entries:
                    yield broken(Rule.STATE_ARRAYS, f"{array.tag} names no state entry", f"values.{name}")
                elif (known := entries.get(key)) and not _fits(array.tag, *known):
                    yield broken(Rule.STATE_ARRAYS, f"{key!r} cannot be a {array.tag}", f"values.{name}")
        for name, (key, offsets) in self.rank_values.items():
            where = f"rank_values.{name}"
            rises = offsets[0] == 0 and all(start < stop for start, stop in pairwise(offsets))
            if len(offsets) != self.world_size + 1 or not rises:
                yield broken(Rule.STATE_RANKS, "offsets must rise strictly from 0, one step per rank", where)
            elif key not in entries or entries[key] not in (None, ((offsets[-1],), "uint8")):
                yield broken(Rule.STATE_RANKS, f"{key!r} must be an entry of {offsets[-1]} uint8", where)
            elif not is_mapping(self.values.get(name, {})):
                yield broken(Rule.STATE_RANKS, "a name that has both kinds of value needs mappings", where)


def to_tagged(value: Any, name: str, store: Store, path: Path = ()) -> Any:
    """A copy of the value, in which a `Tagged` stands for whatever `metadata` would refuse or change."""
    if len(path) > MAX_JSON_DEPTH:
        raise UsageError(f"{name} is nested too deeply, or contains itself", rule=Rule.LIMIT_DEPTH)
    if isinstance(value, np.bool_ | np.integer | np.floating):
        _, values, dtype = numpy_values(value, place(name, path))
        return inline(NUMBER, values, dtype)
    if array := store(value, path):
        return array
    if isinstance(value, list | tuple):
        items = [to_tagged(item, name, store, (*path, i)) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        mapping = {key: to_tagged(item, name, store, (*path, key)) for key, item in value.items()}
        tagged.encode(dict.fromkeys(mapping), place(name, path))  # refuses keys that cannot be stored
        if isinstance(value, OrderedDict):
            return Tagged(_ORDERED, mapping)
        return Counter(mapping) if isinstance(value, Counter) else mapping
    if value is None or isinstance(value, bool | int | float | str):
        return tagged.decode(tagged.encode(value, name), name)  # a subclass becomes its plain type
    raise UsageError(
        f"{place(name, path)} is a {type(value).__name__}, and a checkpoint holds no pickles; "
        "use tensors, NumPy arrays, bytes, None, bool, int, float, str, list, tuple or dict"
    )


def from_tagged(value: Any, fetch: Fetch, path: Path = ()) -> Any:
    if isinstance(value, Tagged):
        if value.tag == _ORDERED:
            return OrderedDict(from_tagged(value.body, fetch, path))
        return fetch(value, path)
    if isinstance(value, list | tuple):
        return type(value)(from_tagged(item, fetch, (*path, i)) for i, item in enumerate(value))
    if isinstance(value, dict):
        return type(value)({key: from_tagged(item, fetch, (*path, key)) for key, item in value.items()})
    return value


def is_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, Tagged) and value.tag == _ORDERED)


def arrays_in(value: Any) -> list[Tagged]:
    found: list[Tagged] = []
    from_tagged(value, lambda array, _: found.append(array))
    return found


def place(name: str, path: Path) -> str:
    return name + "".join(f"[{part!r}]" for part in path)


def numpy_values(value: Any, where: str) -> tuple[str, NDArray, str]:
    """The tag of bytes or a NumPy value, its elements in their stored type, and their logical type."""
    if isinstance(value, bytes):
        return BYTES, np.frombuffer(value, np.uint8), "uint8"
    if isinstance(value, np.ma.MaskedArray):
        raise UsageError(f"{where} is a masked array; save its data and its mask")
    values, dtype = np.asarray(value), dtypes.logical_name(value.dtype, where)
    values = values.view(np.uint16) if dtype == "bfloat16" else values
    return ARRAY, values.astype(dtypes.stored(dtype), copy=False), dtype


def from_numpy(tag: str, values: NDArray, dtype: str) -> Any:
    """The reverse of `numpy_values`. A tensor becomes an array."""
    if tag == BYTES:
        return values.tobytes()
    values = dtypes.to_readable(values, dtype)
    return values[()] if tag == NUMBER else values


def is_inlined(name: str, shape: Shape) -> bool:
    """Whether an array of a name's value is not worth the files of an entry."""
    if name == OPTIMIZERS:
        return math.prod(shape) <= _MOST_INLINE
    if name == REPLICAS:  # a loader moves these by row, which needs an entry
        return False
    return shape in ((), (1,))


def free_key(path: str, taken: Container[str]) -> str:
    """For the entry that holds an array of a value."""
    key = STATE_PREFIX + path
    while key in taken:
        key += "+"
    return key


def inline(tag: str, values: NDArray, dtype: str) -> Tagged:
    """For a few elements, which are not worth an entry's files."""
    return Tagged(tag, {"dtype": dtype, "shape": list(values.shape), "hex": values.tobytes().hex()})


def held_as(array: Tagged) -> Json:
    """The fields that say how a tensor was held, and not where it is stored."""
    return {name: array.body[name] for name in ("device", "sharded") if name in array.body}


def held_values(array: Tagged, data: memoryview | None = None) -> tuple[NDArray, str]:
    """The elements and type of an array that is inline, or in the data of a rank's record."""
    shape, dtype = integers(array.body["shape"]), array.body["dtype"]
    size = _size(array.body)
    if "hex" in array.body:
        held = bytearray.fromhex(array.body["hex"])
    else:
        start = int(array.body["offset"])
        held = bytearray(data[start : start + size] if data else b"")
    try:
        return np.frombuffer(held, dtypes.stored(dtype)).reshape(shape), dtype
    except ValueError:
        raise broken(Rule.STATE_ARRAYS, f"an array of {size} bytes has {len(held)}") from None


def _size(body: Json) -> int:
    return math.prod(integers(body["shape"])) * dtypes.stored(body["dtype"]).itemsize


def record_of(
    value: Any, name: str, elements: Callable[[Any, str], tuple[str, NDArray, str, Json] | None]
) -> bytes:
    """One rank's record. `elements` gives an array's tag, values, type and further fields, or None."""
    data = bytearray()

    def store(array: Any, path: Path) -> Tagged | None:
        if not (found := elements(array, place(name, path))):
            return None
        tag, values, dtype, fields = found
        body = {"dtype": dtype, "shape": list(values.shape), "offset": len(data)}
        data.extend(values.tobytes())
        return Tagged(tag, body | fields)

    text = documents.dumps(tagged.encode(to_tagged(value, name, store), "state"))
    return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, data])


def unpack_record(record: memoryview) -> tuple[Any, memoryview]:
    end = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")
    if end > len(record):
        raise broken(Rule.STATE_RANKS, "a rank's record is shorter than its JSON text")
    value = _decode(documents.loads(bytes(record[_LENGTH_BYTES:end])), "rank_values")
    if any("key" in array.body for array in arrays_in(value)):
        raise broken(Rule.STATE_ARRAYS, "a rank's record must hold its own arrays")
    return value, record[end:]


def _decode(value: Any, where: str) -> Any:
    def checked(tag: str, body: Any) -> Tagged | None:
        if tag == _ORDERED:
            return Tagged(tag, body) if isinstance(body, dict) else None
        if tag not in ARRAY_TAGS or not documents.fits_schema(body, "state-array"):
            return None
        if "key" not in body and not _fits(tag, integers(body["shape"]), body["dtype"]):
            return None
        if "hex" in body and len(body["hex"]) != 2 * _size(body):
            return None
        return Tagged(tag, body)

    return tagged.decode(value, where, checked)


def _fits(tag: str, shape: Shape, dtype: str) -> bool:
    if tag == BYTES:
        return len(shape) == 1 and dtype == "uint8"
    return tag != NUMBER or not shape
