"""`max_memory=`: the host copy stays within it, and the checkpoint is the state at the call."""

import copy
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import embzarr
from embzarr import CheckpointError, StorageError, UsageError
from embzarr.torch import CheckpointManager, async_save, load, release_memory, save
from embzarr.torch.live import host_copy
from tests.support.stages import at

ROWS, MIB = 2**14, 2**20
IDS = {"t0": np.arange(ROWS) * 7}


def build():
    """Three tables of 1 MiB, and a few small values."""
    tables = {f"t{n}": nn.Embedding(ROWS, 16) for n in range(3)}
    return nn.ModuleDict(tables | {"head": nn.Linear(4, 4, dtype=torch.bfloat16)})


def change(model, step=1):
    for weight in model.parameters():
        weight.data[::step] += 1


def assert_holds(path, expected):
    load(path, found := build())
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def slowly():
    """A save that still read the model after the call would see it changed."""
    return at("chunks_written", lambda: time.sleep(0.003))


@pytest.mark.parametrize("as_delta", [False, True])
@pytest.mark.parametrize("limit", [0, 1000, 1.25 * MIB, 4 * MIB])
def test_the_copy_is_bounded_and_the_checkpoint_exact(tmp_path, limit, as_delta):
    async_save(tmp_path / "base", model := build(), ids=IDS).result()  # leaves a whole copy's memory
    change(model, step=2)
    expected, base = copy.deepcopy(model), tmp_path / "base" if as_delta else None
    with slowly():
        pending = async_save(tmp_path / "c", model, ids=IDS, base=base, max_memory=limit)
        change(model)
        pending.result()
    assert (limit > MIB) * MIB <= host_copy.kept_bytes() <= limit
    assert_holds(tmp_path / "c", expected)
    assert embzarr.open(tmp_path / "c").tables["t0"].ids[9] == IDS["t0"][9]
    assert (tmp_path / "c/tables/t1/patch").exists() == as_delta
    release_memory()


def test_the_call_returns_before_the_copied_part_is_written(path):
    model, returned = build(), threading.Event()
    expected = copy.deepcopy(model)

    def hold_back():
        assert not host_copy.kept_bytes() or returned.wait(10)

    release_memory()
    with at("chunks_written", hold_back):
        pending = async_save(path, model, max_memory=2 * MIB)
        change(model)
        assert not pending.done()
        returned.set()
        pending.result()
    assert_holds(path, expected)


@pytest.mark.parametrize("limit", [0, 2 * MIB, 4 * MIB])
def test_deltas_catch_what_changed_while_their_base_was_written(tmp_path, limit):
    model, expected = build(), {}
    options = {"incremental": True, "keep_last": None, "max_memory": limit, "ids": IDS}
    with slowly(), CheckpointManager(tmp_path, model, **options) as manager:
        for step in (1, 2, 3):
            expected[step] = copy.deepcopy(model)
            manager.save(step)
            change(model, step=100 + step)
    for step, each in expected.items():
        assert_holds(tmp_path / f"step-{step}", each)
    assert (tmp_path / "step-3/tables/t1/patch").exists()


def test_an_interrupted_call_commits_nothing(path, request):
    # A shell's background jobs start with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    left = threading.Event()

    def interrupt():
        if not left.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            left.wait(10)

    with at("writing_files", interrupt):
        with pytest.raises(KeyboardInterrupt):
            async_save(path, model := build(), max_memory=0)
        left.set()
        with pytest.raises(CheckpointError, match="interrupted while the model was still being read"):
            save(path.with_name("next"), model)
    assert not path.exists()


def test_a_failed_save_ends_the_wait(path):
    save(path, model := build())
    with pytest.raises(StorageError, match="already exists"):
        async_save(path, model, max_memory=0).result()


@pytest.mark.parametrize("name", ["max_memory", "min_file_bytes"])
@pytest.mark.parametrize("value", [-1, 0.5, "1GB", True, float("inf")])
def test_bad_sizes_are_refused(path, name, value):
    with pytest.raises(UsageError, match=f"{name} must be a whole number of bytes"):
        async_save(path, nn.Linear(2, 2), **{name: value})
    with pytest.raises(UsageError, match=f"{name} must be a whole number of bytes"):
        CheckpointManager(path, nn.Linear(2, 2), **{name: value})
