"""An open checkpoint format for embedding tables. This module does not import torch."""

import importlib
from typing import TYPE_CHECKING

from embzarr.checkpoint.given import OptimizerState
from embzarr.checkpoint.indexing import Array
from embzarr.checkpoint.reader import Checkpoint, Table, open
from embzarr.checkpoint.verification import verify
from embzarr.checkpoint.writer import Writer, write
from embzarr.errors import (
    CheckpointError,
    CheckpointWarning,
    InvalidCheckpointError,
    MismatchError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from embzarr.version import __version__ as __version__

if TYPE_CHECKING:
    from embzarr.analysis.diff import diff
    from embzarr.analysis.export import export
    from embzarr.analysis.stats import stats
    from embzarr.foreign.converting import convert
    from embzarr.foreign.importing.steps import import_checkpoint
    from embzarr.rewriting.archive import archive
    from embzarr.rewriting.copy import copy
    from embzarr.rewriting.erase import erase
    from embzarr.rewriting.quantize import quantize
    from embzarr.rewriting.repair import repair
    from embzarr.rewriting.tables import rewrite
    from embzarr.run.run import Run

_ON_FIRST_USE = {
    "Run": "run.run",
    "archive": "rewriting.archive",
    "convert": "foreign.converting",
    "copy": "rewriting.copy",
    "diff": "analysis.diff",
    "erase": "rewriting.erase",
    "export": "analysis.export",
    "import_checkpoint": "foreign.importing.steps",
    "quantize": "rewriting.quantize",
    "repair": "rewriting.repair",
    "rewrite": "rewriting.tables",
    "stats": "analysis.stats",
}
"""The module of each tool. They are imported late so that every command starts quickly."""

__all__ = [
    "Array",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "InvalidCheckpointError",
    "MismatchError",
    "OptimizerState",
    "Run",
    "StorageError",
    "Table",
    "UnsupportedError",
    "UsageError",
    "Writer",
    "archive",
    "convert",
    "copy",
    "diff",
    "erase",
    "export",
    "import_checkpoint",
    "open",
    "quantize",
    "repair",
    "rewrite",
    "stats",
    "verify",
    "write",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_ON_FIRST_USE]
