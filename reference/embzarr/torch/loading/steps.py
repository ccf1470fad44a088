"""A load, from top to bottom, with every round in which the ranks meet. Every rank runs all of it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from embzarr.errors import UsageError
from embzarr.messages import Event, Stopwatch
from embzarr.run.names import StepName
from embzarr.storage.base import Store
from embzarr.torch.adapters.discovery import unwrapped
from embzarr.torch.live.history import descent_of, last_loads
from embzarr.torch.live.job import Job
from embzarr.torch.live.replicas import number_and_count
from embzarr.torch.loading.following import Following
from embzarr.torch.loading.leader import Leader, Manifests
from embzarr.torch.loading.reading import RankReader, Restore
from embzarr.torch.options import LoadOptions
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.report import LoadReport


def load(
    collective: Collective,
    job: Job,
    store: Store,
    options: LoadOptions,
    *,
    restore: Restore | None = None,
    following: Following | None = None,
) -> LoadReport:
    """A manager passes `restore`, and a follower `following`. The caller emits the report's warnings."""
    with _noting_failure(collective, job, store, following), collective.sharing_errors():
        reader = RankReader(collective, job, store, options, following)
        manifests = Manifests(collective, options.weights_only, following)
        leader = Leader(job, reader.live, store, options, manifests, is_following=following is not None)

        # Rank 0 pairs the model with the checkpoint, and decides where rows and optimizer state go.
        tree, listings = collective.gather_broadcast(reader.describe(), leader.match)
        shares, decision = collective.gather_broadcast(manifests.fetch(tree, listings), leader.decide)
        reader.accept(decision, manifests.by_key(shares))

        # Each rank finds the memory that it will fill, and says what it has no place for.
        if reader.replicas.differed:
            reader.take_own_replicas(collective.gather_scatter(reader.replicas.places, number_and_count))
        misfits = reader.find_misfits()
        if not options.weights_only:
            misfits = collective.gather_broadcast(misfits, leader.unite_misfits)
        findings = reader.plan_reads(misfits)
        if decision.rows.moves_by_id:
            reader.move_by_id(collective.gather_scatter(reader.spans_by_id(), leader.share_moves))
        found, shared_reads = collective.gather_broadcast(reader.narrow(findings), leader.check)
        if restore and restore.reads_twice:
            reader.check_bytes()
            collective.barrier()
        if following:
            reader.rehearse(following)
            collective.barrier()

        # Until here the model is untouched.
        descent = reader.descent_after(restore)
        with following.lock if following else nullcontext():
            reader.fill(shared_reads, descent, leader)
        collective.barrier()  # a failure on any rank is raised on all
    return reader.conclude(tree, descent, found)


@contextmanager
def _noting_failure(
    collective: Collective, job: Job, store: Store, following: Following | None
) -> Iterator[None]:
    watch = Stopwatch()
    try:
        with descent_of(unwrapped(job.model)).noting_damage():
            yield
    except BaseException as error:
        last = last_loads.get(job.model)
        if last and not following and not isinstance(error, UsageError):
            last.arrays = None  # so that `since=` is refused
        if not collective.rank:
            place = StepName.parse(store.location.rpartition("/")[2])
            event = Event("failed", store.location, place.step if place else None, None, watch.seconds)
            event.log(f"failed to load {event.path}: {error}")
        raise
