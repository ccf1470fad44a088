"""The named moments of a save, a prune and a load, at which fault tests and benchmarks step in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum, auto


class Stage(StrEnum):
    SAVE_STARTED = auto()
    SAVE_AGREED = auto()
    """On rank 0: the ranks' entries are merged, and nothing is written yet."""
    DRAFT_BEGUN = auto()
    """On rank 0."""
    PLANNING = auto()
    WRITING_FILES = auto()
    CHUNKS_WRITTEN = auto()
    """After each write to a file."""
    WRITING_MANIFESTS = auto()
    MANIFESTS_WRITTEN = auto()
    COMMITTING = auto()
    """On rank 0."""
    COMMITTED = auto()
    """On rank 0, before the others have heard."""
    PRUNING = auto()
    ROOT_DELETED = auto()
    """A checkpoint that is being deleted has lost its root and nothing else."""
    PRUNED = auto()
    LOAD_MATCHED = auto()
    """On rank 0: the indexes are read, and no entry's manifest is."""
    LOAD_RESOLVED = auto()
    """On rank 0: the manifests are read, and the sizes of the files checked."""
    LOAD_CHECKED = auto()
    """On rank 0: the last moment at which the model is untouched."""


_watchers: list[Callable[[Stage], object]] = []


def reached(stage: Stage) -> None:
    for watcher in tuple(_watchers):
        watcher(stage)


@contextmanager
def watching(watcher: Callable[[Stage], object]) -> Iterator[None]:
    """The watcher runs on the thread that reaches the stage."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)
