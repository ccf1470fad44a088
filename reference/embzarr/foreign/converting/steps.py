"""`convert`: write a checkpoint's model as a state dict in another tool's format."""

import importlib
import os

from embzarr.checkpoint.tree import Tree
from embzarr.errors import UsageError
from embzarr.foreign.converting import safetensors
from embzarr.foreign.converting.state_dict import ConvertReport, state_dict_of
from embzarr.foreign.formats.safetensors import SUFFIX
from embzarr.messages import import_extra
from embzarr.parallel import Progress
from embzarr.storage import Location, open_store
from embzarr.storage.output import publishing

__all__ = ["ConvertReport", "convert"]


def convert(
    source: Location, destination: Location, *, to: str, progress: Progress | None = None
) -> ConvertReport:
    """Write the model's state dict, under its own keys. After an error there is no destination.

    Args:
        source: A checkpoint's folder or URL.
        destination: A local path where nothing is yet. It becomes a folder, unless it ends in `.safetensors`.
        to: "dcp", which needs torch, or "safetensors".
    """
    if to not in ("dcp", "safetensors"):
        raise UsageError(f"to must be 'dcp' or 'safetensors', not {to!r}")
    tree = Tree(open_store(source))
    is_one_file = os.fsdecode(destination).endswith(SUFFIX)
    if to == "safetensors":
        write = safetensors.write_file if is_one_file else safetensors.write_folder
    elif is_one_file:
        raise UsageError(f"a DCP checkpoint is a folder; for a {SUFFIX} file, pass --to safetensors")
    else:
        import_extra("torch.distributed.checkpoint", "torch", "converting to DCP")
        write = importlib.import_module("embzarr.foreign.formats.dcp_writer").write_folder
    report = ConvertReport()
    with publishing(destination, tree.store.location) as path:
        write(path, state_dict_of(tree, report), report, progress)
    return report
