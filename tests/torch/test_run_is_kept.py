"""What a manager never deletes, which folders it refuses, and the ordinary scripts that go on working."""

import copy
import logging
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

import embzarr
from embzarr import CheckpointWarning, UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.damage import edit_manifest, manifest
from tests.support.ranks import on_ranks
from tests.support.runs import advance, counter, lose_a_file, names, restored, run_steps
from tests.support.stages import at


def steps(folder):
    return [each.step for each in embzarr.Run(folder).checkpoints]


def pins(folder):
    return {each.step: each.pin_reason for each in embzarr.Run(folder).checkpoints if each.pinned}


def towers(dtype=torch.float32):
    return nn.ModuleDict(
        {"user": nn.Embedding(500, 8), "text": nn.Embedding(9, 8), "norm": nn.BatchNorm1d(8)}
    ).to(dtype)


def saves(manager, numbers, metadata=lambda step: None):
    for step in numbers:
        manager.save(step, metadata(step))
    manager.wait()


# Whose folder it is


@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.parametrize(
    "past", ["nothing", "an import", "another run", "a failed load", "a part of the run"]
)
def test_a_model_that_is_not_of_the_run_is_refused_at_its_first_save(tmp_path, every, past):
    saves(CheckpointManager(run := tmp_path / "run", towers()), [7, 8])
    manager = CheckpointManager(run, model := towers(), every=every)
    if past == "an import":
        manager.restore()
        save(tmp_path / "import", towers())
        load(tmp_path / "import", model)
    elif past == "another run":
        saves(CheckpointManager(tmp_path / "other", model), [1])
    elif past == "a failed load":
        manager.restore()
        with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
            patch.setattr("embzarr.torch.loading.reading.run_requests", lambda *_: 1 / 0)
            load(run / "step-7", model)
    elif past == "a part of the run":
        load(run / "step-8", model, tables=["text"], dense=False)
    with pytest.raises(UsageError, match=r"already has step-8.*take_over"):
        manager.save(9)
    assert names(run) == {"step-7", "step-8"}


def test_every_rank_is_refused_on_a_store_too(bucket):
    run_steps(bucket.url, [5])
    url, environment = bucket.url, bucket.environment

    @on_ranks(2)
    def _():
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            manager = CheckpointManager(url, counter(), every=2)
            for step in (1, 2):
                with pytest.raises(UsageError, match="already has step-5"):
                    manager.save(step)
            manager.take_over()
            saves(manager, [2])

    assert (steps(bucket.url), list(pins(bucket.url))) == ([5, 2], [5])


def test_a_volume_that_comes_after_the_first_saves_is_noticed(tmp_path):
    run_steps(tmp_path / "volume", [900, 1000])
    manager = CheckpointManager(run := tmp_path / "run", model := counter(), keep_last=1)
    advance(manager, model, [1])
    shutil.rmtree(run)
    (tmp_path / "volume").rename(run)
    with pytest.raises(UsageError, match="another job has saved step-1000"):
        manager.save(2)
    assert names(run) == {"step-900", "step-1000"}


def test_take_over_pins_the_latest_and_goes_on_under_the_runs_rules(tmp_path):
    run_steps(tmp_path, [10, 20, 30], keep_last=2)
    lose_a_file(tmp_path / "step-30")
    manager = CheckpointManager(tmp_path, model := counter())
    manager.take_over()
    advance(manager, model, [1, 2, 3])
    assert (steps(tmp_path), list(pins(tmp_path)), restored(tmp_path)) == ([20, 30, 2, 3], [20, 30], 3)
    for step in (20, 30):
        embzarr.Run(tmp_path).unpin(step)
    advance(manager, model, [4])
    assert names(tmp_path) == {"step-3.1", "step-4.1"}


@pytest.mark.parametrize("by_hand", [False, True])
def test_of_two_live_jobs_the_one_that_saves_second_is_refused(tmp_path, by_hand):
    run_steps(tmp_path, [1], keep_last=1)
    first, second = CheckpointManager(tmp_path, counter()), CheckpointManager(tmp_path, other := counter())
    first.restore()
    load(tmp_path / "step-1", other) if by_hand else second.restore()
    saves(first, [2])
    with pytest.raises(UsageError, match="another job has saved step-2"):
        second.save(5)
    saves(first, [3])
    assert names(tmp_path) == {"step-3"}
    second.restore()
    saves(second, [4])
    assert names(tmp_path) == {"step-4"}


