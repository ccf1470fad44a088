"""Jobs that cross features at random and are restarted, against a run that was never interrupted.

The unbroken run is one process that gives each id a row for good, and never saves or loads. The job's ids
move about. `pytest --long` runs many more seeds.
"""

import copy
import random
import zlib
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torchrec.distributed import DistributedModelParallel, types

import embzarr
from embzarr import MismatchError
from embzarr.torch import CheckpointManager, load, save
from tests.support.models import Table, assemble, local_shards, place, region, shard_plan
from tests.support.optimizers import UNUSUAL, Lookahead
from tests.support.ranks import run

DIM, ALL_IDS, MOST_RANKS = 16, 400, 3
ITEM = "sparse.embedding_bags.item.weight"
BY_ID = (ITEM, "out.weight", "bias", "seen")
FOLLOWERS = {"out": "item", "bias": "item", "seen": "item"}
FUSED_PLANS = ["row_wise", "column_wise", "table_wise", "data_parallel", "plain"]
TORCH_PLANS = ["dtensor_rows", "dtensor_columns", "plain"]
ADAGRAD = partial(torch.optim.Adagrad, eps=1e-3)
OPTIMIZERS = [ADAGRAD, torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9), torch.optim.NAdam, *UNUSUAL]


def values_for(*seeds, size=DIM):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seeds).encode()))
    return torch.randn(size, generator=generator)


class Net(nn.Module):
    def __init__(self, rows, device="cpu"):
        super().__init__()
        config = torchrec.EmbeddingBagConfig(rows, DIM, "item", feature_names=["f"])
        self.sparse = torchrec.EmbeddingBagCollection([config], device=torch.device(device))
        self.out, self.bias = nn.Embedding(rows, 4), nn.Parameter(torch.randn(rows))
        self.head = nn.Parameter(values_for("head", size=(3, 5)))
        self.frozen = nn.Embedding(7, 4).requires_grad_(False)
        self.register_buffer("seen", torch.zeros(rows))


class Average:
    """Of the bias, under the model's key."""

    def __init__(self, rows):
        self.bias = torch.full((rows,), 7.0)

    def state_dict(self):
        return {"bias": self.bias}

    def load_state_dict(self, saved):
        self.bias = saved["bias"]


class Trainer:
    """`numbers` has the number of the id in each row, which is what training depends on."""

    def __init__(self, make_optimizer, plan, rows, ranks=None):
        self.is_sharded = plan in FUSED_PLANS[:-1]
        self.model = self.net = Net(rows, "meta" if self.is_sharded else "cpu")
        self.numbers, self.ranks, self.optimizer = [None] * rows, ranks, []
        if self.is_sharded:
            _apply_optimizer_in_backward(
                torch.optim.Adagrad, self.net.sparse.parameters(), {"lr": 0.1, "eps": 1e-3}
            )
            tables = types.EmbeddingModuleShardingPlan(
                {"item": shard_plan(Table("item", plan, rows, DIM), place()[1])}
            )
            self.model = DistributedModelParallel(
                self.net, device=torch.device("cpu"), plan=types.ShardingPlan({"sparse": tables})
            )
            self.optimizer = [self.model.fused_optimizer]
        elif plan != "plain":
            mesh, table = DeviceMesh("cpu", list(range(place()[1]))), self.net.sparse.embedding_bags["item"]
            table.weight = nn.Parameter(
                distribute_tensor(table.weight.data, mesh, [Shard(int(plan == "dtensor_columns"))])
            )
        self.dense = {key: p for key, p in self.model.named_parameters() if p.requires_grad}
        if self.is_sharded and plan != "data_parallel":
            self.dense.pop(ITEM, None)
        self.optimizer.append(make_optimizer(list(self.dense.values()), lr=0.1))
        self.state = {"average": Average(rows), "steps": torchmetrics.SumMetric(sync_on_compute=False)}
        for key in ("out.weight", "bias"):  # replicas must start alike
            self.tensors()[key].copy_(values_for(key, rows, size=self.tensors()[key].shape))

    def tensors(self):
        return {**self.model.state_dict(), "average": self.state["average"].bias}

    def admit(self, row, number):
        self.numbers[row], tensors = number, self.tensors()
        slow = self.optimizer[-1].state if isinstance(self.optimizer[-1], Lookahead) else {}
        for key in (ITEM, "out.weight", "bias", "average"):
            copies = [slow[self.dense[key]]["slow"]] if slow and key in self.dense else []
            for offsets, shard in (
                each for tensor in (tensors[key], *copies) for each in local_shards(tensor)
            ):
                initial = values_for(key, number, size=tuple(tensors[key].shape[1:]))
                if offsets[0] <= row < offsets[0] + len(shard):
                    shard[row - offsets[0]] = initial[region(offsets, shard)[1:]]

    def gradient(self, key, step, shape):
        whole = torch.zeros(shape)
        for row, number in enumerate(self.numbers):
            if number is not None and (number + step) % 3 == 0:
                whole[row] = values_for(key, number, step, size=tuple(shape[1:]))
        return whole

    def train(self, step):
        for optimizer in self.optimizer:
            optimizer.zero_grad()
        for key, p in self.dense.items():
            if key != ITEM or not self.is_sharded:
                whole = (
                    values_for(key, step, size=p.shape)
                    if key == "head"
                    else self.gradient(key, step, p.shape)
                )
                p.grad = (
                    distribute_tensor(whole, p.device_mesh, p.placements)
                    if hasattr(p, "placements")
                    else whole
                )
        if self.is_sharded:
            rows = torch.arange(len(self.numbers))
            found = self.net.sparse(torchrec.KeyedJaggedTensor(["f"], rows, lengths=torch.ones_like(rows)))
            (found.values() * self.gradient(ITEM, step, (len(rows), DIM))).sum().backward()
        for optimizer in self.optimizer:
            optimizer.step()
        used = self.gradient("bias", step, (len(self.numbers),)) != 0
        self.net.seen += used * (place()[0] + 1 if self.ranks is None else self.ranks)
        self.state["average"].bias.lerp_(self.net.bias.detach(), 0.5)
        self.state["steps"].update(float(self.ranks is not None or place()[0] == 0))

    def by_id(self, numbers):
        """Collective. Each rank has its own counts."""
        rows, tensors = [self.numbers.index(number) for number in numbers], self.tensors()
        whole = {key: tensors[key].numpy() for key in ("out.weight", "bias", "average")}
        whole |= {ITEM: assemble(local_shards(tensors[ITEM]), self.ranks is None and dist.is_initialized())}
        seen = self.net.seen if self.ranks is None else self.net.seen[place()[0]]
        return {key: values[rows] for key, values in (whole | {"seen": seen.numpy()}).items()} | {
            "head": tensors["head"].numpy()
        }


