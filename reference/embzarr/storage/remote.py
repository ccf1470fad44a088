"""Checkpoints on an object store or web server. A save claims the path, writes, then creates the root."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import add
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote

from embzarr.errors import InvalidCheckpointError, StorageError, UnsupportedError
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, group_bytes, loads, manifest_in
from embzarr.format.rules import MAX_MANIFEST_BYTES, Rule
from embzarr.parallel import run_tasks
from embzarr.stages import Stage, reached
from embzarr.storage.after_fork import bucket_for
from embzarr.storage.base import (
    DELETING,
    NETWORK_THREADS,
    READ_FAILURES,
    Buffer,
    Draft,
    FileInfo,
    HeldFile,
    InputFile,
    OutputFile,
    Remains,
    Store,
    never,
    writing,
)
from embzarr.storage.bucket import Bucket
from embzarr.storage.retries import Retries
from embzarr.storage.urls import checked_url

T = TypeVar("T")

CLAIMS = ".embzarr-claims"
CLAIM = f"{CLAIMS}/{MANIFEST_NAME}"
"""Claims are Zarr groups, since Zarr libraries warn of any other object that they list."""
_COMMITTED = f"{CLAIMS}/committed/{MANIFEST_NAME}"
_BUNDLE = f"{CLAIMS}/manifests/{MANIFEST_NAME}"
"""A copy of all the manifests. One is taken from it only if the store says that its own has those bytes."""
_MOST_BUNDLED_BYTES = 2**23
_FILES_WORTH_A_LISTING = 16
_MOST_REMEMBERED_FILES = 2**20
_SMALL_REQUESTS = 32
"""In flight at once."""
_SPOOL_BYTES = 4 * 2**20
_MOST_UNSENT = 2**12
_UNSENT_BYTES = 2**14
_CONFLICT_PAUSES = (0, 0.05, 0.1, 0.2, 0.4, 0.8)


def _is_claim(path: str) -> bool:
    """A checkpoint of format 1.0 also has a claim outside the folder of claims."""
    return path.startswith(f"{CLAIMS}/") or path == ".embzarr-claim"


class _RemoteOutputFile(OutputFile):
    def __init__(self, bucket: Bucket, url: str, path: str) -> None:
        self._bucket, self._url, self._path = bucket, url, path

    def write(self, buffers: list[Buffer]) -> None:
        with writing(self._url, self._path):
            self._bucket.append(self._path, b"".join(buffers))
        reached(Stage.CHUNKS_WRITTEN)


class _Spooled(OutputFile):
    def __init__(self, spool: IO[bytes], path: str) -> None:
        self._spool, self._path = spool, path

    def write(self, buffers: list[Buffer]) -> None:
        with writing("a temporary file", self._path):
            self._spool.write(b"".join(buffers))


class RemoteDraft(Draft):
    mark_path = f"{CLAIMS}/work/{MANIFEST_NAME}"

    def __init__(self, bucket: Bucket, save_id: str, discard_incomplete: bool, store: Store) -> None:
        self._bucket, self._url, self._store = bucket, store.location, store
        self._save_id, self._discard_incomplete = save_id, discard_incomplete
        self._claim, self._own_path = group_bytes({"save_id": save_id}), f"{CLAIMS}/{save_id}/{MANIFEST_NAME}"
        self._unsent: list[tuple[str, bytes]] = []
        self._manifests: dict[str, bytes] = {}
        self._manifest_bytes = 0
        self._lock, self._retries = threading.Lock(), Retries(self._url)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._store.draft, (self._save_id,)

    def begin(self) -> None:
        bucket = self._bucket
        presumed_dead: dict[str, FileInfo] = {}
        with writing(self._url):
            if not bucket.objects(most=1):
                if not self._create(CLAIM, self._claim):
                    raise self._claimed()
            elif bucket.get_or_none(MANIFEST_NAME) is not None or bucket.get_or_none(CLAIM) is None:
                message = f"{self._url} already exists, and embzarr never overwrites; save to a new path"
                raise StorageError(message, rule=Rule.COMMIT_IMMUTABLE)
            elif self._discard_incomplete:
                presumed_dead = bucket.objects(CLAIMS)
                bucket.put(CLAIM, self._claim)
            else:
                raise self._claimed()
            # For stores that ignore "only if absent": of two who write and then look, one sees the other.
            bucket.put(self._own_path, PLAIN_GROUP)
            if set(bucket.objects(CLAIMS)) - {CLAIM, self._own_path, *presumed_dead}:
                raise self._claimed()

    def join(self) -> None:
        with writing(self._url):
            if self._bucket.get_or_none(self._own_path) is None:
                message = f"the save's claim on {self._url} is not visible here"
                raise StorageError(f"{message}; every rank or worker must reach the same store")

    def check_is_open(self) -> None:
        with writing(self._url):
            if self._bucket.get_or_none(CLAIM) != self._claim or self._store.has(MANIFEST_NAME):
                raise StorageError(f"the save to {self._url} has ended, or is not visible here")

    def write(self, path: str, fill: Callable[[OutputFile], T]) -> T:
        def upload() -> T:
            try:
                result = fill(_RemoteOutputFile(self._bucket, self._url, path))
                self._bucket.finish_upload(path)
                return result
            except BaseException:
                self._bucket.abort_upload(path)
                raise

        with writing(self._url, path):
            return self._retries.run(upload)

    @contextmanager
    def create(self, path: str) -> Iterator[OutputFile]:
        """Its bytes come only once, so they wait in a temporary file until the upload has succeeded."""

        def replay(sink: OutputFile) -> None:
            spool.seek(0)
            while piece := spool.read(_SPOOL_BYTES):
                sink.write([piece])

        with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            yield _Spooled(spool, path)
            self.write(path, replay)

    def put(self, path: str, data: bytes) -> None:
        """Small objects wait for a `flush`, so that a chain of manifests does not take a round trip each."""
        if path.endswith(MANIFEST_NAME) and not _is_claim(path):
            self.add_manifests({path: data})
        if len(data) > _UNSENT_BYTES:
            self._send(path, data)
            return
        with self._lock:
            self._unsent.append((path, data))
        if len(self._unsent) >= _MOST_UNSENT:
            self.flush()

    def manifests(self) -> dict[str, bytes]:
        """Only the small ones, as a table's are large where it has many ranks."""
        return {path: data for path, data in self._manifests.items() if len(data) <= _UNSENT_BYTES}

    def add_manifests(self, manifests: Mapping[str, bytes]) -> None:
        for path, data in manifests.items():
            if path not in self._manifests and self._manifest_bytes + len(data) <= _MOST_BUNDLED_BYTES:
                self._manifests[path] = data
                self._manifest_bytes += len(data)

    def _send(self, path: str, data: bytes) -> None:
        with writing(self._url, path):
            self._bucket.put(path, data)

    def flush(self) -> None:
        """An object is durable once its upload has returned. After a failure all are still unsent."""
        with self._lock:
            run_tasks((partial(self._send, *each) for each in self._unsent), _SMALL_REQUESTS)
            self._unsent = []

    def readable(self) -> Store:
        self.flush()
        return self._store

    def commit(self, root: bytes, name: str = MANIFEST_NAME) -> None:
        if name == MANIFEST_NAME:
            texts = {path: data.decode() for path, data in (self._manifests | {name: root}).items()}
            self._unsent.append((_BUNDLE, group_bytes({"manifests": texts})))
        self.flush()
        with writing(self._url):
            # A rival that saw us at its start has stopped; one that took over has replaced the claim.
            taken_over = self._bucket.get_or_none(CLAIM) != self._claim
            if taken_over or not self._create(name, root):
                raise StorageError(f"another save has taken {self._url} over", rule=Rule.COMMIT_EXCLUSIVE)

    def remove_mark(self) -> None:
        with suppress(StorageError):
            self._send(self.mark_path, PLAIN_GROUP)  # a writer needs no right to delete

    def abort(self) -> None:
        """Deleting here could delete the files of a save that has just committed."""

    def _create(self, path: str, data: bytes) -> bool:
        """False if another's object is there. A request whose reply was lost may have left our own."""
        for pause in _CONFLICT_PAUSES:
            time.sleep(pause)
            try:
                self._bucket.put(path, data, only_if_absent=True)
                return True
            except FileExistsError:
                # With no object there, this was a 409: another request was in flight, so try again.
                if (found := self._bucket.get_or_none(path)) is not None:
                    return found == data
            except OSError:
                with suppress(OSError):
                    if self._bucket.get_or_none(path) == data:
                        return True
                raise
        raise OSError(f"the store keeps reporting a conflict on {path}, yet holds no such object")

    def _claimed(self) -> StorageError:
        return StorageError(
            f"another save has begun at {self._url}; save to a new path, or, if its writer is surely dead, "
            "delete what it left or pass discard_incomplete=True",
            rule=Rule.COMMIT_EXCLUSIVE,
        )


