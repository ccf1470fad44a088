"""No work is done twice, and a small table costs few requests. These are counts, and never times."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.format.entries import Entry
from embzarr.torch import CheckpointManager, load, save
from embzarr.torch.saving.plan import LocalPlan, merge_plans
from tests.support.damage import flip_bit
from tests.support.ranks import on_ranks
from tests.support.reads import bytes_read, size_of
from tests.support.state import Holder, assert_identical


@contextmanager
def requests_to(bucket):
    counted, before = SimpleNamespace(), len(bucket.log)
    yield counted
    counted.total = len(bucket.log) - before


def small_tables(count=60):
    model = torch.nn.ModuleList(torch.nn.Embedding(100, 8) for _ in range(count))
    return model, torch.optim.Adagrad(model.parameters())


def change(model, rows=1):
    for each in model.parameters():
        each.data[torch.randperm(len(each))[:rows]] += 1


def test_small_tables_on_a_store(bucket):
    (model, optimizer), saves, restores = small_tables(), [], []
    with CheckpointManager(bucket.url, model, optimizer, incremental=True, keep_last=None) as manager:
        for step in (1, 2, 3):
            change(model[:55])
            with requests_to(bucket) as counted:
                manager.save(step), manager.wait()
            saves.append(counted.total)
    with requests_to(bucket) as counted:
        assert [(each.state, each.base) for each in embzarr.Run(bucket.url).checkpoints][2] == (
            "whole",
            "step-2",
        )
    assert counted.total <= 5 * 3
    for step in (2, 3):
        with requests_to(bucket) as counted:
            CheckpointManager(bucket.url, *(fresh := small_tables())).restore(step=step)
        restores.append(counted.total)
    assert_identical(fresh[0].state_dict(), model.state_dict())
    assert saves[2] <= 1.2 * saves[1] and restores[1] <= 1.2 * restores[0]
    assert restores[0] <= 2 * len(model) + 25


@pytest.mark.parametrize(
    "file", ["tables/3/weight/zarr.json", "tables/3/weight/c.0.0", ".embzarr-claims/manifests/zarr.json"]
)
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_listing_hides_no_damage(bucket, file, harm):
    save(url := f"{bucket.url}/step-1", (model := small_tables(4)[0]))
    data = bucket.get(name := f"step-1/{file}")
    if harm == "delete":
        bucket.delete(name)
    else:
        bucket.put(name, data[:-1] if harm == "cut" else data[:300] + bytes([data[300] ^ 1]) + data[301:])
    is_needed, shows_early = "tables" in file, "json" in file or harm != "flip"
    assert embzarr.Run(bucket.url).checkpoints[0].state == (
        "damaged" if is_needed and shows_early else "whole"
    )
    if is_needed:
        with pytest.raises(embzarr.InvalidCheckpointError, match=file):
            load(url, model)
    else:
        load(url, model)


def test_a_base_is_not_read_again_for_each_delta(cli, tmp_path):
    model = torch.nn.Embedding(20_000, 32)
    near, far = (
        CheckpointManager(tmp_path / name, model, incremental=True, keep_last=30) for name in ("near", "far")
    )
    with bytes_read() as read:
        for step in range(1, 13):
            change(model, 5)
            for manager in (near, far):
                manager.save(step), manager.wait()
    assert read.total < 2 * 10 * model.weight.nbytes / 20 * 1.5  # twenty deltas each read a twentieth back
    with bytes_read() as read:
        assert cli("verify", tmp_path / "near").status == 0
    assert read.total < 1.2 * size_of(tmp_path / "near")
    flip_bit(tmp_path / "near/step-2/tables/weight/weight/c.0.0", 2_300_000)
    with bytes_read() as read, pytest.warns(embzarr.CheckpointWarning):
        assert near.restore(fallback=True).step == 1
    assert read.total < 1.2 * size_of(tmp_path / "near")


@settings(max_examples=12)
@given(st.integers(0, 2**16), st.booleans())
def test_changes_come_from_the_patches_and_are_those_of_a_full_comparison(
    tmp_path_factory, seed, state_alone
):
    torch.manual_seed(seed)
    folder, model = tmp_path_factory.mktemp("changes"), torch.nn.Embedding(20_000, 32)
    optimizer, first = torch.optim.Adagrad(model.parameters()), model.weight.data.clone()
    save(folder / "base", model, optimizer)
    for name in "ab":
        model.weight.data[:10_000] = first[:10_000]
        change(model, 100)
        optimizer.state[model.weight]["sum"][torch.randint(20_000, (9 * state_alone,))] += 1
        (
            save(folder / name, model, optimizer, base=folder / "base"),
            save(folder / f"whole {name}", model, optimizer),
        )
    for new, old in (("b", "base"), ("b", "a"), ("base", "a")):
        whole = [folder / (each if each == "base" else f"whole {each}") for each in (new, old)]
        with bytes_read() as read:
            embzarr.export(folder / new, "weight", folder / "fast.safetensors", since=folder / old)
        assert read.total < 0.1 * model.weight.nbytes or state_alone or "a" in (new, old)
        embzarr.export(whole[0], "weight", folder / "plain.safetensors", since=whole[1])
        fast, plain = ((folder / f"{each}.safetensors").read_bytes() for each in ("fast", "plain"))
        assert (
            fast[8 + int.from_bytes(fast[:8], "little") :] == plain[8 + int.from_bytes(plain[:8], "little") :]
        )
        assert embzarr.diff(folder / new, folder / old).to_json() == embzarr.diff(*whole).to_json()


def test_scalars_in_state_take_no_files(path):
    @on_ranks(2)
    def _():
        def objects(offset):
            counters, own = torch.nn.Module(), torch.nn.Module()
            for number in range(300):
                counters.register_buffer(f"n{number}", torch.tensor(number + offset))
            own.register_buffer("rank", torch.tensor(torch.distributed.get_rank() + offset))
            values = Holder(
                {number: torch.tensor([number + offset], dtype=torch.bfloat16) for number in range(300)}
            )
            return {"counters": counters, "own": own, "values": values}

        save(path, model := torch.nn.Module(), state=(saved := objects(1)))
        load(path, model, state=(loaded := objects(0)))
        for name in saved:
            assert_identical(loaded[name].state_dict(), saved[name].state_dict())

    assert sum(each.is_file() for each in path.rglob("*")) < 20
    assert embzarr.open(path).state["values"][7][0] == 8


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 2**40))),
        min_size=1,
        max_size=30,
    )
)
def test_shards_that_are_packed_rank_by_rank_come_back(held):
    entries = [(Entry(key=str(number), shape=(9,), dtype="int8"), ()) for number in range(3)]
    held = [sorted(each, key=lambda row: row[0]) for each in held]
    plan = merge_plans([LocalPlan.of(entries, {1: np.array(each)} if each else {}) for each in held])
    for number, array in enumerate(plan.arrays):
        offsets, sizes, ranks = array.shards
        expected = [[rank, *row[1:]] for rank, rows in enumerate(held) for row in rows if row[0] == number]
        assert np.column_stack([ranks, offsets, sizes]).tolist() == expected
