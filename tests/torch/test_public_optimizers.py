"""Every optimizer of five public packages: what `torch.save` resumes exactly, a checkpoint does too."""

import importlib
import inspect
import io
import random
import re
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from embzarr import CheckpointError
from embzarr.torch import load, save

PACKAGES = ["pytorch_optimizer", "madgrad", "schedulefree", "prodigyopt", "torchao.optim"]
MOST_REFUSED, LEAST_EXACT = 3, 145
STEPS = 7


def classes_in(package):
    found = vars(importlib.import_module(package)).values()
    found = [each for each in found if inspect.isclass(each) and hasattr(each, "load_state_dict")]
    return [each for each in dict.fromkeys(found) if hasattr(each, "zero_grad") and hasattr(each, "step")]


def make(cls, model):
    first, *others = inspect.signature(cls).parameters
    if first in ("optimizer", "base"):
        return cls(torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    needs = {"lr": 0.01, "num_iterations": 100, "num_data": 100, "base_optimizer": torch.optim.Adam}
    required = [name for name in others if inspect.signature(cls).parameters[name].default is inspect._empty]
    options = {name: needs[name] for name in required if name in needs}
    if first == "model":
        return cls(model, **options)
    groups = [{"params": [p], "use_muon": p.dim() == 2} for p in model.parameters()]
    return cls(groups if "Muon" in cls.__name__ or cls.__name__ == "AdaGO" else model.parameters(), **options)


def build(cls, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(128, 32), nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, make(cls, model)


def train(model, optimizer, steps):
    getattr(optimizer, "train", lambda: None)()
    for step in steps:
        torch.manual_seed(step), random.seed(step), np.random.seed(step)
        ids, target = torch.randint(128, (64,)), torch.randn(64, 1)

        def loss(ids=ids, target=target):
            optimizer.zero_grad()
            (value := (model(ids) - target).square().mean()).backward()
            return value

        loss()
        optimizer.step(loss) if re.search("SAM|LBFGS|Closure", type(optimizer).__name__) else optimizer.step()
    return [each.detach().clone() for each in model.parameters()]


def outcome(cls, path):
    try:
        first, control, resumed = (build(cls, seed) for seed in range(3))
        train(*first, range(STEPS))
        torch.save([each.state_dict() for each in first], file := io.BytesIO())
        for each, state in zip(
            control, torch.load(io.BytesIO(file.getvalue()), weights_only=False), strict=True
        ):
            each.load_state_dict(state)
        expected = train(*control, range(STEPS, 2 * STEPS))
    except Exception as error:
        return f"does not run in a plain loop: {error!r:.100}"
    try:
        save(path, *first)
        load(path, *resumed)
    except CheckpointError as error:
        resumed = error
    if not all(map(torch.equal, train(*first, range(STEPS, 2 * STEPS)), expected)):
        return "is not exact under torch.save"
    if isinstance(resumed, CheckpointError):
        return f"refused: {resumed}"
    return "exact" if all(map(torch.equal, train(*resumed, range(STEPS, 2 * STEPS)), expected)) else "differs"


@pytest.mark.slow
def test_none_differs_none_crashes_and_few_are_refused(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # more only take turns on tensors this small
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.filterwarnings("ignore", module="|".join(PACKAGES))
        classes = [cls for package in PACKAGES if pytest.importorskip(package) for cls in classes_in(package)]
        outcomes = {
            f"{cls.__module__}.{cls.__name__}": outcome(cls, tmp_path / str(number))
            for number, cls in enumerate(classes)
        }
    print(*(f"{name} {text}" for name, text in outcomes.items() if text != "exact"), sep="\n")
    print(sum(text == "exact" for text in outcomes.values()), "are exact")
    assert [name for name, text in outcomes.items() if text == "differs"] == []
    assert sum(text.startswith("refused") for text in outcomes.values()) <= MOST_REFUSED
    assert sum(text == "exact" for text in outcomes.values()) >= LEAST_EXACT
