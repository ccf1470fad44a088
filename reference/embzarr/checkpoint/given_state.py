"""The job's state as a user gives it to a `Writer`, which may be just as the reader returned it."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.given import UserArray
from embzarr.checkpoint.indexing import Array, SavedTensor
from embzarr.checkpoint.state import RankValues
from embzarr.errors import UsageError
from embzarr.format import state, tagged
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import StateEntry
from embzarr.format.state import (
    ARRAY,
    MODEL,
    OPTIMIZERS,
    PER_RANK,
    REPLICAS,
    TENSOR,
    JobState,
    Path,
    RankRecords,
)
from embzarr.format.tagged import Tagged, check_text


class GivenState:
    def __init__(self, values: Any, rank_values: Any, extra_state: Any) -> None:
        for name, given in {"state": values, "rank_state": rank_values, "extra_state": extra_state}.items():
            if not isinstance(given, Mapping | None):
                raise UsageError(f"{name}= must be a dict, not {type(given).__name__}")
        self.entries: list[tuple[StateEntry, ArraySource]] = []
        self._keys: set[str] = set()
        values, rank_values, extra_state = dict(values or {}), rank_values or {}, extra_state or {}
        self.extra_state = {key: each for key, each in extra_state.items() if _is_plain(each)}
        """What the run's manifest can hold. The rest goes with the model's part of the job's state."""
        with_arrays = {key: each for key, each in extra_state.items() if key not in self.extra_state}
        if with_arrays:
            values[MODEL] = with_arrays | values.get(MODEL, {})
        shared = {
            check_text(n, "a state's name"): state.to_tagged(v, n, partial(self._store, n))
            for n, v in values.items()
        }
        records = {
            check_text(name, "a state's name"): self._records(name, each)
            for name, each in rank_values.items()
        }
        sizes = {len(each.offsets) - 1 for each in records.values()}
        if len(sizes) > 1:
            raise UsageError(
                "each name in rank_state= needs a value for every rank, and their numbers differ"
            )
        self.manifest = JobState(min(sizes, default=1), shared, records)
        parts = values.get(OPTIMIZERS, {})
        keys = [
            *parts.get(PER_RANK, {}).values(),
            *(each["keys"] for n, each in parts.items() if n != PER_RANK),
        ]
        self.extended = {*values.get(REPLICAS, ()), *(key for each in keys for key in each)}
        """The keys of the entries that some of it belongs to."""

    def _add(self, path: str, source: ArraySource, shape: tuple[int, ...], follows: str | None = None) -> str:
        key = state.free_key(path, self._keys)
        self._keys.add(key)
        self.entries.append((StateEntry(key=key, shape=shape, dtype=source.dtype, follows=follows), source))
        return key

    def _store(self, name: str, value: Any, path: Path) -> Tagged | None:
        if not (found := _as_array(value, state.place(name, path))):
            return None
        tag, source, fields = found
        follows = value.follows if isinstance(value, SavedTensor) else None
        if state.is_inlined(name, source.entry_shape) and not follows and not fields.get("sharded"):
            return Tagged(tag, state.inline(tag, _elements(source), source.dtype).body | fields)
        key = self._add("/".join(map(str, (name, *path))), source, source.entry_shape, follows)
        return Tagged(tag, {"key": key} | fields)

    def _records(self, name: str, values: Sequence[Any]) -> RankRecords:
        def elements(value: Any, where: str) -> tuple[str, NDArray, str, Json] | None:
            if not (found := _as_array(value, where)):
                return None
            tag, array, fields = found
            return tag, _elements(array), array.dtype, fields

        if isinstance(values, RankValues):  # its tensors have become NumPy arrays, but not in the records
            source, offsets = values.records()
        elif isinstance(values, list | tuple) and values:
            records = [state.record_of(each, name, elements) for each in values]
            source = InMemory(np.frombuffer(b"".join(records), np.uint8), "uint8")
            offsets = tuple(accumulate(map(len, records), initial=0))
        else:
            raise UsageError(f"rank_state[{name!r}] must be a list with a value for each rank")
        return RankRecords(self._add(f"{name}/ranks", source, source.shape), offsets)


def _is_plain(value: Any) -> bool:
    try:
        tagged.encode(value, "extra_state")
    except UsageError:
        return False
    return True


def _as_array(value: Any, where: str) -> tuple[str, UserArray, Json] | None:
    """Its tag, its values, and how it was held."""
    if isinstance(value, bytes):
        return state.BYTES, UserArray(np.frombuffer(value, np.uint8), where), {}
    if isinstance(value, Array) or hasattr(value, "detach"):
        return TENSOR, UserArray(value, where), value.fields if isinstance(value, SavedTensor) else {}
    return (ARRAY, UserArray(value, where), {}) if isinstance(value, np.ndarray) else None


def _elements(source: UserArray) -> NDArray:
    return source.read(source.whole).reshape(source.entry_shape)
