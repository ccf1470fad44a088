"""Make a source's other objects loadable: through `state=` and `rank_state=`, `scheduler=` and `rng=`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.errors import UnsupportedError, UsageError
from embzarr.foreign.contents import (
    ANY_RANK,
    ByRank,
    Copies,
    KeyPath,
    Leaves,
    SourceContents,
    all_same,
    dotted,
    nest,
    original_of,
)
from embzarr.foreign.importing.options import ImportReport
from embzarr.foreign.importing.sections import Sections
from embzarr.foreign.tensors import ForeignArray, stacked
from embzarr.format import state
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import STATE_PREFIX, Entry, StateEntry
from embzarr.format.state import (
    IMPORTED,
    MODEL,
    OWN_PREFIX,
    REPLICAS,
    RNG,
    SCHEDULERS,
    TENSOR,
    JobState,
    RankRecords,
)
from embzarr.format.tagged import Tagged
from embzarr.messages import Note

_KEPT = "the ranks saved different values, and each is kept for its rank"
_MOST_INLINE = 16
_GLOBAL_GENERATOR = re.compile(
    r"(?!.*(loader|sampler|generator_state|dataset|worker)).*(rng|random)", re.IGNORECASE
)
_GENERATOR_BYTES = {5056: "torch", 16: "cuda"}


class ImportedState:
    """The checkpoint's job state, and the arrays of its entries."""

    def __init__(
        self, contents: SourceContents, sections: Sections, buffers: list[Entry], report: ImportReport
    ) -> None:
        """`buffers` are the dense entries whose copies differ."""
        self._contents, self._report, self._ranks = contents, report, range(contents.world_size)
        self._values: dict[str, Any] = {}
        self._records: dict[str, RankRecords] = {}
        self.arrays: list[tuple[StateEntry, ArraySource]] = []
        self.to_check: list[tuple[str, ForeignArray]] = []
        """Those that are copied later, each with its key."""
        self._add_extra_state(sections.extra_state)
        for entry in buffers:
            self._add_replicas(entry, sections.dense[entry.key])
        for name, leaves in sections.objects.items():
            self._add_object(name, leaves)
        if sections.objects:
            self._values[IMPORTED] = contents.tool
        self._add_schedulers(sections.others)
        self._add_generators(sections.others)

    @property
    def manifest(self) -> JobState:
        return JobState(len(self._ranks), self._values, self._records)

    def _add_extra_state(self, by_key: Mapping[str, Leaves]) -> None:
        shared = {key: nest(_firsts(leaves)) for key, leaves in by_key.items() if not self._differ(leaves)}
        if shared:
            self._values[MODEL] = self._tagged(MODEL, shared)
        if own := {key: self._by_rank(leaves) for key, leaves in by_key.items() if key not in shared}:
            self._add_named_records(MODEL, own)
            self._report.notes += [Note(key, _KEPT) for key in own]

    def _add_object(self, name: str, leaves: Leaves) -> None:
        try:
            if name.startswith(OWN_PREFIX) or not name:
                raise UnsupportedError("its name is reserved")
            if self._differ(leaves):
                by_rank = self._by_rank(leaves)
                self._add_records(name, [by_rank.get(rank, {}) for rank in self._ranks])
                self._report.notes.add(name, f"{_KEPT}; load it with rank_state=")
            else:
                self._values[name] = self._tagged(name, nest(_firsts(leaves)))
                self._report.notes.add(name, "kept as job state, which state= loads")
        except (UnsupportedError, UsageError) as error:
            if any(copies.could_be_weights for copies in leaves.values()):
                raise
            self._report.notes.add(
                name, f"it is only in metadata, and state= cannot load it: {error.message}"
            )

    def _add_schedulers(self, leaves: Leaves) -> None:
        """No source says which class one has, or which parameters its groups held."""
        found = [path[:-1] for path in leaves if path[-1] == "_last_lr" and path[:-1]]
        found = [path for path in found if not any(path[: len(each)] == each != path for each in found)]
        saved: list[dict[str, Any]] = []
        for path in found:
            own = _below(path, leaves)
            if self._differ(own):
                return
            with suppress(UnsupportedError):
                value = state.to_tagged(nest(_firsts(own)), dotted(path), _inline)
                saved.append({"class": None, "state": value, "by_group": []})
        if found and len(saved) == len(found):
            self._values[SCHEDULERS] = saved
            self._report.notes += [
                Note(dotted(path), "a scheduler, which scheduler= loads") for path in found
            ]

    def _add_generators(self, leaves: Leaves) -> None:
        found: dict[str, list[tuple[KeyPath, Leaves]]] = {}
        for kind, path, own in _generators_in(leaves):
            found.setdefault(kind, []).append((path, own))
        chosen = {kind: each[0] for kind, each in found.items() if len(each) == 1}
        by_rank = {kind: self._by_rank(own) for kind, (_, own) in chosen.items()}
        if not by_rank:
            return
        if len(self._ranks) > 1 and not self._contents.has_rank_copies:
            text = "only one rank's generators were saved, so rng=True gives them to every rank"
            self._report.warnings.add(self._contents.index_file, text)
        self._add_named_records(RNG, by_rank)
        self._report.notes += [
            Note(dotted(path), f"the {kind} generator, which rng=True loads")
            for kind, (path, _) in chosen.items()
        ]

    def _differ(self, leaves: Leaves) -> bool:
        return self._contents.has_rank_copies and any(map(self._differs, leaves.values()))

    def _differs(self, copies: Copies) -> bool:
        is_shared = ANY_RANK in copies or (copies.is_array and copies.first.sharded)
        if len(copies) < len(self._ranks) and not is_shared:
            return True
        if copies.is_array:
            return copies.differing_rank is not None
        return not all_same(copies.values())

    def _by_rank(self, leaves: Leaves) -> ByRank:
        """Ranks may differ in which leaves they have, too."""
        values = {}
        for rank in self._ranks:
            own = {}
            for path, copies in leaves.items():
                for_all = ANY_RANK if self._contents.has_rank_copies else min(copies)
                writer = rank if rank in copies else for_all
                if writer in copies:
                    own[path] = original_of(copies[writer])
            if own:
                values[rank] = nest(own)
        return values

    def _tagged(self, name: str, value: Any) -> Any:
        """Large tensors become entries."""
        arrays: list[tuple[StateEntry, ForeignArray]] = []

        def store(array: Any, path: state.Path) -> Tagged | None:
            if not isinstance(array, ForeignArray) or array.size <= _MOST_INLINE:
                return _inline(array, path)
            key = f"{STATE_PREFIX}{name}/{len(arrays)}"
            arrays.append((StateEntry(key=key, shape=array.tensor_shape, dtype=array.dtype), array))
            return Tagged(TENSOR, {"key": key} | ({"sharded": True} if array.sharded else {}))

        tagged = state.to_tagged(value, name, store)
        self.arrays += arrays
        self.to_check += [(name, array) for _, array in arrays]
        return tagged

    def _add_records(self, name: str, by_rank: list[Any]) -> None:
        records = [state.record_of(value, name, _elements) for value in by_rank]
        offsets = (0, *accumulate(map(len, records)))
        entry = StateEntry(key=f"{STATE_PREFIX}{name}/ranks", shape=(offsets[-1],), dtype="uint8")
        self._records[name] = RankRecords(entry.key, offsets)
        self.arrays.append((entry, InMemory(np.frombuffer(b"".join(records), np.uint8), "uint8")))

    def _add_named_records(self, name: str, values: Mapping[str, ByRank]) -> None:
        """Each rank's record is a dict of those values that it has."""
        by_rank = [{key: each[rank] for key, each in values.items() if rank in each} for rank in self._ranks]
        self._add_records(name, by_rank)

    def _add_replicas(self, entry: Entry, copies: Copies) -> None:
        replicas = self._values.setdefault(REPLICAS, {})
        key = f"{STATE_PREFIX}{REPLICAS}/{len(replicas)}"
        others = stacked([copies[rank] for rank in sorted(copies)[1:]])
        replicas[entry.key] = {
            entry.value_path: {"replicas": len(copies), "others": Tagged(TENSOR, {"key": key})}
        }
        self.to_check += [(entry.key, copy) for copy in copies.values()]
        self.arrays.append((StateEntry(key=key, shape=others.shape, dtype=others.dtype), others))
        self._report.notes.add(entry.key, _KEPT)


