"""Write one rank's files, exchanging the parts that straddle rank boundaries."""

import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from embzarr.array.writer import ArrayPlan, write_file
from embzarr.format.array_manifest import FileRecord
from embzarr.parallel import Task, run_tasks
from embzarr.storage.base import Draft, Store
from embzarr.torch.live import host_copy
from embzarr.torch.live.host_copy import LiveReading, ShardPart
from embzarr.torch.live.shards import LocalShard
from embzarr.torch.live.staging import ShardSource, Staging
from embzarr.torch.live.tensors import as_tensor
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.ranks.exchange import Exchange, Message
from embzarr.torch.saving.finite import Watched
from embzarr.torch.saving.plan import FileTask, Transfer

_SEND_WINDOW_BYTES = 8 * 2**20

Records = dict[tuple[int, int], FileRecord]
"""By array and file."""


class LocalArray(NamedTuple):
    plan: ArrayPlan
    shards: Sequence[LocalShard]
    """Those that this rank holds."""


class FileWriter:
    def __init__(
        self,
        collective: Collective,
        draft: Draft,
        arrays: Sequence[LocalArray],
        store: Store,
        live_reading: LiveReading | None,
    ) -> None:
        self._exchange, self._draft, self._arrays = Exchange(collective), draft, arrays
        self._staging, self._store, self._live_reading = Staging(), store, live_reading
        self._copies: dict[tuple[int, int], list[LocalShard]] = {}
        self._small_writes = threading.Semaphore(store.threads_for_small_io)
        self._records: Records = {}
        self.not_finite: list[tuple[int, str]] = []
        """The arrays that have a NaN or an infinity in a file of this rank's, and which."""

    def run(self, tasks: list[FileTask]) -> Records:
        self._exchange.run(partial(self._run, tasks))
        return self._records

    def _run(self, tasks: list[FileTask]) -> None:
        sender = threading.Thread(target=self._send_all, args=[tasks], name="embzarr-send", daemon=True)
        sender.start()
        # A message's tag is its number among those between its two ranks.
        numbers: defaultdict[int, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        # Shared files go first, so that no sender is held up by a rank's private work.
        ours = sorted((task for task in tasks if task.files), key=lambda task: not task.receives)
        later: list[FileTask] = []
        if self._live_reading:
            ours, later = self._set_aside(ours, self._live_reading.max_memory)
        run_tasks(
            partial(self._do, task, {peer: next(numbers[peer]) for peer in task.receives}) for task in ours
        )
        sender.join()
        if self._live_reading and not self._exchange.failures:
            self._copy([file for task in later for file in task.files])
            self._live_reading.check()
            self._live_reading.end()
            self._live_reading = None
            run_tasks(partial(self._do, task, {}) for task in later)

    def _set_aside(self, tasks: list[FileTask], room: int) -> tuple[list[FileTask], list[FileTask]]:
        """The tasks to do from live memory, and those to do from a copy. No rank waits for the latter."""
        now, later = [], []
        for task in tasks:
            live, copied = replace(task, files=[]), FileTask(task.is_batch)
            for file in task.files:
                size = host_copy.bytes_for(self._live_parts(*file))
                if task.receives or size > room:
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

    def _do(self, task: FileTask, tags: dict[int, int]) -> None:
        with self._exchange.deferring_failure():
            received = self._receive(task, tags)
            writes = (
                partial(self._write, *file, received[file])
                for file in task.files
                if not self._exchange.failures
            )
            if not task.is_batch:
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
        if self._live_reading:
            self._live_reading.check()
        plan, shards = self._arrays[array]
        source = Watched(self._source(array, self._copies.get((array, file)) or [*shards, *received]))
        self._records[array, file] = write_file(self._draft, plan, file, source)
        self.not_finite += [(array, worst) for worst in source.found]

    def _source(self, array: int, shards: Sequence[LocalShard]) -> ShardSource:
        plan = self._arrays[array].plan
        return ShardSource(plan.grid.shape, plan.spec.dtype, shards, self._staging)

    def _message(self, transfers: list[Transfer]) -> Message:
        return Message([(each.box.sizes, self._arrays[each.array].plan.spec.dtype) for each in transfers])

    def _receive(
        self, task: FileTask, tags: dict[int, int]
    ) -> defaultdict[tuple[int, int], list[LocalShard]]:
        shards, pending = defaultdict(list), []
        for peer, transfers in task.receives.items():
            message = self._exchange.receive(self._message(transfers), peer, tags[peer])
            pending.append(message)
            for (array, file, box), part in zip(transfers, message.parts, strict=True):
                tensor = as_tensor(part, self._arrays[array].plan.spec.dtype)
                shards[array, file].append(LocalShard(box, tensor))
        for message in pending:
            self._exchange.wait(message)
        return shards

    def _send_all(self, tasks: list[FileTask]) -> None:
        window: deque[Message] = deque()
        in_flight = 0
        tags: Counter[int] = Counter()
        with self._exchange.deferring_failure():
            for peer, transfers in (each for task in tasks for each in task.sends.items()):
                while in_flight >= _SEND_WINDOW_BYTES:
                    self._exchange.wait(window[0])
                    in_flight -= len(window.popleft().data)
                tags[peer] += 1
                window.append(self._exchange.send(self._pack(transfers), peer, tags[peer]))
                in_flight += len(window[-1].data)
            for message in window:
                self._exchange.wait(message)

    def _pack(self, transfers: list[Transfer]) -> Message:
        message = self._message(transfers)
        with self._exchange.deferring_failure():  # what we then send is never committed
            for (array, _, box), part in zip(transfers, message.parts, strict=True):
                source = self._source(array, self._arrays[array].shards)
                for batch in self._arrays[array].plan.batches(box):
                    source.read_into(batch, part[batch.within(box)])
        return message
