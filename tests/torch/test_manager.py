import logging
import shutil
import time

import pytest
import torch

import embzarr
from embzarr import CheckpointWarning, InvalidCheckpointError, MismatchError, StorageError, UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.damage import flip_bit
from tests.support.runs import advance, counter, lose_a_file, names, restored, run_steps
from tests.support.stages import at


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
    with CheckpointManager(tmp_path, model := counter()) as manager:
        manager.take_over()
        advance(manager, model, [2])
    assert restored(tmp_path) == 2 and "step-2.1" in names(tmp_path)


def test_a_mismatch_is_no_reason_to_fall_back(tmp_path):
    run_steps(tmp_path, [1, 2])
    with pytest.raises(MismatchError):
        CheckpointManager(tmp_path, torch.nn.Linear(1, 1)).restore(fallback=True)


def test_after_a_rollback_the_latest_is_the_last_saved(tmp_path):
    run_steps(tmp_path, [10, 20, 30])
    load(tmp_path / "step-10", model := counter())
    with pytest.warns(CheckpointWarning, match=r"step-15\.1 is behind step-30.*is abandoned"):
        advance(CheckpointManager(tmp_path, model, keep_last=2), model, [15])
    assert (names(tmp_path), restored(tmp_path)) == ({"step-10", "step-15.1"}, 15)
    run_steps(tmp_path, [25], keep_last=2)
    assert (names(tmp_path), restored(tmp_path)) == ({"step-15.1", "step-25.1"}, 25)


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"keep_last": 0},
        {"keep_every": -1},
        {"every": 1.5},
        {"keep_best": ("loss", "least", 1)},
        {"keep_best": ("loss", "min", 0)},
        {"signals": ["TERM"]},
    ],
    ids=str,
)
def test_bad_settings(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        CheckpointManager(tmp_path, counter(), **options)


def test_on_an_object_store_a_failed_save_prunes_nothing_and_is_retried_under_a_fresh_name(bucket):
    run_steps(bucket.url, [1], keep_last=1)
    bucket.fault = lambda request: 403 if request.method == "PUT" and request.path.endswith("c.0") else None
    with pytest.raises(StorageError):
        run_steps(bucket.url, [2], keep_last=1)
    bucket.fault = lambda request: None
    assert restored(bucket.url) == 1
    run_steps(bucket.url, [2], keep_last=1)
    assert restored(bucket.url) == 2
    assert {key.partition("/")[0] for key in bucket.names()} == {"step-2", "step-2.1"}


def test_wrong_options_are_refused_before_there_is_a_checkpoint(path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(embzarr.UsageError, match="no option 'wieghts_only'.*'weights_only'"):
        CheckpointManager(path, model).restore(wieghts_only=True)
    with pytest.raises(embzarr.UsageError, match="not 'gzip'"):
        CheckpointManager(path, model, compression="gzip")


def test_a_rollback_abandons_the_later_checkpoints_and_the_restored_one_outlives_them(tmp_path):
    run_steps(tmp_path, [10, 20, 30])
    assert restored(tmp_path, step=10) == 10
    assert restored(tmp_path) == 30  # a restore alone changes nothing
    run_steps(tmp_path, [20], restore={"step": 10})
    assert names(tmp_path) == {"step-10", "step-30", "step-20.1"}
    lose_a_file(tmp_path / "step-20.1")
    with pytest.warns(CheckpointWarning, match="step-10, is tried"):
        run_steps(tmp_path, [20, 30], restore={"fallback": True})
    assert names(tmp_path) == {"step-10", "step-20.2", "step-30.2"}
    with pytest.raises(InvalidCheckpointError, match=r"no checkpoint of step 15; the latest is step-30\.2"):
        restored(tmp_path, step=15)


def test_keep_every_protects_an_abandoned_checkpoint_and_a_fallback_never_takes_it(tmp_path):
    options = {"keep_last": 1, "keep_every": 10}
    run_steps(tmp_path, [10, 20, 21], **options)
    run_steps(tmp_path, [11, 12, 23], restore={"step": 10}, **options)
    assert names(tmp_path) == {"step-10", "step-20", "step-23.1"}
    lose_a_file(tmp_path / "step-23.1")
    with pytest.warns(CheckpointWarning):
        assert restored(tmp_path, fallback=True) == 10
    assert restored(tmp_path, step=20) == 20


def test_a_step_that_is_reached_again_after_a_load_by_hand_is_saved_again(tmp_path):
    run_steps(tmp_path, [2, 4])
    with CheckpointManager(tmp_path, model := counter(), every=2, keep_last=2) as manager:
        assert not manager.due(manager.restore().step)
        load(tmp_path / "step-2", model)
        assert manager.due(4) and manager.save(4)
    assert names(tmp_path) == {"step-2", "step-4.1"}


def test_a_later_manager_of_the_same_model_abandons_nothing(tmp_path):
    run_steps(tmp_path, [1])
    load(tmp_path / "step-1", model := counter())
    for step in (2, 3, 4):
        advance(CheckpointManager(tmp_path, model, keep_last=2), model, [step])
    assert names(tmp_path) == {"step-3", "step-4"}


@pytest.mark.parametrize(("mode", "best"), [("min", {2, 5}), ("max", {1, 4})])
def test_keep_best(tmp_path, mode, best):
    losses = {1: 9, 2: 0.5, 3: float("nan"), 4: 8, 5: 0.7, 6: 0.7, 7: None, 8: 3}
    for steps in ([1, 2, 3, 4], [5, 6, 7, 8]):
        manager = CheckpointManager(tmp_path, model := counter(), keep_last=1, keep_best=("loss", mode, 2))
        manager.restore()
        advance(manager, model, steps, lambda step: {"loss": losses[step]})
    assert names(tmp_path) == {f"step-{step}" for step in {8, *best}}


def test_pruning_follows_no_link_out_of_a_checkpoint(tmp_path):
    run_steps(folder := tmp_path / "run", [1])
    (folder / "step-1/dense").rename(tmp_path / "cold")
    (folder / "step-1/dense").symlink_to(tmp_path / "cold")
    before = sorted((tmp_path / "cold").rglob("*"))
    run_steps(folder, [2], keep_last=1)
    assert sorted((tmp_path / "cold").rglob("*")) == before
    assert names(folder / "step-1") == {"dense"}


def test_a_saves_requests_do_not_grow_with_the_number_kept(bucket):
    counts = {}
    with CheckpointManager(bucket.url, counter(), keep_last=2, keep_every=2, background=False) as manager:
        for step in range(1, 25):
            bucket.log.clear()
            manager.save(step)
            counts[step] = len(bucket.log)
    assert counts[23] <= counts[7] and counts[24] <= counts[8]


@pytest.mark.stores
def test_a_failed_save_on_a_store_is_cleared_once_a_later_one_has_committed_and_it_has_been_still(bucket):
    zombie = embzarr.Writer(f"{bucket.url}/step-1").__enter__()
    run_steps(bucket.url, [2])
    assert "step-1/.embzarr-claims/zarr.json" in bucket.names()
    time.sleep(1.2)
    run_steps(bucket.url, [3], timeout=0.1)
    assert {name.partition("/")[0] for name in bucket.names()} == {"step-2", "step-3"}
    with pytest.raises(StorageError, match="taken .* over"):
        zombie.__exit__(None, None, None)


@pytest.mark.stores
def test_on_a_store_a_lost_root_is_not_taken_for_a_killed_save(bucket):
    run_steps(bucket.url, [1, 2])
    bucket.delete("step-2/zarr.json")
    with pytest.warns(CheckpointWarning, match="step-2 is cut short"):
        assert restored(bucket.url) == 1


def cut_short(folder):
    (folder / "step-2/zarr.json").unlink()
    shutil.rmtree(folder / "step-2/run")


def dangle(folder):
    shutil.rmtree(folder / "step-2")
    (folder / "step-2").symlink_to("../unmounted")


def dcp(folder):
    folder.mkdir()
    (folder / ".metadata").touch()


@pytest.mark.parametrize(
    ("upset", "message", "step"),
    [
        (cut_short, "step-2 is cut short", 1),
        (dangle, "step-2 is a link to .*unmounted", 1),
        (lambda folder: (folder / "step-2").rename(folder / "step_2"), "'step_2' is a checkpoint", 1),
        (lambda folder: dcp(folder / "step-3"), "step-3 is a DCP checkpoint", 2),
        (lambda folder: dcp(folder / "epoch_3"), "'epoch_3' is a DCP checkpoint", 2),
    ],
)
def test_restore_does_not_go_back_in_silence(tmp_path, upset, message, step):
    run_steps(tmp_path, [1, 2])
    upset(tmp_path)
    with pytest.warns(CheckpointWarning, match=message):
        assert restored(tmp_path) == step
    with pytest.raises(InvalidCheckpointError, match=message):
        restored(tmp_path, required=True)


def link_to_a_missing_volume(folder):
    folder.symlink_to("unmounted")


def step_that_is_cut_short(folder):
    run_steps(folder, [2])
    cut_short(folder)


@pytest.mark.parametrize(
    ("upset", "message"),
    [
        (link_to_a_missing_volume, "a link to a folder that does not exist"),
        (lambda folder: save(folder, counter()), "itself a checkpoint"),
        (lambda folder: save(folder / "best", counter(), step=5), "'best' is a checkpoint"),
        (lambda folder: save(folder / "ckpt-5000", counter()), "'ckpt-5000' is a checkpoint"),
        (lambda folder: (folder.mkdir(), dcp(folder / "epoch_3")), "'epoch_3' is a DCP checkpoint"),
        (dcp, "it is a DCP checkpoint"),
        (step_that_is_cut_short, "step-2 is cut short"),
    ],
)
def test_restore_does_not_start_afresh_against_the_evidence(tmp_path, cli, upset, message):
    upset(folder := tmp_path / "run")
    manager = CheckpointManager(folder, model := counter())
    for call in (manager.restore, embzarr.Run(folder).latest):
        with pytest.raises(InvalidCheckpointError, match=f"{message}.*take_over"):
            call()
    result = cli("ls", folder)
    assert result.status or "restore() would refuse to start" in result.out
    manager.take_over()
    assert manager.restore().step == 0
    advance(manager, model, [3])
    assert embzarr.open(folder / "step-3").step == 3


def test_a_weaker_sign_is_a_warning_and_an_empty_folder_is_a_clean_start(tmp_path, caplog):
    run_steps(tmp_path / "outer/run", [1])
    save(tmp_path / "tuned/glove-50", counter())
    for folder, message in [("outer", "holds checkpoints"), ("tuned", "'glove-50' is a checkpoint")]:
        with pytest.warns(CheckpointWarning, match=message):
            assert restored(tmp_path / folder) == 0
    (tmp_path / "emptied/step-4").mkdir(parents=True)
    with caplog.at_level(logging.INFO, "embzarr"):
        assert restored(tmp_path / "new") == restored(tmp_path / "emptied") == 0
    assert "starts afresh" in caplog.text
    with pytest.raises(InvalidCheckpointError, match="no checkpoint, and required=True"):
        restored(tmp_path / "new", required=True)


def test_copies_of_earlier_steps_and_other_files_are_no_cause_for_doubt(tmp_path):
    run_steps(tmp_path, [1, 2])
    shutil.copytree(tmp_path / "step-1", tmp_path / "best")
    (tmp_path / "latest").symlink_to("step-2")
    (tmp_path / "train.log").touch()
    assert restored(tmp_path, required=True) == 2


@pytest.mark.parametrize(("keep_last", "step"), [(1, 2), (2, 1)])
def test_a_folder_that_changes_under_a_restore(tmp_path, keep_last, step):
    run_steps(tmp_path / "run", [1])
    run_steps(tmp_path / "other", [2])

    def another_job_saves():
        if (tmp_path / "other/step-2").exists():
            (tmp_path / "other/step-2").rename(tmp_path / "run/step-2")
            if keep_last == 1:
                shutil.rmtree(tmp_path / "run/step-1")

    with (
        at("load_matched", another_job_saves),
        pytest.warns(CheckpointWarning, match="changed while it was read"),
    ):
        assert restored(tmp_path / "run") == step
