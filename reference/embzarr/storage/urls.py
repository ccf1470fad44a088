"""Keep the secrets of URLs out of every store's location and every message."""

import os
import re
from urllib.parse import unquote

from embzarr.errors import UsageError

_START = re.compile(r"[A-Za-z0-9]:/+")
_HOST = re.compile(r"(\[[^]]*\]|[^:\[\]]+)(:[0-9]*)?")
_AZURE_CONTAINER = re.compile(r"([^:@]+).*(@[^@]+\.(?:windows\.net|microsoft\.com))")
"""In `abfs://container@account.dfs.core.windows.net`, the user's place holds the container."""
_SETTING = re.compile(r"(AWS|AZURE|GOOGLE)_.*(URL|URI|ENDPOINT|HOST).*|.*_PROXY", re.IGNORECASE)
_ECHOED_TOKEN = re.compile(r"<(Token-\d+|CanonicalRequest\w*)>.*?</\1>", re.DOTALL)


def is_url(path: str) -> bool:
    """Even one that has lost a slash to pathlib. No message may quote it, as it may hold a password."""
    return "://" in path or (":/" in path and not os.path.isdir(os.path.dirname(path)))


def without_secrets(location: str) -> str:
    """What may be shown of a URL, however malformed. Text that holds no URL is left as it is."""
    if not (start := _START.search(location)):
        return location
    scheme, rest = location[: start.end()], location[start.end() :]
    before_query = re.split("[?#]", rest)[0]
    if "@" in rest[len(before_query) :]:  # a password with a ?, or a query with an @
        return f"{scheme}..."
    host, slash, path = before_query.rpartition("@")[2].partition("/")
    if ":" in host and not _HOST.fullmatch(host):  # a user and a password, with no host after them
        host = "..."
    return scheme + host + slash + path


def checked_url(url: str) -> str:
    """The URL without its user information, which obstore never sends.

    Refuses all that a URL parser would drop or rewrite, and so open another place.
    """
    url, shown = url.rstrip("/"), repr(without_secrets(url))
    if not re.fullmatch(r"\w+://[^/?#]+(/[^/?#]+)*", url):
        raise UsageError(f"{shown} must be scheme://bucket/path, with no empty part, query or fragment")
    scheme, _, authority, *parts = url.split("/")
    is_web, host = scheme.startswith("http"), authority.rpartition("@")[2]
    if {".", ".."} & set(map(unquote, parts)):
        raise UsageError(f"{shown} has a part that is . or ..; give the path itself")
    if url != url.strip() or not url.isprintable() or (is_web and "\\" in url):
        raise UsageError(f"{shown} has a backslash, a control character or a space at its end")
    if scheme in ("s3:", "gs:") and re.search("[:@]", authority):
        raise UsageError(
            f"{shown} was given with keys or a port; name only the bucket and the path, as the endpoint "
            "and keys come from the environment"
        )
    if ":" in authority and "@" in "".join(parts):
        raise UsageError(f"{shown} may have a / in its password; write that as %2F, and @ in a path as %40")
    if not _HOST.fullmatch(host):
        raise UsageError(f"{shown} has no host, or a port that is not a number")
    if not is_web and "@" in authority:
        if not (azure := _AZURE_CONTAINER.fullmatch(authority)):
            raise UsageError(f"{shown} was given with keys, which must come from the environment")
        host = azure[1] + azure[2]
    return "/".join([scheme, "", host, *parts])


def scrubbed(message: str) -> str:
    """A client's message, which may quote its settings, its request, and a server's echo of that."""
    for name, value in os.environ.items():
        if _SETTING.fullmatch(name) and "@" in value:  # only the setting tells where an odd password ends
            message = message.replace(value, without_secrets(value).rpartition("@")[2])
    message = re.sub(r"://\S+", lambda url: without_secrets(f"x{url[0]}")[1:], message)
    return _ECHOED_TOKEN.sub("", re.sub(r"(?<=\S)\?[^\s<>]+", "", message))
