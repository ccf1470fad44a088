"""Load a managed-collision table's id map: as it is, or by moving each id to the shard that now owns it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch

from embzarr.checkpoint.raw_ids import RawIds
from embzarr.checkpoint.views import MovedView, View
from embzarr.distributed.load import SavedEntry
from embzarr.distributed.staging import Staging
from embzarr.errors import MismatchError
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.row_space import RAW_IDS, ROWS, IdMap
from embzarr.parallel import Task
from embzarr.torchrec.internals import LiveIdMap
from embzarr.torchrec.report import LoadReport, Note

# The ids that are kept when a shard overflows are the most used, then the most recent.
_KEEP_BY = ("last_access_iter", "counts")


def id_map_of(entry: Entry) -> IdMap | None:
    return entry.id_map if isinstance(entry, TableEntry) else None


def check_fit(live: Entry, saved: Entry, report: LoadReport) -> None:
    ours, theirs = id_map_of(live), id_map_of(saved)
    if not (ours or theirs):
        return
    problem = None
    if not (ours and theirs):
        problem = f"only the {'model' if ours else 'checkpoint'} has it as a managed-collision table"
    elif (ours.scheme, dict(ours.arrays)) != (theirs.scheme, dict(theirs.arrays)):
        problem = (
            f"the model's id map is {ours.scheme} with {sorted(ours.arrays)}, and the checkpoint's "
            f"{theirs.scheme} with {sorted(theirs.arrays)}"
        )
    else:
        hashed = ours.scheme == "hashed" or ours.parameters["hashes_input"]
        for name in ["hashes_input", "buckets", *(["input_hash_size"] if hashed else [])]:
            if (now := ours.parameters.get(name)) != (then := theirs.parameters.get(name)):
                problem = f"{name} is {now} in the model and {then} in the checkpoint"
        if ours.scheme == "hashed" and live.shape != saved.shape:
            problem = "a hashed id map cannot change its number of rows"
    if problem:
        message = f"{problem}, so ids would not find their rows; leave it out with tables=[...]"
        raise MismatchError(message, table=live.key)
    if ours and theirs and needs_rerouting(ours, theirs):
        shards = f"{len(theirs.shard_bounds) - 1} shards to {len(ours.shard_bounds) - 1}"
        report.converted.append(Note(live.key, f"ids re-routed from {shards}, each with its rows"))


def needs_rerouting(ours: IdMap, theirs: IdMap) -> bool:
    routing = [(m.shard_bounds, m.parameters.get("input_hash_size")) for m in (ours, theirs)]
    return ours.scheme == "sorted" and routing[0] != routing[1]


def check_shard(live: LiveIdMap, saved_map: IdMap, saved: SavedEntry) -> None:
    """A faulty writer's map has intact checksums, but would lose ids in silence."""
    if ROWS in saved_map.arrays:
        stored, shard = RawIds(saved_map, saved.readers.__getitem__), live.pieces[RAW_IDS].box.rows
        stored.check_order(shard)
        stored.check_rows(shard)


class Rerouting:
    """One shard's share of the saved ids. Finding it scans the whole saved map, a slab at a time."""

    def __init__(self, live: LiveIdMap, saved: SavedEntry) -> None:
        assert isinstance(saved.entry, TableEntry) and saved.entry.id_map
        self._live, self._readers = live, saved.readers
        bounds = live.record.shard_bounds
        self._start, self._stop = live.pieces[RAW_IDS].box.rows
        self.shard = bounds.index(self._start)
        found = [np.empty((3, 0), np.int64)]
        for block in RawIds(saved.entry.id_map, saved.readers.__getitem__).in_entry_order():
            mine = live.owners(block.raw_ids) == self.shard
            found.append(np.stack([block.raw_ids[mine], block.entries[mine], block.rows[mine]]))
        ids = np.hstack(found)

        self.overflow = max(0, ids.shape[1] - (self._stop - self._start - 1))  # the last row holds no id
        if self.overflow:
            scores = [self._saved(name, ids[1]) for name in _KEEP_BY if name in live.pieces]
            ids = ids[:, np.lexsort([ids[0], *scores])[self.overflow :]]
        # Rows are dealt out in their saved order, so that the table is read from top to bottom.
        self._ids, self._entries, self._rows = ids[:, np.argsort(ids[2])]
        saved_ends = saved.entry.id_map.shard_bounds[1:]
        self._shared_row = saved_ends[self.shard * len(saved_ends) // (len(bounds) - 1)] - 1

    def _saved(self, name: str, entries: NDArray) -> NDArray:
        return View(self._readers[f"id_map/{name}"]).take(entries)

    def moved(self, view: View) -> list[View]:
        """A row-aligned array in its new order, and the row that serves unknown ids."""
        return [
            MovedView(view, self._rows, self._start),
            MovedView(view, np.array([self._shared_row]), self._stop - 1),
        ]

    def tasks(self, staging: Staging) -> Iterator[Task]:
        return (partial(self._fill, name) for name in self._live.pieces)

    def _fill(self, name: str) -> None:
        order, size = np.argsort(self._ids), self._stop - self._start
        if name == ROWS:
            values = self._start + np.concatenate([order, np.arange(len(order), size)])
        else:
            values = np.full(size, self._live.record.free_id if name == RAW_IDS else 0)
            values[: len(order)] = (self._ids if name == RAW_IDS else self._saved(name, self._entries))[order]
        self._live.pieces[name].tensor.copy_(torch.from_numpy(values))


def check_overflows(counts: Mapping[tuple[str, int], int], evict: bool) -> list[Note]:
    """`counts` has the ids that found no room, by table key and shard."""
    totals: Counter[str] = Counter()
    for (key, _), count in counts.items():
        totals[key] += count
    for key, count in (+totals).items():
        if not evict:
            message = f"{count:,} ids do not fit in the shards that now own them"
            raise MismatchError(f"{message}; add rows, or pass evict=True to drop the least used", table=key)
    return [Note(key, f"{count:,} of its least used ids were evicted") for key, count in (+totals).items()]
