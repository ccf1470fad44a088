"""Find the files of a source, and hand them to the format that recognises them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.foreign.contents import Dump, Format, KeyPath, SourceContents, SourceFiles, dotted, stem
from embzarr.foreign.files import Files, TemporaryStore, damaged, parsing
from embzarr.foreign.formats import (
    dcp,
    dynamicemb,
    numpy,
    parquet,
    safetensors,
    tfra,
    torch_save,
    torchsnapshot,
    word_vectors,
)
from embzarr.messages import Note, listed
from embzarr.storage import Location, open_store
from embzarr.storage.base import Store
from embzarr.storage.local import LocalStore

_FORMATS = (
    safetensors.FORMAT,
    dcp.FORMAT,
    torchsnapshot.FORMAT,
    parquet.FORMAT,
    torch_save.FORMAT,
    numpy.NPY,
    numpy.NPZ,
)
"""The first that fits is taken. Word vectors have no signature, and are tried only if none fits."""
_FOLDER_FORMATS = [each for each in _FORMATS if each.markers]
_BINARY_SUFFIXES = tuple(suffix for each in _FORMATS for suffix in each.suffixes)
_DUMPS, _DUMP_DEPTH = (dynamicemb, tfra), 2
_HEAD_BYTES = 32
_EXPECTED = (
    "a DCP, torchsnapshot, DynamicEmb or TFRA folder, or a torch.save, safetensors, .npy, .npz, Parquet, "
    "word2vec or GloVe file"
)


def read_source(locations: Sequence[Location], ids: str | None, temporary: TemporaryStore) -> SourceContents:
    if not locations:
        raise UsageError("name at least one source")
    stores = [open_store(each) for each in locations]
    # A link keeps its own name, which may tell the format. A URL loses its secrets.
    paths = [
        os.fsdecode(given) if isinstance(store, LocalStore) else store.location
        for given, store in zip(locations, stores, strict=True)
    ]
    if len(paths) > 1:
        parent, names = _common_folder(paths)
        name = os.path.basename(parent) or "table"
        return _read_parts(SourceFiles(Files(open_store(parent)), names, name, ids, temporary))
    (store,), (path,) = stores, paths
    parent, name = os.path.split(path)
    folder = SourceFiles(Files(store), [], stem(store.location), ids, temporary)

    def as_file() -> SourceContents | None:
        if name and (files := Files(open_store(parent or "."))).has(name):
            return _read_parts(SourceFiles(files, [name], stem(name), ids, temporary))
        return None

    # A file is tried first, since a web server may answer anything at all for a path below one.
    contents = as_file() if path.endswith(_BINARY_SUFFIXES + word_vectors.FORMAT.suffixes) else None
    contents = contents or _read_marked_folder(folder, path) or as_file() or _read_folder(folder)
    if not contents:
        raise _nothing_found(store, folder.files, path)
    return contents


def _common_folder(paths: list[str]) -> tuple[str, list[str]]:
    """The folder that all the paths are in, and their names within it."""
    paths = [
        each.rstrip("/") if "://" in each else os.path.abspath(os.path.expanduser(each)) for each in paths
    ]
    parent = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071  (commonpath spoils URLs)
    if not parent or parent.endswith(":"):
        raise UsageError("several sources must be on one file system, or in one bucket")
    return parent, [path[len(parent) :].lstrip("/") for path in dict.fromkeys(paths)]


def _read_parts(source: SourceFiles) -> SourceContents:
    files, names = source.files, source.names
    if not any(map(files.has, names)):  # only DCP keeps one save in several folders
        return dcp.FORMAT.read(source)
    formats = {_format_of(files, name): name for name in names}
    if len(formats) > 1:
        raise UsageError(f"{listed(list(formats.values()))} are in different formats; import one at a time")
    (found,) = formats
    if len(names) > 1 and not found.parts_in:
        raise UsageError(f"import {listed(names)} one at a time: they are not the parts of one source")
    return found.read(source)


def _format_of(files: Files, name: str) -> Format:
    with parsing(name):
        head = files.read(name, 0, min(files.size(name), _HEAD_BYTES))
        is_of_dump = any(each.FILE.fullmatch(name) for each in _DUMPS)
        if is_of_dump or any(each.recognises(files, name, head) for each in _FOLDER_FORMATS):
            raise UsageError("this is one file of a checkpoint; name its folder")
        for each in _FORMATS:
            if each.recognises(files, name, head):
                return each
        if not head:
            raise damaged(name, "the file is empty")
        if name.endswith(_BINARY_SUFFIXES):
            raise damaged(name, "the file is damaged or cut off: it does not begin as its format does")
        if not word_vectors.FORMAT.recognises(files, name, head):
            raise UnsupportedError(f"this is not {_EXPECTED}")
    return word_vectors.FORMAT


def _read_marked_folder(folder: SourceFiles, path: str) -> SourceContents | None:
    found = [each for each in _FOLDER_FORMATS if any(map(folder.files.has, each.markers))]
    if len(found) > 1:
        markers = [next(filter(folder.files.has, each.markers)) for each in found]
        raise UnsupportedError(f"{path} holds both {' and '.join(markers)}; move one away")
    if not found and folder.files.has("zarr.json"):
        raise UsageError(f"{path} is already a Zarr hierarchy; expected {_EXPECTED}")
    return found[0].read(folder) if found else None


def _read_folder(folder: SourceFiles) -> SourceContents | None:
    """A dump may lie beside the rest of its model, as TorchEasyRec's does."""
    contents, paths = _read_folder_of_parts(folder), folder.files.below(_DUMP_DEPTH)
    dumps = [dump for each in _DUMPS if (dump := each.read(folder.files, paths)).tables]
    if not dumps:
        return contents
    if len(dumps) > 1:
        raise UsageError("this folder holds dumps of both DynamicEmb and TFRA; name the folder of one")
    (dump,), index = dumps, min(dumps[0].files)
    if contents:
        folders = {path.partition("/")[0] for path in dump.files}
        notes = [note for note in contents.notes if note.key not in folders]
        placeholders = _placeholders(contents, dump)
        notes += [
            Note(dotted(path), "left out, as the dump has a table of this name") for path in placeholders
        ]
        leaves = {path: load for path, load in contents.leaves.items() if path not in placeholders}
        contents = replace(contents, tool=f"{contents.tool} and {dump.tool}", leaves=leaves)
    else:
        notes = [
            Note(path, "left out, as it is no part of the dump") for path in paths if path not in dump.files
        ]
        contents = SourceContents(dump.tool, folder.files, index, {})
    metadata = {**contents.metadata, **{name: {index: value} for name, value in dump.metadata.items()}}
    return replace(contents, keyed=dump.tables, metadata=metadata, notes=[*notes, *dump.notes])


