"""Save and load PyTorch models, sharded or not, on any number of ranks. It needs torch alone.

Every `nn.Embedding` and `nn.EmbeddingBag` is a table. TorchRec models work too.
"""

from embzarr.stack import require_torch

require_torch()

from embzarr.torch.api import async_save, load, release_memory, save  # noqa: E402
from embzarr.torch.follower import Follower  # noqa: E402
from embzarr.torch.manager import CheckpointManager  # noqa: E402
from embzarr.torch.report import LoadReport  # noqa: E402

__all__ = ["CheckpointManager", "Follower", "LoadReport", "async_save", "load", "release_memory", "save"]
