"""Describe a table's ids, or its id map, as runs of a base's, so that a delta stores what has changed.

A new id shifts all that follows it in a sorted array, so elements are paired by id and not by place.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import run_starts
from embzarr.format.row_space import BYTES, FENCES, KEY_ROWS, KEYS, PRESENT, RAW_IDS_PATH
from embzarr.rows.id_index import IndexedIds

_RUN_BYTES = 24
_FILE_BYTES = 2**11
"""About what the manifests and indexes of a splice take."""
_NONE = -1


class Runs(NamedTuple):
    """A splice in memory."""

    of: str | None
    runs: NDArray
    """The end, source and addend of each, as they are stored."""
    literals: NDArray

    @property
    def bytes(self) -> int:
        return self.runs.nbytes + self.literals.nbytes

    def placed_at(self, first: int, first_literal: int) -> NDArray:
        """The runs, as a part of a longer array's."""
        runs: NDArray = self.runs + np.array([first, 0, 0])
        runs[:, 1] += np.where(runs[:, 1] < 0, -first_literal, first)
        return runs


def pays(splice_bytes: int, whole_bytes: int) -> bool:
    return 2 * splice_bytes + _FILE_BYTES < whole_bytes


def unchanged(path: str, length: int, dtype: np.dtype[np.generic]) -> Runs:
    return Runs(path, np.array([[length, 0, 0]]), np.empty(0, dtype))


def splice_ids(new: IndexedIds, old: IndexedIds) -> dict[str, Runs]:
    """By path, for the arrays that have elements."""
    ours, theirs = new.arrays, old.arrays
    if new.record.type != old.record.type or not (new.record.count and old.record.count):
        return {}
    entries = _partners(ours[KEYS], theirs[KEYS])
    rows = _in_place(len(new), len(old))
    rows[ours[KEY_ROWS]] = np.where(entries == _NONE, _NONE, theirs[KEY_ROWS][entries])
    partners = {KEYS: entries, KEY_ROWS: entries, FENCES: _in_place(len(ours[FENCES]), len(theirs[FENCES]))}
    found = {path: _spliced(ours[path], path, theirs[path], each) for path, each in partners.items()}
    by_row, old_by_row = ours[new.record.by_row], theirs[old.record.by_row]
    places = rows
    if new.record.are_strings:  # one more offset ends the last string
        places = np.append(rows, _NONE if rows[-1] == _NONE else rows[-1] + 1)
    found[new.record.by_row] = _spliced(by_row, old.record.by_row, old_by_row, places)
    if new.record.bytes:
        found[BYTES] = _spliced_strings(ours[BYTES], by_row, theirs[BYTES], old_by_row, rows)
    if new.record.has_gaps and old.record.has_gaps:
        found[PRESENT] = _spliced(ours[PRESENT], PRESENT, theirs[PRESENT], _in_place(len(new), len(old)))
    elif new.record.has_gaps:
        found[PRESENT] = _spliced(ours[PRESENT], None, np.zeros(len(new), bool), np.arange(len(new)))
    return found


def splice_items(new: Mapping[str, NDArray], old: Mapping[str, NDArray]) -> dict[str, Runs]:
    """For some arrays of an id map, or a shard of them, by path. If an id has moved, include the raw ids."""
    partners = np.arange(len(next(iter(new.values()))))
    if RAW_IDS_PATH in new:
        ours, theirs = new[RAW_IDS_PATH], old[RAW_IDS_PATH]
        order = np.argsort(theirs, kind="stable")
        moved = np.flatnonzero(ours != theirs)  # free items all have one id
        found = _partners(ours[moved], theirs[order])
        partners[moved] = np.where(found == _NONE, _NONE, order[found])
    return {path: _spliced(values, path, old[path], partners) for path, values in new.items()}


def _partners(keys: NDArray, old_keys: NDArray) -> NDArray:
    places = old_keys.searchsorted(keys).clip(max=len(old_keys) - 1)
    places[old_keys[places] != keys] = _NONE
    return places


def _in_place(length: int, old_length: int) -> NDArray:
    places = np.arange(length)
    places[old_length:] = _NONE
    return places


def _spliced(new: NDArray, of: str | None, old: NDArray, partners: NDArray) -> Runs:
    """`partners` only proposes a place in `old` for each element. Any proposal gives the right values."""
    word = f"u{new.itemsize}"
    addends = new.view(word) - old.view(word)[partners]
    is_first = np.ones(len(new), bool)
    is_first[1:] = (np.diff(partners) != 1) | (partners[:-1] == _NONE) | (addends[1:] != addends[:-1])
    starts = np.flatnonzero(is_first)
    return _encoded(new, of, starts, partners[starts], addends[starts].astype(np.int64))


def _spliced_strings(
    data: NDArray, offsets: NDArray, old_data: NDArray, old_offsets: NDArray, partners: NDArray
) -> Runs:
    has_bytes = np.diff(offsets) > 0
    starts, partners = offsets[:-1][has_bytes], partners[has_bytes]
    lengths = np.diff(starts, append=len(data))
    fits = (partners != _NONE) & (np.diff(old_offsets)[partners] == lengths)
    sources = np.where(fits, old_offsets[partners], _NONE)
    firsts = run_starts(np.where(fits, sources - starts, np.iinfo(np.int64).min))
    starts, sources = starts[firsts], sources[firsts]
    lengths = np.diff(starts, append=len(data))
    # Two strings may share a key.
    for run in np.flatnonzero((sources != _NONE) & (lengths > 2 * _RUN_BYTES)).tolist():
        start, source, length = starts[run], sources[run], lengths[run]
        if not np.array_equal(data[start : start + length], old_data[source : source + length]):
            sources[run] = _NONE
    return _encoded(data, BYTES, starts, sources, np.zeros_like(starts))


def _encoded(new: NDArray, of: str | None, starts: NDArray, sources: NDArray, addends: NDArray) -> Runs:
    """Runs with no source become literals, as do those that would take more room than their elements."""
    is_literal = (sources == _NONE) | (np.diff(starts, append=len(new)) * new.itemsize <= 2 * _RUN_BYTES)
    kept = ~is_literal | np.append(True, ~is_literal[:-1])
    starts, sources, addends, is_literal = (each[kept] for each in (starts, sources, addends, is_literal))
    ends = np.append(starts[1:], len(new))
    lengths = (ends - starts)[is_literal]
    sources[is_literal], addends[is_literal] = ~(lengths.cumsum() - lengths), 0
    return Runs(of, np.column_stack([ends, sources, addends]), new[np.repeat(is_literal, ends - starts)])
