"""Tables with an id map. A load takes the map as it is, or moves each id to the shard that now owns it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from embzarr import stack
from embzarr.array.source import ArraySource, InMemory
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import UnsupportedError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.row_space import HASHED, RAW_IDS, ROWS, SORTED, IdMap
from embzarr.rows.space import NO_ROW
from embzarr.torch.live.entry import LiveEntry, ReadPlan, RowChange
from embzarr.torch.live.shards import LocalShard, shard_at
from embzarr.torch.live.staging import ReadRequest, RowMoves, Staging

# The ids that are kept when a shard overflows are the most used, then the most recent.
_KEEP_BY = ("last_access_iter", "counts")


class ManagedCollisionTable(LiveEntry):
    """A table together with this rank's shard of its managed-collision module."""

    def __init__(self, table: LiveEntry, module: Any, collection: Any) -> None:
        super().__init__(**vars(table))
        self._table, self._module = table, module
        self._id_map, self._map_shards = _describe(module, collection, table.entry.key)
        paths = {f"id_map/{name}": [shard] for name, shard in self._map_shards.items()}
        self.entry, self.arrays = replace(table.entry, row_space=self._id_map), table.arrays | paths
        if self._id_map.scheme == SORTED:  # `DMPCollection.sync` merges only hashed maps
            self.unsynced += tuple(paths)

    def untrained_parameters(self) -> list[torch.Tensor]:
        return list(self._module.parameters())

    def read_values(self, source: ArraySource, change: RowChange | None, plan: ReadPlan) -> None:
        self._table.read_values(source, change, plan)  # which may quantize them

    def plan_reads(
        self, stored: StoredEntry, with_state: bool, change: RowChange | None, plan: ReadPlan
    ) -> None:
        saved, stored_map = stored.entry.row_space, stored.id_map()
        assert isinstance(saved, IdMap) and stored_map
        plan.after_reading.append(partial(self._resume, saved))
        if self._id_map.needs_rerouting(saved):
            self._plan_rerouting(stored, with_state, plan)
            return
        if ROWS in saved.arrays:  # a faulty writer's map has intact checksums, but would lose ids in silence
            stored_map.check_order(self._map_shards[RAW_IDS].box.rows)
            stored_map.check_rows(self._map_shards[RAW_IDS].box.rows)
        super().plan_reads(stored, with_state, change, plan)
        plan.requests += [ReadRequest(stored.array(f"id_map/{n}"), s) for n, s in self._map_shards.items()]

    def _plan_rerouting(self, stored: StoredEntry, with_state: bool, plan: ReadPlan) -> None:
        assert isinstance(stored.entry.row_space, IdMap)
        bounds, (start, stop) = self._id_map.shard_bounds, self._map_shards[RAW_IDS].box.rows
        shard = bounds.index(start)
        (ids, items, rows), overflow = self._own_ids(stored, shard, room=stop - start - 1)
        plan.evictions[self.entry.key, shard] = overflow

        saved_ends = stored.entry.row_space.shard_bounds[1:]
        shared_row = saved_ends[shard * len(saved_ends) // (len(bounds) - 1)] - 1  # it serves unknown ids

        places = self._rows_for(ids, plan.keeps_rows)
        moves = RowMoves.in_saved_order(np.append(rows, shared_row), np.append(places, stop - 1))
        by_id = ReadPlan()
        self.read_values(stored.values(), None, by_id)
        for source, shards, by_row in self.slots(stored, with_state):
            (by_id if by_row else plan).read(source, shards)
        plan.requests += [each.only(moves) for each in by_id.requests]

        order, size = np.argsort(ids), stop - start
        for name, target in self._map_shards.items():
            if name == ROWS:
                values = np.append(
                    places[order], np.setdiff1d(np.arange(start, stop), places, assume_unique=True)
                )
            else:
                values = np.full(size, self._id_map.free_id if name == RAW_IDS else 0)
                kept = ids if name == RAW_IDS else stored.array(f"id_map/{name}").take(items)
                values[: len(order)] = kept[order]
            plan.requests.append(
                ReadRequest(InMemory(values, "int64"), LocalShard(Box.whole((size,)), target.tensor))
            )

    def _rows_for(self, ids: NDArray, keeps_rows: bool) -> NDArray:
        """Any of this shard's rows but the last."""
        box, rows = self._map_shards[RAW_IDS].box, np.full(len(ids), NO_ROW)
        if keeps_rows:
            held, their_rows = (
                Staging().read(self._map_shards[name], "int64", box) for name in (RAW_IDS, ROWS)
            )
            items = held.searchsorted(ids).clip(max=len(held) - 1)
            rows = np.where(
                (held[items] == ids) & (their_rows[items] < box.rows[1] - 1), their_rows[items], rows
            )
        is_new = rows == NO_ROW
        rows[is_new] = np.setdiff1d(np.arange(*box.rows), rows[~is_new], assume_unique=True)[: is_new.sum()]
        return rows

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
        module._input_history_buffer_size = -1

    def shard_state(self) -> dict[str, Any]:
        """The ids seen since the last eviction round, which TorchRec keeps outside its state dict."""
        module = self._module
        if self._id_map.scheme != SORTED or module._input_history_buffer_size < 0:
            return super().shard_state()
        count = module._current_history_buffer_offset
        history = {
            "ids": module._history_accumulator[:count],
            "metadata": {name: values[:count] for name, values in module._history_metadata.items()},
            "capacity": module._input_history_buffer_size,
            "steps": 0 if module._current_iter < 0 else module._current_iter - module._last_eviction_iter,
            "evicted_rows": module._evicted_emb_indices if module._evicted else None,
        }
        return super().shard_state() | {"history": history}

    def plan_shard_state(
        self,
        stored: StoredEntry,
        own: Mapping[str, Any] | None,
        everyone: Iterable[Mapping[str, Any]],
        plan: ReadPlan,
    ) -> None:
        super().plan_shard_state(stored, own, everyone, plan)
        if self.is_serving or self._id_map.scheme != SORTED:
            return
        if own and not self._id_map.needs_rerouting(stored.entry.row_space):
            history = own.get("history")
        else:
            history = self._rerouted_history(everyone)
        if history:
            plan.objects.append(partial(self._set_history, history))

    def _rerouted_history(self, everyone: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
        """Each id goes to the shard that now owns it, from the first replica of the one that saw it."""
        by_shard: dict[str, Any] = {}
        for each in everyone:
            if "history" in each:
                by_shard.setdefault(str(each["shards"]), each["history"])
        if not (saved := list(by_shard.values())):
            return None
        bounds, ids = self._id_map.shard_bounds, torch.cat([each["ids"] for each in saved])
        shard = bounds.index(self._map_shards[RAW_IDS].box.rows[0])
        mine = torch.from_numpy(owners(ids.numpy(), self._module.input_size(), len(bounds) - 1) == shard)
        share = ceil_div(sum(each["capacity"] for each in saved), len(bounds) - 1)
        return {
            "ids": ids[mine],
            "metadata": {
                name: torch.cat([e["metadata"][name] for e in saved])[mine] for name in saved[0]["metadata"]
            },
            # The module drops what does not fit, and ids need not spread evenly over the new shards.
            "capacity": int(mine.sum()) + max(share, *(each["capacity"] for each in saved)),
            "steps": max(each["steps"] for each in saved),
            "evicted_rows": None,
        }

    def _set_history(self, history: Mapping[str, Any]) -> None:
        module, count = self._module, len(history["ids"])

        def with_room(values: torch.Tensor) -> torch.Tensor:
            buffer = torch.zeros(
                history["capacity"], dtype=torch.int64, device=module._mch_sorted_raw_ids.device
            )
            buffer[:count] = values
            return buffer

        module._history_accumulator = with_room(history["ids"])
        for name, values in history["metadata"].items():
            module.register_buffer(f"_history_{name}", with_room(values), persistent=False)
            module._history_metadata[name] = getattr(module, f"_history_{name}")
        module._input_history_buffer_size, module._current_history_buffer_offset = history["capacity"], count
        module._current_iter = int(module._current_iter_tensor)
        # A round falls only on the very step at which the interval ends, and that may be shorter now.
        module._last_eviction_iter = module._current_iter - min(
            history["steps"], module._eviction_interval - 1
        )
        if history["evicted_rows"] is not None:
            module._evicted, module._evicted_emb_indices = True, history["evicted_rows"].to(module.device)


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
