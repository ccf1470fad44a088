"""What each live model was last loaded from, and what a load with `since=` can therefore leave unread."""

import weakref
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, UsageError
from embzarr.format.dtypes import NDArray
from embzarr.storage.base import Store
from embzarr.torch.shards import row_span
from embzarr.torch.staging import Request, RowMoves


class Held(NamedTuple):
    """What a load put into some memory: a whole stored array, but for some patched rows."""

    whole: Hashable
    patched: NDArray
    memory: list["weakref.ref[Any]"]
    """So that new memory at the same address is not taken for it."""


@dataclass(eq=False)
class LastLoad:
    location: str
    save_id: str
    is_whole: bool
    """False if options chose only some of the entries."""
    options: Mapping[str, Any]
    held: Mapping[Hashable, Held] | None
    """None once a later load has failed."""
    continued_in: set[str] = field(default_factory=set)
    """The folders in which a manager has since committed a save of the model."""


last_loads: "weakref.WeakKeyDictionary[nn.Module, LastLoad]" = weakref.WeakKeyDictionary()
"""A load that failed after it had begun to change the model leaves none."""


def _was_of(last: LastLoad, checkpoint: Store) -> bool:
    try:
        return Tree(checkpoint, explain=False).root.save_id == last.save_id
    except CheckpointError:  # it may have been pruned by now, and then its path must do
        return last.location == checkpoint.location


def check_since(
    model: nn.Module, since: Store, options: Mapping[str, Any], look: bool
) -> Mapping[Hashable, Held]:
    """Only one rank needs to `look` at the checkpoint itself."""
    last, remedy = last_loads.get(model), "load it whole, without since="
    if not last or last.held is None:
        raise UsageError(
            f"since= needs a model that has been loaded, and whose last load succeeded; {remedy}"
        )
    if look and not _was_of(last, since):
        was = "another save at that path" if last.location == since.location else last.location
        raise UsageError(f"since= is {since.location}, but the model's last load was of {was}; {remedy}")
    for name, value in options.items():
        if value != last.options[name]:
            change = f"{name} was {last.options[name]!r} and is {value!r}"
            raise UsageError(f"since= needs the options of the last load, but {change}; {remedy}")
    return last.held


def _place(request: Request) -> Hashable:
    return tuple([(shard.box, shard.tensor.data_ptr()) for shard in request.shards])


def held_after(requests: Iterable[Request]) -> dict[Hashable, Held]:
    held = {}
    for request in requests:
        if request.shards and not request.moves and (lineage := request.source.lineage()):
            memory = [weakref.ref(shard.tensor.untyped_storage()) for shard in request.shards]
            held[_place(request)] = Held(lineage.whole, lineage.patched(*row_span(request.shards)), memory)
    return held


def narrowed(request: Request, before: Mapping[Hashable, Held], after: Mapping[Hashable, Held]) -> Request:
    """To the rows that either load patches, if both take all other rows from the same stored array."""
    place = _place(request)
    old, new = before.get(place), after.get(place)
    if not (old and new) or old.whole != new.whole:
        return request
    if any(
        ours() is not theirs() or ours() is None for ours, theirs in zip(old.memory, new.memory, strict=True)
    ):
        return request
    rows = np.union1d(old.patched, new.patched)
    return request.only(RowMoves(rows, rows))
