"""What the layers above need from storage. Paths are relative to the checkpoint and use `/`."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeVar

from embzarr.errors import CheckpointError, InvalidCheckpointError, StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.rules import Rule
from embzarr.parallel import THREADS
from embzarr.workers import not_visible

T = TypeVar("T")

NETWORK_THREADS = 12

Buffer = bytes | memoryview
READ_FAILURES = (CheckpointError, OSError, EOFError)
DELETING = ".embzarr-deleting"
"""Takes the place of the root while a checkpoint is deleted, so that others can finish the job."""
WORK = ".embzarr-work"
"""Marks a draft, or a run's folder, that a long command has begun and can take up again."""
DEFAULT_TIMEOUT = 1800.0
"""How long, in seconds, a live save may stand still."""


@dataclass
class PassingFailure(Exception):
    """A request has failed in a way that may pass. It never leaves the storage layer."""

    message: str
    patience: float
    """For how many seconds to try again."""
    is_unanswered: bool = False
    is_overcome: bool = False
    """The next try has a better chance, so this one does not count."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PassingFailure, astuple(self)


class FileInfo(NamedTuple):
    size: int
    modified: float
    tag: str | None = None
    """An object's entity tag, which on most stores is its MD5."""


class Remains(Enum):
    """What is at a location that has no root."""

    NOTHING = auto()
    """Some stores list a folder whose objects are all deleted."""
    UNFINISHED = auto()
    """A save that has not committed."""
    PARTLY_DELETED = auto()
    LOST_ROOT = auto()
    """It was surely a checkpoint once."""
    CUT_SHORT = auto()
    """Any other files, such as those of a copy that did not finish."""


class InputFile(ABC):
    """An open file."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Cheapest after a `read`."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, or raise EOFError."""

    @abstractmethod
    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        """Fill each buffer from its own offset, or raise EOFError."""

    def expect_long_read(self) -> None:  # noqa: B027
        """A hint that much of the file is about to be read in order."""

    def scatter(self, offset: int, buffers: list[memoryview]) -> int:
        """Try to fill the buffers in turn with consecutive bytes, in one call. Returns how many came."""
        return 0

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes: ...

    def read_all(self, limit: int) -> bytes:
        """The whole file, or nothing if its `size` is past the limit."""
        return self.read(0, self.size) if self.size <= limit else b""


