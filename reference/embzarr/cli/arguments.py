"""Parsing that every command shares."""

import argparse
import os
from collections.abc import Iterable
from typing import Any

LOCATION = "a folder or URL"
DESTINATION = f"{LOCATION} for the new checkpoint, where nothing is yet"
CHECKPOINT = f"the checkpoint: {LOCATION}"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working once a release adds a similar flag.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        """Refuse what is left over here, so that the usage shown is that of the command at fault."""
        options, unknown = super().parse_known_args(None if args is None else list(args), namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return options or argparse.Namespace(), []


def local_path(text: str) -> str:
    """The file system would take a URL for a path below a folder named `s3:`."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is a URL; give a local path")
    return os.path.expanduser(text)
