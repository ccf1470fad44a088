"""A model that is one number, and runs of it under a manager."""

import torch

from embzarr.torch import CheckpointManager


def counter():
    model = torch.nn.Module()
    model.register_buffer("value", torch.zeros(()))
    return model


def advance(manager, model, steps, metadata=lambda step: None):
    for step in steps:
        model.value.fill_(step)
        manager.save(step, metadata(step))
    manager.wait()


def run_steps(folder, steps, restore={}, **options):  # noqa: B006
    """With `restore=None` the job does not restore."""
    model = counter()
    with CheckpointManager(folder, model, **options) as manager:
        if restore is not None:
            manager.restore(**restore)
        advance(manager, model, steps)


def restored(folder, **options):
    model = counter()
    report = CheckpointManager(folder, model).restore(**options)
    assert model.value == report.step
    return report.step


def names(folder):
    return {entry.name for entry in folder.iterdir()}


def lose_a_file(checkpoint):
    (checkpoint / "dense/value/value/c.0").unlink()
