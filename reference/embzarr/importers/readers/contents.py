"""What a source holds: the leaves of its nested state dict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_PATH_PARTS = 40


class Position(int):
    """A place in a list, as opposed to an integer key of a dict."""


Path = tuple[str | int, ...]
Copies = dict[int, Any]
"""A leaf's Tensor or plain value, by the rank that wrote it. A sharded tensor is one copy."""


@dataclass(frozen=True)
class Contents:
    tool: str
    index_file: str
    leaves: Mapping[Path, Callable[[], Copies]]
    """Lazy, so that what the user leaves out need not be readable."""
    world_size: int = 1
    cuts_shards: bool = False
    """Whether the tool may store one shard as several pieces."""
    metadata: Mapping[str, Any] = field(default_factory=dict)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def nest(leaves: Mapping[Path, Any]) -> Any:
    """Put leaves back into dicts and lists."""
    if () in leaves:
        return leaves[()]
    children: dict[str | int, dict[Path, Any]] = {}
    for path, value in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = value
    places = range(len(children))
    if children and all(isinstance(key, Position) and key < len(places) for key in children):
        return [nest(children[place]) for place in places]
    return {int(key) if isinstance(key, int) else key: nest(child) for key, child in children.items()}
