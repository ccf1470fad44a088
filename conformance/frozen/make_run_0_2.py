"""How run-0.2/ was made: python -m conformance.frozen.make_run_0_2 FOLDER

Run it from the repository's root, with PYTHONPATH set to the `reference` folder of the commit 0b3e34f.
"""

import sys
from pathlib import Path

import torch

import embzarr
from conformance.frozen.seal import seal
from embzarr.torch import CheckpointManager

RULES = {"incremental": True, "keep_last": 2, "keep_every": 5, "keep_best": ("loss", "min", 1)}
IDS = [f"u{row}" for row in range(1000)]


def job(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"user": torch.nn.Embedding(len(IDS), 4)})
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.5)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)


def train(folder, last, **restore):
    (model, optimizer, scheduler), made = job(seed=0), {}
    options = {"scheduler": scheduler, "ids": {"user": IDS}, **RULES}
    with CheckpointManager(folder, model, optimizer, **options) as manager:
        for step in range(manager.restore(**restore).step + 1, last + 1):
            optimizer.zero_grad()
            model.user(torch.tensor([0, step, 100 * last])).square().sum().backward()
            optimizer.step()
            scheduler.step()
            manager.save(step, {"loss": abs(step - 3)})
            weight = model.user.weight
            live = {"values": weight.detach(), "optimizer/sum": optimizer.state[weight]["sum"]}
            arrays = {f"user.weight/{part}": values.numpy().copy() for part, values in live.items()}
            made[step] = {"step": step, "ids": {"user.weight": IDS}, "arrays": arrays}
    return made


def main(folder):
    """The run reaches step 8, goes back to step 7, and goes on to step 9."""
    assert embzarr.__version__ == "0.2.0"
    first, second = train(folder / "run", 8), train(folder / "run", 9, step=7)
    kept = {path.name: embzarr.open(path).step for path in (folder / "run").glob("step-*")}
    is_first = {name: name == f"step-{step}" and step in first for name, step in kept.items()}
    seal(folder, {f"run/{name}": (first if is_first[name] else second)[kept[name]] for name in sorted(kept)})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