def _placeholders(contents: SourceContents, dump: Dump) -> list[KeyPath]:
    """A state dict has a stand-in for each hash table."""
    names = "|".join(re.escape(table.name) for table in dump.tables)
    placeholder = re.compile(rf"(^|\.)(embedding_bags|embeddings)\.(?P<name>{names})\.weight($|\.)")
    modules: dict[str, dict[KeyPath, str]] = {}  # by the table's name, the module of each path that has it
    for path in contents.leaves:
        if match := placeholder.search(key := dotted(path)):
            modules.setdefault(match["name"], {})[path] = key[: match.start()]
    found = []
    for table in dump.tables:
        named = modules.get(table.name, {})
        # Another module may have an ordinary table of the same name.
        own = [path for path, module in named.items() if f".{module}".endswith(f".{table.module}")]
        found += own if table.module and own else list(named)
    return found


def _read_folder_of_parts(folder: SourceFiles) -> SourceContents | None:
    for each in _FORMATS:
        if each.parts_in and (parts := each.parts_in(folder.files)):
            contents = _read_parts(folder._replace(names=parts))
            files, folders = folder.files.listing
            used = {*parts, *(path.partition("/")[0] for path in contents.indexed_files), "_SUCCESS"}
            notes = list(contents.notes)
            for name in sorted({*files, *folders} - used):
                if contents.indexed_files and name.endswith(each.suffixes):
                    notes.append(Note(name, f"left out, as {contents.index_file} does not name it"))
                else:
                    notes.append(Note(name, "left out, as it is not in the format of the rest of the folder"))
            return replace(contents, notes=notes)
    return None


def _nothing_found(store: Store, files: Files, path: str) -> InvalidCheckpointError:
    indexes = " nor ".join(each.markers[0] for each in _FOLDER_FORMATS)
    reason = f"has neither {indexes}, which are hidden files"
    if isinstance(store, LocalStore):
        reason = store.why_no_checkpoint() or reason
    else:  # an object store has no folders to look for
        reason = f"does not exist, or is a folder that {reason}"
    steps = [name for name in files.listing[1] if re.search("[a-z].*[0-9]", name)]
    hint = f"; if these are steps, name one: {listed(steps)}" if steps else ""
    return InvalidCheckpointError(f"{path} {reason}; expected {_EXPECTED}{hint}")
