"""Read from an object store or a web server."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import add
from typing import Any

from embzarr.errors import StorageError, UnsupportedError, UsageError
from embzarr.format.documents import MANIFEST_NAME
from embzarr.storage.after_fork import bucket_for
from embzarr.storage.base import NETWORK_THREADS, Source, Store, writing
from embzarr.storage.bucket import Bucket
from embzarr.storage.remote_draft import CLAIM, CLAIMANTS, RemoteDraft

_MERGE_GAP_BYTES = 128 * 2**10
"""Fetching this much that we do not need takes less time than another request."""


class _RemoteSource(Source):
    def __init__(self, bucket: Bucket, path: str) -> None:
        self._bucket, self._path = bucket, path
        self._size: int | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._bucket.size(self._path)
        return self._size

    def read_all(self, limit: int) -> bytes:
        self._size, data = self._bucket.get(self._path, limit=limit)
        return data

    def read(self, offset: int, length: int) -> bytes:
        if not length:
            return b""
        with self._expecting(offset + length):
            self._size, data = self._bucket.get(self._path, (offset, offset + length))
        if len(data) != length:
            raise EOFError
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_each([offset], [buffer])

    def read_each(self, offsets: list[int], buffers: list[memoryview]) -> None:
        lengths = list(map(len, buffers))
        with self._expecting(max(map(add, offsets, lengths))):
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
    threads = threads_for_small_io = NETWORK_THREADS

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        if not re.fullmatch(r"\w+://[^/?#]+(/[^/?#]+)*", self.location):
            raise UsageError(f"{url!r} must be scheme://bucket/path, with no empty part, query or fragment")
        self._buckets: dict[int, Bucket] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.location,)  # credentials come from each process's own environment

    @property
    def _bucket(self) -> Bucket:
        if os.getpid() not in self._buckets:
            self._buckets[os.getpid()] = bucket_for(self.location)
        return self._buckets[os.getpid()]

    @contextmanager
    def open(self, path: str) -> Iterator[Source]:
        yield _RemoteSource(self._bucket, path)

    def why_no_checkpoint(self) -> None:
        return None

    def draft(self, save_id: str, discard_incomplete: bool = False) -> RemoteDraft:
        self._refuse_web("write to")
        return RemoteDraft(self._bucket, save_id, discard_incomplete, self)

    def child(self, name: str) -> "RemoteStore":
        return RemoteStore(f"{self.location}/{name}")

    def children(self) -> list[str]:
        self._refuse_web("list")
        try:
            return self._bucket.folders()
        except OSError as error:
            raise StorageError(f"cannot list {self.location}: {error}") from error

    def is_unfinished(self) -> bool:
        return True

    def delete(self, paths: Sequence[str]) -> None:
        with writing(self.location):
            self._bucket.delete([MANIFEST_NAME])
            # The claim goes last, so that no save takes the path while its old files are being deleted.
            for batch in (paths, self._bucket.objects(CLAIMANTS), [CLAIM]):
                self._bucket.delete(batch)

    def _refuse_web(self, action: str) -> None:
        if self.location.startswith("http"):
            raise UnsupportedError(f"cannot {action} {self.location}: web locations are read-only")
