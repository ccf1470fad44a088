"""Take ids from a user exactly as they are, and index them for writing."""

import hashlib
import math
import operator
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.row_space import (
    BYTES,
    FENCES,
    INT64,
    KEY_ROWS,
    KEYS,
    PRESENT,
    UTF8,
    IdsRecord,
    by_row_path,
    string_keys,
)
from embzarr.format.rules import MAX_ID_BYTES, Rule

_BATCH_IDS = 2**18
_LEAST_STRIDE = 2048


def as_ids(ids: Any, key: str) -> NDArray:
    """As int64, or as `str` objects, refusing whatever a conversion would round, wrap or respell."""
    if hasattr(ids, "detach"):  # a tensor, on any device
        ids = ids.detach().cpu()
    if np.ma.is_masked(ids):
        raise UsageError(
            "some of the ids are masked, as spare rows and empty slots are; leave those out", table=key
        )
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
        """Up to the last row that has an id."""
        return self.record.length

    def take(self, rows: NDArray) -> NDArray:
        """The ids of rows that have one."""
        by_row = self.arrays[self.record.by_row]
        if not self.record.are_strings:
            return by_row.take(rows)
        data = self.arrays[BYTES].data
        bounds = zip(by_row[rows].tolist(), by_row[rows + 1].tolist(), strict=True)
        return np.fromiter((str(data[start:stop], "utf-8") for start, stop in bounds), object, len(rows))

    def present(self, rows: int) -> NDArray:
        """For each of the first `rows` rows, whether it has an id."""
        mask, length = np.zeros(rows, bool), min(rows, len(self))
        mask[:length] = self.arrays[PRESENT][:length] if self.record.has_gaps else True
        return mask

    def tolist(self) -> list[Any]:
        """With None for a spare row."""
        ids, rows = np.full(len(self), None), np.flatnonzero(self.present(len(self)))
        ids[rows] = self.take(rows)
        return list(ids.tolist())

    def sources(self) -> dict[str, ArraySource]:
        return {name: InMemory(values, values.dtype.name) for name, values in self.arrays.items()}


def index_ids(ids: Any, rows: int | None, key: str) -> IndexedIds:
    """Check and copy the ids of a table's rows. A null or a mask marks a spare row, as do too few ids.

    `rows` is None if it is not yet known. `ids` may be the result of an earlier call, which costs nothing.
    """
    _check_count(ids, rows, key)
    if isinstance(ids, IndexedIds):
        return ids
    present, keys, strings = _read_given(ids, key)
    length = len(present) - int(present[::-1].argmax()) if present.any() else 0
    present, keys, count = present[:length], keys[:length], int(np.count_nonzero(present))
    by_row = by_row_path(bool(strings), count < length)
    arrays = {by_row: strings[0][: length + 1], BYTES: strings[1]} if strings else {by_row: keys}
    if count < length:
        arrays[PRESENT], held = present, np.flatnonzero(present)
        order = held[np.argsort(keys[held], kind="stable")]
    else:
        order = np.argsort(keys, kind="stable")
    digest = hashlib.sha256()
    for values in arrays.values():
        digest.update(values.data)
    # A lookup reads all the fences and the keys between two of them, so make those about equal.
    stride = max(_LEAST_STRIDE, 1 << (count.bit_length() // 2))
    record = IdsRecord("int64", digest.hexdigest(), stride, length, count)
    if strings:
        record = replace(record, type=UTF8, bytes=len(arrays[BYTES]))
    keys = keys[order]
    arrays |= {KEYS: keys, KEY_ROWS: order.astype("<i8", copy=False), FENCES: keys[::stride].copy()}
    for values in arrays.values():
        values.flags.writeable = False
    _check_unique(indexed := IndexedIds(record, arrays), key)
    return indexed


def _check_count(ids: Any, rows: int | None, key: str) -> None:
    try:
        if isinstance(ids, str | bytes | Mapping | Set):
            raise TypeError
        count = len(ids)
        if not isinstance(ids, IndexedIds):
            ids[:0]
    except TypeError:
        message = f"ids must be a list or array with the id of each row in order, not a {type(ids).__name__}"
        raise UsageError(message, table=key) from None
    if rows is not None and count > rows:
        raise UsageError(f"there are {count:,} ids for {rows:,} rows; give at most one for each", table=key)


def _without_spare_rows(batch: Any, key: str) -> tuple[NDArray, NDArray]:
    """A mask of the rows that have an id, and their ids."""
    _check_one_axis(batch, key)
    # Nulls go before NumPy sees the rest, as it would turn integers among nulls into floats.
    present = np.ones(len(batch), bool)
    if np.ma.isMaskedArray(batch):
        batch = batch.data[present := ~np.ma.getmaskarray(batch)]
    elif hasattr(batch, "isna"):  # pandas
        batch = batch[present := ~np.asarray(batch.isna())]
    elif hasattr(batch, "is_null") and (nulls := np.asarray(batch.is_null())).any():  # Arrow or Polars
        batch = batch.filter(present := ~nulls)
    if isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.dtype.kind in "OT"):
        given = [each is not None and each is not np.ma.masked for each in batch]
        if not all(given):
            present[present], batch = given, list(compress(batch, given))
    _check_one_axis(ids := as_ids(batch, key), key)
    return present, ids


def _check_one_axis(ids: Any, key: str) -> None:
    if hasattr(ids, "shape") and len(ids.shape) != 1:
        raise UsageError(f"ids must have one axis, not {len(ids.shape)}", table=key)


def _read_given(ids: Any, key: str) -> tuple[NDArray, NDArray, tuple[NDArray, NDArray] | None]:
    """Which rows have an id, the key of each row, and for strings their offsets and bytes."""
    present, keys = np.zeros(len(ids), bool), np.zeros(len(ids), "<i8")
    offsets, data, kinds = np.zeros(len(ids) + 1, "<i8"), bytearray(), set()
    for start in range(0, len(ids), _BATCH_IDS):
        present[start : start + _BATCH_IDS], batch = _without_spare_rows(ids[start : start + _BATCH_IDS], key)
        rows = start + np.flatnonzero(present[start : start + _BATCH_IDS])
        if not len(rows):
            continue
        kinds.add(batch.dtype.kind)
        if len(kinds) > 1:
            raise _mixed(key)
        if batch.dtype.kind == "i":
            keys[rows] = batch
            continue
        encoded = encode(batch, key)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        if lengths.max() > MAX_ID_BYTES:
            message = f"the id of row {rows[lengths.argmax()]} is longer than {MAX_ID_BYTES:,} bytes"
            raise UsageError(message, rule=Rule.IDS_OFFSETS, table=key)
        keys[rows], offsets[rows + 1] = string_keys(encoded), lengths
        data += b"".join(encoded)
    if kinds <= {"i"}:
        return present, keys, None
    return present, keys, (offsets.cumsum(out=offsets), np.frombuffer(data, np.uint8))


def _check_unique(ids: IndexedIds, key: str) -> None:
    keys, order = ids.arrays[KEYS], ids.arrays[KEY_ROWS]
    first_rows: dict[int | str, int] = {}
    for place in np.flatnonzero(keys[1:] == keys[:-1]):
        rows = order[place : place + 2]
        for row, each in zip(rows.tolist(), ids.take(rows).tolist(), strict=True):
            if (first := first_rows.setdefault(each, row)) != row:
                message = f"the id {each!r:.80} is repeated, in rows {first} and {row}"
                raise UsageError(message, rule=Rule.IDS_UNIQUE, table=key)
