"""The public functions. Each bundles its arguments, and has the steps of a save or a load run."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from embzarr.storage import Location, open_store
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.torch import background
from embzarr.torch.background import PendingSave
from embzarr.torch.call import collective_call, connected, exclusive
from embzarr.torch.live import host_copy
from embzarr.torch.live.job import Job
from embzarr.torch.loading import steps as loading
from embzarr.torch.options import LoadOptions, SaveOptions
from embzarr.torch.report import LoadReport, emit_warnings
from embzarr.torch.saving import steps as saving
from embzarr.torch.saving.base_memory import forget_fingerprints
from embzarr.torch.saving.targets import Target


@exclusive
def save(
    path: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    state: Mapping[str, Any] | None = None,
    rank_state: Mapping[str, Any] | None = None,
    rng: bool = False,
    skip: Iterable[str] = (),
    ids: Mapping[str, Any] | None = None,
    base: Location | None = None,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    min_file_bytes: int | None = None,
    discard_incomplete: bool = False,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Save a model and its optimizer state to a new checkpoint. Every rank must call this alike.

    Args:
        optimizer: Supplies the state of dense parameters and data-parallel tables; a list of optimizers
            works too. Fused state is found through the model.
        scheduler: A learning-rate scheduler, or a list of them.
        state: By name, objects with `state_dict()` and `load_state_dict()` that all ranks share.
        rank_state: Likewise, for objects of which each rank has its own, such as a data loader.
        rng: Save each rank's torch, CUDA, NumPy and Python random generators.
        skip: Patterns of the model's keys to leave out, such as "head" or "towers.*.cache".
        ids: By table, the real id of each row: strings or integers, and None for a spare row. By any
            other key, the name of the table whose rows it follows. Only rank 0 has to pass them. A table
            that is not named keeps the ids of its last load or save.
        base: A full checkpoint. Only what differs from it is written, so it must be kept.
        compression: None, "zstd" or "blosc".
        min_file_bytes: Join an array's files up to this size. Ranks then send each other more. By default
            files are joined, to 16 MiB at most, only where there would be over 100,000.
        discard_incomplete: On an object store, asserts that whoever left an unfinished save here is dead.
        timeout: The longest wait for another rank, in seconds.
    """
    _save("save", locals())


@exclusive
def async_save(
    path: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    state: Mapping[str, Any] | None = None,
    rank_state: Mapping[str, Any] | None = None,
    rng: bool = False,
    skip: Iterable[str] = (),
    ids: Mapping[str, Any] | None = None,
    base: Location | None = None,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    max_memory: int | None = None,
    min_file_bytes: int | None = None,
    discard_incomplete: bool = False,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> PendingSave:
    """As `save`, but return once the state is copied to host memory, and write while training goes on.

    A failure is raised by `.result()`, or else by the next call, or else ends the process at exit. If
    that call is a save, it commits first.

    Args:
        max_memory: The most bytes that a rank copies. The rest is written before the call returns.
    """
    pending = _save("async_save", locals() | {"background": True})
    assert pending
    return pending


def _save(name: str, given: Mapping[str, Any]) -> PendingSave | None:
    with connected(name, given["model"], given["process_group"], given["timeout"]) as collective:
        with collective.sharing_errors():
            job, options = Job.of(given), SaveOptions.of(given)
            store = open_store(given["path"])
            base = None if given["base"] is None else open_store(given["base"])
        return saving.save(collective, job, Target(store, base), options, given["step"], given["metadata"])


@exclusive
def load(
    path: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    state: Mapping[str, Any] | None = None,
    rank_state: Mapping[str, Any] | None = None,
    rng: bool = False,
    skip: Iterable[str] = (),
    ids: Mapping[str, Any] | None = None,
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
    since: Location | None = None,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> LoadReport:
    """Load a checkpoint in place, under any plan and world size. Every rank must call this alike.

    All that manifests and file sizes can show is checked before the model is touched.

    Args:
        scheduler, state, rank_state, rng: As for `save`. Saved state that is not asked for is reported.
        skip: Patterns of keys to leave out, whether the model has them, the checkpoint, or both.
        ids: By table, the id of each of the model's rows. Each saved row moves to where its id is now. By
            any other key or pattern, the table whose rows it follows, or None if it stays by row number.
        tables: Load only these of the model's tables, by key or short name.
        dense: Load the parameters and buffers that are not tables.
        rename: Maps a saved key or short name to the model's. A name that ends in "." is a prefix.
        strict: Refuse if either side has an entry that the other lacks.
        weights_only: Leave every optimizer as it is.
        reset_optimizer: Start an entry's optimizer afresh where the saved one does not fit it.
        keep_hyperparameters: Restore state and counters, but keep the live lr, eps, betas and so on.
        cast: Convert values to the model's types.
        grow: Fill the first rows of a table that has more rows than were saved, and of its followers.
        evict: Drop the least used ids of a managed-collision table where a shard has no room for them.
            In a manager's `restore`, also drop the saved ids that the manager's ids lack.
        since: The checkpoint that the model was last loaded from. Only what may differ from it is
            read, and whatever has changed in the model since.
        timeout: The longest wait for another rank, in seconds.
    """
    given = dict(locals())
    with collective_call("load", model, process_group, timeout) as collective:
        report = loading.load(collective, Job.of(given), open_store(path), LoadOptions.of(given))
    emit_warnings(report)
    return report


def release_memory() -> None:
    """Wait for a background save, then free what saves keep for reuse: the host copy, and fingerprints."""
    background.join()
    forget_fingerprints()
    host_copy.free()
