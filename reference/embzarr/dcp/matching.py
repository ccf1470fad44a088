"""On rank 0: pair the leaves of every rank's dict with the saved ones, and refuse what would be misread."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from embzarr.dcp.flat import GROUPS, STATE, FlatDict, Place, is_table
from embzarr.dcp.saved import SavedDict, SavedTensor
from embzarr.errors import MismatchError
from embzarr.foreign.contents import KeyPath, dotted
from embzarr.format.geometry import Box, Shape
from embzarr.messages import listed
from embzarr.torch.live.shards import is_distributed, local_shards, shape_of

_PASS_THE_OBJECTS = (
    "Pass the model and the optimizer themselves, to the save and the load; `embzarr import` makes such a "
    "checkpoint of one that DCP wrote"
)


class LiveTensor(NamedTuple):
    shape: Shape
    is_sharded: bool
    boxes: list[Box]
    """This rank's, if it is a table."""


class Outline(NamedTuple):
    """One rank's dict, with no values."""

    paths: dict[str, KeyPath]
    tensors: dict[str, LiveTensor]
    may_be_absent: set[str]
    """The empty dicts, which DCP does not save."""
    growing: dict[str, KeyPath]
    """The places that take whatever was saved below them, such as the state of an optimizer that is new."""


def outline_of(flat: FlatDict) -> Outline:
    described = {}
    for name, place in flat.places(lambda place: place.is_tensor).items():
        shards = local_shards(place.value, name) if is_table(place.key, place.value) else []
        boxes = [shard.box for shard in shards if shard.box.volume]
        described[name] = LiveTensor(shape_of(place.value), is_distributed(place.value), boxes)
    empty = flat.places(lambda place: isinstance(place.value, Mapping))
    blank = flat.places(
        lambda place: place.value is None or (isinstance(place.value, list) and not place.value)
    )
    lists = {name: each for name, each in flat.containers.items() if isinstance(each.value, list)}
    in_optimizers = {name: each for name, each in flat.containers.items() if _is_in_an_optimizer(each)}
    growing = {name: place.path for name, place in (empty | blank | lists | in_optimizers).items()}
    return Outline({name: place.path for name, place in flat.leaves.items()}, described, set(empty), growing)


def _is_in_an_optimizer(place: Place) -> bool:
    """Its `state`, which has a dict for each parameter, or one of its groups."""
    if place.path[-2:-1] == (GROUPS,):
        return True
    is_state = place.path[-1:] == (STATE,) and isinstance(place.value, Mapping)
    return (
        is_state
        and set(place.holder) <= {STATE, GROUPS}
        and all(isinstance(each, Mapping) for each in place.value.values())
    )


class Pairs(NamedTuple):
    """For one rank. Each leaf is a `SavedTensor` or a plain value."""

    found: dict[str, Any]
    additions: dict[str, dict[KeyPath, Any]]
    """By the name of a growing place, the leaves to add below it."""
    left_out: list[KeyPath]
    """The outermost saved values for which no rank has a place."""


def pair_leaves(outlines: Sequence[Outline], saved: SavedDict, saved_live: Sequence[str]) -> list[Pairs]:
    """`saved_live` names the objects that were saved as such, and so have no leaves."""
    found, missing = {}, []
    wanted = {name: outline for outline in outlines for name in outline.paths}
    growing = {name: path for outline in outlines for name, path in outline.growing.items()}
    held = {
        dotted(outline.paths[name][:depth])
        for name, outline in wanted.items()
        for depth in range(len(outline.paths[name]) + 1)
    }
    additions = {name: dict(below) for name, below in _additions(growing, held, saved)}
    for name, outline in wanted.items():
        try:
            found[name] = saved.find(name)
        except KeyError:
            if name not in outline.may_be_absent and name not in additions:
                missing.append(name)
    for name in saved_live:
        if any(each == name or each.startswith(f"{name}.") for each in wanted):
            message = "it was saved as a live object, whose state has no layout of DCP's"
            raise MismatchError(f"{message}; put the object itself in the dict, beside its model", table=name)
    if missing:
        raise MismatchError(
            f"the checkpoint has no {listed(missing)}; leave out of the dict what was not saved"
        )
    _Placement(outlines, saved, found).check()
    left_out = _left_out(growing, held, saved)
    return [
        Pairs(
            {name: found[name] for name in outline.paths if name in found},
            {name: additions[name] for name in outline.growing if name in additions},
            left_out,
        )
        for outline in outlines
    ]


