"""An open checkpoint format for embedding tables. Only `embzarr.torchrec` imports torch."""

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

__version__ = "0.1.0"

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
