"""A follower keeps a model equal to a run's latest checkpoint, or leaves it as it was."""

import copy
import math
import shutil
import threading

import pytest
import torch
from torch import nn

import embzarr
from embzarr import CheckpointError, InvalidCheckpointError, MismatchError, UsageError
from embzarr.stages import Stage
from embzarr.torch import CheckpointManager, Follower, load
from tests.support.damage import flip_bit
from tests.support.ranks import on_ranks
from tests.support.reads import bytes_read
from tests.support.stages import at

ROWS = 20_000
TABLE_BYTES = ROWS * 64 * 4


class Model(nn.Module):
    def __init__(self, rows=ROWS):
        super().__init__()
        self.user, self.head = nn.Embedding(rows, 64), nn.Linear(4, 4)
        self.mask = nn.Parameter(torch.tensor([0.0, -math.inf]))
        self.requires_grad_(False)


def same(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


class Job:
    def __init__(self, folder, **options):
        self.model, self.ids, self.step = Model(), [f"u{n}" for n in range(ROWS - 100)], 0
        self.manager = CheckpointManager(folder, self.model, incremental=True, background=False, **options)

    def start(self):
        """A run's first two saves are both bases, so that one is spare."""
        self.manager.save(0, ids={"user": self.ids})
        self.save()

    def save(self, rows=()):
        self.model.user.weight[list(rows)] += 1
        self.model.head.bias += 1
        self.step += 1
        self.manager.save(self.step, ids={"user": self.ids})


@pytest.fixture
def following(tmp_path):
    job, served = Job(tmp_path), Model()
    follower = Follower(tmp_path, served)
    assert follower.update() is None
    job.start()
    assert follower.update().step == 1 and follower.update() is None and same(served, job.model)
    return job, served, follower


def test_between_deltas_it_reads_their_rows_and_their_new_ids(following):
    job, served, follower = following
    for day in range(5):
        job.ids.append(f"new{day}")
        job.ids[day] = f"other{day}"
        job.save([day, 7000 + day, len(job.ids) - 1])
        with bytes_read() as read:
            assert follower.update().step == job.step
        assert same(served, job.model) and read.total < TABLE_BYTES / 50
        assert follower.ids["user"] == job.ids
        assert follower.rows_of("user", [f"new{day}", f"u{day}"], missing=-1).tolist() == [
            len(job.ids) - 1,
            -1,
        ]


def test_a_server_with_its_own_vocabulary_reads_only_what_changed_too(tmp_path):
    job, served = Job(tmp_path), Model(rows=ROWS // 2)
    own = ["newcomer", *job.ids[::-2]]
    follower = Follower(tmp_path, served, ids={"user": own})
    job.start()
    follower.update()
    job.ids[0], job.ids[1], job.ids[3] = "newcomer", job.ids[3], job.ids[1]
    job.save([5])
    with bytes_read() as read:
        follower.update()
    assert read.total < TABLE_BYTES / 20
    rows = {id_: row for row, id_ in enumerate(job.ids)}
    assert torch.equal(served.user.weight[: len(own)], job.model.user.weight[[rows[id_] for id_ in own]])
    assert follower.rows_of("user", "newcomer") == 0


def test_it_copes_with_pruning_a_new_base_and_a_rollback(tmp_path, following):
    job, served, follower = following
    for _ in range(12):
        job.ids.reverse()
        job.ids[::2] = [f"{job.step}-{n}" for n in range(len(job.ids[::2]))]
        job.save(range(ROWS))
    assert not (tmp_path / "step-1").exists() and follower.update() and same(served, job.model)
    job.save([1])
    job.save([2])
    assert follower.update() and same(served, job.model)
    job.step = job.manager.restore(step=job.step - 1).step - 1
    job.manager.save(job.step, force=True)
    assert follower.update().step == job.step and same(served, job.model)


def test_a_checkpoint_that_is_pruned_while_it_is_read_gives_way_to_the_next(tmp_path, following):
    job, served, follower = following
    job.save([3])
    job.save([4])
    (tmp_path / "step-3").rename(tmp_path / ".later")

    def prune():
        if (tmp_path / ".later").exists():
            (tmp_path / ".later").rename(tmp_path / "step-3")
            shutil.rmtree(tmp_path / "step-2")

    with at(Stage.LOAD_CHECKED, prune):
        assert follower.update().step == 3
    assert same(served, job.model)


def test_what_has_changed_the_served_model_is_put_right(tmp_path, following):
    job, served, follower = following
    served.user.weight[15_000] = 0
    job.save([1])
    assert follower.update() and same(served, job.model)
    load(tmp_path / "step-1", served)
    assert follower.update().step == 2 and same(served, job.model)


@pytest.mark.parametrize("rows", [[3, 19_000], range(ROWS)])
def test_damage_to_any_file_leaves_the_model_as_it_was(tmp_path, following, rows):
    job, served, follower = following
    before = copy.deepcopy(served)
    job.ids[9] = "other"
    job.save(rows)
    refused = 0
    for file in sorted((tmp_path / "step-2").rglob("c.*")):
        flip_bit(file, 0)
        with pytest.raises(InvalidCheckpointError):
            follower.update()
        flip_bit(file, 0)
        assert same(served, before) and follower.ids["user"][9] == "u9"
        refused += 1
    assert refused >= 5 and follower.update().step == 2 and same(served, job.model)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("key", ["user.weight", "head.weight"])
def test_a_new_nan_or_infinity_leaves_the_model_as_it_was(following, key, value):
    job, served, follower = following
    before, parameter = copy.deepcopy(served), job.model.get_parameter(key)
    parameter[3, 1] = value
    job.save([5])
    for _ in range(2):
        with pytest.raises(CheckpointError, match=rf"{key}.*(NaN|infinity).*step-2.*left as it was"):
            follower.update()
    assert same(served, before)
    parameter[3, 1] = 0
    job.save([6])
    with bytes_read() as read:
        assert follower.update().step == 3
    assert same(served, job.model) and read.total < TABLE_BYTES / 50


def test_at_the_start_only_an_infinity_that_the_run_began_with_is_served(tmp_path):
    job, served = Job(tmp_path), Model()
    served.mask.zero_()
    job.save()
    assert Follower(tmp_path, served).update() and same(served, job.model)
    job.model.head.weight[0, 0] = math.inf
    job.save()
    with pytest.raises(CheckpointError, match="infinity"):
        Follower(tmp_path, Model()).update()


def test_a_cast_that_overflows_is_not_served(tmp_path):
    job, served = Job(tmp_path), Model().half()
    job.save()
    (follower := Follower(tmp_path, served, cast=True)).update()
    job.model.user.weight[5, 0] = 1e6
    job.save()
    with pytest.raises(CheckpointError, match="infinity"):
        follower.update()
    assert served.user.weight.isfinite().all()


def test_a_table_that_grows_is_followed_while_it_fits(tmp_path):
    served = Model(rows=ROWS + 100)
    follower = Follower(tmp_path, served, grow=True)
    for step, rows in enumerate([ROWS, ROWS + 50, ROWS + 101]):
        with CheckpointManager(tmp_path, model := Model(rows), incremental=True) as manager:
            manager.restore(grow=True)
            manager.save(2 * step)
            manager.save(2 * step + 1)
        if rows <= ROWS + 100:
            with bytes_read() as read:
                follower.update()
            assert torch.equal(served.user.weight[:rows], model.user.weight)
            assert not step or read.total < TABLE_BYTES / 50
    with pytest.raises(MismatchError, match="shape"):
        follower.update()


def test_a_request_that_holds_the_lock_sees_one_checkpoint(following):
    job, served, follower = following
    seen, done = set(), threading.Event()

    def requests():
        while not done.is_set():
            with follower.lock:
                seen.add(tuple(served.user.weight[::997, 0].tolist()))

    job.model.user.weight.zero_()
    job.save()
    follower.update()
    (thread := threading.Thread(target=requests)).start()
    for _ in range(5):
        job.save(range(ROWS))
        follower.update()
    done.set()
    thread.join()
    assert len(seen) > 1 and all(len(set(values)) == 1 for values in seen)


def test_it_never_loads_an_optimizer_and_refuses_what_it_cannot_use(tmp_path):
    for options in ({"optimizer": None}, {"since": "x"}, {"weights_only": False}):
        with pytest.raises(UsageError, match=next(iter(options))):
            Follower(tmp_path, Model(4), **options)
    embzarr.write(tmp_path / "one", {"t": torch.ones(2, 2)})
    with pytest.raises(InvalidCheckpointError, match="itself a checkpoint"):
        Follower(tmp_path / "one", Model(4)).update()


def test_ranks_follow_together(tmp_path):
    job = Job(tmp_path)
    job.save()
    job.save([4])

    @on_ranks(2)
    def sums():
        follower = Follower(tmp_path, served := Model())
        assert follower.update().step == 2 and follower.update() is None
        assert follower.rows_of("user", "u7") == 7
        return served.user.weight[4].tolist()

    assert sums == [job.model.user.weight[4].tolist()] * 2
