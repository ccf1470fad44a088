"""`save` and `async_save`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from embzarr.distributed import background
from embzarr.distributed import save as collective
from embzarr.distributed.background import PendingSave
from embzarr.distributed.pieces import LocalEntry
from embzarr.distributed.team import DEFAULT_TIMEOUT, Team
from embzarr.errors import UnsupportedError
from embzarr.format.root import Run
from embzarr.storage import Location
from embzarr.torchrec.calls import collector_paused, idle_team
from embzarr.torchrec.discovery import discover
from embzarr.torchrec.live import LiveEntry


@collector_paused()
def save(
    path: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    discard_incomplete: bool = False,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Save a model and its optimizer state to a new checkpoint. Every rank must call this alike.

    Args:
        optimizer: Supplies the state of dense parameters and data-parallel tables; a list of optimizers
            works too. Fused state is found through the model.
        compression: None, "zstd" or "blosc".
        discard_incomplete: On an object store, asserts that whoever left an unfinished save here is dead.
        timeout: The longest wait for another rank, in seconds.
    """
    team = idle_team(model, process_group, timeout)
    collective.save(
        team, Saving(team, path, model, optimizer, step, metadata, compression, discard_incomplete)
    )


@collector_paused()
def async_save(
    path: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    discard_incomplete: bool = False,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> PendingSave:
    """As `save`, but return once the state is copied to host memory, and write it while training goes on.

    A failure is raised by `.result()`, or else by the next save or load, or else ends the process at exit.
    """
    team = idle_team(model, process_group, timeout)
    saving = Saving(team, path, model, optimizer, step, metadata, compression, discard_incomplete)
    return background.start(team, saving)


@dataclass
class Saving:
    """Calling it captures the model as it is at that moment."""

    team: Team
    path: Location
    model: nn.Module
    optimizer: Any
    step: int | None
    metadata: Mapping[Any, Any] | None
    compression: str | None
    discard_incomplete: bool = False
    managed_as: str | None = None

    def __call__(self) -> collective.SaveRequest:
        background.raise_unreported_failure()
        live = discover(self.model, self.optimizer, self.team.size)
        extra_state = {key: module.get_extra_state() for key, module in live.extra_state.items()}
        run = replace(Run.checked(self.step, self.metadata, extra_state), managed_as=self.managed_as)
        entries = [_local_entry(each) for each in live.entries.values()]
        return collective.SaveRequest(self.path, entries, run, self.compression, self.discard_incomplete)


def _local_entry(live: LiveEntry) -> LocalEntry:
    if live.serving:
        message = "a quantized model cannot be saved; save the float model and run `embzarr quantize`"
        raise UnsupportedError(message, table=live.entry.key)
    entry, pieces = live.entry, {live.entry.value_path: live.pieces}
    if live.id_map:
        pieces |= {f"id_map/{name}": [piece] for name, piece in live.id_map.pieces.items()}
    if live.trainer:
        record, slots = live.trainer.capture()
        entry = replace(entry, optimizer=record)
        pieces |= {record.slot_path(name): slot for name, slot in slots.items()}
    return LocalEntry(entry, pieces, copies_may_differ=live.parameter is None)
