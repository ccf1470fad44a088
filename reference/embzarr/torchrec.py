"""Save and load TorchRec models under any sharding plan.

It differs from `embzarr.torch` in one way: an embedding outside TorchRec's collections is a dense entry.
"""

from embzarr.stack import require_torchrec

require_torchrec()

from embzarr.torch import LoadReport, manager, release_memory  # noqa: E402
from embzarr.torch.api import Loader  # noqa: E402
from embzarr.torch.saving.steps import Saver  # noqa: E402

__all__ = ["CheckpointManager", "LoadReport", "async_save", "load", "release_memory", "save"]

save = Saver(embeddings_are_tables=False).save
async_save = Saver(embeddings_are_tables=False).async_save
load = Loader(embeddings_are_tables=False).load


class CheckpointManager(manager.CheckpointManager):
    __doc__ = manager.CheckpointManager.__doc__
    _embeddings_are_tables = False
