"""Files that `torch.save` wrote: one for a whole job, or one for each rank."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import (
    ANY_RANK,
    MAX_PATH_PARTS,
    Contents,
    Copies,
    ForeignArray,
    KeyPath,
    LazyLeaves,
    Position,
    StoredBox,
    stem,
)
from embzarr.foreign.files import Files, damaged, parsing, text
from embzarr.foreign.formats import pickles, torch_save, zips
from embzarr.foreign.formats.pickled_values import (
    PickledShards,
    Values,
    is_mapping,
    is_tensor,
    items_of,
    shards_in,
)
from embzarr.format import dtypes
from embzarr.messages import listed

_MAX_VISITS = 2**22
_LONG_DICT = 256
"""A longer dict of plain values, such as a vocabulary, is one leaf."""


class _File(NamedTuple):
    name: str
    leaves: dict[KeyPath, Any]
    values: Values
    shards: PickledShards | None
    """Any one of its ShardedTensors, all of which say which rank wrote them."""


def read(files: Files, names: Sequence[str]) -> Contents:
    ranks, world_size = _by_rank([_read_file(files, name) for name in names])
    holders: dict[KeyPath, list[_File]] = {}
    for file in ranks.values():
        for path in file.leaves:
            holders.setdefault(path, []).append(file)
    missing = _missing_ranks(ranks, world_size)
    parents = {path[:depth] for path in holders for depth in range(len(path))}
    leaves: LazyLeaves = {}
    for path, held in holders.items():
        if path not in parents:
            leaves[path] = cache(partial(_copies, path, held, missing))
        elif not all(_is_empty(file.leaves[path]) for file in held):
            raise damaged(held[0].name, f"{path} is a value here, and a container in another rank's file")
    first, name = ranks[min(ranks)].name, None
    if list(leaves) == [()]:
        name = stem(first)
        leaves = {(name,): leaves[()]}
    return Contents(
        "torch.save",
        files,
        first,
        leaves,
        world_size,
        has_rank_copies=True,
        rank_files={rank: file.name for rank, file in ranks.items()},
        missing_ranks=missing,
        table_name=name,
    )


def _read_file(files: Files, name: str) -> _File:
    with parsing(name):
        if files.read(name, 0, len(zips.MAGIC)) == zips.MAGIC:
            root, values = torch_save.from_zip(zips.Archive(files, name), torch_save.MAX_FILE_PICKLE_BYTES)
        else:
            root, values = torch_save.from_legacy(files, name)
        if isinstance(root, pickles.Call) and not (is_mapping(root) or is_tensor(root)):
            error = pickles.never_run(root.name)
            error.message += "; save the model's state_dict(), not the model"
            raise error
        leaves = {} if _is_empty(root) else dict(_walk(root, (), itertools.count()))
    shards = next((leaf for leaf in leaves.values() if isinstance(leaf, PickledShards)), None)
    values.rank = shards.rank if shards else 0
    return _File(name, leaves, values, shards)


def _walk(value: Any, path: KeyPath, visits: Iterator[int]) -> Iterator[tuple[KeyPath, Any]]:
    children = _children(value, is_root=not path) if len(path) < MAX_PATH_PARTS else []
    if next(visits) > _MAX_VISITS or (children and len(path) == MAX_PATH_PARTS - 1):
        raise UnsupportedError("its pickle has too many parts, is nested too deeply, or contains itself")
    if not children:
        yield path, shards_in(value) or value
    for key, child in children:
        yield from _walk(child, (*path, key), visits)


def _children(value: Any, is_root: bool) -> list[tuple[str | int, Any]]:
    """A leaf has none."""
    if is_mapping(value):
        items = list(items_of(value))
        is_plain = len(items) > _LONG_DICT and all(isinstance(item, int | float | str) for _, item in items)
        if is_plain or not all(type(key) in (str, int) for key, _ in items):
            return []
        return [(key if type(key) is int else text(key), item) for key, item in items]
    if isinstance(value, list | tuple):
        # A tuple of tensors, as in a generator's state, stays a tuple.
        splits_at_tensors = is_root or isinstance(value, list)
        if any(is_mapping(item) or (splits_at_tensors and is_tensor(item)) for item in value):
            return [(Position(place), item) for place, item in enumerate(value)]
    return []


def _is_empty(value: Any) -> bool:
    return not list(items_of(value)) if is_mapping(value) else value in ([], ())


def _by_rank(saved: list[_File]) -> tuple[dict[int, _File], int]:
    """Also the world size."""
    if len(saved) == 1 and not saved[0].shards:
        return {0: saved[0]}, 1
    ranks: dict[int, _File] = {}
    world_sizes: dict[int, str] = {}
    for file in saved:
        if not file.shards:
            raise UsageError(
                "it holds no ShardedTensor, so it is not one rank's part of a save; "
                f"name one file, or only the ranks' files, of {listed([each.name for each in saved])}",
                file=file.name,
            )
        rank, world_size = file.shards.rank, file.shards.world_size
        world_sizes.setdefault(world_size, file.name)
        if len(world_sizes) > 1 or rank >= world_size:
            size, other = next(iter(world_sizes.items()))
            raise damaged(
                file.name, f"it is from rank {rank} of {world_size}, and {other} from a job of {size}"
            )
        if ranks.setdefault(rank, file) is not file:
            message = f"rank {rank} wrote both this and {ranks[rank].name}; name the files of one save"
            raise UsageError(message, file=file.name)
    return dict(sorted(ranks.items())), next(iter(world_sizes))


def _missing_ranks(ranks: dict[int, _File], world_size: int) -> str | None:
    count = world_size - len(ranks)
    first = itertools.islice((rank for rank in range(world_size) if rank not in ranks), 8)
    names = ", ".join(map(str, first)) + (f" and {count - 8:,} more" if count > 8 else "")
    return f"there is no file of rank{'s' * (count > 1)} {names} (of {world_size})" if count else None


def _copies(path: KeyPath, files: list[_File], missing: str | None) -> Copies:
    if any(isinstance(file.leaves[path], PickledShards) for file in files):
        return {ANY_RANK: _assembled(path, files, missing)}
    copies = {}
    for file in files:
        with parsing(file.name):
            copies[file.values.rank] = file.values.leaf(file.leaves[path])
    return copies


def _assembled(path: KeyPath, files: list[_File], missing: str | None) -> ForeignArray:
    first = next(file for file in files if isinstance(file.leaves[path], PickledShards))
    shape, dtype = first.leaves[path][:2]
    parts: list[StoredBox] = []
    boxes = set()
    for file in files:
        shards = file.leaves[path]
        if not isinstance(shards, PickledShards) or (shards.shape, shards.dtype) != (shape, dtype):
            raise damaged(file.name, f"it is not the same sharded tensor here as in {first.name}")
        with parsing(file.name):
            for shard in shards.local_shards:
                part = file.values.shard(shard, dtypes.logical_name(dtype, ""))
                if not (shards.has_replicas and part.box in boxes):
                    parts.append(part)
                boxes.add(part.box)
    try:
        return ForeignArray.tiled(shape, dtypes.logical_name(dtype, ""), parts, sharded=True)
    except InvalidCheckpointError as error:
        if missing:
            error.message = f"it lacks shards, as {missing}; give every rank's file, or their folder"
        else:
            error.message += f"; are {listed([file.name for file in files])} all from one save?"
        error.file = first.name
        raise
