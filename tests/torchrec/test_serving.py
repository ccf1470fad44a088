"""Train, then serve: quantized models filled straight from a checkpoint."""

import itertools
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from torchrec.distributed import sharding_plan
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS

import embzarr
from embzarr import MismatchError, UnsupportedError
from embzarr.cli import main
from embzarr.torchrec import load, save
from tests.support.ranks import on_ranks
from tests.support.serving import awkward_rows

pytestmark = pytest.mark.stack

ROWS, DIM = 300, 64
TYPES = {8: torch.qint8, 4: torch.quint4x2, 2: torch.quint2x4, 16: torch.float16}
PLANS = {
    "table_wise": lambda: sharding_plan.table_wise(1),
    "row_wise": lambda: sharding_plan.row_wise(),
    "column_wise": lambda: sharding_plan.column_wise([1, 0]),
}


class Net(nn.Module):
    def __init__(self, sequence, values=None, rows=ROWS):
        super().__init__()
        config, collection = (
            (torchrec.EmbeddingConfig, torchrec.EmbeddingCollection)
            if sequence
            else (torchrec.EmbeddingBagConfig, torchrec.EmbeddingBagCollection)
        )
        self.sparse = collection([config(rows, DIM, name, feature_names=[name]) for name in "ab"])
        for sign, weight in zip((1, -1), self.sparse.parameters(), strict=True):
            if values is not None:
                weight.data = torch.from_numpy(values) * sign


def quantized(model, bits):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return quantize_inference_model(model, quantization_dtype=TYPES[bits])


def serving_model(sequence, bits, plan):
    model = Net(sequence)
    setattr(model.sparse, MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, bool(plan) and bits != 16)
    model = quantized(model, bits)
    if plan:
        set_propogate_device(True)
        kind = QuantEmbeddingCollectionSharder if sequence else QuantEmbeddingBagCollectionSharder
        sharder = kind(fused_params={"__register_quant_state_dict_split_scale_bias": bits != 16})
        per_table = {name: PLANS[plan]() for name in "ab"}
        tables = sharding_plan.construct_module_sharding_plan(model.sparse, per_table, sharder, 2, 2, "cpu")
        for table in tables.values():
            table.compute_kernel = "quant"
        model, _ = shard_quant_model(
            model, 2, "cpu", "cpu", [sharder], sharding_plan=ShardingPlan({"sparse": tables})
        )
    return model


def served(model):
    ids = torch.arange(ROWS, dtype=torch.int32).repeat(2)
    found = model.sparse(torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=torch.ones_like(ids)))
    return np.stack([(f if torch.is_tensor(f := found[name]) else f.values()).numpy() for name in "ab"])


# TorchRec has no column-wise quantized EmbeddingCollection on CPU, and shards float16 only table-wise.
CASES = [
    (bits, sequence, plan)
    for bits, sequence, plan in itertools.product(TYPES, [False, True], [None, *PLANS])
    if (sequence, plan) != (True, "column_wise") and (bits != 16 or plan in (None, "table_wise"))
]


@pytest.mark.parametrize(("bits", "sequence", "plan"), CASES)
def test_the_output_is_that_of_quantizing_the_whole_model(tmp_path, bits, sequence, plan):
    values = awkward_rows(ROWS, DIM, overflow=False)
    save(tmp_path / "float", trained := Net(sequence, values))
    expected = served(quantized(trained, bits))
    sources = ["float"]
    if bits != 16:
        assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "small"), "--bits", str(bits)]) == 0
        np.testing.assert_array_equal(embzarr.open(tmp_path / "small").tables["a"].weight, expected[0])
        sources.append("small")
    for source in sources:
        load(tmp_path / source, model := serving_model(sequence, bits, plan))
        np.testing.assert_array_equal(served(model), expected)


@pytest.mark.parametrize("value", [-1e5, float("nan")])
@pytest.mark.parametrize("bits", TYPES)
def test_a_row_that_would_be_served_as_nan_is_an_error_and_is_never_served(tmp_path, bits, value):
    values = np.ones((ROWS, DIM), np.float32)
    embzarr.write(tmp_path / "good", {"a": values, "b": values})
    values[7, 0] = value
    embzarr.write(tmp_path / "bad", {"a": values, "b": np.ones_like(values)})
    load(tmp_path / "good", model := serving_model(False, bits, None))
    with pytest.raises(embzarr.CheckpointError, match="row 7 .* served as NaN"):
        load(tmp_path / "bad", model)
    assert np.isfinite(served(model)).all()


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_quantize_refuses_rows_that_overflow(tmp_path, bits, capsys):
    save(tmp_path / "float", Net(False, awkward_rows(ROWS, DIM)))
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "small"), "--bits", str(bits)]) == 3
    assert "too large for the encoding" in capsys.readouterr().err and not (tmp_path / "small").exists()


def test_under_a_process_group_each_rank_fills_its_own_copy(path):
    save(path, trained := Net(False, awkward_rows(ROWS, DIM, overflow=False)))

    @on_ranks(2)
    def outputs():
        model = serving_model(False, 4, "row_wise")
        assert "quantized to 4 bits" in str(load(path, model))
        return served(model)

    np.testing.assert_array_equal(outputs, [served(quantized(trained, 4))] * 2)


def test_the_float_table_is_never_in_memory(path):
    rows = 2**19
    embzarr.write(path, dict.fromkeys("ab", np.broadcast_to(np.arange(DIM, dtype=np.float32), (rows, DIM))))
    model = quantized(Net(False, rows=rows), 8)
    tracemalloc.start()
    load(path, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * DIM * 4 / 3
    assert served(model)[0, 0, -1] == pytest.approx(DIM - 1, abs=0.2)


def test_other_precisions_need_a_cast_and_saving_is_refused(tmp_path, capsys):
    values = np.random.default_rng(0).random((ROWS, DIM), np.float32)
    save(tmp_path / "float", Net(False, values))
    main(["quantize", str(tmp_path / "float"), str(tmp_path / "small"), "--bits", "8"])
    error = np.abs(embzarr.open(tmp_path / "small").tables["a"].weight[:] - values).max()
    out = capsys.readouterr().out
    assert f"{error:.3g}" in out and "150.0 KiB to 39.8 KiB, 73% saved" in out
    for model in (serving_model(False, 4, None), Net(False)):
        with pytest.raises(MismatchError, match=r"saved in 8 bits.*cast=True"):
            load(tmp_path / "small", model)
        assert "dequantized from 8 bits" in str(load(tmp_path / "small", model, cast=True))
    np.testing.assert_allclose(model.sparse.embedding_bags["a"].weight.detach(), values, atol=error)
    with pytest.raises(UnsupportedError, match="embzarr quantize"):
        save(tmp_path / "again", serving_model(False, 8, None))
