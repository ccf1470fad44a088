"""`embzarr.torch`, after a check that TorchRec and FBGEMM work, and a loader for TorchRec's pipelines."""

from embzarr.stack import require_torchrec

require_torchrec()

from embzarr.torch import CheckpointManager, Follower, LoadReport, async_save, load, release_memory, save  # noqa: E402
from embzarr.torch.adapters.torchrec.pipelines import PipelineLoader  # noqa: E402

__all__ = [
    "CheckpointManager",
    "Follower",
    "LoadReport",
    "PipelineLoader",
    "async_save",
    "load",
    "release_memory",
    "save",
]
