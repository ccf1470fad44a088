"""Read the values of a job's named objects."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from embzarr.array.source import ArraySource, read_in_parallel
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import CheckpointError
from embzarr.format import state
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.rules import Rule, broken
from embzarr.format.state import MODEL, Path
from embzarr.format.tagged import Tagged

Convert = Callable[[Tagged, NDArray, str, Path], Any]
"""Takes an array's tag, its elements in their stored type, their logical type, and its place."""


def as_numpy(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
    return state.from_numpy(array.tag, values, dtype)


class StoredState:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.manifest, listings = tree.state()
        self.listings = {listing.key: listing for listing in listings}
        self.opened: dict[str, StoredEntry] = {}

    def entry(self, key: str) -> StoredEntry:
        if key not in self.opened:
            self.opened[key] = self._tree.entry(self.listings[key])
        return self.opened[key]

    def model_keys(self) -> list[str]:
        """Of what the model keeps outside its parameters and buffers, as far as rank 0 had it."""
        own = self.rank_value(MODEL, 0) if MODEL in self.manifest.rank_values else {}
        return [*self.manifest.values.get(MODEL, ()), *own]

    def value(
        self,
        name: str,
        convert: Convert = as_numpy,
        instead: Callable[[Tagged, StoredEntry, Path], Any] = lambda *_: None,
    ) -> Any:
        """What all ranks share. `instead` may return a stand-in for an entry, which is then not read."""
        return self.decoded(self.manifest.values[name], convert, instead)

    def decoded(
        self,
        part: Any,
        convert: Convert,
        instead: Callable[[Tagged, StoredEntry, Path], Any] = lambda *_: None,
    ) -> Any:
        """As `value`, for any part of one."""

        def fetch(array: Tagged, path: Path) -> Any:
            if "key" not in array.body:
                return convert(array, *state.held_values(array), path)
            stored = self.entry(array.body["key"])
            if (replacement := instead(array, stored, path)) is not None:
                return replacement
            source = stored.values()
            values = read_in_parallel(source, source.whole, self._tree.store.threads)
            return convert(array, values.reshape(stored.entry.shape), source.dtype, path)

        return state.from_tagged(part, fetch)

    def rank_value(self, name: str, rank: int, convert: Convert = as_numpy) -> Any:
        """What one rank had of its own."""
        key, offsets = self.manifest.rank_values[name]
        stored, size = self.entry(key), offsets[rank + 1] - offsets[rank]
        try:
            value, data = state.unpack_record(stored.values().read(Box((offsets[rank],), (size,))).data)
            if name in self.manifest.values and not state.is_mapping(value):
                raise broken(Rule.STATE_RANKS, "a name that has both kinds of value needs mappings")
            return state.from_tagged(
                value, lambda each, path: convert(each, *state.held_values(each, data), path)
            )
        except CheckpointError as error:
            if not error.file:
                error.json_path = None
                error.message += f" (in the record of rank {rank})"
                error.file, error.table = f"{stored.path}/value", key
            raise


class RankValues(Sequence[Any]):
    """The value that each rank saved, read when it is asked for."""

    def __init__(self, stored: StoredState, name: str, convert: Convert = as_numpy) -> None:
        self._stored, self._name, self._convert = stored, name, convert

    def records(self) -> tuple[ArraySource, tuple[int, ...]]:
        """As they are stored, with the offset of each."""
        key, offsets = self._stored.manifest.rank_values[self._name]
        return self._stored.entry(key).values(), offsets

    def __len__(self) -> int:
        return self._stored.manifest.world_size

    @overload
    def __getitem__(self, rank: int) -> Any: ...
    @overload
    def __getitem__(self, rank: slice) -> list[Any]: ...

    def __getitem__(self, rank: int | slice) -> Any:
        chosen = range(len(self))[rank]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        own = self._stored.rank_value(self._name, chosen, self._convert)
        if self._name in self._stored.manifest.values:
            return self._stored.value(self._name, self._convert) | own
        return own

    def __repr__(self) -> str:
        return f"<the saved {self._name!r} of {len(self)} ranks>"
