"""A manager goes on from a run that has been copied, archived, repaired, erased or rewritten."""

import copy

import pytest
import torch

import embzarr
from embzarr.torch import CheckpointManager, load
from tests.checkpoint.test_parts import written_again
from tests.support.damage import flip_bit
from tests.support.histories import files_of
from tests.support.reads import size_of
from tests.support.runs import lose_a_file, names, restored, run_steps
from tests.support.state import Holder, assert_identical

IDS = [f"person-{n:05}" for n in range(4000)]


class Training:
    def __init__(self, folder, width=32, tables=("user", "item"), **options):
        torch.manual_seed(0)
        self.model = torch.nn.ModuleDict(
            {name: torch.nn.Embedding(4000 + len(name), width) for name in tables}
        )
        self.model["user"] = torch.nn.Embedding(4000, width)
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.job = {
            "scheduler": self.scheduler,
            "state": {"ema": copy.deepcopy(self.model), "count": Holder({"n": torch.tensor(3)})}
            if width == 32
            else {},
            "rng": True,
        }
        self.manager = CheckpointManager(
            folder,
            self.model,
            self.optimizer,
            ids={"user": IDS},
            incremental=True,
            background=False,
            **self.job,
            **options,
        )

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            sum(each(torch.randint(100, (20,))).square().sum() for each in self.model.values()).backward()
            self.optimizer.step(), self.scheduler.step()
            self.manager.save(step)
        return self

    def state(self):
        return [
            each.state_dict()
            for each in (self.model, self.optimizer, self.scheduler, *self.job["state"].values())
        ]


@pytest.fixture
def run(tmp_path):
    Training(tmp_path / "run", keep_last=None).train(range(1, 7))
    embzarr.Run(tmp_path / "run").pin(4)
    return tmp_path / "run"


@pytest.mark.parametrize(
    "command", [embzarr.copy, embzarr.archive, embzarr.repair, lambda *at: embzarr.rewrite(*at, tables={})]
)
def test_a_job_resumes_exactly_and_goes_on_with_deltas(run, tmp_path, command):
    command(run, new := tmp_path / "new")
    listed = [
        [(c.name, c.time, c.base, c.state, c.pin_reason) for c in embzarr.Run(at).checkpoints]
        for at in (run, new)
    ]
    assert listed[0] == listed[1] and size_of(new) < 1.15 * size_of(run)
    states = []
    for folder in (run, new):
        job = Training(folder, keep_last=1)
        assert job.manager.restore().step == 6
        states.append(job.train([7, 8]).state())
    assert_identical(*states)
    assert names(new) == names(run) >= {"step-4"} and embzarr.Run(new)[8].base


def test_a_job_resumes_without_an_erased_id(run, tmp_path):
    embzarr.erase(run, tmp_path / "new", "user", ["person-00007"])
    assert not any(b"person-00007" in data for data in files_of(tmp_path / "new").values())
    job = Training(tmp_path / "new")
    job.manager = CheckpointManager(tmp_path / "new", job.model, job.optimizer, **job.job)
    job.manager.restore()
    weight = job.model["user"].weight
    assert job.manager.ids["user"][6:9] == [IDS[6], None, IDS[8]] and weight[6].all()
    assert not any(
        each[7].any()
        for each in (weight, job.optimizer.state[weight]["sum"], job.job["state"]["ema"]["user"].weight)
    )


def test_a_job_resumes_with_a_narrower_table_and_without_another(tmp_path):
    old = Training(tmp_path / "run", 16).train([1, 2, 3])
    embzarr.rewrite(
        tmp_path / "run", tmp_path / "new", tables={"user": lambda rows: rows[:, :8], "item": None}
    )
    job = Training(tmp_path / "new", 8, tables=["user"])
    assert job.manager.restore().step == 3 and job.scheduler.last_epoch == 3
    assert torch.equal(weight := job.model["user"].weight, old.model["user"].weight[:, :8])
    assert not job.optimizer.state[weight]["sum"].any()
    job.train([4])


def test_every_load_of_a_salvaged_checkpoint_says_so(run, tmp_path):
    flip_bit(run / "step-1/tables/user/weight/c.0.0", 9)
    embzarr.repair(run / "step-1", tmp_path / "new", salvage=True)
    with pytest.warns(embzarr.CheckpointWarning, match="salvaged"):
        report = load(tmp_path / "new", Training(tmp_path / "unused").model, weights_only=True)
    assert "rows lost the values: 0 to 124" in str(report)


def test_a_job_resumes_from_what_a_writer_made_of_its_checkpoint(run, tmp_path):
    written_again(embzarr.Run(run)[6], tmp_path / "new")
    states = []
    for path in (run / "step-6", tmp_path / "new"):
        job = Training(tmp_path / "unused")
        load(path, job.model, job.optimizer, **job.job)
        states.append([job.state(), torch.rand(3)])
    assert_identical(*states)


@pytest.mark.parametrize("command", [embzarr.copy, embzarr.archive])
def test_a_rollback_is_kept(tmp_path, command):
    run_steps(run := tmp_path / "run", [1, 2, 3, 4], keep_last=None)
    run_steps(run, [5], restore={"step": 2})
    command(run, tmp_path / "new")
    lose_a_file(tmp_path / "new/step-5")
    with pytest.warns(embzarr.CheckpointWarning):
        assert restored(tmp_path / "new", fallback=True) == 2


def test_a_mirror_knows_of_a_rollback_whose_steps_the_run_has_pruned(tmp_path):
    run_steps(run := tmp_path / "run", [1, 2, 3, 4], keep_last=4)
    embzarr.copy(run, mirror := tmp_path / "mirror")
    run_steps(run, [5, 6, 7, 8], restore={"step": 2}, keep_last=1)
    embzarr.copy(run, mirror)
    assert [each.step for each in embzarr.Run(mirror).checkpoints if each.state == "abandoned"] == [3, 4]


def test_prune_applies_the_runs_rules_and_both_sides_pins(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    run_steps(run, [1, 2, 3], keep_last=3)
    embzarr.Run(run).pin(1), embzarr.copy(run, mirror), embzarr.Run(mirror).pin(2), embzarr.Run(run).unpin(1)
    run_steps(run, [4, 5, 6, 7])
    embzarr.copy(run, mirror)
    assert list(embzarr.Run(mirror)) == [1, 2, 3, 5, 6, 7]
    assert "'step-1', 'step-3': pruned" in str(embzarr.copy(run, mirror, prune=True))
    assert list(embzarr.Run(mirror)) == [2, 5, 6, 7]
    run_steps(other := tmp_path / "other", [9])
    with pytest.raises(embzarr.UsageError, match="holds another run"):
        embzarr.copy(other, mirror, prune=True)
