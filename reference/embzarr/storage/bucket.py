"""The objects below a URL, through obstore. Arguments, results and exceptions are all plain Python."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import obstore
import obstore.exceptions
import obstore.store

from embzarr.errors import UnsupportedError, UsageError
from embzarr.messages import log
from embzarr.storage import retries
from embzarr.storage.base import FileInfo
from embzarr.storage.urls import without_secrets

P = ParamSpec("P")
T = TypeVar("T")

_ENDPOINT_SETTINGS = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_ENDPOINT",
    "GOOGLE_BASE_URL",
)
_PLAIN_USER = re.compile(r"https?://[-\w.~%!$&'()*+,;=:@]*@[^@]*", re.ASCII | re.IGNORECASE)
_PART_BYTES = 6 * 2**20
"""Above S3's least part size of 5 MiB. Its 10,000 parts then allow files of 58 GiB."""
_KEYS_LIVE_FOR = timedelta(minutes=9)
"""botocore hands out no keys that have less than ten minutes left."""


def _retried(request: Callable[Concatenate["Bucket", P], T]) -> Callable[Concatenate["Bucket", P], T]:
    @wraps(request)
    def retrying(bucket: "Bucket", /, *arguments: P.args, **options: P.kwargs) -> T:
        return bucket.retries.run(lambda: request(bucket, *arguments, **options))

    return retrying


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (obstore.exceptions.BaseError, OSError, ValueError) as error:
        raise retries.translated(error) from None


def _check_endpoints(url: str) -> None:
    """obstore would panic, or take a part of the password for the host and the rest for a path."""
    service = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "ab": "AZURE_"}.get(url[:2], ())
    for name in _ENDPOINT_SETTINGS:
        endpoint = os.environ.get(name, "")
        if name.startswith(service) and "@" in endpoint and not _PLAIN_USER.fullmatch(endpoint):
            raise UsageError(f"{name} is not a valid URL; give it as https://host:port, with no password")


