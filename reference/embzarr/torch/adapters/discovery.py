"""Look at a model with the adapter that knows the libraries it may be built of."""

import sys
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from embzarr.torch.adapters.modules import ModuleWalk, refuse_by_class
from embzarr.torch.live.entry import LiveModel
from embzarr.torch.live.hooks import HookedModule
from embzarr.torch.live.job import Job


def discover(job: Job, world_size: int, *, loading: bool) -> LiveModel:
    """A skipped table of a sharded collection keeps its entry, since it shares a kernel with others."""
    walk_type = _walk_type()
    optimizers = walk_type.optimizer_walk(job.optimizer)
    walk = walk_type(job, optimizers, world_size, loading)
    for prefix, module in (job.models or {"": job.model}).items():
        walk.visit(prefix, walk_type.unwrap(module))
    for key, tensor in job.tensors.items():
        walk.add_loose(key, tensor)
    optimizers.attach_to(walk.model, walk.skipped_parameters)
    return walk.model


def unwrapped(model: nn.Module) -> nn.Module:
    return _walk_type().unwrap(model)


def as_state_object(module: nn.Module) -> HookedModule:
    """A module outside the model, which is saved through its `state_dict`."""
    walk_type = _walk_type()
    for path, each in module.named_modules():
        refuse_by_class(path, each, walk_type.refused_as_state)
    return HookedModule("", module, walk_type.is_special)


def process_group_of(model: Any) -> Any:
    """The widest group that a part of the model is sharded or replicated over; None if there is none."""
    walk_type, groups = _walk_type(), []
    pending = [model] if isinstance(model, nn.Module) else []
    while pending:
        module = pending.pop()
        if isinstance(module, DistributedDataParallel):
            groups.append(module.process_group)
        if group := walk_type.sharding_group(module):
            groups.append(group)
        elif hasattr(module, "reshard") and hasattr(module, "unshard"):
            return None  # FSDP's mesh may be wider than any group here
        else:
            pending += [child for child in module._modules.values() if child is not None]
    return max((group for group in groups if group is not None), key=lambda group: group.size(), default=None)


def _walk_type() -> type[ModuleWalk]:
    """A model can hold TorchRec's modules only once the program has imported it."""
    if not sys.modules.get("torchrec"):
        return ModuleWalk
    from embzarr.torch.adapters.torchrec.modules import TorchRecWalk

    return TorchRecWalk
