"""How the checkpoints in 1.1/ were made: python -m conformance.frozen.make_1_1 FOLDER

Run it from the repository's root.
Expected values come from the live models and the source arrays, and never from a checkpoint.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import embzarr
import embzarr.torch
from conformance.frozen.seal import seal
from embzarr.torchrec import CheckpointManager, save
from tests.conformance import frozen_models
from tests.support import ranks
from tests.support.models import place
from tests.torchrec import test_managed_collision as collision

STRINGS = ["ada", "", "007", "7", "a\0", "\ufeffa", "\xe9", "e\u0301", "\U0001f3ac"]
NUMBERS = [7, -(2**63), 2**63 - 1, 0, -1, 2**53 + 1, 2**53, 3, 5]


def tables_with_ids(folder):
    values = np.random.default_rng(0).normal(size=(9, 8)).astype("float32")
    ids = {"strings": STRINGS, "numbers": np.array(NUMBERS)}
    embzarr.write(folder / "ids/written", dict.fromkeys(ids, values), ids=ids, step=1)
    embzarr.quantize(folder / "ids/written", folder / "ids/quantized", bits=8)
    packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(values), 8)
    rounded = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, 8).numpy()
    return {
        f"ids/{name}": {
            "step": 1,
            "ids": {"strings": STRINGS, "numbers": NUMBERS},
            "arrays": {f"{key}/values": each for key in ids},
        }
        for name, each in {"written": values, "quantized": rounded}.items()
    }


def plain_torch(folder):
    """Extra state with a tensor in it, and a delta that patches a dense entry."""
    model, made = frozen_models.Counting(), {}
    for step, (name, base) in enumerate({"full": None, "delta": folder / "plain/full"}.items()):
        model.weight.data[step] += 1
        embzarr.torch.save(folder / "plain" / name, model, step=step, base=base, compression="zstd")
        made[f"plain/{name}"] = {
            "step": step,
            "arrays": {"weight/values": model.weight.detach().numpy().copy()},
        }
    return made


def facts_of(job, step, **others):
    arrays = {f"{key}/values": values for key, values in job.values().items()}
    arrays |= {f"{job.key(table.name)}/optimizer/sum": job.state(table.name) for table in job.tables}
    return {"step": step, "arrays": arrays, **others}


def whole_job(folder):
    job = frozen_models.job_1_1(seed=0)
    objects = frozen_models.job_objects(
        job, frozen_models.shared_state(), frozen_models.own_state(place()[0])
    )
    for step in range(3):
        job.train([step])
        objects["scheduler"].step()
    frozen_models.seed_generators(place()[0])
    job.save(folder / "job/full", step=3, rng=True, ids={"rows": frozen_models.ROW_IDS}, **objects)
    ids = {job.key("rows"): frozen_models.ROW_IDS}
    made = {"job/full": facts_of(job, 3, ids=ids)}
    job.train([3])
    delta = {"base": folder / "job/full", "ids": {"rows": frozen_models.ROW_IDS}, "compression": "zstd"}
    job.save(folder / "job/delta", step=4, **delta, **objects)
    return made | {"job/delta": facts_of(job, 4, ids=ids)}


def managed_run(folder):
    """A base and two deltas, and then a third after going back to the first."""
    job, made = frozen_models.job_1_1(seed=1), {}
    options = {"incremental": True, "keep_last": None, "background": False}
    with CheckpointManager(folder / "run", job.model, job.optimizer, **options) as manager:
        for step in (1, 2, 3, 4):
            if step == 4:
                manager.restore(step=2)
            job.train([step])
            manager.save(step)
            made[f"run/step-{step}"] = facts_of(job, step)
    return made


def id_map(folder):
    model, made = collision.build(), {}
    for step, (name, base) in enumerate({"full": None, "delta": folder / "id-map/full"}.items()):
        collision.train(model, [step])
        save(folder / "id-map" / name, model, model.fused_optimizer, step=step, base=base)
        lookup = {
            "lookup/ids": collision.IDS.numpy(),
            "lookup/values": np.asarray(collision.embeddings(model, collision.IDS)),
        }
        made[f"id-map/{name}"] = {"step": step, "arrays": lookup}
    return made


def main(folder):
    folder.mkdir()
    made = tables_with_ids(folder) | plain_torch(folder)
    for make in (whole_job, managed_run, id_map):
        made |= ranks.run(2, make, folder)[0]
    ranks.stop_all()
    embzarr.archive(folder / "job/delta", folder / "job/archive")
    made["job/archive"] = made["job/delta"]
    seal(folder, made)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
