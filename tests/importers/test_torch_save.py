"""Files that `torch.save` wrote."""

import argparse
import datetime
import os
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

import embzarr
from embzarr import import_checkpoint
from embzarr.torch import load
from tests.importers.common import USER, assert_refused
from tests.importers.test_torchrec_models import EVERY_SHARDING, assert_like_live_save
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import on_ranks

WEIGHT = torch.arange(240.0).reshape(60, 4)
WAYS = {
    "default": {},
    "before 1.6": {"_use_new_zipfile_serialization": False},
    "protocol 5": {"pickle_protocol": 5},
    "before 1.6, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


@pytest.fixture(params=WAYS)
def saved(request, tmp_path):
    def saved(value, name="model.pt"):
        torch.save(value, tmp_path / name, **WAYS[request.param])
        return tmp_path / name

    return saved


def test_the_usual_dict(saved, path):
    job = Job([Table("user")], head=True, sharded=False)
    job.optimizer = torch.optim.Adam(job.model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [3])
    job.train([0])
    state = {"epoch": 7, "loss": torch.tensor(0.5), "model": job.model.state_dict()}
    state |= {"optimizer": job.optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    state |= {
        "rng": (random.Random(0).getstate(), np.random.RandomState(0).get_state(), torch.get_rng_state())
    }
    report = import_checkpoint(saved(state), path)
    assert any("keyed by position" in note.text for note in report.notes) and not report.warnings
    fresh = Job([Table("user")], head=True, sharded=False, seed=1)
    metadata = load(path, fresh.model).metadata
    assert_same(fresh.values(), job.values())
    assert (metadata["epoch"], metadata["loss"], metadata["scheduler"]["milestones"]) == (7, 0.5, {3: 1})
    assert metadata["rng"][1][1] == state["rng"][1][1].tolist()
    kept = embzarr.open(path).dense["optimizer:optimizer.state.0"].optimizer.state["exp_avg"]
    np.testing.assert_array_equal(kept, state["optimizer"]["state"][0]["exp_avg"])


def test_an_optimizer_that_knows_its_parameters_names_resumes(tmp_path, path):
    def start(**options):
        job = Job([Table("user")], head=True, sharded=False)
        job.optimizer = torch.optim.AdamW(job.model.named_parameters(), **options)
        return job

    job, resumed = start(lr=0.02).train(range(2)), start()
    torch.save(
        {"state_dict": job.model.state_dict(), "optimizers": [job.optimizer.state_dict()]}, tmp_path / "a"
    )
    assert not import_checkpoint(tmp_path / "a", path).warnings
    resumed.load(path)
    assert_same(resumed.train([2]).values(), job.train([2]).values())


def test_views_types_parameters_and_ties(saved, path):
    flat, marked = torch.arange(1000.0), torch.nn.Parameter(torch.ones(3))
    marked.note = argparse.Namespace()
    dense = {"view": flat[300:340].view(4, 10).T, "repeated": flat[:3].expand(5, 3), "marked": marked}
    dense |= {
        "half": WEIGHT.bfloat16(),
        "flags": WEIGHT > 9,
        "none": torch.ones(0, 2),
        "one": torch.tensor(3),
    }
    table = flat[100:260].view(40, 4)
    import_checkpoint(saved({USER: table, "out.weight": table.detach(), **dense}), path)
    checkpoint = embzarr.open(path)
    np.testing.assert_array_equal(checkpoint.tables["user"].weight, table)
    assert checkpoint.tables["user"].aliases == ("out.weight",) and set(checkpoint.dense) == set(dense)
    for key, tensor in dense.items():
        np.testing.assert_array_equal(checkpoint.dense[key][...], tensor.detach().double())


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (["a", None, "c"], "the id of row 1 is null"),
        (["a", "b", None], "the id of row 2 is null"),
        ([None] * 3, "the id of row 0 is null"),
        (["a", "b"], "2 ids for 3 rows"),
        (torch.arange(2), "2 ids for 3 rows"),
        (torch.arange(4), "4 ids for 3 rows"),
        ([], "0 ids for 3 rows"),
        (None, "no list"),
    ],
)
def test_every_row_needs_its_id(words, fault, cli, tmp_path, path):
    torch.save({"words": words, "vectors": WEIGHT[:3]}, source := tmp_path / "a.pt")
    assert_refused(cli("import", source, path, "--ids", "words"), path, 1, fault)


