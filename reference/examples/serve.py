"""Train on 2 ranks, quantize the checkpoint, and serve it under another plan."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import ratings
import torch
import train
from launch import torchrun
from torchrec.distributed import sharding_plan
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS

import embzarr.cli
from embzarr.torchrec import load

STEPS = 100
TOLERANCE = 0.05
"""In rating points."""


def float_model(data: train.Data) -> train.Recommender:
    return train.Recommender(*data.table_rows, device="cpu")


def serving_model(data: train.Data) -> Any:
    """8-bit tables in two shards each, all in this process."""
    model: Any = float_model(data)
    setattr(model.ebc, MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, True)
    model = quantize_inference_model(model, quantization_dtype=torch.qint8)
    set_propogate_device(True)  # or TorchRec puts the shards on CUDA
    sharder = QuantEmbeddingBagCollectionSharder(
        fused_params={"__register_quant_state_dict_split_scale_bias": True}
    )
    per_table = {
        "user": sharding_plan.column_wise([1, 0], compute_kernel="quant"),
        "item": sharding_plan.row_wise(compute_kernel="quant"),
    }
    plan = sharding_plan.construct_module_sharding_plan(model.ebc, per_table, sharder, 2, 2, "cpu")
    return shard_quant_model(model, 2, "cpu", "cpu", [sharder], sharding_plan=ShardingPlan({"ebc": plan}))[0]


@torch.no_grad()
def predict(checkpoint: Path, model: Any, data: train.Data) -> torch.Tensor:
    load(checkpoint, model, weights_only=True)
    scores: torch.Tensor = model(data.users[:5_000].int(), data.items[:5_000].int())
    return scores


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        ratings.generate().write(folder := Path(name))
        trained, small = folder / f"step-{STEPS}", folder / "int8"
        print(
            f"1. Train {STEPS} steps on 2 ranks, with user row-wise and item table-wise, and save.",
            flush=True,
        )
        plan = "--shardings", "row_wise", "table_wise"
        torchrun(2, "train.py", folder, "--steps", STEPS + 1, "--save-at", STEPS, *plan)

        print(f"\n2. embzarr quantize {trained.name} {small.name} --bits 8\n")
        if status := embzarr.cli.main(["quantize", str(trained), str(small), "--bits", "8"]):
            sys.exit(status)

        print("\n3. Serve 8-bit tables, with user column-wise and item row-wise.\n")
        data = train.read_data(folder)
        exact = predict(trained, float_model(data), data)
        from_float, from_small = (predict(path, serving_model(data), data) for path in (trained, small))
    for label, scores in [
        ("float model", exact),
        ("8-bit model, from the float checkpoint", from_float),
        ("8-bit model, from the quantized checkpoint", from_small),
    ]:
        error = (scores - data.scores[: len(scores)]).square().mean().sqrt()
        print(
            f"{label:44} RMSE {error:.4f}, furthest from the float model {(scores - exact).abs().max():.4f}"
        )
    if not torch.equal(from_float, from_small) or not (from_small - exact).abs().max() <= TOLERANCE:
        sys.exit("The served predictions do not match.")
    print("Both checkpoints serve the same predictions.")


if __name__ == "__main__":
    main()