@pytest.mark.parametrize("theirs", [2, 9])
def test_a_job_that_commits_during_our_save_stops_the_prune(tmp_path, theirs):
    run_steps(run := tmp_path / "run", [1], keep_last=1)
    shutil.copytree(run, tmp_path / "twin")
    run_steps(tmp_path / "twin", [theirs])
    manager = CheckpointManager(run, counter(), background=False)
    manager.restore()
    arrive = at("committing", lambda: (tmp_path / f"twin/step-{theirs}").rename(run / f"step-{theirs}"))
    with arrive, pytest.warns(CheckpointWarning, match="could not prune.*another job"):
        manager.save(5)
    assert sorted(steps(run)) == sorted([1, 5, theirs])


def test_a_checkpoint_of_another_run_is_never_deleted(tmp_path):
    run_steps(tmp_path / "other", [1])
    run_steps(run := tmp_path / "run", [2])
    (tmp_path / "other/step-1").rename(run / "step-1")
    run_steps(run, [3, 4], keep_last=1)
    assert steps(run) == [1, 4]


def test_a_second_job_from_the_same_start_leaves_the_firsts_result(tmp_path):
    run_steps(tmp_path / "pretraining", [1000])

    def fine_tune():
        load(tmp_path / "pretraining/step-1000", model := counter())
        advance(CheckpointManager(tmp_path / "tuned", model, keep_last=1), model, [1, 2, 3])

    fine_tune()
    with pytest.warns(CheckpointWarning, match="step-3 is pinned"):
        fine_tune()
    assert {"step-3", "step-3.1"} <= names(tmp_path / "tuned")


