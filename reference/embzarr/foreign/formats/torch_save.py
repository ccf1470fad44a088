"""The two containers of `torch.save`: a ZIP, and the run of pickles and storages that came before it."""

import io
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from embzarr.errors import UnsupportedError
from embzarr.foreign.files import ByteRange, Files, count, parsing, text
from embzarr.foreign.formats import pickles
from embzarr.foreign.formats.pickled_values import Values, storage_itemsize
from embzarr.foreign.formats.zips import Archive

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""The first pickle of the old container holds this number."""
MAX_FILE_PICKLE_BYTES = 2**28
_MAX_ITEM_PICKLE_BYTES = 2**22
_LENGTH_BYTES = 8


class Saved(NamedTuple):
    root: Any
    """As `pickles.load` gives it."""
    values: Values


def load(files: Files, file: str, start: int, length: int, rank: int) -> Any:
    """The plain value or the unread ForeignArray that is saved at a byte range of a file."""
    files.require(file, start + length)
    with parsing(file):
        root, values = from_zip(Archive(files, file, start, length), _MAX_ITEM_PICKLE_BYTES)
        values.rank = rank
        return values.leaf(root)


def wrote(archive: Archive) -> bool:
    return any(member.filename.partition("/")[2] == "data.pkl" for member in archive.members)


def from_zip(archive: Archive, limit: int) -> Saved:
    members = {member.filename.partition("/")[2]: member for member in archive.members}
    if max(members[name].compress_size for name in ("data.pkl", "byteorder") if name in members) > limit:
        raise _too_large(limit)
    if not archive.has_crcs:
        archive.files.without_crcs.add(archive.file)
    big_endian = "byteorder" in members and archive.read(members["byteorder"]) == b"big"
    data = archive.read(members["data.pkl"])
    storage = cache(lambda key: archive.range_of(members[f"data/{key}"], big_endian))
    return Saved(pickles.load(data, len(data)), Values(storage, len(data)))


def from_legacy(files: Files, file: str) -> Saved:
    """Nothing says where the pickles end, so more of the file is read until they do."""
    size, length = files.size(file), 2**20
    while True:
        head = files.read(file, 0, min(size, length))
        stream = io.BytesIO(head)
        storages: list[Any] = []
        try:
            _, _, _, root, keys = [pickles.load(stream, len(head), storages) for _ in range(5)]
            break
        except ValueError:
            if stream.tell() < len(head) or len(head) == size:
                raise
            if length >= MAX_FILE_PICKLE_BYTES:
                raise _too_large(MAX_FILE_PICKLE_BYTES) from None
            length *= 4
    return Saved(root, Values(_legacy_storages(files, file, stream.tell(), keys, storages), stream.tell()))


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
