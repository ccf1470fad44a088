"""Deltas of plain modules: what they catch, what they hold, and what they do when their base is wrong."""

import itertools
import json
import os
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import zarr
from torch import nn

import embzarr
from embzarr import CheckpointWarning, InvalidCheckpointError, UsageError
from embzarr.array import patched
from embzarr.torch import CheckpointManager, async_save, load, release_memory, save
from tests.support.damage import flip_bit
from tests.support.runs import names
from tests.support.stages import at

ROWS = 2000
WEIGHT = "tables/user/weight/c.0.0"


def build(dim=16, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict({"user": nn.Embedding(ROWS, dim, dtype=dtype), "head": nn.Linear(4, 4)})


def bits(model):
    return {key: value.reshape(-1).view(torch.uint8).tolist() for key, value in model.state_dict().items()}


def assert_holds(path, model, **options):
    load(path, other := build(**options, seed=1))
    assert bits(other) == bits(model) and embzarr.verify(path).ok


def patch_rows(path):
    return zarr.open_array(path / "tables/user/patch/rows", mode="r")[:].tolist()


@pytest.fixture
def pair(tmp_path):
    """A model, its base, and a delta in which rows 5 and 1,500 differ."""
    save(tmp_path / "base", model := build())
    model.user.weight.data[[5, 1500]] += 1
    save(tmp_path / "delta", model, base=tmp_path / "base")
    return model, tmp_path / "base", tmp_path / "delta"


@pytest.mark.parametrize(("dim", "dtype"), [(16, torch.float32), (7, torch.bfloat16), (4, torch.float64)])
def test_every_change_of_bits_is_caught_and_no_other_row_is_written(tmp_path, dim, dtype):
    weight = (model := build(dim, dtype)).user.weight.data
    weight[3], weight[4] = 0, torch.nan
    save(tmp_path / "base", model)
    weight[3, 2] = -0.0
    weight[10, [1, 3]] *= -1
    weight[20, [0, 1]] = weight[20, [1, 0]]
    weight[[30, 31]] = weight[[31, 30]]
    weight[-1:].view(torch.uint8)[0, 0] ^= 1
    pending = async_save(tmp_path / "delta", model, base=tmp_path / "base")
    expected = build(dim, dtype)
    expected.load_state_dict(model.state_dict())
    weight.zero_()
    pending.result()
    assert patch_rows(tmp_path / "delta") == [3, 10, 20, 30, 31, ROWS - 1]
    assert_holds(tmp_path / "delta", expected, dim=dim, dtype=dtype)
    arrays = {str(path.parent.relative_to(tmp_path / "delta")) for path in (tmp_path / "delta").rglob("c.*")}
    assert arrays == {"tables/user/patch/rows", "tables/user/patch/values-0"}


def test_only_the_first_delta_reads_the_base(pair):
    model, base, delta = pair
    flip_bit(base / WEIGHT, 0)
    save(delta.with_name("second"), model, base=base)
    release_memory()
    with pytest.raises(InvalidCheckpointError, match=f"in the base, {base}"):
        save(delta.with_name("third"), model, base=base)


def test_fingerprints_belong_to_one_save_and_not_to_its_path(pair):
    model, base, delta = pair
    shutil.rmtree(base)
    save(base, build(seed=5))
    save(delta.with_name("next"), model, base=base)
    assert_holds(delta.with_name("next"), model)


@pytest.mark.parametrize("seed", range(3))
def test_a_delta_reads_as_a_full_checkpoint_does(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(patched, "_BLOCK", 16)
    chance = np.random.default_rng(seed)
    save(tmp_path / "base", model := build())
    model.user.weight.data[chance.choice(ROWS, [1, 40, 900][seed], replace=False)] += 1
    save(tmp_path / "delta", model, base=tmp_path / "base", compression=[None, "zstd"][seed % 2])
    weight, expected = embzarr.open(tmp_path / "delta").tables["user"].weight, model.user.weight.data.numpy()
    for _ in range(20):
        start, stop = sorted(chance.integers(ROWS + 1, size=2))
        for index in (np.s_[start:stop, 3:9], chance.integers(ROWS, size=50), start % ROWS):
            np.testing.assert_array_equal(weight[index], expected[index])
    np.testing.assert_array_equal(weight.to_dask().compute(), expected)


def test_every_tool_takes_a_delta_and_an_archive_stands_alone(pair, cli):
    model, base, delta = pair
    save(full := delta.with_name("full"), model)
    assert "2 rows differ" in cli("info", delta).out and embzarr.open(delta).base == str(base)
    assert [cli("diff", delta, other).status for other in (full, base)] == [0, 1]
    assert cli("stats", delta).status == 0
    for source in (delta, full):
        embzarr.quantize(source, f"{source}-q", bits=8)
        embzarr.convert(source, f"{source}.safetensors", to="safetensors")
    assert cli("diff", f"{delta}-q", f"{full}-q").status == 0
    saved = safetensors.numpy.load_file(f"{delta}.safetensors")["user.weight"]
    np.testing.assert_array_equal(saved, model.user.weight.data)
    embzarr.archive(delta, archived := delta.with_name("archived"))
    shutil.rmtree(base)
    assert_holds(archived, model)


def replace_base(base):
    shutil.rmtree(base)
    save(base, build())


@pytest.mark.parametrize(
    ("upset", "rule"),
    [
        (shutil.rmtree, "base-present"),
        (replace_base, "base-same"),
        (lambda base: flip_bit(base / "tables/user/zarr.json", 9), "manifest-digest"),
        (lambda base: flip_bit(base / WEIGHT, 0), "chunk-crc"),
    ],
)
def test_a_wrong_base_is_an_error_that_names_it(pair, upset, rule):
    model, base, delta = pair
    upset(base)
    for read in (lambda: embzarr.open(delta).tables["user"].weight[0], lambda: load(delta, model)):
        with pytest.raises(InvalidCheckpointError, match=f"base, {base}.*{rule}"):
            read()
    assert {problem.rule for problem in embzarr.verify(delta).problems} == {rule}


def test_the_folder_of_both_can_move(tmp_path):
    save(tmp_path / "run/full/1", model := build())
    model.user.weight.data[7] = 0
    save(tmp_path / "run/deltas/2", model, base=tmp_path / "run/full/1")
    (tmp_path / "run").rename(tmp_path / "moved")
    assert_holds(tmp_path / "moved/deltas/2", model)


def test_what_cannot_be_a_base_is_refused_before_anything_is_written(pair, tmp_path):
    model, base, delta = pair
    CheckpointManager(tmp_path / "run", model, incremental=True, background=False).save(1)
    before = sorted(tmp_path.rglob("*"))
    for path, wrong, message in [
        ("new", delta, "itself a delta"),
        ("new", tmp_path / "run/step-1", "may delete"),
        ("a/b/c/d/e", base, "at most 4 folders up"),
        ("base/inside", base, "cannot have the base"),
    ]:
        with pytest.raises(UsageError, match=message):
            save(tmp_path / path, model, base=wrong)
    with at("writing_manifests", (base / WEIGHT).unlink), pytest.raises(InvalidCheckpointError, match="base"):
        save(tmp_path / "new", model, base=base)
    assert sorted([*tmp_path.rglob("*"), base / WEIGHT]) == before


def test_entries_that_do_not_fit_the_base_are_copied_and_equal_ids_are_not(tmp_path):
    ids = [f"u{row}" for row in range(ROWS)]
    save(tmp_path / "base", model := build(), ids={"user": ids})
    optimizer = torch.optim.Adagrad(model.parameters())
    for name, options in {"same": {"ids": {"user": ids}}, "other": {"ids": {"user": ids[::-1]}}}.items():
        save(tmp_path / name, model, base=tmp_path / "base", **options)
        assert embzarr.open(tmp_path / name).tables["user"].ids[:].tolist() == options["ids"]["user"]
        assert (tmp_path / name / "tables/user/ids").exists() == (name == "other")
    save(tmp_path / "trained", model, optimizer, base=tmp_path / "base")
    assert embzarr.open(tmp_path / "trained").base is None
    assert_holds(tmp_path / "trained", model)


@pytest.mark.stores("moto", "azurite", "google")
def test_on_an_object_store(bucket):
    manager = CheckpointManager(bucket.url, model := build(), incremental=True, keep_last=1)
    for step in (1, 2, 3, 4):
        model.user.weight.data[step] += 1
        manager.save(step)
    manager.wait()
    assert {name.partition("/")[0] for name in bucket.names()} == {"step-1", "step-2", "step-4"}
    assert embzarr.open(f"{bucket.url}/step-4").base == f"{bucket.url}/step-2"
    assert_holds(f"{bucket.url}/step-4", model)


def managed(folder, steps, changed=400, **options):
    """Each step changes other rows, so deltas grow."""
    manager = CheckpointManager(folder, model := build(), incremental=True, **options)
    for step in range(manager.restore().step + 1, steps + 1):
        model.user.weight.data[torch.arange(step * changed, (step + 1) * changed) % ROWS] += 1
        manager.save(step)
    manager.wait()
    return manager, model


def needs(cli, folder):
    return {row["name"]: row["base"] for row in json.loads(cli("ls", folder, "--json").out)["checkpoints"]}


def test_a_manager_takes_a_new_base_when_a_delta_would_pass_the_average_also_after_a_restart(tmp_path, cli):
    # In shares of a full save: 1, then deltas of about 0.2 and 0.4, and 0.6 would pass their average of 0.53.
    for steps in (3, 6):
        managed(tmp_path, steps, keep_last=None)
    assert list(needs(cli, tmp_path).values()) == [None, None, "step-2", "step-2", None, "step-5"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_last": 1}, {5, 8, 10}),
        ({"keep_last": 2}, {5, 8, 9, 10}),
        ({"keep_last": 1, "keep_every": 4}, {2, 4, 5, 8, 10}),
    ],
)
def test_a_manager_keeps_the_bases_that_are_needed_and_the_one_before(tmp_path, options, kept):
    managed(tmp_path, 10, **options)
    assert names(tmp_path) == {f"step-{step}" for step in kept}


def test_a_base_stays_for_a_delta_that_the_user_has_copied(tmp_path):
    _, model = managed(tmp_path, 3, keep_last=1)
    shutil.copytree(tmp_path / "step-3", tmp_path / "best")
    managed(tmp_path, 9, keep_last=1)
    assert embzarr.open(tmp_path / "best").base
    assert_holds(tmp_path / "best", model)


def test_a_damaged_base_is_fallen_back_from_and_replaced(tmp_path, cli):
    manager, model = managed(tmp_path, 7, keep_last=2, background=False)
    (tmp_path / "step-5" / WEIGHT).unlink()
    with pytest.warns(CheckpointWarning, match="is damaged|needs the same damaged rows"):
        assert CheckpointManager(tmp_path, build()).restore(fallback=True).step == 2
    with pytest.warns(CheckpointWarning, match="base is damaged, so step-8 is a new one"):
        manager.save(8)
    assert needs(cli, tmp_path) == {"step-2": None, "step-8": None}
    pending = [tmp_path / "step-8" / WEIGHT]
    with at("writing_manifests", lambda: pending and pending.pop().unlink()), pytest.warns(CheckpointWarning):
        manager.save(9)
    assert_holds(tmp_path / "step-9", model)


def test_a_failed_save_loses_no_change(tmp_path):
    manager, model = managed(tmp_path, 2, changed=10, background=False)
    model.user.weight.data[999] = 0
    with at("committing", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        manager.save(3)
    manager.save(4)
    assert_holds(tmp_path / "step-4", model)


@pytest.mark.parametrize("seed", range(2))
def test_since_gives_the_bytes_of_a_full_load_between_any_two_checkpoints(tmp_path, seed):
    managed(tmp_path, 8, changed=300, keep_last=None)
    paths = random.Random(seed).choices(sorted(tmp_path.iterdir()), k=12)
    load(paths[0], model := build(seed=2))
    for old, new in itertools.pairwise(paths):
        load(new, model, since=old)
        assert_holds(new, model)


def test_since_reads_only_what_may_differ_and_does_not_need_the_older_checkpoint(pair, tmp_path):
    model, base, delta = pair
    load(delta, serving := build(seed=1))
    model.user.weight.data[1500] = build().user.weight.data[1500]
    model.user.weight.data[1600] = 0
    save(tmp_path / "next", model, base=base)
    shutil.rmtree(delta)
    flip_bit(base / WEIGHT, 0)  # in row 5's chunk, which both patch
    load(tmp_path / "next", serving, since=delta)
    assert bits(serving) == bits(model)


CHANGES = {
    "one value": lambda model: model.user.weight.data[ROWS - 1, 0].neg_(),
    "two rows swapped": lambda model: model.user.weight.data.__setitem__(
        [1, 2], model.user.weight.data[[2, 1]]
    ),
    "through NumPy": lambda model: model.user.weight.detach().numpy()[::7].fill(0),
    "another state dict": lambda model: model.load_state_dict(build(seed=5).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_since_undoes_whatever_has_changed_the_model(pair, change, monkeypatch):
    monkeypatch.setattr("embzarr.torch.live.history._BLOCK_BYTES", 2**10)
    _, base, delta = pair
    load(base, model := build(seed=2))
    for old, new in [(base, delta), (delta, delta), (delta, base)]:
        CHANGES[change](model)
        load(new, model, since=old)
        assert_holds(new, model)


def test_since_reads_a_large_model_whole_once_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("embzarr.torch.live.history._LARGE_BYTES", 1)
    optimizer = torch.optim.Adagrad((model := build()).parameters())
    save(path := tmp_path / "base", model, optimizer)
    load(path, model, optimizer)
    for _ in range(2):
        optimizer.state[model.user.weight]["sum"][5] += 1
        model.user.weight.data[7] += 1
        load(path, model, optimizer, since=path)
        assert_holds(path, model)
        assert not optimizer.state[model.user.weight]["sum"].any()


def test_since_refills_memory_that_has_been_replaced(tmp_path):
    model = build()
    optimizer = torch.optim.Adam(model.parameters())
    model.user(torch.arange(ROWS)).sum().backward()
    optimizer.step()
    save(tmp_path / "base", model, optimizer)
    load(tmp_path / "base", model, optimizer)
    expected = optimizer.state.pop(model.user.weight)["exp_avg"].clone()
    load(tmp_path / "base", model, optimizer, since=tmp_path / "base")
    assert torch.equal(optimizer.state[model.user.weight]["exp_avg"], expected)


def test_since_is_refused_unless_the_last_load_was_that_one(pair):
    _, base, delta = pair

    def assert_refused(message, since=base, **options):
        with pytest.raises(UsageError, match=message):
            load(delta, model, since=since, **options)

    model = build()
    assert_refused("has been loaded")
    load(base, model)
    assert_refused(f"last load was of {base}", since=delta)
    assert_refused("dense was True and is False", dense=False)
    load(delta, model, since=base)
    os.rename(base, base.with_name("away"))
    with pytest.raises(InvalidCheckpointError):
        load(delta, model, since=delta)
    assert_refused("last load succeeded", since=delta)


@pytest.mark.parametrize("older", ["base", "delta", "full"])
def test_export_since_writes_exactly_the_rows_that_differ(pair, tmp_path, older):
    model, base, _ = pair
    save(tmp_path / "full", model)
    model.user.weight.data[5] = build().user.weight.data[5]
    model.user.weight.data[9] *= -1
    save(tmp_path / "next", model, base=base)
    embzarr.export(tmp_path / "next", "user", out := tmp_path / "o.safetensors", since=tmp_path / older)
    found = safetensors.numpy.load_file(out)
    assert found["id"].tolist() == ([9, 1500] if older == "base" else [5, 9])
    np.testing.assert_array_equal(found["weight"], model.user.weight.data[found["id"]])