def test_a_save_that_raised_after_its_commit_is_not_taken_for_another_jobs(tmp_path):
    manager = CheckpointManager(tmp_path, model := counter(), keep_last=1, background=False)
    with at("committed", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        manager.save(1)
    advance(manager, model, [2])
    assert names(tmp_path) == {"step-2"}


# Ordinary scripts


def test_a_near_and_a_far_manager_restart_from_either(tmp_path):
    near, far = tmp_path / "near", tmp_path / "far"

    def job(source, numbers, **options):
        model = counter()
        managers = {
            near: CheckpointManager(near, model, keep_last=2),
            far: CheckpointManager(far, model, every=5, keep_last=3),
        }
        managers[source].restore(**options)
        for step in numbers:
            for manager in managers.values():
                advance(manager, model, [step])

    job(near, range(1, 13))
    job(near, range(13, 18))
    shutil.rmtree(near)
    job(far, range(16, 27))
    assert (steps(near), steps(far)) == ([25, 26], [15, 20, 25])
    embzarr.Run(near).pin(25)
    job(near, range(27, 32))
    job(near, range(26, 31), step=25)
    states = [(each.step, each.state) for each in embzarr.Run(far).checkpoints]
    assert states == [(20, "whole"), (25, "whole"), (30, "whole")] and "step-30.1" in names(far)
    assert pins(far) == {}


def test_a_start_from_an_import_that_has_saved_only_step_0(tmp_path):
    save(tmp_path / "import", counter(), step=0)
    for last in (0, 2, 4):
        manager = CheckpointManager(tmp_path / "run", model := counter(), keep_last=1)
        start = manager.restore().step or load(tmp_path / "import", model).step
        advance(manager, model, range(start, last + 1))
    assert steps(tmp_path / "run") == [4]


def test_other_loads_and_saves_of_a_job_leave_it_in_its_run(tmp_path):
    save(tmp_path / "pretrained", towers())
    manager = CheckpointManager(run := tmp_path / "run", model := towers(), keep_last=1)
    save(tmp_path / "initial", model)
    saves(manager, [1])
    load(run / "step-1", target := copy.deepcopy(model))
    CheckpointManager(run, target).restore()  # an evaluator
    for options in [{"tables": ["text"], "dense": False}, {"skip": ["user"]}]:
        load(tmp_path / "pretrained", model, **options)
    save(run / "step-2", model, step=2)
    saves(manager, [3])
    load(tmp_path / "initial", model)
    saves(manager, [4])
    embzarr.archive(run / "step-4", tmp_path / "archive")
    load(tmp_path / "archive", model := towers())
    saves(CheckpointManager(run, model), [5])
    assert (steps(run), pins(run)) == ([2, 5], {})


def test_a_load_inside_a_wrapper_counts(tmp_path):
    saves(CheckpointManager(tmp_path, nn.Linear(2, 2)), [1])
    load(tmp_path / "step-1", model := nn.Linear(2, 2))
    saves(CheckpointManager(tmp_path, nn.DataParallel(model), keep_last=1), [2])
    assert steps(tmp_path) == [2]


@pytest.mark.parametrize(
    "options", [{"tables": ["text"], "dense": False}, {"skip": ["user", "norm"]}], ids=str
)
@pytest.mark.parametrize("source", ["pretrained", "run/step-3"])
def test_a_partial_load_does_not_erase_a_rollback(tmp_path, options, source):
    save(tmp_path / "pretrained", towers())
    saves(CheckpointManager(run := tmp_path / "run", towers()), [1, 2, 3])
    manager = CheckpointManager(run, model := towers())
    manager.restore(step=1)
    load(tmp_path / source, model, **options)
    saves(manager, [2])
    states = {each.name: each.state for each in embzarr.Run(run).checkpoints}
    assert states == {"step-1": "whole", "step-3": "abandoned", "step-2.1": "whole"}


# The run's rules


def test_rules_are_inherited_unless_they_are_passed(tmp_path):
    def job(numbers, **rules):
        manager = CheckpointManager(tmp_path, counter(), **rules)
        manager.restore()
        saves(manager, numbers, lambda step: {"loss": abs(step - 3)})
        return steps(tmp_path)

    assert job(range(1, 12), keep_last=1, keep_every=5, keep_best=("loss", "min", 1)) == [3, 5, 10, 11]
    assert job([12]) == [3, 5, 10, 12]
    assert job([13, 14], keep_last=None) == [3, 5, 10, 12, 13, 14]
    assert job([16]) == [3, 5, 10, 12, 13, 14, 16]
    assert job([17], keep_last=2, keep_every=None) == [3, 16, 17]
    assert job([18], keep_best=None) == [17, 18]


def as_in_format_1_1(folder):
    def forget(document):
        for name in ("run_id", "retention", "not_finite"):
            del manifest(document)[name]

    for checkpoint in folder.iterdir():
        edit_manifest(checkpoint, "run", forget)


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ({}, [5, 10, 11, 12, 13, 15, 16, 17]),
        ({"keep_every": 5}, [5, 10, 15, 16, 17]),
        ({"keep_last": 1, "keep_every": None, "keep_best": None}, [17]),
    ],
)
def test_a_run_that_recorded_no_rules_keeps_what_ours_do_not_explain(tmp_path, rules, left):
    run_steps(tmp_path, range(1, 14), keep_every=5)
    as_in_format_1_1(tmp_path)
    with pytest.raises(UsageError, match="already has step-13"):
        run_steps(tmp_path, [1], restore=None)
    run_steps(tmp_path, [14], **rules)
    run_steps(tmp_path, [15, 16, 17])
    assert steps(tmp_path) == left


def test_a_near_and_a_far_folder_with_no_ids_go_on_as_one_run(tmp_path):
    for name in ("near", "far"):
        run_steps(tmp_path / name, [1, 2, 3])
        as_in_format_1_1(tmp_path / name)
    run_steps(tmp_path / "near", [4])
    near, far = (
        CheckpointManager(tmp_path / name, model) for model in [counter()] for name in ("near", "far")
    )
    near.restore()
    saves(far, [5, 6, 7])
    assert steps(tmp_path / "far") == [3, 5, 6, 7]  # nothing showed that it was the same run
    other = CheckpointManager(tmp_path / "new", model := counter())
    saves(other, [1])
    with pytest.raises(UsageError, match="of another run"):
        CheckpointManager(tmp_path / "far", model).save(8)


@pytest.mark.parametrize(
    "metadata",
    [
        {"val/loss": 1},
        {"Val_Loss": 1},
        {"valid_loss": 1},
        {"loss/val": 1},
        {"val": {"loss": 1}},
        {"val_loss": "1"},
    ],
    ids=str,
)
def test_a_slip_in_keep_best_is_an_error(tmp_path, metadata):
    with pytest.raises(UsageError, match="keep_best names 'val_loss'"):
        CheckpointManager(tmp_path, counter(), keep_best=("val_loss", "min", 1)).save(1, metadata)


