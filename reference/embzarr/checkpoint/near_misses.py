"""Say what a location that is not a checkpoint holds instead, where that points the way."""

import re
from contextlib import suppress

from embzarr.errors import CheckpointError
from embzarr.format.rules import Rule
from embzarr.storage.base import READ_FAILURES, Store

_FOREIGN = {".metadata": "a DCP", ".snapshot_metadata": "a torchsnapshot"}


def hint_for(error: CheckpointError, store: Store) -> str:
    """`error` came from the root."""
    inside = re.fullmatch(r"(.+)/(?:run|tables|dense)(?:/[^/]+){0,3}", store.location)
    if inside and error.rule == Rule.MANIFEST_SCHEMA:
        return f"; if this is a part of a checkpoint, name the whole: {inside[1]}"
    if error.rule != Rule.ROOT_COMMITTED:
        return ""
    return f"; {store.location} is not a committed embzarr checkpoint{_instead(store)}"


def _instead(store: Store) -> str:
    for file, maker in _FOREIGN.items():
        with suppress(*READ_FAILURES):
            store.size(file)
            return f"; it is {maker} checkpoint, which `embzarr import` converts"
    with suppress(CheckpointError):
        if steps := [name for name in store.children() if re.fullmatch(r"step-[0-9.]+", name)]:
            return (
                f"; name one of the folders in it, such as {max(steps, key=lambda name: (len(name), name))}"
            )
    return ""
