"""Write one rank's files, exchanging the parts that straddle rank boundaries."""

import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from embzarr.array.codecs import byte_view
from embzarr.array.writer import ArrayPlan, write_file
from embzarr.format import dtypes
from embzarr.format.array_manifest import FileRecord
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div
from embzarr.parallel import Failures, Task, run_tasks
from embzarr.storage.base import Draft, Store
from embzarr.torch.live import host_copy
from embzarr.torch.live.host_copy import Loan, ShardPart
from embzarr.torch.live.shards import LocalShard, torch_dtype
from embzarr.torch.live.staging import ShardSource, Staging
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.saving.finite import Watched
from embzarr.torch.saving.planner import Job, Transfer

_SEND_WINDOW_BYTES = 8 * 2**20
_ALIGNMENT = 8


Records = dict[tuple[int, int], FileRecord]
"""By array and file."""


class LocalArray(NamedTuple):
    plan: ArrayPlan
    shards: Sequence[LocalShard]
    """Those that this rank holds."""


class FileWriter:
    """After a local failure it still sends and receives all that was planned, so that no rank waits."""

    def __init__(
        self,
        collective: Collective,
        draft: Draft,
        arrays: Sequence[LocalArray],
        store: Store,
        loan: Loan | None,
    ) -> None:
        self._collective, self._draft, self._arrays = collective, draft, arrays
        self._staging, self._store, self._loan = Staging(), store, loan
        self._copies: dict[tuple[int, int], list[LocalShard]] = {}
        self._small_writes = threading.Semaphore(store.threads_for_small_io)
        self._failures = Failures()
        self._records: Records = {}
        self.not_finite: list[tuple[int, str]] = []
        """The arrays that have a NaN or an infinity in a file of this rank's, and which."""

    def run(self, jobs: list[Job]) -> Records:
        try:
            return self._collective.waiting(partial(self._run, jobs))
        except BaseException as failure:
            self._failures.append(failure)  # after Ctrl-C, no thread begins another file
            raise

    def _run(self, jobs: list[Job]) -> Records:
        sender = threading.Thread(target=self._send_all, args=[jobs], name="embzarr-send", daemon=True)
        sender.start()
        # A message's tag is its number among those between its two ranks.
        numbers: defaultdict[int, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        # Shared files go first, so that no sender is held up by a rank's private work.
        ours = sorted((job for job in jobs if job.files), key=lambda job: not job.receives)
        ours, later = self._set_aside(ours, self._loan.max_memory) if self._loan else (ours, [])
        run_tasks(
            partial(self._do, job, {peer: next(numbers[peer]) for peer in job.receives}) for job in ours
        )
        sender.join()
        if self._loan and not self._failures:
            self._copy([file for job in later for file in job.files])
            self._loan.check()
            self._loan.end()
            self._loan = None
            run_tasks(partial(self._do, job, {}) for job in later)
        if self._failures:
            raise self._failures[0]
        return self._records

    def _set_aside(self, jobs: list[Job], room: int) -> tuple[list[Job], list[Job]]:
        """The jobs to do from live memory, and those to do from a copy. No rank waits for the latter."""
        now, later = [], []
        for job in jobs:
            live, copied = replace(job, files=[]), Job(job.is_batch)
            for file in job.files:
                size = host_copy.bytes_for(self._live_parts(*file))
                if job.receives or size > room:
                    live.files.append(file)
                else:
                    copied.files.append(file)
                    room -= size
            now.append(live)
            later.append(copied)
        return now, later

    def _live_parts(self, array: int, file: int) -> list[ShardPart]:
        plan, shards = self._arrays[array]
        box = plan.grid.file_box(file)
        return [
            (each, part) for each in shards if not each.is_copy and (part := each.box.overlap(box)).volume
        ]

    def _copy(self, files: list[tuple[int, int]]) -> None:
        parts = {file: self._live_parts(*file) for file in files}
        copies = iter(host_copy.of_parts([part for each in parts.values() for part in each]))
        for (array, file), each in parts.items():
            kept = [shard for shard in self._arrays[array].shards if shard.is_copy]
            self._copies[array, file] = kept + [next(copies) for _ in each]

    def _do(self, job: Job, tags: dict[int, int]) -> None:
        with self._failures.deferring():
            received = self._receive(job, tags)
            writes = (partial(self._write, *file, received[file]) for file in job.files if not self._failures)
            if not job.is_batch:
                run_tasks(writes)
            elif self._store.is_networked:  # batches overlap, so that the requests never run dry
                run_tasks(
                    (partial(self._in_turn, [write]) for write in writes), self._store.threads_for_small_io
                )
            else:
                self._in_turn(writes)

    def _in_turn(self, writes: Iterable[Task]) -> None:
        with self._small_writes:
            run_tasks(writes, threads=1)

    def _write(self, array: int, file: int, received: list[LocalShard]) -> None:
        if self._loan:
            self._loan.check()
        plan, shards = self._arrays[array]
        source = Watched(self._source(array, self._copies.get((array, file)) or [*shards, *received]))
        self._records[array, file] = write_file(self._draft, plan, file, source)
        self.not_finite += [(array, worst) for worst in source.found]

    def _source(self, array: int, shards: Sequence[LocalShard]) -> ShardSource:
        plan = self._arrays[array].plan
        return ShardSource(plan.grid.shape, plan.spec.dtype, shards, self._staging)

    def _message(self, transfers: list[Transfer]) -> tuple[memoryview, list[NDArray]]:
        """Memory for a message, and each transfer's array within it."""
        types = [dtypes.stored(self._arrays[transfer.array].plan.spec.dtype) for transfer in transfers]
        sizes = [t.box.volume * dtype.itemsize for t, dtype in zip(transfers, types, strict=True)]
        starts = [0, *itertools.accumulate(ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes)]
        data = np.empty(starts[-1], np.uint8)
        places = zip(transfers, types, starts, strict=False)
        return byte_view(data), [np.ndarray(t.box.sizes, dtype, data, start) for t, dtype, start in places]

    def _receive(self, job: Job, tags: dict[int, int]) -> defaultdict[tuple[int, int], list[LocalShard]]:
        shards, pending = defaultdict(list), []
        for peer, transfers in job.receives.items():
            data, parts = self._message(transfers)
            pending.append(self._collective.receive(data, peer, tags[peer]))
            for (array, file, box), part in zip(transfers, parts, strict=True):
                tensor = torch.from_numpy(part).view(torch_dtype(self._arrays[array].plan.spec.dtype))
                shards[array, file].append(LocalShard(box, tensor))
        for message in pending:
            self._collective.wait(message)
        return shards

    def _send_all(self, jobs: list[Job]) -> None:
        window: deque[tuple[Any, int]] = deque()
        in_flight = 0
        tags: Counter[int] = Counter()
        with self._failures.deferring():
            for peer, transfers in (message for job in jobs for message in job.sends.items()):
                while in_flight >= _SEND_WINDOW_BYTES:
                    pending, size = window.popleft()
                    self._collective.wait(pending)
                    in_flight -= size
                data = self._pack(transfers)
                tags[peer] += 1
                window.append((self._collective.send(data, peer, tags[peer]), len(data)))
                in_flight += len(data)
            for pending, _ in window:
                self._collective.wait(pending)

    def _pack(self, transfers: list[Transfer]) -> memoryview:
        data, parts = self._message(transfers)
        with self._failures.deferring():  # what we then send is never committed
            for (array, _, box), part in zip(transfers, parts, strict=True):
                source = self._source(array, self._arrays[array].shards)
                for batch in self._arrays[array].plan.batches(box):
                    source.read_into(batch, part[batch.within(box)])
        return data