@pytest.mark.parametrize(
    ("name", "other"), [("val_loss", "train_loss"), ("val_loss", "loss"), ("ndcg@10", "ndcg@5")]
)
def test_a_number_that_is_reported_only_now_and_then(tmp_path, name, other):
    def job(numbers, metadata):
        manager = CheckpointManager(tmp_path, counter(), keep_last=1, keep_best=(name, "min", 1))
        manager.restore()
        saves(manager, numbers, metadata)

    job(range(1, 10), lambda step: {other: 1} | ({name: step} if step % 4 == 0 else {}))
    job([10], lambda step: {name.upper(): 0})  # the name has matched before
    assert steps(tmp_path) == [4, 10]


# Stand-ins


def poison(model, optimizer, where, value):
    state = optimizer.state[model.user.weight]["sum"]
    {"table": model.user.weight, "dense": model.norm.bias, "buffer": model.norm.running_var, "state": state}[
        where
    ].data[-1] = value


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    ("where", "value", "dtype"),
    [
        ("table", torch.nan, torch.float32),
        ("table", -torch.nan, torch.bfloat16),
        ("table", -torch.inf, torch.float16),
        ("dense", torch.inf, torch.float64),
        ("buffer", torch.nan, torch.float32),
        ("state", torch.nan, torch.float32),
    ],
)
def test_the_last_finite_checkpoint_stays_until_there_is_another(tmp_path, incremental, where, value, dtype):
    optimizer = torch.optim.Adagrad((model := towers(dtype)).parameters())
    manager = CheckpointManager(tmp_path, model, optimizer, keep_last=1, incremental=incremental)
    poison(model, optimizer, where, torch.finfo(dtype).max)
    saves(manager, [1, 2, 3])
    poison(model, optimizer, where, value)
    saves(manager, [4, 5, 6])
    assert list(pins(tmp_path)) == [3] and embzarr.verify(tmp_path / "step-3", finite=True).ok
    poison(model, optimizer, where, 1)
    saves(manager, [7])
    assert pins(tmp_path) == {} and 3 not in steps(tmp_path)


def test_a_delta_is_finite_as_its_model_is_whatever_its_base_holds(tmp_path):
    (model := towers()).user.weight.data[5] = torch.nan
    manager = CheckpointManager(tmp_path, model, keep_last=1, incremental=True)
    saves(manager, [1, 2])
    model.user.weight.data[5] = 0
    saves(manager, [3])
    model.user.weight.data[5] = (
        embzarr.open(tmp_path / "step-2").tables["user"][5][0].item()
    )  # as in the base
    saves(manager, [4, 5])
    assert embzarr.open(tmp_path / "step-5").base and list(pins(tmp_path)) == [3]


def test_minus_infinity_on_purpose_is_pruned_as_usual_and_still_outlives_a_nan(tmp_path):
    (model := towers()).norm.bias.data[0] = -torch.inf
    saves(manager := CheckpointManager(tmp_path, model), range(1, 8))
    assert steps(tmp_path) == [5, 6, 7]
    model.norm.bias.data[1] = torch.nan
    saves(manager, range(8, 13))
    assert pins(tmp_path) == {7: "it is the last with parameters that hold no NaN"}


def test_a_nan_on_any_rank_counts(tmp_path):
    @on_ranks(2)
    def _():
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

        model = nn.Embedding(100_000, 4)
        model.weight = nn.Parameter(
            distribute_tensor(model.weight.data, DeviceMesh("cpu", [0, 1]), [Shard(0)])
        )
        saves(manager := CheckpointManager(tmp_path, model, keep_last=1, max_memory=0), [1])
        model.weight.data.to_local()[-1, 0] = torch.nan if dist.get_rank() else 0
        saves(manager, [2, 3])

    assert steps(tmp_path) == [1, 3]


