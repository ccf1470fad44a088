"""Train and save deltas, resume from one on other ranks, and keep a serving model up to date."""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

import ratings
import serve
import torch
import torch.distributed as dist
import train
from launch import torchrun

import embzarr
import embzarr.cli
from embzarr.torchrec import CheckpointManager, load

BATCH, EVERY = 120, 5


def train_until(folder: Path, steps: int, shardings: list[str]) -> None:
    """On each rank."""
    dist.init_process_group("gloo")
    data = train.read_data(folder)
    model, optimizer = train.build(*data.table_rows, shardings)
    ids = {"item": train.item_ids(folder)}
    with CheckpointManager(
        folder / "run", model, optimizer, every=EVERY, keep_last=None, incremental=True, ids=ids
    ) as manager:
        for step in range(manager.restore().step or 0, steps):
            train.train_step(model, optimizer, data, step, BATCH)
            manager.save(step + 1)
    dist.destroy_process_group()


@torch.no_grad()
def follow(checkpoints: list[Path], data: train.Data) -> None:
    following, fresh = serve.serving_model(data), serve.serving_model(data)
    load(checkpoints[0], following)
    for older, newer in itertools.pairwise(checkpoints):
        load(newer, following, since=older)
    load(checkpoints[-1], fresh)
    pairs = data.users.int(), data.items.int()
    if not torch.equal(following(*pairs), fresh(*pairs)):
        sys.exit("The updated model does not serve what a full load does.")
    print(f"After {len(checkpoints) - 1} updates it serves exactly what a full load does.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, metavar="FILE", help=ratings.read.__doc__)
    options = parser.parse_args()
    try:
        data = (
            ratings.read(options.ratings) if options.ratings else ratings.generate(users=20_000, items=10_000)
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data.write(folder)
        print("1. Train 30 steps on 2 ranks, and then 30 more on 3 ranks under another plan.\n", flush=True)
        torchrun(2, "deltas.py", folder, 30, "row_wise", "table_wise")
        torchrun(3, "deltas.py", folder, 60, "column_wise", "row_wise")
        embzarr.cli.main(["ls", str(folder / "run")])

        checkpoints = [folder / f"run/step-{step}" for step in range(EVERY, 61, EVERY)]
        print(
            "\n2. Load the first into a sharded 8-bit serving model, and update it from each of the others.\n"
        )
        follow(checkpoints, train.read_data(folder))

        print("\n3. Export the items that the last save changed, with their ids.\n")
        print(embzarr.export(checkpoints[-1], "item", folder / "changes.safetensors", since=checkpoints[-2]))


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        train_until(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    else:
        main()
