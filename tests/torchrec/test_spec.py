"""SPEC.md's formulas against FBGEMM's operators and real optimizers."""

import numpy as np
import pytest
import torch
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import embzarr
from embzarr.torch.adapters.torchrec.managed_collision import owners
from embzarr.torchrec import save


@pytest.mark.parametrize("shards", [1, 2, 3, 7])
@pytest.mark.parametrize("hash_size", [10, 4000, 2**63 - 1])
def test_the_routing_formula_is_fbgemms(shards, hash_size):
    block = -(-hash_size // shards)
    edges = [*(block * shard for shard in range(shards + 1)), hash_size, 10**12, 2**63, 2**64 - 9]
    unsigned = [(edge + step) % 2**64 for edge in edges for step in range(-4, 5)]
    found = owners(np.array(unsigned, np.uint64).view(np.int64), hash_size, shards)
    assert found.tolist() == [i // block if i < block * shards else i % shards for i in unsigned]


def update(w, g, record):
    """Section 4's equations, from nothing but a saved record."""
    h, state = record.hyperparameters, {name: slot[:] for name, slot in record.state.items()}
    g = g + h["weight_decay"] * w * (h["weight_decay_mode"] == "l2")
    d = h["weight_decay"] * w * (h["weight_decay_mode"] == "decoupled")
    if record.kind == "sgd":
        return w - h["lr"] * (h["momentum"] * state["momentum_buffer"] + g + d)
    if record.kind.endswith("adagrad"):
        total = state["sum"] + (g**2 if record.kind == "adagrad" else (g**2).mean(axis=1, keepdims=True))
        return w - h["lr"] * (g / (np.sqrt(total) + h["eps"]) + d)
    t = record.step + 1
    m = h["beta1"] * state["exp_avg"] + (1 - h["beta1"]) * g
    v = h["beta2"] * state["exp_avg_sq"] + (1 - h["beta2"]) * g**2
    return w - h["lr"] * (m / (1 - h["beta1"] ** t) / (np.sqrt(v / (1 - h["beta2"] ** t)) + h["eps"]) + d)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adagrad, {"eps": 0.1}),
        (RowWiseAdagrad, {"eps": 0.1}),
        (torch.optim.Adam, {"eps": 0.1}),
        (torch.optim.AdamW, {"eps": 0.1}),
    ],
)
def test_the_equations_predict_the_next_step(path, make, options):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3, bias=False)
    optimizer = make(model.parameters(), lr=0.1, weight_decay=0.3, **options)
    for step in range(3):
        if step == 2:
            save(path, model, optimizer)
        model.weight.grad = torch.randn(3, 4)
        optimizer.step()
    saved = embzarr.open(path).dense["weight"]
    np.testing.assert_allclose(
        update(saved[:], model.weight.grad.numpy(), saved.optimizer), model.weight.detach(), atol=1e-6
    )