@pytest.mark.parametrize(
    ("dropped", "reason"),
    [
        ({"state": None}, "the state 'average'"),
        ({"rank_state": None}, "the state 'loader'"),
        ({"rng": False}, "the random generators"),
        ({"scheduler": None}, "the schedulers"),
        ({"optimizer": None, "scheduler": None}, "the optimizer state of 'norm.bias' and 4 more parts"),
        ({"skip": ["text"]}, "the entry 'text.weight' and 1 more parts"),
    ],
)
def test_the_last_checkpoint_with_a_part_stays_until_it_is_unpinned(tmp_path, dropped, reason):
    def job(numbers, **changes):
        optimizer = torch.optim.Adagrad((model := towers()).parameters())
        parts = {
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
            "rng": True,
        }
        parts |= {"state": {"average": nn.Linear(2, 2)}, "rank_state": {"loader": nn.Linear(1, 1)}} | changes
        if not parts["optimizer"]:
            optimizer.state.clear()
        manager = CheckpointManager(tmp_path, model, keep_last=1, **parts)
        manager.restore(**({"weights_only": True} if changes else {}))
        saves(manager, numbers)
        return manager

    job([1, 2])
    job([3], **dropped)
    manager = job([4, 5], **dropped)
    assert (steps(tmp_path), pins(tmp_path)) == ([2, 5], {2: f"it is the last with {reason}"})
    embzarr.Run(tmp_path).unpin(2)
    saves(manager, [6])
    assert names(tmp_path) == {"step-6"}


# Pins


def check_a_pin_holds(folder):
    run, model = embzarr.Run(folder), towers()
    manager = CheckpointManager(folder, model, keep_last=1, incremental=True, background=False)
    saves(manager, [1, 2, 3])
    run.pin(3)
    for step in (4, 5, 6):
        for tensor in model.state_dict().values():
            tensor += 1
        manager.save(step)
    assert steps(folder) == [2, 3, 5, 6] and embzarr.verify(run[3].path).ok
    run.unpin(3)
    saves(manager, [7])
    assert steps(folder) == [5, 6, 7]


def test_a_pin_holds_a_delta_and_its_base_against_a_running_manager(tmp_path):
    check_a_pin_holds(tmp_path)


def test_a_pin_holds_on_a_store(bucket):
    check_a_pin_holds(bucket.url)


def check_a_pin_races_a_prune(folder):
    run = embzarr.Run(folder)
    run_steps(folder, [1, 2, 3])
    tried = []

    def pin_both():
        if not tried:
            with pytest.raises(KeyError):
                run.pin(1)
            tried.append(run.pin(2))  # which the prune has already decided to delete

    with at("root_deleted", pin_both):
        run_steps(folder, [4], keep_last=1, background=False)
    assert (steps(folder), list(pins(folder)), restored(folder, step=2)) == ([2, 4], [2], 2)


def test_a_pin_that_races_a_prune_either_holds_or_raises(tmp_path):
    check_a_pin_races_a_prune(tmp_path)


@pytest.mark.stores
def test_a_pin_races_a_prune_on_a_store(bucket):
    check_a_pin_races_a_prune(bucket.url)


# Events


def test_events(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "embzarr"):
        run_steps(tmp_path, [1, 2], keep_last=1)
        size = (tmp_path / "step-2/dense/value/value/c.0").stat().st_size
        restored(tmp_path)
        with pytest.raises(embzarr.StorageError):
            save(tmp_path / "step-2", counter(), step=7)
        with at("writing_files", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
            run_steps(tmp_path, [3])
        lose_a_file(tmp_path / "step-2")
        with pytest.raises(embzarr.InvalidCheckpointError):
            restored(tmp_path)
    events = [each for each in caplog.records if hasattr(each, "event")]
    assert [
        (each.event, each.path.removeprefix(f"{tmp_path}/"), each.step, each.bytes) for each in events
    ] == [
        ("saved", "step-1", 1, size),
        ("saved", "step-2", 2, size),
        ("pruned", "step-1", 1, size),
        ("loaded", "step-2", 2, size),
        ("failed", "step-2", 7, None),
        ("loaded", "step-2", 2, size),
        ("failed", "step-3", 3, None),
        ("failed", "step-2", 2, None),
    ]
    assert all(each.seconds > 0 and each.path in each.message for each in events)
    assert [each.path[-6:] for each in events if each.levelno > logging.INFO] == ["step-3"]
    assert "(capture" in events[0].message and "(check" in events[3].message
