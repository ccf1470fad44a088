"""The test vectors against the script that makes them, and against real optimizers."""

import runpy
from itertools import pairwise

import numpy as np
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from embzarr.format.optimizer import KINDS, block_mean
from embzarr.torch.adapters.torchrec.managed_collision import owners
from tests.conformance.vectors import FOLDER, UPDATES, assert_close, published, whole_gradient

IN_TORCH = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "adam": torch.optim.Adam,
}
ON_CPU = {"sgd": "EXACT_SGD", "adagrad": "EXACT_ADAGRAD", "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD"}
MODES = {"none": "NONE", "l2": "L2", "decoupled": "DECOUPLE"}


def each_vector(fused, kinds):
    names = [name for name, vector in UPDATES.items() if vector["fused"] == fused and vector["kind"] in kinds]
    return pytest.mark.parametrize("vector", [UPDATES[name] for name in names], ids=names)


def test_the_files_are_what_the_script_makes_and_cover_every_kind():
    for name, vectors in runpy.run_path(str(FOLDER / "make.py"))["files"]().items():
        assert published(name) == vectors
    assert {vector["kind"] for vector in UPDATES.values()} == set(KINDS)


@each_vector(False, IN_TORCH)
def test_torch_makes_the_same_updates(vector):
    options, start = dict(vector["hyperparameters"]), vector["start"]
    make = torch.optim.AdamW if options.pop("weight_decay_mode") == "decoupled" else IN_TORCH[vector["kind"]]
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    values = torch.nn.Parameter(torch.tensor(start["values"]))
    optimizer = make([values], **options)
    state = optimizer.state[values]
    state |= {name: torch.tensor(slot) for name, slot in start["slots"].items()}
    state["step"] = torch.tensor(float(start["step"]))
    for update in vector["updates"]:
        values.grad = torch.from_numpy(whole_gradient(update))
        optimizer.step()
        assert_close(values.detach(), update["values"])
        for name, slot in update["slots"].items():
            assert_close(state[name], slot)


@each_vector(True, ON_CPU)
def test_fbgemm_makes_the_same_updates(vector):
    """Each column block is a table of the kernel, as under column-wise sharding."""
    options, start, blocks = (
        vector["hyperparameters"],
        vector["start"],
        list(pairwise(vector["column_bounds"])),
    )
    # On the CPU, the kernel for float32 tables ignores the decay. That for float16 ones applies it.
    precision, tolerance = ("FP16", 2e-3) if options["weight_decay"] else ("FP32", 2e-6)
    where = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    kernel = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(len(start["values"]), right - left, *where) for left, right in blocks],
        optimizer=fbgemm.OptimType[ON_CPU[vector["kind"]]],
        weights_precision=fbgemm.SparseType[precision],
        learning_rate=options["lr"],
        eps=options.get("eps", 0.0),
        weight_decay=options["weight_decay"],
        weight_decay_mode=fbgemm.WeightDecayMode[MODES[options["weight_decay_mode"]]],
    )
    weights = kernel.split_embedding_weights()
    sums = (
        [state[0].view(len(weights[0]), -1) for state in kernel.split_optimizer_states()]
        if start["slots"]
        else []
    )
    for parts, whole in ((weights, start["values"]), (sums, start["slots"].get("sum"))):
        for part, given in zip(parts, torch.tensor(whole).chunk(len(parts), 1) if parts else (), strict=True):
            part.copy_(given)
    for update in vector["updates"]:
        rows = torch.tensor(update["rows"] * len(blocks))
        kernel(rows, torch.arange(len(rows) + 1)).backward(torch.tensor(update["gradients"]))
        assert_close(torch.cat(weights, 1), update["values"], tolerance)
        if sums:
            assert_close(torch.cat(sums, 1), update["slots"]["sum"], tolerance)


def test_a_load_converts_blocks_so():
    for vector in published("blocks.json"):
        slot, bounds = np.array(vector["slot"]), vector["column_bounds"]
        blocks = [block_mean(slot, bounds, *block) for block in pairwise(vector["new_bounds"])]
        assert np.stack(blocks, axis=1).tolist() == vector["new_slot"]


def test_fbgemm_routes_ids_so():
    for vector in published("routing.json"):
        ids = np.array(list(map(int, vector["ids"])), np.int64)
        assert owners(ids, int(vector["input_hash_size"]), vector["shards"]).tolist() == vector["routed_to"]
