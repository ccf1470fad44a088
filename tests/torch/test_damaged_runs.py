"""What one damaged file, or one failed save, may cost a run."""

import copy
import os
import random
import resource
import signal
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import embzarr
from embzarr import CheckpointWarning, InvalidCheckpointError, MismatchError, StorageError
from embzarr.array.reader import ArrayReader
from embzarr.torch import CheckpointManager, async_save, load, save
from tests.support.damage import flip_bit
from tests.support.ranks import run
from tests.support.runs import counter, names
from tests.support.stages import at

ROWS = 24_000
WEIGHT = "tables/user/weight/c.0.0"


def build(rows=ROWS, seed=0, **more):
    torch.manual_seed(seed)
    return nn.ModuleDict({"user": nn.Embedding(rows, 16), "head": nn.Linear(4, 4), **more}).requires_grad_(
        False
    )


def train_and_save(manager, model, steps):
    for step in steps:
        model.user.weight[step % 5] += 1
        manager.save(step)
    manager.wait()


def bases(folder):
    return [each.step for each in embzarr.Run(folder).checkpoints if not each.base]


def saves_until_noticed(manager, model, first):
    for step in range(first, first + 30):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train_and_save(manager, model, [step])
        if caught:
            assert "the base is damaged" in str(caught[0].message)
            return step - first + 1
    return None


@pytest.mark.parametrize("seed", range(8))
def test_a_flipped_bit_anywhere_in_a_base_is_found_within_20_saves(tmp_path, seed):
    chance, model = random.Random(seed), build()
    ids = {"user": [f"user-{row}" for row in range(ROWS)]}
    manager = CheckpointManager(tmp_path, model, ids=ids, incremental=True, background=bool(seed % 2))
    train_and_save(manager, model, range(1, first := chance.randrange(4, 9)))
    files = sorted((tmp_path / "step-2").glob("**/ids/**/c.*" if seed % 4 == 3 else "**/weight/c.*"))
    flip_bit(file := chance.choice(files), chance.choice([chance.randrange(file.stat().st_size), -1]))
    count = saves_until_noticed(manager, model, first)
    assert count <= 20
    assert embzarr.verify(tmp_path / f"step-{first + count - 1}").ok


def test_each_rank_reads_its_share_back(tmp_path):
    def job():
        manager = CheckpointManager(tmp_path, model := build(), incremental=True)
        counts, step = [], 1
        for position in (100_000, 1_200_000):
            train_and_save(manager, model, range(step, step := step + 3))
            if not dist.get_rank():
                flip_bit(tmp_path / f"step-{bases(tmp_path)[-1]}" / WEIGHT, position)
            dist.barrier()
            counts.append(saves_until_noticed(manager, model, step))
            step += counts[-1]
        return counts

    first, second = run(2, job)
    assert first == second and max(first) <= 20


