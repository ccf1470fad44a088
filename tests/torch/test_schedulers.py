"""Schedulers whose parameter groups change between the save and the load."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import SWALR

from embzarr import MismatchError, UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.stack

RATES = {"a": 0.1, "b": 0.01, "c": 0.1}


class WarmUpAndHold(schedules.LRScheduler):
    """Keeps a list by group of its own, as facebookresearch/dlrm's scheduler does."""

    def get_lr(self):
        if self._step_count < 3:
            self.last_lr = [rate * self._step_count / 3 for rate in self.base_lrs]
        return self.last_lr


class Manual(schedules.LRScheduler):
    """Has lists that are not by group, as TorchEasyRec's ManualStepLR does."""

    def __init__(self, optimizer):
        self._sizes, self._factors = [2, 5], [0.1, 0.01]
        super().__init__(optimizer)

    def get_lr(self):
        passed = [
            factor for size, factor in zip(self._sizes, self._factors, strict=True) if size <= self.last_epoch
        ]
        return [rate * (passed[-1] if passed else 1) for rate in self.base_lrs]


class Floored(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.floors = np.array([group["lr"] / 20 for group in optimizer.param_groups])
        super().__init__(optimizer)

    def get_lr(self):
        return [
            max(float(low), rate / 2**self.last_epoch)
            for low, rate in zip(self.floors, self.base_lrs, strict=True)
        ]


class Delayed(schedules.LRScheduler):
    """Holds another scheduler, and a function."""

    def __init__(self, optimizer):
        self.after, self.is_due = schedules.CosineAnnealingLR(optimizer, 9), lambda epoch: epoch > 1
        super().__init__(optimizer)

    def get_lr(self):
        if self.is_due(self.last_epoch):
            self.after.step()
        return [group["lr"] for group in self.optimizer.param_groups]


class Halving:
    def __init__(self):
        self.factor = 2.0

    def __call__(self, step):
        self.factor /= 2
        return self.factor


def times(factor, optimizer):
    return [group["lr"] * factor for group in optimizer.param_groups]


SCHEDULES = {
    "step": lambda o: schedules.StepLR(o, 3),
    "multi-step": lambda o: schedules.MultiStepLR(o, [3, 5]),
    "constant": lambda o: schedules.ConstantLR(o, total_iters=5),
    "linear": schedules.LinearLR,
    "exponential": lambda o: schedules.ExponentialLR(o, 0.7),
    "polynomial": lambda o: schedules.PolynomialLR(o, 9, 2),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 5),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "lambda": lambda o: schedules.LambdaLR(o, [Halving() for _ in o.param_groups]),
    "multiplicative": lambda o: schedules.MultiplicativeLR(o, lambda step: 0.9),
    "cyclic": lambda o: schedules.CyclicLR(
        o, times(1, o), times(4, o), 2, max_momentum=times(9, o), base_momentum=0.01
    ),
    "one-cycle": lambda o: schedules.OneCycleLR(o, times(3, o), 12),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, factor=0.5, patience=1, min_lr=times(0.2, o)),
    "swa": lambda o: SWALR(o, times(0.1, o), 6),
    "chained": lambda o: schedules.ChainedScheduler([schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)]),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.MultiStepLR(o, [1]), schedules.CosineAnnealingLR(o, 4)], [2, 5]
    ),
    "own list by group": WarmUpAndHold,
    "own lists that are not": Manual,
    "own array by group": Floored,
    "nested": Delayed,
}


class Training:
    def __init__(self, groups, schedule, rates=RATES):
        self.model = nn.ParameterDict({name: nn.Parameter(torch.ones(1)) for name in rates})
        groups = [{"params": [self.model[name] for name in names], "lr": rates[names[0]]} for names in groups]
        self.optimizer = torch.optim.SGD(groups, momentum=0.5)
        self.scheduler = schedule(self.optimizer)

    def train(self, steps):
        for _ in range(steps):
            for parameter in self.model.values():
                parameter.grad = parameter.detach().clone()
            self.optimizer.step()
            self.scheduler.step(*[1.0] if isinstance(self.scheduler, schedules.ReduceLROnPlateau) else [])
        return {name: parameter.item() for name, parameter in self.model.items()}

    def call(self, function, path, **options):
        return function(path, self.model, self.optimizer, **{"scheduler": self.scheduler} | options)


