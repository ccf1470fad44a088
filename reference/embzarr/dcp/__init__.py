"""A drop-in for `torch.distributed.checkpoint`: `import embzarr.dcp as dcp`."""

from typing import Any

from embzarr.errors import UnsupportedError
from embzarr.stack import require_torch

require_torch()

from embzarr.dcp.api import REMEDIES, async_save, load, save  # noqa: E402

__all__ = ["async_save", "load", "save"]


class _Absent(UnsupportedError, AttributeError):
    """`hasattr` still works."""


def __getattr__(name: str) -> Any:
    for suffix, argument in (
        ("Writer", "storage_writer"),
        ("Reader", "storage_reader"),
        ("Planner", "planner"),
    ):
        if name.endswith(suffix):
            raise _Absent(f"embzarr.dcp has no {name}; {REMEDIES[argument]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
