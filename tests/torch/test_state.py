"""`state=`, `rank_state=`, `rng=`, `skip=` and prefixes in `rename=`."""

import json
import logging
import random
from collections import Counter, OrderedDict
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.optim.swa_utils import AveragedModel

import embzarr
from embzarr import CheckpointError, CheckpointWarning, InvalidCheckpointError, MismatchError, UsageError
from embzarr.torch import async_save, load, save
from tests.support.ranks import on_ranks, run
from tests.support.state import Holder, assert_identical

pytestmark = pytest.mark.stack

NOTHING = nn.Module()
ARRAYS = arrays(
    st.sampled_from(["bool", "int8", "uint32", "int64", "float16", "float64"]),
    array_shapes(min_dims=0, min_side=0, max_side=3),
)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.floats(width=32).map(np.float32),
    st.integers(0, 2**64 - 1).map(np.uint64),
    ARRAYS,
    ARRAYS.map(np.transpose),
    ARRAYS.map(torch.from_numpy),
    ARRAYS.map(lambda values: torch.from_numpy(values).bfloat16()),
)
KEYS = st.one_of(
    st.integers(0, 2), st.sampled_from(["0", "1", "$tensor", "a/b", "..", ""]), st.just((1, "a"))
)
VALUES = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        st.lists(parts),
        st.lists(parts).map(tuple),
        *(st.dictionaries(KEYS, parts).map(kind) for kind in (dict, OrderedDict, Counter)),
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(value=VALUES)
def test_any_value_comes_back_with_its_types(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("value") / "c"
    save(path, NOTHING, state={"a": Holder(value)}, rank_state={"b": Holder(value)})
    assert embzarr.verify(path).problems == []
    report = load(path, NOTHING, state={"a": (a := Holder())}, rank_state={"b": (b := Holder())})
    for found in (a.value, b.value, report.rank_state["b"][0]):
        assert_identical(found, value)


@pytest.mark.parametrize("argument", ["state", "rank_state"])
@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"x": Holder({"at": [1, {2}]})}, r"'x'\['at'\]\[1\] is a set, and a checkpoint holds no pickles"),
        ({"x": Holder(np.array(["a"], object))}, "no object type"),
        ({"x": Holder({b"k": 1})}, "a key of"),
        ({"x": {"epoch": 1}}, "lacks state_dict"),
        ({":rng": Holder()}, "must not be empty or start with"),
        ([Holder()], "must be a dict from names"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_place(path, argument, objects, message):
    with pytest.raises(CheckpointError, match=message):
        save(path, NOTHING, **{argument: objects})
    assert not list(path.parent.iterdir())


def test_a_background_save_holds_the_state_at_the_call(path):
    value = {"tensor": torch.ones(3), "array": np.ones(3), "list": [1]}
    pending = async_save(path, NOTHING, state={"a": Holder(value)}, rank_state={"b": Holder(value)})
    value["tensor"].zero_(), value["array"].fill(0), value["list"].clear()
    pending.result()
    checkpoint = embzarr.open(path)
    for found in (checkpoint.state["a"], checkpoint.rank_state["b"][0]):
        assert [np.asarray(part).tolist() for part in found.values()] == [[1, 1, 1], [1, 1, 1], [1]]


def test_state_that_is_not_asked_for_is_reported_and_state_that_is_missing_is_refused(path):
    save(path, model := nn.Linear(2, 2), state={"scaler": torch.amp.GradScaler("cpu", 8.0)}, rng=True)
    assert list(embzarr.open(path).dense) == ["weight", "bias"]
    assert load(path, model).skipped == [("scaler", "not asked for"), (":rng", "not asked for")]
    wanted = {"scaler": torch.amp.GradScaler("cpu"), "ema": Holder(1)}
    with pytest.raises(MismatchError, match=r"no state for 'ema' \(it has 'scaler', rng=True\)"):
        load(path, model, state=wanted)
    assert load(path, model, state=wanted, strict=False).initialised == [("ema", "not in the checkpoint")]
    assert (wanted["scaler"].get_scale(), wanted["ema"].value) == (8, 1)


def test_an_ema_of_another_shape_is_refused_before_the_model_is_touched(path):
    save(path, nn.Linear(2, 2), state={"ema": AveragedModel(nn.Linear(2, 2))})
    before = (model := nn.Linear(2, 2)).weight.clone()
    with pytest.raises(MismatchError, match=r"'ema'.*module\.(weight|bias)"):
        load(path, model, state={"ema": AveragedModel(nn.Linear(2, 3))})
    assert torch.equal(model.weight, before)


def test_a_sharded_ema_and_a_second_optimizer_move_to_another_world_size(path):
    def build(seed):
        torch.manual_seed(seed)
        model, ema = nn.Linear(5, 7), nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
        if dist.is_initialized():
            ema[1].running_mean += dist.get_rank()
            for each in (model, ema):
                fully_shard(each, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        state = {"ema": ema, "second": torch.optim.Adam(model.parameters(), lr=0.1 + seed)}
        return model, torch.optim.SGD(model.parameters(), lr=0.1), state

    def train(model, state):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().square()
        state["second"].step()
        tensors = [*model.state_dict().values(), *state["ema"].state_dict().values()]
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]

    def start():
        model, optimizer, state = build(0)
        train(model, state)
        save(path, model, optimizer, state=state)
        return train(model, state)

    def resume():
        model, optimizer, state = build(1)
        load(path, model, optimizer, state=state)
        return train(model, state)

    expected = run(2, start)[0]
    for found in (*run(3, resume), resume()):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "make", [lambda rank: rank, lambda rank: torch.tensor(rank), lambda rank: bytes(rank)]
)
def test_shared_state_that_differs_between_ranks_is_refused(path, make):
    @on_ranks(2)
    def _():
        with pytest.raises(UsageError, match=r"loader.*rank_state="):
            save(path, NOTHING, state={"loader": Holder({"at": make(dist.get_rank())})})