class HeldFile(InputFile):
    """A file whose bytes are in memory."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @property
    def size(self) -> int:
        return len(self._data)

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > len(self._data):
            raise EOFError
        return self._data[offset : offset + length]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        for offset, buffer in zip(offsets, buffers, strict=True):
            self.read_into(offset, buffer)


class OutputFile(ABC):
    """A new file, written from start to end."""

    @abstractmethod
    def write(self, buffers: list[Buffer]) -> None:
        """The buffers may be reused as soon as this returns."""


class Draft(ABC):
    """A save in progress. One process begins and commits it; others join it and write too.

    A pickled copy can only `join`, and `create` and `write` files. It needs no `flush`.
    """

    mark_path = WORK
    """Where a long command says what its work is."""

    @abstractmethod
    def remove_mark(self) -> None:
        """After the commit. Never raises."""

    def for_worker(self) -> tuple[Any, ...]:
        return _joined, (pickle.dumps(self),)

    def check_is_open(self) -> None:
        """For a writer that may come late, and must not touch a committed checkpoint."""
        self.join()

    def manifests(self) -> dict[str, bytes]:
        """The manifests written here, if the process that commits needs them for `add_manifests`."""
        return {}

    def add_manifests(self, manifests: Mapping[str, bytes]) -> None:  # noqa: B027
        """Take in the `manifests` of another process."""

    def take_up(self) -> None:  # noqa: B027
        """In place of `begin`, for a draft that an earlier process has left."""

    def keep(self, path: str) -> None:  # noqa: B027
        """Count a file that the earlier process wrote among ours, as it may not be durable yet."""

    def suspend(self) -> None:  # noqa: B027
        """In place of `abort`: leave it to be taken up."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def join(self) -> None:
        """Check that this process sees what `begin` made."""

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[OutputFile]: ...

    def write(self, path: str, fill: Callable[[OutputFile], T]) -> T:
        """Like `create`, for a file whose source can be read again. After a failure `fill` may start anew."""
        with self.create(path) as sink:
            return fill(sink)

    def allow_repeated_files(self) -> None:  # noqa: B027
        """From now on a file may be created again, even at the same time, if it gets the same bytes."""

    def put(self, path: str, data: bytes) -> None:
        with self.create(path) as sink:
            sink.write([data])

    @abstractmethod
    def flush(self) -> None:
        """Make all that this process wrote durable."""

    @abstractmethod
    def readable(self) -> "Store":
        """What has been written so far."""

    @abstractmethod
    def commit(self, root: bytes, name: str = MANIFEST_NAME) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Clean up as far as is safe. Never raises."""


def _joined(pickled: bytes) -> Draft:
    draft: Draft = pickle.loads(pickled)
    draft.check_is_open()
    return draft


def never() -> bool:
    return False


class Store(ABC):
    location: str
    threads = THREADS

    def for_worker(self) -> tuple[Any, ...]:
        """A worker that cannot see the files would otherwise report them all as lost."""
        return _checked_visible, (pickle.dumps(self), self._first_look)

    @cached_property
    def _first_look(self) -> tuple[bool, bool]:
        return self._look()

    def _look(self) -> tuple[bool, bool]:
        """Whether the location shows here, and whether its root does."""
        return not self.why_no_checkpoint(), self.has(MANIFEST_NAME)

    @property
    @abstractmethod
    def threads_for_small_io(self) -> int:
        """More than one helps only where calls wait for a network; else they fight over the interpreter."""

    @property
    def is_networked(self) -> bool:
        return self.threads_for_small_io > 1

    @property
    def scratch_folder(self) -> str:
        """Where to keep what is on its way here."""
        return tempfile.gettempdir()

    @abstractmethod
    def open(self, path: str) -> AbstractContextManager[InputFile]:
        """Raises FileNotFoundError if there is no such file."""

    def size(self, path: str) -> int:
        with self.open(path) as source:
            return source.size

    def listed(self, files: int | None = None) -> "Store":
        """For a look at a checkpoint's manifests and at the sizes of that many `files`, or of all.

        The result may answer from one listing, and so does not show what changes later.
        """
        return self

    def listing_children(self) -> "Store":
        """For a run's folder: each child is as `listed` gives it, and is listed once."""
        return self

    def drop_cache(self, path: str) -> None:  # noqa: B027
        """So that the next read of a file gets what is stored, and not this host's copy of it."""

    def has(self, path: str) -> bool:
        try:
            self.size(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise StorageError(f"cannot read: {error}", file=path) from error
        return True

    @abstractmethod
    def why_no_checkpoint(self) -> str | None:
        """A reason that the location cannot hold a checkpoint, whatever its root says."""

    def await_commit(self) -> None:  # noqa: B027
        """Another host has seen the checkpoint. Give this one's caches time to agree."""

    @abstractmethod
    def draft(self, save_id: str, discard_incomplete: bool = False) -> Draft: ...

    @abstractmethod
    def unfinished(self) -> list[str]:
        """The save ids of the drafts for this location that may have been left behind."""

    @abstractmethod
    def child(self, name: str) -> "Store": ...

    def relative(self, path: str) -> "Store":
        """The path may start with any number of `..`."""
        store = self
        for name in path.split("/"):
            store = store.child(name)
        return store

    @abstractmethod
    def children(self) -> list[str]:
        """The names of all that is directly inside."""

    @abstractmethod
    def files(self) -> dict[str, FileInfo]:
        """Every file inside, at any depth. No link is followed."""

    @abstractmethod
    def remains(self, files: Mapping[str, FileInfo]) -> Remains:
        """What the files of a location with no root are."""

    def note_commit(self) -> None:  # noqa: B027
        """Leave a sign by which `remains` can tell a lost root from a save that never committed."""

    def take_over(self) -> bool:
        """Keep an unfinished save here from committing. False if it has committed after all."""
        return True

    @abstractmethod
    def delete(self, paths: Sequence[str], is_spared: Callable[[], bool] = never) -> bool:
        """Durably delete any root, then these files and our own traces, and leave any other file.

        `is_spared` is asked once others can see `DELETING`. If it says yes, all is put back as it was.
        """

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Durably write a small file that belongs to no checkpoint."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Undo a `put`, if there was one."""


class ReadOnlyStore(Store):
    """One that shows a checkpoint in some other form than a folder of its own."""

    def why_no_checkpoint(self) -> None:
        return None

    def unfinished(self) -> list[str]:
        return []

    def children(self) -> list[str]:
        return list({path.partition("/")[0] for path in self.files()})

    def files(self) -> dict[str, FileInfo]:
        return {}

    def remains(self, files: Mapping[str, FileInfo]) -> Remains:
        return Remains.CUT_SHORT

    def child(self, name: str) -> Store:
        self._refuse()

    def draft(self, save_id: str, discard_incomplete: bool = False) -> Draft:
        self._refuse()

    def delete(self, paths: Sequence[str], is_spared: Callable[[], bool] = never) -> bool:
        self._refuse()

    def put(self, name: str, data: bytes) -> None:
        self._refuse()

    def remove(self, name: str) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise StorageError(f"{self.location} is never changed", rule=Rule.COMMIT_IMMUTABLE)


def _checked_visible(pickled: bytes, expected: tuple[bool, bool]) -> Store:
    store: Store = pickle.loads(pickled)
    if any(wanted and not found for wanted, found in zip(expected, store._look(), strict=True)):
        raise not_visible(store.location)
    return store


def fail_reading(error: Exception, path: str, if_missing: Rule) -> NoReturn:
    """Raise one of `READ_FAILURES` as what it means for a checkpoint."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        raise InvalidCheckpointError("the file is missing", rule=if_missing, file=path) from None
    if isinstance(error, EOFError):
        message = "the file shrank while being read"
        raise InvalidCheckpointError(message, rule=Rule.FILE_SIZE, file=path) from None
    if isinstance(error, OSError):
        raise StorageError(f"cannot read: {error}", file=path) from error
    raise error


@contextmanager
def writing(location: str, path: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {location}: {error.strerror or error}", file=path) from error
