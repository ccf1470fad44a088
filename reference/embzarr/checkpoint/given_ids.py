"""Take ids from a user exactly as they are, and index them for writing."""

import hashlib
import math
import operator
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import INT64
from embzarr.format.ids import BYTES, FENCES, KEY_ROWS, KEYS, OFFSETS, UTF8, VALUES, IdsRecord, string_keys
from embzarr.format.rules import MAX_ID_BYTES, Rule

_BATCH_IDS = 2**18
_LEAST_STRIDE = 2048


def as_ids(ids: Any, key: str) -> NDArray:
    """As int64, or as `str` objects, refusing whatever a conversion would round, wrap or respell."""
    if hasattr(ids, "detach"):  # a tensor, on any device
        ids = ids.detach().cpu()
    if np.ma.is_masked(ids):
        raise UsageError("some of the ids are masked, as empty slots are; leave those out", table=key)
    try:
        # Left to itself, NumPy would turn ["a", 1] into strings, and drop the NULs that end one.
        array = np.asarray(ids, None if hasattr(ids, "__array__") else object)
    except (TypeError, ValueError) as error:
        raise UsageError(f"ids must be integers or strings: {error}", table=key) from None
    if array.dtype.kind == "i" or (array.dtype.kind == "u" and int(array.max(initial=0)) in INT64):
        return array.astype(np.int64, copy=False)
    if array.dtype.kind in "mM":  # these would become integers as objects
        raise UsageError(f"ids must be integers or strings, not {array.dtype}", table=key)
    array = array.astype(object, copy=False)
    kinds = set(map(type, array.flat))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return array
    try:
        if kinds & {bool, np.bool_}:
            raise TypeError
        exact = array if kinds <= {int} else np.array(list(map(operator.index, array.flat)), object)
        return exact.astype(np.int64).reshape(array.shape)
    except TypeError:
        raise _not_ids(array, key) from None
    except OverflowError:
        large = next(i for i in array.flat if int(i) not in INT64)
        raise OutOfRangeError(f"id {large} does not fit a signed 64-bit integer", table=key) from None


def _not_ids(array: NDArray, key: str) -> UsageError:
    if any(each is None or (isinstance(each, float) and math.isnan(each)) for each in array.flat):
        return UsageError("ids must be integers or strings, but some are null or NaN", table=key)
    for each in array.flat:
        if isinstance(each, bool) or not isinstance(each, str | int | np.integer):
            return UsageError(f"ids must be integers or strings, not {each!r:.80}", table=key)
    return _mixed(key)


def _mixed(key: str) -> UsageError:
    return UsageError("ids must be integers or strings, not some of each", table=key)


def encode(strings: NDArray, key: str) -> list[bytes]:
    try:
        return list(map(str.encode, strings.tolist()))
    except UnicodeEncodeError as error:
        raise UsageError(f"the id {error.object!r:.80} is not valid Unicode", table=key) from None


@dataclass(frozen=True, eq=False)
class IndexedIds:
    """A table's ids and their index, in memory. It never changes, so any number of saves may write it."""

    record: IdsRecord
    arrays: Mapping[str, NDArray]
    """By path below the table's folder."""

    def __len__(self) -> int:
        return len(self.arrays[KEYS])

    def take(self, rows: NDArray) -> NDArray:
        if VALUES in self.arrays:
            return self.arrays[VALUES].take(rows)
        data, offsets = self.arrays[BYTES].data, self.arrays[OFFSETS]
        bounds = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        return np.fromiter((str(data[start:stop], "utf-8") for start, stop in bounds), object, len(rows))

    def sources(self) -> dict[str, ArraySource]:
        return {name: InMemory(values, values.dtype.name) for name, values in self.arrays.items()}


def index_ids(ids: Any, rows: int | None, key: str) -> IndexedIds:
    """Check and copy the id of each of a table's rows.

    `rows` is None if it is not yet known. `ids` may be the result of an earlier call, which costs nothing.
    """
    rows = _checked_count(ids, rows, key)
    if isinstance(ids, IndexedIds):
        return ids
    batches = (_flat(ids[start : start + _BATCH_IDS], key) for start in range(0, rows or 1, _BATCH_IDS))
    arrays, keys = _stored_form(batches, rows, key)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    _check_unique(arrays, keys, order, key)
    digest = hashlib.sha256()
    for values in arrays.values():
        digest.update(values.data)
    # A lookup reads all the fences and the keys between two of them, so make those about equal.
    stride = max(_LEAST_STRIDE, 1 << (rows.bit_length() // 2))
    record = IdsRecord(
        UTF8 if BYTES in arrays else "int64", digest.hexdigest(), stride, len(arrays.get(BYTES, ()))
    )
    arrays |= {KEYS: keys, KEY_ROWS: order.astype("<i8", copy=False), FENCES: keys[::stride].copy()}
    for values in arrays.values():
        values.flags.writeable = False
    return IndexedIds(record, arrays)


def _checked_count(ids: Any, rows: int | None, key: str) -> int:
    try:
        if isinstance(ids, str | bytes | Mapping | Set):
            raise TypeError
        count = len(ids)
        if not isinstance(ids, IndexedIds):
            ids[:0]
    except TypeError:
        message = f"ids must be a list or array with the id of each row in order, not a {type(ids).__name__}"
        raise UsageError(message, table=key) from None
    if rows not in (None, count):
        raise UsageError(f"there are {count:,} ids for {rows:,} rows; give one for each row", table=key)
    return count


def _flat(ids: Any, key: str) -> NDArray:
    array = as_ids(ids, key)
    if array.ndim != 1:
        raise UsageError(f"ids must have one axis, not {array.ndim}", table=key)
    return array


def _stored_form(batches: Iterator[NDArray], rows: int, key: str) -> tuple[dict[str, NDArray], NDArray]:
    """The arrays that hold the ids, in the order of their digest, and the key of each row."""
    keys, offsets, data = np.empty(rows, "<i8"), np.zeros(rows + 1, "<i8"), bytearray()
    kinds, done = set(), 0
    for batch in batches:
        start, done = done, done + len(batch)
        kinds.add(batch.dtype.kind)
        if len(kinds) > 1:
            raise _mixed(key)
        if batch.dtype.kind == "i":
            keys[start:done] = batch
            continue
        encoded = encode(batch, key)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        if lengths.max() > MAX_ID_BYTES:
            message = f"the id of row {start + lengths.argmax()} is longer than {MAX_ID_BYTES:,} bytes"
            raise UsageError(message, rule=Rule.IDS_OFFSETS, table=key)
        keys[start:done], offsets[start + 1 : done + 1] = string_keys(encoded), len(data) + lengths.cumsum()
        data += b"".join(encoded)
    return {VALUES: keys} if kinds == {"i"} else {
        OFFSETS: offsets,
        BYTES: np.frombuffer(data, np.uint8),
    }, keys


def _check_unique(arrays: Mapping[str, NDArray], keys: NDArray, order: NDArray, key: str) -> None:
    def id_of(row: int) -> int | str:
        if VALUES in arrays:
            return int(arrays[VALUES][row])
        return arrays[BYTES][slice(*arrays[OFFSETS][row : row + 2])].tobytes().decode()

    first_rows: dict[int | str, int] = {}
    for place in np.flatnonzero(keys[1:] == keys[:-1]):
        for row in order[place : place + 2].tolist():
            if (first := first_rows.setdefault(id_of(row), row)) != row:
                message = f"the id {id_of(row)!r:.80} is repeated, in rows {first} and {row}"
                raise UsageError(message, rule=Rule.IDS_UNIQUE, table=key)
