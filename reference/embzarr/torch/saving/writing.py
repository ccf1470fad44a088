"""The rounds in which the ranks write a snapshot as one checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.codecs import byte_view, check_compression, crc32c
from embzarr.checkpoint.builder import EntryFolders, EntryWriter, check_entry, new_save_id, write_top
from embzarr.errors import UsageError
from embzarr.format.array_manifest import FileRecord
from embzarr.format.documents import digest
from embzarr.format.entries import STATE, Entry
from embzarr.format.geometry import Box
from embzarr.format.grid import Grid
from embzarr.format.root import Listing, Origin, RunRecord
from embzarr.format.run import NotFinite, WrittenSinceBase
from embzarr.format.state import JobState
from embzarr.format.tagged import fingerprint
from embzarr.messages import Event, Stopwatch
from embzarr.parallel import map_in_order
from embzarr.run.descent import Descent
from embzarr.stages import Stage, reached
from embzarr.storage.base import Draft, Store
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.host_copy import Loan
from embzarr.torch.live.labels import Label
from embzarr.torch.live.staging import ShardSource, Staging
from embzarr.torch.ranks.collective import Collective, check_same_arguments
from embzarr.torch.saving import finite
from embzarr.torch.saving.delta import Changes, cut_down
from embzarr.torch.saving.files import FileWriter, LocalArray, Records
from embzarr.torch.saving.global_plan import GlobalPlan, LocalPlan, local_plan, merge_plans
from embzarr.torch.saving.planner import plan_writes

_Checksums = dict[tuple[int, Box], int]
"""By array and box."""


class Snapshot(NamedTuple):
    """One rank's state at one moment."""

    entries: list[LiveEntry]
    run: RunRecord
    state: JobState
    watch: Stopwatch
    labels: Mapping[str, Label]
    """The model's, by the keys that are saved."""
    descent: Descent
    changes: Changes | None = None
    """Set once it has been cut down to a delta."""
    loan: Loan | None = None
    """Set if a background save has no copy of it, and must read the model itself."""

    def as_delta(self, changes: Changes) -> "Snapshot":
        """One that takes nothing from the base is a full checkpoint."""
        if not changes.deltas:
            return self
        entries = cut_down(self.entries, changes)
        not_finite = finite.beyond_patches(self.entries, changes.not_finite)
        self.watch.lap("compare")
        run = replace(self.run, base=changes.base, not_finite=not_finite)
        return self._replace(entries=entries, run=run, changes=changes)


class Destination(NamedTuple):
    store: Store
    compression: str | None = None
    discard_incomplete: bool = False
    min_file_bytes: int = 0


class Committed(NamedTuple):
    save_id: str
    root: str
    """Its digest."""
    record: RunRecord
    """Only rank 0's is as it was written."""
    entries: Sequence[Entry]


def write_checkpoint(collective: Collective, destination: Destination, snapshot: Snapshot) -> Committed:
    """Runs on every rank."""
    store, watch = destination.store, snapshot.watch
    begun: list[_Begun] = []
    sizes: list[int] = []

    def share_out(everyone: list[tuple[Records, NotFinite]]) -> list[Records]:
        sizes.extend(record.size for records, _ in everyone for record in records.values())
        run = replace(begun[0].run, not_finite=finite.merged(found for _, found in everyone))
        begun[0] = begun[0]._replace(run=run)
        return _records_by_rank(plan, [records for records, _ in everyone])

    def begin(proposals: list[_Proposal]) -> tuple[str, GlobalPlan]:
        plan, run = _agree(proposals)
        save_id = new_save_id()
        draft = store.draft(save_id, destination.discard_incomplete)
        draft.begin()
        begun.append(_Begun(draft, save_id, replace(run, origin=Origin(save_id)), snapshot.state))
        reached(Stage.DRAFT_BEGUN)
        return save_id, plan

    try:
        with collective.sharing_errors():
            reached(Stage.SAVE_STARTED)
            save_id, plan = collective.gather_broadcast(_propose(collective, destination, snapshot), begin)
            snapshot.descent.save_ids.add(save_id)

            reached(Stage.PLANNING)
            draft, threads = begun[0].draft if begun else store.draft(save_id), store.threads_for_small_io
            draft.join()
            write_plan = plan_writes(
                plan.arrays, collective.size, collective.rank, destination.min_file_bytes
            )
            whole = snapshot.changes.plan if snapshot.changes else plan
            writers = _entry_writers(
                collective, draft, plan, whole, write_plan.grids, destination.compression
            )
            arrays = _local_arrays(writers, snapshot.entries)
            checksums = _checksums(arrays, write_plan.replicated)
            collective.gather_broadcast(checksums, partial(_compare_replicas, plan))
            watch.lap("plan")

            reached(Stage.WRITING_FILES)
            file_writer = FileWriter(collective, draft, arrays, store, snapshot.loan)
            records = file_writer.run(write_plan.jobs)
            not_finite = _not_finite(plan, snapshot, file_writer.not_finite)
            records = collective.gather_scatter((records, not_finite), share_out)
            watch.lap("write")

            reached(Stage.WRITING_MANIFESTS)
            listings = _write_manifests(collective, plan, writers, records, threads)
            draft.flush()
            reached(Stage.MANIFESTS_WRITTEN)
            if snapshot.changes:
                snapshot.changes.check_base()
            root = collective.gather_broadcast(listings, lambda everyone: _commit(begun[0], everyone))
    except BaseException:
        if begun:
            begun[0].draft.abort()
        raise
    watch.lap("commit")
    if not collective.rank:
        event = Event("saved", store.location, snapshot.run.step, sum(sizes), watch.seconds)
        event.log(f"saved {event.path}: {event.bytes:,} bytes in {watch}")
    for key, label in snapshot.labels.items():
        label.saved_in = store, key
    return Committed(save_id, root, begun[0].run if begun else snapshot.run, plan.entries)


