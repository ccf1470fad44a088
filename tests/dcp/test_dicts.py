"""What a dict may hold, the path that it is saved to, and what is refused."""

import concurrent.futures
import io
import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import embzarr
from embzarr import (
    CheckpointWarning,
    InvalidCheckpointError,
    MismatchError,
    StorageError,
    UnsupportedError,
    UsageError,
    dcp,
)
from tests.dcp.test_beside_dcp import api
from tests.support.damage import flip_bit
from tests.support.ranks import on_ranks
from tests.support.stages import at

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def net(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({"user": nn.Embedding(9, 4), "norm": nn.BatchNorm1d(4)})


def values(seed):
    return {
        "step": seed,
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed).get_state(),
        "nested": {"name": f"run {seed}", 3: [seed, None], "pair": (torch.ones(2) * seed, b"\0" * seed)},
        "counts": Counter({4: seed}),
        "history": [{"loss": torch.tensor(0.5 * n)} for n in range(seed)],
        "best": torch.ones(2) if seed > 1 else None,
        "stream": io.BytesIO(b"x" * seed),
        "empty": {},
    }


@pytest.mark.parametrize("saver", ["dcp", "embzarr"])
@pytest.mark.parametrize("seed", [0, 1])
def test_plain_values_come_back_with_their_types(path, saver, seed):
    api(saver).save(values(3), checkpoint_id=path)
    dcp.load(state := values(seed), checkpoint_id=path)
    assert state.pop("stream").read() == b"xxx"
    assert repr(state) == repr({name: each for name, each in values(3).items() if name != "stream"})


@pytest.mark.parametrize("saved_raw", [False, True])
@pytest.mark.parametrize("loaded_raw", [False, True])
@pytest.mark.parametrize("names", [["model"], ["model", "teacher"], ["user", "norm"], []])
def test_modules_and_their_state_dicts_stand_in_for_each_other(path, saved_raw, loaded_raw, names):
    def as_dict(models, raw):
        return {name: each.state_dict() if raw else each for name, each in models.items()}

    saved = {name: net(seed) for seed, name in enumerate(names)}
    dcp.save(as_dict(saved, saved_raw) | {"step": 4}, checkpoint_id=path)
    for wanted in (names, names[1:]):
        fresh = {name: net(9) for name in wanted}
        dcp.load(state := as_dict(fresh, loaded_raw) | {"step": 0}, checkpoint_id=path)
        torch.testing.assert_close(
            as_dict(fresh, True), as_dict({name: saved[name] for name in wanted}, True)
        )
        assert state["step"] == 4 and embzarr.verify(path).ok


def test_it_shares_its_checkpoints_with_save_and_load(tmp_path):
    def job(seed):
        optimizer = torch.optim.Adagrad((model := net(seed)).parameters(), 0.1, 0.0, 0.0)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(seed):
            model.user.weight.sum().backward(), optimizer.step(), scheduler.step()
        return {
            "model": model,
            "optim": optimizer,
            "schedule": scheduler,
            "scaler": torch.amp.GradScaler("cpu", 2.0**seed),
        }

    def arguments(state):
        return {
            "model": state["model"],
            "optimizer": state["optim"],
            "scheduler": state["schedule"],
            "state": {"scaler": state["scaler"]},
        }

    dcp.save(job(3), checkpoint_id=tmp_path / "a")
    embzarr.torch.load(tmp_path / "a", **arguments(first := job(0)))
    embzarr.torch.save(tmp_path / "b", **arguments(first), step=3)
    dcp.load(second := job(0) | {"step": 0}, checkpoint_id=tmp_path / "b")
    assert second.pop("step") == 3 and embzarr.open(tmp_path / "a").tables["user"].optimizer.kind == "adagrad"
    for name, each in job(3).items():
        assert repr(second[name].state_dict()) == repr(each.state_dict())