def unbroken(make_optimizer, history):
    trainer = Trainer(make_optimizer, "plain", ALL_IDS, ranks=torch.arange(1.0, MOST_RANKS + 1)[:, None])
    trainer.net.seen = torch.zeros(MOST_RANKS, ALL_IDS)
    for event in history:
        replay(trainer, *event)
    return trainer


def replay(trainer, event, value):
    if event == "train":
        trainer.train(value)
    elif event == "admit":
        trainer.admit(value, value)
    else:  # on another world size, every rank goes on from the first one's counts
        trainer.net.seen[:] = trainer.net.seen[0].clone()


@dataclass
class Saved:
    """What the job knew at its last save."""

    history: list = field(default_factory=list)
    ids: list = field(default_factory=lambda: [None] * 24)
    numbers: dict = field(default_factory=dict)
    """By id. An id may be renamed, and keeps its number."""
    step: int = 0
    world: int = 0
    path: str | None = None


class Life:
    """One process's part of a job, from a start to a kill. Every rank draws the same choices."""

    def __init__(self, folder, seed, life, saved):
        scenario, self.random = random.Random(seed), random.Random(f"{seed} {life}")
        self.make_optimizer = ADAGRAD if seed % 3 == 0 else scenario.choice(OPTIMIZERS)
        self.name = scenario.choice([lambda n: f"id-{n}", lambda n: n * 1_000_003 - 50])
        self.skip = scenario.choice([[], ["frozen"]])
        self.folder, self.saved, self.now = folder, saved, copy.deepcopy(saved)
        self.now.world, self.names = place()[1], iter(range(1000 * life, 1000 * life + 1000))
        plans = FUSED_PLANS if self.make_optimizer is ADAGRAD else TORCH_PLANS
        self.plan = self.random.choice(plans) if dist.is_initialized() else "plain"
        self.follower = self.base = None

    def start(self):
        way = self.random.choice(["same", "grow", "moved", "warm start"]) if self.saved.path else "fresh"
        ids, old = self.now.ids, set(self.now.ids) - {None}
        if way in ("moved", "warm start"):
            kept = self.random.sample(sorted(old), max(1, len(old) - self.random.randrange(3)))
            ids[:] = [*kept, *self.new_ids(self.random.randrange(3)), *[None] * self.random.randrange(8, 14)]
            self.random.shuffle(ids)
        ids += [None] * 6 * (way == "grow")
        torch.manual_seed(self.random.randrange(1000))
        job = self.job = Trainer(self.make_optimizer, self.plan, len(ids))
        self.arguments = {"state": job.state, "skip": self.skip}
        given = {"item": ids, **FOLLOWERS, "*": None} if place()[0] == 0 or self.saved.step % 2 else None
        self.manager = CheckpointManager(
            f"{self.folder}/job",
            job.model,
            job.optimizer,
            ids=given if way in ("moved", "fresh") else None,
            incremental=self.random.random() < 0.5,
            background=self.random.random() < 0.5,
            **self.arguments,
        )
        if way == "warm start":
            load(self.saved.path, job.model, job.optimizer, ids=given, **self.arguments)
        elif way == "moved" and old - set(ids):
            with pytest.raises(MismatchError, match="evict=True"):
                self.manager.restore()
            self.manager.restore(evict=True)
        else:
            assert self.manager.restore(grow=way == "grow").step == self.saved.step
        if way in ("same", "grow"):
            held = self.manager.ids["item"]
            assert held + [None] * (len(ids) - len(held)) == ids
        if self.saved.world not in (0, self.now.world):
            self.now.history.append(("resize", None))
        self.twin, self.is_relabelled = unbroken(self.make_optimizer, self.now.history), False
        job.numbers = [self.now.numbers[each] if each in old else None for each in ids]
        for row in (row for row, each in enumerate(ids) if each is not None and each not in old):
            self.admit_at(row)
        if way == "fresh":
            self.save()  # with no ids yet
            self.admit()

    def new_ids(self, count):
        return [self.name(next(self.names)) for _ in range(count)]

    def happen(self, *event):
        self.now.history.append(event)
        replay(self.twin, *event)

    def admit_at(self, row):
        number = sum(event == "admit" for event, _ in self.now.history)
        self.now.numbers[self.now.ids[row]] = number
        self.job.admit(row, number)
        self.happen("admit", number)

    def admit(self):
        spare = [row for row, each in enumerate(self.now.ids) if each is None]
        for row in self.random.sample(spare, min(len(spare), 4)):
            (self.now.ids[row],), self.is_relabelled = self.new_ids(1), True
            self.admit_at(row)

    def rename(self):
        row = self.random.choice([row for row, each in enumerate(self.now.ids) if each is not None])
        (self.now.ids[row],), self.is_relabelled = self.new_ids(1), True
        self.now.numbers[self.now.ids[row]] = self.job.numbers[row]

    def train(self):
        self.job.train(self.now.step)
        self.happen("train", self.now.step)
        self.now.step += 1

    def new_labels(self):
        """Ids are passed only once they have changed, so every other save has to carry them on."""
        ids = {"item": self.now.ids} if self.is_relabelled and place()[0] == 0 else None
        self.is_relabelled = False
        return ids

    def save(self):
        self.train()
        self.manager.save(self.now.step, ids=self.new_labels())
        self.manager.wait()
        self.now.path = f"{self.folder}/job/step-{self.now.step}"
        self.saved = copy.deepcopy(self.now)
        self.check_checkpoint(self.now.path)

    def publish(self):
        """A plain save beside the manager's, and an evaluator that follows it whatever was done to it."""
        path, rows = f"{self.folder}/{self.name(next(self.names))}", len(self.now.ids)
        save(
            path, self.job.model, self.job.optimizer, base=self.base, ids=self.new_labels(), **self.arguments
        )
        self.check_checkpoint(path)
        model, since = self.follower or (Net(rows), None)
        for tensor in self.random.sample(list(model.state_dict().values()), 2):
            tensor[self.random.randrange(len(tensor))] += 1
        load(path, model, since=since, skip=["frozen"])
        load(path, whole := Net(rows), skip=["frozen"])
        for key in (*BY_ID, "head"):
            assert torch.equal(model.state_dict()[key], whole.state_dict()[key]), key
        self.follower, self.base = (model, path), self.base or path

    def known(self):
        ids = [each for each in self.now.ids if each is not None]
        return ids, [self.now.numbers[each] for each in ids]

    def check_checkpoint(self, path):
        checkpoint, (ids, numbers) = embzarr.open(path), self.known()
        expected = self.twin.by_id(numbers)
        for name, key in (("item", ITEM), ("out", "out.weight")):
            table = checkpoint.tables[name]
            assert table.ids.tolist() == self.now.ids
            self.assert_close(table[table.rows_of(ids)], expected[key], key)
        assert checkpoint.dense["bias"].follows == ITEM and embzarr.verify(path).ok

    def check(self):
        found, expected = (each.by_id(self.known()[1]) for each in (self.job, self.twin))
        for key in expected:
            self.assert_close(found[key], expected[key], key)
        assert self.job.state["steps"].compute() == (0 if place()[0] else self.now.step)

    def assert_close(self, found, expected, key):
        tolerance = 1e-5 if self.make_optimizer is ADAGRAD else 0  # fused kernels round otherwise
        np.testing.assert_allclose(
            found, expected, rtol=0, atol=tolerance, err_msg=f"{key} under {self.plan}"
        )

    def live(self):
        self.start()
        actions = [self.train, self.train, self.admit, self.rename, self.save, self.publish]
        for action in [
            self.train,
            *self.random.choices(actions, k=5),
            self.save,
            *self.random.choices(actions, k=2),
        ]:
            action()
            self.check()
        return self.saved


def live(folder, seed, life, saved):
    return Life(folder, seed, life, saved).live()


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(300 if metafunc.config.getoption("--long") else 12))


def test_a_job_that_is_restarted_equals_the_unbroken_run(tmp_path, seed):
    worlds, saved = random.Random(seed), Saved()
    for life in range(4):
        world, job = worlds.choice([None, 2, 2, 3]), partial(live, str(tmp_path), seed, life, saved)
        saved = run(world, job)[0] if world else job()
