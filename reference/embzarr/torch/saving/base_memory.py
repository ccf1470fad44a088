"""What a process remembers of a base, so that each delta need not read all of it again."""

import posixpath
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.format.dtypes import NDArray
from embzarr.parallel import SMALL_BYTES, THREADS, Task, run_tasks
from embzarr.storage.base import Store
from embzarr.torch.live.staging import Staging
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.saving.fingerprints import Fingerprints, Unit, of_live, of_stored, units_of
from embzarr.torch.saving.read_back import read_back
from embzarr.torch.saving.snapshot import Snapshot
from embzarr.torch.saving.splices import BaseIds

_MOST_BASES = 3
"""For one model."""


@dataclass
class BaseMemory:
    """Fingerprints of the bytes that one committed base holds."""

    root_sha256: str
    units: dict[tuple[Any, ...], Fingerprints] = field(default_factory=dict)
    turn: int = 0
    """Of reading the base back."""
    ids: BaseIds = field(default_factory=BaseIds)

    def compare(
        self, units: Sequence[Unit], stored: Mapping[str, StoredEntry], store: Store
    ) -> dict[tuple[Any, ...], NDArray]:
        """For each unit, a mask of the rows or slabs that differ from the base's."""
        self.units = {unit.name: self.units[unit.name] for unit in units if unit.name in self.units}
        unread = [unit for unit in units if unit.name not in self.units]
        fresh = {unit.name: Fingerprints(unit, stored[unit.key].entry.height) for unit in unread}
        _run_by_size(
            unread, lambda unit: fresh[unit.name].filling(unit, of_stored(stored[unit.key].reader)), store
        )
        self.units |= fresh

        differs = {name: np.ones(len(each), bool) for name, each in self.units.items()}
        source = of_live(Staging())
        _run_by_size(units, lambda unit: self.units[unit.name].comparing(unit, source, differs[unit.name]))
        return differs


_memories: "weakref.WeakKeyDictionary[nn.Module, dict[str, BaseMemory]]" = weakref.WeakKeyDictionary()
"""By the folder that holds the base, as a model may have a near and a far manager."""


def _take(module: nn.Module, base: Store) -> BaseMemory | None:
    return _memories.get(module, {}).pop(posixpath.dirname(base.location), None)


def keep(module: nn.Module, base: Store, memory: BaseMemory) -> None:
    memories = _memories.setdefault(module, {})
    memories[posixpath.dirname(base.location)] = memory
    if len(memories) > _MOST_BASES:
        del memories[next(iter(memories))]  # the one that was used longest ago


def forget_fingerprints() -> None:
    _memories.clear()


def remember(base: Store, root_sha256: str, written: Snapshot) -> None:
    """`written` must be the host copy that the base was written from, which training cannot have changed."""
    _take(written.module, base)  # frees the last base's, before we make as many again
    source = of_live(Staging())
    units = [unit for live in written.entries for unit in units_of(live)]
    fresh = {unit.name: Fingerprints(unit, unit.rows[1]) for unit in units}
    _run_by_size(units, lambda unit: fresh[unit.name].filling(unit, source))
    keep(written.module, base, BaseMemory(root_sha256, fresh, ids=BaseIds(written.labels.values())))


def recall(
    collective: Collective, module: nn.Module, tree: Tree, stored: Mapping[str, StoredEntry]
) -> BaseMemory:
    """What is known of this base, once this turn's part of it has been read back.

    It is forgotten unless the caller hands it to `keep`, so that a failure leaves nothing half made.
    """
    arrays = [(path, each.reader(path)) for each in stored.values() for path in each.entry.arrays]
    memory = _take(module, tree.store)
    if memory and memory.root_sha256 == tree.root_sha256:
        read_back(collective, [reader for _, reader in arrays], memory.turn)
        memory.turn += 1
        return memory
    # All the rest is about to be read for its fingerprints.
    read_back(collective, [reader for path, reader in arrays if path.startswith("ids/")], None)
    return BaseMemory(tree.root_sha256)


def _run_by_size(
    units: Sequence[Unit], tasks_of: Callable[[Unit], Iterator[Task]], store: Store | None = None
) -> None:
    def is_small(unit: Unit) -> bool:
        return sum(part.shard.tensor.nbytes for part in unit.parts) < SMALL_BYTES

    large = (task for unit in units if not is_small(unit) for task in tasks_of(unit))
    run_tasks(large, store.threads if store else THREADS)
    small = (task for unit in units if is_small(unit) for task in tasks_of(unit))
    run_tasks(small, store.threads_for_small_io if store else 1)
