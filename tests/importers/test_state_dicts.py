"""What becomes of each part of a state dict, and what the options do."""

import argparse
import collections
import pathlib
import shutil

import numpy as np
import pytest
import torch
import torchrec
from torchrec.quant import EmbeddingBagCollection as QuantizedCollection

import embzarr
from embzarr.torchrec import load
from tests.importers.common import USER, assert_refused
from tests.importers.sources import TOOLS, save_with

WEIGHT = torch.arange(24.0).reshape(6, 4)
ROW_WISE = {"state": {USER: {"user.momentum1": torch.arange(6.0)}}}


@pytest.fixture(params=TOOLS)
def run(request, cli, tmp_path, path):
    """Save a state dict and import it."""

    def run(state, *flags):
        source = tmp_path / "source"
        return cli(
            "import", source if source.exists() else save_with(request.param, state, source), path, *flags
        )

    run.tool = request.param
    return run


def test_dense_tensors_of_every_type_and_layout(run, path):
    types = (torch.bool, torch.int8, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64)
    dense = {str(dtype): torch.arange(6).reshape(2, 3).to(dtype) for dtype in types}
    dense |= {"state": torch.tensor(7), "transposed": WEIGHT.T, "view": WEIGHT[1:5:2, 1:]}
    dense |= {
        "empty": torch.zeros(0, 3) if run.tool == "dcp" else torch.zeros(0),
        "wide": torch.arange(600_002.0).reshape(2, 1, -1),
    }
    assert run({"m": {USER: WEIGHT, **dense}}).status == 0
    saved = embzarr.open(path).dense
    assert set(saved) == set(dense)
    for key, tensor in dense.items():
        np.testing.assert_array_equal(saved[key].value[...], tensor.double().numpy())


def test_plain_values_become_metadata(run, path):
    values = {
        "epoch": 3,
        "name": "a/b%",
        "best": float("inf"),
        "none": None,
        "pair": (0.5, "x"),
        "big": 2**70,
    }
    values |= {"list": [1, {"on": True}], "a/b": {"c": 1.5}}
    special = {"loss": torch.tensor(0.5), "lr": np.float64(0.25), "raw": b"\xff", "at": pathlib.Path("/a/b")}
    special |= {"in": (collections.Counter(a=2), torch.ones(2), torch.Size([1]), {3}, torch.float16)}
    result = run({"m": {USER: WEIGHT}, "run": {"state": values, "special": special}}, "--step", 9)
    assert "'run.special'" in result.err and "kept in metadata" in result.err
    checkpoint = embzarr.open(path)
    converted = {"loss": 0.5, "lr": 0.25, "raw": {"bytes_hex": "ff"}, "at": "/a/b"}
    converted["in"] = ({"a": 2}, [1.0, 1.0], (1,), [3], "torch.float16")
    assert checkpoint.metadata == {"run": {"state": values, "special": converted}}
    assert (checkpoint.step, len(checkpoint.dense)) == (9, 0)


def test_extra_state_reaches_its_module(run, path):
    class Model(torch.nn.Module):
        def __init__(self, seen):
            super().__init__()
            self.embeddings, self.seen = torch.nn.ModuleDict({"t": torch.nn.Embedding(3, 2)}), seen

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    assert run({"m": Model({"ids": [1, 2], "count": 2}).state_dict()}).status == 0
    load(path, model := Model(None))
    assert model.seen == {"ids": [1, 2], "count": 2}


def test_wrapper_prefixes_go_and_optimizer_names_still_pair(run, path):
    model = {f"module._orig_mod.{USER}": WEIGHT, "module.a._checkpoint_wrapped_module.b": torch.ones(2)}
    state = {"embedding_bags.user.weight": ROW_WISE["state"][USER], "dense.a.b": {"sum": torch.ones(2)}}
    assert "by the ending of its name" in run({"state": model, "o": {"state": state}}).err
    checkpoint = embzarr.open(path)
    assert checkpoint.tables[USER].optimizer.kind == "rowwise_adagrad"
    assert checkpoint.dense["a.b"].optimizer.kind == "adagrad"


def test_state_keyed_by_position_is_kept_for_the_load_to_match(run, path):
    parameter = torch.nn.Parameter(WEIGHT.clone())
    optimizer = torch.optim.Adagrad([parameter], lr=0.5, initial_accumulator_value=2)
    state = {"m": {USER: WEIGHT}, "o": optimizer.state_dict()}
    assert_refused(run(state, "--optimizer", "adagrad"), path, 2, "leave out optimizer=", "--optimizer")
    assert_refused(run(state, "--lr", 0.1), path, 2, "leave out lr=", "--lr")
    err = run(state).err
    assert "keyed by position" in err and "warning" not in err and "--optimizer" not in err
    checkpoint = embzarr.open(path)
    assert checkpoint.tables["user"].optimizer is None
    assert (checkpoint.dense["optimizer:o.state.0"].optimizer.state["sum"][:] == 2).all()
    assert checkpoint.metadata["o"]["param_groups"][0]["lr"] == 0.5


def test_a_second_model_is_kept_or_skipped(run, cli, tmp_path, path):
    state = {"m": {USER: WEIGHT}, "twin": {USER: WEIGHT * 2}, "head": {"bias": torch.ones(2)}, "o": ROW_WISE}
    assert_refused(run(state), path, 3, "names no single tensor", f"--skip o.state.{USER}")
    result = run(state, "--skip", f"o.state.{USER}")
    assert "several state dicts" in result.err and embzarr.open(path).state["head"]["bias"][:].tolist() == [
        1,
        1,
    ]
    assert set(embzarr.open(path).tables) == {f"m.{USER}", f"twin.{USER}"}
    assert "left out by skip=" in cli("import", tmp_path / "source", tmp_path / "one", "--skip", "twin").err
    assert embzarr.open(tmp_path / "one").tables[USER].optimizer.kind == "rowwise_adagrad"


