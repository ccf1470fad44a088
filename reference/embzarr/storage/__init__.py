"""Where checkpoints live."""

import importlib.util
import os
import re
from urllib.parse import unquote, urlsplit

from embzarr.errors import UnsupportedError, UsageError
from embzarr.storage import after_fork  # noqa: F401  (must see every fork)
from embzarr.storage.base import Store
from embzarr.storage.local import LocalStore

Location = str | os.PathLike[str]

_SCHEMES = ("s3", "gs", "az", "abfs", "abfss", "https", "http")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def open_store(location: Location) -> Store:
    try:
        path = os.fsdecode(location)
    except TypeError:
        raise UsageError(f"a path must be a str or os.PathLike, not {type(location).__name__}") from None
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a path")
    if mangled := re.match(rf"({'|'.join(_SCHEMES)}):/(?!/)", path):
        raise UsageError(
            f"{path!r} has lost a slash, as pathlib does to URLs; pass {mangled[1]}://... as a str"
        )
    url = _URL.match(path)
    if not url:
        return LocalStore(path)
    if url[1] == "file":
        return LocalStore(unquote(urlsplit(path).path))
    if url[1] not in _SCHEMES:
        raise UnsupportedError(f"{url[0]} is not supported; use a path, or s3://, gs://, az:// or https://")
    if not importlib.util.find_spec("obstore"):
        raise UnsupportedError(f"{url[0]} locations need an extra: pip install 'embzarr[cloud]'")
    from embzarr.storage.remote import RemoteStore

    return RemoteStore(path)
