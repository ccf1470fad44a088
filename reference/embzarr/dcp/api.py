"""DCP's three functions. Each translates its dict into the job that the engine's save or load takes."""

from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import nn

from embzarr.dcp import loading, saving
from embzarr.errors import UnsupportedError, UsageError
from embzarr.storage import Location, open_store
from embzarr.storage.base import DEFAULT_TIMEOUT, Store
from embzarr.torch.background import PendingSave
from embzarr.torch.call import collective_call, connected, exclusive
from embzarr.torch.options import SaveOptions
from embzarr.torch.ranks.collective import ALONE, Collective
from embzarr.torch.report import LoadReport, emit_warnings

_A_PATH = "pass the path or URL as checkpoint_id="
_ALWAYS_STAGED = "leave it out: a background save always writes on a thread, from a host copy that it keeps"
REMEDIES = {
    "storage_writer": _A_PATH,
    "storage_reader": _A_PATH,
    "planner": "rename or leave out keys in the dict itself, or use rename= and skip= of embzarr.torch",
    "use_collectives": "the ranks commit one checkpoint together; to save one rank alone, pass no_dist=True",
    "async_checkpointer_type": _ALWAYS_STAGED,
    "async_stager": _ALWAYS_STAGED,
}


@exclusive
def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: Location | None = None,
    process_group: Any = None,
    no_dist: bool = False,
    **others: Any,
) -> None:
    """Save a dict of modules, optimizers, Stateful objects, tensors and plain values. All ranks call this.

    A checkpoint that is already at a local path is replaced, once the new one is whole.

    Args:
        no_dist: Save what this process has, and meet no other rank.
        others: DCP's other arguments are refused, with what to do in their place.
    """
    with _connected("dcp.save", process_group, no_dist) as collective:
        with collective.sharing_errors():
            store = _store_of(state_dict, checkpoint_id, others)
        saving.save(collective, state_dict, store, SaveOptions())


@exclusive
def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: Location | None = None,
    process_group: Any = None,
    no_dist: bool = False,
    **others: Any,
) -> Future[None]:
    """As `save`, but return once the state is copied to host memory, and write while training goes on."""
    with _connected("dcp.async_save", process_group, no_dist) as collective:
        with collective.sharing_errors():
            store = _store_of(state_dict, checkpoint_id, others)
        pending = saving.save(collective, state_dict, store, SaveOptions(background=True))
    assert pending
    return _SaveFuture(pending)


@exclusive
def load(
    state_dict: MutableMapping[str, Any],
    *,
    checkpoint_id: Location | None = None,
    process_group: Any = None,
    no_dist: bool = False,
    cast: bool = False,
    **others: Any,
) -> LoadReport:
    """Fill the dict in place, from a checkpoint of embzarr's or of DCP's. All ranks call this.

    Only what the dict has is loaded. Tensors are filled, plain values are replaced, and Stateful objects
    are given their state.

    Args:
        cast: Allow a tensor to have a narrower type than was saved.
    """
    group = _group(process_group, no_dist)
    with collective_call("dcp.load", nn.Module(), group, DEFAULT_TIMEOUT) as collective:
        report = loading.load(collective, state_dict, _store_of(state_dict, checkpoint_id, others), cast)
    emit_warnings(report)
    return report


def _group(process_group: Any, no_dist: bool) -> Any:
    return ALONE if no_dist or not (dist.is_available() and dist.is_initialized()) else process_group


def _connected(name: str, process_group: Any, no_dist: bool) -> AbstractContextManager[Collective]:
    return connected(name, nn.Module(), _group(process_group, no_dist), DEFAULT_TIMEOUT)


def _store_of(state_dict: Any, checkpoint_id: Location | None, others: Mapping[str, Any]) -> Store:
    for name, value in others.items():
        if name not in REMEDIES:
            raise UsageError(f"embzarr.dcp has no argument {name}=")
        is_default = value is None or value is True or getattr(value, "name", None) == "THREAD"
        if not is_default:
            raise UnsupportedError(f"embzarr.dcp cannot honour {name}=; {REMEDIES[name]}")
    if not isinstance(state_dict, Mapping):
        raise UsageError(f"state_dict must be a dict, not {type(state_dict).__name__}")
    if checkpoint_id is None:
        raise UsageError(_A_PATH)
    return open_store(checkpoint_id)


class _SaveFuture(Future[None]):
    """A failure that nobody asks for is raised by the next call, or ends the process at exit."""

    def __init__(self, pending: PendingSave) -> None:
        super().__init__()
        self._pending = pending
        self.set_running_or_notify_cancel()
        pending._work.outcome.add_done_callback(self._settle)

    def _settle(self, outcome: Future[None]) -> None:
        if failure := outcome.exception():
            self.set_exception(failure)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        if self.exception(timeout):
            super().result()
        self._pending._work.emit_warnings()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self._pending._work.reported = True
        return failure