def test_a_tensor_that_is_skipped_takes_its_optimizer_state_along(run, path):
    state = {"m": {USER: WEIGHT, "head.w": WEIGHT + 1}, "o": {"state": {"head.w": {"sum": WEIGHT + 2}}}}
    assert "as skip= left out its tensor" in run(state, "--skip", "m.head").err
    assert not embzarr.open(path).dense


def test_recorded_values_win_and_flags_are_for_tables_only(run, path):
    state = {key: {"sum": torch.ones(6, 4).half(), "step": torch.tensor(5.0)} for key in (USER, "w")}
    flags = ("--optimizer", "adam", "--lr", 0.5, "--step", 7)
    result = run({"m": {USER: WEIGHT.half(), "w": WEIGHT.half()}, "o": {"state": state}}, *flags)
    assert "optimizer='adam' was ignored" in result.err and "step=7 was ignored" in result.err
    assert "dense layers in its parameter group" in result.err
    table, dense = embzarr.open(path).tables["user"].optimizer, embzarr.open(path).dense["w"].optimizer
    assert (table.kind, table.step, table.hyperparameters["lr"]) == ("adagrad", 5, 0.5)
    assert dense.hyperparameters["lr"] is None
    assert (table.state["sum"][:].dtype, dense.state["sum"][:].dtype) == (np.float32, np.float16)
    assert (table.state["sum"][:] == 1).all()


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        (
            "sparse._managed_collision_collection._managed_collision_modules.x._mch_counts",
            "managed-collision",
        ),
        ("apart._managed_collision_modules.user._hash_zch_identities", "managed-collision"),
        ("sparse._itep_module.user_itp_address_lookup", "ITEP"),
        ("sparse.embedding_bags.user.weight_id", "virtual and SSD"),
        ("sparse.embedding_bags.user.weight_qscale", "quantized"),
        (USER, "quantized"),
    ],
)
def test_special_tables_are_refused_by_name(beside, named, run, path):
    state = {"m": {USER: WEIGHT, "plain.embeddings.shop.weight": WEIGHT} | {beside: WEIGHT.to(torch.uint8)}}
    for flags in ((), ("--weights-only",), ("--table", "user")):
        assert_refused(run(state, *flags), path, 3, named, USER)
    assert run(state, "--table", "shop").status == 0
    assert list(embzarr.open(path).tables) == ["plain.embeddings.shop.weight"]


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"config": argparse.Namespace()}, "argparse.Namespace"),
        ({"phases": torch.ones(2, dtype=torch.complex64)}, "complex64"),
        ({"state": {USER: {"user.momentum1": torch.ones(6), "user.sparse_ema": WEIGHT}}}, "sparse_ema"),
    ],
)
def test_what_is_unsupported_is_named_and_can_be_skipped(part, named, run, path):
    state = {"m": {USER: WEIGHT}, "x": part}
    assert_refused(run(state), path, 3, named)
    assert run(state, "--skip", "x").status == 0


def test_state_of_another_shape_than_its_table(run, path):
    state = {"m": {USER: WEIGHT}, "o": {"state": {USER: {"user.momentum1": torch.ones(5)}}}}
    assert_refused(run(state), path, 1, "(5,)", "--weights-only")


@pytest.mark.parametrize("given", ["adam", "sgd", "rowwise_adagrad"])
def test_flags_describe_only_the_tables_that_they_fit(given, run, path):
    names = {"adam": "copy", "rowwise_adagrad": "user", "sgd": "plain"}
    model = {f"sparse.embedding_bags.{name}.weight": WEIGHT for name in names.values()}
    moments = {"sparse.embedding_bags.copy.weight": {"exp_avg": WEIGHT, "exp_avg_sq": WEIGHT}}
    state = {"m": model, "o": {"state": ROW_WISE["state"] | moments}}
    assert "was ignored" in run(state, "--optimizer", given, "--lr", 0.5).err
    for kind, name in names.items():
        optimizer = embzarr.open(path).tables[name].optimizer
        if kind == "sgd" and given != kind:
            assert optimizer is None
        else:
            assert (optimizer.kind, optimizer.hyperparameters["lr"]) == (kind, 0.5 if kind == given else None)


def test_a_real_quantized_module_is_refused(run, path):
    config = torchrec.EmbeddingBagConfig(8, 16, "t", torchrec.DataType.INT8, feature_names=["f"])
    module = QuantizedCollection([config], is_weighted=False, device=torch.device("cpu"))
    assert_refused(run({"m": module.state_dict()}), path, 3, "quantized")


def test_a_source_with_no_table_is_imported_whole_and_its_largest_matrix_pointed_out(run, path):
    model = {"small": torch.ones(2, 2), "ids": torch.ones(90, 9).long(), "my big": torch.ones(1200, 2)}
    state = {"m": model | {"bias": torch.ones(5000)}}
    assert "--as-table 'my big'" in run(state).err
    assert set(embzarr.open(path).dense) == {*model, "bias"}
    shutil.rmtree(path)
    assert_refused(run(state, "--as-table", "bias"), path, 2, "matches none of the matrices", "'m.small'")
    assert run(state, "--table", "m.my big").status == 0