def _below(path: KeyPath, leaves: Leaves) -> Leaves:
    """The leaves inside a container, by their paths from there."""
    return {each[len(path) :]: copies for each, copies in leaves.items() if each[: len(path)] == path}


def _firsts(leaves: Leaves) -> dict[KeyPath, Any]:
    return {path: original_of(copies[min(copies)]) for path, copies in leaves.items()}


def _elements(value: Any, where: str) -> tuple[str, NDArray, str, dict[str, str]] | None:
    if isinstance(value, ForeignArray):
        return TENSOR, value.checked_values(), value.dtype, {}
    return (*state.numpy_values(value, where), {}) if isinstance(value, np.ndarray | bytes) else None


def _inline(value: Any, path: state.Path) -> Tagged | None:
    found = _elements(value, dotted(path))
    return state.inline(*found[:3]) if found else None


def _generators_in(leaves: Leaves) -> Iterator[tuple[str, KeyPath, Leaves]]:
    """The states of the global generators, by their form and by a name that says what they are."""
    for path, copies in leaves.items():
        if not _GLOBAL_GENERATOR.match(dotted(path)):
            continue
        value = copies[min(copies)]
        if isinstance(value, ForeignArray) and value.dtype == "uint8" and value.size in _GENERATOR_BYTES:
            yield _GENERATOR_BYTES[value.size], path, {(): copies}
        elif isinstance(value, tuple) and value[:1] in ((3,), ("MT19937",)) and len(value) in (3, 5):
            yield "python" if len(value) == 3 else "numpy", path, {(): copies}
        elif path[-1] == "bit_generator" and value == "MT19937":
            yield "numpy", path[:-1], _below(path[:-1], leaves)
