"""Which checkpoints may be the base of a new delta, and how the delta names its base."""

import posixpath
from urllib.parse import unquote

from embzarr.checkpoint.tree import Tree, open_with_hints
from embzarr.errors import UsageError
from embzarr.format.delta import MOST_STEPS_DOWN, MOST_STEPS_UP, Base, is_base_path
from embzarr.storage.base import Store


def open_as_base(base: Store, is_of_same_run: bool = False) -> Tree:
    tree = open_with_hints(base, is_base=True)
    record = tree.run()
    if theirs := record.base:
        raise UsageError(f"{base.location} is itself a delta; give its base, {theirs.path} from there")
    if record.managed_as and not is_of_same_run:
        raise UsageError(
            f"a CheckpointManager may delete {base.location}, so it cannot be a base; pass "
            "incremental=True to the manager, or copy it with `embzarr archive`"
        )
    return tree


def named_as_base(base: Tree, delta: Store) -> Base:
    return Base(path_to(base.store, delta), base.root.save_id, base.root_sha256)


def path_to(base: Store, destination: Store) -> str:
    (here, start), (there, end) = (_split(store.location) for store in (destination, base))
    path = posixpath.relpath(end, start)
    if here != there or not is_base_path(path):
        raise UsageError(
            f"a delta at {destination.location} cannot have the base {base.location}: that must be another "
            f"folder on the same file system or bucket, at most {MOST_STEPS_UP} folders up from the delta "
            f"and then {MOST_STEPS_DOWN} down"
        )
    return path


def _split(location: str) -> tuple[str, str]:
    """Into a bucket, if any, and the path within it."""
    if "://" not in location:
        return "", location
    scheme, _, bucket, *parts = location.split("/")
    return scheme + bucket, "/" + "/".join(map(unquote, parts))
