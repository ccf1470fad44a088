"""What must hold on any accelerator. Each job runs on a rank, and is given a device and a folder."""

import contextlib
import copy

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import embzarr
from embzarr.torch import CheckpointManager, async_save, load, save

ROWS, DIM = 60_000, 64
IDS = np.arange(ROWS) * 7


def wait(device):
    torch.get_device_module(device).synchronize()


@contextlib.contextmanager
def on_another_stream(device, late=True):
    """With `late`, what the block queues is still to be done when it ends."""
    backend = torch.get_device_module(device)
    with (
        torch.no_grad(),
        backend.stream(backend.Stream()) if hasattr(backend, "Stream") else contextlib.nullcontext(),
    ):
        if late and device == "cuda":
            torch.cuda._sleep(10**9)
        yield


def build(device, seed=0, optimizer=torch.optim.Adagrad, rows=ROWS):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"user": nn.Embedding(rows, DIM), "head": nn.Linear(DIM, 2)}).to(device)
    return model, optimizer(model.parameters())


def train(model, optimizer, rows=slice(None)):
    for parameter in model.parameters():
        gradient = torch.zeros(parameter.shape, device="cpu")
        gradient[rows if parameter.shape[0] == ROWS else ...] = 0.25
        parameter.grad = gradient.to(parameter.device)
    optimizer.step()


def values(model, optimizer):
    wait(model.user.weight.device)
    state = optimizer.state_dict()["state"]
    tensors = [*model.parameters(), *(state[at][name] for at in sorted(state) for name in sorted(state[at]))]
    return [(each.device.type, each.detach().cpu().numpy().tobytes()) for each in tensors]


def assert_holds(path, expected, device):
    load(path, *(fresh := build(device, seed=9)))
    assert values(*fresh) == expected


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


class Count:
    def __init__(self, device):
        self.count = torch.zeros(2, device=device)

    def state_dict(self):
        return {"count": self.count, "seen": float(self.count[0])}

    def load_state_dict(self, state):
        self.count.copy_(state["count"])
        self.count.add_(0.5)


def optimizers_resume_exactly(device, folder):
    for kind in (torch.optim.Adagrad, torch.optim.Adam, torch.optim.ASGD):
        train(*(job := build(device, 0, kind, rows=50)))
        save(folder / kind.__name__, *job)
        load(folder / kind.__name__, *(resumed := build(device, 1, kind, rows=50)))
        assert values(*resumed) == values(*job), kind
        train(*job), train(*resumed)
        assert values(*resumed) == values(*job), kind


def a_save_waits_for_every_stream(device, folder):
    model, shared, own = holding(t=torch.zeros(ROWS, DIM, device=device)), Count(device), Count(device)
    wait(device)
    with on_another_stream(device):
        for tensor in (model.t, shared.count, own.count):
            tensor.add_(1)
    save(folder / "c", model, state={"shared": shared}, rank_state={"own": own})
    saved = embzarr.open(folder / "c")
    assert (saved.dense["t"][:] == 1).all()
    for state in (saved.state["shared"], saved.rank_state["own"][0]):
        assert (state["count"][:].tolist(), state["seen"]) == ([1, 1], 1)


def a_load_follows_queued_work_and_leaves_none(device, folder):
    model, count = holding(t=torch.zeros(DIM, ROWS, device=device).t()), Count(device)
    save(folder / "c", model, rank_state={"count": count})
    with on_another_stream(device):
        model.t.add_(1), count.count.add_(1)
    load(folder / "c", model, rank_state={"count": count})
    with on_another_stream(device, late=False):
        assert not model.t.cpu().any() and count.count.cpu().tolist() == [0.5, 0.5]
    wait(device)
    assert not model.t.cpu().any() and count.count.cpu().tolist() == [0.5, 0.5]


def a_background_save_holds_the_values_at_the_call(device, folder):
    job = build(device)
    for number, limit in enumerate([None, None, 0, 2**20, 20 * 2**20]):
        for base in (None, folder / f"{number}-full"):
            path = folder / f"{number}-{'delta' if base else 'full'}"
            train(*job, slice(number, None, 3))
            expected = values(*job)
            pending = async_save(path, *job, base=base, max_memory=limit)
            train(*job, slice(7))
            wait(device)
            pending.result()
            assert_holds(path, expected, device)


def a_delta_has_the_changed_rows_and_since_reads_them(device, folder):
    save(folder / "base", *(job := build(device)))
    load(folder / "base", *(served := build(device, seed=1)))
    with on_another_stream(device):
        job[0].user.weight[5:7].neg_()
        job[0].user.weight[-1:].mul_(2)
    save(folder / "delta", *job, base=folder / "base")
    patched = embzarr.open(folder / "delta").tables["user"].__embzarr_entry__().array("patch/rows")
    assert patched.read(patched.whole).tolist() == [5, 6, ROWS - 1]
    load(folder / "delta", *served, since=folder / "base")
    assert values(*served) == values(*job)