_MERGE_GAP_BYTES = 128 * 2**10
"""Fetching this much that we do not need takes less time than another request."""


class _RemoteInputFile(InputFile):
    def __init__(self, bucket: Bucket, path: str) -> None:
        self._bucket, self._path = bucket, path
        self._size: int | None = None
        self._start = b""
        """The first bytes of the object, if they have been fetched."""

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._bucket.size(self._path)
        return self._size

    def read_all(self, limit: int) -> bytes:
        self._size, data = self._bucket.get(self._path, limit=limit)
        return data

    def read(self, offset: int, length: int) -> bytes:
        if not length or offset + length <= len(self._start):
            return self._start[offset : offset + length]
        # A small file's chunks come along with its index, which is at its end and is read first.
        first = offset if offset + length > _MERGE_GAP_BYTES else 0
        with self._expecting(offset + length):
            self._size, data = self._bucket.get(self._path, (first, offset + length))
        if first + len(data) != offset + length:
            raise EOFError
        if first < offset:
            self._start = data
        return data[offset - first :]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_each([offset], [buffer])

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        lengths = list(map(len, buffers))
        if (end := max(map(add, offsets, lengths))) <= len(self._start):
            bodies = [self._start[at : at + length] for at, length in zip(offsets, lengths, strict=True)]
        else:
            with self._expecting(end):
                bodies = self._bucket.get_ranges(self._path, offsets, lengths, _MERGE_GAP_BYTES)
        for buffer, body in zip(buffers, bodies, strict=True):
            if len(data := memoryview(body)) != len(buffer):
                raise EOFError
            buffer[:] = data

    @contextmanager
    def _expecting(self, end: int) -> Iterator[None]:
        """A range past the end of an object is damage, but arrives as just another failed request."""
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError:
            if self.size < end:
                raise EOFError from None
            raise


