"""Tell what a source is by what it holds, and hand it to its reader."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import Contents, LazyLeaves, stem
from embzarr.foreign.files import Files, damaged, parsing
from embzarr.foreign.formats import (
    dcp,
    parquet,
    safetensors,
    torch_files,
    torch_save,
    torchsnapshot,
    word_vectors,
    zips,
)
from embzarr.foreign.formats import numpy as numpy_files
from embzarr.foreign.importing.options import ImportOptions
from embzarr.foreign.temporary import Scratch
from embzarr.messages import Note, listed
from embzarr.storage import Location, open_store
from embzarr.storage.local import LocalStore

_FOLDER_READERS = {dcp.INDEX: dcp.read, torchsnapshot.INDEX: torchsnapshot.read}
"""By the file that marks such a folder."""
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
_BINARY_SUFFIXES = (".npy", ".npz", safetensors.SUFFIX, parquet.SUFFIX, *_TORCH_SUFFIXES)
_SUFFIXES = (*_BINARY_SUFFIXES, safetensors.INDEX_SUFFIX, ".bin", ".txt", ".vec", ".csv", ".tsv", ".gz")
_HEAD_BYTES = 32
_EXPECTED = (
    "a DCP or torchsnapshot folder, or a torch.save, safetensors, .npy, .npz, Parquet, word2vec or GloVe file"
)


class _Format(Enum):
    NPY = auto()
    NPZ = auto()
    PARQUET = auto()
    SAFETENSORS = auto()
    SAFETENSORS_INDEX = auto()
    TORCH_SAVE = auto()
    OTHER = auto()


def read_source(locations: Sequence[Location], options: ImportOptions, scratch: Scratch) -> Contents:
    if not locations:
        raise UsageError("name at least one source")
    stores = [open_store(each) for each in locations]
    # A link keeps its own name, which may tell the format. A URL loses its secrets.
    paths = [
        os.fsdecode(given) if isinstance(store, LocalStore) else store.location
        for given, store in zip(locations, stores, strict=True)
    ]
    if len(paths) > 1:
        return _read_several(paths, options, scratch)
    (store,), (path,) = stores, paths
    folder = Files(store)
    # A file is tried first, since a web server may answer anything at all for a path below one.
    if path.endswith(_SUFFIXES) and (contents := _read_file(path, options, scratch)):
        return contents
    indexes = [index for index in _FOLDER_READERS if folder.has(index)]
    if len(indexes) > 1:
        raise UnsupportedError(f"{path} holds both {indexes[0]} and {indexes[1]}; move one away")
    if indexes:
        return _FOLDER_READERS[indexes[0]](folder)
    dcp.refuse_without_index(folder)
    if folder.has("zarr.json"):
        raise UsageError(f"{path} is already a Zarr hierarchy; expected {_EXPECTED}")
    if contents := _read_file(path, options, scratch) or _read_folder(
        folder, store.location, options, scratch
    ):
        return contents
    reason = f"has neither {' nor '.join(_FOLDER_READERS)}, which are hidden files"
    if isinstance(store, LocalStore):
        reason = store.why_no_checkpoint() or reason
    else:  # an object store has no folders to look for
        reason = f"does not exist, or is a folder that {reason}"
    steps = [name for name in folder.listing()[1] if re.search("[a-z].*[0-9]", name)]
    hint = f"; if these are steps, name one: {listed(steps)}" if steps else ""
    raise InvalidCheckpointError(f"{path} {reason}; expected {_EXPECTED}{hint}")


def _read_file(path: str, options: ImportOptions, scratch: Scratch) -> Contents | None:
    """None if there is no such file."""
    parent, name = os.path.split(path)
    if not name:
        return None
    files = Files(open_store(parent or "."))
    return _read_files(files, [name], stem(name), options, scratch) if files.has(name) else None


def _read_several(paths: list[str], options: ImportOptions, scratch: Scratch) -> Contents:
    """Names are relative to the folder that all the paths are in."""
    paths = [
        path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path)) for path in paths
    ]
    parent = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071  (commonpath spoils URLs)
    if not parent or parent.endswith(":"):
        raise UsageError("several sources must be on one file system, or in one bucket")
    files = Files(open_store(parent))
    names = [path[len(parent) :].lstrip("/") for path in dict.fromkeys(paths)]
    if any(map(files.has, names)):
        return _read_files(files, names, os.path.basename(parent) or "table", options, scratch)
    return _read_step(files, names)


def _read_files(
    files: Files, names: list[str], name: str, options: ImportOptions, scratch: Scratch
) -> Contents:
    """`name` is for a table that has none."""
    formats = {_format_of(files, each): each for each in names}
    if len(formats) > 1:
        raise UsageError(f"{listed(list(formats.values()))} are in different formats; import one at a time")
    match kind := next(iter(formats)):
        case _Format.TORCH_SAVE:
            return torch_files.read(files, names)
        case _Format.SAFETENSORS:
            return safetensors.read(files, names)
        case _Format.PARQUET:
            return parquet.read(files, names, name, options.ids, scratch)
    if len(names) > 1:
        raise UsageError(f"import {listed(names)} one at a time: they are not the parts of one source")
    (file,) = names
    match kind:
        case _Format.NPY:
            return numpy_files.read_npy(files, file)
        case _Format.NPZ:
            with parsing(file):
                return numpy_files.read_npz(zips.Archive(files, file), scratch)
        case _Format.SAFETENSORS_INDEX:
            return safetensors.read_index(files, file)
    if contents := word_vectors.read(files, file, scratch):
        return contents
    raise UnsupportedError(f"this is not {_EXPECTED}", file=file)


def _format_of(files: Files, name: str) -> _Format:
    if os.path.basename(name) in _FOLDER_READERS or name.endswith(".distcp"):
        raise UsageError("this is one file of a checkpoint; name its folder", file=name)
    head = files.read(name, 0, min(files.size(name), _HEAD_BYTES))
    if name.endswith(safetensors.INDEX_SUFFIX):
        return _Format.SAFETENSORS_INDEX
    if head.startswith(numpy_files.MAGIC):
        return _Format.NPY
    if head.startswith(b"\0\0\0\0{", 4):
        return _Format.SAFETENSORS
    if head.startswith(parquet.MAGIC) and not head[4:5].isalnum() and head[4:5] != b" ":  # PAR1 is a word too
        return _Format.PARQUET
    if head.startswith(zips.MAGIC):
        with parsing(name):
            return _Format.TORCH_SAVE if torch_save.wrote(zips.Archive(files, name)) else _Format.NPZ
    if head.startswith(b"\x80") and torch_save.LEGACY_MAGIC in head:
        return _Format.TORCH_SAVE
    if head.startswith(b"\x80") and len(head) == _HEAD_BYTES:
        message = f"this is a pickle that torch.save did not write; expected {_EXPECTED}"
        raise UnsupportedError(message, file=name)
    if not head:
        raise damaged(name, "the file is empty")
    if name.endswith(_BINARY_SUFFIXES):
        raise damaged(name, "the file is damaged or cut off: it does not begin as its format does")
    return _Format.OTHER


def _read_folder(folder: Files, path: str, options: ImportOptions, scratch: Scratch) -> Contents | None:
    """A folder with no index of DCP's or torchsnapshot's. None if it holds nothing that is known."""
    if folder.has(safetensors.INDEX):
        return safetensors.read_index(folder, safetensors.INDEX)
    names, folders = folder.listing()

    def ending_in(*suffixes: str) -> list[str]:
        return [name for name in names if name.endswith(suffixes)]

    if indexes := ending_in(safetensors.INDEX_SUFFIX):
        return _read_files(folder, indexes, stem(path), options, scratch)
    if used := ending_in(safetensors.SUFFIX):
        contents = safetensors.read_folder(folder, used)
    elif used := [name for name in folders if _is_dcp(folder, name)]:
        contents = _read_step(folder, used)
    elif used := ending_in(parquet.SUFFIX) or ending_in(*_TORCH_SUFFIXES) or ending_in(".bin"):
        contents = _read_files(folder, used, stem(path), options, scratch)
    else:
        return None
    unused = sorted({*names, *folders} - {*used, "_SUCCESS"})
    left_out = [
        Note(name, "left out, as it is not in the format of the rest of the folder") for name in unused
    ]
    return replace(contents, notes=[*contents.notes, *left_out])


def _is_dcp(files: Files, name: str) -> bool:
    return any(files.has(f"{name}/{file}") for file in (dcp.INDEX, "__0_0.distcp"))


def _read_step(files: Files, names: list[str]) -> Contents:
    """One step that is kept as several DCP folders. Each folder's name starts the paths of its values."""
    if len({re.sub("[0-9]+", "", name) for name in names}) < len(names):
        raise UsageError(f"{listed(names)} look like the steps of a run; name one of them")
    leaves: LazyLeaves = {}
    folders = []
    for name in names:
        if not files.has(f"{name}/{dcp.INDEX}"):
            dcp.refuse_without_index(files, f"{name}/")
        folders.append(dcp.read(files, f"{name}/"))
        leaves |= {(name, *path): load for path, load in folders[-1].leaves.items()}
    world_size = max(folder.world_size for folder in folders)
    indexes = " and ".join(each.index_file for each in folders)
    return Contents("DCP", files, indexes, leaves, world_size, folders=names)
