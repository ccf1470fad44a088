"""`embzarr.torch`, after a check that TorchRec and FBGEMM work."""

from embzarr.stack import require_torchrec

require_torchrec()

from embzarr.torch import CheckpointManager, LoadReport, async_save, load, release_memory, save  # noqa: E402

__all__ = ["CheckpointManager", "LoadReport", "async_save", "load", "release_memory", "save"]
