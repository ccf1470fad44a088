"""Write foreign checkpoints with the real tools."""

import os
import warnings
from unittest import mock

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchsnapshot

from tests.importers.common import USER as USER

TOOLS = ["dcp", "snapshot"]


def save_with(tool, state, path, replicated=(), shard_bytes=None):
    """Collective. `state` is a dict of dicts, as torchsnapshot needs."""
    limit = {"TORCHSNAPSHOT_MAX_SHARD_SIZE_BYTES_OVERRIDE": str(shard_bytes)} if shard_bytes else {}
    with warnings.catch_warnings(), mock.patch.dict(os.environ, limit):
        warnings.simplefilter("ignore")
        if tool == "dcp":
            writer = dcp.FileSystemWriter(path, sync_files=False)
            dcp.save(state, storage_writer=writer, no_dist=not dist.is_initialized())
        else:
            stateful = {name: torchsnapshot.StateDict(part) for name, part in state.items()}
            torchsnapshot.Snapshot.take(str(path), stateful, replicated=list(replicated))
    return path


def save_job(tool, job, path, groups=False, **options):
    job.optimizer.save_param_groups(groups)
    return save_with(
        tool, {"net": job.model.state_dict(), "opt": job.optimizer.state_dict()}, path, **options
    )
