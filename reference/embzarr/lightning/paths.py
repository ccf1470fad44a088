"""Lightning's paths: it saves onto those that exist, and finds a checkpoint by a part of its name."""

import os
import re
from contextlib import suppress
from pathlib import Path

from embzarr.checkpoint.tree import Tree, open_with_hints
from embzarr.errors import CheckpointError, UnsupportedError
from embzarr.messages import log, warn
from embzarr.run.folder import is_checkpoint
from embzarr.storage import Location, open_store
from embzarr.storage.base import Remains, Store, writing
from embzarr.storage.file_systems import make_folder_like
from embzarr.storage.local import LocalStore, is_draft
from embzarr.storage.syscalls import sync_folder
from embzarr.storage.urls import without_secrets

_REQUEUED = "hpc_ckpt_"
"""Under SLURM, Lightning takes all the digits after this in any name for the number of a checkpoint."""


def _local(path: Location) -> Path | None:
    """A link stands for itself, and not for the checkpoint that it leads to."""
    store = open_store(path)
    if not isinstance(store, LocalStore):
        return None
    return Path(path if os.path.islink(path) else store.location)


def successor(path: Path) -> Path:
    """Under this name `ckpt_path="last"` finds it too, should the job die before it has taken its place."""
    return _beside(path, f"{path.stem}.embzarr-new{path.suffix}")


def _beside(path: Path, name: str) -> Path:
    return path.with_name(name.replace(_REQUEUED, "hpc-ckpt-"))


def _has_successor(path: Path) -> bool:
    return successor(path).is_dir() and any(successor(path).iterdir())


def where_to_save(path: Location) -> tuple[Location, Path | None]:
    """And the path that the new checkpoint is then to take, if that is another."""
    local = _local(path)
    if local and _has_successor(local):
        finish_replacing(local)
    if local and _is_replaceable(local):
        with writing(str(local)), suppress(FileExistsError):
            make_folder_like(str(successor(local)), str(local))
        return successor(local), local
    if local and _REQUEUED in local.name and not os.path.lexists(local):  # its draft must not have that name
        return successor(local), local
    return path, None


def _is_replaceable(path: Path) -> bool:
    try:
        return path.is_symlink() or bool(Tree(open_store(path)))
    except CheckpointError:
        return False


def finish_replacing(path: Path) -> None:
    save_id = Tree(open_store(successor(path))).root.save_id
    old = _beside(path, f".{path.name}.{save_id}.replaced")
    with writing(str(path)):
        if _is_replaceable(path):
            path.rename(old)
        successor(path).rename(path)
        sync_folder(str(path.parent))
    remove(old)


def remove(path: Location) -> None:
    """Only ever a checkpoint's own files. A failure is no reason to stop training."""
    local = _local(path)
    try:
        if local and local.is_symlink():
            local.unlink()
        elif not local or local.exists():
            tree = Tree(open_store(path))
            tree.store.delete([file.path for file in tree.files()])
            if local and local.exists():
                warn(f"{path} is left, with the files in it that were not the checkpoint's")
    except (CheckpointError, OSError) as error:
        warn(f"{without_secrets(str(path))} was not removed: {error}")


def open_tree(path: Location) -> Tree | None:
    """None if it is the first save of a requeue, and was killed."""
    local = _local(path)
    if local and local.is_file():
        raise UnsupportedError(
            f"{path} is a file, and EmbzarrStrategy loads no pickles; to start from the weights in one of "
            "Lightning's own checkpoints, build the module with load_from_checkpoint()"
        )
    store = open_store(successor(local) if local and _has_successor(local) else path)
    if not _is_killed_requeue(store):
        return open_with_hints(store)
    folder = store.child("..")
    names = [name for name in folder.children() if re.fullmatch(rf"{_REQUEUED}[0-9]+\.ckpt", name)]
    earlier = (folder.child(name) for name in sorted(names, key=_number, reverse=True))
    found = next((each for each in earlier if not _is_killed_requeue(each)), None)
    log.warning(
        "a save for a requeue was killed, so the job starts from %s", found.location if found else "0"
    )
    return open_with_hints(found) if found else None


def _is_killed_requeue(store: Store) -> bool:
    """Lightning made its name up from what the save left: its objects on a store, or else its draft."""
    name = store.location.rpartition("/")[2]
    if not re.fullmatch(rf"{_REQUEUED}[0-9]+\.ckpt", name) or is_checkpoint(store):
        return False
    if files := store.files():
        return store.remains(files) == Remains.UNFINISHED
    return any(is_draft(each) and _number(each) == _number(name) for each in store.child("..").children())


def _number(name: str) -> int:
    return int("0" + re.sub("[^0-9]", "", name.rpartition(_REQUEUED)[2]))