def draw():
    return random.random(), np.random.normal(), torch.rand(1).item()


def test_each_rank_gets_its_own_state_back_and_another_world_size_gets_a_warning(path):
    def position(rank):
        return {"at": rank, "order": torch.arange(1000 * rank)}

    @on_ranks(3)
    def _():
        rank = dist.get_rank()
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank), draw()
        save(path, NOTHING, rank_state={"loader": Holder(position(rank))}, rng=True)
        expected = draw()
        load(path, NOTHING, rank_state={"loader": (loader := Holder())}, rng=True)
        assert draw() == expected
        assert_identical(loader.value, position(rank))

    @on_ranks(2)
    def _():
        before = torch.get_rng_state()
        with pytest.warns(CheckpointWarning, match="world size has changed from 3 to 2") as said:
            report = load(path, NOTHING, rank_state={"loader": (loader := Holder("mine"))}, rng=True)
        assert (len(said), loader.value) == (2, "mine") and torch.equal(torch.get_rng_state(), before)
        assert_identical(list(report.rank_state["loader"]), [position(rank) for rank in range(3)])

    assert embzarr.open(path).rank_state["loader"][-1]["order"].tolist() == list(range(2000))
    assert len(list(path.glob("state/*/value/c*"))) == 2, "the ranks share each name's file"