class _Proposal(NamedTuple):
    arguments: dict[str, Any]
    run: RunRecord
    plan: LocalPlan


class _Begun(NamedTuple):
    """What only rank 0 holds."""

    draft: Draft
    save_id: str
    run: RunRecord
    state: JobState


def _propose(collective: Collective, destination: Destination, snapshot: Snapshot) -> _Proposal:
    check_compression(destination.compression)
    arguments = {
        "path": destination.store.location,
        "step": snapshot.run.step,
        "metadata": fingerprint(snapshot.run.metadata),
        "compression": destination.compression,
        "min_file_bytes": destination.min_file_bytes,
        "discard_incomplete": destination.discard_incomplete,
    }
    run = replace(snapshot.run, metadata={}) if collective.rank else snapshot.run
    return _Proposal(arguments, run, local_plan(snapshot.entries))


def _agree(proposals: list[_Proposal]) -> tuple[GlobalPlan, RunRecord]:
    check_same_arguments([proposal.arguments for proposal in proposals])
    plan = merge_plans([proposal.plan for proposal in proposals])
    extra_state = {key: value for p in reversed(proposals) for key, value in p.run.extra_state.items()}
    run = replace(proposals[0].run, extra_state=extra_state)
    if run.managed_base_as:
        run = replace(run, spent=WrittenSinceBase(1, sum(entry.decoded_bytes for entry in plan.entries)))
    reached(Stage.SAVE_AGREED)
    return plan, run


def _entry_writers(
    collective: Collective,
    draft: Draft,
    plan: GlobalPlan,
    whole: GlobalPlan,
    grids: Sequence[Grid],
    compression: str | None,
) -> list[EntryWriter]:
    """Each entry is checked, and its manifests are later written, by one rank.

    `whole` is the plan of a full save.
    """
    folders = EntryFolders((entry.section, entry.short_name) for entry in plan.entries)
    writers, first = [], 0
    for index, entry in enumerate(plan.entries):
        numbers = range(first, first + len(entry.arrays))
        if index % collective.size == collective.rank:
            completed = whole.completed(index, collective.size)
            if entry.delta:
                plan.check_cover(index)
            entry = replace(completed, delta=entry.delta) if entry.delta else completed
            check_entry(entry)
        writers.append(
            EntryWriter(draft, entry, folders.assign(entry), compression, grids[first : numbers.stop])
        )
        first = numbers.stop
    return writers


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


def _compare_replicas(plan: GlobalPlan, everyone: Sequence[_Checksums]) -> None:
    """Only one of the copies of a box is saved, so they had better be the same."""
    first_seen: dict[tuple[int, Box], tuple[int, int]] = {}
    for rank, checksums in enumerate(everyone):
        for (number, box), crc in checksums.items():
            other, expected = first_seen.setdefault((number, box), (rank, crc))
            if crc == expected:
                continue
            index, path = plan.names[number]
            key, delta = plan.entries[index].key, plan.entries[index].delta
            patches = {delta.patch_path(name): name for name in delta.patched} if delta else {}
            path, rows = (patches[path], None) if path in patches else (path, box.rows)
            if plan.entries[index].section == STATE:
                message = (
                    f"ranks {other} and {rank} hold different values; pass its object in rank_state= instead"
                )
                raise UsageError(message, table=key)
            raise UsageError(
                f"ranks {other} and {rank} hold different copies of its {path}, and only one is saved. "
                "Under 2D parallelism call model.sync() first; otherwise keep it in step with DDP",
                table=key,
                rows=rows,
            )


def _not_finite(plan: GlobalPlan, snapshot: Snapshot, written: Sequence[tuple[int, str]]) -> NotFinite:
    """What this rank knows. It holds a part of each file that it has written."""
    held = {live.entry.key: live for live in snapshot.entries}
    places = ((*plan.names[number], worst) for number, worst in written)
    found = finite.classified((held[plan.entries[index].key], path, worst) for index, path, worst in places)
    return finite.merged([found, snapshot.run.not_finite])


def _records_by_rank(plan: GlobalPlan, everyone: list[Records]) -> list[Records]:
    shares: list[Records] = [{} for _ in everyone]
    for records in everyone:
        for (number, file), record in records.items():
            shares[plan.names[number][0] % len(shares)][number, file] = record
    return shares


def _write_manifests(
    collective: Collective, plan: GlobalPlan, writers: Sequence[EntryWriter], records: Records, threads: int
) -> dict[int, Listing]:
    # An entry of a delta may have no array of its own.
    mine = range(collective.rank, len(writers), collective.size)
    files: dict[int, dict[str, list[FileRecord]]] = {index: {} for index in mine}
    for number, (index, path) in enumerate(plan.names):
        if index % collective.size == collective.rank:
            count = writers[index].plans[path].grid.file_count
            files[index][path] = [records[number, file] for file in range(count)]
    listings = map_in_order(lambda index: writers[index].write_manifests(files[index]), list(files), threads)
    return dict(zip(files, listings, strict=True))


def _commit(begun: _Begun, everyone: list[dict[int, Listing]]) -> str:
    reached(Stage.COMMITTING)
    listings = {index: listing for share in everyone for index, listing in share.items()}
    ordered = [listings[index] for index in sorted(listings)]
    begun.draft.commit(root := write_top(begun.draft, begun.save_id, begun.run, ordered, begun.state))
    reached(Stage.COMMITTED)
    return digest(root)