class Bucket:
    def __init__(self, url: str) -> None:
        _check_endpoints(url)
        self._url = url
        self._uploads: dict[str, Any] = {}
        self._beginnings: dict[str, bytearray] = {}
        """Of files that may yet fit one request. We retry that ourselves, since obstore gives up on a 409."""
        self._options = _aws_profile_options() if url.startswith("s3:") else {}
        settings = (os.environ.get(name, "") for name in _ENDPOINT_SETTINGS)
        self._endpoints = [url, self._options.get("endpoint", ""), *settings]
        self.retries = retries.Retries(url, " ".join([url.split("/")[2], *self._endpoints[1:]]))

    @cached_property
    def _client(self) -> Any:
        return self._connect({"max_retries": 0})

    @cached_property
    def _upload_client(self) -> Any:
        return self._connect(retries.upload_retries())

    def _connect(self, retry_config: Any) -> Any:
        is_plain = any(endpoint.strip().lower().startswith("http:") for endpoint in self._endpoints)
        options: Any = {"allow_http": True} if is_plain else None
        make = obstore.store.HTTPStore.from_url if self._url.startswith("http") else obstore.store.from_url
        return make(self._url, client_options=options, retry_config=retry_config, **self._options)

    @_retried
    def get(
        self, path: str, byte_range: tuple[int, int] | None = None, limit: int | None = None
    ) -> tuple[int, bytes]:
        """The object's size and the bytes asked for, or none if it is larger than `limit`."""
        response = obstore.get(self._client, path, options={"range": byte_range} if byte_range else None)
        size = response.meta["size"]
        return size, b"" if limit is not None and size > limit else bytes(response.bytes())

    def get_or_none(self, path: str) -> bytes | None:
        try:
            return self.get(path)[1]
        except FileNotFoundError:
            return None

    @_retried
    def get_ranges(self, path: str, starts: list[int], lengths: list[int], merge_gap: int) -> list[Any]:
        return obstore.get_ranges(self._client, path, starts=starts, lengths=lengths, coalesce=merge_gap)

    @_retried
    def size(self, path: str) -> int:
        return obstore.head(self._client, path)["size"]

    @_retried
    def put(self, path: str, data: bytes, only_if_absent: bool = False) -> None:
        """A FileExistsError may come from our own earlier try, whose reply was lost."""
        obstore.put(self._client, path, data, mode="create" if only_if_absent else None, use_multipart=False)

    @_translated()
    def append(self, path: str, data: bytes) -> None:
        if path not in self._uploads:
            beginning = self._beginnings.setdefault(path, bytearray())
            if len(beginning) + len(data) < _PART_BYTES:
                beginning += data
                return
            self._uploads[path] = obstore.open_writer(
                self._upload_client, path, buffer_size=_PART_BYTES, max_concurrency=2
            )
            self._uploads[path].write(self._beginnings.pop(path))
        self._uploads[path].write(data)

    def finish_upload(self, path: str) -> None:
        if path in self._beginnings:
            self.put(path, bytes(self._beginnings.pop(path)))
        elif upload := self._uploads.get(path):
            with _translated():
                upload.close()
            del self._uploads[path]

    def abort_upload(self, path: str) -> None:
        """The parts of an upload that is left open stay, and are billed."""
        self._beginnings.pop(path, None)
        if upload := self._uploads.pop(path, None):
            with suppress(Exception):
                upload.__exit__(OSError, OSError(), None)

    @_retried
    def objects(self, folder: str | None = None, most: int | None = None) -> dict[str, FileInfo]:
        items = (
            item for page in obstore.list(self._client, folder, chunk_size=most or 1000) for item in page
        )
        return {
            item["path"]: FileInfo(item["size"], item["last_modified"].timestamp())
            for item in itertools.islice(items, most)
        }

    @_retried
    def names(self) -> list[str]:
        found = obstore.list_with_delimiter(self._client)
        folders = [prefix.rstrip("/") for prefix in found["common_prefixes"]]
        return folders + [item["path"] for item in found["objects"]]

    def delete(self, paths: Sequence[str]) -> None:
        """An object that is missing counts as deleted."""
        try:
            self.retries.run(lambda: obstore.delete(self._client, list(paths)))
        except FileNotFoundError:
            # Google Cloud and Azure stop at a missing object, which a mere retried request can cause.
            for path in paths if len(paths) > 1 else ():
                self.delete([path])


def _aws_profile_options() -> dict[str, Any]:
    """What makes an `S3Store` act as `AWS_PROFILE`, which obstore does not read by itself."""
    return _options_of_profile(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(maxsize=1)
def _options_of_profile(settings: frozenset[tuple[str, str]]) -> dict[str, Any]:
    environment = dict(settings)
    profile = environment.get("AWS_DEFAULT_PROFILE") or environment.get("AWS_PROFILE")
    if not profile or environment.get("AWS_SKIP_SIGNATURE", "").lower() == "true":
        return {}
    if environment.get("AWS_ACCESS_KEY_ID"):
        log.warning("AWS_ACCESS_KEY_ID is set, so it is used and AWS_PROFILE=%s is not", profile)
        return {}
    try:
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise UnsupportedError(f"AWS_PROFILE={profile} needs boto3: pip install boto3, or unset it") from None
    failure = None
    try:
        session = boto3.Session(profile_name=profile, region_name=environment.get("AWS_REGION"))
        provider = Boto3CredentialProvider(session, ttl=_KEYS_LIVE_FOR)
        provider()
        endpoint = session.client("s3").meta.endpoint_url
    except Exception as error:  # botocore's, and those of any credential process
        failure = without_secrets(str(error))
    if failure is not None:  # raised out here, as botocore's own error may quote an endpoint
        raise UsageError(f"AWS_PROFILE={profile} gives no credentials: {failure}")
    if provider.credentials.method in ("iam-role", "container-role"):
        log.warning("AWS_PROFILE=%s has no credentials of its own, so the machine's role is used", profile)
    # obstore finds Amazon's own endpoint from the region, and reads AWS_ENDPOINT, which boto3 does not.
    is_own = endpoint.endswith(".amazonaws.com") or "AWS_ENDPOINT" in environment
    return {"credential_provider": provider} | ({} if is_own else {"endpoint": endpoint})
