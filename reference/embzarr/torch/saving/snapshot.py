"""One rank's part of a save, at one moment."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format.root import RunRecord
from embzarr.format.state import REPLICAS, JobState
from embzarr.messages import Stopwatch, listed, log
from embzarr.run.descent import Descent
from embzarr.torch.adapters.optimizers import optimizers_left_out
from embzarr.torch.live.entry import LiveEntry, LiveModel
from embzarr.torch.live.history import descent_of
from embzarr.torch.live.job import Job
from embzarr.torch.live.labels import Label, LabelChoice, with_labels, with_leaders
from embzarr.torch.live.tensors import memory_in
from embzarr.torch.saving.state import StateCapture


class Snapshot(NamedTuple):
    module: nn.Module
    entries: list[LiveEntry]
    record: RunRecord
    state: JobState
    labels: Mapping[str, Label]
    """The model's, by the keys that are saved."""
    watch: Stopwatch

    @property
    def descent(self) -> Descent:
        return descent_of(self.module)

    def with_replicas(self, entries: list[LiveEntry], replicas: Mapping[str, Any]) -> "Snapshot":
        state = self.state
        if replicas:
            state = replace(state, values={**state.values, REPLICAS: replicas})
        self.watch.lap("capture")
        return self._replace(entries=entries, state=state)


def snapshot_of(
    job: Job, live: LiveModel, record: RunRecord, state: StateCapture, choice: LabelChoice, watch: Stopwatch
) -> Snapshot:
    entries = [each.captured() for key, each in live.entries.items() if not job.skips(key)]
    for each in entries:
        if each.entry.key in state.extended:
            each.entry = replace(each.entry, has_extended_state=True)
    entries = with_labels(entries, choice.labels, choice.is_rank_0)
    entries += with_leaders(list(state.entries.values()), entries, choice.labels, choice.followers)
    if (run := descent_of(live.module).run) and run.id:
        record = replace(record, run_id=run)
    labels = {key: label for key, label in choice.labels.items() if not job.skips(key)}
    return Snapshot(live.module, entries, record, state.manifest, labels, watch)


def check_savable(job: Job, live: LiveModel, is_rank_0: bool) -> None:
    entries = [each for key, each in live.entries.items() if not job.skips(key)]
    for each in entries:
        if each.is_serving:
            message = "a quantized model cannot be saved; save the float model and run `embzarr quantize`"
            raise UnsupportedError(message, table=each.entry.key)
    _check_optimizers(job, live, entries, is_rank_0)


def _check_optimizers(job: Job, live: LiveModel, entries: Sequence[LiveEntry], is_rank_0: bool) -> None:
    """A parameter that nothing trains is fine. One whose optimizer was left out would resume wrongly."""
    left_out = optimizers_left_out(job, live, entries)
    states = {key: each.state.get(live.entries[key].parameter) for key, each in left_out.items()}
    if states := {key: state for key, state in states.items() if state}:
        objects = [*job.state.values(), *job.rank_state.values()]
        saved = memory_in([job.tensors, *(each.state_dict() for each in objects)])
        if lost := [key for key, state in states.items() if saved.isdisjoint(memory_in(state))]:
            raise UsageError(
                f"a {type(left_out[lost[0]]).__name__} that was not passed has state for {listed(lost, 4)}, "
                "which a resume would lack. Pass every optimizer, as a list or a CombinedOptimizer; or, if "
                "that one is done with, delete it or set requires_grad=False"
            )
    keys = [each.entry.key for each in entries if each.wants_optimizer]
    if keys and is_rank_0 and job.optimizer is None and not job.tensors:
        log.warning(
            "no optimizer was given, so none is saved for the trainable parameters %s", listed(keys, 4)
        )
