"""What each rank, and what rank 0 alone, does between the rounds that write a checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.codecs import byte_view, crc32c
from embzarr.checkpoint.builder import EntryFolders, EntryWriter, check_entry, write_top
from embzarr.checkpoint.work import new_save_id
from embzarr.errors import UsageError
from embzarr.format.array_manifest import FileRecord
from embzarr.format.documents import digest
from embzarr.format.entries import STATE, Entry
from embzarr.format.geometry import Box
from embzarr.format.root import Listing, Origin
from embzarr.format.run import NotFinite, WrittenSinceBase
from embzarr.format.tagged import fingerprint
from embzarr.messages import Event
from embzarr.parallel import map_in_order
from embzarr.stages import Stage, reached
from embzarr.storage.base import Draft
from embzarr.torch.live import host_copy
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.host_copy import LiveReading
from embzarr.torch.live.staging import ShardSource, Staging
from embzarr.torch.options import SaveOptions
from embzarr.torch.ranks.collective import Collective, check_same_arguments
from embzarr.torch.saving import finite
from embzarr.torch.saving.base_memory import remember
from embzarr.torch.saving.delta import Changes
from embzarr.torch.saving.files import FileWriter, LocalArray, Records
from embzarr.torch.saving.plan import GlobalPlan, LocalPlan, WritePlan, local_plan, merge_plans, plan_writes
from embzarr.torch.saving.snapshot import Snapshot
from embzarr.torch.saving.targets import Committed, Target

_Checksums = dict[tuple[int, Box], int]
"""By array and box."""


class _Proposal(NamedTuple):
    arguments: dict[str, Any]
    plan: LocalPlan


class _Manifests(NamedTuple):
    listings: dict[int, Listing]
    copies: dict[str, bytes]


class Agreement(NamedTuple):
    save_id: str
    plan: GlobalPlan


def _rank_of(index: int, world_size: int) -> int:
    """The one that checks an entry, and writes its manifests."""
    return index % world_size


class Leader:
    """Rank 0's part, with a method for each round."""

    _agreed: Agreement

    def __init__(self, snapshot: Snapshot, target: Target, options: SaveOptions) -> None:
        self._state, self._target, self._options = snapshot.state, target, options
        self.record = snapshot.record
        self.draft: Draft | None = None
        self.bytes = 0

    def begin(self, proposals: list[_Proposal]) -> Agreement:
        check_same_arguments([proposal.arguments for proposal in proposals])
        save_id, plan = new_save_id(), merge_plans([each.plan for each in proposals])
        self._agreed = Agreement(save_id, plan)
        self.record = replace(self.record, origin=Origin(save_id))
        if self.record.is_base:
            size = sum(each.decoded_bytes for each in plan.entries)
            self.record = replace(self.record, spent=WrittenSinceBase(1, size))
        self._target.make_room()
        reached(Stage.SAVE_AGREED)
        draft = self._target.draft(save_id, self._options.discard_incomplete)
        draft.begin()
        self.draft = draft
        reached(Stage.DRAFT_BEGUN)
        return self._agreed

    def compare_replicas(self, everyone: Sequence[_Checksums]) -> None:
        """Only one of the copies of a box is saved, so they had better be the same."""
        first_seen: dict[tuple[int, Box], tuple[int, int]] = {}
        for rank, checksums in enumerate(everyone):
            for (number, box), crc in checksums.items():
                other, expected = first_seen.setdefault((number, box), (rank, crc))
                if crc != expected:
                    index, path = self._agreed.plan.names[number]
                    raise _replicas_differ(self._agreed.plan.entries[index], path, box, other, rank)

    def share_out(self, everyone: list[tuple[Records, NotFinite]]) -> list[Records]:
        """Each file's record goes to the rank that writes its entry's manifests."""
        self.record = replace(self.record, not_finite=finite.merged(found for _, found in everyone))
        shares: list[Records] = [{} for _ in everyone]
        for records, _ in everyone:
            for (number, file), record in records.items():
                index, _ = self._agreed.plan.names[number]
                shares[_rank_of(index, len(shares))][number, file] = record
                self.bytes += record.size
        return shares

    def commit(self, everyone: list[_Manifests]) -> str:
        """Returns the digest of the root."""
        assert self.draft
        reached(Stage.COMMITTING)
        listings = {index: listing for share in everyone for index, listing in share.listings.items()}
        for share in everyone:
            self.draft.add_manifests(share.copies)
        ordered = [listings[index] for index in sorted(listings)]
        root = write_top(self.draft, Origin.new(self._agreed.save_id), self.record, ordered, self._state)
        self.draft.commit(root)
        reached(Stage.COMMITTED)
        return digest(root)

    @contextmanager
    def aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.draft:
                self.draft.abort()
            raise