@pytest.mark.parametrize("groups", [["ac", "b"], ["b", "ca"], ["c", "b", "a"]], ids="-".join)
@pytest.mark.parametrize("name", SCHEDULES)
def test_training_goes_on_as_if_unbroken(path, name, groups):
    unbroken, resumed = Training(["ac", "b"], SCHEDULES[name]), Training(groups, SCHEDULES[name])
    unbroken.train(3)
    unbroken.call(save, path)
    resumed.call(load, path)
    assert resumed.train(6) == unbroken.train(6)


def test_a_list_of_schedulers_through_a_manager(tmp_path):
    def start(groups):
        job = Training(groups, schedules.LinearLR)
        other = schedules.ExponentialLR(job.optimizer, 0.5)
        return (
            job,
            other,
            CheckpointManager(tmp_path, job.model, job.optimizer, scheduler=[job.scheduler, other]),
        )

    job, other, manager = start(["ac", "b"])
    job.train(2), other.step(), manager.save(2), manager.wait()
    resumed, its_other, manager = start(["b", "a", "c"])
    manager.restore()
    assert (resumed.scheduler.last_epoch, its_other.last_epoch, its_other.base_lrs) == (
        2,
        1,
        [0.01, 0.1, 0.1],
    )
    with pytest.raises(MismatchError, match="2 schedulers were saved"):
        resumed.call(load, tmp_path / "step-2")


def test_groups_with_different_rates_cannot_be_joined(path):
    Training(["ac", "b"], schedules.LinearLR).call(save, path)
    joined = Training(["abc"], schedules.LinearLR)
    before = joined.scheduler.state_dict()
    with pytest.raises(MismatchError, match=r"'a' and 'b' now share a parameter group.*keep_hyperparameters"):
        joined.call(load, path)
    assert joined.scheduler.state_dict() == before
    joined.call(load, path, keep_hyperparameters=True)
    assert joined.scheduler.base_lrs == [0.1]


def test_a_list_that_may_or_may_not_be_by_group_is_refused_once_the_groups_change(path):
    saved = Training(["ac", "b"], schedules.LinearLR)
    saved.scheduler.seen = [3, 4]
    saved.call(save, path)
    (same := Training(["ac", "b"], schedules.LinearLR)).call(load, path)
    assert same.scheduler.seen == [3, 4]
    with pytest.raises(MismatchError, match=r"nothing shows whether LinearLR\['seen'\]"):
        Training(["b", "ac"], schedules.LinearLR).call(load, path)


def test_rates_follow_a_renamed_parameter_and_a_new_one_keeps_its_own(path):
    Training(["ac", "b"], lambda o: schedules.StepLR(o, 3)).call(save, path)
    job = Training(
        ["n", "x", "ac"], lambda o: schedules.StepLR(o, 3), {"a": 1.0, "c": 1.0, "x": 1.0, "n": 7.0}
    )
    report = job.call(load, path, rename={"b": "x"}, strict=False)
    assert job.scheduler.base_lrs == [7.0, 0.01, 0.1]
    assert ("n", "its rates in the StepLR, as none were saved") in report.initialised


def test_what_is_refused(tmp_path):
    job = Training(["abc"], schedules.LinearLR)
    job.call(save, tmp_path / "with")
    job.call(save, tmp_path / "without", scheduler=None)
    with pytest.raises(MismatchError, match="the scheduler is a ConstantLR, and a LinearLR was saved"):
        Training(["abc"], schedules.ConstantLR).call(load, tmp_path / "with")
    with pytest.raises(MismatchError, match=r"no state for scheduler=.*strict=False"):
        job.call(load, tmp_path / "without")
    with pytest.raises(UsageError, match="an optimizer that was not passed"):
        save(tmp_path / "c", job.model, scheduler=job.scheduler)
    with pytest.raises(UsageError, match="a dict does not"):
        job.call(save, tmp_path / "c", scheduler=job.scheduler.state_dict())


def test_ranks_that_step_differently_are_refused(path):
    @on_ranks(2)
    def _():
        job = Training(["abc"], lambda o: schedules.StepLR(o, 9))
        job.scheduler.last_epoch = dist.get_rank()
        with pytest.raises(UsageError, match="disagree on 'last_epoch' of the StepLR"):
            job.call(save, path)