@pytest.mark.parametrize(
    "option", [{"lr": "0.1"}, {"step": "7"}, {"ids": ["a"]}, {"tables": [0]}, {"skip": "a,b"}, {"name": 5}]
)
def test_python_values_are_not_parsed_as_text(option, tmp_path, path):
    torch.save({"-": WEIGHT, "a,b": WEIGHT + 1, "0:2": torch.arange(60)}, source := tmp_path / "a.pt")
    with pytest.raises(embzarr.UsageError, match=next(iter(option))):
        import_checkpoint(source, path, **{"tables": ["-"]} | option)
    import_checkpoint(source, path, tables=["-", "a,b"], ids="0:2")
    assert set(embzarr.open(path).tables) == {"-", "a,b"}


def test_a_bare_tensor_and_a_list_of_ids(saved, tmp_path):
    import_checkpoint(saved(WEIGHT, "items.pth"), tmp_path / "bare")
    np.testing.assert_array_equal(embzarr.open(tmp_path / "bare").tables["items"].weight, WEIGHT)
    import_checkpoint(saved({"words": ["a", "b"], "vectors": WEIGHT[:2]}), tmp_path / "named", ids="words")
    assert embzarr.open(tmp_path / "named").tables["vectors"].rows_of(["b"]).tolist() == [1]


class Nested:
    class Config:
        __slots__ = ("a",)

        def __new__(cls, *, a=None):
            return super().__new__(cls)

        def __getnewargs_ex__(self):
            return (), {"a": 1}


