"""Keys, short names and the folders that stand for them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from embzarr.errors import CheckpointError
from embzarr.format.rules import Rule, broken

_SAFE = re.compile(r"(?!__)[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(?<!\.)")
_RESERVED = re.compile(r"zarr\.json|(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?", re.IGNORECASE)
_TABLE_KEY = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight", re.DOTALL)


def is_safe(name: str) -> bool:
    """Whether every common file system and Zarr accept this as the name of a folder."""
    return bool(_SAFE.fullmatch(name)) and not _RESERVED.fullmatch(name)


def short_name(key: str) -> str:
    """The table's name in a TorchRec key; any other key is its own short name."""
    match = _TABLE_KEY.fullmatch(key)
    return match[1] if match else key


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def is_copy_of_key(name: str, key: str) -> bool:
    """Whether the dotted name of a tensor in a job's state ends in a model's key, as an EMA copy's does."""
    return name.endswith(f".{key}")


def matches(key: str, pattern: str) -> bool:
    """A pattern names a dotted path and all below it, and may have the shell's wildcards."""
    if key == pattern or key.startswith(f"{pattern}."):
        return True
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def check_folders(folders: Iterable[tuple[str, str]]) -> Iterator[CheckpointError]:
    """Check sibling folders, each given with the manifest field that names it."""
    seen = set()
    for folder, field in folders:
        if not is_safe(folder):
            yield broken(Rule.NAME_SAFE, f"{folder[:200]!r} is not a safe folder name", field)
        elif folder.lower() in seen:
            yield broken(Rule.NAME_UNIQUE, f"the folder {folder!r} is used twice, ignoring case", field)
        seen.add(folder.lower())


class Folders:
    """Hands out sibling folders. Where two of the `expected` names clash, neither gets the plain one."""

    def __init__(self, expected: Iterable[str] = ()) -> None:
        self._counts = Counter(name.lower() for name in expected)
        self._taken: set[str] = set()

    def assign(self, key: str, name: str) -> str:
        folder, seed = name, key.encode()
        usable = is_safe(name) and self._counts[name.lower()] <= 1
        while not usable or folder.lower() in self._taken:
            seed = hashlib.sha256(seed).digest()
            stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-48:] or "x"
            folder = f"{stem}-{seed[:6].hex()}"
            usable = folder.lower() not in self._counts
        self._taken.add(folder.lower())
        return folder
