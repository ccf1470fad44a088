"""An open checkpoint format for embedding tables. This module does not import torch."""

from embzarr.checkpoint.arguments import OptimizerState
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

__all__ = [
    "Array",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "InvalidCheckpointError",
    "MismatchError",
    "OptimizerState",
    "StorageError",
    "Table",
    "UnsupportedError",
    "UsageError",
    "Writer",
    "open",
    "verify",
    "write",
]
