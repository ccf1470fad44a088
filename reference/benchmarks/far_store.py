"""Save to and load from SeaweedFS through 30 ms of added latency, beside plain puts and gets."""

import itertools
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import obstore
import obstore.store
import torch.distributed as dist

import embzarr.torchrec
from benchmarks.latency import Proxy, delaying
from benchmarks.measuring import Figures, Samples, Settings
from benchmarks.models import DIM, Model
from benchmarks.ranks import launch, on_rank_0, together
from benchmarks.servers import BUCKET, environment_for, seaweedfs
from benchmarks.training import TABLES, rows_for
from embzarr.storage.remote import RemoteStore

LATENCY = 0.03
_numbers = itertools.count()


def large_tables(settings: Settings) -> Figures:
    return _measure(settings, "large tables", TABLES, rows_for(settings.gib))


def small_tables(settings: Settings) -> Figures:
    return _measure(settings, "1,000 small tables", 1000, 100)


def _measure(settings: Settings, name: str, tables: int, rows: int) -> Figures:
    if not shutil.which("weed"):
        print("The far store is left out, as SeaweedFS's `weed` is not on the path.")
        return {}
    with seaweedfs(settings.folder) as server, delaying(server.port, LATENCY) as proxy:
        figures: Figures = launch(2, _job, settings, f"far store, {name}", tables, rows, server.port, proxy)
    return figures


def _client(port: int) -> Any:
    options: Any = {"allow_http": True}
    return obstore.store.S3Store(BUCKET, endpoint=f"http://127.0.0.1:{port}", client_options=options)


class _Plain:
    """The same objects as a checkpoint has, one request for each, with as many in flight as embzarr has."""

    def __init__(self, port: int, bodies: list[Any]) -> None:
        self._client, self._places = _client(port), [np.frombuffer(body, np.uint8).copy() for body in bodies]

    def save(self, name: str) -> None:
        self._each(name, lambda key, place: obstore.put(self._client, key, place.data, use_multipart=False))

    def load(self, name: str) -> None:
        def get(key: str, place: Any) -> None:
            place.data[:] = memoryview(obstore.get(self._client, key).bytes())

        self._each(name, get)

    def _each(self, name: str, use: Callable[[str, Any], object]) -> None:
        keys = (f"{name}/{dist.get_rank()}-{number}" for number in itertools.count())
        with ThreadPoolExecutor(RemoteStore.threads_for_small_io) as pool:
            list(pool.map(use, keys, self._places))


def _job(settings: Settings, work: str, tables: int, rows: int, server_port: int, proxy: Proxy) -> Figures:
    os.environ.update(environment_for(proxy.port))
    model, near, samples = Model(tables, rows, "row_wise"), _client(server_port), Samples()
    columns = Model(tables, rows, "column_wise") if tables == TABLES else None
    model.fill()

    def objects(name: str) -> dict[str, int]:
        return {item["path"]: item["size"] for page in obstore.list(near, name) for item in page}

    def save(name: str) -> None:
        embzarr.torchrec.save(f"s3://{BUCKET}/{name}", model.dmp)

    def load(name: str, into: Model = model) -> None:
        embzarr.torchrec.load(f"s3://{BUCKET}/{name}", into.dmp)

    save(first := f"round-{next(_numbers)}")
    sizes = objects(first)
    share = sorted(sizes, key=sizes.__getitem__, reverse=True)[dist.get_rank() :: dist.get_world_size()]
    plain = _Plain(proxy.port, [obstore.get(near, path).bytes() for path in share])
    engines = {"embzarr": (save, load), "plain requests": (plain.save, plain.load)}
    for engine in samples.rounds(settings.rounds, engines):
        name = f"round-{next(_numbers)}"
        samples.add(f"{work}, save, s", engine, together(engines[engine][0], name).seconds)
        if engine == "embzarr":
            model.clear()
        samples.add(f"{work}, load, s", engine, together(engines[engine][1], name).seconds)
        model.check(work)
        if columns and engine == "embzarr":
            columns.clear()
            before, weights = proxy.replied.value, tables * rows * DIM * 4
            samples.add(f"{work}, load into column-wise, s", engine, together(load, name, columns).seconds)
            fetched = (proxy.replied.value - before) / weights
            samples.add(f"{work}, load into column-wise, bytes fetched / weights", engine, fetched)
            columns.check(work, weights_only=True)
        if columns:
            on_rank_0(lambda name=name: obstore.delete(near, list(objects(name))))
    return samples.medians()
