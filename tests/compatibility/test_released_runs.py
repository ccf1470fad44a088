"""Runs that the managers of earlier releases wrote go on under today's."""

import subprocess

import pytest
import torch

import embzarr
from embzarr.torch import CheckpointManager
from tests.compatibility.releases import python_of

pytestmark = pytest.mark.slow
JOB = """
import torch
from embzarr.torch import CheckpointManager

def train(folder, last, restore={}, **rules):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(4000, 8))
    optimizer = torch.optim.Adagrad(model.parameters())
    with CheckpointManager(folder, model, optimizer, **rules) as manager:
        for step in range(manager.restore(**restore).step + 1, last + 1):
            optimizer.zero_grad()
            model(torch.tensor([0, step])).square().sum().backward()
            optimizer.step()
            manager.save(step, {"loss": abs(step - 3)})
    return model[0].weight
"""
RULES = {"keep_last": 2, "keep_every": 5, "keep_best": ("loss", "min", 1)}


@pytest.fixture(scope="module")
def train():
    exec(JOB, names := {})
    return names["train"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Of release 0.2. Each has gone back from step 8 to step 7."""
    folder = tmp_path_factory.mktemp("runs")
    script = f"""{JOB}
for name in ("passed", "left out"):
    for incremental in (False, True):
        train(f"{{name}} {{incremental}}", 8, incremental=incremental, **{RULES})
        train(f"{{name}} {{incremental}}", 9, {{"step": 7}}, incremental=incremental, **{RULES})
"""
    python = python_of("0b3e34f", tmp_path_factory.mktemp("release"))
    subprocess.run([*python, "-c", script], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("incremental", [False, True])
def test_with_its_rules_it_is_pruned_as_before(runs, train, tmp_path, incremental):
    folder = runs / f"passed {incremental}"
    assert embzarr.Run(folder).latest().version == "1.1"
    train(folder, 11, incremental=incremental, **RULES)
    assert torch.equal(train(folder, 14, incremental=incremental), train(tmp_path, 14))
    kept = embzarr.Run(folder).checkpoints
    assert all(each.state == "whole" and not each.pinned for each in kept)
    full = {each.step for each in kept if incremental and not each.base}
    assert {each.step for each in kept} == {3, 5, 10, 13, 14} | full and len(full) <= 3


@pytest.mark.parametrize("incremental", [False, True])
def test_without_its_rules_it_loses_nothing(runs, train, tmp_path, incremental):
    folder = runs / f"left out {incremental}"
    before = {each.name for each in embzarr.Run(folder).checkpoints}
    with pytest.raises(embzarr.UsageError, match="already has"):
        CheckpointManager(folder, torch.nn.Linear(1, 1)).save(1)
    assert torch.equal(train(folder, 14, incremental=incremental), train(tmp_path, 14))
    assert {each.name for each in embzarr.Run(folder).checkpoints if each.pinned} == before
    assert {"step-3", "step-5"} < before and all(embzarr.verify(folder / name).ok for name in before)
