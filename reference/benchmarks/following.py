"""The time from a commit to the served row, through 30 ms of added latency, beside a full load."""

import os
import shutil
import time
from collections.abc import Callable

import torch

from benchmarks.far_store import LATENCY
from benchmarks.latency import delaying
from benchmarks.measuring import Figures, Samples, Settings
from benchmarks.models import DIM
from benchmarks.servers import BUCKET, environment_for, seaweedfs
from embzarr.torch import CheckpointManager, Follower, load

_RUN = f"s3://{BUCKET}/run"


def commit_to_served_row(settings: Settings) -> Figures:
    """Each round changes another 1% of the rows, so the deltas grow as a real run's do."""
    if not shutil.which("weed"):
        print("The follower is left out, as SeaweedFS's `weed` is not on the path.")
        return {}
    rows, samples = int(settings.gib * 2**30) // (4 * DIM), Samples()
    trained, served, fresh = (torch.nn.Embedding(rows, DIM).requires_grad_(False) for _ in range(3))
    with seaweedfs(settings.folder) as server, delaying(server.port, LATENCY) as proxy:
        os.environ.update(environment_for(proxy.port))
        manager, follower = (
            CheckpointManager(_RUN, trained, incremental=True, background=False),
            Follower(_RUN, served),
        )
        manager.save(0)
        follower.update()
        for step in range(1, settings.rounds + 1):
            trained.weight[torch.randperm(rows)[: rows // 100]] += 1
            manager.save(step)
            ways: dict[str, Callable[[], object]] = {
                "embzarr": follower.update,
                "a full load": lambda: load(f"{_RUN}/step-{step}", fresh),  # noqa: B023
            }
            for name, update in ways.items():
                start, before = time.perf_counter(), proxy.replied.value
                update()
                samples.add("from a commit to the served row, s", name, time.perf_counter() - start)
                samples.add(
                    "from a commit to the served row, MiB read", name, (proxy.replied.value - before) / 2**20
                )
            assert torch.equal(served.weight, trained.weight) and torch.equal(fresh.weight, trained.weight)
    return samples.medians()
