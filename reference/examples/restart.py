"""Kill a job that trains on 2 ranks, and let its CheckpointManager carry on with 3 under another plan."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import ratings
from launch import torchrun

STEPS, EVERY, KILL_AT = 60, 10, 47
TOLERANCE = 1e-4


def job(folder: Path, shardings: list[str], kill_at: int) -> None:
    """What every rank runs, on the first start and on any later one."""
    import torch.distributed as dist
    import train

    from embzarr.torchrec import CheckpointManager

    dist.init_process_group("gloo")
    data = train.read_data(folder)
    model, optimizer = train.build(*data.table_rows, shardings)
    with CheckpointManager(folder / "run", model, optimizer, every=EVERY, keep_last=2) as manager:
        for step in range(manager.restore().step or 0, STEPS):
            if step == kill_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            loss = train.train_step(model, optimizer, data, step)
            if dist.get_rank() == 0:
                with open(folder / f"losses-{dist.get_world_size()}.jsonl", "a") as log:
                    print(json.dumps([step, loss]), file=log)
            manager.save(step + 1)
    dist.destroy_process_group()


def report(folder: Path, ranks: int) -> dict[int, float]:
    losses = dict(map(json.loads, (folder / f"losses-{ranks}.jsonl").read_text().splitlines()))
    kept = ", ".join(sorted(path.name for path in folder.glob("run/step-*")))
    print(f"   Trained steps {min(losses)} to {max(losses)}. The folder holds {kept}.", flush=True)
    return losses


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), ratings.generate()
        data.write(folder)
        print(
            f"1. Train on 2 ranks, saving every {EVERY} steps. Rank 1 is killed at step {KILL_AT}.",
            flush=True,
        )
        torchrun(2, "restart.py", folder, "row_wise", "table_wise", KILL_AT, killed=True)
        before = report(folder, 2)
        print("2. Start the same job on 3 ranks, under another plan.", flush=True)
        torchrun(3, "restart.py", folder, "column_wise", "row_wise", -1)
        after = report(folder, 3)
    gaps = [abs(before[step] - after[step]) for step in before.keys() & after.keys()]
    print(f"Largest difference in the loss over the {len(gaps)} steps that both ran: {max(gaps):.1e}")
    if not max(gaps) <= TOLERANCE * max(before.values()):
        sys.exit("The restarted job did not follow the killed one.")


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        job(Path(sys.argv[1]), sys.argv[2:4], int(sys.argv[4]))
    else:
        main()
