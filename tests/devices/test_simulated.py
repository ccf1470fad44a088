"""The engine on the simulated device: its results, what it costs, and that a fault in it would show."""

import gc
from functools import partial
from unittest import mock

import pytest
import torch

import embzarr
from embzarr.parallel import THREADS
from embzarr.torch import async_save, load, release_memory, save
from embzarr.torch.live import devices, staging
from embzarr.torch.live.job import Job
from tests.devices import jobs
from tests.devices.jobs import DIM, ROWS, build, train

MIB = 2**20


def simulation():
    from tests.devices import simulated

    return simulated


@pytest.mark.parametrize("job", jobs.ON_ONE_RANK, ids=lambda job: job.__name__)
@pytest.mark.parametrize("has_streams", [True, False])
def test_on_one_rank(one_rank, tmp_path, job, has_streams):
    def without_streams(*arguments):
        with simulation().without_streams(), mock.patch.dict(devices._idle_streams, clear=True):
            job(*arguments)
            release_memory()

    one_rank.run(job if has_streams else without_streams, "sim", tmp_path)


def test_on_two_ranks(two_ranks, tmp_path):
    two_ranks.run(jobs.shards_move_to_another_layout, "sim", tmp_path)


def counted(call):
    """What happens on the device from the call until it returns."""
    counts = simulation().counts
    counts.clear()
    result = call()
    seen = counts.copy()
    getattr(result, "result", bool)()
    return seen


def test_a_pause_copies_each_byte_once_into_memory_that_is_kept(one_rank, tmp_path):
    def job():
        release_memory(), gc.collect()
        model = torch.nn.ModuleList(torch.nn.Embedding(ROWS // 4**n, DIM) for n in range(6)).to("sim")
        size = sum(each.nbytes for each in model.parameters())
        first, second = (counted(partial(async_save, tmp_path / name, model)) for name in "ab")
        assert (first["pinnings"], first["most pinned bytes"], second["pinnings"]) == (1, size, 0)
        for seen in first, second:
            assert (seen["bytes to host"], seen["copies to host"]) == (size, 6)
            assert (seen["stream waits"], seen["device waits"], seen["largest allocation"]) == (1, 2, 0)
        release_memory(), gc.collect()
        assert not simulation().pinned

    one_rank.run(job)


@pytest.mark.parametrize("limit", [0, 17 * MIB])
def test_max_memory_bounds_what_is_pinned(one_rank, tmp_path, limit):
    def job():
        async_save(tmp_path / "whole", *(job := build("sim"))).result()
        gc.collect()
        seen = counted(lambda: async_save(tmp_path / "c", *job, max_memory=limit))
        assert limit // 2 <= sum(simulation().pinned.values()) <= limit
        assert seen["most pinned bytes"] <= limit + THREADS * staging.SLAB_BYTES
        assert seen["bytes to host"] == 2 * sum(each.nbytes for each in job[0].parameters())

    one_rank.run(job)


def test_a_save_and_a_load_take_little_memory_and_reuse_their_streams(one_rank, tmp_path):
    def job():
        release_memory(), gc.collect()
        save(tmp_path / "base", *(job := build("sim")))
        streams = len(simulation().Stream.everyone)
        for call in (save, load):
            seen = counted(partial(call, tmp_path / "c", *job))
            assert 0 < seen["most pinned bytes"] <= THREADS * staging.SLAB_BYTES
            assert seen["largest allocation"] <= staging.SLAB_BYTES
        train(*job, slice(10))
        seen = counted(lambda: async_save(tmp_path / "delta", *job, base=tmp_path / "base"))
        assert seen["bytes to host"] < 2 * 8 * ROWS + MIB // 16, "only fingerprints and changed rows leave it"
        assert len(simulation().Stream.everyone) == streams

    one_rank.run(job)


def test_a_generator_that_only_one_side_has_is_reported(one_rank, path):
    save(path, build("cpu", rows=5)[0], rng=True)

    def job():
        with pytest.warns(embzarr.CheckpointWarning, match="rng.sim.*only one of the job and the checkpoint"):
            load(path, build("sim", rows=5)[0], rng=True)

    one_rank.run(job)


def _never_awaited(device):
    backend = torch.get_device_module(device)
    return backend.stream(backend.Stream())


def _staging_with(**changes):
    construct = staging.Staging.__init__
    return mock.patch.object(
        staging.Staging, "__init__", lambda self, *more: construct(self, *more) or vars(self).update(changes)
    )


FAULTS = {
    "no wait before a capture": (
        lambda: mock.patch.object(Job, "wait_for_devices"),
        jobs.a_save_waits_for_every_stream,
    ),
    "no wait at the end of a load": (
        lambda: mock.patch.object(Job, "wait_for_devices"),
        jobs.a_load_follows_queued_work_and_leaves_none,
    ),
    "no wait for the queued copies": (
        lambda: mock.patch.object(staging, "side_stream", _never_awaited),
        jobs.a_background_save_holds_the_values_at_the_call,
    ),
    "no copy to the host": (
        lambda: mock.patch.object(
            staging, "_buffer", lambda device, box, _: torch.empty(box.sizes, device=device)
        ),
        jobs.optimizers_resume_exactly,
    ),
    "rows that are picked by an index on the host": (
        lambda: mock.patch.object(
            staging, "_picked", lambda s, rows: s.tensor.index_select(0, torch.from_numpy(rows))
        ),
        jobs.a_delta_has_the_changed_rows_and_since_reads_them,
    ),
    "updates of a strided shard at the same time": (
        lambda: _staging_with(_strided_update=mock.MagicMock(__exit__=lambda *_: None)),
        jobs.rows_move_to_their_ids_and_no_update_is_lost,
    ),
    "the device's generator left out": (
        lambda: mock.patch.object(devices.Generators, "_devices", lambda *_: {}),
        jobs.a_manager_restores_the_devices_generator,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(one_rank, tmp_path, fault):
    def job():
        planted, victim = FAULTS[fault]
        with planted(), pytest.raises(Exception, match="^$|assert|convert sim|on both sim|match its CRC"):
            victim("sim", tmp_path)
        jobs.wait("sim")

    one_rank.run(job)
