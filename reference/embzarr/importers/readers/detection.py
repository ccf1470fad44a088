"""Recognise a source by what it holds, with no need to list a folder."""

import os

from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.importers.readers import dcp, single_files, snapshot
from embzarr.importers.readers.contents import Contents
from embzarr.importers.readers.files import Files, damaged
from embzarr.importers.readers.torch_archive import ZIP_MAGIC
from embzarr.storage import Location, open_store
from embzarr.storage.local import LocalStore

_EXPECTED = "a DCP or torchsnapshot folder, a .npy file or a safetensors file"


def read_source(location: Location) -> Contents:
    folder = Files(store := open_store(location))
    path = os.fsdecode(location)
    parent, name = os.path.split(path)
    # A file is tried first, since a web server may answer anything at all for a path below one.
    if name.endswith((single_files.NPY, ".safetensors")) and (files := _beside(parent)).has(name):
        return _read_file(files, name)
    readers = [reader for reader in (dcp, snapshot) if folder.has(reader.INDEX)]
    if len(readers) > 1:
        raise UnsupportedError(f"{path} holds both {dcp.INDEX} and {snapshot.INDEX}; move one away")
    if readers:
        return dcp.read(folder) if readers[0] is dcp else snapshot.read(folder)
    _explain_folder(folder, path)
    if name and (files := _beside(parent)).has(name):
        return _read_file(files, name)
    reason = f"has neither {dcp.INDEX} nor {snapshot.INDEX}, which are hidden files"
    if isinstance(store, LocalStore):
        reason = store.why_no_checkpoint() or reason
    else:  # an object store has no folders to look for
        reason = f"does not exist, or is a folder that {reason}"
    raise InvalidCheckpointError(f"{path} {reason}; expected {_EXPECTED}")


def _beside(parent: str) -> Files:
    return Files(open_store(parent or "."))


def _explain_folder(folder: Files, path: str) -> None:
    if folder.has("__0.metadata"):
        raise UnsupportedError("DCP's per-rank metadata (use_collectives=False) is not supported")
    if folder.has("__0_0.distcp"):
        raise damaged(dcp.INDEX, "the file is missing: the save did not finish, or a copy left out dotfiles")
    if folder.has("zarr.json"):
        raise UsageError(f"{path} is already a Zarr hierarchy; expected {_EXPECTED}")
    if folder.has("model.safetensors") or folder.has("model.safetensors.index.json"):
        raise UsageError(f"{path} is a folder; name the .safetensors file in it that holds the table")


def _read_file(files: Files, name: str) -> Contents:
    head = files.read(name, 0, min(files.size(name), 9))
    if head.startswith(b"\x93NUMPY"):
        return single_files.read_npy(files, name)
    if name in (dcp.INDEX, snapshot.INDEX) or name.endswith(".distcp"):
        raise UsageError("this is one file of a checkpoint; name its folder", file=name)
    if head[4:] == b"\0\0\0\0{":
        return single_files.read_safetensors(files, name)
    if head.startswith(ZIP_MAGIC):
        raise UnsupportedError(f"torch.save and .npz archives are not supported; give {_EXPECTED}", file=name)
    if name.endswith((single_files.NPY, ".safetensors")):
        raise damaged(name, "the file is damaged or cut off: it does not begin as its format does")
    raise UnsupportedError(f"this is not {_EXPECTED}", file=name)
