"""The objects below a URL, through obstore. Arguments, results and exceptions are all plain Python."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from urllib.parse import unquote

import obstore
import obstore.exceptions
import obstore.store

from embzarr.storage import retries
from embzarr.storage.base import FileInfo, PassingFailure
from embzarr.storage.clients import client_for

P = ParamSpec("P")
T = TypeVar("T")

_PART_BYTES = 6 * 2**20
"""Above S3's least part size of 5 MiB. Its 10,000 parts then allow files of 58 GiB."""
_QUICK_UPLOAD = 2**14
"""Bytes. If so few time out, the speed of the link is not to blame."""


def _retried(request: Callable[Concatenate["Bucket", P], T]) -> Callable[Concatenate["Bucket", P], T]:
    @wraps(request)
    def retrying(bucket: "Bucket", /, *arguments: P.args, **options: P.kwargs) -> T:
        def attempt() -> T:
            with retries.translating(bucket.client.service):
                return request(bucket, *arguments, **options)

        return bucket.retries.run(attempt)

    return retrying


class _Start(NamedTuple):
    """When an upload began."""

    time: float
    silence: float
    """How long the client then waited for a silent store."""


class Bucket:
    def __init__(self, url: str) -> None:
        # A web server has no credentials to share, and its paths may not survive being decoded.
        scheme, _, name, *folders = url.split("/")
        is_web = scheme.startswith("http")
        self.client = client_for(url if is_web else f"{scheme}//{name}")
        self._prefix = "" if is_web else "".join(f"{unquote(folder)}/" for folder in folders)
        self.retries = retries.Retries(url)
        self._uploads: dict[str, tuple[Any, _Start]] = {}
        self._beginnings: dict[str, bytearray] = {}
        """The bytes so far of files that may yet fit one request."""

    @_retried
    def get(
        self, path: str, byte_range: tuple[int, int] | None = None, limit: int | None = None
    ) -> tuple[int, bytes]:
        """The object's size and the bytes asked for, or none if it is larger than `limit`."""
        response = obstore.get(
            self.client.store, self._prefix + path, options={"range": byte_range} if byte_range else None
        )
        size = response.meta["size"]
        if limit is not None and size > limit:
            return size, b""
        return size, bytes(response.bytes())

    def get_or_none(self, path: str) -> bytes | None:
        try:
            return self.get(path)[1]
        except FileNotFoundError:
            return None

    @_retried
    def get_ranges(self, path: str, starts: list[int], lengths: list[int], merge_gap: int) -> list[Any]:
        return obstore.get_ranges(
            self.client.store, self._prefix + path, starts=starts, lengths=lengths, coalesce=merge_gap
        )

    @_retried
    def size(self, path: str) -> int:
        return obstore.head(self.client.store, self._prefix + path)["size"]

    @_retried
    def put(self, path: str, data: bytes, only_if_absent: bool = False) -> None:
        """A FileExistsError may come from our own earlier try, whose reply was lost."""
        client, key = self.client, self._prefix + path
        with self._uploading(path, self._now()) if len(data) > _QUICK_UPLOAD else nullcontext():
            if only_if_absent and not client.rejects_conditions:
                try:
                    obstore.put(client.store, key, data, mode="create", use_multipart=False)
                    return
                except (NotImplementedError, obstore.exceptions.BaseError) as error:
                    if not retries.is_not_implemented(error):
                        raise
                client.rejects_conditions = True
            if only_if_absent and self.get_or_none(path) is not None:
                raise FileExistsError(path)
            obstore.put(client.store, key, data, use_multipart=False)

    def append(self, path: str, data: bytes) -> None:
        """After a `PassingFailure` here or in `finish_upload`, abort the upload and begin it again."""
        if path not in self._uploads:
            beginning = self._beginnings.setdefault(path, bytearray())
            beginning += data
            if len(beginning) < _PART_BYTES:
                return
            data, start = bytes(self._beginnings.pop(path)), self._now()
            with self._uploading(path, start):
                upload = obstore.open_writer(
                    self.client.store, self._prefix + path, buffer_size=_PART_BYTES, max_concurrency=2
                )
            self._uploads[path] = upload, start
        upload, start = self._uploads[path]
        with self._uploading(path, start):
            upload.write(data)

    def finish_upload(self, path: str) -> None:
        if path not in self._uploads:
            self.put(path, bytes(self._beginnings.pop(path, b"")))
            return
        upload, start = self._uploads[path]
        with self._uploading(path, start):
            upload.close()
        del self._uploads[path]

    def _now(self) -> _Start:
        return _Start(time.monotonic(), self.client.silence)

    @contextmanager
    def _uploading(self, path: str, start: _Start) -> Iterator[None]:
        """A store is silent until it has all of a request, so a slow link looks like a store that hangs."""
        try:
            with retries.translating(self.client.service):
                yield
        except PassingFailure as failure:
            if failure.is_unanswered and time.monotonic() - start.time >= start.silence:
                with suppress(FileNotFoundError):
                    self.size(path)  # raises if the store does not answer this either
                failure.is_overcome = self.client.allow_more_than(start.silence)
            raise

    def abort_upload(self, path: str) -> None:
        """The parts of an upload that is left open stay, and are billed."""
        self._beginnings.pop(path, None)
        upload, _ = self._uploads.pop(path, (None, None))
        if upload:
            with suppress(Exception):
                upload.__exit__(OSError, OSError(), None)

    @_retried
    def objects(self, folder: str | None = None, most: int | None = None) -> dict[str, FileInfo]:
        pages = obstore.list(self.client.store, self._folder(folder), chunk_size=min(most or 1000, 1000))
        return {
            item["path"].removeprefix(self._prefix): FileInfo(
                item["size"], item["last_modified"].timestamp(), item["e_tag"]
            )
            for item in itertools.islice(itertools.chain.from_iterable(pages), most)
            if item["path"].startswith(self._prefix)  # a folder's own marker loses its slash
        }

    @_retried
    def names(self) -> list[str]:
        found = obstore.list_with_delimiter(self.client.store, self._folder(None))
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [
            path.removeprefix(self._prefix).rstrip("/") for path in paths if path.startswith(self._prefix)
        ]

    def _folder(self, name: str | None) -> str | None:
        return (self._prefix + (name or "")).rstrip("/") or None

    def delete(self, paths: Sequence[str]) -> None:
        """An object that is missing counts as deleted."""
        try:
            self._delete(paths)
        except FileNotFoundError:
            # Google Cloud and Azure stop at a missing object, which a mere retried request can cause.
            if len(paths) > 1:
                for path in paths:
                    self.delete([path])

    @_retried
    def _delete(self, paths: Sequence[str]) -> None:
        obstore.delete(self.client.store, [self._prefix + path for path in paths])