class RankWriter:
    """One rank's part. Each method returns what the rank brings to the next round."""

    _agreed: Agreement
    _draft: Draft
    _write_plan: WritePlan
    _entry_writers: list[EntryWriter]
    _arrays: list[LocalArray]

    def __init__(
        self,
        collective: Collective,
        snapshot: Snapshot,
        changes: Changes | None,
        target: Target,
        options: SaveOptions,
    ) -> None:
        """With `changes`, the snapshot has been cut down to them."""
        self._collective, self._changes = collective, changes
        self.snapshot, self.target, self.options = snapshot, target, options
        self.live_reading: LiveReading | None = None

    def copy_to_host(self) -> None:
        """If the copy would be too large, the caller must wait while the save reads the model itself."""
        limit, entries = self.options.max_memory, self.snapshot.entries
        if limit is not None:
            host_copy.free(above=limit)
        if limit is not None and host_copy.bytes_for(host_copy.live_parts(entries)) > limit:
            self.live_reading = LiveReading(limit)
        else:
            self.snapshot = self.snapshot._replace(entries=host_copy.of_entries(entries))

    def propose(self) -> _Proposal:
        reached(Stage.SAVE_STARTED)
        record = self.snapshot.record
        arguments = {"step": record.step, "metadata": fingerprint(record.metadata)} | self.options.arguments
        return _Proposal(arguments, local_plan(self.snapshot.entries))

    def plan(self, agreed: Agreement, begun: Draft | None) -> _Checksums:
        """Returns the checksums of what other ranks hold too."""
        self._agreed, collective = agreed, self._collective
        self.snapshot.descent.save_ids.add(agreed.save_id)
        reached(Stage.PLANNING)
        self._draft = begun or self.target.draft(agreed.save_id)
        self._draft.join()
        self._write_plan = plan_writes(
            agreed.plan.arrays, collective.size, collective.rank, self.options.min_file_bytes
        )
        self._entry_writers = list(self._open_entries())
        self._arrays = _local_arrays(self._entry_writers, self.snapshot.entries)
        return _checksums(self._arrays, self._write_plan.replicated)

    def _is_ours(self, index: int) -> bool:
        return _rank_of(index, self._collective.size) == self._collective.rank

    def _open_entries(self) -> Iterator[EntryWriter]:
        plan, grids = self._agreed.plan, iter(self._write_plan.grids)
        as_full_save = self._changes.plan if self._changes else plan
        folders = EntryFolders((entry.section, entry.short_name) for entry in plan.entries)
        for index, entry in enumerate(plan.entries):
            own_grids = [next(grids) for _ in entry.arrays]
            if self._is_ours(index):
                completed = as_full_save.completed(index, self._collective.size)
                if entry.delta:
                    plan.check_cover(index)
                entry = replace(completed, delta=entry.delta) if entry.delta else completed
                check_entry(entry)
            yield EntryWriter(self._draft, entry, folders.assign(entry), self.options.compression, own_grids)

    def write_files(self) -> tuple[Records, NotFinite]:
        self.snapshot.watch.lap("plan")
        reached(Stage.WRITING_FILES)
        files = FileWriter(self._collective, self._draft, self._arrays, self.target.store, self.live_reading)
        records = files.run(self._write_plan.tasks)
        return records, _not_finite(self._agreed.plan, self.snapshot, files.not_finite)

    def write_manifests(self, records: Records) -> _Manifests:
        self.snapshot.watch.lap("write")
        reached(Stage.WRITING_MANIFESTS)
        writers, threads = self._entry_writers, self.target.store.threads_for_small_io
        # An entry of a delta may have no array of its own.
        files: dict[int, dict[str, list[FileRecord]]] = {
            index: {} for index in filter(self._is_ours, range(len(writers)))
        }
        for number, (index, path) in enumerate(self._agreed.plan.names):
            if index in files:
                count = writers[index].plans[path].grid.file_count
                files[index][path] = [records[number, file] for file in range(count)]
        listings = map_in_order(
            lambda index: writers[index].write_manifests(files[index]), list(files), threads
        )
        by_index = dict(zip(files, listings, strict=True))
        self._draft.flush()
        reached(Stage.MANIFESTS_WRITTEN)
        if self._changes:
            self._changes.check_base()
        return _Manifests(by_index, self._draft.manifests())

    def conclude(self, root: str, leader: Leader) -> Committed:
        snapshot, store, is_rank_0 = self.snapshot, self.target.store, not self._collective.rank
        snapshot.watch.lap("commit")
        if is_rank_0:
            event = Event("saved", store.location, snapshot.record.step, leader.bytes, snapshot.watch.seconds)
            event.log(f"saved {event.path}: {event.bytes:,} bytes in {snapshot.watch}")
        for key, label in snapshot.labels.items():
            label.saved_in = store, key
        has_copy = self.options.background and not self.live_reading
        if snapshot.record.is_base and has_copy:  # so that the first delta need not read it
            remember(store, root, snapshot)
        return Committed(
            self._agreed.save_id, self._agreed.plan.entries, leader.record if is_rank_0 else None
        )


