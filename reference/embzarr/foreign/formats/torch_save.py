"""Files that `torch.save` wrote: one for a whole job, or one for each rank.

Each is a ZIP or, before torch 1.6, a run of pickles and storages.
"""

import io
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import (
    ANY_RANK,
    MAX_PATH_PARTS,
    ByRank,
    Format,
    KeyPath,
    LazyLeaves,
    ListIndex,
    SourceContents,
    SourceFiles,
    stem,
)
from embzarr.foreign.files import ZIP_MAGIC, ByteRange, Files, ZipArchive, count, damaged, parsing, text
from embzarr.foreign.formats.pickles import (
    PickledCall,
    PickledShards,
    PickleReader,
    is_mapping,
    is_tensor,
    items_of,
    never_run,
    shards_in,
    storage_itemsize,
    unpickle,
)
from embzarr.foreign.tensors import ForeignArray, StoredBox
from embzarr.format import dtypes
from embzarr.messages import listed

_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""The first pickle of the old container holds this number."""
_MAX_FILE_PICKLE_BYTES = 2**28
_MAX_ITEM_PICKLE_BYTES = 2**22
_LENGTH_BYTES = 8
_MAX_VISITS = 2**22
_LONG_DICT = 256
"""A longer dict of plain values, such as a vocabulary, is one leaf."""


class _SavedFile(NamedTuple):
    name: str
    leaves: dict[KeyPath, Any]
    reader: PickleReader
    shards: PickledShards | None
    """Any one of its ShardedTensors, all of which say which rank wrote them."""


def _recognises(files: Files, name: str, head: bytes) -> bool:
    if head.startswith(ZIP_MAGIC):
        return any(each.filename.partition("/")[2] == "data.pkl" for each in ZipArchive(files, name).members)
    is_pickle = head.startswith(b"\x80")
    if is_pickle and _LEGACY_MAGIC not in head and files.size(name) > len(head):
        raise UnsupportedError("this is a pickle that torch.save did not write; save it with torch.save")
    return is_pickle and _LEGACY_MAGIC in head


def _parts_in(files: Files) -> list[str]:
    return files.ending_in(*_SUFFIXES) or files.ending_in(".bin")


def _read(source: SourceFiles) -> SourceContents:
    ranks, world_size = _by_rank([_read_file(source.files, name) for name in source.names])
    holders: dict[KeyPath, list[_SavedFile]] = {}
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
    return SourceContents(
        "torch.save",
        source.files,
        first,
        leaves,
        world_size,
        has_rank_copies=True,
        rank_files={rank: file.name for rank, file in ranks.items()},
        missing_ranks=missing,
        table_name=name,
    )


FORMAT = Format(_read, _recognises, _SUFFIXES, parts_in=_parts_in)


def _read_file(files: Files, name: str) -> _SavedFile:
    with parsing(name):
        if files.read(name, 0, len(ZIP_MAGIC)) == ZIP_MAGIC:
            root, reader = _from_zip(ZipArchive(files, name), _MAX_FILE_PICKLE_BYTES)
        else:
            root, reader = _from_legacy(files, name)
        if isinstance(root, PickledCall) and not (is_mapping(root) or is_tensor(root)):
            error = never_run(root.name)
            error.message += "; save the model's state_dict(), not the model"
            raise error
        leaves = {} if _is_empty(root) else dict(_walk(root, (), itertools.count()))
    shards = next((leaf for leaf in leaves.values() if isinstance(leaf, PickledShards)), None)
    reader.rank = shards.rank if shards else 0
    return _SavedFile(name, leaves, reader, shards)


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
            return [(ListIndex(place), item) for place, item in enumerate(value)]
    return []


def _is_empty(value: Any) -> bool:
    return not list(items_of(value)) if is_mapping(value) else value in ([], ())


def _by_rank(saved: list[_SavedFile]) -> tuple[dict[int, _SavedFile], int]:
    """Also the world size."""
    if len(saved) == 1 and not saved[0].shards:
        return {0: saved[0]}, 1
    ranks: dict[int, _SavedFile] = {}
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
            message = f"it is from rank {rank} of {world_size}, and {other} from a job of {size}"
            raise damaged(file.name, message)
        if ranks.setdefault(rank, file) is not file:
            message = f"rank {rank} wrote both this and {ranks[rank].name}; name the files of one save"
            raise UsageError(message, file=file.name)
    return dict(sorted(ranks.items())), next(iter(world_sizes))


def _missing_ranks(ranks: dict[int, _SavedFile], world_size: int) -> str | None:
    absent = world_size - len(ranks)
    if not absent:
        return None
    first = itertools.islice((rank for rank in range(world_size) if rank not in ranks), 8)
    names = ", ".join(map(str, first)) + (f" and {absent - 8:,} more" if absent > 8 else "")
    noun = "ranks" if absent > 1 else "rank"
    return f"there is no file of {noun} {names} (of {world_size})"


def _copies(path: KeyPath, files: list[_SavedFile], missing: str | None) -> ByRank:
    if any(isinstance(file.leaves[path], PickledShards) for file in files):
        return {ANY_RANK: _assembled(path, files, missing)}
    copies = {}
    for file in files:
        with parsing(file.name):
            copies[file.reader.rank] = file.reader.leaf(file.leaves[path])
    return copies


def _assembled(path: KeyPath, files: list[_SavedFile], missing: str | None) -> ForeignArray:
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
                part = file.reader.shard(shard, dtypes.logical_name(dtype, ""))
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


def load_item(files: Files, file: str, start: int, length: int, rank: int) -> Any:
    """The plain value or the unread ForeignArray that is saved at a byte range of a file."""
    files.require(file, start + length)
    with parsing(file):
        root, reader = _from_zip(ZipArchive(files, file, start, length), _MAX_ITEM_PICKLE_BYTES)
        reader.rank = rank
        return reader.leaf(root)


def _from_zip(archive: ZipArchive, limit: int) -> tuple[Any, PickleReader]:
    members = {member.filename.partition("/")[2]: member for member in archive.members}
    if max(members[name].compress_size for name in ("data.pkl", "byteorder") if name in members) > limit:
        raise _too_large(limit)
    if not archive.has_crcs:
        archive.files.without_crcs.add(archive.file)
    big_endian = "byteorder" in members and archive.read(members["byteorder"]) == b"big"
    data = archive.read(members["data.pkl"])
    storage = cache(lambda key: archive.range_of(members[f"data/{key}"], big_endian))
    return unpickle(data, len(data)), PickleReader(storage, len(data))


def _from_legacy(files: Files, file: str) -> tuple[Any, PickleReader]:
    """Nothing says where the pickles end, so more of the file is read until they do."""
    size, length = files.size(file), 2**20
    while True:
        head = files.read(file, 0, min(size, length))
        stream = io.BytesIO(head)
        storages: list[Any] = []
        try:
            _, _, _, root, keys = [unpickle(stream, len(head), storages) for _ in range(5)]
            break
        except ValueError:
            if stream.tell() < len(head) or len(head) == size:
                raise
            if length >= _MAX_FILE_PICKLE_BYTES:
                raise _too_large(_MAX_FILE_PICKLE_BYTES) from None
            length *= 4
    return root, PickleReader(_legacy_storages(files, file, stream.tell(), keys, storages), stream.tell())


def _legacy_storages(
    files: Files, file: str, start: int, keys: Any, persistent_ids: list[Any]
) -> Callable[[str], ByteRange]:
    """They follow in the order of `keys`, each after its number of elements, and always little-endian."""
    described = {text(each[2]): each for each in persistent_ids if each[0] == "storage"}
    places = {}
    for key in map(text, keys):
        _, storage_type, _, _, elements, *_ = described[key]
        length = count(elements) * storage_itemsize(storage_type)
        places[key] = elements, ByteRange(files, file, start + _LENGTH_BYTES, length)
        start += _LENGTH_BYTES + length
    files.require(file, start, exactly=True)

    def storage(key: str) -> ByteRange:
        elements, data = places[key]
        if int.from_bytes(files.read(file, data.start - _LENGTH_BYTES, _LENGTH_BYTES), "little") != elements:
            raise ValueError("a storage does not have the size that its tensor gives")
        return data

    return storage


def _too_large(limit: int) -> UnsupportedError:
    return UnsupportedError(f"a pickle may have at most {limit:,} bytes, apart from its tensors")
