"""Take ids from a user exactly as they are."""

import math
import operator
from collections.abc import Mapping, Sequence, Set
from itertools import compress
from typing import Any

import numpy as np

from embzarr.errors import OutOfRangeError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.row_space import INT64, UINT64


def as_ids(ids: Any, key: str) -> NDArray:
    """As int64, as uint64 if one needs that, or as `str` objects.

    It refuses whatever a conversion would round, wrap or respell.
    """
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
    if array.dtype.kind == "u":
        return array.astype(np.uint64, copy=False)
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
        lowest, highest = exact.min(), exact.max()
    if lowest < INT64[0] or highest not in UINT64:
        outside = lowest if lowest < INT64[0] else highest
        raise OutOfRangeError(f"id {outside} does not fit 64 bits; give the ids as strings", table=key)
    if lowest < 0:
        raise of_both_signs(lowest, highest, key)
    return exact.astype(np.uint64).reshape(array.shape)


def joined(parts: Sequence[NDArray], key: str) -> NDArray:
    """Results of `as_ids` as one. NumPy would make floats of an int64 and a uint64."""
    if len({part.dtype for part in parts}) > 1:
        return as_ids(np.concatenate([part.astype(object) for part in parts]), key)
    return np.concatenate(parts) if parts else np.empty(0, np.int64)


def of_both_signs(lowest: int, highest: int, key: str) -> OutOfRangeError:
    message = f"no 64-bit type holds both the id {lowest} and the id {highest}"
    return OutOfRangeError(
        f"{message}; give the ids all as signed, all as unsigned, or as strings", table=key
    )


def _not_ids(array: NDArray, key: str) -> UsageError:
    if any(each is None or (isinstance(each, float) and math.isnan(each)) for each in array.flat):
        return UsageError("ids must be integers or strings, but some are null or NaN", table=key)
    for each in array.flat:
        if isinstance(each, bool) or not isinstance(each, str | int | np.integer):
            return UsageError(f"ids must be integers or strings, not {each!r:.80}", table=key)
    return of_two_kinds(key)


def of_two_kinds(key: str) -> UsageError:
    return UsageError("ids must be integers or strings, not some of each", table=key)


def encode(strings: NDArray, key: str) -> list[bytes]:
    try:
        return list(map(str.encode, strings.tolist()))
    except UnicodeEncodeError as error:
        raise UsageError(f"the id {error.object!r:.80} is not valid Unicode", table=key) from None


def check_count(ids: Any, rows: int | None, key: str) -> None:
    try:
        if isinstance(ids, str | bytes | Mapping | Set):
            raise TypeError
        count = len(ids)
        if not hasattr(ids, "record"):  # `IndexedIds` have one, and need no slicing
            ids[:0]  # raises unless they can be read in batches
    except TypeError:
        message = f"ids must be a list or array with the id of each row in order, not a {type(ids).__name__}"
        raise UsageError(message, table=key) from None
    if rows is not None and count > rows:
        raise UsageError(f"there are {count:,} ids for {rows:,} rows; give at most one for each", table=key)


def without_spare_rows(batch: Any, key: str) -> tuple[NDArray, NDArray]:
    """A mask of the rows that have an id, and their ids."""
    _check_one_axis(batch, key)
    # Nulls go before NumPy sees the rest, as it would turn integers among nulls into floats.
    present = np.ones(len(batch), bool)
    if np.ma.isMaskedArray(batch):
        present = ~np.ma.getmaskarray(batch)
        batch = batch.data[present]
    elif hasattr(batch, "isna"):  # pandas
        present = ~np.asarray(batch.isna())
        batch = batch[present]
    elif hasattr(batch, "is_null"):  # Arrow or Polars
        nulls = np.asarray(batch.is_null())
        if nulls.any():
            present = ~nulls
            batch = batch.filter(present)
    if isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.dtype.kind in "OT"):
        given = [each is not None and each is not np.ma.masked for each in batch]
        if not all(given):
            present[present] = given
            batch = list(compress(batch, given))
    ids = as_ids(batch, key)
    _check_one_axis(ids, key)
    return present, ids


def _check_one_axis(ids: Any, key: str) -> None:
    if hasattr(ids, "shape") and len(ids.shape) != 1:
        raise UsageError(f"ids must have one axis, not {len(ids.shape)}", table=key)