def test_the_commands_know_the_state(tmp_path, cli):
    def saved(name, weight=1.0, decay=0.5, at=3):
        state = {"ema": Holder({"weight": torch.full((4, 2), weight), "decay": decay})}
        save(tmp_path / name, nn.Module(), state=state, rank_state={"loader": Holder({"at": np.array(at)})})
        return tmp_path / name

    before, path = datetime.now(UTC), saved("a")
    checkpoint = embzarr.open(path)
    assert before <= checkpoint.created <= datetime.now(UTC)
    assert checkpoint.writer == f"embzarr {embzarr.__version__}"
    assert [
        (each["name"], each["ranks"]) for each in json.loads(cli("info", "--json", path).out)["state"]
    ] == [
        ("ema", None),
        ("loader", 1),
    ]
    assert "state: ema" in cli("info", path).out
    assert cli("archive", path, tmp_path / "copy").status == cli("diff", path, tmp_path / "copy").status == 0
    assert embzarr.open(tmp_path / "copy").source.save_id == checkpoint.save_id
    assert "state/zarr.json" in (tmp_path / "copy/SHA256SUMS").read_text()
    assert cli("archive", "--weights-only", path, tmp_path / "bare").status == 0
    assert not embzarr.open(tmp_path / "bare").state
    for name, value, text in [
        ("weight", 2.0, "4 of 4 rows"),
        ("decay", 0.9, "state differs"),
        ("at", 4, "1 of 1 ranks"),
    ]:
        result = cli("diff", path, other := saved(name, **{name: value}))
        assert result.status == 1 and text in result.out
        assert cli("diff", "--weights-only", path, other).status == 0

    for file in path.glob("state/*/value/c*"):
        file.write_bytes(b"\xff" + file.read_bytes()[1:])
    assert [problem.rule for problem in embzarr.verify(path).problems] == ["chunk-crc"] * 2
    with pytest.raises(InvalidCheckpointError, match="chunk-crc"):
        load(path, NOTHING, state={"ema": Holder()})


def heads(tasks, **more):
    model = nn.ModuleDict({"trunk": nn.Linear(4, 4), "head": nn.Linear(4, tasks), **more})
    return model, torch.optim.Adam(model.parameters())


def test_skip_leaves_out_keys_on_either_side(tmp_path):
    old = heads(1, odd=nn.Linear(1, 1, dtype=torch.complex64), gone=nn.Linear(1, 1))
    save(tmp_path / "c", *old, skip=["odd", "g*.bias"])
    assert list(embzarr.open(tmp_path / "c").dense) == [
        "trunk.weight",
        "trunk.bias",
        "head.weight",
        "head.bias",
        "gone.weight",
    ]
    new = heads(3, added=nn.Linear(1, 1))
    before = new[0].head.weight.clone()
    report = load(tmp_path / "c", *new, skip=["head", "gone", "added"])
    assert report.loaded == ["trunk.weight", "trunk.bias"]
    assert torch.equal(new[0].trunk.weight, old[0].trunk.weight) and torch.equal(new[0].head.weight, before)
    for call, name in ((save, "d"), (load, "c")):
        with pytest.raises(UsageError, match="'hed' matches none"):
            call(tmp_path / name, *new, skip="hed")


def test_skipping_one_key_of_a_tied_weight_keeps_the_other(path):
    model, _ = heads(4)
    model.head.weight = model.trunk.weight
    save(path, model, torch.optim.Adam(model.parameters()), skip=["trunk"])
    assert embzarr.open(path).dense["head.weight"].optimizer.kind == "adam"


@pytest.mark.parametrize(
    ("wrap", "rename"),
    [
        (lambda m: nn.ModuleDict({"net": m}), {"": "net."}),
        (lambda m: nn.ModuleDict({"body": m.trunk, "head": m.head}), {"trunk.": "body."}),
        (lambda m: nn.ModuleDict({"head": m.trunk, "trunk": m.head}), {"trunk.": "head.", "head.": "trunk."}),
    ],
)
def test_rename_takes_prefixes(path, wrap, rename):
    save(path, source := heads(1)[0])
    load(path, wrap(target := heads(1)[0]), rename=rename)
    assert_identical(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("rename", "message"),
    [({"trunk.": "body"}, "only one is a prefix"), ({"x.": "y."}, "no saved key starts")],
)
def test_a_wrong_prefix_is_refused(path, rename, message):
    save(path, model := heads(1)[0])
    with pytest.raises(UsageError, match=message):
        load(path, model, rename=rename)


def test_a_save_with_no_optimizer_says_so(tmp_path, caplog):
    model, optimizer = heads(1)
    with caplog.at_level(logging.WARNING, "embzarr"):
        save(tmp_path / "a", model, optimizer)
        save(tmp_path / "b", nn.Linear(1, 1).requires_grad_(False))
        assert not caplog.text
        save(tmp_path / "c", model)
    assert "no optimizer was given" in caplog.text and "trunk.weight" in caplog.text
