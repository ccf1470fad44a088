"""Save, load and pause on GPU shards beside DCP, with torch alone: `python -m benchmarks.cuda`.

Each rank holds its rows of one table as a DTensor. `--device cpu` runs the same code without a GPU.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from benchmarks.measuring import GIB, Figures, Samples, Settings
from benchmarks.ranks import launch, on_rank_0, together
from embzarr.torch import async_save, load, save


def _job(settings: Settings, device: str) -> Figures:
    rank, world = dist.get_rank(), dist.get_world_size()
    module = torch.get_device_module(device)
    module.set_device(rank)
    shard = torch.rand(int(settings.gib * GIB) // (512 * world), 128, device=device)
    expected, path = shard.clone(), settings.folder / "c"
    model = torch.nn.Embedding(1, 128)
    model.weight = torch.nn.Parameter(
        DTensor.from_local(shard, init_device_mesh(device, (world,)), [Shard(0)])
    )
    state = model.state_dict()
    engines: dict[str, Any] = {
        "embzarr": (lambda: save(path, model), lambda: load(path, model)),
        "DCP": (lambda: dcp.save(state, checkpoint_id=path), lambda: dcp.load(state, checkpoint_id=path)),
    }
    samples = Samples()
    for name in samples.rounds(settings.rounds, engines):
        on_rank_0(shutil.rmtree, path, True)
        samples.add("save, s", name, together(engines[name][0]).seconds)
        shard.zero_()
        samples.add(
            "load, warm, s",
            name,
            together(lambda name=name: (engines[name][1](), module.synchronize())).seconds,
        )
        if not torch.equal(shard, expected):
            raise AssertionError(f"{name} loaded wrong values")
    _time_pauses(samples, settings, model, device)
    return samples.medians()


def _time_pauses(samples: Samples, settings: Settings, model: torch.nn.Module, device: str) -> None:
    """Until training may change the model again. Both engines keep their pinned memory between saves."""
    on_gpu, path, writes = device == "cuda", settings.folder / "c", []
    group = dist.new_group(backend="gloo")  # DCP goes on using it in the background
    stager = DefaultStager(
        StagingOptions(use_pinned_memory=on_gpu, use_async_staging=False, use_non_blocking_copy=on_gpu)
    )
    engines: dict[str, Any] = {
        "embzarr": lambda: async_save(path, model),
        "DCP": lambda: dcp.async_save(
            model.state_dict(), checkpoint_id=path, async_stager=stager, process_group=group
        ),
    }

    def pause(name: str) -> None:
        writes.append(engines[name]())
        torch.get_device_module(device).synchronize()

    for name in samples.rounds(settings.rounds, engines):
        on_rank_0(shutil.rmtree, path, True)
        samples.add("pause of a background save, s", name, together(pause, name).seconds)
        writes.pop().result()
    stager.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--gib", type=float, default=2)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: needs a CUDA GPU.")
        return
    world, backend = (
        (torch.cuda.device_count(), "cpu:gloo,cuda:nccl") if options.device == "cuda" else (2, "gloo")
    )
    with tempfile.TemporaryDirectory(dir=".") as folder:
        figures = launch(world, _job, Settings(Path(folder), options.gib, 5), options.device, backend=backend)
    for work, engines in figures.items():
        print(f"{work}: " + ", ".join(f"{name} {seconds:.3f}" for name, seconds in engines.items()))


if __name__ == "__main__":
    main()