def test_the_read_back_reaches_the_disk(tmp_path):
    def bytes_from_disk(action):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        action()
        return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512

    save(tmp_path / "base", model := build())
    with open(tmp_path / "base" / WEIGHT, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if not bytes_from_disk(file.read):
            pytest.skip("this file system does not count what it reads from its disk")
    saves = [partial(save, tmp_path / str(number), model, base=tmp_path / "base") for number in range(21)]
    saves[0]()
    assert sum(map(bytes_from_disk, saves[1:])) >= model.user.weight.nbytes


def test_a_delta_reads_back_about_a_twentieth_and_a_plain_one_raises(tmp_path, monkeypatch):
    save(tmp_path / "base", model := build())
    save(tmp_path / "first", model, base=tmp_path / "base")
    shares, read = [], ArrayReader.read
    monkeypatch.setattr(ArrayReader, "read", lambda self, box: shares.append(box.volume) or read(self, box))
    for number in range(20):
        before = sum(shares)
        save(tmp_path / str(number), model, base=tmp_path / "base")
        assert sum(shares) - before < ROWS * 16 / 15
    assert sum(shares) == sum(each.numel() for each in model.parameters())
    flip_bit(tmp_path / "base" / WEIGHT, 700_000)
    with pytest.raises(InvalidCheckpointError, match="in the base"):
        for number in range(20, 40):
            save(tmp_path / str(number), model, base=tmp_path / "base")


@pytest.mark.parametrize("keep_last", [1, 3])
def test_any_one_file_costs_a_bounded_number_of_saves(tmp_path, keep_last):
    manager = CheckpointManager(tmp_path, model := build(2000), incremental=True, keep_last=keep_last)
    for step in range(1, 161):
        train_and_save(manager, model, [step])
        if step > 1:
            spare, base = bases(tmp_path)[-2:] if len(bases(tmp_path)) == 2 else bases(tmp_path)[-3::2]
            assert step - spare <= 101 and step - base <= 50
    assert bases(tmp_path) == [104, 155]


def test_a_lost_spare_is_replaced_at_once(tmp_path):
    train_and_save(
        manager := CheckpointManager(tmp_path, model := build(2000), incremental=True), model, range(1, 7)
    )
    (tmp_path / "step-1" / WEIGHT).unlink()
    train_and_save(manager, model, [7, 8])
    assert bases(tmp_path) == [2, 7]


def test_known_damage_is_never_the_spare_nor_counts_as_kept_even_after_a_restart(tmp_path):
    manager = CheckpointManager(tmp_path, model := build(), incremental=True, keep_every=2)
    train_and_save(manager, model, [1, 2, 3])
    flip_bit(tmp_path / "step-2" / WEIGHT, 500_000)
    base = 3 + saves_until_noticed(manager, model, 4)
    manager = CheckpointManager(tmp_path, model := build(), incremental=True)
    manager.restore()
    train_and_save(manager, model, range(base + 1, base + 6))
    states = {each.step: each.state for each in embzarr.Run(tmp_path).checkpoints}
    assert (states[1], states[2], states[base]) == ("whole", "damaged", "whole")
    flip_bit(tmp_path / "step-2" / WEIGHT, 500_000)  # mended from a copy
    assert {each.state for each in embzarr.Run(tmp_path).checkpoints} == {"whole"}


def test_a_base_that_loses_a_file_that_no_delta_uses_costs_no_save(tmp_path):
    optimizer = torch.optim.Adagrad((model := build(2000)).parameters())
    manager = CheckpointManager(tmp_path, model, optimizer, incremental=True, keep_last=1, keep_every=2)
    train_and_save(manager, model, [1, 2, 3])
    (tmp_path / "step-2/tables/user/optimizer/zarr.json").unlink()
    assert saves_until_noticed(manager, model, 5) == 1
    assert embzarr.Run(tmp_path).latest().step == 5 and embzarr.verify(tmp_path / "step-5").ok


CHANGES = {
    "ids": ({"ids": {"user": list(range(ROWS // 2))}}, {}, {"ids": {"user": list(range(ROWS))}}, {}),
    "grown": ({}, {"rows": ROWS // 2}, {}, {"grow": True}),
    "a new table": ({"skip": ["user"]}, {}, {}, {"strict": False}),
}


def older_and_damaged(folder, change):
    before, size, after, options = CHANGES[change]
    with CheckpointManager(folder, build(seed=1, **size), **before) as manager:
        manager.save(1)
    with CheckpointManager(folder, model := build(seed=2), **after) as manager:
        manager.restore(**options)
        manager.save(2)
    flip_bit(folder / "step-2" / WEIGHT, ROWS * 60)
    return after, options, model


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_a_fallback_leaves_no_byte_of_the_damaged_checkpoint(tmp_path, change, world):
    after, options, _ = older_and_damaged(tmp_path, change)

    def job():
        load(tmp_path / "step-1", expected := build(seed=3), **after, **options)
        with pytest.warns(CheckpointWarning, match="step-2 is damaged"):
            CheckpointManager(tmp_path, model := build(seed=3), **after).restore(fallback=True, **options)
        assert torch.equal(model.user.weight, expected.user.weight)

    run(world, job)


def test_a_fallback_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    older_and_damaged(tmp_path, "a new table")
    before = copy.deepcopy(model := build(seed=3))
    with pytest.warns(CheckpointWarning), pytest.raises(MismatchError):
        CheckpointManager(tmp_path, model).restore(fallback=True)
    assert torch.equal(model.user.weight, before.user.weight)


def test_damage_between_the_check_and_the_load_is_not_fallen_back_from(tmp_path, monkeypatch):
    train_and_save(CheckpointManager(tmp_path, model := build()), model, [1, 2])
    read_into = ArrayReader.read_into

    def flip_first(self, *arguments):
        monkeypatch.undo()
        flip_bit(tmp_path / "step-2" / WEIGHT, ROWS * 60)
        read_into(self, *arguments)

    monkeypatch.setattr(ArrayReader, "read_into", flip_first)
    with pytest.raises(InvalidCheckpointError, match="partly overwritten"):
        CheckpointManager(tmp_path, build()).restore(fallback=True)


NEXT_SAVES = {
    "due": lambda manager, model, folder: manager.save(20),
    "signalled": lambda manager, model, folder: (signal.raise_signal(signal.SIGTERM), manager.save(20 + 1)),
    "save": lambda manager, model, folder: save(folder / "step-20", model),
    "async_save": lambda manager, model, folder: async_save(folder / "step-20", model),
}


def fill_the_disk():
    raise StorageError("no space left")


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("kind", NEXT_SAVES)
def test_an_old_failure_is_raised_once_and_only_after_the_new_save(tmp_path, kind, world):
    def job():
        faults = [fill_the_disk] * (dist.get_rank() == world - 1)
        with (
            CheckpointManager(tmp_path, model := counter(), every=10, signals=[signal.SIGTERM]) as manager,
            at("writing_files", lambda: faults and faults.pop()()),
        ):
            manager.save(10)
            with pytest.raises(
                StorageError, match=r"previous background save failed: no space.*has now been saved"
            ):
                NEXT_SAVES[kind](manager, model, tmp_path)
            assert manager.preempted == (kind == "signalled")
            assert [embzarr.verify(tmp_path / name).ok for name in names(tmp_path)] == [True]
            dist.barrier()
            manager.wait()
            manager.save(30)

    run(world, job)


def test_if_the_new_save_fails_too_its_error_tells_of_both(tmp_path):
    manager = CheckpointManager(tmp_path, counter())
    with at("writing_files", fill_the_disk):
        manager.save(1)
        with pytest.raises(StorageError, match="Before this, the previous background save failed"):
            manager.save(2)
    manager.save(3)
    manager.wait()
    assert names(tmp_path) == {"step-3"}
