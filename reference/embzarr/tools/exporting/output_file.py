"""A file that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from embzarr.errors import UsageError
from embzarr.storage.base import writing


@contextmanager
def replacing(path: str, checkpoint: str) -> Iterator[BinaryIO]:
    """A file already at `path` is replaced only once the block has succeeded."""
    target = _target(path, checkpoint)
    partial = target.with_name(f".embzarr-{secrets.token_hex(8)}.partial")
    with writing(path):
        try:
            with open(partial, "xb") as file:
                with suppress(OSError):  # there may be no such file, or no modes on this file system
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            with suppress(OSError):
                partial.unlink()


def _target(path: str, checkpoint: str) -> Path:
    if not path or "://" in path or "\0" in path:
        raise UsageError(f"cannot write to {path!r}: give the path of a local file")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not os.path.isdir(target.parent):
        raise UsageError(f"cannot write to {path}: there is no folder {target.parent}")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"cannot write to {path}: it exists and is not a plain file")
    if target.is_relative_to(checkpoint):
        raise UsageError(f"cannot write to {path}: it lies inside the checkpoint, which never changes")
    return target