def _local_arrays(writers: Sequence[EntryWriter], entries: Sequence[LiveEntry]) -> list[LocalArray]:
    held = {live.entry.key: live.arrays for live in entries}
    return [
        LocalArray(array, held.get(writer.entry.key, {}).get(path, []))
        for writer in writers
        for path, array in writer.plans.items()
    ]


def _checksums(arrays: Sequence[LocalArray], replicated: Sequence[int]) -> _Checksums:
    staging = Staging()
    places = [(number, shard) for number in replicated for shard in arrays[number].shards]

    def checksum(index: int) -> int:
        number, shard = places[index]
        plan, crc = arrays[number].plan, 0
        source = ShardSource(plan.grid.shape, plan.spec.dtype, [shard], staging)
        for batch in plan.batches(shard.box):
            crc = crc32c(byte_view(np.ascontiguousarray(source.read(batch))), crc)
        return crc

    crcs = map_in_order(checksum, range(len(places)))
    return {(number, shard.box): crc for (number, shard), crc in zip(places, crcs, strict=True)}


def _replicas_differ(entry: Entry, path: str, box: Box, one: int, other: int) -> UsageError:
    if entry.section == STATE:
        message = f"ranks {one} and {other} hold different values; pass its object in rank_state= instead"
        return UsageError(message, table=entry.key)
    patches = {entry.delta.patch_path(name): name for name in entry.delta.patched} if entry.delta else {}
    return UsageError(
        f"ranks {one} and {other} hold different copies of its {patches.get(path, path)}, and only one is "
        "saved. Under 2D parallelism call model.sync() first; otherwise keep it in step with DDP",
        table=entry.key,
        rows=None if path in patches else box.rows,  # a patch's rows are not the entry's
    )


def _not_finite(plan: GlobalPlan, snapshot: Snapshot, written: Sequence[tuple[int, str]]) -> NotFinite:
    """What this rank knows. It holds a part of each file that it has written."""
    held = {live.entry.key: live for live in snapshot.entries}
    places = ((*plan.names[number], worst) for number, worst in written)
    found = finite.classified((held[plan.entries[index].key], path, worst) for index, path, worst in places)
    return finite.merged([found, snapshot.record.not_finite])
