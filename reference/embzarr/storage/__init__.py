"""Where checkpoints live."""

import importlib.util
import os
import re
from urllib.parse import unquote

from embzarr.errors import UnsupportedError, UsageError
from embzarr.storage import after_fork  # noqa: F401  (must see every fork)
from embzarr.storage.base import Store
from embzarr.storage.local import LocalStore
from embzarr.storage.urls import without_secrets

Location = str | os.PathLike[str]

_SCHEMES = ("s3", "gs", "az", "abfs", "abfss", "https", "http")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_MANGLED_URL = re.compile(rf"(?:^|/)({'|'.join(_SCHEMES)}|file|hdfs|gcs|s3a|oss):/", re.IGNORECASE)


def open_store(location: Location) -> Store:
    """A name that ends in `.zip` is a ZIP file's only if such a file exists, and else a folder's."""
    store = _folder_at(location)
    zipped = _zip_at(store)
    return zipped if zipped and store.child("..").has(_name_of(store)) else store


def open_destination(location: Location) -> Store:
    """For the commands that write a ZIP file if they are given such a name."""
    store = _folder_at(location)
    return _zip_at(store) or store


def _zip_at(store: Store) -> Store | None:
    is_bucket = "://" in store.location and store.location.count("/") < 3
    if is_bucket or not store.location.lower().endswith(".zip"):
        return None
    from embzarr.storage.zipped import ZipStore  # every command starts faster without

    return ZipStore(store.child(".."), _name_of(store))


def _name_of(store: Store) -> str:
    name = store.location.rpartition("/")[2]
    return unquote(name) if "://" in store.location else name


def _folder_at(location: Location) -> Store:
    try:
        path = os.fsdecode(location)
    except TypeError:
        raise UsageError(f"a path must be a str or os.PathLike, not {type(location).__name__}") from None
    shown = without_secrets(path)
    if not path or "\0" in path:
        raise UsageError(f"{shown!r} is not a path")
    url = _URL.match(path)
    if not url:
        if re.search(r"\w\w://", path) and not os.path.exists(path):
            raise UsageError(f"{shown!r} is neither a path nor a URL; a URL begins with its scheme")
        if (mangled := _MANGLED_URL.search(path)) and not os.path.exists(path):
            raise UsageError(
                f"{shown!r} has lost a slash, as pathlib does to URLs; pass {mangled[1]}://... as a str"
            )
        return LocalStore(path)
    if url[1] == "file":
        return LocalStore(_path_of(path))
    if url[1] not in _SCHEMES:
        raise UnsupportedError(f"{url[0]} is not supported; use a path, or s3://, gs://, az:// or https://")
    if not importlib.util.find_spec("obstore"):
        raise UnsupportedError(f"{url[0]} locations need an extra: pip install 'embzarr[cloud]'")
    from embzarr.storage.remote import RemoteStore

    return RemoteStore(path)


def _path_of(url: str) -> str:
    host, slash, path = url.removeprefix("file://").partition("/")
    shown = without_secrets(url)
    if host not in ("", "localhost") or not slash:
        raise UsageError(f"{shown!r} names a host; a local path is file:///path, or just the path")
    path = unquote(path, errors="surrogateescape")
    if "#" in url or "?" in url or "\0" in path:
        raise UsageError(f"{shown!r} is not a plain file URL; write # as %23 and ? as %3F, or give the path")
    return f"/{path}"
