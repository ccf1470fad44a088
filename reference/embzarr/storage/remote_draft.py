"""Write to an object store: claim the path, write the data, then create the root. Never delete."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from embzarr.errors import StorageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.rules import Rule
from embzarr.storage.base import Buffer, Draft, Sink, Store, writing
from embzarr.storage.bucket import Bucket

CLAIM = ".embzarr-claim"
CLAIMANTS = ".embzarr-claims"
_CONFLICT_PAUSES = (0, 0.05, 0.1, 0.2, 0.4, 0.8)


class _RemoteSink(Sink):
    def __init__(self, bucket: Bucket, url: str, path: str) -> None:
        self._bucket, self._url, self._path = bucket, url, path

    def write(self, buffers: list[Buffer]) -> None:
        with writing(self._url, self._path):
            self._bucket.append(self._path, b"".join(buffers))


class RemoteDraft(Draft):
    def __init__(self, bucket: Bucket, save_id: str, discard_incomplete: bool, store: Store) -> None:
        self._bucket, self._url, self._store = bucket, store.location, store
        self._save_id, self._discard_incomplete = save_id, discard_incomplete
        self._presumed_dead: set[str] = set()

    def begin(self) -> None:
        bucket, claim = self._bucket, self._save_id.encode()
        with writing(self._url):
            if not bucket.objects(most=1):
                if not self._create(CLAIM, claim):
                    raise self._claimed()
            elif bucket.get_or_none(MANIFEST_NAME) is not None or bucket.get_or_none(CLAIM) is None:
                message = f"{self._url} already exists, and embzarr never overwrites; save to a new path"
                raise StorageError(message, rule=Rule.COMMIT_IMMUTABLE)
            elif self._discard_incomplete:
                self._presumed_dead = set(bucket.objects(CLAIMANTS))
                bucket.put(CLAIM, claim)
            else:
                raise self._claimed()
            # For stores that ignore "only if absent": of two who write and then look, one sees the other.
            bucket.put(own := f"{CLAIMANTS}/{self._save_id}", b"")
            if set(bucket.objects(CLAIMANTS)) - self._presumed_dead - {own}:
                raise self._claimed()

    def join(self) -> None:
        with writing(self._url):
            if self._bucket.get_or_none(f"{CLAIMANTS}/{self._save_id}") is None:
                message = (
                    f"rank 0's claim on {self._url} is not visible here; every rank must reach the same store"
                )
                raise StorageError(message)

    @contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        complete = False
        try:
            yield _RemoteSink(self._bucket, self._url, path)
            complete = True
        finally:
            with writing(self._url, path):
                self._bucket.end_upload(path, complete)

    def put(self, path: str, data: bytes) -> None:
        with writing(self._url, path):
            self._bucket.put(path, data)

    def flush(self) -> None:
        """An object is durable once its upload has returned."""

    def readable(self) -> Store:
        return self._store

    def commit(self, root: bytes) -> None:
        with writing(self._url):
            # A rival that saw us at its start has stopped; one that took over has replaced the claim.
            taken_over = self._bucket.get_or_none(CLAIM) != self._save_id.encode()
            if taken_over or not self._create(MANIFEST_NAME, root):
                raise StorageError(f"another save has taken {self._url} over", rule=Rule.COMMIT_EXCLUSIVE)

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
                # With no object there, this was S3's 409: another request was in flight, so try again.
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
            "delete what it left, or in Python pass discard_incomplete=True",
            rule=Rule.COMMIT_EXCLUSIVE,
        )
