"""Tables with an id map. A load takes the map as it is, or moves each id to the shard that now owns it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from embzarr import stack
from embzarr.array.source import InMemory, Moved
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import HASHED, RAW_IDS, ROWS, SORTED, IdMap
from embzarr.format.geometry import Box, ceil_div
from embzarr.torch.live import LiveEntry, ReadPlan
from embzarr.torch.matching import needs_rerouting
from embzarr.torch.shards import LocalShard, shard_at
from embzarr.torch.staging import ReadRequest

# The ids that are kept when a shard overflows are the most used, then the most recent.
_KEEP_BY = ("last_access_iter", "counts")


class ManagedCollisionTable(LiveEntry):
    """A table together with this rank's shard of its managed-collision module."""

    def __init__(self, table: LiveEntry, module: Any, collection: Any) -> None:
        super().__init__(**vars(table))
        self._module = module
        self._id_map, self._map_shards = _describe(module, collection, table.entry.key)
        paths = {f"id_map/{name}": [shard] for name, shard in self._map_shards.items()}
        self.entry, self.arrays = replace(table.entry, id_map=self._id_map), table.arrays | paths
        if self._id_map.scheme == SORTED:  # `DMPCollection.sync` merges only hashed maps
            self.unsynced += tuple(paths)

    def untrained_parameters(self) -> list[torch.Tensor]:
        return list(self._module.parameters())

    def plan_reads(self, stored: StoredEntry, with_state: bool, plan: ReadPlan) -> None:
        saved, stored_map = stored.entry.id_map, stored.id_map()
        assert saved and stored_map
        plan.after_reading.append(partial(self._resume, saved))
        if needs_rerouting(self._id_map, saved):
            self._plan_rerouting(stored, with_state, plan)
            return
        if ROWS in saved.arrays:  # a faulty writer's map has intact checksums, but would lose ids in silence
            stored_map.check_order(self._map_shards[RAW_IDS].box.rows)
            stored_map.check_rows(self._map_shards[RAW_IDS].box.rows)
        super().plan_reads(stored, with_state, plan)
        plan.requests += [ReadRequest(stored.array(f"id_map/{n}"), s) for n, s in self._map_shards.items()]

    def _plan_rerouting(self, stored: StoredEntry, with_state: bool, plan: ReadPlan) -> None:
        assert stored.entry.id_map
        bounds, (start, stop) = self._id_map.shard_bounds, self._map_shards[RAW_IDS].box.rows
        shard = bounds.index(start)
        (ids, items, rows), overflow = self._own_ids(stored, shard, room=stop - start - 1)
        plan.evictions[self.entry.key, shard] = overflow

        saved_ends = stored.entry.id_map.shard_bounds[1:]
        shared_row = saved_ends[shard * len(saved_ends) // (len(bounds) - 1)] - 1  # it serves unknown ids
        for source, shards, per_row in self.sources(stored, with_state):
            moved = [Moved(source, rows, start), Moved(source, np.array([shared_row]), stop - 1)]
            plan.requests += [
                ReadRequest(each, s) for each in (moved if per_row else [source]) for s in shards
            ]

        order, size = np.argsort(ids), stop - start
        for name, target in self._map_shards.items():
            if name == ROWS:
                values = start + np.concatenate([order, np.arange(len(order), size)])
            else:
                values = np.full(size, self._id_map.free_id if name == RAW_IDS else 0)
                values[: len(order)] = (
                    ids if name == RAW_IDS else stored.array(f"id_map/{name}").take(items)
                )[order]
            plan.requests.append(
                ReadRequest(InMemory(values, "int64"), LocalShard(Box.whole((size,)), target.tensor))
            )

    def _own_ids(self, stored: StoredEntry, shard: int, room: int) -> tuple[NDArray, int]:
        """This shard's raw ids, their saved items and their saved rows; and how many found no room."""
        stored_map, found = stored.id_map(), [np.empty((3, 0), np.int64)]
        assert stored_map
        shards = len(self._id_map.shard_bounds) - 1
        for block in stored_map.in_item_order():
            mine = owners(block.raw_ids, self._module.input_size(), shards) == shard
            found.append(np.stack([block.raw_ids[mine], block.items[mine], block.rows[mine]]))
        ids = np.hstack(found)
        if overflow := max(0, ids.shape[1] - room):
            scores = [
                stored.array(f"id_map/{name}").take(ids[1]) for name in _KEEP_BY if name in self._map_shards
            ]
            ids = ids[:, np.lexsort([ids[0], *scores])[overflow:]]
        # Rows are given out in their saved order, so that the table is read from top to bottom.
        return ids[:, np.argsort(ids[2])], overflow

    def _resume(self, saved: IdMap) -> None:
        """Also forget the ids and evictions that the module has queued since before the load."""
        module = self._module
        if self._id_map.scheme == HASHED:
            module._evicted_indices = []
            return
        module._current_iter_tensor.fill_(saved.parameters.get("current_iter", 0))
        module._current_iter, module._current_history_buffer_offset, module._evicted = -1, 0, False


def owners(raw_ids: NDArray, input_hash_size: int, shards: int) -> NDArray:
    """The shard that each id is sent to, by the very operator that routes a batch."""
    ids = torch.from_numpy(raw_ids)
    counts, *_, places = torch.ops.fbgemm.block_bucketize_sparse_features(
        ids.new_tensor([len(ids)]),
        ids,
        bucketize_pos=False,
        sequence=True,
        block_sizes=ids.new_tensor([ceil_div(input_hash_size, shards)]),
        my_size=shards,
        total_num_blocks=ids.new_tensor([shards]),
        keep_orig_idx=True,
    )
    found: NDArray = torch.searchsorted(counts.cumsum(0), places, right=True).numpy()
    return found


def _describe(module: Any, collection: Any, key: str) -> tuple[IdMap, dict[str, LocalShard]]:
    parameters: dict[str, Any] = {"input_hash_size": module.input_size()}
    class_name = type(module).__name__
    if class_name == "MCHManagedCollisionModule":
        scheme, free_id, start = SORTED, torch.iinfo(torch.int64).max, module._output_global_offset
        bounds = [bound for bound in module._output_segments_tensor.tolist() if bound >= 0]
        arrays = {RAW_IDS: module._mch_sorted_raw_ids, ROWS: module._mch_remapped_ids_mapping}
        arrays |= {name: getattr(module, f"_mch_{name}") for name in module._mch_metadata}
        hashes = module._input_hash_func is not None and collection.need_preprocess
        parameters |= {"current_iter": int(module._current_iter_tensor), "hashes_input": hashes}
    elif class_name == "HashZchManagedCollisionModule":
        scheme, free_id, bounds = HASHED, -1, module._output_segments
        start, parameters["buckets"] = bounds[module._start_bucket], module.buckets()
        if module.input_mapper._inference_dispatch_div_train_world_size:
            parameters["hashes_input"] = True  # the map holds only what routing leaves of each id
        arrays = {RAW_IDS: module._hash_zch_identities[:, 0]}
        if (metadata := module._hash_zch_metadata) is not None and metadata.numel():
            arrays["metadata"] = metadata[:, 0]
        if (runtime := stack.hash_zch_runtime_meta(module)) is not None:
            arrays |= {f"runtime_meta_{i}": column for i, column in enumerate(runtime.unbind(1))}
    else:
        raise UnsupportedError(f"the id map of {class_name} is not supported", table=key)
    types = {name: dtypes.logical_name(values.dtype, key) for name, values in arrays.items()}
    shards = {name: shard_at((start,), values, key) for name, values in arrays.items()}
    return IdMap(scheme, tuple(bounds), free_id, types, parameters), shards
