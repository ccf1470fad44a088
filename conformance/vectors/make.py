"""Write the test vectors from the formulas of SPEC.md, in float64: python make.py"""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]

SHAPE = 3, 8
BATCHES = [0, 2, 0], [1], [2, 1]
ADAM = {"eps": 0.125, "beta1": 0.75, "beta2": 0.875}
L2 = {"weight_decay": 0.25, "weight_decay_mode": "l2"}
DECOUPLED = {"weight_decay": 0.25, "weight_decay_mode": "decoupled"}
# By kind: its hyperparameters, its full slots and its per-block slots.
KINDS: dict[str, tuple[Json, list[str], list[str]]] = {
    "sgd": ({"momentum": 0.75}, ["momentum_buffer"], []),
    "adagrad": ({"eps": 0.125}, ["sum"], []),
    "rowwise_adagrad": ({"eps": 0.125}, [], ["sum"]),
    "adam": (ADAM, ["exp_avg", "exp_avg_sq"], []),
    "lamb": (ADAM, ["exp_avg", "exp_avg_sq"], []),
    "partial_rowwise_adam": (ADAM, ["exp_avg"], ["exp_avg_sq"]),
    "partial_rowwise_lamb": (ADAM, ["exp_avg"], ["exp_avg_sq"]),
}
DENSE: dict[str, Json] = {
    "sgd plain": {"momentum": 0},
    "sgd momentum": {},
    "sgd l2": L2,
    "sgd dampening": {"dampening": 0.25},
    "sgd nesterov": {"nesterov": True},
    "sgd maximize": {"maximize": True} | L2,
    "adagrad plain": {},
    "adagrad l2": L2,
    "adagrad lr_decay": {"lr_decay": 0.5},
    "rowwise_adagrad plain": {},
    "rowwise_adagrad l2": L2,
    "adam plain": {},
    "adam l2": L2,
    "adam decoupled": DECOUPLED,
    "adam amsgrad": {"amsgrad": True},
    "lamb plain": {},
    "lamb decoupled": DECOUPLED,
}
FUSED: dict[str, Json] = {
    "sgd plain": {"momentum": 0},
    "adagrad plain": {},
    "rowwise_adagrad plain": {},
    "rowwise_adagrad l2": L2,
    "rowwise_adagrad decoupled": DECOUPLED,
    "rowwise_adagrad blocks": {},
    **{f"{kind} decoupled": DECOUPLED for kind in KINDS if "adam" in kind or "lamb" in kind},
}


def update(kind: str, h: Json, t: int, w: Any, g: Any, state: Json) -> Any:
    """The new values of one row or block. Its `state` is changed in place."""
    decay = h["weight_decay"] * w
    g = (-g if h.get("maximize") else g) + decay * (h["weight_decay_mode"] == "l2")
    d = decay * (h["weight_decay_mode"] == "decoupled")
    squares = (g**2).mean(keepdims=True) if "rowwise" in kind else g**2
    if kind == "sgd":
        b = g
        if h["momentum"]:
            b = state["momentum_buffer"]
            b[:] = h["momentum"] * b + (1 - h.get("dampening", 0)) * g
        return w - h["lr"] * ((g + h["momentum"] * b if h.get("nesterov") else b) + d)
    if "adagrad" in kind:
        state["sum"] += squares
        lr = h["lr"] / (1 + (t - 1) * h.get("lr_decay", 0))
        return w - lr * (g / (np.sqrt(state["sum"]) + h["eps"]) + d)
    m, v = state["exp_avg"], state["exp_avg_sq"]
    m[:] = h["beta1"] * m + (1 - h["beta1"]) * g
    v[:] = h["beta2"] * v + (1 - h["beta2"]) * squares
    if h.get("amsgrad"):
        v = np.maximum(state["max_exp_avg_sq"], v, out=state["max_exp_avg_sq"])
    u = m / (1 - h["beta1"] ** t) / (np.sqrt(v / (1 - h["beta2"] ** t)) + h["eps"]) + d
    return w - h["lr"] * u * (np.linalg.norm(w) / np.linalg.norm(u) if "lamb" in kind else 1)