def test_values_that_differ_between_ranks_come_back_to_their_ranks(path):
    def state_of(number):
        return {"rng": torch.full((4,), number), "loader": {"position": number}}

    @on_ranks(2)
    def _():
        dcp.save(state_of(5 + dist.get_rank()), checkpoint_id=path)
        dcp.load(state := state_of(0), checkpoint_id=path)
        torch.testing.assert_close(state, state_of(5 + dist.get_rank()))
        if dist.get_rank():
            dcp.save({"alone": 1}, checkpoint_id=path.with_name("alone"), no_dist=True)

    with pytest.warns(CheckpointWarning, match="loader.position.*now 1 in place of 2"):
        report = dcp.load(state := state_of(0), checkpoint_id=path)
    torch.testing.assert_close(state, state_of(5))
    assert (
        "replicas differed" in str(report.converted)
        and embzarr.open(path.with_name("alone")).state["alone"] == 1
    )


@pytest.mark.parametrize("saver", ["dcp", "embzarr"])
def test_what_does_not_fit_is_refused_and_nothing_changes(path, saver):
    api(saver).save({"a": torch.ones(3), "b": torch.full((3,), 1 / 3), "step": 1}, checkpoint_id=path)
    for extra, message in [
        ({"c": 0}, "the checkpoint has no 'c'"),
        ({"b": torch.zeros(4)}, r"shape \(4,\) and the checkpoint \(3,\)"),
        ({"b": torch.zeros(3).half()}, "pass cast=True"),
    ]:
        with pytest.raises(MismatchError, match=message):
            dcp.load(state := {"a": torch.zeros(3), "step": 0, **extra}, checkpoint_id=path)
        assert not state["a"].any() and not state["step"]
    dcp.load(state := {"a": torch.zeros(3).double(), "b": torch.zeros(3)}, checkpoint_id=path)
    dcp.load(narrow := {"b": torch.zeros(3).half()}, checkpoint_id=path, cast=True)
    assert state["a"].all() and narrow["b"].all()


@pytest.mark.parametrize("saver", ["dcp", "embzarr"])
def test_a_flipped_bit_is_an_error(path, saver):
    api(saver).save({"t": torch.ones(5000)}, checkpoint_id=path)
    flip_bit(max(filter(os.path.isfile, path.rglob("*")), key=os.path.getsize), 9000)
    with pytest.raises(InvalidCheckpointError):
        dcp.load({"t": torch.zeros(5000)}, checkpoint_id=path)


class Pickled:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_is_stored_or_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="'config.a' is a Pickled.*no pickles; use"):
        dcp.save({"config": {"a": Pickled()}}, checkpoint_id="ours")
    api("dcp").save({"config": Pickled(), "kinds": {1, 2}, "step": 3}, checkpoint_id="theirs")
    for name in ("config", "kinds"):
        with pytest.raises(UnsupportedError, match=f"'{name}'.*leave it out of the dict"):
            dcp.load({name: None}, checkpoint_id="theirs")
    dcp.load(state := {"step": 0}, checkpoint_id="theirs")
    assert state == {"step": 3} and os.listdir() == ["theirs"]


def test_arguments_that_cannot_be_honoured_name_their_remedy(path):
    for call, argument, remedy in [
        (dcp.save, "storage_writer", "checkpoint_id="),
        (dcp.load, "storage_reader", "checkpoint_id="),
        (dcp.load, "planner", "rename="),
        (dcp.async_save, "async_stager", "leave it out"),
    ]:
        with pytest.raises(UnsupportedError, match=f"{argument}=; .*{remedy}"):
            call({}, **{argument: object()})
    with pytest.raises(UnsupportedError, match="no FileSystemWriter; .*checkpoint_id="):
        dcp.FileSystemWriter(path)
    dcp.save({"a": 1}, checkpoint_id=path, planner=None, use_collectives=True)


