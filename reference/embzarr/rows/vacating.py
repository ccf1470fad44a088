"""Take the ids of some rows away: from a table's ids, whose index is built anew, or from its id map."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.array.spool import Spool
from embzarr.format.dtypes import NDArray
from embzarr.format.ranges import RowRanges
from embzarr.format.row_space import HASHED, INT64, RAW_IDS, ROWS, SORTED, IdMap
from embzarr.rows.id_index import BuiltIds, build_ids
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import slabs


def without_rows(ids: StoredIds, rows: RowRanges, spool: Spool) -> BuiltIds:
    """Neither the old index nor the ids of those rows are read."""

    def batches() -> Iterator[NDArray]:
        for span in slabs(0, ids.record.length):
            numbers = np.arange(*span)
            batch, kept = np.ma.masked_all(len(numbers), ids.dtype), ~rows.contains(numbers)
            batch[kept] = ids.take(numbers[kept])
            yield batch

    return build_ids(batches(), ids.key, spool)


def without_items(
    id_map: IdMap, sources: Mapping[str, ArraySource], items: NDArray
) -> tuple[dict[str, ArraySource], NDArray]:
    """The map's arrays by path, and the rows that have lost their ids.

    The items' own elements are not used.
    """
    arrays = {path.partition("/")[2]: each.read(each.whole).copy() for path, each in sources.items()}
    rows = items.copy()
    for name, values in arrays.items():
        values[items] = id_map.free_id if name == RAW_IDS else 0
    for start, stop in pairwise(id_map.shard_bounds):
        if not (inside := (start <= items) & (items < stop)).any():
            continue
        if ROWS in arrays:
            others = np.delete(arrays[ROWS][start:stop], items[inside] - start)
            arrays[ROWS][items[inside]] = rows[inside] = np.setdiff1d(np.arange(start, stop), others)
        if id_map.scheme == SORTED:
            order = np.argsort(arrays[RAW_IDS][start:stop], kind="stable")
            for values in arrays.values():
                values[start:stop] = values[start:stop][order]
    if id_map.scheme == HASHED:
        _keep_probes_going(id_map, arrays[RAW_IDS], items)
    result: dict[str, ArraySource] = {
        path: InMemory(arrays[path.partition("/")[2]], each.dtype) for path, each in sources.items()
    }
    return result, rows


def _keep_probes_going(id_map: IdMap, raw_ids: NDArray, items: NDArray) -> None:
    """A search for an id stops at a free item. So one that an id may lie behind gets a placeholder."""
    buckets = id_map.parameters.get("buckets")
    size = len(raw_ids) // buckets if type(buckets) is int and 0 < buckets <= len(raw_ids) else len(raw_ids)
    for item in 2 * sorted(items.tolist(), reverse=True):  # twice, as a search wraps around its bucket
        following = item - item % size + (item + 1) % size
        if following < len(raw_ids) and raw_ids[following] != id_map.free_id:
            raw_ids[item] = INT64[0] + item