def sample(seed: int, rows: int, columns: int) -> Any:
    """Sixteenths between -1 and 1, which every floating type holds exactly."""
    return ((np.arange(rows * columns) * 7 + seed * 11) % 31 - 15).reshape(rows, columns) / 16


def optimizer_vector(name: str, fused: bool, options: Json) -> Json:
    kind, bounds = name.split()[0], [0, 4, 8] if "blocks" in name else [0, 8]
    own, full, per_block = KINDS[kind]
    h = {"lr": 0.5, "weight_decay": 0, "weight_decay_mode": "none"} | own | options
    full = [] if h.get("momentum") == 0 else full + ["max_exp_avg_sq"] * bool(h.get("amsgrad"))
    w, slots = sample(0, *SHAPE), {}
    for seed, slot in enumerate(full + per_block, start=1):
        values = sample(seed, SHAPE[0], SHAPE[1] if slot in full else len(bounds) - 1)
        slots[slot] = values if slot in ("momentum_buffer", "exp_avg") else abs(values)

    def now(t: int) -> Json:
        rounded = {slot: values.round(9).tolist() for slot, values in slots.items()}
        return {"step": t, "values": w.round(9).tolist(), "slots": rounded}

    start, updates = now(2), []
    for t, rows in enumerate(BATCHES, start=3):
        gradients, g = sample(t + 2, len(rows), SHAPE[1]), np.zeros(SHAPE)
        np.add.at(g, rows, gradients)
        for row in set(rows) if fused else range(SHAPE[0]):
            for block, (left, right) in enumerate(pairwise(bounds)):
                state = {slot: slots[slot][row, left:right] for slot in full}
                state |= {slot: slots[slot][row, block : block + 1] for slot in per_block}
                w[row, left:right] = update(kind, h, t, w[row, left:right], g[row, left:right], state)
        updates.append({"rows": rows, "gradients": gradients.tolist(), **now(t)})
    record = {"name": f"{name}{' fused' * fused}", "kind": kind, "fused": fused, "hyperparameters": h}
    return record | {"column_bounds": bounds, "start": start, "updates": updates}


def block_vector(saved: list[int], wanted: list[int]) -> Json:
    slot = abs(sample(0, 2, len(saved) - 1))
    by_column = slot.repeat(np.diff(saved), axis=1)
    converted = np.stack([by_column[:, left:right].mean(axis=1) for left, right in pairwise(wanted)], axis=1)
    return {
        "column_bounds": saved,
        "slot": slot.tolist(),
        "new_bounds": wanted,
        "new_slot": converted.tolist(),
    }


def routing_vector(size: int, shards: int) -> Json:
    block = -(-size // shards)
    ids = [0, block - 1, block, size - 1, size, 10**12 + 1, 2**63 - 1, -1, -(2**63)]
    unsigned = [each % 2**64 for each in ids]
    routed = [each // block if each < block * shards else each % shards for each in unsigned]
    return {"input_hash_size": str(size), "shards": shards, "ids": list(map(str, ids)), "routed_to": routed}


def files() -> dict[str, list[Json]]:
    optimizers = [optimizer_vector(name, False, options) for name, options in DENSE.items()]
    optimizers += [optimizer_vector(name, True, options) for name, options in FUSED.items()]
    cuts = [0, 8], [0, 4, 8], [0, 1, 6, 8]
    return {
        "updates.json": optimizers,
        "blocks.json": [block_vector(saved, wanted) for saved in cuts for wanted in cuts if saved != wanted],
        "routing.json": [
            routing_vector(size, shards) for size in (10, 4000, 2**63 - 1) for shards in (2, 3, 7)
        ],
    }


if __name__ == "__main__":
    for file, vectors in files().items():
        Path(__file__).with_name(file).write_text("[\n" + ",\n".join(map(json.dumps, vectors)) + "\n]\n")