class RemoteStore(Store):
    threads, threads_for_small_io = NETWORK_THREADS, _SMALL_REQUESTS

    def __init__(self, url: str) -> None:
        self.location = checked_url(url)
        self._buckets: dict[int, Bucket] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.location,)  # credentials come from each process's own environment

    @property
    def _bucket(self) -> Bucket:
        if os.getpid() not in self._buckets:
            self._buckets[os.getpid()] = bucket_for(self.location)
        return self._buckets[os.getpid()]

    @contextmanager
    def open(self, path: str) -> Iterator[InputFile]:
        yield _RemoteInputFile(self._bucket, path)

    def listed(self, files: int | None = None) -> Store:
        if files is None:
            return _ListedStore(self.location, {}, None)
        if files < _FILES_WORTH_A_LISTING:
            return RemoteStore(self.location)
        return _ListedStore(
            self.location, {}, 20 * files
        )  # an item of a listing costs far less than a request

    def listing_children(self) -> Store:
        return _ListedStore(self.location, {}, None, is_checkpoint=False)

    def why_no_checkpoint(self) -> None:
        return None

    def draft(self, save_id: str, discard_incomplete: bool = False) -> RemoteDraft:
        self._refuse_web("write to")
        return RemoteDraft(self._bucket, save_id, discard_incomplete, self)

    def unfinished(self) -> list[str]:
        with writing(self.location):
            claim = None if self.has(MANIFEST_NAME) else self._bucket.get_or_none(CLAIM)
        return re.findall("[0-9a-f]{32}", claim.decode("latin-1")) if claim else []

    def child(self, name: str) -> "RemoteStore":
        if name != "..":
            return RemoteStore(f"{self.location}/{quote(name)}")
        if self.location.count("/") < 3:
            raise InvalidCheckpointError(f"a base's path leads out of {self.location}", rule=Rule.BASE_PATH)
        return RemoteStore(self.location.rpartition("/")[0])

    def children(self) -> list[str]:
        with self._listing():
            return self._bucket.names()

    def files(self) -> dict[str, FileInfo]:
        with self._listing():
            return self._bucket.objects()

    @contextmanager
    def _listing(self) -> Iterator[None]:
        self._refuse_web("list")
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot list {self.location}: {error}") from error

    def remains(self, files: Mapping[str, FileInfo]) -> Remains:
        if not files:
            return Remains.NOTHING
        if DELETING in files:
            return Remains.PARTLY_DELETED
        is_claimed = any(map(_is_claim, files))
        return Remains.UNFINISHED if is_claimed and _COMMITTED not in files else Remains.CUT_SHORT

    def note_commit(self) -> None:
        with writing(self.location):
            self._bucket.put(_COMMITTED, PLAIN_GROUP)

    def take_over(self) -> bool:
        with writing(self.location):
            self._bucket.put(CLAIM, group_bytes({"save_id": "0" * 32}))
            return self._bucket.get_or_none(MANIFEST_NAME) is None

    def delete(self, paths: Sequence[str], is_spared: Callable[[], bool] = never) -> bool:
        with writing(self.location):
            with suppress(OSError):  # a store that is over its quota must still be pruned
                self._bucket.put(DELETING, b"")
            if is_spared():
                self._bucket.delete([DELETING])
                return False
            self._bucket.delete([MANIFEST_NAME])
            reached(Stage.ROOT_DELETED)
            self._bucket.delete(paths)
            # The claims go late, so that no save takes the path while its old files are being deleted.
            self._bucket.delete(list(filter(_is_claim, self._bucket.objects())))
            self._bucket.delete([DELETING])
        return True

    def put(self, name: str, data: bytes) -> None:
        self._refuse_web("write to")
        with writing(self.location, name):
            self._bucket.put(name, data)

    def remove(self, name: str) -> None:
        self._refuse_web("write to")
        with writing(self.location, name):
            self._bucket.delete([name])

    def _refuse_web(self, action: str) -> None:
        if self.location.startswith("http"):
            raise UnsupportedError(f"cannot {action} {self.location}: web locations are read-only")


