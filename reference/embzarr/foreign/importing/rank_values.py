"""Keep the buffers and the extra state on which the ranks differ, as a live save does."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.foreign.contents import ANY_RANK, Contents, Copies, ForeignArray, Leaves, nest
from embzarr.foreign.importing.options import ImportReport
from embzarr.foreign.importing.sections import Sections, all_same, one_value, plain
from embzarr.format import state
from embzarr.format.entries import Entry, StateEntry
from embzarr.format.geometry import Box
from embzarr.format.state import MODEL, REPLICAS, TENSOR, JobState, RankRecords
from embzarr.format.tagged import Tagged

_KEPT = "the ranks saved different values, and each is kept for its rank"

_ByRank = dict[int, Any]


class RankValues:
    def __init__(
        self, contents: Contents, sections: Sections, buffers: Iterable[Entry], report: ImportReport
    ) -> None:
        """`buffers` are the dense entries whose copies differ."""
        self._ranks = range(contents.world_size)
        self._replicas: dict[str, Any] = {}
        self._records: dict[str, RankRecords] = {}
        self.arrays: list[tuple[StateEntry, ArraySource]] = []
        self.extra_state: dict[str, Any] = {}
        """The lowest rank's."""
        differing = {}
        for key, leaves in sections.extra_state.items():
            values = self._by_rank(key, leaves) if contents.has_rank_copies else {0: one_value(key, leaves)}
            self.extra_state[key] = values[min(values)]
            if not all_same(values.values()):
                differing[key] = values
                report.notes.add(key, _KEPT)
        if differing:
            self._add_records(differing)
        for entry in buffers:
            self._add_replicas(entry, sections.dense[entry.key])
            report.notes.add(entry.key, _KEPT)

    @property
    def manifest(self) -> JobState:
        return JobState(len(self._ranks), {REPLICAS: self._replicas} if self._replicas else {}, self._records)

    def _by_rank(self, key: str, leaves: Leaves) -> _ByRank:
        """Ranks may differ in which leaves they have, too."""
        values = {}
        for rank in self._ranks:
            own = {
                path: plain(key, copies.get(rank, copies.get(ANY_RANK)))
                for path, copies in leaves.items()
                if rank in copies or ANY_RANK in copies
            }
            if own:
                values[rank] = nest(own)
        return values

    def _add_records(self, values: dict[str, _ByRank]) -> None:
        owns = ({key: each[rank] for key, each in values.items() if rank in each} for rank in self._ranks)
        records = [
            state.pack_record(state.to_tagged(own, MODEL, lambda *_: None), bytearray()) for own in owns
        ]
        offsets = (0, *accumulate(map(len, records)))
        entry = StateEntry(key=f"state:{MODEL}/ranks", shape=(offsets[-1],), dtype="uint8")
        self._records[MODEL] = RankRecords(entry.key, offsets)
        self.arrays.append((entry, InMemory(np.frombuffer(b"".join(records), np.uint8), "uint8")))

    def _add_replicas(self, entry: Entry, copies: Copies) -> None:
        key = f"state:{REPLICAS}/{len(self._replicas)}"
        others = _stacked([copies[rank] for rank in sorted(copies)[1:]])
        described = {"replicas": len(copies), "others": Tagged(TENSOR, {"key": key})}
        self._replicas[entry.key] = {entry.value_path: described}
        self.arrays.append((StateEntry(key=key, shape=others.shape, dtype=others.dtype), others))


def _stacked(arrays: list[ForeignArray]) -> ForeignArray:
    """One below another. A scalar is one row."""
    (height, *others), parts = arrays[0].shape, []
    for number, array in enumerate(arrays):
        for part in array.filled:
            box = part.box if array.tensor_shape else Box.whole((1,))
            start, stop = (row + number * height for row in box.rows)
            parts.append(part.placed_at(box.with_rows(start, stop), part.strides or (0,)))
    return ForeignArray((len(arrays) * height, *others), arrays[0].dtype, parts)
