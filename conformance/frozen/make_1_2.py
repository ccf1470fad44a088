"""How the checkpoints in 1.2/ were made: python -m conformance.frozen.make_1_2 FOLDER

Run it from the repository's root.
Expected values come from the live models and the source arrays, and never from a checkpoint.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import embzarr
import embzarr.dcp
from conformance.frozen.make_1_1 import id_map, whole_job
from conformance.frozen.seal import seal
from embzarr.torch import CheckpointManager, save
from tests.conformance import frozen_models
from tests.support import ranks
from tests.support.models import place

IDS = {"strings": ["ada", None, "", "\U0001f3ac", None, "007"], "numbers": [2**64 - 1, 0, 2**63, 5]}


def tables_with_spare_rows(folder):
    """As written, in a ZIP, with an id erased, and salvaged after the loss of a file."""
    values, seen = np.random.default_rng(0).normal(size=(8, 4)).astype("float32"), np.arange(8) + 1
    ids = IDS | {"numbers": np.array(IDS["numbers"], "uint64")}
    options = {"ids": ids, "columns": {"strings": {"seen": seen}}, "compression": "blosc"}
    embzarr.write(written := folder / "ids/written", dict.fromkeys(IDS, values), step=1, **options)
    embzarr.archive(written, folder / "ids/archive.zip")
    embzarr.erase(written, folder / "ids/erased", "strings", ["ada"])
    shutil.copytree(written, damaged := folder / "damaged")
    (damaged / "tables/numbers/weight/c.0.0").unlink()
    embzarr.repair(damaged, folder / "ids/salvaged", salvage=True)
    shutil.rmtree(damaged)

    arrays = {"strings/values": values, "numbers/values": values, "strings/columns/seen": seen}
    whole, kept = {"step": 1, "ids": IDS, "arrays": arrays}, np.arange(8) > 0
    erased = {"strings/values": np.where(kept[:, None], values, 0), "strings/columns/seen": seen * kept}
    return {
        "ids/written": whole,
        "ids/archive.zip": whole,
        "ids/erased": whole
        | {"ids": IDS | {"strings": [None, *IDS["strings"][1:]]}, "arrays": arrays | erased},
        "ids/salvaged": whole | {"arrays": arrays | {"numbers/values": np.zeros_like(values)}},
    }


def facts_of(model, step, **others):
    arrays = {f"{key}/values": values.numpy().copy() for key, values in model.state_dict().items()}
    return {"step": step, "arrays": arrays, **others}


def growing_run(folder):
    """Two bases, a delta that gives spare rows ids, and one with more rows. The bias follows the table."""
    known, made = frozen_models.item_ids(900), {}
    rules = {"incremental": True, "keep_last": 4, "keep_best": ("loss", "min", 1), "background": False}
    for rows, steps in ((1000, (1, 2, 3)), (1010, (4,))):
        model, optimizer = frozen_models.scorer(rows, seed=0)
        ids = {"item": known, "bias": "item"}
        with CheckpointManager(folder / "run", model, optimizer, ids=ids, **rules) as manager:
            manager.restore()
            for step in steps:
                known = frozen_models.item_ids(900 + step)
                optimizer.zero_grad()
                (model.item(torch.tensor([step, 899 + step])).sum() * model.bias[step]).backward()
                optimizer.step()
                manager.save(step, {"loss": 1 / step}, ids={"item": known})
                made[f"run/step-{step}"] = facts_of(model, step, ids={"item.weight": known})
    embzarr.Run(folder / "run").pin(3)
    return made


def ranks_that_differ(folder):
    model, optimizer = frozen_models.normalised(place()[0], steps=2)
    save(folder / "state/replicas", model, optimizer, step=2)
    embzarr.dcp.save(frozen_models.nested_dict(place()[0]), checkpoint_id=folder / "state/dict")
    return {"state/replicas": facts_of(model, 2), "state/dict": {"step": 7, "arrays": {}}}


def main(folder):
    folder.mkdir()
    made = tables_with_spare_rows(folder) | growing_run(folder)
    for make in (whole_job, id_map, ranks_that_differ):
        made |= ranks.run(2, make, folder)[0]
    ranks.stop_all()
    seal(folder, made)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
