"""`save` and `async_save`, which take a snapshot of the job and have it written."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from torch import nn

from embzarr.errors import CheckpointError, UnsupportedError, UsageError
from embzarr.format.grid import MOST_MIN_FILE_BYTES
from embzarr.format.root import RunRecord
from embzarr.format.state import REPLICAS
from embzarr.messages import Event, Stopwatch, listed, log, warn
from embzarr.storage import Location, open_store
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.storage.urls import without_secrets
from embzarr.torch import background
from embzarr.torch.adapters.modules import discover
from embzarr.torch.adapters.optimizers import optimizers_left_out
from embzarr.torch.background import PendingSave
from embzarr.torch.call import connected, exclusive
from embzarr.torch.live import host_copy
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.history import descent_of
from embzarr.torch.live.host_copy import Loan
from embzarr.torch.live.job import TrainingJob
from embzarr.torch.live.labels import agree_on_labels, with_labels, with_leaders
from embzarr.torch.live.replicas import keep_replicas
from embzarr.torch.live.tensors import memory_in
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.saving.delta import find_changes
from embzarr.torch.saving.state import capture_state
from embzarr.torch.saving.writing import Destination, Snapshot, write_checkpoint


class Call(NamedTuple):
    name: str
    model: nn.Module
    process_group: Any
    timeout: float
    in_background: bool = False
    max_memory: int | None = None


class Target(Protocol):
    """Where one save goes. Each method runs on every rank."""

    location: str

    def prepare(self, collective: Collective, model: nn.Module, snapshot: Snapshot) -> Snapshot:
        """Returns what to write, which may be a delta."""

    def write(self, collective: Collective, snapshot: Snapshot, in_background: bool) -> None: ...

    def finish(self, collective: Collective) -> list[str]:
        """After the commit, with no further round. Returns warnings."""


class _Path:
    """The target of `save` and `async_save`."""

    def __init__(
        self, path: Location, base: Location | None, compression: str | None, discard: bool, file_bytes: int
    ) -> None:
        self.location = without_secrets(str(path))
        self._path, self._base = path, base
        self._options = compression, discard, file_bytes

    def prepare(self, collective: Collective, model: nn.Module, snapshot: Snapshot) -> Snapshot:
        store, (compression, discard, file_bytes) = open_store(self._path), self._options
        self.location = store.location
        self._destination = Destination(store, compression, discard, checked_file_bytes(file_bytes))
        if self._base is None:
            return snapshot
        collective.call += " with base="  # ranks that disagree would take different rounds
        return snapshot.as_delta(
            find_changes(collective, model, snapshot.entries, store, open_store(self._base))
        )

    def write(self, collective: Collective, snapshot: Snapshot, in_background: bool) -> None:
        write_checkpoint(collective, self._destination, snapshot)

    def finish(self, collective: Collective) -> list[str]:
        return []


@dataclass(frozen=True)
class Saver:
    """`embzarr.torch` and `embzarr.torchrec` export the methods of one each."""

    embeddings_are_tables: bool

    @exclusive
    def save(
        self,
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
        min_file_bytes: int = 0,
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
            min_file_bytes: Join an array's files up to this size. Ranks then send each other more.
            discard_incomplete: On an object store, asserts that whoever left an unfinished save here is dead.
            timeout: The longest wait for another rank, in seconds.
        """
        self.perform(
            Call("save", model, process_group, timeout),
            partial(TrainingJob.checked, model, optimizer, scheduler, state, rank_state, rng, skip, ids),
            _Path(path, base, compression, discard_incomplete, min_file_bytes),
            step,
            metadata,
        )

    @exclusive
    def async_save(
        self,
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
        min_file_bytes: int = 0,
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
        pending = self.perform(
            Call("async_save", model, process_group, timeout, in_background=True, max_memory=max_memory),
            partial(TrainingJob.checked, model, optimizer, scheduler, state, rank_state, rng, skip, ids),
            _Path(path, base, compression, discard_incomplete, min_file_bytes),
            step,
            metadata,
        )
        assert pending
        return pending

    def perform(
        self, call: Call, make_job: Callable[[], TrainingJob], target: Target, step: Any, metadata: Any
    ) -> PendingSave | None:
        """Every save. If a background save has failed, this one commits before that failure is raised."""
        watch, old, is_rank_0 = Stopwatch(), None, False

        def log_failure(error: BaseException, level: int) -> None:
            event = Event("failed", target.location, step, None, watch.seconds)
            if is_rank_0:
                event.log(f"failed to save {event.path}: {error}", level)
            elif level > logging.INFO:  # rank 0 may be dead
                log.log(level, "failed to save %s: %s", event.path, error)

        def write_in_background(snapshot: Snapshot) -> list[str]:
            try:
                target.write(collective, snapshot, in_background=True)
            except BaseException as error:
                log_failure(error, logging.ERROR)
                raise
            return target.finish(collective)

        try:
            with connected(call.name, call.model, call.process_group, call.timeout) as collective:
                is_rank_0 = not collective.rank
                old = collective.gather_broadcast(background.take_failure(), _first)
                job, max_memory = make_job(), checked_memory(call.max_memory)
                snapshot = target.prepare(
                    collective, job.model, self.capture(collective, job, step, metadata)
                )
                if in_background := call.in_background and not old:
                    snapshot = copy_to_host(collective, snapshot, max_memory)
                else:
                    target.write(collective, snapshot, in_background=False)
        except BaseException as error:
            log_failure(error, logging.INFO)
            if old:
                error.add_note(f"Before this, {old}")
            raise
        if in_background:
            return background.start(collective, partial(write_in_background, snapshot), snapshot.loan)
        warnings = target.finish(collective)
        try:
            for message in warnings:
                warn(message)
        finally:
            if old:
                old.message += f"; but {target.location} has now been saved"
                raise old
        return None

    def capture(self, collective: Collective, job: TrainingJob, step: int | None, metadata: Any) -> Snapshot:
        """Collective."""
        watch = Stopwatch()
        live = discover(job, collective.size, embeddings_are_tables=self.embeddings_are_tables, loading=False)
        entries = [each for key, each in live.entries.items() if not job.skips(key)]
        for each in entries:
            if each.is_serving:
                message = "a quantized model cannot be saved; save the float model and run `embzarr quantize`"
                raise UnsupportedError(message, table=each.entry.key)
        _check_optimizers(job, live, entries, is_rank_0=not collective.rank)
        state = capture_state(collective, job, live)
        job.check_skip([*live.entries, *live.skipped])
        descent = descent_of(live.module)
        run = RunRecord.checked(step, metadata, state.extra_state)
        run = replace(run, run_id=descent.run if descent.run and descent.run.id else None)
        labels, followers = agree_on_labels(collective, job, live)
        entries = [
            _extended(each.captured()) if each.entry.key in state.extended else each.captured()
            for each in entries
        ]
        entries = with_labels(entries, labels, is_rank_0=not collective.rank)
        entries, replicas = keep_replicas(
            collective, entries + with_leaders(state.entries, entries, labels, followers)
        )
        manifest = (
            replace(state.manifest, values={**state.manifest.values, REPLICAS: replicas})
            if replicas
            else state.manifest
        )
        watch.lap("capture")
        saved_labels = {key: labels[key] for key in labels if not job.skips(key)}
        return Snapshot(entries, run, manifest, watch, saved_labels, descent)


def _extended(live: LiveEntry) -> LiveEntry:
    return replace(live, entry=replace(live.entry, has_extended_state=True))


def _first(failures: list[CheckpointError | None]) -> CheckpointError | None:
    """Some ranks may have heard of it already, from `result()`."""
    return next(filter(None, failures), None)


def _check_optimizers(
    job: TrainingJob, live: LiveModel, entries: Sequence[LiveEntry], is_rank_0: bool
) -> None:
    """A parameter that nothing trains is fine. One whose optimizer was left out would resume wrongly."""
    left_out = optimizers_left_out(job, live, entries)
    states = {key: each.state.get(live.entries[key].parameter) for key, each in left_out.items()}
    if states := {key: state for key, state in states.items() if state}:
        saved = memory_in([each.state_dict() for each in (*job.state.values(), *job.rank_state.values())])
        if lost := [key for key, state in states.items() if saved.isdisjoint(memory_in(state))]:
            raise UsageError(
                f"a {type(left_out[lost[0]]).__name__} that was not passed has state for {listed(lost, 4)}, "
                "which a resume would lack. Pass every optimizer, as a list or a CombinedOptimizer; or, if "
                "that one is done with, delete it or set requires_grad=False"
            )
    if (
        job.optimizer is None
        and is_rank_0
        and (keys := [each.entry.key for each in entries if each.wants_optimizer])
    ):
        log.warning(
            "no optimizer was given, so none is saved for the trainable parameters %s", listed(keys, 4)
        )


def checked_memory(max_memory: Any) -> int | None:
    return None if max_memory is None else _byte_count(max_memory, "max_memory")


def checked_file_bytes(min_file_bytes: Any) -> int:
    if (count := _byte_count(min_file_bytes, "min_file_bytes")) > MOST_MIN_FILE_BYTES:
        raise UsageError(f"min_file_bytes may be {MOST_MIN_FILE_BYTES:,} at most, not {count:,}")
    return count


def _byte_count(value: Any, name: str) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or value < 0:
        raise UsageError(f"{name} must be a whole number of bytes, such as 2**26, not {value!r}")
    return int(value)


def copy_to_host(collective: Collective, snapshot: Snapshot, max_memory: int | None) -> Snapshot:
    """Returns once every rank has its copy, or a loan if that would be too large."""
    if max_memory is not None:
        host_copy.free(above=max_memory)
    if max_memory is not None and host_copy.bytes_for(host_copy.live_parts(snapshot.entries)) > max_memory:
        copy = snapshot._replace(loan=Loan(max_memory))
    else:
        copy = snapshot._replace(entries=host_copy.of_entries(snapshot.entries))
    collective.barrier()
    snapshot.watch.lap("copy")
    return copy