def step_at(path):
    dcp.load(state := {"step": 0, "t": torch.zeros(9)}, checkpoint_id=path)
    assert (state["t"] == state["step"]).all()
    return state["step"]


def save_step(path, step, name="embzarr"):
    api(name).save({"step": step, "t": torch.full((9,), float(step))}, checkpoint_id=path)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_save_replaces_the_checkpoint_at_its_path_and_keeps_other_files(path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("embzarr.storage.syscalls.exchange", lambda *_: False)
    save_step(path, 1, "dcp")
    save_step(path / "optimizer", 7)
    with open(path / "log", "w") as log:
        for step in (2, 3):
            with at("committing", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
                save_step(path, 9)
            assert step_at(path) == step - 1
            save_step(path, step)
            print(step, file=log)
    assert (step_at(path), step_at(path / "optimizer"), (path / "log").read_text()) == (3, 7, "2\n3\n")
    assert (
        os.listdir(path.parent) == [path.name] and not list(path.glob("*.distcp")) and embzarr.verify(path).ok
    )


def test_a_kill_between_two_renames_loses_nothing(path):
    save_step(path, 1)
    (path / "notes").touch()
    path.rename(path.with_name(f".{path.name}.embzarr-replaced"))
    assert step_at(path) == 1
    save_step(path, 2)
    assert step_at(path) == 2 and (path / "notes").exists() and os.listdir(path.parent) == [path.name]


def test_nothing_else_is_replaced(tmp_path, bucket):
    (tmp_path / "mine/state").mkdir(parents=True)
    with embzarr.torch.CheckpointManager(tmp_path / "run", net(0)) as manager:
        manager.save(1)
    save_step(f"{bucket.url}/c", 1)
    for path, message in [
        (tmp_path / "mine", "it has 'state'"),
        (tmp_path / "run/step-1", "CheckpointManager"),
        (f"{bucket.url}/c", "path of its own"),
    ]:
        with pytest.raises(StorageError, match=message):
            save_step(path, 2)
    assert step_at(f"{bucket.url}/c") == 1


def test_a_background_save_is_a_future_of_the_values_at_the_call(path):
    state = {"step": 1, "t": torch.ones(9)}
    future = dcp.async_save(state, checkpoint_id=path)
    state["t"].zero_()
    assert concurrent.futures.wait([future], 30).done == {future} and step_at(path) == 1
    with at("committing", lambda: 1 / 0):
        assert isinstance(dcp.async_save(state, checkpoint_id=path).exception(), ZeroDivisionError)
    assert step_at(path) == 1


@pytest.mark.parametrize("saver", ["dcp", "embzarr"])
def test_the_report_lists_the_saved_values_that_the_dict_has_no_place_for(path, saver):
    words = {"pad": 0, "cat": 1, "rare": {"yak": 2, "gnu": torch.ones(2)}}
    api(saver).save({"words": words, "seen": {"a": 1}, "epoch": 3}, checkpoint_id=path)
    report = dcp.load(state := {"words": {"pad": 9}, "seen": {}}, checkpoint_id=path)
    assert state == {"words": {"pad": 0}, "seen": {"a": 1}}
    assert sorted(note.key for note in report.skipped) == ["epoch", "words.cat", "words.rare"]


def test_rates_that_differed_between_ranks_are_reported_on_another_world_size(path):
    @on_ranks(2)
    def _():
        rank = dist.get_rank()
        dcp.save({"plan": {"param_groups": [{"lr": 0.1 + rank, "params": [f"t{rank}"]}]}}, checkpoint_id=path)

    state = {"plan": {"param_groups": [{"lr": 0.0, "params": [""]}]}}
    with pytest.warns(CheckpointWarning, match="param_groups.0.lr.*all get the first one's") as caught:
        dcp.load(state, checkpoint_id=path)
    assert state["plan"]["param_groups"][0]["lr"] == 0.1 and "params" not in str(caught[-1].message)