def every_type_and_stride_survives_a_delta(device, folder):
    def make():
        types = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
        tensors = {
            f"of_{name}": torch.zeros(2000, 67, dtype=getattr(torch, name)).to(device)
            for name in types.split()
        }
        zeros = lambda *shape, dtype=None: torch.zeros(shape, dtype=dtype, device=device)  # noqa: E731
        return holding(
            **tensors,
            column=zeros(1025, 2)[:, 0],
            last_byte=zeros(1025, 2, dtype=torch.uint8)[:, 1],
            transposed=zeros(64, 2000).t(),
            inner=zeros(2000, 90, dtype=torch.float16)[:, 3:70],
            channels_last=zeros(2000, 2, 4, 3).permute(0, 3, 1, 2),
            same_columns=zeros(2000, 1).expand(2000, 64),
            same_rows=zeros(1, 64).expand(2000, 64),
            scalar=zeros(),
            empty=zeros(0, 4),
        )

    def as_bytes(model):
        wait(device)
        plain = (
            each.cpu().reshape(-1).clone(memory_format=torch.contiguous_format) for each in model.buffers()
        )
        return [each.view(torch.uint8).numpy().tobytes() for each in plain]

    save(folder / "base", trained := make())
    load(folder / "base", served := make())
    for tensor in filter(torch.numel, trained.buffers()):
        changed = tensor[5:6] if tensor.dim() else tensor
        changed = changed[:, :1] if changed.dim() == 2 and not changed.stride(1) else changed
        changed.copy_(torch.ones(changed.shape, dtype=changed.dtype))
    save(folder / "delta", trained, base=folder / "base")
    async_save(folder / "later", trained, base=folder / "base").result()
    async_save(folder / "full", trained).result()
    load(folder / "delta", served, since=folder / "base")
    assert as_bytes(served) == as_bytes(trained) != as_bytes(make())
    for name in ("later", "full"):
        load(folder / name, fresh := make())
        assert as_bytes(fresh) == as_bytes(trained)


def rows_move_to_their_ids_and_no_update_is_lost(device, folder):
    model, _ = build(device)
    save(folder / "c", model, ids={"user": IDS})
    strided = copy.deepcopy(model)
    strided.user.weight = nn.Parameter(torch.zeros(ROWS, DIM + 2, device=device)[:, 2:])
    torch.use_deterministic_algorithms(True)
    try:
        load(folder / "c", strided, ids={"user": torch.from_numpy(IDS[::-1].copy()).to(device)})
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(strided.user.weight.cpu(), model.user.weight.cpu().flip(0))
    rows = embzarr.open(folder / "c").tables["user"].weight[torch.tensor([9, 3]).to(device)]
    assert rows.tolist() == model.user.weight.cpu()[[9, 3]].tolist()


def a_manager_restores_the_devices_generator(device, folder):
    def manager_of(job, ema):
        return CheckpointManager(folder, *job, state={"ema": ema}, rng=True, incremental=True)

    job, ema = build(device), build(device, seed=1)[0]
    with manager_of(job, ema) as manager:
        for step in (1, 2, 3):
            train(*job, slice(step))
            torch.rand(3, device=device).cpu()
            manager.save(step)
    unbroken = torch.rand(4, device=device).cpu()
    resumed, average = build(device, seed=2), build(device, seed=3)[0]
    assert manager_of(resumed, average).restore().step == 3
    assert torch.equal(torch.rand(4, device=device).cpu(), unbroken)
    assert values(*resumed) == values(*job) and torch.equal(average.user.weight.cpu(), ema.user.weight.cpu())


def a_default_device_changes_nothing(device, folder):
    train(*(job := build(device)))
    resumed, count = build(device, seed=1), Count(device)
    with torch.device(device):
        async_save(folder / "c", *job, rank_state={"count": count}, rng=True, ids={"user": IDS}).result()
        load(folder / "c", *resumed, rank_state={"count": count}, rng=True)
        embzarr.convert(folder / "c", folder / "dcp", to="dcp")
    assert values(*resumed) == values(*job)


ON_ONE_RANK = [
    optimizers_resume_exactly,
    a_save_waits_for_every_stream,
    a_load_follows_queued_work_and_leaves_none,
    a_background_save_holds_the_values_at_the_call,
    a_delta_has_the_changed_rows_and_since_reads_them,
    every_type_and_stride_survives_a_delta,
    rows_move_to_their_ids_and_no_update_is_lost,
    a_manager_restores_the_devices_generator,
    a_default_device_changes_nothing,
]


def sharded(device, axis, fill=1):
    """This rank's half of a table. With one GPU both ranks use it."""
    backend = torch.get_device_module(device)
    backend.set_device(dist.get_rank() % backend.device_count())
    whole = torch.arange(ROWS * DIM, dtype=torch.float32).reshape(ROWS, DIM) * fill
    half = whole.chunk(2, axis)[dist.get_rank()].contiguous().to(device)
    model = nn.ModuleDict({"user": nn.Embedding(1, DIM)})
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    model.user.weight = nn.Parameter(DTensor.from_local(half, mesh, [Shard(axis)], run_check=False))
    return model


def local(model):
    return model.user.weight.detach().to_local()


def shards_move_to_another_layout(device, folder):
    for axis in (0, 1):
        model, moved = sharded(device, axis), sharded(device, 1 - axis, fill=0)
        pending = async_save(folder / f"{axis}", model)
        local(model).zero_()
        pending.result()
        load(folder / f"{axis}", moved)
        assert torch.equal(local(moved).cpu(), local(sharded(device, 1 - axis)).cpu())
        local(moved)[3:4].add_(1)
        save(folder / f"{axis}-delta", moved, base=folder / f"{axis}")
        load(folder / f"{axis}-delta", again := sharded(device, 1 - axis, fill=0))
        assert torch.equal(local(again).cpu(), local(moved).cpu())
