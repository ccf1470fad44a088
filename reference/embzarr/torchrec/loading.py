"""`load`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from embzarr.distributed.team import DEFAULT_TIMEOUT
from embzarr.storage import Location
from embzarr.torchrec.calls import collector_paused, idle_team
from embzarr.torchrec.load_steps import Load
from embzarr.torchrec.options import LoadOptions
from embzarr.torchrec.report import LoadReport, emit_warnings


@collector_paused()
def load(
    path: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    tables: Iterable[str] | None = None,
    dense: bool = True,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    weights_only: bool = False,
    reset_optimizer: bool = False,
    keep_hyperparameters: bool = False,
    cast: bool = False,
    grow: bool = False,
    evict: bool = False,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> LoadReport:
    """Load a checkpoint in place, under any plan and world size. Every rank must call this alike.

    All that manifests and file sizes can show is checked before the model is touched.

    Args:
        tables: Load only these of the model's tables, by key or short name.
        dense: Load the parameters and buffers that are not tables.
        rename: Maps a saved key or short name to the model's.
        strict: Refuse if either side has an entry that the other lacks.
        weights_only: Leave every optimizer as it is.
        reset_optimizer: Start an entry's optimizer afresh where the saved one does not fit it.
        keep_hyperparameters: Restore state and step, but keep the live lr, eps, betas and so on.
        cast: Convert values to the model's types.
        grow: Fill the first rows of a table that has more rows than were saved.
        evict: Drop the least used ids of a managed-collision table where a shard has no room for them.
        timeout: The longest wait for another rank, in seconds.
    """

    def options() -> LoadOptions:
        names = None if tables is None else (tables,) if isinstance(tables, str) else tuple(tables)
        flags = strict, weights_only, reset_optimizer, keep_hyperparameters, cast, grow, evict
        return LoadOptions(names, dense, rename or {}, *flags)

    report = Load(idle_team(model, process_group, timeout), model, optimizer).run(path, options)
    emit_warnings(report, stacklevel=2)
    return report
