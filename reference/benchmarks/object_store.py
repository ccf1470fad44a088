"""Count the requests and bytes that row reads and small tables cost on S3, against moto on loopback."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import embzarr
from benchmarks.measuring import Figures, Settings
from benchmarks.models import Model
from benchmarks.ranks import launch
from benchmarks.servers import client_for, environment_for
from embzarr.torch import CheckpointManager

SMALL_TABLES = 200


def _run(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "embzarr", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


@contextmanager
def _counting_server() -> Iterator[list[int]]:
    """The size of each reply. The environment names the server."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, replies = DomainDispatcherApplication(create_backend_app), []

    def counting(request: Any, start_response: Callable[..., Any]) -> Iterable[bytes]:
        body = b"".join(moto(request, start_response))
        replies.append(len(body))
        return [body]

    server = make_server("127.0.0.1", 0, counting, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(environment_for(server.server_port))
    client_for(server.server_port).create_bucket(Bucket="bench")
    yield replies
    server.shutdown()


def small_tables(settings: Settings) -> Figures:
    """A tenth of the tables change, so a manager's third save is a delta.

    Each job is a launch of its own, and the counts are differences.
    """
    counts: dict[str, float] = {}
    with _counting_server() as replies:
        for name, job in {"full save": (2,), "delta save": (3,)}.items():
            replies.clear()
            launch(2, _saving, f"s3://bench/{name[0]}", *job)
            counts[name] = len(replies)
        counts = {
            "full save": counts["full save"] / 2,
            "delta save": counts["delta save"] - counts["full save"],
        }
        for name, step in {"full restore": 2, "delta restore": 3}.items():
            replies.clear()
            launch(2, _restoring, "s3://bench/d", step)
            counts[name] = len(replies)
        replies.clear()
        states = [each.state for each in embzarr.Run("s3://bench/d").checkpoints]
        counts["ls, each"] = len(replies) / 3
        if states != ["whole"] * 3 or not embzarr.Run("s3://bench/d")[3].base:
            raise AssertionError(f"the run is {states}, and should end in a delta")
        return {f"S3, {SMALL_TABLES} small tables on 2 ranks, requests": counts}


def _saving(url: str, steps: int) -> None:
    model = Model(SMALL_TABLES, 100, "row_wise")
    with CheckpointManager(url, model.dmp, incremental=True) as manager:
        for step in range(1, steps + 1):
            for shard in model.tensors[: len(model.tensors) // 10]:
                shard[0] += 1
            manager.save(step)


def _restoring(url: str, step: int) -> None:
    CheckpointManager(url, Model(SMALL_TABLES, 100, "row_wise").dmp).restore(step=step)


def requests(settings: Settings) -> Figures:
    with _counting_server() as replies:
        return _row_reads(settings, replies)


def _row_reads(settings: Settings, replies: list[int]) -> Figures:
    values = np.arange(2**25, dtype=np.uint32).reshape(-1, 128).view(np.float32)
    embzarr.write("s3://bench/c", {"t": values})

    random = np.random.default_rng(0)
    reads: dict[str, Any] = {"1 row": [7], "100 random rows": random.integers(len(values), size=100)}
    reads |= {
        "10,000 random rows": random.integers(len(values), size=10_000),
        "10,000 adjacent rows": slice(10_000),
    }
    figures = {}
    for name, ids in reads.items():
        replies.clear()
        if embzarr.open("s3://bench/c").tables["t"].weight[ids].tobytes() != values[ids].tobytes():
            raise AssertionError("wrong rows")
        figures[f"S3, open a 128 MiB table and read {name}"] = {
            "requests": len(replies),
            "KiB": sum(replies) / 1024,
        }
    scattered = random.integers(len(values), size=20_000)
    np.save(ids_file := settings.folder / "ids.npy", scattered)
    exported = settings.folder / "rows.npy"
    ways: dict[str, Callable[[], object]] = {
        "Python": lambda: embzarr.open("s3://bench/c").tables["t"].weight[scattered],
        "rows": lambda: _run("rows", "s3://bench/c", "t", "--ids-file", ids_file, "--format", "csv"),
        "export": lambda: _run("export", "s3://bench/c", "t", exported, "--ids-file", ids_file),
    }
    for name, read in ways.items():
        replies.clear()
        read()
        figures[f"S3, 20,000 random ids by {name}"] = {"requests": len(replies), "KiB": sum(replies) / 1024}
    if np.load(exported).tobytes() != values[scattered].tobytes():
        raise AssertionError("wrong rows")
    return figures
