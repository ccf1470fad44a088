"""Train on 2 ranks and save; resume on 3 ranks under another plan; then read rows without torch."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import ratings
from launch import torchrun

import embzarr
import embzarr.cli

STEPS, SAVE_AT = 200, 100
TOLERANCE = 1e-4
FEWEST_ROWS = 5
"""With fewer, a rank may get an empty shard, which FBGEMM cannot train on CPU."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, metavar="FILE", help=ratings.read.__doc__)
    parser.add_argument(
        "--resume-with", default=sys.executable, metavar="PYTHON", help="another environment's"
    )
    options = parser.parse_args()
    try:
        data = ratings.read(options.ratings) if options.ratings else ratings.generate()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if min(data.users.max(), data.items.max()) + 1 < FEWEST_ROWS:
        parser.error(f"{options.ratings} needs at least {FEWEST_ROWS} users and {FEWEST_ROWS} items")
    source = options.ratings or "generated data (for real ratings: make demo RATINGS=FILE)"
    print(f"{len(data.scores):,} ratings of {len(data.item_ids):,} items, from {source}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data.write(folder)
        checkpoint = folder / f"step-{SAVE_AT}"
        train_and_resume(folder, checkpoint, options.resume_with)
        compare_losses(folder)
        read_rows(checkpoint, data)


def train_and_resume(folder: Path, checkpoint: Path, python: str) -> None:
    print(f"\n1. Train {STEPS} steps on 2 ranks, saving at step {SAVE_AT}.\n", flush=True)
    torchrun(
        2, "train.py", folder, "--steps", STEPS, "--shardings", "row_wise", "table_wise", "--save-at", SAVE_AT
    )
    embzarr.cli.main(["info", str(checkpoint)])
    print("\n2. Resume on 3 ranks, with user now column-wise and item row-wise.\n", flush=True)
    plan = ["--shardings", "column_wise", "row_wise"]
    torchrun(3, "train.py", folder, "--steps", STEPS, *plan, "--resume", checkpoint, python=python)


def compare_losses(folder: Path) -> None:
    straight, resumed = (json.loads((folder / f"losses-{ranks}.json").read_text()) for ranks in (2, 3))
    print("step  uninterrupted   resumed")
    for step in map(str, [0, SAVE_AT // 2, *range(SAVE_AT, STEPS, 25), STEPS - 1]):
        print(f"{step:>4}  {straight[step]:13.6f}  {f'{resumed[step]:8.6f}' if step in resumed else '':>8}")
    gap = max(abs(loss - straight[step]) for step, loss in resumed.items())
    print(f"Largest difference in the loss over {len(resumed)} resumed steps: {gap:.1e}")
    if not gap <= TOLERANCE * max(straight.values()):
        sys.exit("The resumed run did not follow the uninterrupted one.")


def read_rows(checkpoint: Path, data: ratings.Ratings) -> None:
    print(f"\n3. Read the most rated items by their ids. torch imported: {'torch' in sys.modules}\n")
    table = embzarr.open(checkpoint).tables["item"]
    assert table.optimizer
    ids = data.item_ids[np.argsort(-np.bincount(data.items))[:3]]
    for item, row in zip(ids, table.rows_of(ids), strict=True):
        weights, sums = np.round(table.weight[row, :4], 4), table.optimizer.state["sum"][row]
        nearest = ", ".join(map(str, table.nearest(rows=row, k=3).ids))
        print(f"item {item} (row {row}): {weights} ...  Adagrad sum {sums.sum():.4f}; nearest {nearest}")


if __name__ == "__main__":
    main()
