"""`ids=`: the real id of each row, as a save stores them and as a load moves rows by them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from embzarr.checkpoint.catalog import Catalog
from embzarr.checkpoint.given_ids import IndexedIds, index_ids
from embzarr.checkpoint.stored_ids import NO_ROW
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import MismatchError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Entry
from embzarr.format.geometry import Box
from embzarr.format.ids import KEY_ROWS
from embzarr.torch.live import LiveEntry
from embzarr.torch.report import IdCounts
from embzarr.torch.shards import LocalShard
from embzarr.torch.staging import RowMoves

_LOOKUP_IDS = 2**20

Ids = Mapping[str, IndexedIds]


def indexed(ids: Any) -> dict[str, IndexedIds]:
    """Check and copy the argument. What an earlier call returned costs nothing."""
    if not isinstance(ids, Mapping | None) or not all(isinstance(name, str) for name in ids or ()):
        raise UsageError(f"ids must be a dict from a table's key or name to its ids, not {ids!r:.80}")
    return {name: index_ids(each, None, name) for name, each in (ids or {}).items()}


def digests(ids: Ids) -> dict[str, str]:
    return {name: each.record.sha256 for name, each in ids.items()}


def check_same_ids(everyone: Sequence[Mapping[str, str]]) -> None:
    """Rank 0's count. Any that another rank passes must be the same."""
    for rank, theirs in enumerate(everyone):
        for name, digest in theirs.items():
            if name not in everyone[0]:
                raise UsageError(
                    f"rank {rank} passed ids for {name!r}, but rank 0, whose ids are used, did not"
                )
            if digest != everyone[0][name]:
                raise UsageError(
                    f"rank {rank} passed other ids for {name!r} than rank 0, or in another order"
                )


def by_key(ids: Ids, entries: Iterable[Entry]) -> dict[str, IndexedIds]:
    tables = {entry.key: entry for entry in entries if entry.section == TABLES} if ids else {}
    aliases = [(alias, key) for key, entry in tables.items() for alias in entry.aliases]
    names = [(entry.short_name, key) for key, entry in tables.items()]
    catalog, found = Catalog("table in the model", tables, tables.__getitem__, aliases, names), {}
    for name, each in ids.items():
        table = catalog[name]
        if table.id_map:
            raise UsageError(
                "a managed-collision table has its ids in its id map; give it none", table=table.key
            )
        if table.key in found:
            raise UsageError("ids names it twice", table=table.key)
        found[table.key] = index_ids(each, table.shape[0], table.key)
    return found


def with_ids(live: LiveEntry, ids: IndexedIds) -> LiveEntry:
    """As arrays of the entry, all held by this rank."""
    with warnings.catch_warnings(action="ignore"):  # that they are read-only; nothing writes to them
        tensors = {path: torch.from_numpy(values) for path, values in ids.arrays.items()}
    arrays = {
        path: [LocalShard(Box.whole((len(each),)), each, is_copy=True)] for path, each in tensors.items()
    }
    return replace(live, entry=replace(live.entry, ids=ids.record), arrays=live.arrays | arrays)


def look_up(
    ids: IndexedIds | None, stored: StoredEntry, key: str, spans: Sequence[tuple[int, int]]
) -> list[tuple[RowMoves | None, IdCounts]]:
    """For each run of the model's rows, which saved rows fill it. None if every id is where it was."""
    assert ids is not None
    rows = _saved_rows(ids, stored, key)
    kept = len(ids) if rows is None else int(np.count_nonzero(rows != NO_ROW))
    counts = IdCounts(kept, len(ids) - kept, stored.entry.shape[0] - kept)
    moves = {span: None if rows is None else _moves(rows, *span) for span in set(spans)}
    return [(moves[span], counts) for span in spans]


def _moves(saved_rows: NDArray, start: int, stop: int) -> RowMoves:
    live = start + np.flatnonzero(saved_rows[start:stop] != NO_ROW)
    live = live[np.argsort(saved_rows[live])]  # so that the table is read from top to bottom
    return RowMoves(saved_rows[live], live)


def _saved_rows(ids: IndexedIds, stored: StoredEntry, key: str) -> NDArray | None:
    """For each new id, its row in the checkpoint or `NO_ROW`. None if every id is where it was."""
    saved = stored.ids()
    if not saved:
        raise MismatchError("ids= cannot move its rows, as the checkpoint has no ids for it", table=key)
    if saved.are_strings != ids.record.are_strings:
        kinds = ("strings", "integers") if saved.are_strings else ("integers", "strings")
        raise MismatchError(f"its saved ids are {kinds[0]}, and those in ids= are {kinds[1]}", table=key)
    if saved.record.sha256 == ids.record.sha256:
        return None
    rows = np.full(len(ids), NO_ROW)
    # In the order of their keys, so that each batch needs only a part of the saved index.
    for start in range(0, len(ids), _LOOKUP_IDS):
        batch = ids.arrays[KEY_ROWS][start : start + _LOOKUP_IDS]
        rows[batch] = saved.rows_of(ids.take(batch), NO_ROW)
    return rows