class _Listing(NamedTuple):
    files: dict[str, FileInfo]
    manifests: dict[str, bytes]
    is_complete: bool


class _ListedStore(RemoteStore):
    """Whatever its listing does not settle, it asks the store. A pickled copy is a plain store."""

    def __init__(
        self, url: str, listings: dict[str, _Listing], most: int | None, is_checkpoint: bool = True
    ) -> None:
        """`listings` are by location, and shared with the stores that this one leads to."""
        super().__init__(url)
        self._listings, self._most, self._is_checkpoint = listings, most, is_checkpoint
        self._lock = threading.Lock()

    @property
    def _known(self) -> _Listing:
        with self._lock:
            if not (found := self._listings.get(self.location)):
                if sum(len(each.files) for each in self._listings.values()) > _MOST_REMEMBERED_FILES:
                    self._listings.clear()
                found = self._listings[self.location] = self._list()
            return found

    def _list(self) -> _Listing:
        if not self._is_checkpoint or self.location.startswith("http"):
            return _Listing({}, {}, False)
        try:
            files = self._bucket.objects(most=self._most)
        except OSError:  # some keys may read and not list
            return _Listing({}, {}, False)
        return _Listing(files, {}, self._most is None or len(files) < self._most)

    def _manifest(self, path: str) -> bytes | None:
        files, manifests, _ = self._known
        with self._lock:
            if _BUNDLE in files and _BUNDLE not in manifests:
                manifests[_BUNDLE] = b""  # so that it is tried only once
                with suppress(*READ_FAILURES, LookupError, TypeError, AttributeError):
                    _, bundle = self._bucket.get(_BUNDLE, limit=MAX_MANIFEST_BYTES)
                    texts = manifest_in(loads(bundle))["manifests"]
                    for name in texts.keys() & files.keys():
                        data = texts[name].encode()
                        if hashlib.md5(data, usedforsecurity=False).hexdigest() in (files[name].tag or ""):
                            manifests[name] = data
        return manifests.get(path)

    @contextmanager
    def open(self, path: str) -> Iterator[InputFile]:
        data = self._manifest(path) if path.endswith(MANIFEST_NAME) else None
        yield _RemoteInputFile(self._bucket, path) if data is None else HeldFile(data)

    def size(self, path: str) -> int:
        return found.size if (found := self._known.files.get(path)) else self._bucket.size(path)

    def files(self) -> dict[str, FileInfo]:
        return self._known.files if self._known.is_complete else super().files()

    def listed(self, files: int | None = None) -> Store:
        return self if files is None else super().listed(files)

    def child(self, name: str) -> RemoteStore:
        location = super().child(name).location
        return _ListedStore(location, self._listings, self._most, is_checkpoint=name != "..")
