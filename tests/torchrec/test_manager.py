import os
import shutil

import pytest
import torch

import embzarr
from embzarr import CheckpointWarning, InvalidCheckpointError, MismatchError, StorageError, UsageError
from embzarr.torchrec import CheckpointManager, save
from tests.support.damage import flip_bit
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import run


def counter():
    model = torch.nn.Module()
    model.register_buffer("value", torch.zeros(()))
    return model


def run_steps(folder, steps, **options):
    model = counter()
    with CheckpointManager(folder, model, **options) as manager:
        for step in steps:
            model.value.fill_(step)
            manager.save(step)


def restored(folder, **options):
    model = counter()
    report = CheckpointManager(folder, model).restore(**options)
    assert model.value == report.step
    return report.step


def names(folder):
    return {entry.name for entry in folder.iterdir()}


@pytest.mark.parametrize("background", [False, True])
def test_it_keeps_the_last_and_every_mth(tmp_path, background):
    assert restored(tmp_path / "new") == 0
    run_steps(tmp_path, range(1, 24), every=2, keep_last=2, keep_every=8, background=background)
    assert names(tmp_path) == {"step-8", "step-16", "step-20", "step-22"}
    assert restored(tmp_path) == 22


def test_a_restored_step_is_not_saved_again_unless_forced(tmp_path):
    run_steps(tmp_path, [4])
    with CheckpointManager(tmp_path, counter(), every=2) as manager:
        assert [manager.save(manager.restore().step), manager.save(5), manager.save(5, force=True)] == [
            False,
            False,
            True,
        ]
    assert names(tmp_path) == {"step-4", "step-5"}


def test_it_deletes_only_what_it_wrote(tmp_path):
    folder = tmp_path / "run"
    run_steps(tmp_path / "elsewhere", [0])
    run_steps(folder, [3, 4])
    save(folder / "step-1", counter(), step=1)
    shutil.copytree(folder / "step-3", folder / "step-2")
    (folder / "step-0").symlink_to(tmp_path / "elsewhere/step-0")
    (folder / "step-3/dense/notes.txt").write_text("mine")
    (folder / "step-best").mkdir()
    (folder / f".step-9.{'0' * 32}.embzarr-draft").mkdir()
    (folder / (foreign_draft := f".other.{'0' * 32}.embzarr-draft")).mkdir()
    run_steps(folder, [5, 6], keep_last=1)
    assert names(folder) == {"step-0", "step-1", "step-2", "step-3", "step-6", "step-best", foreign_draft}
    assert [str(p.relative_to(folder)) for p in (folder / "step-3").rglob("*")] == [
        "step-3/dense",
        "step-3/dense/notes.txt",
    ]
    assert all(embzarr.verify(folder / f"step-{step}").ok for step in (0, 1, 2))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_bit(path / "dense/value/value/c.0", 1),
        lambda path: flip_bit(path / "run/zarr.json", 99),
        lambda path: (path / "zarr.json").unlink(),
    ],
)
def test_a_damaged_latest_is_reported_and_skipped_only_on_request(tmp_path, damage):
    run_steps(tmp_path, [1, 2])
    damage(tmp_path / "step-2")
    with pytest.raises(InvalidCheckpointError, match="step-2 is damaged.*fallback=True"):
        restored(tmp_path)
    with pytest.warns(CheckpointWarning, match="step-2 is damaged"):
        assert restored(tmp_path, fallback=True) == 1
    damage(tmp_path / "step-1")
    with pytest.warns(CheckpointWarning), pytest.raises(InvalidCheckpointError, match="none is older"):
        restored(tmp_path, fallback=True)
    run_steps(tmp_path, [2])
    assert restored(tmp_path) == 2 and "step-2.1" in names(tmp_path)


def test_a_mismatch_is_no_reason_to_fall_back(tmp_path):
    run_steps(tmp_path, [1, 2])
    with pytest.raises(MismatchError):
        CheckpointManager(tmp_path, torch.nn.Linear(1, 1)).restore(fallback=True)


def test_after_a_rollback_the_latest_is_the_last_saved(tmp_path):
    run_steps(tmp_path, [10, 20, 30])
    with pytest.warns(CheckpointWarning, match=r"step-15\.1 is behind step-30"):
        run_steps(tmp_path, [15], keep_last=2)
    assert (names(tmp_path), restored(tmp_path)) == ({"step-30", "step-15.1"}, 15)
    run_steps(tmp_path, [25], keep_last=2)
    assert (names(tmp_path), restored(tmp_path)) == ({"step-15.1", "step-25.1"}, 25)


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"keep_last": 0}, {"keep_every": -1}, {"every": 1.5}], ids=str
)
def test_bad_settings(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        CheckpointManager(tmp_path, counter(), **options)


def test_on_an_object_store_a_failed_save_prunes_nothing_and_is_retried_under_a_fresh_name(s3):
    run_steps(s3.url, [1], keep_last=1)
    s3.fault = lambda request: 403 if request.method == "PUT" and request.path.endswith("c.0") else None
    with pytest.raises(StorageError):
        run_steps(s3.url, [2], keep_last=1)
    s3.fault = lambda request: None
    assert restored(s3.url) == 1
    run_steps(s3.url, [2], keep_last=1)
    assert restored(s3.url) == 2
    assert {key.partition("/")[0] for key in s3.names()} == {"step-2", "step-2.1"}


def test_a_sharded_job_restarts_at_another_world_size(s3):
    environment, url = s3.environment, s3.url

    def job(sharding, until):
        os.environ.update(environment)
        model = Job([Table("t", sharding)], "adagrad", head=True)
        with CheckpointManager(url, model.model, model.optimizer, every=2, keep_last=1) as manager:
            first = manager.restore().step
            for step in range(first, until):
                model.train([step])
                manager.save(step + 1)
        return first, model.values()

    run(2, job, "row_wise", 5)
    first, resumed = run(3, job, "column_wise", 7)[0]
    assert first == 4
    (uninterrupted,) = run(1, lambda: Job([Table("t")], "adagrad", head=True).train(range(7)).values())
    assert_same(resumed, uninterrupted, 1e-5)


def test_wrong_options_are_refused_before_there_is_a_checkpoint(path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(embzarr.UsageError, match="no option 'wieghts_only'.*'weights_only'"):
        CheckpointManager(path, model).restore(wieghts_only=True)
    with pytest.raises(embzarr.UsageError, match="not 'gzip'"):
        CheckpointManager(path, model, compression="gzip")
