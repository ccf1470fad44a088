"""Ways to save and load a sharded model. Every save ends with its data on disk."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import embzarr.dcp
import embzarr.torchrec
from benchmarks.measuring import fsync_all
from benchmarks.models import Model
from benchmarks.ranks import on_rank_0


class Engine(Protocol):
    name: str

    def save(self, path: Path, model: Model) -> None: ...

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None: ...


def installed(engine: Engine) -> bool:
    missing = [name for name in getattr(engine, "needs", ()) if not find_spec(name)]
    if missing and not dist.get_rank():
        print(f"{engine.name} is left out, as {missing[0]} is not installed.", flush=True)
    return not missing


class Embzarr:
    name = "embzarr"

    def save(self, path: Path, model: Model) -> None:
        embzarr.torchrec.save(path, model.dmp)

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        embzarr.torchrec.load(path, model.dmp)  # always with optimizer state


class DropIn:
    """`embzarr.dcp`, with the live objects or with the state dicts that DCP is given."""

    def __init__(self, is_live: bool) -> None:
        self.name, self._is_live = "drop-in" if is_live else "drop-in, state dicts", is_live

    def _state(self, model: Model) -> dict[str, Any]:
        return (
            {"model": model.dmp, "optim": model.dmp.fused_optimizer} if self._is_live else model.state_dict()
        )

    def save(self, path: Path, model: Model) -> None:
        embzarr.dcp.save(self._state(model), checkpoint_id=path)

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        embzarr.dcp.load(self._state(model), checkpoint_id=path)


class Dcp:
    def __init__(self, threads: int) -> None:
        self.name, self._threads = f"DCP ({threads})", threads

    def writer(self, path: Path) -> Any:
        return dcp.FileSystemWriter(path, thread_count=self._threads, sync_files=True)

    def save(self, path: Path, model: Model) -> None:
        dcp.save(model.state_dict(), storage_writer=self.writer(path))

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        dcp.load(model.state_dict(weights_only), checkpoint_id=path)


class Torchsnapshot:
    """Weights and optimizer get a snapshot each, as it cannot restore a part of one."""

    name = "torchsnapshot"
    needs = ("torchsnapshot",)

    def save(self, path: Path, model: Model) -> None:
        import torchsnapshot

        for key, state in model.state_dict().items():
            torchsnapshot.Snapshot.take(str(path / key), {key: torchsnapshot.StateDict(state)})
        on_rank_0(fsync_all, path)  # it does not sync by itself

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        import torchsnapshot

        for key, state in model.state_dict(weights_only).items():
            torchsnapshot.Snapshot(str(path / key)).restore({key: torchsnapshot.StateDict(state)})


class Safetensors:
    """A file per rank, mapped into memory to load. It cannot reshard."""

    name = "safetensors"
    needs: tuple[str, ...] = ("safetensors",)

    def save(self, path: Path, model: Model) -> None:
        import safetensors.numpy

        (folder := path / str(dist.get_rank())).mkdir(parents=True)
        # As NumPy views, since the library refuses tensors that share a kernel's storage.
        safetensors.numpy.save_file({str(i): t.numpy() for i, t in enumerate(model.tensors)}, folder / "all")
        fsync_all(folder)

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        import safetensors

        with safetensors.safe_open(path / str(dist.get_rank()) / "all", "pt") as file:
            for i, tensor in enumerate(model.tensors):
                tensor.copy_(file.get_tensor(str(i)))


class RunaiStreamer(Safetensors):
    """Reads the same files on native threads, into a buffer from which each tensor is copied."""

    name = "Run:ai streamer"
    needs = ("safetensors", "runai_model_streamer")

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        with import_module("runai_model_streamer").SafetensorsStreamer() as streamer:
            streamer.stream_file(str(path / str(dist.get_rank()) / "all"), owned=False)
            for name, tensor in streamer.get_tensors():
                model.tensors[int(name)].copy_(tensor)


def _write_durably(file: Any, data: Any) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


class Raw:
    """A file per shard, on four threads, with no metadata and no checks. It cannot reshard."""

    name = "raw bytes"

    def save(self, path: Path, model: Model) -> None:
        path.mkdir(exist_ok=True)
        self._each(path, model, "wb", _write_durably)

    def load(self, path: Path, model: Model, weights_only: bool = False) -> None:
        self._each(path, model, "rb", lambda file, data: file.readinto(data))

    def _each(self, path: Path, model: Model, mode: str, use: Callable[[Any, Any], object]) -> None:
        def one(index: int) -> None:
            with open(path / f"{dist.get_rank()}-{index}", mode) as file:
                use(file, model.tensors[index].numpy())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(one, range(len(model.tensors))))