def _additions(
    growing: Mapping[str, KeyPath], held: Container[str], saved: SavedDict
) -> Iterator[tuple[str, list[tuple[KeyPath, Any]]]]:
    """Only what no rank has a place for. A rank may lack the state of a table that others hold."""
    names = sorted(saved.paths)
    for name, path in growing.items():
        below = []
        for other in names[bisect_left(names, f"{name}.") : bisect_left(names, f"{name}/")]:
            own = saved.paths[other]
            if dotted(own[: len(path)]) == name and dotted(own[: len(path) + 1]) not in held:
                below.append((own[len(path) :], saved.find(other)))
        if below:
            yield name, below


def _left_out(growing: Container[str], held: Container[str], saved: SavedDict) -> list[KeyPath]:
    """`held` names each leaf of any rank's dict, and all that is around it."""
    found: dict[KeyPath, None] = {}
    for path in saved.paths.values():
        outer_parts = (path[:depth] for depth in range(1, len(path) + 1))
        outermost = next((part for part in outer_parts if dotted(part) not in held), None)
        if outermost and dotted(outermost[:-1]) not in growing:
            found[outermost] = None
    return list(found)


class _Placement:
    """A state dict does not say how its tensors lie in a table, so some fit only the saved plan."""

    def __init__(self, outlines: Sequence[Outline], saved: SavedDict, found: Mapping[str, Any]) -> None:
        self._saved, self._found, self._size = saved, found, len(outlines)
        self._paths = {name: path for each in outlines for name, path in each.paths.items()}
        self._tensors = {name: tensor for each in outlines for name, tensor in each.tensors.items()}
        self._shards: dict[str, set[tuple[Box, int]]] = {}
        for rank, outline in enumerate(outlines):
            for name, tensor in outline.tensors.items():
                self._shards.setdefault(name, set()).update((box, rank) for box in tensor.boxes)
        self._tables = {str(self._paths[name][-1]): name for name, shards in self._shards.items() if shards}

    def check(self) -> None:
        for name, live in self._tensors.items():
            if not isinstance(saved := self._found.get(name), SavedTensor):
                continue
            if name.endswith("_mch_sorted_raw_ids") and self._saved.world_size != self._size:
                self._refuse(name, "its ids would be looked for in other shards on this number of ranks")
            if f".{STATE}." in f".{name}" and (problem := self._problem_of_state(name, live, saved)):
                self._refuse(name, problem)
            if live.shape != saved.shape:
                message = f"the dict has the shape {live.shape} and the checkpoint {saved.shape}"
                raise MismatchError(message, table=name)

    def _problem_of_state(self, name: str, live: LiveTensor, saved: SavedTensor) -> str | None:
        table = next((each for key, each in self._tables.items() if f".{key}." in name), None)
        is_own = self._saved.has_each_ranks_copy(saved)
        if is_own and live.shape and self._saved.world_size != self._size:
            return "each rank saved its own, and the number of ranks has changed"
        if not table or not live.shape or not self._tensors[table].is_sharded:
            return None
        if live.shape == saved.shape == self._tensors[table].shape:
            return None
        now, then = self._shards[table], self._saved.shards_of(self._found[table])
        if not live.is_sharded and len(then) > 1:
            if is_own is None:
                return "each rank had its own part of it, and DCP kept only one"
            return "it has no offsets, and its table is now sharded otherwise" if now != then else None
        are_cut_by_columns = any(box.offsets[1] for box, _ in now | then)
        if are_cut_by_columns and {box for box, _ in now} != {box for box, _ in then}:
            return "it has values for each block of its table's columns, which are now cut otherwise"
        return None

    def _refuse(self, name: str, problem: str) -> None:
        raise MismatchError(f"{problem}. {_PASS_THE_OBJECTS}", table=name)
