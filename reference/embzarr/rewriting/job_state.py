"""Change what a checkpoint holds of the job beside its model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from embzarr.array.source import InMemory
from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import InvalidCheckpointError
from embzarr.format.documents import Json
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX, STATE
from embzarr.format.state import MODEL, STATE_DICT, JobState, RankRecords, held_as, record_of
from embzarr.rewriting.engine import Change, Contents

_MODEL_STATE = (MODEL, STATE_DICT)
"""The state that belongs to the weights: what modules keep beside them, and their own keys for them."""


def weights_of(tree: Tree, discard_state: bool = False) -> Contents:
    """Without the state of the optimizers and of the job."""
    listings = [each for each in tree.listings() if not each.key.startswith(OPTIMIZER_PREFIX)]
    contents = Contents(tree.run(), JobState(), listings, _without_optimizer, has_optimizers=False)
    if discard_state:
        return contents
    try:
        contents.state, in_state = tree.state()
    except InvalidCheckpointError as error:
        error.message += (
            "; a part of the model, such as modules' extra state, may be in it. To copy the weights "
            "without that, archive with discard_state=True"
        )
        raise
    contents.listings += in_state
    drop_names(contents, [name for name in contents.state.names if name not in _MODEL_STATE])
    return contents


def _without_optimizer(stored: StoredEntry) -> Change:
    return Change(replace(stored.entry, optimizer=None, has_extended_state=False))


def drop_names(contents: Contents, names: Collection[str]) -> None:
    state = contents.state
    values = {name: each for name, each in state.values.items() if name not in names}
    rank_values = {name: each for name, each in state.rank_values.items() if name not in names}
    _set_state(contents, replace(state, values=values, rank_values=rank_values))


def drop_members(contents: Contents, name: str, members: Collection[str]) -> None:
    """Of the mapping that all ranks share under a name."""
    if name in contents.state.values:
        kept = {key: each for key, each in contents.state.values[name].items() if key not in members}
        _set_state(contents, replace(contents.state, values={**contents.state.values, name: kept}))


def _set_state(contents: Contents, state: JobState) -> None:
    """The entries that only the dropped values named go with them."""
    before, after = (
        {key for name in each.names for key in each.keys_of(name)} for each in (contents.state, state)
    )
    gone = before - after
    contents.state = state
    contents.listings = [each for each in contents.listings if each.section != STATE or each.key not in gone]


@dataclass
class HeldArray:
    """An array in a rank's record."""

    tag: str
    values: NDArray
    dtype: str
    fields: Json


def edit_records(contents: Contents, tree: Tree, name: str, edit: Callable[[Any], bool]) -> None:
    """`edit` changes one rank's value in place, and says whether it has."""
    if name not in contents.state.rank_values:
        return

    def held(array: Any, values: NDArray, dtype: str, _: object) -> HeldArray:
        return HeldArray(array.tag, values, dtype, held_as(array))

    def elements(value: Any, _: str) -> tuple[str, NDArray, str, Json] | None:
        return (value.tag, value.values, value.dtype, value.fields) if isinstance(value, HeldArray) else None

    stored, records, is_changed = StoredState(tree), [], False
    for rank in range(contents.state.world_size):
        value = stored.rank_value(name, rank, held)
        is_changed |= edit(value)
        records.append(record_of(value, name, elements))
    if is_changed:
        key, offsets = contents.state.rank_values[name].key, tuple(accumulate(map(len, records), initial=0))
        contents.state = replace(
            contents.state, rank_values={**contents.state.rank_values, name: RankRecords(key, offsets)}
        )
        values = InMemory(np.frombuffer(b"".join(records), np.uint8), "uint8")
        contents.replaced[key] = Change(
            replace(stored.entry(key).entry, shape=values.shape), {"value": values}
        )
