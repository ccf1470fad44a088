"""What a follower asks of a load: that all is read and checked first, and that ids are read only once."""

import copy
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, Retained
from embzarr.array.spool import Spool
from embzarr.checkpoint.pairing import Catalog
from embzarr.checkpoint.tree import StoredEntry
from embzarr.errors import CheckpointError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.run import INFINITY, NAN, NotFinite, worst_in
from embzarr.parallel import Task, run_tasks
from embzarr.rows.id_index import IndexedIds
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.labels import id_indexes
from embzarr.torch.live.shards import LocalShard, numpy_view
from embzarr.torch.live.staging import SLAB_BYTES, ShardSource, Staging
from embzarr.torch.live.tensors import as_tensor


class NotFiniteError(CheckpointError):
    pass


class Following:
    """What a follower keeps from one load to the next."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ids: Catalog[IndexedIds] = id_indexes({}, {}, "table with ids")
        """Those of the rows that the model has now."""
        self.at_start: NotFinite | None = NotFinite({}, {})
        """For a first load, that of the run's oldest checkpoint. None if its writer did not look."""
        self._retained: dict[Hashable, ArraySource] = {}
        self._needed: set[Hashable] = set()

    def with_retained_ids(self, stored: StoredEntry) -> StoredEntry:
        """A delta's ids and id maps are mostly its base's, which are then in memory from the load before."""
        holder = stored.base or stored
        readers = {path: each for path, each in holder.readers.items() if holder.entry.row_space.owns(path)}
        self._needed.update(each.lineage().whole for each in readers.values())
        retained = {
            path: self._retained.setdefault(each.lineage().whole, Retained(each))
            for path, each in readers.items()
        }
        holder = holder.with_arrays(retained)
        if not stored.base:
            return holder
        delta = copy.copy(stored)
        delta.base = holder
        return delta

    def has_loaded(self, ids: Catalog[IndexedIds]) -> None:
        self.ids, self.at_start = ids, NotFinite({}, {})
        self._retained = {name: self._retained[name] for name in self._needed}
        self._needed = set()

    def check_finite(self, live: LiveEntry, saved_key: str, found: Mapping[int, str]) -> None:
        """`found` is a rehearsal's. What the model holds already, or the run began with, is intended."""
        shards = [shard for each in live.arrays.values() for shard in each]
        new = {found[id(shard)] for shard in shards if id(shard) in found}
        if not new:
            return
        start = self.at_start
        if start is None or INFINITY in (start.parameters.get(saved_key), start.others.get(saved_key)):
            new.discard(INFINITY)
        held = {worst for shard in shards for worst in _not_finite_in(shard)}
        new -= held if live.is_buffer else held & {INFINITY}
        if new:
            what = "a NaN" if NAN in new else "an infinity"
            raise NotFiniteError(f"it has {what}", table=live.entry.key)


def _not_finite_in(shard: LocalShard) -> Iterator[str | None]:
    source = ShardSource(shard.box.ends, dtypes.logical_name(shard.tensor.dtype, ""), [shard], Staging())
    return (worst_in(source.read(slab), source.dtype) for slab in source.slabs(shard.box, SLAB_BYTES))


class Rehearsal(Staging):
    """Takes the place of the model's memory while a load reads. Then `perform` needs no checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self._spool, self._staging = Spool(tempfile.gettempdir()), Staging()
        self._writes: list[Task] = []
        self.not_finite: dict[int, str] = {}
        """By the `id` of a shard, the worst that it would be given."""

    def is_direct(self, shard: LocalShard, dtype: str) -> bool:
        return False

    @contextmanager
    def writing(self, shard: LocalShard, dtype: str, box: Box) -> Iterator[NDArray]:
        values = np.empty(box.sizes, dtypes.stored(dtype))
        yield values
        self._keep(shard, dtype, values, partial(self._write, box))

    def put(self, shard: LocalShard, dtype: str, rows: NDArray, values: NDArray) -> None:
        self._keep(shard, dtype, values, partial(self._put, rows))

    def _put(self, rows: NDArray, shard: LocalShard, dtype: str, values: NDArray) -> None:
        self._staging.put(shard, dtype, rows, values)

    def _write(self, box: Box, shard: LocalShard, dtype: str, values: NDArray) -> None:
        with self._staging.writing(shard, dtype, box) as out:
            out[...] = values

    def _keep(self, shard: LocalShard, dtype: str, values: NDArray, write: Callable[..., Any]) -> None:
        if (own := dtypes.logical_name(shard.tensor.dtype, "")) != dtype:  # a cast may overflow
            values = numpy_view(as_tensor(values, dtype).to(shard.tensor.dtype))
        if (worst := worst_in(values, own)) == NAN:
            self.not_finite[id(shard)] = NAN
        elif worst:
            self.not_finite.setdefault(id(shard), worst)
        read = partial(self._spool.read, self._spool.append(values), values.shape, own)
        self._writes.append(lambda: write(shard, own, read()))

    def perform(self) -> None:
        run_tasks(self._writes)
