import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embzarr.format.geometry import Box, ShardTable
from embzarr.format.grid import SHARED_FILE_BYTES
from embzarr.torch.saving.plan import ShardedArray, assign_files, packed, plan_writes
from tests.support.layouts import partitions


def layout_of(shape, boxes, ranks):
    offsets, sizes = np.array(boxes).transpose(1, 0, 2)
    return ShardedArray(shape, 4, ShardTable(offsets, sizes, np.array(ranks)))


def row_wise(rows, world, dim=128):
    block = -(-rows // world)
    boxes = [((min(rows, r * block), 0), (max(0, min(block, rows - r * block)), dim)) for r in range(world)]
    return layout_of((rows, dim), boxes, range(world))


@settings(max_examples=150)
@given(st.data())
def test_every_file_has_one_owner_who_is_sent_exactly_what_it_lacks(data):
    world, layouts, held = 4, [], []
    for _ in range(data.draw(st.integers(1, 4))):
        shape = (data.draw(st.integers(1, 400_000)), *data.draw(st.lists(st.integers(1, 24), max_size=2)))
        owners = st.lists(st.integers(0, world - 1), min_size=1, max_size=2, unique=True)
        held.append([(box, rank) for box in data.draw(partitions(shape)) for rank in data.draw(owners)])
        layouts.append(layout_of(shape, *zip(*held[-1], strict=True)))
    plans = [plan_writes(layouts, world, rank) for rank in range(world)]

    every_file = [(a, f) for a, grid in enumerate(plans[0].grids) for f in range(grid.file_count)]
    assert sorted(file for plan in plans for job in plan.tasks for file in job.files) == every_file
    for sender, receiver in itertools.product(range(world), repeat=2):
        sent = [job.sends[receiver] for job in plans[sender].tasks if receiver in job.sends]
        assert sent == [job.receives[sender] for job in plans[receiver].tasks if sender in job.receives]
        for array, _, box in itertools.chain(*sent):
            assert any(rank == sender and shard.overlap(box) == box for shard, rank in held[array])
    for rank, plan in enumerate(plans):
        assert plan.grids == plans[0].grids
        for job in plan.tasks:
            received = list(itertools.chain(*job.receives.values()))
            assert 4 * sum(transfer.box.volume for transfer in received) <= SHARED_FILE_BYTES
            for array, file in job.files:
                wanted = plan.grids[array].file_box(file)
                parts = {t.box for t in received if t[:2] == (array, file)}
                parts |= {shard.overlap(wanted) for shard, holder in held[array] if holder == rank}
                assert sum(part.volume for part in parts) == wanted.volume


def moved_share(layout, world):
    _, parts = assign_files(layout, np.zeros(world, np.int64))
    return parts.shards.sizes.prod(axis=1)[parts.shards.ranks != parts.owners].sum() / np.prod(layout.shape)


@pytest.mark.parametrize("world", [2, 8, 1024, 4096])
def test_little_moves_under_row_wise_sharding(world):
    assert moved_share(row_wise(world * 30_000, world), world) == 0
    assert 0 < moved_share(row_wise(world * 30_011, world), world) < 0.05


def test_nothing_moves_under_column_wise_sharding():
    boxes = [Box((0, 0), (1_000_003, 32)), Box((0, 32), (1_000_003, 64)), Box((0, 96), (1_000_003, 32))]
    assert moved_share(layout_of((1_000_003, 128), boxes, [2, 0, 1]), 3) == 0


def test_replicas_and_tiny_tables_are_spread_over_the_ranks():
    replicated = layout_of((2**20, 128), [Box.whole((2**20, 128))] * 4, range(4))
    for layouts in ([replicated], [row_wise(100, 4)] * 8):
        assert [sum(len(job.files) for job in plan_writes(layouts, 4, rank).tasks) for rank in range(4)] == [
            2
        ] * 4


@given(st.integers(1, 10**7), st.integers(1, 2000), st.integers(0, 2**28))
def test_all_files_but_the_last_reach_the_least_size(rows, world, least):
    usual, _ = assign_files(row_wise(rows, world), np.zeros(world, np.int64))
    grid, _ = assign_files(row_wise(rows, world), np.zeros(world, np.int64), least)
    assert grid.chunk_shape == usual.chunk_shape and grid.file_shape[0] % grid.chunk_shape[0] == 0
    assert grid.file_count == 1 or grid.file_shape[0] * 512 >= least
    assert grid == usual or grid.file_shape[0] * 512 < 4 * least


@given(st.lists(st.lists(st.integers(0, 2), min_size=5, max_size=5), min_size=1, max_size=40))
def test_packed_shards_unpack_to_the_same(rows):
    offsets, sizes, ranks = ShardedArray((9, 9), 4, packed(np.array(rows))).shards
    assert np.column_stack([ranks, offsets, sizes]).tolist() == rows


def test_the_plan_of_an_even_split_does_not_grow_with_the_world_size():
    def size(world):
        offsets, sizes, ranks = row_wise(1_000_003, world).shards
        return len(pickle.dumps(packed(np.column_stack([ranks, offsets, sizes]))))

    assert size(4096) < 1.5 * size(16)
