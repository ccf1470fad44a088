"""A checkpoint as the leaves of a dict, whether embzarr or DCP wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, UnsupportedError
from embzarr.foreign.contents import KeyPath, ListIndex, dotted, original_of
from embzarr.foreign.files import Files
from embzarr.foreign.formats import dcp
from embzarr.foreign.importing.sections import without_wrappers
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import state
from embzarr.format.geometry import Box, Shape
from embzarr.format.root import Listing
from embzarr.format.state import DICT, MODEL, OWN_PREFIX, REPLICAS, TENSOR
from embzarr.format.tagged import Tagged
from embzarr.storage.base import Store
from embzarr.torch.live import tensors


class SavedTensor(NamedTuple):
    key: str
    """Of its entry, or its name in a folder of DCP's."""
    shape: Shape
    dtype: str
    is_sharded: bool


class SavedDict(ABC):
    world_size: int
    paths: dict[str, KeyPath]
    """By name, those of the leaves that are no part of a model."""

    @abstractmethod
    def find(self, name: str) -> Any:
        """A `SavedTensor` or a plain value. Raises KeyError."""

    @abstractmethod
    def shards_of(self, table: SavedTensor) -> set[tuple[Box, int]]:
        """With their ranks."""

    @abstractmethod
    def has_each_ranks_copy(self, tensor: SavedTensor) -> bool | None:
        """True if the ranks' copies differed and were all kept, and None if only one was kept unseen."""


class OwnDict(SavedDict):
    def __init__(self, tree: Tree, stored: StoredState, prefixes: Mapping[str, str]) -> None:
        """`prefixes` has, by each model's name in the dict, how the keys of its entries begin."""
        self._tree, self._stored, self._prefixes = tree, stored, prefixes
        self.world_size, run = stored.manifest.world_size, tree.run()
        self._entries = {key: listing for listing in tree.listings() for key in listing.keys}
        self._leaves: dict[KeyPath, Any] = {("step",): run.step} if run.step is not None else {}
        values = stored.manifest.values
        named = {name: value for name, value in values.items() if not name.startswith(OWN_PREFIX)}
        if DICT not in values:  # it was not saved from a dict, so its metadata stands for plain values
            for name, value in run.metadata.items():
                if name not in named:
                    self._leaves.update(_walk(value, (name,)))
        for name, value in named.items():
            self._leaves.update(_walk(state.from_tagged(value, lambda array, _: array), (name,)))
        self._extra_state = {
            **run.extra_state,
            **state.from_tagged(values.get(MODEL, {}), lambda array, _: array),
        }
        self.paths = {dotted(path): path for path in self._leaves}

    def find(self, name: str) -> Any:
        if name in self.paths:
            return self._described(self._leaves[self.paths[name]])
        for model in sorted(self._prefixes, key=len, reverse=True):
            if not model or name.startswith(f"{model}."):
                own = name.removeprefix(f"{model}.")
                bare = without_wrappers(own)
                for spelling in (own, bare, bare.removeprefix("module.")):
                    key = self._prefixes[model] + spelling
                    if listing := self._entries.get(key):
                        return self._tensor(listing, is_sharded=False)._replace(key=key)
                    if key in (leaves := _extra_leaves(self._extra_state, key)):
                        return self._described(leaves[key])
        raise KeyError(name)

    def _described(self, leaf: Any) -> Any:
        if isinstance(leaf, Tagged) and leaf.tag == TENSOR and "key" in leaf.body:
            return self._tensor(self._stored.listings[leaf.body["key"]], bool(leaf.body.get("sharded")))
        return self._stored.decoded(leaf, tensors.on_host)

    def _tensor(self, listing: Listing, is_sharded: bool) -> SavedTensor:
        listing.check_supported()
        return SavedTensor(listing.key, listing.shape, listing.dtype, is_sharded)

    def shards_of(self, table: SavedTensor) -> set[tuple[Box, int]]:
        listing = self._entries.get(table.key)
        sharding = getattr(self._tree.entry(listing).entry, "sharding", None) if listing else None
        return {(Box(each.offsets, each.sizes), each.rank) for each in sharding.shards} if sharding else set()

    def has_each_ranks_copy(self, tensor: SavedTensor) -> bool:
        return tensor.key in self._stored.manifest.values.get(REPLICAS, {})


def _extra_leaves(extra_state: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """By dotted name, the values of extra state among which `name` would be."""
    key = name.partition("_extra_state")[0] + "_extra_state"
    if name in extra_state or key not in extra_state:
        return extra_state
    return {dotted(path): leaf for path, leaf in _walk(extra_state[key], (key,))}


def _walk(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from _walk(item, (*path, key))
    elif isinstance(value, list) and _holds_structure(value):
        for place, item in enumerate(value):
            yield from _walk(item, (*path, ListIndex(place)))
    else:
        yield path, value


def _holds_structure(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_holds_structure, item))
    return isinstance(item, Mapping) or (isinstance(item, Tagged) and item.tag == TENSOR)


class DcpDict(SavedDict):
    """No pickle of the folder is run."""

    def __init__(self, store: Store) -> None:
        self._contents = dcp.read_folder(Files(store))
        self.world_size = self._contents.world_size
        self.paths = {dotted(path): path for path in self._contents.leaves}
        self.leaf = cache(self._leaf)

    def _leaf(self, name: str) -> Any:
        try:
            (leaf,) = map(original_of, self._contents.leaves[self.paths[name]]().values())
        except CheckpointError as error:
            error.table = name
            if isinstance(error, UnsupportedError):
                error.message += "; leave it out of the dict, or load it once with DCP itself"
            raise
        return leaf

    def find(self, name: str) -> Any:
        if isinstance(leaf := self.leaf(name), ForeignArray):
            return SavedTensor(name, leaf.tensor_shape, leaf.dtype, leaf.sharded)
        return _with_tensors(leaf)

    def shards_of(self, table: SavedTensor) -> set[tuple[Box, int]]:
        return {(part.box, part.rank) for part in self.leaf(table.key).filled}

    def has_each_ranks_copy(self, tensor: SavedTensor) -> bool | None:
        return None if self.world_size > 1 else False


def _with_tensors(value: Any) -> Any:
    if isinstance(value, ForeignArray):
        return tensors.as_tensor(value.checked_values(), value.dtype)
    if isinstance(value, list | tuple):
        return type(value)(map(_with_tensors, value))
    if isinstance(value, dict):
        return type(value)({key: _with_tensors(item) for key, item in value.items()})
    return value