def test_unknown_objects_are_never_run_and_can_be_left_out(saved, cli, tmp_path, path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    loop = argparse.Namespace()
    loop.itself = loop
    objects = {"code": MakesAFolder(), "loop": loop, "nested": Nested.Config(), "layer": torch.nn.ReLU()}
    objects |= {"day": datetime.date(2020, 1, 1), "odd": (frozenset([1]), bytearray(b"a"), 1j, range(3))}
    objects |= {"inside": argparse.Namespace(tensor=torch.ones(9)), "sparse": WEIGHT.to_sparse()}
    source = saved({"extra": objects, "model": {USER: WEIGHT}, "epoch": 2})
    assert_refused(cli("import", source, path), path, 3, "model.pt", "'extra.code'", ".mkdir", "--skip")
    for flag, name in [("--skip", "extra"), ("--table", "user")]:
        assert cli("import", source, tmp_path / name, flag, name).status == 0
        np.testing.assert_array_equal(embzarr.open(tmp_path / name).tables["user"].weight, WEIGHT)
    assert embzarr.open(tmp_path / "extra").metadata == {"epoch": 2}
    assert not (tmp_path / "ran").exists()


def test_what_is_not_a_state_dict(cli, tmp_path, path):
    torch.save(torch.nn.Embedding(2, 2), source := tmp_path / "a.pt")
    assert_refused(cli("import", source, path), path, 3, "Embedding", "state_dict()")
    source.write_bytes(pickle.dumps({USER: WEIGHT}))
    assert_refused(cli("import", source, path), path, 3, "torch.save did not write")
    loop = {}
    loop["a"] = loop["b"] = loop
    torch.save(loop, source)
    assert_refused(cli("import", source, path), path, 3, "contains itself")
    torch.save({}, source)
    assert_refused(cli("import", source, path), path, 2, "empty")


def test_a_file_that_is_cut_off(saved, cli, path):
    data = (source := saved({USER: WEIGHT, "b": torch.ones(3)})).read_bytes()
    for length in [*range(0, len(data), 41), len(data) - 1]:
        source.write_bytes(data[:length])
        assert_refused(cli("import", source, path), path, 1, "model.pt")


def test_a_changed_byte_never_gives_a_traceback(saved, cli, tmp_path):
    data = (source := saved({"m": {USER: WEIGHT[:2].clone()}, "x": [np.ones(2), {1: "a"}]})).read_bytes()
    seeded, statuses = random.Random(0), set()
    for place in seeded.sample(range(len(data)), 60):
        source.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        statuses.add(status := cli("import", source, tmp_path / str(place)).status)
        assert (tmp_path / str(place)).exists() == (status == 0)
    assert 1 in statuses


def test_a_changed_value_fails_its_crc(cli, tmp_path, path):
    torch.save({USER: WEIGHT[:30], "rest": WEIGHT[30:]}, source := tmp_path / "a.pt")
    source.write_bytes(source.read_bytes().replace(WEIGHT[40].numpy().tobytes(), bytes(16)))
    assert_refused(cli("import", source, path), path, 1, "a.pt", "CRC")


def save_ranks(job, folder):
    job.optimizer.save_param_groups(True)
    folder.mkdir(exist_ok=True)
    state = {
        "model": job.model.state_dict(),
        "optimizer": job.optimizer.state_dict(),
        "seen": dist.get_rank(),
    }
    torch.save(state, folder / f"part-{9 - dist.get_rank()}.pt")  # the names do not tell the ranks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_the_ranks_files_are_put_together(kind, cli, tmp_path, path):
    tables = [*EVERY_SHARDING, Table("local", rows=12, kernel="dense")]

    @on_ranks(4)
    def _():
        save_ranks(Job(tables, kind).train(range(2)).save(tmp_path / "live"), tmp_path / "ranks")

    report = import_checkpoint(tmp_path / "ranks", path)
    records, _ = assert_like_live_save(path, tmp_path / "live")
    assert not report.warnings and {record.hyperparameters["lr"] for record in records.values()} == {0.1}
    assert embzarr.open(path).metadata["seen"] == {"by_rank": {0: 0, 1: 1, 2: 2, 3: 3}}
    assert cli("import", *(tmp_path / "ranks").iterdir(), tmp_path / "listed").status == 0
    assert_like_live_save(tmp_path / "listed", tmp_path / "live")


@pytest.mark.slow
def test_ranks_that_are_missing_repeated_or_from_another_save(cli, tmp_path, path):
    ranks = tmp_path / "ranks"

    @on_ranks(2)
    def _():
        save_ranks(Job([Table("user"), Table("first", "table_wise", ranks=[0])]), ranks)
        save_ranks(Job([Table("user", lengths=[3, 10])]), tmp_path / "other")
        save_ranks(Job([Table("user")], dtensor=True), tmp_path / "dtensor")

    zero, one = ranks / "part-9.pt", ranks / "part-8.pt"
    assert_refused(cli("import", zero, path), path, 1, "no file of rank 1 (of 2)", USER)
    assert_refused(cli("import", one, path), path, 1, "no file of rank 0 (of 2)")
    assert (
        "note: 'part-9.pt': there is no file of rank 1"
        in cli("import", zero, tmp_path / "a", "--table", "first").err
    )
    other = tmp_path / "other/part-8.pt"
    assert_refused(cli("import", zero, other, path, "--table", "user"), path, 1, "all from one save")
    assert_refused(cli("import", tmp_path / "dtensor/part-9.pt", path), path, 3, "DTensor")
    shutil.copy(one, ranks / "old.pt")
    assert_refused(cli("import", ranks, path), path, 2, "rank 1 wrote both", "old.pt")
    torch.save({USER: WEIGHT}, ranks / "old.pt")
    assert_refused(cli("import", ranks, path), path, 2, "old.pt", "no ShardedTensor")


def test_a_list_with_a_plain_value_before_its_state_dict(tmp_path, path):
    torch.save([5, {"head.weight": torch.ones(2, 3), "head.bias": torch.ones(2)}], tmp_path / "model.pt")
    embzarr.import_checkpoint(tmp_path / "model.pt", path)
    checkpoint = embzarr.open(path)
    assert (checkpoint.metadata, sorted(checkpoint.dense)) == ({0: 5}, ["head.bias", "head.weight"])
