"""Count the requests and bytes that row reads cost on S3, against moto on loopback."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import boto3
import numpy as np
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import embzarr
from benchmarks.measuring import Figures, Settings


def _run(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "embzarr", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def requests(settings: Settings) -> Figures:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, replies = DomainDispatcherApplication(create_backend_app), []

    def counting(request: Any, start_response: Callable[..., Any]) -> Iterable[bytes]:
        body = b"".join(moto(request, start_response))
        replies.append(len(body))
        return [body]

    server = make_server("127.0.0.1", 0, counting, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    boto3.client("s3", "us-east-1", endpoint_url=endpoint).create_bucket(Bucket="bench")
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
    server.shutdown()
    return figures
